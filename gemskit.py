# SPDX-License-Identifier: Apache-2.0
"""gemskit: Triton kernels with the answers of aten, which is PyTorch's own library of ops.

Copy this file and the one for your device (kernels_nvidia.py, kernels_kunlunxin.py or
kernels_spacemit.py) into one folder.

    from gemskit import softmax

    probs = softmax(logits, -1)

The functions, in the order of their sections. Each docstring says where it differs from aten.

    backend(device_or_tensor)

    log_prob(input, index, dim=-1, *, scale=1.0, ignore_index=-100)

    softmax(input, dim=-1, half_to_float=False, *, dtype=None, scale=1.0)
    log_softmax(input, dim=-1, half_to_float=False, *, dtype=None, scale=1.0)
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

Those three are "the switch": inside `with use_gems():`, torch's own calls reach the kernels.

`python gemskit.py` runs the self-check, which compares each op with aten on this machine.

Each op takes any strides, returns a contiguous result, has gradients of any order, and gives the
same bits on every run. Sums are at least as exact as in float32 (float64 for float64), and are
rounded once. Bad input raises before anything is written.

aten serves the devices, dtypes, ops and calls that no kernel file takes, as well as torch.func,
forward-mode AD, jit.trace and tensor subclasses, and the values are then aten's, rounding included.
torch.compile gets aten's op wherever it can safely fuse that with its neighbours; call
torch.ops.gemskit.<name> there to insist on the kernel. It does not get to rewrite a softmax as
fused attention, which it does wrongly; for that, call F.scaled_dot_product_attention.

An accelerator whose kernels cannot start gets aten and one warning. Set these before a first call:

    GEMSKIT_BACKEND=nvidia|kunlunxin|spacemit|aten    force the choice; failing is then an error
    TRITON_INTERPRET=1                                run the kernels on a CPU, slowly

A caller can stop reading here. Below is a shared top, and then sections that can be deleted, each
with what this manual says of it.
"""

import collections
import contextlib
import ctypes
import dataclasses
import functools
import importlib.machinery
import importlib.util
import inspect
import math
import operator
import os
import platform
import re
import sys
import threading
import timeit
import warnings
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any, Literal, TypeAlias, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import has_torch_function

__version__ = "0.3.0"
__all__ = ["backend"]

_Function = TypeVar("_Function", bound=Callable[..., Any])

# ---- What leans on torch's internals -------------------------------------------------------------
#
# Look here first if a new torch breaks this file. Besides the names of aten's ops, it leans on:
#
#   where             what                                          if that changes
#   just below        five private names                            a stand-in keeps values right
#   _apply            Function's base class has the real `apply`    importing fails
#   _free_namespace   iterating torch.ops.<name> lists its ops      a second copy fails to import
#   _in_make_fx       the module fx.experimental.proxy_tensor       a pre-dispatch trace has no op
#   _fused_softmax    a SymInt's .node.expr, before torch 2.12      (they no longer change)
#   the switch        dropping a Library removes its overrides      they stay, and pass calls on
#   the switch        the words of one error and of one warning     they reach the caller
#
# With a stand-in, calls go to aten or take longer on the host.

_in_torch_func = getattr(torch._C, "_are_functorch_transforms_active", lambda: True)
_in_dispatch_mode = getattr(torch._C, "_len_torch_dispatch_stack", lambda: True)


def _in_forward_ad() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


def _uncompiled(function: _Function) -> _Function:
    """Keep torch.compile out of a function and all that it calls. torch.compiler.disable does too,
    but imports Dynamo, which takes a second, and adds microseconds to every call."""

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        return torch.compiler.disable(function)(*args, **kwargs)

    try:
        frames = torch._C._dynamo.eval_frame
        strategy = frames._FrameExecStrategy()
        strategy.cur_action = strategy.cur_action.SKIP
        strategy.recursive_action = strategy.recursive_action.SKIP
        frames.set_code_exec_strategy(function.__code__, strategy)
    except AttributeError:  # as before torch 2.7
        return cast(_Function, stand_in)
    return function


def _in_make_fx() -> bool:
    tracing = sys.modules.get("torch.fx.experimental.proxy_tensor")  # too slow to import
    return tracing is not None and tracing.get_proxy_mode() is not None


# These two are public, but torch is retiring its jit.
_in_dynamo = torch.compiler.is_dynamo_compiling
_in_jit_trace = getattr(torch.jit, "is_tracing", lambda: False)

# ---- Which file serves a device ------------------------------------------------------------------
#
# A kernel file exports VERSION; DTYPES, the dtypes that it takes; trial(x), which launches one
# small kernel on 64 float32 values; and for each op that it serves a planner of the same name.
#
# A planner reads only its tensors' device, shapes, strides and dtypes, and keeps none of them. It
# returns a launcher, launch(out, *tensors), which serves every call like this one, or None to leave
# them to aten. Its arguments are valid, dim is not negative, and no tensor is empty. `out` is
# contiguous and lies on the current device.

_Launcher: TypeAlias = Callable[..., object]
_LauncherOrNone: TypeAlias = _Launcher | None  # Dynamo cannot evaluate this in an annotation
_Planner: TypeAlias = Callable[..., _LauncherOrNone]

_BACKENDS = ("nvidia", "kunlunxin", "spacemit", "aten")
_SPACEMIT_KEYS = ("spine_triton", "spacemit")  # what SpacemiT's Triton may call its backend
_REMEDIES = {  # advice to add to the warning, by a pattern in Triton's error
    "ModuleNotFound.*triton": "Install Triton: pip install triton",
    r"PTXASError|ptxas.*sm_\d": "The kernels need a GPU of sm_70 or later that Triton supports",
    "kernel image is invalid": (
        "Triton's ptxas is newer than the driver. Update the driver, or set TRITON_PTXAS_PATH and "
        "TRITON_PTXAS_BLACKWELL_PATH to the ptxas of a CUDA that it supports"
    ),
    "C compiler|CalledProcessError|FileNotFoundError": (
        "Install gcc and Python's headers, or set CC. Install g++ for Kunlunxin or SpacemiT"
    ),
    "PermissionError|NotADirectoryError|Read-only": "Set TRITON_CACHE_DIR to a writable folder",
    "only 0-dimensional arrays": "Triton 3.6's interpreter needs numpy<2.4",
}
_interpreter_lock = threading.RLock()


def backend(device_or_tensor: torch.device | str | int | Tensor) -> str:
    """What serves a device: "nvidia", "kunlunxin", "spacemit" or "aten"."""
    if isinstance(device_or_tensor, Tensor):
        device_or_tensor = device_or_tensor.device
    name, _ = _choose(torch.device(device_or_tensor))
    return name


@functools.lru_cache
@_uncompiled
def _choose(device: torch.device) -> tuple[str, ModuleType | None]:
    """The backend's name, and its kernel file, which has passed a trial launch. aten has none."""
    forced = os.environ.get("GEMSKIT_BACKEND")
    if forced and forced not in _BACKENDS:
        raise ValueError(f"GEMSKIT_BACKEND is {forced!r}; it must be one of {', '.join(_BACKENDS)}")
    if forced == "aten" or device.type == "meta":
        return "aten", None
    try:
        detected = _detect(device.type)
        if detected:
            name = forced or detected
            file = _load(name)
            _trial(file, device)
            return name, file
        if forced:
            raise RuntimeError("no kernel runs there. On a CPU, set TRITON_INTERPRET=1")
    except torch.OutOfMemoryError:  # no reason to give up on the device
        raise
    except Exception as cause:  # a driver that cannot start may raise anything
        problem = f"gemskit cannot start its kernels on {device.type}: {cause}"
        for pattern, remedy in _REMEDIES.items():
            if re.search(pattern, repr(cause)):
                problem += f". {remedy}"
        if forced:
            raise RuntimeError(f"{problem} (GEMSKIT_BACKEND is {forced})") from cause
        _warn_once(f"{problem}. Using aten; GEMSKIT_BACKEND=aten silences this.")
    return "aten", None


@functools.lru_cache  # or each of eight GPUs would repeat it
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


@functools.lru_cache  # Triton too reads it once
def _interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _detect(device_type: str) -> str | None:
    """Kunlunxin's tensors say cuda and SpacemiT's say cpu, so Triton's backend breaks the tie."""
    if device_type == "cuda" and not torch.version.hip:
        import triton  # only now, since importing gemskit must not need it

        target = triton.runtime.driver.active.get_current_target()
        if target.warp_size == 1:  # its backend may be called xpu, cuda or whatever the user sets
            return "kunlunxin"
        if "torch_xmlir" in sys.modules:  # Kunlunxin's torch
            raise RuntimeError(f"Triton targets {target.backend}. Install Kunlunxin's Triton")
        return "nvidia" if target.backend == "cuda" else None
    if device_type == "cpu" and importlib.util.find_spec("triton"):
        import triton

        for key in _SPACEMIT_KEYS:
            if key in triton.backends.backends:
                driver = importlib.import_module(f"triton.backends.{key}.driver").CPUDriver()
                triton.runtime.driver.set_active(driver)  # SpacemiT's never activates itself
                return "spacemit"
    if device_type == "cpu" and _interpreted():
        return "nvidia"
    return None


@functools.lru_cache
def _load(name: str) -> ModuleType:
    """Import the kernel file from this one's folder or zip alone, so no namesake can stand in."""
    folder = os.path.dirname(__file__)
    spec = importlib.machinery.PathFinder.find_spec(f"{__name__}.kernels_{name}", [folder])
    if spec is None or spec.loader is None:
        raise RuntimeError(f"kernels_{name}.py is missing. Copy it into {folder}")
    file = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = file  # through which Triton finds the source in a zip
    spec.loader.exec_module(file)
    if getattr(file, "VERSION", None) != __version__:
        raise RuntimeError(
            f"kernels_{name}.py is of another version. Copy that of {__version__} into {folder}"
        )
    return file


def _trial(file: ModuleType, device: torch.device) -> None:
    """Launch one kernel and do not wait for it. A thread of its own hides it from the caller's
    tracers, modes and transforms, which would record it or hand it a fake tensor."""
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    errors: list[Exception] = []

    def launch() -> None:
        try:
            if stream is not None:
                torch.cuda.set_stream(stream)  # the caller may be capturing a CUDA graph
            x = torch.zeros(64, dtype=torch.float32, device=device)
            _on_device(x.device, file.trial)(x)
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=launch)
    thread.start()
    thread.join()
    if errors:
        raise errors.pop()  # left in the list, it would keep the caller's frames alive


