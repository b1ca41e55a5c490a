"""What compiling costs a user: kernels built while shapes change, and the time of a first call.

Each figure comes from a process of its own, which runs this file and prints a row.
"""

import collections
import concurrent.futures
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import gemskit
from benchmark import host, measure
from benchmark.measure import Row

STEPS = 100
FIRST_CALLS = {  # in this order, in one process
    "the process's first (softmax)": "softmax",
    "a second kernel (softmax_backward)": "softmax_backward",
    "a third kernel (addmv)": "addmv",
}


def _leaf(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float16, device="cuda", requires_grad=True)


def sliced_scores(rng: random.Random) -> Tensor:
    batch, length = rng.randint(1, 16), rng.randint(32, 512)
    return _leaf(batch, 12, length, length)[:, :, :-1].softmax(-1)


def decoder(rng: random.Random) -> Tensor:
    """RoPE's two slices, eager attention, a shift and an interpolation."""
    heads = _leaf(rng.randint(1, 8), 4, rng.randint(8, 512), 16)
    rotated = torch.cat([-heads[..., 8:], heads[..., :8]], -1)
    mixed = (rotated @ heads.mT / 4).softmax(-1) @ heads
    shifted = mixed.transpose(1, 2).flatten(2)[:, :-1]
    return functional.interpolate(shifted.mT, scale_factor=4 / 3)


def middle_axis(rng: random.Random) -> Tensor:
    return _leaf(rng.randint(1, 8), rng.randint(8, 512), rng.randint(8, 512)).softmax(1)


def windows(rng: random.Random) -> Tensor:
    size = rng.randint(8, 512)
    return _leaf(4, 2 * size - 1).unfold(1, size, 1)


PROGRAMS: dict[str, Callable[[random.Random], Tensor]] = {
    "sliced-scores": sliced_scores,
    "decoder": decoder,
    "middle-axis": middle_axis,
    "windows": windows,
}


def count(program: str) -> Row:
    """The kernels compiled in a program's steps, forward and backward under the switch."""
    return {"program": program} | _in_new_process(program, cold=True)


def first_calls() -> list[Row]:
    """Seconds for a process's first calls, with Triton's cache on disk empty, and filled."""
    _time_first_calls()  # fills it
    with concurrent.futures.ThreadPoolExecutor() as threads:
        cold, warm = threads.map(_in_new_process, ["first-calls"] * 2, [True, False])
    if failed := [row for row in (cold, warm) if "failure" in row]:
        return [{"call": "first", **row} for row in failed]
    return [
        {"call": call, "cold cache, s": cold[call], "warm cache, s": warm[call]} for call in cold
    ]


def _in_new_process(task: str, cold: bool) -> Row:
    with tempfile.TemporaryDirectory() as empty:
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        env |= {"TRITON_CACHE_DIR": empty} if cold else {}
        command = [sys.executable, "-m", __name__, task]
        done = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        return {"failure": f"its process exited with {done.returncode}"}
    return json.loads(done.stdout.splitlines()[-1])


def _count_here(program: str) -> Row:
    import triton.knobs  # not at the top, since a first call pays for importing Triton

    kernels: collections.Counter[str] = collections.Counter()

    def listen(*, src: Any, cache_hit: bool, **_: Any) -> None:
        if not cache_hit:
            kernels[src.name] += 1

    triton.knobs.compilation.listener = listen
    rng = random.Random(0)
    with gemskit.use_gems() as served:
        for _ in range(STEPS):
            result = PROGRAMS[program](rng)
            result.backward(result.new_ones(result.shape))
    torch.cuda.synchronize()
    return {
        "calls served": served.total(),
        "compiles": kernels.total(),
        "by kernel": ", ".join(f"{count} {name}" for name, count in kernels.most_common()),
    }


def _time_first_calls() -> Row:
    row = {}
    for call, op in FIRST_CALLS.items():
        workload = next(workload for workload in host.WORKLOADS if workload.op == op)
        row[call] = measure.wall_seconds(workload.gemskit(), workload.inputs("cuda"), 1)
    return row


if __name__ == "__main__":
    task = sys.argv[1]
    print(json.dumps(_time_first_calls() if task == "first-calls" else _count_here(task)))
