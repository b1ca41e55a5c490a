"""How one workload is checked and timed on the GPU."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from peers import PEERS
from torch import Tensor
from workloads import Workload

ROTATION_BYTES = 400e6  # eight times an H100's L2, so that no input is still there on its next turn
BOUNDS = {torch.bfloat16: 2**-7, torch.float16: 2**-10, torch.float32: 1e-5, torch.float64: 1e-13}
PEER_BOUND = 0.05  # a peer is only asked not to be plainly wrong


def graph_us(function: Callable[..., Tensor], sets: Sequence[Sequence[Tensor]]) -> float:
    """Median time of one call, in a CUDA graph that makes one call on each set of inputs."""
    function(*sets[0])
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        try:
            results = [function(*inputs) for inputs in sets]  # alive, so each has its own memory
        finally:
            graph.capture_end()
    start = time.perf_counter()
    graph.replay()
    torch.cuda.synchronize()
    replays = 15 if time.perf_counter() - start < 0.02 else 1
    events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    graph.replay()  # keeps the GPU busy while the timed replays are queued
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    times = [before.elapsed_time(after) for before, after in itertools.pairwise(events)]
    return statistics.median(times) * 1000 / len(results)


def wall_seconds(function: Callable[..., object], inputs: Sequence[Tensor], calls: int) -> float:
    """Wall time of one call, in a run of eager calls that ends when the GPU has finished them."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        function(*inputs)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def host_us(functions: Sequence[Callable[..., Tensor]], inputs: Sequence[Tensor]) -> list[float]:
    """Median wall time of each function. They take turns, because a host's speed drifts."""
    rounds = [[wall_seconds(function, inputs, 300) for function in functions] for _ in range(31)]
    return [statistics.median(times) * 1e6 for times in zip(*rounds, strict=True)]


def footprint(workload: Workload) -> tuple[list[tuple[Tensor, ...]], int, int]:
    """Sets of inputs to rotate over, the bytes that a call must move, and its scratch bytes."""
    inputs = workload.inputs("cuda")
    torch.cuda.reset_peak_memory_stats()
    result = workload.gemskit()(*inputs)
    stats = torch.cuda.memory_stats()
    scratch = stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"]
    moved = sum(tensor.nbytes for tensor in (*inputs, result))
    count = min(max(math.ceil(ROTATION_BYTES / moved), 4), 64)
    return [inputs] + [workload.inputs("cuda") for _ in range(count - 1)], moved, scratch


def error(result: Tensor, expected: Tensor) -> float:
    return float((result - expected).abs_().max() / expected.abs().max())


def measure(workload: Workload, peers: Sequence[str]) -> dict[str, Any]:
    """Microseconds for the copy, gemskit and each peer, or in a word why a peer has no time."""
    sets, moved, scratch = footprint(workload)
    expected, result = workload.reference(*sets[0]), workload.gemskit()(*sets[0])
    if not error(result, expected) <= BOUNDS[result.dtype]:
        raise SystemExit(f"{workload.op} {workload.name}: off by {error(result, expected):.1e}")
    buffers = [(torch.randn(moved // 8, device="cuda"),) for _ in sets]
    times: dict[str, float | str] = {
        "copy": min(graph_us(torch.clone, buffers), graph_us(torch.neg, buffers)),
        "gemskit": graph_us(workload.gemskit(), sets),
    }
    for name in peers:
        if function := PEERS[name](workload):
            try:
                right = error(function(*sets[0]), expected) <= PEER_BOUND
            except Exception:  # the peer's failure is a result
                times[name] = "raises"
            else:
                times[name] = graph_us(function, sets) if right else "wrong"
    torch.cuda.empty_cache()
    row = {"op": workload.op, "name": workload.name, "extra": workload.extra}
    return row | {"us": times, "scratch": scratch / moved}
