"""Tensors given as numbers, numbers too large, storage that is gone, and what autograd saves."""

import collections

import numpy
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import gemskit
from examples import aten, matrix, shrunk
from test_gemskit import DEVICE, served_by

NUMBERS = [  # every argument that takes a real number
    ("beta", lambda x, number: gemskit.addmv(x[:, 0], x, x[0], beta=number)),
    ("alpha", lambda x, number: gemskit.addmv(x[:, 0], x, x[0], alpha=number)),
    ("alpha", lambda x, number: gemskit.addmv(x[:, 0], x, x[0], alpha=number, out=x[:, 0] * 0)),
    ("scales", lambda x, number: gemskit.upsample_nearest1d(x[None], None, number)),
    ("scales", lambda x, number: gemskit.upsample_nearest1d(x[None], 16, number)),
    (
        "scales",
        lambda x, number: gemskit.upsample_nearest1d_backward(x[None], 8, [1, 5, 4], number),
    ),
]
each_number = pytest.mark.parametrize("name, call", NUMBERS, ids=[name for name, _ in NUMBERS])
either_server = pytest.mark.parametrize("file", ["nvidia", "aten"])


@each_number
@either_server
def test_a_number_that_needs_a_gradient_is_refused(name, call, file):
    x, number = matrix(), torch.nn.Parameter(torch.tensor(2.0))
    with served_by(file):
        expected = call(x, 2.0)
        with torch.no_grad():
            assert_close(call(x, number), expected)
        assert_close(call(x, number.detach()), expected)
        with pytest.raises(TypeError, match=name):
            call(x, number)
        with pytest.raises(TypeError, match=name):
            torch.func.grad(lambda number: call(x, number).sum())(number.detach())
        with forward_ad.dual_level(), pytest.raises(TypeError, match=name):
            call(x, forward_ad.make_dual(number.detach(), torch.tensor(1.0)))


@each_number
@either_server
@pytest.mark.parametrize("number", [10**400, -(10**400)], ids=["huge", "-huge"])
def test_a_number_too_large_for_a_float_is_named(name, call, file, number):
    with served_by(file) as paths, pytest.raises(RuntimeError, match=f"{name} is too large"):
        call(matrix(), number)
    assert not paths


@each_number
@pytest.mark.parametrize("kind", [numpy.int8, numpy.float16, numpy.longdouble, numpy.array])
def test_numpys_numbers_are_numbers(name, call, kind, paths):
    x = matrix()
    assert torch.equal(call(x, kind(2)), call(x, 2.0))
    assert len(paths) == 2


def test_a_cached_plan_lets_no_float_pass_in_any_kind_of_sequence(paths):
    x, Sizes = matrix(), collections.namedtuple("Sizes", "rows cols")
    assert torch.equal(gemskit.slice_backward(x, Sizes(5, 8), True, 0, 8, 1), x)
    with pytest.raises(TypeError, match="input_sizes"):
        gemskit.slice_backward(x, Sizes(5, 8.0), True, 0, 8, 1)


@pytest.mark.parametrize("shape", [(), (1,), (1, 8), (5, 1)])
def test_a_broadcast_input_gets_a_gradient_of_its_own_shape(shape, paths):
    x, weights = matrix().new_ones(shape, requires_grad=True), matrix(5, 16)
    result = gemskit.slice_backward(x, [5, 16], 1, 1, None, 2)
    [gradient] = torch.autograd.grad(result, x, weights)
    assert_close(gradient, weights[:, 1::2].sum_to_size(shape))
    assert paths


@pytest.mark.parametrize("rows", [0, 1])
def test_a_result_never_inherits_odd_strides(rows, paths):
    x = matrix().as_strided((rows, 8), (3, 1))
    assert gemskit.softmax(x).stride() == (8, 1)


