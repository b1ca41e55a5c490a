"""A planted fault of each kind gets a report that explains it, and ends in a test that shows it."""

import dataclasses
import importlib.util
import re
import shutil
from unittest import mock

import pytest

import test_gemskit
from test_copying import ROOT, copy, python, spoil_addmv
from test_gemskit import INTERPRETED, check, sliced, transposed

SOURCE = (ROOT / "kernels_kunlunxin.py").read_text()
CASE = sliced([3, 7], 1, 1, 2, transposed)
WRITE = "tl.zeros_like(dy))\n        _write(dx_ptr + at, dx, stop - at, BLOCK)"
FAULTS = {  # some source, what replaces its first occurrence, and what the report must then say
    "a wrong value": (
        "p == start + k * step", "p <= start + k * step",
        r"3 of 21 elements .*\n +at \[0, 0\] got -?\d\.\d+, wanted 0\.0\n +at \[1, 0\] ",
    ),
    "an access outside storage": (
        "dy_ptr + (o * taken + k) * inner + i)", "dy_ptr + (o * taken + k) * inner + i + 2**40)",
        r"(?s)1024 of 1024 lanes .* outside .*line \d+, in _gemskit_slice_backward\n.* 2\*\*40",
    ),
    "an unwritten element": (
        WRITE, WRITE.replace("stop - at", "stop - at - 2"),
        r"2 of 21 elements were never written\n +at \[2, 5\]\n +at \[2, 6\]\n",
    ),
    "an exception": (
        "// step, taken - 1)", "// stpe, taken - 1)",
        r"NameError.*stpe.*\n.*line \d+, in _gemskit_slice_backward\n.* // stpe",
    ),
}  # fmt: skip


def as_a_test(report):
    return report[report.index("from test_gemskit import") :]


@pytest.mark.skipif(not INTERPRETED, reason="only the interpreter's accesses are guarded")
@pytest.mark.parametrize("fault", FAULTS)
def test_a_report_explains_its_fault_and_ends_in_a_test(tmp_path, fault):
    old, new, explanation = FAULTS[fault]
    (path := tmp_path / "kernels_kunlunxin.py").write_text(SOURCE.replace(old, new, 1))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(faulty := importlib.util.module_from_spec(spec))
    faulty._bind = test_gemskit.watched(faulty._bind)
    planted = mock.patch.object(test_gemskit, "kernel_file", lambda file: faulty)

    with planted, pytest.raises(AssertionError) as failure:
        check(CASE, "kunlunxin")
    report = str(failure.value)
    assert report.startswith("kernels_kunlunxin.py fails gemskit.slice_backward(")
    assert "torch.float32, shape (3, 3), strides (1, 3)" in report
    line = int(re.search(r"_gemskit_slice_backward at line (\d+).*'BLOCK': 1024", report)[1])
    assert SOURCE.splitlines()[line] == "def _gemskit_slice_backward("  # after its decorator
    assert re.search(explanation, report), report

    exec(as_a_test(report), pasted := {})
    pasted["test_slice_backward_as_fuzzed"]()
    with planted, pytest.raises(AssertionError, match=explanation):
        pasted["test_slice_backward_as_fuzzed"]()


def test_a_report_says_what_a_lowered_knob_means():
    case = dataclasses.replace(CASE, knobs=("_INT32_REACH",))
    with mock.patch.object(test_gemskit, "check_call", side_effect=AssertionError):
        with pytest.raises(AssertionError, match="_INT32_REACH is lowered: indices are 64-bit"):
            check(case, "nvidia")


def test_the_fuzzer_finds_a_fault_and_its_test_passes_once_that_is_mended(tmp_path):
    tests = (ROOT / "test_gemskit.py").read_text()
    hasty = tests.replace("SHRINKING, HUNG = 20,", "SHRINKING, HUNG = 1,")
    folder = copy(tmp_path / "src", "nvidia")
    (folder / "test_gemskit.py").write_text(hasty)
    spoil_addmv(folder)
    report = python(folder, "test_gemskit.py", 60, "--op", "addmv", "--cores", 1, status=1)
    plain = {"PYTEST_ADDOPTS": None, "TRITON_INTERPRET": None}

    # Each of the two places that the report names.
    (tmp_path / "test_pasted.py").write_text(as_a_test(report))
    path, command = re.search(r"PYTHONPATH='(.*)' python (.*) FILE", report).groups()
    assert "wanted" in python(
        tmp_path, *command.split(), "test_pasted.py", status=1, path=path, **plain
    )
    shutil.copy(ROOT / "kernels_nvidia.py", folder)
    function = as_a_test(report).split("\n", 1)[1]
    (folder / "test_gemskit.py").write_text(tests.replace("def main(", f"{function}\ndef main("))
    assert "1 passed" in python(tmp_path, "-m", "pytest", "src", "-k", "as_fuzzed", **plain)


def test_variants_of_a_case_have_other_values_and_offsets_and_pass():
    case = test_gemskit.Case("addmv", [[9], [9, 200], [200]], {}, layouts=test_gemskit.CROPPED)
    variants = [case, *map(case.variant, range(1, 8))]
    assert len({call.inputs()[1].storage_offset() for call in variants}) == 8
    assert len({call.inputs()[1].nan_to_num().median().item() for call in variants}) == 8
    assert len({tuple(check(call, "nvidia")) for call in variants}) == 1
