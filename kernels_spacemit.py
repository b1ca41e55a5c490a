# SPDX-License-Identifier: Apache-2.0
"""gemskit's Triton kernels for SpacemiT's RISC-V CPUs. gemskit.py says what each planner is given.

This file has never run on a SpacemiT chip or been through its compiler. If you have one,
`python -m gemskit` checks it against aten.

It keeps to these rules, which come from the vendor's compiler and tutorial:

- A handful of programs each loop over their share of the tiles. Dispatch is costly, and older
  runtimes silently drop grids over 512.
- A tile holds 64 to 8,192 elements. More overflows a worker's 256 KB of local memory, and a
  reduction narrower than a vector picks up garbage.
- Plain pointers, `index < n` masks and a scalar `other` lower to a fill and a block copy.
- `index >= 0` is assumed true, so an index that may be negative is clamped and the value selected.
- No block pointers, atomics, `tl.gather`, `while` or libdevice: they do not lower.
- Values widen to float32 as they are loaded, since float16 division and max would stay float16.
  Lanes are reduced once, after the loop.
- A compile takes many seconds, so sizes are never specialised and a kernel has two tile shapes.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

DTYPES = {torch.float16, torch.float32}  # bfloat16 aborts the compiler

_View = Any  # gemskit._View
_Launcher = Callable[..., None]
_Size: TypeAlias = tl.int64

_PROGRAMS = 8  # one for each of a K3's vector cores


def _kernel(function: Callable) -> Any:
    """triton.jit, with no argument that is annotated as a _Size specialised."""
    parameters = inspect.signature(function).parameters.values()
    return triton.jit(
        function, do_not_specialize=[p.name for p in parameters if p.annotation is _Size]
    )


def _launcher(kernel: Any, rows: int, cols: int, *args: float, **flags: bool) -> _Launcher:
    """Launch over a (rows, cols) problem, on contiguous inputs."""
    height, width = (64, 64) if cols <= 256 else (4, 1024)

    def launch(out: Tensor, *inputs: Tensor) -> None:
        dense = [x.contiguous() for x in inputs]
        kernel[(_PROGRAMS,)](out, *dense, rows, cols, *args, ROWS=height, COLS=width, **flags)

    return launch


@triton.jit
def _my_run(tiles):
    share = tl.cdiv(tiles, tl.num_programs(0))
    return tl.program_id(0) * share, tl.minimum(tl.program_id(0) * share + share, tiles)


@triton.jit
def _indices(tile, cols, ROWS: tl.constexpr, COLS: tl.constexpr):
    across = tl.cdiv(cols, COLS)
    row = tile // across * ROWS + tl.arange(0, ROWS)
    return row[:, None], (tile % across * COLS + tl.arange(0, COLS))[None, :]


# ---- softmax and its backward --------------------------------------------------------------------


@_kernel
def _softmax(
    out, grad, x, rows: _Size, length: _Size, batches: _Size,
    ROWS: tl.constexpr, COLS: tl.constexpr, STRIDED: tl.constexpr, FORWARD: tl.constexpr,
):  # fmt: skip
    """Each turn takes ROWS rows and reads them twice: for their totals, then to write them.

    A batch is (rows, length), or (length, rows) if STRIDED. Backward, `x` is softmax's result.
    """
    first, stop = _my_run(batches * tl.cdiv(rows, ROWS))
    for tile in range(first, stop):
        batch, block = tile // tl.cdiv(rows, ROWS), tile % tl.cdiv(rows, ROWS)
        row = block * ROWS + tl.arange(0, ROWS)[:, None]
        lanes = tl.arange(0, COLS).to(tl.int64)[None, :]
        if STRIDED:
            offsets, stride = batch * rows * length + row + lanes * rows, rows
        else:
            offsets, stride = row * length + lanes, 1
        top = tl.full((ROWS, COLS), -float("inf"), tl.float32)
        total = tl.zeros((ROWS, COLS), tl.float32)
        for start in range(0, length, COLS):
            here, mask = offsets + start * stride, (row < rows) & (start + lanes < length)
            if FORWARD:
                values = tl.load(x + here, mask, -float("inf")).to(tl.float32)
                peak = tl.maximum(top, values)
                shift = tl.where(peak == -float("inf"), 0.0, peak)  # -inf minus -inf is NaN
                total = total * tl.exp(top - shift) + tl.exp(values - shift)
                top = peak
            else:
                grads = tl.load(grad + here, mask, 0.0).to(tl.float32)
                total += grads * tl.load(x + here, mask, 0.0).to(tl.float32)
        if FORWARD:
            row_top = tl.max(top, 1)[:, None]
            total *= tl.exp(top - row_top)
        row_total = tl.sum(total, 1)[:, None]
        for start in range(0, length, COLS):
            here, mask = offsets + start * stride, (row < rows) & (start + lanes < length)
            values = tl.load(x + here, mask, 0.0).to(tl.float32)
            if FORWARD:
                result = tl.exp(values - row_top) * (1 / row_total)
            else:
                result = values * (tl.load(grad + here, mask, 0.0).to(tl.float32) - row_total)
            tl.store(out + here, result, mask)


def softmax(x: _View) -> _Launcher:
    launch = softmax_backward(None, x)

    def forward(out: Tensor, x: Tensor) -> None:
        launch(out, *[x.contiguous()] * 2)  # the first stands in for `grad`, and is not read

    return forward


def softmax_backward(grad: _View | None, y: _View) -> _Launcher:
    outer, length, inner = y.sizes
    rows, batches = (inner, outer) if inner > 1 else (outer, 1)
    return _launcher(_softmax, rows, length, batches, STRIDED=inner > 1, FORWARD=grad is None)


# ---- addmv ---------------------------------------------------------------------------------------


@_kernel
def _addmv(
    out, bias, mat, vec, rows: _Size, cols: _Size, beta, alpha,
    ROWS: tl.constexpr, COLS: tl.constexpr, BY_COLUMN: tl.constexpr, BIAS: tl.constexpr,
):  # fmt: skip
    """Each turn writes ROWS results, from a matrix that is row-major or stored BY_COLUMN."""
    first, stop = _my_run(tl.cdiv(rows, ROWS))
    for tile in range(first, stop):
        row = tile * ROWS + tl.arange(0, ROWS).to(tl.int64)
        total = tl.zeros((ROWS, COLS), tl.float32)
        for start in range(0, cols, COLS):
            col = start + tl.arange(0, COLS).to(tl.int64)[None, :]
            offsets = row[:, None] + col * rows if BY_COLUMN else row[:, None] * cols + col
            terms = tl.load(mat + offsets, (row[:, None] < rows) & (col < cols), 0.0)
            total += terms.to(tl.float32) * tl.load(vec + col, col < cols, 0.0).to(tl.float32)
        result = alpha * tl.sum(total, 1)
        if BIAS:
            result += beta * tl.load(bias + row, row < rows, 0.0).to(tl.float32)
        tl.store(out + row, result, row < rows)


def addmv(bias: _View, mat: _View, vec: _View, beta: float, alpha: float) -> _Launcher:
    rows, cols = mat.sizes
    by_column = mat.walks[0] == (1,)

    def launch(out: Tensor, bias: Tensor, mat: Tensor, vec: Tensor) -> None:
        _addmv[(_PROGRAMS,)](
            out, bias.contiguous() if beta else out, (mat.T if by_column else mat).contiguous(),
            vec.contiguous(), rows, cols, beta, alpha,
            ROWS=64, COLS=64, BY_COLUMN=by_column, BIAS=beta != 0,
        )  # fmt: skip

    return launch


# ---- upsample_nearest1d and its backward ---------------------------------------------------------


@triton.jit
def _source(o, ratio, inputs):
    return tl.minimum((o.to(tl.float32) * ratio).to(tl.int64), inputs - 1)


@_kernel
def _upsample(
    out, x, rows: _Size, outputs: _Size, inputs: _Size, ratio,
    ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """Each turn writes COLS outputs of ROWS rows, which share the index arithmetic."""
    first, stop = _my_run(tl.cdiv(rows, ROWS) * tl.cdiv(outputs, COLS))
    for tile in range(first, stop):
        row, o = _indices(tile, outputs, ROWS, COLS)
        mask = (row < rows) & (o < outputs)
        values = tl.load(x + row * inputs + _source(o, ratio, inputs), mask, 0.0)
        tl.store(out + row * outputs + o, values, mask)


@triton.jit
def _first_reader(i, ratio, inputs, outputs, halvings):
    """The first output that reads input i or a later one, by bisection on the forward's rule."""
    low = tl.zeros_like(i)
    high = low + outputs
    for _ in range(halvings):
        middle = (low + high) // 2
        early = _source(middle, ratio, inputs) < i
        low = tl.where(early, tl.minimum(middle + 1, high), low)
        high = tl.where(early, high, middle)
    return low


