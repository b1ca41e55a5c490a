# SPDX-License-Identifier: Apache-2.0
"""gemskit against aten in float64, for every kernel file beside this one.

The kernels run on the accelerator if there is one, and otherwise in Triton's interpreter.

    python -m pytest test_gemskit.py                                             seeded
    python -m pytest test_gemskit.py -p test_gemskit --hypothesis-profile=fuzz   long, and fresh
"""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import math
import os
import platform
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch import bfloat16, float16, float32, float64, ones, tensor, zeros

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu" and not platform.machine().startswith("riscv"):
    os.environ.setdefault("TRITON_INTERPRET", "1")  # before anything imports Triton
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

gemskit = importlib.import_module(f"{__package__}.gemskit" if __package__ else "gemskit")
aten, inf, nan = torch.ops.aten, math.inf, math.nan

FLOATS = {
    "nvidia": [float16, bfloat16, float32, float64],
    "kunlunxin": [float16, bfloat16, float32],
    "spacemit": [float16, float32],
}
FILES = [file for file in FLOATS if Path(gemskit.__file__).with_name(f"kernels_{file}.py").exists()]
if not INTERPRETED and (chip := gemskit._detect(DEVICE)) in ("kunlunxin", "spacemit"):
    FILES = [chip]  # an NVIDIA GPU can run every file, but a vendor's chip only its own
each_file = pytest.mark.parametrize("file", FILES)
nvidia = pytest.mark.skipif("nvidia" not in FILES, reason="tests kernels_nvidia.py")
gpu = pytest.mark.skipif(INTERPRETED or "nvidia" not in FILES, reason="needs an NVIDIA GPU")

SEEDED = settings(
    max_examples=12, derandomize=True, database=None, deadline=None, print_blob=True,
    suppress_health_check=list(HealthCheck), phases=[Phase.generate, Phase.shrink],
)  # fmt: skip
settings.register_profile("fuzz", SEEDED, max_examples=700, derandomize=False)


def for_all(strategy, check):
    """Settings are read now, because pytest may load the profile after it has imported this."""
    profile = settings() if settings.get_current_profile_name() == "fuzz" else SEEDED

    @profile
    @given(strategy)
    def holds(case):
        check(case)

    holds()


# ---- Watching the kernels ------------------------------------------------------------------------


def path_of(kernel, args, kwargs):
    """A launch's kernel, and the compile-time choices that select different code in it."""
    given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    name = kernel.fn.__name__.lstrip("_")
    choices = {
        "backward": given.get("grad_walks") is not None or given.get("FORWARD") is False,
        "chunked": name == "softmax_resident" and given["CHUNKS"] > 1,
        "strided": "softmax_" in name and given.get("INNER", 1) > 1,
        "parts": given.get("vec_walks", ()) is None,
        "flat": name == "upsample" and given.get("ROWS") == 1,
        "slice": given.get("sliced") is not None,
        "overlap": name == "unfold_backward" and given.get("TAPS", 0) > 0,
    }
    flags = [flag for flag in kernel.arg_names if flag not in ("FORWARD", "BIAS")]
    flags = [flag for flag in flags if given[flag] is True]
    return " ".join([name, *(key for key in choices if choices[key]), *map(str.lower, flags)])


@contextlib.contextmanager
def inside_storage(tensors):
    """In the interpreter, fail on an access outside `tensors`, or if the first is left unfilled."""
    import numpy
    from triton.runtime.interpreter import InterpreterBuilder

    spans = [
        (s.data_ptr(), s.data_ptr() + s.nbytes()) for s in (x.untyped_storage() for x in tensors)
    ]
    out, written = tensors[0], []

    def guarded(name, mask_at):
        method = getattr(InterpreterBuilder, name)

        def access(builder, pointers, *args, **kwargs):
            addresses = pointers.data[args[mask_at].data.astype(bool)]
            inside = sum((low <= addresses) & (addresses < high) for low, high in spans)
            assert inside.all(), f"{name} outside every tensor's storage"
            written.extend([addresses] * mask_at)
            return method(builder, pointers, *args, **kwargs)

        return mock.patch.object(InterpreterBuilder, name, access)

    with guarded("create_masked_load", 0), guarded("create_masked_store", 1):
        yield
    wanted = (out.data_ptr() + out.itemsize * numpy.arange(out.numel())).astype(numpy.uint64)
    assert numpy.isin(wanted, numpy.concatenate(written)).all(), "an element was never written"


WATCHERS = []  # a list of paths for each `served_by` that is open


@functools.cache
def watch(kernel_type):
    """Patched once and for good: Python 3.13.0 loses track of a __getitem__ that keeps changing."""
    subscript = kernel_type.__getitem__

    def launch(kernel, grid, *args, **kwargs):
        WATCHERS[-1].append(path_of(kernel, args, kwargs))
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        with (
            inside_storage(tensors) if INTERPRETED and DEVICE == "cpu" else contextlib.nullcontext()
        ):
            return subscript(kernel, grid)(*args, **kwargs)

    def watched(kernel, grid):
        return functools.partial(launch, kernel, grid) if WATCHERS else subscript(kernel, grid)

    kernel_type.__getitem__ = watched


