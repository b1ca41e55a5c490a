"""Plant one fault at a time in a copy of the source, and check that test_gemskit.py catches it.

python dev/mutate.py [PATTERN]    only the faults whose file or name matches

A fault counts as caught only by a test that then passes on the source as it is.
"""

import concurrent.futures
import importlib
import multiprocessing
import os
import re
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

import pytest
import torch
from faults import FAULTS, Fault
from hypothesis import Phase, settings

ROOT = Path(__file__).parent.parent
HUNG = 120  # seconds for one test; a fault may make a loop endless


class Run:
    """A pytest plugin that tries the likeliest tests first, and notes the one that is running."""

    def __init__(self, hint: str, only: str | None) -> None:
        self.words, self.only = hint.split(), only

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        tests = items[0].module
        tests.SEEDED = settings(tests.SEEDED, phases=[Phase.generate])  # shrinking takes long
        items[:] = sorted((item for item in items if self.only in (None, item.name)), key=self.rank)

    def rank(self, item: Any) -> tuple[bool, bool, int]:
        misses = sum(word not in item.name for word in self.words)
        return misses > 0, "matches_aten" in item.name, misses  # a property takes longest

    def pytest_runtest_call(self, item: Any) -> None:
        Path("running").write_text(item.name)
        signal.alarm(HUNG)


def first_failure(file: str, source: str, run: Run) -> str | None:
    """In a fork, which has torch and Triton imported but nothing of ours."""
    with tempfile.TemporaryDirectory() as folder:
        for path in ROOT.glob("*.py"):
            if file in ("gemskit.py", path.name) or not path.name.startswith("kernels_"):
                shutil.copy(path, folder)
        Path(folder, file).write_text(source)
        log, running = Path(folder, "log"), Path(folder, "running")
        if not (child := os.fork()):
            try:
                os.chdir(folder)
                sys.path.insert(0, folder)
                os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), sys.stdout.fileno())
                options = ["-x", "--assert=plain", "--tb=native", "--disable-plugin-autoload"]
                status = pytest.main(["-p", "test_gemskit", *options], [run])
                sys.stdout.flush()
                os._exit(status)
            finally:
                os._exit(pytest.ExitCode.INTERNAL_ERROR)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status > pytest.ExitCode.TESTS_FAILED or not running.exists():
            raise SystemExit(f"pytest broke, with status {status}, on {file}:\n{log.read_text()}")
        return running.read_text() if status else None


def catcher(file: str, fault: Fault) -> str | None:
    source = (ROOT / file).read_text()
    _, hint, old, new = fault
    test = first_failure(file, source.replace(old, new, 1), Run(hint, only=None))
    if test and first_failure(file, source, Run(hint, only=test)):
        raise SystemExit(f"{test} fails without any fault, so it can catch none")
    return test


def main() -> None:
    pattern = sys.argv[1] if len(sys.argv) > 1 else ""
    faults = [(file, fault) for file in FAULTS for fault in FAULTS[file]]
    faults = [(file, fault) for file, fault in faults if re.search(pattern, f"{file} {fault[0]}")]
    stale = [name for file, (name, _, old, _) in faults if old not in (ROOT / file).read_text()]
    if stale or not faults:
        raise SystemExit(f"the source has changed under {stale}" if stale else "no such fault")

    torch.set_num_threads(1)
    if not torch.cuda.device_count():
        os.environ.setdefault("TRITON_INTERPRET", "1")
    for slow in ("triton.runtime.interpreter", "torch._dynamo", "torch.distributed.tensor"):
        importlib.import_module(slow)  # once, for every fork

    survivors = 0
    fork = multiprocessing.get_context("fork")
    pool = concurrent.futures.ProcessPoolExecutor(mp_context=fork)
    try:
        jobs = {pool.submit(catcher, file, fault): (file, fault[0]) for file, fault in faults}
        for job in concurrent.futures.as_completed(jobs):
            (file, name), test = jobs[job], job.result()
            print(f"{file}: {name}: {f'caught by {test}' if test else 'SURVIVED'}", flush=True)
            survivors += not test
    finally:
        pool.shutdown(cancel_futures=True)
    print(f"{len(faults) - survivors} of {len(faults)} caught")
    sys.exit(survivors > 0)


if __name__ == "__main__":
    main()
