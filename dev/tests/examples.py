"""Small calls that the tests of gemskit.py share."""

import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

import gemskit
from test_gemskit import DEVICE

ROOT = Path(__file__).parents[2]
aten = torch.ops.aten


def labels(x: Tensor) -> Tensor:
    return torch.arange(x.size(0), device=x.device) % 3


# Each op as a function of one (rows, cols) matrix: gemskit's, then aten's.
CALLS: dict[str, tuple[Callable, Callable]] = {
    "log_prob": (
        lambda x: gemskit.log_prob(x, labels(x), scale=0.5, ignore_index=1),
        lambda x: -cross_entropy(x * 0.5, labels(x), ignore_index=1, reduction="none"),
    ),
    "softmax": (lambda x: gemskit.softmax(x.t(), 0), lambda x: x.t().softmax(0)),
    "softmax_backward": (
        lambda x: gemskit.softmax_backward(x, x * x, 1),
        lambda x: aten._softmax_backward_data(x, x * x, 1, x.dtype),
    ),
    "log_softmax": (lambda x: gemskit.log_softmax(x), lambda x: x.log_softmax(-1)),
    "log_softmax_backward": (
        lambda x: gemskit.log_softmax_backward(x, -x * x, 0),
        lambda x: aten._log_softmax_backward_data(x, -x * x, 0, x.dtype),
    ),
    "addmv": (
        lambda x: gemskit.addmv(x[0, 0], x, x[0], beta=2, alpha=0.5),
        lambda x: torch.addmv(x[0, 0], x, x[0], beta=2, alpha=0.5),
    ),
    "upsample_nearest1d": (
        lambda x: gemskit.upsample_nearest1d(x[None], None, 2.0),
        lambda x: torch.nn.functional.interpolate(x[None], scale_factor=2.0),
    ),
    "upsample_nearest1d_backward": (
        lambda x: gemskit.upsample_nearest1d_backward(x[None], x.size(1), (1, x.size(0), 2)),
        lambda x: aten.upsample_nearest1d_backward(x[None], [x.size(1)], (1, x.size(0), 2)),
    ),
    "slice_backward": (
        lambda x: gemskit.slice_backward(x, (x.size(0), 2 * x.size(1)), 1, 1, None, 2),
        lambda x: aten.slice_backward(x, (x.size(0), 2 * x.size(1)), 1, 1, 2**62, 2),
    ),
    "unfold_backward": (
        lambda x: gemskit.unfold_backward(x[:, :3], [x.size(0) + 2], 0, 3, 1),
        lambda x: aten.unfold_backward(x[:, :3], [x.size(0) + 2], 0, 3, 1),
    ),
}
each_op = pytest.mark.parametrize("ours, theirs", CALLS.values(), ids=CALLS)


class Module(torch.nn.Module):
    def __init__(self, function: Callable) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Any:
        return self.function(x)


def matrix(rows: int = 5, cols: int = 8, **options: Any) -> Tensor:
    return torch.randn(rows, cols, device=DEVICE, **options)


def weighted(result: Tensor) -> Tensor:
    return (result.flatten() * torch.arange(result.numel(), device=DEVICE).cos()).sum()


def with_gradient(function: Callable, x: Tensor) -> tuple[Tensor, ...]:
    result = function(x)
    return result, *torch.autograd.grad(weighted(result), x)


def shrunk(like: Tensor, offset: int = 0, nbytes: int = 0) -> Tensor:
    """A tensor whose storage was then cut to `nbytes`, as FSDP cuts its parameters' to 0."""
    tensor = like.new_ones(offset + like.numel())[offset:].view(like.shape)
    tensor.untyped_storage().resize_(nbytes)
    return tensor


def copy_release(commit: str, file: str, folder: Path) -> None:
    """Put one file of an earlier release into a folder."""
    shown = subprocess.run(["git", "show", f"{commit}:{file}"], cwd=ROOT, capture_output=True)
    if shown.returncode:
        pytest.skip("needs the repository's history")
    (folder / file).write_bytes(shown.stdout)


def python(script: str, *args: object, cwd: Path = ROOT, **variables: str) -> str:
    """Run a script in a fresh process, which must succeed."""
    command = [sys.executable, "-c", script, *map(str, args)]
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-3000:]
    return done.stdout
