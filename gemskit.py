# SPDX-License-Identifier: Apache-2.0
"""gemskit: Triton kernels for softmax, addmv, nearest upsampling and the gradients of slice and
unfold, with aten's answers.

Copy this file and the one for your device (kernels_nvidia.py, kernels_kunlunxin.py or
kernels_spacemit.py) into one folder. `python -m gemskit` checks the copy.

    from gemskit import softmax, use_gems

    probs = softmax(logits, -1)     # call an op yourself,
    with use_gems():                # or let torch's own calls reach the kernels
        model(batch).backward()

The ops are softmax, softmax_backward, addmv, upsample_nearest1d, upsample_nearest1d_backward,
slice_backward and unfold_backward. Each means what aten's op of that name means, takes any strides,
returns a contiguous result, has gradients of any order, and gives the same bits on every run. Sums
run in float32 (float64 for float64) and are rounded once. Bad input raises before anything is
written. Each op's docstring says where it differs from aten on purpose.

`backend(tensor)` names what serves a device. aten serves devices and dtypes that no kernel file
takes, as well as torch.func, forward-mode AD, tracing and tensor subclasses. An accelerator whose
kernels cannot start gets aten and one warning. Two environment variables, read at the first call:

    GEMSKIT_BACKEND=nvidia|kunlunxin|spacemit|aten    force the choice; failing is then an error
    TRITON_INTERPRET=1                                run the kernels on a CPU, slowly

Read on as far as you need: 1. the functions, 2. what each op means, 3. how a call runs, 4. the
switch, 5. which file serves a device, 6. the self-check.
"""

import contextlib
import ctypes
import dataclasses
import functools
import importlib
import importlib.util
import itertools
import math
import operator
import os
import platform
import shutil
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

__version__ = "0.1.0"
__all__ = [
    "addmv", "addmv_out", "backend", "disable", "enable", "log_softmax", "log_softmax_backward",
    "slice_backward", "slice_backward_out",
    "softmax", "softmax_backward", "unfold_backward", "upsample_nearest1d",
    "upsample_nearest1d_backward", "use_gems",
]  # fmt: skip

_aten = torch.ops.aten
_Launcher = Callable[..., object]
_SIZES = (list, tuple)  # torch.Size is a tuple
_HALVES = (torch.float16, torch.bfloat16)
_NARROW = (*_HALVES, torch.float32)  # what a kernel may widen, and what autocast recasts

# ---- 1. The functions ----------------------------------------------------------------------------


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
    return _run_softmax(_softmax, input, dim, half_to_float, dtype)


