# SPDX-License-Identifier: Apache-2.0
"""gemskit: Triton kernels with the answers of aten, which is PyTorch's own library of ops.

Copy this file and the one for your device (kernels_nvidia.py, kernels_kunlunxin.py or
kernels_spacemit.py) into one folder. `python gemskit.py` checks the copy.

    from gemskit import softmax, use_gems

    probs = softmax(logits, -1)     # call an op yourself,
    with use_gems() as served:      # or turn on "the switch": torch's own calls reach the kernels
        model(batch).backward()
    print(served)                   # how many did, by op

The functions, in the order of their sections. Each docstring says where it differs from aten.

    backend(device_or_tensor)

    softmax(input, dim=-1, half_to_float=False, *, dtype=None)
    log_softmax(input, dim=-1, half_to_float=False, *, dtype=None)
    softmax_backward(grad_output, output, dim, input_dtype=None)
    log_softmax_backward(grad_output, output, dim, input_dtype=None)

    addmv(input, mat, vec, *, beta=1, alpha=1, out=None)
    addmv_out(input, mat, vec, *, beta=1, alpha=1, out=None)

    upsample_nearest1d(input, output_size=None, scales=None)
    upsample_nearest1d_backward(grad_output, output_size, input_size, scales=None)

    slice_backward(grad_output, input_sizes, dim, start, end, step)
    slice_backward_out(grad_output, input_sizes, dim, start, end, step, out)

    unfold_backward(grad_in, input_sizes, dim, size, step)

    enable(ops=None, *, include=None, exclude=None)
    disable()
    use_gems(ops=None, *, include=None, exclude=None)

Each op takes any strides, returns a contiguous result, has gradients of any order, and gives the
same bits on every run. Sums run in float32 (float64 for float64) and are rounded once. Bad input
raises before anything is written.

aten serves the devices, dtypes, ops and calls that no kernel file takes, as well as torch.func,
forward-mode AD, jit.trace and tensor subclasses, and the values are then aten's, rounding included.
torch.compile gets aten's op wherever it can safely fuse that with its neighbours; call
torch.ops.gemskit.<name> there to insist on the kernel.

An accelerator whose kernels cannot start gets aten and one warning. Set these before a first call:

    GEMSKIT_BACKEND=nvidia|kunlunxin|spacemit|aten    force the choice; failing is then an error
    TRITON_INTERPRET=1                                run the kernels on a CPU, slowly

A caller can stop reading here. Below are a shared top in four parts, then a section for each op,
the switch and the self-check. Those sections need only the top, so delete any that you do not want,
with what this manual says of it. Without the self-check, running this file checks nothing.
"""

import dataclasses
import operator
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial, reduce
from importlib import import_module, machinery, util
from threading import RLock, Thread, get_ident
from typing import Any, TypeVar

import torch
from torch import (
    SymInt,
    Tensor,
    cuda,
    float16,
    float32,
    fx,
    is_autocast_enabled,
    is_grad_enabled,
    is_inference_mode_enabled,
    is_tensor,
    library,
    nn,
    promote_types,
)
from torch.autograd import Function, forward_ad, graph
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.overrides import has_torch_function

__version__ = "0.2.0"
__all__ = ["backend"]

# Besides the names of aten's ops, this file uses five private names of torch, all here. Should one
# go, its stand-in keeps the values right: calls then go to aten, or take longer on the host.
_in_torch_func = getattr(torch._C, "_are_functorch_transforms_active", lambda: True)
_in_dispatch_mode = getattr(torch._C, "_len_torch_dispatch_stack", lambda: True)
_in_forward_ad = lambda: getattr(forward_ad, "_current_level", 0) >= 0  # noqa: E731

_F = TypeVar("_F")


def _uncompiled(function: _F) -> _F:
    """Keep torch.compile out of a function and all that it calls. torch.compiler.disable does too,
    but imports Dynamo, which takes a second, and adds microseconds to every call."""
    try:
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameExecStrategy()
        skip.cur_action = skip.recursive_action = skip.cur_action.SKIP
        frames.set_code_exec_strategy(function.__code__, skip)  # type: ignore[attr-defined]
    except AttributeError:  # as before torch 2.7
        return lambda *args, **kwargs: torch.compiler.disable(function)(*args, **kwargs)  # type: ignore
    return function


# Public, but torch is retiring its tracer. bool() is then always False.
_in_jit_trace = getattr(torch.jit, "is_tracing", bool)

# ---- Which file serves a device ------------------------------------------------------------------
#
# A kernel file exports DTYPES, the dtypes that it takes; trial(x), which launches one small kernel
# on 64 float32 values; and for each op that it serves a planner of the same name.
#
# A planner reads only its tensors' device, shapes, strides and dtypes, and keeps none of them. It
# returns a launcher, launch(out, *tensors), which serves every call like this one, or None to leave
# them to aten. Arguments are valid, dim is not negative, and tensors are expanded and not empty.
# `out` is contiguous, lies on the current device, and overlaps no input unless it is addmv's bias.

_BACKENDS = ("nvidia", "kunlunxin", "spacemit", "aten")
_REMEDIES = {  # by a pattern in Triton's error. Ours name their own remedy
    "ModuleNotFound.*triton": "Install Triton: pip install triton",
    r"PTXASError|ptxas.*sm_\d": "The kernels need a GPU of sm_70 or later that Triton supports",
    "C compiler|CalledProcessError|FileNotFoundError": (
        "Install gcc and Python's headers, or set CC. Install g++ for Kunlunxin or SpacemiT"
    ),
    "PermissionError|NotADirectoryError|Read-only": "Set TRITON_CACHE_DIR to a writable folder",
    "only 0-dimensional arrays": "Triton 3.6's interpreter needs numpy<2.4",
}
_warn_once = lru_cache(warnings.warn)  # or each of eight GPUs would repeat it
_interpreter_lock = RLock()


def backend(device_or_tensor: torch.device | str | int | Tensor) -> str:
    """What serves a device: "nvidia", "kunlunxin", "spacemit" or "aten"."""
    return _choose(torch.device(getattr(device_or_tensor, "device", device_or_tensor)))[0]  # type: ignore


@lru_cache
@_uncompiled
def _choose(device: torch.device) -> tuple[str, Any]:
    """The backend's name, and its kernel file, which has passed a trial launch, or None."""
    forced = os.environ.get("GEMSKIT_BACKEND")
    if forced and forced not in _BACKENDS:
        raise ValueError(f"GEMSKIT_BACKEND is {forced!r}; it must be one of {', '.join(_BACKENDS)}")
    if forced == "aten" or device.type == "meta":
        return "aten", None
    try:
        if detected := _detect(device.type):
            file = _load(name := forced or detected)
            _trial(file, device)
            return name, file
        if forced:
            raise RuntimeError("no kernel runs there. On a CPU, set TRITON_INTERPRET=1")
    except torch.OutOfMemoryError:  # no reason to give up on the device
        raise
    except Exception as cause:  # a driver that cannot start may raise anything
        problem = f"gemskit cannot start its kernels on {device.type}: {cause}"
        for sign in _REMEDIES:
            if re.search(sign, repr(cause)):
                problem += f". {_REMEDIES[sign]}"
        if forced:
            raise RuntimeError(f"{problem} (GEMSKIT_BACKEND is {forced})") from cause
        _warn_once(f"{problem}. Using aten; GEMSKIT_BACKEND=aten silences this.", RuntimeWarning)
    return "aten", None


