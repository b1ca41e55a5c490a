"""A workload: its inputs, and how gemskit, aten and a float64 reference each compute it."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import gemskit

aten = torch.ops.aten


@dataclasses.dataclass(frozen=True)
class Workload:
    """`shape` is the forward op's input, or addmv's matrix. `layout` is of the tensor it reads."""

    op: str
    name: str
    dtype: str
    shape: Sequence[int]
    layout: str = "contiguous"
    dim: int = -1
    half_to_float: bool = False
    output_size: int = 0
    scales: float | None = None
    start: int = 0
    end: int = 0
    size: int = 0
    step: int = 1
    group: str = "tuned"  # each group has means of its own
    extra: bool = False  # reported, but left out of the means

    def inputs(self, device: str) -> tuple[Tensor, ...]:
        dtype, forward = getattr(torch, self.dtype), torch.empty(self.shape, device="meta")

        def random(shape: Sequence[int], layout: str = self.layout, dtype: Any = dtype) -> Tensor:
            return _random(shape, layout, dtype, device)

        match self.op:
            case "softmax_backward" | "log_softmax_backward":
                wide = torch.float32 if self.half_to_float else dtype
                dy = random(self.shape, dtype=wide)
                return dy, _forward_result(random(dy.shape, "dense", wide), self.dim, self.op)
            case "addmv":
                bias, vec = (random([size], "dense") for size in self.shape)
                return bias, random(self.shape), vec
            case "upsample_nearest1d_backward":
                return (random([*self.shape[:2], self.output_size]),)
            case "slice_backward":
                forward = aten.slice(forward, self.dim, self.start, self.end, self.step)
            case "unfold_backward":
                forward = forward.unfold(self.dim, self.size, self.step)
        return (random(forward.shape),)

    def options(self) -> tuple:
        """The arguments after the tensors, which are the same for gemskit, aten and FlagGems."""
        return {
            "softmax": (self.dim, self.half_to_float),
            "softmax_backward": (self.dim, getattr(torch, self.dtype)),
            "addmv": (),
            "upsample_nearest1d": ([self.output_size], self.scales),
            "upsample_nearest1d_backward": ([self.output_size], self.shape, self.scales),
            "slice_backward": (self.shape, self.dim, self.start, self.end, self.step),
            "unfold_backward": (self.shape, self.dim, self.size, self.step),
        }[self.op.removeprefix("log_")]

    def fields(self) -> dict[str, Any]:
        """Those that are not at their default, as in a row of workloads.jsonl."""
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        return {field.name: value for field, value in values if value != field.default}

    def bind(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        options = self.options()
        return lambda *tensors: function(*tensors, *options)

    def gemskit(self) -> Callable[..., Tensor]:
        return self.bind(getattr(gemskit, self.op))

    def aten(self) -> Callable[..., Tensor]:
        """Through torch's own bindings where it has them, which cost less host time."""
        dim, options = self.dim, self.options()
        if self.op.endswith("softmax"):
            forward, wide = getattr(torch, self.op), torch.float32 if self.half_to_float else None
            return lambda x: forward(x, dim, dtype=wide)
        if self.op.endswith("softmax_backward"):
            backward = getattr(torch, f"_{self.op}_data")
            if self.half_to_float:
                return lambda dy, y: backward(dy, y, dim, y.dtype).to(options[1])
            return self.bind(backward)
        direct: dict[str, Callable[..., Tensor]] = {
            "addmv": torch.addmv,
            "upsample_nearest1d": torch._C._nn.upsample_nearest1d,  # type: ignore[attr-defined]
        }
        return self.bind(direct.get(self.op) or getattr(aten, self.op).default)

    def reference(self, *tensors: Tensor) -> Tensor:
        """In float64, and clear of the shapes on which aten takes a thousand times too long."""
        wide = [tensor.double() for tensor in tensors]
        if self.op.startswith("upsample"):
            import test_gemskit  # here, so that only checking a result needs pytest and hypothesis

            if self.op == "upsample_nearest1d_backward":
                return test_gemskit.upsample_backward_reference(*wide, *self.options())[0]
            sources = test_gemskit.sources(self.shape[2], *self.options(), wide[0].device)
            return wide[0][..., sources]
        exact = dataclasses.replace(self, dtype="float64", half_to_float=False)
        if "softmax" in self.op:
            rows = [tensor.movedim(self.dim, -1) for tensor in wide]
            return dataclasses.replace(exact, dim=-1).aten()(*rows).movedim(-1, self.dim)
        return exact.aten()(*wide)


def _random(shape: Sequence[int], layout: str, dtype: torch.dtype, device: str) -> Tensor:
    def dense(*sizes: int) -> Tensor:
        return torch.randn(sizes, dtype=dtype, device=device)

    match layout:
        case "contiguous" | "dense":
            return dense(*shape)
        case "transposed" | "swapped":
            return dense(*shape[:-2], shape[-1], shape[-2]).mT
        case "dim1_innermost" | "channels_last":
            return dense(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
        case "dims_1_2_swapped":
            return dense(shape[0], shape[2], shape[1], *shape[3:]).transpose(1, 2)
        case "cropped":
            return dense(*shape[:-1], shape[-1] + 1)[..., 1:]
        case "drop_last_of_dim1":  # here alone, `shape` is the size before the cut
            return dense(*shape)[:, :-1]
    raise ValueError(f"unknown layout {layout!r}")


def _forward_result(x: Tensor, dim: int, op: str) -> Tensor:
    """Softmax or its log, in place. aten's own can take a second on a long strided axis."""
    total = x.exp().sum(dim, keepdim=True, dtype=torch.promote_types(x.dtype, torch.float32))
    return x.sub_(total.log()) if op.startswith("log") else x.exp_().div_(total)


def load() -> list[Workload]:
    lines = Path(__file__).with_name("workloads.jsonl").read_text().splitlines()
    return [Workload(**json.loads(line)) for line in lines]
