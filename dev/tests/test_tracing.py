"""A trace of a direct call fits new sizes wherever a trace of aten's op does."""

import io
import pickle
import warnings

import pytest
import torch
from torch.nn.functional import interpolate
from torch.testing import assert_close

import gemskit
from examples import CALLS, Module, each_op, matrix
from gemskit import softmax
from test_gemskit import DEVICE

needs_jit = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no tracer")

# torch.ops freezes the sizes that it is given, so a trace of these fits one size, in aten too.
FROZEN = ["upsample_nearest1d_backward", "slice_backward", "unfold_backward"]
GENERAL = {name: pair for name, pair in CALLS.items() if name not in FROZEN} | {
    "softmax of a name imported": (lambda x: softmax(x), lambda x: x.softmax(-1)),
    "softmax widened": (
        lambda x: gemskit.softmax(x.half(), 1, torch.float32),
        lambda x: x.half().softmax(1, torch.float32),
    ),
    "addmv scaled by sizes": (
        lambda x: gemskit.addmv(x[:, 0], x, x[0], beta=x.size(0), alpha=x.size(1) - 4),
        lambda x: torch.addmv(x[:, 0], x, x[0], beta=x.size(0), alpha=x.size(1) - 4),
    ),
    "addmv into out": (
        lambda x: gemskit.addmv(x[:1, 0], x, x[0], out=x[:, 1] * 0),
        lambda x: torch.addmv(x[:1, 0], x, x[0]),
    ),
    "addmv into an empty out": (
        lambda x: gemskit.addmv(x[:, 0], x, x[0], out=x.new_empty(0)),
        lambda x: torch.addmv(x[:, 0], x, x[0]),
    ),
    "upsample to a size": (
        lambda x: gemskit.upsample_nearest1d(x[None], x.size(1) * 3 - 1),
        lambda x: interpolate(x[None], x.size(1) * 3 - 1),
    ),
    "upsample to a list": (
        lambda x: gemskit.upsample_nearest1d(x[None], x.shape[:1]),
        lambda x: interpolate(x[None], x.shape[:1]),
    ),
    "upsample by a fraction": (
        lambda x: gemskit.upsample_nearest1d(x[None], scales=1.7),
        lambda x: interpolate(x[None], scale_factor=1.7),
    ),
    "upsample by a scale that is out of reach at first": (
        lambda x: gemskit.upsample_nearest1d(x[None], 3, 0.1),
        lambda x: torch.ops.aten.upsample_nearest1d(x[None], [3], 0.1),
    ),
}


def trace(function, x):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", torch.jit.TracerWarning)
        return torch.jit.trace(function, x, check_trace=False)


@needs_jit
@pytest.mark.parametrize("ours, theirs", GENERAL.values(), ids=GENERAL)
def test_jit_trace_fits_new_sizes(ours, theirs, paths):
    traced, x = trace(ours, matrix(1, 4)), matrix(7, 25)
    assert_close(traced(x), theirs(x))
    assert not paths


@needs_jit
@pytest.mark.parametrize("name", FROZEN)
def test_jit_trace_fits_new_values(name, paths):
    (ours, theirs), x = CALLS[name], matrix()
    assert_close(trace(ours, matrix())(x), theirs(x))
    assert not paths


@needs_jit
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_jit_trace_counts_a_negative_dim_from_the_new_rank(name, paths):
    traced, x = trace(lambda x: getattr(gemskit, name)(x, -1), matrix()), matrix().view(5, 2, 4)
    assert_close(traced(x), getattr(torch, name)(x, -1))


@pytest.mark.parametrize(
    "name",
    [
        "softmax",
        "log_softmax",
        "upsample_nearest1d",
        "upsample to a size",
        "upsample by a fraction",
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_onnx_export_fits_new_sizes(name, paths):
    """The exporter has no translation of aten's other ops."""
    evaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator
    pytest.importorskip("torch.onnx._internal.torchscript_exporter")
    (ours, theirs), file, x = GENERAL[name], io.BytesIO(), matrix(3, 7)
    axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "rows", 1: "cols"}}}
    torch.onnx.export(Module(ours), (matrix(2, 4),), file, dynamo=False, **axes)
    [result] = evaluator(file.getvalue()).run(None, {"x": x.cpu().numpy()})
    assert_close(torch.tensor(result, device=DEVICE), theirs(x))


SYMBOLIC = (
    CALLS
    | GENERAL
    | {
        "slice with a step from a size": (
            lambda x: gemskit.slice_backward(x[0], [x.numel()], 0, None, None, -x.size(0)),
            lambda x: torch.ops.aten.slice_backward(x[0], [x.numel()], 0, 0, 2**62, len(x)).flip(0),
        ),
        "slice into out": (
            lambda x: gemskit.slice_backward_out(x[1:], x.shape, 0, 1, None, 1, x * 2),
            lambda x: torch.cat([x[:1] * 0, x[1:]]),
        ),
    }
)


@pytest.mark.parametrize("ours, theirs", SYMBOLIC.values(), ids=SYMBOLIC)
def test_fx_trace_fits_any_size_and_runs_the_kernels(ours, theirs, paths):
    traced = torch.fx.symbolic_trace(Module(ours))
    for x in (matrix(), matrix(7, 12)):
        assert_close(traced(x), theirs(x))
    assert paths


@each_op
def test_an_fx_trace_pickles(ours, theirs, paths):
    traced, x = pickle.loads(pickle.dumps(torch.fx.symbolic_trace(Module(ours)))), matrix()
    assert_close(traced(x), theirs(x))