@lru_cache  # Triton too reads it once
def _interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _detect(device_type: str) -> str | None:
    """Kunlunxin's tensors say cuda and SpacemiT's say cpu, so Triton's backend breaks the tie."""
    if device_type == "cuda" and not torch.version.hip:
        import triton

        target = triton.runtime.driver.active.get_current_target()
        if target.warp_size == 1:  # its backend may be called xpu, cuda or whatever the user sets
            return "kunlunxin"
        if "torch_xmlir" in sys.modules:  # Kunlunxin's torch
            raise RuntimeError(f"Triton targets {target.backend}. Install Kunlunxin's Triton")
        return "nvidia" if target.backend == "cuda" else None
    if device_type == "cpu" and util.find_spec("triton"):
        import triton

        for key in triton.backends.backends.keys() & {"spine_triton", "spacemit"}:
            driver = import_module(f"triton.backends.{key}.driver").CPUDriver()
            triton.runtime.driver.set_active(driver)  # SpacemiT's never activates itself
            return "spacemit"
    return "nvidia" if device_type == "cpu" and _interpreted() else None


@lru_cache
def _load(name: str) -> Any:
    """Import the kernel file from this one's folder or zip alone, so no namesake can stand in."""
    folder = os.path.dirname(__file__)
    spec: Any = machinery.PathFinder.find_spec(f"{__name__}.kernels_{name}", [folder])
    if not spec:
        raise RuntimeError(f"kernels_{name}.py is missing. Copy it into {folder}")
    # Triton finds the source in a zip through sys.modules.
    module = sys.modules[spec.name] = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _trial(file: Any, device: torch.device) -> None:
    """Launch one kernel and do not wait for it. A thread of its own hides it from the caller's
    tracers, modes and transforms, which would record it or hand it a fake tensor."""
    stream, errors = device.type == "cuda" and cuda.current_stream(device), []

    def launch() -> None:
        try:
            if stream:
                cuda.set_stream(stream)  # the caller may be capturing a CUDA graph
            x = torch.zeros(64, dtype=float32, device=device)
            _on_device(x.device, file.trial)(x)
        except Exception as error:
            errors.append(error)

    (thread := Thread(target=launch)).start()
    thread.join()
    if errors:
        raise errors[0]


def _on_device(device: torch.device, launch: Callable) -> Callable:
    """Wrap a launcher in what its device needs, which for a lone GPU is nothing."""

    def interpreted(*tensors: Tensor) -> None:
        """Triton's interpreter has one state for all threads, and numpy warns of masked lanes."""
        with _interpreter_lock, import_module("numpy").errstate(all="ignore"):
            launch(*tensors)

    def on_that_gpu(*tensors: Tensor) -> None:
        """Triton launches on the current GPU, wherever the tensors are. Changing that is slow."""
        if device.index == cuda.current_device():
            return launch(*tensors)
        with cuda.device(device.index):
            launch(*tensors)

    if _interpreted():
        return interpreted
    return on_that_gpu if cuda.device_count() > 1 else launch


# ---- How a call runs -----------------------------------------------------------------------------
#
# An op's arguments are some tensors and then some options. Its `describe` checks them and returns a
# _Call. It reads no data and launches nothing, so it serves eager calls, compilers and the switch
# alike. An eager call of softmax(x) goes like this:
#
#   softmax -> _run_softmax -> _run -> _route     may it launch, or is something watching?
#                                   -> _plan      the first time: describe, then the file's planner
#                                   -> plan.run   allocates and launches; in _Gemskit for a gradient
#   backward -> _Gemskit.backward -> the _Call's gradient -> _run("softmax_backward", ...)
#
# What is marked fx.wrap is one node of an fx trace, so that its checks see real tensors. As
# in the kernel files, x is an input, y a result, and dx and dy their gradients.


@dataclasses.dataclass
class _Call:
    """What an op makes of its arguments."""

    args: tuple  # checked, expanded, and in the form of the op's schema
    shape: Sequence  # of the result
    dtype: torch.dtype
    kernel: Any  # () -> the arguments of the kernel file's planner
    aten: Any  # () -> the result, from the caller's own arguments, so that it traces as aten does
    # (run_op, needs, grad, *saved) -> a gradient for each tensor. `run_op` works as _run does, and
    # needs[i] says whether tensor i wants one. Plans keep it, so it must close over no tensor.
    gradient: Callable
    saves: Callable = lambda *_: ()  # (needs, result, *tensors) -> the tensors that it reads
    fused: Any = None  # () -> the result in ops that torch.compile fuses, if that beats the kernel
    idle: Any = None  # a launcher in place of the kernel, for an addmv with nothing to multiply
    integers: bool = False  # whether a kernel takes integers too, as one that only moves values may
    in_place: bool = False  # whether `out` may be the first tensor, as addmv's may
    like_aten: bool = True  # if not, aten refuses or misreads the call, so the switch declines it

    # A plan is a _Call that has dropped its tensors, with `kernel`, `aten` and `fused`, and gained:
    run: Any = None  # (tensors, out=None) -> the result
    spans: Any = None  # (i, _span(tensors[i]), its itemsize), for the check of their storage


@dataclasses.dataclass
class _Op:
    tensors: int  # how many of its arguments, which come first, are tensors
    registered: Callable  # torch.ops.gemskit.<name>
    describe: Callable  # (*tensors, *options) -> _Call
    example: Callable  # for the self-check: (a matrix) -> arguments
    overloads: str  # for the switch: aten's names for the op
    translate: Callable = lambda *options, **out: options  # for it too: aten's options -> ours


_PLAIN = (Tensor, nn.Parameter)
_SIZES = (list, tuple)  # torch.Size is a tuple
_OPS: dict[str, _Op] = {}
_plans: dict = {}  # a plan, or None for a call that aten serves


@fx.wrap
def _run(name: str, tensors: tuple, options: tuple) -> Tensor:
    route = _route(tensors)
    if route in ("kernel", "autograd") and (plan := _plan(name, tensors, options)):
        return plan.run(tensors) if route == "kernel" else _apply(*tensors, plan, _run)
    if route == "dispatcher":
        call = _OPS[name].describe(*tensors, *options)
        if callable(call.fused) and is_dynamo_compiling():
            return call.fused().contiguous()
        return _OPS[name].registered(*call.args)
    return _quietly(_by_aten, name, *tensors, *options)


def _by_aten(name: str, *args: Any) -> Tensor:
    return _OPS[name].describe(*args).aten().contiguous()


