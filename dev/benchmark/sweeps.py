"""Workloads of one size and many shapes, to find cliffs and extremes that random calls miss."""

from collections.abc import Iterator
from typing import Any

from benchmark.workloads import Workload

BYTES = 2**27  # in each workload's largest tensor
DTYPE = "bfloat16"  # a half type has the least time for each element, and the most to align

# Each power of two is where a tile is full, and one more is where the next is emptiest.
LENGTHS = sorted(
    {2**power + more for power in range(1, 17) for more in (0, 1)}
    | {7, 24, 49, 100, 197, 1000, 3000, 12288, 24576, 24584, 50257, 2**18, 2**20 - 1, 2**20}
)
STRIDED_LENGTHS = [2, 3, 19, 32, 33, 150, 256, 257, 512, 513, 1024, 1025, 2048, 2049, 8192]
STRIDED_LENGTHS += [2**16 + 1, 2**18, 2**20]
COLUMNS = [2, 3, 8, 33, 64, 520, 1001, 4096, 2**14, 2**16, 2**18, 2**21, 2**23]
RATIOS = [1 / 8, 1 / 3, 0.9, 1, 1.5, 2, 3, 4, 7, 8, 16, 32, 100, 1000]
SLICES = [(5, 1), (128, 2), (4096, 1), (4099, 3), (4096, 100)]  # length and step
WINDOWS = [(2, 1), (3, 1), (3, 2), (3, 3), (5, 8), (7, 1), (16, 1), (16, 4), (25, 10), (32, 1)]
WINDOWS += [(64, 3), (64, 8), (255, 5), (400, 160), (1024, 1), (1024, 16), (1024, 1024)]


def workloads() -> Iterator[Workload]:
    """Each is named "<series> <point>"."""
    count = BYTES // 2
    for op in ("softmax", "softmax_backward"):
        for n in LENGTHS:
            yield Workload(op, f"last-axis {DTYPE} {n}", DTYPE, [count // n, n])
    for n in STRIDED_LENGTHS:
        yield Workload("softmax", f"strided {DTYPE} {n}", DTYPE, [n, count // n // 8 * 8], dim=0)
    for layout in ("contiguous", "transposed"):
        for n in COLUMNS:
            yield Workload("addmv", f"{layout} {DTYPE} {n}", DTYPE, [count // n, n], layout)
    for op in ("upsample_nearest1d", "upsample_nearest1d_backward"):
        for ratio in RATIOS:
            inputs = 4000 if ratio < 100 else 400
            outputs = round(inputs * ratio)
            shape = [1, count // max(inputs, outputs), inputs]
            yield Workload(op, f"ratio {DTYPE} {ratio:.3g}", DTYPE, shape, output_size=outputs)
    for n, step in SLICES:
        name, shape = f"length/step {DTYPE} {n}/{step}", [count // n // 8 * 8, n]
        yield Workload("slice_backward", name, DTYPE, shape, dim=1, start=1, end=n, step=step)
    for size, step in WINDOWS:
        name = f"window/step {DTYPE} {size}/{step}"
        shape = [count // max((16384 - size) * size // step, 16384), 16384]
        yield Workload("unfold_backward", name, DTYPE, shape, dim=1, size=size, step=step)


def charted(op: str, name: str) -> bool:
    return op == "softmax" and name.startswith("last-axis")


def chart(rows: list[dict[str, Any]], card: str, path: str) -> None:
    """Share of copy against row length, for gemskit and each peer."""
    from matplotlib import pyplot

    times = {
        int(row["name"].split()[-1]): row["us"] for row in rows if charted(row["op"], row["name"])
    }
    timed = dict.fromkeys(name for row in times.values() for name in row if name != "copy")
    figure, panels = pyplot.subplots(1, 2, figsize=(10, 3.8), sharey=True, layout="constrained")
    for odd, axes in enumerate(panels):
        for name in timed:
            lengths = [n for n in times if n % 2 == odd and isinstance(times[n].get(name), float)]
            axes.plot(
                lengths,
                [times[n]["copy"] / times[n][name] for n in lengths],
                marker=".",
                label="torch.compile" if name == "compile" else name,
                linewidth=2.2 if name == "gemskit" else 0.9,
                zorder=3 if name == "gemskit" else 2,
            )
        axes.set_xscale("log", base=2)
        axes.set(xlabel=f"{'odd' if odd else 'even'} row length", ylim=(0, 1.05))
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("share of copy")
    figure.suptitle(f"softmax of {BYTES >> 20} MiB of {DTYPE} on an {card}", fontsize=11)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)
