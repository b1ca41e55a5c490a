# SPDX-License-Identifier: Apache-2.0
"""gemskit's Triton kernels for NVIDIA GPUs.

Every op here is bound by memory traffic, so each kernel reads its inputs where they lie, whatever
their strides, and writes each result once. A kernel sees a tensor as a few groups of dims, most
often (outer, axis, inner), and one program takes a box of their indices. This would be y = 2 * x:

    @triton.jit
    def double(y_ptr, x_ptr, sizes, y_layout, x_layout, SIDES: tl.constexpr):
        at, mask = _box(tl.program_id(0), sizes, SIDES)  # take a box: its indices in each group
        x = _load(x_ptr, x_layout, at, mask)             # load: the layout knows the strides
        y = 2 * x                                        # compute
        _store(y_ptr, y_layout, at, mask, y)             # store

x is an op's input, y its result, and dx and dy their gradients. A kernel's tl.tensor parameters
are scalars. Those in capitals are compiled in, as is any that a planner gives as a tl.constexpr.

First comes what a kernel's body needs: boxes, and rows. Then each op has a section, with its
kernels, the rule for their tile, and a planner named as the op. aten serves an op whose section is
deleted. Last comes what the planners share: views, tiles and launching. Nothing is autotuned: a
rule's comments give its trade-off, and its numbers come from timings on an H100 and an H200.

gemskit.py calls a planner once for each combination of device, shapes, strides, dtypes and options.
The arguments are valid, and no tensor is empty. The planner returns `launch(out, *inputs)`, which
fills the contiguous `out`, or None to leave the call to aten.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
import triton
import triton.language as tl
from torch import Tensor

_TRITON = tuple(map(int, triton.__version__.split(".")[:2]))
if _TRITON < (3, 6):
    raise RuntimeError(f"Triton {triton.__version__} is too old. Install 3.6 or later")

VERSION = "0.3.0"  # gemskit.py takes no other than its own
DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64}

_Launcher = Callable[..., object]
_Ints = tuple[int, ...]
_Value = TypeVar("_Value")
_WARP = 32  # threads, which are also called its lanes
_VECTOR = 16  # bytes in a thread's widest load or store

# ---- Boxes: how a kernel finds its elements ------------------------------------------------------
#
# A box has a power of two for its side in each group. A kernel that sums may load several layers of
# that box at once, one after another along the summed direction. A thread holds the same places in
# every layer, so it sums across layers for free, where summing across threads takes shuffles.
# Arrays in kernels are (layer, *SIDES):
#
#     SIDES (2, 4), LAYERS 3      row 0    0 1 2 3 | 4 5 6 7 | 8 9 10 11
#                                 row 1    0 1 2 3 | 4 5 6 7 | 8 9 10 11
#
# SIDES, LAYERS, the number of warps and any cap on registers make a tile. INDEX is int32, unless
# offsets need int64.

_ZERO = tl.constexpr(0)
_ONE = tl.constexpr(1)
_KEEP = tl.constexpr("evict_last")  # asks the cache to keep what will be read again
_DROP = tl.constexpr("evict_first")


class _Tile(NamedTuple):
    """A kernel's SIDES and LAYERS, its warps, and a cap on their registers."""

    sides: _Ints
    layers: int = 1
    warps: int = 4
    registers: int | None = None  # for each thread; with fewer, more programs run at once


class _Layout(NamedTuple):
    """Where a tensor's elements lie. The section on views has an example."""

    dims: tuple[_Ints, ...]  # for each group (stride, size, stride, ... stride), from its last dim
    to_lanes: _Ints  # a permutation of an array's dims that makes a warp's lanes follow memory,
    from_lanes: _Ints  # and its inverse


@triton.constexpr_function
def _dims_besides(dim: int, rank: int) -> tuple[int, ...]:
    return *range(dim), *range(dim + 1, rank)


@triton.jit
def _range(COUNT: tl.constexpr, DIM: tl.constexpr, RANK: tl.constexpr):
    """0, 1, ... along one dim of an array. A COUNT of 3 gives four, so the caller masks one."""
    return tl.expand_dims(tl.arange(0, triton.next_power_of_2(COUNT)), _dims_besides(DIM, RANK))


@triton.jit
def _unsigned(number: tl.tensor, like: tl.tensor):
    return tl.cast(number, tl.uint32 if like.dtype == tl.int32 else tl.uint64)


@triton.jit
def _divmod(index: tl.tensor, size: tl.tensor):
    """Unsigned, which takes fewer instructions."""
    quotient = (_unsigned(index, index) // _unsigned(size, index)).to(index.dtype)
    return quotient, index - quotient * size


@triton.jit
def _box(number: tl.tensor, sizes: tl.tuple, SIDES: tl.constexpr):
    """A box's indices in each group, and the mask of those inside. Boxes count in memory order."""
    at = ()  # type: Any
    mask = True
    for group in tl.static_range(len(sizes) - 1, -1, -1):
        if group > 0:
            number, block = _divmod(number, tl.cdiv(sizes[group], SIDES[group]))
        else:  # the first group takes all that is left
            block = number
        index = block * SIDES[group] + _range(SIDES[group], group + 1, len(sizes) + 1)
        at = (index,) + at  # noqa: RUF005
        mask = mask & (index < sizes[group])
    return at, mask


@triton.jit
def _pointers(ptr, layout: _Layout, at: tl.tuple):
    """To the elements `at` one index for each of a view's first groups."""
    for group in tl.static_range(len(at)):
        dims = layout.dims[group]
        index = at[group]
        for place in tl.static_range(0, len(dims) - 1, 2):  # a stride, then its size
            ptr += index % dims[place + 1] * dims[place]
            index //= dims[place + 1]
        ptr += index * dims[len(dims) - 1]  # the outermost dim has only a stride
    return ptr


@triton.constexpr_function
def _sum_type(*pointers: tl.pointer_type) -> tl.dtype:
    return tl.float64 if any(p.element_ty == tl.float64 for p in pointers) else tl.float32


@triton.jit
def _convert(values: tl.tensor, TO: tl.constexpr):
    """Triton's interpreter converts bfloat16 only to and from float32."""
    if values.dtype != TO and (values.dtype == tl.bfloat16 or TO == tl.bfloat16):
        values = values.to(tl.float32)
    return values.to(TO)


@triton.jit
def _load(ptr, layout: _Layout, at: tl.tuple, mask: tl.tensor, OTHER=0, CACHE=None):
    """A masked load, with a warp's lanes in memory order."""
    # OTHER and CACHE have no annotation, which beside a default Triton mishandles before 3.9.
    pointers = _pointers(ptr, layout, at)
    mask = mask.permute(layout.to_lanes)
    values = tl.load(pointers.permute(layout.to_lanes), mask, OTHER, eviction_policy=CACHE)
    return values.permute(layout.from_lanes)


@triton.jit
def _store(ptr, layout: _Layout, at: tl.tuple, mask: tl.tensor, values: tl.tensor, CACHE=None):
    pointers = _pointers(ptr, layout, at)
    mask = mask.permute(layout.to_lanes)
    values = _convert(values, ptr.dtype.element_ty).permute(layout.to_lanes)
    tl.store(pointers.permute(layout.to_lanes), values, mask, eviction_policy=CACHE)


# ---- Rows: finding a row's top and total ---------------------------------------------------------
#
# Tensors are (outer, axis, inner), and a row is the elements along the axis. The rows in one box
# are a bundle. A softmax needs two numbers from each row:
#
#     top = max(x)        total = sum(exp((x - top) * scale))
#
# A row of any length is scanned for them, tile after tile. Each place in the box keeps a top and a
# total of its own, so threads meet only once, to merge them. Which elements go to which place
# depends on the tile alone, and an EXACT merge adds integers, whose order does not matter. So if a
# row's length chooses the tile, these two have the same bits wherever the row stands.

_INF = tl.constexpr(math.inf)
_LOG2_E = tl.constexpr(math.log2(math.e))
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _layers(COUNT: tl.constexpr):
    """0, 1, ... along the first dim of a (layer, outer, axis, inner) array."""
    return _range(COUNT, DIM=0, RANK=4)


@triton.jit
def _places(COUNT: tl.constexpr):
    """0, 1, ... along its axis."""
    return _range(COUNT, DIM=2, RANK=4)


@triton.jit
def _bundle_rows(bundle: tl.tensor, sizes: tl.tuple, SIDES: tl.constexpr):
    """A bundle's rows: their outer and inner indices, and their mask."""
    at, mask = _box(bundle, (sizes[0], 1, sizes[2]), (SIDES[0], 1, SIDES[2]))
    return at[0], at[2], mask


@triton.jit
def _row_sum(values: tl.tensor):
    return tl.sum(tl.sum(values, 0, keep_dims=True), 2, keep_dims=True)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor):
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def _top(x: tl.tensor):
    """max(x) along each row, or inf if it has a NaN. An EXACT total cannot show a NaN, and any
    later tl.max would drop it."""
    if _INTERPRETED:  # which would call _larger for each element
        x = tl.where(x == x, x, _INF)
        return tl.max(tl.max(x, 0, keep_dims=True), 2, keep_dims=True)
    else:
        top = tl.reduce(tl.reduce(x, 0, _larger, keep_dims=True), 2, _larger, keep_dims=True)
        return tl.where(top == top, top, _INF)


@triton.jit
def _nan_unless_finite(witness: tl.tensor, values: tl.tensor):
    return values + (witness - witness)  # that is 0, but NaN for an inf or a NaN


@triton.jit
def _exp_below(values: tl.tensor, top: tl.tensor, scale: tl.tensor):
    """exp((values - top) * scale), but 0 and not NaN where both are -inf."""
    return tl.exp2((values - tl.where(top == -_INF, 0.0, top)) * (scale * _LOG2_E))


@triton.jit
def _log_p(x: tl.tensor, top: tl.tensor, total: tl.tensor, scale: tl.tensor):
    """(x - top) * scale - log(total). An explicit fma makes every compile round it alike."""
    log_total = tl.log(total)  # first, or registers would spill while x - top waits for it
    return tl.fma(x - top, tl.full((), scale, x.dtype), -log_total)


