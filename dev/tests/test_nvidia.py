"""kernels_nvidia.py on cards that are not here, in its PTX, and in the ways that it launches."""

import ast
import concurrent.futures
import functools
import json
import math
import random
import re
import subprocess
import sys
import threading
from unittest import mock

import pytest
import torch
import triton
from torch.testing import assert_close

import gemskit
from examples import CALLS, ROOT, each_op, matrix, python
from test_gemskit import DEVICE, FLOATS, gpu, served_by

KERNELS = set(re.findall(r"def (_gemskit_(?!trial)\w+)", (ROOT / "kernels_nvidia.py").read_text()))


@functools.cache
def plans(*args):
    command = [sys.executable, ROOT / "dev/tests/plans.py", *args]
    return json.loads(subprocess.check_output(command, text=True).splitlines()[-1])


CARDS = {  # only the first has as little as 64 KB. The others share out the dtypes
    "75": ["float16", "bfloat16", "float32", "float64"],
    "80": ["bfloat16"],
    "89": ["float16"],
    "90": ["float32"],
    "120": ["bfloat16", "float64"],
}


@pytest.mark.parametrize("arch", CARDS)
def test_every_kernel_fits_a_card_with_64_kb_of_shared_memory(arch):
    launches = plans("limits", arch, *CARDS[arch])
    wanted = {(kernel, dtype) for kernel in KERNELS for dtype in CARDS[arch]}
    peeled = [kernel for kernel in KERNELS if "peeled" in kernel]  # only half types are
    wanted -= {(kernel, dtype) for kernel in peeled for dtype in ("float32", "float64")}
    assert {(x["kernel"], x["dtype"]) for x in launches} == wanted
    assert [x for x in launches if x["shared"] > 64 * 1024 or x["threads"] > 1024] == []


def test_the_main_paths_move_16_bytes_at_a_time():
    for workload, ptx in plans("ptx").items():
        few_results = workload.startswith("addmv")
        assert re.search(r"ld\.global\S*\.v4", ptx), workload
        assert few_results or re.search(r"st\.global\S*\.v4", ptx), workload


def test_only_the_board_takes_atomics_and_only_strong_accesses_touch_it():
    for workload, ptx in plans("ptx").items():
        atomics = set(re.findall(r"\b(?:atom|red)\.\S+", ptx))
        if "vocab" in workload:
            assert atomics and all(".relaxed." in x and ".exch." in x for x in atomics)
            assert "ld.volatile.global" in ptx
            assert not re.search(r"st\.global\.b32", ptx), (
                "these results are half; the board is not"
            )
        else:
            assert not atomics, workload


def test_a_changing_size_or_window_shares_few_compiles():
    for name, count in plans("variants").items():
        assert 0 < count <= (16 if name.endswith("small") else 40), name


def test_log_prob_compiles_nothing_for_a_new_batch_or_length_and_once_for_any_scale():
    assert set(plans("batches").values()) == {2}  # a forward and a backward


