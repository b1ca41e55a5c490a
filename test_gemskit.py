# SPDX-License-Identifier: Apache-2.0
"""gemskit against aten in float64, for every kernel file beside this one.

    python -m pytest test_gemskit.py     seeded tests
    python test_gemskit.py 60            fresh examples on every core for 60 s; see --help

The kernels run on the accelerator if there is one, and otherwise in Triton's interpreter. The tests
of what was deleted from gemskit.py or from a kernel file are skipped.

Importing this file changes nothing, and pytest's process only hands each test to a child, so that
other tests in the same run see no difference. `-p test_gemskit` runs them in place, as pdb needs.
"""

import argparse
import collections
import contextlib
import dataclasses
import faulthandler
import functools
import importlib.util
import math
import multiprocessing
import os
import queue
import re
import subprocess
import sys
import time
import traceback
import warnings
import weakref
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, Phase, Verbosity, assume, given, reject, settings
from hypothesis import strategies as st
from torch import bfloat16, float16, float32, float64, ones, tensor, zeros

aten, inf, nan = torch.ops.aten, math.inf, math.nan

DEVICE = "cuda" if torch.cuda.device_count() else "cpu"  # is_available() would break a later fork
TRITON = importlib.util.find_spec("triton")  # importing it would settle whether it interprets
SPACEMIT = TRITON is not None and any(
    Path(TRITON.origin).with_name("backends").joinpath(key).is_dir()
    for key in ("spine_triton", "spacemit")
)
PLAIN_CPU = DEVICE == "cpu" and not SPACEMIT
INTERPRETED = PLAIN_CPU or os.environ.get("TRITON_INTERPRET") == "1"
gpu = pytest.mark.skipif(INTERPRETED or DEVICE != "cuda", reason="needs a GPU")

FLOATS = {
    "nvidia": [float16, bfloat16, float32, float64],
    "kunlunxin": [float16, bfloat16, float32],
    "spacemit": [float16, float32],
}
HERE = Path(__file__).absolute().parent
FILES = [file for file in FLOATS if (HERE / f"kernels_{file}.py").exists()] or list(FLOATS)
each_file = pytest.mark.parametrize("file", FILES)
only_nvidia = pytest.mark.skipif("nvidia" not in FILES, reason="needs kernels_nvidia.py")

SEEDED = settings(
    max_examples=12, derandomize=True, database=None, deadline=None, print_blob=True,
    suppress_health_check=list(HealthCheck), phases=[Phase.generate, Phase.shrink],
)  # fmt: skip
FRESH = settings(SEEDED, max_examples=700, derandomize=False)


class NoLongRows(pytest.skip.Exception):
    """This copy has deleted them from kernels_nvidia.py."""


def for_all(strategy, check, profile=None):
    if profile is None:
        profile = FRESH if settings.get_current_profile_name() == "fuzz" else SEEDED

    @profile
    @given(strategy)
    def holds(case):
        try:
            check(case)
        except NoLongRows:
            reject()  # so that it does not count, and hypothesis draws another

    holds()


# ---- Watching the kernels ------------------------------------------------------------------------

gemskit = None  # until `set_up`
WATCHERS = []  # a list of paths for each `served_by` that is open
LAUNCHES = []  # the kernels that `check` has launched for its case, in words


@functools.cache
def set_up():
    """Make this process the tests' own, for good. Returns the files that its device can run."""
    global gemskit
    if INTERPRETED:
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is first imported
        warnings.filterwarnings("ignore", module="triton.runtime.interpreter")  # numpy's, of NaN
    with mock.patch.object(sys, "path", [str(HERE), *sys.path]):
        gemskit = importlib.import_module("gemskit")
    gemskit.__getattr__ = deleted
    if INTERPRETED and DEVICE == "cpu":
        from triton.runtime import interpreter

        # The overflow check doubles the interpreter's time, and only debug mode reads its result.
        vars(interpreter.interpreter_builder.options)["sanitize_overflow"] = False
        launch = quicker(interpreter, interpreter.GridExecutor.__call__)
        interpreter.GridExecutor.__call__ = guarded(interpreter, launch)
    chip = gemskit._detect(DEVICE)
    return [chip] if chip in ("kunlunxin", "spacemit") else list(FLOATS)


def deleted(name):
    """What a test gets for a name that gemskit.py lacks."""
    if name.startswith(tuple(OPS)):
        pytest.skip(f"gemskit.py has no {name}")
    raise AttributeError(name)


def quicker(interpreter, run):
    """The interpreter's launch. It spends most of its time in patching triton.language again at
    each call of a helper, where once for each module has the same effect."""

    def quick_run(*args, **kwargs):
        patch = interpreter._patch_lang
        done = {}

        def patch_once(function):
            if function.__module__ not in done:
                done[function.__module__] = patch(function)
            return done[function.__module__]

        with mock.patch.object(interpreter, "_patch_lang", patch_once):
            return run(*args, **kwargs)

    return quick_run


def assert_none(wrong, problem, got=None, wanted=None):
    """Fail if any element is `wrong`, saying how many are, and which come first."""
    first = ""
    for at in map(tuple, torch.as_tensor(wrong, device="cpu").nonzero()[:4].tolist()):
        first += f"\n    at {list(at)}"
        if got is not None:
            first += f" got {got[at].item()}, wanted {wanted[at].item()}"
    if first:
        raise AssertionError(f"{wrong.sum()} of {math.prod(wrong.shape)} {problem}{first}")


def guarded(interpreter, run):
    """The interpreter's launch. Inside `served_by` it fails on an access outside the kernel's
    tensors, or if the first of them is left unfilled."""
    import numpy

    builder = interpreter.InterpreterBuilder
    last_filled = None  # a weak reference to a result, of which the next launch may write a part

    def guarded_run(executor, out, *args, **kwargs):
        nonlocal last_filled
        if not WATCHERS:
            return run(executor, out, *args, **kwargs)
        storages = [x.untyped_storage() for x in (out, *args) if torch.is_tensor(x)]
        load, store = builder.create_masked_load, builder.create_masked_store
        written = []

        def check_inside(access, pointers, mask):
            stray = mask.data.astype(bool)
            for storage in storages:
                first = storage.data_ptr()
                stray &= (pointers.data < first) | (pointers.data >= first + storage.nbytes())
            assert_none(stray, f"lanes of a {access} lie outside every tensor's storage")

        def guarded_load(self, pointers, mask, *rest, **named):
            check_inside("load", pointers, mask)
            return load(self, pointers, mask, *rest, **named)

        def guarded_store(self, pointers, values, mask, *rest, **named):
            check_inside("store", pointers, mask)
            written.append(pointers.data[mask.data.astype(bool)])
            return store(self, pointers, values, mask, *rest, **named)

        guards = {"create_masked_load": guarded_load, "create_masked_store": guarded_store}
        with mock.patch.multiple(builder, **guards):
            run(executor, out, *args, **kwargs)
        if last_filled is None or last_filled() is not out:
            addresses = out.data_ptr() + out.itemsize * numpy.arange(out.numel())
            missed = ~numpy.isin(addresses.astype(numpy.uint64), numpy.concatenate(written))
            assert_none(missed.reshape(out.shape), "elements were never written")
            last_filled = weakref.ref(out)

    return guarded_run


def watched(bind):
    """A kernel file's `_bind`, whose launches also note their path: the kernel's name, and the
    flags that are on."""

    def watched_bind(kernel, *args, **named):
        flags = [name.lower() for name in kernel.arg_names if named.get(name) is True]
        if named.get("PARTS", 1) > 1:
            flags.append("split")
        path = " ".join([kernel.fn.__name__.lstrip("_").removeprefix("gemskit_"), *flags])
        launch = bind(kernel, *args, **named)
        code = kernel.fn.__code__
        shown = {name: value for name, value in named.items() if "layout" not in name}

        def watched_launch(*tensors):
            WATCHERS[-1].append(path)
            LAUNCHES.append(
                f"{code.co_name} at line {code.co_firstlineno}, bound to {args} {shown}"
            )
            return launch(*tensors)

        return watched_launch if WATCHERS else launch

    return watched_bind


@functools.cache
def kernel_file(file):
    if file not in set_up():
        pytest.skip(f"this device cannot run kernels_{file}.py")
    kernels = gemskit._load(file)
    kernels._bind = watched(kernels._bind)
    if hasattr(kernels, "_ROW_PLANNERS"):
        kernels._ROW_PLANNERS.append(no_long_rows)  # which a whole file never comes to
    return kernels


def no_long_rows(rows):
    raise NoLongRows("kernels_nvidia.py has no long rows, so aten serves them")


def ops_of(file):
    return [op for op in OPS if hasattr(kernel_file(file), op) and op in gemskit._OPS]


@contextlib.contextmanager
def served_by(file, *ops, **knobs):
    """Route calls to one kernel file, with some of its constants changed, or to "aten". Yields the
    paths run. A test that names its `ops` is skipped without them, and must launch a kernel."""
    set_up()
    kernels = None if file == "aten" else kernel_file(file)
    paths = []
    for op in ops:
        getattr(gemskit, op)  # which skips the test if gemskit.py lacks it
        if kernels and not hasattr(kernels, op):
            pytest.skip(f"kernels_{file}.py has no {op}, so aten serves it")

    def choose(device):
        return (file, kernels) if device.type == DEVICE else ("aten", None)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(gemskit, "_choose", choose))
        for knob in knobs.keys() & dir(kernels):
            stack.enter_context(mock.patch.object(kernels, knob, knobs[knob]))
        gemskit._plans.clear()
        stack.callback(gemskit._plans.clear)
        WATCHERS.append(paths)
        stack.callback(WATCHERS.pop)
        # Fills fresh tensors with NaN. The public function takes seconds to import torch.compile.
        set_deterministic = torch._C._set_deterministic_algorithms
        stack.callback(set_deterministic, torch.are_deterministic_algorithms_enabled())
        set_deterministic(True, warn_only=True)
        yield paths
    if kernels is None:
        assert not paths, f"{paths} ran in place of aten"
    elif ops:
        assert paths, "no kernel ran"


# ---- Inputs --------------------------------------------------------------------------------------

ELEMENTS = 2**15 + 8 if INTERPRETED else 2**18  # in a tensor, at most
BREADTH = 72 if INTERPRETED else 4096  # and beside its axis
EDGES = [edge + side for edge in (96, 3072, 6144, 24576, 30720) for side in (-1, 0)]
EDGES += [2**power + side for power in range(1, 17) for side in (-1, 0, 1, 8)]
FROM_LOGITS = ("log_prob", "softmax", "log_softmax")  # their rows may be masked, or far from 0
INDICES = [torch.int64, torch.int32]
SPECIALS = [(), (), (-0.0,), (-inf,), (inf, nan), (inf, -inf)]

# Constants of kernels_nvidia.py. Lowered, each lets a small input take a path that otherwise needs
# a huge one, or a crowded GPU. By name: its value then, and what that means.
KNOBS = {
    "_SMALL": (0, "every tensor counts as large, and gets vector loads and a tile of its own"),
    "_INT32_REACH": (0, "indices are 64-bit, as past 2^31 elements"),
    "_PATIENCE": (0, "no program waits for a late part of its row, but scans that itself"),
    "_multiprocessors": (lambda device: 2, "the GPU has two multiprocessors, so parts are long"),
    "_RESIDENT": (256, "a row of over 256 elements counts as long"),
    "_CACHED": (0, "no bundle of long rows side by side fits in the cache"),
    "_PEEL_FROM": (0, "even a short row of odd length is peeled"),
}


