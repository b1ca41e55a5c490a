"""enable, disable and use_gems: torch's own calls reach the kernels, and nothing else changes."""

import asyncio
import concurrent.futures
import contextlib
import pickle
import warnings
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.nn import functional
from torch.testing import assert_close

import gemskit
from examples import aten, matrix, python, shrunk
from test_gemskit import DEVICE, gpu

pytestmark = pytest.mark.usefixtures("paths")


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


def into(overload, keyword="out"):
    """A call of an out= overload, whose result must be the tensor that it was given."""

    def call(out, *args):
        assert overload(*args, **{keyword: out}) is out
        return out

    return call


softmax_out, log_softmax_out = into(aten._softmax.out), into(aten._log_softmax.out)
softmax_backward_out = into(aten._softmax_backward_data.out, "grad_input")
log_softmax_backward_out = into(aten._log_softmax_backward_data.out)
upsample_out = into(aten.upsample_nearest1d.out)
upsample_backward_out = into(aten.upsample_nearest1d_backward.grad_input, "grad_input")
slice_backward_out = into(aten.slice_backward.out)

REACHED = [  # an op's name, and a call of torch's that reaches it once
    ("softmax", lambda x: x.T.softmax(0)),
    ("softmax", lambda x: x.half().softmax(1, torch.float32)),
    ("softmax", lambda x: softmax_out(x * 0, x, 1, False)),
    ("softmax", lambda x: torch.softmax(x, 0, out=x * 0)),
    ("softmax_backward", gradient(lambda x: x.softmax(0))),
    ("softmax_backward", lambda x: softmax_backward_out(x * 0, x, x.cos(), 1, x.dtype)),
    ("log_softmax", lambda x: x.T.log_softmax(0)),
    ("log_softmax", lambda x: x.half().log_softmax(1, torch.float32)),
    ("log_softmax", lambda x: log_softmax_out(x * 0, x, 1, False)),
    ("log_softmax", lambda x: functional.cross_entropy(x, x.argmin(1))),
    ("log_softmax_backward", gradient(lambda x: torch.nn.CrossEntropyLoss()(x, x.argmin(1)))),
    ("log_softmax_backward", lambda x: log_softmax_backward_out(x * 0, x, x.cos(), 1, x.dtype)),
    ("addmv", lambda x: torch.addmv(x[0, 0], x, x[0], beta=2, alpha=3)),
    ("addmv", lambda x: torch.addmv(x[:, 0], x, x[0], alpha=-1, out=x.new_empty(6))),
    ("addmv", lambda x: x[:, 0].clone().addmv_(x, x[0], beta=0.5)),
    ("addmv", lambda x: x @ x[0]),
    ("upsample_nearest1d", interpolate),
    ("upsample_nearest1d", lambda x: upsample_out(x.new_empty(1, 6, 20), x[None], [20])),
    ("upsample_nearest1d_backward", gradient(interpolate)),
    (
        "upsample_nearest1d_backward",
        lambda x: upsample_backward_out(x.new_empty(1, 6, 4), x[None], [8], [1, 6, 4]),
    ),
    ("slice_backward", gradient(lambda x: x[:, 1::2])),
    ("slice_backward", gradient(lambda x: x.narrow(0, 1, 3).T)),
    ("slice_backward", lambda x: slice_backward_out(x.new_empty(7, 8), x, [7, 8], 0, 1, 7, 1)),
    ("unfold_backward", gradient(lambda x: x.unfold(1, 3, 2))),
]


@pytest.mark.parametrize("name, call", REACHED, ids=[name for name, _ in REACHED])
def test_a_call_reaches_its_kernel_only_while_its_op_is_on(name, call, paths):
    x = matrix(6)
    expected = call(x)
    with gemskit.use_gems([name]) as served:
        assert_close(call(x), expected, check_stride=True)
    family = name.removeprefix("log_").split("_")[0]
    assert served == {name: 1} and paths and all(path.startswith(family) for path in paths)
    paths.clear()
    with gemskit.use_gems(exclude=name) as served:
        call(x)
    assert name not in served
    paths.clear()
    call(x)
    assert not paths


