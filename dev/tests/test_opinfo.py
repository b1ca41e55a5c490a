"""Cases that we did not write: the installed torch's own OpInfo samples, under the switch."""

import pytest
import torch
from torch.testing import assert_close

import gemskit
from test_gemskit import DEVICE

pytest.importorskip("expecttest", reason="torch's OpInfo database imports it")

NAMES = ["softmax", "addmv", "mv", "slice", "narrow", "unfold", "nn.functional.upsample_nearest"]
NAMES += ["softmax.with_dtype", "nn.functional.interpolate.nearest"]
NAMES += ["log_softmax", "log_softmax.with_dtype", "nn.functional.cross_entropy"]


@pytest.fixture(scope="module")
def database():
    from torch.testing._internal.common_methods_invocations import op_db

    return {info.full_name: info for info in op_db}


def forward_and_backward(info, sample):
    result = info(sample.input, *sample.args, **sample.kwargs)
    if not result.requires_grad:
        return [result]
    leaves = [x for x in (sample.input, *sample.args) if torch.is_tensor(x) and x.requires_grad]
    grad = torch.arange(result.numel(), device=DEVICE).cos().view(result.shape).to(result.dtype)
    return [result, *torch.autograd.grad(result, leaves, grad, allow_unused=True)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_samples(database, name, dtype, paths):
    for sample in database[name].sample_inputs(DEVICE, dtype, requires_grad=True):
        expected = forward_and_backward(database[name], sample)
        with gemskit.use_gems():
            result = forward_and_backward(database[name], sample)
        assert_close(result, expected, equal_nan=True)  # the mean of no labels is NaN
    assert paths


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_log_prob_is_the_negative_cross_entropy(database, dtype, paths):
    """On every sample with class indices, less its weights and its reduction."""
    info = database["nn.functional.cross_entropy"]
    for sample in info.sample_inputs(DEVICE, dtype, requires_grad=True):
        x, (target,) = sample.input, sample.args
        if target.is_floating_point():
            continue
        ignored = {"ignore_index": sample.kwargs.get("ignore_index", -100)}
        ours = -gemskit.log_prob(x, target, min(x.dim() - 1, 1), **ignored)
        theirs = info(x, target, reduction="none", **ignored)
        grad = torch.randn_like(theirs)
        assert_close(*[(y, torch.autograd.grad(y, x, grad)) for y in (ours, theirs)])
    assert len(paths) >= 10


def test_error_inputs(database, paths):
    errors = [
        (info, error)
        for info in map(database.get, NAMES)
        if info.error_inputs_func
        for error in info.error_inputs(DEVICE)
    ]
    assert errors
    with gemskit.use_gems():
        for info, error in errors:
            sample = error.sample_input
            with pytest.raises(error.error_type, match=error.error_regex):
                info(sample.input, *sample.args, **sample.kwargs)