@triton.jit
def _scan(
    x_ptr, x_layout: _Layout, rows: tl.tuple, length: tl.tensor, first: tl.tensor, tiles: tl.tensor,
    scale: tl.tensor, SUM: tl.constexpr, CACHE: tl.constexpr, SHARE: tl.constexpr,
    SIDES: tl.constexpr, LAYERS: tl.constexpr,
):  # fmt: skip
    """Each place's top and total, over up to `tiles` tiles of the rows, from tile `first` on.

    SHARE neighbouring places have one top between them, which saves an exp for each in each tile.
    They then lie along the arrays' last dim, which a bundle of one row has to spare.
    """
    SPAN: tl.constexpr = LAYERS * SIDES[1]
    o, i, row_mask = rows
    layer = _layers(LAYERS) * SIDES[1]
    place = _places(SIDES[1] // SHARE) * SHARE + tl.arange(0, SHARE)
    tops = tl.full((1, SIDES[0], SIDES[1] // SHARE, SIDES[2]), -_INF, SUM)
    totals = tl.zeros((1, SIDES[0], SIDES[1] // SHARE, SIDES[2] * SHARE), SUM)

    if SIDES[0] * SIDES[2] > 1:
        for tile in range(first, first + tiles):
            begin = tl.cast(tile, o.dtype) * SPAN + layer
            mask = row_mask & (place < length - begin)
            x = _load(x_ptr, x_layout, (o, begin + place, i), mask, -_INF, CACHE)
            tops, totals = _add_tile(tops, totals, x, scale, SHARE)
    else:
        # A lone row masks only its last tile, so the others are vectors whatever its length.
        last = tl.cast(first, o.dtype)
        if tiles > 1:  # or the compiler would keep an empty loop, and its registers
            last = tl.minimum(last + tiles, tl.cdiv(length, SPAN)) - 1
            everywhere = tl.full((1, 1, 1, 1), True, tl.int1)
            for tile in range(first, last):
                a = tl.cast(tile, o.dtype) * SPAN + layer + place
                x = _load(x_ptr, x_layout, (o, a, i), everywhere, -_INF, CACHE)
                tops, totals = _add_tile(tops, totals, x, scale, SHARE)
        mask = row_mask & (place < length - last * SPAN - layer)
        x_last = _load(x_ptr, x_layout, (o, last * SPAN + layer + place, i), mask, -_INF, CACHE)
        tops, totals = _add_tile(tops, totals, x_last, scale, SHARE)

    if SHARE > 1:  # back to a top and a total for each place along the axis
        tops = tops.broadcast_to(totals.shape).reshape(1, 1, SIDES[1], 1)
        totals = totals.reshape(1, 1, SIDES[1], 1)
    return tops, totals


@triton.jit
def _add_tile(
    tops: tl.tensor, totals: tl.tensor, x: tl.tensor, scale: tl.tensor, SHARE: tl.constexpr
):
    """Where a top rises, its total so far shrinks to match."""
    x = _convert(x, tops.dtype)
    highest = tl.max(x, 0, keep_dims=True)
    if SHARE > 1:
        highest = tl.max(highest, 3, keep_dims=True)
    risen = tl.maximum(tops, highest)
    added = tl.sum(_exp_below(x, risen, scale), 0, keep_dims=True)
    shrink = _exp_below(tops, risen, scale).broadcast_to(totals.shape)
    return risen, tl.fma(totals, shrink, added)


@triton.jit
def _merge(
    tops: tl.tensor, totals: tl.tensor, scale: tl.tensor, unit: tl.tensor, EXACT: tl.constexpr
):
    """A row's top and total, from those of its pieces. An EXACT sum counts 1.0 as `unit`."""
    top = _top(_nan_unless_finite(totals, tops))  # a NaN in the row shows only in a total so far
    totals *= _exp_below(tops, top, scale)
    if EXACT:
        return top, _row_sum((totals * unit).to(tl.int64)).to(tl.float32) / unit
    else:
        return top, _row_sum(totals)


def _unit(length: int) -> float:
    """The largest that cannot overflow int64, since no total exceeds the length. It is a power of
    two, or a total of 1 could come back as less, and give a probability over 1."""
    return 2.0**62 / _power_of_2(length)


class _Scan(NamedTuple):
    """How one program goes along one row."""

    warps: int
    places: int  # of each thread, in a layer: a vector's worth, or fewer if the row has no vectors
    layers: int

    def tile(self, registers: int | None = None) -> _Tile:
        side = self.warps * _WARP * self.places
        return _Tile((1, side, 1), self.layers, self.warps, registers)


def _scan_arguments(x: _View, tile: _Tile, tiles: int) -> tuple[_Layout, int]:
    """_scan's x_layout and SHARE."""
    length = x.sizes[_AXIS]
    if x.walks[_AXIS] != ((length, 1),):
        return x.layout, 1
    # Its vectors need only rows that begin aligned. They are no wider than a thread's places, or
    # threads would spread over the layers, and add them in another order.
    places = math.prod(tile.sides) // (_WARP * tile.warps)
    strides = [stride for _, stride in x.walks[_OUTER] + x.walks[_INNER]]
    layout = x._replace(alignment=math.gcd(places, _VECTOR // x.itemsize, *strides)).layout
    # A vector's places share a top. With one tile that would save nothing, and cost registers.
    lone_row = tile.sides[_OUTER] * tile.sides[_INNER] == 1
    has_vectors = places >= 4 and length % places == 0
    if lone_row and has_vectors and tiles > 1:
        return layout, places
    return layout, 1


# ---- Peeling: vectors in a row of odd length -----------------------------------------------------
#
# Such a row begins anywhere, but a vector must begin at a multiple of 16 bytes. To PEEL a row is to
# cut it into a body of whole vectors, and up to 14 elements on its edges. For row 1 of rows of 19:
#
#     offset    16 17 18 | 19 20 21 22 23 | 24 ... 31 | 32 33 34 35 36 37 | 38
#                        |      edge      |   body    |       edge        |
#
# The index along a peeled row is that offset, which counts from the start of the dense result.


@triton.jit
def _whole_vectors(count: tl.tensor):
    """Rounded down to 8 elements, a vector of a half type. Shifts tell the compiler that it is."""
    return count >> 3 << 3


@triton.jit
def _body(o: tl.tensor, length: tl.tensor):
    """Where a peeled row's body starts, and its length."""
    start = _whole_vectors(o * length + 7)
    return start, _whole_vectors(tl.maximum((o + 1) * length - start, 0))


@triton.jit
def _edges(rows: tl.tuple, length: tl.tensor):
    """The indices of a peeled row's edges, and their mask. They lie along the arrays' last dim.
    Along the axis, Triton would lay them out like the body, and each thread would repeat them."""
    o, i, mask = rows
    start, body = _body(o, length)
    a = o * length + _range(16, DIM=3, RANK=4)
    a = tl.where(a < start, a, a + body)
    return (o, a, i), mask & (a < (o + 1) * length)


@triton.jit
def _along(
    rows: tl.tuple, begin: tl.tensor, length: tl.tensor,
    PEEL: tl.constexpr, SIDE: tl.constexpr, LAYERS: tl.constexpr,
):  # fmt: skip
    """The indices and the mask of a tile that lies `begin` into the rows, or into their bodies."""
    o, i, mask = rows
    start = 0
    if PEEL:
        start, length = _body(o, length)
    # Compared apart, a layer's start and a place in it need no register for each element.
    layer = tl.cast(begin, o.dtype) + _layers(LAYERS) * SIDE
    place = _places(SIDE)
    return (o, start + layer + place, i), mask & (place < length - layer)


def _can_peel(result: _View, *inputs: _View) -> bool:
    """Whether rows run along memory, and the result's do not all begin with a vector."""
    _, length, inner = result.sizes
    if inner > 1 or result.itemsize == 8 or length * result.itemsize % _VECTOR == 0:
        return False
    return all(view.walks[_AXIS] == result.walks[_AXIS] for view in inputs)


def _peeled(view: _View) -> _View:
    """The view for a peeled row's indices. Those already count the rows before it as if they were
    dense, so its strides are what remains. A dense view's are 0, which keeps its body aligned."""
    walk = []
    dense_stride = view.sizes[_AXIS]
    for size, stride in view.walks[_OUTER]:
        walk.append((size, stride - dense_stride if size > 1 else 0))
        dense_stride *= size
    alignment = math.gcd(_VECTOR // view.itemsize, *[stride for _, stride in walk])
    return view._replace(walks=(tuple(walk), *view.walks[_AXIS:]), alignment=alignment)


# ---- log_prob ------------------------------------------------------------------------------------
#
#     y  = (x[index] - top) * scale - log(total)
#     dx = dy * scale * (one_hot(index) - exp((x - top) * scale) / total)
#
# The forward is one scan. It leaves each row's top and total in `stats`, so the backward works on
# each element alone. y, dy and index are (outer, 1, inner), and stats is (outer, inner, 2).

_NAN = tl.constexpr(math.nan)


@triton.jit
def _gemskit_log_prob(
    y_ptr, stats_ptr, x_ptr, index_ptr, sizes: tl.tuple, x_layout: _Layout, index_layout: _Layout,
    scale: tl.tensor, tiles: tl.tensor, unit: tl.tensor, IGNORE: tl.constexpr, EXACT: tl.constexpr,
    SHARE: tl.constexpr, SIDES: tl.constexpr, LAYERS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """One program scans a bundle of rows, unless their indices are ignored, or stray outside."""
    SUM: tl.constexpr = _sum_type(y_ptr.dtype)
    length = sizes[1]
    o, i, mask = _bundle_rows(tl.program_id(0).to(INDEX), sizes, SIDES)
    index = tl.load(_pointers(index_ptr, index_layout, (o, 0, i)), mask).to(tl.int64)
    ignored = index == IGNORE
    wanted = mask & ~ignored & (index >= 0) & (index < length)
    chosen = _convert(tl.load(_pointers(x_ptr, x_layout, (o, index, i)), wanted, 0), SUM)

    if tiles > 1:  # if no row of the bundle is wanted, one tile will do
        tiles = tl.where(tl.max(wanted.to(tl.int32)) == 1, tiles, 1)
    rows = (o, i, _skipping(mask, wanted, SIDES))
    tops, totals = _scan(
        x_ptr, x_layout, rows, length, 0, tiles, scale, SUM, _DROP, SHARE, SIDES, LAYERS
    )
    top, total = _merge(tops, totals, scale, unit, EXACT)
    total = tl.where(wanted, _nan_unless_finite(top, total), _NAN)

    row = o * sizes[2] + i
    tl.store(y_ptr + row, tl.where(ignored, 0.0, _log_p(chosen, top, total, scale)), mask)
    tl.store(stats_ptr + 2 * row, tl.where(ignored, 0.0, top), mask)
    tl.store(stats_ptr + 2 * row + 1, tl.where(ignored, 1.0, total), mask)


@triton.jit
def _skipping(mask: tl.tensor, wanted: tl.tensor, SIDES: tl.constexpr):
    """A mask that skips the rows that are not wanted, unless vectors lie across the rows."""
    if SIDES[2] == 1:
        return mask & wanted
    else:
        return mask


@triton.jit
def _gemskit_log_prob_backward(
    dx_ptr, x_ptr, index_ptr, stats_ptr, dy_ptr, sizes: tl.tuple, dx_layout: _Layout,
    x_layout: _Layout, index_layout: _Layout, dy_layout: _Layout, scale: tl.tensor,
    IGNORE: tl.constexpr, PEEL: tl.constexpr, SIDES: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """One program writes one tile of a bundle of rows, and the first tile's also their edges."""
    length = sizes[1]
    bundle, tile = _divmod(tl.program_id(0).to(INDEX), tl.cdiv(length, SIDES[1]))
    rows = _bundle_rows(bundle, sizes, SIDES)
    o, i, mask = rows
    index = tl.load(_pointers(index_ptr, index_layout, (o, 0, i)), mask).to(tl.int64)
    dy = tl.load(_pointers(dy_ptr, dy_layout, (o, 0, i)), mask)
    top = tl.load(stats_ptr + 2 * (o * sizes[2] + i), mask)
    total = tl.load(stats_ptr + 2 * (o * sizes[2] + i) + 1, mask)  # NaN, if the index is stray

    wanted = index != IGNORE
    weight = tl.where(wanted, dy * scale, 0.0)
    target = index.to(INDEX)
    if PEEL:
        target += o * length
    numbers = (wanted, target, top, total, weight)

    at, inside = _along(rows, tile * SIDES[1], length, PEEL, SIDES[1], LAYERS=1)
    dx = _log_prob_dx(x_ptr, x_layout, at, inside, numbers, scale, SIDES)
    _store(dx_ptr, dx_layout, at, inside, dx)
    if PEEL and tile == 0:
        edges, on_edge = _edges(rows, length)
        dx_edges = _log_prob_dx(x_ptr, x_layout, edges, on_edge, numbers, scale, SIDES)
        _store(dx_ptr, dx_layout, edges, on_edge, dx_edges)


@triton.jit
def _log_prob_dx(
    x_ptr, x_layout: _Layout, at: tl.tuple, mask: tl.tensor, numbers: tl.tuple, scale: tl.tensor,
    SIDES: tl.constexpr,
):  # fmt: skip
    """An ignored row has an x, a top and a weight of 0, and so a dx of exactly 0."""
    wanted, target, top, total, weight = numbers
    x = _convert(_load(x_ptr, x_layout, at, _skipping(mask, wanted, SIDES)), top.dtype)
    if SIDES[2] > 1:  # which skipped no row
        x = tl.where(wanted, x, 0.0)
    # exp2 flushes to 0 below 2^-126, where a weight over 1 could still give a normal number. So the
    # weight meets the exponential's square root first. tl.exp would cost more instructions.
    root = _exp_below(x, top, scale * 0.5)
    dx = (0.0 - weight / total) * root * root
    return tl.where(at[1] == target, dx + weight, dx)


# For a row along memory: (up to this length, its scan). The length alone chooses, so a row's bits
# depend on neither its batch nor its dtype.
_LOG_PROB_SCANS = (
    (8192, _Scan(warps=1, places=8, layers=8)),  # more warps would spend their time merging
    (16384, _Scan(warps=2, places=8, layers=4)),
    (98304, _Scan(warps=4, places=8, layers=4)),
    (196608, _Scan(warps=8, places=8, layers=4)),  # long rows are few, and must fill the GPU
    (math.inf, _Scan(warps=16, places=8, layers=4)),
)
# If 8 does not divide the length, each load takes a register. Two places still make a vector of a
# row that is cropped from aligned ones.
_ODD_LOG_PROB_SCANS = (
    (8192, _Scan(warps=1, places=2, layers=16)),
    (131072, _Scan(warps=4, places=2, layers=8)),
    (math.inf, _Scan(warps=8, places=2, layers=8)),
)


def _log_prob_tile(x: _View) -> _Tile:
    length = x.sizes[_AXIS]
    padded = _power_of_2(length)
    if x.nearest != _AXIS:  # rows lie side by side
        warps = 4 if length <= 256 else 16
        places = 8 * _WARP * warps
        layers = _power_of_2(length, 8)
        # As few rows as fill the box or a sector, so that there are many programs.
        count = max(places * layers // padded, _SECTOR // x.itemsize)
        outer, _, inner = _grow((1, padded, 1), count * padded, x)
        return _Tile((outer, max(places // (outer * inner), 1), inner), layers, warps)
    if length % 8 and length > 256:
        return _look_up(_ODD_LOG_PROB_SCANS, length).tile()
    if length > 1024:
        return _look_up(_LOG_PROB_SCANS, length).tile()
    # Several short rows, each in one tile. A layer has at least a vector of each row.
    layers = _power_of_2(padded // 8, 8)
    side = padded // layers
    return _Tile((8 * _WARP * 4 // side, side, 1), layers)


def _log_prob_backward_tile(dx: _View, x: _View, peel: bool) -> _Tile:
    if dx.nearest != _AXIS or x.nearest != _AXIS:
        return _copy_tile(dx, x)
    # Every thread loads its rows' numbers, so a program has few threads, with 32 half values each.
    elements = 1024
    side = _power_of_2(dx.sizes[_AXIS], elements)
    return _Tile((elements // side, side, 1), warps=1 if x.itemsize == 2 and not peel else 2)


def _any_batch(view: _View) -> _View:
    """The same view in a form that is compiled alike for any batch and sequence length: aligned
    even if it is small, and with two outer dims, as logits[:, :-1] has unless its batch is 1."""
    outer_walk, axis_walk, inner_walk = view.walks
    if not outer_walk:
        outer_walk = ((1, view.sizes[_AXIS] * view.sizes[_INNER]),)
    if len(outer_walk) == 1:
        outer_walk += ((1, 0),)
    padded = _view_of((outer_walk, axis_walk, inner_walk), view.itemsize)
    return padded._replace(alignment=_widest_vector(padded.walks, padded.nearest, view.itemsize))


def _one_for_each_row(tensor: Tensor, dim: int) -> _View:
    """The view of index, or of dy."""
    return _any_batch(_view(tensor, dim, dim))._replace(alignment=1)


def log_prob(x: Tensor, index: Tensor, dim: int, ignore_index: int, scale: float) -> _Launcher:
    x_view = _any_batch(_view(x, dim, dim + 1))
    index_view = _one_for_each_row(index, dim)
    length = x_view.sizes[_AXIS]
    tile = _log_prob_tile(x_view)
    tiles = _cdiv(length, tile.layers * tile.sides[_AXIS])
    x_layout, share = _scan_arguments(x_view, tile, tiles)
    if x.itemsize == 8:  # it has no EXACT merge, but without vectors its order never changes
        x_layout = x_view._replace(alignment=1).layout
    return _bind(
        _gemskit_log_prob, _bundle_count(x_view, tile.sides), tile,
        reach=max(x_view.reach, index_view.reach, 2 * index.numel()), sizes=_sizes(x_view),
        x_layout=x_layout, index_layout=index_view.layout, scale=_constant_if_1(scale),
        tiles=_constant_if_1(tiles), unit=_unit(length), IGNORE=ignore_index,
        EXACT=x_view.nearest == _AXIS and x.itemsize < 8, SHARE=share,
    )  # fmt: skip


def log_prob_backward(
    x: Tensor, index: Tensor, stats: Tensor, dy: Tensor, dim: int, ignore_index: int, scale: float
) -> _Launcher:
    x_view = _any_batch(_view(x, dim, dim + 1))
    dx_view = _dense(x_view.sizes, x.itemsize)
    dx_view = dx_view._replace(alignment=_any_batch(dx_view).alignment)
    index_view = _one_for_each_row(index, dim)
    dy_view = _one_for_each_row(dy, dim)
    sizes = _sizes(dx_view, x_view)
    peel = _can_peel(dx_view, x_view) and x.size(dim) >= 128  # or much of it would be edges
    tile = _log_prob_backward_tile(dx_view, x_view, peel)
    if peel:
        dx_view, x_view = _peeled(dx_view), _peeled(x_view)
    return _bind(
        _gemskit_log_prob_backward, _programs(dx_view.sizes, tile.sides), tile,
        reach=max(dx_view.reach, x_view.reach, index_view.reach, dy_view.reach, stats.numel()),
        sizes=sizes, dx_layout=dx_view.layout, x_layout=x_view.layout,
        index_layout=index_view.layout, dy_layout=dy_view.layout, scale=_constant_if_1(scale),
        IGNORE=ignore_index, PEEL=peel,
    )  # fmt: skip


# ---- softmax -------------------------------------------------------------------------------------
#
# softmax, log_softmax (LOG) and their gradients. Each formula needs a total over the row before it
# can write anything. A `scale` multiplies every x - top, and dx.
#
#                 y                          total                  dx                  total
#     softmax     exp(x - top) / total       sum(exp(x - top))      y * (dy - total)    sum(dy * y)
#     LOG         (x - top) - log(total)     the same               dy - exp(y) * total sum(dy)
#
# where top = max(x). At its simplest, with one program for each row of a dense matrix, softmax is:
#
#     at = tl.program_id(0) * length + tl.arange(0, BLOCK)
#     mask = tl.arange(0, BLOCK) < length
#     x = tl.load(x_ptr + at, mask, -inf).to(tl.float32)
#     terms = tl.exp(x - tl.max(x))
#     total = tl.sum(terms)
#     tl.store(y_ptr + at, terms / total, mask)
#
# The first kernel below has those six steps, and adds:
#
#     a layout     for any strides, and any dim
#     a bundle     of several rows in one box, since a short row is too little work for a program,
#                  and rows that lie side by side share their cache lines
#     layers       so that most of a sum stays inside a thread, and little of the box is padding
#     EXACT        a sum in integers, so that a row has the same bits in any batch
#
# A bundle that fits in one program's registers is resident. For any other, see long rows.

_RESIDENT = 16384  # float32 values: dy and y both fit in registers, and a transpose in 64 KB

# exp2 is quicker than exp, but flushes to 0 below 2^-126. So a term is exp(x - top) * _LIFT, which
# lifts even bfloat16's smallest value, 2^-133, above that.
_LIFT_BITS = tl.constexpr(8)
_LIFT = tl.constexpr(2**_LIFT_BITS.value)

# An EXACT sum counts in steps, and a float add does the rounding to them: the last bit of a float32
# is worth 2^-8 just above _COARSE, and one step of 2^-26 around _FINE.
_STEP = tl.constexpr(2**-26)
_COARSE = tl.constexpr(2.0**15)
_FINE = tl.constexpr(3 / 16)
_FINE_BITS = tl.constexpr(18)  # 2^-8 is 2^18 steps


@triton.jit
def _gemskit_softmax_resident(
    y_ptr, x_ptr, sizes: tl.tuple, y_layout: _Layout, x_layout: _Layout, scale: tl.tensor,
    LOG: tl.constexpr, EXACT: tl.constexpr, SIDES: tl.constexpr, LAYERS: tl.constexpr,
    INDEX: tl.constexpr,
):  # fmt: skip
    """y = exp(x - top) / total, or its LOG. One program holds a bundle of whole rows."""
    at, mask = _whole_rows(sizes, SIDES, LAYERS, INDEX)
    x = _convert(_load(x_ptr, x_layout, at, mask, -_INF), _sum_type(y_ptr.dtype, x_ptr.dtype))
    top = _top(x)
    # The layers past LAYERS hold exp(-inf). Given plain zeros, the compiler drops their work.
    terms = tl.where(_layers(LAYERS) < LAYERS, _terms(x, top, scale, y_ptr), 0.0)
    if EXACT:
        total = _steps(terms) * (_STEP / _LIFT)
    else:
        total = _row_sum(terms) * (1 / _LIFT)
    _store(y_ptr, y_layout, at, mask, _y(x, top, total, scale, y_ptr, LOG))


@triton.jit
def _gemskit_softmax_backward_resident(
    dx_ptr, dy_ptr, y_ptr, sizes: tl.tuple, dx_layout: _Layout, dy_layout: _Layout,
    y_layout: _Layout, scale: tl.tensor,
    LOG: tl.constexpr, SIDES: tl.constexpr, LAYERS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """dx = y * (dy - total), or LOG's formula. One program holds a bundle of whole rows."""
    SUM: tl.constexpr = _sum_type(dx_ptr.dtype, y_ptr.dtype)
    at, mask = _whole_rows(sizes, SIDES, LAYERS, INDEX)
    dy = _convert(_load(dy_ptr, dy_layout, at, mask), SUM)
    y = _convert(_load(y_ptr, y_layout, at, mask), SUM)
    total = _row_sum(dy if LOG else dy * y)
    _store(dx_ptr, dx_layout, at, mask, _dx(dy, y, total, scale, LOG))


@triton.constexpr_function
def _full_layers(layers: int) -> int:
    """How many of a row's first layers need no mask, as _resident_tile checks. Leaving it out saves
    registers in a tall box. In a low one it measured no faster."""
    return triton.next_power_of_2(layers) // 2 if layers > 8 else 0


@triton.jit
def _whole_rows(sizes: tl.tuple, SIDES: tl.constexpr, LAYERS: tl.constexpr, INDEX: tl.constexpr):
    """This program's rows, end to end. The compiler drops the work on layers past LAYERS."""
    o, i, mask = _bundle_rows(tl.program_id(0).to(INDEX), sizes, SIDES)
    layer = _layers(LAYERS)
    a = (layer * SIDES[1] + _places(SIDES[1])).to(INDEX)
    inside = (layer < _full_layers(LAYERS)) | (a < sizes[1])
    return (o, a, i), mask & (layer < LAYERS) & inside


@triton.jit
def _terms(x: tl.tensor, top: tl.tensor, scale: tl.tensor, y_ptr):
    """exp((x - top) * scale) * _LIFT. Only a half result can afford exp2."""
    if y_ptr.dtype.element_ty.primitive_bitwidth == 16:
        return tl.exp2((x - top) * (scale * _LOG2_E) + _LIFT_BITS)
    else:
        return tl.exp((x - top) * scale) * _LIFT


@triton.jit
def _bits(values):
    return tl.cast(values, tl.float32).to(tl.int32, bitcast=True)


@triton.jit
def _steps(terms: tl.tensor):
    """sum(terms) along each row, as an int64 count of _STEP, for up to _RESIDENT terms.

    A float sum's last bits depend on its order, and so on the tile, the batch and the padding. This
    one rounds each term and adds integers. Converting to int64 is slow, so it counts in two int32s.
    """
    coarse = terms + _COARSE
    fine = terms + (_COARSE + _FINE - coarse)  # _FINE, plus what `coarse` has rounded off
    counts = tl.join(_bits(coarse) - _bits(_COARSE), _bits(fine) - _bits(_FINE))
    coarse_count, fine_count = _row_sum(counts).split()  # together, so that threads meet only once
    return (coarse_count.to(tl.int64) << _FINE_BITS) + fine_count


@triton.jit
def _y(x: tl.tensor, top: tl.tensor, total: tl.tensor, scale: tl.tensor, y_ptr, LOG: tl.constexpr):
    total = _nan_unless_finite(top, total)  # which makes the whole row NaN, as in aten
    if LOG:
        return _log_p(x, top, total, scale)
    else:
        return _terms(x, top, scale, y_ptr) * (1 / _LIFT / total)


@triton.jit
def _dx(dy: tl.tensor, y: tl.tensor, total: tl.tensor, scale: tl.tensor, LOG: tl.constexpr):
    if LOG:
        return (dy - tl.exp(y) * total) * scale
    else:
        return y * (dy - total) * scale


class _RowCall(NamedTuple):
    """One call of softmax or its backward, as the planners see it."""

    result: _View  # of y, or dx
    inputs: tuple[_View, ...]  # of x, or dy and y
    scale: float
    log: bool
    backward: bool
    device: torch.device

    @property
    def views(self) -> tuple[_View, ...]:
        return self.result, *self.inputs

    @property
    def itemsize(self) -> int:
        return self.inputs[0].itemsize

    @property
    def vector(self) -> int:
        """The most elements in one load or store."""
        return max([view.alignment for view in self.views])

    @property
    def in_float64(self) -> bool:
        return self.itemsize == 8 or self.result.itemsize == 8

    @property
    def along_memory(self) -> bool:
        """Whether the axis is the first input's nearest group, and no group lies behind it."""
        return self.inputs[0].nearest == _AXIS and self.result.sizes[_INNER] == 1

    @property
    def exact(self) -> bool:
        """Whether the forward's bits are stable. That would slow other layouts, and float64."""
        return self.along_memory and not self.in_float64

    def arguments(self, peel: bool = False) -> dict[str, Any]:
        """Those that every kernel of this direction takes."""
        arguments: dict[str, Any] = {
            "reach": max([view.reach for view in self.views]),
            "sizes": _sizes(*self.views),
            "scale": _constant_if_1(self.scale),
            "LOG": self.log,
        }
        names = ["dx", "dy", "y"] if self.backward else ["y", "x"]
        for name, view in zip(names, self.views, strict=True):
            arguments[f"{name}_layout"] = _peeled(view).layout if peel else view.layout
        return arguments


# Summing across threads takes shuffles. So a thread should hold much of each of its rows, in many
# short layers. But memory wants long runs, which need few long layers. The next two functions
# strike that balance for rows padded to `length`. Each gives the elements that one thread holds,
# and a layer's side along the row.


def _work_along_memory(call: _RowCall, length: int) -> tuple[int, int]:
    to_hide_latency = min(8 * call.vector, 32 // call.itemsize)  # 8 loads, or 32 bytes
    to_stay_in_a_warp = min(length // _WARP, 32)  # which spares the row a barrier
    elements = max(to_hide_latency, to_stay_in_a_warp)
    threads = max(length // elements, _WARP)
    # With a vector from each of these layers, a thread holds 16 bytes of one row.
    least_layers = _cdiv(_VECTOR, call.vector * call.itemsize)
    # A layer has at most a vector for each thread, so that a thread's layers lie in one row.
    side = min(length // least_layers, threads * call.vector)
    # A shorter one than this would scatter a warp's loads. A tiny forward gains more than it loses.
    shortest = 2 if length <= 8 and not call.backward else 4
    return elements, max(side, shortest, call.vector)


def _work_side_by_side(call: _RowCall, length: int) -> tuple[int, int]:
    whole_rows = length * call.vector  # a thread's vector lies across this many rows
    elements = min(max(whole_rows, 16), 64)  # enough to hide latency, and few enough for registers
    if call.result.nearest == _AXIS:
        layers = 1  # more would cut up the result's runs
    else:
        layers = min(elements // call.vector, 16)  # a thread has one element of a row in each
    shortest = _cdiv(_SHORTEST_RUN, _power_of_2(call.result.sizes[_INNER]))
    return elements, max(length // layers, shortest)


_SHORTEST_RUN = 16  # elements. Below it, splitting a bundle is quicker than keeping it resident

# Each count of layers is another compile, so counts are rounded up: (up to this count, to a
# multiple of). Spare layers cost little in the backward of rows along memory.
_LAYER_COUNTS = ((4, 1), (12, 2), (math.inf, 4))
_FEWER_LAYER_COUNTS = ((4, 1), (math.inf, 4))


def _resident_tile(call: _RowCall) -> _Tile | None:
    """None if no bundle fits in one program. In large tensors:

    float16 rows of 161, dense                     sides (4, 32, 1), 6 layers, 4 warps
    float32 rows of 19, 1,024 of them side by side     (1, 2, 256), 10 layers, 4 warps
    """
    length = call.result.sizes[_AXIS]
    padded = _power_of_2(length)
    if all(view.nearest == _AXIS for view in call.views):
        per_thread, side = _work_along_memory(call, padded)
    else:
        per_thread, side = _work_side_by_side(call, padded)

    # The bundle has work for 4 warps and runs of a cache line, or the longest runs that fit.
    capacity = _RESIDENT // 2 if call.in_float64 else _RESIDENT
    elements = min(4 * _WARP * per_thread, capacity)
    run_bytes = _CACHE_LINE
    while True:
        outer, _, inner = _grow((1, padded, 1), elements, *call.views, run=run_bytes)
        if outer * padded * inner <= capacity:
            break
        run_bytes //= 2
        if run_bytes < _SHORTEST_RUN * call.itemsize:
            return None

    # A large tensor drops the layers that hold only padding. Small ones share their compiles.
    side = min(side, padded)
    layers = _cdiv(padded if call.result.small else length, side)
    counts = _FEWER_LAYER_COUNTS if call.backward and inner == 1 else _LAYER_COUNTS
    layers = _round_up(layers, _look_up(counts, layers))
    assert _full_layers.fn(layers) * side <= length
    warps = _power_of_2(outer * padded * inner // (_WARP * per_thread), 16)
    return _Tile((outer, side, inner), layers, warps)


def _plan_resident(call: _RowCall) -> _Launcher | None:
    tile = _resident_tile(call)
    if tile is None:
        return None
    programs = _bundle_count(call.result, tile.sides)
    if call.backward:
        return _bind(_gemskit_softmax_backward_resident, programs, tile, **call.arguments())
    return _bind(_gemskit_softmax_resident, programs, tile, **call.arguments(), EXACT=call.exact)


# Tried in turn. The section on odd rows puts its planner first, and that on long rows last.
_ROW_PLANNERS = [_plan_resident]


def _plan_rows(
    inputs: Sequence[Tensor], dim: int, dtype: torch.dtype, scale: float, log: bool, backward: bool
) -> _Launcher | None:
    views = tuple([_at_most_4_across(_view(tensor, dim, dim + 1)) for tensor in inputs])
    result = _at_most_4_across(_dense(views[0].sizes, dtype.itemsize))
    call = _RowCall(result, views, scale, log, backward, inputs[0].device)
    for planner in _ROW_PLANNERS:
        launch = planner(call)
        if launch is not None:
            return launch
    return None


def _at_most_4_across(view: _View) -> _View:
    """A vector across rows gives one thread all of them to sum, and eight would be too many."""
    if view.nearest != _AXIS and view.alignment > 4:
        return view._replace(alignment=4)
    return view


def softmax(x: Tensor, dim: int, dtype: torch.dtype, scale: float) -> _Launcher | None:
    return _plan_rows([x], dim, dtype, scale, log=False, backward=False)


def log_softmax(x: Tensor, dim: int, dtype: torch.dtype, scale: float) -> _Launcher | None:
    return _plan_rows([x], dim, dtype, scale, log=True, backward=False)


def softmax_backward(
    dy: Tensor, y: Tensor, dim: int, dtype: torch.dtype, scale: float
) -> _Launcher | None:
    return _plan_rows([dy, y], dim, dtype, scale, log=False, backward=True)


def log_softmax_backward(
    dy: Tensor, y: Tensor, dim: int, dtype: torch.dtype, scale: float
) -> _Launcher | None:
    return _plan_rows([dy, y], dim, dtype, scale, log=True, backward=True)


# ---- odd rows: softmax of a resident row, peeled -------------------------------------------------
#
# This section needs softmax's. It is only for speed, on attention over any sequence length: without
# it the first kernel serves these rows, with the same bits and no vectors.


@triton.jit
def _gemskit_softmax_peeled(
    y_ptr, x_ptr, sizes: tl.tuple, y_layout: _Layout, x_layout: _Layout, scale: tl.tensor,
    LOG: tl.constexpr, SIDES: tl.constexpr, LAYERS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """The resident kernel for one row's body and its edges. The top and the total are scalars, or
    Triton would lay out the edges like the body, and every thread would repeat their work."""
    row = _bundle_rows(tl.program_id(0).to(INDEX), sizes, SIDES)
    used = _layers(LAYERS) < LAYERS
    at, mask = _along(row, 0, sizes[1], True, SIDES[1], LAYERS)
    edges, on_edge = _edges(row, sizes[1])
    x = _load(x_ptr, x_layout, at, mask & used, -_INF).to(tl.float32)
    x_edges = _load(x_ptr, x_layout, edges, on_edge, -_INF).to(tl.float32)
    top = tl.maximum(tl.max(_top(x)), tl.max(_top(x_edges)))
    steps = tl.sum(_steps(tl.where(used, _terms(x, top, scale, y_ptr), 0.0)))
    steps += tl.sum(_steps(_terms(x_edges, top, scale, y_ptr)))
    total = steps * (_STEP / _LIFT)
    _store(y_ptr, y_layout, at, mask & used, _y(x, top, total, scale, y_ptr, LOG))
    _store(y_ptr, y_layout, edges, on_edge, _y(x_edges, top, total, scale, y_ptr, LOG))


@triton.jit
def _gemskit_softmax_backward_peeled(
    dx_ptr, dy_ptr, y_ptr, sizes: tl.tuple, dx_layout: _Layout, dy_layout: _Layout,
    y_layout: _Layout, scale: tl.tensor,
    LOG: tl.constexpr, SIDES: tl.constexpr, LAYERS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """The resident backward, likewise."""
    row = _bundle_rows(tl.program_id(0).to(INDEX), sizes, SIDES)
    at, inside = _along(row, 0, sizes[1], True, SIDES[1], LAYERS)
    mask = inside & (_layers(LAYERS) < LAYERS)
    edges, on_edge = _edges(row, sizes[1])
    dy = _load(dy_ptr, dy_layout, at, mask).to(tl.float32)
    y = _load(y_ptr, y_layout, at, mask).to(tl.float32)
    dy_edges = _load(dy_ptr, dy_layout, edges, on_edge).to(tl.float32)
    y_edges = _load(y_ptr, y_layout, edges, on_edge).to(tl.float32)
    total = tl.sum(_row_sum(dy if LOG else dy * y))
    total += tl.sum(dy_edges if LOG else dy_edges * y_edges)
    _store(dx_ptr, dx_layout, at, mask, _dx(dy, y, total, scale, LOG))
    _store(dx_ptr, dx_layout, edges, on_edge, _dx(dy_edges, y_edges, total, scale, LOG))


_PEEL_FROM = 1025  # elements. In a shorter row the edges cost about what the vectors gain


def _peeled_tile(length: int) -> _Tile:
    """The fewest warps that hold the body in 8 layers, since every warp also works on the edges."""
    vectors = max(length // 8, 1)
    warps = _power_of_2(_cdiv(vectors, 8 * _WARP))
    layers = _cdiv(vectors, _WARP * warps)
    return _Scan(warps, places=8, layers=layers).tile()


def _plan_peeled(call: _RowCall) -> _Launcher | None:
    outer, length, _ = call.result.sizes
    # Only half types gain, since narrow loads of float32 keep up with memory.
    if call.itemsize > 2 or call.result.small or not _PEEL_FROM <= length <= _RESIDENT:
        return None
    if not (call.exact and _can_peel(*call.views)):
        return None
    kernel = _gemskit_softmax_backward_peeled if call.backward else _gemskit_softmax_peeled
    return _bind(kernel, outer, _peeled_tile(length), **call.arguments(peel=True))


_ROW_PLANNERS.insert(0, _plan_peeled)

# ---- long rows: softmax of a bundle that is not resident -----------------------------------------
#
# This section needs softmax's. Without it aten serves these rows: in the last dim, those of over
# 16,384 elements, or 8,192 in float64.
#
# A program scans its rows, and then reads them again, from the cache, to write them. A bundle that
# is too long to stay in cache is split along its rows into `parts`, each of `tiles` tiles. A
# program then scans one part, posts that part's top and total on a board, waits for the other
# parts', and writes its part.
#
# The board is scratch memory, (bundle, part, outer, word, inner). Its words are the bits of a
# part's top and total, or backward of its total alone, and -1 marks an empty slot:
#
#     part 0    top 3.0   total 41.7     posted
#     part 1        -1          -1       still scanning, so parts 0 and 2 wait
#     part 2    top 2.5   total 52.3     posted

_CACHED = 2**20  # elements of a bundle, past which the parts in flight no longer fit in cache
_PATIENCE = 64  # polls for each tile of a part: in all, several times as long as a program runs


@triton.jit
def _gemskit_softmax_long(
    y_ptr, x_ptr, board, sizes: tl.tuple, y_layout: _Layout, x_layout: _Layout,
    scan_layout: _Layout, scale: tl.tensor, unit: tl.tensor, parts: tl.tensor, tiles: tl.tensor,
    patience: tl.tensor, LOG: tl.constexpr, EXACT: tl.constexpr, PEEL: tl.constexpr,
    SHARE: tl.constexpr, PARTS: tl.constexpr, SIDES: tl.constexpr, LAYERS: tl.constexpr,
    INDEX: tl.constexpr,
):  # fmt: skip
    """y = exp(x - top) / total, or its LOG. One program takes one part of a bundle of rows.

    Only the writing peels. Where a body starts depends on the rows before it, and so would a sum.
    """
    SUM: tl.constexpr = _sum_type(y_ptr.dtype, x_ptr.dtype)
    length = sizes[1]
    bundle, mine = _divmod(tl.program_id(0).to(INDEX), parts)
    rows = _bundle_rows(bundle, sizes, SIDES)
    if PARTS == 1:
        tops, totals = _scan(
            x_ptr, scan_layout, rows, length, 0, tiles, scale, SUM, _KEEP, SHARE, SIDES, LAYERS
        )
    else:
        is_top = _places(2) == 0  # a part's two words lie along the axis
        bits = tl.zeros((PARTS, SIDES[0], 2, SIDES[2]), board.dtype.element_ty)
        part = mine.to(tl.int32)
        while part < PARTS:  # once, unless a part is late
            place_tops, place_totals = _scan(
                x_ptr, scan_layout, rows, length, part * tiles, tiles, scale,
                SUM, _KEEP, SHARE, SIDES, LAYERS,
            )  # fmt: skip
            part_top, part_total = _merge(place_tops, place_totals, scale, unit, EXACT)
            words = tl.where(is_top, part_top, part_total)
            bits, part = _exchange(board, bits, bundle, part, words, parts, patience, PARTS)
        words = bits.to(SUM, bitcast=True)  # a layer for each part, and then layers of zeros
        posted = _layers(PARTS) < parts
        tops = tl.max(tl.where(is_top & posted, words, -_INF), 2, keep_dims=True)
        totals = tl.sum(tl.where(is_top, 0.0, words), 2, keep_dims=True)
    top, total = _merge(tops, totals, scale, unit, EXACT)

    for turn in range(tiles):
        at, mask = _tile_to_write(rows, length, mine, tiles, turn, PEEL, SIDES, LAYERS)
        x = _convert(_load(x_ptr, x_layout, at, mask, 0, _DROP), SUM)
        _store(y_ptr, y_layout, at, mask, _y(x, top, total, scale, y_ptr, LOG), _DROP)
    if PEEL and mine == 0:  # with scalars, or Triton would lay out the body like the edges
        edges, on_edge = _edges(rows, length)
        x_edges = _convert(_load(x_ptr, x_layout, edges, on_edge), SUM)
        y_edges = _y(x_edges, tl.sum(top), tl.sum(total), scale, y_ptr, LOG)
        _store(y_ptr, y_layout, edges, on_edge, y_edges)


@triton.jit
def _tile_to_write(
    rows: tl.tuple, length: tl.tensor, part: tl.tensor, tiles: tl.tensor, turn: tl.tensor,
    PEEL: tl.constexpr, SIDES: tl.constexpr, LAYERS: tl.constexpr,
):  # fmt: skip
    """A part is written backwards, since the last tile scanned is the likeliest to be in cache."""
    SPAN: tl.constexpr = LAYERS * SIDES[1]
    begin = (part * tiles + tiles - 1 - turn) * SPAN
    if PEEL:  # as one layer, since the scan's may be too short for vectors
        return _along(rows, begin, length, PEEL, SPAN, LAYERS=1)
    else:
        return _along(rows, begin, length, PEEL, SIDES[1], LAYERS)


@triton.jit
def _gemskit_softmax_backward_long(
    dx_ptr, dy_ptr, y_ptr, board, sizes: tl.tuple, dx_layout: _Layout, dy_layout: _Layout,
    y_layout: _Layout, scale: tl.tensor, parts: tl.tensor, tiles: tl.tensor, patience: tl.tensor,
    LOG: tl.constexpr, PEEL: tl.constexpr, PARTS: tl.constexpr, SIDES: tl.constexpr,
    LAYERS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """dx = y * (dy - total), or LOG's formula. One program takes one part of a bundle of rows."""
    SUM: tl.constexpr = _sum_type(dx_ptr.dtype, y_ptr.dtype)
    length = sizes[1]
    bundle, mine = _divmod(tl.program_id(0).to(INDEX), parts)
    rows = _bundle_rows(bundle, sizes, SIDES)
    if PARTS == 1:
        total = _part_total(
            dy_ptr, dy_layout, y_ptr, y_layout, rows, length, mine, tiles,
            SUM, LOG, PEEL, SIDES, LAYERS,
        )  # fmt: skip
    else:
        bits = tl.zeros((PARTS, SIDES[0], 1, SIDES[2]), board.dtype.element_ty)
        part = mine.to(tl.int32)
        while part < PARTS:  # once, unless a part is late
            words = _part_total(
                dy_ptr, dy_layout, y_ptr, y_layout, rows, length, part, tiles,
                SUM, LOG, PEEL, SIDES, LAYERS,
            )  # fmt: skip
            bits, part = _exchange(board, bits, bundle, part, words, parts, patience, PARTS)
        total = _row_sum(bits.to(SUM, bitcast=True))

    for turn in range(tiles):
        at, mask = _tile_to_write(rows, length, mine, tiles, turn, PEEL, SIDES, LAYERS)
        dy = _convert(_load(dy_ptr, dy_layout, at, mask, 0, _DROP), SUM)
        y = _convert(_load(y_ptr, y_layout, at, mask, 0, _DROP), SUM)
        _store(dx_ptr, dx_layout, at, mask, _dx(dy, y, total, scale, LOG), _DROP)
    if PEEL and mine == 0:
        edges, on_edge = _edges(rows, length)
        dy_edges = _load(dy_ptr, dy_layout, edges, on_edge).to(SUM)
        y_edges = _load(y_ptr, y_layout, edges, on_edge).to(SUM)
        _store(dx_ptr, dx_layout, edges, on_edge, _dx(dy_edges, y_edges, tl.sum(total), scale, LOG))


@triton.jit
def _part_total(
    dy_ptr, dy_layout: _Layout, y_ptr, y_layout: _Layout, rows: tl.tuple, length: tl.tensor,
    part: tl.tensor, tiles: tl.tensor, SUM: tl.constexpr, LOG: tl.constexpr, PEEL: tl.constexpr,
    SIDES: tl.constexpr, LAYERS: tl.constexpr,
):  # fmt: skip
    """The backward's total over one part. A peeled row's edges count with the first."""
    totals = tl.zeros(SIDES, SUM)[None]
    for turn in range(tiles):
        begin = (part * tiles + turn) * (LAYERS * SIDES[1])
        at, mask = _along(rows, begin, length, PEEL, SIDES[1], LAYERS)
        terms = _convert(_load(dy_ptr, dy_layout, at, mask, 0, _KEEP), SUM)
        if not LOG:
            terms *= _convert(_load(y_ptr, y_layout, at, mask, 0, _KEEP), SUM)
        totals += tl.sum(terms, 0, keep_dims=True)
    total = _row_sum(totals)
    if PEEL:
        edges, on_edge = _edges(rows, length)
        edge_terms = _load(dy_ptr, dy_layout, edges, on_edge & (part == 0)).to(SUM)
        if not LOG:
            edge_terms *= _load(y_ptr, y_layout, edges, on_edge & (part == 0)).to(SUM)
        total += tl.sum(edge_terms)
    return total


@triton.jit
def _exchange(
    board, bits: tl.tensor, bundle: tl.tensor, part: tl.tensor, words: tl.tensor, parts: tl.tensor,
    patience: tl.tensor, PARTS: tl.constexpr,
):  # fmt: skip
    """Post one part's words, then poll the bundle's board. Returns its bits, a layer for each part,
    and the first late part, or PARTS if none is late. PARTS is a power of two that holds `parts`
    and gives each thread a slot. The `bits` passed in only give the polling loop its shape.

    It cannot hang: on a crowded GPU a late part's program may be unable to start, so after
    `patience` polls the caller gives up, and scans and posts that part itself, to the same bits.
    """
    # One reshaped range would be shorter, but Triton 3.6 would then scatter a warp's polls.
    word = _range(words.shape[1], 1, 4) * words.shape[2] + _range(words.shape[2], 2, 4)
    slots = board + bundle * parts * words.numel
    slots += word * words.shape[3] + _range(words.shape[3], 3, 4)
    posted = words.to(board.dtype.element_ty, bitcast=True)
    posted = tl.where(posted == -1, -2, posted)  # both are NaN
    # An atomic store and a volatile load are strong accesses to PTX, so they do not race. Each word
    # is its own flag, so nothing needs ordering.
    tl.atomic_xchg(slots + part * words.numel, posted, sem="relaxed")
    tl.debug_barrier()  # or a thread could miss what its own program has posted, and scan it again
    each = _layers(PARTS)
    slots += each * words.numel
    late = 0  # the first part that has not posted, or PARTS once all have
    while (late < PARTS) & (patience >= 0):
        bits = tl.load(slots, each < parts, 0, volatile=True)
        late = tl.min(tl.where(bits == -1, each, PARTS))
        patience -= 1
    return bits, late


def _multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return 132  # the interpreter plans as an H100 does
    return torch.cuda.get_device_properties(device).multi_processor_count


def _bundle_sides(call: _RowCall, run: int) -> _Ints:
    """The sides of the smallest box with runs of `run` elements, in the fewest rows that do."""
    run_bytes = run * call.itemsize
    whole_row = (1, _power_of_2(call.result.sizes[_AXIS]), 1)
    outer, _, inner = _grow(whole_row, 1, *call.views, run=run_bytes)
    _, side, _ = _grow((outer, 1, inner), 1, *call.views, run=run_bytes)
    return outer, side, inner


# For a bundle of one row: (up to this length, (its scan, the tiles in a part)). The length and the
# dtype alone choose, which keeps the forward's bits in any batch.
#
# A row is _WHOLE, with one program, wherever that is as fast. It then needs no board, and no launch
# to fill one, which matters to a sampler's few rows. Too many long rows in flight push each other
# out of the cache, so longer ones get more warps, and the longest are split. Fewer layers suit
# lengths that would leave a last tile nearly empty.
#
# The parts of a split row wait for each other. So they are short, and their programs small.
_WHOLE = None  # the row is not split
_HALF_ROWS = (
    (20480, (_Scan(warps=8, places=8, layers=2), _WHOLE)),
    (28672, (_Scan(warps=8, places=8, layers=4), _WHOLE)),
    (32768, (_Scan(warps=16, places=8, layers=4), _WHOLE)),
    (math.inf, (_Scan(warps=4, places=8, layers=8), 1)),
)
_ODD_HALF_ROWS = (  # 8 does not divide their length, so each load is narrow and takes a register
    (24576, (_Scan(warps=8, places=1, layers=16), _WHOLE)),
    (40960, (_Scan(warps=16, places=2, layers=8), _WHOLE)),
    (math.inf, (_Scan(warps=4, places=1, layers=32), 3)),
)
_FLOAT32_ROWS = (
    (30720, (_Scan(warps=4, places=4, layers=8), 1)),  # whole keeps up only if its tiles are full
    (32768, (_Scan(warps=16, places=4, layers=8), _WHOLE)),
    (math.inf, (_Scan(warps=4, places=4, layers=8), 1)),
)
_FLOAT64_ROWS = ((math.inf, (_Scan(warps=8, places=2, layers=8), 1)),)
_BACKWARD_SCANS = {  # by itemsize. It holds two tensors, and is quickest in parts of one tile
    2: _Scan(warps=4, places=8, layers=4),
    4: _Scan(warps=8, places=4, layers=4),
    8: _Scan(warps=8, places=2, layers=4),
}


def _lone_row_tile(call: _RowCall) -> tuple[_Tile, int]:
    """The tile for a bundle of one row, and into how many parts it is split."""
    length = call.result.sizes[_AXIS]
    part_tiles: int | None
    if call.backward:
        scan, part_tiles = _BACKWARD_SCANS[call.itemsize], 1
    elif call.itemsize == 2:
        scan, part_tiles = _look_up(_ODD_HALF_ROWS if length % 8 else _HALF_ROWS, length)
    else:
        scan, part_tiles = _look_up(_FLOAT32_ROWS if call.itemsize == 4 else _FLOAT64_ROWS, length)

    # A cap of 64 registers lets more programs run. But float64 would spill under it, and so would
    # a thread that must load its 8 places one by one, as from a cropped row.
    narrow_loads = scan.places == 8 and call.inputs[0].alignment < 8 and not call.backward
    tile = scan.tile(registers=None if call.in_float64 or narrow_loads else 64)
    if part_tiles is _WHOLE:
        return tile, 1
    parts = _cdiv(length, part_tiles * tile.layers * tile.sides[_AXIS])
    return tile, min(parts, _multiprocessors(call.device))  # so that all of them can run at once


def _side_by_side_tile(call: _RowCall) -> tuple[_Tile, int]:
    """The tile for a bundle of several rows, and into how many parts it is split. For example:

    float32 rows of 8,192, 4,096 of them side by side      sides (1, 32, 32), 8 layers, 16 parts
    """
    length = call.result.sizes[_AXIS]
    multiprocessors = _multiprocessors(call.device)
    read = call.itemsize * len(call.inputs)  # bytes for each element
    outer, _, inner = _bundle_sides(call, 32)
    cached = outer * inner * length <= _CACHED
    # If it will be read from memory twice, one wave of large programs streams it in long runs.
    run, warps = (32, 8) if cached else (128, 16)
    threads = _WARP * warps

    # Shorten the runs while a bundle has too many rows, or too few programs would fill the GPU.
    while True:
        outer, side, inner = _bundle_sides(call, run)
        count = outer * inner  # of rows
        bundles = _bundle_count(call.result, (outer, side, inner))
        # Parts wait for each other, so all should run at once. A thread polls at most 16 slots.
        most_parts = max(1, min(multiprocessors, 16 * threads // (count * _words(call))))
        if run == 4 or (count <= 256 and bundles * most_parts > 0.75 * multiprocessors):
            break
        run //= 2
    parts = max(multiprocessors // bundles, 1)
    if cached:  # short parts stay in cache, and 64 KB each repay a board for many rows
        parts = max(parts, _cdiv(count * length * read, 2**16))

    # A thread takes 128 bytes, but at most 32 elements, to leave registers for their totals.
    span = threads * min(128 // read, 32) // count
    # Along the rows, a box needs only a run, and a vector for each thread. The rest is layers.
    side = min(max(side, threads * call.vector // count), span)
    return _Tile((outer, side, inner), span // side, warps), min(parts, most_parts)


def _words(call: _RowCall) -> int:
    """How many a part posts for each row."""
    return 1 if call.backward else 2


def _plan_long(call: _RowCall) -> _Launcher:
    length = call.result.sizes[_AXIS]
    outer, _, inner = _bundle_sides(call, 32)
    tile, most_parts = _lone_row_tile(call) if outer * inner == 1 else _side_by_side_tile(call)
    span = tile.layers * tile.sides[_AXIS]
    tiles = _cdiv(length, span * most_parts)
    parts = _cdiv(length, span * tiles)
    programs = parts * _bundle_count(call.result, tile.sides)

    peel = call.exact and _can_peel(*call.views)
    arguments = call.arguments(peel)
    arguments |= {"PEEL": peel, "tiles": _constant_if_1(tiles), "patience": _PATIENCE * tiles}
    if call.backward:
        kernel = _gemskit_softmax_backward_long
    else:
        kernel = _gemskit_softmax_long
        arguments["scan_layout"], arguments["SHARE"] = _scan_arguments(call.inputs[0], tile, tiles)
        arguments |= {"unit": _unit(length), "EXACT": call.exact}
    if parts == 1:
        return _bind(kernel, programs, tile, **arguments, board=_ZERO, parts=_ONE, PARTS=1)

    slots = tile.sides[_OUTER] * tile.sides[_INNER] * _words(call)  # of one part
    # No two of a program's threads may poll one slot, or they could disagree on who is late.
    polled = max(_power_of_2(parts), _WARP * tile.warps // slots)
    launch = _bind(kernel, programs, tile, **arguments, parts=parts, PARTS=polled)
    word = torch.int64 if call.in_float64 else torch.int32

    def launch_with_board(out: Tensor, *inputs: Tensor) -> None:
        launch(out, *inputs, out.new_full([programs * slots], -1, dtype=word))

    return launch_with_board


_ROW_PLANNERS.append(_plan_long)

# ---- addmv ---------------------------------------------------------------------------------------
#
# mat's `sizes` are (rows, cols). A program walks a block of rows along the columns, tile by tile.
#
# A thread takes 32 elements if it loads vectors of 4 or more, or peels. Narrower loads take more
# registers for the same bytes in flight, so it then takes 16. Layers share one array of sums.
#
# Many long rows that are not known to be aligned are peeled, as the section on peeling draws it.
# Here a block's rows share each load of vec, so their bodies must start at one column, the `head`.
# Rows 8 apart are misaligned alike, so with PEEL a block is every eighth row.


@triton.jit
def _gemskit_addmv(
    y_ptr, bias_ptr, mat_ptr, vec_ptr, sizes: tl.tuple, bias_stride: tl.tensor,
    mat_layout: _Layout, vec_stride: tl.tensor, parts: tl.tensor, tiles: tl.tensor,
    beta: tl.tensor, alpha: tl.tensor, BIAS: tl.constexpr, PEEL: tl.constexpr, SIDES: tl.constexpr,
    LAYERS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """y[part] = beta * bias + alpha * (mat[:, part] @ vec[part]), and without BIAS no bias is read.

    One program takes a block of rows, over one of the `parts` of `tiles` tiles of the columns.
    There is one part, unless the rows are too few to fill the GPU. Then y is scratch memory, alpha
    is 1 and BIAS is off, and the next kernel finishes the formula.
    """
    SUM: tl.constexpr = _sum_type(vec_ptr.dtype)
    block, part = _divmod(tl.program_id(0).to(INDEX), parts)
    rows, cols = sizes
    stride = mat_layout.dims[0][0]
    if PEEL:
        row = (block // 8 * SIDES[0] + _range(SIDES[0], 1, 3)) * 8 + block % 8
        # mat itself may begin anywhere, so count from `lead` elements before it, which is aligned.
        address = mat_ptr.to(tl.int64)
        origin = tl.multiple_of((address >> 4 << 4).to(mat_ptr.dtype), 16)
        lead = (address % 16 * 8 // mat_ptr.dtype.element_ty.primitive_bitwidth).to(tl.int32)
        head = (-(lead + block % 8 * stride)) & 7  # elements up to the next multiple of 8
        body = _whole_vectors(cols - head)

        edge = _range(16, 2, 3)  # the head and the tail, which count with the first part
        edge = tl.where(edge < head, edge, edge + body)
        on_edge = edge < tl.where(part == 0, cols, 0)
        mat_edges = _load(mat_ptr, mat_layout, (row, edge), (row < rows) & on_edge).to(SUM)
        vec_edges = tl.load(vec_ptr + edge * vec_stride, on_edge, 0).to(SUM)

        row_ptr = origin + _whole_vectors(lead + row * stride + 7)
        cols = body
        vec_ptr += head * vec_stride
    else:
        row = block * SIDES[0] + _range(SIDES[0], 1, 3)
        row_ptr = mat_ptr + row * stride

    sums = tl.zeros((1, SIDES[0], SIDES[1]), SUM)
    for tile in range(part * tiles, part * tiles + tiles):
        col = (tile * LAYERS + _range(LAYERS, 0, 2)) * SIDES[1] + _range(SIDES[1], 1, 2)
        mask = (row < rows) & (col < cols)[:, None, :]
        mat = _load(row_ptr, mat_layout, (0, col[:, None, :]), mask, 0, _DROP)
        vec = tl.load(vec_ptr + col * vec_stride, col < cols, 0, eviction_policy=_KEEP)
        sums += tl.sum(mat.to(SUM) * vec.to(SUM)[:, None, :], 0, keep_dims=True)
    dots = tl.sum(sums, 2, keep_dims=True)
    if PEEL:
        dots += tl.sum(mat_edges * vec_edges, 2, keep_dims=True)
    _finish(y_ptr + part * rows, bias_ptr, bias_stride, row, rows, dots, beta, alpha, BIAS)


@triton.jit
def _gemskit_addmv_total(
    y_ptr, bias_ptr, sums_ptr, rows: tl.tensor, parts: tl.tensor, bias_stride: tl.tensor,
    beta: tl.tensor, alpha: tl.tensor, BIAS: tl.constexpr, SIDES: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """y = beta * bias + alpha * sum(sums), over the parts. One program takes a few rows.

    Atomic adds would save this launch, but their order, and so the last bits, would vary.
    """
    row = tl.program_id(0).to(INDEX) * SIDES[0] + _range(SIDES[0], 0, 2)
    part = _range(SIDES[1], 1, 2).to(INDEX)
    sums = tl.load(sums_ptr + part * rows + row, (row < rows) & (part < parts), 0)
    dots = tl.sum(sums, 1, keep_dims=True)
    _finish(y_ptr, bias_ptr, bias_stride, row, rows, dots, beta, alpha, BIAS)


@triton.jit
def _finish(
    y_ptr, bias_ptr, bias_stride: tl.tensor, row: tl.tensor, rows: tl.tensor, dots: tl.tensor,
    beta: tl.tensor, alpha: tl.tensor, BIAS: tl.constexpr,
):  # fmt: skip
    y = dots * alpha
    if BIAS:
        y += tl.load(bias_ptr + row * bias_stride, row < rows).to(dots.dtype) * beta
    tl.store(y_ptr + row, y, row < rows)


def _addmv_tile(mat: _View, vectors: bool) -> _Tile:
    rows, cols = mat.sizes
    elements = 4 * _WARP * (32 if vectors else 16)
    most_layers = 4
    if mat.nearest == _ROWS:  # stored by columns: a cache line of each, or more if `cols` is small
        height = _power_of_2(rows, max(_CACHE_LINE // mat.itemsize, elements // _power_of_2(cols)))
        width = _power_of_2(cols, elements // height)
    else:
        # Several rows share each load of vec.
        widest = max(1024, elements // _power_of_2(rows))
        width = _power_of_2(cols, widest)
        height = elements // width
        if vectors and width < 256:
            most_layers = 2  # more would shorten the runs
    layers = _power_of_2(width // 2, most_layers)
    return _Tile((height, width // layers), layers)


def _addmv_parts(blocks: int, tile: _Tile, cols: int) -> tuple[int, int]:
    """Into how many parts the columns are cut, and how many tiles make a part."""
    width = tile.sides[_COLS] * tile.layers
    warps = blocks * tile.warps
    if warps >= 2048:  # enough to fill the GPU
        return 1, _cdiv(cols, width)
    wanted = _cdiv(4096, warps)
    most = cols // max(2 * width, 128)  # which keeps the parts' sums under 2% of mat
    tiles = _cdiv(cols, width * max(min(wanted, most), 1))
    return _cdiv(cols, width * tiles), tiles


def addmv(bias: Tensor, mat: Tensor, vec: Tensor, beta: float, alpha: float) -> _Launcher:
    view = _view(mat, 1)
    rows, cols = view.sizes
    unaligned = mat.stride(1) == 1 and view.alignment * view.itemsize < _VECTOR
    peel = unaligned and rows >= 32 and cols >= 128  # or its eight blocks would be partly empty
    tile = _addmv_tile(view, vectors=peel or view.alignment > 2)
    height = tile.sides[_ROWS]
    blocks = 8 * _cdiv(rows, 8 * height) if peel else _cdiv(rows, height)
    parts, tiles = _addmv_parts(blocks, tile, cols)

    # A dim of 1 may have any stride, however large.
    bias_stride = bias.stride(0) if rows > 1 else 0
    vec_stride = vec.stride(0) if cols > 1 else 0
    reach = max(view.reach, rows * bias_stride, cols * vec_stride)
    products = _bind(
        _gemskit_addmv, blocks * parts, tile, reach, sizes=_sizes(view), bias_stride=bias_stride,
        mat_layout=view.layout, vec_stride=_constant_if_1(vec_stride), parts=_constant_if_1(parts),
        tiles=tiles, PEEL=peel,
        beta=beta, alpha=alpha if parts == 1 else 1.0, BIAS=beta != 0 and parts == 1,
    )  # fmt: skip
    if parts == 1:
        return products

    # A program takes 1,024 sums, which is the most parts that a row has. Up to 32 share a compile.
    side = _power_of_2(max(parts, 32))
    height = 1024 // side
    total = _bind(
        _gemskit_addmv_total, _cdiv(rows, height), _Tile((height, side)), reach,
        rows=rows, parts=parts, bias_stride=bias_stride, beta=beta, alpha=alpha, BIAS=beta != 0,
    )  # fmt: skip

    def launch(y: Tensor, bias: Tensor, mat: Tensor, vec: Tensor) -> None:
        sums = y.new_empty(parts * rows, dtype=torch.promote_types(y.dtype, torch.float32))
        products(sums, bias, mat, vec)
        total(y, bias, sums)

    return launch


# ---- upsample_nearest1d --------------------------------------------------------------------------
#
# x is (rows, inputs) and y is (rows, outputs). Output o reads input i = int(float32(o) * ratio),
# or the last one. The outputs that read one input are its readers. For 3 inputs, 8 outputs and a
# ratio of 3/8:
#
#     o    0 1 2 | 3 4 5 | 6 7
#     i      0   |   1   |  2
#
# gemskit.py keeps the ratio between 0.5 / outputs and 2 * inputs.

DTYPES.add(torch.uint8)  # which only the forward gets


@triton.jit
def _source(o: tl.tensor, ratio: tl.tensor):
    """The input that output o reads, before it is clamped to the row. `ratio` arrives as float64
    beside 8-byte tensors, but aten's rule is in float32."""
    return (o.to(tl.float32) * tl.full((), ratio, tl.float32)).to(o.dtype)


@triton.jit
def _gemskit_upsample_nearest1d(
    y_ptr, x_ptr, sizes: tl.tuple, y_layout: _Layout, x_layout: _Layout, inputs: tl.tensor,
    ratio: tl.tensor, SIDES: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """y[row, o] = x[row, source(o)]. One program writes a box of y."""
    at, mask = _box(tl.program_id(0).to(INDEX), sizes, SIDES)
    row, o = at
    i = tl.minimum(_source(o, ratio), inputs - 1)
    _store(y_ptr, y_layout, at, mask, _load(x_ptr, x_layout, (row, i), mask))


@triton.jit
def _gemskit_upsample_nearest1d_exact(
    y_ptr, x_ptr, y_sizes: tl.tuple, x_sizes: tl.tuple, y_layout: _Layout, x_layout: _Layout,
    FACTOR: tl.constexpr, SIDES: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """y[row, i * FACTOR : (i + 1) * FACTOR] = x[row, i], where FACTOR is a power of two.

    One program loads a box of x, as vectors and with no gather. Its readers are a box of y.
    """
    number = tl.program_id(0).to(INDEX)
    at, mask = _box(number, x_sizes, SIDES)
    x = _load(x_ptr, x_layout, at, mask)
    repeated = x[:, :, :, None].broadcast_to(1, SIDES[0], SIDES[1], FACTOR)
    at, mask = _box(number, y_sizes, (SIDES[0], SIDES[1] * FACTOR))
    _store(y_ptr, y_layout, at, mask, repeated.reshape(1, SIDES[0], SIDES[1] * FACTOR))


def _whole_factor(inputs: int, outputs: int, ratio: float) -> int | None:
    """The power of two by which each input is repeated, if the stretch is just that."""
    factor = outputs // inputs
    if outputs != inputs * factor or ratio * factor != 1:
        return None
    if outputs > 2**24:  # past which float32 skips integers
        return None
    if factor != _power_of_2(factor, 256):  # a box must hold several inputs' readers
        return None
    return factor


def _gathered(view: _View) -> _View:
    """Along a row these loads are a gather, so only a vector across rows is left."""
    return view._replace(alignment=_alignment(_ROWS, view))


def upsample_nearest1d(x: Tensor, outputs: int, ratio: float) -> _Launcher:
    factor = _whole_factor(x.size(2), outputs, ratio)
    if factor is not None and x.stride(2) == 1:
        x_view = _view(x, 0 if x.is_contiguous() else 2)  # dense rows are repeated as one
        rows, inputs = x_view.sizes
        y_view = _dense((rows, inputs * factor), x.itemsize)
        tile = _Tile(_grow((1, 1), 4096 // x.itemsize // factor, x_view))  # 4 KB of y, as in a copy
        return _bind(
            _gemskit_upsample_nearest1d_exact, _programs(x_view.sizes, tile.sides), tile,
            reach=max(x_view.reach, y_view.reach), y_sizes=_sizes(y_view), x_sizes=_sizes(x_view),
            y_layout=y_view.layout, x_layout=x_view.layout, FACTOR=factor,
        )  # fmt: skip

    x_view = _gathered(_view(x, 2))
    rows, inputs = x_view.sizes
    y_view = _dense((rows, outputs), x.itemsize)
    tile = _copy_tile(y_view, x_view)
    return _bind(
        _gemskit_upsample_nearest1d, _programs(y_view.sizes, tile.sides), tile,
        reach=max(x_view.reach, y_view.reach, (outputs + tile.sides[_COLS]) * ratio),
        sizes=_sizes(y_view, x_view), y_layout=y_view.layout, x_layout=x_view.layout,
        inputs=inputs, ratio=ratio,
    )  # fmt: skip


@triton.jit
def _first_reader(i: tl.tensor, ratio: tl.tensor, BITS: tl.constexpr):
    """The first output whose source is at least i. It is among the 2^BITS around i / ratio, and
    bisecting those on _source itself gives the forward's exact transpose, however float32 rounds.
    """
    near = (i.to(tl.float32) / tl.full((), ratio, tl.float32)).to(i.dtype)
    o = tl.maximum(near - (2 ** (BITS - 1) - 2), 0)
    for bit in tl.static_range(BITS - 1, -1, -1):
        o += tl.where(_source(o + (2**bit - 1), ratio) < i, 2**bit, 0)
    return o


@triton.jit
def _gemskit_upsample_nearest1d_backward(
    dx_ptr, dy_ptr, sizes: tl.tuple, dx_layout: _Layout, dy_layout: _Layout, outputs: tl.tensor,
    inputs: tl.tensor, begin: tl.tensor, ratio: tl.tensor,
    BITS: tl.constexpr, SIDES: tl.constexpr, LAYERS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """dx[row, i] = sum(dy[row, first(i) : first(i + 1)]). One program writes a box of dx.

    `sizes` are those of dx[:, begin:end], which is what this launch writes.
    SIDES are (rows, inputs, threads). Those threads share an input's readers, LAYERS at a time.
    """
    SUM: tl.constexpr = _sum_type(dx_ptr.dtype)
    rows, count = sizes
    at, mask = _box(tl.program_id(0).to(INDEX), (rows, count, 1), (SIDES[0], SIDES[1], 1))
    row = at[0]
    i = at[1] + begin
    first = tl.where(i < inputs, _first_reader(i, ratio, BITS), outputs)
    stop = tl.where(i + 1 < inputs, _first_reader(i + 1, ratio, BITS), outputs)
    stop = tl.minimum(stop, outputs)
    layer = _range(LAYERS, 0, 4)
    dx = tl.zeros(SIDES, SUM)[None]
    for done in range(0, tl.max(stop - first), LAYERS * SIDES[2]):
        o = first + done + layer * SIDES[2] + _range(SIDES[2], 3, 4)
        dy = _load(dy_ptr, dy_layout, (row, o), (row < rows) & (o < stop) & (layer < LAYERS))
        dx += tl.sum(dy.to(SUM), 0, keep_dims=True)
    _store(dx_ptr, dx_layout, (row, i), mask, tl.sum(dx, 3, keep_dims=True))


@triton.jit
def _gemskit_upsample_nearest1d_backward_exact(
    dx_ptr, dy_ptr, dx_sizes: tl.tuple, dy_sizes: tl.tuple, dx_layout: _Layout, dy_layout: _Layout,
    FACTOR: tl.constexpr, SIDES: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """dx[row, i] = sum(dy[row, i * FACTOR : (i + 1) * FACTOR]), where outputs is exactly inputs
    times a power of two, so that no reader needs a search.

    One program writes a box of dx. Its readers are a box of dy, which it loads as vectors.
    """
    number = tl.program_id(0).to(INDEX)
    at, mask = _box(number, dy_sizes, (SIDES[0], SIDES[1] * FACTOR))
    dy = _load(dy_ptr, dy_layout, at, mask).to(_sum_type(dx_ptr.dtype))
    at, mask = _box(number, dx_sizes, SIDES)
    _store(dx_ptr, dx_layout, at, mask, tl.sum(dy.reshape(1, SIDES[0], SIDES[1], FACTOR), 3))


def _readers_tile(dx: _View, dy: _View) -> _Tile:
    """Each input costs two _first_reader searches. A box's rows share them, so it starts tall.

    `threads` share one input's readers.
    """
    rows, inputs = dx.sizes
    readers = _cdiv(dy.sizes[_COLS], inputs)
    if dy.nearest == _ROWS:  # dy is transposed, so a warp's lanes take neighbouring rows
        threads = _power_of_2(_cdiv(readers, 16), _WARP)  # each takes about 16 readers, 4 at a time
        groups = 4 * _WARP // threads  # of `threads` threads, in a program of 4 warps
        # Vector loads measured faster with fewer rows.
        height = _power_of_2(rows, groups // dy.alignment)
        sides = _grow((height, 1), 8 * groups, dx, dy)  # 8 sums a thread, so 32 loads
        return _Tile((*sides, threads), layers=min(readers, 4))
    # A thread for each 12 bytes of readers, or a warp's load would touch too many cache lines.
    threads = _power_of_2(_cdiv(readers * dy.itemsize, 12), _WARP)
    loads = _cdiv(readers, threads)  # that a thread makes for each of its inputs
    # (up to this many loads for each, a thread's inputs), which gives it about 32 loads in all.
    per_thread = _look_up(((2, 16), (4, 8), (math.inf, 4)), loads)
    # Layers save the loop, but measured faster only for up to 3 loads, and with threads > 1.
    layers = loads if loads <= 3 and threads > 1 else 1
    sides = _grow((_power_of_2(rows, 4), 1), 2 * _WARP * per_thread // threads, dx)
    return _Tile((*sides, threads), layers, warps=2)


def upsample_nearest1d_backward(dy: Tensor, inputs: int, ratio: float) -> _Launcher:
    dy_view = _view(dy, 2)
    rows, outputs = dy_view.sizes
    dx_view = _dense((rows, inputs), dy.itemsize)
    factor = _whole_factor(inputs, outputs, ratio)
    if factor is None or dy_view.nearest != _COLS:
        return _plan_readers(dx_view, _gathered(dy_view), ratio)
    # 8 KB of dy, more than a copy's tile, since dx is smaller and needs wide stores too.
    tile = _Tile(_grow((1, 1), 8192 // dy.itemsize // factor, dx_view))
    return _bind(
        _gemskit_upsample_nearest1d_backward_exact, _programs(dx_view.sizes, tile.sides), tile,
        reach=max(dx_view.reach, dy_view.reach), dx_sizes=_sizes(dx_view), dy_sizes=_sizes(dy_view),
        dx_layout=dx_view.layout, dy_layout=dy_view.layout, FACTOR=factor,
    )  # fmt: skip


def _plan_readers(dx: _View, dy: _View, ratio: float) -> _Launcher:
    rows, inputs = dx.sizes
    outputs = dy.sizes[_COLS]
    tile = _readers_tile(dx, dy)
    # i / ratio is off by under 2^-21 of itself, so below 2^21 outputs a search of four is enough.
    bits = (2 * (outputs >> 21) + 2).bit_length()
    slack = 2**bits  # room for float32's rounding
    # Every lane counts on from its first reader for as long as the input with the most readers.
    last_o = (inputs + tile.sides[_COLS]) / ratio + 2 * outputs
    threads = 2  # the tile's third side. It is no group of the views, and only takes lanes
    bind = functools.partial(
        _bind, _gemskit_upsample_nearest1d_backward,
        reach=max(dx.reach, dy.reach, last_o, inputs + slack * ratio),
        inputs=inputs, ratio=ratio, BITS=bits,
        dx_layout=dx._replace(order=(_COLS, _ROWS, threads)).layout,
        dy_layout=dy._replace(order=(threads, *dy.order)).layout,
    )  # fmt: skip

    # `scales` may crowd most outputs onto a few inputs, from `begin` on.
    uncrowded = int(inputs / ratio) + slack  # the outputs before the crowd
    if uncrowded <= outputs:  # all later ones read the last input
        begin = inputs - 1
        readers = outputs - uncrowded
    else:  # they run out early, so the first inputs have them all
        begin = 0
        readers = int(1 / ratio)
        uncrowded = 0
    crowded = readers > 16 * (outputs // inputs) + 64  # far more than the tile was made for

    # If so, the first launch leaves the crowd out, and a second gives its inputs a program each.
    first = bind(
        _programs(dx.sizes, tile.sides), tile, sizes=_sizes(dx, dy), begin=_ZERO,
        outputs=uncrowded if crowded else outputs,
    )  # fmt: skip
    if not crowded:
        return first
    count = min(int(outputs * ratio) + slack, inputs) - begin
    warps = _power_of_2(readers // (16 * _WARP), 32)
    tile = _Tile((1, 1, _WARP * warps), layers=16, warps=warps)
    second = bind(rows * count, tile, sizes=(rows, count), begin=begin, outputs=outputs)

    def launch(dx: Tensor, dy: Tensor) -> None:
        first(dx, dy)
        second(dx, dy)

    return launch


# ---- slice_backward ------------------------------------------------------------------------------
#
# gemskit.py keeps the step at most the axis's length plus one.

DTYPES |= {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}


@triton.jit
def _gemskit_slice_backward(
    dx_ptr, dy_ptr, sizes: tl.tuple, dx_layout: _Layout, dy_layout: _Layout, count: tl.tensor,
    start: tl.tensor, step: tl.tensor, width: tl.tensor, SIDES: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """dx[o, start + k * step + w, i] = dy[o, k * width + w, i] for k < count and w < width, and 0
    elsewhere. A slice's width is 1 unless the dims behind its axis have been merged into it.

    One program writes a box of dx, zeros included.
    """
    at, mask = _box(tl.program_id(0).to(INDEX), sizes, SIDES)
    o, a, i = at
    k, w = _divmod(a - start, step)  # unsigned, so before the start k is too large
    kept = (_unsigned(k, k) < _unsigned(count, k)) & (w < width)
    dy = _load(dy_ptr, dy_layout, (o, k * width + w, i), mask & kept)
    _store(dx_ptr, dx_layout, at, mask, dy)


def slice_backward(dy: Tensor, dim: int, length: int, start: int, step: int) -> _Launcher | None:
    dy_view = _view(dy, dim, dim + 1)
    outer, kept, inner = dy_view.sizes
    if (length - 16 * kept * step) * inner > 2**18:
        return None  # nearly all of dx is long runs of zeros, which aten's fill writes sooner

    # If the axis and the dims behind it merge into one, slice that: it pads less and aligns more.
    # With a step that costs a division for each element, and pays only for unaligned runs.
    merged = _view(dy, dim, dy.dim())
    width = 1
    if len(merged.walks[_AXIS]) == 1 and (step == 1 or dy_view.alignment == 1):
        dy_view = merged
        length *= inner
        start *= inner
        if step > 1:
            width = inner
            step *= inner

    dx_view = _dense((outer, length, dy_view.sizes[_INNER]), dy.itemsize)
    vector = math.gcd(_alignment(_AXIS, dy_view), start) if step == 1 else 1  # along the axis
    if dy_view.nearest == _AXIS:
        dy_view = dy_view._replace(alignment=vector)
    tile = _copy_tile(dx_view, dy_view)
    return _bind(
        _gemskit_slice_backward, _programs(dx_view.sizes, tile.sides), tile,
        reach=max(dx_view.reach, dy_view.reach, step), sizes=_sizes(dx_view, dy_view),
        dx_layout=dx_view.layout, dy_layout=dy_view.layout,
        count=_aligned(dy_view.sizes[_AXIS] // width, vector), start=_aligned(start, vector),
        # A constant is quicker to divide by.
        step=tl.constexpr(step) if step <= 4 and not dx_view.small else _constant_if_1(step),
        width=_constant_if_1(width),
    )  # fmt: skip


# ---- unfold_backward -----------------------------------------------------------------------------
#
# dy arrives with k last, and is viewed as (outer, window, k, inner). Element k of a window came
# from a = window * step + k. gemskit.py keeps the step at most the axis's length plus one.
#
# dx's axis is cut into hops of pitch = leap * step elements, and dx is (outer, hop, offset, inner),
# whose `sizes` the kernel gets. `length` is that of dx's axis, and `size` that of a window. The
# windows that a hop looks into are its taps. For size 5, step 2 and leap 1:
#
#     a           0 1 | 2 3 | 4 5 | 6 7 | 8
#     window 0    0 1 | 2 3 | 4   |     |       hop 2 has three taps: k = 0, 1 of window 2,
#     window 1        | 0 1 | 2 3 | 4   |       k = 2, 3 of window 1, and k = 4 of window 0
#     window 2        |     | 0 1 | 2 3 | 4
#
# A hop's offsets are neighbours in each tap, so their loads are runs. Under a long window with a
# short step, a longer leap lengthens those runs, for a few more taps.
#
# As a group of their own, hops need no division, but a box pads each to a power of two. Where that
# would waste narrow loads, the axis stays FLAT: it is all offsets, and a division finds the hop.


@triton.jit
def _gemskit_unfold_backward(
    dx_ptr, dy_ptr, sizes: tl.tuple, dx_layout: _Layout, dy_layout: _Layout, length: tl.tensor,
    windows: tl.tensor, size: tl.tensor, step: tl.tensor, leap: tl.tensor, turns: tl.tensor,
    tap_stride: tl.tensor,
    FLAT: tl.constexpr, SIDES: tl.constexpr, LAYERS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """dx[o, a, i] = sum(dy[o, window, a - window * step, i]) over the windows that cover a.

    One program writes a box of dx. In each turn it loads a tap to a layer, from each hop's last
    window back. Going back one window and on by `step` in it moves a pointer by `tap_stride`.
    """
    SUM: tl.constexpr = _sum_type(dx_ptr.dtype)
    at, _ = _box(tl.program_id(0).to(INDEX), sizes, SIDES)
    o, hop, offset, i = at
    # Each condition in a mask costs an instruction for each load, so the others become limits.
    across = (o < sizes[0]) & (i < sizes[3])
    pitch = sizes[2]
    a = hop * pitch + offset
    if FLAT:
        leaps, _rest = _divmod(a, step * leap)
    else:
        leaps = hop
    window = tl.minimum(leaps * leap + leap, windows) - 1  # the hop's last
    k = a - window * step
    last_ptr = _pointers(dy_ptr, dy_layout, (o, window, k, i))
    layer = _range(LAYERS, 0, 5).to(INDEX)
    dx = tl.zeros(SIDES, SUM)[None]
    for turn in range(turns):
        tap = turn * LAYERS + layer
        exists = (layer < LAYERS) & (tap <= window)
        limit = exists * size  # size or 0. tl.where would lose the note of its alignment
        inside = _unsigned(k + tap * step, k) < _unsigned(limit, k)  # a negative one is too large
        # The pointers are complete, so the index is 0 and the layout only orders the lanes.
        dy = _load(last_ptr + tap * tap_stride, dy_layout, (0,), across & inside).to(SUM)
        if LAYERS == 1:
            dx = dy  # a lone tap is only moved, and keeps its -0.0
        else:
            dx += tl.sum(dy, 0, keep_dims=True)
    _store(dx_ptr, dx_layout, at, across & (offset < tl.minimum(length - hop * pitch, pitch)), dx)


_OFFSET = 2  # the group of k in dy, and of a hop's offsets in dx


def _taps_tile(dx: _View, dy: _View, taps: int) -> _Tile:
    """To hide latency, a thread loads about 64 bytes at once: up to 8 taps, in whole vectors."""
    outer, _, pitch, inner = dx.sizes
    turns = _cdiv(taps, 8)
    layers = _power_of_2(taps, 8) if dy.small else _cdiv(taps, turns)  # 9 taps are 5 and 4
    elements = 4 * _WARP * max(64 // dy.itemsize // _power_of_2(layers), dy.alignment)
    if turns > 1 and dx.reach < 2048 * elements:
        # Under 2,048 boxes would not fill the GPU. So the box gets smaller than the program. For
        # once the spare threads spread over the layers, of which there may then be 64.
        elements = 64
        layers = _power_of_2(taps, 64)
    hops = 1
    if dy.nearest == _OFFSET and inner > 1 and pitch * dy.itemsize < _SECTOR:
        hops = _power_of_2(taps, 8)  # they load from the same sectors, so they go in one box
    start = _power_of_2(outer, 2), hops, 1, 1  # two rows share the work of finding their taps
    return _Tile(_grow(start, elements, dx, dy, min_side=32), layers)


def unfold_backward(dy: Tensor, dim: int, length: int, step: int) -> _Launcher:
    k_dim = max(dy.dim() - 1, 1)  # for a 0-d result, dy's one dim serves as its windows
    outer_walk, window_walk, inner_walk, k_walk = _view(dy, dim, dim + 1, k_dim).walks
    dy_view = _view_of((outer_walk, window_walk, k_walk, inner_walk), dy.itemsize)
    outer, windows, size, inner = dy_view.sizes

    leap, vector, flat = 1, 1, False
    if dy_view.nearest == _OFFSET:  # a window runs along memory
        vector = math.gcd(dy_view.alignment, step)  # since each tap begins a step further on
        dy_view = dy_view._replace(alignment=vector)
        if size >= 32:  # runs of up to 32 elements, for at most a quarter more taps
            leap = max(1, min(size // 4, 32) // step)
        much_padding = _power_of_2(leap * step) > 1.2 * (leap * step)
        flat = (vector == 1 and inner == 1) or (vector <= 2 and much_padding)

    pitch = length if flat else leap * step
    hops = _cdiv(length, pitch)
    dx_dims = [(outer, length * inner), (hops, pitch * inner), (pitch, inner), (inner, 1)]
    dx_view = _view_of([_walk([dim]) for dim in dx_dims], dy.itemsize)
    dx_view = dx_view._replace(alignment=math.gcd(dx_view.alignment, length * inner))

    taps = min(leap - 1 + _cdiv(size, step), windows)
    tile = _taps_tile(dx_view, dy_view, taps) if taps > 1 else _copy_tile(dx_view, dy_view)
    window_stride = dy.stride(dim) if windows > 1 else 0  # a dim of 1 may have any stride
    k_stride = dy.stride(-1)
    return _bind(
        _gemskit_unfold_backward, _programs(dx_view.sizes, tile.sides), tile,
        # k may begin a hop before its window does.
        reach=max(dx_view.reach, dy_view.reach) + 2 * leap * step * k_stride,
        sizes=_sizes(dx_view, dy_view), dx_layout=dx_view.layout, dy_layout=dy_view.layout,
        length=_aligned(length, _alignment(_OFFSET, dx_view)), windows=windows,
        size=_aligned(size, vector), step=_aligned(step, vector), leap=_constant_if_1(leap),
        turns=_constant_if_1(_cdiv(taps, tile.layers)), FLAT=flat,
        tap_stride=_aligned(step * k_stride - window_stride, dy_view.alignment),
    )  # fmt: skip


# ---- Views: where a tensor's elements lie --------------------------------------------------------
#
# A view cuts a tensor's dims into a few groups, and a kernel indexes each group with one number.
# An op along a dim sees (outer, axis, inner): the dims before it, that dim, and those after it. A
# group's walk lists its dims as (size, stride), innermost first, merged where they can be.
#
#     x = torch.empty(4, 6, 8, 16)[:, :5], dim = 2
#     sizes   (20, 8, 16)
#     walks   ((5, 128), (4, 768)),  ((8, 16),),  ((16, 1),)
#     layout  (128, 5, 768),         (16,),       (1,)
#     so element (o, a, i) lies at  o % 5 * 128 + o // 5 * 768  +  a * 16  +  i
#
# The group with the smallest stride, here the last, is the nearest: it runs along memory.
#
# A thread can move up to 16 bytes of neighbours as one vector, but only if the compiler knows that
# every vector is aligned and whole. A view's alignment is the most elements, 1, 2, 4 or 8, for
# which that holds: it divides the size of the dim whose stride is 1, and every other stride. A
# small view's alignment is 1, so that its shapes share their compiles, unless its rows are so long
# that few programs take them, as a sampler's are.

_OUTER, _AXIS, _INNER = 0, 1, 2  # the groups of an op along a dim
_SMALL = 2**23  # bytes up to which launching costs more than running, so kernels are kept generic
_LONG_RUN = 2**14  # elements along memory, past which even a small view is aligned

_Walk = tuple[tuple[int, int], ...]


class _View(NamedTuple):
    sizes: _Ints  # of the groups
    walks: tuple[_Walk, ...]
    order: _Ints  # the groups, nearest first
    alignment: int
    reach: int  # no index or offset is larger
    itemsize: int

    @property
    def nearest(self) -> int:
        return self.order[0]

    @property
    def small(self) -> bool:
        return self.reach * self.itemsize <= _SMALL

    @property
    def layout(self) -> _Layout:
        dims = []
        for group, walk in enumerate(self.walks):
            numbers: list[int] = []
            for size, stride in walk:
                if stride == 1:
                    numbers += [_ONE, _aligned(size, self.alignment)]
                else:
                    numbers += [_aligned(stride, self.alignment), size]
            if numbers:
                numbers.pop()  # the outermost dim's size, which takes whatever is left
            elif group == 0:  # so that a batch of 1 shares its compile with larger ones
                numbers.append(_aligned(0, self.alignment))
            else:
                numbers.append(_ZERO)
            dims.append(tuple(numbers))
        return _Layout(tuple(dims), *_lane_order(self.order))


def _view(tensor: Tensor, *cuts: int) -> _View:
    """A new group begins at each of the dims in `cuts`."""
    dims = list(zip(tensor.shape, tensor.stride(), strict=True))
    bounds = itertools.pairwise((0, *cuts, len(dims)))
    return _view_of([_walk(dims[first:stop]) for first, stop in bounds], tensor.itemsize)


def _dense(sizes: Sequence[int], itemsize: int) -> _View:
    """The view of a contiguous tensor, as every result is, with one dim in each group."""
    walks = [_walk([(size, math.prod(sizes[group + 1 :]))]) for group, size in enumerate(sizes)]
    return _view_of(walks, itemsize)


def _walk(dims: Sequence[tuple[int, int]]) -> _Walk:
    """From dims as (size, stride), outermost first."""
    walk: list[tuple[int, int]] = []
    for size, stride in reversed(dims):
        last_size, last_stride = walk[-1] if walk else (0, 0)
        if walk and stride == last_size * last_stride:  # it goes on where the last dim ends
            walk[-1] = (last_size * size, last_stride)
        elif size > 1:
            walk.append((size, stride))
    return tuple(walk)


def _view_of(walks: Sequence[_Walk], itemsize: int) -> _View:
    sizes = []
    distances = []  # from an element to its neighbour in each group
    last_offset = 0
    for walk in walks:
        elements = 1
        for size, stride in walk:
            elements *= size
            last_offset += (size - 1) * stride
        sizes.append(elements)
        first_stride = walk[0][1] if walk else 0
        distances.append(first_stride or math.inf)  # an expanded dim, or one of 1, has no neighbour
    last_first = reversed(range(len(walks)))  # so that among equals the later group is the nearer
    order = tuple(sorted(last_first, key=lambda group: distances[group]))
    reach = max(last_offset, math.prod(sizes))

    generic = reach * itemsize <= _SMALL and sizes[order[0]] <= _LONG_RUN
    alignment = 1 if generic else _widest_vector(walks, order[0], itemsize)
    return _View(tuple(sizes), tuple(walks), order, alignment, reach, itemsize)


def _widest_vector(walks: Sequence[_Walk], nearest: int, itemsize: int) -> int:
    if not walks[nearest] or walks[nearest][0][1] != 1:  # no dim has a stride of 1
        return 1
    numbers = [size if stride == 1 else stride for walk in walks for size, stride in walk]
    return math.gcd(8, _VECTOR // itemsize, *numbers)


@functools.lru_cache
def _lane_order(order: _Ints) -> tuple[_Ints, _Ints]:
    """A layout's to_lanes and from_lanes.

    Where Triton cannot see which way an array runs in memory, it deals a warp's lanes along its
    last dim first (Triton 3.6: along its first). Each cell here has the lane that holds it, in a
    box whose columns run along memory:

        left to Triton    0  1  2  3        permuted    0  2  4  6      so that neighbouring lanes
                          4  5  6  7                    1  3  5  7      load neighbouring addresses

    Permuting the dims around an access costs no instruction. Layers get lanes last.
    """
    to_lanes = (*[group + 1 for group in order], 0)  # an array's dim 0 is its layers
    if _TRITON > (3, 6):
        to_lanes = tuple(reversed(to_lanes))
    from_lanes = tuple([to_lanes.index(dim) for dim in range(len(to_lanes))])
    return _constant(to_lanes), _constant(from_lanes)


def _alignment(group: int, *views: _View) -> int:
    """The widest vector that runs along this group in any of the views."""
    return max([view.alignment if view.nearest == group else 1 for view in views])


def _sizes(*views: _View) -> _Ints:
    """The first view's sizes, for masks."""
    sizes = list(views[0].sizes)
    for view in views:
        sizes[view.nearest] = _aligned(sizes[view.nearest], _alignment(view.nearest, *views))
    batch, *others = sizes  # a batch of 1 shares its compile with larger ones
    return batch, *map(_constant_if_1, others)


# An int's class is how a note for the compiler travels with it, through any tuple, to _compile.
class _MultipleOf2(int):
    factor = 2


class _MultipleOf4(int):
    factor = 4


class _MultipleOf8(int):
    factor = 8


_MULTIPLES: dict[int, type[int]] = {1: int, 2: _MultipleOf2, 4: _MultipleOf4, 8: _MultipleOf8}


def _aligned(number: int, alignment: int) -> int:
    """The same number, with a note of the factor that it shares with `alignment`.

    Each note multiplies the compiles, so only numbers that decide an access's width get one.
    """
    return _MULTIPLES[math.gcd(number, alignment)](number)


def _constant_if_1(number: _Value) -> _Value:
    """The same number, compiled in if it is 1, which saves a division or a loop."""
    return _ONE if number == 1 else number


# ---- Tiles: what one program takes ---------------------------------------------------------------

_CACHE_LINE = 128  # bytes


def _cdiv(size: int, block: int) -> int:  # triton.cdiv costs microseconds on the host
    return -(-size // block)


def _round_up(size: int, block: int) -> int:
    return _cdiv(size, block) * block


def _power_of_2(size: int, limit: int = 2**62) -> int:
    """The smallest power of two that holds `size`, or `limit` if that is smaller. Never 0."""
    power = 1 << max(size - 1, 0).bit_length()
    return max(min(power, limit), 1)


def _look_up(table: Sequence[tuple[float, _Value]], size: int) -> _Value:
    """From rows of (limit, value), the value of the first whose limit `size` does not pass."""
    return next(value for limit, value in table if size <= limit)


def _bundle_count(view: _View, sides: _Ints) -> int:
    """How many bundles of these sides hold all the rows."""
    outer, _, inner = view.sizes
    return _cdiv(outer, sides[_OUTER]) * _cdiv(inner, sides[_INNER])


def _side(size: int, min_side: int) -> int:
    """The longest side, down to `min_side`, whose boxes overhang `size` by at most a fifth."""
    side = _power_of_2(size)
    while side > min_side and _round_up(size, side) > 1.2 * size:
        side //= 2
    return side


class _Room(NamedTuple):
    """How far a box may grow in one view."""

    itemsize: int
    order: _Ints  # the view's groups, nearest first
    longest: _Ints  # side, in that order
    enough: float  # bytes in a run, after which it yields to other views


def _grow(start: _Ints, elements: int, *views: _View, run: int = 0, min_side: int = 128) -> _Ints:
    """Sides, at least `start`, for a box of at least `elements`. The first view is the result's.

    A run is the consecutive bytes of a view that a box touches, and memory is quick in long runs.
    So this keeps doubling the side that lengthens the shortest run, until that has `run` bytes too.
    Once an input's run has 64 bytes it yields to the result's, which gains more from length. For
    4,096 half values of a (4001, 4001) result and its transposed input:

        (1, 1), (2, 1), (2, 2) ... (32, 32)     both have runs of 64 bytes
        (32, 64), (32, 128)                     so only the result's still grows

    A side stops once it covers its group, or in a large view sooner, to overhang less. But the
    nearest group's is not cut below `min_side`, since a short run costs more than a masked end.
    """
    result = views[0]
    rooms = []
    for place, view in enumerate(views):
        longest = []
        for group in view.order:
            walk = view.walks[group]
            size = walk[0][0] if len(walk) > 1 else result.sizes[group]  # a run ends with its dim
            if result.small:
                longest.append(_power_of_2(size))
            else:
                longest.append(_side(size, min_side if group == view.nearest else 1))
        enough = math.inf if place == 0 else 64
        rooms.append(_Room(view.itemsize, view.order, tuple(longest), enough))
    return _doubled(start, elements, run, tuple(rooms))


@functools.lru_cache(4096)
def _doubled(start: _Ints, elements: int, run: int, rooms: tuple[_Room, ...]) -> _Ints:
    """_grow's loop, which many shapes share."""
    sides = list(start)
    while True:
        candidates = []  # for each view whose run can grow: (it yields, its bytes, the group)
        for room in rooms:
            run_bytes = room.itemsize
            for group, longest in zip(room.order, room.longest, strict=True):
                run_bytes *= sides[group]
                if sides[group] < longest:
                    candidates.append((run_bytes >= room.enough, run_bytes, group))
                    break
        if candidates:
            _, shortest, group = min(candidates)
        else:  # no run can grow, so the first group does
            shortest, group = run, 0
        if math.prod(sides) >= elements and shortest >= run:
            return tuple(sides)
        sides[group] *= 2


# ---- More tiles: for every op but softmax --------------------------------------------------------

_ROWS, _COLS = 0, 1  # the groups of a matrix
_SECTOR = 32  # bytes, the least that memory moves


def _programs(sizes: Sequence[int], sides: Sequence[int]) -> int:
    return math.prod(map(_cdiv, sizes, sides))


def _copy_tile(result: _View, source: _View) -> _Tile:
    """For a kernel that only moves values."""
    start = (1,) * len(result.sizes)
    if result.nearest != source.nearest:  # a transpose
        # Long runs both ways need a large box. Vectors of 2-byte values can afford a larger one.
        if result.itemsize == 2 and min(result.alignment, source.alignment) >= 4:
            return _Tile(_grow(start, 16384, result, source), warps=8)
        return _Tile(_grow(start, 4096, result, source))
    in_flight = 4096 if result.alignment > 2 else 2048  # bytes, enough to hide memory's latency
    return _Tile(_grow(start, in_flight // result.itemsize, result))


# ---- Launching -----------------------------------------------------------------------------------

_INT32_REACH = 2**31 - 2**24  # the rest of int32's range is for a tile's overhang
_RAW_LAUNCH = (3, 6) <= _TRITON <= (3, 9)  # a private interface, so only where it has run

_Arguments = tuple[Any, ...]
_Starter = Callable[[_Arguments], object]

_compiled: dict[tuple[object, ...], Any] = {}  # Triton's CompiledKernels
_compiling = threading.Lock()  # Triton loads a kernel at its first use, which two threads may race


def _bind(kernel: Any, programs: int, tile: _Tile, reach: float, **arguments: Any) -> _Launcher:
    """A launcher that takes the kernel's tensors, with all its other arguments bound by name.

    A kernel that has SIDES or LAYERS gets the tile's. INDEX is the integer type that holds `reach`.
    """
    index = tl.int32 if reach < _INT32_REACH else tl.int64
    unknown = arguments.keys() - kernel.arg_names
    if unknown:
        raise TypeError(f"{kernel.fn.__name__} has no parameter {', '.join(sorted(unknown))}")
    arguments |= {"SIDES": tile.sides, "LAYERS": tile.layers, "INDEX": index}
    arguments = {name: arguments[name] for name in kernel.arg_names if name in arguments}
    if not isinstance(kernel, triton.JITFunction):  # Triton's interpreter
        return functools.partial(kernel[(programs,)], **arguments)

    values = tuple([_constant(x) if name.isupper() else x for name, x in arguments.items()])
    starters: dict[tuple[bool, ...], _Starter] = {}  # by which pointers are aligned, if not all

    def launch(*tensors: Tensor) -> None:
        pointers = tuple(map(Tensor.data_ptr, tensors))
        all_aligned = math.gcd(*pointers) % _VECTOR == 0  # quicker than a test of each
        aligned = () if all_aligned else tuple([pointer % _VECTOR == 0 for pointer in pointers])
        if aligned not in starters:
            device = tensors[0].get_device()
            dtypes = tuple([x.dtype for x in tensors])
            key = kernel.fn, tile.warps, tile.registers, device, dtypes, aligned, _form(values)
            with _compiling:
                if key not in _compiled:
                    _compiled[key] = _compile(kernel, (*tensors, *values), index, tile)
                starters[aligned] = _starter(_compiled[key], programs, device)
        starters[aligned](pointers + values)

    return launch


@functools.lru_cache(4096)
def _constant(value: object) -> Any:
    return tuple(map(tl.constexpr, value)) if isinstance(value, tuple) else tl.constexpr(value)


def _form(arguments: _Arguments) -> _Arguments:
    """What the compiler learns of each argument: a constant's value, and a number's class."""
    form = []
    for argument in arguments:
        if isinstance(argument, tl.constexpr):
            form.append(argument.value)
        elif isinstance(argument, tuple):
            form.append(_form(argument))
        else:
            form.append(type(argument))
    return tuple(form)


class _Signature:
    """A kernel's arguments as triton.compile wants them. A path leads to one through tuples."""

    def __init__(self, int_type: str, float_type: str) -> None:
        self.int_type = int_type
        self.float_type = float_type
        self.constants: dict[_Ints, object] = {}
        self.notes: dict[_Ints, object] = {}

    def type_of(self, path: _Ints, argument: Any) -> Any:
        """Also records the argument if it is a constant, or has a known factor."""
        if isinstance(argument, tuple):
            types = [self.type_of((*path, place), item) for place, item in enumerate(argument)]
            return _Layout(*types) if isinstance(argument, _Layout) else tuple(types)
        if isinstance(argument, tl.constexpr):
            self.constants[path] = argument.value
            return "constexpr"
        if isinstance(argument, Tensor):
            if argument.data_ptr() % _VECTOR == 0:
                self.notes[path] = [["tt.divisibility", _VECTOR]]
            return triton.runtime.jit.mangle_type(argument)
        if isinstance(argument, float):
            return self.float_type
        if hasattr(argument, "factor"):
            self.notes[path] = [["tt.divisibility", argument.factor]]
        return self.int_type


def _compile(kernel: Any, arguments: _Arguments, index: tl.dtype, tile: _Tile) -> Any:
    """Triton's own launch would compile anew whenever an integer became a multiple of 16, and
    would never hear of smaller factors. This tells it just what _aligned has noted."""
    result = arguments[0]
    signature = _Signature(f"i{index.int_bitwidth}", "fp64" if result.itemsize == 8 else "fp32")
    types = dict(zip(kernel.arg_names, signature.type_of((), arguments), strict=True))
    source = triton.compiler.ASTSource(kernel, types, signature.constants, signature.notes)
    options = {
        "num_warps": tile.warps,
        "maxnreg": tile.registers,
        "enable_fp_fusion": True,
        "debug": triton.knobs.runtime.debug,
        "instrumentation_mode": triton.knobs.compilation.instrumentation_mode,
        "sanitize_overflow": False,  # a masked lane's index may wrap, which is no fault
    }
    with _without_deprecations():
        return triton.compile(source, options=options)


@contextlib.contextmanager
def _without_deprecations() -> Iterator[None]:
    """On Python 3.13, Triton 3.6 warns of its own tl.sum. warnings.catch_warnings would also make
    the program's once-only warnings show again."""
    filters = cast(list[object], warnings.filters)
    entry = ("ignore", None, DeprecationWarning, None, 0)
    filters.insert(0, entry)
    try:
        yield
    finally:
        filters.remove(entry)


def _starter(compiled: Any, programs: int, device: int) -> _Starter:
    """A function that starts a compiled kernel on the current stream.

    Calling Triton's C launcher directly saves a third of a small call's time.
    """
    public = compiled[programs, 1, 1]  # this also loads the kernel, even after an interrupt
    # A profiler's or a sanitizer's kernel needs scratch memory, which only `public` allocates.
    instrumented = compiled.metadata.instrumentation_mode or compiled.metadata.profile_scratch_size
    if instrumented or not _RAW_LAUNCH:
        return lambda arguments: public(*arguments)

    launcher = compiled.run
    current_stream = torch._C._cuda_getCurrentRawStream
    knobs = triton.knobs.runtime
    kernel = (compiled.function, False, False)  # neither a cooperative nor a dependent launch
    scratch = (None, None)
    metadata = (compiled.packed_metadata, None, None, None)  # and nothing for hooks
    spread = _TRITON == (3, 6)  # which takes the kernel's arguments one by one
    fixed: _Arguments
    if spread:
        fixed = (*kernel, *scratch, *metadata)
    else:
        fixed = (*kernel, *metadata, *scratch, launcher.arg_annotations, launcher.kernel_signature)

    def start(arguments: _Arguments) -> None:
        # A hook is a chain of calls, or any function that a profiler has put in its place.
        enter, leave = knobs.launch_enter_hook, knobs.launch_exit_hook
        if getattr(enter, "calls", True) or getattr(leave, "calls", True):
            public(*arguments)
        elif spread:
            launcher.launch(programs, 1, 1, current_stream(device), *fixed, *arguments)
        else:
            launcher.launch(programs, 1, 1, current_stream(device), *fixed, arguments)

    return start


@triton.jit
def _gemskit_trial(x_ptr, sizes: tl.tuple):
    """x[:2] += 1, with what the real kernels need of Triton: a tuple, a loop and a cache policy."""
    for i in range(sizes[0]):
        tl.store(x_ptr + i, tl.load(x_ptr + i, eviction_policy=_DROP) + 1)


def trial(x: Tensor) -> None:
    """Raises if this file cannot run on x's device."""
    global _RAW_LAUNCH
    if x.is_cuda:
        major, minor = torch.cuda.get_device_capability(x.device)
        if major < 7:
            raise RuntimeError(f"this GPU is sm_{major}{minor}, and they need sm_70 or later")
    try:
        _bind(_gemskit_trial, 1, _Tile(()), reach=1, sizes=(2, _ONE))(x)
    except (AttributeError, TypeError):
        if not _RAW_LAUNCH:
            raise
        _RAW_LAUNCH = False  # a fork of Triton, with a listed version and a launcher of its own
        trial(x)
