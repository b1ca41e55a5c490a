"""Sections can be deleted from gemskit.py and from a kernel file, and none is missing from ours."""

import builtins
import dis
import importlib.util
import inspect
import re
import shutil
import sys
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import examples
import gemskit
import test_gemskit
from examples import CALLS, matrix, with_gradient
from test_copying import ROOT, python
from test_gemskit import FLOATS, INTERPRETED, KNOBS, KNOWN, OPS, served_by, written_for

FAMILIES = [
    "log_prob",
    "softmax",
    "addmv",
    "upsample_nearest1d",
    "slice_backward",
    "unfold_backward",
]
SWITCH, SELF_CHECK, SHARED = "The switch", "The self-check", "What the other ops share"
ODD_ROWS, LONG_ROWS, MORE_TILES = "odd rows", "long rows", "More tiles"
each_file = pytest.mark.parametrize("file", FLOATS)


def trimmings(sections):
    """By name, the sections to delete: each in turn, then all but one op's."""
    all_but = {f"only {op}": set(sections) - {op} for op in FAMILIES}
    return {f"no {name}": {name} for name in sections} | all_but


OF_KERNELS = trimmings(FAMILIES)
OF_KERNELS["the least"] = OF_KERNELS["only softmax"] | {MORE_TILES}
OF_GEMSKIT = trimmings([*FAMILIES, SWITCH, SELF_CHECK])
OF_GEMSKIT["the least"] = OF_GEMSKIT["only softmax"] | {SHARED}
OF_GEMSKIT["the loss alone"] = OF_GEMSKIT["only log_prob"] | {SHARED}
OF_GEMSKIT["the least, and the self-check"] = OF_GEMSKIT["the least"] - {SELF_CHECK}


def trim(name, deleted, folder):
    """Write a file less some sections, each of which runs from its heading to the next."""
    top, *sections = re.split(r"(?m)^(?=# ---- )", (ROOT / name).read_text())
    by_title = {re.match(r"# ---- (.+?)(:| -)", section)[1]: section for section in sections}
    assert deleted - {"log_prob", MORE_TILES} <= by_title.keys()  # which the vendors' files lack
    deleted = deleted | {ODD_ROWS, LONG_ROWS} if "softmax" in deleted else deleted
    kept = [section for title, section in by_title.items() if title not in deleted]
    (folder / name).write_text(top + "".join(kept))
    return folder / name


