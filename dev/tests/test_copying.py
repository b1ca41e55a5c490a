"""The files work wherever they are put. Each test is a fresh process outside the checkout."""

import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gemskit
from test_gemskit import DEVICE, FLOATS

ROOT = Path(__file__).parents[2]
PRELUDE = f"import importlib, sys, torch\nx = torch.randn(3, 5, device='{DEVICE}')\n"


def copy(folder, *kernel_files):
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("gemskit.py", *(f"kernels_{file}.py" for file in kernel_files)):
        shutil.copy(ROOT / name, folder)
    return folder


def only_addmv(folder):
    """For a self-check that need only start. Returns the kernel file."""
    with open(path := folder / "kernels_nvidia.py", "a") as kernels:
        kernels.write(f"del {', '.join(gemskit._OPS.keys() - {'addmv'})}\n")
    return path


def spoil_addmv(folder):
    """Double its alpha."""
    with open(folder / "kernels_nvidia.py", "a") as kernels:
        kernels.write("right, addmv = addmv, lambda *args: right(*args[:-1], 2 * args[-1])")


def python(folder, *args, status=0, path="", **variables):
    """`path` goes before PYTHONPATH, and a variable set to None is removed."""
    paths = filter(None, [str(path), *os.environ.get("PYTHONPATH", "").split(os.pathsep)])
    variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths))
    merged = {name: value for name, value in (os.environ | variables).items() if value is not None}
    command = [sys.executable, *map(str, args)]
    done = subprocess.run(command, cwd=folder, env=merged, capture_output=True, text=True)
    assert done.returncode == status, done.stdout[-2000:] + done.stderr[-3000:]
    return done.stdout + done.stderr


@pytest.mark.parametrize("file", ["nvidia", "kunlunxin", "spacemit"])
def test_self_check_with_one_kernel_file_alone(tmp_path, file):
    forced = {"GEMSKIT_BACKEND": None if file == "nvidia" else file, "TRITON_INTERPRET": None}
    output = python(copy(tmp_path, file), "-m", "gemskit", **forced)
    ops = len(gemskit._OPS) if file == "nvidia" else len(gemskit._IN_ATEN)  # which lacks log_prob
    checks = ops * (len(FLOATS[file]) + 1)  # each dtype, and long rows
    assert f"served by kernels_{file}.py" in output and output.count("  ok") == checks
    assert ("interpreter" in output) == (DEVICE == "cpu") and "Warning" not in output


def test_self_check_fails_on_a_wrong_or_missing_kernel(tmp_path):
    assert "Copy it" in python(copy(tmp_path), "-m", "gemskit", status=1)
    kernels = only_addmv(copy(tmp_path, "nvidia"))
    faults = "softmax = lambda *_: lambda y, x: y.copy_(x)\nlog_softmax = lambda *_: 1 / 0"
    kernels.write_text(kernels.read_text() + faults)
    output = python(tmp_path, "-m", "gemskit", status=1)
    assert re.search(
        r"(?s)\nsoftmax .*MISMATCH.*\nlog_softmax .*ZeroDivision.*\naddmv .* ok", output
    )


def test_public_names_and_signatures():
    def outline(name):
        parameters = inspect.signature(getattr(gemskit, name)).parameters.values()
        bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
        return name + str(inspect.Signature(bare))

    assert isinstance(gemskit.__version__, str)
    manual = re.findall(r"(?m)^    (\w+\(.*\))$", gemskit.__doc__.split("The functions")[1])
    assert sorted(manual) == sorted(map(outline, gemskit.__all__))
    assert sorted(manual) == [
        "addmv(input, mat, vec, *, beta=1, alpha=1, out=None)",
        "addmv_out(input, mat, vec, *, beta=1, alpha=1, out=None)",
        "backend(device_or_tensor)",
        "disable()",
        "enable(ops=None, *, include=None, exclude=None)",
        "log_prob(input, index, dim=-1, *, scale=1.0, ignore_index=-100)",
        "log_softmax(input, dim=-1, half_to_float=False, *, dtype=None, scale=1.0)",
        "log_softmax_backward(grad_output, output, dim, input_dtype=None)",
        "slice_backward(grad_output, input_sizes, dim, start, end, step)",
        "slice_backward_out(grad_output, input_sizes, dim, start, end, step, out)",
        "softmax(input, dim=-1, half_to_float=False, *, dtype=None, scale=1.0)",
        "softmax_backward(grad_output, output, dim, input_dtype=None)",
        "unfold_backward(grad_in, input_sizes, dim, size, step)",
        "upsample_nearest1d(input, output_size=None, scales=None)",
        "upsample_nearest1d_backward(grad_output, output_size, input_size, scales=None)",
        "use_gems(ops=None, *, include=None, exclude=None)",
    ]