def _on_device(device: torch.device, launch: _Launcher) -> _Launcher:
    """Wrap a launcher in what its device needs, which for a lone GPU is nothing."""

    def interpreted(*tensors: Tensor) -> None:
        """Triton's interpreter has one state for all threads, and numpy warns of masked lanes."""
        import numpy

        with _interpreter_lock, numpy.errstate(all="ignore"):
            launch(*tensors)

    def on_that_gpu(*tensors: Tensor) -> None:
        """Triton launches on the current GPU, wherever the tensors are. Changing that is slow."""
        if device.index == torch.cuda.current_device():
            launch(*tensors)
        else:
            with torch.cuda.device(device.index):
                launch(*tensors)

    if _interpreted():
        return interpreted
    return on_that_gpu if torch.cuda.device_count() > 1 else launch


# ---- How a call runs -----------------------------------------------------------------------------
#
# An op's arguments are some tensors and then some options. As in the kernel files, x is an input, y
# a result, and dx and dy their gradients. An eager softmax(x) and its backward go like this:
#
#   softmax -> _run_softmax -> _run -> _route       may it launch, or is something watching?
#                                   -> _plan        the first time: the op's `describe`, which
#                                                   checks the call, then the file's planner
#                                   -> _Plan.run    allocates and launches. If x needs a gradient,
#                                                   that is inside _Gemskit.forward
#   _Gemskit.backward -> _softmax_gradient -> _run("softmax_backward", ...), and so on as above
#
# A function marked torch.fx.wrap is one node of an fx trace, so that its checks see real tensors.

_Tensors: TypeAlias = Sequence[Tensor]
_Options: TypeAlias = tuple[Any, ...]
_Gradients: TypeAlias = tuple[Tensor | None, ...]  # one for each of an op's tensors
_Result: TypeAlias = Any  # what an op's schema says: a tensor, or a tuple of them
_Context: TypeAlias = Any  # autograd's ctx, which takes any attribute


@dataclasses.dataclass(frozen=True)
class _Call:
    """An op's description of one call. Making it reads no data and launches nothing."""

    # The arguments, checked, and in the form of the op's schema.
    tensors: _Tensors
    options: _Options
    # The result.
    shape: Sequence[int]
    dtype: torch.dtype
    # The ways to compute it, contiguous.
    make_launcher: Callable[[_Planner], _LauncherOrNone]  # by calling a kernel file's planner
    aten: Callable[[], _Result]
    compiled: Callable[[], _Result]  # what torch.compile gets


@dataclasses.dataclass(frozen=True)
class _Op:
    describe: Callable[..., _Call]  # (*tensors, *options)
    allocate: Callable[[Tensor, Sequence[int], torch.dtype], _Result]  # beside its first tensor
    save: Callable[..., None]  # (ctx, result, *tensors): keeps what `gradient` will read
    gradient: Callable[..., _Gradients]  # (ctx, the result's gradient)
    registered: Callable[..., _Result]  # torch.ops.gemskit.<name>


@dataclasses.dataclass(frozen=True)
class _Node:
    """What autograd needs of a call. It holds no tensor. A gradient finds it as ctx.node."""

    op: _Op
    options: _Options
    compute: Callable[[_Tensors], _Result]  # the forward
    call_op: Callable[[str, _Tensors, _Options], _Result]  # for the gradient; it works as `_run`


@dataclasses.dataclass(frozen=True)
class _Plan:
    """How a kernel serves the calls that are like one _Call. It holds no tensor."""

    op: _Op
    options: _Options
    shape: Sequence[int]
    dtype: torch.dtype
    like_input: bool  # whether the result has the first tensor's shape, strides and dtype
    launch: _Launcher
    spans: Sequence[tuple[int, int, int]]  # for each tensor with elements: place, _span, itemsize

    def run(self, tensors: _Tensors) -> _Result:
        if self.like_input:  # a microsecond quicker
            result = torch.empty_like(tensors[0])
        else:
            result = self.op.allocate(tensors[0], self.shape, self.dtype)
        self.launch(result, *tensors)
        return result

    @functools.cached_property
    def node(self) -> _Node:
        return _Node(self.op, self.options, compute=self.run, call_op=_run)


_PLAIN = (Tensor, torch.nn.Parameter)
_SHAPES = (list, tuple)  # torch.Size is a tuple
_OPS: dict[str, _Op] = {}
_MOST_PLANS = 4096
_plans: dict[tuple[object, ...], _Plan | None] = {}  # None for the calls that aten serves


@torch.fx.wrap
def _run(name: str, tensors: _Tensors, options: _Options) -> _Result:
    route = _route(tensors)
    if route == "kernel":
        plan = _plan(name, tensors, options)
        if plan is not None:
            return plan.run(tensors)
    elif route == "autograd":
        plan = _plan(name, tensors, options)
        if plan is not None:
            return _apply(*tensors, plan.node)
    elif route == "dispatcher":
        call = _OPS[name].describe(*tensors, *options)
        if _in_dynamo():
            return call.compiled()
        return _run_registered(name, call.tensors, call.options)
    return _quietly(_run_aten, name, tensors, options)


def _run_aten(name: str, tensors: _Tensors, options: _Options) -> _Result:
    return _OPS[name].describe(*tensors, *options).aten()


def _run_registered(name: str, tensors: _Tensors, options: _Options) -> _Result:
    return _OPS[name].registered(*tensors, *options)


def _route(tensors: _Tensors) -> Literal["kernel", "autograd", "dispatcher", "aten"]:
    """The cheapest route that whatever is watching the call can follow:

    "kernel"       straight to a launch, since torch's dispatcher costs more than a small kernel
    "autograd"     the same inside an autograd Function, when a gradient is needed
    "dispatcher"   through torch's dispatcher, so that compilers and modes can record it
    "aten"         as aten's op, for torch.func, forward AD, jit.trace and tensor subclasses
    """
    if _in_torch_func() or _in_forward_ad() or _in_jit_trace():
        return "aten"
    for x in tensors:
        if type(x) not in _PLAIN:  # a subclass. Dynamo's fake tensors pass for plain
            return "aten"
    if _in_dynamo() or _in_dispatch_mode():
        return "dispatcher"
    if has_torch_function(tensors) and _in_make_fx():  # with pre_dispatch=True
        return "dispatcher"
    requires_grad = False
    for x in tensors:
        # The dispatcher copes with what is lazily negated, or has no data: an empty or meta tensor,
        # or the zeros that autograd passes without allocating them.
        try:
            if not x.data_ptr() or x.is_neg():
                return "dispatcher"
        except RuntimeError:  # it has no storage: sparse, or batched by autograd
            return "dispatcher"
        if x.requires_grad:
            requires_grad = True
    return "autograd" if requires_grad and torch.is_grad_enabled() else "kernel"


def _plan(name: str, tensors: _Tensors, options: _Options) -> _Plan | None:
    """`_make_plan`, remembered, since the checks cost more than a launch."""
    parts: list[object] = [name]  # of the key, which holds all that a plan depends on
    try:
        for option in options:
            if type(option) is int or option is None:
                parts.append(option)
            elif isinstance(option, _SHAPES):
                parts.append(tuple(map(operator.index, option)))
            else:  # with its type, or 5.0 would pass for a 5 seen before
                parts += (type(option), option)
        for x in tensors:
            parts += (x.shape, x.stride(), x.dtype, x.device)
        key = tuple(parts)
        plan = _plans.get(key, "not yet planned")
    except (RuntimeError, TypeError):  # shapeless or unhashable: the op says what is wrong
        return _make_plan(name, tensors, options)

    if type(plan) is _Plan:
        # Storage can shrink between calls, so check it again: _cut_short, with less to compute.
        for place, span, itemsize in plan.spans:
            x = tensors[place]
            if x.untyped_storage().nbytes() < (x.storage_offset() + span) * itemsize:
                return None  # on aten's route, the op's checks then raise
        return plan
    if plan is None:  # planned, for aten
        return None

    plan = _make_plan(name, tensors, options)
    if len(_plans) >= _MOST_PLANS:
        _plans.clear()
    if not any(isinstance(option, Tensor) for option in options):  # which could change in place
        _plans[key] = plan
    return plan


def _make_plan(name: str, tensors: _Tensors, options: _Options) -> _Plan | None:
    """None if no kernel takes the call."""
    op = _OPS[name]
    call = op.describe(*tensors, *options)
    first = tensors[0]
    _, file = _choose(first.device)
    planner = getattr(file, name, None)
    if file is None or planner is None:
        return None
    if first.dtype not in file.DTYPES or call.dtype not in file.DTYPES:
        return None
    launch = call.make_launcher(planner)
    if launch is None:
        return None
    same_form = call.shape == first.shape and call.dtype == first.dtype
    dense = first.is_contiguous() and min(first.shape, default=0) > 1  # a dim of 1 has any stride
    return _Plan(
        op=op,
        options=call.options,
        shape=call.shape,
        dtype=call.dtype,
        like_input=same_form and dense,
        launch=_on_device(first.device, launch),
        spans=[(place, _span(x), x.itemsize) for place, x in enumerate(tensors) if x.numel()],
    )


class _Gemskit(torch.autograd.Function):
    """Any op's node in autograd's graph. It takes the op's tensors, and then its _Node."""

    @staticmethod
    def forward(ctx: _Context, *args: Any) -> _Result:
        *tensors, node = args
        ctx.node = node
        result = node.compute(tensors)
        node.op.save(ctx, result, *tensors)
        return result

    @staticmethod
    def backward(ctx: _Context, *grads: Tensor) -> _Gradients:
        of_tensors = ctx.node.op.gradient(ctx, *grads)
        return *of_tensors, None  # the _Node has no gradient


# _Gemskit.apply is a slow wrapper around this one, for torch.func, which never comes here.
_apply = super(torch.autograd.Function, _Gemskit).apply  # type: ignore[attr-defined]


def _quietly(function: Callable[..., _Result], *args: object) -> _Result:
    """jit.trace would warn of each size that the checks compare, though the trace holds none."""
    if not _in_jit_trace():
        return function(*args)
    with _ignoring(torch.jit.TracerWarning):
        return function(*args)


@contextlib.contextmanager
def _ignoring(category: type[Warning], message: str = "") -> Iterator[None]:
    """Hide some warnings. warnings.catch_warnings would also make the program's once-only warnings
    show again, and drop any filter that another thread adds meanwhile."""
    filters = cast(list[object], warnings.filters)
    entry = ("ignore", re.compile(message), category, None, 0)
    filters.insert(0, entry)
    try:
        yield
    finally:
        filters.remove(entry)


# ---- Registering an op with torch ----------------------------------------------------------------


def _free_namespace() -> str:
    """gemskit, or gemskit_ if a second copy, or this one before a reload, has taken that."""
    namespace = "gemskit"
    while list(getattr(torch.ops, namespace)):
        namespace += "_"
    return namespace


