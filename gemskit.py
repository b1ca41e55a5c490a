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
"""

import contextlib
import ctypes
import functools
import importlib
import importlib.util
import math
import operator
import os
import platform
import shutil
import sys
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
    "addmv", "addmv_out", "backend", "disable", "enable", "slice_backward", "slice_backward_out",
    "softmax", "softmax_backward", "unfold_backward", "upsample_nearest1d",
    "upsample_nearest1d_backward", "use_gems",
]  # fmt: skip

_aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)

# ---- What a kernel file exports ------------------------------------------------------------------
#
#   DTYPES                                                 the dtypes that it takes
#   softmax(out, x, view)                                  view: (outer, axis, inner)
#   softmax_backward(out, grad, grad_view, y, view)        y is softmax's result
#   addmv(out, bias, mat, vec, beta, alpha)                bias: (rows,), None, or `out` itself
#   upsample_nearest1d(out, x, view, ratio)                view: (rows, axis, 1); output o reads
#   upsample_nearest1d_backward(out, grad, view, ratio)    min(int(float32(o) * ratio), inputs - 1)
#   unfold_backward(out, grad, view, length, start, step)  view: (outer, windows, inner, size)
#
# A launcher fills `out`, which is contiguous, on the current device. Arguments are valid and no
# tensor is empty. Only softmax's and softmax_backward's `out` may differ in dtype from the inputs.
# A slice is windows of size 1, the first at `start`; larger windows start at 0. Either way `out` is
# (outer, length, inner), and 1 <= step <= length + 1.


class _View(NamedTuple):
    """A tensor's dims, cut into a few groups that each count as one flat index."""

    sizes: tuple[int, ...]
    walks: tuple[tuple[int, ...], ...]  # each (stride, size, ..., stride), innermost dim first
    reach: int  # no index or offset is larger


@functools.lru_cache(maxsize=4096)
def _view(shape: tuple[int, ...], strides: tuple[int, ...], *cuts: int) -> _View:
    sizes, walks = [], []
    for low, high in zip((0, *cuts), (*cuts, len(shape)), strict=True):
        walk: list[int] = []
        for size, stride in zip(shape[low:high][::-1], strides[low:high][::-1], strict=True):
            if walk and stride == walk[-2] * walk[-1]:
                walk[-1] *= size
            elif size > 1:
                walk += stride, size
        sizes.append(math.prod(shape[low:high]))
        walks.append(tuple(walk[:-1]) or (0,))
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return _View(tuple(sizes), tuple(walks), max(last, math.prod(shape)))


def _around(tensor: Tensor, dim: int, *cuts: int) -> _View:
    return _view(tensor.shape, tensor.stride(), dim, dim + 1, *cuts)


# ---- Which file serves a device ------------------------------------------------------------------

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


def _detect(device_type: str) -> str:
    """Kunlunxin's tensors say cuda and SpacemiT's say cpu, so Triton's backend breaks the tie."""
    if device_type not in ("cpu", "cuda") or (device_type == "cuda" and torch.version.hip):
        return "aten"
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    try:
        import triton.backends
    except ImportError as cause:
        if device_type == "cpu" and not interpreted:
            return "aten"
        raise RuntimeError(f"{cause}. Install Triton: pip install triton") from cause
    driver = triton.runtime.driver

    if device_type == "cpu":
        keys = [key for key in ("spine_triton", "spacemit") if key in triton.backends.backends]
        if not keys:
            return "nvidia" if interpreted else "aten"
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
    target = driver.active.get_current_target().backend
    if target != "xpu" and importlib.util.find_spec("torch_xmlir"):
        raise RuntimeError(f"Kunlunxin's torch has a Triton for {target}. Install Kunlunxin's")
    return {"cuda": "nvidia", "xpu": "kunlunxin"}.get(target, "aten")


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


# ---- How a call is routed ------------------------------------------------------------------------

_namespace = "gemskit"
while hasattr(getattr(torch.ops, _namespace), "softmax"):  # a second copy, or a reload
    _namespace += "_"
_library = torch.library.Library(_namespace, "FRAGMENT")


