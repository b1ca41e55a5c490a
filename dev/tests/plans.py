"""What kernels_nvidia.py plans and compiles, found without a GPU. Prints JSON for test_nvidia.py.

python dev/tests/plans.py limits ARCH DTYPE... a seeded sample, with each kernel's largest tiles
python dev/tests/plans.py ptx                  a few workloads, whose PTX the tests read
python dev/tests/plans.py floats               the type of a float argument
python dev/tests/plans.py freed                whether a call that compiles lets its tensors go
python dev/tests/plans.py variants             how many kernels a changing size would compile
python dev/tests/plans.py batches              and how many log_prob would
"""

import argparse
import contextlib
import dataclasses
import gc
import json
import math
import random
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1]))

import offline  # first: it turns Triton's interpreter off, and finds gemskit

# isort: split
import torch
import triton

import gemskit
from benchmark import draw, workloads
from benchmark.workloads import Workload

READ = {
    "attention",
    "vocab-50257",
    "vocab-128256",
    "tall",
    "odd",
    "x2",
    "rope-half",
    "patchtst",
    "image-patches",
}


def tiles_of(workload: Workload) -> list[tuple[str, int]]:
    """The name of each kernel that a call would launch, and the elements in its tile."""
    found: list[tuple[str, int]] = []

    def bind(kernel: Any, programs: int, tile: Any, reach: float, **named: Any) -> Any:
        layers = kernels._power_of_2(tile.layers) * named.get("FACTOR", 1)
        found.append((kernel.fn.__name__, math.prod(tile.sides) * layers))
        return lambda *tensors: None

    kernels = gemskit._load("nvidia")
    with offline.compile_only("nvidia"), mock.patch.object(kernels, "_bind", bind):
        offline.call(workload)
    return found


def sample(dtypes: list[str]) -> list[Workload]:
    """For each kernel and dtype the call with the largest tile, and a few calls besides.

    Among equals a transposed call wins, since its tile passes through shared memory.
    """
    calls = [*draw.calls(0, 400), *workloads.load()]
    for op in ("softmax", "softmax_backward"):
        calls += [Workload(op, "", "", [512, n], "swapped", 1) for n in (512, 1024, 4096)]
    calls += [Workload(op, "", "", [2048, 16383]) for op in ("softmax", "softmax_backward")]
    for shape, layout in (
        ([4096, 1000], "dense"),
        ([9, 2**18], "dense"),
        ([4, 9999, 512], "swapped"),
    ):
        calls += [Workload("log_prob", "", "", shape, layout, dim=1)]
    calls = [
        dataclasses.replace(call, dtype=dtype, half_to_float=False)
        for call in calls
        for dtype in dtypes
    ]
    largest: dict[tuple[str, str], tuple[tuple[int, bool], Workload]] = {}
    for call in calls:
        for kernel, elements in tiles_of(call):
            rank = elements, call.layout in ("swapped", "channels_last")
            if (kernel, call.dtype) not in largest or rank > largest[kernel, call.dtype][0]:
                largest[kernel, call.dtype] = rank, call
    return [call for _, call in largest.values()] + random.Random(0).sample(calls, 2 * len(dtypes))


def limits(arch: int, dtypes: list[str]) -> Iterator[dict[str, Any]]:
    for call in sample(dtypes):
        with offline.compile_only("nvidia", arch) as launches:
            offline.call(call)
        for launch in launches:
            metadata = launch.compiled.metadata
            used = {"shared": metadata.shared, "threads": 32 * metadata.num_warps}
            yield {"kernel": metadata.name, "dtype": call.dtype, "call": str(call)} | used


def ptx() -> dict[str, str]:
    chosen = [call for call in workloads.load() if call.name in READ and call.group == "tuned"]
    with offline.compile_only("nvidia") as launches:
        for call in chosen:
            offline.call(call)
    return {
        f"{call.op} {call.name}": launch.compiled.asm["ptx"]
        for call, launch in zip(chosen, launches, strict=True)
    }


def floats() -> dict[str, str]:
    """The type that addmv's alpha is compiled with, for each dtype."""
    types = {}
    for dtype in ("float16", "float32", "float64"):
        with offline.compile_only("nvidia") as launches:
            offline.call(Workload("addmv", "", dtype, [2, 2]))
        types[dtype] = launches[0].compiled.asm["ttir"].split("%alpha: ")[1][:3]
    return types


def freed() -> dict[str, bool]:
    """Without the garbage collector, after a compile that succeeds and one that fails."""
    outcomes = {}
    gc.disable()
    for name, compile_ in ("compiled", triton.compile), ("failed", lambda *_, **__: 1 / 0):
        x = torch.empty(3, 40)
        storage = weakref.ref(x.untyped_storage())
        with offline.compile_only("nvidia"), mock.patch.object(triton, "compile", compile_):
            with contextlib.suppress(ZeroDivisionError):
                gemskit.log_softmax(x)
        del x
        outcomes[name] = storage() is None
    return outcomes


def variants() -> dict[str, int]:
    """For every n up to 1,024, as a length and as a window, in small and in large calls."""
    kernels, counts = gemskit._load("nvidia"), {}
    for op in gemskit._IN_ATEN:
        for scale, rows in (("small", 8), ("large", 2**16)):
            with offline.compile_only("nvidia"), mock.patch.object(kernels, "_compile") as compiles:
                for n in range(1, 1025):
                    shape = [rows, n] if op == "addmv" else [2, rows // 2, n]
                    if op == "unfold_backward":
                        shape = [2, rows // 8, 4 * n]
                    options: Any = {"output_size": 2 * n, "end": n, "size": n, "step": n // 2 + 1}
                    offline.call(Workload(op, "", "float16", shape, dim=2, **options))
            counts[f"{op} {scale}"] = compiles.call_count
    return counts


def batches() -> dict[str, int]:
    """log_prob's compiles, forward and backward, while the batch and the scale change."""
    kernels, counts = gemskit._load("nvidia"), {}
    sizes = [(1, 3), (1, 100), (2, 3), (3, 17), (8, 512), (4, 1024), (1, 2048)]
    for classes, cut in (1000, None), (50257, None), (151936, None), (151936, -1):
        with offline.compile_only("nvidia"), mock.patch.object(kernels, "_compile") as compiles:
            for batch, length in sizes:
                x = torch.empty(batch, length, classes, dtype=torch.bfloat16)[:, :cut]
                labels = torch.empty(batch, length, dtype=torch.long)[:, :cut]
                y = gemskit.log_prob(x.requires_grad_(), labels, scale=1 / (batch + length))
                torch.autograd.grad(y.sum(), x)
        counts[f"{classes} [:, :{cut}]"] = compiles.call_count
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["limits", "ptx", "floats", "freed", "variants", "batches"])
    parser.add_argument("arch", nargs="?", type=int, help="a compute capability, such as 80")
    parser.add_argument("dtypes", nargs="*")
    args = parser.parse_args()
    reports: Any = {
        "ptx": ptx,
        "floats": floats,
        "freed": freed,
        "variants": variants,
        "batches": batches,
    }
    reports["limits"] = lambda: list(limits(args.arch, args.dtypes))
    print(json.dumps(reports[args.what]()))
