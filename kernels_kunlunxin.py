# SPDX-License-Identifier: Apache-2.0
"""gemskit's Triton kernels for Kunlunxin. gemskit.py says what each planner is given.

This file has never run on a Kunlunxin chip or been through its compiler. If you have one,
`python -m gemskit` checks it against aten.

It keeps to the language of Triton 3.0, and to these rules, which come from the vendor's own kernels
and compiler:

- Tiles are 1-D: a scalar base plus a unit-stride range, walked upward. Only that becomes a block
  transfer, so other layouts are made contiguous first.
- Each result is stored once, contiguously, under one `lanes < n` mask. Anything else is a scatter.
- A gather clamps its index, loads without a mask and selects, because code after a masked access
  is skipped when the mask's first lane is off.
- Masked lanes can hold anything, so `tl.where` stands in for `other=`.
- A sum drops lanes past 8,192, and bfloat16 tiles are reported to fail past 1,024.
- No atomics, `while`, `exp2` or libdevice: they lose updates, run slowly or give wrong values.
- A program takes a whole cluster, of which a P800 has 12, so each is given a long run of work.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

DTYPES = {torch.float16, torch.bfloat16, torch.float32}  # float64 would be computed as float32

_View = Any  # gemskit._View
_Launcher = Callable[..., None]

_BLOCK = 1024  # lanes in a tile, at most
_WORK = 16384  # elements for one program, at least
_PROGRAMS = 12 * 16  # at most; several to a cluster, so that they finish together


def _share(items: int, elements: int) -> tuple[tuple[int], int]:
    """A grid for `items` rows or tiles of `elements` each, and how many a program takes."""
    share = max(triton.cdiv(_WORK, elements), triton.cdiv(items, _PROGRAMS))
    return (triton.cdiv(items, share),), share


def _lanes(size: int) -> int:
    return max(64, min(triton.next_power_of_2(size), _BLOCK))  # one for each core, at least


@triton.jit
def _my_run(items, share):
    first = tl.program_id(0).to(tl.int64) * share
    return first, tl.minimum(first + share, items)


@triton.jit
def _read(base, count, fill, BLOCK: tl.constexpr):
    """The `count` elements from `base` on as float32, and then `fill`."""
    lanes = tl.arange(0, BLOCK)
    return tl.where(lanes < count, tl.load(base + lanes, lanes < count).to(tl.float32), fill)


@triton.jit
def _write(base, values, count, BLOCK: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    tl.store(base + lanes, values, lanes < count)


# ---- softmax and its backward --------------------------------------------------------------------


@triton.jit
def _softmax(out, x, rows, length, share, BLOCK: tl.constexpr):
    """One program takes a run of rows, and reads each twice: for its totals, then to write it."""
    first, stop = _my_run(rows, share)
    for row in range(first, stop):
        top = tl.full((BLOCK,), -float("inf"), tl.float32)
        total = tl.zeros((BLOCK,), tl.float32)
        for start in range(row * length, row * length + length, BLOCK):
            values = _read(x + start, row * length + length - start, -float("inf"), BLOCK)
            peak = tl.maximum(top, values)
            shift = tl.where(peak == -float("inf"), 0.0, peak)  # -inf minus -inf is NaN
            total = total * tl.exp(top - shift) + tl.exp(values - shift)
            top = peak
        row_top = tl.max(top, 0)
        scale = 1 / tl.sum(total * tl.exp(top - row_top), 0)
        for start in range(row * length, row * length + length, BLOCK):
            count = row * length + length - start
            values = _read(x + start, count, -float("inf"), BLOCK)
            _write(out + start, tl.exp(values - row_top) * scale, count, BLOCK)


@triton.jit
def _softmax_backward(out, grad, y, rows, length, share, BLOCK: tl.constexpr):
    """As _softmax, with a dot product for the totals."""
    first, stop = _my_run(rows, share)
    for row in range(first, stop):
        total = tl.zeros((BLOCK,), tl.float32)
        for start in range(row * length, row * length + length, BLOCK):
            count = row * length + length - start
            total += _read(grad + start, count, 0.0, BLOCK) * _read(y + start, count, 0.0, BLOCK)
        dot = tl.sum(total, 0)
        for start in range(row * length, row * length + length, BLOCK):
            count = row * length + length - start
            centred = _read(grad + start, count, 0.0, BLOCK) - dot
            _write(out + start, _read(y + start, count, 0.0, BLOCK) * centred, count, BLOCK)


def _along_rows(kernel: Any, sizes: tuple[int, int, int]) -> _Launcher:
    """Launch with the softmax axis moved last, since only that axis can be reduced."""
    outer, length, inner = sizes
    grid, share = _share(outer * inner, length)

    def launch(out: Tensor, *inputs: Tensor) -> None:
        rows = [x.reshape(sizes).transpose(1, 2).contiguous() for x in inputs]
        result = out if inner == 1 else out.new_empty(outer, inner, length)
        kernel[grid](result, *rows, outer * inner, length, share, BLOCK=_lanes(length))
        if inner > 1:
            out.view(sizes).copy_(result.transpose(1, 2))

    return launch


def softmax(x: _View) -> _Launcher:
    return _along_rows(_softmax, x.sizes)


def softmax_backward(grad: _View, y: _View) -> _Launcher:
    return _along_rows(_softmax_backward, y.sizes)


# ---- addmv ---------------------------------------------------------------------------------------


@triton.jit
def _addmv(
    out, bias, mat, vec, beta, alpha, rows, cols,
    ROWS: tl.constexpr, COLS: tl.constexpr, BY_COLUMN: tl.constexpr, BIAS: tl.constexpr,
):  # fmt: skip
    """One program writes ROWS results: it adds up scaled columns, or takes each row's dot."""
    first, stop = _my_run(rows, ROWS)
    result = tl.zeros((ROWS,), tl.float32)
    if BY_COLUMN:
        column = mat + first
        for col in range(cols):
            result += _read(column, stop - first, 0.0, ROWS) * tl.load(vec + col).to(tl.float32)
            column += rows
    else:
        for row in range(first, stop):
            total = tl.zeros((COLS,), tl.float32)
            for start in range(0, cols, COLS):
                terms = _read(mat + row * cols + start, cols - start, 0.0, COLS)
                total += terms * _read(vec + start, cols - start, 0.0, COLS)
            result = tl.where(tl.arange(0, ROWS) == row - first, tl.sum(total, 0), result)
    result *= alpha
    if BIAS:
        result += beta * _read(bias + first, stop - first, 0.0, ROWS)
    _write(out + first, result, stop - first, ROWS)


