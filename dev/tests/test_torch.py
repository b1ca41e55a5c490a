"""Direct calls among PyTorch's own machinery: compilers, transforms, autocast, graphs, streams."""

import collections
import concurrent.futures
import contextlib
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounter, CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import gemskit
from examples import CALLS, Module, copy_release, each_op, matrix, python, weighted, with_gradient
from test_gemskit import DEVICE, INTERPRETED, OPS, assert_right, gpu, served_by, unfold


def test_every_op_has_an_example():
    assert CALLS.keys() | {"log_prob_backward"} == gemskit._OPS.keys()


# A compiler does better with the other ops if it can see into them.
OPAQUE = ["log_prob", "addmv", "upsample_nearest1d", "upsample_nearest1d_backward"]
each_name = pytest.mark.parametrize("name", CALLS)


@each_name
@pytest.mark.parametrize("dynamic", [False, True])
def test_compile(name, dynamic, paths):
    ours, theirs = CALLS[name]
    compiled = torch.compile(ours, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for shape in [(5, 8), (7, 12), (9, 20)][: 3 if dynamic else 1]:
        with torch.compiler.set_stance("fail_on_recompile" if shape != (5, 8) else "default"):
            x = matrix(*shape, requires_grad=True)
            assert_close(with_gradient(compiled, x), with_gradient(theirs, x))
    assert bool(paths) == (name in OPAQUE)


def test_inductor_runs_the_kernels_that_it_should_forward_and_backward(paths):
    def total(side, softmax):
        calls = [softmax, *(pair[side] for pair in CALLS.values())]
        return lambda x: sum(weighted(call(x)) for call in calls)

    x, ours = matrix(requires_grad=True), total(0, lambda x: torch.ops.gemskit.softmax(x, 0, None))
    result = with_gradient(torch.compile(ours, fullgraph=True), x)
    assert_close(result, with_gradient(total(1, lambda x: x.softmax(0)), x), rtol=1e-5, atol=1e-4)
    families = collections.Counter(path.split("_")[0].split()[0] for path in paths)
    assert families == {"log": 2, "softmax": 2, "addmv": 2, "upsample": 4}


def graph_of(function, *inputs):
    """The names of the ops that a compiler gets, and the result."""
    names = []

    def record(module, _):
        names.extend(str(node.target) for node in module.graph.nodes if node.op == "call_function")
        return module

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=record)
    return names, torch.compile(function, fullgraph=True, backend=backend)(*inputs)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_a_compiler_sees_the_graph_that_atens_op_gives_and_at_most_some_views(name):
    def graph(library):
        x = matrix().half()
        names, _ = graph_of(lambda x: getattr(library, name)(x / 8, -1, torch.float32), x)
        return [op for op in names if "squeeze" not in op]

    assert graph(gemskit) == graph(torch)


@pytest.mark.parametrize(
    "dynamic_dims, cut, kernel_before_2_12",
    [((0, 1, 2), slice(-1), True), ((1,), slice(-1), False), ((0, 1), slice(0, None, 2), False)],
)
def test_inductor_compiles_a_slice_of_dynamic_size(dynamic_dims, cut, kernel_before_2_12, paths):
    """Before torch 2.12 its tiling for a GPU raises on aten's op, if batch * (length - 1) is."""

    def chosen(log_softmax, x, labels):
        return log_softmax(x[:, cut], -1).gather(-1, labels[:, cut])

    x = matrix(15, 8).view(3, 5, 8).clone()
    labels = x.argmax(-1, True)
    for dim in dynamic_dims:
        torch._dynamo.maybe_mark_dynamic(x, dim)
        torch._dynamo.maybe_mark_dynamic(labels, dim)
    compiled = torch.compile(chosen, fullgraph=True)
    assert_close(compiled(gemskit.log_softmax, x, labels), chosen(torch.log_softmax, x, labels))
    assert bool(paths) == (kernel_before_2_12 and torch.__version__ < "2.12")


