"""Compile kernels for an NVIDIA target without a GPU, with the arguments their launchers pass.

Run it in a process without TRITON_INTERPRET. It prints JSON for test_portability.py:

    offline.py nvidia|kunlunxin|spacemit   each launch of that file's pinned cases
    offline.py faulty                      small kernels that each break a vendor's rule
    offline.py variants                    how many kernels a run of growing shapes would compile
"""

import dataclasses
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ["TRITON_INTERPRET"] = "0"
sys.path.insert(0, str(Path(__file__).parent.parent))

import torch
import triton
import triton.language as tl
import workloads
from triton.backends.compiler import GPUTarget
from triton.language.extra.cuda import libdevice

import gemskit
import test_gemskit


class Driver:
    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", 80, 32)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0


launches: list[dict[str, Any]] = []


def compile_only(kernel: Any, grid: Any) -> Callable[..., None]:
    def launch(*args: Any, **kwargs: Any) -> None:
        if compiled := kernel.run(*args, grid=grid, warmup=True, **kwargs):
            code = {name: compiled.asm[name] for name in ("ttir", "ptx")}
            elements = max(arg.numel() for arg in args if isinstance(arg, torch.Tensor))
            launches.append({"name": kernel.fn.__name__, "grid": grid, "elements": elements} | code)

    return launch


def serve(file: str) -> None:
    gemskit._choose = lambda device: (file, gemskit._load(file))  # type: ignore[assignment]
    gemskit._plans.clear()


def call(workload: workloads.Workload) -> None:
    """On memory that is never touched, so that real sizes cost nothing."""
    inputs = [
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) for x in workload.inputs("meta")
    ]
    workload.gemskit()(*inputs)


def pinned(file: str) -> list[dict[str, Any]]:
    serve(file)
    floats = test_gemskit.FLOATS[file]
    cases = [case for _, case in test_gemskit.PATHS]
    cases += [  # every size 1, which Triton turns into a constant
        test_gemskit.Case("softmax", [[1]], {"dim": 0}),
        test_gemskit.Case("softmax_backward", [[1]] * 2, {"dim": 0}),
        test_gemskit.Case("addmv", [[1], [1, 1], [1]], {}),
        *test_gemskit.stretch([1, 1, 1], 1),
        test_gemskit.sliced([1], 0, 0, 1),
        test_gemskit.unfold([2], 0, 2, 1),
    ]
    test_gemskit.DEVICE = "cpu"
    for case in cases:
        case = dataclasses.replace(case, dtype=case.dtype if case.dtype in floats else floats[0])
        getattr(gemskit, case.op)(*case.inputs(), **case.options)
    for workload in workloads.load():
        if workload.name in ("attention", "vocab-50257", "tall", "rope-half", "patchtst", "x2"):
            count = len(launches)
            call(dataclasses.replace(workload, dtype="float16"))
            launches[count]["workload"] = f"{workload.op} {workload.name}"
    return launches


@triton.jit
def _faulty(x, n, RULE: tl.constexpr):
    """Keeps both vendors' rules, but for the one that it is asked to break."""
    lanes = tl.arange(0, 16384 if RULE == "large" else 16 if RULE == "narrow" else 64)
    values = tl.load(x + lanes).to(tl.float32)
    if RULE == "atomic":
        tl.atomic_add(x + lanes, values.to(tl.float16))
    if RULE == "while":
        while tl.sum(values) < n:
            values += 1
    if RULE == "libdevice":
        values = libdevice.tanh(values)
    if RULE == "exp2":
        values = tl.exp2(values)
    if RULE == "axis 0":
        values = tl.sum(tl.load(x + lanes[:, None] * n + lanes[None, :]).to(tl.float32), 0)
    if RULE == "narrow":
        values -= tl.sum(values)
    if RULE == "other":
        values += tl.load(x + n + lanes, lanes < n, 1.0).to(tl.float32)
    if RULE == "no other":
        values += tl.load(x + n + lanes, lanes < n).to(tl.float32)
    if RULE == "masked gather":
        values += tl.load(x + lanes // n, lanes < n).to(tl.float32)
    if RULE == "sign test":
        values = tl.where(lanes - n >= 0, values, 0.0)
    if RULE == "half":
        values = (tl.load(x + lanes) * tl.load(x + n + lanes)).to(tl.float32)
    tl.store(x + (lanes % n if RULE == "scatter" else lanes), values, lanes < n)


def faulty() -> dict[str, Any]:
    rules = ["none", "large", "narrow", "atomic", "while", "libdevice", "exp2", "axis 0", "other"]
    rules += ["no other", "masked gather", "sign test", "half", "scatter"]
    for rule in [*rules, "grid"]:
        _faulty[(1024 if rule == "grid" else 1,)](torch.empty(64).half(), 7, rule)
    return dict(zip([*rules, "grid"], launches, strict=True))


def variants() -> dict[str, int]:
    keys: set[str] = set()
    counts = {}
    triton.knobs.runtime.jit_cache_hook = lambda key, **_: keys.add(str(key)) or True  # type: ignore
    for file in ("nvidia", "spacemit"):
        serve(file)
        for op in gemskit._OPS:
            keys.clear()
            for n in range(1, 2049):
                shape = [2, 12, n] if op != "addmv" else [24, n]
                window = {"end": -1, "size": min(n, 4), "step": 2, "dim": 2}
                call(workloads.Workload(op, "", "float16", shape, output_size=2 * n, **window))  # type: ignore[arg-type]
            counts[f"{file} {op}"] = len(keys)
    return counts


if __name__ == "__main__":
    triton.runtime.driver.set_active(Driver())
    triton.runtime.JITFunction.__getitem__ = compile_only
    what = sys.argv[1]
    print(json.dumps({"faulty": faulty, "variants": variants}.get(what, lambda: pinned(what))()))
