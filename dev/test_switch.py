"""enable, disable and use_gems: torch's own calls reach the kernels, and nothing else changes."""

import concurrent.futures
from unittest import mock

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import gemskit
from test_gemskit import DEVICE, served_by

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def paths():
    torch.manual_seed(0)
    with served_by("nvidia") as taken:
        torch.use_deterministic_algorithms(False)
        yield taken
    gemskit.disable()


def matrix(rows=6, cols=8, **options):
    return torch.randn(rows, cols, device=DEVICE, **options)


def gradient(function):
    def run(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(function(x).sin().sum(), x)[0]

    return run


def interpolate(x):
    return functional.interpolate(x[None], scale_factor=3)


def istft(x):
    spectrum, window = torch.complex(x[:5], x[1:]), torch.hann_window(8, device=DEVICE)
    return torch.istft(spectrum, 8, 2, window=window)


REACHED = [  # a call of torch's, the op's name, and its kernel
    (lambda x: x.T.softmax(0), "softmax", "softmax_resident"),
    (lambda x: x.half().softmax(1, torch.float32), "softmax", "softmax_resident"),
    (gradient(lambda x: x.softmax(0)), "softmax_backward", "softmax_resident backward"),
    (lambda x: torch.addmv(x[0, 0], x, x[0], beta=2, alpha=3), "addmv", "addmv"),
    (lambda x: torch.addmv(x[:, 0], x, x[0], out=x.new_empty(6)), "addmv", "addmv"),
    (lambda x: x[:, 0].clone().addmv_(x, x[0], beta=0.5), "addmv", "addmv"),
    (lambda x: x @ x[0], "addmv", "addmv"),
    (interpolate, "upsample_nearest1d", "upsample"),
    (gradient(interpolate), "upsample_nearest1d_backward", "upsample_backward"),
    (gradient(lambda x: x[:, 1::2]), "slice_backward", "unfold_backward slice"),
    (gradient(lambda x: x.narrow(0, 1, 3).T), "slice_backward", "unfold_backward slice"),
    (gradient(lambda x: x.unfold(1, 3, 2)), "unfold_backward", "unfold_backward overlap"),
    (istft, "unfold_backward", "unfold_backward overlap"),
]


@pytest.mark.parametrize("call, name, kernel", REACHED, ids=[row[1] for row in REACHED])
def test_a_call_reaches_its_kernel_only_while_its_op_is_on(call, name, kernel, paths):
    x = matrix()
    expected = call(x)
    with gemskit.use_gems([name]):
        assert_close(call(x), expected, check_stride=True)
    assert paths and all(path.startswith(kernel) for path in paths)
    paths.clear()
    call(x)
    assert not paths


def test_calls_that_use_none_of_these_ops(paths):
    x = matrix()
    with gemskit.use_gems():
        gradient(lambda x: functional.linear(x, x))(x)
        gradient(lambda x: functional.cross_entropy(x, x.argmax(1)))(x)
        gradient(lambda x: functional.scaled_dot_product_attention(*[x[None, None]] * 3))(x)
        gradient(lambda x: x.log_softmax(1))(x)
    assert not paths


def test_other_threads_and_inference_mode(paths):
    with gemskit.use_gems(), concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(torch.softmax, matrix(), 0).result()
        with torch.inference_mode():
            matrix(7) @ matrix()[0]
    assert len(paths) == 2


def test_nesting_and_exceptions(paths):
    def on():
        paths.clear()
        gemskit._plans.clear()
        matrix().softmax(1) @ matrix()[0]
        return [path.split("_")[0] for path in paths]

    with gemskit.use_gems("softmax"):
        with pytest.raises(KeyError), gemskit.use_gems():
            assert on() == ["softmax", "addmv"]
            raise KeyError
        assert on() == ["softmax"]
        gemskit.disable()
        assert on() == []
    first, second = gemskit.use_gems(), gemskit.use_gems("addmv")  # as two threads may overlap
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert on() == ["addmv"]
    second.__exit__(None, None, None)
    assert on() == []
    with gemskit.use_gems():
        gemskit.disable()
        gemskit.enable()
    assert on() == ["softmax", "addmv"]
    with gemskit.use_gems():
        gemskit.enable()
    assert on() == ["softmax", "addmv"]
    gemskit.disable()
    assert on() == []


@pytest.mark.filterwarnings("error")
def test_switching_warns_of_nothing():
    with gemskit.use_gems():
        assert len(gemskit._enabled) == 7


DECLINED = [
    lambda x: torch.addmv(*(t.cfloat() for t in (x[:, 0], x, x[0]))),
    lambda x: torch.addmv(x[:, 0], x, x[0], out=x.new_empty(0)),
    lambda x: torch.addmv(x[:, 0], x, x[0], out=x.new_empty(12)[::2]),
    gradient(lambda x: x.cfloat()[1:].abs()),
    lambda x: aten.unfold_backward(x[:1, :3], [8], 0, 3, 2),  # one window of three
]


@pytest.mark.parametrize("call", DECLINED)
def test_what_the_kernels_do_not_take_goes_to_aten(call, paths):
    x = matrix()
    expected = call(x)
    with gemskit.use_gems():
        assert_close(call(x), expected, check_stride=True)
    assert not paths


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.softmax(2),
        lambda x: x.long().softmax(0),
        lambda x: torch._softmax(x.bfloat16(), 0, True),
        lambda x: x @ x[:, 0],
        lambda x: x[0, :1].addmv_(x, x[1]),
        lambda x: aten.upsample_nearest1d(x[None], [0]),
        lambda x: aten.slice_backward(x, [6, 8], 0, 5, -7, -1),
        lambda x: aten.unfold_backward(x, [20], 0, 8, 0),
    ],
)
def test_errors_are_atens_own(call):
    with pytest.raises(Exception) as off:
        call(matrix())
    with gemskit.use_gems(), pytest.raises(off.type) as on:
        call(matrix())
    assert str(on.value).splitlines()[0] == str(off.value).splitlines()[0]


def test_a_plan_made_for_the_switch_lets_no_bad_direct_call_through():
    x = matrix()[None]
    with gemskit.use_gems():
        functional.interpolate(x, 5)
    with pytest.raises(TypeError, match="scales"):
        gemskit.upsample_nearest1d(x, 5, [])


def test_a_direct_call_that_goes_to_aten_does_not_recurse():
    x = matrix()
    with gemskit.use_gems():
        assert_close(torch.vmap(gemskit.softmax)(x), x.exp() / x.exp().sum(1, True))


def test_an_unknown_name_lists_the_names():
    with pytest.raises(ValueError, match=r"sofmax.*softmax, softmax_backward, addmv"):
        gemskit.enable(["addmv", "sofmax"])
    assert not gemskit._enabled


def test_an_old_torch_is_told_so(monkeypatch):
    monkeypatch.delattr(torch.library, "get_kernel")
    with pytest.raises(RuntimeError, match="needs torch"):
        gemskit.enable()
    assert_close(gemskit.softmax(torch.zeros(2, device=DEVICE)).tolist(), [0.5, 0.5])


def test_a_kernels_failure_is_not_hidden():
    broken = mock.Mock(side_effect=RuntimeError("broken"))
    with mock.patch.object(gemskit._load("nvidia"), "_launcher", return_value=broken):
        with gemskit.use_gems(), pytest.raises(RuntimeError, match="broken"):
            matrix().softmax(0)