@pytest.mark.parametrize("name", ["beta", "alpha"])
@pytest.mark.parametrize("number", [2**63, 2**63 + 5, 2**64, 2**70, -(2**63) - 5, -(2**70)])
def test_a_number_past_int64_is_refused_for_integer_tensors_alone(name, number):
    x = torch.ones(2, 2, dtype=torch.int64)
    with pytest.raises(RuntimeError, match=f"{name} would overflow torch.int64"):
        gemskit.addmv(x[0], x, x[0], **{name: number})
    for y in (x.double(), x.cdouble()):
        expected = torch.addmv(y[0], y, y[0], **{name: float(number)})
        assert_close(gemskit.addmv(y[0], y, y[0], **{name: number}), expected)


def test_alpha_0_leaves_vec_unread_in_the_second_derivative_too(paths):
    mat, vec = matrix(2, 2, requires_grad=True), matrix(1, 2)[0] * torch.inf
    y = gemskit.addmv(mat[0], mat, vec, alpha=0)
    [of_mat] = torch.autograd.grad(y, mat, grad := y.detach().requires_grad_(), create_graph=True)
    assert torch.autograd.grad(of_mat.sum(), grad)[0].tolist() == [1, 1]


VECTOR, MATRIX, SIGNAL = (4,), (4, 4), (1, 4, 4)
TENSORS = [  # a tensor argument's name and shape, and a call that passes x as it
    ("input", MATRIX, lambda x, ok: gemskit.softmax(x)),
    ("input", MATRIX, lambda x, ok: gemskit.log_softmax(x, 0, torch.float16)),
    ("grad_output", MATRIX, lambda x, ok: gemskit.softmax_backward(x, ok, 1)),
    ("output", MATRIX, lambda x, ok: gemskit.log_softmax_backward(ok, x, 1)),
    ("input", VECTOR, lambda x, ok: gemskit.addmv(x, ok, ok[0])),
    ("mat", MATRIX, lambda x, ok: gemskit.addmv(ok[0], x, ok[0])),
    ("vec", VECTOR, lambda x, ok: gemskit.addmv(ok[0], ok, x)),
    ("out", VECTOR, lambda x, ok: gemskit.addmv(ok[0], ok, ok[0], out=x)),
    ("input", SIGNAL, lambda x, ok: gemskit.upsample_nearest1d(x, 8)),
    ("grad_output", SIGNAL, lambda x, ok: gemskit.upsample_nearest1d_backward(x, 4, [1, 4, 2])),
    ("grad_output", MATRIX, lambda x, ok: gemskit.slice_backward(x, [4, 8], 1, 0, 4, 1)),
    ("out", MATRIX, lambda x, ok: gemskit.slice_backward_out(ok[:2], [4, 4], 0, 0, 2, 1, x)),
    ("grad_in", MATRIX, lambda x, ok: gemskit.unfold_backward(x, [7], 0, 4, 1)),
]


@either_server
@pytest.mark.parametrize("name, shape, call", TENSORS, ids=[row[0] for row in TENSORS])
def test_storage_that_was_freed_or_shrunk_is_refused(file, name, shape, call):
    ok = matrix(4, 4)
    whole = ok.new_ones(shape)
    with served_by(file) as paths:
        call(whole, ok)  # so that a plan is cached
        paths.clear()
        for offset, nbytes in ((0, 0), (4, 0), (0, whole.nbytes - 1), (4, whole.nbytes)):
            with pytest.raises(RuntimeError, match=f"{name}'s data is not allocated"):
                call(shrunk(whole, offset, nbytes), ok)
    assert not paths or name == "out"


def nothing(*shape):
    """An empty view that begins past the end of its storage, like x[:, 2:] of an empty batch."""
    return torch.empty(0, device=DEVICE).as_strided(shape, [1] * len(shape), 2)


