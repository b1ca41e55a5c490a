# SPDX-License-Identifier: Apache-2.0
"""gemskit's Triton kernels for SpacemiT's RISC-V CPUs. gemskit.py says what each planner is given.

This file has never run on a SpacemiT chip, only through the open passes of its compiler and then on
x86. If you have the chip, `python -m gemskit` checks the file against aten.

A short shared top is followed by one section for each op. A section needs only the top, so delete
those that you do not want: their ops go to aten. In each, a planner named as the op looks at shapes
once and returns the `launch(out, *inputs)` that serves every call like it.

The file keeps to these rules, which come from the vendor's compiler and tutorial:

- A handful of programs each loop over their share of the tiles. Dispatch is costly, and older
  runtimes silently drop grids over 512.
- A tile that is loaded or stored has 64 to 8,192 elements. More overflows a worker's 256 KB of
  local memory, and a reduction along fewer than a vector's picks up garbage.
- Plain pointers, `index < n` masks and a scalar `other` lower to a fill and a block copy.
- Any other load goes through _gather. Where a load is regular along one dim and gathered along the
  other, the compiler silently drops the offset of the regular one.
- `index >= 0` is assumed true, so an index that may be negative is clamped and the value selected,
  and no comparison is written with `>=` or `<=`.
- No block pointers, atomics, `tl.gather`, `while` or libdevice: they do not lower.
- Values widen to float32 as they are loaded, since float16 division and max would stay float16.
  Lanes are reduced once, after the loop.
- A compile takes many seconds, so sizes are never specialised and a kernel has two tile shapes.
- No tensor is passed twice if it is written. Driven from an x86 host, the launcher copies each
  argument apart and writes all of them back in order, so a stale input would replace the result.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

VERSION = "0.3.0"  # gemskit.py takes no other than its own
DTYPES = {torch.float16, torch.float32}  # bfloat16 aborts the compiler

_Launcher = Callable[..., None]
_Int: TypeAlias = tl.int64
_Float: TypeAlias = tl.float32

_PROGRAMS = 8  # one for each of a K3's vector cores


class _Tile(NamedTuple):
    """What a program holds at once. At 16 KB in float32, several fit in its local memory."""

    rows: int
    cols: int


_SQUARE = _Tile(rows=64, cols=64)
_WIDE = _Tile(rows=4, cols=1024)


def _tile_for(cols: int) -> _Tile:
    """Long block copies are quicker, but not once three quarters of their lanes are masked."""
    return _WIDE if cols > _WIDE.cols // 4 else _SQUARE


def _kernel(function: Callable[..., None]) -> Any:
    """triton.jit, except that the value of an _Int never causes another compile."""
    parameters = inspect.signature(function).parameters.values()
    integers = [parameter.name for parameter in parameters if parameter.annotation is _Int]
    return triton.jit(function, do_not_specialize=integers)


def _bind(kernel: Any, tile: _Tile, **named: float) -> _Launcher:
    """Bind all but a kernel's pointers, with the tile as ROWS and COLS. Inputs that are not
    contiguous are copied at launch."""

    def launch(out: Tensor, *inputs: Tensor) -> None:
        dense = [tensor.contiguous() for tensor in inputs]
        kernel[(_PROGRAMS,)](out, *dense, **named, ROWS=tile.rows, COLS=tile.cols)

    return launch


def _around(shape: Sequence[int], dim: int) -> tuple[int, int, int]:
    """A shape as (outer, dim's size, inner): (2, 3, 4, 5, 6) around dim 2 is (6, 4, 30)."""
    return math.prod(shape[:dim]), math.prod(shape[dim : dim + 1]), math.prod(shape[dim + 1 :])


@triton.jit
def _my_run(tiles):
    """This program's share of range(tiles), as (first, stop)."""
    share = tl.cdiv(tiles, tl.num_programs(0))
    first = tl.program_id(0) * share
    return first, tl.minimum(first + share, tiles)


@triton.jit
def _my_tiles(rows, cols, ROWS: tl.constexpr, COLS: tl.constexpr):
    """This program's share of the tiles that cover a (rows, cols) result, counted row by row."""
    return _my_run(tl.cdiv(rows, ROWS) * tl.cdiv(cols, COLS))


@triton.jit
def _indices(tile, rows, cols, ROWS: tl.constexpr, COLS: tl.constexpr):
    """One of those tiles: its (ROWS, 1) rows, its (1, COLS) columns, and which lie inside."""
    across = tl.cdiv(cols, COLS)
    row = (tile // across * ROWS + tl.arange(0, ROWS))[:, None]
    col = (tile % across * COLS + tl.arange(0, COLS))[None, :]
    return row, col, (row < rows) & (col < cols)


@triton.jit
def _gather(pointer, row_offsets, col_offsets, inside):
    """Load each lane from its row's offset plus its column's. No sum is negative: the maximum only
    hides the two parts from the compiler, which would drop the row's."""
    return tl.load(pointer + tl.maximum(row_offsets + col_offsets, 0), inside, 0.0)


@_kernel
def _gemskit_trial(x_ptr, BLOCK: tl.constexpr):
    """x = x + 1, for BLOCK elements."""
    lanes = tl.arange(0, BLOCK)
    tl.store(x_ptr + lanes, tl.load(x_ptr + lanes) + 1)


def trial(x: Tensor) -> None:
    """Launch one small kernel on 64 float32 values. Raises if the device cannot run this file."""
    _gemskit_trial[(1,)](x, BLOCK=64)


# ---- softmax -------------------------------------------------------------------------------------
# Tensors are one batch of (rows, length), or (batches, length, rows) if STRIDED, which is when dim
# is not the last. A row is `length` elements that share one softmax. A program takes bands of ROWS
# rows, and reads each band twice in tiles of COLS: once for its totals and once to write it. The
# store casts to the result's dtype.


@triton.jit
def _band_tile(
    band, first_col, rows, length, STRIDED: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr
):
    """The offsets of a band's tile from `first_col` on, and which of them lie inside."""
    bands = tl.cdiv(rows, ROWS)  # in one batch
    row = (band % bands * ROWS + tl.arange(0, ROWS))[:, None]
    col = (first_col + tl.arange(0, COLS).to(tl.int64))[None, :]
    if STRIDED:
        offsets = band // bands * length * rows + col * rows + row
    else:
        offsets = row * length + col
    return offsets, (row < rows) & (col < length)


@_kernel
def _gemskit_softmax(
    y_ptr, x_ptr, batches: _Int, rows: _Int, length: _Int,
    LOG: tl.constexpr, STRIDED: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """y = exp(x - top) / total, or if LOG y = (x - top) - log(total),
    where top = max(x) and total = sum(exp(x - top)).

    Each lane keeps a top and a total of its own, and rescales the total when its top rises.
    """
    first, stop = _my_run(batches * tl.cdiv(rows, ROWS))
    for band in range(first, stop):
        tops = tl.full((ROWS, COLS), -float("inf"), tl.float32)
        totals = tl.zeros((ROWS, COLS), tl.float32)
        for col in range(0, length, COLS):
            at, inside = _band_tile(band, col, rows, length, STRIDED, ROWS, COLS)
            x = tl.load(x_ptr + at, inside, -float("inf")).to(tl.float32)
            risen = tl.maximum(tops, x)
            shift = tl.where(risen == -float("inf"), 0.0, risen)  # -inf minus -inf is NaN
            totals = totals * tl.exp(tops - shift) + tl.exp(x - shift)
            tops = risen
        top = tl.max(tops, 1)[:, None]
        total = tl.sum(totals * tl.exp(tops - top), 1)[:, None]
        for col in range(0, length, COLS):
            at, inside = _band_tile(band, col, rows, length, STRIDED, ROWS, COLS)
            x = tl.load(x_ptr + at, inside, 0.0).to(tl.float32)
            if LOG:
                y = (x - top) - tl.log(total)  # a large top would swallow the log if added to it
            else:
                y = tl.exp(x - top) * (1 / total)
            tl.store(y_ptr + at, y, inside)


@_kernel
def _gemskit_softmax_backward(
    dx_ptr, dy_ptr, y_ptr, batches: _Int, rows: _Int, length: _Int,
    LOG: tl.constexpr, STRIDED: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """dx = y * (dy - total) with total = sum(dy * y),
    or if LOG dx = dy - exp(y) * total with total = sum(dy).
    """
    first, stop = _my_run(batches * tl.cdiv(rows, ROWS))
    for band in range(first, stop):
        totals = tl.zeros((ROWS, COLS), tl.float32)
        for col in range(0, length, COLS):
            at, inside = _band_tile(band, col, rows, length, STRIDED, ROWS, COLS)
            dy = tl.load(dy_ptr + at, inside, 0.0).to(tl.float32)
            if LOG:
                totals += dy
            else:
                totals += dy * tl.load(y_ptr + at, inside, 0.0).to(tl.float32)
        total = tl.sum(totals, 1)[:, None]
        for col in range(0, length, COLS):
            at, inside = _band_tile(band, col, rows, length, STRIDED, ROWS, COLS)
            dy = tl.load(dy_ptr + at, inside, 0.0).to(tl.float32)
            y = tl.load(y_ptr + at, inside, 0.0).to(tl.float32)
            if LOG:
                dx = dy - tl.exp(y) * total
            else:
                dx = y * (dy - total)
            tl.store(dx_ptr + at, dx, inside)


def _along_rows(
    kernel: Any, shape: Sequence[int], dim: int, scale: float, log: bool
) -> _Launcher | None:
    if scale != 1:
        return None  # these kernels take none, so aten serves the call
    outer, length, inner = _around(shape, dim)
    batches, rows = (outer, inner) if inner > 1 else (1, outer)
    return _bind(
        kernel, _tile_for(length),
        batches=batches, rows=rows, length=length, LOG=log, STRIDED=inner > 1,
    )  # fmt: skip


def softmax(x: Tensor, dim: int, dtype: torch.dtype, scale: float) -> _Launcher | None:
    return _along_rows(_gemskit_softmax, x.shape, dim, scale, log=False)


def log_softmax(x: Tensor, dim: int, dtype: torch.dtype, scale: float) -> _Launcher | None:
    return _along_rows(_gemskit_softmax, x.shape, dim, scale, log=True)


def softmax_backward(
    dy: Tensor, y: Tensor, dim: int, dtype: torch.dtype, scale: float
) -> _Launcher | None:
    return _along_rows(_gemskit_softmax_backward, y.shape, dim, scale, log=False)


def log_softmax_backward(
    dy: Tensor, y: Tensor, dim: int, dtype: torch.dtype, scale: float
) -> _Launcher | None:
    return _along_rows(_gemskit_softmax_backward, y.shape, dim, scale, log=True)


# ---- addmv ---------------------------------------------------------------------------------------
# mat is (rows, cols), and a program takes bands of ROWS rows. BIAS is off when beta is 0, so that a
# NaN in bias does not reach y.


@triton.jit
def _write_band(y_ptr, bias_ptr, dots, row, rows, beta, alpha, BIAS: tl.constexpr):
    """y = beta * bias + alpha * dots"""
    y = alpha * dots
    if BIAS:
        y += beta * tl.load(bias_ptr + row, row < rows, 0.0).to(tl.float32)
    tl.store(y_ptr + row, y, row < rows)


@_kernel
def _gemskit_addmv_by_rows(
    y_ptr, bias_ptr, mat_ptr, vec_ptr, rows: _Int, cols: _Int, beta: _Float, alpha: _Float,
    BIAS: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """y[row] = beta * bias[row] + alpha * sum(mat[row, :] * vec), for a mat stored row by row."""
    first, stop = _my_run(tl.cdiv(rows, ROWS))
    for band in range(first, stop):
        row = band * ROWS + tl.arange(0, ROWS).to(tl.int64)
        totals = tl.zeros((ROWS, COLS), tl.float32)
        for first_col in range(0, cols, COLS):
            col = first_col + tl.arange(0, COLS).to(tl.int64)[None, :]
            inside = (row[:, None] < rows) & (col < cols)
            mat = tl.load(mat_ptr + row[:, None] * cols + col, inside, 0.0).to(tl.float32)
            totals += mat * tl.load(vec_ptr + col, col < cols, 0.0).to(tl.float32)
        _write_band(y_ptr, bias_ptr, tl.sum(totals, 1), row, rows, beta, alpha, BIAS)


@_kernel
def _gemskit_addmv_by_columns(
    y_ptr, bias_ptr, mat_ptr, vec_ptr, rows: _Int, cols: _Int, beta: _Float, alpha: _Float,
    BIAS: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """y = beta * bias + alpha * sum(mat[:, col] * vec[col]), for a mat stored column by column.

    The tile is (COLS, ROWS), as mat lies in memory.
    """
    first, stop = _my_run(tl.cdiv(rows, ROWS))
    for band in range(first, stop):
        row = band * ROWS + tl.arange(0, ROWS).to(tl.int64)
        totals = tl.zeros((COLS, ROWS), tl.float32)
        for first_col in range(0, cols, COLS):
            col = first_col + tl.arange(0, COLS).to(tl.int64)
            inside = (col[:, None] < cols) & (row[None, :] < rows)
            mat = tl.load(mat_ptr + col[:, None] * rows + row[None, :], inside, 0.0).to(tl.float32)
            totals += mat * tl.load(vec_ptr + col, col < cols, 0.0).to(tl.float32)[:, None]
        _write_band(y_ptr, bias_ptr, tl.sum(totals, 0), row, rows, beta, alpha, BIAS)


def addmv(bias: Tensor, mat: Tensor, vec: Tensor, beta: float, alpha: float) -> _Launcher:
    """The tile is always square, since a band of y is a tile too, and needs 64 elements."""
    rows, cols = mat.shape
    by_columns = mat.stride(0) == 1
    products = _bind(
        _gemskit_addmv_by_columns if by_columns else _gemskit_addmv_by_rows, _SQUARE,
        rows=rows, cols=cols, beta=beta, alpha=alpha, BIAS=beta != 0,
    )  # fmt: skip

    def launch(y: Tensor, bias: Tensor, mat: Tensor, vec: Tensor) -> None:
        if bias.data_ptr() == y.data_ptr():  # in place, as in torch.mv
            bias = bias.clone()
        products(y, bias, mat.T if by_columns else mat, vec)

    return launch


# ---- upsample_nearest1d --------------------------------------------------------------------------
# x is (rows, inputs) and y is (rows, outputs). A tile's rows share the index arithmetic. With 3
# inputs, 7 outputs and a ratio of 3 / 7:
#
#     o            0 1 2 3 4 5 6
#     source(o)    0 0 0 1 1 2 2      so input 1 has the readers 3 and 4


@triton.jit
def _source(o, ratio, inputs):
    """The input that output o reads. The product is rounded to float32, as in aten."""
    return tl.minimum((o.to(tl.float32) * ratio).to(tl.int64), inputs - 1)


@_kernel
def _gemskit_upsample_nearest1d(
    y_ptr, x_ptr, rows: _Int, inputs: _Int, outputs: _Int, ratio: _Float,
    ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """y[row, o] = x[row, source(o)]"""
    first, stop = _my_tiles(rows, outputs, ROWS, COLS)
    for tile in range(first, stop):
        row, o, inside = _indices(tile, rows, outputs, ROWS, COLS)
        y = _gather(x_ptr, row * inputs, _source(o, ratio, inputs), inside)
        tl.store(y_ptr + row * outputs + o, y, inside)


@triton.jit
def _first_reader(i, ratio, inputs, outputs, halvings):
    """The first output that reads input i or a later one. Dividing by the ratio would round
    differently from _source, so this bisects range(outputs) with _source itself."""
    low = tl.zeros_like(i)
    high = low + outputs
    for _ in range(halvings):
        middle = (low + high) // 2
        early = _source(middle, ratio, inputs) < i
        low = tl.where(early, tl.minimum(middle + 1, high), low)
        high = tl.where(early, high, middle)
    return low


@_kernel
def _gemskit_upsample_nearest1d_backward(
    dx_ptr, dy_ptr, rows: _Int, inputs: _Int, outputs: _Int, halvings: _Int, ratio: _Float,
    ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """dx[row, i] = sum(dy[row, o]) over the readers of i: the run of o with source(o) = i."""
    first, stop = _my_tiles(rows, inputs, ROWS, COLS)
    for tile in range(first, stop):
        row, i, inside = _indices(tile, rows, inputs, ROWS, COLS)
        first_reader = _first_reader(i, ratio, inputs, outputs, halvings)
        readers = _first_reader(i + 1, ratio, inputs, outputs, halvings) - first_reader
        dx = tl.zeros((ROWS, COLS), tl.float32)
        for reader in range(tl.max(readers)):
            o = tl.minimum(first_reader + reader, outputs - 1)
            dy = _gather(dy_ptr, row * outputs, o, inside).to(tl.float32)
            dx += tl.where(readers > reader, dy, 0.0)
        tl.store(dx_ptr + row * inputs + i, dx, inside)


def upsample_nearest1d(x: Tensor, outputs: int, ratio: float) -> _Launcher:
    rows, inputs, _ = _around(x.shape, 2)
    return _bind(
        _gemskit_upsample_nearest1d, _tile_for(outputs),
        rows=rows, inputs=inputs, outputs=outputs, ratio=ratio,
    )  # fmt: skip


def upsample_nearest1d_backward(dy: Tensor, inputs: int, ratio: float) -> _Launcher:
    rows, outputs, _ = _around(dy.shape, 2)
    return _bind(
        _gemskit_upsample_nearest1d_backward, _tile_for(inputs),
        rows=rows, inputs=inputs, outputs=outputs, halvings=outputs.bit_length(), ratio=ratio,
    )  # fmt: skip


# ---- slice_backward ------------------------------------------------------------------------------
# dx is (outer, length, inner), tiled as (outer, length * inner), and dy is (outer, taken, inner).
# For the slice 1:6:2 of 7:
#
#     p    0 1 2 3 4 5 6
#     k    . 0 . 1 . 2 .


@_kernel
def _gemskit_slice_backward(
    dx_ptr, dy_ptr, outer: _Int, length: _Int, inner: _Int, taken: _Int, start: _Int, step: _Int,
    ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """dx[o, p, i] = dy[o, k, i] where p = start + k * step, and 0 elsewhere."""
    cols = length * inner
    first, stop = _my_tiles(outer, cols, ROWS, COLS)
    for tile in range(first, stop):
        o, col, inside = _indices(tile, outer, cols, ROWS, COLS)
        p, i = col // inner, col % inner
        k = tl.minimum(tl.maximum(p - start, 0) // step, taken - 1)
        dy = _gather(dy_ptr, o * taken * inner, k * inner + i, inside)
        dx = tl.where(p == start + k * step, dy, tl.zeros_like(dy))
        tl.store(dx_ptr + o * cols + col, dx, inside)


def slice_backward(dy: Tensor, dim: int, length: int, start: int, step: int) -> _Launcher:
    outer, taken, inner = _around(dy.shape, dim)
    return _bind(
        _gemskit_slice_backward, _tile_for(length * inner),
        outer=outer, length=length, inner=inner, taken=taken, start=start, step=step,
    )  # fmt: skip


# ---- unfold_backward -----------------------------------------------------------------------------
# dx is (outer, length, inner), tiled as (outer, length * inner), and dy is (outer, windows, inner,
# size). Element k of window w lies at p = w * step + k. With a size of 3 and a step of 2:
#
#     p             0 1 2 3 4 5
#     k in w = 0    0 1 2 . . .
#     k in w = 1    . . 0 1 2 .


@_kernel
def _gemskit_unfold_backward_disjoint(
    dx_ptr, dy_ptr, outer: _Int, length: _Int, inner: _Int, windows: _Int, size: _Int, step: _Int,
    ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """dx[o, p, i] = dy[o, w, i, k] for the one window that covers p, and 0 if none does."""
    cols = length * inner
    first, stop = _my_tiles(outer, cols, ROWS, COLS)
    for tile in range(first, stop):
        o, col, inside = _indices(tile, outer, cols, ROWS, COLS)
        p, i = col // inner, col % inner
        w = tl.minimum(p // step, windows - 1)
        k = p - w * step
        at = (w * inner + i) * size + tl.minimum(k, size - 1)
        dy = _gather(dy_ptr, o * windows * inner * size, at, inside)
        dx = tl.where(k < size, dy, tl.zeros_like(dy))
        tl.store(dx_ptr + o * cols + col, dx, inside)


@_kernel
def _gemskit_unfold_backward_overlapping(
    dx_ptr, dy_ptr, outer: _Int, length: _Int, inner: _Int, windows: _Int, size: _Int, step: _Int,
    depth: _Int, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """dx[o, p, i] = sum(dy[o, w, i, k]) over the windows that cover p, at most `depth` of them."""
    cols = length * inner
    first, stop = _my_tiles(outer, cols, ROWS, COLS)
    for tile in range(first, stop):
        o, col, inside = _indices(tile, outer, cols, ROWS, COLS)
        p, i = col // inner, col % inner
        last = tl.minimum(p // step, windows - 1)  # the last window that starts by p
        dx = tl.zeros((ROWS, COLS), tl.float32)
        for back in range(depth):
            w = tl.maximum(last - back, 0)
            k = p - w * step
            at = (w * inner + i) * size + tl.minimum(k, size - 1)
            dy = _gather(dy_ptr, o * windows * inner * size, at, inside).to(tl.float32)
            dx += tl.where((last + 1 > back) & (k < size), dy, 0.0)
        tl.store(dx_ptr + o * cols + col, dx, inside)


def unfold_backward(dy: Tensor, dim: int, length: int, step: int) -> _Launcher:
    outer, windows, inner = _around(dy.shape[:-1], dim)
    size, tile = dy.shape[-1], _tile_for(length * inner)
    sizes = {"outer": outer, "length": length, "inner": inner, "windows": windows, "size": size}
    if size <= step:
        return _bind(_gemskit_unfold_backward_disjoint, tile, **sizes, step=step)
    depth = min(triton.cdiv(size, step), windows)
    return _bind(_gemskit_unfold_backward_overlapping, tile, **sizes, step=step, depth=depth)