def test_istft_reaches_unfold_backward():
    x = matrix(6)
    expected = istft(x)
    with gemskit.use_gems() as served:
        assert_close(istft(x), expected)
    assert served["unfold_backward"]


@pytest.mark.parametrize(
    "keywords",
    [{}, {"ignore_index": 2}, {"label_smoothing": 0.1}, {"weight": 1, "label_smoothing": 0.2}],
    ids=str,
)
def test_cross_entropy_with_the_classes_second(keywords):
    logits = matrix(3 * 7, 40).view(3, 7, 40).requires_grad_()
    labels = torch.arange(3 * 7, device=DEVICE).view(3, 7) % 5
    if "weight" in keywords:
        keywords = keywords | {"weight": matrix(1, 40)[0].exp()}

    def step():
        loss = functional.cross_entropy(logits.transpose(1, 2), labels, **keywords)
        return loss, *torch.autograd.grad(loss, logits)

    expected = step()
    with gemskit.use_gems() as served:
        assert_close(step(), expected)
    assert served == {"log_softmax": 1, "log_softmax_backward": 1}


def test_calls_that_use_none_of_these_ops(paths):
    x = matrix()
    with gemskit.use_gems():
        gradient(lambda x: functional.linear(x, x))(x)
        gradient(lambda x: functional.scaled_dot_product_attention(*[x[None, None]] * 3))(x)
    assert not paths


def test_other_threads_inference_mode_and_a_default_device():
    with gemskit.use_gems() as served, concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(torch.softmax, [matrix()] * 12, [0] * 12))
        with torch.inference_mode():
            matrix(7) @ matrix()[0]
        with torch.device(DEVICE):
            gradient(lambda x: x[1:])(matrix())
    assert served == {"softmax": 12, "addmv": 1, "slice_backward": 1}


def test_threads_that_share_a_block_each_close_their_own_counter():
    block = gemskit.use_gems("softmax")
    with concurrent.futures.ThreadPoolExecutor(1) as other:
        with block as closed:
            still_open = other.submit(block.__enter__).result()
        matrix().softmax(0)
        other.submit(block.__exit__).result()
    assert (closed, still_open) == ({}, {"softmax": 1})


def test_a_block_counts_torchs_calls_that_kernels_serve_while_it_is_open():
    x = matrix()
    gemskit.enable("addmv")
    with gemskit.use_gems("softmax") as outer:
        x.softmax(0), gemskit.softmax(x), x[:0].softmax(0), x.cfloat() @ x[0].cfloat()
        with gemskit.use_gems([]) as inner:
            x.softmax(1), x @ x[0]
        x @ x[0]
    x @ x[0]
    assert (outer, inner) == ({"softmax": 2, "addmv": 2}, {"softmax": 1, "addmv": 1})
    assert outer["unfold_backward"] == 0 and outer.total() == 4


@pytest.mark.parametrize(
    "keywords, expected",
    [
        ({"include": ["addmv"]}, {"addmv"}),
        ({"include": "softmax"}, {"softmax"}),
        ({"exclude": ["addmv"]}, {"softmax", "slice_backward"}),
        ({"exclude": []}, {"softmax", "addmv", "slice_backward"}),
        ({"ops": ["softmax", "addmv"], "exclude": "addmv"}, {"softmax"}),
        ({"include": ["addmv"], "exclude": ["addmv"]}, {"addmv"}),  # as in FlagGems
    ],
)
def test_include_and_exclude(keywords, expected):
    def ops_served(block):
        with block as served:
            gradient(lambda x: x[1:])(x := matrix()).softmax(0) @ x[0]
        return set(served)

    assert ops_served(gemskit.use_gems(**keywords)) == expected
    gemskit.enable(**keywords)
    assert ops_served(gemskit.use_gems([])) == expected