@either_server
def test_an_empty_view_needs_no_storage(file):
    rows, signal, ones = nothing(0, 4), nothing(0, 2, 4), torch.ones(4, device=DEVICE)
    calls = [
        (lambda: gemskit.softmax(rows), rows),
        (lambda: gemskit.log_softmax_backward(rows, rows, 1), rows),
        (lambda: gemskit.addmv(ones, nothing(4, 0), nothing(0), beta=2), 2 * ones),
        (lambda: gemskit.addmv(ones, ones.diag(), ones, out=nothing(0)), 2 * ones),
        (lambda: gemskit.upsample_nearest1d(signal, 4), signal),
        (lambda: gemskit.upsample_nearest1d_backward(signal, 4, [0, 2, 4]), signal),
        (lambda: gemskit.slice_backward(nothing(0), [4], 0, 2, 2, 1), 0 * ones),
        (lambda: gemskit.unfold_backward(nothing(5, 0), [4], 0, 0, 1), 0 * ones),
    ]
    with served_by(file):
        for call, expected in calls * 2:  # the second time with a cached plan
            assert_close(call(), expected)


def test_an_empty_view_keeps_its_cached_plan(paths):
    one = torch.ones((), device=DEVICE)
    with gemskit.use_gems("addmv"):  # where aten's result would be 0-d
        for _ in range(2):
            assert torch.addmv(one, nothing(4, 0), nothing(0)).tolist() == [1] * 4


def test_a_strided_view_needs_storage_up_to_its_last_element_and_no_further(paths):
    x = matrix()[:, 1:6:2].T
    expected = x.softmax(0)
    x.untyped_storage().resize_(4 * (4 * 8 + 6))
    assert_close(gemskit.softmax(x, 0), expected)
    x.untyped_storage().resize_(4 * (4 * 8 + 5))
    with pytest.raises(RuntimeError, match="not allocated"):
        gemskit.softmax(x, 0)
    assert len(paths) == 1


SAVERS = {  # ours, then aten's, then the shapes of their tensors
    "addmv": (gemskit.addmv, torch.addmv, [(5,), (5, 8), (8,)]),
    "softmax_backward": (
        lambda dy, y: gemskit.softmax_backward(dy, y, 1),
        lambda dy, y: aten._softmax_backward_data(dy, y, 1, y.dtype),
        [(5, 8), (5, 8)],
    ),
    "log_softmax_backward": (
        lambda dy, y: gemskit.log_softmax_backward(dy, y, 1),
        lambda dy, y: aten._log_softmax_backward_data(dy, y, 1, y.dtype),
        [(5, 8), (5, 8)],
    ),
}


@pytest.mark.parametrize(
    "name, wanted, read",
    [
        ("addmv", 0, []),
        ("addmv", 1, [2]),
        ("addmv", 2, [1]),
        ("softmax_backward", 0, [1]),
        ("softmax_backward", 1, [0, 1]),
        ("log_softmax_backward", 0, [1]),
        ("log_softmax_backward", 1, [0, 1]),
    ],
)
@pytest.mark.parametrize("registered", [False, True])
def test_only_what_the_wanted_gradient_reads_is_saved(name, wanted, read, registered, paths):
    ours, theirs, shapes = SAVERS[name]
    inputs = [matrix().new_empty(shape).normal_() for shape in shapes]
    inputs[wanted].requires_grad_()
    if registered:
        ours = make_fx(lambda *xs: SAVERS[name][0](*xs))(*inputs)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        result = ours(*inputs)
    assert [x.data_ptr() for x in saved] == [inputs[place].data_ptr() for place in read]
    gradients = [
        torch.autograd.grad(y.sin().sum(), inputs[wanted]) for y in (result, theirs(*inputs))
    ]
    assert_close(*gradients, rtol=1e-4, atol=1e-4)
    assert paths


def test_a_vec_beside_a_frozen_mat_may_change_after_addmv(paths):
    x, frozen = matrix(requires_grad=True), matrix()
    hidden = x[0] * 1
    result = gemskit.addmv(frozen[:, 0], frozen, hidden)
    hidden.relu_()
    assert_close(torch.autograd.grad(result.sum(), x)[0][0], frozen.sum(0))


def test_a_mat_made_in_inference_mode_serves_the_gradient_of_input(paths):
    with torch.inference_mode():
        mat = matrix()
    bias = matrix()[:, 0].requires_grad_()
    result = gemskit.addmv(bias, mat, matrix()[0], beta=3)
    assert torch.autograd.grad(result.sum(), bias)[0].tolist() == [3] * 5