_namespace = _free_namespace()
_our_ops = getattr(torch.ops, _namespace)
_library = torch.library.Library(_namespace, "FRAGMENT")


def _empty(beside: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return beside.new_empty(size=shape, dtype=dtype)  # torch parses sizes sooner by keyword


def _define(
    schema: str,
    tensors: int,
    describe: Callable[..., _Call],
    save: Callable[..., None],
    gradient: Callable[..., _Gradients],
    allocate: Callable[[Tensor, Sequence[int], torch.dtype], _Result] = _empty,
) -> None:
    """Add an op to _OPS, and as torch.ops.gemskit.<name>. Exported programs rely on its schema."""
    name = _library.define(schema)
    registered = getattr(_our_ops, name).default
    op = _Op(describe, allocate, save, gradient, registered)

    def on_fakes(*args: Any) -> _Result:
        call = describe(*args)
        return allocate(args[0], call.shape, call.dtype)

    @_uncompiled
    def on_data(*args: Any) -> _Result:
        inputs, options = args[:tensors], args[tensors:]
        plan = _plan(name, inputs, options)
        return _run_aten(name, inputs, options) if plan is None else plan.run(inputs)

    @_uncompiled
    def with_autograd(keys: torch.DispatchKeySet, *args: Any) -> _Result:
        """torch.library.register_autograd would silently drop a forward-mode tangent."""
        inputs, options = args[:tensors], args[tensors:]
        # Our gradients run only backward, and do not conjugate.
        if _in_torch_func() or _in_forward_ad() or inputs[0].is_complex():
            return _run_aten(name, inputs, options)
        keys_below_autograd = keys.remove(keys.highestPriorityTypeId())

        def compute(inputs: _Tensors) -> _Result:
            return registered.redispatch(keys_below_autograd, *inputs, *options)

        if not (torch.is_grad_enabled() and any(x.requires_grad for x in inputs)):
            return compute(inputs)
        # A compiler traces the gradient with fake tensors, which `_run` would send to aten.
        return _apply(*inputs, _Node(op, describe(*args).options, compute, call_op=_run_registered))

    _library.impl(name, on_data, "CompositeExplicitAutograd")
    _library.impl(name, with_autograd, "Autograd", with_keyset=True)
    torch.library.register_fake(registered, on_fakes, lib=_library)
    _OPS[name] = op


# ---- Checks that the ops share -------------------------------------------------------------------
#
# An argument that is not yet checked has the type `object`. A checked int or float may also be a
# compiler's symbol for one.

_UP_TO_FLOAT32 = (torch.float16, torch.bfloat16, torch.float32)  # kernels sum these in float32


def _check_tensors(**tensors: Tensor) -> None:
    """Dense or jagged tensors of one dtype on one device, whose elements exist."""
    first = next(iter(tensors.values()))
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
        has_storage = type(x) in _PLAIN and not _in_dynamo() and not _in_jit_trace()
        if has_storage and x.numel() and _cut_short(x):
            raise RuntimeError(f"{name}'s data is not allocated: its storage was freed or cut")


def _span(x: Tensor) -> int:
    """The elements of storage from a tensor's first to its last."""
    return 1 + sum([(size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)])


def _cut_short(x: Tensor) -> bool:
    """FSDP frees and shrinks storage under tensors that keep their shapes."""
    try:
        return x.untyped_storage().nbytes() < (x.storage_offset() + _span(x)) * x.itemsize
    except RuntimeError:  # a transform's wrapper has none of its own
        return False


def _check_float(name: str, dtype: object) -> None:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{name} must be a torch.dtype, not {dtype!r}")
    if not dtype.is_floating_point:
        raise RuntimeError(f"{name} must be a floating-point type, but is {dtype}")


def _integer(name: str, value: object) -> int:
    if type(value) in (int, torch.SymInt):
        return cast(int, value)
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    return operator.index(value)


def _number(name: str, value: object) -> Any:
    """An int, a float or a complex."""
    if isinstance(value, (int, float, complex, torch.SymInt, torch.SymFloat)):
        return value
    if not hasattr(value, "item"):  # as a tensor has, and a number of numpy's
        raise TypeError(f"{name} must be a number, not {value!r}")
    if isinstance(value, Tensor):
        tangent = forward_ad.unpack_dual(value).tangent
        if (value.requires_grad and torch.is_grad_enabled()) or tangent is not None:
            raise TypeError(f"{name} must be a number: as a tensor it would get no gradient")
        if _in_jit_trace():  # there a size is a tensor, and stays a variable only as one
            return value.squeeze()
    item: Any = value.item()
    is_long_double = type(item) is type(value)  # numpy's item() returns one unchanged
    return float(item) if is_long_double else _number(name, item)


def _axis(dim: object, rank: int) -> int:
    """`dim`, counted from the front."""
    rank = max(rank, 1)  # a 0-d tensor has one axis, as in aten
    axis = _integer("dim", dim)
    if not -rank <= axis < rank:
        raise IndexError(f"dim must lie in [{-rank}, {rank - 1}], but is {axis}")
    return axis % rank


def _autocasts(x: object) -> bool:
    """Whether autocast would recast it for aten's op. On a CPU it changes none of these ops."""
    if not torch.is_autocast_enabled():
        return False
    return isinstance(x, Tensor) and x.is_cuda and x.dtype in _UP_TO_FLOAT32


def _widen(x: Tensor) -> Tensor:
    """For a sum. Autograd rounds each gradient back to its tensor's dtype."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _scale(value: object) -> float:
    """The factor on logits: the inverse of a temperature."""
    scale = _number("scale", value)
    if isinstance(scale, complex) or not 0 < scale <= sys.float_info.max:
        raise ValueError(f"scale must be a positive, finite number, but is {scale}")
    return scale * 1.0  # unlike float(), this leaves a symbol symbolic


def _fits_float32(scale: float) -> bool:
    """If not, aten serves the call, in float64."""
    return 2.0**-100 < scale < 2.0**100


def _scaled(x: Tensor, dim: int, scale: float) -> Tensor:
    """Wide logits with the softmax of x * scale. That product itself could overflow."""
    x = _widen(x) if _fits_float32(scale) else x.double()
    if scale == 1 or x.numel() == 0:
        return x
    return (x - x.detach().amax(dim, keepdim=True)) * scale


# ---- log_prob ------------------------------------------------------------------------------------
#
# A row is the logits along `dim`. With top = max(x) and total = sum(exp((x - top) * scale)):
#
#     y  = (x[index] - top) * scale - log(total)
#     dx = dy * scale * (one_hot(index) - exp((x - top) * scale) / total)
#
# The op's second result, `stats`, has each row's top and total, which spare the backward a pass.
#
# Planners: log_prob(x, index, dim, ignore_index, scale), whose launcher fills y and stats, and
# log_prob_backward(x, index, stats, dy, dim, ignore_index, scale).

__all__ += ["log_prob"]


def log_prob(
    input: Tensor, index: Tensor, dim: int = -1, *, scale: float = 1.0, ignore_index: int = -100
) -> Tensor:
    """log_softmax(input * scale, dim) at `index`, without the large result.

    Its negative is F.cross_entropy(..., reduction="none"). `index` has input's shape less `dim`,
    and so has the result, which is float32, or float64 for float64. A row whose index is
    `ignore_index` gives 0, as does its gradient. Any other index outside the row gives NaN.
    """
    return _run("log_prob", (input, index), (dim, ignore_index, scale))[0]


def _check_log_prob(
    x: Tensor, index: Tensor, dim: object, ignore_index: object, scale: object
) -> tuple[int, int, float]:
    """Returns the options."""
    _check_tensors(input=x)
    _check_tensors(index=index)
    _check_float("input's dtype", x.dtype)
    if index.dtype not in (torch.int64, torch.int32) or index.device != x.device:
        raise RuntimeError(
            f"index is {index.dtype} on {index.device}, not int64 or int32 on {x.device}"
        )
    axis = _axis(dim, x.dim())
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    if index.shape != shape:
        raise RuntimeError(f"index has shape {index.shape}, not input's less dim: {shape}")
    ignored = _integer("ignore_index", ignore_index)
    if not -(2**63) <= ignored < 2**63:
        raise RuntimeError(f"ignore_index must fit in int64, but is {ignored}")
    return axis, ignored, _scale(scale)


def _describe_log_prob(
    x: Tensor, index: Tensor, dim: int, ignore_index: int, scale: float = 1.0
) -> _Call:
    options = _check_log_prob(x, index, dim, ignore_index, scale)
    axis, ignore_index, scale = options

    def make_launcher(planner: _Planner) -> _LauncherOrNone:
        launch = planner(x, index, *options) if x.numel() and _fits_float32(scale) else None
        if launch is None:
            return None
        return lambda results, *tensors: launch(*results, *tensors)

    return _Call(
        tensors=(x, index),
        options=options,
        shape=index.shape,
        dtype=torch.promote_types(x.dtype, torch.float32),
        make_launcher=make_launcher,
        aten=lambda: _aten_log_prob(x, index, axis, ignore_index, scale),
        compiled=lambda: _run_registered("log_prob", (x, index), options),
    )


def _empty_log_prob(x: Tensor, shape: Sequence[int], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return _empty(x, shape, dtype), _empty(x, (*shape, 2), dtype)


def _rows_of(x: Tensor, index: Tensor, axis: int, ignore_index: int) -> tuple[Tensor, Tensor]:
    """For aten: the logits, wide and with their rows last, and a mask of the ignored rows.

    An ignored row is filled with 0, so its gradient is 0. A row with a stray index is multiplied by
    NaN, so its gradient is NaN.
    """
    rows = _widen(x).movedim(axis, -1) if x.dim() else _widen(x)[None]
    index = index.long()
    ignored = index == ignore_index
    stray = ~ignored & ((index < 0) | (index >= rows.size(-1)))
    factor = torch.where(stray, math.nan, 1.0).to(rows.dtype)
    return (rows * factor[..., None]).masked_fill(ignored[..., None], 0), ignored


def _aten_log_prob(
    x: Tensor, index: Tensor, axis: int, ignore_index: int, scale: float
) -> tuple[Tensor, Tensor]:
    rows, ignored = _rows_of(x, index, axis, ignore_index)
    if rows.size(-1) == 0:  # every index is stray, and gather needs something to read
        rows = torch.nn.functional.pad(rows, (0, 1), value=math.nan)
    log_p = _scaled(rows, -1, scale).log_softmax(-1).to(rows.dtype)
    inside = index.long() % rows.size(-1)  # an ignored or stray index may read any element
    y = log_p.gather(-1, inside[..., None]).squeeze(-1).masked_fill(ignored, 0)
    total = (-log_p.amax(-1)).exp()  # since the top's log p is -log(total)
    return y.contiguous(), torch.stack([rows.amax(-1), total], -1).detach().contiguous()


def _save_log_prob(ctx: _Context, results: tuple[Tensor, Tensor], x: Tensor, index: Tensor) -> None:
    _, stats = results
    ctx.save_for_backward(x, index, stats)
    ctx.mark_non_differentiable(stats)
    ctx.set_materialize_grads(False)  # or autograd would fill a gradient for stats with zeros


def _log_prob_gradient(ctx: _Context, dy: Tensor | None, of_stats: None) -> _Gradients:
    if dy is None:
        return None, None
    return ctx.node.call_op("log_prob_backward", (*ctx.saved_tensors, dy), ctx.node.options), None


def _describe_log_prob_backward(
    x: Tensor,
    index: Tensor,
    stats: Tensor,
    dy: Tensor,
    dim: int,
    ignore_index: int,
    scale: float = 1.0,
) -> _Call:
    options = _check_log_prob(x, index, dim, ignore_index, scale)
    axis, ignore_index, scale = options
    _check_tensors(stats=stats, grad=dy)
    wide = torch.promote_types(x.dtype, torch.float32)
    if (stats.shape, dy.shape) != ((*index.shape, 2), index.shape):
        raise RuntimeError(f"stats and grad are not log_prob's: {stats.shape} and {dy.shape}")
    if dy.dtype != wide or dy.device != x.device:
        raise RuntimeError(f"grad is {dy.dtype} on {dy.device}, not {wide} on {x.device}")
    tensors = (x, index, stats, dy)

    def make_launcher(planner: _Planner) -> _LauncherOrNone:
        if x.numel() and stats.is_contiguous() and _fits_float32(scale):
            return planner(*tensors, *options)
        return None

    return _Call(
        tensors=tensors,
        options=options,
        shape=x.shape,
        dtype=x.dtype,
        make_launcher=make_launcher,
        aten=lambda: _aten_log_prob_backward(x, index, dy, axis, ignore_index, scale),
        compiled=lambda: _run_registered("log_prob_backward", tensors, options),
    )


def _aten_log_prob_backward(
    x: Tensor, index: Tensor, dy: Tensor, axis: int, ignore_index: int, scale: float
) -> Tensor:
    rows, ignored = _rows_of(x, index, axis, ignore_index)
    p = _scaled(rows, -1, scale).softmax(-1)
    one_hot = torch.arange(rows.size(-1), device=x.device) == index[..., None]
    dx = dy.masked_fill(ignored, 0)[..., None] * (one_hot.to(p.dtype) - p) * scale
    return dx.movedim(-1, axis).reshape(x.shape).to(x.dtype).contiguous()


def _save_log_prob_backward(
    ctx: _Context, dx: Tensor, x: Tensor, index: Tensor, stats: Tensor, dy: Tensor
) -> None:
    ctx.save_for_backward(x, index, dy)


def _log_prob_backward_gradient(ctx: _Context, grad: Tensor) -> _Gradients:
    """A second derivative, which torch finds from aten's form of the first."""
    x, index, dy = ctx.saved_tensors
    _, pull_back = torch.func.vjp(  # type: ignore[misc]
        lambda x, dy: _aten_log_prob_backward(x, index, dy, *ctx.node.options), x, dy
    )
    of_x, of_dy = pull_back(grad)
    return of_x, None, None, of_dy


_define(
    "log_prob(Tensor input, Tensor index, int dim, SymInt ignore_index, float scale=1.0) "
    "-> (Tensor, Tensor)",
    tensors=2,
    describe=_describe_log_prob,
    allocate=_empty_log_prob,
    save=_save_log_prob,
    gradient=_log_prob_gradient,
)
_define(
    "log_prob_backward(Tensor input, Tensor index, Tensor stats, Tensor grad, int dim, "
    "SymInt ignore_index, float scale=1.0) -> Tensor",
    tensors=4,
    describe=_describe_log_prob_backward,
    save=_save_log_prob_backward,
    gradient=_log_prob_backward_gradient,
)

# ---- softmax -------------------------------------------------------------------------------------
#
# Planners: softmax(x, dim, dtype, scale) and softmax_backward(dy, y, dim, dtype, scale), and the
# same with log_. `dtype` is the result's.

__all__ += ["log_softmax", "log_softmax_backward", "softmax", "softmax_backward"]

_BEFORE_TORCH_2_12 = torch.__version__ < "2.12"  # a TorchVersion, which compares as numbers do


def softmax(
    input: Tensor,
    dim: int = -1,
    half_to_float: bool | torch.dtype = False,
    *,
    dtype: torch.dtype | None = None,
    scale: float = 1.0,
) -> Tensor:
    """exp(input) / exp(input).sum(dim), without overflow.

    `dtype`, which may also come third, is the result's; widening costs no pass of its own.
    `half_to_float` turns float16 or bfloat16 into float32, on every device.
    `scale` gives the op of input * scale, with no rounding in between. It is 1 / temperature.
    """
    return _run_softmax("softmax", input, dim, half_to_float, dtype, scale)


def log_softmax(
    input: Tensor,
    dim: int = -1,
    half_to_float: bool | torch.dtype = False,
    *,
    dtype: torch.dtype | None = None,
    scale: float = 1.0,
) -> Tensor:
    """input - log(exp(input).sum(dim)), finite even where softmax is 0. Arguments are softmax's."""
    return _run_softmax("log_softmax", input, dim, half_to_float, dtype, scale)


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


@torch.fx.wrap
def _run_softmax(
    name: str,
    x: Tensor,
    dim: int,
    half_to_float: bool | torch.dtype,
    dtype: torch.dtype | None,
    scale: float,
) -> Tensor:
    """Settle the result's dtype, and cast x to it unless a kernel can widen it on the way."""
    if half_to_float is False and dtype is None and not torch.is_autocast_enabled():
        if type(scale) is float and scale == 1.0:  # the commonest call gets the shortest key
            return _run(name, (x,), (dim, None))

    if isinstance(half_to_float, torch.dtype) and dtype is None:  # `dtype` came third
        dtype = half_to_float
        half_to_float = False
    if half_to_float not in (False, True, None):
        raise TypeError(f"half_to_float must be True or False, not {half_to_float!r}")
    if dtype is None and (half_to_float or _autocasts(x)):
        dtype = torch.float32
    if dtype is not None:
        _check_float("dtype", dtype)
        widens = isinstance(x, Tensor) and x.dtype in _UP_TO_FLOAT32 and x.itemsize < dtype.itemsize
        if not widens and getattr(x, "dtype", None) != dtype:
            _check_tensors(input=x)  # before the cast reads it
            x = x.to(dtype)
        if half_to_float and not (widens and dtype == torch.float32):
            raise RuntimeError("half_to_float turns only float16 or bfloat16 into float32")
    return _run(name, (x,), (dim, dtype, scale))


def _describe_softmax(
    name: str, x: Tensor, dim: int, dtype: torch.dtype | None, scale: float = 1.0
) -> _Call:
    _check_tensors(input=x)
    _check_float("input's dtype", x.dtype)
    y_dtype = dtype or x.dtype
    _check_float("dtype", y_dtype)
    dim = _integer("dim", dim)  # aten gets it as given, so that a trace fits any rank
    axis = _axis(dim, x.dim())
    scale = _scale(scale)

    def make_launcher(planner: _Planner) -> _LauncherOrNone:
        return planner(x, axis, y_dtype, scale) if x.numel() and _fits_float32(scale) else None

    def compiled() -> Tensor:
        """aten's op, which Inductor can fuse with its neighbours."""
        if _BEFORE_TORCH_2_12:
            return _our_ops._fused_softmax(name, x, dim, dtype, scale)
        return _aten_softmax(name, x, dim, dtype, scale)

    return _Call(
        tensors=(x,),
        options=(axis, dtype, scale),
        shape=x.shape,
        dtype=y_dtype,
        make_launcher=make_launcher,
        aten=lambda: _aten_softmax(name, x, dim, dtype, scale),
        compiled=compiled,
    )


def _aten_softmax(
    name: str, x: Tensor, dim: int, dtype: torch.dtype | None, scale: float
) -> Tensor:
    function = torch.softmax if name == "softmax" else torch.log_softmax
    if scale == 1:
        y = function(x, dim, dtype)
    else:
        y = function(_scaled(x.to(dtype or x.dtype), dim, scale), dim).to(dtype or x.dtype)
    # Inductor rewrites matmul, softmax, matmul as fused attention, but it misreads many forms and
    # is then silently wrong. These two views cost nothing, and are in none of its patterns.
    may_be_traced = torch.compiler.is_compiling() or _in_dispatch_mode()
    if name == "softmax" and may_be_traced and not y.is_nested:
        y = y.unsqueeze(0).squeeze(0)
    return y.contiguous()


def _fused_softmax(
    name: str, x: Tensor, dim: int, dtype: torch.dtype | None, scale: float = 1.0
) -> Tensor:
    """aten's op, unless Inductor would raise on it. Before torch 2.12 it does if x's dynamic size
    has a sum inside a product, such as batch * (length - 1) for logits[:, :-1]. The kernel then
    serves. This is an op of ours because Dynamo shows a size's formula to no Python function."""
    # Compile caches know an op only by its name, and would bring back another version's graph.
    if torch.__version__ >= "2.7":  # which brought that setting
        tag = f"gemskit {__version__}"
        if tag not in torch.compiler.config.cache_key_tag:
            torch.compiler.config.cache_key_tag += tag

    numel = x.numel()
    if _BEFORE_TORCH_2_12 and isinstance(numel, torch.SymInt):
        if numel.node.expr != numel.node.expr.expand():
            return _run_registered(name, (x,), (dim, dtype, scale))
    return _aten_softmax(name, x, dim, dtype, scale)


def _save_softmax(ctx: _Context, y: Tensor, x: Tensor) -> None:
    ctx.save_for_backward(y)
    ctx.x_dtype = x.dtype


def _softmax_gradient(ctx: _Context, dy: Tensor) -> _Gradients:
    (y,) = ctx.saved_tensors
    axis, _, scale = ctx.node.options
    return (ctx.node.call_op("softmax_backward", (dy, y), (axis, ctx.x_dtype, scale)),)


def _log_softmax_gradient(ctx: _Context, dy: Tensor) -> _Gradients:
    (y,) = ctx.saved_tensors
    axis, _, scale = ctx.node.options
    return (ctx.node.call_op("log_softmax_backward", (dy, y), (axis, ctx.x_dtype, scale)),)


def _describe_softmax_backward(
    aten_op: Callable[..., Tensor],
    dy: Tensor,
    y: Tensor,
    dim: int,
    dtype: torch.dtype | None,
    scale: float = 1.0,
) -> _Call:
    _check_tensors(output=y, grad_output=dy)
    dx_dtype = y.dtype if dtype is None else dtype
    _check_float("input_dtype", dx_dtype)
    _check_float("output's dtype", y.dtype)
    if dy.shape != y.shape:
        raise RuntimeError(f"grad_output has shape {dy.shape}, not {y.shape}")
    dim = _integer("dim", dim)
    axis = _axis(dim, y.dim())
    scale = _scale(scale)

    def make_launcher(planner: _Planner) -> _LauncherOrNone:
        return planner(dy, y, axis, dx_dtype, scale) if y.numel() and _fits_float32(scale) else None

    def aten() -> Tensor:
        wide = torch.promote_types(y.dtype, dx_dtype)  # aten's op takes only one dtype
        if scale == 1:
            return aten_op(dy.to(wide), y.to(wide), dim, wide).to(dx_dtype).contiguous()
        wide = torch.promote_types(wide, torch.float32 if _fits_float32(scale) else torch.float64)
        return (aten_op(dy.to(wide), y.to(wide), dim, wide) * scale).to(dx_dtype).contiguous()

    return _Call(
        tensors=(dy, y),
        options=(axis, dx_dtype, scale),
        shape=y.shape,
        dtype=dx_dtype,
        make_launcher=make_launcher,
        aten=aten,
        compiled=aten,
    )


def _save_softmax_backward(ctx: _Context, dx: Tensor, dy: Tensor, y: Tensor) -> None:
    _, y_needs_gradient = ctx.needs_input_grad[:2]
    ctx.save_for_backward(dy if y_needs_gradient else None, y)


def _softmax_backward_gradient(ctx: _Context, grad: Tensor) -> _Gradients:
    """A second derivative: the gradient of y * (dy - sum(dy * y)) * scale."""
    dy, y = ctx.saved_tensors
    axis, _, scale = ctx.node.options
    of_dy = of_y = None
    if ctx.needs_input_grad[0]:  # the same formula, with `grad` for dy
        of_dy = ctx.node.call_op("softmax_backward", (grad.to(y.dtype), y), (axis, y.dtype, scale))
    if ctx.needs_input_grad[1]:
        grad, dy, y = _widen(grad) * scale, _widen(dy), _widen(y)
        of_y = grad * (dy - (dy * y).sum(axis, True)) - dy * (grad * y).sum(axis, True)
    return of_dy, of_y


def _log_softmax_backward_gradient(ctx: _Context, grad: Tensor) -> _Gradients:
    """A second derivative: the gradient of (dy - exp(y) * sum(dy)) * scale."""
    dy, y = ctx.saved_tensors
    axis, _, scale = ctx.node.options
    grad = _widen(grad) * scale
    weighted = grad * _widen(y).exp()
    of_dy = of_y = None
    if ctx.needs_input_grad[0]:
        of_dy = grad - weighted.sum(axis, True)
    if ctx.needs_input_grad[1]:
        of_y = -weighted * _widen(dy).sum(axis, True)
    return of_dy, of_y


_define(
    "softmax(Tensor input, int dim, ScalarType? dtype, float scale=1.0) -> Tensor",
    tensors=1,
    describe=functools.partial(_describe_softmax, "softmax"),
    save=_save_softmax,
    gradient=_softmax_gradient,
)
_define(
    "softmax_backward(Tensor grad, Tensor y, int dim, ScalarType dtype, float scale=1.0) -> Tensor",
    tensors=2,
    describe=functools.partial(_describe_softmax_backward, torch._softmax_backward_data),
    save=_save_softmax_backward,
    gradient=_softmax_backward_gradient,
)
_define(
    "log_softmax(Tensor input, int dim, ScalarType? dtype, float scale=1.0) -> Tensor",
    tensors=1,
    describe=functools.partial(_describe_softmax, "log_softmax"),
    save=_save_softmax,
    gradient=_log_softmax_gradient,
)
_define(
    "log_softmax_backward(Tensor grad, Tensor y, int dim, ScalarType dtype, float scale=1.0) "
    "-> Tensor",
    tensors=2,
    describe=functools.partial(_describe_softmax_backward, torch._log_softmax_backward_data),
    save=_save_softmax_backward,
    gradient=_log_softmax_backward_gradient,
)
# Exported programs name this one too, so it stays defined on every torch.
_library.define(
    "_fused_softmax(str name, Tensor input, int dim, ScalarType? dtype, float scale=1.0) -> Tensor"
)
_library.impl("_fused_softmax", _fused_softmax, "CompositeImplicitAutograd")

# ---- What the other ops share --------------------------------------------------------------------
#
# For addmv, upsampling, slices, windows and the switch. A copy with none of them can delete this.
#
# A compiler's sizes may be symbols, and comparing one makes it recompile when the answer changes.
# So nothing checks for overflow while compiling.

_aten = torch.ops.aten


def _float_sized(name: str, value: object) -> Any:
    """addmv's scalars, and upsampling's."""
    number = _number(name, value)
    if isinstance(number, int) and not _in_dynamo() and abs(number) > sys.float_info.max:
        raise RuntimeError(f"{name} is too large for a float")
    return number


def _sizes(name: str, values: object) -> tuple[int, ...]:
    """A shape that is given as an option: for upsampling, slices and windows."""
    if not isinstance(values, _SHAPES):
        raise TypeError(f"{name} must be a list or tuple of integers, not {values!r}")
    sizes = tuple([_integer(name, value) for value in values])
    for size in sizes:
        if size < 0 or (not torch.compiler.is_compiling() and size >= 2**63):
            raise RuntimeError(f"{name} must lie between 0 and 2**63 - 1, but is {sizes}")
    return sizes


def _step(given: object, length: int) -> int:
    """A slice's, or from one window to the next."""
    step = _integer("step", given)
    if step < 1:
        raise ValueError(f"step cannot be {step}")
    return length + 1 if step > length else step  # picks the same elements, and cannot overflow


def _broadcast(name: str, x: Tensor, shape: Sequence[int]) -> Tensor:
    """x, expanded. Autograd sums such a tensor's gradient back down."""
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    if x.dim() > len(shape) or any(size != wanted and size != 1 for size, wanted in pairs):
        raise RuntimeError(
            f"{name} has shape {list(x.shape)}, which does not broadcast to {list(shape)}"
        )
    return x.expand(shape)


def _broadcasting(launch: _LauncherOrNone, given: Tensor, expanded: Tensor) -> _LauncherOrNone:
    """Let a launcher that was planned for an `expanded` first tensor take it as it is `given`."""
    shape = expanded.shape
    if launch is None or given.shape == shape:
        return launch
    return lambda out, first, *others: launch(out, first.expand(size=shape), *others)


def _save_nothing(ctx: _Context, result: Tensor, grad: Tensor) -> None:
    """For an op whose gradient needs only its options."""


@torch.fx.wrap
def _run_into(out: Tensor | None, name: str, tensors: _Tensors, options: _Options) -> Tensor:
    """`_run` with addmv's or a slice's out=: straight into it if it fits, else by a temporary."""
    if out is None:
        return _run(name, tensors, options)
    if _route((*tensors, out)) == "kernel":
        plan = _plan(name, tensors, options)
        if plan is not None and _fits(out, name, tensors, plan):
            torch.autograd.graph.increment_version(out)  # as aten does, for autograd's sake
            plan.launch(out, *tensors)
            return out
    return _quietly(_assign, out, _run(name, tensors, options))


def _fits(out: Tensor, name: str, tensors: _Tensors, plan: _Plan) -> bool:
    """Whether a kernel can write straight into `out`. The switch asks too."""
    if out.shape != plan.shape or out.dtype != plan.dtype or out.device != tensors[0].device:
        return False
    if name == "addmv" and out is tensors[0]:  # its kernels may overwrite their bias
        tensors = tensors[1:]
    target = out.untyped_storage()
    for x in tensors:
        source = x.untyped_storage()
        if -source.nbytes() < source.data_ptr() - target.data_ptr() < target.nbytes():
            return False  # the storages overlap
    writable = torch.is_inference_mode_enabled() or not out.is_inference()
    return writable and out.is_contiguous() and not _cut_short(out)


def _assign(out: Tensor, result: Tensor) -> Tensor:
    """Copy `result` into `out`, which is resized only if it is empty."""
    _check_tensors(result=result, out=out)
    if result.requires_grad or (out.requires_grad and torch.is_grad_enabled()):
        raise RuntimeError("out= has no gradient, but an argument requires one")
    # aten would write first, and raise afterwards.
    if not _in_dynamo() and out.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError("out is an inference tensor, and cannot change outside inference mode")
    if out.shape != result.shape:
        if out.numel():
            raise RuntimeError(f"out has shape {out.shape}, not {result.shape}")
        if _in_jit_trace():  # which would not record a resize_
            return torch.cat([result], out=out)
        out.resize_(result.shape)
    return out.copy_(result)  # which refuses an expanded `out`


# ---- addmv ---------------------------------------------------------------------------------------
#
# Planner: addmv(bias, mat, vec, beta, alpha). alpha is not 0; if beta is, bias stays unread. `out`
# may be bias itself.

__all__ += ["addmv", "addmv_out"]


@torch.fx.wrap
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
    if out is None and torch.is_autocast_enabled():
        dtype = torch.get_autocast_dtype("cuda")
        input, mat, vec = [x.to(dtype) if _autocasts(x) else x for x in (input, mat, vec)]
    return _run_into(out, "addmv", (input, mat, vec), (beta, alpha))


addmv_out = addmv  # its name in FlagGems, the library of Triton ops whose signatures these follow


def _describe_addmv(input: Tensor, mat: Tensor, vec: Tensor, beta: Any, alpha: Any) -> _Call:
    _check_tensors(input=input, mat=mat, vec=vec)
    if mat.dim() != 2 or vec.shape != mat.shape[1:]:
        raise RuntimeError(f"mat and vec do not multiply: {mat.shape} @ {vec.shape}")
    beta = _addmv_scalar("beta", beta, mat.dtype)
    alpha = _addmv_scalar("alpha", alpha, mat.dtype)
    bias = _broadcast("input", input, [mat.size(0)])  # or aten gives an empty mat input's shape

    def make_launcher(planner: _Planner) -> _LauncherOrNone:
        if not mat.is_floating_point():
            return None
        if alpha == 0 or mat.numel() == 0:
            return _broadcasting(functools.partial(_scale_bias, beta), input, bias)
        return _broadcasting(planner(bias, mat, vec, beta, alpha), input, bias)

    def aten() -> Tensor:
        # For some dtypes aten reads mat even if alpha is 0, so it then gets no columns.
        cols: Any = vec.size(0)
        if isinstance(alpha, Tensor):  # under jit.trace, where it may be a size that changes
            cols = cols * (alpha != 0)
        elif alpha == 0:
            cols = 0
        return torch.addmv(bias, mat[:, :cols], vec[:cols], beta=beta, alpha=alpha).contiguous()

    return _Call(
        tensors=(bias, mat, vec),
        options=(beta, alpha),
        shape=bias.shape,
        dtype=mat.dtype,
        make_launcher=make_launcher,
        aten=aten,
        compiled=lambda: _run_registered("addmv", (bias, mat, vec), (beta, alpha)),
    )


def _addmv_scalar(name: str, value: object, dtype: torch.dtype) -> Any:
    number = _float_sized(name, value)
    if isinstance(number, complex) and not dtype.is_complex:
        raise RuntimeError(f"{name} must be real for {dtype}, but is {number}")
    if dtype.is_floating_point or dtype.is_complex:
        return number * 1.0  # unlike float(), this leaves a symbol symbolic
    if not torch.compiler.is_compiling() and not -(2**63) <= number < 2**63:
        raise RuntimeError(f"{name} would overflow {dtype}: {number}")
    return number


def _scale_bias(beta: float, out: Tensor, bias: Tensor, mat: Tensor, vec: Tensor) -> None:
    """The launcher of an addmv that has nothing to multiply."""
    if beta == 0:
        out.zero_()
    else:
        torch.mul(bias, beta, out=out)


def _save_addmv(ctx: _Context, y: Tensor, bias: Tensor, mat: Tensor, vec: Tensor) -> None:
    _, mat_needs_gradient, vec_needs_gradient = ctx.needs_input_grad[:3]
    ctx.save_for_backward(mat if vec_needs_gradient else None, vec if mat_needs_gradient else None)


def _addmv_gradient(ctx: _Context, grad: Tensor) -> _Gradients:
    mat, vec = ctx.saved_tensors
    beta, alpha = ctx.node.options
    of_bias = of_mat = of_vec = None
    if ctx.needs_input_grad[0]:
        of_bias = grad * beta
    if ctx.needs_input_grad[1]:
        if alpha == 0:
            of_mat = grad.new_zeros(grad.size(0), vec.size(0))
        elif alpha == 1:
            of_mat = torch.outer(grad, vec)
        else:  # scaled last, as in aten, so that a half type overflows only where it does there
            of_mat = torch.outer(grad, vec) * alpha
    if ctx.needs_input_grad[2]:
        unread_bias = mat.new_empty(mat.size(1))
        of_vec = ctx.node.call_op("addmv", (unread_bias, mat.t(), grad), (0, alpha))
    return of_bias, of_mat, of_vec


_define(
    "addmv(Tensor input, Tensor mat, Tensor vec, Scalar beta, Scalar alpha) -> Tensor",
    tensors=3,
    describe=_describe_addmv,
    save=_save_addmv,
    gradient=_addmv_gradient,
)

# ---- upsample_nearest1d --------------------------------------------------------------------------
#
# Planners: upsample_nearest1d(x, outputs, ratio), upsample_nearest1d_backward(dy, inputs, ratio).
# `inputs` and `outputs` are lengths, and output o reads min(int(float32(o) * ratio), inputs - 1).
# Each op is the other's gradient.

__all__ += ["upsample_nearest1d", "upsample_nearest1d_backward"]


@torch.fx.wrap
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


def _describe_upsample(x: Tensor, output_size: Any, given_scales: object = None) -> _Call:
    _check_tensors(input=x)
    if x.dim() != 3 or x.size(1) == 0:
        raise RuntimeError(f"input must be (batch, channels > 0, length), but is {x.shape}")
    batch, channels, inputs = x.shape
    outputs, scales = _stretch(inputs, output_size, given_scales)
    options = ([outputs], scales)

    def make_launcher(planner: _Planner) -> _LauncherOrNone:
        if x.numel() and (x.is_floating_point() or x.dtype == torch.uint8):  # the dtypes of aten's
            return planner(x, outputs, _ratio(inputs, outputs, scales))
        return None

    def aten() -> Tensor:
        if output_size is None:
            return torch.nn.functional.interpolate(x, scale_factor=scales).contiguous()
        if not _in_jit_trace():
            return _aten.upsample_nearest1d(x, [outputs], scales).contiguous()
        # Under jit.trace a size is a tensor, which torch.ops would freeze.
        size = output_size[0] if isinstance(output_size, _SHAPES) else output_size
        if scales is None:
            return torch.nn.functional.interpolate(x, size).contiguous()
        sources = (torch.arange(size) * (1 / scales)).clamp(max=inputs - 1)
        return x[..., sources.long()].contiguous()  # interpolate would not take both

    return _Call(
        tensors=(x,),
        options=options,
        shape=(batch, channels, outputs),
        dtype=x.dtype,
        make_launcher=make_launcher,
        aten=aten,
        compiled=lambda: _run_registered("upsample_nearest1d", (x,), options),
    )


def _describe_upsample_backward(
    dy: Tensor, output_size: object, input_size: object, given_scales: object = None
) -> _Call:
    _check_tensors(grad_output=dy)
    sizes = _sizes("input_size", input_size)
    if len(sizes) != 3:
        raise RuntimeError(f"input_size must be (batch, channels, length), but is {sizes}")
    batch, channels, inputs = sizes
    outputs, scales = _stretch(inputs, output_size, given_scales)
    if dy.shape != (batch, channels, outputs):
        raise RuntimeError(f"grad_output has shape {dy.shape}, not {(batch, channels, outputs)}")
    options = ([outputs], sizes, scales)

    def make_launcher(planner: _Planner) -> _LauncherOrNone:
        if dy.numel() and dy.is_floating_point():
            return planner(dy, inputs, _ratio(inputs, outputs, scales))
        return None

    return _Call(
        tensors=(dy,),
        options=options,
        shape=sizes,
        dtype=dy.dtype,
        make_launcher=make_launcher,
        aten=lambda: _aten.upsample_nearest1d_backward(dy, *options).contiguous(),
        compiled=lambda: _run_registered("upsample_nearest1d_backward", (dy,), options),
    )


def _stretch(inputs: int, output_size: object, given_scales: object) -> tuple[int, float | None]:
    """The number of outputs, and `scales` if it is positive."""
    scales = None if given_scales is None else float(_float_sized("scales", given_scales))
    if output_size is None:
        if scales is None or not 0 < scales < 2.0**63:
            raise RuntimeError(f"without output_size, scales must be positive and finite: {scales}")
        output_size = torch.sym_int(inputs * scales)
    if not isinstance(output_size, _SHAPES):
        output_size = [output_size]
    sizes = _sizes("output_size", output_size)
    if len(sizes) != 1 or sizes[0] < 1 or inputs < 1:
        raise RuntimeError(f"input and output_size need one positive length: {inputs} and {sizes}")
    if scales is not None and scales > 0:
        return sizes[0], min(max(scales, 2.0**-32), 2.0**63)  # or aten's indices would overflow
    return sizes[0], None


def _ratio(inputs: int, outputs: int, scales: float | None) -> float:
    """Inputs per output, rounded as aten rounds it."""
    if scales is None:
        return _float32(_float32(inputs) / _float32(outputs))
    # The bounds change no output's source, and keep a kernel's indices from overflowing.
    return _float32(min(max(1 / scales, 0.5 / outputs), 2.0 * inputs))


def _float32(number: float) -> float:
    return ctypes.c_float(number).value


def _save_upsample(ctx: _Context, y: Tensor, x: Tensor) -> None:
    ctx.x_shape = x.shape


def _upsample_gradient(ctx: _Context, dy: Tensor) -> _Gradients:
    output_size, scales = ctx.node.options
    return (
        ctx.node.call_op("upsample_nearest1d_backward", (dy,), (output_size, ctx.x_shape, scales)),
    )


def _upsample_backward_gradient(ctx: _Context, grad: Tensor) -> _Gradients:
    output_size, _, scales = ctx.node.options
    return (ctx.node.call_op("upsample_nearest1d", (grad,), (output_size, scales)),)


_define(
    "upsample_nearest1d(Tensor input, SymInt[] output_size, float? scales) -> Tensor",
    tensors=1,
    describe=_describe_upsample,
    save=_save_upsample,
    gradient=_upsample_gradient,
)
_define(
    "upsample_nearest1d_backward(Tensor grad, SymInt[] output_size, SymInt[] input_size, "
    "float? scales) -> Tensor",
    tensors=1,
    describe=_describe_upsample_backward,
    save=_save_nothing,
    gradient=_upsample_backward_gradient,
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


@torch.fx.wrap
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
    tensors = (grad_output,)
    step = 1 if step is None else _integer("step", step)
    if step >= 0:
        return _run_into(out, "slice_backward", tensors, (input_sizes, dim, start, end, step))
    # A negative step is a positive one in the mirror image of the result.
    start = None if start is None else -1 - _integer("start", start)
    end = None if end is None else -1 - _integer("end", end)
    result = _run("slice_backward", tensors, (input_sizes, dim, start, end, -step)).flip(dim)
    return result if out is None else _assign(out, result)


def _describe_slice_backward(
    given: Tensor, input_sizes: object, dim: int, start: int | None, end: int | None, step: int
) -> _Call:
    _check_tensors(grad_output=given)
    sizes = _sizes("input_sizes", input_sizes)
    if not sizes:
        raise IndexError(f"dim is {dim}, but input_sizes is empty: a 0-d tensor has no slices")
    axis = _axis(dim, len(sizes))
    length = sizes[axis]
    start = 0 if start is None else _bound("start", start, length)
    end = length if end is None else _bound("end", end, length)
    step = _step(step, length)
    count = max(end - start + step - 1, 0) // step
    dy = _broadcast("grad_output", given, [*sizes[:axis], count, *sizes[axis + 1 :]])
    options = (sizes, axis, start, end, step)

    def make_launcher(planner: _Planner) -> _LauncherOrNone:
        if dy.numel():
            return _broadcasting(planner(dy, axis, length, start, step), given, dy)
        return None

    def aten() -> Tensor:
        return _aten.slice_backward(dy, *options).contiguous()

    return _Call(
        tensors=(dy,),
        options=options,
        shape=sizes,
        dtype=dy.dtype,
        make_launcher=make_launcher,
        aten=aten,
        compiled=aten,  # which Inductor can fuse with its neighbours
    )


def _bound(name: str, given: object, length: int) -> int:
    """A slice's start or end, wrapped once and then clamped, as Python does."""
    bound = _integer(name, given)
    return max(bound + length, 0) if bound < 0 else min(bound, length)


def _slice_backward_gradient(ctx: _Context, grad: Tensor) -> _Gradients:
    _, axis, start, end, step = ctx.node.options
    return (_aten.slice(grad, axis, start, end, step),)


_define(
    "slice_backward(Tensor grad, SymInt[] sizes, int dim, SymInt start, SymInt end, SymInt step) "
    "-> Tensor",
    tensors=1,
    describe=_describe_slice_backward,
    save=_save_nothing,
    gradient=_slice_backward_gradient,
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
    That is an overlap-add.

    Unlike aten, it refuses a `grad_in` that does not broadcast to the windows' shape, and a kernel
    sums half types in float32.
    """
    return _run("unfold_backward", (grad_in,), (input_sizes, dim, size, step))


def _describe_unfold_backward(
    given: Tensor, input_sizes: object, dim: int, size: int, step: int
) -> _Call:
    _check_tensors(grad_in=given)
    sizes = _sizes("input_sizes", input_sizes)
    axis = _axis(dim, len(sizes))
    size = _integer("size", size)
    length = sizes[axis] if sizes else 1
    step = _step(step, length)
    if not 0 <= size <= length:
        raise RuntimeError(f"size must lie between 0 and the length {length}, but is {size}")
    windows = (length - size) // step + 1
    shape = [*sizes[:axis], windows, *sizes[axis + 1 :], size] if sizes else [size]
    dy = _broadcast("grad_in", given, shape)
    options = (sizes, axis, size, step)

    def make_launcher(planner: _Planner) -> _LauncherOrNone:
        if dy.numel() and dy.is_floating_point():
            return _broadcasting(planner(dy, axis, length, step), given, dy)
        return None

    def compiled() -> Tensor:
        """Inductor would add aten's windows atomically, in any order. So it gets a sum of shifted
        pieces instead, if they are few enough to unroll."""
        if dy.dtype in _UP_TO_FLOAT32 and sizes and 0 < size <= 8 * step:
            # operator.index turns a symbol into a constant. Inductor is lost without these two.
            return _overlap_add(dy, axis, length, operator.index(size), operator.index(step))
        return _run_registered("unfold_backward", (dy,), options)

    return _Call(
        tensors=(dy,),
        options=options,
        shape=sizes,
        dtype=dy.dtype,
        make_launcher=make_launcher,
        aten=lambda: _aten.unfold_backward(dy, *options).contiguous(),
        compiled=compiled,
    )


def _overlap_add(dy: Tensor, axis: int, length: int, size: int, step: int) -> Tensor:
    """Cut each window into pieces of `step`. Piece i of window w lands on hop w + i of the result.
    Only the last pad depends on the length, since dynamic pads are slow to compile."""
    pad = torch.nn.functional.pad
    windows = pad(dy.float().movedim(axis, -2), (0, -size % step))
    pieces = windows.split(step, -1)
    shifted = [pad(piece, (0, 0, i, len(pieces) - 1 - i)) for i, piece in enumerate(pieces)]
    total = functools.reduce(torch.add, shifted).flatten(-2)  # sum() would lose a -0.0
    dx = pad(total, (0, length - total.size(-1)))
    return dx.movedim(-1, axis).to(dy.dtype).contiguous()


def _unfold_backward_gradient(ctx: _Context, grad: Tensor) -> _Gradients:
    _, axis, size, step = ctx.node.options
    return (grad.unfold(axis, size, step),)


_define(
    "unfold_backward(Tensor grad, SymInt[] sizes, int dim, SymInt size, SymInt step) -> Tensor",
    tensors=1,
    describe=_describe_unfold_backward,
    save=_save_nothing,
    gradient=_unfold_backward_gradient,
)

# ---- The switch ----------------------------------------------------------------------------------
#
# torch's functions end in a few of aten's overloads: F.cross_entropy calls _log_softmax, for one.
# An override is a Python function that stands in torch's dispatcher in place of the device's own
# kernel for one of them. It lies below autocast and autograd, so aten's own gradients apply, and
# call the backward overloads.
#
# An op is on while `enable` or an open block wants it. Its overrides are registered the first time,
# and then stay: removing one kills the process if another thread is inside it. They pass a call on
# to the kernel beneath if their op is off, or if the call has no plan.

__all__ += ["disable", "enable", "use_gems"]

_Names: TypeAlias = Iterable[str] | None  # one name alone will do too


def enable(ops: _Names = None, *, include: _Names = None, exclude: _Names = None) -> None:
    """Send torch's own calls of `ops` (by default all), less `exclude`, to the kernels.

    Ops are named as their functions, less log_prob and the _out forms. A backward is its own op.
    It holds in every thread, and a call that the kernels do not take still reaches aten. It never
    turns off an op that is on. `include` is FlagGems' word for `ops`, and as there it overrides
    `exclude`. Needs torch 2.9.
    """
    _switch.enable(_select(ops, include, exclude))


def disable() -> None:
    """Give every op back to aten, even inside an open use_gems block.

    If no other thread is alive it also removes the overrides, which cost a call microseconds.
    """
    _switch.disable()


def use_gems(ops: _Names = None, *, include: _Names = None, exclude: _Names = None) -> "_Block":
    """`enable` for a `with` block or a decorated function.

    The block gets a Counter, by op, of torch's own calls that kernels serve while it is open. An op
    stays on while another block or `enable` still wants it.
    """
    return _Block(_select(ops, include, exclude))


def _select(ops: _Names, include: _Names, exclude: _Names) -> frozenset[str]:
    if ops is not None and include is not None:
        raise TypeError("include is another word for ops: give only one")
    known = [name for name in _OPS if name in _IN_ATEN]
    excluded = _among(known, [] if exclude is None else exclude)  # checked even beside `include`
    if include is not None:
        return _among(known, include)
    return _among(known, known if ops is None else ops) - excluded


def _among(known: Sequence[str], given: Iterable[str]) -> frozenset[str]:
    names = {given} if isinstance(given, str) else set(given)
    unknown = names - set(known)
    if unknown:
        raise ValueError(f"unknown ops {unknown}; the names are {', '.join(known)}")
    return frozenset(names)


@dataclasses.dataclass(frozen=True)
class _Block:
    """Some ops, which are on while it is open. Threads may share it, and it may be pickled."""

    ops: frozenset[str]

    @_uncompiled
    def __enter__(self) -> collections.Counter[str]:
        return _switch.open(self)

    @_uncompiled
    def __exit__(self, *exception: object) -> None:
        _switch.close(self)

    def __call__(self, function: _Function) -> _Function:
        """Decorate a function. A generator has the ops on only while it runs, not at a yield."""

        def plain(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            steps = function(*args, **kwargs)
            resume, value = steps.send, None
            while True:
                try:
                    with self:
                        item = resume(value)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, value = steps.send, (yield item)
                except BaseException as error:  # from the caller's throw() or close()
                    resume, value = steps.throw, error

        async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
            steps = function(*args, **kwargs)
            resume, value = steps.asend, None
            while True:
                try:
                    with self:
                        item = await resume(value)
                except StopAsyncIteration:
                    return
                try:
                    resume, value = steps.asend, (yield item)
                except BaseException as error:
                    resume, value = steps.athrow, error

        wrapper: Callable[..., Any] = plain
        if inspect.iscoroutinefunction(function):
            wrapper = coroutine
        elif inspect.isgeneratorfunction(function):
            wrapper = generator
        elif inspect.isasyncgenfunction(function):
            wrapper = async_generator
        return cast(_Function, functools.wraps(function)(wrapper))


@dataclasses.dataclass(eq=False)
class _Visit:
    """One thread's stay in a block."""

    block: _Block
    thread: int
    ops: frozenset[str]  # the block's, until `disable`
    served: collections.Counter[str]


class _Switch:
    """Who wants which ops, and the overrides that are registered."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.enabled: frozenset[str] = frozenset()  # by `enable`
        self.visits: list[_Visit] = []
        self.on: frozenset[str] = frozenset()  # what any of those wants
        self.overrides: dict[tuple[str, str], torch.library.Library] = {}  # by overload and key

    @_uncompiled
    def enable(self, ops: frozenset[str]) -> None:
        with self.lock:
            self.register(ops)
            self.enabled |= ops
            self.update()

    @_uncompiled
    def disable(self) -> None:
        with self.lock:
            self.enabled = frozenset()
            for visit in self.visits:
                visit.ops = frozenset()
            self.update()
            # Unlike threading.enumerate, this also sees the threads that Qt or C++ code started.
            if len(sys._current_frames()) == 1:
                self.overrides.clear()

    def open(self, block: _Block) -> collections.Counter[str]:
        with self.lock:
            self.register(block.ops)
            visit = _Visit(block, threading.get_ident(), block.ops, collections.Counter())
            self.visits.append(visit)
            self.update()
        return visit.served

    def close(self, block: _Block) -> None:
        with self.lock:
            visits = [visit for visit in self.visits if visit.block is block]
            own = [visit for visit in visits if visit.thread == threading.get_ident()]
            if own:
                self.visits.remove(own[-1])
            elif visits:  # a generator may leave a block in another thread than it entered it in
                self.visits.remove(visits[-1])
            self.update()

    def update(self) -> None:
        self.on = self.enabled.union(*[visit.ops for visit in self.visits])

    def count(self, name: str) -> None:
        with self.lock:
            for visit in self.visits:
                visit.served[name] += 1

    def register(self, ops: Iterable[str]) -> None:
        """Add the overrides that these ops still lack."""
        if not hasattr(torch.library, "get_kernel"):
            raise RuntimeError(f"the switch needs torch 2.9, not {torch.__version__}")
        for key in _dispatch_keys():
            for name in ops:
                for overload in _IN_ATEN[name].overloads:
                    if (overload, key) not in self.overrides:
                        self.overrides[overload, key] = _override(name, overload, key)

    def renew(self, name: str, overload: str, key: str) -> None:
        """Remove an override, and register it again on top of whatever is left."""
        with self.lock:
            self.overrides.pop((overload, key), None)
            self.overrides[overload, key] = _override(name, overload, key)


_switch = _Switch()


def _dispatch_keys() -> list[str]:
    """The dispatcher's names for the devices that a kernel file may serve."""
    # Not torch.cuda.is_available(), after which a forked child could use no GPU.
    keys = ["CUDA"] if torch.backends.cuda.is_built() else []
    try:
        if backend("cpu") != "aten":
            keys.append("CPU")
    except RuntimeError:  # GEMSKIT_BACKEND names a file that cannot serve the CPU
        if not torch.cuda.device_count():
            raise
    return keys


def _override(name: str, overload: str, key: str) -> torch.library.Library:
    """Register one override. It lasts as long as the Library that is returned."""
    in_aten = _IN_ATEN[name]
    count = in_aten.tensors
    in_place = overload.endswith("_")
    beneath = torch.library.get_kernel(f"aten::{overload}", key)

    def by_kernel(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """None if the call is left to aten."""
        tensors = args[:count]
        if has_torch_function(tensors):  # which would hear our checks
            return None
        try:
            plan = _plan(name, tensors, in_aten.options(args[count:], kwargs))
        except (IndexError, RuntimeError, ValueError):  # aten has its own error, or is lenient
            _choose(tensors[0].device)  # raises again if it was a forced backend that failed
            return None
        if plan is None or not in_aten.agrees(plan, tensors):
            return None
        out = args[0] if in_place else kwargs.get("out", kwargs.get("grad_input"))
        if out is not None and not _fits(out, name, tensors, plan):
            return None
        if in_aten.counts(plan, tensors):
            _switch.count(name)
        if out is None:
            return plan.run(tensors)
        plan.launch(out, *tensors)
        return out

    @_uncompiled
    def override(keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Tensor:
        if name in _switch.on:
            result = by_kernel(args, kwargs)
            if result is not None:
                return result
        try:
            return beneath.call_boxed(keys, *args, **kwargs)
        except RuntimeError as error:
            if "has been invalidated" not in str(error):  # torch gives no other sign of it
                raise
        # `beneath` was another library's override, now gone, and torch shows only the topmost.
        _keep_alive = torch.library.get_kernel(f"aten::{overload}", key)  # this one, as it runs
        _switch.renew(name, overload, key)
        return torch.library.get_kernel(f"aten::{overload}", key).call_boxed(keys, *args, **kwargs)

    library = torch.library.Library("aten", "IMPL")
    with _ignoring(UserWarning, "(?s).*Overriding a previously registered kernel"):
        library.impl(overload, override, key, with_keyset=True, allow_override=True)
    return library


@dataclasses.dataclass(frozen=True)
class _InAten:
    """What the switch must know of one of aten's ops."""

    overloads: Sequence[str]
    tensors: int = 1  # how many of its arguments, which come first, are tensors
    # aten's options, by position and by keyword -> ours.
    options: Callable[[_Options, dict[str, Any]], _Options] = lambda options, keywords: options
    # Whether aten reads a planned call as we do. If not, it gets the call.
    agrees: Callable[[_Plan, _Tensors], bool] = lambda plan, tensors: True
    # Whether the plan launches a kernel.
    counts: Callable[[_Plan, _Tensors], bool] = lambda plan, tensors: True


def _softmax_options(options: _Options, keywords: dict[str, Any]) -> _Options:
    dim, half_to_float = options
    return dim, torch.float32 if half_to_float else None


def _softmax_agrees(plan: _Plan, tensors: _Tensors) -> bool:
    """aten widens only float16, and only on CUDA."""
    (x,) = tensors
    widen_to = plan.options[1]
    return widen_to is None or (x.is_cuda and x.dtype == torch.float16)


def _softmax_backward_agrees(plan: _Plan, tensors: _Tensors) -> bool:
    """Likewise, it narrows only float32 to float16."""
    _, y = tensors
    if plan.dtype == y.dtype:
        return True
    return y.is_cuda and y.dtype == torch.float32 and plan.dtype == torch.float16


def _addmv_options(options: _Options, keywords: dict[str, Any]) -> _Options:
    return keywords.get("beta", 1), keywords.get("alpha", 1)


def _addmv_counts(plan: _Plan, tensors: _Tensors) -> bool:
    """With nothing to multiply no kernel runs. The call stays ours, since aten gets it wrong."""
    _, alpha = plan.options
    _, mat, _ = tensors
    return alpha != 0 and mat.numel() > 0


def _unfold_backward_agrees(plan: _Plan, tensors: _Tensors) -> bool:
    """aten's does not broadcast its gradient."""
    (grad,) = tensors
    sizes, axis, size, step = plan.options
    length = sizes[axis] if sizes else 1
    windows = (length - size) // step + 1
    elements = math.prod(sizes) // length * windows * size
    return grad.dim() == len(sizes) + 1 and grad.numel() == elements


_IN_ATEN = {  # a row for an op that was deleted is never read
    "softmax": _InAten(
        ["_softmax", "_softmax.out"], options=_softmax_options, agrees=_softmax_agrees
    ),
    "log_softmax": _InAten(
        ["_log_softmax", "_log_softmax.out"], options=_softmax_options, agrees=_softmax_agrees
    ),
    "softmax_backward": _InAten(
        ["_softmax_backward_data", "_softmax_backward_data.out"],
        tensors=2,
        agrees=_softmax_backward_agrees,
    ),
    "log_softmax_backward": _InAten(
        ["_log_softmax_backward_data", "_log_softmax_backward_data.out"],
        tensors=2,
        agrees=_softmax_backward_agrees,
    ),
    "addmv": _InAten(  # torch.mv ends in addmv_
        ["addmv", "addmv.out", "addmv_"], tensors=3, options=_addmv_options, counts=_addmv_counts
    ),
    "upsample_nearest1d": _InAten(["upsample_nearest1d", "upsample_nearest1d.out"]),
    "upsample_nearest1d_backward": _InAten(
        ["upsample_nearest1d_backward", "upsample_nearest1d_backward.grad_input"]
    ),
    # aten builds the out= forms of these two from them.
    "slice_backward": _InAten(["slice_backward"]),
    "unfold_backward": _InAten(["unfold_backward"], agrees=_unfold_backward_agrees),
}

# ---- The self-check ------------------------------------------------------------------------------

# Each op's arguments, from a matrix. A row for an op that was deleted is never read.
_EXAMPLES: dict[str, Callable[[Tensor], tuple[Any, ...]]] = {
    "log_prob": lambda x: (x, x.argmin(1), 1, -100, 0.7),
    "log_prob_backward": lambda x: _log_prob_backward_example(x, x.argmin(1), 1, -100, 0.7),
    "softmax": lambda x: (x, 1, None),
    "softmax_backward": lambda x: (x, x.softmax(1), 1, None),
    "log_softmax": lambda x: (x, 1, None),
    "log_softmax_backward": lambda x: (x, x.log_softmax(1), 1, None),
    "addmv": lambda x: (x[:, 0], x, x[0], 1, 1),
    "upsample_nearest1d": lambda x: (x[None], None, 1.5),
    "upsample_nearest1d_backward": lambda x: (x[None], x.size(1), x[None, :, ::4].shape),
    "slice_backward": lambda x: (x[:, ::2], x.shape, 1, 0, None, 2),
    "unfold_backward": lambda x: (x.unfold(1, 16, 8).clone(), x.shape, 1, 16, 8),
}


def _log_prob_backward_example(x: Tensor, index: Tensor, *options: object) -> tuple[Any, ...]:
    y, stats = _run_aten("log_prob", (x, index), options)
    return x, index, stats, y, *options


def _self_check() -> bool:
    """Report on this machine's device: each op that this file has, in each dtype, against aten."""
    gpu = torch.cuda.is_available()
    hardware = torch.cuda.get_device_name() if gpu else platform.machine()
    print(f"gemskit {__version__}, torch {torch.__version__}, {hardware}")
    if not gpu and not _has_spacemits_triton():  # no other CPU runs kernels
        os.environ.setdefault("TRITON_INTERPRET", "1")
    device = torch.device("cuda" if gpu else "cpu")
    name, file = _choose(device)
    if file is None:
        print("No kernel file serves this device, so aten does, and there is nothing to check.")
        return False
    triton = file.triton
    target = "interpreter" if _interpreted() else triton.runtime.driver.active.get_current_target()
    print(f"served by kernels_{name}.py, with Triton {triton.__version__}, target {target}")

    rows = 4 if _interpreted() else 4096  # too many for a cache, so worth timing
    dtypes = [dtype for dtype in (*_UP_TO_FLOAT32, torch.float64) if dtype in file.DTYPES]
    long_row = torch.randn(1, 17000)
    matrices = [torch.randn(rows, 2000).to(dtype) for dtype in dtypes] + [long_row]
    all_passed = True
    for op in _OPS:
        for x in matrices:
            try:
                passed, report = _check_op(op, x.to(device))
            except Exception as error:  # the other ops may still work
                passed, report = False, f"FAILED, raising {error!r}"
            print(f"{op:28} {x.dtype!s:15} {report}")
            all_passed = all_passed and passed
    print("passed" if all_passed else "FAILED")
    return all_passed


def _has_spacemits_triton() -> bool:
    """As on its chip, or on an x86 host that drives one. This looks at Triton's folders, because
    once Triton is imported it is too late to choose its interpreter."""
    triton = importlib.util.find_spec("triton")
    if triton is None or triton.origin is None:
        return False
    backends = os.path.join(os.path.dirname(triton.origin), "backends")
    return any(os.path.isdir(os.path.join(backends, key)) for key in _SPACEMIT_KEYS)


def _check_op(name: str, x: Tensor) -> tuple[bool, str]:
    """Compare a call with aten's in float64 on the CPU, and time both where kernels really run.
    Returns whether it passed, and a line of report."""
    op = _OPS[name]
    args = _EXAMPLES[name](x)
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    options = args[len(tensors) :]
    plan = _plan(name, tensors, options)
    if plan is None:
        return True, "not in the kernel file, so aten serves it"
    wide = [t.cpu().double() if t.is_floating_point() else t.cpu() for t in tensors]
    expected = _first(_run_aten(name, wide, options))
    error = (_first(plan.run(tensors)).cpu() - expected).abs().max() / expected.abs().max()
    passed = bool(error < 1e-5 + torch.finfo(x.dtype).eps)
    largest = max(tensors, key=Tensor.numel)
    report = f"{list(largest.shape)!s:18} error {error:.0e}  "
    report += "ok" if passed else "FAILED: MISMATCH"
    if not _interpreted():
        speed_up = _seconds(op.describe(*args).aten) / _seconds(lambda: plan.run(tensors))
        report += f"  {speed_up:.1f}x aten"
    return passed, report


def _first(result: _Result) -> Tensor:
    return result[0] if isinstance(result, tuple) else result


def _seconds(function: Callable[[], _Result]) -> float:
    """The quickest of a few runs of ten calls."""

    def ten_calls() -> None:
        results = [function() for _ in range(10)]
        _first(results[-1]).any().item()  # which waits for the device

    return min(timeit.repeat(ten_calls, number=1))


if __name__ == "__main__":
    sys.exit(0 if _self_check() else 1)