def any_view(rng, shape, dtype):
    """A tensor without memory, with its dims in any order and some of them stepped or padded."""
    strides, stride = [0] * len(shape), 1
    for dim in (
        rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.5 else range(len(shape))
    ):
        strides[-1 - dim] = stride * rng.choice([1, 1, 1, 1, 1, 2, 0])
        stride = max(strides[-1 - dim], stride) * (shape[-1 - dim] + rng.choice([0, 0, 0, 1]))
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def test_real_sizes_get_tiles_that_a_gpu_can_hold():
    """The properties lower the thresholds. Here sizes are real, and calls are only planned."""
    kernels, rng, seen = gemskit._load("nvidia"), random.Random(0), set()

    def bind(kernel, programs, tile, reach, **named):
        seen.add(kernel.fn.__name__)
        elements = math.prod(tile.sides) * kernels._power_of_2(tile.layers) * named.get("FACTOR", 1)
        assert all(n >= 1 and n & (n - 1) == 0 for n in (*tile.sides, tile.warps)), tile
        assert tile.layers >= 1 and tile.warps <= 16 and 0 < programs < 2**31, tile
        assert elements <= min(16384, 128 * 32 * tile.warps), tile
        if "softmax" in kernel.fn.__name__ and other == torch.float64:
            assert tile.registers is None, tile  # its sums would spill

    with mock.patch.object(kernels, "_bind", bind):
        for _ in range(3000):
            sizes = [round(2 ** rng.uniform(0, rng.choice([3, 7, 12, 18]))) for _ in range(4)]
            if math.prod(sizes := [n * rng.choice([1, 8]) for n in sizes]) > 2**32:
                continue
            dtype, other, dim = *rng.choices(FLOATS["nvidia"], k=2), rng.randrange(4)
            x, y = any_view(rng, sizes, dtype), any_view(rng, sizes, dtype)
            step, stretched = rng.choice([1, 2, 3, sizes[3]]), sizes[2] * rng.choice([1, 2, 3, 256])
            kernels.softmax(x, dim, other, 1.0)
            kernels.softmax_backward(x, y, dim, other, 1.0)
            index = x.select(dim, 0).long()
            kernels.log_prob(x, index, dim, -100, 1.0)
            kernels.log_prob_backward(x, index, index, index, dim, -100, 1.0)
            kernels.upsample_nearest1d(x[0], 4 * sizes[3], 0.25)
            kernels.addmv(x[0, 0, :, 0], x[0, 0], x[0, 0, 0], 1.0, 1.0)
            kernels.upsample_nearest1d(x[0], sizes[0], sizes[3] / sizes[0])
            dy = any_view(rng, [*sizes[:2], stretched], dtype)
            kernels.upsample_nearest1d_backward(dy, sizes[2], sizes[2] / stretched)
            kernels.slice_backward(x, dim, sizes[dim] * min(step, 3) + 1, 1, min(step, 3))
            kernels.unfold_backward(x, 1, (sizes[1] - 1) * step + max(sizes[3], step), step)
    assert seen == KERNELS


def test_an_input_with_nearly_all_the_readers_gets_indices_that_cannot_wrap():
    """A masked lane starts at `outputs`, and counts on through the last input's readers."""
    kernels, outputs = gemskit._load("nvidia"), 1_200_000_000
    with mock.patch.object(kernels, "_bind") as bind:
        kernels.upsample_nearest1d_backward(torch.empty(1, 1, outputs, device="meta"), 3, 1.0)
    assert bind.call_args.kwargs["reach"] >= 2 * outputs - 2


def test_a_single_input_with_many_readers_is_not_left_to_one_program():
    kernels, dy = gemskit._load("nvidia"), torch.empty(8, 64, 100_000, device="meta")
    with mock.patch.object(kernels, "_bind") as bind:
        kernels.upsample_nearest1d_backward(dy, 1, 1e-5)
    _, programs, tile = bind.call_args.args
    assert programs >= 32 and tile.sides[2] == 32


@pytest.mark.parametrize("ratio, crowded", [(100.0, 1), (1e-6, 4)])
def test_inputs_that_scales_crowds_get_a_wide_program_each(ratio, crowded):
    kernels, dy = gemskit._load("nvidia"), torch.empty(4, 16, 200_000, device="meta")
    with mock.patch.object(kernels, "_bind") as bind:
        kernels.upsample_nearest1d_backward(dy, 50_000, ratio)
    first, second = bind.call_args_list
    assert first.kwargs["outputs"] < 1000
    assert second.args[1] == 64 * crowded and second.args[2].sides == (1, 1, 1024)


@pytest.mark.parametrize("kept, kernels_run", [(1, 0), (2**17, 1)])
def test_only_a_tiny_slice_of_a_huge_result_goes_to_aten(kept, kernels_run):
    dy = torch.ones(1, 1, device=DEVICE).expand(1, kept)
    with served_by("nvidia") as paths:
        dx = gemskit.slice_backward(dy, [1, 2**20 + 99], 1, 5, 5 + kept, 1)
    assert len(paths) == kernels_run
    assert dx[0, 5 : 5 + kept].all() and dx.sum() == kept


def test_an_argument_that_a_kernel_lacks_is_refused():
    kernels = gemskit._load("nvidia")
    with pytest.raises(TypeError, match="_gemskit_trial has no parameter EXACT"):
        kernels._bind(kernels._gemskit_trial, 1, kernels._Tile(()), 1, sizes=(2,), EXACT=True)


def test_every_cache_is_bounded():
    for module in gemskit._load("nvidia"), gemskit:
        caches = [x for x in vars(module).values() if hasattr(x, "cache_info")]
        assert caches and all(cache.cache_info().maxsize for cache in caches)


