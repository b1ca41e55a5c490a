"""Compile kernels for an NVIDIA card without a GPU, with the arguments that their planners pass.

    python dev/offline.py nvidia              the launches of the benchmark's tuned workloads
    python dev/offline.py kunlunxin|spacemit  every kernel of that file, in each dtype and flag
    python dev/offline.py faulty              small kernels that each break one of a vendor's rules

It prints a JSON list with each launch's name, grid, TTIR and PTX. `--arch 80` compiles for sm_80.
Importing this file turns Triton's interpreter off, so tests use it from a process of their own.
"""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

os.environ["TRITON_INTERPRET"] = "0"
sys.path.insert(0, str(Path(__file__).parent.parent))

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.language.extra.cuda import libdevice

import gemskit
from benchmark import workloads

H100 = 90  # the card that the tiles were tuned on


class Driver(NamedTuple):
    """All that Triton asks of a driver before it loads a kernel."""

    arch: int

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self) -> int:
        return self.arch  # Triton remembers one target for each device

    def get_current_stream(self, device: int) -> int:
        return 0


class Launch(NamedTuple):
    compiled: Any  # Triton's CompiledKernel: see its `asm` and `metadata`
    grid: tuple[int, ...]
    args: tuple  # the NVIDIA file passes addresses for tensors, and no keywords
    keywords: dict[str, Any]


@contextlib.contextmanager
def compile_only(file: str, arch: int = H100) -> Iterator[list[Launch]]:
    """Send gemskit's calls to a kernel file, and compile each launch instead of running it.

    Yields the launches so far. Nothing is read or written, so `torch.empty` of any size will do.
    """
    launches: list[Launch] = []

    def subscript(kernel: Any, grid: tuple[int, ...]) -> Callable[..., None]:
        def launch(*args: Any, **keywords: Any) -> None:
            compiled = kernel.run(*args, grid=grid, warmup=True, **keywords)
            launches.append(Launch(compiled, grid, args, keywords))

        return launch

    def starter(compiled: Any, programs: int, device: int) -> Callable[..., None]:
        return lambda args: launches.append(Launch(compiled, (programs,), args, {}))

    triton.runtime.driver.set_active(Driver(arch))
    kernels = gemskit._load(file)
    with (
        mock.patch.object(triton.runtime.JITFunction, "__getitem__", subscript),  # the vendors' way
        mock.patch.dict(vars(kernels), _starter=starter, _compiled={}),  # and the NVIDIA file's
        mock.patch.object(gemskit, "_choose", lambda device: (file, kernels)),
        mock.patch.dict(gemskit._plans, clear=True),
    ):
        yield launches


def call(workload: workloads.Workload) -> None:
    """Call gemskit on memory that is never touched, so that real sizes cost nothing."""
    inputs = [
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) for x in workload.inputs("meta")
    ]
    if workload.op == "log_prob":  # and its backward. The benchmark has a mode of its own for it
        [x] = inputs
        labels = torch.empty(x.select(workload.dim, 0).shape, dtype=torch.long)
        y = gemskit.log_prob(x.requires_grad_(), labels, workload.dim)
        torch.autograd.grad(y, x, torch.empty_like(y))
    else:
        workload.gemskit()(*inputs)


def call_every_kernel(dtype: torch.dtype, dtypes: list[torch.dtype], side: int) -> None:
    """Reach each of a vendor file's kernels and flags, and go from `dtype` to each of `dtypes`.
    `side` decides the tile."""
    x = torch.empty(side, side, dtype=dtype)
    for dim in (0, 1):
        gemskit.softmax(x, dim)
        gemskit.log_softmax(x, dim)
        gemskit.softmax_backward(x, x, dim)
        gemskit.log_softmax_backward(x, x, dim)
    for other in dtypes:
        gemskit.softmax_backward(x, x, 1, input_dtype=other)
    for mat in (x, x.T):
        gemskit.addmv(x[0], mat, x[0], beta=0)
        gemskit.addmv(x[0], mat, x[0], beta=2)
    gemskit.addmv(x[0, 0], x.view(-1, 2), x[0, :2])  # tempts a planner to launch tiny programs
    gemskit.upsample_nearest1d(x[None], side + 1)
    gemskit.upsample_nearest1d_backward(x[None], side, [1, side, side - 1])
    gemskit.slice_backward(x, [side, side + 1], 1, 1, None, 1)
    for step in (2, 4):
        gemskit.unfold_backward(x.unfold(1, 4, step), x.shape, 1, 4, step)


