# SPDX-License-Identifier: Apache-2.0
"""gemskit: Triton kernels for softmax, log_softmax, addmv, nearest upsampling and the gradients of
slice and unfold, with the answers of aten, which is PyTorch's own library of ops.

Copy this file and the one for your device (kernels_nvidia.py, kernels_kunlunxin.py or
kernels_spacemit.py) into one folder. `python gemskit.py` checks the copy.

    from gemskit import softmax, use_gems

    probs = softmax(logits, -1)     # call an op yourself,
    with use_gems() as served:      # or turn on "the switch": torch's own calls reach the kernels
        model(batch).backward()
    print(served)                   # how many did, by op

Each op means what aten's op of that name means, takes any strides, returns a contiguous result, has
gradients of any order, and gives the same bits on every run. Sums run in float32 (float64 for
float64) and are rounded once. Bad input raises before anything is written. An op's docstring says
where it differs from aten on purpose.

aten serves the devices, dtypes and ops that no kernel file takes, as well as torch.func,
forward-mode AD, jit.trace and tensor subclasses, and the values are then aten's, rounding included.
An accelerator whose kernels cannot start gets aten and one warning. Set these before a first call:

    GEMSKIT_BACKEND=nvidia|kunlunxin|spacemit|aten    force the choice; failing is then an error
    TRITON_INTERPRET=1                                run the kernels on a CPU, slowly

Read as far as you need: 1. the public functions, 2. what each op means, 3. how a call runs,
4. the switch, 5. which file serves a device, 6. the self-check.
"""

import contextlib
import ctypes
import dataclasses
import functools
import importlib.machinery
import importlib.util
import numbers
import operator
import os
import platform
import re
import shutil
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.fx
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import has_torch_function
from torch.torch_version import TorchVersion
from torch.utils._contextlib import _DecoratorContextManager

__version__ = "0.1.0"
__all__ = [
    "addmv", "addmv_out", "backend", "disable", "enable", "log_softmax", "log_softmax_backward",
    "slice_backward", "slice_backward_out", "softmax", "softmax_backward", "unfold_backward",
    "upsample_nearest1d", "upsample_nearest1d_backward", "use_gems",
]  # fmt: skip

# ---- 1. The public functions ---------------------------------------------------------------------