def test_dynamic_windows_compile_with_few_symbolic_pads(paths):
    """Each pad by a dynamic amount costs Inductor seconds, most of them in its gradient."""
    graphs = []

    def overlap_add(dy, sizes, size, step):
        return gemskit.unfold_backward(dy, sizes, 1, size, step)

    def record(module, _):
        graphs.append(module.graph)
        return module

    dy = matrix(21, 11).view(3, 7, 11).clone().requires_grad_()
    compiled = torch.compile(overlap_add, fullgraph=True, dynamic=True, backend=record)
    calls = [lambda dy, f=f: f(dy, [3, 24], 11, 2) for f in (compiled, overlap_add)]
    assert_close(*[with_gradient(call, dy) for call in calls])
    pads = [node.args[1] for node in graphs[0].nodes if "pad" in str(node.target)]
    assert pads and sum(any(type(amount) is not int for amount in pad) for pad in pads) <= 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "sizes, dim, size, step, fused",
    [
        ([3, 41], 1, 16, 2, True),
        ([23, 3], 0, 7, 3, True),
        ([2, 22, 3], -2, 3, 5, True),
        ([4], 0, 4, 9, True),
        ([3, 41], 1, 17, 2, False),
    ],
)
def test_compiled_windows_are_summed_in_float32_and_in_order(sizes, dim, size, step, fused, dtype):
    """Inductor would add aten's atomically."""
    case = unfold(sizes, dim, size, step, dtype)
    [dy], options = case.inputs(), case.options
    with served_by("nvidia"):
        names, result = graph_of(lambda dy: gemskit.unfold_backward(dy, **options), dy)
    assert_right(result, *OPS[case.op][1](dy.cpu().double(), **options))
    opaque = [name for name in names if "unfold_backward" in name]
    assert opaque == ([] if fused else ["gemskit.unfold_backward.default"])


@pytest.mark.parametrize(
    "call, error",
    [
        (lambda x: gemskit.softmax(x, 2), IndexError),
        (lambda x: gemskit.log_softmax(x, 1.0), TypeError),
        (lambda x: gemskit.softmax(x.long()), RuntimeError),
        (lambda x: gemskit.slice_backward(x, [5, 8], 1, 0, 8, 0), ValueError),
        (lambda x: gemskit.unfold_backward(x, [20], 0, 8, 1), RuntimeError),
    ],
)
def test_compiled_code_raises_the_documented_error(call, error, paths):
    with pytest.raises(error):
        torch.compile(call, backend="aot_eager")(matrix())


def test_compile_with_out_and_dtype(paths):
    def step(x, out):
        gemskit.addmv(x[:, 0], x, x[0], out=out)
        return gemskit.softmax(x.half(), -1, torch.float32)

    x, out = matrix(), torch.empty(5, device=DEVICE)
    result = torch.compile(step, fullgraph=True, backend="aot_eager")(x, out)
    assert_close((result, out), (x.half().float().softmax(-1), torch.addmv(x[:, 0], x, x[0])))
    assert paths == ["addmv bias"]


def test_compile_with_numbers_that_change(paths):
    def ours(x, alpha, scales):
        y = gemskit.addmv(x[:, 0], x, x[0], alpha=alpha)
        return gemskit.upsample_nearest1d(y[None, None], None, scales)

    x, compiled = matrix(), torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for numbers in ((2, 2.0), (3, 1.5), (0.5, 3.0)):
        assert_close(compiled(x, *numbers), ours(x, *numbers))
    assert paths


@pytest.mark.parametrize("name", ["log_prob", "softmax", "log_softmax"])
def test_compile_with_a_scale_that_changes(name, paths):
    def ours(x, scale):
        inputs = (x, x.argmin(1)) if name == "log_prob" else (x,)
        return getattr(gemskit, name)(*inputs, scale=scale)

    x, counter = matrix(requires_grad=True), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(ours, fullgraph=True, backend=counter)
    for step in range(5):
        calls = [lambda x, f=f, step=step: f(x, 0.5 + step / 7) for f in (compiled, ours)]
        assert_close(*[with_gradient(call, x) for call in calls])
    if name != "log_prob" and torch.__version__ >= "2.12":  # Dynamo freezes an op's float argument
        assert counter.frame_count <= 3  # a constant, then a symbol


def test_log_prob_saves_no_large_tensor_and_its_result_may_change_in_place(paths):
    x, saved = matrix(requires_grad=True), []
    index = x.argmin(1)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        y = gemskit.log_prob(x, index)
    assert [t.data_ptr() for t in saved[:2]] == [x.data_ptr(), index.data_ptr()]
    assert [t.numel() for t in saved[2:]] == [2 * len(x)]
    y *= 2
    expected = -2 * torch.nn.functional.cross_entropy(x, index, reduction="sum")
    assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(expected, x))
    assert len(paths) == 2


def test_dynamo_does_not_trace_into_a_registered_op_that_runs_eagerly(paths):
    def loop(x):
        for _ in range(2):
            torch._dynamo.graph_break()  # in a loop, so that this frame runs eagerly
            x = torch.ops.gemskit.softmax(x, 0, None)
        return x

    x, counter = matrix(), CompileCounter()
    assert_close(torch.compile(loop, backend=counter)(x), x.softmax(0).softmax(0))
    assert len(paths) == 2 and not counter.frame_count