def test_ops_and_include_together_are_an_error():
    for switch in (gemskit.enable, gemskit.use_gems):
        with pytest.raises(TypeError, match="another word for ops"):
            switch("softmax", include="addmv")


def test_nesting_and_exceptions():
    def on():
        with gemskit.use_gems([]) as served:
            matrix().softmax(1) @ matrix()[0]
        return list(served)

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
    second.__exit__(None, None, None), second.__exit__(None, None, None)  # once too often
    assert on() == []
    with second:
        with second:
            assert on() == ["addmv"]
        assert on() == ["addmv"]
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
        assert gemskit._switch.on == gemskit._IN_ATEN.keys()


DECLINED = [
    lambda x: torch.addmv(*(t.cfloat() for t in (x[:, 0], x, x[0]))),
    lambda x: torch.addmv(x[:, 0], x, x[0], out=x.new_empty(0)),
    lambda x: torch.addmv(x[:, 0], x, x[0], out=x.new_empty(12)[::2]),
    gradient(lambda x: x.cfloat()[1:].abs()),
    lambda x: aten.unfold_backward(x[:1, :3], [8], 0, 3, 2),  # one window of three
    lambda x: softmax_out(y := x.clone(), y, 1, False),
    lambda x: log_softmax_out(x.new_empty(0), x, 1, False),
]


@pytest.mark.parametrize("call", DECLINED)
def test_what_the_kernels_do_not_take_goes_to_aten(call, paths):
    x = matrix(6)
    expected = call(x)
    with gemskit.use_gems() as served:
        assert_close(call(x), expected, check_stride=True)
    assert not paths and not served


def test_addmv_without_a_product_keeps_the_direct_calls_answer(paths):
    """aten's has the shape of `input`, or in a half type may read `mat`."""
    x, one = matrix(dtype=torch.float16), torch.ones((), device=DEVICE, requires_grad=True)
    with gemskit.use_gems("addmv") as served:
        y = torch.addmv(one, matrix(5, 0), matrix(1, 0)[0], beta=2)
        assert y.tolist() == [2] * 5 and torch.autograd.grad(y.sum(), one)[0] == 10
        assert torch.addmv(one[None], matrix(0, 8), matrix()[0]).shape == (0,)
        assert torch.equal(torch.addmv(x[:, 0], x * torch.nan, x[0], alpha=0), x[:, 0])
        assert not x[:, 0].clone().addmv_(x * torch.nan, x[0], beta=0, alpha=0).any()
    assert not paths and not served


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.softmax(2),
        lambda x: x.long().softmax(0),
        lambda x: torch._softmax(x.bfloat16(), 0, True),
        lambda x: x.log_softmax(-3),
        lambda x: softmax_out(x.half(), x, 1, False),
        lambda x: x @ x[:, 0],
        lambda x: x[0, :1].addmv_(x, x[1]),
        lambda x: aten.upsample_nearest1d(x[None], [0]),
        lambda x: aten.slice_backward(x, [6, 8], 0, 5, -7, -1),
        lambda x: aten.unfold_backward(x, [20], 0, 8, 0),
    ],
)
def test_errors_are_atens_own(call):
    with pytest.raises(Exception) as off:
        call(matrix(6))
    with gemskit.use_gems(), pytest.raises(off.type) as on:
        call(matrix(6))
    assert str(on.value).splitlines()[0] == str(off.value).splitlines()[0]


cpu = pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU, aten itself may read the null pointer")