@contextlib.contextmanager
def served_by(file, **knobs):
    """Route calls to one kernel file, with some of its constants changed. Yields the paths run."""
    kernels, paths = gemskit._load(file), []
    watch(type(kernels._upsample))
    with contextlib.ExitStack() as stack:
        WATCHERS.append(paths)
        stack.callback(WATCHERS.pop)
        stack.enter_context(mock.patch.dict(os.environ, GEMSKIT_BACKEND=file))
        for knob in knobs.keys() & vars(kernels):
            stack.enter_context(mock.patch.object(kernels, knob, knobs[knob]))
        stack.callback(torch.use_deterministic_algorithms, False)
        torch.use_deterministic_algorithms(True, warn_only=True)  # fills fresh tensors with NaN
        for forget in (gemskit._choose.cache_clear, gemskit._plans.clear):
            forget()
            stack.callback(forget)
        yield paths


@contextlib.contextmanager
def kernels_of(file):
    """`served_by`, for a test that aten alone would pass."""
    with served_by(file) as paths:
        yield
    assert paths, "no kernel ran"


# ---- Inputs --------------------------------------------------------------------------------------

ELEMENTS, BREADTH = (2**15 + 8, 72) if INTERPRETED else (2**18, 4096)  # in all, and beside the axis
EDGES = [edge + side for edge in (96, 3072, 6144, 24576) for side in (-1, 0)]
EDGES += [2**power + side for power in range(4, 17) for side in (-1, 0, 1, 8)]
KNOBS = {  # each makes a small input take a path that otherwise needs a huge one, or a crowded GPU
    "_INT32_REACH": 0,
    "_PATIENCE": 0,
    "_multiprocessors": lambda: 2,
    "_RESIDENT": 256,
    "_FEW": 0,
}


@dataclasses.dataclass
class Layout:
    """How a tensor lies in a buffer that is otherwise poison."""

    order: tuple = ()  # dims, outermost first
    steps: tuple = ()
    expanded: tuple = ()
    offset: int = 0
    negated: bool = False

    def place(self, values):
        strides, size = [0] * values.dim(), 1
        for dim in reversed(self.order or range(values.dim())):
            if dim in self.expanded:
                values = values.narrow(dim, 0, min(values.size(dim), 1)).expand(values.shape)
            else:
                step, padding = self.steps[dim] if self.steps else (1, 0)
                strides[dim] = size * step
                size = strides[dim] * values.size(dim) + size * padding
        poison = nan if values.is_floating_point() else 1
        buffer = torch.full([self.offset + size + 1], poison, dtype=values.dtype, device=DEVICE)
        distinct = [
            n if stride else min(n, 1) for n, stride in zip(values.shape, strides, strict=True)
        ]
        buffer.as_strided(distinct, strides, self.offset).copy_(values[tuple(map(slice, distinct))])
        view = buffer.as_strided(values.shape, strides, self.offset)
        return torch._neg_view(view) if self.negated and values.is_floating_point() else view