def globals_read(code):
    yield from (i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL")
    for inner in filter(inspect.iscode, code.co_consts):
        yield from globals_read(inner)


def load(path):
    """Import a trimmed file, which must have what every branch of every function reads."""
    spec = importlib.util.spec_from_file_location("trimmed", path)
    with mock.patch.dict(sys.modules, trimmed=(module := importlib.util.module_from_spec(spec))):
        spec.loader.exec_module(module)
    needed = set(globals_read(compile(path.read_text(), path, "exec")))
    assert needed - vars(module).keys() - vars(builtins).keys() == set()
    return module


def ops_without(deleted, file="nvidia"):
    return [op for op in OPS if written_for(file, op) and not any(name in op for name in deleted)]


@each_file
def test_our_own_files_are_whole_so_nothing_is_skipped(file):
    assert file in test_gemskit.FILES
    assert test_gemskit.ops_of(file) == ops_without([], file)
    assert OPS.keys() | {"log_prob_backward"} == gemskit._OPS.keys()


def test_every_knob_turns_something():
    assert KNOBS.keys() <= vars(gemskit._load("nvidia")).keys()


@pytest.mark.parametrize("trimming", OF_GEMSKIT)
def test_a_trimmed_gemskit(tmp_path, monkeypatch, capsys, paths, trimming):
    deleted = OF_GEMSKIT[trimming]
    trimmed, ops = load(trim("gemskit.py", deleted, tmp_path)), ops_without(deleted)
    trimmed._choose = gemskit._choose
    monkeypatch.setattr(examples, "gemskit", trimmed)
    assert [op for op in OPS if hasattr(trimmed, op)] == ops
    assert [op for op in trimmed._OPS if op in OPS] == ops
    assert all(hasattr(trimmed, name) for name in trimmed.__all__)
    x = matrix(requires_grad=True)
    for ours, theirs in map(CALLS.get, ops):
        assert_close(with_gradient(ours, x), with_gradient(theirs, x))
    assert len(paths) >= len(ops)

    assert hasattr(trimmed, "use_gems") == (SWITCH not in deleted)
    if SWITCH not in deleted:
        with trimmed.use_gems() as served, torch.no_grad():
            for _, theirs in CALLS.values():
                theirs(x)
        assert set(served) == set(ops) - {"log_prob"}
    if SELF_CHECK not in deleted:
        # Other tests run the checks themselves. This one is about which ops get a line.
        monkeypatch.setattr(trimmed, "_check_op", lambda op, x: (True, "ok"))
        assert trimmed._self_check()
        assert set(re.findall(r"(?m)^(\w+) .* ok$", capsys.readouterr().out)) == set(trimmed._OPS)


@pytest.mark.parametrize("trimming", OF_KERNELS)
@each_file
def test_a_trimmed_kernel_file(tmp_path, file, trimming):
    kernels = load(trim(f"kernels_{file}.py", OF_KERNELS[trimming], tmp_path))
    ops = ops_without(OF_KERNELS[trimming], file)
    assert [op for op in OPS if hasattr(kernels, op)] == ops
    if not INTERPRETED:  # the rest is the same on a GPU, which would compile every kernel again
        return

    kernels._bind = test_gemskit.watched(kernels._bind)
    with mock.patch.object(test_gemskit, "kernel_file", lambda file: kernels):
        for op in OPS:
            with served_by(file):
                _, verdict = gemskit._check_op(op, matrix(2, 40))
            assert verdict.endswith("ok" if op in ops else "aten serves it")
            if not written_for(file, op):
                continue
            try:
                test_gemskit.test_known_answer(file, [known[0] for known in KNOWN].index(op))
            except pytest.skip.Exception as skip:
                assert op not in ops and f"has no {op}," in skip.msg
            else:
                assert op in ops


def test_without_their_section_aten_serves_long_rows(tmp_path):
    kernels = load(trim("kernels_nvidia.py", {LONG_ROWS}, tmp_path))
    kernels._bind = test_gemskit.watched(kernels._bind)
    with mock.patch.object(test_gemskit, "kernel_file", lambda file: kernels):
        for length, launches in (16384, 2), (16385, 0):
            x = matrix(1, length, requires_grad=True)
            with served_by("nvidia") as paths:
                result = with_gradient(gemskit.softmax, x)
            assert_close(result, with_gradient(lambda x: x.softmax(1), x))
            assert len(paths) == launches


@pytest.mark.parametrize(
    "of_gemskit, of_kernels, selection, reasons",
    [
        (set(), set(FAMILIES), "", ["kernels_nvidia.py has no addmv, so aten serves it"]),
        (
            OF_GEMSKIT["the least"],
            OF_KERNELS["only softmax"] | {ODD_ROWS, LONG_ROWS},
            "not (matches_aten and 16 or same_bits and 16 or log_ or resident or peeled)",
            ["gemskit.py has no addmv", "kernels_nvidia.py has no long rows"],
        ),
    ],
    ids=["no kernel", "the least"],
)
def test_the_tests_pass_beside_trimmed_files_and_say_what_they_skip(
    tmp_path, of_gemskit, of_kernels, selection, reasons
):
    shutil.copy(ROOT / "test_gemskit.py", tmp_path)
    trim("gemskit.py", of_gemskit, tmp_path)
    trim("kernels_nvidia.py", of_kernels, tmp_path)
    output = python(tmp_path, "-m", "pytest", "-rs", "-k", selection, PYTEST_ADDOPTS=None)
    assert all(reason in output for reason in reasons) and " passed" in output
