"""Which file serves which device, with Triton's drivers faked."""

import os
import subprocess
import sys
import types
from unittest import mock

import pytest
import torch
import triton
from torch.fx.experimental.proxy_tensor import make_fx
from triton.backends.compiler import GPUTarget
from triton.runtime.errors import PTXASError

import gemskit
from examples import Module, copy_release, python
from test_gemskit import DEVICE, gpu

NVIDIA, KUNLUNXIN = GPUTarget("cuda", 90, 32), GPUTarget("xpu", 3, 1)
INTEL, SPACEMIT = GPUTarget("xpu", {}, 32), GPUTarget("cpu", "spacemit-a100", 0)


def driver_for(target):
    return mock.Mock(get_current_target=mock.Mock(return_value=target))


class Drivers:
    """triton.runtime.driver"""

    def __init__(self, target):
        self.current = target and driver_for(target)

    @property
    def active(self):
        if self.current is None:
            raise RuntimeError("0 active drivers")
        return self.current

    def set_active(self, driver):
        self.current = driver


@pytest.fixture
def machine(monkeypatch):
    """Call it with Triton's current target and its backends' keys, and what a trial launch does."""

    def install(target, *keys, trial=lambda x: None):
        drivers, zeros = Drivers(target), torch.zeros
        for name in gemskit._BACKENDS[:3]:
            monkeypatch.setattr(gemskit._load(name), "trial", trial)
        monkeypatch.setattr(torch, "zeros", lambda size, dtype, device: zeros(size, dtype=dtype))
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
        monkeypatch.setattr(triton.runtime, "driver", drivers)
        monkeypatch.setattr(triton.backends, "backends", dict.fromkeys(keys))
        for key in {"spine_triton", "spacemit"} & set(keys):
            module = types.SimpleNamespace(CPUDriver=lambda: driver_for(SPACEMIT))
            monkeypatch.setitem(sys.modules, f"triton.backends.{key}.driver", module)
        return drivers

    for name in gemskit._BACKENDS[:3]:  # as the other tests need them, before anything is faked
        gemskit._load(name)
    for variable in ("TRITON_INTERPRET", "GEMSKIT_BACKEND"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(gemskit, "_interpreted", gemskit._interpreted.__wrapped__)
    return install


@pytest.fixture(autouse=True)
def fresh_start():
    def forget():
        gemskit._choose.cache_clear()
        gemskit._warn_once.cache_clear()
        gemskit._plans.clear()

    forget()
    yield
    forget()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "device, target, keys, expected",
    [
        ("cuda", NVIDIA, ["nvidia", "amd"], "nvidia"),
        ("cuda:1", GPUTarget("hip", "gfx942", 64), ["nvidia", "amd"], "aten"),
        ("cuda", KUNLUNXIN, ["xpu"], "kunlunxin"),
        ("cuda", GPUTarget("cuda", 3, 1), ["xpu"], "kunlunxin"),
        ("cuda", GPUTarget("a name of the user's", 3, 1), ["xpu"], "kunlunxin"),
        ("xpu", INTEL, ["intel"], "aten"),
        ("cuda", INTEL, ["intel"], "aten"),
        ("cpu", SPACEMIT, ["spine_triton"], "spacemit"),
        ("cpu", None, ["spine_triton"], "spacemit"),
        ("cpu", None, ["spacemit"], "spacemit"),
        ("cpu", GPUTarget("cpu", "x86_64", 0), ["cpu"], "aten"),
        ("cpu", None, ["nvidia", "amd"], "aten"),
        ("cpu", NVIDIA, ["nvidia", "amd"], "aten"),
        ("cpu", KUNLUNXIN, ["xpu"], "aten"),
        ("mps", None, [], "aten"),
        ("meta", NVIDIA, ["nvidia"], "aten"),
    ],
)
def test_who_serves(machine, device, target, keys, expected):
    machine(target, *keys)
    assert gemskit.backend(device) == gemskit.backend(torch.device(device)) == expected


def test_spacemits_driver_is_activated(machine):
    drivers = machine(None, "spine_triton")
    gemskit.backend(torch.ones(1))
    assert drivers.active.get_current_target() == SPACEMIT


def test_the_self_check_leaves_the_interpreter_off_on_a_host_that_drives_spacemit(tmp_path):
    (tmp_path / "triton" / "backends" / "spine_triton").mkdir(parents=True)
    (tmp_path / "triton" / "__init__.py").touch()
    script = """
import os, sys, gemskit
sys.path.insert(0, sys.argv[1])
os.environ.pop("TRITON_INTERPRET", None)
gemskit._choose = lambda device: print("interpreter:", gemskit._interpreted()) or ("aten", None)
gemskit._self_check()
"""
    assert "interpreter: False" in python(script, tmp_path, CUDA_VISIBLE_DEVICES="")


