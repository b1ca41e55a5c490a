# SPDX-License-Identifier: Apache-2.0
"""gemskit's Triton kernels for Kunlunxin. gemskit.py says what each planner is given.

This file has never run on a Kunlunxin chip, only through the open passes of its compiler and then
on x86. If you have the chip, `python -m gemskit` checks the file against aten.

A short shared top is followed by one section for each op. A section needs only the top, so delete
those that you do not want: their ops go to aten. In each, a planner named as the op looks at shapes
once and returns the `launch(out, *inputs)` that serves every call like it.

The file keeps to the language of Triton 3.0, and to these rules, which come from the vendor's own
kernels and compiler:

- Tiles are 1-D: a scalar base plus a unit-stride range, walked upward. Only that becomes a block
  transfer, so other layouts are made contiguous first.
- Each result is stored once, contiguously, under one `lanes < n` mask. Anything else is a scatter.
- A gather clamps its index, loads without a mask and selects, because code after a masked access
  is skipped when the mask's first lane is off.
- Masked lanes can hold anything, so `tl.where` stands in for `other=`.
- A sum drops lanes past 8,192, and bfloat16 tiles are reported to fail past 1,024.
- In a kernel with no reduction, a loop carries at most 128 lanes. The compiler cuts a wider tile
  into pieces by copying the loop, and then crashes or mixes up its types.
- A kernel that loads float32 and stores float16 has at most 512 lanes. At 1,024 each core holds a
  whole vector of the one but half a vector of the other, and the compiler aborts.
- No kernel sees both float16 and bfloat16. The compiler reuses a buffer of the one for the other,
  and silently stores the wrong format.
- No atomics, `while`, `exp2` or libdevice: they lose updates, run slowly or give wrong values.
- A program takes a whole cluster of 64 cores, and a P800 has 12, so each is given much work.
- The grid is among the compile options, so each new one may cost a compile. There are only a few.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

VERSION = "0.3.0"  # gemskit.py takes no other than its own
DTYPES = {torch.float16, torch.bfloat16, torch.float32}  # float64 would be computed as float32

_Launcher = Callable[..., None]
_Int: TypeAlias = tl.int64
_Float: TypeAlias = tl.float32

_CORES = 64  # in a cluster; they divide a tile's elements, or lanes, among them
_BLOCK = 1024  # lanes in a tile, at most: 16 to a core, which is one vector of float32
_CARRIED = 2 * _CORES  # lanes, at most, that a loop carries in a kernel with no reduction
_WORK = 16384  # elements for one program, at least, to pay for starting it
_PROGRAMS = 12 * 16  # among which _share divides work: several to a cluster, to finish together


def _kernel(function: Callable[..., None]) -> Any:
    """triton.jit, except that the value of an _Int never causes another compile."""
    parameters = inspect.signature(function).parameters.values()
    integers = [parameter.name for parameter in parameters if parameter.annotation is _Int]
    return triton.jit(function, do_not_specialize=integers)


def _bind(kernel: Any, programs: int, **named: float) -> _Launcher:
    """Bind all but a kernel's pointers. Inputs that are not contiguous are copied at launch."""
    grid = 3  # or 12, 48, 192 ... A spare program finds its run empty, and touches no memory
    while grid < programs:
        grid *= 4

    def launch(out: Tensor, *inputs: Tensor) -> None:
        kernel[(grid,)](out, *(tensor.contiguous() for tensor in inputs), **named)

    return launch


def _bind_flat(kernel: Any, numel: int, block: int, **named: float) -> _Launcher:
    """Bind a kernel whose programs each write `share` of a flat result's `numel` elements, in tiles
    of BLOCK. Each lane takes its flat index apart, and gathers what belongs there."""
    share = block * _share(triton.cdiv(numel, block), block)
    return _bind(kernel, triton.cdiv(numel, share), numel=numel, share=share, BLOCK=block, **named)


def _share(items: int, elements: int) -> int:
    """How many of `items` rows or tiles, of `elements` each, one program takes."""
    return max(triton.cdiv(_WORK, elements), triton.cdiv(items, _PROGRAMS))


def _lanes(size: int) -> int:
    """The tile that holds `size` elements, from one lane for each core up to _BLOCK."""
    return max(_CORES, min(triton.next_power_of_2(size), _BLOCK))


def _around(shape: Sequence[int], dim: int) -> tuple[int, int, int]:
    """A shape as (outer, dim's size, inner): (2, 3, 4, 5, 6) around dim 2 is (6, 4, 30)."""
    return math.prod(shape[:dim]), math.prod(shape[dim : dim + 1]), math.prod(shape[dim + 1 :])