def test_import_needs_only_torch_and_a_plain_cpu_gets_aten(tmp_path):
    script = """
import sys, torch
before = set(sys.modules)
import gemskit
assert not [m for m in set(sys.modules) - before if m.startswith(("triton", "torch._dynamo"))]
assert not torch.cuda.is_initialized()
sys.modules["triton"] = None
x = torch.randn(3, 5)
assert gemskit.backend(x) == "aten" and torch.equal(gemskit.softmax(x), x.softmax(-1))
with gemskit.use_gems():
    x.softmax(0)
"""
    assert not python(copy(tmp_path), "-c", script, TRITON_INTERPRET=None)


def test_two_copies_a_reload_and_a_namesake(tmp_path):
    copy(tmp_path / "first", "nvidia")
    kernels = copy(tmp_path / "second", "nvidia") / "kernels_nvidia.py"
    kernels.write_text(kernels.read_text() + "softmax = lambda *_: lambda y, x: y.fill_(2 / 5)")
    (tmp_path / "kernels_nvidia.py").write_text("STRANGER = True")
    script = """
import kernels_nvidia
from first import gemskit as first
from second import gemskit as second

def total(softmax):
    return round(softmax(x, -1)[0].sum().item())

def compiled(copy):
    kernel = getattr(torch.ops, copy._namespace).softmax
    return torch.compile(lambda x, dim: kernel(x, dim, None), fullgraph=True, backend="aot_eager")

assert [total(compiled(copy)) for copy in (first, second)] == [1, 2]  # the very first calls
assert [total(copy.softmax) for copy in (first, second)] == [1, 2]
assert sys.modules["kernels_nvidia"].STRANGER

first.enable(), second.enable()
first.disable()
assert total(torch.softmax) == 2 and (x.cfloat() @ x[0].cfloat()).shape == (3,)
importlib.reload(second)
assert [total(f) for f in (torch.softmax, second.softmax, compiled(second))] == [1, 2, 2]
with second.use_gems():
    assert total(torch.softmax) == 2
"""
    python(tmp_path, "-c", PRELUDE + script)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_install(tmp_path, source):
    project = copy(tmp_path / "project", "nvidia", "kunlunxin", "spacemit")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    only_addmv(project)
    pip = ["-m", "pip", "--quiet"]
    if source == "wheel":
        python(tmp_path, *pip, "wheel", "--no-deps", project)
        [target] = tmp_path.glob("gemskit-*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        for step in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
            subprocess.run(["git", *step], cwd=project, check=True, capture_output=True)
        target = f"git+{project.as_uri()}"
    python(tmp_path, *pip, "install", "--no-deps", "--target", "site", target)
    assert len(list((tmp_path / "site").glob("*.py"))) == 4
    assert list((tmp_path / "site").glob("gemskit-*/licenses/LICENSE"))
    assert "passed" in python(tmp_path, "-m", "gemskit", path=tmp_path / "site")


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_a_pages_examples_run_and_its_links_lead_somewhere(tmp_path, page):
    text = page.read_text()
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    if examples := re.findall(r"(?s)```python\n(.*?)```", text):
        python(copy(tmp_path, "nvidia"), "-c", "\n".join(examples))
