"""Direct calls among PyTorch's own machinery: compilers, transforms, autocast, graphs, streams."""

import concurrent.futures
import contextlib
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import gemskit
from test_gemskit import DEVICE, INTERPRETED, gpu, served_by

aten = torch.ops.aten

# Each op as a function of one (rows, cols) matrix: gemskit's, then aten's.
CALLS = {
    "softmax": (lambda x: gemskit.softmax(x.T, 0), lambda x: x.T.softmax(0)),
    "softmax_backward": (
        lambda x: gemskit.softmax_backward(x, x * x, 1),
        lambda x: aten._softmax_backward_data(x, x * x, 1, x.dtype),
    ),
    "addmv": (
        lambda x: gemskit.addmv(x[0, 0], x, x[0], beta=2, alpha=0.5),
        lambda x: torch.addmv(x[0, 0], x, x[0], beta=2, alpha=0.5),
    ),
    "upsample_nearest1d": (
        lambda x: gemskit.upsample_nearest1d(x[None], None, 2.0),
        lambda x: aten.upsample_nearest1d(x[None], [2 * x.size(1)], 2.0),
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


@pytest.fixture(autouse=True)
def paths():
    torch.manual_seed(0)
    torch.compiler.reset()
    with served_by("nvidia") as taken:
        torch.use_deterministic_algorithms(False)
        yield taken


def matrix(rows=5, cols=8, **options):
    return torch.randn(rows, cols, device=DEVICE, **options)


def weighted(result):
    return (result.flatten() * torch.arange(result.numel(), device=DEVICE).cos()).sum()


def with_gradient(function, x):
    result = function(x)
    return result, *torch.autograd.grad(weighted(result), x)


@each_op
@pytest.mark.parametrize("dynamic", [False, True])
def test_compile(ours, theirs, dynamic, paths):
    compiled = torch.compile(ours, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for shape in [(5, 8), (7, 12), (9, 20)][: 3 if dynamic else 1]:
        with torch.compiler.set_stance("fail_on_recompile" if shape != (5, 8) else "default"):
            x = matrix(*shape, requires_grad=True)
            assert_close(with_gradient(compiled, x), with_gradient(theirs, x))
    assert paths


def test_inductor_runs_the_kernels_forward_and_backward(paths):
    def total(side):
        return lambda x: sum(weighted(pair[side](x)) for pair in CALLS.values())

    x = matrix(requires_grad=True)
    result = with_gradient(torch.compile(total(0), fullgraph=True), x)
    assert_close(result, with_gradient(total(1), x), rtol=1e-5, atol=1e-4)
    assert len(paths) > len(CALLS)


def test_compile_with_out_and_dtype(paths):
    def step(x, out):
        gemskit.addmv(x[:, 0], x, x[0], out=out)
        return gemskit.softmax(x.half(), -1, torch.float32)

    x, out = matrix(), torch.empty(5, device=DEVICE)
    result = torch.compile(step, fullgraph=True, backend="aot_eager")(x, out)
    assert_close((result, out), (x.half().float().softmax(-1), torch.addmv(x[:, 0], x, x[0])))
    assert len(paths) == 2


@each_op
@pytest.mark.parametrize("strict", [False, True])
def test_export(ours, theirs, strict, paths):
    class Module(torch.nn.Module):
        def forward(self, x):
            return ours(x)

    rows = {"x": {0: torch.export.Dim("rows", min=3)}}
    if ours is CALLS["upsample_nearest1d_backward"][0] and not strict:
        rows = None  # aten's own op cannot take symbolic sizes there
    exported = torch.export.export(Module(), (matrix(),), dynamic_shapes=rows, strict=strict)
    x = matrix(rows=11 if rows else 5)
    assert_close(exported.module()(x), theirs(x))
    assert bool(paths) == strict


def test_registered_schemas_never_change():
    """A program saved from a strict export calls these by name."""
    assert [str(op.registered._schema) for op in gemskit._OPS.values()] == [
        "gemskit::softmax(Tensor input, int dim, ScalarType? dtype) -> Tensor",
        "gemskit::softmax_backward(Tensor grad, Tensor y, int dim, ScalarType dtype) -> Tensor",
        "gemskit::addmv(Tensor input, Tensor mat, Tensor vec, Scalar beta, Scalar alpha) -> Tensor",
        "gemskit::upsample_nearest1d(Tensor input, SymInt[] output_size, float? scales) -> Tensor",
        "gemskit::upsample_nearest1d_backward(Tensor grad, SymInt[] output_size, "
        "SymInt[] input_size, float? scales) -> Tensor",
        "gemskit::slice_backward(Tensor grad, SymInt[] sizes, int dim, SymInt start, SymInt end, "
        "SymInt step) -> Tensor",
        "gemskit::unfold_backward(Tensor grad, SymInt[] sizes, int dim, SymInt size, SymInt step) "
        "-> Tensor",
    ]


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(name, paths):
    op, recorded = gemskit._OPS[name], []
    with mock.patch.object(op, "call", lambda *args: recorded.extend(op.check(*args))):
        CALLS[name][0](matrix())
    args = [x.clone().requires_grad_() if torch.is_tensor(x) else x for x in recorded]
    assert set(torch.library.opcheck(op.registered, args).values()) == {"SUCCESS"}
    assert paths


@each_op
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_autocast(ours, theirs, dtype, paths):
    x = matrix(dtype=dtype, requires_grad=True)
    with torch.autocast(DEVICE, torch.bfloat16):
        result, expected = ours(x), theirs(x)
    assert_close(result, expected, rtol=0.02, atol=0.02)  # the dtypes too
    assert torch.autograd.grad(result.sum(), x)[0].dtype == dtype
    assert paths


@each_op
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_in_deterministic_mode(ours, theirs, reentrant, paths):
    x = matrix(requires_grad=True)
    expected = with_gradient(theirs, x)[1]
    torch.use_deterministic_algorithms(True)
    weighted(checkpoint(ours, x, use_reentrant=reentrant)).backward()
    assert_close(x.grad, expected)
    assert paths


def dual(function, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))))