def addmv(bias: _View, mat: _View, vec: _View, beta: float, alpha: float) -> _Launcher:
    rows, cols = mat.sizes
    by_column = rows >= 64 and (cols < 64 or mat.walks[0] == (1,))
    height, width = (_lanes(rows // 12), 64) if by_column else (64, _lanes(cols))

    def launch(out: Tensor, bias: Tensor, mat: Tensor, vec: Tensor) -> None:
        _addmv[(triton.cdiv(rows, height),)](
            out, bias.contiguous() if beta else out, (mat.T if by_column else mat).contiguous(),
            vec.contiguous(), beta, alpha, rows, cols,
            ROWS=height, COLS=width, BY_COLUMN=by_column, BIAS=beta != 0,
        )  # fmt: skip

    return launch


# ---- upsample_nearest1d and its backward ---------------------------------------------------------


def _flat(kernel: Any, *args: float, **flags: bool) -> _Launcher:
    """Launch over the result as one flat array, with its size and a program's share first."""

    def launch(out: Tensor, x: Tensor) -> None:
        grid, share = _share(triton.cdiv(out.numel(), _BLOCK), _BLOCK)
        kernel[grid](out, x.contiguous(), out.numel(), share * _BLOCK, *args, BLOCK=_BLOCK, **flags)

    return launch


@triton.jit
def _source(o, ratio, inputs):
    return tl.minimum((o.to(tl.float32) * ratio).to(tl.int64), inputs - 1)


@triton.jit
def _upsample(out, x, numel, share, inputs, outputs, ratio, BLOCK: tl.constexpr):
    """One program writes a run of the flat result, each element from its source."""
    first, stop = _my_run(numel, share)
    for start in range(first, stop, BLOCK):
        flat = tl.minimum(start + tl.arange(0, BLOCK).to(tl.int64), numel - 1)
        values = tl.load(x + flat // outputs * inputs + _source(flat % outputs, ratio, inputs))
        _write(out + start, values, stop - start, BLOCK)


@triton.jit
def _readers_before(i, ratio, inputs, outputs, bits):
    """How many outputs read an input before i, found by bisection on the forward's own rule."""
    count = tl.zeros_like(i)
    for bit in range(bits):
        more = tl.minimum(count + (tl.full((), 1, tl.int64) << (bits - 1 - bit)), outputs)
        count = tl.where(_source(more - 1, ratio, inputs) < i, more, count)
    return count


@triton.jit
def _upsample_backward(out, grad, numel, share, inputs, outputs, ratio, bits, BLOCK: tl.constexpr):
    """One program writes a run of the flat result, each element the sum over its readers."""
    first, stop = _my_run(numel, share)
    for start in range(first, stop, BLOCK):
        flat = tl.minimum(start + tl.arange(0, BLOCK).to(tl.int64), numel - 1)
        low = _readers_before(flat % inputs, ratio, inputs, outputs, bits)
        count = _readers_before(flat % inputs + 1, ratio, inputs, outputs, bits) - low
        total = tl.zeros((BLOCK,), tl.float32)
        for tap in range(tl.max(count, 0)):
            values = tl.load(grad + flat // inputs * outputs + tl.minimum(low + tap, outputs - 1))
            total += tl.where(count > tap, values.to(tl.float32), 0.0)
        _write(out + start, total, stop - start, BLOCK)


def upsample_nearest1d(x: _View, outputs: int, ratio: float) -> _Launcher:
    return _flat(_upsample, x.sizes[1], outputs, ratio)


def upsample_nearest1d_backward(grad: _View, inputs: int, ratio: float) -> _Launcher:
    outputs = grad.sizes[1]
    return _flat(_upsample_backward, inputs, outputs, ratio, outputs.bit_length())


# ---- slice_backward and unfold_backward ----------------------------------------------------------


@triton.jit
def _unfold_backward(
    out, grad, numel, share, windows, inner, size, length, begin, step,
    OVERLAP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program writes a run of the flat result, each element from the windows that cover it."""
    first, stop = _my_run(numel, share)
    for start in range(first, stop, BLOCK):
        flat = tl.minimum(start + tl.arange(0, BLOCK).to(tl.int64), numel - 1)
        position = flat // inner % length - begin
        reached = tl.maximum(position, 0)
        window = tl.minimum(reached // step, windows - 1)  # the last one that starts by here
        line = grad + (flat // inner // length * windows * inner + flat % inner) * size
        if OVERLAP:
            result = tl.zeros((BLOCK,), tl.float32)
            for tap in range(tl.minimum(tl.cdiv(size, step), windows)):
                earlier = tl.maximum(window - tap, 0)
                k = reached - earlier * step
                values = tl.load(line + earlier * inner * size + tl.minimum(k, size - 1))
                result += tl.where((window + 1 > tap) & (k < size), values.to(tl.float32), 0.0)
        else:  # a copy, which keeps every bit
            k = reached - window * step
            values = tl.load(line + window * inner * size + tl.minimum(k, size - 1))
            result = tl.where((position == reached) & (k < size), values, tl.zeros_like(values))
        _write(out + start, result, stop - start, BLOCK)


def unfold_backward(grad: _View, length: int, start: int, step: int) -> _Launcher:
    _, windows, inner, size = grad.sizes
    return _flat(_unfold_backward, windows, inner, size, length, start, step, OVERLAP=size > step)