@pytest.mark.parametrize("offset", [0, 4])
@pytest.mark.parametrize(
    "call",
    [
        lambda x, ok: x.softmax(1),
        lambda x, ok: x.log_softmax(0),
        pytest.param(lambda x, ok: aten._softmax_backward_data(ok, x, 1, x.dtype), marks=cpu),
        pytest.param(lambda x, ok: aten._log_softmax_backward_data(x, ok, 1, x.dtype), marks=cpu),
        pytest.param(lambda x, ok: torch.mv(x, ok[0]), marks=cpu),
    ],
)
def test_freed_storage_gets_atens_error(call, offset, paths):
    ok = matrix()
    with pytest.raises(RuntimeError) as off:
        call(shrunk(ok, offset), ok)
    with gemskit.use_gems():
        call(ok, ok)  # so that a plan is cached
        paths.clear()
        with pytest.raises(RuntimeError) as on:
            call(shrunk(ok, offset), ok)
    assert str(on.value).splitlines()[0] == str(off.value).splitlines()[0] and not paths


def test_shrunk_storage_goes_to_the_kernel_beneath(paths):
    """Which is a stand-in here, because aten would write past the end."""
    x = matrix()
    with other_library("_softmax.out", lambda *_, out: out), gemskit.use_gems():
        softmax_out(shrunk(x, nbytes=8), x, 1, False)
        softmax_out(x, shrunk(x, nbytes=8), 1, False)
    assert not paths


def test_a_subclass_hears_only_what_it_would_without_the_switch():
    heard = []

    class Listener(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            heard.append(function)
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})

    def listen():
        """In backward the gradient reaches the dispatcher with its __torch_function__ still on."""
        heard.clear()
        x = matrix(requires_grad=True)
        y = x.as_subclass(Listener).softmax(0)
        y.register_hook(lambda grad: grad.as_subclass(Listener))
        y.sum().backward()
        return list(heard)

    expected = listen()
    with gemskit.use_gems() as served:
        assert listen() == expected
    assert served["softmax"] == 1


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


@pytest.mark.parametrize("keyword", ["ops", "include", "exclude"])
def test_an_unknown_name_lists_the_names(keyword):
    with pytest.raises(ValueError, match=r"sofmax.*softmax, softmax_backward.*addmv"):
        gemskit.enable(**{keyword: ["addmv", "sofmax"]})
    assert not gemskit._switch.on


def test_an_old_torch_is_told_so(monkeypatch):
    monkeypatch.delattr(torch.library, "get_kernel")
    with pytest.raises(RuntimeError, match="needs torch"):
        gemskit.enable()
    assert_close(gemskit.softmax(torch.zeros(2, device=DEVICE)).tolist(), [0.5, 0.5])


def test_a_kernels_failure_is_not_hidden():
    broken = mock.Mock(side_effect=RuntimeError("broken"))
    with mock.patch.object(gemskit._load("nvidia"), "softmax", return_value=broken):
        with gemskit.use_gems(), pytest.raises(RuntimeError, match="broken"):
            matrix().softmax(0)


# ---- Flipped often, and beside threads -----------------------------------------------------------

BESIDE_THREADS = """
import _thread, sys, threading, time, torch, gemskit
device, seconds = sys.argv[1], float(sys.argv[2])
x, stop, calls = torch.randn(8, 16, device=device), threading.Event(), []
expected = x.softmax(1), x @ x[0]

def work():
    while not stop.is_set():
        torch.testing.assert_close((x.softmax(1), x @ x[0]), expected)
        calls.append(1)
    finished.release()

finished = threading.Semaphore(0)
_thread.start_new_thread(work, ())  # as Qt starts one: `threading` does not know of it
_thread.start_new_thread(work, ())
sys.setswitchinterval(1e-5)
flips, deadline = 0, time.monotonic() + seconds
while time.monotonic() < deadline or len(calls) < 20:
    with gemskit.use_gems():
        time.sleep(0)
    gemskit.enable()
    gemskit.disable()
    flips += 1
stop.set()
assert finished.acquire(timeout=60) and finished.acquire(timeout=60), "a thread has died"
print(flips, "flips beside", len(calls), "calls")
"""


def test_threads_inside_atens_ops_survive_blocks_and_disable(request):
    seconds = 60 if request.config.getoption("hypothesis_profile") == "fuzz" else 4
    print(python(BESIDE_THREADS, DEVICE, seconds))


