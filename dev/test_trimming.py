"""Any sections can be deleted from a kernel file, and none is missing from ours."""

import builtins
import dis
import importlib.util
import inspect
import re
import shutil
from unittest import mock

import pytest
from test_copying import ROOT, copy, python

import gemskit
import test_gemskit
from test_gemskit import FLOATS, INTERPRETED, KNOBS, KNOWN, OPS, served_by

SECTIONS = ["softmax", "addmv", "upsample_nearest1d", "slice_backward", "unfold_backward"]
TRIMMINGS = {f"no {name}": [other for other in SECTIONS if other != name] for name in SECTIONS}
TRIMMINGS |= {f"only {name}": [name] for name in SECTIONS}
each_file = pytest.mark.parametrize("file", FLOATS)


def trimmed(file, kept):
    source = (ROOT / f"kernels_{file}.py").read_text()
    top, *rest = re.split(rf"(?m)^# ---- ({'|'.join(SECTIONS)}) -+$", source)
    sections = dict(zip(rest[::2], rest[1::2], strict=True))
    assert list(sections) == SECTIONS
    return top + "".join(sections[name] for name in kept)


def globals_read(code):
    yield from (i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL")
    for inner in filter(inspect.iscode, code.co_consts):
        yield from globals_read(inner)


@each_file
def test_our_own_files_are_whole_so_nothing_is_skipped(file):
    assert file in test_gemskit.FILES
    assert test_gemskit.ops_of(file) == list(OPS) and OPS.keys() == gemskit._OPS.keys()


def test_every_knob_turns_something():
    assert KNOBS.keys() <= vars(gemskit._load("nvidia")).keys()


@pytest.mark.parametrize("kept", TRIMMINGS.values(), ids=list(TRIMMINGS))
@each_file
def test_a_trimmed_file(tmp_path, capsys, file, kept):
    source = trimmed(file, kept)
    (path := tmp_path / f"kernels_{file}.py").write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(kernels := importlib.util.module_from_spec(spec))
    needed = set(globals_read(compile(source, path, "exec")))  # by every branch of every function
    assert not needed - vars(kernels).keys() - vars(builtins).keys()
    ops = [op for op in OPS if any(name in op for name in kept)]
    assert [op for op in OPS if hasattr(kernels, op)] == ops
    if not INTERPRETED:  # the rest is the same on a GPU, which would compile every kernel again
        return

    kernels._bind = test_gemskit.watched(kernels._bind)
    with mock.patch.object(test_gemskit, "kernel_file", lambda file: kernels):
        with served_by(file, *ops):
            assert gemskit._self_check()
        report = capsys.readouterr().out
        for op in OPS:
            assert bool(re.search(rf"(?m)^{op} .*aten serves it", report)) == (op not in ops)
            row = [known[0] for known in KNOWN].index(op)
            try:
                test_gemskit.test_known_answer(file, row)
            except pytest.skip.Exception as skip:
                assert op not in ops and f"has no {op}," in skip.msg
            else:
                assert op in ops


@pytest.mark.parametrize(
    "kept, selection", [([], ""), (["softmax"], "cached or offsets or out_of or rank_64")]
)
def test_the_tests_pass_beside_a_trimmed_file_and_say_what_they_skip(tmp_path, kept, selection):
    shutil.copy(ROOT / "test_gemskit.py", copy(tmp_path))
    (tmp_path / "kernels_nvidia.py").write_text(trimmed("nvidia", kept))
    output = python(tmp_path, "-m", "pytest", "-rs", "-k", selection, PYTEST_ADDOPTS=None)
    assert "kernels_nvidia.py has no addmv, so aten serves it" in output and " passed" in output
