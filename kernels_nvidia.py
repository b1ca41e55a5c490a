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

x is an op's input, y its result, and dx and dy their gradients. `sizes` are the result's (in addmv,
mat's), and a tl.tensor parameter is a scalar. Parameters in capitals are compiled in, as is any
that a planner gives as a tl.constexpr, such as _ONE.

First comes what a kernel's body needs. Then each op has a section, with its kernels, the rule for
their tile, and a planner named as the op. Delete a section, and aten serves what it did. Last comes
what the planners share: views, tiles and launching. Nothing is autotuned: a rule's comments give
its trade-off, and its numbers come from timings on an H100 and an H200.

gemskit.py calls a planner once for each combination of device, shapes, strides, dtypes and options.
The arguments are valid, no tensor is empty, no step is over its axis's length plus one, and a ratio
lies between 0.5 / outputs and 2 * inputs. The planner returns `launch(out, *inputs)`, which fills
the contiguous `out`, or None to leave the call to aten.
"""

from __future__ import annotations

import functools
import itertools
import math
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_TRITON = tuple(map(int, triton.__version__.split(".")[:2]))
if _TRITON < (3, 6):
    raise RuntimeError(f"Triton {triton.__version__} is too old. Install 3.6 or later")

VERSION = "0.3.0"  # gemskit.py takes no other than its own
DTYPES = {
    torch.float16, torch.bfloat16, torch.float32, torch.float64,
    # These reach only the kernels that move values.
    torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64,
}  # fmt: skip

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

_ZERO, _ONE = tl.constexpr(0), tl.constexpr(1)
_KEEP, _DROP = tl.constexpr("evict_last"), tl.constexpr("evict_first")


class _Layout(NamedTuple):
    """Where a tensor's elements lie. The section on views has an example."""

    strides: tuple  # for each group its dims' (stride, size, stride ... stride), from the last
    to_lanes: tuple  # a permutation of an array's dims that makes a warp's lanes follow memory,
    from_lanes: tuple  # and its inverse


@triton.constexpr_function
def _dims_besides(dim: int, rank: int) -> tuple:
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
    at, mask = (), True  # type: tuple, Any
    for group in tl.static_range(len(sizes) - 1, -1, -1):
        block = number
        if group:  # the first group takes all that is left
            number, block = _divmod(number, tl.cdiv(sizes[group], SIDES[group]))
        index = block * SIDES[group] + _range(SIDES[group], group + 1, len(sizes) + 1)
        at, mask = (index,) + at, mask & (index < sizes[group])  # noqa: RUF005
    return at, mask


@triton.jit
def _pointers(ptr, layout: _Layout, at: tl.tuple):
    """To the elements `at` one index for each of a view's first groups."""
    for group in tl.static_range(len(at)):
        strides, index = layout.strides[group], at[group]
        for place in tl.static_range(0, len(strides) - 1, 2):  # a stride, then its size
            ptr += index % strides[place + 1] * strides[place]
            index //= strides[place + 1]
        ptr += index * strides[len(strides) - 1]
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
    pointers, mask = _pointers(ptr, layout, at), mask.permute(layout.to_lanes)
    values = tl.load(pointers.permute(layout.to_lanes), mask, OTHER, eviction_policy=CACHE)
    return values.permute(layout.from_lanes)


@triton.jit
def _store(ptr, layout: _Layout, at: tl.tuple, mask: tl.tensor, values: tl.tensor, CACHE=None):
    pointers, mask = _pointers(ptr, layout, at), mask.permute(layout.to_lanes)
    values = _convert(values, ptr.dtype.element_ty).permute(layout.to_lanes)
    tl.store(pointers.permute(layout.to_lanes), values, mask, eviction_policy=CACHE)


# ---- softmax -------------------------------------------------------------------------------------
#
# softmax, log_softmax (LOG) and their gradients. Tensors are (outer, axis, inner), and a row is the
# elements along the axis. Each formula needs a total over the row before it can write anything:
#
#                 y                          total                  dx                  total
#     softmax     exp(x - top) / total       sum(exp(x - top))      y * (dy - total)    sum(dy * y)
#     LOG         (x - top) - log(total)     the same               dy - exp(y) * total sum(dy)
#
# where top = max(x). The rows in one box are a bundle. A bundle that fits in one program's
# registers is resident. Any other is split, which is the next section.

_RESIDENT = 16384  # float32 values: dy and y both fit in registers, and a transpose in 64 KB
_LOG2_E, _INF = tl.constexpr(math.log2(math.e)), tl.constexpr(math.inf)


@triton.jit
def _gemskit_softmax_resident(
    y_ptr, x_ptr, sizes: tl.tuple, y_layout: _Layout, x_layout: _Layout, LOG: tl.constexpr,
    EXACT: tl.constexpr, SIDES: tl.constexpr, LAYERS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """y = exp(x - top) / total, or its LOG. One program holds a bundle of whole rows."""
    at, mask = _whole_rows(sizes, SIDES, LAYERS, INDEX)
    x = _convert(_load(x_ptr, x_layout, at, mask, -_INF), _sum_type(y_ptr.dtype, x_ptr.dtype))
    top = _top(x, EXACT)
    # The layers past LAYERS hold exp(-inf). Given plain zeros, the compiler drops their work.
    terms = tl.where(_range(LAYERS, 0, 4) < LAYERS, _terms(x - top, y_ptr), 0.0)
    total = _steps(terms) * 2**-34 if EXACT else _row_sum(terms) * 2**-8
    _store(y_ptr, y_layout, at, mask, _y(x, top, total, y_ptr, LOG))


@triton.jit
def _gemskit_softmax_backward_resident(
    dx_ptr, dy_ptr, y_ptr, sizes: tl.tuple, dx_layout: _Layout, dy_layout: _Layout,
    y_layout: _Layout,
    LOG: tl.constexpr, SIDES: tl.constexpr, LAYERS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """dx = y * (dy - total), or LOG's formula. One program holds a bundle of whole rows."""
    SUM: tl.constexpr = _sum_type(dx_ptr.dtype, y_ptr.dtype)
    at, mask = _whole_rows(sizes, SIDES, LAYERS, INDEX)
    dy = _convert(_load(dy_ptr, dy_layout, at, mask), SUM)
    y = _convert(_load(y_ptr, y_layout, at, mask), SUM)
    total = _row_sum(dy if LOG else dy * y)
    _store(dx_ptr, dx_layout, at, mask, _dx(dy, y, total, LOG))


@triton.jit
def _rows(bundle: tl.tensor, sizes: tl.tuple, SIDES: tl.constexpr):
    """The outer and inner indices of a bundle's rows, and their mask."""
    at, mask = _box(bundle, (sizes[0], 1, sizes[2]), (SIDES[0], 1, SIDES[2]))
    return at[0], at[2], mask


@triton.jit
def _whole_rows(sizes: tl.tuple, SIDES: tl.constexpr, LAYERS: tl.constexpr, INDEX: tl.constexpr):
    """This program's rows, end to end. The compiler drops the work on layers past LAYERS."""
    o, i, mask = _rows(tl.program_id(0).to(INDEX), sizes, SIDES)
    layer = _range(LAYERS, 0, 4)
    a = (layer * SIDES[1] + _range(SIDES[1], 2, 4)).to(INDEX)
    # `layer` runs to a power of two, and a row fills over half of those layers, so the first half
    # needs no comparison. That saves registers from 16 layers on. With fewer it measured no faster,
    # so there the half rounds down to 0.
    inside = (layer < layer.numel // 16 * 8) | (a < sizes[1])
    return (o, a, i), mask & (layer < LAYERS) & inside


@triton.jit
def _row_sum(values: tl.tensor):
    return tl.sum(tl.sum(values, 0, keep_dims=True), 2, keep_dims=True)


@triton.jit
def _top(x: tl.tensor, EXACT: tl.constexpr):
    """max(x) along each row. tl.max drops a NaN, and so would an EXACT total, so it becomes inf."""
    if EXACT:
        # A GPU's minimum does that in one instruction, and the compiler then drops the second line.
        # It is for Triton 3.6's interpreter, whose minimum keeps a NaN.
        x = tl.minimum(x, _INF)
        x = tl.where(x == x, x, _INF)
    return tl.max(tl.max(x, 0, keep_dims=True), 2, keep_dims=True)


@triton.jit
def _terms(values: tl.tensor, y_ptr):
    """256 * exp(values). exp2 is quicker than exp, but flushes to 0 below 2^-126. A half result can
    afford that, since the factor lifts bfloat16's smallest value, 2^-133, above it."""
    if y_ptr.dtype.element_ty.primitive_bitwidth == 16:
        return tl.exp2(values * _LOG2_E + 8)
    else:
        return tl.exp(values) * 256


@triton.jit
def _steps(terms: tl.tensor):
    """sum(terms) along each row, as an int64 count of 2^-26, for up to 2^14 terms from 0 to 256.

    A float sum's last bits depend on its order, and so on the tile, the batch and the padding. This
    EXACT one rounds each term and adds integers, so a row has the same bits wherever it stands.
    Converting to int64 is slow, so float adds do the rounding: the bits of a float32 count steps of
    2^-8 from 32768 (0x47000000), and of 2^-26 around 3/16 (0x3E400000).
    """
    coarse = terms + 32768
    fine = terms + (32768.1875 - coarse)  # 3/16, plus what `coarse` has rounded off
    steps = tl.join(
        coarse.to(tl.int32, bitcast=True) - 0x47000000, fine.to(tl.int32, bitcast=True) - 0x3E400000
    )
    coarse, fine = _row_sum(steps).split()  # summed together, so that threads meet only once
    return (coarse.to(tl.int64) << 18) + fine


@triton.jit
def _y(x: tl.tensor, top: tl.tensor, total: tl.tensor, y_ptr, LOG: tl.constexpr):
    total += top - top  # as in aten, the whole row is NaN unless its top is finite
    return (x - top) - tl.log(total) if LOG else _terms(x - top, y_ptr) * (2**-8 / total)


@triton.jit
def _dx(dy: tl.tensor, y: tl.tensor, total: tl.tensor, LOG: tl.constexpr):
    return dy - tl.exp(y) * total if LOG else y * (dy - total)


def _thread_share(views: list[_View], length: int) -> tuple[int, int]:
    """The elements that one thread holds, and the side of one layer, for rows padded to `length`.

    Summing across threads takes shuffles. So a thread should hold much of each of its rows, in many
    short layers. But memory wants long runs, which need few long layers.
    """
    result, itemsize = views[0], views[1].itemsize
    vector = max([view.alignment for view in views])  # the elements in one load
    if all(view.order[0] == 1 for view in views):  # rows run along memory
        elements = min(8 * vector, 32 // itemsize)  # 8 loads or 32 bytes hide memory's latency
        # Up to 32 elements, if that keeps a row within one warp of 32 lanes.
        elements = max(elements, min(length // 32, 32))
        # With a vector from each layer, a thread has 16 bytes of one row.
        layers = _cdiv(16, vector * itemsize)
        # A layer is no longer than a vector for each of a row's threads, so that a thread's layers
        # lie in one row. It has at least 4 elements, or a warp's loads would be scattered. But a
        # forward (two views) on rows of up to 8 gains more from fewer threads to a row.
        threads, least = max(length // elements, 32), 2 if length <= 8 and len(views) == 2 else 4
        return elements, max(min(length // layers, threads * vector), least, vector)
    # Rows lie side by side, and a thread takes `vector` of them: whole, within 16 to 64 registers.
    elements = min(max(length * vector, 16), 64)
    # A thread gets one element of a row from each layer. But layers would cut up the runs of a
    # result whose rows do run along memory.
    layers = 1 if result.order[0] == 1 else min(elements // vector, 16)
    return elements, max(length // layers, _cdiv(16, _fit(result.sizes[2])))  # runs of 16 or more


def _resident_tile(views: list[_View]) -> _Tile | None:
    """None if no bundle fits in one program, even with runs of only 16 elements. In large tensors:

    float16 rows of 161, dense                     sides (4, 32, 1), 6 layers, 4 warps
    float32 rows of 19, 1,024 of them side by side     (1, 2, 256), 10 layers, 4 warps
    """
    result, itemsize = views[0], views[1].itemsize
    length, padded = result.sizes[1], _fit(result.sizes[1])
    per_thread, side = _thread_share(views, padded)

    # The bundle has work for 4 warps and runs of a cache line, or the longest runs that fit.
    capacity = _RESIDENT // 2 if 8 in (result.itemsize, itemsize) else _RESIDENT
    run = 128  # bytes
    while True:
        outer, _, inner = _grow((1, padded, 1), min(128 * per_thread, capacity), *views, run=run)
        if outer * padded * inner <= capacity:
            break
        if (run := run // 2) < 16 * itemsize:
            return None

    side = min(side, padded)
    layers = _cdiv(padded if result.small else length, side)  # those of only padding are dropped
    # Each count is another compile, and a backward's spare layers cost it little. Rounding up must
    # not pass a power of two, or _whole_rows would leave the row's end unmasked.
    if layers > 4:
        layers += -layers % (4 if layers > 12 or (len(views) > 2 and inner == 1) else 2)
    warps = _fit(outer * padded * inner // (32 * per_thread), 16)
    return _Tile((outer, side, inner), layers, warps)


def _plan_rows(
    kernel: Any, device: torch.device, arguments: dict, **named: _View
) -> Callable | None:
    """Plan either direction, from its resident kernel, any `arguments` of that kernel, and its
    views by name, the result's first."""
    for name, view in named.items():
        if view.order[0] != 1 and view.alignment > 4:  # or each thread would reduce 8 rows
            named[name] = view._replace(alignment=4)
    views = list(named.values())
    arguments |= {f"{name}_layout": view.layout for name, view in named.items()}
    arguments |= {"reach": max([view.reach for view in views]), "sizes": _sizes(*views)}
    # The forward has stable bits if the axis is x's nearest group and nothing lies behind it. That
    # would slow other layouts, and float64 needs more than 34 binary places.
    along_memory = views[1].order[0] == 1 and views[0].sizes[2] == 1
    arguments["EXACT"] = along_memory and max(views[0].itemsize, views[1].itemsize) < 8
    if tile := _resident_tile(views):
        return _bind(kernel, _programs(views[0].sizes[::2], tile.sides[::2]), tile, **arguments)
    return _plan_split(views, device, arguments) if "_plan_split" in globals() else None


def softmax(x: Tensor, dim: int, dtype: torch.dtype, log: bool = False) -> Callable | None:
    x_view = _view(x, dim, dim + 1)
    y_view = _dense(x_view.sizes, dtype.itemsize)
    return _plan_rows(_gemskit_softmax_resident, x.device, {"LOG": log}, y=y_view, x=x_view)


def softmax_backward(
    dy: Tensor, y: Tensor, dim: int, dtype: torch.dtype, log: bool = False
) -> Callable | None:
    y_view = _view(y, dim, dim + 1)
    return _plan_rows(
        _gemskit_softmax_backward_resident, y.device, {"LOG": log},
        dx=_dense(y_view.sizes, dtype.itemsize), dy=_view(dy, dim, dim + 1), y=y_view,
    )  # fmt: skip


log_softmax = functools.partial(softmax, log=True)
log_softmax_backward = functools.partial(softmax_backward, log=True)

# ---- long rows: softmax of a bundle that no one program can hold ---------------------------------
#
# This section needs the one above. Without it aten serves these rows: in the last dim, those of
# over 16,384 elements, or 8,192 in float64.
#
# A split bundle is cut along its rows into `parts`, each of `tiles` tiles. One program scans its
# part for the part's totals, posts them on the board, waits for the other parts', and writes its
# part, which it finds in cache unless the bundle is huge. The board is scratch memory, (bundle,
# part, outer, word, inner). Its words are the bits of a part's top and total, or backward of its
# total alone, and -1 marks an empty slot:
#
#     part 0    top 3.0   total 41.7     posted
#     part 1        -1          -1       still scanning, so parts 0 and 2 wait
#     part 2    top 2.5   total 52.3     posted
#
# Dense rows that are not aligned still get vectors, by PEEL, except in float64. It cuts each tile
# into an aligned body and up to 14 elements on its edges. For a tile from offset 19 to 37:
#
#     offset    16 17 18 | 19 20 21 22 23 | 24 ... 31 | 32 33 34 35 36 37 | 38
#                        |      edge      |   body    |       edge        |
#
# A row along memory is a bundle by itself. Forward, its bits depend on no other row, because on
# one model of GPU only its length and dtype decide how it is cut, and the pieces merge exactly. But
# where a peeled body starts does depend on the rows before it. So if the length is ODD, meaning no
# multiple of 8, each tile is summed exactly too, whether or not it is peeled. That may cost the
# total 2^-23 of itself for each tile in a part, which shows only in rows of millions.

_CACHED = 2**20  # elements of a bundle, past which the parts in flight no longer fit in cache
_PATIENCE = 64  # polls for each tile of a part: in all, several times as long as a program runs


@triton.jit
def _gemskit_softmax_split(
    y_ptr, board, x_ptr, sizes: tl.tuple, y_layout: _Layout, x_layout: _Layout,
    parts: tl.tensor, tiles: tl.tensor, patience: tl.tensor, units: tl.tensor,
    LOG: tl.constexpr, EXACT: tl.constexpr, ODD: tl.constexpr, PEEL: tl.constexpr,
    PARTS: tl.constexpr, SIDES: tl.constexpr, LAYERS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """y = exp(x - top) / total, or its LOG. One program takes one part of a bundle of rows."""
    SUM: tl.constexpr = _sum_type(y_ptr.dtype, x_ptr.dtype)
    bundle, mine = _divmod(tl.program_id(0).to(INDEX), parts)
    is_top = _range(2, 2, 4) == 0  # of a part's two words
    bits = tl.zeros((PARTS, SIDES[0], 2, SIDES[2]), board.dtype.element_ty)
    part = mine.to(tl.int32)
    while part < PARTS:  # once, unless a part is late
        # A top and a total for each place in the box, so that threads meet only after the loop.
        tops = tl.full((1, 1, 1) if ODD else SIDES, -_INF, SUM)[None]
        totals = tl.zeros_like(tops)
        for tile in range(part * tiles, part * tiles + tiles):
            at, mask, edges, on_edge = _along(bundle, tile, sizes, PEEL, SIDES, LAYERS)
            x, old_tops = _convert(_load(x_ptr, x_layout, at, mask, -_INF, _KEEP), SUM), tops
            if ODD:  # one top, and as a scalar, or Triton would lay out the edges like the body
                x_edges = tl.load(x_ptr + edges, on_edge, -_INF).to(SUM)[None, None, None]
                tops = tl.maximum(tops, tl.maximum(_top(x, EXACT), tl.max(_top(x_edges, EXACT))))
                steps = tl.sum(_steps(_exp_below(x_edges, tl.max(tops)) * 256))
                added = (steps + _steps(_exp_below(x, tops) * 256)) * 2**-34
            else:
                tops = tl.maximum(tops, tl.max(x, 0, keep_dims=True))
                added = tl.sum(_exp_below(x, tops), 0, keep_dims=True)
            # Left to itself, the compiler might fuse this in one compile and not in another.
            totals = tl.fma(totals, _exp_below(old_tops, tops), added)
        words = tl.where(is_top, *_merge(tops, totals, units, EXACT))
        bits, part = _exchange(board, bits, bundle, part, words, parts, patience, PARTS)

    words = bits.to(SUM, bitcast=True)  # layers past the last part hold zeros
    tops = tl.max(tl.where(is_top & (_range(PARTS, 0, 4) < parts), words, -_INF), 2, keep_dims=True)
    totals = tl.sum(tl.where(is_top, 0.0, words), 2, keep_dims=True)
    for back in range(tiles):  # backwards: the last tile scanned is the likeliest to be in cache
        tile = mine * tiles + tiles - 1 - back
        at, mask, edges, on_edge = _along(bundle, tile, sizes, PEEL, SIDES, LAYERS)
        x = _convert(_load(x_ptr, x_layout, at, mask, 0, _DROP), SUM)
        top, total = _merge(tops, totals, units, EXACT)  # here, it overlaps a lone tile's load
        if PEEL:  # with the top and the total as scalars, as in the scan
            x_edges = tl.load(x_ptr + edges, on_edge).to(SUM)
            tl.store(y_ptr + edges, _y(x_edges, tl.max(top), tl.sum(total), y_ptr, LOG), on_edge)
        _store(y_ptr, y_layout, at, mask, _y(x, top, total, y_ptr, LOG), _DROP)


@triton.jit
def _gemskit_softmax_backward_split(
    dx_ptr, board, dy_ptr, y_ptr, sizes: tl.tuple, dx_layout: _Layout, dy_layout: _Layout,
    y_layout: _Layout, parts: tl.tensor, tiles: tl.tensor, patience: tl.tensor,
    LOG: tl.constexpr, PEEL: tl.constexpr, PARTS: tl.constexpr, SIDES: tl.constexpr,
    LAYERS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """dx = y * (dy - total), or LOG's formula. One program takes one part of a bundle of rows."""
    SUM: tl.constexpr = _sum_type(dx_ptr.dtype, y_ptr.dtype)
    bundle, mine = _divmod(tl.program_id(0).to(INDEX), parts)
    bits = tl.zeros((PARTS, SIDES[0], 1, SIDES[2]), board.dtype.element_ty)
    part = mine.to(tl.int32)
    while part < PARTS:  # once, unless a part is late
        totals = tl.zeros(SIDES, SUM)[None]
        for turn in range(tiles):  # counting from 0 measured faster here, but not in the forward
            tile = part * tiles + turn
            at, mask, edges, on_edge = _along(bundle, tile, sizes, PEEL, SIDES, LAYERS)
            terms = _convert(_load(dy_ptr, dy_layout, at, mask, 0, _KEEP), SUM)
            if not LOG:
                terms *= _convert(_load(y_ptr, y_layout, at, mask, 0, _KEEP), SUM)
            if PEEL:  # each place takes an equal share of the edges' sum
                weights = 1 if LOG else tl.load(y_ptr + edges, on_edge, 0)
                totals += tl.sum(tl.load(dy_ptr + edges, on_edge, 0).to(SUM) * weights) / SIDES[1]
            totals += tl.sum(terms, 0, keep_dims=True)
        bits, part = _exchange(board, bits, bundle, part, _row_sum(totals), parts, patience, PARTS)

    total = _row_sum(bits.to(SUM, bitcast=True))
    for back in range(tiles):
        tile = mine * tiles + tiles - 1 - back
        at, mask, edges, on_edge = _along(bundle, tile, sizes, PEEL, SIDES, LAYERS)
        dy = _convert(_load(dy_ptr, dy_layout, at, mask, 0, _DROP), SUM)
        y = _convert(_load(y_ptr, y_layout, at, mask, 0, _DROP), SUM)
        if PEEL:
            dy_edges = tl.load(dy_ptr + edges, on_edge).to(SUM)
            y_edges = tl.load(y_ptr + edges, on_edge).to(SUM)
            tl.store(dx_ptr + edges, _dx(dy_edges, y_edges, tl.sum(total), LOG), on_edge)
        _store(dx_ptr, dx_layout, at, mask, _dx(dy, y, total, LOG), _DROP)


@triton.jit
def _along(
    bundle: tl.tensor, tile: tl.tensor, sizes: tl.tuple,
    PEEL: tl.constexpr, SIDES: tl.constexpr, LAYERS: tl.constexpr,
):  # fmt: skip
    """The indices and the mask of a bundle's tile number `tile`, counted along its rows, and the
    offsets and the mask of its edges."""
    # Compared apart, a layer's start and a place in it need no register for each element.
    first, place = _range(LAYERS, 0, 4) * SIDES[1], _range(SIDES[1], 2, 4)
    begin = tile * LAYERS * SIDES[1]
    edges = tl.arange(0, 16)
    if PEEL:  # which indexes all the rows as one
        begin += bundle * sizes[1]
        end = tl.minimum(begin + LAYERS * SIDES[1], (bundle + 1) * sizes[1])
        start = (begin + 7) >> 3 << 3  # the shifts tell the compiler that 8 divides it
        body = tl.maximum(end - start, 0) >> 3 << 3
        edges += begin
        edges = tl.where(edges < start, edges, edges + body)
        return (0, start + first + place), place < body - first, edges, edges < end
    else:
        o, i, mask = _rows(bundle, sizes, SIDES)
        first += begin
        return (o, first + place, i), mask & (place < sizes[1] - first), edges, False


@triton.jit
def _merge(tops: tl.tensor, totals: tl.tensor, units: tl.tensor, EXACT: tl.constexpr):
    """A row's top and total, from those of its pieces. An EXACT sum counts in int64, with `units`
    to 1. That is a power of two, or a total of 1 could come back as less, and give a p over 1."""
    top = _top(tops + totals * 0, EXACT)  # a NaN in the row shows only in its piece's total
    totals *= _exp_below(tops, top)
    if EXACT:
        return top, _row_sum((totals * units).to(tl.int64)).to(tl.float32) / units
    else:
        return top, _row_sum(totals)


@triton.jit
def _exp_below(values: tl.tensor, top: tl.tensor):
    """exp(values - top), but 0 and not NaN where both are -inf."""
    return tl.exp2((values - tl.where(top == -_INF, 0.0, top)) * _LOG2_E)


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
    each = _range(PARTS, 0, 4)
    slots += each * words.numel
    late = 0
    while (late < PARTS) & (patience >= 0):
        bits = tl.load(slots, each < parts, 0, volatile=True)
        late = tl.min(tl.where(bits == -1, each, PARTS))
        patience -= 1
    return bits, late


def _multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return 132  # the interpreter plans as an H100 does
    return torch.cuda.get_device_properties(device).multi_processor_count


def _bundle(views: list[_View], elements: int) -> tuple[int, int, int]:
    """The sides of the smallest box with runs of `elements`, in the fewest rows that do."""
    run = elements * views[1].itemsize
    outer, _, inner = _grow((1, _fit(views[0].sizes[1]), 1), 1, *views, run=run)
    return outer, _grow((outer, 1, inner), 1, *views, run=run)[1], inner


def _split_tile(views: list[_View], multiprocessors: int) -> tuple[_Tile, int]:
    """The tile, and how many of them make a part.

    `part_bytes` is the input that a part aims for: 1 asks for the most parts, 2^62 for the fewest.
    `run` counts elements.

    bfloat16 rows of 128,256, dense                   sides (1, 1024, 1), 8 layers, 1 tile a part
    float32 rows of 8,192, 4,096 of them side by side         (1, 32, 32), 8 layers, 2 tiles a part
    """
    result, *inputs = views
    length, itemsize = result.sizes[1], inputs[0].itemsize
    read = itemsize * len(inputs)  # bytes for each element, which is 2 only in a half forward
    vector = max([view.alignment for view in views])
    registers = None
    rows = math.prod(_bundle(views, 32)[::2])
    if rows == 1:
        # Programs wait on memory and on each other, so the more that fit the better. But 64
        # registers would spill in an unaligned half forward, and when widening to float64.
        if result.itemsize < 8:
            registers = 80 if read == 2 and vector < 8 else 64
        warps = min(max(read, 2 if length % 8 else 4), 8)  # an ODD half row gains from fewer
        # Its board is cheap, so parts are as short as can be, to stay in cache. The tile is that of
        # an aligned row, so that alignment does not move the cuts.
        run, part_bytes, vector = 32, 1, 16 // itemsize
    elif rows * length <= _CACHED:  # a board with slots for many rows needs more work to pay for it
        run, warps, part_bytes = 32, 8, 2**16
    else:  # it will be read twice anyway, so one wave of large programs streams it in long runs
        run, warps, part_bytes = 128, 16, 2**62

    # Shorten the runs while a bundle has too many rows, or too few programs would fill the GPU.
    while True:
        outer, side, inner = _bundle(views, run)
        rows, bundles = outer * inner, _programs(result.sizes[::2], (outer, inner))
        # Parts wait for each other, so all should run at once. A thread polls at most 16 slots,
        # and a row has two for each part forward and one backward.
        most_parts = max(1, min(multiprocessors, 8 * 32 * warps * len(inputs) // rows))
        if run == 4 or (rows <= 256 and bundles * most_parts > 0.75 * multiprocessors):
            break
        run //= 2
    parts = _cdiv(rows * length * read, part_bytes)
    parts = min(max(parts, multiprocessors // bundles), most_parts)

    # A thread takes 128 bytes of input. With several rows it takes at most 32 elements, to leave
    # registers for their totals. `span` is the tile's length along each row.
    span = 32 * warps * min(128 // read, 64 if rows == 1 else 32) // rows
    # Along the rows, a box needs only a run, and a vector for each thread. The rest is layers.
    side = min(max(side, 32 * warps * vector // rows), span)
    return _Tile((outer, side, inner), span // side, warps, registers), _cdiv(length, span * parts)


def _plan_split(views: list[_View], device: torch.device, arguments: dict) -> Callable:
    result, *inputs = views
    outer, length, inner = result.sizes
    kernel = _gemskit_softmax_split if len(inputs) == 1 else _gemskit_softmax_backward_split
    odd = arguments["EXACT"] and length % 8 > 0
    peel = odd and all(view.walks == result.walks for view in inputs)
    tile, tiles = _split_tile(views, _multiprocessors(device))
    parts = _cdiv(length, tiles * tile.layers * tile.sides[1])
    programs = parts * _programs((outer, inner), tile.sides[::2])
    slots = math.prod(tile.sides[::2]) * 2 // len(inputs)  # a row has two forward, one backward
    # No two of a program's threads may poll one slot, or they could disagree on which part is late.
    polled = max(_fit(parts), 32 * tile.warps // slots)
    launch = _bind(
        kernel, programs, tile, **arguments, parts=parts, tiles=_one_known(tiles),
        patience=_PATIENCE * tiles, ODD=odd, PEEL=peel, PARTS=polled,
        units=2.0**62 / _fit(length),  # no total exceeds the length
    )  # fmt: skip
    word = torch.int64 if 8 in (result.itemsize, inputs[0].itemsize) else torch.int32
    return lambda out, *xs: launch(out, out.new_full([programs * slots], -1, dtype=word), *xs)


# ---- addmv ---------------------------------------------------------------------------------------
#
# mat is (rows, cols), and a program walks a block of rows along the columns, tile after tile.
#
# A thread takes 32 elements if it loads vectors of 4 or more, or peels. Narrower loads take more
# registers for the same bytes in flight, so it then takes 16. Layers share one array of sums.
#
# Many long rows that are not known to be aligned still get vectors, since rows 8 apart are
# misaligned alike. With PEEL a block is every eighth row. Each has the same head of up to 7
# elements, then a body that is loaded as vectors, then a tail. For rows of 19 that start aligned:
#
#     rows 0, 8, 16 ...     head 0    body 16    tail 3
#     rows 1, 9, 17 ...     head 5    body 8     tail 6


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
    stride = mat_layout.strides[0][0]
    if PEEL:
        row = (block // 8 * SIDES[0] + _range(SIDES[0], 1, 3)) * 8 + block % 8
        # mat itself may begin anywhere, so count from `lead` elements before it, which is aligned.
        address = mat_ptr.to(tl.int64)
        origin = tl.multiple_of((address >> 4 << 4).to(mat_ptr.dtype), 16)
        lead = (address % 16 * 8 // mat_ptr.dtype.element_ty.primitive_bitwidth).to(tl.int32)
        head = (-(lead + block % 8 * stride)) & 7  # elements up to the next multiple of 8
        body = (cols - head) >> 3 << 3  # a multiple of 8, in a form that tells the compiler so

        edge = _range(16, 2, 3)  # the head and the tail, which count with the first part
        edge = tl.where(edge < head, edge, edge + body)
        on_edge = edge < tl.where(part == 0, cols, 0)
        mat_edges = _load(mat_ptr, mat_layout, (row, edge), (row < rows) & on_edge).to(SUM)
        vec_edges = tl.load(vec_ptr + edge * vec_stride, on_edge, 0).to(SUM)

        row_ptr, cols = origin + ((lead + row * stride + 7) >> 3 << 3), body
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
    elements = 128 * (32 if vectors else 16)
    most_layers = 4
    if mat.order[0] == 0:  # stored by columns: a cache line of each, or more if `cols` is small
        height = _fit(rows, max(128 // mat.itemsize, elements // _fit(cols)))
        width = _fit(cols, elements // height)
    else:
        # Capped, so that several rows share each load of vec, if there are several.
        width = _fit(cols, max(1024, elements // _fit(rows)))
        height = elements // width
        if vectors and width < 256:
            most_layers = 2  # more would shorten the runs
    layers = _fit(width // 2, most_layers)
    return _Tile((height, width // layers), layers)


def addmv(bias: Tensor, mat: Tensor, vec: Tensor, beta: float, alpha: float) -> Callable:
    view = _view(mat, 1)
    rows, cols = view.sizes
    # With under 32 rows, the eight blocks of a peel would be partly empty.
    peel = rows >= 32 and cols >= 128 and mat.stride(1) == 1 and view.alignment * view.itemsize < 16
    tile = _addmv_tile(view, vectors=peel or view.alignment > 2)
    height, width = tile.sides[0], tile.sides[1] * tile.layers
    blocks = 8 * _cdiv(rows, 8 * height) if peel else _cdiv(rows, height)
    # With too few warps to fill the GPU, cut the columns too, while sums stays under 2% of mat.
    running = blocks * tile.warps
    parts = 1 if running >= 2048 else min(_cdiv(4096, running), cols // max(2 * width, 128))
    tiles = _cdiv(cols, width * max(parts, 1))
    parts = _cdiv(cols, width * tiles)

    bias_stride, vec_stride = bias.stride(0) * (rows > 1), vec.stride(0) * (cols > 1)
    reach = max(view.reach, rows * bias_stride, cols * vec_stride)
    scaling = {"bias_stride": bias_stride, "beta": beta, "alpha": alpha, "BIAS": beta != 0}
    products = _bind(
        _gemskit_addmv, blocks * parts, tile, reach, sizes=_sizes(view), mat_layout=view.layout,
        vec_stride=_one_known(vec_stride), parts=_one_known(parts),
        tiles=tiles, PEEL=peel, **scaling | ({"alpha": 1.0, "BIAS": False} if parts > 1 else {}),
    )  # fmt: skip
    if parts == 1:
        return products

    # A program takes 1,024 sums, which is the most parts that a row has. Up to 32 share a compile.
    side = _fit(max(parts, 32))
    tile = _Tile((1024 // side, side))
    programs = _cdiv(rows, tile.sides[0])
    total = _bind(_gemskit_addmv_total, programs, tile, reach, rows=rows, parts=parts, **scaling)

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


def upsample_nearest1d(x: Tensor, outputs: int, ratio: float) -> Callable:
    x_view = _view(x, 2)
    rows, inputs = x_view.sizes
    y_view = _dense((rows, outputs), x.itemsize)
    x_view = x_view._replace(alignment=_alignment(0, x_view))  # along a row, loads are a gather
    tile = _copy_tile(y_view, x_view)
    return _bind(
        _gemskit_upsample_nearest1d, _programs(y_view.sizes, tile.sides), tile,
        reach=max(x_view.reach, y_view.reach, (outputs + tile.sides[1]) * ratio),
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
    row, i = at[0], at[1] + begin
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
    rows, readers = dx.sizes[0], _cdiv(dy.sizes[1], dx.sizes[1])
    if dy.order[0] == 0:  # dy is transposed, so a warp's lanes take neighbouring rows
        threads = _fit(_cdiv(readers, 16), 32)  # each takes about 16 readers, 4 at a time
        # Up to one row for each of 128 threads. Vector loads measured faster with fewer rows.
        height = _fit(rows, 128 // dy.alignment // threads)
        sides = _grow((height, 1), 128 * 8 // threads, dx, dy)  # 8 sums a thread, so 32 loads
        return _Tile((*sides, threads), layers=min(readers, 4))
    # A thread for each 12 bytes of readers, or a warp's load would touch too many cache lines.
    threads = _fit(_cdiv(readers * dy.itemsize, 12), 32)
    loads = _cdiv(readers, threads)  # that a thread makes for each of its inputs
    per_thread = 16 // _fit(_cdiv(loads, 2), 4)  # 16, 8 or 4 inputs, for about 32 loads a thread
    # Layers save the loop, but measured faster only for up to 3 loads, and with threads > 1.
    layers = loads if loads <= 3 and threads > 1 else 1
    sides = _grow((_fit(rows, 4), 1), 64 * per_thread // threads, dx)  # for 2 warps, or 64 threads
    return _Tile((*sides, threads), layers, warps=2)


def upsample_nearest1d_backward(dy: Tensor, inputs: int, ratio: float) -> Callable:
    dy_view = _view(dy, 2)
    rows, outputs = dy_view.sizes
    dx_view = _dense((rows, inputs), dy.itemsize)
    reach, factor = max(dx_view.reach, dy_view.reach), outputs // inputs
    exact = ratio * factor == 1 and outputs == inputs * factor <= 2**24  # float32 counts that far
    # A box must hold several inputs' readers, which it does up to a factor of 256.
    if exact and factor == _fit(factor, 256) and dy_view.order[0] == 1:
        # 8 KB of dy, more than a copy's tile, since dx is smaller and needs wide stores too.
        tile = _Tile(_grow((1, 1), 8192 // dy.itemsize // factor, dx_view))
        return _bind(
            _gemskit_upsample_nearest1d_backward_exact, _programs(dx_view.sizes, tile.sides), tile,
            reach, dx_sizes=_sizes(dx_view), dy_sizes=_sizes(dy_view), dx_layout=dx_view.layout,
            dy_layout=dy_view.layout, FACTOR=factor,
        )  # fmt: skip

    dy_view = dy_view._replace(alignment=_alignment(0, dy_view))  # along a row, loads are a gather
    tile = _readers_tile(dx_view, dy_view)
    # i / ratio is off by under 2^-21 of itself, so below 2^21 outputs a search of four is enough.
    bits = (2 * (outputs >> 21) + 2).bit_length()
    # Every lane counts on from its first reader for as long as the input with the most readers.
    last_o = (inputs + tile.sides[1]) / ratio + 2 * outputs
    bind = functools.partial(
        _bind, _gemskit_upsample_nearest1d_backward,
        reach=max(reach, last_o, inputs + 2**bits * ratio), inputs=inputs, ratio=ratio, BITS=bits,
        # The tile's third side, the threads, is no group of the views. It only takes lanes.
        dx_layout=dx_view._replace(order=(1, 0, 2)).layout,
        dy_layout=dy_view._replace(order=(2, *dy_view.order)).layout,
    )  # fmt: skip

    # `scales` may crowd most outputs onto the last input or the first few. The first launch then
    # leaves those outputs out, and a second writes those inputs again, with a program for each.
    # 2**bits is room for float32's rounding.
    fair = int(inputs / ratio) + 2**bits  # the later outputs all read the last input
    begin, readers = inputs - 1, outputs - fair
    if readers < 0:
        begin, readers, fair = 0, int(1 / ratio), 0
    crowded = readers > 16 * factor + 64
    first = bind(
        _programs(dx_view.sizes, tile.sides), tile, sizes=_sizes(dx_view, dy_view), begin=_ZERO,
        outputs=fair if crowded else outputs,
    )  # fmt: skip
    if not crowded:
        return first
    count, warps = min(int(outputs * ratio) + 2**bits, inputs) - begin, _fit(readers // 512, 32)
    tile = _Tile((1, 1, 32 * warps), 16, warps)
    second = bind(rows * count, tile, sizes=(rows, count), begin=begin, outputs=outputs)
    return lambda dx, dy: (first(dx, dy), second(dx, dy))


# ---- slice_backward ------------------------------------------------------------------------------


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


def slice_backward(dy: Tensor, dim: int, length: int, start: int, step: int) -> Callable | None:
    dy_view, merged = _view(dy, dim, dim + 1), _view(dy, dim, dy.dim())
    outer, kept, inner = dy_view.sizes
    if (length - 16 * kept * step) * inner > 2**18:
        return None  # nearly all of dx is long runs of zeros, which aten's fill writes sooner
    width = 1
    # If the axis and the dims behind it merge into one, slice that: it pads less and aligns more.
    # With a step that costs a division for each element, and pays only for unaligned runs.
    if len(merged.walks[1]) == 1 and (step == 1 or dy_view.alignment == 1):
        dy_view, length, start = merged, length * inner, start * inner
        width = inner if step > 1 else 1
    step *= width
    dx_view = _dense((outer, length, dy_view.sizes[2]), dy.itemsize)
    along = math.gcd(_alignment(1, dy_view), start) if step == 1 else 1  # a vector along the axis
    if dy_view.order[0] == 1:
        dy_view = dy_view._replace(alignment=along)
    tile = _copy_tile(dx_view, dy_view)
    return _bind(
        _gemskit_slice_backward, _programs(dx_view.sizes, tile.sides), tile,
        reach=max(dx_view.reach, dy_view.reach, step), sizes=_sizes(dx_view, dy_view),
        dx_layout=dx_view.layout, dy_layout=dy_view.layout,
        count=_aligned(dy_view.sizes[1] // width, along), start=_aligned(start, along),
        # A constant is quicker to divide by.
        step=tl.constexpr(step) if step <= 4 and not dx_view.small else _one_known(step),
        width=_one_known(width),
    )  # fmt: skip


# ---- unfold_backward -----------------------------------------------------------------------------
#
# dy arrives with k last, and is viewed as (outer, window, k, inner). Element k of a window came
# from a = window * step + k.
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
    pitch, across = sizes[2], (o < sizes[0]) & (i < sizes[3])
    a = hop * pitch + offset
    window = tl.minimum((_divmod(a, step * leap)[0] if FLAT else hop) * leap + leap, windows) - 1
    k = a - window * step
    last_ptr = _pointers(dy_ptr, dy_layout, (o, window, k, i))
    layer = _range(LAYERS, 0, 5).to(INDEX)
    dx = tl.zeros(SIDES, SUM)[None]
    for turn in range(turns):
        tap = turn * LAYERS + layer
        limit = ((layer < LAYERS) & (tap <= window)) * size  # tl.where would lose size's alignment
        inside = _unsigned(k + tap * step, k) < _unsigned(limit, k)  # a negative one is too large
        # The pointers are complete, so the index is 0 and the layout only orders the lanes.
        dy = _load(last_ptr + tap * tap_stride, dy_layout, (0,), across & inside).to(SUM)
        dx = dy if LAYERS == 1 else dx + tl.sum(dy, 0, keep_dims=True)  # a lone tap keeps its -0.0
    _store(dx_ptr, dx_layout, at, across & (offset < tl.minimum(length - hop * pitch, pitch)), dx)


def _taps_tile(dx: _View, dy: _View, taps: int) -> _Tile:
    """To hide latency, a thread loads about 64 bytes at once: up to 8 taps, in whole vectors."""
    pitch, inner = dx.sizes[2:]
    layers = _fit(taps, 8) if dy.small else _cdiv(taps, _cdiv(taps, 8))  # 9 taps are 5 and 4
    elements = 128 * max(64 // dy.itemsize // _fit(layers), dy.alignment)
    if taps > 8 and dx.reach < 2048 * elements:
        # Under 2,048 boxes would not fill the GPU. So the box gets smaller than the program. For
        # once the spare threads spread over the layers, of which there may then be 64.
        elements, layers = 64, _fit(taps, 64)
    hops = 1
    if dy.order[0] == 2 and inner > 1 and pitch * dy.itemsize < 32:
        hops = _fit(taps, 8)  # they load from the same 32-byte sectors, so they go in one box
    start = _fit(dx.sizes[0], 2), hops, 1, 1  # two rows share the work of finding their taps
    return _Tile(_grow(start, elements, dx, dy, min_side=32), layers)


def unfold_backward(dy: Tensor, dim: int, length: int, step: int) -> Callable:
    k_dim = max(dy.dim() - 1, 1)  # for a 0-d result, dy's one dim serves as its windows
    outer_walk, window_walk, inner_walk, k_walk = _view(dy, dim, dim + 1, k_dim).walks
    dy_view = _view_of((outer_walk, window_walk, k_walk, inner_walk), dy.itemsize)
    outer, windows, size, inner = dy_view.sizes
    leap = 1
    if dy_view.order[0] == 2:  # a window runs along memory, and each tap begins a step further on
        dy_view = dy_view._replace(alignment=math.gcd(dy_view.alignment, step))
        # Runs of up to 32 elements, for at most a quarter more taps.
        leap = max(1, min(size // 4, 32) // step) if size >= 32 else 1
    pitch, along = leap * step, _alignment(2, dy_view)
    if flat := (
        dy_view.order[0] == 2 and along <= 2 and (along * inner == 1 or 1.2 * pitch < _fit(pitch))
    ):
        pitch = length
    sizes = outer, _cdiv(length, pitch), pitch, inner
    dims = zip(sizes, (length * inner, pitch * inner, inner, 1), strict=True)
    dx_view = _view_of([_walk([dim]) for dim in dims], dy.itemsize)
    dx_view = dx_view._replace(alignment=math.gcd(dx_view.alignment, length * inner))

    taps = min(leap - 1 + _cdiv(size, step), windows)
    tile = _taps_tile(dx_view, dy_view, taps) if taps > 1 else _copy_tile(dx_view, dy_view)
    window_stride, k_stride = dy.stride(dim) * (windows > 1), dy.stride(-1)
    return _bind(
        _gemskit_unfold_backward, _programs(sizes, tile.sides), tile,
        # k may begin a hop before its window does.
        reach=max(dx_view.reach, dy_view.reach) + 2 * leap * step * k_stride,
        sizes=_sizes(dx_view, dy_view), dx_layout=dx_view.layout, dy_layout=dy_view.layout,
        length=_aligned(length, _alignment(2, dx_view)), windows=windows,
        size=_aligned(size, along), step=_aligned(step, along), leap=_one_known(leap),
        turns=_one_known(_cdiv(taps, tile.layers)), FLAT=flat,
        tap_stride=_aligned(step * k_stride - window_stride, dy_view.alignment),
    )  # fmt: skip


# ---- Views: where a tensor's elements lie --------------------------------------------------------
#
# A view cuts a tensor's dims into a few groups, and a kernel indexes each group with one number.
# Most ops see (outer, axis, inner): the dims before `dim`, that dim, and the dims after it. A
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

_SMALL = 2**23  # bytes up to which launching costs more than running, so kernels are kept generic

_Walk = tuple[tuple[int, int], ...]
_MULTIPLES = {1: int} | {n: type("_Multiple", (int,), {"factor": n}) for n in (2, 4, 8)}


def _aligned(number: int, alignment: int) -> int:
    """The same number, with a note for the compiler of the factor that it shares with `alignment`.

    Each note multiplies the compiles, so only numbers that decide an access's width get one.
    """
    return _MULTIPLES[math.gcd(number, alignment)](number)


def _one_known(number: int) -> Any:
    """The same number, compiled in if it is 1, which saves a division or a loop."""
    return _ONE if number == 1 else number


class _View(NamedTuple):
    sizes: tuple  # of the groups
    walks: tuple[_Walk, ...]
    order: tuple  # the groups, nearest first
    alignment: int
    reach: int  # no index or offset is larger
    itemsize: int

    @property
    def small(self) -> bool:
        return self.reach * self.itemsize <= _SMALL

    @property
    def layout(self) -> _Layout:
        strides: list = []
        for walk in self.walks:
            numbers: list[int] = []
            for size, stride in walk:
                if stride == 1:
                    numbers += _ONE, _aligned(size, self.alignment)
                else:
                    numbers += _aligned(stride, self.alignment), size
            # A first group of 1, such as a batch, shares its compile with larger ones.
            strides.append(
                tuple(numbers[:-1]) or (_ZERO if strides else _aligned(0, self.alignment),)
            )
        return _Layout(tuple(strides), *_lane_order(self.order))


@functools.lru_cache
def _lane_order(order: tuple) -> tuple[tuple, tuple]:
    """Triton spreads a warp's lanes over an array's dims from the last (3.6: from the first).
    Permuting the dims around an access is free, and makes lanes follow memory, with layers last."""
    dims = (*[group + 1 for group in order], 0)
    if _TRITON > (3, 6):
        dims = dims[::-1]
    return _constant(dims), _constant(tuple(map(dims.index, range(len(dims)))))


def _walk(dims: Sequence[tuple[int, int]]) -> _Walk:
    walk: list[tuple[int, int]] = []
    for size, stride in reversed(dims):
        if walk and stride == math.prod(walk[-1]):  # it goes on where the last dim ends
            walk[-1] = walk[-1][0] * size, walk[-1][1]
        elif size > 1:
            walk.append((size, stride))
    return tuple(walk)


def _view_of(walks: Sequence[_Walk], itemsize: int) -> _View:
    sizes, nearest, last = [], [], 0
    for walk in walks:
        elements = 1
        for size, stride in walk:
            elements *= size
            last += (size - 1) * stride
        sizes.append(elements)
        nearest.append(walk[0][1] if walk and walk[0][1] else math.inf)  # an expanded dim is last
    order = tuple(sorted(range(len(walks) - 1, -1, -1), key=nearest.__getitem__))
    reach, alignment = max(last, math.prod(sizes)), 1
    if nearest[order[0]] == 1 and (reach * itemsize > _SMALL or sizes[order[0]] > 2**14):
        numbers = [size if stride == 1 else stride for walk in walks for size, stride in walk]
        alignment = math.gcd(8, 16 // itemsize, *numbers)
    return _View(tuple(sizes), tuple(walks), order, alignment, reach, itemsize)


def _view(tensor: Tensor, *cuts: int) -> _View:
    """A new group begins at each of the dims in `cuts`."""
    dims = list(zip(tensor.shape, tensor.stride(), strict=True))
    bounds = itertools.pairwise((0, *cuts, len(dims)))
    return _view_of([_walk(dims[first:stop]) for first, stop in bounds], tensor.itemsize)


def _dense(sizes: Sequence[int], itemsize: int) -> _View:
    """The view of a contiguous tensor, as every result is, with one dim in each group."""
    walks = [_walk([(size, math.prod(sizes[group + 1 :]))]) for group, size in enumerate(sizes)]
    return _view_of(walks, itemsize)


def _alignment(group: int, *views: _View) -> int:
    """The widest vector that runs along this group in any of the views."""
    return max([view.alignment if view.order[0] == group else 1 for view in views])


def _sizes(*views: _View) -> tuple:
    """The first view's sizes, for masks."""
    sizes = list(views[0].sizes)
    for view in views:
        group = view.order[0]
        sizes[group] = _aligned(sizes[group], _alignment(group, *views))
    return sizes[0], *map(_one_known, sizes[1:])


# ---- Tiles: what one program takes ---------------------------------------------------------------


class _Tile(NamedTuple):
    """A kernel's SIDES and LAYERS, its warps of 32 threads, and a cap on their registers."""

    sides: tuple
    layers: int = 1
    warps: int = 4
    registers: int | None = None  # for each thread; with fewer, more programs run at once


def _cdiv(size: int, block: int) -> int:  # triton.cdiv costs microseconds on the host
    return -(-size // block)


def _fit(size: int, limit: int = 2**62) -> int:
    """The smallest power of two that holds `size`, or `limit` if that is smaller. Never 0."""
    return min(1 << max(size - 1, 0).bit_length(), limit) or 1


def _side(size: int, min_side: int) -> int:
    """The longest side, down to `min_side`, whose boxes overhang `size` by at most a fifth."""
    side = _fit(size)
    while side > min_side and _cdiv(size, side) * side > 1.2 * size:
        side //= 2
    return side


def _grow(start: tuple, elements: int, *views: _View, run: int = 0, min_side: int = 128) -> tuple:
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
    limits: list[tuple] = []
    for view in views:
        longest: list[int] = []
        for group in view.order:
            walk = view.walks[group]
            size = walk[0][0] if len(walk) > 1 else result.sizes[group]  # a run ends with its dim
            longest.append(_fit(size) if result.small else _side(size, 1 if longest else min_side))
        enough = 64 if limits else math.inf
        limits.append((view.itemsize, enough, view.order, tuple(longest)))
    return _doubled(start, elements, run, tuple(limits))


@functools.lru_cache(4096)
def _doubled(start: tuple, elements: int, run: int, limits: tuple) -> tuple:
    """_grow's loop, which many shapes share. With no run left to lengthen, it doubles group 0."""
    sides = list(start)
    while True:
        candidates = []
        for run_bytes, enough, order, longest in limits:
            for group, limit in zip(order, longest, strict=True):
                run_bytes *= sides[group]
                if sides[group] < limit:
                    candidates.append((run_bytes >= enough, run_bytes, group))
                    break
        _, shortest, group = min(candidates, default=(True, run, 0))
        if math.prod(sides) >= elements and shortest >= run:
            return tuple(sides)
        sides[group] *= 2


def _copy_tile(result: _View, source: _View) -> _Tile:
    """For a kernel that only moves values."""
    start = (1,) * len(result.sizes)
    if result.order[0] != source.order[0]:  # a transpose
        # Long runs both ways need a large box. Vectors of 2-byte values can afford a larger one.
        if result.itemsize == 2 and min(result.alignment, source.alignment) >= 4:
            return _Tile(_grow(start, 16384, result, source), warps=8)
        return _Tile(_grow(start, 4096, result, source))
    in_flight = 4096 if result.alignment > 2 else 2048  # bytes, enough to hide memory's latency
    return _Tile(_grow(start, in_flight // result.itemsize, result))


def _programs(sizes: Sequence[int], sides: Sequence[int]) -> int:
    return math.prod(map(_cdiv, sizes, sides))


# ---- Launching -----------------------------------------------------------------------------------

_INT32_REACH = 2**31 - 2**24  # the rest of int32's range is for a tile's overhang
_RAW_LAUNCH = (3, 6) <= _TRITON <= (3, 9)  # a private interface, so only where it has run

_KNOBS = triton.knobs.runtime
_compiled: dict[tuple, Any] = {}
_compiling = threading.Lock()  # Triton loads a kernel at its first use, which two threads may race


def _bind(kernel: Any, programs: int, tile: _Tile, reach: float, **arguments: Any) -> Callable:
    """A launcher that takes the kernel's tensors, with all its other arguments bound by name.

    It supplies SIDES and LAYERS from the tile, and INDEX, the integer type that holds `reach`. An
    argument that the kernel does not name is dropped.
    """
    index = tl.int32 if reach < _INT32_REACH else tl.int64
    arguments |= {"SIDES": tile.sides, "LAYERS": tile.layers, "INDEX": index}
    arguments = {name: arguments[name] for name in kernel.arg_names if name in arguments}
    if not isinstance(kernel, triton.JITFunction):  # Triton's interpreter
        return functools.partial(kernel[(programs,)], **arguments)

    values = tuple([_constant(x) if name.isupper() else x for name, x in arguments.items()])
    starts: dict[Any, Callable] = {}  # one for each way in which the pointers have been aligned

    def launch(*tensors: Tensor) -> None:
        pointers = tuple(map(Tensor.data_ptr, tensors))
        aligned = math.gcd(16, *pointers) == 16 or tuple([at % 16 == 0 for at in pointers])
        if aligned not in starts:
            device, dtypes = tensors[0].get_device(), tuple([x.dtype for x in tensors])
            # The tile's sides and layers are among `values`; its warps and registers are not.
            key = kernel.fn, tile[2:], device, dtypes, aligned, _form(values)
            with _compiling:
                if key not in _compiled:
                    _compiled[key] = _compile(kernel, (*tensors, *values), index, tile)
                starts[aligned] = _starter(_compiled[key], programs, device)
        starts[aligned](pointers + values)

    return launch


@functools.lru_cache(4096)
def _constant(value: Any) -> Any:
    return tuple(map(tl.constexpr, value)) if isinstance(value, tuple) else tl.constexpr(value)


def _form(arguments: tuple) -> tuple:
    """What the compiler learns of each argument: a constant's value, and a number's type."""
    return tuple(
        [
            x.value if type(x) is tl.constexpr else _form(x) if isinstance(x, tuple) else type(x)
            for x in arguments
        ]
    )


def _compile(kernel: Any, args: tuple, index: tl.dtype, tile: _Tile) -> Any:
    """Triton's own launch would compile anew whenever an integer became a multiple of 16, and
    would never hear of smaller factors. This tells it just what _aligned has noted."""
    constants, notes = {}, {}
    float_type = "fp64" if args[0].itemsize == 8 else "fp32"

    def type_of(path: tuple, arg: Any) -> Any:
        if isinstance(arg, tuple):
            types = [type_of((*path, place), item) for place, item in enumerate(arg)]
            return _Layout(*types) if isinstance(arg, _Layout) else tuple(types)
        if isinstance(arg, tl.constexpr):
            constants[path] = arg.value
            return "constexpr"
        if isinstance(arg, Tensor):
            if arg.data_ptr() % 16 == 0:
                notes[path] = [["tt.divisibility", 16]]
            return triton.runtime.jit.mangle_type(arg)
        if isinstance(arg, float):  # it has the type of the sums, which follows the result's
            return float_type
        if hasattr(arg, "factor"):
            notes[path] = [["tt.divisibility", arg.factor]]
        return f"i{index.int_bitwidth}"

    signature = dict(zip(kernel.arg_names, type_of((), args), strict=True))
    source = triton.compiler.ASTSource(kernel, signature, constants, notes)
    # A masked lane's index may wrap, which debug mode must not take for a fault.
    options = {
        "num_warps": tile.warps,
        "maxnreg": tile.registers,
        "enable_fp_fusion": True,
        "debug": _KNOBS.debug,
        "instrumentation_mode": triton.knobs.compilation.instrumentation_mode,
        "sanitize_overflow": False,
    }
    with warnings.catch_warnings():  # on Python 3.13, Triton 3.6 warns of its own tl.sum
        warnings.simplefilter("ignore", DeprecationWarning)
        return triton.compile(source, options=options)


def _starter(compiled: Any, programs: int, device: int) -> Callable:
    """A function that starts a compiled kernel on the current stream, given a tuple of arguments.

    Calling Triton's C launcher directly saves a third of a small call's time.
    """
    public = compiled[programs, 1, 1]  # this also loads the kernel, even after an interrupt
    # A profiler's or a sanitizer's kernel needs scratch memory, which only `public` allocates.
    instrumented = compiled.metadata.instrumentation_mode or compiled.metadata.profile_scratch_size
    if instrumented or not _RAW_LAUNCH:
        return lambda args: public(*args)
    run, stream, old = compiled.run, torch._C._cuda_getCurrentRawStream, _TRITON == (3, 6)
    scratch, metadata = (None, None), (compiled.packed_metadata, None, None, None)
    fixed: tuple = compiled.function, False, False  # neither a cooperative nor a dependent launch
    fixed += (
        scratch + metadata
        if old
        else (*metadata, *scratch, run.arg_annotations, run.kernel_signature)
    )

    def start(args: tuple) -> None:
        enter, leave = _KNOBS.launch_enter_hook, _KNOBS.launch_exit_hook
        if getattr(enter, "calls", True) or getattr(leave, "calls", True):
            public(*args)  # a profiler is listening
        else:
            run.launch(programs, 1, 1, stream(device), *fixed, *(args if old else [args]))

    return start


@triton.jit
def _gemskit_trial(x_ptr, sizes: tl.tuple):
    """x[:2] += 1, with what the real kernels need of Triton: a tuple, a loop and a cache policy."""
    for i in range(sizes[0]):
        tl.store(x_ptr + i, tl.load(x_ptr + i, eviction_policy=_DROP) + 1)


def trial(x: Tensor) -> None:
    """Raises if this file cannot run on x's device."""
    global _RAW_LAUNCH
    if x.is_cuda and (card := torch.cuda.get_device_capability(x.device)) < (7, 0):
        raise RuntimeError(f"this GPU is sm_{card[0]}{card[1]}, and they need sm_70 or later")
    try:
        _bind(_gemskit_trial, 1, _Tile(()), 1, sizes=(2, _ONE))(x)
    except (AttributeError, TypeError):
        if not _RAW_LAUNCH:
            raise
        _RAW_LAUNCH = False  # a fork of Triton, with a listed version and a launcher of its own
        trial(x)