def on_fake(function, x):
    with torch._subclasses.FakeTensorMode() as mode:
        return tuple(function(mode.from_tensor(x)).shape)


TRANSFORMS = {
    "vmap": lambda f, x: torch.vmap(f)(torch.stack([x, x.cos()])),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x.cos(),)),
    "jacrev": lambda f, x: torch.func.jacrev(f)(x),
    "functionalize": lambda f, x: torch.func.functionalize(f)(x),
    "forward AD": dual,
    "jit.trace": lambda f, x: torch.jit.trace(f, x.cos())(x),
    "make_fx": lambda f, x: make_fx(f)(x.cos())(x),
    "meta": lambda f, x: tuple(f(x.to("meta")).shape),
    "fake": on_fake,
    "subclass": lambda f, x: f(TwoTensor(x.cos(), x)).b,
    "parameter": lambda f, x: f(torch.nn.Parameter(x)),
    "lazy zero gradient": lambda f, x: with_gradient(lambda x: f(x).sgn(), x.requires_grad_()),
    "inference mode": lambda f, x: torch.inference_mode()(f)(x),
}
if not hasattr(torch.jit, "trace"):
    del TRANSFORMS["jit.trace"]


@each_op
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.filterwarnings("ignore")
def test_transform(ours, theirs, transform, paths):
    x = matrix()
    assert_close(transform(ours, x), transform(theirs, x))
    assert paths or transform not in map(TRANSFORMS.get, ("make_fx", "parameter", "inference mode"))


def test_dtypes_that_no_kernel_takes_go_to_aten(paths):
    x = matrix(dtype=torch.complex64, requires_grad=True)
    for name in ("addmv", "slice_backward", "unfold_backward"):
        ours, theirs = (lambda x, f=f: f(x).abs() for f in CALLS[name])
        compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
        assert_close(
            [with_gradient(f, x) for f in (ours, compiled)], [with_gradient(theirs, x)] * 2
        )
    assert not paths