def test_compile_around_a_number_that_breaks_the_graph(paths):
    def ours(x, alpha):
        return gemskit.addmv(x[:, 0], x, x[0], alpha=alpha) + 1

    x, compiled = matrix(), torch.compile(ours, backend="aot_eager")
    for alpha in (2.0, 2.0, 3.0):
        expected = torch.addmv(x[:, 0], x, x[0], alpha=alpha) + 1
        assert_close(compiled(x, torch.tensor(alpha)), expected)
    assert len(paths) == 3


@each_name
@pytest.mark.parametrize("strict", [False, True])
def test_export(name, strict, paths):
    (ours, theirs), rows = CALLS[name], {"x": {0: torch.export.Dim("rows", min=3)}}
    if name == "upsample_nearest1d_backward" and not strict:
        rows = None  # aten's own op cannot take symbolic sizes there
    exported = torch.export.export(Module(ours), (matrix(),), dynamic_shapes=rows, strict=strict)
    x = matrix(rows=11 if rows else 5)
    assert_close(exported.module()(x), theirs(x))
    assert bool(paths) == (strict and name in OPAQUE)


def test_registered_schemas_never_change():
    """A program saved from a strict export calls these by name."""
    ops = [op.registered for op in gemskit._OPS.values()]
    assert [str(op._schema) for op in (torch.ops.gemskit._fused_softmax.default, *ops)] == [
        "gemskit::_fused_softmax(str name, Tensor input, int dim, ScalarType? dtype, "
        "float scale=1.) -> Tensor",
        "gemskit::log_prob(Tensor input, Tensor index, int dim, SymInt ignore_index, "
        "float scale=1.) -> (Tensor, Tensor)",
        "gemskit::log_prob_backward(Tensor input, Tensor index, Tensor stats, Tensor grad, "
        "int dim, SymInt ignore_index, float scale=1.) -> Tensor",
        "gemskit::softmax(Tensor input, int dim, ScalarType? dtype, float scale=1.) -> Tensor",
        "gemskit::softmax_backward(Tensor grad, Tensor y, int dim, ScalarType dtype, "
        "float scale=1.) -> Tensor",
        "gemskit::log_softmax(Tensor input, int dim, ScalarType? dtype, float scale=1.) -> Tensor",
        "gemskit::log_softmax_backward(Tensor grad, Tensor y, int dim, ScalarType dtype, "
        "float scale=1.) -> Tensor",
        "gemskit::addmv(Tensor input, Tensor mat, Tensor vec, Scalar beta, Scalar alpha) -> Tensor",
        "gemskit::upsample_nearest1d(Tensor input, SymInt[] output_size, float? scales) -> Tensor",
        "gemskit::upsample_nearest1d_backward(Tensor grad, SymInt[] output_size, "
        "SymInt[] input_size, float? scales) -> Tensor",
        "gemskit::slice_backward(Tensor grad, SymInt[] sizes, int dim, SymInt start, SymInt end, "
        "SymInt step) -> Tensor",
        "gemskit::unfold_backward(Tensor grad, SymInt[] sizes, int dim, SymInt size, SymInt step) "
        "-> Tensor",
    ]


EXPORT = """
import sys, torch, gemskit

LOG = hasattr(gemskit, "log_softmax")

class Model(torch.nn.Module):
    def forward(self, x):
        y = gemskit.softmax(x.half(), -1, torch.float32)
        return (
            y,
            gemskit.softmax_backward(x, y, -1),
            gemskit.addmv(x[0, 0], x, x[0], beta=2, alpha=0.5),
            gemskit.upsample_nearest1d(x[None], scales=2.05),
            gemskit.upsample_nearest1d_backward(x[None], 8, [1, 5, 4]),
            gemskit.slice_backward(x, [5, 16], -1, None, None, -2),
            gemskit.unfold_backward(x, [16], 0, 8, 2),
        ) + ((gemskit.log_softmax_backward(x, gemskit.log_softmax(x), 1),) if LOG else ())

x = torch.arange(40.0, device=sys.argv[1]).cos().view(5, 8)
torch.export.save(torch.export.export(Model(), (x,), strict=True), "program.pt2")
torch.save((x, Model()(x)), "values.pt")
"""


@pytest.mark.parametrize("commit", ["048de14", "f3dd4e6", "e882b77"])
def test_a_program_exported_with_a_release_loads_and_runs(commit, tmp_path, paths):
    copy_release(commit, "gemskit.py", tmp_path)
    python(EXPORT, DEVICE, cwd=tmp_path, GEMSKIT_BACKEND="aten")
    x, expected = torch.load(tmp_path / "values.pt")
    assert_close(torch.export.load(tmp_path / "program.pt2").module()(x), expected)
    assert len(paths) >= 3  # addmv and both directions of upsampling are kernels in every release