def _route(tensors: tuple) -> str:
    """The cheapest route that whatever is watching the call can follow:

    "kernel"       straight to a launch, since torch's dispatcher costs more than a small kernel
    "autograd"     the same inside an autograd Function, when a gradient is needed
    "dispatcher"   as torch.ops.gemskit.<name>, which compilers and modes can record
    "aten"         as aten's op, for torch.func, forward AD, jit.trace and tensor subclasses
    """
    if _in_torch_func() or _in_forward_ad() or _in_jit_trace():
        return "aten"
    watched = is_dynamo_compiling() or _in_dispatch_mode()
    if not watched and has_torch_function(tensors):  # as under make_fx(pre_dispatch=True)
        tracing = sys.modules.get("torch.fx.experimental.proxy_tensor")  # too slow to import
        watched = tracing and tracing.get_proxy_mode()
    route = "kernel"
    for x in tensors:
        if type(x) not in _PLAIN:  # a subclass. Dynamo's fake tensors pass for plain
            return "aten"
        # The dispatcher copes with what is lazily negated, or has no data: an empty or meta tensor,
        # or the zeros that autograd passes without allocating them.
        try:
            watched = watched or not x.data_ptr() or x.is_neg()
        except RuntimeError:  # it has no storage: sparse, or batched by autograd
            watched = True
        if x.requires_grad and is_grad_enabled():
            route = "autograd"
    return "dispatcher" if watched else route


def _quietly(function: Callable, *args: Any) -> Any:
    """jit.trace would warn of each size that the checks compare, though the trace holds none."""
    if not _in_jit_trace():
        return function(*args)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return function(*args)


def _plan(name: str, tensors: tuple, options: tuple) -> _Call | None:
    """`_make_plan`, remembered, since the checks cost more than a launch."""
    key: Any = [name]
    try:
        for option in options:
            if type(option) is int or option is None:  # the commonest go quickest
                key.append(option)
            elif isinstance(option, _SIZES):
                key.append(tuple(map(operator.index, option)))
            else:  # with its type, or 5.0 would pass for a 5 seen before
                key += type(option), option
        for x in tensors:
            key += x.shape, x.stride(), x.dtype, x.device
        plan = _plans.get(key := tuple(key), False)
    except (RuntimeError, TypeError):  # shapeless or unhashable: the op says what is wrong
        return _make_plan(name, tensors, options)
    if plan:  # the one check whose answer the key does not hold
        for i, span, itemsize in plan.spans:
            x = tensors[i]  # _cut_short, without the time of a call
            if x.untyped_storage().nbytes() < (x.storage_offset() + span) * itemsize:
                return None  # the caller then runs the checks again, or leaves them to aten
    elif plan is False:
        plan = _make_plan(name, tensors, options)
        if len(_plans) >= 4096:
            _plans.clear()
        if not any(map(is_tensor, options)):  # such an option's value could change in place
            _plans[key] = plan
    return plan


def _make_plan(name: str, tensors: tuple, options: tuple) -> _Call | None:
    """None if no kernel takes the call."""
    call = _OPS[name].describe(*tensors, *options)
    first, shape, dtype = call.args[0], call.shape, call.dtype
    file = _choose(first.device)[1]
    launch = (
        hasattr(file, name)
        and {first.dtype, dtype} <= file.DTYPES
        and (dtype.is_floating_point or call.integers)
        and (call.idle or (first.numel() and getattr(file, name)(*call.kernel())))
    )
    if not launch:
        return None
    launch = _on_device(first.device, launch)
    expand_to = first.shape != tensors[0].shape and first.shape  # only the first tensor broadcasts
    # empty_like is the quicker, but it copies the strides, and a dim of 1 may have an odd one.
    like = (shape, dtype) == (first.shape, first.dtype) and first.is_contiguous() and 1 not in shape

    def run(tensors: Any, out: Any = None) -> Tensor:
        if expand_to:
            tensors = tensors[0].expand(size=expand_to), *tensors[1:]
        if out is None:
            x = tensors[0]  # torch parses sizes a microsecond sooner if they come by keyword
            out = torch.empty_like(x) if like else x.new_empty(size=shape, dtype=dtype)
        launch(out, *tensors)
        return out

    call.spans = [(i, _span(x), x.itemsize) for i, x in enumerate(tensors) if x.numel()]
    call.run = run
    call.args = call.kernel = call.aten = call.fused = ()
    return call


class _Gemskit(Function):
    """Takes (*tensors, plan, run_op). Autograd sums a broadcast tensor's gradient back down."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        *tensors, plan, ctx.run_op = args
        result, ctx.gradient = plan.run(tensors), plan.gradient
        ctx.save_for_backward(*plan.saves(ctx.needs_input_grad, result, *tensors))
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:  # type: ignore[override]
        return *ctx.gradient(ctx.run_op, ctx.needs_input_grad, grad, *ctx.saved_tensors), None, None


# Function.apply adds microseconds of Python for the sake of torch.func, which never comes here.
_apply = super(Function, _Gemskit).apply  # type: ignore[attr-defined]

_namespace = "gemskit"
# _ops is torch.ops.gemskit, or gemskit_ if a second copy, or this one before a reload, has that.
while list(_ops := getattr(torch.ops, _namespace)):
    _namespace += "_"
_library = library.Library(_namespace, "FRAGMENT")


def _define(signature: str, describe: Callable, **fields: Any) -> None:
    """Add an op, and torch.ops.gemskit.<name>. Exported programs rely on its signature."""
    name, count = _library.define(f"{signature} -> Tensor"), signature.count("Tensor ")
    op = getattr(_ops, name).default

    def on_fakes(*args: Any) -> Tensor:
        call = describe(*args)
        return args[0].new_empty(call.shape, dtype=call.dtype)

    @_uncompiled
    def on_data(*args: Any) -> Tensor:
        plan = _plan(name, args[:count], args[count:])
        return plan.run(args[:count]) if plan else _by_aten(name, *args)

    @_uncompiled
    def with_autograd(keys: Any, *args: Any) -> Tensor:
        """torch.library.register_autograd would silently drop a forward-mode tangent."""
        # Our gradients run only backward, and do not conjugate.
        if _in_torch_func() or _in_forward_ad() or args[0].is_complex():
            return _by_aten(name, *args)
        # Leave the dispatcher's keys that come after autograd. Only their text is public.
        while "Autograd" in str(keys):
            keys = keys.remove(keys.highestPriorityTypeId())
        if not any(x.requires_grad for x in args[:count]):
            return op.redispatch(keys, *args)
        plan = describe(*args)  # for this call alone, so it may keep its tensors
        plan.run = lambda _: op.redispatch(keys, *args)
        # A compiler traces the gradient with fake tensors, which _run would send to aten.
        return _apply(*args[:count], plan, lambda key, xs, rest: _OPS[key].registered(*xs, *rest))

    _library.impl(name, on_data, "CompositeExplicitAutograd")
    _library.impl(name, with_autograd, "Autograd", with_keyset=True)
    library.register_fake(op, on_fakes, lib=_library)
    _OPS[name] = _Op(count, op, describe, **fields)


# ---- Checks that the ops share -------------------------------------------------------------------
#
# A compiler's sizes may be symbols, and comparing one makes it recompile when the answer changes.
# So no section checks for overflow while compiling.

_NARROW = (float16, torch.bfloat16, float32)  # kernels widen and autocast recasts these


def _check_tensors(**tensors: Tensor) -> None:
    """Dense or jagged tensors of one dtype on one device, whose elements exist."""
    first, *_ = tensors.values()
    for name, x in tensors.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
        if x.layout != (torch.jagged if x.is_nested else torch.strided):  # aten serves the jagged
            raise RuntimeError(f"{name} is sparse or nested ({x.layout}), not dense or jagged")
        if x.dtype != first.dtype or x.device != first.device:
            raise RuntimeError(
                f"{name} is {x.dtype} on {x.device}, not {first.dtype} on {first.device}"
            )
        # A subclass, or a tensor that is being traced, has no storage of its own to check.
        if type(x) in _PLAIN and not (is_dynamo_compiling() or _in_jit_trace()):
            if x.numel() and _cut_short(x):
                raise RuntimeError(f"{name}'s data is not allocated: its storage was freed or cut")


def _span(x: Tensor) -> int:
    """The elements of storage from a tensor's first to its last."""
    return sum(map(operator.mul, x.shape, x.stride())) - sum(x.stride()) + 1