def test_long_rows_are_planned_for_the_tensors_own_gpu():
    kernels, x = gemskit._load("nvidia"), torch.empty(1, 2**22, device="meta")
    sizes = {0: 132, 1: 20}
    with (
        mock.patch.object(torch.Tensor, "device", torch.device("cuda", 1)),
        mock.patch.object(torch.cuda, "get_device_properties") as properties,
        mock.patch.object(kernels, "_bind") as bind,
    ):
        properties.side_effect = lambda gpu: mock.Mock(multi_processor_count=sizes[gpu.index])
        kernels.softmax(x, 1, x.dtype, 1.0)
    assert bind.call_args.kwargs["parts"] == 20


def test_a_call_that_compiles_keeps_no_tensor_alive():
    assert plans("freed") == {"compiled": True, "failed": True}


FIRST_CALLS = """
import gc, torch, gemskit
gc.disable()
for length in 1000, 50257:  # the process's first call, and a later one that compiles
    x = torch.randn(64, length, device="cuda", requires_grad=True)
    gemskit.log_softmax(x)
    del x
    assert torch.cuda.memory_allocated() == 0, torch.cuda.memory_allocated()
"""


@gpu
def test_the_first_calls_free_their_memory_at_once(tmp_path):
    python(FIRST_CALLS, TRITON_CACHE_DIR=str(tmp_path))


def test_a_float_argument_has_the_type_of_the_sums():
    assert plans("floats") == {"float16": "f32", "float32": "f32", "float64": "f64"}


@pytest.mark.parametrize("file", FLOATS)
def test_no_parameter_of_a_kernel_has_both_a_default_and_an_annotation(file):
    """Triton 3.6 makes an invalid syntax tree of one, which Python 3.15 refuses."""
    for node in ast.walk(ast.parse((ROOT / f"kernels_{file}.py").read_text())):
        if isinstance(node, ast.FunctionDef) and re.search("jit|_kernel", str(decorators(node))):
            defaulted = node.args.args[len(node.args.args) - len(node.args.defaults) :]
            assert not any(arg.annotation for arg in defaulted), node.name


def decorators(function):
    return list(map(ast.unparse, function.decorator_list))


def test_a_card_before_sm_70_fails_the_trial():
    with mock.patch.object(torch.cuda, "get_device_capability", return_value=(6, 1)):
        with pytest.raises(RuntimeError, match=r"sm_61.*sm_70"):
            gemskit._load("nvidia").trial(mock.Mock(is_cuda=True))


@gpu
@each_op
@pytest.mark.parametrize("raw", [False, True])
def test_both_launches_on_aligned_and_unaligned_pointers(ours, theirs, raw):
    buffer, kernels = matrix(1, 41)[0], gemskit._load("nvidia")
    with served_by("nvidia", _SMALL=0, _RAW_LAUNCH=raw and kernels._RAW_LAUNCH) as paths:
        torch.use_deterministic_algorithms(False)
        for offset in (1, 0, 0, 1):  # one plan serves all four
            x = buffer[offset : offset + 40].view(5, 8)
            assert_close(ours(x), theirs(x))
    assert paths


@gpu
@pytest.mark.parametrize("raw", [False, True])
def test_threads_that_meet_a_new_kernel_at_once(raw):
    kernels, x, together = gemskit._load("nvidia"), matrix(), threading.Barrier(8)

    def call(rows):
        together.wait()
        return gemskit.softmax(x[:rows])

    with served_by("nvidia", _compiled={}, _RAW_LAUNCH=raw and kernels._RAW_LAUNCH) as paths:
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            results = list(pool.map(call, [4, 5] * 4))
        assert_close(results, [x[:4].softmax(1), x.softmax(1)] * 4)
    assert len(paths) == 8