def registered(name, x):
    """An example as a graph of torch.ops.gemskit.<name>, as a program may have been exported."""
    graph = make_fx(CALLS[name][0])(x.detach().cos())
    assert f"gemskit.{name}.default" in graph.code
    return graph


def like(fake):
    values = matrix(1, fake.numel()).view(fake.shape)
    return values.requires_grad_() if fake.is_floating_point() else (values > 0).long()


@each_name
def test_opcheck(name, paths):
    op = getattr(torch.ops.gemskit, name).default
    [node] = [node for node in registered(name, matrix()).graph.nodes if node.target is op]
    args = [like(x.meta["val"]) if isinstance(x, torch.fx.Node) else x for x in node.args]
    paths.clear()
    assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}
    assert paths


@contextlib.contextmanager
def cuda_autocast():
    """torch.autocast("cuda", bfloat16), which turns itself off where there is no GPU."""
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_dtype("cuda", torch.bfloat16)
    torch.set_autocast_enabled("cuda", True)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", before)
        torch.clear_autocast_cache()


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_autocast(name, dtype, paths):
    """Without a GPU, gemskit's tensors only claim to be on one. The dtypes are aten's on CUDA."""
    ours, theirs = CALLS[name]
    casts = dict.fromkeys(
        ["log_prob", "softmax", "log_softmax", "upsample_nearest1d"], torch.float32
    )
    casts["addmv"] = torch.bfloat16
    cast = dtype if dtype == torch.float64 else casts.get(name, dtype)
    x = matrix(dtype=dtype, requires_grad=True)
    with cuda_autocast():
        assert DEVICE == "cpu" or theirs(x).dtype == cast
        with mock.patch.object(torch.Tensor, "is_cuda", True):
            result = ours(x)
    assert_close(result, theirs(x.to(cast)), rtol=0.02, atol=0.02)  # the dtypes too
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


def with_default_device(function, x):
    with torch.device("meta"):
        result = function(x)
    return result, *torch.autograd.grad(weighted(result), x)


BY_ATEN = {
    "vmap": lambda f, x: torch.vmap(f)(torch.stack([x, x.cos()])),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x.cos(),)),
    "jacrev": lambda f, x: torch.func.jacrev(f)(x),
    "functionalize": lambda f, x: torch.func.functionalize(f)(x),
    "forward AD": dual,
    "meta": lambda f, x: tuple(f(x.to("meta")).shape),
    "fake": on_fake,
    "subclass": lambda f, x: f(TwoTensor(x.cos(), x)).b,
}
BY_KERNELS = {
    "make_fx": lambda f, x: make_fx(f)(x.cos())(x),
    "make_fx before dispatch": lambda f, x: make_fx(f, pre_dispatch=True)(x.cos())(x),
    "default device": lambda f, x: with_default_device(f, x.requires_grad_()),
    "parameter": lambda f, x: f(torch.nn.Parameter(x)),
    "lazy zero gradient": lambda f, x: with_gradient(lambda x: f(x).sgn(), x.requires_grad_()),
    "inference mode": lambda f, x: torch.inference_mode()(f)(x),
}


@each_op
@pytest.mark.parametrize("name", BY_ATEN | BY_KERNELS)
@pytest.mark.filterwarnings("ignore")
def test_transform(ours, theirs, name, paths):
    x, transform = matrix(), (BY_ATEN | BY_KERNELS)[name]
    assert_close(transform(ours, x), transform(theirs, x))
    assert bool(paths) == (name in BY_KERNELS)


@each_name
@pytest.mark.parametrize("transform", ["vmap", "jvp", "jacrev", "forward AD"])
@pytest.mark.filterwarnings("ignore")
def test_a_registered_op_under_a_transform(name, transform, paths):
    x, transform = matrix(), BY_ATEN[transform]
    assert_close(transform(registered(name, x), x), transform(CALLS[name][1], x))


@pytest.mark.parametrize("length", [8, 20000])
def test_a_registered_softmax_may_narrow(length, paths):
    x = matrix(2, length, dtype=torch.float64)
    assert_close(torch.ops.gemskit.softmax(x, 1, torch.float32), x.softmax(1).float())
    assert paths


def test_a_registered_softmax_refuses_an_integer_result(paths):
    with pytest.raises(RuntimeError, match="dtype must be a floating-point type"):
        torch.ops.gemskit.softmax(matrix(), 1, torch.int32)


