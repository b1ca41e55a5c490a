"""Which file serves which device, with Triton's drivers faked."""

import os
import sys
import types
from unittest import mock

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

import gemskit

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
    """Call it with Triton's current target and its backends' keys."""

    def install(target, *keys):
        drivers = Drivers(target)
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
    forgetters = (gemskit._choose.cache_clear, gemskit._warn_once.cache_clear, gemskit._plans.clear)
    [forget() for forget in forgetters]
    yield install
    [forget() for forget in forgetters]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "device, target, keys, expected",
    [
        ("cuda", NVIDIA, ["nvidia", "amd"], "nvidia"),
        ("cuda:1", GPUTarget("hip", "gfx942", 64), ["nvidia", "amd"], "aten"),
        ("cuda", KUNLUNXIN, ["xpu"], "kunlunxin"),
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


def test_spacemits_driver_is_activated_unless_it_is_already(machine):
    drivers = machine(None, "spine_triton")
    gemskit.backend(torch.ones(1))
    assert drivers.active.get_current_target() == SPACEMIT
    gemskit._choose.cache_clear()
    before = drivers.active
    gemskit.backend("cpu")
    assert drivers.active is before


def test_the_choice_is_made_once_per_device(machine):
    drivers = machine(NVIDIA, "nvidia")
    assert [gemskit.backend("cuda:0") for _ in range(3)] == ["nvidia"] * 3
    assert drivers.active.get_current_target.call_count == 1


def no_kernel_file(monkeypatch, folder):
    monkeypatch.setattr(gemskit, "__file__", str(folder / "gemskit.py"))
    monkeypatch.setattr(gemskit, "_load", gemskit._load.__wrapped__)


def old_triton(monkeypatch, folder):
    monkeypatch.setattr(triton, "__version__", "3.1.0")
    monkeypatch.setattr(gemskit, "_load", gemskit._load.__wrapped__)


def new_numpy(monkeypatch, folder):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(triton, "__version__", "3.6.0")
    monkeypatch.setattr("numpy.__version__", "2.4.0")


FAILURES = {  # the remedy that the warning names, and how to cause it
    "pip install triton": lambda patch, _: patch.setitem(sys.modules, "triton.backends", None),
    "Install gcc": lambda patch, folder: patch.setenv("CC", str(folder / "cc")),
    "TRITON_CACHE_DIR": lambda patch, _: patch.setenv("TRITON_CACHE_DIR", f"{os.devnull}/cache"),
    "kernels_nvidia.py is missing. Copy it": no_kernel_file,
    "Install 3.6": old_triton,
    "numpy<2.4": new_numpy,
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