@each_op
def test_threads(ours, theirs, paths):
    inputs = [matrix(cols=4 * (1 + n % 3)) for n in range(12)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(ours, inputs)), list(map(theirs, inputs)))
    assert paths


def test_a_launch_happens_on_the_tensors_device():
    """With a fake, since it would take two GPUs."""
    events = []

    @contextlib.contextmanager
    def device(index):
        events.append(f"enter {index}")
        yield
        events.append("exit")

    plan = gemskit._Plan(lambda *_: events.append("launch"), (1,), torch.float32, None)
    current = mock.patch.object(torch._C, "_cuda_getDevice", lambda: 0, create=True)
    with current, mock.patch.object(torch.cuda, "device", device):
        for index in (0, 1):
            plan.run((), mock.Mock(get_device=lambda index=index: index))
    assert events == ["launch", "enter 1", "launch", "exit"]


LARGE = [  # the launchers that allocate scratch memory
    (lambda x: gemskit.softmax(x, 1), lambda x: x.softmax(1)),
    (lambda x: gemskit.addmv(x[:, 0], x, x[0]) / 1e4, lambda x: (x[:, 0] + x @ x[0]) / 1e4),
]


@gpu
@pytest.mark.parametrize("ours, theirs", [*CALLS.values(), *LARGE])
def test_cuda_graph_replays_on_new_values(ours, theirs, paths):
    x, graph = matrix(cols=100_000 if (ours, theirs) in LARGE else 8), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # the first call too, with no warm-up
        results = [ours(x), ours(x)]
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert_close(results, [theirs(x)] * 2)
    assert paths


@gpu
@each_op
def test_side_stream_and_no_wait_for_the_gpu(ours, theirs, paths):
    x, fresh, stream = matrix(), matrix(), torch.cuda.Stream()
    ours(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        ours(x.copy_(x.clone()))  # lets the allocator and the driver finish their set-up
        torch.cuda._sleep(300_000_000)
        result = ours(x.copy_(fresh))
        assert not stream.query()
    torch.cuda.synchronize()
    assert_close(result, theirs(fresh))
    assert paths


@gpu
def test_split_softmax_finishes_with_the_same_bits_on_a_crowded_gpu(paths):
    inputs = [matrix(1, 2**24), matrix(64, 262144), matrix(8192, 4096).T, matrix(3, 2**22 + 1)] * 2
    expected, square = [gemskit.softmax(x) for x in inputs], matrix(4096, 4096)
    streams, results = [torch.cuda.Stream(priority=-(n % 2)) for n in range(len(inputs))], []
    torch.cuda.synchronize()
    for _ in range(10):
        for x, stream in zip(inputs, streams, strict=True):
            with torch.cuda.stream(stream):
                torch.mm(square[:512], square)
                results.append(gemskit.softmax(x))
    torch.cuda.synchronize()
    assert all(map(torch.equal, results, expected * 10))
    assert paths and all(path.startswith("softmax_split") for path in paths)


@gpu
@each_op
def test_public_launch_interface_and_unaligned_pointers(ours, theirs, paths):
    buffer = matrix(1, 41)[0]
    for raw in (False, True):
        kernels = gemskit._load("nvidia")
        with mock.patch.object(kernels, "_RAW_LAUNCH", raw and kernels._RAW_LAUNCH):
            for offset in (1, 0, 0, 1):  # one plan serves all four
                x = buffer[offset : offset + 40].view(5, 8)
                assert_close(ours(x), theirs(x))
    assert paths


@pytest.mark.skipif(not INTERPRETED, reason="checks the interpreter's own watch")
def test_the_storage_watch_catches_a_stray_access():
    x = matrix(4, 8)
    view = gemskit._view(matrix(5, 8), 1, 2)
    with pytest.raises(Exception, match="outside every tensor"):
        gemskit._load("nvidia").softmax(view)(torch.empty(5, 8), x)