def _cut_short(x: Tensor) -> bool:
    """FSDP frees and shrinks storage under tensors that keep their shapes."""
    try:
        return x.untyped_storage().nbytes() < (x.storage_offset() + _span(x)) * x.itemsize
    except RuntimeError:  # a transform's wrapper has none of its own
        return False


def _integer(name: str, value: Any) -> Any:
    """An int, or a compiler's symbol for one."""
    if type(value) in (int, SymInt):
        return value
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    return operator.index(value)


def _axis(dim: int, rank: int) -> int:
    """`dim`, counted from the front. A 0-d tensor has one axis, as in aten."""
    dim, rank = _integer("dim", dim), rank or 1
    if not -rank <= dim < rank:
        raise IndexError(f"dim must lie in [{-rank}, {rank - 1}], but is {dim}")
    return dim % rank


def _autocasts(x: Tensor) -> bool:
    """Whether autocast would recast it for aten's op. On a CPU it changes none of these ops."""
    return is_autocast_enabled() and getattr(x, "is_cuda", False) and x.dtype in _NARROW


# ---- What the other ops share --------------------------------------------------------------------
#
# Each of these serves at least two sections. A copy that keeps only softmax, with or without the
# self-check, can delete this part too.

_aten = torch.ops.aten


def _number(name: str, value: Any) -> Any:
    """A Python number, or a compiler's symbol for one: addmv's scalars, and upsampling's."""
    if isinstance(value, (int, float, complex, SymInt, torch.SymFloat)):
        if isinstance(value, int) and not is_dynamo_compiling() and abs(value) > sys.float_info.max:
            raise RuntimeError(f"{name} is too large for a float")
        return value
    if not hasattr(value, "item"):  # as a tensor has, and a number of numpy's
        raise TypeError(f"{name} must be a number, not {value!r}")
    if isinstance(value, Tensor):
        backward = value.requires_grad and is_grad_enabled()
        if backward or forward_ad.unpack_dual(value).tangent is not None:
            raise TypeError(f"{name} must be a number: as a tensor it would get no gradient")
        if _in_jit_trace():  # there a size is a tensor, and stays a variable only as one
            return value.squeeze()
    item = value.item()
    return float(item) if type(item) is type(value) else _number(name, item)  # a long double's is


def _sizes(name: str, values: Any) -> tuple:
    """A shape that is given as an option: for upsampling, slices and windows."""
    if not isinstance(values, _SIZES):
        raise TypeError(f"{name} must be a list or tuple of integers, not {values!r}")
    sizes = tuple([_integer(name, value) for value in values])
    if any(n < 0 or (not is_compiling() and n >= 2**63) for n in sizes):
        raise RuntimeError(f"{name} must lie between 0 and 2**63 - 1, but is {sizes}")
    return sizes


def _step(step: int, length: int) -> int:
    """A slice's, or from one window to the next."""
    if (step := _integer("step", step)) < 1:
        raise ValueError(f"step cannot be {step}")
    return length + 1 if step > length else step  # picks the same elements, and cannot overflow


@fx.wrap
def _run_into(out: Any, name: str, tensors: tuple, options: tuple) -> Tensor:
    """`_run` with addmv's or a slice's out=: straight into it if it fits, else by a temporary."""
    if out is None:
        return _run(name, tensors, options)
    plan = _route((*tensors, out)) == "kernel" and _plan(name, tensors, options)
    if plan and _fits(out, tensors, plan):
        graph.increment_version(out)  # as aten does, for autograd's sake
        return plan.run(tensors, out)
    return _quietly(_assign, out, _run(name, tensors, options))


def _fits(out: Tensor, tensors: tuple, call: _Call) -> bool:
    """Whether a kernel can write straight into `out`. The switch asks too."""
    if (out.shape, out.dtype, out.device) != (call.shape, call.dtype, tensors[0].device):
        return False
    target = out.untyped_storage()
    for x in tensors[call.in_place and out is tensors[0] :]:
        source = x.untyped_storage()
        if -source.nbytes() < source.data_ptr() - target.data_ptr() < target.nbytes():
            return False  # the storages overlap
    writable = is_inference_mode_enabled() or not out.is_inference()
    return writable and out.is_contiguous() and not _cut_short(out)


def _assign(out: Tensor, result: Tensor) -> Tensor:
    """Copy `result` into `out`, which is resized only if it is empty."""
    _check_tensors(result=result, out=out)
    if result.requires_grad or (out.requires_grad and is_grad_enabled()):
        raise RuntimeError("out= has no gradient, but an argument requires one")
    # aten would write first, and raise afterwards.
    if not is_dynamo_compiling() and out.is_inference() and not is_inference_mode_enabled():
        raise RuntimeError("out is an inference tensor, and cannot change outside inference mode")
    if out.shape != result.shape:
        if out.numel():
            raise RuntimeError(f"out has shape {out.shape}, not {result.shape}")
        if _in_jit_trace():  # which would not record a resize_
            return torch.cat([result], out=out)
        out.resize_(result.shape)
    return out.copy_(result)  # which refuses an expanded `out`


# ---- softmax -------------------------------------------------------------------------------------
#
# Planners: softmax(x, dim, dtype) and softmax_backward(dy, y, dim, dtype), and the same with log_.
# `dtype` is the result's.

__all__ += ["log_softmax", "log_softmax_backward", "softmax", "softmax_backward"]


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


