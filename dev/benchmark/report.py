"""Each mode's rows, printed as Markdown."""

import collections
import operator
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from benchmark.measure import Row

_CALL = ("op", "dtype", "layout", "shape")
_OPTIONS = ("dim", "output_size", "scales", "start", "end", "size", "step")


def progress(items: Sequence[Any], label: str) -> Iterator[Any]:
    for done, item in enumerate(items):
        if sys.stderr.isatty() or done % 50 == 0:
            print(f"\r{label} {done + 1}/{len(items)}", end="", file=sys.stderr, flush=True)
        yield item
    print(file=sys.stderr)


def table(rows: Sequence[Row]) -> None:
    if not rows:
        return
    columns = list(dict.fromkeys(column for row in rows for column in row))
    print("\n| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    for row in rows:
        cells = [row.get(column, "") for column in columns]
        texts = [f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells]
        print("| " + " | ".join(texts) + " |")


def workloads(rows: list[Row]) -> None:
    for group, members in _split(rows, lambda row: row["group"]).items():
        table(
            [
                {"op": row["op"], f"workload ({group})": row["name"] + " *" * row["extra"]}
                | {"copy, µs": f"{row['us']['copy']:.1f}"}
                | _shares(row)
                for row in members
            ]
        )
        counted = [row for row in members if not row["extra"]] or members
        parts = _split(counted, lambda row: row["op"]) | {"all": counted}
        table(
            [
                {f"geometric mean ({group})": op, "rows": len(part)} | _means(part)
                for op, part in parts.items()
            ]
        )
        slowest = sorted(members, key=_share)[:5]
        print(f"\nslowest: {_listed(f'{_name(row)} {_share(row):.2f}' for row in slowest)}")
        print(f"over 3% behind a peer: {_listed(_losses(members, 0.03))}")
        print(f"most scratch memory: {max(row['scratch'] for row in members):.2%}")


def random_calls(rows: list[Row]) -> None:
    for group, members in _split(rows, lambda row: row["group"]).items():
        parts = {"all": members}
        for field in ("op", "layout", "dtype"):
            parts |= _split(members, operator.itemgetter(field))
        table([{f"calls ({group})": name} | _spread(part) for name, part in parts.items()])
        behind = [row for row in members if _losses([row], 0.05)]
        shown = sorted(members, key=_share)[:8]
        shown += [row for row in behind if row not in shown]
        table([{"slowest, or behind aten": _described(row)} | _shares(row) for row in shown])
        print(f"\nover 5% behind aten: {len(behind)}: {_listed(_losses(behind, 0.05))}")
        print(f"most scratch memory: {max(row['scratch'] for row in members):.2%}")


def sweeps(rows: list[Row]) -> None:
    lines = []
    for series, points in _split(rows, lambda row: _name(row).rsplit(" ", 1)[0]).items():
        worst = min(points, key=_share)
        mean = statistics.geometric_mean(map(_share, points))
        line = {"sweep": series, "points": len(points), "mean": mean, "worst": _share(worst)}
        lines.append(line | {"at": worst["name"].split()[-1]})
    table(lines)
    print(f"\nunder 0.5 of copy: {_listed(_name(row) for row in rows if _share(row) < 0.5)}")
    print(f"over 5% behind aten or another peer: {_listed(_losses(rows, 0.05))}")


def losses(rows: list[Row]) -> None:
    for kind in "logits", "growth", "step":
        table([row for row in rows if kind in row])


def lengths(rows: list[Row]) -> None:
    kinds = _split(rows, lambda row: f"{row['op']} {row['group']}")
    table([{"calls": kind} | _spread(members) for kind, members in kinds.items()])


def compiles(rows: list[Row]) -> None:
    table([row for row in rows if "program" in row])
    table([row for row in rows if "call" in row])


def scale(rows: list[Row]) -> None:
    table(sorted(rows, key=lambda row: -row["time"])[:5])
    print(f"\nmost growth in memory: {max(row['memory'] for row in rows):.2f}")


def _split(rows: list[Row], key: Callable[[Row], str]) -> dict[str, list[Row]]:
    parts = collections.defaultdict(list)
    for row in rows:
        parts[key(row)].append(row)
    return dict(parts)


def _shares(row: Row) -> dict[str, Any]:
    copy, times = row["us"]["copy"], row["us"].items()
    return {who: us if isinstance(us, str) else copy / us for who, us in times if who != "copy"}


def _share(row: Row) -> float:
    return _shares(row)["gemskit"]


def _means(rows: list[Row]) -> Row:
    """For gemskit, and for each peer that has a time on every row."""
    shares = [_shares(row) for row in rows]
    return {
        who: f"{statistics.geometric_mean(share[who] for share in shares):.3f}"
        for who in shares[0]
        if all(isinstance(share.get(who), float) for share in shares)
    }


def _spread(rows: list[Row]) -> Row:
    ranked, means = sorted(map(_share, rows)), _means(rows)
    line = {"count": len(rows), "geometric mean": means.pop("gemskit")}
    return line | {"tenth percentile": ranked[len(ranked) // 10], "worst": ranked[0]} | means


def _losses(rows: list[Row], margin: float) -> list[str]:
    return [
        f"{_name(row)} ({row['us']['gemskit'] / us - 1:.0%} behind {peer})"
        for row in rows
        for peer, us in row["us"].items()
        if peer != "copy" and isinstance(us, float) and row["us"]["gemskit"] > us * (1 + margin)
    ]


def _name(row: Row) -> str:
    return f"{row['op']} {row['name']}"


def _described(row: Row) -> str:
    options = [f"{option}={row[option]}" for option in _OPTIONS if option in row]
    return " ".join([f"{row['name']}:", *(str(row[field]) for field in _CALL), *options])


def _listed(items: Iterable[str]) -> str:
    return "; ".join(items) or "none"
