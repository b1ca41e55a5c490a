"""docs/vendoring.md is true: its commands and snippets run in a repository with strict settings,
whose own tests see no change."""

import importlib.util
import json
import re
import shlex
import shutil
import zipfile

import pytest

from test_copying import PRELUDE, ROOT, copy, only_addmv, python, spoil_addmv

PAGE = (ROOT / "docs" / "vendoring.md").read_text()
FEW = "softmax-float32 and not log or rank_64 or nested or bad_out"

SETTINGS = """
[tool.pytest.ini_options]
addopts = "--strict-markers --strict-config"
filterwarnings = ["error"]
empty_parameter_set_mark = "fail_at_collect"
strict_parametrization_ids = true
pythonpath = ["src", "."]
"""

CONFTEST = """
import datetime, os, random, sys, warnings

import hypothesis, numpy, pytest, torch, triton, triton.language as tl
from acme._vendor import gemskit

hypothesis.settings.register_profile("fuzz", deadline=datetime.timedelta(microseconds=1))
hypothesis.settings.load_profile("fuzz")
torch.set_default_dtype(torch.float64)
torch.use_deterministic_algorithms(True)


def state():
    return {
        "environment": {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")},
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "warn only": torch.is_deterministic_algorithms_warn_only_enabled(),
        "random": (torch.get_rng_state().tolist(), random.getstate()),
        "hypothesis": (repr(hypothesis.settings()), hypothesis.settings.get_profile("fuzz")),
        "triton": [dict(vars(x)) for x in (tl, tl.core, tl.tensor)],
        "kernels": (triton.JITFunction.__getitem__, type(triton.jit(state))),
        "gemskit": (gemskit._choose, gemskit.backend("cpu"), hasattr(torch.ops.gemskit_, "addmv")),
        "modules": [name for name in sys.modules if "kernels_" in name],
        "cuda": torch.cuda.is_initialized(),
    }


@pytest.fixture
def unchanged():
    assert [key for key, value in state().items() if value != START[key]] == []


START = state()
"""