def log_softmax(
    input: Tensor,
    dim: int = -1,
    half_to_float: bool | torch.dtype = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """input - log(exp(input).sum(dim)), finite even where softmax is 0. Arguments are softmax's."""
    return _run_softmax("log_softmax", input, dim, half_to_float, dtype)


def softmax_backward(
    grad_output: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype | None = None
) -> Tensor:
    """output * (grad_output - (grad_output * output).sum(dim)), where `output` is softmax's.

    The result has `input_dtype`, which by default is output's.
    """
    return _run("softmax_backward", (grad_output, output), (dim, input_dtype))


def log_softmax_backward(
    grad_output: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype | None = None
) -> Tensor:
    """grad_output - exp(output) * grad_output.sum(dim). Arguments are softmax_backward's."""
    return _run("log_softmax_backward", (grad_output, output), (dim, input_dtype))


@fx.wrap
def _run_softmax(name: str, x: Tensor, dim: int, half_to_float: Any, dtype: Any) -> Tensor:
    """Settle the result's dtype, and cast x to it unless a kernel can widen it on the way."""
    if half_to_float is not False or dtype is not None or is_autocast_enabled():  # rarely
        if isinstance(half_to_float, torch.dtype) and dtype is None:  # `dtype` came third
            half_to_float, dtype = False, half_to_float
        if half_to_float not in (False, True, None):
            raise TypeError(f"half_to_float must be True or False, not {half_to_float!r}")
        if dtype is None and (half_to_float or _autocasts(x)):
            dtype = float32
        if dtype is not None:
            _check_float("dtype", dtype)
            widens = getattr(x, "dtype", None) in _NARROW and x.itemsize < dtype.itemsize
            if not widens:
                _check_tensors(input=x)  # before the cast reads it
                x = x.to(dtype)
            if half_to_float and not (widens and dtype == float32):
                raise RuntimeError("half_to_float turns only float16 or bfloat16 into float32")
    return _run(name, (x,), (dim, dtype))


def _check_float(name: str, dtype: Any) -> torch.dtype:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{name} must be a torch.dtype, not {dtype!r}")
    if not dtype.is_floating_point:
        raise RuntimeError(f"{name} must be a floating-point type, but is {dtype}")
    return dtype


def _softmax(name: str, x: Tensor, dim: int, dtype: Any) -> _Call:
    _check_tensors(input=x)
    x_dtype, axis = _check_float("input's dtype", x.dtype), _axis(dim, x.dim())
    return _Call(
        (x, axis, dtype), x.shape, dtype or x_dtype,
        kernel=lambda: (x, axis, dtype or x_dtype),
        aten=lambda: getattr(torch, name)(x, _integer("dim", dim), dtype),
        fused=lambda: _ops._fused_softmax(name, x, axis - x.dim(), dtype),
        gradient=lambda run_op, needs, dy, y: [
            run_op(f"{name}_backward", (dy, y), (axis, x_dtype))
        ],
        saves=lambda needs, y, x: [y],
        like_aten=not dtype or (x.is_cuda and x_dtype == float16),  # aten widens no other
    )  # fmt: skip


def _softmax_backward(name: str, dy: Tensor, y: Tensor, dim: int, dtype: Any) -> _Call:
    _check_tensors(output=y, grad_output=dy)
    dtype = _check_float("input_dtype", y.dtype if dtype is None else dtype)
    wide = promote_types(_check_float("output's dtype", y.dtype), dtype)
    if dy.shape != y.shape:
        raise RuntimeError(f"grad_output has shape {dy.shape}, not {y.shape}")
    axis = _axis(dim, y.dim())

    def gradient(run_op: Any, needs: Any, grad: Tensor, dy: Any, y: Tensor) -> tuple:
        """The second derivative. Sums are wide, and autograd rounds each gradient back."""
        y = y.to(promote_types(y.dtype, float32))
        dy = dy.to(y) if needs[1] else y  # unsaved, if y's gradient is to be discarded
        if name == "softmax":  # of y * (dy - sum(dy * y))
            total = (grad * y).sum(axis, True)
            return y * (grad - total), grad * (dy - (dy * y).sum(axis, True)) - dy * total
        weighted = grad * y.exp()  # of dy - exp(y) * sum(dy)
        return grad - weighted.sum(axis, True), -weighted * dy.sum(axis, True)

    args = dy, y, axis, dtype
    return _Call(
        args, y.shape, dtype,
        kernel=lambda: args,
        aten=(aten := lambda: getattr(torch, f"_{name}_backward_data")(
            dy.to(wide), y.to(wide), _integer("dim", dim), wide
        ).to(dtype)),
        fused=aten,
        gradient=gradient,
        saves=lambda needs, dx, dy, y: [dy if needs[1] else None, y],
        like_aten=dtype == y.dtype or (y.is_cuda and (dtype, wide) == (float16, float32)),
    )  # fmt: skip


def _fused_softmax(name: str, x: Tensor, dim: int, dtype: Any) -> Tensor:
    """aten's op, kept from Inductor's faults. As an op of ours, it runs while a graph is built.

    Inductor turns matmul, softmax, matmul into fused attention, but matches too loosely: it ignores
    `dim` and more, with a silently wrong result. So attention that it might misread is hidden.
    """
    # Signs of trouble in the text of the graph so far, which has a line for each op. Such as:
    #   div.Tensor](args = (%view_2, 8)                 it raises on scores that an int divides
    #   permute.default](args = (%q, [1, 0, 2, 3])      it knows only k.mT and transpose(1, 2)
    signs = r"div\.T.*view\w*, \d+\)|permute\..*\[(?!0, 1, 3, 2|0, 2, 1, 3)(\d, ){3}\d]"
    if torch.__version__ < "2.12":
        if "(" in str(x.numel()):  # as in batch * (length - 1), on which its tiling raises
            return _OPS[name].registered(x, dim, dtype)
        # It takes any divisor for sqrt(head size) if heads are permuted, or if a mask is added
        # between the division and the amax with which a softmax begins.
        signs += r"|0, 2, 1, 3|div\.T.*view((?!amax)[\s\S])*add\.T"
    mode = fx.experimental.proxy_tensor.get_proxy_mode()
    text = str(mode and mode.tracer.graph)
    y = getattr(torch, name)(x, dim, dtype)
    if "%bmm" in text and (dim != -1 or re.search(signs, text)):  # dim is counted from the end
        return y[None].squeeze(0)  # these views are in none of its patterns, and cost nothing
    return y


_library.impl(  # a strict export holds it, so its signature is fixed too
    _library.define("_fused_softmax(str name, Tensor input, int dim, ScalarType? dtype) -> Tensor"),
    _fused_softmax,
    "CompositeImplicitAutograd",
)
for _name in ("softmax", "log_softmax"):
    _define(
        f"{_name}(Tensor input, int dim, ScalarType? dtype)",
        partial(_softmax, _name),
        example=lambda x: (x, 1, None),
        overloads=f"_{_name} _{_name}.out",
        translate=lambda dim, to_float, **out: (dim, float32 if to_float else None),
    )
    _define(
        f"{_name}_backward(Tensor grad, Tensor y, int dim, ScalarType dtype)",
        partial(_softmax_backward, _name),
        example=lambda x: (x, x.softmax(1), 1, None),
        overloads=f"_{_name}_backward_data _{_name}_backward_data.out",
    )

# ---- addmv ---------------------------------------------------------------------------------------
#
# Planner: addmv(bias, mat, vec, beta, alpha). alpha is not 0; if beta is, bias stays unread.

__all__ += ["addmv", "addmv_out"]


@fx.wrap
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
    tensors: tuple = input, mat, vec
    if out is None and is_autocast_enabled():
        tensors = tuple(
            [x.to(torch.get_autocast_dtype("cuda")) if _autocasts(x) else x for x in tensors]
        )
    return _run_into(out, "addmv", tensors, (beta, alpha))


addmv_out = addmv  # its name in FlagGems, the library of Triton ops whose signatures these follow


def _addmv(input: Tensor, mat: Tensor, vec: Tensor, beta: Any, alpha: Any) -> _Call:
    _check_tensors(input=input, mat=mat, vec=vec)
    if mat.dim() != 2 or vec.shape != mat.shape[1:]:
        raise RuntimeError(f"mat and vec do not multiply: {mat.shape} @ {vec.shape}")
    beta, alpha = _number("beta", beta), _number("alpha", alpha)
    if isinstance(beta + alpha, complex) and not mat.is_complex():
        raise RuntimeError(f"beta and alpha must be real for {mat.dtype}: {beta} and {alpha}")
    if mat.is_floating_point() or mat.is_complex():
        beta, alpha = beta * 1.0, alpha * 1.0  # unlike float(), this leaves a symbol symbolic
    bias = input.expand(mat.size(0))  # or aten gives an empty mat input's shape

    def aten() -> Tensor:
        cols = 1 * (alpha != 0) * vec.size(0)  # for some dtypes, aten reads mat even at alpha 0
        return torch.addmv(bias, mat[:, :cols], vec[:cols], beta=beta, alpha=alpha)

    def gradient(run_op: Any, needs: Any, grad: Tensor, mat: Tensor, vec: Tensor) -> tuple:
        of_mat = of_vec = None
        if needs[1]:  # scaled last, as in aten, so a half type overflows only where it does there
            of_mat = torch.outer(grad, vec)
            if alpha != 1:
                of_mat = of_mat * alpha if alpha else of_mat.detach().zero_()
        if needs[2]:
            of_vec = run_op("addmv", (mat.new_empty(mat.size(1)), mat.t(), grad), (0, alpha))
        return grad * beta if needs[0] else None, of_mat, of_vec

    args = bias, mat, vec, beta, alpha
    return _Call(
        args, bias.shape, mat.dtype,
        kernel=lambda: args,
        aten=aten,
        gradient=gradient,
        saves=lambda needs, y, _, mat, vec: [mat if needs[2] else None, vec if needs[1] else None],
        idle=None if alpha and mat.numel() else (
            lambda out, bias, *_: torch.mul(bias, beta, out=out) if beta else out.zero_()
        ),
        in_place=True,
    )  # fmt: skip


_define(
    "addmv(Tensor input, Tensor mat, Tensor vec, Scalar beta, Scalar alpha)",
    _addmv,
    example=lambda x: (x[:, 0], x, x[0], 1, 1),
    overloads="addmv addmv.out addmv_",  # torch.mv ends in the last
    translate=lambda beta=1, alpha=1, **out: (beta, alpha),
)

# ---- upsample_nearest1d --------------------------------------------------------------------------
#
# Planners: upsample_nearest1d(x, outputs, ratio), upsample_nearest1d_backward(dy, inputs, ratio).
# `inputs` and `outputs` are lengths, and output o reads min(int(float32(o) * ratio), inputs - 1).
# Each op is the other's gradient.

from ctypes import c_float  # noqa: E402

__all__ += ["upsample_nearest1d", "upsample_nearest1d_backward"]


@fx.wrap
def upsample_nearest1d(
    input: Tensor, output_size: int | Sequence[int] | None = None, scales: float | None = None
) -> Tensor:
    """Stretch (batch, channels, I) to O outputs, by default int(I * scales) of them.

    Output o reads min(floor(float32(o) * ratio), I - 1), where the ratio is 1 / scales if `scales`
    is positive and I / O otherwise, in float32.
    """
    if _autocasts(input):
        input = input.float()
    return _run("upsample_nearest1d", (input,), (output_size, scales))


def upsample_nearest1d_backward(
    grad_output: Tensor,
    output_size: int | Sequence[int],
    input_size: Sequence[int],
    scales: float | None = None,
) -> Tensor:
    """The gradient of upsample_nearest1d's input, whose three sizes are `input_size`.

    A kernel gives the forward's exact transpose. aten, where it serves the call, may not.
    """
    return _run("upsample_nearest1d_backward", (grad_output,), (output_size, input_size, scales))


def _upsample(x: Tensor, output_size: Any, scales: Any = None) -> _Call:
    _check_tensors(input=x)
    if len(sizes := x.shape) != 3 or not sizes[1]:
        raise RuntimeError(f"input must be (batch, channels > 0, length), but is {sizes}")
    outputs, scales = _stretch(sizes[2], output_size, scales)

    def aten() -> Tensor:
        """Under jit.trace a size is a tensor, which torch.ops would freeze."""
        size = output_size[0] if isinstance(output_size, _SIZES) else output_size
        if size is not None and not _in_jit_trace():
            return _aten.upsample_nearest1d(x, [outputs], scales)
        if size is None or scales is None:  # it takes only one of them
            return nn.functional.interpolate(x, size, scales)
        return x[..., (torch.arange(size) * (1 / scales)).clamp(max=sizes[2] - 1).long()]

    return _Call(
        (x, [outputs], scales), (*sizes[:2], outputs), x.dtype,
        kernel=lambda: (x, outputs, _ratio(sizes[2], outputs, scales)),
        aten=aten,
        gradient=lambda run_op, needs, dy: [
            run_op("upsample_nearest1d_backward", (dy,), ([outputs], sizes, scales))
        ],
        integers=x.dtype == torch.uint8,  # as in aten
    )  # fmt: skip


def _upsample_backward(dy: Tensor, output_size: Any, input_size: Any, scales: Any = None) -> _Call:
    _check_tensors(grad_output=dy)
    if len(sizes := _sizes("input_size", input_size)) != 3:
        raise RuntimeError(f"input_size must be (batch, channels, length), but is {sizes}")
    outputs, scales = _stretch(sizes[2], output_size, scales)
    if dy.shape != (shape := (*sizes[:2], outputs)):
        raise RuntimeError(f"grad_output has shape {dy.shape}, not {shape}")
    return _Call(
        (dy, [outputs], sizes, scales), sizes, dy.dtype,
        kernel=lambda: (dy, sizes[2], _ratio(sizes[2], outputs, scales)),
        aten=lambda: _aten.upsample_nearest1d_backward(dy, [outputs], sizes, scales),
        gradient=lambda run_op, needs, grad: [
            run_op("upsample_nearest1d", (grad,), ([outputs], scales))
        ],
    )  # fmt: skip


def _stretch(inputs: int, output_size: Any, scales: Any) -> tuple:
    """The number of outputs, and `scales` if it is positive, bounded so that no index overflows."""
    given = 0 if scales is None else float(_number("scales", scales))
    scales = min(max(given, 2.0**-32), 2.0**63) if given > 0 else None
    if output_size is None:
        output_size = torch.sym_int(inputs * (scales or 0))
    sizes = _sizes(
        "output_size (by default length * scales)",
        output_size if isinstance(output_size, _SIZES) else [output_size],
    )
    if len(sizes) != 1 or min(*sizes, inputs) < 1:
        raise RuntimeError(f"{inputs} inputs cannot fill {sizes}, from output_size or scales")
    return sizes[0], scales


def _ratio(inputs: int, outputs: int, scales: float | None) -> float:
    """Inputs per output, rounded as aten rounds it."""
    if scales:  # the bounds change no output's source, and keep a kernel's indices from overflowing
        return c_float(min(max(1 / scales, 0.5 / outputs), 2.0 * inputs)).value
    return c_float(c_float(inputs).value / c_float(outputs).value).value


_define(
    "upsample_nearest1d(Tensor input, SymInt[] output_size, float? scales)",
    _upsample,
    example=lambda x: (x[None], None, 1.5),
    overloads="upsample_nearest1d upsample_nearest1d.out",
)
_define(
    "upsample_nearest1d_backward(Tensor grad, SymInt[] output_size, SymInt[] input_size, "
    "float? scales)",
    _upsample_backward,
    example=lambda x: (x[None], x.size(1), x[None, :, ::4].shape),
    overloads="upsample_nearest1d_backward upsample_nearest1d_backward.grad_input",
)

# ---- slice_backward ------------------------------------------------------------------------------
#
# Planner: slice_backward(dy, dim, length, start, step). The result has `length` at dim, and
# 1 <= step <= length + 1.

__all__ += ["slice_backward", "slice_backward_out"]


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
    return slice_backward_out(grad_output, input_sizes, dim, start, end, step, None)


@fx.wrap
def slice_backward_out(
    grad_output: Tensor,
    input_sizes: Sequence[int],
    dim: int,
    start: int | None,
    end: int | None,
    step: int | None,
    out: Tensor | None,
) -> Tensor:
    """slice_backward, written into `out`, which unlike in aten is resized only if it is empty."""
    if (step := 1 if step is None else _integer("step", step)) >= 0:
        return _run_into(
            out, "slice_backward", (grad_output,), (input_sizes, dim, start, end, step)
        )
    mirrored = [n if n is None else -1 - _integer("start or end", n) for n in (start, end)]
    result = _run("slice_backward", (grad_output,), (input_sizes, dim, *mirrored, -step)).flip(dim)
    return result if out is None else _assign(out, result)


def _slice_backward(dy: Tensor, sizes: Any, dim: int, start: Any, end: Any, step: Any) -> _Call:
    _check_tensors(grad_output=dy)
    if not (sizes := _sizes("input_sizes", sizes)):
        raise IndexError(f"dim is {dim}, but input_sizes is empty: a 0-d tensor has no slices")
    length = sizes[dim := _axis(dim, len(sizes))]
    start = 0 if start is None else _integer("start", start)
    end = length if end is None else _integer("end", end)
    start, end = (max(n + length, 0) if n < 0 else min(n, length) for n in (start, end))
    step = _step(step, length)
    count = max(end - start + step - 1, 0) // step
    dy = dy.expand(*sizes[:dim], count, *sizes[dim + 1 :])
    return _Call(
        (dy, sizes, dim, start, end, step), sizes, dy.dtype,
        kernel=lambda: (dy, dim, length, start, step),
        aten=(aten := lambda: _aten.slice_backward(dy, sizes, dim, start, end, step)),
        fused=aten,
        gradient=lambda run_op, needs, grad: [_aten.slice(grad, dim, start, end, step)],
        integers=True,
    )  # fmt: skip


_define(
    "slice_backward(Tensor grad, SymInt[] sizes, int dim, SymInt start, SymInt end, SymInt step)",
    _slice_backward,
    example=lambda x: (x[:, ::2], x.shape, 1, 0, None, 2),
    overloads="slice_backward",  # aten builds its out= form from this
)

# ---- unfold_backward -----------------------------------------------------------------------------
#
# Planner: unfold_backward(dy, dim, length, step). The result has `length` at dim, and
# 1 <= step <= length + 1.

__all__ += ["unfold_backward"]


def unfold_backward(
    grad_in: Tensor, input_sizes: Sequence[int], dim: int, size: int, step: int
) -> Tensor:
    """The gradient of x in x.unfold(dim, size, step): each element sums the windows that cover it.

    Unlike aten, it refuses a `grad_in` that does not broadcast to the windows' shape, and a kernel
    sums half types in float32.
    """
    return _run("unfold_backward", (grad_in,), (input_sizes, dim, size, step))


def _unfold_backward(given: Tensor, sizes: Any, dim: int, size: int, step: int) -> _Call:
    _check_tensors(grad_in=given)
    sizes = _sizes("input_sizes", sizes)
    dim, size = _axis(dim, len(sizes)), _integer("size", size)
    length = sizes[dim] if sizes else 1
    step = _step(step, length)
    if not 0 <= size <= length:
        raise RuntimeError(f"size must lie between 0 and the length {length}, but is {size}")
    windows = (length - size) // step + 1
    dy = given.expand([*sizes[:dim], windows, *sizes[dim + 1 :], size] if sizes else size)

    def overlap_add() -> Tensor:
        """Cut each window into pieces of `step`. The i-th pieces lie end to end in the result."""
        pieces = nn.functional.pad(dy.float().movedim(dim, -2), (0, -size % step)).split(step, -1)
        shifted = [
            nn.functional.pad(piece.flatten(-2), (i * step, length - (i + windows) * step))
            for i, piece in enumerate(pieces)
        ]
        return reduce(torch.add, shifted).movedim(-1, dim).to(dy.dtype)  # sum() would lose a -0.0

    return _Call(
        (dy, sizes, dim, size, step), sizes, dy.dtype,
        kernel=lambda: (dy, dim, length, step),
        aten=lambda: _aten.unfold_backward(dy, sizes, dim, size, step),
        # Inductor would add aten's windows atomically, in any order. So it gets a sum of shifted
        # pieces instead, if they are few enough to unroll.
        fused=is_dynamo_compiling() and dy.dtype in _NARROW and sizes and 0 < size <= 8 * step
        and overlap_add,
        gradient=lambda run_op, needs, grad: [grad.unfold(dim, size, step)],
        like_aten=given.shape == dy.shape,  # aten's does not broadcast
    )  # fmt: skip


_define(
    "unfold_backward(Tensor grad, SymInt[] sizes, int dim, SymInt size, SymInt step)",
    _unfold_backward,
    example=lambda x: (x.unfold(1, 16, 8).clone(), x.shape, 1, 16, 8),
    overloads="unfold_backward",  # aten builds its out= form from this
)

# ---- The switch ----------------------------------------------------------------------------------
#
# An op is wanted by each `enable` and each open block that names it. While it is, a Python function
# stands in torch's dispatcher in place of the device's own kernel for each of its `overloads`. A
# call that has no plan is passed on to the kernel beneath.
#
# torch's functions end in these overloads: F.cross_entropy calls _log_softmax, for one. They lie
# below autocast and autograd, so aten's own gradients apply, and call the backward overloads.

from collections import Counter  # noqa: E402

__all__ += ["disable", "enable", "use_gems"]

_Names = Iterable[str] | None  # one name alone will do too
_wanted: dict = {}  # the ops, by who wants them: an `enable`, or an open block
_enabled: dict = {}  # by op, the Library of its overrides. Dropping it removes them
_counters: dict = {}  # a Counter for each open block, by (the _Block, its thread, a token)
_switch_lock = RLock()


def enable(ops: _Names = None, *, include: _Names = None, exclude: _Names = None) -> None:
    """Send torch's own calls of `ops` (by default all), less `exclude`, to the kernels.

    Ops are named as their functions, less the _out forms, and a backward is an op of its own.
    It holds in every thread, and a call that the kernels do not take still reaches aten. It never
    turns off an op that is on. `include` is FlagGems' word for `ops`, and as there it overrides
    `exclude`. Needs torch 2.9.
    """
    names = use_gems(ops, include=include, exclude=exclude)
    _switch(names, names)  # they are their own key, so a repeated call adds nothing


@_uncompiled
def disable() -> None:
    """Give every op back to aten, even inside an open use_gems block."""
    with _switch_lock:
        _wanted.clear()
        _enabled.clear()


def use_gems(ops: _Names = None, *, include: _Names = None, exclude: _Names = None) -> "_Block":
    """`enable` for a `with` block or a decorated function.

    The block gets a Counter, by op, of torch's own calls that kernels serve while it is open. An op
    stays on while another block or `enable` still wants it.
    """
    if ops is not None and include is not None:
        raise TypeError("include is another word for ops: give only one")
    excluded = _known(exclude)  # checked even where `include` overrides it
    return _Block(_known(ops, _OPS) - excluded if include is None else _known(include))


def _known(given: Any, default: Any = ()) -> set:
    names = {given} if isinstance(given, str) else set(default if given is None else given)
    if unknown := names - _OPS.keys():
        raise ValueError(f"unknown ops {unknown}; the names are {', '.join(_OPS)}")
    return names


class _Block(frozenset):
    """The names of some ops, which are on while it is open."""

    # Decorates as torch.no_grad does: the function can be pickled, and may be a generator.
    __call__: Any = torch.no_grad.__call__

    def clone(self) -> "_Block":
        """What that decorator enters at each call."""
        return self

    @_uncompiled
    def __enter__(self) -> Counter[str]:
        with _switch_lock:
            _switch(entry := (self, get_ident(), object()), self)
            return _counters.setdefault(entry, Counter())

    @_uncompiled
    def __exit__(self, *exception: object) -> None:
        with _switch_lock:
            # This thread's last, if it has one: a generator may end in another thread.
            for entry in sorted(
                (entry for entry in _counters if entry[0] is self),
                key=lambda entry: entry[1] == get_ident(),
            )[-1:]:
                del _counters[entry]
                _switch(entry)


@_uncompiled
def _switch(who: object, names: Any = ()) -> None:
    """Note which ops `who` now wants, and then override exactly the ops that anyone wants."""
    if not hasattr(library, "get_kernel"):
        raise RuntimeError(f"the switch needs torch 2.9, not {torch.__version__}")
    # Not torch.cuda.is_available(), after which a forked child could use no GPU.
    keys = ["CUDA"] if torch.backends.cuda.is_built() else []
    try:
        if backend("cpu") != "aten":
            keys.append("CPU")
    except RuntimeError:  # GEMSKIT_BACKEND names a file that cannot serve the CPU
        if not cuda.device_count():
            raise
    with _switch_lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        _wanted[who] = names
        if not names:
            del _wanted[who]
        wanted = set().union(*_wanted.values())
        for name in _enabled.keys() - wanted:
            del _enabled[name]
        for name in wanted - _enabled.keys():
            _enabled[name] = library.Library("aten", "IMPL")
            for overload in _OPS[name].overloads.split():
                for key in keys:
                    _enabled[name].impl(
                        overload, _override(name, overload, key), key,
                        with_keyset=True, allow_override=True,
                    )  # fmt: skip


def _override(name: str, overload: str, key: str) -> Callable:
    """What the dispatcher calls for one of aten's overloads, on the devices of one key."""
    op, in_place = _OPS[name], overload.endswith("_")
    topmost = partial(library.get_kernel, f"aten::{overload}", key)
    beneath = topmost()

    @_uncompiled
    def override(keys: Any, *args: Any, **kwargs: Any) -> Tensor:
        tensors, plan = args[: op.tensors], None
        out = args[0] if in_place else kwargs.get("out", kwargs.get("grad_input"))
        try:
            if not has_torch_function(tensors):  # which would hear checks that aten never makes
                plan = _plan(name, tensors, op.translate(*args[op.tensors :], **kwargs))
        except (IndexError, RuntimeError, ValueError):  # aten has its own error, or is lenient
            _choose(args[0].device)  # raises again if it was a forced backend that failed
        if plan and plan.like_aten and (out is None or _fits(out, tensors, plan)):
            if not plan.idle:
                with _switch_lock:
                    for counter in _counters.values():
                        counter[name] += 1
            return plan.run(tensors, out)
        try:
            return beneath.call_boxed(keys, *args, **kwargs)
        except RuntimeError as error:
            if "has been invalidated" not in str(error):
                raise
        # `beneath` was another library's override, now gone. Start again on top of what is there.
        _running = topmost()  # keeps this override alive until it returns
        _enabled.pop(name, None)
        _switch(None)
        return topmost().call_boxed(keys, *args, **kwargs)

    return override


# ---- The self-check ------------------------------------------------------------------------------

import platform  # noqa: E402
import timeit  # noqa: E402


def _self_check() -> bool:
    """Report on this machine's device: each op that this file has, in each dtype, against aten."""
    gpu = cuda.is_available()
    hardware = cuda.get_device_name() if gpu else platform.machine()
    print(f"gemskit {__version__}, torch {torch.__version__}, {hardware}")
    if not (gpu or "riscv" in hardware):  # of the CPUs, only SpacemiT's runs kernels
        os.environ.setdefault("TRITON_INTERPRET", "1")
    name, file = _choose(device := torch.device("cuda" if gpu else "cpu"))
    if not file:
        print("No kernel file serves this device, so aten does, and there is nothing to check.")
        return False
    triton = file.triton
    target = "interpreter" if _interpreted() else triton.runtime.driver.active.get_current_target()
    print(f"served by kernels_{name}.py, with Triton {triton.__version__}, target {target}")
    x = torch.randn(4 if _interpreted() else 4096, 2000)  # too large for a cache, so worth timing
    matrices = [x.to(dtype) for dtype in (*_NARROW, torch.float64) if dtype in file.DTYPES]
    passed = True
    for op in _OPS:
        for x in *matrices, torch.randn(1, 17000):  # the last is a long row
            try:
                verdict = _check_op(op, x.to(device))
            except Exception as error:  # the other ops may still work
                verdict = f"FAILED, raising {error!r}"
            print(f"{op:28} {x.dtype!s:15} {verdict}")
            passed &= "FAILED" not in verdict
    print("passed" if passed else "FAILED")
    return passed


def _check_op(name: str, x: Tensor) -> str:
    """Compare a call with aten's in float64 on the CPU, and time both where kernels really run."""
    op = _OPS[name]
    args = op.example(x)
    tensors = args[: op.tensors]
    if not (plan := _plan(name, tensors, args[op.tensors :])):
        return "not in the kernel file, so aten serves it"
    expected = op.describe(*[a.cpu().double() if is_tensor(a) else a for a in args]).aten()
    error = (plan.run(tensors).cpu() - expected).abs().max() / expected.abs().max()
    verdict = "ok" if error < 1e-5 + torch.finfo(x.dtype).eps else "FAILED: MISMATCH"
    if not _interpreted():
        verdict += (
            f"  {_seconds(op.describe(*args).aten) / _seconds(lambda: plan.run(tensors)):.1f}x aten"
        )
    return f"{list(args[op.tensors // 2].shape)!s:18} error {error:.0e}  {verdict}"


def _seconds(function: Callable) -> float:
    """The quickest of a few runs of calls. Reading a result waits for the device."""
    return min(timeit.repeat(lambda: bool([function() for _ in range(10)][-1].any()), number=1))


if __name__ == "__main__":
    sys.exit(not _self_check())