MANY_BLOCKS = """
import resource, sys, torch, gemskit

def peak_after(blocks):
    for _ in range(blocks):
        with gemskit.use_gems():
            pass
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

before = peak_after(100)
assert peak_after(100_000) - before < 1024  # KB
key = f"aten/_softmax/{sys.argv[1].upper()}"
assert key in torch.library._impls
gemskit.disable()
assert key not in torch.library._impls
"""


def test_blocks_cost_no_memory_and_a_lone_threads_disable_removes_the_overrides():
    python(MANY_BLOCKS, DEVICE)


def test_the_programs_once_only_warning_is_shown_once_and_its_filters_stay():
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        filters = list(warnings.filters)
        for _ in range(50):
            with gemskit.use_gems():
                warnings.warn("once", stacklevel=1)
            gemskit._switch.overrides.clear()  # so that each block registers them again
        assert warnings.filters == filters
    assert [str(warning.message) for warning in shown] == ["once"]


# ---- Beside compiled code ------------------------------------------------------------------------


def with_a_block(x):
    x = x + 1
    with gemskit.use_gems() as served:
        x = torch.compiler.disable(torch.softmax)(x, 0).softmax(1)
    return x + 1, served["softmax"] > 0


def with_enable(x):
    gemskit.enable()
    x = torch.compiler.disable(torch.softmax)(x + 1, 0).softmax(1)
    gemskit.disable()
    return x + 1, True


@gemskit.use_gems()
def decorated(x):
    return torch.compiler.disable(torch.softmax)(x + 1, 0).softmax(1) + 1, True


@pytest.mark.parametrize("function", [with_a_block, with_enable, decorated])
def test_the_switch_flips_inside_a_compiled_function(function, paths):
    compiled = torch.compile(function, backend="eager")
    for x in (matrix(), matrix()):
        assert_close(compiled(x), ((x + 1).softmax(0).softmax(1) + 1, True))
        assert paths and not gemskit._switch.on
        paths.clear()


def test_the_switch_gives_dynamo_no_frames_of_its_own():
    def loop(x):
        for _ in range(2):
            x = x.softmax(0)
            torch._dynamo.graph_break()  # in a loop, so that this frame runs eagerly
            x = x.cfloat() @ x[0].cfloat() * x.T
            x = x.real.T
        return x

    def compiled(x):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        counter = CompileCounter()
        result = torch.compile(loop, backend=counter)(x)
        return result, counter.frame_count, torch._dynamo.utils.counters["frames"]["total"]

    x = matrix()
    expected = compiled(x)
    with gemskit.use_gems() as served:
        assert_close([compiled(x), compiled(x)], [expected] * 2)  # the second has a cached plan
    assert served == {"softmax": 4}


# ---- Beside another library ----------------------------------------------------------------------


@contextlib.contextmanager
def other_library(overload, kernel):
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl(overload, kernel, DEVICE.upper(), allow_override=True)
    try:
        yield
    finally:
        library._destroy()


def declined():
    x = torch.ones(1, 1, dtype=torch.complex64, device=DEVICE)
    return torch.addmv(x[0], x, x[0]).item()


def seven(input, *_, **__):
    return input * 7


def test_another_librarys_override_is_used_while_it_lasts_and_no_longer():
    with other_library("addmv", seven), gemskit.use_gems():
        assert declined() == 7
    with gemskit.use_gems():
        assert declined() == 2


def test_another_library_may_leave_while_the_switch_is_on():
    with other_library("addmv", seven):
        gemskit.enable()
        assert declined() == 7
    with gemskit.use_gems([]) as served:
        assert [declined(), declined()] == [2, 2]
        torch.addmv(*[x := matrix(1, 1)[0], x[None], x])
    assert served == {"addmv": 1}


def test_another_library_may_come_and_go_above_the_switch():
    with gemskit.use_gems():
        with other_library("addmv", seven):
            assert declined() == 7
        assert declined() == 2
    assert declined() == 2


