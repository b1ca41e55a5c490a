"""Verify, then time, gemskit and its peers on a GPU. docs/performance.md has the method.

workloads  share of copy on the rows of workloads.jsonl (the default)
random     the same, beside aten, on calls drawn from a seed: large, log_softmax, small, lopsided
lengths    the same on drawn lengths of attention, vocabularies and upsampling, in half types
sweeps     the same over lengths, aspect ratios, stretch ratios, steps and windows
host       wall time of an eager call on a small input, and on a sampler's few long rows
compiles   kernels compiled while shapes change, and the time of a first call
scale      time and scratch memory at ten times each workload's batch
log_prob   its forward and backward, beside other losses, and in whole training steps
compiled   GPU time of steps under torch.compile, with aten's op, gemskit's and its kernel
programs   whole steps with the switch off and on

A wrong result or an error costs only its own row, and makes the exit status 1.
"""

import argparse
import itertools
import json
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch
import triton

import gemskit
from benchmark import (
    compiled,
    compiles,
    draw,
    host,
    losses,
    measure,
    prepare,
    programs,
    report,
    sweeps,
    workloads,
)
from benchmark.measure import Row
from benchmark.peers import PEERS
from benchmark.prepare import Task
from benchmark.workloads import Workload

SAVE_SECONDS = 2  # a run that is cut short loses no more than this
# A profiler slows all later launches. So these modes run last, the most bound by the host first.
PROFILED = ["programs", "log_prob", "compiled"]


class Mode(NamedTuple):
    chosen: int  # how many workloads or programs
    rows: Iterator[Row]  # measures as it is read
    show: Callable[[list[Row]], None]  # gets the rows that did not fail
    pooled: Sequence[Task] = ()  # for `prepare.run`
    local: Sequence[Task] = ()


def bench_workloads(args: argparse.Namespace) -> Mode:
    jobs = [(workload, args.peers) for workload in _chosen(workloads.load(), args)]
    return _share_of_copy(jobs, report.workloads)


