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
    start: int = 0
    end: int = 0
    size: int = 0
    step: int = 1
    extra: bool = False  # reported, but left out of the means

    def inputs(self, device: str) -> tuple[Tensor, ...]:
        dtype, forward = getattr(torch, self.dtype), torch.empty(self.shape, device="meta")

        def random(shape: Sequence[int], layout: str = self.layout, dtype: Any = dtype) -> Tensor:
            return _laid_out(torch.randn(shape, dtype=dtype, device=device), layout)

        match self.op:
            case "softmax_backward":
                wide = torch.float32 if self.half_to_float else dtype
                return random(self.shape, dtype=wide), random(self.shape).softmax(self.dim, wide)
            case "addmv":
                bias, vec = (random([size], "contiguous") for size in self.shape)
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
            "upsample_nearest1d": ([self.output_size],),
            "upsample_nearest1d_backward": ([self.output_size], self.shape),
            "slice_backward": (self.shape, self.dim, self.start, self.end, self.step),
            "unfold_backward": (self.shape, self.dim, self.size, self.step),
        }[self.op]

    def bind(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        options = self.options()
        return lambda *tensors: function(*tensors, *options)

    def gemskit(self) -> Callable[..., Tensor]:
        return self.bind(getattr(gemskit, self.op))

    def aten(self) -> Callable[..., Tensor]:
        """Through torch's own bindings where it has them, which cost less host time."""
        dim, options = self.dim, self.options()
        if self.op == "softmax":
            wide = torch.float32 if self.half_to_float else None
            return lambda x: torch.softmax(x, dim, dtype=wide)
        if self.op == "softmax_backward" and self.half_to_float:
            return lambda g, y: torch._softmax_backward_data(g, y, dim, y.dtype).to(options[1])
        direct: dict[str, Callable[..., Tensor]] = {
            "softmax_backward": torch._softmax_backward_data,
            "addmv": torch.addmv,
            "upsample_nearest1d": torch._C._nn.upsample_nearest1d,  # type: ignore[attr-defined]
        }
        return self.bind(direct.get(self.op) or getattr(aten, self.op).default)

    def reference(self, *tensors: Tensor) -> Tensor:
        wide = [tensor.double() for tensor in tensors]
        if self.op == "upsample_nearest1d_backward":  # aten's is not always the transpose
            index = torch.arange(self.shape[2], dtype=torch.float32, device=wide[0].device)
            source = aten.upsample_nearest1d(index[None, None], [self.output_size]).long().flatten()
            return wide[0].new_zeros(self.shape).index_add_(2, source, wide[0])
        return dataclasses.replace(self, dtype="float64", half_to_float=False).aten()(*wide)


def _laid_out(tensor: Tensor, layout: str) -> Tensor:
    match layout:
        case "contiguous":
            return tensor
        case "transposed":
            return tensor.mT.contiguous().mT
        case "dim1_innermost":
            return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
        case "dims_1_2_swapped":
            return tensor.transpose(1, 2).contiguous().transpose(1, 2)
        case "drop_last_of_dim1":
            return tensor[:, :-1]
    raise ValueError(f"unknown layout {layout!r}")


def load() -> list[Workload]:
    lines = Path(__file__).with_name("workloads.jsonl").read_text().splitlines()
    return [Workload(**json.loads(line)) for line in lines]