# ---- As a decorator, and in workers --------------------------------------------------------------


def test_a_decorated_generator_has_the_switch_only_while_it_runs():
    @gemskit.use_gems("softmax")
    def steps():
        while True:
            yield list(gemskit._switch.on)

    generator = steps()
    for _ in range(2):
        assert next(generator) == ["softmax"] and not gemskit._switch.on


def test_a_decorated_generator_hears_what_is_sent_and_thrown_with_the_switch_on(paths):
    @gemskit.use_gems("softmax")
    def steps():
        try:
            yield (yield)
        except KeyError:
            return matrix().softmax(0).shape

    next(generator := steps())
    assert generator.send(7) == 7
    with pytest.raises(StopIteration) as stop:
        generator.throw(KeyError())
    assert stop.value.value == (5, 8) and len(paths) == 1


def test_decorated_async_functions_have_the_switch_while_they_run(paths):
    @gemskit.use_gems("softmax")
    async def coroutine():
        await asyncio.sleep(0)
        return matrix().softmax(0)

    @gemskit.use_gems("softmax")
    async def stream():
        try:
            while True:
                await asyncio.sleep(0)
                yield matrix().softmax(0)
        finally:
            matrix().softmax(0)

    async def main():
        await asyncio.gather(coroutine(), coroutine())
        assert len(paths) == 2
        (await anext(steps := stream())).softmax(0)  # the second is ours, and not served
        assert len(paths) == 3
        await steps.aclose()

    asyncio.run(main())
    assert len(paths) == 4 and not gemskit._switch.on


def test_a_decorated_function_may_call_itself(paths):
    @gemskit.use_gems("softmax")
    def nested(x, depth):
        return (nested(x, depth - 1) if depth else x).softmax(0)

    nested(matrix(), 2)
    assert len(paths) == 3 and not gemskit._switch.on


@pytest.mark.parametrize("pickler", ["pickle", "cloudpickle"])
def test_a_decorated_function_can_be_sent_to_a_worker(pickler, paths):
    """pickle sends a function's name, and cloudpickle a local function's closure."""

    @gemskit.use_gems(exclude="addmv")
    def local(x):
        return x.softmax(0) @ x[0]

    if pickler == "pickle":
        assert pickle.loads(pickle.dumps(decorated)) is decorated
        local = pickle.loads(pickle.dumps(gemskit.use_gems(exclude="addmv")))(local.__wrapped__)
    else:
        local = pickle.loads(pytest.importorskip("cloudpickle").dumps(local))
    x = matrix()
    assert_close(local(x), x.softmax(0) @ x[0])
    assert len(paths) == 1


def test_enable_asks_the_cuda_driver_nothing():
    """Either call would start the driver, which a forked child cannot then use."""
    forbidden = mock.Mock(side_effect=AssertionError)
    with mock.patch.multiple(torch.cuda, is_available=forbidden, _lazy_init=forbidden):
        gemskit.enable()
    assert ("aten/_softmax/CUDA" in torch.library._impls) == torch.backends.cuda.is_built()


FORK = """
import os, torch, gemskit
gemskit.enable()
if not os.fork():
    with gemskit.use_gems([]) as served:
        print(torch.zeros(2, device="cuda").softmax(0).tolist(), served["softmax"], flush=True)
    os._exit(0)
assert os.wait()[1] == 0
"""


@gpu
def test_a_child_forked_after_enable_can_use_the_gpu():
    assert python(FORK) == "[0.5, 0.5] 1\n"


@pytest.mark.skipif(not hasattr(torch.Tensor, "names"), reason="this torch has no named tensors")
@pytest.mark.filterwarnings("ignore")
def test_named_tensors_work_with_addmv_excluded():
    x = matrix().rename("rows", "cols")
    with gemskit.use_gems(exclude="addmv") as served:
        assert torch.mv(x.softmax("cols"), x[0]).names == ("rows",)
    assert served == {"softmax": 1}