def test_the_choice_is_made_once_per_device(machine):
    drivers = machine(NVIDIA, "nvidia", trial=(trial := mock.Mock()))
    assert [gemskit.backend("cuda:0") for _ in range(3)] == ["nvidia"] * 3
    assert drivers.active.get_current_target.call_count == trial.call_count == 1


def no_kernel_file(monkeypatch, folder):
    monkeypatch.setattr(gemskit, "__file__", str(folder / "gemskit.py"))
    monkeypatch.setattr(gemskit, "_load", gemskit._load.__wrapped__)


def old_triton(monkeypatch, folder):
    monkeypatch.setattr(triton, "__version__", "3.1.0")
    monkeypatch.setattr(gemskit, "_load", gemskit._load.__wrapped__)


def old_kernel_file(monkeypatch, folder):
    no_kernel_file(monkeypatch, folder)
    copy_release("f3dd4e6", "kernels_nvidia.py", folder)
    monkeypatch.setitem(sys.modules, "gemskit.kernels_nvidia", None)  # so that ours comes back


FAILURES = {  # the remedy that the warning names, and how to cause it
    "pip install triton": lambda patch, _: patch.setitem(sys.modules, "triton", None),
    "kernels_nvidia.py is missing. Copy it": no_kernel_file,
    "kernels_nvidia.py is of another version. Copy": old_kernel_file,
    "Install 3.6": old_triton,
    "Kunlunxin's Triton": lambda patch, _: patch.setitem(sys.modules, "torch_xmlir", mock.Mock()),
}


@pytest.mark.parametrize("remedy", FAILURES)
def test_a_failed_start_gives_aten_and_one_warning(machine, remedy, monkeypatch, tmp_path):
    machine(NVIDIA, "nvidia")
    FAILURES[remedy](monkeypatch, tmp_path)
    with pytest.warns(RuntimeWarning, match=remedy) as warned:
        assert {gemskit.backend(device) for device in ("cuda", "cuda:0", "cuda:1")} == {"aten"}
    assert len(warned) == 1

    gemskit._choose.cache_clear()
    monkeypatch.setenv("GEMSKIT_BACKEND", "nvidia")
    with pytest.raises(RuntimeError, match=remedy):
        gemskit.backend("cuda")


def run(program):
    return lambda x: subprocess.check_call([program], env={"PATH": "/no/such/folder"})


def fail(error):
    return mock.Mock(side_effect=error)


def no_cache(x):
    with mock.patch.dict(os.environ, TRITON_CACHE_DIR=f"{os.devnull}/cache"):
        triton.runtime.cache.get_cache_manager("00")


NEW_NUMPY = TypeError("only 0-dimensional arrays can be converted to Python scalars")
NO_COMPILER = RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")
OLD_DRIVER = RuntimeError("Triton Error [CUDA]: device kernel image is invalid")
OLD_CARD = PTXASError("Feature '.evict_last' requires .target sm_70 or higher")


@pytest.mark.parametrize(
    "device, target, key, trial, remedy",
    [
        ("cuda", GPUTarget("cuda", 61, 32), "nvidia", fail(OLD_CARD), "GPU of sm_70 or later"),
        ("cuda", NVIDIA, "nvidia", fail(OLD_DRIVER), "Update the driver, or set TRITON_PTXAS"),
        ("cuda", NVIDIA, "nvidia", fail(NO_COMPILER), "Install gcc"),
        ("cuda", NVIDIA, "nvidia", run("my-cc"), "Install gcc.*set CC"),
        ("cuda", NVIDIA, "nvidia", no_cache, "Set TRITON_CACHE_DIR"),
        ("cuda", NVIDIA, "nvidia", fail(NEW_NUMPY), "numpy<2.4"),
        ("cuda", KUNLUNXIN, "xpu", fail(NO_COMPILER), r"Install g\+\+"),
        ("cpu", SPACEMIT, "spine_triton", run("g++"), r"Install g\+\+"),
        ("cuda", NVIDIA, "nvidia", fail(ValueError("no reason known")), "no reason known. Using"),
    ],
)
def test_a_failed_trial_gives_aten_and_its_remedy(machine, device, target, key, trial, remedy):
    machine(target, key, trial=trial)
    with pytest.warns(RuntimeWarning, match=remedy) as warned:
        assert {gemskit.backend(name) for name in (device, f"{device}:0")} == {"aten"}
    assert len(warned) == 1


@pytest.mark.filterwarnings("error")
def test_a_triton_with_its_own_compiler_is_accepted(machine, monkeypatch):
    machine(NVIDIA, "nvidia")
    monkeypatch.setenv("PATH", os.devnull)
    monkeypatch.delenv("CC", raising=False)
    assert gemskit.backend("cuda") == "nvidia"


