"""Wall time of an eager call on an input so small that only the host counts, or on a few rows."""

import functools
import statistics
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import gemskit
from benchmark import measure
from benchmark.measure import Row
from benchmark.workloads import Workload

ROUNDS = 31
CALLS = 300  # in a turn
NEW_LENGTHS = range(129, 257)

_MATRIX, _SIGNAL = ("small", "float32", [8, 128]), ("small", "float32", [1, 8, 128])
WORKLOADS = [
    Workload("softmax", *_MATRIX),
    Workload("softmax_backward", *_MATRIX),
    Workload("log_softmax", *_MATRIX),
    Workload("log_softmax_backward", *_MATRIX),
    Workload("addmv", *_MATRIX),
    Workload("upsample_nearest1d", *_SIGNAL, output_size=256),
    Workload("upsample_nearest1d_backward", *_SIGNAL, output_size=256),
    Workload("slice_backward", *_MATRIX, dim=1, start=0, end=128, step=2),
    Workload("unfold_backward", *_MATRIX, dim=1, size=4, step=2),
    Workload("softmax", "sampler", "float32", [1, 32000]),
    Workload("softmax", "sampler", "bfloat16", [64, 32000]),
    Workload("softmax", "sampler", "bfloat16", [8, 50257]),
    Workload("softmax", "sampler", "bfloat16", [8, 151936]),
    Workload("softmax", "sampler", "float32", [64, 151936]),
]

Turn = Callable[[], float]  # times a run of calls, and gives the seconds for one


def compare(workload: Workload, rounds: int = ROUNDS) -> Row:
    """gemskit's time over aten's, for each way to call. They take turns, as a host's speed drifts.

    "with a gradient" is the forward call alone, on inputs that require one.
    """
    ours, aten, inputs = workload.gemskit(), workload.aten(), workload.inputs("cuda")
    leaves = [x.detach().requires_grad_() for x in inputs]
    pairs: dict[str, list[Turn]] = {
        "direct": [_repeated(ours, inputs), _repeated(aten, inputs)],
        "under the switch": [_switched(workload.op, aten, inputs), _repeated(aten, inputs)],
    }
    if not workload.op.endswith("backward"):
        pairs["with a gradient"] = [_repeated(ours, leaves), _repeated(aten, leaves)]
    if workload is WORKLOADS[0]:
        matrices = [torch.randn(8, length, device="cuda") for length in NEW_LENGTHS]
        pairs["new length"] = [_unplanned(ours, matrices), _unplanned(aten, matrices)]
    row: Row = {"op": workload.op, "shape": workload.shape, "dtype": workload.dtype}
    for way, turns in pairs.items():
        try:
            times = [[turn() for turn in turns] for _ in range(rounds)]
        except Exception as cause:
            row["failure"] = measure.failure(cause)
            continue
        ours_us, aten_us = (statistics.median(side) * 1e6 for side in zip(*times, strict=True))
        if way == "direct":
            row |= {"gemskit, µs": f"{ours_us:.1f}", "aten, µs": f"{aten_us:.1f}"}
        row[way] = ours_us / aten_us
    return row


def _repeated(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Turn:
    return functools.partial(measure.wall_seconds, function, inputs, CALLS)


def _switched(op: str, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Turn:
    def turn() -> float:
        with gemskit.use_gems(op) as served:
            seconds = measure.wall_seconds(function, inputs, CALLS)
        measure.switch_off()
        if served[op] != CALLS:
            raise RuntimeError(f"the kernels served {served[op]} of {CALLS} calls of {op}")
        return seconds

    return turn


def _unplanned(function: Callable[..., Tensor], matrices: Sequence[Tensor]) -> Turn:
    """Every call is checked and planned anew. Only the first turn compiles."""

    def call_each() -> None:
        for matrix in matrices:
            function(matrix)

    def turn() -> float:
        gemskit._plans.clear()
        return measure.wall_seconds(call_each, (), 1) / len(matrices)

    return turn
