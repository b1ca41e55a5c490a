"""Work that is done on every core before anything is timed: above all, compiling."""

import concurrent.futures
import contextlib
import dataclasses
import gc
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import torch

from benchmark import measure
from benchmark.peers import PEERS
from benchmark.report import progress
from benchmark.workloads import Workload


@dataclasses.dataclass
class Task:
    function: Callable[..., Any]
    args: tuple
    result: Any = None  # stays None if it fails


def compile_calls(workload: Workload, peers: Sequence[str]) -> None:
    """Fill the compilers' caches. What autotuners choose on a crowded GPU is thrown away."""
    measure.free_cache(2**30)
    inputs = workload.inputs("cuda")
    workload.gemskit()(*inputs)
    for peer in set(peers) - {"aten"}:
        with contextlib.suppress(Exception):  # the timed run reports it
            if function := PEERS[peer](workload):
                function(*inputs)


def run(pooled: Sequence[Task], local: Sequence[Task]) -> None:
    """Run `pooled` in other processes. `local` only warms this one, while it would be idle."""
    if not pooled:
        return
    by_memory = torch.cuda.mem_get_info()[0] >> 32
    workers = min(len(os.sched_getaffinity(0)), by_memory, len(pooled)) or 1
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as scratch,
        concurrent.futures.ProcessPoolExecutor(workers, context, _start, (scratch,)) as pool,
    ):
        futures = [pool.submit(_attempt, task) for task in pooled]
        for task in local:
            _attempt(task)
        for task, future in progress(list(zip(pooled, futures, strict=True)), "compiling"):
            with contextlib.suppress(concurrent.futures.BrokenExecutor):
                task.result = future.result()
    gc.collect()
    torch.cuda.empty_cache()


def _attempt(task: Task) -> Any:
    with contextlib.suppress(Exception):  # the timed run meets it again, and reports it
        return task.function(*task.args)


def _start(scratch: str) -> None:
    os.environ["FLAGGEMS_CACHE_DIR"] = f"{scratch}/{os.getpid()}"
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    import torch._inductor.config

    torch._inductor.config.autotune_local_cache = False