def log_softmax(
    input: Tensor,
    dim: int = -1,
    half_to_float: bool | torch.dtype = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The log of softmax, which stays finite where softmax underflows."""
    return _run_softmax(_log_softmax, input, dim, half_to_float, dtype)


def log_softmax_backward(
    grad_output: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype | None = None
) -> Tensor:
    """The gradient of log_softmax's input, in `input_dtype`, from log_softmax's `output`."""
    return _run(_log_softmax_backward, grad_output, output, dim, input_dtype)


def _run_softmax(op: Any, input: Tensor, dim: int, half_to_float: Any, dtype: Any) -> Tensor:
    if isinstance(half_to_float, torch.dtype) and dtype is None:
        half_to_float, dtype = False, half_to_float
    if half_to_float not in (True, False, None):
        raise TypeError(f"half_to_float must be True or False, not {half_to_float!r}")
    if dtype is None and (half_to_float or _autocast(input)):
        dtype = torch.float32
    if dtype is not None:
        _check_tensors(input=input)
        _check_float("dtype", dtype)
        if half_to_float and (input.dtype not in _HALVES or dtype != torch.float32):
            raise RuntimeError(f"half_to_float cannot turn {input.dtype} into {dtype}")
        if input.dtype not in _NARROW or dtype.itemsize <= input.itemsize:
            input = input.to(dtype)
    return _run(op, input, dim, dtype)


def softmax_backward(
    grad_output: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype | None = None
) -> Tensor:
    """The gradient of softmax's input, in `input_dtype`, from softmax's `output`."""
    return _run(_softmax_backward, grad_output, output, dim, input_dtype)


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

    Unlike in aten, beta and alpha keep the precision of the sum, and `out` may alias any input.
    """
    if out is not None:
        return _run_into(out, _addmv, input, mat, vec, beta, alpha)
    if torch.is_autocast_enabled():
        low = torch.get_autocast_dtype("cuda")
        input, mat, vec = (x.to(low) if _autocast(x) else x for x in (input, mat, vec))
    return _run(_addmv, input, mat, vec, beta, alpha)


addmv_out = addmv


def upsample_nearest1d(
    input: Tensor, output_size: int | Sequence[int] | None = None, scales: float | None = None
) -> Tensor:
    """Stretch (batch, channels, I) to O outputs, by default int(I * scales) of them.

    Output o reads min(floor(float32(o) * r), I - 1), where r is 1 / scales if `scales` is positive
    and I / O otherwise, in float32.
    """
    return _run(_upsample, input.float() if _autocast(input) else input, output_size, scales)


def upsample_nearest1d_backward(
    grad_output: Tensor,
    output_size: int | Sequence[int],
    input_size: Sequence[int],
    scales: float | None = None,
) -> Tensor:
    """The gradient of upsample_nearest1d's input. Unlike aten's, always the exact transpose."""
    return _run(_upsample_backward, grad_output, output_size, input_size, scales)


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
    if step is None or (step := _integer("step", step)) >= 0:
        return _run(_slice_backward, grad_output, input_sizes, dim, start, end, step)
    start = None if start is None else -1 - _integer("start", start)  # the same slice, mirrored
    end = None if end is None else -1 - _integer("end", end)
    return _run(_slice_backward, grad_output, input_sizes, dim, start, end, -step).flip(dim)


def slice_backward_out(
    grad_output: Tensor,
    input_sizes: Sequence[int],
    dim: int,
    start: int | None,
    end: int | None,
    step: int | None,
    out: Tensor,
) -> Tensor:
    """slice_backward, written into `out`."""
    if step is None or (step := _integer("step", step)) >= 0:
        return _run_into(out, _slice_backward, grad_output, input_sizes, dim, start, end, step)
    return _assign(out, slice_backward(grad_output, input_sizes, dim, start, end, step))


def unfold_backward(
    grad_in: Tensor, input_sizes: Sequence[int], dim: int, size: int, step: int
) -> Tensor:
    """The gradient of x in x.unfold(dim, size, step): each element sums the windows that cover it.

    Unlike aten, it sums half types in float32 and refuses a `grad_in` of the wrong shape.
    """
    return _run(_unfold_backward, grad_in, input_sizes, dim, size, step)


# ---- 2. What each op means -----------------------------------------------------------------------
#
# An op is one function. It checks its arguments, tensors first, and describes the call. It reads no
# data and launches nothing, so the same function serves eager calls, compilers and the switch.


class _Call(NamedTuple):
    args: tuple  # in the form of the op's schema
    shape: Sequence[int]  # of the result
    dtype: torch.dtype
    kernel: Callable[[ModuleType], _Launcher]  # asks a kernel file for a launcher
    aten: Callable[..., Tensor]  # gives the same result from `args`


@dataclasses.dataclass(eq=False)
class _Op:
    describe: Callable[..., _Call]
    schema: str
    count: int  # of tensors
    gradient: Callable[..., tuple]  # (run, ctx, grad, *options), where `run` runs other ops
    saves: tuple[int, ...]  # for the gradient: places in (*args, result)
    integers: tuple[torch.dtype, ...]  # the dtypes that it takes besides floats
    registered: Any = None  # its overload in torch.ops.gemskit


_OPS: dict[str, _Op] = {}


def _op(schema: str, gradient: Callable, saves: tuple = (), integers: tuple = ()) -> Callable:
    name, count = schema.split("(")[0], schema.count("Tensor ")
    return lambda f: _OPS.setdefault(name, _Op(f, schema, count, gradient, saves, integers))


def _softmax_gradient(run: Callable, ctx: Any, grad: Tensor, dim: int, dtype: Any) -> tuple:
    return (run(_softmax_backward, grad, *ctx.saved_tensors, dim, ctx.dtype),)


@_op("softmax(Tensor input, int dim, ScalarType? dtype) -> Tensor", _softmax_gradient, saves=(-1,))
def _softmax(input: Tensor, dim: int, dtype: torch.dtype | None) -> _Call:
    _check_tensors(input=input)
    _check_float("input's dtype", input.dtype)
    dim = _dim(dim, input.dim())
    return _Call(
        args=(input, dim, dtype),
        shape=input.shape,
        dtype=dtype or input.dtype,
        kernel=lambda file: file.softmax(input, dim, dtype or input.dtype),
        aten=torch.softmax,
    )


def _softmax_backward_gradient(run: Callable, ctx: Any, up: Tensor, dim: int, dtype: Any) -> tuple:
    grad, y = ctx.saved_tensors
    of_grad = run(_softmax_backward, up.to(y.dtype), y, dim, y.dtype)
    up, grad, y = (x.to(torch.promote_types(y.dtype, torch.float32)) for x in (up, grad, y))
    of_y = up * (grad - (grad * y).sum(dim, True)) - grad * (up * y).sum(dim, True)
    return of_grad, of_y.to(ctx.dtype)


def _aten_softmax_backward(grad: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    wide = torch.promote_types(y.dtype, dtype)
    return _aten._softmax_backward_data(grad.to(wide), y.to(wide), dim, wide).to(dtype)


@_op(
    "softmax_backward(Tensor grad, Tensor y, int dim, ScalarType dtype) -> Tensor",
    _softmax_backward_gradient,
    saves=(0, 1),
)
def _softmax_backward(grad: Tensor, y: Tensor, dim: int, dtype: torch.dtype | None) -> _Call:
    _check_tensors(output=y, grad_output=grad)
    _check_float("output's dtype", y.dtype)
    _check_float("input_dtype", dtype := y.dtype if dtype is None else dtype)
    if grad.shape != y.shape:
        raise RuntimeError(f"grad_output has shape {list(grad.shape)}, not {list(y.shape)}")
    dim = _dim(dim, y.dim())
    return _Call(
        args=(grad, y, dim, dtype),
        shape=y.shape,
        dtype=dtype,
        kernel=lambda file: file.softmax_backward(grad, y, dim, dtype),
        aten=_aten_softmax_backward,
    )


def _log_softmax_gradient(run: Callable, ctx: Any, grad: Tensor, dim: int, dtype: Any) -> tuple:
    return (run(_log_softmax_backward, grad, *ctx.saved_tensors, dim, ctx.dtype),)


@_op(
    "log_softmax(Tensor input, int dim, ScalarType? dtype) -> Tensor",
    _log_softmax_gradient,
    saves=(-1,),
)
def _log_softmax(input: Tensor, dim: int, dtype: torch.dtype | None) -> _Call:
    call = _softmax.describe(input, dim, dtype)
    return call._replace(
        kernel=lambda file: file.log_softmax(input, call.args[1], call.dtype),
        aten=torch.log_softmax,
    )


def _log_softmax_backward_gradient(
    run: Callable, ctx: Any, up: Tensor, dim: int, dtype: Any
) -> tuple:
    grad, y = ctx.saved_tensors
    up, grad, y = (x.to(torch.promote_types(y.dtype, torch.float32)) for x in (up, grad, y))
    weighted = up * y.exp()
    return (up - weighted.sum(dim, True)).to(ctx.dtype), (-weighted * grad.sum(dim, True)).to(
        ctx.dtype
    )


def _aten_log_softmax_backward(grad: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    wide = torch.promote_types(y.dtype, dtype)
    return _aten._log_softmax_backward_data(grad.to(wide), y.to(wide), dim, wide).to(dtype)


@_op(
    "log_softmax_backward(Tensor grad, Tensor y, int dim, ScalarType dtype) -> Tensor",
    _log_softmax_backward_gradient,
    saves=(0, 1),
)
def _log_softmax_backward(grad: Tensor, y: Tensor, dim: int, dtype: torch.dtype | None) -> _Call:
    call = _softmax_backward.describe(grad, y, dim, dtype)
    return call._replace(
        kernel=lambda file: file.log_softmax_backward(*call.args), aten=_aten_log_softmax_backward
    )


def _addmv_gradient(run: Callable, ctx: Any, grad: Tensor, beta: Any, alpha: Any) -> tuple:
    (mat, vec), needs, of_mat = ctx.saved_tensors, ctx.needs_input_grad, None
    if needs[1]:
        of_mat = torch.outer(grad, vec) if alpha else torch.zeros_like(mat)
        of_mat = of_mat if alpha == 1 else of_mat * alpha
    return (
        grad * beta if needs[0] else None,
        of_mat,
        run(_addmv, vec.detach(), mat.t(), grad, 0, alpha) if needs[2] else None,
    )


def _aten_addmv(input: Tensor, mat: Tensor, vec: Tensor, beta: Any, alpha: Any) -> Tensor:
    if alpha == 0:  # aten reads mat even so, for some dtypes
        mat, vec = mat[:, :0], vec[:0]
    return torch.addmv(input, mat, vec, beta=beta, alpha=alpha)


@_op(
    "addmv(Tensor input, Tensor mat, Tensor vec, Scalar beta, Scalar alpha) -> Tensor",
    _addmv_gradient,
    saves=(1, 2),
)
def _addmv(input: Tensor, mat: Tensor, vec: Tensor, beta: Any, alpha: Any) -> _Call:
    _check_tensors(input=input, mat=mat, vec=vec)
    if mat.dim() != 2 or vec.shape != mat.shape[1:]:
        shapes = f"{list(mat.shape)} and {list(vec.shape)}"
        raise RuntimeError(f"mat and vec must be (rows, cols) and (cols,), but are {shapes}")
    beta, alpha = _number("beta", beta), _number("alpha", alpha)
    if (isinstance(beta, complex) or isinstance(alpha, complex)) and not mat.is_complex():
        raise RuntimeError(f"beta and alpha must be real for {mat.dtype}: {beta} and {alpha}")
    if mat.is_floating_point():
        beta, alpha = beta * 1.0, alpha * 1.0
    input = _expand("input", input, [mat.size(0)])

    def kernel(file: ModuleType) -> _Launcher:
        if alpha and mat.numel():
            return file.addmv(input, mat, vec, beta, alpha)
        return (lambda out, input, *_: torch.mul(input, beta, out=out)) if beta else _zero

    return _Call((input, mat, vec, beta, alpha), mat.shape[:1], mat.dtype, kernel, _aten_addmv)


@_op(
    "upsample_nearest1d(Tensor input, SymInt[] output_size, float? scales) -> Tensor",
    lambda run, ctx, grad, size, scales: (run(_upsample_backward, grad, size, ctx.shape, scales),),
    integers=(torch.uint8,),
)
def _upsample(input: Tensor, output_size: Any, scales: Any = None) -> _Call:
    _check_tensors(input=input)
    if input.dim() != 3 or not input.size(1):
        raise RuntimeError(f"input must be (batch, channels > 0, length): {list(input.shape)}")
    inputs = _integer("length", input.size(2))  # under jit.trace a size is a tensor
    [outputs], scales = _stretch(inputs, output_size, scales)
    return _Call(
        args=(input, [outputs], scales),
        shape=[*input.shape[:2], outputs],
        dtype=input.dtype,
        kernel=lambda file: file.upsample_nearest1d(
            input, outputs, _ratio(inputs, outputs, scales)
        ),
        aten=_aten.upsample_nearest1d.default,
    )


@_op(
    "upsample_nearest1d_backward(Tensor grad, SymInt[] output_size, SymInt[] input_size, "
    "float? scales) -> Tensor",
    lambda run, ctx, up, output_size, _, scales: (run(_upsample, up, output_size, scales),),
)
def _upsample_backward(
    grad: Tensor, output_size: Any, input_size: Any, scales: Any = None
) -> _Call:
    _check_tensors(grad_output=grad)
    input_size = _sizes("input_size", input_size)
    if len(input_size) != 3:
        raise RuntimeError(f"input_size must be (batch, channels, length), but is {input_size}")
    output_size, scales = _stretch(input_size[2], output_size, scales)
    if list(grad.shape) != (shape := input_size[:2] + output_size):
        raise RuntimeError(f"grad_output has shape {list(grad.shape)}, not {shape}")
    return _Call(
        args=(grad, output_size, input_size, scales),
        shape=input_size,
        dtype=grad.dtype,
        kernel=lambda file: file.upsample_nearest1d_backward(
            grad, input_size[2], _ratio(input_size[2], output_size[0], scales)
        ),
        aten=_aten.upsample_nearest1d_backward.default,
    )


@_op(
    "slice_backward(Tensor grad, SymInt[] sizes, int dim, SymInt start, SymInt end, SymInt step) "
    "-> Tensor",
    lambda run, ctx, up, sizes, *where: (_aten.slice(up, *where),),
    integers=(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
)
def _slice_backward(grad: Tensor, sizes: Any, dim: int, start: Any, end: Any, step: Any) -> _Call:
    _check_tensors(grad_output=grad)
    if not (sizes := _sizes("input_sizes", sizes)):
        raise IndexError(f"dim is {dim}, but input_sizes is empty: a 0-d tensor has no slices")
    length = sizes[dim := _dim(dim, len(sizes))]
    start, end = _bound("start", start, length, 0), _bound("end", end, length, length)
    step = _step(1 if step is None else step, length)
    shape = [*sizes[:dim], max(end - start + step - 1, 0) // step, *sizes[dim + 1 :]]
    grad = _expand("grad_output", grad, shape)
    return _Call(
        args=(grad, sizes, dim, start, end, step),
        shape=sizes,
        dtype=grad.dtype,
        kernel=lambda file: file.slice_backward(grad, dim, length, start, step),
        aten=_aten.slice_backward.default,
    )


@_op(
    "unfold_backward(Tensor grad, SymInt[] sizes, int dim, SymInt size, SymInt step) -> Tensor",
    lambda run, ctx, up, sizes, *where: (up.unfold(*where),),
)
def _unfold_backward(grad: Tensor, sizes: Any, dim: int, size: int, step: int) -> _Call:
    _check_tensors(grad_in=grad)
    sizes = _sizes("input_sizes", sizes)
    dim, size = _dim(dim, len(sizes)), _integer("size", size)
    length = sizes[dim] if sizes else 1
    step = _step(step, length)
    if not 0 <= size <= length:
        raise RuntimeError(f"size must lie between 0 and the length {length}, but is {size}")
    shape = [*sizes[:dim], (length - size) // step + 1, *sizes[dim + 1 :]] if sizes else []
    grad = _expand("grad_in", grad, [*shape, size])
    return _Call(
        args=(grad, sizes, dim, size, step),
        shape=sizes,
        dtype=grad.dtype,
        kernel=lambda file: file.unfold_backward(grad, dim, length, step),
        aten=_aten.unfold_backward.default,
    )


def _check_tensors(**tensors: Tensor) -> None:
    """Dense tensors of one dtype on one device."""
    first_name, first = next(iter(tensors.items()))
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise RuntimeError(f"{name} must be dense, not sparse or nested ({tensor.layout})")
        if tensor.dtype != first.dtype or tensor.device != first.device:
            raise RuntimeError(
                f"{name} is {tensor.dtype} on {tensor.device}, "
                f"but {first_name} is {first.dtype} on {first.device}"
            )


def _check_float(name: str, dtype: torch.dtype) -> None:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{name} must be a torch.dtype, not {dtype!r}")
    if not dtype.is_floating_point:
        raise RuntimeError(f"{name} must be a floating-point type, but is {dtype}")


def _integer(name: str, value: Any) -> Any:
    if isinstance(value, (int, torch.SymInt)):
        return value
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    return operator.index(value)


def _number(name: str, value: Any) -> Any:
    if isinstance(value, (int, float, complex, torch.SymInt, torch.SymFloat)):
        return value
    if not hasattr(value, "item"):
        raise TypeError(f"{name} must be a number, not {value!r}")
    return value.item()


def _sizes(name: str, values: Sequence[int]) -> list[int]:
    if not isinstance(values, _SIZES):
        raise TypeError(f"{name} must be a list or tuple of integers, not {values!r}")
    sizes = [_integer(name, value) for value in values]
    bounded = torch.compiler.is_compiling() or max(sizes, default=0) < 2**63  # no guard on a symbol
    if not bounded or any(size < 0 for size in sizes):
        raise RuntimeError(f"{name} must lie between 0 and 2**63 - 1, but is {sizes}")
    return sizes


def _dim(dim: int, rank: int) -> int:
    dim, rank = _integer("dim", dim), rank or 1
    if not -rank <= dim < rank:
        raise IndexError(f"dim must lie in [{-rank}, {rank - 1}], but is {dim}")
    return dim % rank


def _expand(name: str, tensor: Tensor, shape: list[int]) -> Tensor:
    if tensor.shape == tuple(shape):
        return tensor
    trailing = zip(tensor.shape[::-1], shape[::-1], strict=False)
    if tensor.dim() > len(shape) or any(size != 1 and size != full for size, full in trailing):
        raise RuntimeError(f"{name} has shape {list(tensor.shape)}: it must broadcast to {shape}")
    return tensor.expand(shape)


def _bound(name: str, bound: int | None, length: int, default: int) -> int:
    bound = default if bound is None else _integer(name, bound)
    return max(bound + length, 0) if bound < 0 else min(bound, length)


def _step(step: int, length: int) -> int:
    if (step := _integer("step", step)) < 1:
        raise ValueError(f"step cannot be {step}")
    return length + 1 if step > length else step  # a larger one is never taken either


def _stretch(inputs: int, output_size: Any, scales: Any) -> tuple[list[int], float | None]:
    """`output_size` as a list, and `scales` if it counts."""
    scales = None if scales is None else float(_number("scales", scales))
    if output_size is None:
        if scales is None or not 0 < scales < 2**63:
            raise RuntimeError(f"without output_size, scales must be positive and finite: {scales}")
        output_size = torch.sym_int(inputs * scales)
    sizes = output_size if isinstance(output_size, _SIZES) else [output_size]
    sizes = _sizes("output_size", sizes)
    if len(sizes) != 1 or sizes[0] < 1 or inputs < 1:
        raise RuntimeError(f"input and output_size need one positive length: {inputs} and {sizes}")
    if scales is None or not scales > 0:
        return sizes, None
    if scales > 2 * sizes[0]:  # past either bound nothing changes, but indices would overflow
        return sizes, 2.0 * sizes[0]
    return sizes, 0.5 / inputs if scales * inputs < 0.5 else scales


def _ratio(inputs: int, outputs: int, scales: float | None) -> float:
    ratio = 1 / scales if scales else ctypes.c_float(inputs).value / ctypes.c_float(outputs).value
    return ctypes.c_float(ratio).value


def _autocast(tensor: Tensor) -> bool:
    """Whether autocast would recast it for aten's op. On a CPU it changes none of these ops."""
    eligible = torch.is_autocast_enabled() and isinstance(tensor, Tensor) and tensor.is_cuda
    return eligible and tensor.dtype in _NARROW


# ---- 3. How a call runs --------------------------------------------------------------------------


def _run(op: _Op, *args: Any) -> Tensor:
    """Take the cheapest route that whatever watches the call can follow."""
    route = _route(tensors := args[: op.count])
    if route in ("kernel", "autograd") and (plan := _plan(op, args)):
        if route == "kernel":
            return plan.run(tensors)
        return _Function.apply(*plan.expand(tensors), (op, plan))
    call = op.describe(*args)
    if route == "dispatcher" and not call.dtype.is_complex:  # the gradients do not conjugate
        return op.registered(*call.args)
    return call.aten(*call.args).contiguous()


def _run_into(out: Tensor, op: _Op, *args: Any) -> Tensor:
    tensors = args[: op.count]
    plan = _plan(op, args) if _route((*tensors, out)) == "kernel" else None
    if plan and plan.fits(out, tensors):
        torch.autograd.graph.increment_version(out)
        return plan.run(tensors, out)
    return _assign(out, _run(op, *args))


_is_tracing = getattr(torch.jit, "is_tracing", lambda: False)  # torch is dropping jit.trace


def _route(tensors: tuple[Tensor, ...]) -> str:
    """The cheapest way to run a call that whatever watches it can follow: straight to the "kernel",
    through "autograd", as a registered op through the "dispatcher", or by "aten"."""
    transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    if transformed or _is_tracing():
        return "aten"
    watched = torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack()
    route = "dispatcher" if watched else "kernel"
    for tensor in tensors:
        if type(tensor) is not Tensor and type(tensor) is not torch.nn.Parameter:
            return "aten"
        try:  # a tensor without data is empty, meta or a lazy zero
            if route == "dispatcher" or not tensor.data_ptr() or tensor.is_neg():
                route = "dispatcher"
            elif tensor.requires_grad and torch.is_grad_enabled():
                route = "autograd"
        except RuntimeError:  # it has no storage: sparse, or batched by autograd
            route = "dispatcher"
    return route


class _Plan(NamedTuple):
    """All that a call's shapes, strides, dtypes and options decide."""

    launch: _Launcher
    shape: tuple[int, ...]
    dtype: torch.dtype
    broadcast: torch.Size | None  # the shape to which the first input expands
    options: tuple = ()  # the arguments after the tensors, in the form of the schema

    def expand(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        if self.broadcast is None:
            return tensors
        return tensors[0].expand(self.broadcast), *tensors[1:]

    def run(self, tensors: tuple[Tensor, ...], out: Tensor | None = None) -> Tensor:
        tensors = self.expand(tensors)
        if out is None:
            out = tensors[0].new_empty(size=self.shape, dtype=self.dtype)
        if (device := out.get_device()) < 0 or device == torch._C._cuda_getDevice():
            self.launch(out, *tensors)
        else:
            with torch.cuda.device(device):
                self.launch(out, *tensors)
        return out

    def fits(self, out: Tensor, tensors: tuple[Tensor, ...]) -> bool:
        """Whether the kernel can write straight into `out`."""
        if (out.shape, out.dtype, out.device) != (self.shape, self.dtype, tensors[0].device):
            return False
        target = out.untyped_storage()
        for tensor in tensors[tensors[0] is out :]:
            source = tensor.untyped_storage()
            if -source.nbytes() < source.data_ptr() - target.data_ptr() < target.nbytes():
                return False
        return out.is_contiguous() and not _frozen(out)


_plans: dict[tuple, _Plan | None] = {}


def _plan(op: _Op, args: tuple) -> _Plan | None:
    """`_make_plan`, remembered, since checks cost more than a launch."""
    key: list[Any] = [op]
    try:
        for tensor in args[: op.count]:
            key += tensor.shape, tensor.stride(), tensor.dtype, tensor.device
        for option in args[op.count :]:  # with types, or 5.0 would pass for a 5 seen before
            if isinstance(option, _SIZES):
                key += len(option), *option, *map(type, option)
            else:
                key += type(option), option
        return _plans[tuple(key)]
    except KeyError:  # a tensor given as a number may change in place
        keep = not any(isinstance(item, Tensor) for item in key)
    except (RuntimeError, TypeError):  # shapeless or unhashable: the op says what is wrong
        keep = False
    plan = _make_plan(op, args)
    if keep:
        if len(_plans) >= 4096:
            _plans.clear()
        _plans[tuple(key)] = plan
    return plan


def _make_plan(op: _Op, args: tuple) -> _Plan | None:
    """None if no kernel takes the call."""
    call = op.describe(*args)
    first = call.args[0]
    file = _choose(first.device)[1]
    takes = first.is_floating_point() or first.dtype in op.integers
    if not (
        file
        and hasattr(file, op.schema.split("(")[0])
        and takes
        and {first.dtype, call.dtype} <= file.DTYPES
    ):
        return None
    launch = call.kernel(file) if first.numel() and all(call.shape) else _zero
    if _interpreted():
        launch = functools.partial(_interpret, launch)
    broadcast = None if first is args[0] else first.shape
    return _Plan(launch, tuple(call.shape), call.dtype, broadcast, call.args[op.count :])


def _zero(out: Tensor, *_: Tensor) -> Tensor:
    return out.zero_()


_interpreter_lock = threading.RLock()


def _interpret(launch: _Launcher, *tensors: Tensor) -> None:
    """Triton's interpreter has one state for all threads, and numpy warns about masked lanes."""
    with _interpreter_lock, importlib.import_module("numpy").errstate(all="ignore"):
        launch(*tensors)


def _frozen(out: Tensor) -> bool:
    return out.is_inference() and not torch.is_inference_mode_enabled()


def _assign(out: Tensor, result: Tensor) -> Tensor:
    _check_tensors(result=result, out=out)
    if result.requires_grad or (out.requires_grad and torch.is_grad_enabled()):
        raise RuntimeError("out= has no gradient, but an argument requires one")
    if not torch.compiler.is_compiling() and _frozen(out):
        raise RuntimeError("out is an inference tensor, and cannot change outside inference mode")
    if out.shape != result.shape:
        if out.numel():
            raise RuntimeError(f"out has shape {list(out.shape)}, not {list(result.shape)}")
        out.resize_(result.shape)
    if out.numel() and any(size > 1 and not out.stride(dim) for dim, size in enumerate(out.shape)):
        raise RuntimeError(f"out is expanded: its strides are {list(out.stride())}")
    return out.copy_(result)


def _save(op: _Op, ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*[(*inputs, output)[place] for place in op.saves])
    ctx.op, ctx.options = op, inputs[op.count :]
    ctx.shape, ctx.dtype = inputs[0].shape, inputs[0].dtype


class _Function(torch.autograd.Function):
    """Costs a quarter of the host time of a registered op's gradient."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        (op, plan), tensors = args[-1], args[:-1]
        output = plan.run(tensors)
        _save(op, ctx, tensors + plan.options, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:  # type: ignore[override]
        return *ctx.op.gradient(_run, ctx, grad, *ctx.options), None


def _register(name: str, op: _Op) -> None:
    """As torch.ops.gemskit.<name>, for compilers and dispatch modes."""

    def real(*args: Any) -> Tensor:
        if plan := _plan(op, args):
            return plan.run(args[: op.count])
        call = op.describe(*args)
        return call.aten(*call.args).contiguous()

    def fake(*args: Any) -> Tensor:
        call = op.describe(*args)
        return args[0].new_empty(call.shape, dtype=call.dtype)

    def backward(ctx: Any, grad: Tensor) -> tuple:
        """A compiler traces this with fake tensors, which `_run` would send to aten."""
        grads = op.gradient(lambda op, *args: op.registered(*args), ctx, grad, *ctx.options)
        return *grads, *[None] * len(ctx.options)

    _library.define(op.schema)
    _library.impl(name, real, "CompositeExplicitAutograd")
    op.registered = getattr(getattr(torch.ops, _namespace), name).default
    torch.library.register_fake(op.registered, fake, lib=_library)
    save = functools.partial(_save, op)
    torch.library.register_autograd(op.registered, backward, setup_context=save, lib=_library)


_namespace = "gemskit"
while hasattr(getattr(torch.ops, _namespace), "softmax"):  # a second copy, or a reload
    _namespace += "_"
_library = torch.library.Library(_namespace, "FRAGMENT")
for _name in _OPS:
    _register(_name, _OPS[_name])

# ---- 4. The switch -------------------------------------------------------------------------------

_enabled: dict[str, torch.library.Library] = {}
_wanted: dict[object, list[str]] = {}  # the ops of each `enable`, and of each open block
_switch_lock = threading.Lock()


def enable(ops: Iterable[str] | str | None = None) -> None:
    """Send torch's own calls of the named ops (by default all) to the kernels, in every thread.

    A call that the kernels do not take still reaches aten. Needs torch 2.9.
    """
    names = _names(ops)
    _wanted[frozenset(names)] = names
    _switch()


def disable() -> None:
    """Give every op back to aten."""
    _wanted.clear()
    _switch()


@contextlib.contextmanager
def use_gems(ops: Iterable[str] | str | None = None) -> Iterator[None]:
    """`enable(ops)` for a block. An op stays on while another block or `enable` still wants it."""
    _wanted[block := object()] = _names(ops)
    try:
        _switch()
        yield
    finally:
        _wanted.pop(block, None)
        _switch()


def _names(ops: Iterable[str] | str | None) -> list[str]:
    names = list(_OPS) if ops is None else [ops] if isinstance(ops, str) else list(ops)
    if unknown := [name for name in names if name not in _OPS]:
        raise ValueError(f"unknown ops {unknown}; the names are {', '.join(_OPS)}")
    if not hasattr(torch.library, "get_kernel"):
        raise RuntimeError(
            f"the switch needs torch 2.9, not {torch.__version__}; direct calls work"
        )
    return names if torch.cuda.is_available() or backend("cpu") != "aten" else []


# What each op replaces, where that is not just aten's op of the same name.
_OVERLOADS = {
    "softmax": [_aten._softmax.default],
    "softmax_backward": [_aten._softmax_backward_data.default],
    "log_softmax": [_aten._log_softmax.default],
    "log_softmax_backward": [_aten._log_softmax_backward_data.default],
    "addmv": [_aten.addmv.default, _aten.addmv.out, _aten.addmv_.default],
}


def _from_aten(op: _Op, *args: Any, beta: Any = 1, alpha: Any = 1) -> tuple | None:
    """The op's arguments from aten's, or None if aten means another thing."""
    if op in (_softmax, _log_softmax):
        input, dim, half_to_float = args
        if half_to_float and not (input.is_cuda and input.dtype == torch.float16):
            return None
        return input, dim, torch.float32 if half_to_float else None
    if op in (_softmax_backward, _log_softmax_backward):
        _, y, _, dtype = args
        half_to_float = y.is_cuda and (dtype, y.dtype) == (torch.float16, torch.float32)
        return args if dtype == y.dtype or half_to_float else None
    return (*args, beta, alpha) if op is _addmv else args


def _switch() -> None:
    """Override exactly the ops that are wanted."""
    key = "CUDA" if torch.cuda.is_available() else "CPU"
    with _switch_lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        wanted = set(itertools.chain(*_wanted.values()))
        for name in _enabled.keys() - wanted:
            _enabled.pop(name)._destroy()
        for name in wanted - _enabled.keys():
            library = _enabled[name] = torch.library.Library("aten", "IMPL")
            for overload in _OVERLOADS.get(name) or [getattr(_aten, name).default]:
                override = _override(_OPS[name], overload, key)
                library.impl(overload, override, key, with_keyset=True, allow_override=True)


def _override(op: _Op, overload: Any, key: str) -> Callable[..., Tensor]:
    # Kept on the overload, so that two copies of this file fall back on aten and not on each other.
    original = vars(overload).setdefault(f"gemskit_{key}", torch.library.get_kernel(overload, key))
    in_place = overload is _aten.addmv_.default

    def override(keys: Any, *args: Any, **kwargs: Any) -> Tensor:
        tensors, options = args[: op.count], dict(kwargs)
        out = args[0] if in_place else options.pop("out", None)
        _choose(args[0].device)  # a forced backend that cannot start must not pass for bad input
        try:
            ours = _from_aten(op, *args, **options)
            plan = _plan(op, ours) if ours else None
        except (IndexError, RuntimeError, ValueError):  # aten has its own error, or is lenient
            plan = None
        # aten's unfold_backward reads a gradient that is too small, where gemskit's broadcasts it.
        if plan and not (plan.broadcast and op is _unfold_backward):
            if out is None or plan.fits(out, tensors):
                return plan.run(tensors, out)
        return original.call_boxed(keys, *args, **kwargs)

    return override


# ---- 5. Which file serves a device ---------------------------------------------------------------

_BACKENDS = ("nvidia", "kunlunxin", "spacemit", "aten")


def backend(device_or_tensor: torch.device | str | int | Tensor) -> str:
    """What serves a device: "nvidia", "kunlunxin", "spacemit" or "aten"."""
    device = device_or_tensor
    return _choose(device.device if isinstance(device, Tensor) else torch.device(device))[0]


@functools.cache
def _choose(device: torch.device) -> tuple[str, ModuleType | None]:
    forced = os.environ.get("GEMSKIT_BACKEND")
    if forced and forced not in _BACKENDS:
        raise ValueError(f"GEMSKIT_BACKEND is {forced!r}; it must be one of {', '.join(_BACKENDS)}")
    if forced == "aten" or device.type == "meta":
        return "aten", None
    try:
        name = _detect(device.type)
        if forced and name == "aten":
            raise RuntimeError("no kernel runs there. On a CPU, set TRITON_INTERPRET=1")
        name = forced or name
        return name, None if name == "aten" else _load(name)
    except Exception as cause:  # a driver that cannot start may raise anything
        problem = f"gemskit cannot start its kernels on {device.type}: {cause}"
        if forced:
            raise RuntimeError(f"{problem} (GEMSKIT_BACKEND is {forced})") from cause
        _warn_once(f"{problem}. Using aten; GEMSKIT_BACKEND=aten silences this.")
        return "aten", None


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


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
    if _interpreted() and triton.__version__.startswith("3.6."):
        if tuple(map(int, importlib.import_module("numpy").__version__.split(".")[:2])) >= (2, 4):
            raise RuntimeError("Triton 3.6 cannot interpret with this numpy. Install 'numpy<2.4'")

    if device_type == "cpu":
        keys = [key for key in ("spine_triton", "spacemit") if key in triton.backends.backends]
        if not keys:
            return "nvidia" if _interpreted() else "aten"
        with contextlib.suppress(RuntimeError):  # raised while no driver is active
            if str(driver.active.get_current_target().arch).startswith("spacemit-"):
                return "spacemit"
        driver.set_active(importlib.import_module(f"triton.backends.{keys[0]}.driver").CPUDriver())
        return "spacemit"

    try:
        importlib.import_module("triton.runtime.cache").get_cache_manager("00").put("", "gemskit")
    except OSError as cause:
        raise RuntimeError(f"{cause}. Set TRITON_CACHE_DIR to a writable folder") from cause
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        raise RuntimeError("Triton needs a C compiler. Install gcc, or set CC to one")
    target = driver.active.get_current_target()
    if target.backend == "xpu" and isinstance(target.arch, int):  # Intel's arch is a dict
        return "kunlunxin"
    if "torch_xmlir" in sys.modules or importlib.util.find_spec("torch_xmlir"):
        raise RuntimeError(f"Triton targets {target.backend}. Install Kunlunxin's Triton")
    return "nvidia" if target.backend == "cuda" else "aten"


@functools.cache
def _load(name: str) -> ModuleType:
    """Import the kernel file beside this one by its path, so that no namesake can stand in."""
    path = Path(__file__).with_name(f"kernels_{name}.py")
    spec = importlib.util.spec_from_file_location(f"{__name__}.{path.stem}", path)
    if not (path.exists() and spec and spec.loader):
        raise RuntimeError(f"{path.name} is missing. Copy it into {path.parent}")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


# ---- 6. The self-check ---------------------------------------------------------------------------


def _self_check() -> bool:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not platform.machine().startswith("riscv"):
        os.environ.setdefault("TRITON_INTERPRET", "1")
    timed = device == "cuda" and not _interpreted()
    name = torch.cuda.get_device_name() if device == "cuda" else f"{platform.machine()} CPU"
    print(f"gemskit {__version__}, torch {torch.__version__}, {name}")
    if backend(device) == "aten":
        print("FAILED: aten serves this device, so there is no kernel to check")
        return False
    print(f"served by kernels_{backend(device)}.py" + _interpreted() * ", in Triton's interpreter")

    def seconds(function: Callable, args: tuple) -> float:
        function(*args)
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(20):
            function(*args)
        torch.cuda.synchronize()
        return time.perf_counter() - start

    passed, rows = True, 8192 if timed else 5
    for dtype, bound in ((torch.float32, 1e-5), (torch.float16, 1e-3)):
        x = torch.randn(rows, 2000, device=device, dtype=dtype)
        cases: dict[str, tuple] = {
            "softmax": (x.T.contiguous().T, 1, None),
            "softmax_backward": (x, x.softmax(1), 1, None),
            "log_softmax": (x, 1, None),
            "log_softmax_backward": (x, x.log_softmax(1), 1, None),
            "addmv": (x[:, 0], x, x[0], 1, 1),
            "upsample_nearest1d": (x[None], 3000),
            "upsample_nearest1d_backward": (x[None], 2000, (1, rows, 500)),
            "slice_backward": (x, (rows, 4000), 1, 1, None, 2),
            "unfold_backward": (x.view(rows, 125, 16), (rows, 1008), 1, 16, 8),
        }
        for name, op in _OPS.items():
            args = cases[name]
            wide = [arg.cpu().double() if isinstance(arg, Tensor) else arg for arg in args]
            call = op.describe(*wide)
            expected = call.aten(*call.args)
            error = float((_run(op, *args).cpu() - expected).abs().max() / expected.abs().max())
            passed &= error <= bound
            line = f"{name:28} {dtype}  error {error:.0e}"
            line += "  ok" if error <= bound else "  MISMATCH"
            if timed:
                call = op.describe(*args)
                speed_up = seconds(call.aten, call.args) / seconds(_run, (op, *args))
                line += f"  {speed_up:.1f}x aten"
            print(line)
    print("passed" if passed else "FAILED")
    return passed


if __name__ == "__main__":
    sys.exit(0 if _self_check() else 1)