def _plain(tensors: tuple[Tensor, ...]) -> bool:
    """No transform or subclass is at work that only aten's own ops can take part in."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    for tensor in tensors:
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.is_complex():
            return False
    return not torch.jit.is_tracing()


def _launchable(tensors: tuple[Tensor, ...]) -> bool:
    """The values lie in memory, and no dispatch mode would miss the launch."""
    for tensor in tensors:
        if not torch._C._has_storage(tensor) or tensor._is_zerotensor():
            return False
    return not torch._C._len_torch_dispatch_stack()


def _differentiated(tensors: tuple[Tensor, ...]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _overlap(first: Tensor, second: Tensor) -> bool:
    a, b = first.untyped_storage(), second.untyped_storage()
    return -b.nbytes() < b.data_ptr() - a.data_ptr() < a.nbytes()


class _Op:
    """One op. `check` turns a caller's arguments into those of `schema`, which the other methods
    take: `result` gives a shape and dtype, `launch` fills that result, `aten` does without a
    kernel, and `gradients` reads the `saved` tensors and may `call` other ops."""

    schema: str
    tensors = 1  # how many of the leading arguments are tensors
    integers: tuple[torch.dtype, ...] = ()  # what it takes besides floats
    check: Callable[..., tuple]
    result: Callable[..., tuple[Sequence[int], torch.dtype]]
    launch: Callable[..., None]
    aten: Callable[..., Tensor]
    gradients: Callable[..., tuple]

    def __init__(self) -> None:
        name = _library.define(self.schema)
        self.registered = getattr(getattr(torch.ops, _namespace), name).default
        _library.impl(name, lambda *a: self.run(self.kernels(a), a), "CompositeExplicitAutograd")
        torch.library.register_fake(self.registered, self.allocate, lib=_library)
        backward = functools.partial(self.backward, lambda op, *args: op.registered(*args))
        torch.library.register_autograd(
            self.registered, backward, setup_context=self.save, lib=_library
        )

    def call(self, *args: Any) -> Tensor:
        """Take the cheapest route that whatever watches the call can follow."""
        tensors, kernels = args[: self.tensors], None
        if _plain(tensors):
            if torch.compiler.is_compiling():
                return self.registered(*args)
            kernels = self.kernels(args) if _launchable(tensors) else None
        if kernels and _differentiated(tensors):
            return _Function.apply(*args, (self, kernels))
        return self.run(kernels, args)

    def call_into(self, out: Tensor, *args: Any) -> Tensor:
        _check_tensors(out=out)
        tensors = (*args[: self.tensors], out)
        if _differentiated(tensors):
            raise RuntimeError("out= has no gradient, but an argument requires one")
        self.check_out(out, args)
        direct = _plain(tensors) and not torch.compiler.is_compiling() and _launchable(tensors)
        kernels = self.kernels(args) if direct else None
        if kernels is None or out.is_inference():  # copy_ knows when those may be written
            return out.copy_(self.call(*args))
        torch.autograd.graph.increment_version(out)
        return self.run_into(out, kernels, args)

    def check_out(self, out: Tensor, args: tuple) -> None:
        """Raise unless `out` can hold the result. An empty one is resized."""
        shape = tuple(self.result(*args)[0])
        _check_tensors(input=args[0], out=out)
        if out.shape != shape:
            if out.numel():
                raise RuntimeError(f"out has shape {list(out.shape)}, but must have {list(shape)}")
            out.resize_(shape)
        if not out.is_contiguous() and any(n > 1 and not out.stride(d) for d, n in enumerate(shape)):
            raise RuntimeError(f"out is expanded: its strides are {list(out.stride())}")

    def kernels(self, args: tuple) -> ModuleType | None:
        """The kernel file that takes this call, if one does."""
        kernels, dtype = _choose(args[0].device)[1], args[0].dtype
        if kernels and dtype in kernels.DTYPES and self.result(*args)[1] in kernels.DTYPES:
            return kernels if dtype.is_floating_point or dtype in self.integers else None
        return None

    def allocate(self, *args: Any) -> Tensor:
        shape, dtype = self.result(*args)
        return args[0].new_empty(shape, dtype=dtype)

    def run(self, kernels: ModuleType | None, args: tuple, out: Tensor | None = None) -> Tensor:
        if kernels is None:
            return self.aten(*args).contiguous()
        for tensor in args[: self.tensors]:
            if tensor.is_neg():
                args = tuple(arg.resolve_neg() if arg is tensor else arg for arg in args)
        out = self.allocate(*args) if out is None else out
        if not out.numel():
            return out
        if out.is_cuda and out.get_device() != torch.cuda.current_device():
            with torch.cuda.device(out.device):
                self.launch(kernels, out, *args)
        else:
            self.launch(kernels, out, *args)
        return out

    def run_into(self, out: Tensor, kernels: ModuleType, args: tuple) -> Tensor:
        # Each kernel reads an element of its first input before it writes that one of `out`.
        inputs = args[args[0] is out : self.tensors]
        if not out.is_contiguous() or out.is_neg() or any(_overlap(out, x) for x in inputs):
            return out.copy_(self.run(kernels, args))
        return self.run(kernels, args, out)

    def saved(self, output: Tensor, *args: Any) -> tuple[Tensor, ...]:
        return ()

    def save(self, ctx: Any, inputs: tuple, output: Tensor) -> None:
        ctx.save_for_backward(*self.saved(output, *inputs))
        ctx.shape, ctx.dtype, ctx.rest = inputs[0].shape, inputs[0].dtype, inputs[self.tensors :]

    def backward(self, call: Callable[..., Tensor], ctx: Any, grad: Tensor) -> tuple:
        return *self.gradients(call, ctx, grad, *ctx.rest), *[None] * len(ctx.rest)

    def like_aten(self, *args: Any, **kwargs: Any) -> bool:
        """Whether aten gives arguments that pass `check` the same meaning. The switch asks."""
        return True


class _Function(torch.autograd.Function):
    """A quarter of the host time that a registered op's gradient costs."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        ctx.op, kernels = args[-1]
        output = ctx.op.run(kernels, args[:-1])
        ctx.op.save(ctx, args[:-1], output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:  # type: ignore[override]
        return *ctx.op.backward(_Op.call, ctx, grad), None


# ---- Checks that the ops share -------------------------------------------------------------------


def _check_tensors(**tensors: Tensor) -> None:
    """Dense tensors of one dtype on one device."""
    first = None
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise RuntimeError(f"{name} must be dense, not sparse or nested ({tensor.layout})")
        if first is None:
            first = tensor
        elif tensor.dtype != first.dtype or tensor.device != first.device:
            raise RuntimeError(
                f"{name} is {tensor.dtype} on {tensor.device}, "
                f"but must be {first.dtype} on {first.device} like the first argument"
            )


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
    if not isinstance(values, (list, tuple)):
        raise TypeError(f"{name} must be a list or tuple of integers, not {values!r}")
    sizes = [_integer(name, value) for value in values]
    for size in sizes:
        if not 0 <= size < 2**63:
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


def _autocast(tensor: Tensor) -> bool:
    """Whether autocast would recast it for aten's op. On a CPU it changes none of these ops."""
    eligible = torch.is_autocast_enabled("cuda") and isinstance(tensor, Tensor) and tensor.is_cuda
    return eligible and tensor.dtype in (*_HALVES, torch.float32)


# ---- softmax and its backward --------------------------------------------------------------------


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
    if isinstance(half_to_float, torch.dtype) and dtype is None:
        half_to_float, dtype = False, half_to_float
    if dtype is None and _autocast(input):
        dtype = torch.float32
    return _softmax.call(*_softmax.check(input, dim, half_to_float, dtype))


def softmax_backward(
    grad_output: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype | None = None
) -> Tensor:
    """The gradient of softmax's input, in `input_dtype`, from softmax's `output`."""
    return _softmax_backward.call(*_softmax_backward.check(grad_output, output, dim, input_dtype))


def _float_dtype(name: str, dtype: torch.dtype) -> torch.dtype:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{name} must be a torch.dtype, not {dtype!r}")
    if not dtype.is_floating_point:
        raise RuntimeError(f"{name} must be a floating-point type, but is {dtype}")
    return dtype


class _Softmax(_Op):
    schema = "softmax(Tensor input, int dim, ScalarType dtype) -> Tensor"

    def check(self, input: Tensor, dim: int, half_to_float: Any, dtype: Any = None) -> tuple:
        _check_tensors(input=input)
        dim = _dim(dim, input.dim())
        if half_to_float not in (True, False):
            raise TypeError(f"half_to_float must be True or False, not {half_to_float!r}")
        if half_to_float and (input.dtype not in _HALVES or dtype not in (None, torch.float32)):
            raise RuntimeError(
                "half_to_float turns float16 or bfloat16 into float32, "
                f"but input is {input.dtype} and dtype is {dtype}"
            )
        if dtype is None:
            dtype = torch.float32 if half_to_float else input.dtype
        if _float_dtype("softmax's dtype", dtype) != input.dtype:
            widens = input.dtype in (*_HALVES, torch.float32) and dtype.itemsize > input.itemsize
            input = input if widens else input.to(dtype)
        return input, dim, dtype

    def like_aten(self, input: Tensor, dim: int, half_to_float: bool) -> bool:
        return not half_to_float or (input.is_cuda and input.dtype == torch.float16)

    def result(self, input: Tensor, dim: int, dtype: torch.dtype) -> tuple:
        return input.shape, dtype

    def launch(self, kernels: ModuleType, out: Tensor, input: Tensor, dim: int, _: Any) -> None:
        kernels.softmax(out, input, _around(input, dim))

    def aten(self, input: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
        return torch.softmax(input, dim, dtype=None if dtype == input.dtype else dtype)

    def saved(self, output: Tensor, *args: Any) -> tuple[Tensor, ...]:
        return (output,)

    def gradients(self, call: Callable, ctx: Any, grad: Tensor, dim: int, _: Any) -> tuple:
        return (call(_softmax_backward, grad, *ctx.saved_tensors, dim, ctx.dtype),)


class _SoftmaxBackward(_Op):
    schema = "softmax_backward(Tensor grad, Tensor y, int dim, ScalarType dtype) -> Tensor"
    tensors = 2

    def check(self, grad: Tensor, y: Tensor, dim: int, dtype: torch.dtype | None) -> tuple:
        _check_tensors(grad_output=grad, output=y)
        if grad.shape != y.shape:
            shapes = f"{list(grad.shape)} and {list(y.shape)}"
            raise RuntimeError(f"grad_output and output must have one shape, but have {shapes}")
        dtype = _float_dtype("input_dtype", y.dtype if dtype is None else dtype)
        return grad, y, _dim(dim, y.dim()), dtype

    def like_aten(self, grad: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> bool:
        return dtype == y.dtype or (y.is_cuda and (y.dtype, dtype) == (torch.float, torch.half))

    def result(self, grad: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> tuple:
        return y.shape, dtype

    def launch(
        self, kernels: ModuleType, out: Tensor, grad: Tensor, y: Tensor, dim: int, _: Any
    ) -> None:
        kernels.softmax_backward(out, grad, _around(grad, dim), y, _around(y, dim))

    def aten(self, grad: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
        wide = torch.promote_types(y.dtype, dtype)
        return _aten._softmax_backward_data(grad.to(wide), y.to(wide), dim, wide).to(dtype)

    def saved(self, output: Tensor, *args: Any) -> tuple[Tensor, ...]:
        return args[:2]

    def gradients(self, call: Callable, ctx: Any, up: Tensor, dim: int, _: Any) -> tuple:
        grad, y = ctx.saved_tensors
        of_grad = of_y = None
        if ctx.needs_input_grad[0]:
            of_grad = call(self, up.to(y.dtype), y, dim, y.dtype)
        if ctx.needs_input_grad[1]:
            wide = torch.promote_types(torch.promote_types(up.dtype, y.dtype), torch.float32)
            up, grad, y = up.to(wide), grad.to(wide), y.to(wide)
            of_y = up * (grad - (grad * y).sum(dim, True)) - grad * (up * y).sum(dim, True)
            of_y = of_y.to(ctx.dtype)
        return of_grad, of_y


_softmax, _softmax_backward = _Softmax(), _SoftmaxBackward()

# ---- addmv ---------------------------------------------------------------------------------------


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
        return _addmv.call_into(out, *_addmv.check(input, mat, vec, beta, alpha))
    if torch.is_autocast_enabled("cuda"):
        low = torch.get_autocast_dtype("cuda")
        input, mat, vec = (x.to(low) if _autocast(x) else x for x in (input, mat, vec))
    return _addmv.call(*_addmv.check(input, mat, vec, beta, alpha))


addmv_out = addmv


class _Addmv(_Op):
    schema = "addmv(Tensor input, Tensor mat, Tensor vec, Scalar beta, Scalar alpha) -> Tensor"
    tensors = 3

    def check(self, input: Tensor, mat: Tensor, vec: Tensor, beta: Any = 1, alpha: Any = 1) -> tuple:
        _check_tensors(input=input, mat=mat, vec=vec)
        if mat.dim() != 2 or vec.shape != mat.shape[1:]:
            shapes = f"{list(mat.shape)} and {list(vec.shape)}"
            raise RuntimeError(f"mat and vec must be (rows, cols) and (cols,), but are {shapes}")
        beta, alpha = _number("beta", beta), _number("alpha", alpha)
        if (isinstance(beta, complex) or isinstance(alpha, complex)) and not mat.is_complex():
            raise RuntimeError(f"beta and alpha must be real for {mat.dtype}: {beta} and {alpha}")
        return _expand("input", input, [mat.size(0)]), mat, vec, beta, alpha

    def result(self, input: Tensor, *_: Any) -> tuple:
        return input.shape, input.dtype

    def launch(
        self, kernels: ModuleType, out: Tensor, input: Tensor, mat: Tensor, vec: Tensor,
        beta: float, alpha: float,
    ) -> None:  # fmt: skip
        if alpha and mat.numel():
            kernels.addmv(out, input if beta else None, mat, vec, float(beta), float(alpha))
        elif beta:
            torch.mul(input, float(beta), out=out)
        else:
            out.zero_()

    def aten(self, input: Tensor, mat: Tensor, vec: Tensor, beta: Any, alpha: Any) -> Tensor:
        if alpha == 0:  # aten reads mat even so, for some dtypes
            mat, vec = mat[:, :0], vec[:0]
        return torch.addmv(input, mat, vec, beta=beta, alpha=alpha)

    def saved(self, output: Tensor, *args: Any) -> tuple[Tensor, ...]:
        return args[1:3]

    def gradients(self, call: Callable, ctx: Any, grad: Tensor, beta: Any, alpha: Any) -> tuple:
        (mat, vec), needs = ctx.saved_tensors, ctx.needs_input_grad
        return (
            grad * beta if needs[0] else None,
            torch.outer(grad * alpha, vec) if needs[1] else None,
            call(self, vec.detach(), mat.t(), grad, 0, alpha) if needs[2] else None,
        )


_addmv = _Addmv()

# ---- upsample_nearest1d and its backward ---------------------------------------------------------


def upsample_nearest1d(
    input: Tensor, output_size: int | Sequence[int] | None = None, scales: float | None = None
) -> Tensor:
    """Stretch (batch, channels, I) to O outputs, by default int(I * scales) of them.

    Output o reads min(floor(float32(o) * r), I - 1), where r is 1 / scales if `scales` is positive
    and I / O otherwise, in float32.
    """
    input = input.float() if _autocast(input) else input
    return _upsample.call(*_upsample.check(input, output_size, scales))


def upsample_nearest1d_backward(
    grad_output: Tensor,
    output_size: int | Sequence[int],
    input_size: Sequence[int],
    scales: float | None = None,
) -> Tensor:
    """The gradient of upsample_nearest1d's input. Unlike aten's, always the exact transpose."""
    args = _upsample_backward.check(grad_output, output_size, input_size, scales)
    return _upsample_backward.call(*args)


def _stretch(inputs: int, output_size: Any, scales: Any) -> tuple[int, float | None]:
    """The number of outputs, and `scales` if it counts."""
    scales = None if scales is None else float(_number("scales", scales))
    if output_size is None:
        if scales is None or not 0 < inputs * scales < 2**63:
            raise RuntimeError(f"without output_size, scales must be positive and finite: {scales}")
        output_size = int(inputs * scales)
    sizes = output_size if isinstance(output_size, (list, tuple)) else [output_size]
    sizes = _sizes("output_size", sizes)
    if len(sizes) != 1 or sizes[0] < 1 or inputs < 1:
        raise RuntimeError(f"input and output need one positive length each: {inputs} and {sizes}")
    if scales is None or not scales > 0:
        return sizes[0], None
    if scales > 2 * sizes[0]:  # past either bound nothing changes, but indices would overflow
        return sizes[0], 2.0 * sizes[0]
    return sizes[0], 0.5 / inputs if scales * inputs < 0.5 else scales


@functools.lru_cache(maxsize=4096)
def _ratio(inputs: int, outputs: int, scales: float | None) -> float:
    def float32(value: float) -> float:
        return ctypes.c_float(value).value

    return float32(1 / scales if scales else float32(inputs) / float32(outputs))


class _Upsample(_Op):
    schema = "upsample_nearest1d(Tensor input, SymInt outputs, float? scales) -> Tensor"
    integers = (torch.uint8,)

    def check(self, input: Tensor, output_size: Any, scales: Any = None) -> tuple:
        _check_tensors(input=input)
        if input.dim() != 3 or not input.size(1):
            raise RuntimeError(f"input must be (batch, channels > 0, length): {list(input.shape)}")
        return input, *_stretch(input.size(2), output_size, scales)

    def result(self, input: Tensor, length: int, _: Any) -> tuple:
        batch, channels, _ = input.shape
        return (batch, channels, length), input.dtype

    def launch(
        self, kernels: ModuleType, out: Tensor, input: Tensor, outputs: int, scales: float | None
    ) -> None:
        ratio = _ratio(input.size(2), outputs, scales)
        kernels.upsample_nearest1d(out, input, _around(input, 2), ratio)

    def aten(self, input: Tensor, outputs: int, scales: float | None) -> Tensor:
        return _aten.upsample_nearest1d(input, [outputs], scales)

    def gradients(self, call: Callable, ctx: Any, grad: Tensor, _: int, scales: Any) -> tuple:
        return (call(_upsample_backward, grad, ctx.shape[2], scales),)


class _UpsampleBackward(_Op):
    schema = "upsample_nearest1d_backward(Tensor grad, SymInt inputs, float? scales) -> Tensor"
    result = _Upsample.result

    def check(self, grad: Tensor, output_size: Any, input_size: Any, scales: Any = None) -> tuple:
        _check_tensors(grad_output=grad)
        sizes = _sizes("input_size", input_size)
        if len(sizes) != 3:
            raise RuntimeError(f"input_size must be (batch, channels, length), but is {sizes}")
        outputs, scales = _stretch(sizes[2], output_size, scales)
        if grad.shape != (sizes[0], sizes[1], outputs):
            wanted = [*sizes[:2], outputs]
            raise RuntimeError(f"grad_output has shape {list(grad.shape)}, but must have {wanted}")
        return grad, sizes[2], scales

    def launch(
        self, kernels: ModuleType, out: Tensor, grad: Tensor, inputs: int, scales: float | None
    ) -> None:
        ratio = _ratio(inputs, grad.size(2), scales)
        kernels.upsample_nearest1d_backward(out, grad, _around(grad, 2), ratio)

    def aten(self, grad: Tensor, inputs: int, scales: float | None) -> Tensor:
        batch, channels, outputs = grad.shape
        return _aten.upsample_nearest1d_backward(grad, [outputs], [batch, channels, inputs], scales)

    def gradients(self, call: Callable, ctx: Any, up: Tensor, _: int, scales: Any) -> tuple:
        return (call(_upsample, up, ctx.shape[2], scales),)


_upsample, _upsample_backward = _Upsample(), _UpsampleBackward()

# ---- slice_backward and unfold_backward ----------------------------------------------------------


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
    args = _slice_backward.check(grad_output, input_sizes, dim, start, end, step)
    return _slice_backward.call(*args)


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
    args = _slice_backward.check(grad_output, input_sizes, dim, start, end, step)
    return _slice_backward.call_into(out, *args)


def unfold_backward(
    grad_in: Tensor, input_sizes: Sequence[int], dim: int, size: int, step: int
) -> Tensor:
    """The gradient of x in x.unfold(dim, size, step): each element sums the windows that cover it.

    Unlike aten, it sums half types in float32 and refuses a `grad_in` of the wrong shape.
    """
    return _unfold_backward.call(*_unfold_backward.check(grad_in, input_sizes, dim, size, step))


def _bound(name: str, bound: int, length: int, lowest: int) -> int:
    bound = _integer(name, bound)
    return max(bound + length, lowest) if bound < 0 else min(bound, length + lowest)


class _SliceBackward(_Op):
    schema = (
        "slice_backward(Tensor grad, SymInt[] sizes, int dim, SymInt start, SymInt end, "
        "SymInt step) -> Tensor"
    )
    integers = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)

    def check(self, grad: Tensor, sizes: Any, dim: int, start: Any, end: Any, step: Any) -> tuple:
        _check_tensors(grad_output=grad)
        sizes = _sizes("input_sizes", sizes)
        if not sizes:
            raise IndexError(f"dim is {dim}, but input_sizes is empty: a 0-d tensor has no slices")
        dim, step = _dim(dim, len(sizes)), 1 if step is None else _integer("step", step)
        if step == 0:
            raise ValueError("step must not be 0")
        length, lowest = sizes[dim], 0 if step > 0 else -1
        first, last = (0, length) if step > 0 else (length - 1, -1)
        start = first if start is None else _bound("start", start, length, lowest)
        end = last if end is None else _bound("end", end, length, lowest)
        count = max(-((start - end) // step), 0)
        grad = _expand("grad_output", grad, [*sizes[:dim], count, *sizes[dim + 1 :]])
        if count < 2:  # the step, however large, is never taken
            start, step = start * count, 1
        elif step < 0:
            grad, start, step = grad.flip(dim), start + (count - 1) * step, -step
        return grad, sizes, dim, start, start + (count - 1) * step + 1, step

    def like_aten(self, *args: Any) -> bool:
        return args[-1] > 0

    def result(self, grad: Tensor, sizes: list[int], *_: Any) -> tuple:
        return sizes, grad.dtype

    def launch(
        self, kernels: ModuleType, out: Tensor, grad: Tensor, sizes: list[int], dim: int,
        start: int, end: int, step: int,
    ) -> None:  # fmt: skip
        if start == end:
            out.zero_()
        else:
            view = _around(grad, dim, len(sizes))
            kernels.unfold_backward(out, grad, view, sizes[dim], start, step)

    def aten(self, *args: Any) -> Tensor:
        return _aten.slice_backward(*args)

    def gradients(self, call: Callable, ctx: Any, up: Tensor, _: Any, *where: int) -> tuple:
        return (_aten.slice(up, *where),)


class _UnfoldBackward(_Op):
    schema = "unfold_backward(Tensor grad, SymInt[] sizes, int dim, int size, int step) -> Tensor"
    result = _SliceBackward.result

    def check(self, grad: Tensor, sizes: Any, dim: int, size: int, step: int) -> tuple:
        _check_tensors(grad_in=grad)
        sizes = _sizes("input_sizes", sizes)
        dim, size, step = _dim(dim, len(sizes)), _integer("size", size), _integer("step", step)
        length = sizes[dim] if sizes else 1
        if step < 1:
            raise ValueError(f"step must be positive, but is {step}")
        if not 0 <= size <= length:
            raise RuntimeError(f"size must lie between 0 and the length {length}, but is {size}")
        shape = [*sizes[:dim], (length - size) // step + 1, *sizes[dim + 1 :]] if sizes else []
        step = length + 1 if step > length else step
        return _expand("grad_in", grad, [*shape, size]), sizes, dim, size, step

    def like_aten(self, grad: Tensor, *args: Any) -> bool:
        return self.check(grad, *args)[0] is grad  # aten does not broadcast

    def launch(
        self, kernels: ModuleType, out: Tensor, grad: Tensor, sizes: list[int], dim: int,
        size: int, step: int,
    ) -> None:  # fmt: skip
        if size == 0:
            out.zero_()
        else:
            shape = sizes or [1]
            kernels.unfold_backward(out, grad, _around(grad, dim, len(shape)), shape[dim], 0, step)

    def aten(self, *args: Any) -> Tensor:
        return _aten.unfold_backward(*args)

    def gradients(self, call: Callable, ctx: Any, up: Tensor, _: Any, *where: int) -> tuple:
        return (up.unfold(*where),)


_slice_backward, _unfold_backward = _SliceBackward(), _UnfoldBackward()

# ---- The switch ----------------------------------------------------------------------------------

_OVERRIDES: dict[str, tuple[_Op, tuple[Any, ...]]] = {
    "softmax": (_softmax, (_aten._softmax.default,)),
    "softmax_backward": (_softmax_backward, (_aten._softmax_backward_data.default,)),
    "addmv": (_addmv, (_aten.addmv.default, _aten.addmv.out, _aten.addmv_.default)),
    "upsample_nearest1d": (_upsample, (_aten.upsample_nearest1d.default,)),
    "upsample_nearest1d_backward": (
        _upsample_backward, (_aten.upsample_nearest1d_backward.default,),
    ),
    "slice_backward": (_slice_backward, (_aten.slice_backward.default,)),
    "unfold_backward": (_unfold_backward, (_aten.unfold_backward.default,)),
}  # fmt: skip
_enabled: dict[str, torch.library.Library] = {}


def enable(ops: Iterable[str] | str | None = None) -> None:
    """Send torch's own calls of the named ops (by default all) to the kernels, in every thread.

    A call that the kernels do not take still reaches aten. Needs torch 2.9.
    """
    names = list(_OVERRIDES) if ops is None else [ops] if isinstance(ops, str) else list(ops)
    if unknown := [name for name in names if name not in _OVERRIDES]:
        raise ValueError(f"unknown ops {unknown}; the names are {', '.join(_OVERRIDES)}")
    if not hasattr(torch.library, "get_kernel"):
        raise RuntimeError(f"the switch needs torch 2.9, not {torch.__version__}; direct calls work")
    key = "CUDA" if torch.cuda.is_available() else "CPU"
    if key == "CPU" and backend("cpu") == "aten":
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in set(names) - set(_enabled):
            op, overloads = _OVERRIDES[name]
            library = _enabled[name] = torch.library.Library("aten", "IMPL")
            for overload in overloads:
                override = _override(op, overload, key)
                library.impl(overload, override, key, with_keyset=True, allow_override=True)


def disable() -> None:
    """Give every op back to aten."""
    while _enabled:
        _enabled.popitem()[1]._destroy()


@contextlib.contextmanager
def use_gems(ops: Iterable[str] | str | None = None) -> Iterator[None]:
    """`enable(ops)` for a block. Afterwards exactly the ops are on that were on before."""
    before = set(_enabled)
    try:
        enable(ops)
        yield
    finally:
        for name in set(_enabled) - before:
            _enabled.pop(name)._destroy()
        if before - set(_enabled):
            enable(before)


def _override(op: _Op, overload: Any, key: str) -> Callable[..., Tensor]:
    # Kept on the overload, so that two copies of this file fall back on aten and not on each other.
    original = vars(overload).setdefault(f"gemskit_{key}", torch.library.get_kernel(overload, key))
    in_place = overload is _aten.addmv_.default

    def override(keys: Any, *args: Any, **kwargs: Any) -> Tensor:
        options = dict(kwargs)
        out = args[0] if in_place else options.pop("out", None)
        try:
            checked = op.check(*args, **options)
            if out is not None:
                op.check_out(out, checked)
        except (IndexError, RuntimeError, TypeError, ValueError):
            return original.call_boxed(keys, *args, **kwargs)  # aten's own error, or its leniency
        kernels = op.kernels(checked)
        if kernels is None or not op.like_aten(*args):
            return original.call_boxed(keys, *args, **kwargs)
        return op.run(kernels, checked) if out is None else op.run_into(out, kernels, checked)

    return override


# ---- The self-check ------------------------------------------------------------------------------


def _self_check() -> bool:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not platform.machine().startswith("riscv"):
        os.environ.setdefault("TRITON_INTERPRET", "1")
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    timed = device == "cuda" and not interpreted
    name = torch.cuda.get_device_name() if device == "cuda" else f"{platform.machine()} CPU"
    print(f"gemskit {__version__}, torch {torch.__version__}, {name}")
    if backend(device) == "aten":
        print("FAILED: aten serves this device, so there is no kernel to check")
        return False
    print(f"served by kernels_{backend(device)}.py" + interpreted * ", in Triton's interpreter")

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
        cases: list[tuple[Callable, _Op, tuple]] = [
            (softmax, _softmax, (x.T, 0, False)),
            (softmax_backward, _softmax_backward, (x, x.softmax(1), 1, None)),
            (addmv, _addmv, (x[:, 0], x, x[0])),
            (upsample_nearest1d, _upsample, (x[None], 3000)),
            (upsample_nearest1d_backward, _upsample_backward, (x[None], 2000, (1, rows, 500))),
            (slice_backward, _slice_backward, (x, (rows, 4000), 1, 1, None, 2)),
            (unfold_backward, _unfold_backward, (x.view(rows, 125, 16), (rows, 1008), 1, 16, 8)),
        ]
        for function, op, args in cases:
            wide = [arg.cpu().double() if isinstance(arg, Tensor) else arg for arg in args]
            expected = op.aten(*op.check(*wide))
            error = float((function(*args).cpu() - expected).abs().max() / expected.abs().max())
            passed &= error <= bound
            line = f"{function.__name__:28} {dtype}  error {error:.0e}"
            line += "  ok" if error <= bound else "  MISMATCH"
            if timed:
                speed_up = seconds(op.aten, op.check(*args)) / seconds(function, args)
                line += f"  {speed_up:.1f}x aten"
            print(line)
    print("passed" if passed else "FAILED")
    return passed


if __name__ == "__main__":
    sys.exit(0 if _self_check() else 1)