def softmax(
    input: Tensor,
    dim: int = -1,
    half_to_float: bool | torch.dtype = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """exp(input) / exp(input).sum(dim), without overflow.

    `dtype`, which may also come third, is the result's; widening costs no pass of its own.
    `half_to_float` turns float16 or bfloat16 into float32, on every device.
    """
    return _run_softmax("softmax", input, dim, half_to_float, dtype)


def softmax_backward(
    grad_output: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype | None = None
) -> Tensor:
    """output * (grad_output - (grad_output * output).sum(dim)), where `output` is softmax's.

    The result has `input_dtype`, which by default is output's.
    """
    return _run("softmax_backward", (grad_output, output), dim, input_dtype)


def log_softmax(
    input: Tensor,
    dim: int = -1,
    half_to_float: bool | torch.dtype = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """input - log(exp(input).sum(dim)), finite even where softmax is 0. Arguments are softmax's."""
    return _run_softmax("log_softmax", input, dim, half_to_float, dtype)


def log_softmax_backward(
    grad_output: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype | None = None
) -> Tensor:
    """grad_output - exp(output) * grad_output.sum(dim). Arguments are softmax_backward's."""
    return _run("log_softmax_backward", (grad_output, output), dim, input_dtype)


def addmv(
    input: Tensor,
    mat: Tensor,
    vec: Tensor,
    *,
    beta: complex = 1,
    alpha: complex = 1,
    out: Tensor | None = None,
) -> Tensor:
    """beta * input + alpha * (mat @ vec). A zero beta or alpha leaves its term unread.

    beta and alpha must be real if mat is. A kernel, unlike aten, keeps them in the sum's precision.
    `out` takes no gradient. Unlike in aten, it may alias any input, and is resized only if empty.
    """
    return _run_addmv(input, mat, vec, beta, alpha, out)


addmv_out = addmv  # its name in FlagGems, the library of Triton ops whose signatures these follow


def upsample_nearest1d(
    input: Tensor, output_size: int | Sequence[int] | None = None, scales: float | None = None
) -> Tensor:
    """Stretch (batch, channels, I) to O outputs, by default int(I * scales) of them.

    Output o reads min(floor(float32(o) * ratio), I - 1), where the ratio is 1 / scales if `scales`
    is positive and I / O otherwise, in float32.
    """
    return _run_upsample(input, output_size, scales)


def upsample_nearest1d_backward(
    grad_output: Tensor,
    output_size: int | Sequence[int],
    input_size: Sequence[int],
    scales: float | None = None,
) -> Tensor:
    """The gradient of upsample_nearest1d's input, whose three sizes are `input_size`.

    A kernel gives the forward's exact transpose. aten, where it serves the call, may not.
    """
    return _run("upsample_nearest1d_backward", (grad_output,), output_size, input_size, scales)


def slice_backward(
    grad_output: Tensor,
    input_sizes: Sequence[int],
    dim: int,
    start: int | None,
    end: int | None,
    step: int | None,
) -> Tensor:
    """Zeros of shape `input_sizes`, with `grad_output` at start:end:step along `dim`.

    Unlike in aten, the bounds follow all of Python's rules: None and negative steps work.
    """
    return _run_slice(grad_output, input_sizes, dim, start, end, step)


def slice_backward_out(
    grad_output: Tensor,
    input_sizes: Sequence[int],
    dim: int,
    start: int | None,
    end: int | None,
    step: int | None,
    out: Tensor,
) -> Tensor:
    """slice_backward, written into `out`, which unlike in aten is resized only if it is empty."""
    return _run_slice_into(out, grad_output, input_sizes, dim, start, end, step)


def unfold_backward(
    grad_in: Tensor, input_sizes: Sequence[int], dim: int, size: int, step: int
) -> Tensor:
    """The gradient of x in x.unfold(dim, size, step): each element sums the windows that cover it.

    Unlike aten, it refuses a `grad_in` that does not broadcast to the windows' shape, and a kernel
    sums half types in float32.
    """
    return _run("unfold_backward", (grad_in,), input_sizes, dim, size, step)


_Names = Iterable[str] | str | None


def enable(ops: _Names = None, *, include: _Names = None, exclude: _Names = None) -> None:
    """Send torch's own calls of `ops` (by default all), less `exclude`, to the kernels.

    Ops are named as the functions above, less the _out forms, and a backward is an op of its own.
    It holds in every thread, and a call that the kernels do not take still reaches aten. It never
    turns off an op that is on. `include` is FlagGems' word for `ops`, and as there it overrides
    `exclude`. Needs torch 2.9.
    """
    names = _select(ops, include, exclude)
    _want(names, who=names)  # so a repeated call adds nothing


def disable() -> None:
    """Give every op back to aten, even inside an open use_gems block."""
    _want_nothing()


def use_gems(ops: _Names = None, *, include: _Names = None, exclude: _Names = None) -> "_Block":
    """`enable` for a `with` block or a decorated function.

    The block gets a Counter, by op, of torch's own calls that kernels serve while it is open. An op
    stays on while another block or `enable` still wants it.
    """
    return _Block(_select(ops, include, exclude))


def backend(device_or_tensor: torch.device | str | int | Tensor) -> str:
    """What serves a device: "nvidia", "kunlunxin", "spacemit" or "aten"."""
    device = device_or_tensor
    return _choose(device.device if isinstance(device, Tensor) else torch.device(device))[0]


# ---- 2. What each op means -----------------------------------------------------------------------
#
# An op's arguments are some tensors and then some options. The op is one function that checks them
# and describes the call as a _Call. It reads no data and launches nothing, so it serves eager
# calls, compilers and the switch alike. Beside it is its gradient, and _define joins the two. As in
# the kernel files, x is an input, y a result, and dx and dy their gradients.
#
# A planner is a kernel file's function for one op, and part 5 lists their arguments. It reads only
# shapes, strides and dtypes, and returns a launcher: launch(out, *tensors), which fills `out`.
#
# In a gradient, needs[i] says whether tensor i wants one, and `ctx` holds what the op `saves`, its
# options, and its first input's shape and dtype.
#
# A compiler's sizes may be symbols, and comparing one makes it recompile when the answer changes.
# So the checks for overflow are skipped while compiling.
#
# Part 3's _run(name, tensors, *options) runs an op. Casts and mirrored slices come before that, in
# a small _run_<op>. Whatever a public op calls is marked torch.fx.wrap: fx records it as one
# node, so the checks see real tensors.

_aten = torch.ops.aten
_SIZES = (list, tuple)  # torch.Size is a tuple
_NUMBERS = (int, float, complex, torch.SymInt, torch.SymFloat)
_HALVES = (torch.float16, torch.bfloat16)
_NARROW = (*_HALVES, torch.float32)  # what a kernel may widen, and what autocast recasts
_Launcher = Callable[..., object]
_Run = Callable[..., Tensor]  # _run, or what stands for it while a compiler traces a gradient


class _Call(NamedTuple):
    """What an op makes of its arguments: a result, and two ways to compute it."""

    args: tuple  # checked, expanded, and in the form of the op's schema
    shape: Sequence[int]  # of the result
    dtype: torch.dtype
    kernel: Callable[[Callable], _Launcher]  # calls the planner that it is given
    aten: Callable[[], Tensor]  # from the caller's own arguments, so that it traces as aten does


@dataclasses.dataclass
class _Idle:
    """The launcher of a call that leaves a kernel nothing to do: out = beta * its first tensor."""

    beta: Any = 0

    def __call__(self, out: Tensor, first: Tensor, *_: Tensor) -> Tensor:
        return torch.mul(first, self.beta, out=out) if self.beta else out.zero_()


@dataclasses.dataclass(eq=False)
class _Op:
    name: str
    schema: str  # saved programs depend on it
    count: int  # of tensor arguments
    describe: Callable[..., _Call]  # (*tensors, *options)
    gradient: Callable[..., tuple]  # (run, ctx, grad, *options) -> one for each tensor; see _save
    saves: Callable[..., tuple] = lambda *_: ()  # (needs, result, *tensors) -> what gradient reads
    integers: tuple[torch.dtype, ...] = ()  # the dtypes that kernels take besides floats
    registered: Any = None  # its overload in torch.ops.gemskit


_OPS: dict[str, _Op] = {}


def _define(signature: str, describe: Callable, gradient: Callable, **fields: Any) -> None:
    name, count = signature.split("(")[0], signature.count("Tensor ")
    _OPS[name] = _Op(name, f"{signature} -> Tensor", count, describe, gradient, **fields)


# softmax and log_softmax


@torch.fx.wrap
def _run_softmax(name: str, input: Tensor, dim: int, half_to_float: Any, dtype: Any) -> Tensor:
    if half_to_float is False and dtype is None and not torch.is_autocast_enabled():
        return _run(name, (input,), dim, None)  # the usual call, which has no cast
    if isinstance(half_to_float, torch.dtype) and dtype is None:  # `dtype` came third
        half_to_float, dtype = False, half_to_float
    if half_to_float not in (True, False, None):
        raise TypeError(f"half_to_float must be True or False, not {half_to_float!r}")
    if dtype is None and (half_to_float or _autocasts(input)):
        dtype = torch.float32
    if dtype is not None:
        _check_tensors(input=input)
        _check_float("dtype", dtype)
        if half_to_float and (input.dtype not in _HALVES or dtype != torch.float32):
            raise RuntimeError(f"half_to_float cannot turn {input.dtype} into {dtype}")
        if input.dtype not in _NARROW or dtype.itemsize <= input.itemsize:  # kernels only widen
            input = input.to(dtype)
    return _run(name, (input,), dim, dtype)


def _softmax(aten: Callable, input: Tensor, dim: int, dtype: torch.dtype | None) -> _Call:
    """Also log_softmax. `aten` is torch's function for either, which _define binds below."""
    _check_tensors(input=input)
    _check_float("input's dtype", input.dtype)
    dim = _integer("dim", dim)
    axis = _axis(dim, input.dim())
    return _Call(
        args=(input, dim, dtype),
        shape=input.shape,
        dtype=dtype or input.dtype,
        kernel=lambda planner: planner(input, axis, dtype or input.dtype),
        aten=lambda: aten(input, dim, dtype),
    )


def _softmax_gradient(run: _Run, ctx: Any, grad: Tensor, dim: int, dtype: Any) -> tuple:
    [y] = ctx.saved_tensors
    return (run(f"{ctx.op.name}_backward", (grad, y), dim, ctx.input_dtype),)


def _softmax_backward(aten: Callable, dy: Tensor, y: Tensor, dim: int, dtype: Any) -> _Call:
    _check_tensors(output=y, grad_output=dy)
    _check_float("output's dtype", y.dtype)
    dtype = y.dtype if dtype is None else dtype
    _check_float("input_dtype", dtype)
    if dy.shape != y.shape:
        raise RuntimeError(f"grad_output has shape {list(dy.shape)}, not {list(y.shape)}")
    dim = _integer("dim", dim)
    axis = _axis(dim, y.dim())

    def in_the_wider_dtype() -> Tensor:
        wide = torch.promote_types(y.dtype, dtype)
        return aten(dy.to(wide), y.to(wide), dim, wide).to(dtype)

    return _Call(
        args=(dy, y, dim, dtype),
        shape=y.shape,
        dtype=dtype,
        kernel=lambda planner: planner(dy, y, axis, dtype),
        aten=in_the_wider_dtype,
    )


def _softmax_backward_gradient(run: _Run, ctx: Any, grad: Tensor, dim: int, dtype: Any) -> tuple:
    """Of y * (dy - sum(dy * y)), which is symmetric in dy and `grad`."""
    dy, y = ctx.saved_tensors
    of_dy = run("softmax_backward", (grad.to(y.dtype), y), dim, y.dtype)
    of_y = None
    if ctx.needs_input_grad[1]:
        grad, dy, y = _widen(grad), _widen(dy), _widen(y)
        of_y = grad * (dy - (dy * y).sum(dim, True)) - dy * (grad * y).sum(dim, True)
    return of_dy, of_y


def _log_softmax_backward_gradient(run: _Run, ctx: Any, grad: Tensor, dim: int, _: Any) -> tuple:
    """Of dy - exp(y) * sum(dy)."""
    dy, y = ctx.saved_tensors
    weighted = grad * _widen(y).exp()
    of_y = -weighted * _widen(dy).sum(dim, True) if ctx.needs_input_grad[1] else None
    return grad - weighted.sum(dim, True), of_y


def _widen(tensor: Tensor) -> Tensor:
    """For a sum in a gradient. Autograd rounds each gradient back to its input's dtype."""
    return tensor.float() if tensor.dtype in _HALVES else tensor


_define(
    "softmax(Tensor input, int dim, ScalarType? dtype)",
    functools.partial(_softmax, torch.softmax),
    _softmax_gradient,
    saves=lambda needs, y, x: (y,),
)
_define(
    "softmax_backward(Tensor grad, Tensor y, int dim, ScalarType dtype)",
    functools.partial(_softmax_backward, _aten._softmax_backward_data.default),
    _softmax_backward_gradient,
    saves=lambda needs, dx, dy, y: (dy if needs[1] else None, y),
)
_define(
    "log_softmax(Tensor input, int dim, ScalarType? dtype)",
    functools.partial(_softmax, torch.log_softmax),
    _softmax_gradient,
    saves=_OPS["softmax"].saves,
)
_define(
    "log_softmax_backward(Tensor grad, Tensor y, int dim, ScalarType dtype)",
    functools.partial(_softmax_backward, _aten._log_softmax_backward_data.default),
    _log_softmax_backward_gradient,
    saves=_OPS["softmax_backward"].saves,
)

# addmv


@torch.fx.wrap
def _run_addmv(input: Tensor, mat: Tensor, vec: Tensor, beta: Any, alpha: Any, out: Any) -> Tensor:
    if out is not None:
        return _run_into(out, "addmv", (input, mat, vec), beta, alpha)
    if torch.is_autocast_enabled():
        low = torch.get_autocast_dtype("cuda")
        input, mat, vec = (x.to(low) if _autocasts(x) else x for x in (input, mat, vec))
    return _run("addmv", (input, mat, vec), beta, alpha)


def _addmv(input: Tensor, mat: Tensor, vec: Tensor, given_beta: Any, given_alpha: Any) -> _Call:
    """The scalars are also kept as given, since under jit.trace they may be traced sizes."""
    _check_tensors(input=input, mat=mat, vec=vec)
    if mat.dim() != 2 or vec.shape != mat.shape[1:]:
        shapes = f"{list(mat.shape)} and {list(vec.shape)}"
        raise RuntimeError(f"mat and vec must be (rows, cols) and (cols,), but are {shapes}")
    beta, alpha = _number("beta", given_beta), _number("alpha", given_alpha)
    if (isinstance(beta, complex) or isinstance(alpha, complex)) and not mat.is_complex():
        raise RuntimeError(f"beta and alpha must be real for {mat.dtype}: {beta} and {alpha}")
    if mat.is_floating_point() or mat.is_complex():
        beta, alpha = beta * 1.0, alpha * 1.0  # unlike float(), this leaves a symbol symbolic
    elif not torch.compiler.is_compiling():
        if min(beta, alpha) < -(2**63) or max(beta, alpha) >= 2**63:
            raise RuntimeError(f"beta or alpha would overflow {mat.dtype}: {beta} and {alpha}")
    bias = _expand("input", input, [mat.size(0)])

    def kernel(planner: Callable) -> _Launcher:
        return planner(bias, mat, vec, beta, alpha) if alpha and mat.numel() else _Idle(beta)

    def aten() -> Tensor:
        bias = input.expand(mat.size(0))  # or an empty mat would give a result of input's shape
        scalars = {
            "beta": given_beta if _is_traced(given_beta) else beta,
            "alpha": given_alpha if _is_traced(given_alpha) else alpha,
        }
        if not _is_traced(given_alpha) and alpha == 0:  # aten reads mat even so, for some dtypes
            return torch.addmv(bias, mat[:, :0], vec[:0], **scalars)
        return torch.addmv(bias, mat, vec, **scalars)

    return _Call((bias, mat, vec, beta, alpha), mat.shape[:1], mat.dtype, kernel, aten)


def _addmv_gradient(run: _Run, ctx: Any, grad: Tensor, beta: Any, alpha: Any) -> tuple:
    (mat, vec), needs = ctx.saved_tensors, ctx.needs_input_grad
    of_input = grad * beta if needs[0] else None
    of_mat = of_vec = None
    if needs[1]:  # scaled last, as in aten, so a half type overflows only where it does there
        of_mat = torch.outer(grad, vec) if alpha else grad.new_zeros(grad.size(0), vec.size(0))
        of_mat = of_mat if alpha == 1 else of_mat * alpha
    if needs[2]:
        unread = mat.new_empty(mat.size(1))  # the input of an addmv whose beta is 0
        of_vec = run("addmv", (unread, mat.t(), grad), 0, alpha)
    return of_input, of_mat, of_vec


_define(
    "addmv(Tensor input, Tensor mat, Tensor vec, Scalar beta, Scalar alpha)",
    _addmv,
    _addmv_gradient,
    saves=lambda needs, y, bias, mat, vec: (mat if needs[2] else None, vec if needs[1] else None),
)

# upsample_nearest1d, and its backward: each is the other's gradient


@torch.fx.wrap
def _run_upsample(input: Tensor, output_size: Any, scales: Any) -> Tensor:
    input = input.float() if _autocasts(input) else input
    return _run("upsample_nearest1d", (input,), output_size, scales)


def _upsample(input: Tensor, output_size: Any, scales: Any = None) -> _Call:
    _check_tensors(input=input)
    if input.dim() != 3 or not input.size(1):
        raise RuntimeError(f"input must be (batch, channels > 0, length): {list(input.shape)}")
    outputs, scales = _stretch(input.size(2), output_size, scales)

    def aten() -> Tensor:
        upsample: Any = torch._C._nn.upsample_nearest1d  # torch.ops would freeze a traced size
        if output_size is None:
            return upsample(input, None, [scales])
        given = output_size[0] if isinstance(output_size, _SIZES) else output_size
        return upsample(input, [given if _is_traced(given) else outputs], _tame(scales))

    return _Call(
        args=(input, [outputs], scales),
        shape=[*input.shape[:2], outputs],
        dtype=input.dtype,
        kernel=lambda planner: planner(input, outputs, _ratio(input.size(2), outputs, scales)),
        aten=aten,
    )


def _upsample_gradient(run: _Run, ctx: Any, grad: Tensor, output_size: Any, scales: Any) -> tuple:
    return (run("upsample_nearest1d_backward", (grad,), output_size, ctx.input_shape, scales),)


def _upsample_backward(dy: Tensor, output_size: Any, input_size: Any, scales: Any = None) -> _Call:
    _check_tensors(grad_output=dy)
    sizes = _sizes("input_size", input_size)
    if len(sizes) != 3:
        raise RuntimeError(f"input_size must be (batch, channels, length), but is {sizes}")
    outputs, scales = _stretch(sizes[2], output_size, scales)
    if list(dy.shape) != (shape := [*sizes[:2], outputs]):
        raise RuntimeError(f"grad_output has shape {list(dy.shape)}, not {shape}")
    return _Call(
        args=(dy, [outputs], sizes, scales),
        shape=sizes,
        dtype=dy.dtype,
        kernel=lambda planner: planner(dy, sizes[2], _ratio(sizes[2], outputs, scales)),
        aten=lambda: _aten.upsample_nearest1d_backward.default(dy, [outputs], sizes, _tame(scales)),
    )


def _upsample_backward_gradient(run: _Run, ctx: Any, grad: Tensor, *options: Any) -> tuple:
    output_size, _, scales = options
    return (run("upsample_nearest1d", (grad,), output_size, scales),)


def _stretch(inputs: int, output_size: Any, scales: Any) -> tuple[int, float | None]:
    """The number of outputs, and `scales` if it is positive."""
    scales = None if scales is None else float(_number("scales", scales))
    if output_size is None:
        if scales is None or not 0 < scales < 2**63:
            raise RuntimeError(f"without output_size, scales must be positive and finite: {scales}")
        output_size = torch.sym_int(inputs * scales)
    sizes = _sizes("output_size", output_size if isinstance(output_size, _SIZES) else [output_size])
    if len(sizes) != 1 or sizes[0] < 1 or inputs < 1:
        raise RuntimeError(f"input and output_size need one positive length: {inputs} and {sizes}")
    return sizes[0], scales if scales is not None and scales > 0 else None


def _ratio(inputs: int, outputs: int, scales: float | None) -> float:
    """Inputs per output, rounded as aten rounds it."""
    if scales is None:
        ratio = ctypes.c_float(inputs).value / ctypes.c_float(outputs).value
    else:  # the bounds change no output's source, and keep indices from overflowing
        ratio = min(max(1 / scales, 0.5 / outputs), 2.0 * inputs)
    return ctypes.c_float(ratio).value


def _tame(scales: float | None) -> float | None:
    """Keeps aten's indices from overflowing. The bounds use no size, as a trace meets new ones."""
    return scales and min(max(scales, 2.0**-32), 2.0**63)


_define(
    "upsample_nearest1d(Tensor input, SymInt[] output_size, float? scales)",
    _upsample,
    _upsample_gradient,
    integers=(torch.uint8,),
)
_define(
    "upsample_nearest1d_backward(Tensor grad, SymInt[] output_size, SymInt[] input_size, "
    "float? scales)",
    _upsample_backward,
    _upsample_backward_gradient,
)

# slice_backward and unfold_backward: the gradient of each is the view that it undoes


@torch.fx.wrap
def _run_slice(dy: Tensor, sizes: Any, dim: int, start: Any, end: Any, step: Any) -> Tensor:
    if step is None or (step := _integer("step", step)) >= 0:
        return _run("slice_backward", (dy,), sizes, dim, start, end, step)
    start = None if start is None else -1 - _integer("start", start)  # the same slice, mirrored
    end = None if end is None else -1 - _integer("end", end)
    return _run("slice_backward", (dy,), sizes, dim, start, end, -step).flip(dim)


@torch.fx.wrap
def _run_slice_into(out: Tensor, dy: Tensor, *options: Any) -> Tensor:
    step = options[-1]
    if step is None or _integer("step", step) >= 0:
        return _run_into(out, "slice_backward", (dy,), *options)
    return _assign(out, _run_slice(dy, *options))


def _slice_backward(dy: Tensor, sizes: Any, dim: int, start: Any, end: Any, step: Any) -> _Call:
    _check_tensors(grad_output=dy)
    if not (sizes := _sizes("input_sizes", sizes)):
        raise IndexError(f"dim is {dim}, but input_sizes is empty: a 0-d tensor has no slices")
    dim = _axis(_integer("dim", dim), len(sizes))
    length = sizes[dim]
    start, end = _bound("start", start, length, 0), _bound("end", end, length, length)
    step = _step(1 if step is None else step, length)
    shape = [*sizes[:dim], max(end - start + step - 1, 0) // step, *sizes[dim + 1 :]]
    expanded = _expand("grad_output", dy, shape)
    return _Call(
        args=(expanded, sizes, dim, start, end, step),
        shape=sizes,
        dtype=dy.dtype,
        kernel=lambda planner: planner(expanded, dim, length, start, step),
        aten=lambda: _aten.slice_backward.default(dy.expand(shape), sizes, dim, start, end, step),
    )


def _unfold_backward(dy: Tensor, sizes: Any, dim: int, size: int, step: int) -> _Call:
    _check_tensors(grad_in=dy)
    sizes = _sizes("input_sizes", sizes)
    dim, size = _axis(_integer("dim", dim), len(sizes)), _integer("size", size)
    length = sizes[dim] if sizes else 1
    step = _step(step, length)
    if not 0 <= size <= length:
        raise RuntimeError(f"size must lie between 0 and the length {length}, but is {size}")
    windows = (length - size) // step + 1
    shape = [*sizes[:dim], windows, *sizes[dim + 1 :], size] if sizes else [size]
    expanded = _expand("grad_in", dy, shape)
    return _Call(
        args=(expanded, sizes, dim, size, step),
        shape=sizes,
        dtype=dy.dtype,
        kernel=lambda planner: planner(expanded, dim, length, step),
        aten=lambda: _aten.unfold_backward.default(dy.expand(shape), sizes, dim, size, step),
    )


def _bound(name: str, bound: int | None, length: int, default: int) -> int:
    """A slice's start or end, wrapped once and then clamped, as Python does."""
    bound = default if bound is None else _integer(name, bound)
    return max(bound + length, 0) if bound < 0 else min(bound, length)


def _step(step: int, length: int) -> int:
    if (step := _integer("step", step)) < 1:
        raise ValueError(f"step cannot be {step}")
    return length + 1 if step > length else step  # picks the same elements, and cannot overflow


_define(
    "slice_backward(Tensor grad, SymInt[] sizes, int dim, SymInt start, SymInt end, SymInt step)",
    _slice_backward,
    gradient=lambda run, ctx, grad, sizes, *where: (_aten.slice(grad, *where),),
    integers=(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
)
_define(
    "unfold_backward(Tensor grad, SymInt[] sizes, int dim, SymInt size, SymInt step)",
    _unfold_backward,
    gradient=lambda run, ctx, grad, sizes, *where: (grad.unfold(*where),),
)

# Checks that the ops share


def _check_tensors(**tensors: Tensor) -> None:
    """Dense tensors of one dtype on one device, whose elements exist."""
    first_name, first = next(iter(tensors.items()))
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise RuntimeError(f"{name} must be dense, not sparse or nested ({tensor.layout})")
        if tensor is not first and (tensor.dtype != first.dtype or tensor.device != first.device):
            raise RuntimeError(
                f"{name} is {tensor.dtype} on {tensor.device}, "
                f"but {first_name} is {first.dtype} on {first.device}"
            )
        if _in_memory(tensor) and _room(tensor) < _span(tensor):
            raise RuntimeError(f"{name}'s data is not allocated: its storage was freed or shrunk")


def _check_float(name: str, dtype: torch.dtype) -> None:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{name} must be a torch.dtype, not {dtype!r}")
    if not dtype.is_floating_point:
        raise RuntimeError(f"{name} must be a floating-point type, but is {dtype}")


def _integer(name: str, value: Any) -> Any:
    """An int, or a compiler's symbol for one."""
    if type(value) is int or isinstance(value, torch.SymInt):
        return value
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    return operator.index(value)


def _number(name: str, value: Any) -> Any:
    """A Python number, or a compiler's symbol for one."""
    if isinstance(value, Tensor):
        needs_grad = value.requires_grad and torch.is_grad_enabled()
        if needs_grad or forward_ad.unpack_dual(value).tangent is not None:
            raise TypeError(f"{name} must be a number: as a tensor it would get no gradient")
    if not isinstance(value, _NUMBERS) and hasattr(value, "item"):  # a tensor, or one of numpy's
        value = value.item()
        if not isinstance(value, _NUMBERS) and isinstance(value, numbers.Real):  # a long double
            value = float(value)
    if not isinstance(value, _NUMBERS):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if isinstance(value, int) and not torch.compiler.is_compiling():
        if abs(value) > sys.float_info.max:
            raise RuntimeError(f"{name} is too large for a float")
    return value


def _sizes(name: str, values: Sequence[int]) -> list[int]:
    if not isinstance(values, _SIZES):
        raise TypeError(f"{name} must be a list or tuple of integers, not {values!r}")
    sizes = [_integer(name, value) for value in values]
    bounded = torch.compiler.is_compiling() or max(sizes, default=0) < 2**63
    if not bounded or any(size < 0 for size in sizes):
        raise RuntimeError(f"{name} must lie between 0 and 2**63 - 1, but is {sizes}")
    return sizes


def _axis(dim: int, rank: int) -> int:
    """`dim`, counted from the front. A 0-d tensor has one axis, as in aten."""
    rank = rank or 1
    if not -rank <= dim < rank:
        raise IndexError(f"dim must lie in [{-rank}, {rank - 1}], but is {dim}")
    return dim % rank


def _expand(name: str, tensor: Tensor, shape: list[int]) -> Tensor:
    if tensor.shape == tuple(shape):
        return tensor
    extra = len(shape) - tensor.dim()
    if extra < 0 or any(n != 1 and n != shape[extra + i] for i, n in enumerate(tensor.shape)):
        raise RuntimeError(f"{name} has shape {list(tensor.shape)}: it must broadcast to {shape}")
    return tensor.expand(shape)


def _autocasts(tensor: Tensor) -> bool:
    """Whether autocast would recast it for aten's op. On a CPU it changes none of these ops."""
    eligible = torch.is_autocast_enabled() and isinstance(tensor, Tensor) and tensor.is_cuda
    return eligible and tensor.dtype in _NARROW


def _is_traced(number: Any) -> bool:
    """Under jit.trace a size is a 0-d tensor, which stays a variable only if aten gets it so."""
    return bool(_tracer()) and isinstance(number, Tensor) and number.dim() == 0


# ---- 3. How a call runs --------------------------------------------------------------------------
#
# A call takes the cheapest of four routes that whatever is watching it can follow:
#
#   "kernel"       straight to a launch
#   "autograd"     the same inside an autograd Function, when a gradient is needed
#   "dispatcher"   as torch.ops.gemskit.<name>, which compilers and dispatch modes can record
#   "aten"         as aten's op, for torch.func, forward AD, jit.trace and tensor subclasses
#
# The first three end in a plan: the launcher that a kernel file made for calls like this one. Where
# there is none, they too end in aten.

_PLAIN = (Tensor, torch.nn.Parameter)

# What is watching. Every call asks, so these are torch's cheapest answers, mostly private ones.
_transformed = torch._C._are_functorch_transforms_active  # torch.func
_tracer = getattr(torch._C, "_get_tracing_state", lambda: None)  # jit.trace, which torch may drop
_compiling = torch.compiler.is_dynamo_compiling
_dispatch_modes = torch._C._len_torch_dispatch_stack  # such as make_fx's
# Export's modes are slow to ask for. They come with a function mode, so that is asked first.
_pre_dispatch_modes = torch._ops._len_torch_dispatch_stack_pre_dispatch
_function_modes = torch._C._is_torch_function_mode_enabled


@torch.fx.wrap
def _run(name: str, tensors: tuple[Tensor, ...], *options: Any) -> Tensor:
    route = _route(tensors)
    if route == "kernel" and (plan := _plan(name, tensors, options)):
        return plan.run(tensors)
    if route == "autograd" and (plan := _plan(name, tensors, options)):
        return _apply(*tensors, plan)
    call = _untraced(_OPS[name].describe, *tensors, *options)
    if route == "dispatcher" and not call.dtype.is_complex:  # the gradients do not conjugate
        return _OPS[name].registered(*call.args)
    return call.aten().contiguous()


def _run_into(out: Tensor, name: str, tensors: tuple[Tensor, ...], *options: Any) -> Tensor:
    """`_run` with out=: straight into it if a kernel can, and otherwise through a temporary."""
    plan = _plan(name, tensors, options) if _route((*tensors, out)) == "kernel" else None
    if plan and plan.fits(out, tensors):
        torch.autograd.graph.increment_version(out)
        return plan.run(tensors, out)
    return _assign(out, _run(name, tensors, *options))


def _route(tensors: tuple[Tensor, ...]) -> str:
    if _transformed() or forward_ad._current_level >= 0 or _tracer():
        return "aten"
    watched = _compiling() or _dispatch_modes() or (_function_modes() and _pre_dispatch_modes())
    route = "dispatcher" if watched else "kernel"
    for tensor in tensors:
        if type(tensor) not in _PLAIN:  # a fake tensor too, but Dynamo shows its own as plain
            return "aten"
        try:  # the dispatcher copes with what is empty, meta, a lazy zero or lazily negated
            if route == "dispatcher" or not tensor.data_ptr() or tensor.is_neg():
                route = "dispatcher"
            elif tensor.requires_grad and torch.is_grad_enabled():
                route = "autograd"
        except RuntimeError:  # it has no storage: sparse, or batched by autograd
            route = "dispatcher"
    return route


def _untraced(function: Callable, *args: Any) -> Any:
    """Call it unseen by jit.trace, which would record each check of a size and warn about it."""
    if not (tracer := _tracer()):
        return function(*args)
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        return function(*args)
    finally:
        torch._C._set_tracing_state(tracer)  # type: ignore[attr-defined]


def _uncompiled(function: Any) -> Any:
    """torch.compiler.disable, without its import of Dynamo and its cost on every call."""
    function._torchdynamo_disable = True  # a graph breaks at the call,
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):  # and from torch 2.7 nothing under it is compiled
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


# Plans


@dataclasses.dataclass(slots=True)
class _Plan:
    """All that a call's shapes, strides, dtypes and options decide. It holds no tensor."""

    op: _Op
    options: tuple  # in the form of the schema
    shape: tuple[int, ...]  # of the result
    dtype: torch.dtype
    allocate: Callable[[Tensor], Tensor]  # the result, on the device of the tensor that it is given
    launch: _Launcher
    spans: list[tuple[int, int]]  # (i, the bytes of storage that tensors[i] needs)
    broadcast: torch.Size | None  # the shape to which tensors[0] expands; no other tensor does

    def run(self, tensors: tuple[Tensor, ...], out: Tensor | None = None) -> Tensor:
        if self.broadcast is not None:
            tensors = tensors[0].expand(self.broadcast), *tensors[1:]
        if out is None:
            out = self.allocate(tensors[0])
        self.launch(out, *tensors)
        return out

    def fits(self, out: Tensor, tensors: tuple[Tensor, ...]) -> bool:
        """Whether the kernel can write straight into `out`."""
        if (out.shape, out.dtype, out.device) != (self.shape, self.dtype, tensors[0].device):
            return False
        in_place = self.op.name == "addmv" and out is tensors[0]  # the one overlap that is safe
        target = out.untyped_storage()
        for tensor in tensors[1:] if in_place else tensors:
            source = tensor.untyped_storage()
            if -source.nbytes() < source.data_ptr() - target.data_ptr() < target.nbytes():
                return False  # the storages overlap
        return out.is_contiguous() and _room(out) >= out.nbytes and not _frozen(out)


_plans: dict[tuple, _Plan | None] = {}  # None for a call that aten serves


def _plan(name: str, tensors: tuple[Tensor, ...], options: tuple) -> _Plan | None:
    """`_make_plan`, remembered, since the checks cost more than a launch."""
    key: tuple = (name,)
    try:
        for option in options:  # with types, or 5.0 would pass for a 5 seen before
            kind = type(option)
            if kind is int or option is None:
                key += (option,)
            elif issubclass(kind, _SIZES):
                key += list, len(option), *option, *map(type, option)
            else:
                key += kind, option
        flat_options = key
        for tensor in tensors:
            key += tensor.shape, tensor.stride(), tensor.dtype, tensor.device
        plan: Any = _plans.get(key, False)  # False for a new call
    except (RuntimeError, TypeError):  # shapeless or unhashable: the op says what is wrong
        return _make_plan(_OPS[name], tensors, options)
    if plan:  # the one check whose answer the key does not hold
        for i, span in plan.spans:
            if _room(tensors[i]) < span:
                return None  # the caller then runs the checks again, or leaves them to aten
    elif plan is False:
        plan = _make_plan(_OPS[name], tensors, options)
        if len(_plans) >= 4096:
            _plans.clear()
        if not any(map(torch.is_tensor, flat_options)):  # whose value could change in place
            _plans[key] = plan
    return plan


def _make_plan(op: _Op, tensors: tuple[Tensor, ...], options: tuple) -> _Plan | None:
    """None if no kernel takes the call."""
    call = op.describe(*tensors, *options)
    first, shape, dtype = call.args[0], tuple(call.shape), call.dtype
    _, file = _choose(device := first.device)
    planner = getattr(file, op.name, None)
    if not (file and planner and first.dtype in file.DTYPES and dtype in file.DTYPES):
        return None
    if not (dtype.is_floating_point or dtype in op.integers):
        return None
    launch = call.kernel(planner) if first.numel() and all(shape) else _Idle()
    if not isinstance(launch, _Idle):
        launch = _on_device(device, launch)
    allocate: Callable = functools.partial(Tensor.new_empty, size=shape, dtype=dtype)
    if first.shape == shape and first.dtype == dtype and first.is_contiguous():
        if 0 not in shape and 1 not in shape:  # such a dim may have any stride, which it would copy
            allocate = torch.empty_like  # a microsecond quicker
    spans = list(enumerate(map(_span, tensors)))
    broadcast = None if first is tensors[0] else first.shape
    return _Plan(op, call.args[op.count :], shape, dtype, allocate, launch, spans, broadcast)


_interpreter_lock = threading.RLock()


def _on_device(device: torch.device, launch: _Launcher) -> _Launcher:
    """Wrap a launcher in what its device needs, which for a lone GPU is nothing."""
    if _interpreted():
        return functools.partial(_interpret, launch)
    if device.index is not None and torch.cuda.device_count() > 1:
        return functools.partial(_launch_on, device.index, launch)
    return launch


def _interpret(launch: _Launcher, *tensors: Tensor) -> None:
    """Triton's interpreter has one state for all threads, and numpy warns about masked lanes."""
    with _interpreter_lock, importlib.import_module("numpy").errstate(all="ignore"):
        launch(*tensors)


def _launch_on(gpu: int, launch: _Launcher, *tensors: Tensor) -> None:
    """Triton launches on the current GPU, wherever the tensors are."""
    if gpu == torch._C._cuda_getDevice():
        launch(*tensors)
    else:
        with torch.cuda.device(gpu):
            launch(*tensors)


# Storage, which FSDP frees and shrinks under tensors that keep their shapes


def _in_memory(tensor: Tensor) -> bool:
    """Whether it has a real storage to measure, and is no tracer's or transform's stand-in."""
    if type(tensor) not in _PLAIN or _compiling() or _transformed() or _tracer():
        return False
    return (tensor.is_cuda or tensor.is_cpu) and torch._C._has_storage(tensor)


def _room(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its storage."""
    offset: Any = tensor.storage_offset()  # which in an empty view may lie past that end
    return max(tensor.untyped_storage().nbytes() - offset * tensor.itemsize, 0)


def _span(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    strides = tensor.stride()
    return (sum(map(operator.mul, tensor.shape, strides)) - sum(strides) + 1) * tensor.itemsize


# out=


def _assign(out: Tensor, result: Tensor) -> Tensor:
    if _untraced(_needs_resizing, out, result):
        if _tracer():  # which would not record a resize_
            return torch.cat([result], out=out)
        out.resize_(result.shape)
    return out.copy_(result)


def _needs_resizing(out: Tensor, result: Tensor) -> bool:
    """Only an empty `out` may be resized. Raises if `out` cannot take the result."""
    _check_tensors(result=result, out=out)
    if result.requires_grad or (out.requires_grad and torch.is_grad_enabled()):
        raise RuntimeError("out= has no gradient, but an argument requires one")
    if not torch.compiler.is_compiling() and _frozen(out):
        raise RuntimeError("out is an inference tensor, and cannot change outside inference mode")
    if not out.numel():
        return out.shape != result.shape
    if out.shape != result.shape:
        raise RuntimeError(f"out has shape {list(out.shape)}, not {list(result.shape)}")
    if any(size > 1 and not out.stride(dim) for dim, size in enumerate(out.shape)):
        raise RuntimeError(f"out is expanded: its strides are {list(out.stride())}")
    return False


def _frozen(out: Tensor) -> bool:
    """Whether it was made in inference mode, outside which torch forbids changing it."""
    return out.is_inference() and not torch.is_inference_mode_enabled()


# The "autograd" and "dispatcher" routes


def _save(ctx: Any, op: _Op, tensors: tuple[Tensor, ...], options: tuple, result: Tensor) -> None:
    """Fill `ctx` with all that an op's gradient may read."""
    ctx.save_for_backward(*op.saves(ctx.needs_input_grad, result, *tensors))
    ctx.op, ctx.options = op, options
    ctx.input_shape, ctx.input_dtype = tensors[0].shape, tensors[0].dtype


class _Function(torch.autograd.Function):
    """Takes (*tensors, plan), for a quarter of the host time of a registered op's gradient.

    The gradient of a broadcast tensor has the larger shape, and autograd sums it back.
    """

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        tensors, plan = args[:-1], args[-1]
        result = plan.run(tensors)
        _save(ctx, plan.op, tensors, plan.options, result)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:  # type: ignore[override]
        return *ctx.op.gradient(_run, ctx, grad, *ctx.options), None


# Function.apply wraps this in Python only for torch.func, which never takes the "autograd" route.
_apply = super(torch.autograd.Function, _Function).apply  # type: ignore[attr-defined]


def _register(op: _Op) -> None:
    """Make torch.ops.gemskit.<name>, with its shape rule for compilers and its gradient."""

    @_uncompiled
    def real(*args: Any) -> Tensor:
        tensors = args[: op.count]
        plan = _plan(op.name, tensors, args[op.count :])
        return plan.run(tensors) if plan else op.describe(*args).aten().contiguous()

    def fake(*args: Any) -> Tensor:
        call = op.describe(*args)
        return args[0].new_empty(call.shape, dtype=call.dtype)

    def save(ctx: Any, inputs: tuple, output: Tensor) -> None:
        _save(ctx, op, inputs[: op.count], inputs[op.count :], output)

    def run(name: str, tensors: tuple[Tensor, ...], *options: Any) -> Tensor:
        """A compiler traces `backward` with fake tensors, which `_run` would send to aten."""
        return _OPS[name].registered(*tensors, *options)

    def backward(ctx: Any, grad: Tensor) -> tuple:
        return *op.gradient(run, ctx, grad, *ctx.options), *[None] * len(ctx.options)

    _library.define(op.schema)
    _library.impl(op.name, real, "CompositeExplicitAutograd")
    op.registered = getattr(getattr(torch.ops, _namespace), op.name).default
    torch.library.register_fake(op.registered, fake, lib=_library)
    torch.library.register_autograd(op.registered, backward, setup_context=save, lib=_library)


_namespace = "gemskit"
while hasattr(getattr(torch.ops, _namespace), "softmax"):  # a second copy, or a reload
    _namespace += "_"
_library = torch.library.Library(_namespace, "FRAGMENT")
for _op in _OPS.values():
    _register(_op)

# ---- 4. The switch -------------------------------------------------------------------------------
#
# An op is wanted by each `enable` and each open block that names it. While it is, a Python function
# stands in torch's dispatcher in place of the device's own kernel for each of aten's overloads of
# it. A call that has no plan is passed on to the kernel beneath.
#
# torch's functions end in these overloads: F.cross_entropy calls _log_softmax, for one. They lie
# below autocast and autograd, so aten's own gradients apply, and call the backward overloads.


class _Overloads(NamedTuple):
    """`translate` takes aten's arguments less `out`, and gives our options, or None to leave the
    call to aten. By default the options are whatever follows one tensor.

    The dispatcher drops arguments that have their defaults, so `translate` or the op supplies them.
    """

    names: list[str]  # in aten
    translate: Callable[..., tuple | None] = lambda tensor, *options: options


def _from_softmax(input: Tensor, dim: int, half_to_float: bool) -> tuple | None:
    """aten widens only float16 on a GPU. Anything else is its error to raise, here and backward."""
    if not half_to_float:
        return dim, None
    return (dim, torch.float32) if input.is_cuda and input.dtype == torch.float16 else None


def _from_softmax_backward(dy: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> tuple | None:
    if dtype == y.dtype or (y.is_cuda and dtype == torch.float16 and y.dtype == torch.float32):
        return dim, dtype
    return None


def _from_addmv(input: Tensor, mat: Tensor, vec: Tensor, beta: Any = 1, alpha: Any = 1) -> tuple:
    """Restores the defaults that the dispatcher drops."""
    return beta, alpha


_OVERLOADS = {
    "softmax": _Overloads(["_softmax", "_softmax.out"], _from_softmax),
    "softmax_backward": _Overloads(
        ["_softmax_backward_data", "_softmax_backward_data.out"], _from_softmax_backward
    ),
    "log_softmax": _Overloads(["_log_softmax", "_log_softmax.out"], _from_softmax),
    "log_softmax_backward": _Overloads(
        ["_log_softmax_backward_data", "_log_softmax_backward_data.out"], _from_softmax_backward
    ),
    "addmv": _Overloads(["addmv", "addmv.out", "addmv_"], _from_addmv),
    "upsample_nearest1d": _Overloads(["upsample_nearest1d", "upsample_nearest1d.out"]),
    "upsample_nearest1d_backward": _Overloads(
        ["upsample_nearest1d_backward", "upsample_nearest1d_backward.grad_input"]
    ),
    "slice_backward": _Overloads(["slice_backward"]),  # aten builds its out= form from this,
    "unfold_backward": _Overloads(["unfold_backward"]),  # and likewise here
}

_wanted: dict[object, frozenset[str]] = {}  # by whom: each `enable`, and each open block
_enabled: dict[str, torch.library.Library] = {}  # by op: its overrides
_counters: dict[object, Counter[str]] = {}  # by open block
_switch_lock = threading.RLock()


class _Block(_DecoratorContextManager):
    """Has torch.no_grad's base, so what it decorates can be pickled, and may be a generator."""

    def __init__(self, names: frozenset[str]) -> None:
        self.names = names
        self.entries: list[tuple[int, object]] = []  # (thread, token) for each time that it is open

    def clone(self) -> "_Block":
        return _Block(self.names)

    @_uncompiled
    def __enter__(self) -> Counter[str]:
        with _switch_lock:
            entry = threading.get_ident(), object()
            _want(self.names, who=entry)
            self.entries.append(entry)
            return _counters.setdefault(entry, Counter())

    @_uncompiled
    def __exit__(self, *exception: object) -> None:
        with _switch_lock:
            if not self.entries:  # left once too often
                return
            mine = [entry for entry in self.entries if entry[0] == threading.get_ident()]
            entry = (mine or self.entries)[-1]  # a generator may end in another thread
            self.entries.remove(entry)
            del _counters[entry]
            _wanted.pop(entry, None)  # unless `disable` has
            _switch()


@_uncompiled
def _select(ops: _Names, include: _Names, exclude: _Names) -> frozenset[str]:
    """The ops that `enable`'s arguments name."""

    def known(given: Iterable[str] | str) -> frozenset[str]:
        names = [given] if isinstance(given, str) else list(given)
        if unknown := [name for name in names if name not in _OPS]:
            raise ValueError(f"unknown ops {unknown}; the names are {', '.join(_OPS)}")
        return frozenset(names)

    excluded = known(() if exclude is None else exclude)
    if include is None:
        return known(_OPS if ops is None else ops) - excluded
    if ops is not None:
        raise TypeError("include is another word for ops: give only one")
    return known(include)


@_uncompiled
def _want(names: frozenset[str], who: object) -> None:
    if not hasattr(torch.library, "get_kernel"):
        version = torch.__version__
        raise RuntimeError(f"the switch needs torch 2.9, not {version}; direct calls work")
    _dispatch_keys()  # if it raises, nothing has changed yet
    with _switch_lock:
        _wanted[who] = names
        _switch()


@_uncompiled
def _want_nothing() -> None:
    with _switch_lock:
        _wanted.clear()
        _switch()


def _switch() -> None:
    """Override exactly the ops that are wanted."""
    wanted = frozenset().union(*_wanted.values())
    for name in _enabled.keys() - wanted:
        _enabled.pop(name)._destroy()
    for name in wanted - _enabled.keys():
        library = _enabled[name] = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for key in _dispatch_keys():
                for overload in _OVERLOADS[name].names:
                    override = _override(name, overload, key)
                    library.impl(overload, override, key, with_keyset=True, allow_override=True)


def _dispatch_keys() -> list[str]:
    """The kinds of device to override."""
    # Not torch.cuda.is_available(), after which a forked child could use no GPU.
    keys = ["CUDA"] if torch.backends.cuda.is_built() else []
    try:
        return keys if backend("cpu") == "aten" else [*keys, "CPU"]
    except RuntimeError:  # GEMSKIT_BACKEND names a file that cannot serve the CPU
        if not torch.cuda.device_count():
            raise
        return keys


def _override(name: str, overload_name: str, key: str) -> Callable[..., Tensor]:
    """What the dispatcher calls for one of aten's overloads, on the devices of one key.

    It passes the call's dispatch `keys` first, for the kernel beneath.
    """
    packet, _, variant = overload_name.partition(".")
    overload = getattr(getattr(_aten, packet), variant or "default")
    in_place = packet.endswith("_")
    out_name = overload._schema.arguments[-1].name if variant else ""  # "out" or "grad_input"
    translate, count = _OVERLOADS[name].translate, _OPS[name].count
    beneath = torch.library.get_kernel(overload, key)

    @_uncompiled
    def override(keys: Any, *args: Any, **kwargs: Any) -> Tensor:
        tensors, keywords = args[:count], kwargs.copy()
        out = args[0] if in_place else keywords.pop(out_name, None)
        plan = None
        try:
            # A subclass's __torch_function__ would hear our checks, which aten never makes.
            if not has_torch_function(tensors) and (options := translate(*args, **keywords)):
                plan = _plan(name, tensors, options)
        except (IndexError, RuntimeError, ValueError):  # aten has its own error, or is lenient
            _choose(tensors[0].device)  # raises again if it was a forced backend that failed
        if not plan or (out is not None and not plan.fits(out, tensors)):
            return pass_on(keys, args, kwargs)
        if isinstance(plan.launch, _Idle):  # no kernel would run, so aten keeps it, uncounted
            # But not addmv: aten's gives input's shape for an empty mat, and reads mat at alpha 0.
            return plan.run(tensors, out) if name == "addmv" else pass_on(keys, args, kwargs)
        if plan.broadcast and name == "unfold_backward":  # which in aten does not broadcast
            return pass_on(keys, args, kwargs)
        with _switch_lock:
            for counter in _counters.values():
                counter[name] += 1
        return plan.run(tensors, out)

    def pass_on(keys: Any, args: tuple, kwargs: dict[str, Any]) -> Tensor:
        try:
            return beneath.call_boxed(keys, *args, **kwargs)
        except RuntimeError as error:
            if "has been invalidated" not in str(error):
                raise
        # `beneath` was another library's override, now gone, and torch shows only the topmost
        # kernel. So step aside for this call, and come back on top of whatever is there.
        with _switch_lock:
            _keep_alive = torch.library.get_kernel(overload, key)  # this override, which is running
            if name in _enabled:
                _enabled.pop(name)._destroy()
            try:
                return overload.redispatch(keys, *args, **kwargs)
            finally:
                _switch()

    return override


# ---- 5. Which file serves a device ---------------------------------------------------------------
#
# A kernel file exports DTYPES, the dtypes that it takes; trial(x), which launches one small kernel
# on 64 float32 values; and a planner for each op that it serves, named as the op:
#
#   softmax(x, dim, dtype)                   log_softmax(x, dim, dtype)
#   softmax_backward(dy, y, dim, dtype)      log_softmax_backward(dy, y, dim, dtype)
#   upsample_nearest1d(x, outputs, ratio)    upsample_nearest1d_backward(dy, inputs, ratio)
#   addmv(bias, mat, vec, beta, alpha)       alpha is not 0; if beta is, bias stays unread
#   slice_backward(dy, dim, length, start, step)    out has `length` at dim, and
#   unfold_backward(dy, dim, length, step)          1 <= step <= length + 1
#
# `inputs` and `outputs` are lengths, and output o reads min(int(float32(o) * ratio), inputs - 1).
#
# A planner reads only the shapes, strides and dtypes of its tensors and keeps none of them. It
# returns launch(out, *tensors), which serves every call like this one. Arguments are valid, dim is
# not negative, and tensors are expanded and not empty. `out` is contiguous, has `dtype` where that
# is given, lies on the current device, and overlaps no input, except that it may be addmv's bias.

_BACKENDS = ("nvidia", "kunlunxin", "spacemit", "aten")
_SPACEMIT = ("spine_triton", "spacemit")  # its keys among Triton's backends
_warned: set[str] = set()  # device types


@functools.cache
@_uncompiled
def _choose(device: torch.device) -> tuple[str, ModuleType | None]:
    """The backend's name and its kernel file, which has passed a trial launch on the device."""
    forced = os.environ.get("GEMSKIT_BACKEND")
    if forced and forced not in _BACKENDS:
        raise ValueError(f"GEMSKIT_BACKEND is {forced!r}; it must be one of {', '.join(_BACKENDS)}")
    if forced == "aten" or device.type == "meta":
        return "aten", None
    try:
        detected = _detect(device.type)
        if detected == "aten":
            if forced:
                raise RuntimeError("no kernel runs there. On a CPU, set TRITON_INTERPRET=1")
            return "aten", None
        name = forced or detected
        file = _load(name)
        _untraced(_trial, file, device)
        return name, file
    except torch.cuda.OutOfMemoryError:  # no reason to give up on the device
        raise
    except Exception as cause:  # a driver that cannot start may raise anything
        problem = f"gemskit cannot start its kernels on {device.type}: {cause}{_remedy(cause)}"
        if forced:
            raise RuntimeError(f"{problem} (GEMSKIT_BACKEND is {forced})") from cause
        if device.type not in _warned:
            _warned.add(device.type)
            advice = "Using aten; GEMSKIT_BACKEND=aten silences this."
            warnings.warn(f"{problem}. {advice}", RuntimeWarning, stacklevel=2)
        return "aten", None


def _interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _detect(device_type: str) -> str:
    """Kunlunxin's tensors say cuda and SpacemiT's say cpu, so Triton's backend breaks the tie."""
    if device_type not in ("cpu", "cuda") or (device_type == "cuda" and torch.version.hip):
        return "aten"
    try:
        import triton.backends
    except ImportError as cause:
        if device_type == "cpu" and not _interpreted():
            return "aten"
        raise RuntimeError(f"{cause}. Install Triton: pip install triton") from cause
    driver = triton.runtime.driver

    if device_type == "cpu":
        keys = [key for key in _SPACEMIT if key in triton.backends.backends]
        if not keys:
            return "nvidia" if _interpreted() else "aten"
        with contextlib.suppress(RuntimeError):  # raised while no driver is active
            if str(driver.active.get_current_target().arch).startswith("spacemit-"):
                return "spacemit"
        driver.set_active(importlib.import_module(f"triton.backends.{keys[0]}.driver").CPUDriver())
        return "spacemit"

    target = driver.active.get_current_target()
    if target.backend == "xpu" and isinstance(target.arch, int):  # Intel's arch is a dict
        return "kunlunxin"
    if "torch_xmlir" in sys.modules or importlib.util.find_spec("torch_xmlir"):  # Kunlunxin's torch
        raise RuntimeError(f"Triton targets {target.backend}. Install Kunlunxin's Triton")
    return "nvidia" if target.backend == "cuda" else "aten"


@functools.cache
def _load(name: str) -> ModuleType:
    """Import the kernel file from this one's folder or zip alone, so no namesake can stand in."""
    folder = os.path.dirname(__file__)
    spec = importlib.machinery.PathFinder.find_spec(f"{__name__}.kernels_{name}", [folder])
    if not (spec and spec.loader):
        raise RuntimeError(f"kernels_{name}.py is missing. Copy it into {folder}")
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # through which Triton finds the source in a zip
    spec.loader.exec_module(module)
    return module


@functools.cache
def _trial(file: ModuleType, device: torch.device) -> None:
    """Launch one kernel, unseen by the caller's modes and transforms, and do not wait for it."""
    with contextlib.ExitStack() as stack:
        if _interpreted():
            _check_numpy()
        else:  # a warm cache would hide that Triton cannot write to it, or has no compiler
            cache = importlib.import_module("triton.runtime.cache")
            cache.get_cache_manager("00").put("", "gemskit")  # an empty file, under any key
            if not shutil.which(_compiler()):  # Triton may yet have one of its own
                stack.enter_context(_empty_cache())
        stack.enter_context(torch._C.DisableTorchFunction())
        stack.enter_context(torch._C._DisableTorchDispatch())
        stack.enter_context(torch._C._DisableFuncTorch())
        x = torch.zeros(64, dtype=torch.float32, device=device)
        _on_device(x.device, file.trial)(x)


def _check_numpy() -> None:
    """For a fault that a trial would miss, since it shows only in a kernel that has a loop."""
    import numpy
    import triton

    if triton.__version__.startswith("3.6.") and TorchVersion(numpy.__version__) >= "2.4":
        raise RuntimeError("Triton 3.6 cannot interpret with this numpy. Install numpy<2.4")


@contextlib.contextmanager
def _empty_cache() -> Iterator[None]:
    """Give Triton a temporary folder for its cache, so that it must build what it launches."""
    before = os.environ.get("TRITON_CACHE_DIR")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ["TRITON_CACHE_DIR"] = folder
        try:
            yield
        finally:
            del os.environ["TRITON_CACHE_DIR"]
            if before is not None:
                os.environ["TRITON_CACHE_DIR"] = before


def _compiler() -> str:
    """What the installed Triton usually builds its launchers with."""
    backends = importlib.import_module("triton.backends").backends
    return "g++" if backends.keys() & {"xpu", *_SPACEMIT} else os.environ.get("CC", "gcc")


def _remedy(cause: Exception) -> str:
    """For an error of Triton's, by what it says and where it arose. Ours name their own remedy."""
    story = "".join(traceback.format_exception(cause))
    if re.search(r"PTXASError|ptxas.*sm_\d", story):
        return ". The kernels need a GPU of sm_70 or later that this Triton supports"
    if re.search(r"C compiler|subprocess\.py|'(gcc|g\+\+)'", story):
        if _compiler() == "g++":
            return ". Install g++ and Python's headers"
        return ". Install gcc and Python's headers, or set CC to a C compiler"
    if isinstance(cause, OSError) and "cache" in story:
        return ". Set TRITON_CACHE_DIR to a writable folder"
    return ""


# ---- 6. The self-check ---------------------------------------------------------------------------


def _self_check() -> bool:
    """Check each op on this machine's device. A CPU other than SpacemiT's needs the interpreter."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not platform.machine().startswith("riscv"):
        os.environ.setdefault("TRITON_INTERPRET", "1")
    hardware = torch.cuda.get_device_name() if device == "cuda" else f"{platform.machine()} CPU"
    print(f"gemskit {__version__}, torch {torch.__version__}, {hardware}")
    name, file = _choose(torch.device(device))
    if not file:
        print("FAILED: aten serves this device, so there is no kernel to check")
        return False
    print(f"served by kernels_{name}.py" + (", in Triton's interpreter" if _interpreted() else ""))

    passed = True
    for op in _OPS.values():
        if hasattr(file, op.name):
            passed &= _check_op(op, device, torch.float32, bound=1e-5)
            passed &= _check_op(op, device, torch.float16, bound=1e-3)
        else:
            print(f"{op.name:28} not in kernels_{name}.py, so aten serves it")
    print("passed" if passed else "FAILED")
    return passed


def _check_op(op: _Op, device: str, dtype: torch.dtype, bound: float) -> bool:
    """Compare one call with aten's in float64 on the CPU, and on a GPU time it too."""
    timed = device == "cuda" and not _interpreted()
    rows = 8192 if timed else 5
    x = torch.randn(rows, 2000, device=device, dtype=dtype)
    examples: dict[str, tuple] = {
        "softmax": (x.T.contiguous().T, 1, None),  # stored by columns, to try a strided input
        "softmax_backward": (x, x.softmax(1), 1, None),
        "log_softmax": (x, 1, None),
        "log_softmax_backward": (x, x.log_softmax(1), 1, None),
        "addmv": (x[:, 0], x, x[0], 1, 1),
        "upsample_nearest1d": (x[None], 3000, None),
        "upsample_nearest1d_backward": (x[None], 2000, (1, rows, 500), None),
        "slice_backward": (x, (rows, 4000), 1, 1, None, 2),
        "unfold_backward": (x.view(rows, 125, 16), (rows, 1008), 1, 16, 8),
    }
    args = examples[op.name]
    ours = functools.partial(_run, op.name, args[: op.count], *args[op.count :])
    wide = [arg.cpu().double() if isinstance(arg, Tensor) else arg for arg in args]
    expected = op.describe(*wide).aten()
    error = float((ours().cpu() - expected).abs().max() / expected.abs().max())
    line = f"{op.name:28} {dtype}  error {error:.0e}  {'ok' if error <= bound else 'MISMATCH'}"
    if timed:
        speed_up = _seconds(op.describe(*args).aten) / _seconds(ours)
        line += f"  {speed_up:.1f}x aten"
    print(line)
    return error <= bound


def _seconds(function: Callable[[], Tensor]) -> float:
    function()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(20):
        function()
    torch.cuda.synchronize()
    return time.perf_counter() - start


if __name__ == "__main__":
    sys.exit(0 if _self_check() else 1)
