"""The benchmark's calls are seeded, valid, and spread as draw.py says, and its check is strict."""

import collections

import pytest
import torch

from benchmark import draw, losses, measure, report, workloads


def test_a_seed_fixes_the_calls_whatever_else_is_drawn():
    calls = draw.calls(1, 30, 10)
    assert draw.calls(1, 20) == calls[:20]
    assert draw.calls(1, 0, 10) == calls[30:]
    assert draw.calls(2, 30, 10) != calls


@pytest.mark.parametrize(
    "calls, low, high",
    [
        (draw.calls(0, 100, 20), *draw.BYTES),
        (draw.small_calls(0, 100), *draw.SMALL_BYTES),
        (draw.lopsided_calls(0, 30), 0.99 * draw.BYTES[0], 1.01 * draw.BYTES[1]),  # rows round
    ],
    ids=["large", "small", "lopsided"],
)
def test_aten_takes_each_call_and_its_largest_tensor_is_in_range(calls, low, high):
    for call in calls:
        inputs = call.inputs("meta")
        largest = max(tensor.nbytes for tensor in (*inputs, call.aten()(*inputs)))
        assert low <= largest <= high, call


def test_the_report_has_a_table_for_each_group(capsys):
    calls = draw.calls(0, 9, 9) + draw.small_calls(0, 9) + draw.lopsided_calls(0, 9)
    timed = {"us": {"copy": 1.0, "gemskit": 2.0}, "scratch": 0.0}
    report.random_calls([call.fields() | timed for call in calls])
    assert capsys.readouterr().out.count("| all | 9 | 0.500 |") == 4


def test_choices_keep_their_odds():
    calls = draw.calls(0, 4000)
    for field, weights in [("op", draw.OPS), ("dtype", draw.DTYPES), ("layout", draw.LAYOUTS)]:
        counts = collections.Counter(getattr(call, field) for call in calls)
        for choice, weight in weights.items():
            expected = weight / sum(weights.values())
            assert counts[choice] / len(calls) == pytest.approx(expected, abs=0.025), choice
    last = [call.shape[2] for call in calls if call.op == "softmax" and len(call.shape) == 3]
    softmaxes = sum(call.op == "softmax" for call in calls)
    assert len(last) / softmaxes == pytest.approx(draw.AXIS_IS_LAST, abs=0.05)
    assert sum(length % 8 == 0 for length in last) / len(last) == pytest.approx(9 / 16, abs=0.06)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("layout", "strides", "offset"),
    [
        ("dense", (60, 20, 5, 1), 0),
        ("swapped", (60, 20, 1, 4), 0),
        ("channels_last", (60, 1, 15, 3), 0),
        ("cropped", (72, 24, 6, 1), 1),
    ],
)
def test_a_layout_is_the_gradients_alone(layout, strides, offset, device):
    call = workloads.Workload("log_softmax_backward", "", "float16", [2, 3, 4, 5], layout, dim=2)
    dy, y = call.inputs(device)
    assert (dy.shape, dy.stride(), dy.storage_offset()) == (y.shape, strides, offset)
    assert y.is_contiguous() and y.dtype == torch.float16


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_gradient_of_a_loss_passes_if_rounded_and_fails_without_its_softmax(dtype):
    torch.manual_seed(0)
    x = torch.randn(8, 262144, requires_grad=True)
    labels = torch.randint(262144, (8,))
    labels[0] = -100
    [expected] = torch.autograd.grad(torch.nn.functional.cross_entropy(x, labels) * 7, x)
    assert losses.gradient_error(expected.to(dtype), expected, labels, -1) <= measure.BOUNDS[dtype]
    only_labels = expected.clamp(max=0).to(dtype)
    assert losses.gradient_error(only_labels, expected, labels, -1) > measure.PEER_BOUND