def lowered(knobs):
    """Keywords for `served_by`."""
    values = {"_PATIENCE": 1} if INTERPRETED else {}  # polling there is slow, and always in vain
    for knob in knobs:
        values[knob], _ = KNOBS[knob]
    return values


def one_in(count):
    """True that often. It shrinks to False."""
    return st.sampled_from([False] * (count - 1) + [True])


def or_rarely_0(strategy):
    """For what leaves a kernel no work if it is 0."""
    return one_in(120).flatmap(lambda zero: st.just(0) if zero else strategy)


def brief(self):
    """A dataclass as the shortest call that rebuilds it."""
    given = [field for field in dataclasses.fields(self) if vars(self)[field.name] != field.default]
    arguments = ", ".join(f"{field.name}={vars(self)[field.name]!r}" for field in given)
    return f"{type(self).__name__}({arguments})"


@dataclasses.dataclass
class Layout:
    """How a tensor lies in a buffer that is otherwise poison."""

    order: tuple = ()  # dims, outermost first
    steps: tuple = ()  # for each dim, its step and the padding after it
    expanded: tuple = ()  # dims
    offset: int = 0
    negated: bool = False
    __repr__ = brief

    def place(self, values):
        strides = [0] * values.dim()
        size = 1
        for dim in reversed(self.order or range(values.dim())):
            if dim in self.expanded:
                values = values.narrow(dim, 0, min(values.size(dim), 1)).expand(values.shape)
            else:
                step, padding = self.steps[dim] if self.steps else (1, 0)
                strides[dim] = size * step
                size = strides[dim] * values.size(dim) + size * padding
        poison = nan if values.is_floating_point() else 1
        buffer = torch.full([self.offset + size + 1], poison, dtype=values.dtype)
        distinct = [
            n if stride else min(n, 1) for n, stride in zip(values.shape, strides, strict=True)
        ]
        buffer.as_strided(distinct, strides, self.offset).copy_(values[tuple(map(slice, distinct))])
        view = buffer.to(DEVICE).as_strided(values.shape, strides, self.offset)
        return torch._neg_view(view) if self.negated and values.is_floating_point() else view


@st.composite
def layouts(draw, rank):
    offset = draw(st.sampled_from([0, 1, 8]))
    if draw(st.booleans()):
        return Layout(offset=offset)
    steps = st.sampled_from([(1, 0), (1, 0), (1, 0), (1, 1), (1, 8), (2, 0), (3, 0)])
    return Layout(
        order=tuple(draw(st.permutations(range(rank)))),
        steps=tuple(draw(steps) for _ in range(rank)) if rank < 4 or draw(one_in(4)) else (),
        expanded=tuple(dim for dim in range(rank) if draw(one_in(8))),
        offset=offset,
        negated=draw(one_in(16)),
    )


@dataclasses.dataclass
class Case:
    """One call. Hypothesis draws its structure, and a seed its values."""

    op: str
    shapes: list
    options: dict
    dtype: torch.dtype = float32
    layouts: tuple = ()
    special: tuple = ()  # values to sprinkle in
    spread: float = 1.0  # the values' standard deviation,
    shift: float = 0.0  # and their mean
    index_dtype: torch.dtype = torch.int64
    seed: int = 0
    knobs: tuple = ()
    __repr__ = brief

    def inputs(self):
        generator = torch.Generator().manual_seed(self.seed)
        layouts = self.layouts or [Layout()] * len(self.shapes)
        if self.op == "log_prob":
            values = self.values(self.shapes[0], generator), self.labels(generator)
        else:
            values = [self.values(shape, generator) for shape in self.shapes]
        return [layout.place(x) for x, layout in zip(values, layouts, strict=True)]

    def labels(self, generator):
        """Indices of log_prob: most anywhere in the row, and some at its ends, ignored or stray."""
        logits, shape = self.shapes
        length = logits[self.options.get("dim", -1)]
        ignored = self.options.get("ignore_index", -100)
        far = 2**32 if self.index_dtype == torch.int64 else -(2**31)  # the first wraps to 0
        unusual = tensor([0, length - 1, ignored, ignored, -1, length, far])
        picked = unusual[torch.randint(len(unusual), shape, generator=generator)]
        anywhere = torch.randint(max(length, 1), shape, generator=generator)
        chance = torch.rand(shape, generator=generator)
        return torch.where(chance < 0.4, picked, anywhere).to(self.index_dtype)

    def values(self, shape, generator):
        if not self.dtype.is_floating_point:
            integers = torch.randint(-(2**62), 2**62, shape, generator=generator)
            return integers.clamp(min=0).to(self.dtype)  # half are 0, for a bool's sake
        values = torch.randn(shape, generator=generator, dtype=float64) * self.spread + self.shift
        for special in self.special:
            chance = torch.rand(shape, generator=generator)
            if special == -inf and self.op in FROM_LOGITS:  # a mask, which hides most of a row
                if self.seed % 2:  # in one run, as padding is, so that whole tiles are -inf
                    chance = chance.sort(self.options.get("dim", -1)).values
                values[chance < 0.9] = special
            else:
                values[chance < 1 / max([1, *shape])] = special
        return values.to(self.dtype)

    def variant(self, number):
        """Other values at other offsets, which are aligned alike and so need no other compile."""
        return replace(
            self,
            layouts=[replace(x, offset=x.offset * (2 * number + 1)) for x in self.layouts],
            special=SPECIALS[number % len(SPECIALS)],
            spread=self.spread * 2 ** (number % 5 - 2),
            seed=self.seed + number * 1000003,
        )


def lengths(longest=ELEMENTS):
    """Every order of magnitude is about as likely, so most examples are cheap."""
    edges = st.sampled_from([edge for edge in EDGES if edge <= longest])
    return edges.flatmap(lambda edge: st.integers(1, edge)) | edges