def bench_random(args: argparse.Namespace) -> Mode:
    calls = draw.calls(args.seed, args.count, log_count=args.count // 5)
    calls += draw.small_calls(args.seed, args.count)
    calls += draw.lopsided_calls(args.seed, args.count // 10)
    # Given such a scale, aten's upsample backward skips most outputs, so its time says nothing.
    jobs = [(call, [] if call.scales else _quick(args.peers)) for call in _chosen(calls, args)]
    return _share_of_copy(jobs, report.random_calls)


def bench_lengths(args: argparse.Namespace) -> Mode:
    calls = _chosen(draw.length_calls(args.seed, 8), args)
    return _share_of_copy([(call, _quick(args.peers)) for call in calls], report.lengths)


def _quick(peers: list[str]) -> list[str]:
    """Those that need no compile for each shape."""
    return [peer for peer in peers if peer in ("aten", "other")]


def bench_log_prob(args: argparse.Namespace) -> Mode:
    chosen = [logits for logits in losses.LOGITS if re.search(args.name, logits.name)]
    models = [name for name in losses.MODELS if re.search(args.name, name)]

    def rows() -> Iterator[Row]:
        yield from map(losses.compare_step, models)  # before Liger's profiler slows the host
        yield from (losses.compare(logits, args.peers) for logits in chosen)
        yield losses.growth()

    warm_ups = [Task(losses.warm_up, (logits, args.peers)) for logits in chosen]
    return Mode(len(chosen) + len(models), rows(), report.losses, warm_ups)


def bench_sweeps(args: argparse.Namespace) -> Mode:
    def show(rows: list[Row]) -> None:
        report.sweeps(rows)
        if args.chart:
            sweeps.chart(rows, torch.cuda.get_device_name(), args.chart)

    points = _chosen(sweeps.workloads(), args)
    jobs = [(w, args.peers if sweeps.charted(w.op, w.name) else ["aten"]) for w in points]
    return _share_of_copy(jobs, show)


def bench_host(args: argparse.Namespace) -> Mode:
    chosen = _chosen(host.WORKLOADS, args)
    warm_ups = [Task(host.compare, (workload, 1)) for workload in chosen]
    return Mode(len(chosen), map(host.compare, chosen), report.table, local=warm_ups)


def bench_compiles(args: argparse.Namespace) -> Mode:
    """A count does not mind a crowded machine, so it is taken while the other modes compile."""
    names = [name for name in compiles.PROGRAMS if re.search(args.name, name)]
    counts = [Task(compiles.count, (name,)) for name in names]

    def rows() -> Iterator[Row]:
        yield from (task.result or compiles.count(*task.args) for task in counts)
        yield from compiles.first_calls()

    return Mode(len(names), rows(), report.compiles, counts)


def bench_scale(args: argparse.Namespace) -> Mode:
    chosen = [w for w in _chosen(workloads.load(), args) if w.group != "other"]
    rows = map(measure.growth, report.progress(chosen, "timing"))
    return Mode(len(chosen), rows, report.scale)


def bench_programs(args: argparse.Namespace) -> Mode:
    names = [name for name in programs.PROGRAMS if re.search(args.name, name)]
    warm_ups = [Task(programs.warm_up, (name,)) for name in names]
    return Mode(len(names), programs.compare(names), report.table, local=warm_ups)


def bench_compiled(args: argparse.Namespace) -> Mode:
    names = [name for name in compiled.STEPS if re.search(args.name, name)]
    warm_ups = [Task(compiled.warm_up, (name, way)) for name in names for way in compiled.WAYS]
    return Mode(len(names), map(compiled.compare, names), report.table, warm_ups)


MODES = {  # in the order in which their tasks start, the longest first
    "compiles": bench_compiles,
    "compiled": bench_compiled,
    "log_prob": bench_log_prob,
    "workloads": bench_workloads,
    "lengths": bench_lengths,
    "sweeps": bench_sweeps,
    "random": bench_random,
    "host": bench_host,
    "scale": bench_scale,
    "programs": bench_programs,
}


def _chosen(candidates: Iterable[Workload], args: argparse.Namespace) -> list[Workload]:
    return [w for w in candidates if w.op in (args.op or [w.op]) and re.search(args.name, w.name)]


def _share_of_copy(
    jobs: list[tuple[Workload, list[str]]], show: Callable[[list[Row]], None]
) -> Mode:
    """Each job is a workload and the peers to time on it."""
    rows = itertools.starmap(measure.measure, report.progress(jobs, "timing"))
    pooled = [Task(prepare.compile_calls, job) for job in jobs]
    peers = {peer for _, peers in jobs for peer in peers}
    start_peers = Task(prepare.compile_calls, (host.WORKLOADS[0], peers))
    return Mode(len(jobs), rows, show, pooled, [start_peers])


def run(name: str, mode: Mode, results: Row, path: str | None) -> bool:
    """Measure, save and print one mode. Returns whether all of it went well."""

    def save() -> float:
        if path:
            Path(path).write_text(json.dumps(results, indent=1))
        return time.perf_counter()

    rows = results[name] = []
    start = saved = time.perf_counter()
    try:
        for row in mode.rows:
            rows.append(row)
            if time.perf_counter() - saved > SAVE_SECONDS:
                saved = save()
        print(f"\n## {name} ({time.perf_counter() - start:.0f} s)")
        if good := [row for row in rows if "failure" not in row]:
            mode.show(good)
    except Exception as cause:  # the other modes may still run
        rows.append({"mode": name, "failure": measure.failure(cause)})
    save()
    if failed := [row for row in rows if "failure" in row]:
        print(f"\n{len(failed)} FAILED, and are left out above:")
        report.table(failed[:20])
    sys.stdout.flush()
    return not failed


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("modes", nargs="*", default=["workloads"], metavar="mode")
    parser.add_argument("--op", action="append", help="only this op; may be repeated")
    parser.add_argument("--name", default="", help="only names that match this regular expression")
    parser.add_argument("--peers", nargs="*", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--seed", type=int, default=0, help="of the random calls")
    parser.add_argument("--count", type=int, default=300, help="of the large random calls")
    parser.add_argument("--json", metavar="FILE", help="save every figure, as it comes")
    parser.add_argument("--chart", metavar="FILE", help="draw the row-length sweep (matplotlib)")
    args = parser.parse_args()
    if unknown := set(args.modes) - set(MODES):
        parser.error(f"unknown modes {sorted(unknown)}; they are {', '.join(MODES)}")
    if args.chart and "sweeps" not in args.modes:
        parser.error("--chart needs the mode sweeps")
    if args.count < 1:
        parser.error("--count must be at least 1")
    modes = {name: build(args) for name, build in MODES.items() if name in args.modes}
    if not (modes := {name: mode for name, mode in modes.items() if mode.chosen}):
        parser.error("--op and --name leave nothing to run")
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a GPU")

    card, start = torch.cuda.get_device_name(), time.perf_counter()
    prepare.run(
        [task for mode in modes.values() for task in mode.pooled],
        [task for mode in modes.values() for task in mode.local],
    )
    print(f"{card}, torch {torch.__version__}, Triton {triton.__version__}")
    print(f"backend {gemskit.backend('cuda')}, prepared in {time.perf_counter() - start:.0f} s")
    results: Row = {"card": card, "torch": torch.__version__, "triton": triton.__version__}
    results["seed"] = args.seed
    asked = dict.fromkeys(args.modes)  # each once, in the order given
    order = [name for name in asked if name not in PROFILED] + PROFILED
    passed = [run(name, modes[name], results, args.json) for name in order if name in modes]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