@_kernel
def _upsample_backward(
    out, grad, rows: _Size, inputs: _Size, outputs: _Size, halvings: _Size, ratio,
    ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """Each turn sums, for COLS inputs of ROWS rows, the run of outputs that read each."""
    first, stop = _my_run(tl.cdiv(rows, ROWS) * tl.cdiv(inputs, COLS))
    for tile in range(first, stop):
        row, i = _indices(tile, inputs, ROWS, COLS)
        mask = (row < rows) & (i < inputs)
        low = _first_reader(i, ratio, inputs, outputs, halvings)
        high = _first_reader(i + 1, ratio, inputs, outputs, halvings)
        total = tl.zeros((ROWS, COLS), tl.float32)
        for tap in range(tl.max(high - low)):
            values = tl.load(grad + row * outputs + tl.minimum(low + tap, outputs - 1), mask, 0.0)
            total += tl.where(low + tap < high, values.to(tl.float32), 0.0)
        tl.store(out + row * inputs + i, total, mask)


def upsample_nearest1d(x: _View, outputs: int, ratio: float) -> _Launcher:
    rows, inputs = x.sizes
    return _launcher(_upsample, rows, outputs, inputs, ratio)


def upsample_nearest1d_backward(grad: _View, inputs: int, ratio: float) -> _Launcher:
    rows, outputs = grad.sizes
    return _launcher(_upsample_backward, rows, inputs, outputs, outputs.bit_length(), ratio)


# ---- slice_backward and unfold_backward ----------------------------------------------------------


@_kernel
def _unfold_backward(
    out, grad, rows: _Size, cols: _Size, windows: _Size, inner: _Size, size: _Size, begin: _Size,
    step: _Size, ROWS: tl.constexpr, COLS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Each turn writes a tile of (outer, length * inner), from the windows that cover it."""
    first, stop = _my_run(tl.cdiv(rows, ROWS) * tl.cdiv(cols, COLS))
    for tile in range(first, stop):
        row, col = _indices(tile, cols, ROWS, COLS)
        mask = (row < rows) & (col < cols)
        position = tl.maximum(col // inner - begin, 0)
        last = tl.minimum(position // step, windows - 1)
        line = grad + (row * windows * inner + col % inner) * size
        if OVERLAP:  # from the earliest window that reaches this position to the last
            earliest = tl.maximum(position - size + step, 0) // step
            result = tl.zeros((ROWS, COLS), tl.float32)
            for tap in range(tl.minimum(tl.cdiv(size, step), windows)):
                window = tl.minimum(earliest + tap, last)
                k = tl.minimum(position - window * step, size - 1)
                values = tl.load(line + window * inner * size + k, mask, 0.0).to(tl.float32)
                result += tl.where(earliest + tap < last + 1, values, 0.0)
        else:  # a copy, which keeps every bit
            k = tl.minimum(position - last * step, size - 1)
            values = tl.load(line + last * inner * size + k, mask, 0.0)
            covered = begin + last * step + k == col // inner
            result = tl.where(covered, values, tl.zeros_like(values))
        tl.store(out + row * cols + col, result, mask)


def unfold_backward(grad: _View, length: int, start: int, step: int) -> _Launcher:
    outer, windows, inner, size = grad.sizes
    args = (windows, inner, size, start, step)
    return _launcher(_unfold_backward, outer, length * inner, *args, OVERLAP=size > step)
