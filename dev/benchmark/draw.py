"""Random calls from a seed: what a user might send, not what the tiles were tuned on."""

import math
import random
from typing import Any

import torch

from benchmark.workloads import Workload

# Each with its weight.
OPS = {
    "softmax": 2,
    "softmax_backward": 1,
    "addmv": 1,
    "upsample_nearest1d": 1,
    "upsample_nearest1d_backward": 1,
    "slice_backward": 1,
    "unfold_backward": 1,
}
LOG_OPS = {"log_softmax": 1, "log_softmax_backward": 1}
DTYPES = {"bfloat16": 2, "float32": 2, "float16": 1}
LAYOUTS = {"dense": 6, "swapped": 1, "channels_last": 1, "cropped": 1}

BYTES, SMALL_BYTES = (32e6, 128e6), (0.1e6, 32e6)  # in a call's largest tensor
AXIS_IS_LAST = 0.6

Fields = dict[str, Any]  # of a Workload


def calls(seed: int, count: int, log_count: int = 0) -> list[Workload]:
    """`count` calls in the group "random", then `log_count` in "log". Each draw is on its own."""
    main, log = random.Random(f"{seed}"), random.Random(f"{seed} log")
    return [
        *(_call(main, OPS, BYTES, "random", index) for index in range(count)),
        *(_call(log, LOG_OPS, BYTES, "log", index) for index in range(log_count)),
    ]


def small_calls(seed: int, count: int) -> list[Workload]:
    rng = random.Random(f"{seed} small")
    return [_call(rng, OPS, SMALL_BYTES, "small", index) for index in range(count)]


LENGTHS = {  # kinds of row that models have: (shortest, longest, whether 8 divides the length)
    "odd rows to 8,191": (1025, 8191, False),
    "odd rows to 16,383": (8193, 16383, False),
    "aligned rows to 49,152": (16392, 49152, True),
    "odd vocabularies": (30000, 250000, False),
}


def length_calls(seed: int, count: int) -> list[Workload]:
    """Dense half-type calls of 128 MiB: `count` lengths of each kind, and of upsampling."""
    rng, drawn = random.Random(f"{seed} lengths"), []
    for index in range(count):
        dtype = rng.choice(["bfloat16", "float16"])
        for kind, (low, high, aligned) in LENGTHS.items():
            length = round(_log_uniform(rng, low, high))
            length = length // 8 * 8 if aligned else length | 1
            shape = [2**26 // length, length]
            for op in "softmax", "log_softmax", "softmax_backward":
                drawn.append(Workload(op, f"length-{length}", dtype, shape, group=kind))
        factor, length = 2 ** (index % 4 + 1), _size(rng, 256, 8192)
        shape = [8, 2**23 // (length * factor), length]
        fields: Fields = {"output_size": length * factor, "group": "by 2 to 16"}
        for op in "upsample_nearest1d", "upsample_nearest1d_backward":
            drawn.append(Workload(op, f"length-{length}x{factor}", dtype, shape, **fields))
    return drawn


def lopsided_calls(seed: int, count: int) -> list[Workload]:
    """In turn: a tiny slice of a huge result, addmv with a few huge rows, and an upsample backward
    whose scale gives most outputs to the last input or to the first."""
    rng, drawn = random.Random(f"{seed} lopsided"), []
    for index in range(count):
        [dtype] = rng.choices(list(DTYPES), list(DTYPES.values()))
        elements = int(_log_uniform(rng, *BYTES) / getattr(torch, dtype).itemsize)
        rows = round(_log_uniform(rng, 1, 16))
        length = _size(rng, elements // rows, elements // rows + 1)
        fields: Fields = {"op": "addmv", "shape": [rows, length]}
        if index % 3 == 0:
            start = rng.randrange(length // 2)
            end = start + _size(rng, 1, 4096)
            fields |= {"op": "slice_backward", "start": start, "end": end}
        elif index % 3 == 2:
            outputs = length // 16
            fields = {"op": "upsample_nearest1d_backward", "shape": [rows, 16, outputs // 4]}
            fields |= {"output_size": outputs, "scales": rng.choice([0.01, 0.4, 1e7])}
        fields |= {"name": f"lopsided-{index}", "dtype": dtype, "layout": "dense"}
        drawn.append(Workload(group="lopsided", **fields))
    return drawn


def _call(
    rng: random.Random, ops: dict[str, int], span: tuple[float, float], group: str, index: int
) -> Workload:
    op, dtype, layout = (
        rng.choices(list(weights), list(weights.values()))[0] for weights in (ops, DTYPES, LAYOUTS)
    )
    itemsize, last = getattr(torch, dtype).itemsize, rng.random() < AXIS_IS_LAST
    while True:  # only the sizes are drawn again, so that the choices above keep their odds
        elements = int(_log_uniform(rng, *span) / itemsize)
        fields, largest = _sizes(rng, op, elements, last)
        if span[0] <= largest * itemsize <= span[1]:
            return Workload(op, f"{group}-{index}", dtype, layout=layout, group=group, **fields)


def _sizes(rng: random.Random, op: str, elements: int, last: bool) -> tuple[Fields, int]:
    """A call whose largest tensor has up to `elements` elements, and how many it has."""
    if op == "addmv":
        columns = _size(rng, 4, 262144)
        rows = elements // columns
        return {"shape": [rows, columns]}, rows * columns
    if op.startswith("upsample"):
        inputs, channels = _size(rng, 8, 32768), _size(rng, 1, 1024)
        outputs = round(inputs * rng.choice([2, 3, 4, 5, 8, 10, 256, 0.5, rng.uniform(0.3, 4)]))
        each = channels * max(inputs, outputs)
        batch = elements // each
        return {"shape": [batch, channels, inputs], "output_size": outputs}, batch * each

    fields: Fields = {"dim": 2}
    if op == "slice_backward":
        length = along = _size(rng, 4, 65536)
        half, third = length // 2, length // 3
        kept = [(1, length), (0, length - 1), (0, half), (half, length), (third, 2 * third)]
        start, end = rng.choice(kept)
        fields |= {"start": start, "end": end, "step": rng.choice([1, 2, 3])}
    elif op == "unfold_backward":
        size = _size(rng, 2, 2048)
        length = _size(rng, 4 * size, 200 * size)
        dense = size // 8 if size >= 32 else 1
        step = max(rng.choice([size, size // 2, round(size * 0.4), size // 4, dense]), 1)
        along = max(length, ((length - size) // step + 1) * size)
        fields |= {"size": size, "step": step}
    else:
        length = along = _size(rng, 2, 262144)
    behind = [] if last else [_size(rng, 2, 65536)]
    each = along * math.prod(behind)
    rest = elements // each
    first = max(min(_size(rng, 1, 64), rest), 1)
    second = rest // first
    return fields | {"shape": [first, second, length, *behind]}, first * second * each


def _size(rng: random.Random, low: int, high: int) -> int:
    size = round(_log_uniform(rng, low, high))
    return -(-size // 8) * 8 if rng.random() < 0.5 else size


def _log_uniform(rng: random.Random, low: float, high: float) -> float:
    return low * (high / low) ** rng.random()