@gpu
@pytest.mark.parametrize("stop", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_a_call_that_is_stopped_while_its_kernel_loads_can_be_made_again(stop):
    x = matrix()
    with served_by("nvidia", "softmax", _compiled={}):
        with mock.patch.object(triton.runtime.driver.active.utils, "load_binary", side_effect=stop):
            with pytest.raises(stop):
                gemskit.softmax(x)
        assert_close(gemskit.softmax(x), x.softmax(1))


@gpu
@pytest.mark.parametrize("name", ["launch_enter_hook", "launch_exit_hook"])
def test_a_hook_hears_each_launch_while_it_is_set(name, paths):
    x, heard, hooks = matrix(), [], getattr(triton.knobs.runtime, name)
    gemskit.softmax(x)
    hooks.add(hook := lambda launch: heard.append(launch.get()["name"]))
    try:
        assert_close(gemskit.softmax(x), x.softmax(1))
    finally:
        hooks.remove(hook)
    gemskit.softmax(x)
    assert heard == ["_gemskit_softmax_resident"]


@gpu
def test_debug_mode_reaches_the_kernels(monkeypatch):
    monkeypatch.setattr(triton.knobs.runtime, "debug", True)
    with served_by("nvidia", "slice_backward", _compiled=(compiled := {})):
        ours, theirs = CALLS["slice_backward"]
        assert_close(ours(x := matrix()), theirs(x))
    assert [kernel.metadata.debug for kernel in compiled.values()] == [True]


@gpu
def test_a_sanitizer_reaches_the_kernels(monkeypatch):
    monkeypatch.setattr(triton.knobs.compilation, "instrumentation_mode", "consan")
    with served_by("nvidia", "slice_backward", _compiled=(compiled := {})):
        ours, theirs = CALLS["slice_backward"]
        assert_close(ours(x := matrix()), theirs(x))
    assert [kernel.metadata.instrumentation_mode for kernel in compiled.values()] == ["consan"]


@gpu
def test_the_quick_launch_works_on_every_triton_that_it_lists():
    kernels = gemskit._load("nvidia")
    kernels.trial(torch.zeros(64, device=DEVICE))
    assert kernels._RAW_LAUNCH == ((3, 6) <= kernels._TRITON <= (3, 9))


@gpu
def test_a_fork_of_triton_with_another_launcher_gets_the_public_launch(monkeypatch):
    class Launcher(triton.runtime.driver.active.launcher_cls):
        def __init__(self, *args):
            self.stock = Launcher.__base__(*args)
            vars(self).update(vars(self.stock), launch=lambda one_argument: None)

        def __call__(self, *args):
            self.stock(*args)

    monkeypatch.setattr(triton.runtime.driver.active, "launcher_cls", Launcher)
    x = matrix()
    with served_by("nvidia", "softmax", _compiled={}, _RAW_LAUNCH=True):
        gemskit._load("nvidia").trial(tried := torch.zeros(64, device=DEVICE))
        assert_close(gemskit.softmax(x), x.softmax(1))
    assert tried.sum() == 2


@gpu
@pytest.mark.parametrize("length", [3, 20000])
def test_bfloat16_keeps_its_smallest_probabilities(length, paths):
    """Flushed to 0, one would make this gradient NaN."""
    logits = torch.full((length,), -89.0, dtype=torch.bfloat16, device=DEVICE)
    logits[:2], teacher = torch.tensor([0, -1]), torch.zeros_like(logits)
    teacher[:2] = 0.5
    probs = gemskit.softmax(logits.requires_grad_())
    assert probs.all() and torch.equal(probs, logits.softmax(0))
    torch.nn.functional.kl_div(probs.log(), teacher, reduction="sum").backward()
    assert logits.grad.isfinite().all()


@gpu
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_a_rows_bits_under_the_switch(name, paths):
    x, half, op = matrix(10000, 4096), matrix(32, 100).half(), getattr(torch, name)
    padded = torch.nn.functional.pad(x[:256, :1000], (0, 37), value=-math.inf)
    with gemskit.use_gems() as served:
        assert torch.equal(op(x[:64], -1), op(x, -1)[:64])
        assert torch.equal(op(x[:256, :1000], -1), op(padded, -1)[:, :1000])
        assert torch.equal(op(half, -1, torch.float32), op(half.float(), -1))
    assert served == {name: 6}


@gpu
@pytest.mark.parametrize("shape, dim", [((300, 100277), 1), ((2, 2**22), 1), ((8192, 520), 0)])
def test_a_part_scanned_by_an_impatient_neighbour_has_the_same_bits(shape, dim):
    x, results = torch.randn(shape, device=DEVICE), []
    for knobs in ({}, {"_PATIENCE": 0}):
        with served_by("nvidia", **knobs) as paths:
            y = gemskit.log_softmax(x, dim)
            results.append(torch.stack([y, gemskit.log_softmax_backward(x, y, dim)]))
        assert len(paths) == 2 and all("split" in path for path in paths)
    assert torch.equal(*results)
