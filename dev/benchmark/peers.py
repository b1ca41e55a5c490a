"""What gemskit is timed against. Each gives a workload's function, or None if it lacks the op."""

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmark.workloads import Workload

Function = Callable[..., Tensor]


def _compiled(workload: Workload) -> Function:
    torch.compiler.reset()
    aten = workload.aten()
    return torch.compile(lambda *inputs: aten(*inputs).contiguous(), dynamic=False, fullgraph=True)


def _flag_gems(workload: Workload) -> Function | None:
    # Its addmv autotunes for minutes, over tiles of up to half a million elements.
    if workload.op in ("addmv", "upsample_nearest1d_backward"):
        return None
    return workload.bind(getattr(importlib.import_module("flag_gems.ops"), workload.op))


def _liger(workload: Workload) -> Function | None:
    if not workload.op.startswith("softmax") or workload.dim != -1 or workload.half_to_float:
        return None
    liger = importlib.import_module("liger_kernel.ops.softmax")
    if workload.op == "softmax":
        return lambda x: liger._softmax_forward(x)[0]
    return lambda g, y: liger._softmax_backward(g, y, *liger.calculate_settings(y.size(-1)), False)


def _quack(workload: Workload) -> Function | None:
    """It takes matrices whose rows are whole vectors of 16 bytes."""
    if not workload.op.startswith("softmax") or workload.dim != -1 or workload.half_to_float:
        return None
    if workload.shape[-1] * getattr(torch, workload.dtype).itemsize % 16:
        return None
    quack = importlib.import_module("quack.softmax")
    function = quack.softmax_fwd if workload.op == "softmax" else quack.softmax_bwd
    return lambda *inputs: function(*(x.flatten(0, -2) for x in inputs)).view_as(inputs[0])


@functools.cache
def _other_copy() -> Any:
    path = os.path.join(os.environ["GEMSKIT_OTHER"], "gemskit.py")
    spec: Any = importlib.util.spec_from_file_location("other_gemskit", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


PEERS: dict[str, Callable[[Workload], Function | None]] = {
    "aten": Workload.aten,
    "compile": _compiled,
}
if "GEMSKIT_OTHER" in os.environ:  # a folder with another version, to compare in one run
    PEERS["other"] = lambda workload: workload.bind(getattr(_other_copy(), workload.op))
if importlib.util.find_spec("flag_gems"):
    PEERS["FlagGems"] = _flag_gems
if importlib.util.find_spec("liger_kernel"):
    PEERS["Liger"] = _liger
if importlib.util.find_spec("quack"):
    PEERS["QuACK"] = _quack
