# SPDX-License-Identifier: Apache-2.0
"""gemskit's Triton kernels for NVIDIA GPUs. gemskit.py says what each launcher is given.

Every op here is bound by memory traffic, so each kernel reads its inputs where they lie, once, and
writes each result once. A section holds a kernel, the pure function that picks its tile, the cached
plan that turns a view into a launch, and the launcher. Tiles were tuned on an H100.
"""

import functools
import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
DTYPES |= {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}

_View = Any  # gemskit._View
_plan = functools.lru_cache(maxsize=4096)

# ---- Launching and indexing ----------------------------------------------------------------------

_INT32_REACH = 2**30  # half of int32's range: the rest is for a tile's overhang and for _encode
_TRITON_3_6 = tl.constexpr(triton.__version__.startswith("3.6."))


def _encode(value: Any) -> Any:
    """Double every integer, for _decode to halve.

    Triton vectorises only by what it knows at compile time, and of an integer it learns only
    whether 16 divides it. Doubling makes that 8, enough for 16 bytes of a half type. The divisors
    of 8 become constants.
    """
    if isinstance(value, tuple):
        return tuple(map(_encode, value))
    if isinstance(value, int):
        return tl.constexpr(2 * value) if value in (0, 1, 2, 4) else 2 * value
    return value


@triton.jit
def _decode(values):
    return [value >> 1 for value in values]


class _Launch:
    """A kernel with every argument but its pointers. Repeat calls skip Triton's own look-up."""

    def __init__(
        self, kernel: Any, programs: int, warps: int, reach: float, args: tuple, tile: tuple
    ) -> None:
        self.kernel, self.programs, self.warps = kernel, programs, warps
        self.args = (*_encode(args), *tile, tl.int32 if reach < _INT32_REACH else tl.int64)
        self.compiled: dict[tuple, Any] = {}

    def __call__(self, *tensors: Any) -> None:
        device = tensors[0].get_device()
        key, pointers = [device], []
        for tensor in tensors:
            pointer = None if tensor is None else tensor.data_ptr()
            key += (None,) if pointer is None else (tensor.dtype, pointer % 16 == 0)
            pointers.append(pointer)
        kernel = self.compiled.get(tuple(key))
        if kernel is None:  # the interpreter returns None, and so always comes this way
            launch = self.kernel[(self.programs,)]
            options = {"num_warps": self.warps, "enable_fp_fusion": True}
            self.compiled[tuple(key)] = launch(*tensors, *self.args, **options)
        elif _TRITON_3_6:  # a private interface, used only where it has been run
            stream = triton.runtime.driver.active.get_current_stream(device)
            setup = (stream, kernel.function, kernel.packed_metadata, None, None, None)
            kernel.run(self.programs, 1, 1, *setup, *pointers, *self.args)
        else:
            kernel[self.programs, 1, 1](*tensors, *self.args)


@triton.jit
def _block(program, size, BLOCK: tl.constexpr):
    """Take one coordinate off a flat program id: what is left of the id, and a block of indices."""
    blocks = (size + BLOCK - 1) // BLOCK
    return program // blocks, program % blocks * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _offsets(index, walk):
    """Where a group's flat indices lie in memory."""
    walk = _decode(walk)
    offsets = 0
    for dim in tl.static_range(0, len(walk) - 1, 2):
        offsets += index % walk[dim + 1] * walk[dim]
        index //= walk[dim + 1]
    return offsets + index * walk[len(walk) - 1]


@triton.jit
def _at(pointer, walks, indices):
    """Pointers to a view's elements, from one index for each of its first groups."""
    for group in tl.static_range(len(indices)):
        pointer += _offsets(indices[group], walks[group])
    return pointer


@triton.jit
def _mirror(tile):
    """Where contiguity does not decide, Triton lays a warp's lanes along a tile's last dims, but
    3.6 along its first. Reversing the dims around a load or store is free and makes them agree."""
    if _TRITON_3_6:
        tile = tile.permute((4, 3, 2, 1, 0)[5 - len(tile.shape) :])
    return tile