@st.composite
def layouts(draw, rank):
    if draw(st.booleans()):
        return Layout()
    rarely = st.sampled_from([False, False, False, True])
    steps = st.sampled_from([(1, 0), (1, 0), (1, 0), (1, 1), (1, 8), (2, 0), (3, 0)])
    return Layout(
        order=tuple(draw(st.permutations(range(rank)))),
        steps=tuple(draw(steps) for _ in range(rank)) if rank < 4 or draw(rarely) else (),
        expanded=tuple(dim for dim in range(rank) if draw(rarely) and draw(st.booleans())),
        offset=draw(st.sampled_from([0, 0, 1, 8])),
        negated=draw(rarely) and draw(rarely),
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
    scale: float = 1.0
    shift: float = 0.0
    seed: int = 0
    knobs: tuple = ()

    def inputs(self):
        generator, inputs = torch.Generator().manual_seed(self.seed), []
        for shape, layout in zip(self.shapes, self.layouts or [Layout()] * 3, strict=False):
            values = (
                torch.randn(shape, generator=generator, dtype=float64) * self.scale + self.shift
            )
            for special in self.special:
                share = 0.9 if special == -inf and self.op == "softmax" else 1 / max([1, *shape])
                values[torch.rand(shape, generator=generator) < share] = special
            if not self.dtype.is_floating_point:
                values = torch.randint(-(2**62), 2**62, shape, generator=generator).clamp(min=0)
            inputs.append(layout.place(values.to(self.dtype)))
        return inputs


def lengths(longest=ELEMENTS, shortest=1):
    edges = st.sampled_from([edge for edge in EDGES if edge <= longest] or [longest])
    return edges | st.integers(shortest, min(9, longest)) | st.integers(shortest, longest)


@st.composite
def shapes_around(draw, length, cost, ranks=(1, 5)):
    """A shape with `length` at some dim, where that axis costs `cost` elements."""
    room, others = min(ELEMENTS // max(cost, 1), BREADTH), []
    for _ in range(draw(st.integers(*ranks)) - 1):
        size = draw(st.sampled_from([2, 3, 1, 4, 5, 8, 16, 17, 33, 64, 72, 200, 1024] * 3 + [0]))
        others.append(size if size <= room else min(room, 3) or 1)
        room //= others[-1] or 1
    others, dim = draw(st.permutations(others)), draw(st.integers(0, len(others)))
    return [*others[:dim], length, *others[dim:]], dim - (len(others) + 1) * draw(st.booleans())


@st.composite
def broadcasting_to(draw, shape):
    if draw(st.sampled_from([True] * 5 + [False])):
        return shape
    return [draw(st.sampled_from([n, 1])) for n in shape[draw(st.integers(0, len(shape))) :]]


@st.composite
def softmax_args(draw, dtype, floats):
    length = draw(lengths())
    shape, dim = draw(shapes_around(length, length))
    return [shape], {"dim": dim, "dtype": draw(st.sampled_from([None, None, dtype, *floats[-2:]]))}


@st.composite
def softmax_backward_args(draw, dtype, floats):
    [shape], options = draw(softmax_args(dtype, floats))
    input_dtype = draw(st.sampled_from([None, dtype, dtype, *floats]))
    return [shape, shape], {"dim": options["dim"], "input_dtype": input_dtype}


@st.composite
def addmv_args(draw, dtype, floats):
    length = draw(lengths())
    rows, cols = draw(shapes_around(length, length, (2, 2)))[0]
    scalars = st.sampled_from([1, 1, -2, 0.1, 0.1, 0])
    options = {"beta": draw(scalars), "alpha": draw(scalars)}
    return [draw(broadcasting_to([rows])), [rows, cols], [cols]], options


@st.composite
def upsample_args(draw, dtype, floats):
    longest = 600 if INTERPRETED else ELEMENTS // 32
    inputs, factor = draw(lengths(longest)), draw(st.sampled_from([0, 0, 0, 1, 2, 3, 8, 32]))
    outputs = inputs * factor or draw(lengths(longest))
    scales = st.sampled_from([None, None, outputs / inputs, (outputs + 0.5) / inputs])
    scales = draw(scales | st.floats(outputs / inputs / 3, outputs / inputs * 3))
    shape, dim = draw(shapes_around(inputs, max(inputs, outputs), (3, 3)))
    shape.pop(dim)
    return [[min(shape), max(*shape, 1), inputs]], {"output_size": [outputs], "scales": scales}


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
    options = {"input_sizes": sizes, "dim": dim, "start": start, "end": end, "step": step}
    return [draw(broadcasting_to(shape))], options


@st.composite
def unfold_backward_args(draw, dtype, floats):
    size = draw(lengths(40 if INTERPRETED else 520, shortest=0))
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


def softmax_reference(x, dim, dtype=None):
    y = (x.to(dtype).double() if dtype else x).softmax(dim)
    return y, y * (1 - y.log().clamp(min=-800) / 8)  # exp magnifies the rounding of its argument


def softmax_backward_reference(grad, y, dim, input_dtype=None):
    terms = y.abs() * (grad.abs() + (grad * y).abs().sum(dim, keepdim=True))
    return aten._softmax_backward_data(grad, y, dim, float64), terms


def addmv_reference(bias, mat, vec, beta=1, alpha=1):
    bias, mat = bias if beta else zeros(()).double(), mat if alpha else mat[:, :0]
    bias, vec = bias.expand(len(mat)), vec[: mat.size(1)]
    terms = torch.addmv(bias.abs(), mat.abs(), vec.abs(), beta=abs(beta), alpha=abs(alpha))
    return torch.addmv(bias, mat, vec, beta=beta, alpha=alpha), terms


def sources(inputs, output_size, scales):
    """The input that each output reads. aten's CPU rule is its CUDA rule only in float32."""
    index = torch.arange(inputs, dtype=float32)[None, None]
    return aten.upsample_nearest1d(index, output_size, scales).long().flatten()


def upsample_reference(x, output_size, scales=None):
    return x[:, :, sources(x.size(2), output_size, scales)], None


def upsample_backward_reference(grad, output_size, input_size, scales=None):
    index = sources(input_size[2], output_size, scales)  # aten's own is not always the transpose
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


OPS = {
    "softmax": (softmax_args, softmax_reference),
    "softmax_backward": (softmax_backward_args, softmax_backward_reference),
    "addmv": (addmv_args, addmv_reference),
    "upsample_nearest1d": (upsample_args, upsample_reference),
    "upsample_nearest1d_backward": (upsample_backward_args, upsample_backward_reference),
    "slice_backward": (slice_backward_args, slice_backward_reference),
    "unfold_backward": (unfold_backward_args, unfold_backward_reference),
}


@st.composite
def cases(draw, op, dtype, file):
    shapes, options = draw(OPS[op][0](dtype, FLOATS[file]))
    wild = op == "softmax" and draw(st.booleans())
    return Case(
        op, shapes, options, dtype,
        layouts=tuple(draw(layouts(len(shape))) for shape in shapes),
        special=draw(st.sampled_from([(), (), (-0.0,), (-inf,), (inf, nan), (inf, -inf)])),
        scale=draw(st.sampled_from([30.0, 1e3])) if wild else 1.0,
        shift=draw(st.sampled_from([0.0, -3e4, 3e4 if dtype == float16 else 1e7])) * wild,
        seed=draw(st.integers(0, 2**32)),
        knobs=tuple(knob for knob in KNOBS if file == "nvidia" and draw(st.integers(0, 3)) == 3),
    )  # fmt: skip


def bits(x):
    x = x.resolve_neg().cpu().flatten()
    return x.where(~x.isnan(), nan).view(torch.uint8) if x.is_floating_point() else x.clone()


def assert_right(result, expected, terms, sum_error=16 * 2**-23):
    assert result.shape == expected.shape
    if terms is None:
        assert torch.equal(bits(result), bits(expected.to(result.dtype)))
        return
    result, info = result.cpu(), torch.finfo(result.dtype)
    rounding = 1.0 if INTERPRETED and result.dtype == bfloat16 else 0.501  # there it truncates
    bound = rounding * info.eps * expected.abs() + sum_error * terms
    bound += info.tiny * (info.eps if result.dtype == float16 else 1)
    same = (result == expected.to(result.dtype)) | (result.isnan() & expected.isnan())
    wrong = ~(same | (expected.isfinite() & ((result.double() - expected).abs() <= bound)))
    assert not wrong.any(), f"{result[wrong][:4].tolist()} should be {expected[wrong][:4].tolist()}"


def check(case, file):
    """Everything that holds for every call. Returns the kernel paths that it took."""
    inputs = case.inputs()
    before = [bits(x) for x in inputs]
    wide = [x.cpu().double() if x.is_floating_point() else x.cpu() for x in inputs]
    expected, terms = OPS[case.op][1](*wide, **case.options)
    knobs = {"_PATIENCE": 1} if INTERPRETED else {}  # polling there is slow, and always in vain
    with served_by(file, **knobs | {knob: KNOBS[knob] for knob in case.knobs}) as paths:
        result = getattr(gemskit, case.op)(*inputs, **case.options)
        if not INTERPRETED:  # this one takes the cached launch, and may order its programs anew
            assert torch.equal(
                bits(getattr(gemskit, case.op)(*inputs, **case.options)), bits(result)
            )

    dtype = case.options.get("dtype") or case.options.get("input_dtype") or case.dtype
    assert (result.dtype, result.device) == (dtype, inputs[0].device)
    assert result.is_contiguous()
    # Roundings mostly cancel, but those of n equal terms add up, in the float64 reference too.
    repeats = max([0, *(x.size(d) for x in inputs for d in range(x.dim()) if not x.stride(d))])
    longest = max([0, *(size for x in inputs for size in x.shape)])
    sum_error = (16 + longest / 2) * 2**-52 if dtype == float64 else (16 + repeats / 2) * 2**-23
    assert_right(result, expected, terms, sum_error)
    assert all(torch.equal(bits(x), old) for x, old in zip(inputs, before, strict=True))
    empty = not all(x.numel() for x in (result, *inputs)) or case.options.get("alpha") == 0
    if case.op == "slice_backward":
        start, end, step = (case.options[name] for name in ("start", "end", "step"))
        empty |= not range(result.size(case.options["dim"]))[start:end:step]
    assert paths or empty or case.options.get("size") == 0, "no kernel ran"
    return paths


# ---- Properties ----------------------------------------------------------------------------------

INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
EVERYTHING = [(file, op, dtype) for file in FILES for op in OPS for dtype in FLOATS[file]]
if "nvidia" in FILES:
    EVERYTHING += [("nvidia", "slice_backward", dtype) for dtype in INTEGERS]
    EVERYTHING += [("nvidia", "upsample_nearest1d", torch.uint8)]


@pytest.mark.parametrize("file, op, dtype", EVERYTHING, ids=lambda x: str(x).split(".")[-1])
def test_matches_aten(file, op, dtype):
    paths = []
    for_all(cases(op, dtype, file), lambda case: paths.extend(check(case, file)))
    assert paths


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
    return dataclasses.replace(make("unfold_backward", [shape], options, dtype), special=(-0.0,))


def sliced(sizes, dim, start, step, make=Case):
    options = {"input_sizes": sizes, "dim": dim, "start": start, "end": None, "step": step}
    shape = list(aten.slice(torch.empty(sizes), dim, start, None, step).shape)
    return make("slice_backward", [shape], options)


SOFTMAX_PATHS = [  # shape, dim, dtype; real thresholds from both sides, and several programs each
    ("resident", [300, 8], 1, float32), ("resident", [2, 16384], 1, float32),
    ("resident", [2, 32768], 1, float16), ("resident chunked", [40, 33], 1, float16),
    ("resident strided", [2, 19, 70], 1, float32),
    ("resident chunked strided", [512, 40], 0, bfloat16),
    ("split", [2, 16392], 1, float32), ("split", [2, 32776], 1, float64),
    ("split peel", [8, 2049], 1, bfloat16), ("split peel", [3, 8193], 1, float32),
    ("split strided", [2, 513, 40], 1, float16), ("split strided", [16385, 3], 0, float32),
]  # fmt: skip
PATHS = [
    *(
        (f"softmax_{path}", Case(op, [shape] * count, {"dim": dim}, dtype, knobs=("_FEW", *knobs)))
        for path, shape, dim, dtype in SOFTMAX_PATHS
        for op, count in (("softmax", 1), ("softmax_backward", 2))
        for knobs in [(), ("_multiprocessors", "_INT32_REACH")][: 1 + (shape[1] == 32776)]
    ),
    ("softmax_twice write", Case("softmax", [[2, 17001]], {"dim": 1}, float16, special=(-inf,))),
    ("softmax_resident strided", transposed("softmax", [[40, 24]], {"dim": 1})),
    ("softmax_resident chunked strided", transposed("softmax", [[150, 40]], {"dim": 0}, float16)),
    ("softmax_split strided", transposed("softmax", [[33, 600]], {"dim": 1})),
    ("softmax_split peel", Case("softmax", [[3, 9001]], {"dim": 1}, special=(-inf,), shift=-1e7)),
    ("addmv", Case("addmv", [[70], [70, 600], [600]], {"beta": 0.1, "alpha": 0.1}, float64)),
    ("addmv", Case("addmv", [[], [3, 4104], [4104]], {}, float16)),
    ("addmv", transposed("addmv", [[1001], [1001, 9], [9]], {})),
    ("addmv parts", Case("addmv", [[3], [3, 9001], [9001]], {"beta": -2, "alpha": 3}, float16)),
    ("addmv parts", transposed("addmv", [[72], [72, 1100], [1100]], {"beta": 0})),
    *zip(["upsample flat", "upsample_backward"], stretch([2, 3, 200], 345), strict=True),
    *zip(["upsample", "upsample_backward exact"], stretch([1, 3, 300], 2400, float16), strict=True),
    *zip(["upsample", "upsample_backward"], stretch([1, 5, 28], 4), strict=True),
    *zip(["upsample flat", "upsample_backward"], stretch([1, 5, 3], 300, scales=70.0), strict=True),
    ("upsample", transposed("upsample_nearest1d", [[1, 70, 90]], {"output_size": [180]})),
    ("unfold_backward slice", sliced([3, 900], 1, 5, 3)),
    ("unfold_backward slice", sliced([3, 900], 1, 5, 2)),
    ("unfold_backward slice one_row", sliced([3, 2100], 1, 5, 3)),
    ("unfold_backward slice one_row", sliced([70, 140], 1, 1, 2, transposed)),
    ("unfold_backward slice", sliced([140, 70], 0, 1, 2, transposed)),
    ("unfold_backward slice", sliced([300, 72], 0, 40, 100, transposed)),
    ("unfold_backward", unfold([2, 70, 72], 1, 4, 6)),
    ("unfold_backward", unfold([3, 700], 1, 3, 3)),
    ("unfold_backward one_row", unfold([3, 3101], 1, 3, 3)),
    ("unfold_backward overlap one_row", unfold([3, 2607], 1, 25, 10)),
    ("unfold_backward overlap one_row", unfold([70, 30], 1, 4, 2, make=transposed)),
    ("unfold_backward overlap", unfold([2, 30, 70], 1, 7, 1, bfloat16)),
    ("unfold_backward overlap", unfold([3, 500], 1, 25, 10)),
    ("unfold_backward overlap one_row", unfold([2, 150], 1, 64, 3, float16)),
    ("unfold_backward overlap", unfold([2, 150], 1, 7, 1)),
    ("unfold_backward overlap few", unfold([2, 150], 1, 140, 1)),
    ("unfold_backward overlap few", unfold([2, 70, 8], 1, 64, 3)),
    ("unfold_backward overlap", unfold([2, 700], 1, 16, 8)),
]  # fmt: skip


@each_file
@pytest.mark.parametrize("path, case", PATHS, ids=[path for path, _ in PATHS])
def test_every_path(file, path, case):
    if case.dtype not in FLOATS[file]:
        case = dataclasses.replace(case, dtype=float16)
    paths = check(case, file)
    assert file != "nvidia" or path in [taken.replace(" backward", "") for taken in paths]


@nvidia
@pytest.mark.parametrize(
    "case",
    [
        transposed("softmax", [[3, 4]], {"dim": 0}),
        transposed("softmax_backward", [[2, 3]] * 2, {"dim": 1}),
        transposed("addmv", [[1], [3, 2], [2]], {"beta": 0.3, "alpha": -2}),
        *stretch([1, 2, 4], 8, scales=2.05),
        sliced([2, 7], 1, 1, 2),
        Case(
            "slice_backward", [[]], {"input_sizes": [5], "dim": 0, "start": 3, "end": 0, "step": -2}
        ),
        unfold([7, 2], 0, 3, 2),
    ],
    ids=lambda case: case.op,
)
def test_gradients_of_every_order(case):
    def op(*inputs):
        return getattr(gemskit, case.op)(*inputs, **case.options)

    inputs = [x.requires_grad_() for x in dataclasses.replace(case, dtype=float64).inputs()]
    with served_by("nvidia") as paths:
        assert torch.autograd.gradcheck(op, inputs, fast_mode=True, check_batched_grad=True)
        assert torch.autograd.gradgradcheck(op, inputs, fast_mode=True)
    assert paths


@each_file
def test_widening_has_no_cast_pass_forward_or_backward(file):
    x = torch.randn(3, 40, device=DEVICE).half().requires_grad_()
    grad = torch.randn(3, 40, device=DEVICE)
    with served_by(file) as paths, torch.autograd.profiler.profile() as profile:
        y = gemskit.softmax(x, -1, float32)
        y.backward(grad)
    assert len(paths) == 2
    assert not [event for event in profile.function_events if event.name == "aten::_to_copy"]
    expected = softmax_backward_reference(grad.cpu().double(), y.detach().cpu().double(), -1)
    assert_right(x.grad, *expected)


# ---- Inputs that have broken other kernels -------------------------------------------------------

LOW, RAMP = torch.finfo().min, torch.arange(4.0).view(1, 1, 4)
CANCELLING = tensor([8.0, -8]).repeat_interleave(2**14).half()  # each half overflows float16
KNOWN = [  # op, arguments, keywords, result
    ("softmax", [zeros(3, 2), 0], {}, [[1 / 3] * 2] * 3),
    ("softmax", [torch.arange(6.0).view(2, 3).T], {}, [[0.04742587, 0.95257413]] * 3),
    ("softmax", [tensor([[-inf, -inf], [inf, 0], [nan, 0], [-inf, 0]])], {},
     [[nan] * 2] * 3 + [[0, 1]]),
    ("softmax", [tensor([-inf] * 131070 + [0, 0])], {}, [0] * 131070 + [0.5, 0.5]),
    ("softmax", [tensor([0.0, 1, 2]) - 1e7], {}, [0.09003057, 0.24472847, 0.66524096]),
    ("softmax", [tensor([LOW] * 4)], {}, [0.25] * 4),
    ("softmax", [tensor([0, 1e300], dtype=float64)], {}, [0, 1]),
    ("softmax", [tensor(5.0), 0], {}, 1),
    ("softmax", [zeros(2).half(), 0, True], {}, [0.5, 0.5]),
    ("softmax", [tensor([0, 0]), 0, float32], {}, [0.5, 0.5]),
    ("softmax_backward", [torch.eye(2), tensor([[0.5, 0.25], [0.5, 0.75]]).T, 1], {},
     [[0.25, -0.25], [-0.1875, 0.1875]]),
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
    return [
        torch.empty(0, dtype=x.dtype, device=DEVICE).set_(
            x.new_empty(0).set_(x.untyped_storage()).to(DEVICE, copy=True), 0, x.shape, x.stride()
        )
        if isinstance(x, torch.Tensor)
        and x.layout == torch.strided
        and not (x.is_meta or x.is_nested)
        else x
        for x in args
    ]


@pytest.mark.parametrize("file", [*FILES, "aten"])
@pytest.mark.parametrize("op, args, keywords, expected", KNOWN, ids=[row[0] for row in KNOWN])
def test_known_answer(file, op, args, keywords, expected):
    if file == "aten" and op == "upsample_nearest1d_backward":
        pytest.skip("aten's backward is not its forward's transpose here")
    with routed_to(file) as paths:
        result = getattr(gemskit, op)(*on_device(args), **keywords).cpu()
    empty = keywords.get("alpha") == 0 or any(torch.is_tensor(x) and not x.numel() for x in args)
    assert paths or empty or result.dtype not in FLOATS.get(file, []), "no kernel ran"
    expected = tensor(expected, dtype=result.dtype)
    torch.testing.assert_close(result, expected, rtol=1e-6, atol=0, equal_nan=True)


@contextlib.contextmanager
def routed_to(file):
    with served_by(FILES[0] if file == "aten" else file) as paths:
        with mock.patch.dict(os.environ, GEMSKIT_BACKEND=file):
            yield paths
    assert not (file == "aten" and paths)


@each_file
def test_overlapping_half_windows_sum_in_float32(file):
    dtype = bfloat16 if bfloat16 in FLOATS[file] else float16
    grad = torch.full((300, 300), 1 if dtype == bfloat16 else 15, dtype=dtype, device=DEVICE)
    with kernels_of(file):
        assert gemskit.unfold_backward(grad, [599], 0, 300, 1)[299] == grad[0, 0].item() * 300


@each_file
@pytest.mark.parametrize("rows, stride", [(3, 2**30), (5, 2**29)])
def test_rank_64_and_offsets_past_2_to_the_31(file, rows, stride):
    spread = torch.empty(2**31 + 8, dtype=float16, device=DEVICE)
    spread = spread.as_strided((rows, 8), (stride, 1))
    spread.copy_(torch.randn(rows, 8))
    deep = torch.randn([2] * 8 + [1] * 56, device=DEVICE).permute(*range(63, -1, -1))
    with kernels_of(file):
        for x, dim in ((spread, 1), (spread, 0), (deep, 60)):
            torch.testing.assert_close(gemskit.softmax(x, dim), x.contiguous().softmax(dim))
        torch.testing.assert_close(
            gemskit.addmv(spread[:, 0], spread, spread[0]).float(),
            torch.addmv(spread[:, 0].float(), spread.float(), spread[0].float()),
            rtol=1e-3, atol=1e-5,
        )  # fmt: skip
        assert torch.equal(gemskit.upsample_nearest1d(spread[None], 8)[0], spread)
        assert torch.equal(
            gemskit.upsample_nearest1d_backward(spread[None], 8, [1, rows, 8])[0], spread
        )
        assert torch.equal(gemskit.slice_backward(spread, [rows + 1, 8], 0, 1, 9, 1)[1:], spread)
        assert torch.equal(gemskit.unfold_backward(spread, [rows * 8], 0, 8, 8), spread.flatten())


def need_16_gib():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 2**34:
        pytest.skip("needs 16 GiB of free GPU memory")


@gpu
@pytest.mark.parametrize(
    "file, rows", [*((file, 2**21 + 1) for file in FILES), ("nvidia", 2**21 - 2**15 + 1)]
)
def test_either_side_of_2_to_the_31_elements(file, rows):
    need_16_gib()
    x, ramp = zeros(rows, 1024, dtype=float16, device=DEVICE), torch.arange(1024.0, device=DEVICE)
    with kernels_of(file):
        assert (gemskit.softmax(x)[-1] == 1 / 1024).all()
        wide = x.view(-1, rows)
        assert (gemskit.softmax(wide, dtype=float16)[-1] == 2**-21).all()
        x[-1] = ramp = ramp.half() % 4
        assert gemskit.addmv(ramp[1], x, torch.ones_like(ramp))[-2:].tolist() == [1, 1537]
        assert torch.equal(
            gemskit.softmax_backward(x, x, 1)[-1], (ramp * (ramp.float() - 3584)).half()
        )
        assert torch.equal(gemskit.upsample_nearest1d(x[None], 1024)[0, -1], ramp)
        result = gemskit.upsample_nearest1d_backward(x[None], 1024, [1, rows, 1], None)
        assert result[0, -1].item() == 1536
        assert torch.equal(gemskit.slice_backward(x, [rows, 1025], 1, 1, None, 1)[-1, 1:], ramp)
        result = gemskit.unfold_backward(x, [rows * 512 + 512], 0, 1024, 512)
        assert torch.equal(result[-1024:], ramp)
        result = gemskit.unfold_backward(ramp[:3], [rows, 1026], 1, 3, 1)
        assert result[-1, -3:].tolist() == [3, 3, 2]


@gpu
@pytest.mark.parametrize(
    "size, step", [(2**29, 2), (2**30 + 8, 2**30 - 8), (2**31 + 8, 2**31 - 8), (2**31 + 8, 2**31)]
)
def test_one_huge_window(size, step):
    need_16_gib()
    one = ones(1, dtype=float16, device=DEVICE)
    with kernels_of("nvidia"):
        result = gemskit.unfold_backward(one, [size + 1], 0, size, step)
    assert (result[:-1] == 1).all() and result[-1] == 0


@gpu
@each_file
def test_past_a_grids_y_limit_and_float32s_exact_integers(file):
    x = ones(1, 262144, 2, device=DEVICE)
    inputs, outputs = 7000003, 2**24 + 2**22 + 5
    index = sources(inputs, [outputs], None).to(DEVICE)
    with kernels_of(file):
        assert (gemskit.upsample_nearest1d(x, 4) == 1).all()
        ramp = torch.arange(inputs, dtype=float32, device=DEVICE)[None, None]
        assert torch.equal(gemskit.upsample_nearest1d(ramp, outputs).flatten().long(), index)
        grad = ones(1, 1, outputs, device=DEVICE)
        counts = gemskit.upsample_nearest1d_backward(grad, outputs, ramp.shape)
    assert torch.equal(counts.flatten().long(), index.bincount(minlength=inputs))


# ---- out=, and errors ----------------------------------------------------------------------------


@each_file
def test_out_is_filled_whatever_its_layout_or_aliases(file):
    mat, grad = torch.randn(70, 70, device=DEVICE), torch.randn(2, 3, device=DEVICE)
    with kernels_of(file):
        for alias in ("none", "input", "vec", "mat", "stepped", "empty"):
            bias, vec, own = mat[0].clone(), mat[1].clone(), mat.clone()
            outs = {"input": bias, "vec": vec, "mat": own[0], "stepped": mat.new_ones(140)[::2]}
            out = outs.get(alias, mat.new_ones(0 if alias == "empty" else 70))
            expected, version = gemskit.addmv(bias, own, vec, beta=2), out._version
            assert gemskit.addmv_out(bias, own, vec, beta=2, out=out) is out
            assert torch.equal(out, expected) and out._version > version
        for step in (2, -2):
            for out in (grad.new_ones(4, 3), grad.new_ones(3, 4).T):
                strides, args = out.stride(), (grad, [4, 3], 0, None, None, step)
                assert gemskit.slice_backward_out(*args, out) is out and out.stride() == strides
                assert torch.equal(out, gemskit.slice_backward(*args))


@each_file
def test_a_cached_plan_serves_only_calls_like_its_own(file):
    x = torch.randn(4, 4, device=DEVICE)
    with kernels_of(file):
        for view in (x, x.T, x.half(), x[:2], x[2:], torch._neg_view(x)):  # the last is negated
            for dim in (0, 1):
                torch.testing.assert_close(gemskit.softmax(view, dim), view.softmax(dim))
        gemskit.slice_backward(x, [4, 5], 1, 0, 4, 1)
        with pytest.raises(TypeError, match="input_sizes"):
            gemskit.slice_backward(x, [4, 5.0], 1, 0, 4, 1)


@each_file
def test_the_gradient_of_mat_is_scaled_last_and_is_zero_for_alpha_0(file):
    mat = torch.full((1, 1), 2**-10, dtype=float16, device=DEVICE, requires_grad=True)
    small = mat[0].detach()
    with kernels_of(file):
        for vec, alpha, expected in ((small, 1024, 128), (small * nan, 0, 0)):
            result = gemskit.addmv(small, mat, vec, alpha=alpha)
            assert torch.autograd.grad(result, mat, small * 0 + 128)[0].item() == expected


@each_file
def test_a_tensor_given_as_a_number_is_read_on_every_call(file):
    x, beta = ones(1, 1, device=DEVICE), tensor(2.0)
    with kernels_of(file):
        assert [gemskit.addmv(x[0], x, x[0], beta=beta.add_(1)).item() for _ in range(2)] == [4, 5]


V, M, SIGNAL = ones(3), ones(3, 3), ones(1, 1, 4)
with warnings.catch_warnings(record=True):  # that nested tensors are a prototype
    NESTED = torch.nested.nested_tensor([V, V[1:]])
ERRORS = [  # op, arguments, the error, words in its message
    ("softmax", [M, 2], IndexError, r"dim .*\[-2, 1\].* 2"),
    ("softmax", [M, "1"], TypeError, "dim"),
    ("softmax", [[1.0, 2.0]], TypeError, "input"),
    ("softmax", [M.long()], RuntimeError, "int64"),
    ("softmax", [M, 0, True], RuntimeError, "half_to_float.*float32"),
    ("softmax", [M, 0, torch.int32], RuntimeError, "dtype.*int32"),
    ("softmax", [M.to_sparse()], RuntimeError, "input.*sparse"),
    ("softmax", [NESTED], RuntimeError, "input.*nested"),
    ("softmax_backward", [M, V, 0], RuntimeError, r"grad_output.*\[3, 3\].*\[3\]"),
    ("softmax_backward", [M.half(), M, 0], RuntimeError, "grad_output.*float16"),
    ("softmax_backward", [M, M, -3], IndexError, "dim"),
    ("addmv", [V, M, ones(4)], RuntimeError, r"mat and vec.*\[3, 3\].*\[4\]"),
    ("addmv", [V, V, V], RuntimeError, "mat"),
    ("addmv", [ones(2), M, V], RuntimeError, r"input.*\[2\].*\[3\]"),
    ("addmv", [M, M, V], RuntimeError, "input"),
    ("addmv", [V, M.half(), V], RuntimeError, "mat.*float16"),
    ("addmv", [V, M, V.to("meta")], RuntimeError, "vec.*meta"),
    ("upsample_nearest1d", [M, 4], RuntimeError, r"input.*\[3, 3\]"),
    ("upsample_nearest1d", [SIGNAL], RuntimeError, "output_size"),
    ("upsample_nearest1d", [SIGNAL, 0], RuntimeError, "output_size"),
    ("upsample_nearest1d", [SIGNAL, -1], RuntimeError, "output_size.*-1"),
    ("upsample_nearest1d", [SIGNAL, [2, 2]], RuntimeError, "output_size"),
    ("upsample_nearest1d", [SIGNAL, 2**62], RuntimeError, "overflow"),
    ("upsample_nearest1d", [SIGNAL, 4, "2"], TypeError, "scales"),
    *(("upsample_nearest1d", [SIGNAL, None, s], RuntimeError, "scales") for s in (nan, inf, -1)),
    ("upsample_nearest1d_backward", [SIGNAL, 5, [1, 1, 2]], RuntimeError, r"grad_output.*5"),
    ("upsample_nearest1d_backward", [SIGNAL, 4, [1, 2]], RuntimeError, "input_size"),
    ("slice_backward", [V, [4], 0, 0, 2, 1], RuntimeError, r"grad_output.*\[3\].*\[2\]"),
    ("slice_backward", [V, [4], 0, 0, 3, 0], ValueError, "step"),
    ("slice_backward", [V, [4], 1, 0, 3, 1], IndexError, "dim"),
    ("slice_backward", [V, [], 0, 0, 3, 1], IndexError, "dim"),
    ("slice_backward", [V, [-4], 0, 0, 3, 1], RuntimeError, "input_sizes.*-4"),
    ("slice_backward", [V, [2**63], 0, 0, 3, 1], RuntimeError, "input_sizes"),
    ("slice_backward", [V, 4, 0, 0, 3, 1], TypeError, "input_sizes"),
    ("slice_backward", [V, [4], 0, 0.5, 3, 1], TypeError, "start"),
    ("unfold_backward", [ones(5, 2), [4], 0, 2, 1], RuntimeError, r"grad_in.*\[5, 2\].*\[3, 2\]"),
    ("unfold_backward", [M, [5], 0, 3, 0], ValueError, "step"),
    ("unfold_backward", [M, [5], 0, 3, -1], ValueError, "step"),
    ("unfold_backward", [M, [5], 0, 2**62, 1], RuntimeError, "size"),
    ("unfold_backward", [M, [5], 0, -3, 1], RuntimeError, "size.*-3"),
]  # fmt: skip


@pytest.mark.parametrize("file", [FILES[0], "aten"])
@pytest.mark.parametrize("op, args, error, words", ERRORS, ids=[row[0] for row in ERRORS])
def test_bad_input(file, op, args, error, words):
    with routed_to(file) as paths, pytest.raises(error, match=words):
        getattr(gemskit, op)(*on_device(args))
    assert not paths


@pytest.mark.parametrize("file", [FILES[0], "aten"])
@pytest.mark.parametrize(
    "out, keywords, error, words",
    [
        (zeros(4), {}, RuntimeError, r"out.*\[4\].*\[3\]"),
        (zeros(3).half(), {}, RuntimeError, "out.*float16"),
        (zeros(1).expand(3), {}, RuntimeError, "out is expanded"),
        (zeros(3).requires_grad_(), {}, RuntimeError, "gradient"),
        (zeros(3), {"beta": "1"}, TypeError, "beta"),
        (zeros(3), {"alpha": 1j}, RuntimeError, "alpha"),
    ],
)
def test_bad_out_is_left_alone(file, out, keywords, error, words):
    [target] = on_device([out.detach()])
    with routed_to(file), pytest.raises(error, match=words):
        gemskit.addmv(
            *on_device([V, M, V]), out=target.requires_grad_(out.requires_grad), **keywords
        )
    assert not target.any()


@pytest.mark.parametrize("file", [FILES[0], "aten"])
def test_an_inference_tensor_is_no_out_outside_inference_mode(file):
    with torch.inference_mode():
        out = zeros(3, device=DEVICE)
    with routed_to(file), pytest.raises(RuntimeError, match="out is an inference tensor"):
        gemskit.addmv(*on_device([V, M, V]), out=out)
    assert not out.any()


def test_public_names_and_signatures():
    def outline(name):
        parameters = inspect.signature(getattr(gemskit, name)).parameters.values()
        bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
        return name + str(inspect.Signature(bare))

    assert isinstance(gemskit.__version__, str)
    assert list(map(outline, gemskit.__all__)) == [
        "addmv(input, mat, vec, *, beta=1, alpha=1, out=None)",
        "addmv_out(input, mat, vec, *, beta=1, alpha=1, out=None)",
        "backend(device_or_tensor)",
        "disable()",
        "enable(ops=None)",
        "slice_backward(grad_output, input_sizes, dim, start, end, step)",
        "slice_backward_out(grad_output, input_sizes, dim, start, end, step, out)",
        "softmax(input, dim=-1, half_to_float=False, *, dtype=None)",
        "softmax_backward(grad_output, output, dim, input_dtype=None)",
        "unfold_backward(grad_in, input_sizes, dim, size, step)",
        "upsample_nearest1d(input, output_size=None, scales=None)",
        "upsample_nearest1d_backward(grad_output, output_size, input_size, scales=None)",
        "use_gems(ops=None)",
    ]