def blocks(language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", PAGE)


def vendor(folder):
    shutil.copy(ROOT / "test_gemskit.py", copy(folder, "nvidia"))
    return folder


@pytest.fixture
def host(tmp_path):
    folder = vendor(tmp_path / "src" / "acme" / "_vendor")
    for package in (folder, folder.parent):
        (package / "__init__.py").touch()
    (tmp_path / "pyproject.toml").write_text(SETTINGS + blocks("toml")[0])
    (tmp_path / "conftest.py").write_text(CONFTEST)
    for name in ("before", "then_after"):  # on either side of src/
        (tmp_path / f"test_{name}.py").write_text("def test_host(unchanged): pass")
    return tmp_path


def run(folder, *args, **variables):
    return python(folder, *args, TRITON_INTERPRET=None, **{"PYTEST_ADDOPTS": None} | variables)


def outcomes(output):
    return {kind: int(n) for n, kind in re.findall(r"(\d+) ([a-z]+)", output.splitlines()[-1])}


def command(layout, line):
    program, *args = shlex.split(blocks("sh")[["flat", "src"].index(layout)].splitlines()[line])
    assert program == "python"
    return args


@pytest.mark.parametrize("layout", ["flat", "src"])
def test_the_self_check(request, tmp_path, layout):
    folder = vendor(tmp_path) if layout == "flat" else request.getfixturevalue("host")
    only_addmv(folder if layout == "flat" else folder / "src" / "acme" / "_vendor")
    assert "served by kernels_nvidia.py" in run(folder, *command(layout, 0))


@pytest.mark.parametrize("options", ["", "--import-mode=importlib -n 1 --hypothesis-profile=fuzz"])
def test_the_tests_pass_and_the_hosts_see_no_change(host, options):
    if options:
        pytest.importorskip("xdist")
    (host / "src" / "acme" / "_vendor" / "types.py").write_text("raise SystemExit('not ours')")
    *program, ours = command("src", 1)
    files = ["test_before.py", ours, "test_then_after.py"]
    output = run(host, *program, "-v", *files, "-k", f"test_host or {FEW}", *options.split())
    order = re.findall(r"(test_\w+)\.py::", output)
    assert (order[0], order[-1]) == ("test_before", "test_then_after")
    assert outcomes(output)["passed"] > 10 and "skipped" not in outcomes(output)


def test_fuzzing(host):
    output = run(host, *command("src", 2)[:-1], 1, "--op", "addmv", "--cores", 2)
    assert re.match(r"[1-9]\d* examples passed", output.splitlines()[-1])
    assert {path[:5] for path in re.findall(r"\d nvidia (\w+)", output)} == {"addmv"}


def test_a_wrong_kernel_fails_the_tests(tmp_path):
    spoil_addmv(vendor(tmp_path))
    output = run(tmp_path, *command("flat", 1), "-k", "offsets and 536 or rank_64", status=1)
    assert "should be" in output and "1 failed, 1 passed" in output


def test_the_fuzz_profile_beside_a_flat_copy(tmp_path):
    (vendor(tmp_path) / "conftest.py").write_text(
        "import hypothesis\nhypothesis.settings.register_profile('fuzz', max_examples=1)"
    )
    (tmp_path / "test_count.py").write_text(
        "from test_gemskit import for_all, st\n"
        "def test_count():\n"
        "    for_all(st.integers(), (seen := []).append)\n"
        "    assert len(seen) == 700"
    )
    options = ["-p", "test_gemskit", "--hypothesis-profile=fuzz", "-k", "test_count or rank_64"]
    assert outcomes(run(tmp_path, "-m", "pytest", *options))["passed"] == 2


def test_the_hosts_linters_leave_the_copy_alone_and_see_its_types(host):
    if not all(map(importlib.util.find_spec, ["ruff", "mypy"])):
        pytest.skip("needs ruff and mypy")
    (host / "src" / "acme" / "model.py").write_text(
        "from acme._vendor import gemskit\n"
        "with gemskit.use_gems() as served:\n"
        "    reveal_type(served)\n"
    )
    run(host, "-m", "ruff", "check", "--select", "ALL", "src/acme/_vendor/gemskit.py")
    assert "Counter[str]" in run(host, "-m", "mypy", "--strict", "--no-site-packages", "src")


def test_both_files_in_a_zip(tmp_path):
    with zipfile.ZipFile(tmp_path / "app.zip", "w") as archive:
        for name in ("gemskit.py", "kernels_nvidia.py"):
            archive.write(ROOT / name, name)
            archive.write(ROOT / name, f"acme/{name}")
        archive.writestr("acme/__init__.py", "")
    script = """
import acme.gemskit, gemskit
for copy in (gemskit, acme.gemskit):
    assert copy.backend(x) == "nvidia"
    with copy.use_gems() as served:
        total = x.softmax(1).sum()
    assert served["softmax"] == 1 and round(total.item(), 3) == 3
"""
    python(tmp_path, "-c", PRELUDE + script, path=tmp_path / "app.zip")


MODEL = """
from transformers import PretrainedConfig, PreTrainedModel
from .gemskit import backend

class Config(PretrainedConfig):
    model_type = "acme"

class Model(PreTrainedModel):
    config_class = Config

    def forward(self, x):
        return backend(x), softmax(x)
"""


@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
def test_both_files_in_a_hugging_face_model_folder(tmp_path):
    folder = copy(tmp_path / "model", "nvidia")
    (folder / "modeling_acme.py").write_text(blocks("py")[0] + MODEL)
    classes = {"AutoConfig": "modeling_acme.Config", "AutoModel": "modeling_acme.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "acme", "auto_map": classes}))
    script = """
from transformers import AutoConfig, AutoModel
config = AutoConfig.from_pretrained("model", trust_remote_code=True)
model = AutoModel.from_config(config, trust_remote_code=True)
assert "cache" in sys.modules[type(model).__module__].__file__
served_by, y = model(x)
assert served_by == "nvidia"
torch.testing.assert_close(y, x.softmax(-1))
"""
    cache = str(tmp_path / "cache")
    python(tmp_path, "-c", PRELUDE + script, HF_HOME=cache, HF_HUB_OFFLINE="1")