def test_the_gradient_of_a_registered_op_conjugates(paths):
    x = matrix(dtype=torch.complex64, requires_grad=True)
    calls = registered("addmv", x.real), CALLS["addmv"][1]
    ours, theirs = (lambda x, f=f: f(x).abs() for f in calls)
    assert_close(with_gradient(ours, x), with_gradient(theirs, x))


@each_op
def test_a_gradients_node_says_whose_it_is(ours, theirs, paths):
    assert "gemskit" in ours(matrix(requires_grad=True)).grad_fn.name().lower()


@pytest.mark.parametrize("name", ["vmap", "jvp", "forward AD"])
@pytest.mark.filterwarnings("ignore")
def test_an_empty_out_is_resized_under_a_transform(name, paths):
    x, transform = matrix(), BY_ATEN[name]
    result = transform(lambda x: gemskit.addmv(x[:, 0], x, x[0], out=x.new_empty(0)), x)
    assert_close(result, transform(lambda x: torch.addmv(x[:, 0], x, x[0]), x))


def test_dtypes_that_no_kernel_takes_go_to_aten(paths):
    x = matrix(dtype=torch.complex64, requires_grad=True)
    for name in ("addmv", "slice_backward", "unfold_backward"):
        ours, theirs = (lambda x, f=f: f(x).abs() for f in CALLS[name])
        compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
        assert_close(
            [with_gradient(f, x) for f in (ours, compiled)], [with_gradient(theirs, x)] * 2
        )
    assert not paths


@pytest.mark.filterwarnings("ignore")
def test_a_vectorized_jacobian_of_addmv_without_its_product(paths):
    def addmv(*tensors):
        return gemskit.addmv(*tensors, beta=2, alpha=0)

    inputs = matrix()[:, 0], matrix(), matrix()[0]
    of_bias, of_mat, of_vec = torch.autograd.functional.jacobian(addmv, inputs, vectorize=True)
    assert torch.equal(of_bias, 2 * torch.eye(5, device=DEVICE))
    assert not of_mat.any() and not of_vec.any()


@each_op
def test_threads(ours, theirs, paths):
    inputs = [matrix(cols=4 * (1 + n % 3)) for n in range(12)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(ours, inputs)), list(map(theirs, inputs)))
    assert paths


@each_op
def test_a_cached_plan_keeps_no_tensor_alive(ours, theirs, paths):
    x = matrix(requires_grad=True)
    # Autograd's thread for a GPU may hold a gradient a moment longer, after aten's ops too.
    with torch.autograd.set_multithreading_enabled(False):
        results = with_gradient(ours, x)
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (x, *results)]
    assert all(storage() is not None for storage in storages)
    del x, results
    gc.collect()
    assert any(gemskit._plans.values()) and all(storage() is None for storage in storages)


def test_an_op_that_the_kernel_file_lacks_goes_to_aten(paths, monkeypatch):
    monkeypatch.delattr(gemskit._load("nvidia"), "softmax_backward")
    (ours, theirs), x = CALLS["softmax"], matrix(requires_grad=True)
    expected = with_gradient(theirs, x)
    assert_close(with_gradient(ours, x), expected)
    with gemskit.use_gems() as served:
        assert_close(with_gradient(theirs, x), expected)
    assert served == {"softmax": 1} and paths and not any("backward" in path for path in paths)


def test_a_launch_happens_on_the_tensors_device(monkeypatch):
    """With fakes, since it would take two GPUs."""
    events = []

    @contextlib.contextmanager
    def device(index):
        events.append(f"enter {index}")
        yield
        events.append("exit")

    monkeypatch.setattr(gemskit, "_interpreted", lambda: False)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "device", device)
    for index in (0, 1):
        gemskit._on_device(torch.device("cuda", index), lambda: events.append("launch"))()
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
def test_long_rows_finish_with_the_same_bits_on_a_crowded_gpu(paths):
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
    assert paths


@gpu
@each_op
def test_one_plan_serves_aligned_and_unaligned_pointers(ours, theirs, paths):
    buffer = matrix(1, 41)[0]
    for offset in (1, 0, 0, 1):
        x = buffer[offset : offset + 40].view(5, 8)
        assert_close(ours(x), theirs(x))
    assert paths


@pytest.mark.skipif(DEVICE != "cpu" or not INTERPRETED, reason="checks the interpreter's own watch")
def test_the_storage_watch_catches_a_stray_access(paths):
    launch = gemskit._load("nvidia").softmax(matrix(5, 8), 1, torch.float32, 1.0)
    with pytest.raises(Exception, match="outside every tensor"):
        launch(matrix(5, 8), matrix(4, 8))