@st.composite
def shapes_around(draw, length, cost, ranks=(1, 5)):
    """A shape with `length` at some dim, where that axis costs `cost` elements."""
    room = min(ELEMENTS // max(cost, 1), BREADTH)
    others = []
    for _ in range(draw(st.integers(*ranks)) - 1):
        size = draw(or_rarely_0(st.sampled_from([2, 3, 1, 4, 5, 8, 16, 17, 33, 64, 72, 200, 1024])))
        if size > room:
            size = max(min(room, 3), 1)
        others.append(size)
        room //= max(size, 1)
    shape = draw(st.permutations(others))
    last = len(others)  # the dim that has the most paths
    dim = draw(st.just(last) | st.integers(0, last))
    shape.insert(dim, length)
    return shape, draw(st.sampled_from([dim, dim - len(shape)]))


@st.composite
def broadcasting_to(draw, shape):
    if not draw(one_in(6)):
        return shape
    dropped = draw(st.integers(0, len(shape)))
    return [draw(st.sampled_from([size, 1])) for size in shape[dropped:]]


scales = st.sampled_from([1.0, 1.0, 1.0, 1 / 0.7, 0.01, 3])


@st.composite
def log_prob_args(draw, dtype, floats):
    length = draw(lengths())
    shape, dim = draw(shapes_around(length, length))
    rows = list(shape)
    del rows[dim]
    ignore_index = draw(st.sampled_from([-100, -100, 0, 2**40]))
    return [shape, rows], {"dim": dim, "scale": draw(scales), "ignore_index": ignore_index}


@st.composite
def softmax_args(draw, dtype, floats):
    length = draw(lengths())
    shape, dim = draw(shapes_around(length, length))
    options = {"dim": dim, "dtype": draw(st.sampled_from([None, None, dtype, *floats[-2:]]))}
    if floats == FLOATS["nvidia"]:  # the other files leave a scale to aten
        options["scale"] = draw(scales)
    return [shape], options


@st.composite
def softmax_backward_args(draw, dtype, floats):
    [shape], options = draw(softmax_args(dtype, floats))
    input_dtype = draw(st.sampled_from([None, dtype, dtype, *floats]))
    return [shape, shape], {"dim": options["dim"], "input_dtype": input_dtype}


@st.composite
def addmv_args(draw, dtype, floats):
    length = draw(lengths(ELEMENTS // 4))
    rows, cols = draw(shapes_around(length, length, (2, 2)))[0]
    scalars = st.sampled_from([1, -2, 0.1])
    options = {"beta": draw(scalars | st.just(0)), "alpha": draw(or_rarely_0(scalars))}
    return [draw(broadcasting_to([rows])), [rows, cols], [cols]], options


@st.composite
def upsample_args(draw, dtype, floats):
    longest = 600 if INTERPRETED else ELEMENTS // 32
    inputs = draw(lengths(longest))
    factor = draw(st.sampled_from([None, None, None, 1, 2, 3, 8, 32]))
    outputs = draw(lengths(longest)) if factor is None else inputs * factor
    near = st.sampled_from([None, None, outputs / inputs, (outputs + 0.5) / inputs])
    stretch = draw(near | st.floats(-5, 5).map(lambda power: outputs / inputs * 3**power))
    shape, dim = draw(shapes_around(inputs, 4 * max(inputs, outputs), (3, 3)))
    shape.pop(dim)
    batch, channels = min(shape), max(*shape, 1)  # only the batch may be 0
    return [[batch, channels, inputs]], {"output_size": [outputs], "scales": stretch}


@st.composite
def upsample_backward_args(draw, dtype, floats):
    [shape], options = draw(upsample_args(dtype, floats))
    return [shape[:2] + options["output_size"]], options | {"input_size": shape}


@st.composite
def slice_backward_args(draw, dtype, floats):
    length = draw(lengths(ELEMENTS // 8))
    sizes, dim = draw(shapes_around(length, 4 * length))
    far = st.sampled_from([2**63 - 1, -(2**63), -length - 1, length + 1])
    start = draw(
        st.sampled_from([None, 0, 1, length // 2, -1]) | st.integers(-length, length) | far
    )
    end = draw(st.sampled_from([None, length, -1, 2**63 - 1]) | st.integers(-length, length))
    step = draw(st.sampled_from([1, 1, 2, 3, 8, None, -1, -2, 2**63 - 1]) | st.integers(1, length))
    shape = list(sizes)
    shape[dim] = len(range(length)[start:end:step])
    assume(shape[dim] > 0 or draw(one_in(120)))
    options = {"input_sizes": sizes, "dim": dim, "start": start, "end": end, "step": step}
    return [draw(broadcasting_to(shape))], options


@st.composite
def unfold_backward_args(draw, dtype, floats):
    size = draw(or_rarely_0(lengths(40 if INTERPRETED else 520)))
    step = draw(st.sampled_from([1, 2, 3, 8, 10, size or 1]) | lengths(size + 20))
    windows = draw(lengths(ELEMENTS // 16 // max(size, step)))
    length = (windows - 1) * step + size + draw(st.integers(0, step - 1))
    sizes, dim = draw(shapes_around(length, 4 * windows * max(size, step), (1, 4)))
    shape = [*sizes, size]
    shape[dim % len(sizes)] = windows
    options = {"input_sizes": sizes, "dim": dim, "size": size, "step": step}
    return [draw(broadcasting_to(shape))], options


# ---- What is right -------------------------------------------------------------------------------
# Each reference returns the result, and the size of the terms that were summed to give it. Where
# that is None, values are only moved, and every bit must match.


def scaled(x, dim, dtype, scale):
    """Logits as a softmax sees them. Even float64 would round x * scale too much, far from 0."""
    if dtype:
        x = x.to(dtype).double()
    return (x - x.amax(dim, keepdim=True)) * scale if x.numel() else x


def log_prob_reference(x, index, dim=-1, scale=1.0, ignore_index=-100):
    index = index.long()
    inside = index.clamp(0, x.size(dim) - 1)
    log_p, _ = log_softmax_reference(x, dim, scale=scale)
    y = log_p.gather(dim, inside.unsqueeze(dim)).squeeze(dim)
    y = y.where(index == inside, nan).where(index != ignore_index, 0)
    return y, (1 + y.abs() / 4) * (index != ignore_index)


def log_prob_gradient_reference(grad, x, index, dim=-1, scale=1.0, ignore_index=-100):
    index, grad = index.long().unsqueeze(dim), grad.unsqueeze(dim)
    inside = index.clamp(0, x.size(dim) - 1)
    p, p_terms = softmax_reference(x, dim, scale=scale)
    one_hot = torch.zeros_like(x).scatter(dim, inside, 1.0)
    dx = (grad * scale * (one_hot - p)).where(index == inside, nan)
    terms = grad.abs() * scale * (one_hot + p_terms)
    return dx.where(index != ignore_index, 0), terms.where(index != ignore_index, 0)


def softmax_reference(x, dim, dtype=None, scale=1.0):
    y = scaled(x, dim, dtype, scale).softmax(dim)
    return y, y * (1 - y.log().clamp(min=-800) / 8)  # exp magnifies the rounding of its argument


def softmax_backward_reference(grad, y, dim, input_dtype=None):
    terms = y.abs() * (grad.abs() + (grad * y).abs().sum(dim, keepdim=True))
    return aten._softmax_backward_data(grad, y, dim, float64), terms


def log_softmax_reference(x, dim, dtype=None, scale=1.0):
    y = scaled(x, dim, dtype, scale).log_softmax(dim)
    return y, 1 + y.abs() / 4  # the sum's relative error, and two subtractions no larger than y


def log_softmax_backward_reference(grad, y, dim, input_dtype=None):
    share = y.exp() * (1 + y.abs().clamp(max=800) / 8)
    terms = grad.abs() + share * grad.abs().sum(dim, keepdim=True)
    return aten._log_softmax_backward_data(grad, y, dim, float64), terms


def addmv_reference(bias, mat, vec, beta=1, alpha=1):
    if beta == 0:
        bias = bias.new_zeros(())
    if alpha == 0:
        mat, vec = mat[:, :0], vec[:0]
    bias = bias.expand(len(mat))
    terms = torch.addmv(bias.abs(), mat.abs(), vec.abs(), beta=abs(beta), alpha=abs(alpha))
    return torch.addmv(bias, mat, vec, beta=beta, alpha=alpha), terms


def sources(inputs, output_size, scales, device="cpu"):
    """The input that each output reads. aten's CPU rule is its CUDA rule only in float32."""
    index = torch.arange(inputs, dtype=float32, device=device)[None, None]
    return aten.upsample_nearest1d(index, output_size, scales).long().flatten()


def upsample_reference(x, output_size, scales=None):
    return x[:, :, sources(x.size(2), output_size, scales)], None


def upsample_backward_reference(grad, output_size, input_size, scales=None):
    """aten's own is not always the transpose of its forward."""
    index = sources(input_size[2], output_size, scales, grad.device)
    return tuple(grad.new_zeros(input_size).index_add_(2, index, g) for g in (grad, grad.abs()))


def slice_backward_reference(grad, input_sizes, dim, start, end, step):
    index = tensor(range(input_sizes[dim])[start:end:step], dtype=torch.long)
    result = grad.new_zeros(input_sizes)
    return result.index_copy_(dim, index, grad.expand_as(result.index_select(dim, index))), None


def unfold_backward_reference(grad, input_sizes, dim, size, step):
    grad = grad.expand_as(torch.empty(input_sizes).unfold(dim, size, step))
    result, terms = (
        aten.unfold_backward(g, input_sizes, dim, size, step) for g in (grad, grad.abs())
    )
    return result, terms if size > step else None


OPS = {  # by name: a strategy for its shapes and options, and its reference
    "log_prob": (log_prob_args, log_prob_reference),
    "softmax": (softmax_args, softmax_reference),
    "softmax_backward": (softmax_backward_args, softmax_backward_reference),
    "log_softmax": (softmax_args, log_softmax_reference),
    "log_softmax_backward": (softmax_backward_args, log_softmax_backward_reference),
    "addmv": (addmv_args, addmv_reference),
    "upsample_nearest1d": (upsample_args, upsample_reference),
    "upsample_nearest1d_backward": (upsample_backward_args, upsample_backward_reference),
    "slice_backward": (slice_backward_args, slice_backward_reference),
    "unfold_backward": (unfold_backward_args, unfold_backward_reference),
}


@st.composite
def cases(draw, op, dtype, file):
    arguments, _ = OPS[op]
    shapes, options = draw(arguments(dtype, FLOATS[file]))
    spread, shift = 1.0, 0.0
    if op in FROM_LOGITS and draw(st.booleans()):
        spread = draw(st.sampled_from([30.0, 1e3]))
        shift = draw(st.sampled_from([0.0, -3e4, 3e4 if dtype == float16 else 1e7]))
    knobs = [knob for knob in KNOBS if file == "nvidia" and draw(st.booleans())]
    return Case(
        op, shapes, options, dtype,
        layouts=tuple(draw(layouts(len(shape))) for shape in shapes),
        special=draw(st.sampled_from(SPECIALS)),
        spread=spread,
        shift=shift,
        index_dtype=draw(st.sampled_from(INDICES)) if op == "log_prob" else torch.int64,
        seed=draw(st.integers(0, 2**32)),
        knobs=tuple(knobs),
    )  # fmt: skip


def bits(x):
    integer = getattr(torch, f"int{8 * x.itemsize}")
    return x.where(~x.isnan(), nan).view(integer) if x.is_floating_point() else x


def assert_same(got, wanted, problem="elements lack the bits that they should have"):
    got, wanted = (x.resolve_neg().cpu() for x in (got, wanted))
    assert_none(bits(got) != bits(wanted), problem, got, wanted)


def assert_right(result, expected, terms, sum_error=16 * 2**-23):
    assert result.shape == expected.shape, f"the result has {result.shape}, not {expected.shape}"
    if terms is None:
        return assert_same(result, expected.to(result.dtype))
    result = result.cpu()
    info = torch.finfo(result.dtype)
    rounding = 1.0 if INTERPRETED and result.dtype == bfloat16 else 0.501  # there it truncates
    bound = rounding * info.eps * expected.abs() + sum_error * terms
    # Subnormal values may be flushed to 0, but float16's are normal in the float32 of the sums.
    bound += info.tiny * info.eps if result.dtype == float16 else info.tiny
    same = (result == expected.to(result.dtype)) | (result.isnan() & expected.isnan())
    at_most = (expected + expected.sign() * sum_error * terms).to(result.dtype)
    same |= expected.isfinite() & result.isinf() & (result == at_most)  # on the brink of overflow
    wrong = ~(same | (expected.isfinite() & ((result.double() - expected).abs() <= bound)))
    assert_none(wrong, "elements are not what they should be", result, expected)


def check(case, file, inputs=None):
    """Returns the kernel paths that a call took, or fails with a report on whatever went wrong."""
    inputs = inputs or case.inputs()
    LAUNCHES.clear()
    try:
        return check_call(case, file, inputs)
    except Exception as error:
        cause = error
        while cause.__cause__:  # the interpreter wraps it once for each helper
            cause = cause.__cause__
        lines = [
            f"kernels_{file}.py fails gemskit.{case.op}(*inputs, **{case.options})",
            *(f"  input   {describe(x)}" for x in inputs),
            *(f"  knob    {knob} is lowered: {KNOBS[knob][1]}" for knob in case.knobs),
            *(f"  kernel  {launch}" for launch in dict.fromkeys(LAUNCHES)),
            f"{type(cause).__name__}: {cause}",
            *re.findall(r'.*kernels_\w+.py", line.*\n.*', traceback.format_exc()),
            AS_A_TEST.format(case, file, HERE) if case.shapes else "",
        ]
        surprise = None if isinstance(cause, AssertionError) else error  # keeps its traceback
        raise AssertionError("\n".join(lines)) from surprise


AS_A_TEST = """
# To keep this test, paste its function into test_gemskit.py, above `def main`. Or put all of this
# in a new file, and run that apart from your own tests, since it sets up Triton in its process:
#   PYTHONPATH='{2}' python -m pytest -p test_gemskit FILE
from test_gemskit import Case, Layout, check, inf, nan, torch

def test_{0.op}_as_fuzzed():
    case = {0}
    inputs = case.inputs()
    check(case, {1!r}, inputs)  # compares gemskit.{0.op}(*inputs, **case.options) with aten"""


def describe(x):
    return f"{x.dtype}, shape {tuple(x.shape)}, strides {x.stride()}, offset {x.storage_offset()}"


def has_work(case, inputs, expected):
    """Whether a call leaves a kernel anything to do."""
    options = case.options
    if any(x.numel() == 0 for x in (expected, *inputs)):
        return False
    if case.op == "slice_backward":
        kept = slice(options["start"], options["end"], options["step"])
        return len(range(expected.size(options["dim"]))[kept]) > 0
    return options.get("alpha") != 0 and options.get("size") != 0


def check_call(case, file, inputs):
    """Everything that holds for every call."""
    before = [x.resolve_neg().to("cpu", copy=True) for x in inputs]
    wide = [x.double() if x.is_floating_point() else x for x in before]
    _, reference = OPS[case.op]
    expected, terms = reference(*wide, **case.options)

    must_launch = [case.op] if has_work(case, inputs, expected) else []
    with served_by(file, *must_launch, **lowered(case.knobs)) as paths:
        op = functools.partial(getattr(gemskit, case.op), *inputs, **case.options)
        result = op()
        if not INTERPRETED:  # this one takes the cached launch, and may order its programs anew
            assert_same(op(), result, "elements had other bits in a second call")

    dtype = case.options.get("dtype") or case.options.get("input_dtype") or case.dtype
    if case.op == "log_prob":
        dtype = torch.promote_types(dtype, float32)
    assert_form(result, dtype, inputs[0].device)
    assert_right(result, expected, terms, sum_error(inputs, dtype))
    if case.op == "log_prob" and must_launch:
        paths += check_log_prob_gradient(case, file, inputs, wide)
    for x, was in zip(inputs, before, strict=True):
        assert_same(x, was, "elements of an input were changed")
    return paths


def assert_form(result, dtype, device):
    form = result.dtype, result.device, result.is_contiguous()
    assert form == (dtype, device, True), f"the result is {describe(result)}"


def sum_error(inputs, dtype):
    """Roundings mostly cancel, but those of n equal terms add up, in the float64 reference too."""
    if dtype == float64:
        longest = max([0, *(size for x in inputs for size in x.shape)])
        return (16 + longest / 2) * 2**-52
    repeats = max([0, *(x.size(d) for x in inputs for d in range(x.dim()) if not x.stride(d))])
    return (16 + repeats / 2) * 2**-23


def check_log_prob_gradient(case, file, inputs, wide):
    """Its backward has no function of its own. The result's gradient is laid out as the index."""
    x, index = inputs[0].detach().requires_grad_(), inputs[1]
    with served_by(file, "log_prob", **lowered(case.knobs)) as paths:
        y = gemskit.log_prob(x, index, **case.options)
        values = torch.rand(y.shape, generator=torch.Generator().manual_seed(case.seed))
        layout = case.layouts[1] if case.layouts else Layout()
        grad = layout.place((values - 0.5).to(y.dtype))
        [dx] = torch.autograd.grad(y, x, grad)
    assert len(paths) == 2, f"the forward and the backward took {paths}"
    assert_form(dx, x.dtype, x.device)
    expected, terms = log_prob_gradient_reference(grad.cpu().double(), *wide, **case.options)
    assert_right(dx, expected, terms, sum_error(inputs, x.dtype))
    return paths


# ---- Properties ----------------------------------------------------------------------------------


def written_for(file, op, scale=1):
    """The vendors' files leave log_prob and a scale to aten."""
    return file == "nvidia" or (op != "log_prob" and scale == 1)


INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
EVERYTHING = [
    (file, op, dtype)
    for file in FILES
    for op in OPS
    for dtype in FLOATS[file]
    if written_for(file, op)
]
if "nvidia" in FILES:
    EVERYTHING += [("nvidia", "slice_backward", dtype) for dtype in INTEGERS]
    EVERYTHING += [("nvidia", "upsample_nearest1d", torch.uint8)]


@pytest.mark.parametrize("file, op, dtype", EVERYTHING, ids=lambda x: str(x).split(".")[-1])
def test_matches_aten(file, op, dtype):
    with served_by(file, op) as paths:
        for_all(cases(op, dtype, file), lambda case: paths.extend(check(case, file)))


RESIDENT_ROW = 16384  # up to which softmax's bits depend on neither padding nor who widens


@st.composite
def rows_among_others(draw, op, dtype):
    """A batch, one row's place in it, the -inf after each row, and whether the caller widens."""
    length = draw(lengths() if INTERPRETED else lengths() | st.integers(2**14, 2**22))
    # On a GPU, batches lie on both sides of 8 MiB. The interpreter needs the knob for that.
    most = (2 * ELEMENTS if INTERPRETED else 2**24) // length
    rows = draw(st.integers(1, min(most, 20)) | st.just(min(most, 20) if INTERPRETED else most))
    gaps = draw(st.sampled_from([(1, 0), (1, 0), (1, 1), (1, 8), (1, -length % 8)]))
    case = Case(
        op, [[rows, length]], {"scale": draw(scales)}, dtype,
        layouts=(Layout(steps=((1, 0), gaps), offset=draw(st.sampled_from([0, 1]))),),
        special=draw(st.sampled_from([(), (), (), (-inf,), (nan,)])),
        spread=draw(st.sampled_from([1.0, 4.0, 30.0])),
        seed=draw(st.integers(0, 2**32)),
        knobs=tuple(knob for knob in ("_SMALL", "_INT32_REACH") if draw(st.booleans())),
    )  # fmt: skip
    place = draw(st.integers(0, rows - 1))
    if op == "log_prob":
        return case, place, 0, dtype != float64 and draw(st.booleans())
    if length > RESIDENT_ROW:
        return case, place, 0, False
    room = min(RESIDENT_ROW, most * length // rows) - length
    padding = draw(st.just(0) | lengths(room)) if room > 0 else 0
    return case, place, padding, draw(st.booleans())


def check_bits(case, place, padding=0, widened=False, knobs=()):
    """`knobs` are lowered for both calls, and the case's own only for the batch."""
    x = replace(case, op="softmax").inputs()[0]

    def op(logits):
        if case.op == "log_prob":  # at the top it is -log(total), so any change in that shows
            return gemskit.log_prob(logits, logits.argmax(-1), **case.options)[..., None]
        dtype = float32 if widened else None
        return getattr(gemskit, case.op)(logits, dtype=dtype, **case.options)

    with served_by("nvidia", case.op, **lowered(knobs)):
        alone = op(x[place].float() if widened else x[place].clone())
    with served_by("nvidia", case.op, **lowered([*knobs, *case.knobs])):
        padded = torch.nn.functional.pad(x, (0, padding), value=-inf) if padding else x
        among_others = op(padded)[place, : len(alone)]
    assert_same(among_others, alone)


STABLE = [(op, dtype) for op in FROM_LOGITS for dtype in (float16, bfloat16, float32)]


@only_nvidia
@pytest.mark.parametrize("op, dtype", [*STABLE, ("log_prob", float64)], ids=str)
def test_a_row_has_the_same_bits_wherever_it_stands(op, dtype):
    for_all(rows_among_others(op, dtype), lambda example: check_bits(*example))
    if op != "log_prob":  # the batch is peeled, and the row alone is not
        batch = Case(op, [[3, 1030]], {}, dtype, spread=4.0, knobs=("_SMALL",))
        check_bits(batch, 2, padding=37, widened=True)
    for length in 31000, 31001, 70001:  # two odd rows are peeled differently
        check_bits(Case(op, [[2, length]], {}, dtype), 1)
    check_bits(Case(op, [[2, 70000]], {}, dtype), 1, knobs=["_multiprocessors"])


@only_nvidia
@pytest.mark.parametrize("op", FROM_LOGITS)
@pytest.mark.parametrize("length", [25000, 41001])
def test_a_sparse_long_row_has_the_same_bits_in_a_batch(op, length):
    """Among thousands of terms, roundings cancel. These few meet in one place of a tile, so any
    other order of their sum shows."""
    x = torch.full((6, length), -inf, device=DEVICE)
    x[:, ::2048] = torch.randn_like(x[:, ::2048]).half()

    def call(logits):
        if op == "log_prob":
            return gemskit.log_prob(logits, logits.argmax(-1))
        return getattr(gemskit, op)(logits.half(), dtype=float32)

    with served_by("nvidia", op, **lowered([])):
        assert_same(call(x.half()), torch.stack([call(row.clone()) for row in x]))


@st.composite
def certain_tokens(draw, floats):
    """Rows with one entry that dwarfs the rest, or the rest and some near rivals."""
    length = draw(lengths() if INTERPRETED else lengths() | st.integers(2**14, 2**20))
    rest = draw(st.sampled_from([0.0, -inf, 42.0]))
    x = torch.full((2, length), rest, dtype=draw(st.sampled_from(floats)))
    x[:, draw(st.integers(0, length - 1))] = 60
    return x, rest < 42


def check_certain(file, x, certain):
    with served_by(file, "softmax", "log_softmax", **lowered([])):
        p, log_p = gemskit.softmax(x.to(DEVICE)), gemskit.log_softmax(x.to(DEVICE))
    assert p.max() <= 1 and log_p.max() <= 0, f"{p.max()} and {log_p.max()} for {describe(x)}"
    if certain:
        assert (p.amax(1) == 1).all() and (log_p.amax(1) == 0).all(), describe(x)


@each_file
def test_no_probability_exceeds_1_and_a_certain_token_has_exactly_1(file):
    """A GPU divides and takes exp approximately, so the interpreter alone shows little of this."""
    for_all(certain_tokens(FLOATS[file][:3]), lambda example: check_certain(file, *example))
    vocabularies = [16385] if INTERPRETED else [51865, *range(16385, 300000, 2269)]
    for length in vocabularies:
        check_certain(file, torch.eye(1, length) * 60, certain=True)


def each_row(table, name):
    """By number, since a test's arguments reach the child process as text."""
    ids = [f"{name(row)} {number}" for number, row in enumerate(table)]
    return pytest.mark.parametrize("row", range(len(table)), ids=ids)


def transposed(op, shapes, options, dtype=float32):
    reverse = tuple(Layout(order=tuple(range(len(shape)))[::-1]) for shape in shapes)
    return Case(op, shapes, options, dtype, reverse)


def stretch(shape, outputs, dtype=float32, scales=None):
    options = {"output_size": [outputs], "scales": scales}
    backward = options | {"input_size": shape}
    return (
        Case("upsample_nearest1d", [shape], options, dtype),
        Case("upsample_nearest1d_backward", [[*shape[:2], outputs]], backward, dtype),
    )


def unfold(sizes, dim, size, step, dtype=float32, make=Case):
    options = {"input_sizes": sizes, "dim": dim, "size": size, "step": step}
    shape = list(torch.empty(sizes).unfold(dim, size, step).shape)
    return replace(make("unfold_backward", [shape], options, dtype), special=(-0.0,))


def sliced(sizes, dim, start, step, make=Case):
    options = {"input_sizes": sizes, "dim": dim, "start": start, "end": None, "step": step}
    shape = list(aten.slice(torch.empty(sizes), dim, start, None, step).shape)
    return make("slice_backward", [shape], options)


def softmaxes(forward, backward, shape, dim, dtype=float32, make=Case, **more):
    """Rows of PATHS for all four softmax ops. log_softmax gets values whose softmax underflows, and
    in float32 a maximum that would swallow the log of the sum."""
    one, two = (make("", [shape] * count, {"dim": dim}, dtype) for count in (1, 2))
    hard = {"special": (-200.0,), "shift": 1e4 if dtype == float32 else 0.0}
    return [
        (forward, replace(one, op="softmax", **more)),
        (backward, replace(two, op="softmax_backward", **more)),
        (forward, replace(one, op="log_softmax", **hard | more)),
        (backward, replace(two, op="log_softmax_backward", **more)),
    ]


def log_probs(shape, dim, dtype=float32, make=Case, scale=1.0, **more):
    rows = shape[:dim] + shape[dim + 1 :]
    return replace(make("log_prob", [shape, rows], {"dim": dim, "scale": scale}, dtype), **more)


def stretches(*args, suffix="", **options):
    """Rows of PATHS for both directions."""
    return [(case.op + suffix, case) for case in stretch(*args, **options)]


UPSAMPLE, UPSAMPLE_BACK = "upsample_nearest1d", "upsample_nearest1d_backward"
RESIDENT = "softmax_resident", "softmax_backward_resident"
ODD = "softmax_peeled", "softmax_backward_peeled"
LONG = "softmax_long", "softmax_backward_long"
LONG_PEELED = "softmax_long peel", "softmax_backward_long peel"
SPLIT = "softmax_long split", "softmax_backward_long split"
SPLIT_PEELED = "softmax_long peel split", "softmax_backward_long peel split"
SHIFTED = (Layout(steps=((1, 0), (1, 1), (1, 0))), Layout(steps=((1, 0), (1, 1)), offset=1))
PADDED = (Layout(steps=((1, 0), (1, 7))), Layout())  # rows that 8 divides, cropped by 7
CROPPED = (Layout(), Layout(steps=((1, 0), (1, 1)), offset=1), Layout())  # addmv's mat[:, 1:]
CROWDED = ("_INT32_REACH", "_multiprocessors", "_PATIENCE")

# A path of kernels_nvidia.py, but for its flag `log`, and a call that takes it. The calls lie on
# both sides of the real thresholds and need several programs. The other files must pass them too.
PATHS = [
    ("log_prob", log_probs([700, 3], 1)),
    ("log_prob", log_probs([30, 1000], 1, float16, scale=1 / 0.7, special=(-inf,))),
    ("log_prob", log_probs([9, 9000], 1, float64, scale=0.1, shift=1e7, knobs=("_INT32_REACH",))),
    ("log_prob", log_probs([2, 19, 300], 1, special=(inf, nan))),
    ("log_prob", log_probs([1, 2100, 20], 1, bfloat16, index_dtype=torch.int32)),
    ("log_prob", log_probs([5, 300, 6], 1, make=transposed)),
    ("log_prob_backward peel", log_probs([3, 5, 9001], 2, bfloat16, layouts=SHIFTED)),
    ("log_prob_backward peel", log_probs([40, 257], 1, scale=3.0, layouts=PADDED)),
    *softmaxes(*RESIDENT, [300, 8], 1),
    *softmaxes(*RESIDENT, [2, 16384], 1),
    *softmaxes(*RESIDENT, [40, 33], 1, float16),
    *softmaxes(*RESIDENT, [2, 19, 70], 1),
    *softmaxes(*RESIDENT, [1024, 24], 0, bfloat16),
    *softmaxes(*RESIDENT, [40, 24], 1, make=transposed),
    *softmaxes(*RESIDENT, [150, 40], 0, float16, transposed),
    *softmaxes(*ODD, [9, 1025], 1, bfloat16),
    *softmaxes(*ODD, [3, 5001], 1, float16),
    *softmaxes(LONG[0], SPLIT[1], [2, 16392], 1, float16),
    *softmaxes(LONG[0], SPLIT[1], [2, 31000], 1),
    *softmaxes(*LONG_PEELED, [8, 301], 1, bfloat16, knobs=("_RESIDENT",)),
    *softmaxes(LONG_PEELED[0], SPLIT_PEELED[1], [2, 16387], 1, float16),
    *softmaxes(*SPLIT, [2, 16392], 1),
    *softmaxes(*SPLIT, [2, 16392], 1, float64, knobs=CROWDED),
    *softmaxes(*SPLIT, [2, 1025, 18], 1, float16),
    *softmaxes(*SPLIT, [8193, 3], 0),
    *softmaxes(*SPLIT, [20, 1030], 1, make=transposed),
    *softmaxes(*LONG, [1100, 136], 0, bfloat16, knobs=("_CACHED", "_multiprocessors")),
    *softmaxes(*SPLIT_PEELED, [2, 16387], 1),
    (SPLIT_PEELED[0], Case("softmax", [[2, 50257]], {"dim": 1}, float16, spread=4.0)),
    (SPLIT[0], Case("log_softmax", [[1, 65544]], {"dim": 1}, bfloat16)),
    (SPLIT_PEELED[0], Case("softmax", [[2, 17001]], {"dim": 1}, special=(-inf,), shift=-1e7)),
    (LONG_PEELED[0], Case("softmax", [[3, 17001]], {"dim": 1}, float16, PADDED[:1])),
    (RESIDENT[0], Case("softmax", [[9, 64]], {"dim": 1, "scale": 0.3}, float16, shift=1e3)),
    (ODD[0], Case("softmax", [[3, 1030]], {"dim": 1, "scale": 0.3}, float16, shift=1e3)),
    (SPLIT[0], Case("log_softmax", [[2, 16392]], {"dim": 1, "scale": 0.3}, spread=9.0)),
    (RESIDENT[1], Case("softmax_backward", [[9, 64]] * 2, {"dim": 1, "input_dtype": float16})),
    ("addmv bias", Case("addmv", [[70], [70, 200], [200]], {"beta": 0.1, "alpha": 0.1}, float64)),
    ("addmv bias", transposed("addmv", [[1001], [1001, 9], [9]], {})),
    ("addmv bias peel", Case("addmv", [[], [37, 2001], [2001]], {}, float16)),
    ("addmv bias peel", Case("addmv", [[33], [33, 1024], [1024]], {}, layouts=CROPPED)),
    ("addmv", Case("addmv", [[], [3, 4104], [4104]], {}, float16)),
    ("addmv peel", Case("addmv", [[33], [33, 4101], [4101]], {"beta": -2, "alpha": 3})),
    ("addmv_total", transposed("addmv", [[72], [72, 1100], [1100]], {"beta": 0})),
    *stretches([2, 3, 200], 345),
    *stretches([1, 5, 28], 4),
    *stretches([1, 5, 3], 300, scales=70.0),
    *stretches([1, 2, 4], 8, scales=2.05),
    *stretches([1, 2, 450], 300, scales=0.01),
    *stretches([1, 2, 50], 300, scales=200.0),
    *stretches([1, 3, 300], 2400, float16, suffix="_exact"),
    (f"{UPSAMPLE}_exact", replace(stretch([2, 3, 37], 74)[0], layouts=(Layout(order=(1, 0, 2)),))),
    (UPSAMPLE, transposed(UPSAMPLE, [[1, 70, 90]], {"output_size": [180]})),
    (UPSAMPLE_BACK, transposed(UPSAMPLE_BACK, [[1, 70, 90]], stretch([1, 70, 30], 90)[1].options)),
    (UPSAMPLE_BACK, transposed(UPSAMPLE_BACK, [[1, 9, 111]], stretch([1, 9, 3], 111)[1].options)),
    ("slice_backward", sliced([3, 900], 1, 5, 3)),
    ("slice_backward", sliced([3, 900], 1, 4, 1)),
    ("slice_backward", sliced([3, 90, 7], 1, 5, 1)),
    ("slice_backward", sliced([3, 90, 7], 1, 5, 2)),
    ("slice_backward", sliced([70, 140], 1, 1, 2, transposed)),
    ("slice_backward", sliced([300, 72], 0, 40, 100, transposed)),
    ("unfold_backward", unfold([2, 70, 72], 1, 4, 8)),
    ("unfold_backward flat", unfold([3, 701], 1, 3, 4)),
    ("unfold_backward flat", unfold([3, 107, 5], 1, 25, 10)),
    ("unfold_backward", unfold([70, 30], 1, 4, 2, make=transposed)),
    ("unfold_backward", unfold([2, 30, 70], 1, 7, 1, bfloat16)),
    ("unfold_backward flat", unfold([2, 300], 1, 64, 3, float16)),
    ("unfold_backward flat", unfold([2, 150], 1, 140, 1)),
    ("unfold_backward", unfold([2, 70, 8], 1, 64, 3)),
    ("unfold_backward", unfold([2, 700], 1, 16, 8)),
]  # fmt: skip
PATHS = [(path, replace(case, knobs=("_SMALL", *case.knobs))) for path, case in PATHS]


FILE_PATHS = [
    pytest.param(file, row, id=f"{file}-{case.op} by {path} {row}")
    for file in FILES
    for row, (path, case) in enumerate(PATHS)
    if written_for(file, case.op, case.options.get("scale", 1))
]


@pytest.mark.parametrize("file, row", FILE_PATHS)
def test_every_path(file, row):
    path, case = PATHS[row]
    if case.dtype not in FLOATS[file]:
        case = replace(case, dtype=float16)
    paths = [taken.replace(" log", "").replace(" exact", "") for taken in check(case, file)]
    if file == "nvidia":
        assert path in paths, f"it took {paths}, not {path!r}"


DIFFERENTIATED = [
    transposed("softmax", [[3, 4]], {"dim": 1, "scale": 0.3}),
    transposed("log_softmax", [[3, 4]], {"dim": 1, "scale": 0.3}),
    transposed("softmax", [[3, 4]], {"dim": 0}),
    transposed("softmax_backward", [[2, 3]] * 2, {"dim": 1}),
    transposed("log_softmax", [[3, 4]], {"dim": 0}),
    transposed("log_softmax_backward", [[2, 3]] * 2, {"dim": 1}),
    transposed("addmv", [[1], [3, 2], [2]], {"beta": 0.3, "alpha": -2}),
    *stretch([1, 2, 4], 8, scales=2.05),
    sliced([2, 7], 1, 1, 2),
    Case("slice_backward", [[]], {"input_sizes": [5], "dim": 0, "start": 3, "end": 0, "step": -2}),
    unfold([7, 2], 0, 3, 2),
]


@only_nvidia
@each_row(DIFFERENTIATED, lambda case: case.op)
def test_gradients_of_every_order(row):
    case = replace(DIFFERENTIATED[row], dtype=float64)
    inputs = [x.requires_grad_() for x in case.inputs()]
    with served_by("nvidia", case.op):
        op = functools.partial(getattr(gemskit, case.op), **case.options)
        assert torch.autograd.gradcheck(op, inputs, fast_mode=True, check_batched_grad=True)
        assert torch.autograd.gradgradcheck(op, inputs, fast_mode=True)


@pytest.mark.parametrize("file", [*FILES, "aten"])
def test_log_prob_has_gradients_of_every_order_whoever_serves_it(file):
    x = torch.randn(3, 4, 2, dtype=float64, device=DEVICE, requires_grad=True)
    index = tensor([[0, 3], [2, 1], [1, 1]], device=DEVICE)
    ops = ["log_prob"] if file in ("nvidia", "aten") else []  # the vendors' files lack it
    with served_by(file, *ops):
        op = functools.partial(gemskit.log_prob, index=index, dim=1, scale=0.7, ignore_index=2)
        assert torch.autograd.gradcheck(op, x, fast_mode=True, check_batched_grad=True)
        assert torch.autograd.gradgradcheck(op, x, fast_mode=True)


@pytest.mark.parametrize("file", ["nvidia", "aten"] if "nvidia" in FILES else ["aten"])
def test_the_gradient_of_a_masked_an_ignored_and_a_stray_index(file):
    x = tensor([[0, -inf, 0], [nan, inf, 0], [1, 2, 3], [1, 2, 3]], device=DEVICE)
    with served_by(file, "log_prob"):
        y = gemskit.log_prob(x.requires_grad_(), tensor([1, -100, 3, -1], device=DEVICE))
        [dx] = torch.autograd.grad(y, x, tensor([1, nan, 1, 0], device=DEVICE))
    assert_same(y.detach(), tensor([-inf, 0, nan, nan]))
    assert_same(dx, tensor([[-0.5, 1, -0.5], [0, 0, 0], [nan] * 3, [nan] * 3]))


@only_nvidia
@pytest.mark.parametrize("dtype", [bfloat16, float32], ids=str)
@pytest.mark.parametrize("length", [3, 1001])
def test_a_large_weight_lifts_the_gradient_of_a_probability_that_underflows(dtype, length):
    x = zeros(2, length, dtype=dtype)
    x[0, 1:] = -88  # a probability that is subnormal in float32
    x[1, 1:] = -110  # and one that is 0 there
    index, grad = tensor([0, 0]), tensor([4.0, 2.0**40])
    expected = log_prob_gradient_reference(grad.double(), x.double(), index)
    with served_by("nvidia", "log_prob"):
        logits = x.to(DEVICE).requires_grad_()
        y = gemskit.log_prob(logits, index.to(DEVICE))
        [dx] = torch.autograd.grad(y, logits, grad.to(DEVICE))
    assert_right(dx, *expected)


@pytest.mark.parametrize("op", ["softmax", "log_softmax"])
@each_file
def test_widening_has_no_cast_pass_forward_or_backward(file, op):
    x, grad = Case(op, [[3, 40]] * 2, {}).inputs()
    x = x.half().requires_grad_()
    with served_by(file, op) as paths, torch.autograd.profiler.profile() as profile:
        y = getattr(gemskit, op)(x, -1, float32)
        y.backward(grad)
    assert len(paths) == 2
    assert not [event for event in profile.function_events if event.name == "aten::_to_copy"]
    reference = OPS[f"{op}_backward"][1]
    assert_right(x.grad, *reference(grad.cpu().double(), y.detach().cpu().double(), -1))


# ---- Inputs that have broken other kernels -------------------------------------------------------

LOW = torch.finfo().min
RAMP = torch.arange(4.0).view(1, 1, 4)
CANCELLING = tensor([8.0, -8]).repeat_interleave(2**14).half()  # each half overflows float16
KNOWN = [  # op, arguments, keywords, result
    ("log_prob", [tensor([[0.0, -200], [0, -200]]), tensor([0, 1])], {}, [0, -200]),
    ("log_prob", [tensor([0.0, 1, 2]) - 1e7, tensor(0)], {}, -2.40760596),
    ("log_prob", [tensor([LOW] * 4), tensor(3)], {"scale": 2}, -1.38629436),
    ("log_prob", [tensor([[-inf, -inf], [inf, 0], [nan, 0]]), tensor([1, 1, 1])], {}, [nan] * 3),
    ("log_prob", [zeros(3, 2), tensor([1, -100, 0])], {"ignore_index": 1}, [0, nan, -0.69314718]),
    ("log_prob", [tensor([-inf] * 20000 + [0, 0]).half(), tensor(20001)], {}, -0.69314718),
    ("log_prob", [tensor(5.0), tensor(0)], {}, 0),
    ("log_prob", [zeros(2, 0), tensor([0, -100])], {}, [nan, 0]),
    ("softmax", [zeros(3, 2), 0], {}, [[1 / 3] * 2] * 3),
    ("softmax", [torch.arange(6.0).view(2, 3).T], {}, [[0.04742587, 0.95257413]] * 3),
    ("softmax", [tensor([[-inf, -inf], [inf, 0], [nan, 0], [-inf, 0]])], {},
     [[nan] * 2] * 3 + [[0, 1]]),
    ("softmax", [tensor([-inf] * 131070 + [0, 0])], {}, [0] * 131070 + [0.5, 0.5]),
    *[("softmax", [tensor([0] * (n - 1) + [nan])], {}, [nan] * n) for n in (20000, 20001)],
    ("softmax", [tensor([0.0, 1, 2]) - 1e7], {}, [0.09003057, 0.24472847, 0.66524096]),
    ("softmax", [tensor([LOW] * 4)], {}, [0.25] * 4),
    ("softmax", [tensor([0, 1e300], dtype=float64)], {}, [0, 1]),
    ("softmax", [tensor(5.0), 0], {}, 1),
    ("softmax", [zeros(2).half(), 0, True], {}, [0.5, 0.5]),
    ("softmax", [tensor([0, 0]), 0, float32], {}, [0.5, 0.5]),
    ("softmax_backward", [torch.eye(2), tensor([[0.5, 0.25], [0.5, 0.75]]).T, 1], {},
     [[0.25, -0.25], [-0.1875, 0.1875]]),
    ("log_softmax", [tensor([0.0, -200])], {}, [0, -200]),
    ("log_softmax", [tensor([0.0, 1, 2]) - 1e7], {}, [-2.40760596, -1.40760596, -0.40760596]),
    ("log_softmax", [tensor([[-inf, 0], [-inf, -inf], [nan, 0], [inf, 0]])], {},
     [[-inf, 0]] + [[nan] * 2] * 3),
    ("log_softmax", [tensor([-inf] * 131070 + [0, 0])], {}, [-inf] * 131070 + [-0.69314718] * 2),
    ("log_softmax", [tensor([-200.0] * 131070 + [0, 0]) - 1e7], {},
     [-200.69314718] * 131070 + [-0.69314718] * 2),
    ("log_softmax", [tensor([LOW] * 4)], {}, [-1.38629436] * 4),
    ("log_softmax", [tensor([0, 1e300], dtype=float64)], {}, [-1e300, 0]),
    ("log_softmax", [tensor(5.0), 0], {}, 0),
    ("log_softmax", [tensor([[5.0], [-7]])], {}, [[0], [0]]),
    ("log_softmax", [zeros(2).half(), 0, True], {}, [-0.69314718] * 2),
    ("log_softmax", [tensor([0, 0]), 0, float32], {}, [-0.69314718] * 2),
    ("softmax", [tensor([LOW] * 4)], {"scale": 2}, [0.25] * 4),
    ("log_softmax", [tensor([1000.0, 1004]).bfloat16(), 0, True], {"scale": 0.25},
     [-1.31326169, -0.31326169]),
    ("log_softmax_backward", [ones(2), tensor([-inf, 0]), 0], {}, [1, -1]),
    ("log_softmax_backward", [tensor(3.0), tensor(0.0), 0], {}, 0),
    ("addmv", [tensor([nan, inf]), ones(2, 3), ones(3)], {"beta": 0}, [3, 3]),
    ("addmv", [ones(2), ones(2, 3) * nan, ones(3)], {"alpha": 0}, [1, 1]),
    ("addmv", [ones(1), ones(1, 1), ones(1)], {"beta": 2**70, "alpha": 0}, [2.0**70]),
    ("addmv", [ones(5), ones(5, 0), ones(0)], {"beta": 3}, [3] * 5),
    ("addmv", [ones(1).half(), ones(1, 4100).half(), ones(4100).half()], {"beta": 0}, [4100]),
    ("addmv", [ones(1).half(), CANCELLING[None], ones(2**15).half()], {}, [1]),
    ("upsample_nearest1d", [RAMP, None, 2.05], {}, [[[0, 0, 0, 1, 1, 2, 2, 3]]]),
    ("upsample_nearest1d", [RAMP, 8], {}, [[[0, 0, 1, 1, 2, 2, 3, 3]]]),
    ("upsample_nearest1d", [RAMP, (4,), 1.2], {}, [[[0, 0, 1, 2]]]),
    ("upsample_nearest1d", [RAMP, 2, nan], {}, [[[0, 2]]]),
    ("upsample_nearest1d", [RAMP, 2, -3.0], {}, [[[0, 2]]]),
    ("upsample_nearest1d", [RAMP, 3, inf], {}, [[[0, 0, 0]]]),
    ("upsample_nearest1d", [RAMP, 3, 1e-300], {}, [[[0, 3, 3]]]),
    ("upsample_nearest1d_backward", [ones(1, 1, 8), 8, RAMP.shape, 2.05], {}, [[[3, 2, 2, 1]]]),
    ("upsample_nearest1d_backward", [ones(1, 1, 3), 3, RAMP.shape, inf], {}, [[[3, 0, 0, 0]]]),
    ("upsample_nearest1d_backward", [ones(1, 1, 3), 3, RAMP.shape, 1e-300], {}, [[[1, 0, 0, 2]]]),
    ("slice_backward", [tensor([1.0, 2]), [5], 0, 2, 2**63 - 1, 2], {}, [0, 0, 1, 0, 2]),
    ("slice_backward", [tensor([1.0, 2]), [5], 0, -100, 2, 1], {}, [1, 2, 0, 0, 0]),
    ("slice_backward", [tensor([1.0, 2]), [5], 0, 3, 0, -2], {}, [0, 2, 0, 1, 0]),
    ("slice_backward", [ones(0), [3], 0, 1, 1, 1], {}, [0, 0, 0]),
    ("slice_backward", [ones(1), [3], 0, None, None, -(2**70)], {}, [0, 0, 1]),
    ("unfold_backward", [ones(1).expand(3, 3), [8], 0, 3, 2], {}, [1, 1, 2, 1, 2, 1, 1, 0]),
    ("unfold_backward", [ones(1, 2), [3], 0, 2, 2**63 - 1], {}, [1, 1, 0]),
    ("unfold_backward", [ones(1), [], 0, 1, 1], {}, 1),
]  # fmt: skip


def on_device(args):
    """With the same strides, which `to` does not keep for an expanded tensor."""
    moved = []
    for x in args:
        if torch.is_tensor(x) and x.layout == torch.strided and not x.is_meta:
            storage = x.new_empty(0).set_(x.untyped_storage()).to(DEVICE, copy=True)
            x = storage.as_strided(x.shape, x.stride(), 0)
        moved.append(x)
    return moved


@each_row(KNOWN, lambda row: row[0])
@pytest.mark.parametrize("file", [*FILES, "aten"])
def test_known_answer(file, row):
    op, args, keywords, expected = KNOWN[row]
    if file == "aten" and op == "upsample_nearest1d_backward":
        pytest.skip("aten's backward is not its forward's transpose here")
    empty = keywords.get("alpha") == 0 or any(torch.is_tensor(x) and not x.numel() for x in args)
    by_aten = args[0].dtype == float64 and float64 not in FLOATS.get(file, [])
    by_aten |= file != "aten" and not written_for(file, op, keywords.get("scale", 1))
    must_launch = [] if empty or by_aten else [op]
    with served_by(file, *must_launch):
        result = getattr(gemskit, op)(*on_device(args), **keywords).cpu()
    expected = tensor(expected, dtype=result.dtype)
    torch.testing.assert_close(result, expected, rtol=1e-6, atol=0, equal_nan=True)


@each_file
def test_the_parts_of_a_half_row_sum_in_float32(file):
    mat = CANCELLING[None].to(DEVICE) * 64  # any 128 neighbours overflow float16
    with served_by(file, "addmv"):
        assert gemskit.addmv(mat[0, 0], mat, torch.ones_like(mat[0])) == 512


@each_file
def test_overlapping_half_windows_sum_in_float32(file):
    dtype = bfloat16 if bfloat16 in FLOATS[file] else float16
    grad = torch.full((300, 300), 1 if dtype == bfloat16 else 15, dtype=dtype, device=DEVICE)
    with served_by(file, "unfold_backward"):
        assert gemskit.unfold_backward(grad, [599], 0, 300, 1)[299] == grad[0, 0].item() * 300


@only_nvidia
@pytest.mark.parametrize("op", FROM_LOGITS)
@pytest.mark.parametrize("length", [1029, 16392, 16395, 41001])
def test_one_nan_or_inf_spoils_its_whole_row_wherever_it_lies(op, length):
    """On an edge of a peeled row, in its body, or in one part. A GPU's max drops a NaN."""
    x = zeros(5, length, dtype=float16, device=DEVICE)
    x[1, 0], x[2, length // 2], x[3, -1], x[4, 0] = nan, nan, nan, inf
    inputs = [x, zeros(5, dtype=torch.int64, device=DEVICE) + 9] if op == "log_prob" else [x]
    with served_by("nvidia", op, **lowered(["_SMALL"])):
        y = getattr(gemskit, op)(*inputs)
    assert y[0].isfinite().all() and y[1:].isnan().all()


@each_file
def test_rank_64(file):
    check(transposed("softmax", [[1] * 56 + [2] * 8], {"dim": 60}), file)


@pytest.mark.parametrize("rows, stride", [(3, 2**30), (5, 2**29)])
@each_file
def test_offsets_past_2_to_the_31(file, rows, stride):
    x = torch.empty(2**31 + 8, dtype=float16, device=DEVICE).as_strided((rows, 8), (stride, 1))
    x.copy_(torch.randn(rows, 8))
    calls = [
        ("log_prob", [x, x.argmax(1)], {"dim": 1}),
        ("log_prob", [x, x.argmax(0)], {"dim": 0}),
        *((op, [x], {"dim": dim}) for op in ("softmax", "log_softmax") for dim in (0, 1)),
        ("softmax_backward", [x, x], {"dim": 0}),
        ("log_softmax_backward", [x, x], {"dim": 1}),
        ("addmv", [x[:, 0], x, x[0]], {}),
        ("upsample_nearest1d", [x[None]], {"output_size": [8]}),
        ("upsample_nearest1d_backward", [x[None]], stretch([1, rows, 8], 8)[1].options),
        ("slice_backward", [x], sliced([rows + 1, 8], 0, 1, 1).options),
        ("unfold_backward", [x], unfold([rows * 8], 0, 8, 8).options),
    ]
    for op, inputs, options in calls:
        if op in ops_of(file):
            check(Case(op, [], options, float16), file, inputs)


def need_16_gib():
    if "nvidia" not in set_up() or torch.cuda.mem_get_info()[0] < 2**34:
        pytest.skip("needs an NVIDIA GPU with 16 GiB free")


@gpu
@pytest.mark.parametrize(
    "file, rows", [*((file, 2**21 + 1) for file in FILES), (FILES[0], 2**21 - 2**15 + 1)]
)
def test_either_side_of_2_to_the_31_elements(file, rows):
    need_16_gib()
    x = zeros(rows, 1024, dtype=float16, device=DEVICE)
    ramp = torch.arange(1024, device=DEVICE).half() % 4
    ops = ops_of(file)
    with served_by(file, *ops):
        if "softmax" in ops:
            assert (gemskit.softmax(x)[-1] == 1 / 1024).all()
            assert (gemskit.softmax(x.view(-1, rows))[-1] == 2**-21).all()
            assert (gemskit.log_softmax(x)[-1] == tensor(-math.log(1024)).half()).all()
        x[-1] = ramp
        if "softmax" in ops:
            expected = (ramp * (ramp.float() - 3584)).half()
            assert torch.equal(gemskit.softmax_backward(x, x, 1)[-1], expected)
            y = x[:1].expand_as(x)
            assert torch.equal(gemskit.log_softmax_backward(x, y, 1)[-1], ramp - 1536)
        if "log_prob" in ops:
            logits = x.detach().requires_grad_()
            y = gemskit.log_prob(logits, zeros(rows, dtype=torch.int32, device=DEVICE))
            [dx] = torch.autograd.grad(y.sum(), logits)
            log_p = ramp.float().log_softmax(0)
            of_zeros, of_ramp = -math.log(1024), log_p[0].item()
            torch.testing.assert_close(y[-2:], tensor([of_zeros, of_ramp], device=DEVICE))
            torch.testing.assert_close(dx[-1, 1:], -log_p.exp().half()[1:])
            del dx
        if "addmv" in ops:
            assert gemskit.addmv(ramp[1], x, torch.ones_like(ramp))[-2:].tolist() == [1, 1537]
        if "upsample_nearest1d" in ops:
            assert torch.equal(gemskit.upsample_nearest1d(x[None], 1024)[0, -1], ramp)
            assert gemskit.upsample_nearest1d_backward(x[None], 1024, [1, rows, 1])[0, -1] == 1536
        if "slice_backward" in ops:
            assert torch.equal(gemskit.slice_backward(x, [rows, 1025], 1, 1, None, 1)[-1, 1:], ramp)
        if "unfold_backward" in ops:
            length = rows * 512 + 512
            assert torch.equal(gemskit.unfold_backward(x, [length], 0, 1024, 512)[-1024:], ramp)
            corner = gemskit.unfold_backward(ramp[:3], [rows, 1026], 1, 3, 1)[-1, -3:]
            assert corner.tolist() == [3, 3, 2]


@gpu
@only_nvidia
def test_one_huge_window():
    need_16_gib()
    one = ones(1, dtype=float16, device=DEVICE)
    windows = [(2**29, 2), (2**30 + 8, 2**30 - 8), (2**31 + 8, 2**31 - 8), (2**31 + 8, 2**31)]
    for size, step in windows:
        with served_by("nvidia", "unfold_backward"):
            result = gemskit.unfold_backward(one, [size + 1], 0, size, step)
        assert (result[:-1] == 1).all() and result[-1] == 0, (size, step)


@gpu
@each_file
def test_past_a_grids_y_limit_and_float32s_exact_integers(file):
    x = ones(1, 262144, 2, device=DEVICE)
    inputs, outputs = 7000003, 2**24 + 2**22 + 5
    index = sources(inputs, [outputs], None).to(DEVICE)
    with served_by(file, "upsample_nearest1d"):
        assert (gemskit.upsample_nearest1d(x, 4) == 1).all()
        ramp = torch.arange(inputs, dtype=float32, device=DEVICE)[None, None]
        assert torch.equal(gemskit.upsample_nearest1d(ramp, outputs).flatten().long(), index)
        grad = ones(1, 1, outputs, device=DEVICE)
        counts = gemskit.upsample_nearest1d_backward(grad, outputs, ramp.shape)
    assert torch.equal(counts.flatten().long(), index.bincount(minlength=inputs))


# ---- out=, and errors ----------------------------------------------------------------------------


@each_file
def test_out_of_addmv_is_filled_whatever_its_layout_or_aliases(file):
    mat = torch.randn(70, 70, device=DEVICE)
    with served_by(file, "addmv"):
        for alias in ("none", "input", "vec", "mat", "stepped", "empty"):
            bias, vec, own = mat[0].clone(), mat[1].clone(), mat.clone()
            outs = {"input": bias, "vec": vec, "mat": own[0], "stepped": mat.new_ones(140)[::2]}
            out = outs.get(alias, mat.new_ones(0 if alias == "empty" else 70))
            expected, version = gemskit.addmv(bias, own, vec, beta=2), out._version
            assert gemskit.addmv_out(bias, own, vec, beta=2, out=out) is out
            assert torch.equal(out, expected) and out._version > version


@each_file
def test_out_of_slice_backward_keeps_its_layout(file):
    grad = torch.randn(2, 3, device=DEVICE)
    with served_by(file, "slice_backward"):
        for step in (2, -2):
            for out in (grad.new_ones(4, 3), grad.new_ones(3, 4).T):
                strides, args = out.stride(), (grad, [4, 3], 0, None, None, step)
                assert gemskit.slice_backward_out(*args, out) is out and out.stride() == strides
                assert torch.equal(out, gemskit.slice_backward(*args))


@each_file
def test_a_cached_plan_serves_only_calls_like_its_own(file):
    x = torch.randn(4, 4, device=DEVICE)
    with served_by(file, "softmax", "slice_backward"):
        for view in (x, x.T, x.half(), x[:2], x[2:], torch._neg_view(x)):  # the last is negated
            for dim in (0, 1):
                torch.testing.assert_close(gemskit.softmax(view, dim), view.softmax(dim))
                torch.testing.assert_close(gemskit.log_softmax(view, dim), view.log_softmax(dim))
        gemskit.slice_backward(x, [4, 5], 1, 0, 4, 1)
        with pytest.raises(TypeError, match="input_sizes"):
            gemskit.slice_backward(x, [4, 5.0], 1, 0, 4, 1)


@each_file
def test_the_gradient_of_mat_is_scaled_last_and_is_zero_for_alpha_0(file):
    mat = torch.full((1, 1), 2**-10, dtype=float16, device=DEVICE, requires_grad=True)
    small = mat[0].detach()
    with served_by(file, "addmv"):
        for vec, alpha, expected in ((small, 1024, 128), (small * nan, 0, 0)):
            result = gemskit.addmv(small, mat, vec, alpha=alpha)
            assert torch.autograd.grad(result, mat, small * 0 + 128)[0].item() == expected


@each_file
def test_a_tensor_given_as_a_number_is_read_on_every_call(file):
    x, beta = ones(1, 1, device=DEVICE), tensor(2.0)
    with served_by(file, "addmv"):
        assert [gemskit.addmv(x[0], x, x[0], beta=beta.add_(1)).item() for _ in range(2)] == [4, 5]


V, M, SIGNAL = ones(3), ones(3, 3), ones(1, 1, 4)
ERRORS = [  # op, arguments, the error, words in its message
    ("log_prob", [M, V.long(), 2], IndexError, "dim"),
    ("log_prob", [M, [0, 1, 2]], TypeError, "index"),
    ("log_prob", [M.long(), V.long()], RuntimeError, "input.*int64"),
    ("log_prob", [M, V], RuntimeError, "index is torch.float32.*int64 or int32"),
    ("log_prob", [M, V.long().to("meta")], RuntimeError, "index.*meta"),
    ("log_prob", [M, V.long()[:, None]], RuntimeError, r"index.*\[3, 1\].*\[3\]"),
    ("softmax", [M, 2], IndexError, r"dim .*\[-2, 1\].* 2"),
    ("softmax", [M, "1"], TypeError, "dim"),
    ("softmax", [[1.0, 2.0]], TypeError, "input"),
    ("softmax", [M.long()], RuntimeError, "int64"),
    ("softmax", [M, 0, True], RuntimeError, "half_to_float.*float32"),
    ("softmax", [M, 0, torch.int32], RuntimeError, "dtype.*int32"),
    ("softmax", [M.to_sparse()], RuntimeError, "input.*sparse"),
    ("softmax_backward", [M, V, 0], RuntimeError, r"grad_output.*\[3, 3\].*\[3\]"),
    ("softmax_backward", [M.half(), M, 0], RuntimeError, "grad_output.*float16"),
    ("softmax_backward", [M, M, -3], IndexError, "dim"),
    ("addmv", [V, M, ones(4)], RuntimeError, r"mat and vec.*\[3, 3\].*\[4\]"),
    ("addmv", [V, V, V], RuntimeError, "mat"),
    ("addmv", [ones(2), M, V], RuntimeError, r"input .*\[2\].*broadcast to \[3\]"),
    ("addmv", [M, M, V], RuntimeError, r"input .*\[3, 3\].*broadcast to \[3\]"),
    ("addmv", [V, M.half(), V], RuntimeError, "mat.*float16"),
    ("addmv", [V, M, V.to("meta")], RuntimeError, "vec.*meta"),
    ("upsample_nearest1d", [M, 4], RuntimeError, r"input.*\[3, 3\]"),
    ("upsample_nearest1d", [SIGNAL], RuntimeError, "without output_size, scales .*None"),
    ("upsample_nearest1d", [SIGNAL, 0], RuntimeError, "output_size"),
    ("upsample_nearest1d", [SIGNAL, -1], RuntimeError, "output_size.*-1"),
    ("upsample_nearest1d", [SIGNAL, [2, 2]], RuntimeError, "output_size"),
    ("upsample_nearest1d", [SIGNAL, 2**62], RuntimeError, "overflow"),
    ("upsample_nearest1d", [SIGNAL, 4, "2"], TypeError, "scales"),
    ("upsample_nearest1d", [SIGNAL, None, nan], RuntimeError, "scales must be .*finite: nan"),
    ("upsample_nearest1d", [SIGNAL, None, inf], RuntimeError, "scales must be .*finite: inf"),
    ("upsample_nearest1d", [SIGNAL, None, -1], RuntimeError, "scales must be positive.*-1"),
    ("upsample_nearest1d_backward", [SIGNAL, 5, [1, 1, 2]], RuntimeError, r"grad_output.*5"),
    ("upsample_nearest1d_backward", [SIGNAL, 4, [1, 2]], RuntimeError, "input_size"),
    ("slice_backward", [V, [4], 0, 0, 2, 1], RuntimeError, r"grad_output .*\[3\].* to \[2\]"),
    ("slice_backward", [V, [4], 0, 0, 3, 0], ValueError, "step"),
    ("slice_backward", [V, [4], 1, 0, 3, 1], IndexError, "dim"),
    ("slice_backward", [V, [], 0, 0, 3, 1], IndexError, "dim"),
    ("slice_backward", [V, [-4], 0, 0, 3, 1], RuntimeError, "input_sizes.*-4"),
    ("slice_backward", [V, [2**63], 0, 0, 3, 1], RuntimeError, "input_sizes"),
    ("slice_backward", [V, 4, 0, 0, 3, 1], TypeError, "input_sizes"),
    ("slice_backward", [V, [4], 0, 0.5, 3, 1], TypeError, "start"),
    ("unfold_backward", [ones(5, 2), [4], 0, 2, 1], RuntimeError, r"grad_in .*\[5, 2\].*\[3, 2\]"),
    ("unfold_backward", [M, [5], 0, 3, 0], ValueError, "step"),
    ("unfold_backward", [M, [5], 0, 3, -1], ValueError, "step"),
    ("unfold_backward", [M, [5], 0, 2**62, 1], RuntimeError, "size"),
    ("unfold_backward", [M, [5], 0, -3, 1], RuntimeError, "size.*-3"),
]  # fmt: skip
ERRORS += [(f"log_{op}", *rest) for op, *rest in ERRORS if "softmax" in op]
with_and_without_kernels = pytest.mark.parametrize("file", [FILES[0], "aten"])


@each_row(ERRORS, lambda row: row[0])
@with_and_without_kernels
def test_bad_input(file, row):
    op, args, error, words = ERRORS[row]
    with served_by(file) as paths, pytest.raises(error, match=words):
        getattr(gemskit, op)(*on_device(args))
    assert not paths


@pytest.mark.parametrize("op", FROM_LOGITS)
@with_and_without_kernels
def test_a_scale_is_any_positive_finite_number(file, op):
    x = tensor([[-inf, 0, -1]], device=DEVICE)
    inputs = [x, x.argmax(1)] if op == "log_prob" else [x]
    _, reference = OPS[op]
    with served_by(file):
        for scale in 0, -1.0, inf, nan, 10**400, 1j:
            with pytest.raises(ValueError, match="scale must be a positive, finite number"):
                getattr(gemskit, op)(*inputs, scale=scale)
        for scale in 1e-300, 1e-30, 1e30, 1e300:  # the first and the last are beyond float32
            expected = reference(x.cpu().double(), *[t.cpu() for t in inputs[1:]], -1, scale=scale)
            assert_right(getattr(gemskit, op)(*inputs, scale=scale), *expected)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@with_and_without_kernels
def test_a_nested_tensor_is_refused_unless_it_is_jagged(file):
    rows = [torch.randn(n, 3, device=DEVICE) for n in (2, 4)]
    with served_by(file):
        jagged = gemskit.softmax(torch.nested.nested_tensor(rows, layout=torch.jagged))
        torch.testing.assert_close(jagged.values(), torch.cat(rows).softmax(-1))
        with pytest.raises(RuntimeError, match=r"input.*nested"):
            gemskit.softmax(torch.nested.nested_tensor(rows))


BAD_OUTS = [  # out, keywords, the error, words in its message
    (zeros(4), {}, RuntimeError, r"out.*\[4\].*\[3\]"),
    (zeros(3).half(), {}, RuntimeError, "out.*float16"),
    (zeros(1).expand(3), {}, RuntimeError, "more than one element"),
    (zeros(3).requires_grad_(), {}, RuntimeError, "gradient"),
    (zeros(3), {"beta": "1"}, TypeError, "beta"),
    (zeros(3), {"alpha": 1j}, RuntimeError, "alpha"),
]


@each_row(BAD_OUTS, lambda row: "addmv")
@with_and_without_kernels
def test_bad_out_is_left_alone(file, row):
    out, keywords, error, words = BAD_OUTS[row]
    target = on_device([out.detach()])[0].requires_grad_(out.requires_grad)
    with served_by(file), pytest.raises(error, match=words):
        gemskit.addmv(*on_device([V, M, V]), out=target, **keywords)
    assert not target.any()


@with_and_without_kernels
def test_an_inference_tensor_is_no_out_outside_inference_mode(file):
    with torch.inference_mode():
        out = zeros(3, device=DEVICE)
    with served_by(file), pytest.raises(RuntimeError, match="out is an inference tensor"):
        gemskit.addmv(*on_device([V, M, V]), out=out)
    assert not out.any()


# ---- A process of their own ----------------------------------------------------------------------
# Triton interprets either every kernel of a process or none, and the tests patch it and torch. So
# pytest writes each test as a line of Python, `test_rank_64(file='nvidia')`, to a child process,
# which prints whatever it has to say and then that line with "passed", "skipped" or "failed".

pytestmark = pytest.mark.filterwarnings("ignore:::triton.runtime.interpreter")


def pytest_load_initial_conftests():
    """Called only under `-p test_gemskit`."""
    settings.register_profile("fuzz", FRESH)
    set_up()


@pytest.fixture(scope="module")
def gemskit_process():
    command = [sys.executable, "-u", __file__, "--call", "-"]
    environment = os.environ | {"PYTHONSAFEPATH": "1"}  # a types.py beside us is not Python's
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=environment, text=True, bufsize=1, **pipes) as process:
        yield process
        process.kill()


@pytest.fixture(autouse=True)
def where_it_runs(request):
    if request.config.pluginmanager.has_plugin("test_gemskit"):
        set_up()
        torch.manual_seed(0)
        request.addfinalizer(torch.cuda.empty_cache)
    else:
        child = request.getfixturevalue("gemskit_process")
        name = request.function.__name__
        request.node.obj = lambda **arguments: ask(child, f"{name}(**{arguments})")


def ask(child, call):
    said = ""
    if child.poll() is None:
        print(call, file=child.stdin)
    for line in child.stdout:
        if line == f"{call} passed\n":
            return
        if line == f"{call} skipped\n":
            pytest.skip(said.strip().splitlines()[-1])
        if line == f"{call} failed\n":
            pytest.fail(said, pytrace=False)
        said += line
    pytest.fail(f"{said}The process that runs the tests ended with {child.wait()}", pytrace=False)


def answer(call):
    """Returns whether it did not fail."""
    set_up()
    torch.manual_seed(0)
    try:
        eval(call)
        outcome = "passed"
    except pytest.skip.Exception as reason:
        print(reason)
        outcome = "skipped"
    except (Exception, pytest.fail.Exception):
        traceback.print_exc()
        outcome = "failed"
    torch.cuda.empty_cache()
    print(f"\n{call} {outcome}")
    return outcome != "failed"


# ---- Fuzzing -------------------------------------------------------------------------------------

SHRINKING, HUNG = 20, 300  # seconds for making a failure smaller, and for one example
VARIANTS = 0 if INTERPRETED else 31  # of each drawn case, to get more out of its compile


def fuzz_one_core(jobs, seconds, reports):
    """Reports (file, paths) for each example that passes, and in the end any failure as text."""
    torch.set_num_threads(1)
    deadline = failure = None
    seeds = set()

    def holds(example):
        nonlocal deadline, failure
        file, case = example
        if deadline and time.monotonic() > deadline:
            raise KeyboardInterrupt  # nothing else stops hypothesis early
        if case.seed in seeds and not failure:
            return  # hypothesis follows each example with near copies, which find little
        seeds.add(case.seed)
        faulthandler.dump_traceback_later(HUNG, exit=True)
        try:
            for call in case, *map(case.variant, range(1, VARIANTS + 1)):
                reports.put((file, check(call, file)))
        except Exception as error:
            if error.__cause__ and not INTERPRETED:
                deadline = time.monotonic()  # after a fault on a GPU, every call fails
            elif not failure:
                deadline = time.monotonic() + SHRINKING
            failure = traceback.format_exc()
            raise
        if deadline is None:  # the first example pays for starting up
            deadline = time.monotonic() + seconds

    each = [st.tuples(st.just(file), cases(op, dtype, file)) for file, op, dtype in jobs]
    endless = settings(
        FRESH, max_examples=10**9, report_multiple_bugs=False, verbosity=Verbosity.quiet
    )
    try:
        for_all(st.one_of(each), holds, endless)
    except BaseException as stop:
        if failure:
            reports.put(failure)
        elif not isinstance(stop, KeyboardInterrupt):
            raise


def fuzz(jobs, seconds, cores):
    """Returns what went wrong, if anything. A core keeps to a few jobs, to reuse its compiles."""
    context = multiprocessing.get_context("spawn")
    reports = context.Queue()
    workers = []
    for core in range(cores):
        first = len(jobs) * core // cores
        last = len(jobs) * (core + 1) // cores
        arguments = (jobs[first : max(last, first + 1)], seconds, reports)
        workers.append(context.Process(target=fuzz_one_core, args=arguments, daemon=True))
        workers[-1].start()

    passed = collections.Counter()  # examples, by file
    reached = collections.Counter()  # and by path
    launched = 0
    start = time.time()
    shown = 0  # seconds
    while any(worker.is_alive() for worker in workers) or not reports.empty():
        with contextlib.suppress(queue.Empty):
            report = reports.get(timeout=0.2)
            if isinstance(report, str):
                return report
            file, paths = report
            passed[file] += 1
            if paths:
                launched += 1
            reached.update(f"{file} {path}" for path in set(paths))
        if any(worker.exitcode for worker in workers):
            break
        if time.time() - start > shown + 5:
            shown += 5
            print(f"{shown} s: {passed.total()} examples passed", flush=True)
    for worker in workers:
        if worker.exitcode:
            return f"A worker ended with {worker.exitcode}"
    for path, count in sorted(reached.items()):
        print(f"{count:8} {path}")
    print(f"{passed.total()} examples passed, and {launched} launched a kernel: {dict(passed)}")


def main():
    parser = argparse.ArgumentParser(description="Fuzz the kernel files beside this one.")
    parser.add_argument("seconds", type=float, nargs="?", default=360, help="by default 360")
    parser.add_argument("--op", choices=OPS, help="only this op")
    parser.add_argument("--file", choices=FILES, help="only this kernel file")
    parser.add_argument("--cores", type=int, help="by default all, but one a GiB of GPU memory")
    parser.add_argument("--call", help="instead run this call, or for - each line of stdin")
    args = parser.parse_args()
    if args.call:
        calls = map(str.strip, sys.stdin) if args.call == "-" else [args.call]
        passed = [answer(call) for call in calls]
        sys.exit(0 if all(passed) else 1)

    files = [file for file in FILES if file in set_up() and args.file in (None, file)]
    jobs = [
        (file, op, dtype)
        for file, op, dtype in EVERYTHING
        if file in files and op in ops_of(file) and args.op in (None, op)
    ]
    if not jobs:
        parser.error(f"no kernel file that runs here has {args.op or 'an op'}")
    if not 0 < args.seconds < inf or (args.cores is not None and args.cores < 1):
        parser.error("seconds and --cores must be positive")
    free_gib = torch.cuda.mem_get_info()[0] // 2**30 if DEVICE == "cuda" else inf
    cores = args.cores or max(1, min(os.cpu_count(), free_gib))
    sys.exit(fuzz(jobs, args.seconds, cores))


if __name__ == "__main__":
    main()