FAULTS = [
    "none", "large", "narrow", "atomic", "while", "libdevice", "exp2", "axis 0", "other",
    "no other", "masked gather", "sign test", "half", "scatter", "grid", "carried", "narrowing",
    "two halves", "half gather",
]  # fmt: skip


@triton.jit
def faulty(y_ptr, x_ptr, n, RULE: tl.constexpr, LANES: tl.constexpr):
    """Keeps both vendors' rules, but for the one that it is asked to break."""
    lanes = tl.arange(0, LANES)
    x = tl.load(x_ptr + lanes).to(tl.float32)
    if RULE == "atomic":
        tl.atomic_add(x_ptr + lanes, x.to(tl.float16))
    if RULE == "while":
        while tl.sum(x) < n:
            x += 1
    if RULE == "libdevice":
        x = libdevice.tanh(x)
    if RULE == "exp2":
        x = tl.exp2(x)
    if RULE == "axis 0":
        x = tl.sum(tl.load(x_ptr + lanes[:, None] * n + lanes[None, :]).to(tl.float32), 0)
    if RULE == "narrow":
        x -= tl.sum(x)
    if RULE == "other":
        x += tl.load(x_ptr + n + lanes, lanes < n, 1.0).to(tl.float32)
    if RULE == "no other":
        x += tl.load(x_ptr + n + lanes, lanes < n).to(tl.float32)
    if RULE == "masked gather":
        x += tl.load(x_ptr + lanes // n, lanes < n).to(tl.float32)
    if RULE == "sign test":
        x = tl.where(lanes - n >= 0, x, 0.0)
    if RULE == "half":
        x = (tl.load(x_ptr + lanes) * tl.load(x_ptr + n + lanes)).to(tl.float32)
    if RULE == "carried":
        for row in range(n):
            x += tl.load(x_ptr + row * n + lanes).to(tl.float32)
    if RULE == "half gather":
        x += tl.sum(tl.load(x_ptr + lanes[:, None] * n + lanes[None, :] // n).to(tl.float32), 1)
    tl.store(y_ptr + (lanes % n if RULE == "scatter" else lanes), x, lanes < n)


def launch_faulty(rule: str) -> None:
    lanes = {"large": 16384, "narrow": 16, "carried": 256, "narrowing": 1024}.get(rule, 64)
    loaded = {"narrowing": torch.float32, "two halves": torch.bfloat16}.get(rule, torch.float16)
    y, x = torch.empty(lanes, dtype=torch.float16), torch.empty(lanes, dtype=loaded)
    faulty[(1024 if rule == "grid" else 1,)](y, x, n=7, RULE=rule, LANES=lanes)


def describe(launch: Launch) -> dict[str, Any]:
    tensors = [arg for arg in launch.args if isinstance(arg, torch.Tensor)]
    return {
        "name": launch.compiled.name,
        "grid": launch.grid,
        "keywords": {name: str(value) for name, value in launch.keywords.items()},
        "elements": max((tensor.numel() for tensor in tensors), default=None),
        "ttir": launch.compiled.asm["ttir"],
        "ptx": launch.compiled.asm["ptx"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["nvidia", "kunlunxin", "spacemit", "faulty"])
    parser.add_argument("--arch", type=int, default=H100, help="the card's compute capability")
    options = parser.parse_args()
    file = "kunlunxin" if options.what == "faulty" else options.what
    with compile_only(file, options.arch) as launches:
        if options.what == "faulty":
            for rule in FAULTS:
                launch_faulty(rule)
        elif options.what == "nvidia":
            for workload in workloads.load():
                if workload.group != "other":
                    call(workload)
        else:
            kernels = gemskit._load(file)
            kernels.trial(torch.empty(64))
            dtypes = sorted(kernels.DTYPES, key=str)
            for dtype in dtypes:
                call_every_kernel(dtype, dtypes, side=2048)
            call_every_kernel(torch.float32, [], side=64)
    print(json.dumps([describe(launch) for launch in launches]))


if __name__ == "__main__":
    main()
