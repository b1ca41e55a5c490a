"""Steps under torch.compile, in which one op is aten's, gemskit's function, or its kernel."""

import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import gemskit
from benchmark import measure
from benchmark.measure import Row

_ours = torch.ops.gemskit
_ATEN = types.SimpleNamespace(
    softmax=torch.softmax,
    log_softmax=torch.log_softmax,
    addmv=torch.addmv,
    upsample_nearest1d=functional.interpolate,
    slice_backward=torch.ops.aten.slice_backward,
    unfold_backward=torch.ops.aten.unfold_backward,
)
_KERNELS = types.SimpleNamespace(
    softmax=lambda x, dim: _ours.softmax(x, dim, None),
    log_softmax=lambda x, dim, dtype=None: _ours.log_softmax(x, dim, dtype),
    addmv=lambda *tensors: _ours.addmv(*tensors, 1, 1),
    upsample_nearest1d=lambda x, size: _ours.upsample_nearest1d(x, [size], None),
    slice_backward=_ours.slice_backward,
    unfold_backward=_ours.unfold_backward,
)
WAYS: dict[str, tuple[Any, bool]] = {  # where the op comes from, and whether sizes are dynamic
    "aten": (_ATEN, False),
    "gemskit": (gemskit, False),
    "kernel": (_KERNELS, False),
    "aten, dynamic": (_ATEN, True),
    "gemskit, dynamic": (gemskit, True),
}


class Step(NamedTuple):
    function: Callable[..., Tensor]  # (ops, *inputs)
    shapes: list[tuple[int, ...]]
    backward: bool = False
    labels: tuple[tuple[int, ...], int] | None = None  # a last input: its shape, and its classes
    dtype: torch.dtype = torch.bfloat16


def _attention(ops: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return ops.softmax(q @ k.mT / 8.0, -1) @ v  # with an int, Inductor fails on aten's op


def _loss(ops: Any, hidden: Tensor, weights: Tensor, labels: Tensor) -> Tensor:
    return functional.nll_loss(ops.log_softmax((hidden @ weights).float(), -1), labels)


def _log_probabilities(ops: Any, logits: Tensor, labels: Tensor) -> Tensor:
    return ops.log_softmax(logits[:, :-1] / 0.7, -1, dtype=torch.float32).gather(-1, labels)


def _interleave(ops: Any, x: Tensor, skip: Tensor) -> Tensor:
    return (ops.slice_backward(x.relu(), skip.shape, 2, 0, skip.size(2), 2) + skip).tanh()


def _overlap_add(ops: Any, frames: Tensor, window: Tensor) -> Tensor:
    length = (frames.size(1) - 1) * 256 + 1024
    return ops.unfold_backward(frames * window, [frames.size(0), length], 1, 1024, 256).tanh()


def _upsample(ops: Any, x: Tensor, skip: Tensor) -> Tensor:
    return ops.upsample_nearest1d(x.relu(), 4 * x.size(2)) + skip


def _projection(ops: Any, bias: Tensor, mat: Tensor, vec: Tensor) -> Tensor:
    return ops.addmv(bias, mat, vec.relu()).relu()


STEPS = {
    "attention": Step(_attention, [(8, 12, 1024, 64)] * 3, backward=True),
    "loss": Step(_loss, [(4096, 768), (768, 50304)], True, ((4096,), 50304)),
    "log-probabilities": Step(_log_probabilities, [(4, 512, 128256)], True, ((4, 511, 1), 128256)),
    "interleave": Step(_interleave, [(32, 1024, 1024), (32, 1024, 2048)]),
    "overlap-add": Step(_overlap_add, [(64, 1000, 1024), (1024,)], dtype=torch.float32),
    "upsample": Step(_upsample, [(32, 512, 2048), (32, 512, 8192)], backward=True),
    "addmv": Step(_projection, [(14336,), (14336, 4096), (4096,)]),
    "softmax alone": Step(lambda ops, x: ops.softmax(x, -1), [(2048, 128256)]),
}


def warm_up(name: str, way: str) -> None:
    """Fill the compilers' caches, from another process, which could not send the step back."""
    _compiled(name, way)


def _compiled(name: str, way: str) -> Callable[[], list[Tensor]]:
    """Compile a step, and return it. It gives its result, and then any gradients."""
    step, (ops, dynamic) = STEPS[name], WAYS[way]
    torch.manual_seed(0)
    torch.compiler.reset()
    leaves = [
        torch.randn(shape, dtype=step.dtype, device="cuda", requires_grad=step.backward)
        for shape in step.shapes
    ]
    labels = [torch.randint(step.labels[1], step.labels[0], device="cuda")] if step.labels else []
    # Given aten's op on a slice of dynamic size, torch 2.11 fails in this analysis.
    sliced = dynamic and step.function is _log_probabilities and ops is _ATEN
    options: Any = {"triton.coalesce_tiling_analysis": False} if sliced else None
    function = torch.compile(step.function, dynamic=dynamic, fullgraph=True, options=options)
    grad = torch.randn_like(function(ops, *leaves, *labels))

    def run() -> list[Tensor]:
        result = function(ops, *leaves, *labels)
        gradients = torch.autograd.grad(result, leaves, grad) if step.backward else ()
        return [result.detach(), *gradients]

    run()
    return run


def compare(name: str) -> Row:
    """Microseconds of GPU time for each way, once its results have matched aten's."""
    row: Row = {"step": name}
    try:
        expected = _compiled(name, "aten")()
        for way in WAYS:
            run = _compiled(name, way)
            for result, wanted in zip(run(), expected, strict=True):
                if not (result - wanted).float().norm() < 0.05 * wanted.float().norm():
                    return row | {"failure": f"{way} differs from aten"}
            row[way] = round(min(measure.kernel_us(run, steps=10) for _ in range(2)))
    except Exception as cause:
        return row | {"failure": measure.failure(cause)}
    return row
