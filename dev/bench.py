"""Verify, then time, gemskit and its peers on a GPU. docs/performance.md has the method.

workloads  share of copy on the rows of workloads.jsonl (the default)
sweeps     the same over lengths, aspect ratios, stretch ratios, steps and windows
host       wall time of an eager call on a small input
scale      time and scratch memory at ten times each workload's batch
programs   whole steps with the switch off and on
"""

import argparse
import contextlib
import dataclasses
import json
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent))

import measure
import programs
import sweeps
import torch
import triton
import workloads
from peers import PEERS
from workloads import Workload

Row = dict[str, Any]
Job = tuple[Workload, list[str]]  # and the peers to time on it

# Share of copy to reach: all rows, each softmax op, each other op, the worst row.
TARGETS = {"H100": (0.92, 0.85, 0.93, 0.65), "H200": (0.88, 0.78, 0.90, 0.58)}
LATENCY_BOUND = "sampling-8"


def table(rows: Sequence[Row]) -> None:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    print("\n| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    for row in rows:
        cells = [row.get(column, "") for column in columns]
        print("| " + " | ".join(f"{c:.2f}" if isinstance(c, float) else c for c in cells) + " |")


def progress(items: Sequence[Any], label: str) -> Iterator[Any]:
    for done, item in enumerate(items):
        if sys.stderr.isatty() or done % 50 == 0:
            print(f"\r{label} {done + 1}/{len(items)}", end="", file=sys.stderr, flush=True)
        yield item
    print(file=sys.stderr)


def shares(row: Row) -> dict[str, Any]:
    copy, times = row["us"]["copy"], row["us"].items()
    return {who: us if isinstance(us, str) else copy / us for who, us in times if who != "copy"}


def behind(rows: list[Row], peers: Sequence[str], margin: float) -> str:
    losses = [
        f"{row['op']} {row['name']} ({row['us']['gemskit'] / us - 1:.0%} behind {peer})"
        for row in rows
        for peer, us in row["us"].items()
        if peer in peers and isinstance(us, float) and row["us"]["gemskit"] > us * (1 + margin)
    ]
    return "; ".join(losses) or "none"


def _compile(job: Job) -> None:
    """Fill the compilers' caches. What autotuners choose on a crowded GPU is thrown away."""
    workload, peers = job
    inputs = workload.inputs("cuda")
    workload.gemskit()(*inputs)
    for peer in set(peers) - {"aten"}:
        with contextlib.suppress(Exception):  # the timed run reports it
            if function := PEERS[peer](workload):
                function(*inputs)
    torch.cuda.empty_cache()


def _start_compiler(scratch: str) -> None:
    os.environ["FLAGGEMS_CACHE_DIR"] = f"{scratch}/{os.getpid()}"
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    import torch._inductor.config

    torch._inductor.config.autotune_local_cache = False


def run(jobs: list[Job]) -> list[Row]:
    workers = min(os.cpu_count() or 1, torch.cuda.mem_get_info()[0] >> 32, len(jobs)) or 1
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch:
        with context.Pool(workers, _start_compiler, (scratch,)) as pool:
            pending = [pool.apply_async(_compile, (job,)) for job in jobs]
            for result in progress(pending, "compiling"):
                result.get()
    return [measure.measure(*job) for job in progress(jobs, "timing")]


def bench_workloads(chosen: list[Workload], peers: list[str]) -> list[Row]:
    rows = run([(workload, peers) for workload in chosen])
    table(
        [
            {"op": row["op"], "workload": row["name"] + " *" * row["extra"]}
            | {"copy, µs": f"{row['us']['copy']:.1f}"}
            | shares(row)
            for row in rows
        ]
    )
    counted = [row for row in rows if not row["extra"]] or rows
    card = next((card for card in TARGETS if card in torch.cuda.get_device_name()), "H100")
    overall, softmax, other, worst = TARGETS[card]
    means = []
    for op in [*dict.fromkeys(row["op"] for row in counted), "all"]:
        group = [shares(row) for row in counted if op in (row["op"], "all")]
        line: Row = {"geometric mean": op}
        line[f"{card} target"] = overall if op == "all" else softmax if "softmax" in op else other
        for who in ["gemskit", *peers]:
            if all(isinstance(share.get(who), float) for share in group):
                line[who] = f"{statistics.geometric_mean(share[who] for share in group):.3f}"
        means.append(line)
    table(means)
    slowest = sorted(rows, key=lambda row: shares(row)["gemskit"])[:5]
    named = (f"{row['op']} {row['name']} {shares(row)['gemskit']:.2f}" for row in slowest)
    print(f"\nslowest (target {worst}, {LATENCY_BOUND} aside): {'; '.join(named)}")
    print(f"over 3% behind a peer: {behind(rows, peers, 0.03)}")
    print(f"most scratch memory (target 2%): {max(row['scratch'] for row in rows):.2%}")
    return rows


def bench_sweeps(chosen: list[Workload], peers: list[str]) -> list[Row]:
    rows = run([(w, peers if sweeps.charted(w.op, w.name) else ["aten"]) for w in chosen])
    series: dict[str, dict[str, float]] = {}
    for row in rows:
        name, point = row["name"].rsplit(" ", 1)
        series.setdefault(f"{row['op']} {name}", {})[point] = shares(row)["gemskit"]
    table(
        [
            {"sweep": name, "points": str(len(points))}
            | {"mean": statistics.geometric_mean(points.values()), "worst": min(points.values())}
            | {"at": min(points, key=points.__getitem__)}
            for name, points in series.items()
        ]
    )
    low = [f"{row['op']} {row['name']}" for row in rows if shares(row)["gemskit"] < 0.5]
    print(f"\nunder 0.5 of copy: {'; '.join(low) or 'none'}")
    print(f"over 5% behind aten: {behind(rows, ['aten'], 0.05)}")
    return rows


def bench_host(chosen: list[Workload]) -> list[Row]:
    rows = []
    for workload in chosen:
        ours, aten = measure.host_us([workload.gemskit(), workload.aten()], workload.inputs("cuda"))
        target = 2.5 if workload.op.startswith(("softmax", "upsample")) else 1.0
        times = {"gemskit, µs": f"{ours:.1f}", "aten, µs": f"{aten:.1f}"}
        rows.append({"op": workload.op, **times, "ratio": ours / aten, "target": target})
    table(rows)
    return rows


def bench_scale(chosen: list[Workload]) -> list[Row]:
    rows = []
    for workload in progress(chosen, "timing"):
        shape = list(workload.shape)
        shape[workload.dim == 0] *= 10
        costs = []
        for sized in (workload, dataclasses.replace(workload, shape=shape)):
            sets, moved, scratch = measure.footprint(sized)
            costs.append((measure.graph_us(sized.gemskit(), sets), moved + scratch))
            del sets
            torch.cuda.empty_cache()
        growth = {"time": costs[1][0] / costs[0][0], "memory": costs[1][1] / costs[0][1]}
        rows.append({"op": workload.op, "workload": workload.name, **growth})
    table(sorted(rows, key=lambda row: -row["time"])[:5])
    print(f"\nmost growth in memory: {max(row['memory'] for row in rows):.2f}")
    return rows


def bench_programs(names: list[str]) -> list[Row]:
    rows = []
    for name in progress(names, "timing"):
        try:
            rows.append(programs.compare(name))
        except ModuleNotFoundError as missing:
            rows.append({"program": f"{name} (needs {missing.name})"})
        torch.cuda.empty_cache()
    table(rows)
    return rows


def small_workloads() -> list[Workload]:
    matrix, signal = ("small", "float32", [8, 128]), ("small", "float32", [1, 8, 128])
    return [
        *(Workload(op, *matrix) for op in ("softmax", "softmax_backward", "addmv")),
        Workload("upsample_nearest1d", *signal, output_size=256),
        Workload("upsample_nearest1d_backward", *signal, output_size=256),
        Workload("slice_backward", *matrix, dim=1, start=0, end=128, step=2),
        Workload("unfold_backward", *matrix, dim=1, size=4, step=2),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("modes", nargs="*", default=["workloads"], metavar="mode")
    parser.add_argument("--op", action="append", help="only this op; may be repeated")
    parser.add_argument("--name", default="", help="only names that match this regular expression")
    parser.add_argument("--peers", nargs="*", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--json", metavar="FILE", help="save every figure")
    parser.add_argument("--chart", metavar="FILE", help="draw the row-length sweep (matplotlib)")
    args = parser.parse_args()

    def choose(candidates: Any) -> list[Workload]:
        chosen = [w for w in candidates if w.op in (args.op or [w.op])]
        if not (chosen := [w for w in chosen if re.search(args.name, w.name)]):
            parser.error("--op and --name leave nothing to run")
        return chosen

    modes = {
        "workloads": lambda: bench_workloads(choose(workloads.load()), args.peers),
        "sweeps": lambda: bench_sweeps(choose(sweeps.workloads()), args.peers),
        "host": lambda: bench_host(choose(small_workloads())),
        "scale": lambda: bench_scale(choose(workloads.load())),
        "programs": lambda: bench_programs(
            [p for p in programs.PROGRAMS if re.search(args.name, p)]
        ),
    }
    if unknown := set(args.modes) - set(modes):
        parser.error(f"unknown modes {sorted(unknown)}; they are {', '.join(modes)}")
    if args.chart and "sweeps" not in args.modes:
        parser.error("--chart needs the mode sweeps")
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a GPU")
    card = torch.cuda.get_device_name()
    print(f"{card}, torch {torch.__version__}, Triton {triton.__version__}")
    results: Row = {"card": card, "torch": torch.__version__, "triton": triton.__version__}
    for mode in args.modes:
        results[mode] = modes[mode]()
        if args.json:
            Path(args.json).write_text(json.dumps(results, indent=1))
    if args.chart:
        sweeps.chart(results["sweeps"], card, args.chart)


if __name__ == "__main__":
    main()
