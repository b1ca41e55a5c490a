# SPDX-License-Identifier: Apache-2.0
"""gemskit's Triton kernels for NVIDIA GPUs. gemskit.py says what each planner is given.

Every op here is bound by memory traffic, so each kernel reads its inputs where they lie and writes
each result once. A section holds a kernel, the pure function that picks its tile, and the planner
that joins them. Tiles were measured on an H100 and an H200 with Triton 3.6; nothing is autotuned.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_VERSION = tuple(map(int, triton.__version__.split(".")[:2]))
if _VERSION < (3, 6):
    raise RuntimeError(f"Triton {triton.__version__} is too old. Install 3.6 or later")

DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
DTYPES |= {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}

_View = Any  # gemskit._View
_Launcher = Callable[..., None]

# ---- Launching and indexing ----------------------------------------------------------------------

_INT32_REACH = 2**31 - 2**24  # the rest of int32's range is for a tile's overhang
_RAW_LAUNCH = _VERSION == (3, 6)  # a private interface, so only where it has been run
_MIRROR = tl.constexpr(_VERSION == (3, 6))


def _encode(value: Any, constants: tuple[int, ...]) -> Any:
    """Double every integer, for _decode to halve, and compile the `constants` into the kernel.

    Triton vectorises only by what it knows at compile time, and of an integer it learns only
    whether 16 divides it. Doubling makes that 8, which is enough for 16 bytes of a half type.
    """
    if isinstance(value, tuple):
        return tuple(_encode(item, constants) for item in value)
    if isinstance(value, int):
        constant = value in constants and value < 2**30  # a constant is never widened to int64
        return tl.constexpr(2 * value) if constant else 2 * value
    return value


@triton.jit
def _decode(values):
    """Each is int32 if it fits, whatever INDEX is: multiply one by an index, never by another."""
    return [(value + 0) >> 1 for value in values]  # + 0: the interpreter holds 2^31 as uint32


def _launcher(
    kernel: Any, programs: int, warps: int, reach: float, args: tuple, tile: Any,
    constants: tuple[int, ...] = (),
) -> _Launcher:  # fmt: skip
    """Bind all but a kernel's pointers: `args` (sizes first), `tile`, then the type of its indices.

    Repeat calls on 16-byte aligned pointers skip Triton's own look-up.
    """
    largest = max(reach, 2 * max(args[0]))  # kernels add one size to another
    index = tl.int32 if largest < _INT32_REACH else tl.int64
    args = (*_encode(args, (0, 1, 2, 4, *constants)), *tile, index)  # 2 and 4 make short vectors
    compiled: Any = None  # the interpreter leaves it so

    def launch(*tensors: Tensor) -> None:
        nonlocal compiled
        pointers = tuple(map(Tensor.data_ptr, tensors))
        aligned = math.gcd(16, *pointers) == 16
        if compiled is None or not aligned:
            ran = kernel[programs, 1, 1](*tensors, *args, num_warps=warps, enable_fp_fusion=True)
            compiled = ran if aligned else compiled
        elif _RAW_LAUNCH and not compiled.metadata.profile_scratch_size:  # a profiler needs more
            stream = torch._C._cuda_getCurrentRawStream(tensors[0].get_device())
            compiled.run.launch(
                programs, 1, 1, stream, compiled.function, False, False, None, None,
                compiled.packed_metadata, None, None, None, *pointers, *args,
            )  # fmt: skip
        else:
            compiled[programs, 1, 1](*tensors, *args)

    return launch


@triton.jit
def _block(program, size, BLOCK: tl.constexpr):
    """Take one coordinate off a flat program id: what is left of the id, and a block of indices."""
    blocks = (size + BLOCK - 1) // BLOCK
    return program // blocks, program % blocks * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _at(pointer, walks, indices):
    """Pointers into a view, from one flat index for each of its first groups."""
    for group in tl.static_range(len(indices)):
        walk, index = _decode(walks[group]), indices[group]
        for dim in tl.static_range(0, len(walk) - 1, 2):
            pointer += index % walk[dim + 1] * walk[dim]
            index //= walk[dim + 1]
        pointer += index * walk[len(walk) - 1]
    return pointer


@triton.jit
def _mirror(tile):
    """Where contiguity does not decide, Triton lays a warp's lanes along a tile's last dims, but
    3.6 along its first. Reversing the dims around a load or store is free and makes them agree."""
    if _MIRROR:
        tile = tile.permute((3, 2, 1, 0)[4 - len(tile.shape) :])
    return tile


_NORMAL, _KEEP, _DROP = tl.constexpr(""), tl.constexpr("evict_last"), tl.constexpr("evict_first")


@triton.jit
def _load(pointer, walks, at, mask, other, AS: tl.constexpr = None, CACHE: tl.constexpr = _NORMAL):
    """A tile of a view, widened AS a sum's type or else left as it is."""
    pointers = _mirror(_at(pointer, walks, at))
    values = _mirror(tl.load(pointers, _mirror(mask), other, eviction_policy=CACHE))
    if AS is not None:
        if values.dtype == tl.bfloat16:  # the interpreter converts it only to and from float32
            values = values.to(tl.float32)
        values = values.to(AS)
    return values