def test_a_triton_that_fails_to_import_on_a_cpu_gives_the_warning(machine, monkeypatch, tmp_path):
    (tmp_path / "triton.py").write_text("raise ImportError('libspine.so is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "triton")
    with pytest.warns(RuntimeWarning, match=r"libspine\.so is missing") as warned:
        assert gemskit.backend("cpu") == "aten"
    assert len(warned) == 1


def test_a_trial_that_runs_out_of_memory_is_tried_again(machine):
    machine(NVIDIA, "nvidia", trial=fail([torch.cuda.OutOfMemoryError(), None]))
    with pytest.raises(torch.cuda.OutOfMemoryError):
        gemskit.backend("cuda")
    assert gemskit.backend("cuda") == "nvidia"


def under_fake_mode(function, x):
    with torch._subclasses.FakeTensorMode() as mode:
        function(mode.from_tensor(x))


def under_function_mode(function, x):
    heard = []

    class Listener(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            heard.append(function)
            return function(*args, **kwargs or {})

    with Listener():
        function(x)
    return str(heard)


WATCHERS = {  # some return what they recorded
    "fake mode": under_fake_mode,
    "function mode": under_function_mode,
    "make_fx": lambda f, x: make_fx(f)(x).code,
    "export": lambda f, x: torch.export.export(Module(f), (x,), strict=False).graph_module.code,
    "jit.trace": lambda f, x: torch.jit.trace(f, x, check_trace=False).code,
    "grad": lambda f, x: torch.func.grad(f)(x),
    "functionalize": lambda f, x: torch.func.functionalize(f)(x),
    "compile": lambda f, x: torch.compile(f, backend="eager")(x),
}
if not hasattr(torch.jit, "trace"):
    del WATCHERS["jit.trace"]


@pytest.mark.parametrize("watch", WATCHERS.values(), ids=WATCHERS)
@pytest.mark.filterwarnings("ignore", "error:gemskit")
def test_the_real_trial_is_unseen_by_whatever_watches_the_first_call(watch, monkeypatch):
    def first_call(x):
        return x.sum() * (gemskit.backend(x) == "nvidia")

    file = gemskit._load("nvidia")
    monkeypatch.setattr(file, "trial", trial := mock.Mock(wraps=file.trial))
    recorded = watch(first_call, torch.ones(2, device=DEVICE))
    [[x]] = [call.args for call in trial.call_args_list]
    assert type(x) is torch.Tensor and x.data_ptr() and x.device.type == DEVICE
    assert not isinstance(recorded, str) or "zeros" not in recorded


CAPTURE = """
import torch, gemskit
x, graph = torch.randn(5, 8, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = gemskit.softmax(x)
x.normal_()
graph.replay()
torch.testing.assert_close(y, x.softmax(1))
print(gemskit.backend(x))
"""


@gpu
def test_the_very_first_call_may_be_captured_in_a_cuda_graph():
    assert python(CAPTURE) == "nvidia\n"


@gpu
def test_a_missing_compiler_is_found_by_a_real_trial(tmp_path):
    script = """
import torch, gemskit, pytest
with pytest.warns(RuntimeWarning, match="Install gcc"):
    print(gemskit.softmax(torch.zeros(2, device="cuda")).tolist(), gemskit.backend("cuda"))
"""
    output = python(script, CC=str(tmp_path / "cc"), TRITON_CACHE_DIR=str(tmp_path))
    assert output == "[0.5, 0.5] aten\n"


def test_the_environment_forces_the_choice(machine, monkeypatch):
    machine(NVIDIA, "nvidia")
    for name in gemskit._BACKENDS:
        gemskit._choose.cache_clear()
        monkeypatch.setenv("GEMSKIT_BACKEND", name)
        assert (gemskit.backend("cuda"), gemskit.backend("meta")) == (name, "aten")
    monkeypatch.setenv("GEMSKIT_BACKEND", "spacemit")
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
        gemskit.softmax(torch.ones(2))
    monkeypatch.setenv("GEMSKIT_BACKEND", "amd")
    with pytest.raises(ValueError, match=r"'amd'.*nvidia, kunlunxin, spacemit, aten"):
        gemskit.softmax(torch.ones(2))


@pytest.mark.parametrize("forced", ["", "nvidia"])
def test_the_switch_covers_the_cpu_only_if_a_file_serves_it(machine, monkeypatch, forced):
    machine(NVIDIA, "nvidia")
    monkeypatch.setenv("GEMSKIT_BACKEND", forced)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with gemskit.use_gems():
        assert "aten/_softmax/CPU" not in torch.library._impls


def test_the_switch_refuses_a_forced_file_that_can_serve_no_device(machine, monkeypatch):
    machine(NVIDIA, "nvidia")
    monkeypatch.setenv("GEMSKIT_BACKEND", "nvidia")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
        gemskit.enable()
    assert not gemskit._switch.on
