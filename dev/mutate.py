"""Plant one fault at a time in a copy of the source, and check that test_gemskit.py catches it.

    python dev/mutate.py [PATTERN]           by the seeded tests, which must catch them all
    python dev/mutate.py --fuzz [PATTERN]    by the fuzzer alone, which must catch nine in ten

The fuzzer gets the faults of the kernel files, and for each a minute of CPU time on its op. A fault
counts as caught only by a test that then passes on the source as it is. For the fuzzer, that is the
test which ends its report.
"""

import argparse
import concurrent.futures
import importlib
import multiprocessing
import os
import re
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
from hypothesis import Phase, settings

from faults import FAULTS, Fault

ROOT = Path(__file__).parent.parent
HUNG = 120  # seconds of CPU time for one test; a fault may make a loop endless
FUZZING = 60  # and for the fuzzer on one fault


def in_a_copy(file: str, source: str, work: Callable[[], int]) -> tuple[int, str]:
    """Run `work` among copies of the files, in a fork that has imported torch and Triton but none
    of ours. Returns its exit status, and what it left in the file `note`."""
    with tempfile.TemporaryDirectory() as folder:
        for path in ROOT.glob("*.py"):
            if file in ("gemskit.py", path.name) or not path.name.startswith("kernels_"):
                shutil.copy(path, folder)
        Path(folder, file).write_text(source)
        log, note = Path(folder, "log"), Path(folder, "note")
        if not (child := os.fork()):
            status: int = pytest.ExitCode.INTERNAL_ERROR
            try:
                os.chdir(folder)
                sys.path.insert(0, folder)
                os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), sys.stdout.fileno())
                status = work()
            except BaseException:
                traceback.print_exc(file=sys.stdout)
            sys.stdout.flush()
            os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status > pytest.ExitCode.TESTS_FAILED or not note.exists():
            raise SystemExit(f"the run broke, with status {status}, on {file}:\n{log.read_text()}")
        return status, note.read_text()


class Tests:
    """A run of pytest that tries the likeliest tests first, and notes the one that is running."""

    def __init__(self, hint: str, only: str | None = None) -> None:
        self.words, self.only = hint.split(), only

    def run(self) -> int:
        options = ["-x", "--assert=plain", "--tb=native", "--disable-plugin-autoload"]
        return pytest.main(["-p", "test_gemskit", *options], [self])

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        tests = items[0].module
        tests.SEEDED = settings(tests.SEEDED, phases=[Phase.generate])  # shrinking takes long
        items[:] = sorted((item for item in items if self.only in (None, item.name)), key=self.rank)

    def rank(self, item: Any) -> tuple[bool, bool, int]:
        misses = sum(word not in item.name for word in self.words)
        return misses > 0, "matches_aten" in item.name, misses  # a property takes longest

    def pytest_runtest_call(self, item: Any) -> None:
        Path("note").write_text(item.name)
        signal.setitimer(signal.ITIMER_PROF, HUNG)


def by_tests(file: str, fault: Fault) -> str | None:
    source = (ROOT / file).read_text()
    _, _, hint, old, new = fault
    failed, test = in_a_copy(file, source.replace(old, new, 1), Tests(hint).run)
    if failed and in_a_copy(file, source, Tests(hint, only=test).run)[0]:
        raise SystemExit(f"{test} fails without any fault, so it can catch none")
    return f"by {test}" if failed else None


class Fuzzer:
    """One core of the fuzzer, on one op of one file. It notes its first report, after its cost."""

    def __init__(self, file: str, op: str) -> None:
        self.job, self.examples = (Path(file).stem.removeprefix("kernels_"), op), 0

    def run(self) -> int:
        tests: Any = importlib.import_module("test_gemskit")
        tests.SHRINKING = 0
        Path("note").touch()
        signal.setitimer(signal.ITIMER_PROF, FUZZING)  # its signal ends the process
        tests.fuzz_one_core([job for job in tests.EVERYTHING if job[:2] == self.job], 1e9, self)
        return 1

    def put(self, report: Any) -> None:
        self.examples += 1
        if isinstance(report, str):
            Path("note").write_text(
                f"in {time.process_time():.0f} s, by example {self.examples}\n{report}"
            )


def pasted(report: str) -> int:
    """Run the test that ends a report."""
    Path("note").touch()
    Path("test_pasted.py").write_text(report[report.rindex("from test_gemskit import") :])
    return pytest.main(["--assert=plain", "--disable-plugin-autoload", "test_pasted.py"])


def by_fuzzer(file: str, fault: Fault) -> str | None:
    source = (ROOT / file).read_text()
    _, op, _, old, new = fault
    _, report = in_a_copy(file, source.replace(old, new, 1), Fuzzer(file, op).run)
    if report and in_a_copy(file, source, lambda: pasted(report))[0]:
        raise SystemExit(f"{file} fails without any fault, {report}")
    return report.partition("\n")[0] or None


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("pattern", nargs="?", default="", help="of a fault's file or name")
    parser.add_argument("--fuzz", action="store_true", help="measure the fuzzer, not the tests")
    parser.add_argument("--cores", type=int, help="by default all")
    args = parser.parse_args()
    faults = [
        (file, fault)
        for file in FAULTS
        for fault in FAULTS[file]
        if re.search(args.pattern, f"{file} {fault[0]}") and (fault[1] or not args.fuzz)
    ]
    stale = [name for file, (name, *_, old, _) in faults if old not in (ROOT / file).read_text()]
    if stale or not faults:
        raise SystemExit(f"the source has changed under {stale}" if stale else "no such fault")

    torch.set_num_threads(1)
    if not torch.cuda.device_count():
        os.environ.setdefault("TRITON_INTERPRET", "1")
    for slow in ("triton.runtime.interpreter", "torch._dynamo", "torch.distributed.tensor"):
        importlib.import_module(slow)  # once, for every fork

    catcher, caught = by_fuzzer if args.fuzz else by_tests, 0
    pool = concurrent.futures.ProcessPoolExecutor(args.cores, multiprocessing.get_context("fork"))
    try:
        jobs = {pool.submit(catcher, file, fault): (file, fault[0]) for file, fault in faults}
        for job in concurrent.futures.as_completed(jobs):
            (file, name), how = jobs[job], job.result()
            print(f"{file}: {name}: {f'caught {how}' if how else 'SURVIVED'}", flush=True)
            caught += bool(how)
    finally:
        pool.shutdown(cancel_futures=True)
    print(f"{caught} of {len(faults)} caught")
    sys.exit(caught / len(faults) < (0.9 if args.fuzz else 1))


if __name__ == "__main__":
    main()