@triton.jit
def _store(pointers, values, mask, CACHE: tl.constexpr = _NORMAL):
    if values.dtype == tl.float64 and pointers.dtype.element_ty == tl.bfloat16:  # as in _load
        values = values.to(tl.float32)
    tl.store(_mirror(pointers), _mirror(values), _mirror(mask), eviction_policy=CACHE)


@triton.constexpr_function
def _sum_type(*pointers: tl.pointer_type) -> tl.dtype:
    return tl.float64 if any(p.element_ty == tl.float64 for p in pointers) else tl.float32


def _cdiv(size: int, block: int) -> int:  # triton.cdiv costs microseconds on the host
    return -(-size // block)


def _fit(size: int, limit: int = 2**62) -> int:
    """The smallest power of two that holds `size`, or `limit` if that is smaller."""
    return max(1, min(1 << max(size - 1, 0).bit_length(), limit))


def _programs(sizes: tuple[int, ...], tile: Any) -> int:
    return math.prod(map(_cdiv, sizes, tile))


def _ragged(size: int) -> bool:
    """Whether runs of this size defeat vector loads and stores: see _encode."""
    return size % 8 != 0 and 8 % size != 0


def _dense(outer: int, length: int, inner: int) -> tuple:
    """The walks of a contiguous tensor."""
    return (length * inner * (outer > 1),), (inner,), (int(inner > 1),)


def _transposed(view: _View) -> bool:
    """Whether the first group's elements lie closer in memory than the second's."""
    return 0 < view.walks[0][0] < view.walks[1][0]


def _flip(groups: tuple) -> tuple:
    """Swap `outer` and `inner`. A transposed input needs it, as tiles are wide only in `inner`."""
    return *groups[2::-1], *groups[3:]


def _multiprocessors() -> int:
    if not torch.cuda.is_available():
        return 132  # the interpreter plans as an H100 does
    return torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count


# ---- softmax and its backward --------------------------------------------------------------------
# A row is resident in one program if it fits, and otherwise split among several. Both kernels play
# both roles. Backward, `x` is softmax's result. Forward, `grad_walks` is None and `grad` is unread.

_RESIDENT = 16384  # elements that a program holds while a second still fits beside it
_SPAN = 32768  # elements in one part of a split row: the most for which L2 keeps the running parts
_FEW = 2**21  # elements up to which latency counts for more than traffic
_PATIENCE = 64  # polls for each tile of a part, before a program scans a late part itself
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _exp(values, out):
    """exp2 is quicker because it flushes to 0 below 1e-38, which a half result can afford."""
    if out.dtype.element_ty.primitive_bitwidth == 16:
        return tl.exp2(values * _LOG2_E)
    else:
        return tl.exp(values)


@triton.jit
def _softmax_resident(
    out, grad, x, sizes, out_walks, grad_walks, x_walks,
    OUTER: tl.constexpr, CHUNKS: tl.constexpr, AXIS: tl.constexpr, INNER: tl.constexpr,
    INDEX: tl.constexpr,
):  # fmt: skip
    """One program holds OUTER x INNER whole rows in registers, each as CHUNKS runs of AXIS.

    A tile's sides are powers of two, but the compiler drops the work on chunks past CHUNKS.
    """
    SUM: tl.constexpr = _sum_type(out.dtype, x.dtype)
    outer, length, inner = _decode(sizes)
    program, i = _block(tl.program_id(0).to(INDEX), inner, INNER)
    o = (program * OUTER + tl.arange(0, OUTER))[None, :, None, None]
    chunk = tl.arange(0, triton.next_power_of_2(CHUNKS))[:, None, None, None]
    a, i = chunk * AXIS + tl.arange(0, AXIS).to(INDEX)[None, None, :, None], i[None, None, None, :]
    mask = (o < outer) & (chunk < CHUNKS) & (a < length) & (i < inner)
    if grad_walks is None:
        values = _load(x, x_walks, (o, a, i), mask, -float("inf"), SUM)
        values = _exp(values - tl.max(tl.max(values, 0, keep_dims=True), 2, keep_dims=True), out)
        values = tl.where(chunk < CHUNKS, values, 0.0)
        result = values * (1 / tl.sum(tl.sum(values, 0, keep_dims=True), 2, keep_dims=True))
    else:
        values = _load(x, x_walks, (o, a, i), mask, 0.0, SUM)
        grads = _load(grad, grad_walks, (o, a, i), mask, 0.0, SUM)
        dot = tl.sum(tl.sum(values * grads, 0, keep_dims=True), 2, keep_dims=True)
        result = values * (grads - dot)
    _store(_at(out, out_walks, (o, a, i)), result, mask)


@triton.jit
def _exp_below(values, top):
    """exp(values - top), but 0 and not NaN where both are -inf."""
    return tl.exp2((values - tl.where(top == -float("inf"), 0.0, top)) * _LOG2_E)


@triton.jit
def _scan(grad, x, grad_walks, x_walks, at, mask, top, total):
    """Fold a tile into each lane's maximum and sum of exponentials, or into its dot product."""
    if grad_walks is None:
        values = _load(x, x_walks, at, mask, -float("inf"), total.dtype, _KEEP)
        peak = tl.maximum(top, tl.max(values, 0))
        return peak, total * _exp_below(top, peak) + tl.sum(_exp_below(values, peak[None]), 0)
    else:
        values = _load(x, x_walks, at, mask, 0.0, total.dtype, _KEEP)
        grads = _load(grad, grad_walks, at, mask, 0.0, total.dtype, _KEEP)
        return top, total + tl.sum(values * grads, 0)


@triton.jit
def _merge(tops, totals, FORWARD: tl.constexpr):
    """Combine the lanes of a part, or the parts of a row."""
    top = tl.max(tops, 0, keep_dims=True)
    if FORWARD:
        totals *= _exp_below(tops, top)
    return top, tl.sum(totals, 0, keep_dims=True)


@triton.jit
def _finish(out, grad, x, out_walks, grad_walks, x_walks, at, mask, top, total):
    """Write a tile of the result, given its row's maximum and total."""
    values = _load(x, x_walks, at, mask, 0.0, total.dtype, _DROP)
    if grad_walks is None:
        result = _exp(values - top[None], out) * (1 / total)[None]
    else:
        grads = _load(grad, grad_walks, at, mask, 0.0, total.dtype, _DROP)
        result = values * (grads - total[None])
    _store(_at(out, out_walks, at), result, mask, _DROP)


@triton.jit
def _post(slots, values):
    bits = values.to(slots.dtype.element_ty, bitcast=True)
    tl.store(slots, tl.where(bits == -1, -2, bits))  # -1 marks an empty slot; both are NaN


@triton.jit
def _softmax_split(
    out, board, grad, x, sizes, out_walks, grad_walks, x_walks,
    CHUNKS: tl.constexpr, AXIS: tl.constexpr, INNER: tl.constexpr, PARTS: tl.constexpr,
    PEEL: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """One program scans a part of INNER long rows, posts its totals on a board, waits for the
    other parts' totals, and writes its part, which by then it reads from cache.

    It cannot hang: a program that has waited too long scans the late parts itself, to the same
    bits. That is also what happens in the interpreter, whose programs run one at a time.
    """
    SUM: tl.constexpr = _sum_type(out.dtype, x.dtype)
    FORWARD: tl.constexpr = grad_walks is None
    SLOT: tl.constexpr = 2 * INNER if FORWARD else INNER
    length, inner, span, parts, patience = _decode(sizes)
    program = tl.program_id(0).to(INDEX)
    group, mine = program // parts, program % parts
    o, i = _block(group, inner, INNER)
    tile = tl.arange(0, CHUNKS)[:, None, None] * AXIS + tl.arange(0, AXIS).to(INDEX)[None, :, None]
    i, every_part = i[None, None, :], tl.arange(0, PARTS)[:, None]
    board += group * parts * SLOT + tl.arange(0, INNER)[None, :]
    if PEEL:  # `o` becomes the offset of the row's aligned body, with up to 7 elements either side
        origin = o * length
        o = (origin + 7) >> 3 << 3
        head, end = origin - o, origin + length - o
        length = end >> 3 << 3

    totals = tl.zeros((PARTS, INNER), board.dtype.element_ty)
    tops = totals
    part, polls = mine, 0
    while part < parts:
        if polls == 0 or polls > patience:
            top, total = tl.full((AXIS, INNER), -float("inf"), SUM), tl.zeros((AXIS, INNER), SUM)
            stop = tl.minimum(part * span + span, length)
            for start in range(part * span, stop, CHUNKS * AXIS):
                at, mask = (o, start + tile, i), (start + tile < stop) & (i < inner)
                top, total = _scan(grad, x, grad_walks, x_walks, at, mask, top, total)
            top, total = _merge(top, total, FORWARD)
            _post(board + part * SLOT, total)
            if FORWARD:
                _post(board + part * SLOT + INNER, top)
            tl.debug_barrier()
        polls += 1
        totals = tl.load(board + every_part * SLOT, every_part < parts, 0, volatile=True)
        late = totals == -1
        if FORWARD:
            tops = tl.load(board + every_part * SLOT + INNER, every_part < parts, 0, volatile=True)
            late |= tops == -1
        part = tl.min(tl.where(late, every_part, PARTS)).to(INDEX)

    top = tl.where(every_part < parts, tops.to(SUM, bitcast=True), -float("inf"))
    total = totals.to(SUM, bitcast=True)
    if PEEL:
        edge = head + every_part[None]
        edge = tl.where(edge < 0, edge, edge + length)
        top, total = _scan(grad, x, grad_walks, x_walks, (o, edge), edge < end, top, total)
    top, total = _merge(top, total, FORWARD)
    if PEEL:
        if mine == 0:
            _finish(out, grad, x, out_walks, grad_walks, x_walks, (o, edge), edge < end, top, total)
    stop, steps = tl.minimum(mine * span + span, length), tl.cdiv(span, CHUNKS * AXIS)
    for step in range(steps):  # backwards: the last tile scanned is the likeliest to be in cache
        a = mine * span + (steps - 1 - step) * (CHUNKS * AXIS) + tile
        mask = (a < stop) & (i < inner)
        _finish(out, grad, x, out_walks, grad_walks, x_walks, (o, a, i), mask, top, total)


@triton.jit
def _softmax_twice(
    out, board, x, sizes, walks,
    AXIS: tl.constexpr, PARTS: tl.constexpr, WRITE: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """For a few long rows, as in sampling, two launches are quicker than a wait. In the first, one
    program posts the totals of AXIS elements; in the second it merges its row's and writes them."""
    length, parts = _decode(sizes)
    program = tl.program_id(0).to(INDEX)
    o, a = _block(program, length, AXIS)
    values = _load(x, walks, (o, a), a < length, -float("inf"), board.dtype.element_ty)
    if WRITE:
        part = tl.arange(0, PARTS)
        tops = tl.load(board + 2 * (o * parts + part), part < parts, -float("inf"))
        totals = tl.load(board + 2 * (o * parts + part) + 1, part < parts, 0.0)
        top, total = _merge(tops, totals, True)
        _store(out + o * length + a, _exp(values - top, out) * (1 / total), a < length)
    else:
        top = tl.max(values)
        tl.store(board + 2 * program, top)
        tl.store(board + 2 * program + 1, tl.sum(_exp_below(values, top)))


def _resident_tile(length: int, inner: int, itemsize: int, along_axis: bool) -> tuple | None:
    """(OUTER, CHUNKS, AXIS, INNER, warps), or None if rows are too long."""
    axis, limit = _fit(length), _RESIDENT
    eighth = max(axis // 8, 1)
    padded = _cdiv(length, eighth) * eighth  # coarsely, since each count of chunks is a compile
    scalar = along_axis and _ragged(length)
    if inner > 1:
        width, per_warp = max(32, 2048 // axis), 1024  # 32 wide fills a cache line with float32
        lanes = min(axis, 16 if axis <= 32 else 32) if scalar else axis
        if itemsize == 2 and not along_axis:  # so few bytes that work on padding is the limit
            lanes, per_warp = eighth, 2048  # each thread takes 16 bytes of every chunk
            width = max(width, 64) if axis <= 256 and inner % 8 == 0 else width
        width = _fit(inner, width)
        size = max(axis * width, per_warp)
        tile = size // (axis * width), _cdiv(padded, lanes), lanes, width, size // per_warp
        return tile if axis * width <= limit else None

    if scalar:  # padding costs such loads as much as data, and splitting can peel
        limit //= 8 if itemsize == 2 else 2
    if 4 * length >= 3 * axis and itemsize < 8:  # a nearly full tile still beats splitting
        limit *= 2
    if axis > limit:
        return None
    # Each doubling of a row's lanes costs two shuffles, but under 4 lanes stores are too scattered.
    if scalar and 4 * itemsize < length <= 512:
        lanes = _fit(length // 3 + 1, 16 if 64 < length < 96 else 32)  # 5 x 16 beats 3 x 32
        warps = 2 if axis <= 128 else 4
        return 512 * warps // axis, _cdiv(padded, lanes), lanes, 1, warps
    size = max(axis, 2048 if scalar else 4096 // itemsize)  # smaller programs are launch-bound
    return size // axis, 1, axis, 1, max(4, min(axis // 1024, 16))


def _split_tile(sizes: tuple[int, ...], itemsize: int, along_axis: bool, backward: bool) -> tuple:
    """(CHUNKS, AXIS, INNER, warps, span)"""
    outer, length, inner = sizes
    width, slots = _fit(inner, 32), 2048  # each thread holds its share of the board's slots
    if length > _RESIDENT and not along_axis:  # too long for L2: wide runs, yet enough groups
        width, slots = _fit(min(inner, math.isqrt(32 * inner)), 256), 8192
    # Smaller parts where there is too little work to give each multiprocessor two large ones.
    size = max(outer * length * inner // (2 * _multiprocessors()), _SPAN // 8)
    size = min(size, _SPAN // 2 if inner > 1 else _SPAN)
    # A row's parts wait for each other, so all must be able to run at once.
    parts = min(_cdiv(length * width, size), _multiprocessors(), slots // width)
    span = _cdiv(length, 64 * parts) * 64  # parts begin on a cache line
    tile = max(1024, _fit(span * width // 3, _SPAN // 2))  # two or three steps to a part
    crowded = itemsize == 8 or (backward and (inner > 1 or length % 8))  # for registers
    warps = tile // (1024 if tile <= 4096 or crowded else 2048)
    lanes = max(1, 512 * warps // itemsize // width)  # 16 bytes for each thread
    return tile // (lanes * width), lanes, width, warps, span


def _softmax(grad: _View | None, y: _View) -> _Launcher:
    sizes = outer, length, inner = y.sizes
    dense = _dense(*sizes)
    walks: tuple = (dense, grad and grad.walks, y.walks)  # of out, grad and y
    reach = max((grad or y).reach, y.reach)
    if inner == 1 and (_transposed(y) or _transposed(grad or y)):
        sizes = outer, length, inner = _flip(sizes)
        walks = tuple(walk and _flip(walk) for walk in walks)
    along_axis = any(walk and walk[1] == (1,) for walk in walks)
    if resident := _resident_tile(length, inner, y.itemsize, along_axis):
        *tile, warps = resident
        programs = _programs((outer, inner), (tile[0], tile[3]))
        return _launcher(_softmax_resident, programs, warps, reach, (sizes, *walks), tile)

    # Dense rows of odd length vectorise once their unaligned ends are peeled off.
    if peel := length % 8 != 0 and inner == 1 and set(walks) <= {dense, None}:
        walks = tuple(walk and ((1,), (1,), (0,)) for walk in walks)
    chunks, axis, width, warps, span = _split_tile(sizes, y.itemsize, along_axis, bool(grad))
    groups = outer * _cdiv(inner, width)
    parts = _cdiv(length, span)
    # No two threads poll the same slot, or they could disagree on which part is late.
    polled = max(_fit(parts), 32 * warps // width)
    args = ((length, inner, span, parts, _PATIENCE * _cdiv(span, chunks * axis)), *walks)
    tile = [chunks, axis, width, polled, peel]
    launch = _launcher(_softmax_split, groups * parts, warps, reach, args, tile)
    words = groups * parts * width * (1 if grad else 2)

    def split(out: Tensor, grad: Tensor, y: Tensor) -> None:
        word = torch.int64 if torch.float64 in (out.dtype, y.dtype) else torch.int32
        launch(out, out.new_full((words,), -1, dtype=word), grad, y)

    return split


def softmax(x: _View) -> _Launcher:
    outer, length, inner = x.sizes
    axis, most_parts = 2048, 256
    few_long_rows = _RESIDENT < length <= axis * most_parts and outer * length <= _FEW
    if inner > 1 or _transposed(x) or not few_long_rows:
        launch = _softmax(None, x)
        return lambda out, x: launch(out, x, x)

    parts = _cdiv(length, axis)
    args = (_softmax_twice, outer * parts, 4, x.reach, ((length, parts), x.walks))
    post, write = (_launcher(*args, (axis, most_parts, writes)) for writes in (False, True))

    def twice(out: Tensor, x: Tensor) -> None:
        board = out.new_empty(2 * outer * parts, dtype=torch.promote_types(out.dtype, torch.float))
        post(board, board, x)
        write(out, board, x)

    return twice


def softmax_backward(grad: _View, y: _View) -> _Launcher:
    return _softmax(grad, y)


# ---- addmv ---------------------------------------------------------------------------------------


@triton.jit
def _addmv(
    out, bias, mat, vec, sizes, beta: tl.float64, alpha: tl.float64, bias_walks, mat_walks,
    vec_walks, ROWS: tl.constexpr, COLS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """One program sums a span of columns for ROWS rows. An input without walks is not read."""
    SUM: tl.constexpr = _sum_type(mat.dtype)
    CACHE: tl.constexpr = _DROP if COLS >= 32 else _NORMAL  # narrow steps share cache lines
    rows, cols, span = _decode(sizes)
    part, row = _block(tl.program_id(0).to(INDEX), rows, ROWS)
    total = tl.zeros((ROWS, COLS), SUM)
    for start in range(part * span, tl.minimum(part * span + span, cols), COLS):
        col = start + tl.arange(0, COLS).to(INDEX)[None, :]
        mask = (row[:, None] < rows) & (col < cols)
        terms = _load(mat, mat_walks, (row[:, None], col), mask, 0.0, SUM, CACHE)
        if vec_walks is not None:
            terms *= _load(vec, vec_walks, (col,), col < cols, 0.0, SUM, _KEEP)
        total += terms
    result = tl.sum(total, 1) * tl.full((), alpha, SUM)
    if bias_walks is not None:
        result += _load(bias, bias_walks, (row,), row < rows, 0.0, SUM) * tl.full((), beta, SUM)
    tl.store(out + part * rows + row, result, row < rows)


def _addmv_tile(mat: _View) -> tuple[int, ...]:
    """(ROWS, COLS, warps, parts)"""
    (rows, cols), warps = mat.sizes, 4
    # Each thread sums rows of its own, if those fill the GPU or cannot be loaded as vectors.
    if _transposed(mat) and (rows >= 2**17 or rows % 8):
        height = _fit(rows, 512 if rows % 8 else 1024)
        width = _fit(cols, 2048 // height)
    elif _transposed(mat):  # 256 bytes of each column
        height = _fit(rows, 256 // mat.itemsize)
        width = _fit(cols, 4096 // height if height * mat.itemsize < 256 else 128 // mat.itemsize)
    elif cols >= 2048 and cols % 8 == 0:  # small programs finish closest together
        alone = mat.itemsize == 2 and cols >= 8192 and rows >= 2048  # else two rows share the costs
        height, width, warps = 1 if alone else _fit(rows, 2), 1024, 4 if mat.itemsize == 2 else 8
    else:  # narrow enough that a row's ragged last step wastes little
        width = _fit(cols if cols == _fit(cols) else cols * mat.itemsize // 8, 512)
        height = _fit(rows, min(1024, (4096 if width >= min(cols, 64) else 2048) // width))
    # Enough programs to fill the GPU, while their sums stay under 2% of the matrix.
    parts = max(512, 2**21 // (height * width)) // _cdiv(rows, height)
    return height, width, warps, max(1, min(parts, cols // max(8 * width, 128)))


def addmv(bias: _View, mat: _View, vec: _View, beta: float, alpha: float) -> _Launcher:
    rows, cols = mat.sizes
    height, width, warps, parts = _addmv_tile(mat)
    span = width * _cdiv(cols, width * parts)
    parts, reach = _cdiv(cols, span), max(bias.reach, mat.reach, vec.reach)
    bias_walks = bias.walks if beta else None
    scaling = (beta, alpha, bias_walks) if parts == 1 else (0.0, 1.0, None)
    args = ((rows, cols, span), *scaling, mat.walks, vec.walks)
    first = _launcher(_addmv, _cdiv(rows, height) * parts, warps, reach, args, (height, width))
    if parts == 1:
        return first

    # Too few rows to fill the GPU: sum parts of the columns, then those sums, in a fixed order.
    args = ((rows, parts, parts), beta, alpha, bias_walks, ((1,), (rows,)), None)
    tile = (_fit(rows, 16), _fit(parts, 4096 // _fit(rows, 16)))
    second = _launcher(_addmv, _cdiv(rows, tile[0]), 4, reach, args, tile)

    def split(out: Tensor, bias: Tensor, mat: Tensor, vec: Tensor) -> None:
        sums = out.new_empty(parts * rows, dtype=torch.promote_types(out.dtype, torch.float32))
        first(sums, bias, mat, vec)
        second(out, bias, sums, vec)

    return split


# ---- upsample_nearest1d and its backward ---------------------------------------------------------


@triton.jit
def _source(o, ratio):
    """The input that output o reads, before it is clamped to the row."""
    return (o.to(tl.float32) * ratio).to(o.dtype)


@triton.jit
def _upsample(
    out, x, sizes, ratio, walks, ROWS: tl.constexpr, COLS: tl.constexpr, INDEX: tl.constexpr
):
    """One program writes COLS outputs of ROWS rows, which share the index arithmetic. With one
    row, its outputs run on into the next rows, so that its stores stay aligned."""
    rows, inputs, outputs, elements = _decode(sizes)
    program = tl.program_id(0).to(INDEX)
    if ROWS == 1:
        flat = (program * COLS + tl.arange(0, COLS))[None, :]
        row, o, mask = flat // outputs, flat % outputs, flat < elements
    else:
        program, o = _block(program, outputs, COLS)
        row, o = (program * ROWS + tl.arange(0, ROWS))[:, None], o[None, :]
        flat, mask = row * outputs + o, (row < rows) & (o < outputs)
    i = tl.minimum(_source(o, ratio), inputs - 1)
    if ROWS == 1 and program < elements // COLS:  # unmasked, any size is stored as vectors
        tl.store(out + flat, _load(x, walks, (row, i), tl.full((1, 1), True, tl.int1), 0))
    else:
        _store(out + flat, _load(x, walks, (row, i), mask, 0), mask)


def _channels(view: _View) -> int:
    """Rows for a tile of a channels-last view: those that are neighbours in memory."""
    walk = view.walks[0]
    return _fit(walk[1] if len(walk) > 1 else view.sizes[0], 64)


def _upsample_tile(x: _View, outputs: int, ratio: float) -> tuple[int, ...]:
    """(ROWS, COLS, warps)"""
    if _transposed(x):  # channels-last: a transpose, with whole cache lines on both sides
        cols = _fit(outputs, min(2048, 2**15 // x.itemsize // _channels(x)))
        height = max(_channels(x), 2048 // cols)
        return height, cols, _fit(height * cols // 2048, 8)
    if ratio > 1.5:  # a thread's loads lie far apart, so it gets few
        cols = _fit(outputs, 512 if ratio > 4 else 1024)
        return max(2, 512 // cols), cols, 8 if ratio > 4 and cols == 512 else 4
    if ratio < 0.75 and outputs % 8 == 0 and x.sizes[0] > 1:  # few reads: arithmetic is the limit
        size = 4096 if x.itemsize <= 2 else 1024
        cols = _fit(outputs, size // 2)
        return size // cols, cols, 4
    return 1, 1024, 4


def upsample_nearest1d(x: _View, outputs: int, ratio: float) -> _Launcher:
    rows, _ = x.sizes
    *tile, warps = _upsample_tile(x, outputs, ratio)
    programs = _programs((1, rows * outputs) if tile[0] == 1 else (rows, outputs), tile)
    reach = max(x.reach, (outputs + tile[1]) * ratio)
    args = ((*x.sizes, outputs, rows * outputs), ratio, x.walks)
    return _launcher(_upsample, programs, warps, reach, args, tile)


@triton.jit
def _first_reader(i, ratio, STEPS: tl.constexpr):
    """The first output whose source is at least i: a quotient, then bisection on _source itself,
    so that the backward is the forward's exact transpose however float32 rounds."""
    o = tl.maximum((i.to(tl.float32) / ratio).to(i.dtype) - (2 ** (STEPS - 1) - 2), 0)
    for bit in tl.static_range(STEPS - 1, -1, -1):
        o += tl.where(_source(o + (2**bit - 1), ratio) < i, 2**bit, 0)
    return o


@triton.jit
def _upsample_backward(
    out, grad, sizes, ratio, walks,
    ROWS: tl.constexpr, COLS: tl.constexpr, TAPS: tl.constexpr, EXACT: tl.constexpr,
    STEPS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """One program sums, for COLS inputs of ROWS rows, the run of outputs that read each, TAPS at a
    time. If every run is EXACTly TAPS long, one vector load covers them."""
    SUM: tl.constexpr = _sum_type(out.dtype)
    rows, outputs, inputs = _decode(sizes)
    program, i = _block(tl.program_id(0).to(INDEX), inputs, COLS)
    row, i = (program * ROWS + tl.arange(0, ROWS))[:, None], i[None, :]
    if EXACT:
        o = _block(tl.program_id(0).to(INDEX), outputs, COLS * TAPS)[1][None, :]
        total = _load(grad, walks, (row, o), (row < rows) & (o < outputs), 0.0, SUM)
        total = total.reshape(ROWS, COLS, TAPS)
    else:
        first = tl.where(i < inputs, _first_reader(i, ratio, STEPS), outputs)
        stop = tl.where(i + 1 < inputs, _first_reader(i + 1, ratio, STEPS), outputs)
        stop = tl.minimum(stop, outputs)
        total = tl.zeros((ROWS, COLS, TAPS), SUM)
        for tap in range(0, tl.max(stop - first), TAPS):
            o = first[:, :, None] + tap + tl.arange(0, TAPS)[None, None, :]
            mask = (row < rows)[:, :, None] & (o < stop[:, :, None])
            total += _load(grad, walks, (row[:, :, None], o), mask, 0.0, SUM)
    _store(out + row * inputs + i, tl.sum(total, 2), (row < rows) & (i < inputs))


def _upsample_backward_tile(grad: _View, inputs: int, ratio: float) -> tuple[int, ...]:
    """(ROWS, COLS, TAPS, EXACT, warps)"""
    rows, outputs = grad.sizes
    run = outputs // inputs
    exact = run in (1, 2, 4, 8, 16, 32) and ratio * run == 1 and outputs == inputs * run <= 2**24
    if exact:  # float32 counts exactly up to 2^24
        taps, size = run, 2048
    else:  # a lane for each 12 bytes of a run, or a warp's load would touch too many cache lines
        taps, size = _fit(run * grad.itemsize // 12, 16 if run < 200 else 64), 512
        size *= 1 if run >= 4 else 2 if run else 4  # more rows share the search for each run
    cols = _fit(
        inputs, size // taps // (_channels(grad) if _transposed(grad) else _fit(rows, size // 128))
    )
    return size // (cols * taps), cols, taps, exact, 4


def upsample_nearest1d_backward(grad: _View, inputs: int, ratio: float) -> _Launcher:
    rows, outputs = grad.sizes
    *tile, warps = _upsample_backward_tile(grad, inputs, ratio)
    steps = (2 * (outputs >> 21) + 2).bit_length()  # the quotient is off by under 2^-21 of itself
    reach = max(grad.reach, rows * inputs, (inputs + tile[1]) / ratio, inputs + 2**steps * ratio)
    args, programs = ((*grad.sizes, inputs), ratio, grad.walks), _programs((rows, inputs), tile)
    return _launcher(_upsample_backward, programs, warps, reach, args, (*tile, steps))


# ---- slice_backward and unfold_backward ----------------------------------------------------------


@triton.jit
def _within(index, size):
    """0 <= index < size in one comparison."""
    return index.to(tl.uint32 if index.dtype == tl.int32 else tl.uint64) < size


@triton.jit
def _unfold_backward(
    out, grad, sizes, out_walks, walks, sliced,
    HOPS: tl.constexpr, OFFSETS: tl.constexpr, INNER: tl.constexpr, TAPS: tl.constexpr,
    ONE_ROW: tl.constexpr, FEW: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """One program writes a tile of the result, each element gathering the windows that cover it,
    TAPS at a time.

    A position on the axis is seen as (hop, offset), with hops `leap` steps apart. Neighbouring
    offsets are neighbours in a window too, so their loads vectorise. A tile's hops run on into the
    next rows, unless it keeps to ONE_ROW. If windows are FEW and long, it simply tries them all.
    """
    all_hops, hops, windows, inner, size, length, step, leap, taps = _decode(sizes)
    pitch = leap * step
    program, i = _block(tl.program_id(0).to(INDEX), inner, INNER)
    program, offset = _block(program, pitch, OFFSETS)
    flat = (program * HOPS + tl.arange(0, HOPS))[:, None, None]
    o = (program * HOPS if ONE_ROW else flat) // hops
    hop, offset, i = flat - o * hops, offset[None, :, None], i[None, None, :]
    position, live = hop * pitch + offset, (flat < all_hops) & (i < inner)
    if sliced is not None:  # an element at offset `phase` of every `skip`th hop from the `first`
        first, phase, skip = _decode(sliced)
        window = (hop - first) // skip
        mask = live & _within(window, windows) & (window * skip == hop - first)
        values = _load(grad, walks, (o, window, i), mask, 0)
        result = tl.where(offset == phase, values, tl.zeros_like(values))
    elif TAPS == 0:  # windows do not overlap: a copy, which keeps every bit
        mask = live & (hop < windows) & (offset < size)
        result = _load(grad, walks, (o, hop, i, offset), mask, 0)
    else:
        SUM: tl.constexpr = _sum_type(out.dtype)
        total = tl.zeros((TAPS, HOPS, OFFSETS, INNER), SUM)
        grad = _at(grad, walks, (o, hop * leap, i, offset))[None]
        latest = hop[None] * leap + 1 - windows if FEW else 1 - leap
        for tap in range(0, windows if FEW else taps, TAPS):
            back = tap + latest + tl.arange(0, TAPS).to(INDEX)[:, None, None, None]
            mask = live[None] & _within(hop[None] * leap - back, windows)
            mask &= _within(offset[None] + back * step, size)
            total += _load(grad, (walks[1], walks[3]), (-back, back * step), mask, 0.0, SUM)
        result = tl.sum(total, 0)
    mask = live & (offset < pitch) & (position < length)
    _store(_at(out, out_walks, (o, position, i)), result, mask)


def _unfold_tile(grad: _View, length: int, step: int, transpose: bool) -> tuple[int, ...]:
    """(HOPS, OFFSETS, INNER, TAPS, leap, warps)"""
    outer, _, inner, size = grad.sizes
    overlap = _cdiv(size, step) if size > step else 0
    tile = 2048 if grad.itemsize <= 2 and not overlap else 1024  # under 4 KB is launch-bound
    width, taps, leap, warps = _fit(inner, tile), min(overlap, 1), 1, 4
    if transpose:  # the tile is wide on both sides
        tile = max(tile, _fit(step, 32) * 64)
        if size == 1 and step < 64:  # room for runs of a slice's hops, unless they lie far apart
            tile, warps = 8192, 8
        width = _fit(inner, max(32 if length % 8 else 64, tile // _fit(outer * length)))
        taps = overlap and _fit(overlap, 8)  # together, while a window's line is in cache
    elif inner == 1 and overlap > 4 and step < 32:
        if size >= 16:  # lanes run along a window; a quarter of it adds only a quarter more taps
            leap = max(1, min(max(size // 4, 8), 32) // step)
        if overlap > 8 and outer * length < 2**19:  # too few results to fill the GPU
            tile, taps = 32, 32
        elif overlap > 8 or step % 4:
            tile, taps = (256, 8) if grad.itemsize == 2 else (128, _fit(overlap, 16))
    offsets = _fit(leap * step, tile // width)
    return tile // (width * offsets), offsets, width, taps, leap, warps


def unfold_backward(grad: _View, length: int, start: int, step: int) -> _Launcher:
    outer, windows, inner, size = grad.sizes
    out_walks, ragged, skip = _dense(outer, length, inner), _ragged(inner if inner > 1 else step), 1
    flipped = inner == 1 and grad.walks[0][0] == 1 and _transposed(grad)
    if size == 1 and inner == 1 and (ragged or flipped):  # hops of one position keep stores dense
        skip, step = step, 1
    if flipped:
        grad = grad._replace(sizes=_flip(grad.sizes), walks=_flip(grad.walks))
        outer, inner, out_walks = inner, outer, _flip(out_walks)

    *tile, leap, warps = _unfold_tile(grad, length, step, flipped or grad.walks[2][0] > 1)
    tile_hops, _, _, tile_taps = tile
    hops, taps = _cdiv(length, leap * step), leap - 1 + _cdiv(size, step)
    # Without vectors, dividing to find each element's row costs as much as loading it.
    if one_row := flipped or (ragged and hops >= 2 * tile_hops):
        hops = _cdiv(hops, tile_hops) * tile_hops
    programs = _programs((outer * hops, leap * step, inner), tile)

    # An element's offset and a tap's each overshoot the view before they cancel.
    overshoot = (taps + tile_taps + leap) * (grad.walks[1][0] + step * (grad.walks[3][0] + 1))
    reach = max(grad.reach, outer * length * inner) + overshoot * (size > step)
    sizes = (outer * hops, hops, windows, inner, size, length, step, leap, taps)
    args = (sizes, out_walks, grad.walks, (*divmod(start, step), skip) if size == 1 else None)
    # A model keeps its window or its small step. Compiling them in, with the strides that equal
    # them, saves a third of the arithmetic.
    constants = (size, step, leap, taps) if size > step else (skip,) if skip < 16 else ()
    flags = (one_row, 2 * windows < _cdiv(size, step))
    return _launcher(_unfold_backward, programs, warps, reach, args, (*tile, *flags), constants)