@triton.jit
def _my_run(items, share):
    """This program's `share` of range(items), as (first, stop)."""
    first = tl.program_id(0).to(tl.int64) * share
    return first, tl.minimum(first + share, items)


@triton.jit
def _flat_indices(first, numel, BLOCK: tl.constexpr):
    """BLOCK indices from `first` on. Those past the end repeat the last, so gathers stay inside."""
    return tl.minimum(first + tl.arange(0, BLOCK).to(tl.int64), numel - 1)


@triton.jit
def _read(pointer, count, fill, BLOCK: tl.constexpr):
    """A float32 tile: the `count` elements from `pointer` on, and `fill` in any lanes left over."""
    lanes = tl.arange(0, BLOCK)
    return tl.where(lanes < count, tl.load(pointer + lanes, lanes < count).to(tl.float32), fill)


@triton.jit
def _write(pointer, values, count, BLOCK: tl.constexpr):
    """Store a tile from `pointer` on, but no more than `count` elements."""
    lanes = tl.arange(0, BLOCK)
    tl.store(pointer + lanes, values, lanes < count)


@_kernel
def _gemskit_trial(x_ptr, numel: _Int, BLOCK: tl.constexpr):
    """x = x + 1, for no more than BLOCK elements."""
    _write(x_ptr, _read(x_ptr, numel, 0.0, BLOCK) + 1, numel, BLOCK)


def trial(x: Tensor) -> None:
    """Launch one small kernel on 64 float32 values. Raises if the device cannot run this file."""
    _gemskit_trial[(1,)](x, numel=64, BLOCK=64)


# ---- softmax -------------------------------------------------------------------------------------
# Tensors are (rows, length). A program takes `share` rows, and reads each twice in tiles of BLOCK:
# once for its totals and once to write it.


@_kernel
def _gemskit_softmax(
    y_ptr, x_ptr, rows: _Int, length: _Int, share: _Int, LOG: tl.constexpr, BLOCK: tl.constexpr
):
    """y = exp(x - top) / total, or if LOG y = (x - top) - log(total),
    where top = max(x) and total = sum(exp(x - top)).

    Each lane keeps a top and a total of its own, and rescales the total when its top rises.
    """
    first, stop = _my_run(rows, share)
    for row in range(first, stop):
        end = (row + 1) * length
        tops = tl.full((BLOCK,), -float("inf"), tl.float32)
        totals = tl.zeros((BLOCK,), tl.float32)
        for at in range(row * length, end, BLOCK):
            x = _read(x_ptr + at, end - at, -float("inf"), BLOCK)
            risen = tl.maximum(tops, x)
            shift = tl.where(risen == -float("inf"), 0.0, risen)  # -inf minus -inf is NaN
            totals = totals * tl.exp(tops - shift) + tl.exp(x - shift)
            tops = risen
        top = tl.max(tops, 0)
        total = tl.sum(totals * tl.exp(tops - top), 0)
        for at in range(row * length, end, BLOCK):
            x = _read(x_ptr + at, end - at, -float("inf"), BLOCK)
            if LOG:
                y = (x - top) - tl.log(total)  # a large top would swallow the log if added to it
            else:
                y = tl.exp(x - top) * (1 / total)
            _write(y_ptr + at, y, end - at, BLOCK)