@triton.jit
def _load(pointers, mask, other, EVICT: tl.constexpr = tl.constexpr("")):
    return _mirror(tl.load(_mirror(pointers), _mirror(mask), other, eviction_policy=EVICT))


@triton.jit
def _store(pointers, values, mask):
    tl.store(_mirror(pointers), _mirror(values), _mirror(mask))


@triton.jit
def _widen(values, out):
    """Sums run in float32, or in float64 if the values or the result have that type."""
    if values.dtype == tl.float64 or out.dtype.element_ty == tl.float64:
        return values.to(tl.float64)
    else:
        return values.to(tl.float32)


def _fit(size: int, limit: int) -> int:
    return max(1, min(next_power_of_2(size), limit))


def _programs(sizes: tuple[int, ...], tile: tuple[int, ...]) -> int:
    return math.prod(map(cdiv, sizes, tile))


# ---- softmax and its backward --------------------------------------------------------------------
# One pair of kernels in two roles. Forward, `grad` is None. Backward, `x` is softmax's result.

_PATIENCE = 64  # polls for each tile of a part, before a program scans a late part itself


@triton.jit
def _softmax_resident(
    out, x, grad, sizes, x_walks, grad_walks,
    OUTER: tl.constexpr, CHUNKS: tl.constexpr, AXIS: tl.constexpr, INNER: tl.constexpr,
    INDEX: tl.constexpr,
):  # fmt: skip
    """One program holds OUTER x INNER whole rows in registers."""
    outer, length, inner = _decode(sizes)
    program, i = _block(tl.program_id(0).to(INDEX), inner, INNER)
    o = (program * OUTER + tl.arange(0, OUTER))[None, :, None, None]
    a = tl.arange(0, CHUNKS)[:, None, None, None] * AXIS + tl.arange(0, AXIS)[None, None, :, None]
    a, i = a.to(INDEX), i[None, None, None, :]
    mask = (o < outer) & (a < length) & (i < inner)
    if grad is None:
        values = _widen(_load(_at(x, x_walks, (o, a, i)), mask, -float("inf")), out)
        values = tl.exp(values - tl.max(tl.max(values, 0, keep_dims=True), 2, keep_dims=True))
        result = values * (1 / tl.sum(tl.sum(values, 0, keep_dims=True), 2, keep_dims=True))
    else:
        values = _widen(_load(_at(x, x_walks, (o, a, i)), mask, 0.0), out)
        grads = _widen(_load(_at(grad, grad_walks, (o, a, i)), mask, 0.0), out)
        dot = tl.sum(tl.sum(values * grads, 0, keep_dims=True), 2, keep_dims=True)
        result = values * (grads - dot)
    _store(out + (o * length + a) * inner + i, result, mask)


@triton.jit
def _post(slots, values):
    bits = values.to(slots.dtype.element_ty, bitcast=True)
    tl.store(slots, tl.where(bits == -1, -2, bits))  # -1 marks an empty slot; both are NaN


@triton.jit
def _rebase(tops, top):
    """What turns a sum of exp(x - tops) into one of exp(x - top), also where both are -inf."""
    return tl.exp(tops - tl.where(top == -float("inf"), 0.0, top))


@triton.jit
def _scan(x, grad, x_walks, grad_walks, at, mask, top, total):
    """Fold a tile into each lane's maximum and sum of exponentials, or into its dot product."""
    if grad is None:
        values = _load(_at(x, x_walks, at), mask, -float("inf")).to(total.dtype)
        new_top = tl.maximum(top, tl.max(values, 0))
        return new_top, total * _rebase(top, new_top) + tl.sum(_rebase(values, new_top[None]), 0)
    else:
        values = _load(_at(x, x_walks, at), mask, 0.0).to(total.dtype)
        grads = _load(_at(grad, grad_walks, at), mask, 0.0).to(total.dtype)
        return top, total + tl.sum(values * grads, 0)


@triton.jit
def _merge(grad, tops, totals):
    """Combine the lanes of a part, or the parts of a row."""
    top = tl.max(tops, 0, keep_dims=True)
    if grad is None:
        totals *= _rebase(tops, top)
    return top, tl.sum(totals, 0, keep_dims=True)


