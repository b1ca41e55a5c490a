"""How one workload is checked and timed on the GPU."""

import dataclasses
import functools
import itertools
import math
import statistics
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import gemskit
from benchmark.peers import PEERS
from benchmark.workloads import Workload

ROTATION_BYTES = 400e6  # eight times an H100's L2, so that no input is still there on its next turn
BOUNDS = {torch.bfloat16: 2**-7, torch.float16: 2**-10, torch.float32: 1e-5, torch.float64: 1e-13}
PEER_BOUND = 0.05  # a peer is only asked not to be plainly wrong
SLOW_SECONDS = 0.003  # beside this, a launch costs too little to need a graph

Row = dict[str, Any]  # one line of a mode's results. It has a "failure" if something went wrong


def switch_off() -> None:
    """Take the switch's overrides out, or aten's calls would be timed through them. `disable`
    leaves them beside other threads, but none of the benchmark's is ever inside an op."""
    gemskit.disable()
    gemskit._switch.overrides.clear()


def failure(cause: BaseException) -> str:
    """One line for the report. The traceback goes to stderr."""
    traceback.print_exception(cause, limit=-4)
    return f"{type(cause).__name__}: {' '.join(str(cause).split())[:200]}"


@functools.cache
def _first_graph() -> tuple[torch.cuda.CUDAGraph, torch.cuda.Stream]:
    """Later graphs share its memory and its stream, so that they leave no memory behind."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph, stream=stream):
        torch.zeros(1, device="cuda")
    return graph, stream


def graph_us(function: Callable[..., Tensor], sets: Sequence[Sequence[Tensor]]) -> float:
    """Median time of one call, in a CUDA graph that makes one call on each set of inputs."""
    function(*sets[0])
    graph, (first, stream) = torch.cuda.CUDAGraph(), _first_graph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin(first.pool())
        try:
            results = [function(*inputs) for inputs in sets]  # alive, so each has its own memory
        finally:
            graph.capture_end()
    start = time.perf_counter()
    graph.replay()
    torch.cuda.synchronize()
    replays = min(max(int(0.02 / (time.perf_counter() - start)), 3), 15)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    graph.replay()  # keeps the GPU busy while the timed replays are queued
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    times = [before.elapsed_time(after) for before, after in itertools.pairwise(events)]
    return statistics.median(times) * 1000 / len(results)


def wall_seconds(function: Callable[..., object], inputs: Sequence[object], calls: int) -> float:
    """Wall time of one call, in a run of eager calls that ends when the GPU has finished them."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        function(*inputs)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def kernel_us(step: Callable[[], object], steps: int = 1) -> float:
    """The sum over one step's kernels, copies and fills. Later launches stay slower for it."""
    step()  # wakes the GPU's clocks
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        for _ in range(steps):
            step()
        torch.cuda.synchronize()
    kernels = [e for e in trace.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    return sum(kernel.time_range.elapsed_us() for kernel in kernels) / steps


def footprint(workload: Workload) -> tuple[list[tuple[Tensor, ...]], int, int]:
    """Sets of inputs to rotate over, the bytes that a call must move, and its scratch bytes."""
    inputs = workload.inputs("cuda")
    workload.gemskit()(*inputs)  # compiling makes garbage, and its collection may free tensors
    torch.cuda.reset_peak_memory_stats()
    result = workload.gemskit()(*inputs)
    stats = torch.cuda.memory_stats()
    scratch = stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"]
    moved = sum(tensor.nbytes for tensor in (*inputs, result))
    count = min(max(math.ceil(ROTATION_BYTES / moved), 4), 64)
    return [inputs] + [workload.inputs("cuda") for _ in range(count - 1)], moved, scratch


def error(result: Tensor, expected: Tensor) -> float:
    return float((result - expected).abs_().max() / expected.abs().max())


def free_cache(limit: int) -> None:
    """A capture cannot reclaim cached memory. But freeing is slow, and disturbs the next timing."""
    if torch.cuda.memory_reserved() > limit:
        _first_graph.cache_clear()
        torch.cuda.empty_cache()


def measure(workload: Workload, peers: Sequence[str]) -> Row:
    """Microseconds for the copy, gemskit and each peer, or in a word why a peer has no time."""
    row = workload.fields() | {"group": workload.group, "extra": workload.extra}
    try:
        free_cache(torch.cuda.get_device_properties().total_memory // 2)
        sets, moved, scratch = footprint(workload)
        expected, result = workload.reference(*sets[0]), workload.gemskit()(*sets[0])
        if not error(result, expected) <= BOUNDS[result.dtype]:
            return row | {"failure": f"off by {error(result, expected):.1e}"}
        buffers = [(torch.randn(moved // 8, device="cuda"),) for _ in sets]
        # The copy is timed on both sides, since a slow spell in it would flatter every share.
        before = min(graph_us(torch.clone, buffers), graph_us(torch.neg, buffers))
        ours = graph_us(workload.gemskit(), sets)
        after = min(graph_us(torch.clone, buffers), graph_us(torch.neg, buffers))
        times: dict[str, float | str] = {"copy": min(before, after), "gemskit": ours}
    except Exception as cause:
        return row | {"failure": failure(cause)}
    for name in peers:
        try:
            if function := PEERS[name](workload):
                # aten is the baseline even where it rounds an index differently.
                right = name == "aten" or error(function(*sets[0]), expected) <= PEER_BOUND
                times[name] = _peer_us(function, sets) if right else "wrong"
        except Exception as cause:  # the peer's failure is a result
            times[name], row[f"{name} raises"] = "raises", repr(cause)[:200]
    return row | {"us": times, "scratch": scratch / moved}


def _peer_us(function: Callable[..., Tensor], sets: Sequence[Sequence[Tensor]]) -> float:
    """As `graph_us`, but the best of three eager calls if each takes milliseconds."""
    times = []
    for inputs in sets[:3]:
        times.append(wall_seconds(function, inputs, 1))
        if times[-1] < SLOW_SECONDS:
            return graph_us(function, sets)
    return min(times) * 1e6


def growth(workload: Workload) -> Row:
    """By what factor time and memory grow at ten times the batch."""
    row = {"op": workload.op, "workload": workload.name}
    shape = list(workload.shape)
    shape[workload.dim == 0] *= 10
    try:
        time_1, memory_1 = _cost(workload)
        time_10, memory_10 = _cost(dataclasses.replace(workload, shape=shape))
    except Exception as cause:
        return row | {"failure": failure(cause)}
    return row | {"time": time_10 / time_1, "memory": memory_10 / memory_1}


def _cost(workload: Workload) -> tuple[float, int]:
    free_cache(torch.cuda.get_device_properties().total_memory // 4)
    sets, moved, scratch = footprint(workload)
    return graph_us(workload.gemskit(), sets), moved + scratch