@_kernel
def _gemskit_softmax_backward(
    dx_ptr, dy_ptr, y_ptr, rows: _Int, length: _Int, share: _Int,
    LOG: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """dx = y * (dy - total) with total = sum(dy * y),
    or if LOG dx = dy - exp(y) * total with total = sum(dy).
    """
    first, stop = _my_run(rows, share)
    for row in range(first, stop):
        end = (row + 1) * length
        totals = tl.zeros((BLOCK,), tl.float32)
        for at in range(row * length, end, BLOCK):
            dy = _read(dy_ptr + at, end - at, 0.0, BLOCK)
            if LOG:
                totals += dy
            else:
                totals += dy * _read(y_ptr + at, end - at, 0.0, BLOCK)
        total = tl.sum(totals, 0)
        for at in range(row * length, end, BLOCK):
            dy = _read(dy_ptr + at, end - at, 0.0, BLOCK)
            y = _read(y_ptr + at, end - at, 0.0, BLOCK)
            if LOG:
                dx = dy - tl.exp(y) * total
            else:
                dx = y * (dy - total)
            _write(dx_ptr + at, dx, end - at, BLOCK)


def _along_rows(
    kernel: Any, x: Tensor, dim: int, dtype: torch.dtype, scale: float, log: bool
) -> _Launcher | None:
    """Bind a softmax kernel. It cannot reduce any axis but the last, nor turn one half type into
    the other. Such a result is staged: written with that axis last or in float32, then copied."""
    if scale != 1:
        return None  # these kernels take none, so aten serves the call
    outer, length, inner = _around(x.shape, dim)
    rows = outer * inner
    share = _share(rows, length)
    stored = torch.float32 if {x.dtype, dtype} == {torch.float16, torch.bfloat16} else dtype
    widest = _BLOCK // 2 if (x.dtype, stored) == (torch.float32, torch.float16) else _BLOCK
    launch = _bind(
        kernel, triton.cdiv(rows, share),
        rows=rows, length=length, share=share, LOG=log, BLOCK=min(_lanes(length), widest),
    )  # fmt: skip

    def launch_staged(out: Tensor, *inputs: Tensor) -> None:
        target = out.movedim(dim, -1)
        stage = out.new_empty(target.shape, dtype=stored)
        launch(stage, *(tensor.movedim(dim, -1) for tensor in inputs))
        target.copy_(stage)

    return launch if inner == 1 and stored == dtype else launch_staged


def softmax(x: Tensor, dim: int, dtype: torch.dtype, scale: float) -> _Launcher | None:
    return _along_rows(_gemskit_softmax, x, dim, dtype, scale, log=False)


def log_softmax(x: Tensor, dim: int, dtype: torch.dtype, scale: float) -> _Launcher | None:
    return _along_rows(_gemskit_softmax, x, dim, dtype, scale, log=True)


def softmax_backward(
    dy: Tensor, y: Tensor, dim: int, dtype: torch.dtype, scale: float
) -> _Launcher | None:
    return _along_rows(_gemskit_softmax_backward, y, dim, dtype, scale, log=False)


def log_softmax_backward(
    dy: Tensor, y: Tensor, dim: int, dtype: torch.dtype, scale: float
) -> _Launcher | None:
    return _along_rows(_gemskit_softmax_backward, y, dim, dtype, scale, log=True)


# ---- addmv ---------------------------------------------------------------------------------------
# mat is (rows, cols), and y is written in tiles of ROWS. BIAS is off when beta is 0, so that a NaN
# in bias does not reach y.


@triton.jit
def _write_y(y_ptr, bias_ptr, dots, count, beta, alpha, BIAS: tl.constexpr, ROWS: tl.constexpr):
    """y = beta * bias + alpha * dots, for no more than `count` elements."""
    y = alpha * dots
    if BIAS:
        y += beta * _read(bias_ptr, count, 0.0, ROWS)
    _write(y_ptr, y, count, ROWS)


@_kernel
def _gemskit_addmv_by_rows(
    y_ptr, bias_ptr, mat_ptr, vec_ptr, rows: _Int, cols: _Int, beta: _Float, alpha: _Float,
    BIAS: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """y[row] = beta * bias[row] + alpha * sum(mat[row, :] * vec), for a mat stored row by row.

    A program takes ROWS rows, sums each in tiles of COLS, and puts the sum in that row's lane.
    """
    first, stop = _my_run(rows, ROWS)
    dots = tl.zeros((ROWS,), tl.float32)
    for row in range(first, stop):
        totals = tl.zeros((COLS,), tl.float32)
        for col in range(0, cols, COLS):
            mat = _read(mat_ptr + row * cols + col, cols - col, 0.0, COLS)
            totals += mat * _read(vec_ptr + col, cols - col, 0.0, COLS)
        dots = tl.where(tl.arange(0, ROWS) == row - first, tl.sum(totals, 0), dots)
    _write_y(y_ptr + first, bias_ptr + first, dots, stop - first, beta, alpha, BIAS, ROWS)


@_kernel
def _gemskit_addmv_by_columns(
    y_ptr, bias_ptr, mat_ptr, vec_ptr, rows: _Int, cols: _Int, share: _Int,
    beta: _Float, alpha: _Float, BIAS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """y = beta * bias + alpha * sum(mat[:, col] * vec[col]), for a mat stored column by column.

    A program takes `share` rows.
    """
    first, stop = _my_run(rows, share)
    for row in range(first, stop, ROWS):
        dots = tl.zeros((ROWS,), tl.float32)
        for col in range(cols):
            mat = _read(mat_ptr + col * rows + row, stop - row, 0.0, ROWS)
            dots += mat * tl.load(vec_ptr + col).to(tl.float32)
        _write_y(y_ptr + row, bias_ptr + row, dots, stop - row, beta, alpha, BIAS, ROWS)


def addmv(bias: Tensor, mat: Tensor, vec: Tensor, beta: float, alpha: float) -> _Launcher:
    """Lanes run along the dim of mat that has 64 elements or more; if both do, as mat is stored."""
    rows, cols = mat.shape
    named = {"rows": rows, "cols": cols, "beta": beta, "alpha": alpha, "BIAS": beta != 0}
    if rows < _CORES or (cols >= _CORES and mat.stride(0) != 1):
        programs = triton.cdiv(rows, _CORES)
        return _bind(_gemskit_addmv_by_rows, programs, **named, ROWS=_CORES, COLS=_lanes(cols))
    share = _CARRIED * _share(triton.cdiv(rows, _CARRIED), _CARRIED * cols)
    programs = triton.cdiv(rows, share)
    launch = _bind(_gemskit_addmv_by_columns, programs, **named, share=share, ROWS=_CARRIED)
    return lambda y, bias, mat, vec: launch(y, bias, mat.T, vec)


# ---- upsample_nearest1d --------------------------------------------------------------------------
# x is (rows, inputs) and y is (rows, outputs). With 3 inputs, 7 outputs and a ratio of 3 / 7:
#
#     o            0 1 2 3 4 5 6
#     source(o)    0 0 0 1 1 2 2      so input 1 has the readers 3 and 4


@triton.jit
def _source(o, ratio, inputs):
    """The input that output o reads. The product is rounded to float32, as in aten."""
    return tl.minimum((o.to(tl.float32) * ratio).to(tl.int64), inputs - 1)


@_kernel
def _gemskit_upsample_nearest1d(
    y_ptr, x_ptr, numel: _Int, share: _Int, inputs: _Int, outputs: _Int, ratio: _Float,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """y[row, o] = x[row, source(o)]"""
    first, stop = _my_run(numel, share)
    for at in range(first, stop, BLOCK):
        flat = _flat_indices(at, numel, BLOCK)
        row, o = flat // outputs, flat % outputs
        y = tl.load(x_ptr + row * inputs + _source(o, ratio, inputs))
        _write(y_ptr + at, y, stop - at, BLOCK)


@triton.jit
def _readers_before(i, ratio, inputs, outputs, bits):
    """How many outputs read an input before i. Dividing by the ratio would round differently from
    _source, so this searches with _source itself, one of the count's `bits` at a time."""
    count = tl.zeros_like(i)
    for bit in range(bits):
        more = tl.minimum(count + (tl.full((), 1, tl.int64) << (bits - 1 - bit)), outputs)
        count = tl.where(_source(more - 1, ratio, inputs) < i, more, count)
    return count


@_kernel
def _gemskit_upsample_nearest1d_backward(
    dx_ptr, dy_ptr, numel: _Int, share: _Int, inputs: _Int, outputs: _Int, bits: _Int,
    ratio: _Float, BLOCK: tl.constexpr,
):  # fmt: skip
    """dx[row, i] = sum(dy[row, o]) over the readers of i: the run of o with source(o) = i."""
    first, stop = _my_run(numel, share)
    for at in range(first, stop, BLOCK):
        flat = _flat_indices(at, numel, BLOCK)
        row, i = flat // inputs, flat % inputs
        first_reader = _readers_before(i, ratio, inputs, outputs, bits)
        readers = _readers_before(i + 1, ratio, inputs, outputs, bits) - first_reader
        dx = tl.zeros((BLOCK,), tl.float32)
        for reader in range(tl.max(readers, 0)):
            o = tl.minimum(first_reader + reader, outputs - 1)
            dy = tl.load(dy_ptr + row * outputs + o).to(tl.float32)
            dx += tl.where(readers > reader, dy, 0.0)
        _write(dx_ptr + at, dx, stop - at, BLOCK)


def upsample_nearest1d(x: Tensor, outputs: int, ratio: float) -> _Launcher:
    rows, inputs, _ = _around(x.shape, 2)
    return _bind_flat(
        _gemskit_upsample_nearest1d, rows * outputs, _BLOCK,
        inputs=inputs, outputs=outputs, ratio=ratio,
    )  # fmt: skip


def upsample_nearest1d_backward(dy: Tensor, inputs: int, ratio: float) -> _Launcher:
    rows, outputs, _ = _around(dy.shape, 2)
    return _bind_flat(
        _gemskit_upsample_nearest1d_backward, rows * inputs, _BLOCK,
        inputs=inputs, outputs=outputs, bits=outputs.bit_length(), ratio=ratio,
    )  # fmt: skip


# ---- slice_backward ------------------------------------------------------------------------------
# dx is (outer, length, inner) and dy is (outer, taken, inner). For the slice 1:6:2 of 7:
#
#     p    0 1 2 3 4 5 6
#     k    . 0 . 1 . 2 .


@_kernel
def _gemskit_slice_backward(
    dx_ptr, dy_ptr, numel: _Int, share: _Int, length: _Int, inner: _Int, taken: _Int, start: _Int,
    step: _Int, BLOCK: tl.constexpr,
):  # fmt: skip
    """dx[o, p, i] = dy[o, k, i] where p = start + k * step, and 0 elsewhere."""
    first, stop = _my_run(numel, share)
    for at in range(first, stop, BLOCK):
        flat = _flat_indices(at, numel, BLOCK)
        o, p, i = flat // inner // length, flat // inner % length, flat % inner
        k = tl.minimum(tl.maximum(p - start, 0) // step, taken - 1)
        dy = tl.load(dy_ptr + (o * taken + k) * inner + i)
        dx = tl.where(p == start + k * step, dy, tl.zeros_like(dy))
        _write(dx_ptr + at, dx, stop - at, BLOCK)


def slice_backward(dy: Tensor, dim: int, length: int, start: int, step: int) -> _Launcher:
    outer, taken, inner = _around(dy.shape, dim)
    return _bind_flat(
        _gemskit_slice_backward, outer * length * inner, _BLOCK,
        length=length, inner=inner, taken=taken, start=start, step=step,
    )  # fmt: skip


# ---- unfold_backward -----------------------------------------------------------------------------
# dx is (outer, length, inner) and dy is (outer, windows, inner, size). Element k of window w lies
# at p = w * step + k. With a size of 3 and a step of 2:
#
#     p             0 1 2 3 4 5
#     k in w = 0    0 1 2 . . .
#     k in w = 1    . . 0 1 2 .


@_kernel
def _gemskit_unfold_backward_disjoint(
    dx_ptr, dy_ptr, numel: _Int, share: _Int, length: _Int, inner: _Int, windows: _Int, size: _Int,
    step: _Int, BLOCK: tl.constexpr,
):  # fmt: skip
    """dx[o, p, i] = dy[o, w, i, k] for the one window that covers p, and 0 if none does."""
    first, stop = _my_run(numel, share)
    for at in range(first, stop, BLOCK):
        flat = _flat_indices(at, numel, BLOCK)
        o, p, i = flat // inner // length, flat // inner % length, flat % inner
        w = tl.minimum(p // step, windows - 1)
        k = p - w * step
        dy = tl.load(dy_ptr + ((o * windows + w) * inner + i) * size + tl.minimum(k, size - 1))
        dx = tl.where(k < size, dy, tl.zeros_like(dy))
        _write(dx_ptr + at, dx, stop - at, BLOCK)


@_kernel
def _gemskit_unfold_backward_overlapping(
    dx_ptr, dy_ptr, numel: _Int, share: _Int, length: _Int, inner: _Int, windows: _Int, size: _Int,
    step: _Int, depth: _Int, BLOCK: tl.constexpr,
):  # fmt: skip
    """dx[o, p, i] = sum(dy[o, w, i, k]) over the windows that cover p, at most `depth` of them."""
    first, stop = _my_run(numel, share)
    for at in range(first, stop, BLOCK):
        flat = _flat_indices(at, numel, BLOCK)
        o, p, i = flat // inner // length, flat // inner % length, flat % inner
        last = tl.minimum(p // step, windows - 1)  # the last window that starts by p
        dx = tl.zeros((BLOCK,), tl.float32)
        for back in range(depth):
            w = tl.maximum(last - back, 0)
            k = p - w * step
            dy = tl.load(dy_ptr + ((o * windows + w) * inner + i) * size + tl.minimum(k, size - 1))
            dx += tl.where((last + 1 > back) & (k < size), dy.to(tl.float32), 0.0)
        _write(dx_ptr + at, dx, stop - at, BLOCK)


def unfold_backward(dy: Tensor, dim: int, length: int, step: int) -> _Launcher:
    outer, windows, inner = _around(dy.shape[:-1], dim)
    numel, size = outer * length * inner, dy.shape[-1]
    named = {"length": length, "inner": inner, "windows": windows, "size": size, "step": step}
    if size <= step:
        return _bind_flat(_gemskit_unfold_backward_disjoint, numel, _BLOCK, **named)
    depth = min(triton.cdiv(size, step), windows)
    # Its loop has no reduction, so it carries few lanes.
    return _bind_flat(_gemskit_unfold_backward_overlapping, numel, _CARRIED, **named, depth=depth)