@triton.jit
def _finish(x, grad, x_walks, grad_walks, at, mask, top, total):
    """A tile of the result, from its row's totals."""
    values = _load(_at(x, x_walks, at), mask, 0.0, "evict_first").to(total.dtype)
    if grad is None:
        return tl.exp(values - top[None]) * (1 / total)[None]
    else:
        grads = _load(_at(grad, grad_walks, at), mask, 0.0, "evict_first").to(total.dtype)
        return values * (grads - total[None])


@triton.jit
def _softmax_split(
    out, x, grad, board, sizes, x_walks, grad_walks,
    CHUNKS: tl.constexpr, AXIS: tl.constexpr, INNER: tl.constexpr, PARTS: tl.constexpr,
    PEEL: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """One program scans a part of INNER long rows, posts its totals on a board, waits for the
    other parts' totals, and writes its part, which by then it reads from cache.

    It cannot hang: a program that has waited too long scans the late parts itself, to the same
    bits. That is also what happens in the interpreter, whose programs run one at a time.
    """
    SUM: tl.constexpr = tl.float64 if board.dtype.element_ty == tl.int64 else tl.float32
    WORDS: tl.constexpr = 2 if grad is None else 1
    length, inner, span, parts, patience = _decode(sizes)
    program = tl.program_id(0).to(INDEX)
    group, mine = program // parts, program % parts
    o, i = _block(group, inner, INNER)
    tile = tl.arange(0, CHUNKS)[:, None, None] * AXIS + tl.arange(0, AXIS).to(INDEX)[None, :, None]
    i, every_part = i[None, None, :], tl.arange(0, PARTS)[:, None]
    board += group * parts * WORDS * INNER + tl.arange(0, INNER)[None, :]
    origin = o * length * inner
    if PEEL:  # `o` becomes the offset of the row's aligned body; part 0 also takes its two edges
        o = (origin + 7) >> 3 << 3
        body = (origin + length - o) >> 3 << 3
        edge = origin - o + tl.arange(0, 16)[None, :, None]
        edge = tl.where(edge < 0, edge, edge + body)
        on_edge = edge < origin + length - o
        origin, length = o, body

    totals = tl.zeros((PARTS, INNER), board.dtype.element_ty)
    tops = totals
    part, polls = mine, 0
    while part < parts:
        if (polls == 0) | (polls > patience):
            top, total = tl.full((AXIS, INNER), -float("inf"), SUM), tl.zeros((AXIS, INNER), SUM)
            end = tl.minimum(part * span + span, length)
            for start in range(part * span, end, CHUNKS * AXIS):
                at, mask = (o, start + tile, i), (start + tile < end) & (i < inner)
                top, total = _scan(x, grad, x_walks, grad_walks, at, mask, top, total)
            top, total = _merge(grad, top, total)
            if PEEL:
                if part == 0:
                    lanes = top.broadcast_to(16, 1), total.broadcast_to(16, 1) / 16
                    lanes = _scan(x, grad, x_walks, grad_walks, (o, edge), on_edge, *lanes)
                    top, total = _merge(grad, *lanes)
            _post(board + part * WORDS * INNER, total)
            if grad is None:
                _post(board + part * WORDS * INNER + INNER, top)
            tl.debug_barrier()
        polls += 1
        slots = board + every_part * WORDS * INNER
        totals = tl.load(slots, every_part < parts, 0, volatile=True)
        late = totals == -1
        if grad is None:
            tops = tl.load(slots + INNER, every_part < parts, 0, volatile=True)
            late |= tops == -1
        part = tl.min(tl.where(late, every_part, PARTS)).to(INDEX)

    tops = tl.where(every_part < parts, tops.to(SUM, bitcast=True), -float("inf"))
    top, total = _merge(grad, tops, totals.to(SUM, bitcast=True))
    end = tl.minimum(mine * span + span, length)
    for start in range(mine * span, end, CHUNKS * AXIS):
        at, mask = (o, start + tile, i), (start + tile < end) & (i < inner)
        result = _finish(x, grad, x_walks, grad_walks, at, mask, top, total)
        _store(out + origin + (start + tile) * inner + i, result, mask)
    if PEEL:
        if mine == 0:
            result = _finish(x, grad, x_walks, grad_walks, (o, edge), on_edge, top, total)
            _store(out + origin + edge, result, on_edge)


def _softmax_tile(view: _View, itemsize: int, backward: bool) -> tuple[int, ...]:
    """(OUTER, CHUNKS, AXIS, INNER, warps, span); a span of 0 means that rows are resident."""
    _, length, inner = view.sizes
    axis, width = next_power_of_2(length), _fit(inner, 32)
    if axis * width <= 16384:
        width = _fit(inner, max(width, 2048 // axis))
        return max(1, 1024 // (axis * width)), 1, axis, width, _fit(axis * width // 1024, 16), 0
    axis = 4096 // width
    return 1, 4, axis // 4, width, 4, axis * cdiv(length, axis * min(128, 1024 // width))


@_plan
def _softmax_plan(view: _View, grad_view: _View, itemsize: int) -> tuple[_Launch, int]:
    """The launch, and the length of the board that it needs."""
    outer, length, inner = view.sizes
    rows, chunks, axis, width, warps, span = _softmax_tile(view, itemsize, grad_view is not None)
    walks = (view.walks, grad_view and grad_view.walks)
    reach = max(view.reach, grad_view.reach if grad_view else 0)
    groups = _programs((outer, inner), (rows, width))
    if not span:
        args = (view.sizes, *walks)
        return _Launch(_softmax_resident, groups, warps, reach, args, (rows, chunks, axis, width)), 0
    parts = cdiv(length, span)
    # Each thread polls slots of its own, so that the warps must agree on which part is late.
    polled = max(next_power_of_2(parts), 32 * warps // width)
    dense = ((length if outer > 1 else 0,), (1,), (0,))
    peel = length % 8 != 0 and set(walks) <= {dense, None}
    if peel:
        walks = (((1,), (1,), (0,)),) * 2
    args = ((length, inner, span, parts, _PATIENCE * cdiv(span, chunks * axis)), *walks)
    launch = _Launch(_softmax_split, groups * parts, warps, reach, args, (chunks, axis, width, polled, peel))
    return launch, groups * parts * width * (1 if grad_view else 2)


def softmax(out: Tensor, x: Tensor, view: _View) -> None:
    softmax_backward(out, None, None, x, view)


def softmax_backward(
    out: Tensor, grad: Tensor | None, grad_view: _View, x: Tensor, view: _View
) -> None:
    launch, words = _softmax_plan(view, grad_view, x.itemsize)
    if words:
        word = torch.int64 if torch.float64 in (out.dtype, x.dtype) else torch.int32
        launch(out, x, grad, out.new_full((words,), -1, dtype=word))
    else:
        launch(out, x, grad)


# ---- addmv ---------------------------------------------------------------------------------------


@triton.jit
def _addmv(
    out, bias, mat, vec, beta: tl.float64, alpha: tl.float64, sizes, strides,
    ROWS: tl.constexpr, COLS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """One program sums a span of columns for ROWS rows. Without `vec` it sums `mat` itself."""
    SUM: tl.constexpr = tl.float64 if mat.dtype.element_ty == tl.float64 else tl.float32
    rows, cols, span = _decode(sizes)
    bias_stride, row_stride, col_stride, vec_stride = _decode(strides)
    part, row = _block(tl.program_id(0).to(INDEX), rows, ROWS)
    total = tl.zeros((ROWS, COLS), SUM)
    for start in range(part * span, tl.minimum(part * span + span, cols), COLS):
        col = start + tl.arange(0, COLS).to(INDEX)[None, :]
        mask = (row[:, None] < rows) & (col < cols)
        pointers = mat + row[:, None] * row_stride + col * col_stride
        terms = _load(pointers, mask, 0.0, "evict_first").to(SUM)
        if vec is not None:
            terms *= tl.load(vec + col * vec_stride, col < cols, 0.0).to(SUM)
        total += terms
    result = tl.sum(total, 1) * tl.full((), alpha, SUM)
    if bias is not None:
        result += tl.load(bias + row * bias_stride, row < rows).to(SUM) * tl.full((), beta, SUM)
    tl.store(out + part * rows + row, result, row < rows)


def _addmv_tile(rows: int, cols: int, by_column: bool, itemsize: int) -> tuple[int, ...]:
    """(ROWS, COLS, warps, parts)"""
    if by_column:
        height = _fit(rows, 64)
        width = _fit(cols, 4096 // height)
    else:
        width = _fit(cols, 512)
        height = 4096 // width
    return height, width, 4, max(1, min(512 // cdiv(rows, height), cols // (8 * width)))


@_plan
def _addmv_plan(
    rows: int, cols: int, strides: tuple[int, ...], beta: float, alpha: float, itemsize: int
) -> tuple[_Launch, _Launch | None, int]:
    """The launch; if it splits the columns into parts, a second that adds them; their number."""
    bias_stride, row_stride, col_stride, vec_stride = strides
    reach = (rows + 1) * max(bias_stride, row_stride, 1) + (cols + 1) * max(col_stride, vec_stride, 1)
    by_column = rows > 1 and (cols == 1 or row_stride < col_stride)
    height, width, warps, parts = _addmv_tile(rows, cols, by_column, itemsize)
    span = width * cdiv(cols, width * parts)
    parts = cdiv(cols, span)
    args = (beta, alpha if parts == 1 else 1.0, (rows, cols, span), strides)
    first = _Launch(_addmv, cdiv(rows, height) * parts, warps, reach, args, (height, width))
    if parts == 1:
        return first, None, 1
    args = (beta, alpha, (rows, parts, parts), (bias_stride, 1, rows, 0))
    return first, _Launch(_addmv, cdiv(rows, 32), 4, reach, args, (32, _fit(parts, 128))), parts


def addmv(
    out: Tensor, bias: Tensor | None, mat: Tensor, vec: Tensor, beta: float, alpha: float
) -> None:
    rows, cols = mat.shape
    strides = (0 if bias is None else bias.stride(0), *mat.stride(), *vec.stride())
    first, second, parts = _addmv_plan(rows, cols, strides, beta, alpha, mat.itemsize)
    if second is None:
        first(out, bias, mat, vec)
    else:
        partial = out.new_empty(parts * rows, dtype=torch.promote_types(out.dtype, torch.float32))
        first(partial, None, mat, vec)
        second(out, bias, partial, None)


# ---- upsample_nearest1d and its backward ---------------------------------------------------------


@triton.jit
def _source(o, ratio):
    """The input that output o reads, before it is clamped to the row."""
    return (o.to(tl.float32) * ratio).to(o.dtype)


@triton.jit
def _upsample(
    out, x, ratio, sizes, walks,
    ROWS: tl.constexpr, COLS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """One program writes COLS outputs of ROWS rows, which share the index arithmetic. With one
    row, its outputs run on into the next rows, so that its stores stay aligned."""
    rows, inputs, outputs = _decode(sizes)
    program = tl.program_id(0).to(INDEX)
    if ROWS == 1:
        flat = (program * COLS + tl.arange(0, COLS))[None, :]
        row, o, mask = flat // outputs, flat % outputs, flat < rows * outputs
    else:
        program, o = _block(program, outputs, COLS)
        row, o = (program * ROWS + tl.arange(0, ROWS))[:, None], o[None, :]
        flat, mask = row * outputs + o, (row < rows) & (o < outputs)
    i = tl.minimum(_source(o, ratio), inputs - 1)
    _store(out + flat, _load(_at(x, walks, (row, i)), mask, 0), mask)


@triton.jit
def _first_reader(i, ratio, STEPS: tl.constexpr):
    """The first output whose source is at least i: a quotient, then bisection on _source itself,
    so that the backward is the forward's exact transpose whatever float32 rounds."""
    o = tl.maximum((i.to(tl.float32) / ratio).to(i.dtype) - (2 ** (STEPS - 1) - 2), 0)
    for bit in tl.static_range(STEPS - 1, -1, -1):
        o += tl.where(_source(o + (2**bit - 1), ratio) < i, 2**bit, 0)
    return o


@triton.jit
def _upsample_backward(
    out, grad, ratio, sizes, walks,
    ROWS: tl.constexpr, COLS: tl.constexpr, TAPS: tl.constexpr, FACTOR: tl.constexpr,
    STEPS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """One program sums, for COLS inputs of ROWS rows, the run of outputs that read each."""
    SUM: tl.constexpr = tl.float64 if out.dtype.element_ty == tl.float64 else tl.float32
    rows, inputs, outputs = _decode(sizes)
    program, i = _block(tl.program_id(0).to(INDEX), inputs, COLS)
    row, i = (program * ROWS + tl.arange(0, ROWS))[:, None], i[None, :]
    if FACTOR:
        _, o = _block(tl.program_id(0).to(INDEX), outputs, COLS * FACTOR)
        mask = (row < rows) & (o[None, :] < outputs)
        total = _load(_at(grad, walks, (row, o[None, :])), mask, 0.0).to(SUM).reshape(ROWS, COLS, FACTOR)
    else:
        first = tl.where(i < inputs, _first_reader(i, ratio, STEPS), outputs)
        end = tl.where(i + 1 < inputs, _first_reader(i + 1, ratio, STEPS), outputs)
        end = tl.minimum(end, outputs)
        total = tl.zeros((ROWS, COLS, TAPS), SUM)
        for tap in range(0, tl.max(end - first), TAPS):
            o = first[:, :, None] + tap + tl.arange(0, TAPS)[None, None, :]
            mask = (row < rows)[:, :, None] & (o < end[:, :, None])
            total += _load(_at(grad, walks, (row[:, :, None], o)), mask, 0.0).to(SUM)
    _store(out + row * inputs + i, tl.sum(total, 2), (row < rows) & (i < inputs))


def _exact_factor(inputs: int, outputs: int, ratio: float) -> int:
    """The small power of two by which each input repeats, or 0. float32 counts exactly to 2^24."""
    factor = outputs // inputs
    exact = outputs == inputs * factor <= 2**24 and ratio * factor == 1
    return factor if exact and factor in (1, 2, 4, 8, 16) else 0


def _upsample_tile(view: _View, outputs: int, itemsize: int) -> tuple[int, ...]:
    """(ROWS, COLS, warps)"""
    return (16, 64, 4) if view.walks[0][0] == 1 else (1, 1024, 4)


def _upsample_backward_tile(view: _View, inputs: int, factor: int, itemsize: int) -> tuple[int, ...]:
    """(ROWS, COLS, TAPS, FACTOR, warps)"""
    taps = factor or _fit(view.sizes[1] // inputs // 2, 128)
    cols = _fit(inputs, max(1, 512 // taps))
    return 2048 // (cols * taps), cols, taps, factor, 4


@_plan
def _upsample_plan(view: _View, outputs: int, ratio: float, itemsize: int) -> _Launch:
    rows, inputs, _ = view.sizes
    *tile, warps = _upsample_tile(view, outputs, itemsize)
    reach = max(view.reach, rows * outputs, outputs * ratio)
    args = (ratio, (rows, inputs, outputs), view.walks)
    programs = _programs((1, rows * outputs) if tile[0] == 1 else (rows, outputs), tile)
    return _Launch(_upsample, programs, warps, reach, args, tuple(tile))


@_plan
def _upsample_backward_plan(view: _View, inputs: int, ratio: float, itemsize: int) -> _Launch:
    rows, outputs, _ = view.sizes
    factor = _exact_factor(inputs, outputs, ratio)
    *tile, warps = _upsample_backward_tile(view, inputs, factor, itemsize)
    steps = (2 * (outputs >> 21) + 2).bit_length()  # the quotient is off by under 2^-21 of itself
    reach = max(view.reach, rows * inputs, inputs / ratio, inputs + 2**steps * ratio)
    args = (ratio, (rows, inputs, outputs), view.walks)
    programs = _programs((rows, inputs), tile)
    return _Launch(_upsample_backward, programs, warps, reach, args, (*tile, steps))


def upsample_nearest1d(out: Tensor, x: Tensor, view: _View, ratio: float) -> None:
    _upsample_plan(view, out.size(2), ratio, x.itemsize)(out, x)


def upsample_nearest1d_backward(out: Tensor, grad: Tensor, view: _View, ratio: float) -> None:
    _upsample_backward_plan(view, out.size(2), ratio, grad.itemsize)(out, grad)


# ---- slice_backward and unfold_backward ----------------------------------------------------------


@triton.jit
def _unfold_backward(
    out, grad, sizes, walks,
    HOPS: tl.constexpr, OFFSETS: tl.constexpr, INNER: tl.constexpr, TAPS: tl.constexpr,
    SLICE: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """One program writes a tile of the result, each element gathering the windows that cover it.

    A position on the axis is seen as (hop, offset), where a hop is `leap` steps long. Neighbouring
    offsets are neighbours in a window too, so their loads vectorise.
    """
    outer, length, inner, windows, size, step, first, phase, leap, hops, taps = _decode(sizes)
    program, i = _block(tl.program_id(0).to(INDEX), inner, INNER)
    program, offset = _block(program, leap * step, OFFSETS)
    flat = (program * HOPS + tl.arange(0, HOPS))[:, None, None]
    o, hop, offset, i = flat // hops, flat % hops, offset[None, :, None], i[None, None, :]
    live = (flat < outer * hops) & (i < inner)
    if SLICE:
        window = hop - first
        mask = live & (window >= 0) & (window < windows)
        values = _load(_at(grad, walks, (o, window, i)), mask, 0)
        result = tl.where(offset == phase, values, tl.zeros_like(values))
    elif TAPS == 0:  # windows do not overlap: a copy, which keeps every bit
        mask = live & (hop < windows) & (offset < size)
        result = _load(_at(grad, walks, (o, hop, i, offset)), mask, 0)
    else:
        SUM: tl.constexpr = tl.float64 if out.dtype.element_ty == tl.float64 else tl.float32
        total = tl.zeros((TAPS, HOPS, OFFSETS, INNER), SUM)
        for tap in range(0, taps, TAPS):
            back = tap + 1 - leap + tl.arange(0, TAPS).to(INDEX)[:, None, None, None]
            window, k = hop[None] * leap - back, offset[None] + back * step
            mask = live[None] & (window >= 0) & (window < windows) & (k >= 0) & (k < size)
            total += _load(_at(grad, walks, (o[None], window, i[None], k)), mask, 0.0).to(SUM)
        result = tl.sum(total, 0)
    position = hop * (leap * step) + offset
    mask = live & (offset < leap * step) & (position < length)
    _store(out + (o * length + position) * inner + i, result, mask)


def _unfold_tile(view: _View, length: int, step: int, itemsize: int) -> tuple[int, ...]:
    """(HOPS, OFFSETS, INNER, TAPS, leap, warps)"""
    _, _, inner, size = view.sizes
    taps = 0 if size <= step else _fit(cdiv(size, step), 2)
    width = _fit(inner, 64)
    offsets = _fit(step, 1024 // width)
    return 1024 // (width * offsets), offsets, width, taps, 1, 4


@_plan
def _unfold_plan(view: _View, length: int, start: int, step: int, itemsize: int) -> _Launch:
    outer, windows, inner, size = view.sizes
    *tile, leap, warps = _unfold_tile(view, length, step, itemsize)
    hops, taps = cdiv(length, leap * step), leap - 1 + cdiv(size, step)
    sizes = (outer, length, inner, windows, size, step, *divmod(start, step), leap, hops, taps)
    programs = _programs((outer * hops, leap * step, inner), tile)
    reach = max(view.reach, outer * length * inner, (hops + taps + tile[3]) * leap * step)
    return _Launch(_unfold_backward, programs, warps, reach, (sizes, view.walks), (*tile, size == 1))


def unfold_backward(
    out: Tensor, grad: Tensor, view: _View, length: int, start: int, step: int
) -> None:
    _unfold_plan(view, length, start, step, grad.itemsize)(out, grad)
