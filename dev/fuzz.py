"""Run test_gemskit.py's main property on every core for a set time, and count the kernel paths.

python dev/fuzz.py [SECONDS]
"""

import collections
import multiprocessing
import os
import sys
import time
import traceback
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch
from hypothesis import Phase, given, settings

import test_gemskit as tests


def batch(job: tuple[str, str, torch.dtype, float]) -> tuple[collections.Counter[str], str]:
    """Fresh examples of one op and dtype: the paths that passed, and the failure, if any."""
    file, op, dtype, deadline = job
    reached: collections.Counter[str] = collections.Counter()
    if time.time() > deadline:
        return reached, ""
    examples = 200 if file == "nvidia" and dtype.is_floating_point else 60  # it has most paths

    @settings(settings.get_profile("fuzz"), max_examples=examples, phases=[Phase.generate])
    @given(tests.cases(op, dtype, file))
    def holds(case: Any) -> None:
        if time.time() < deadline:
            reached.update(f"{file} {path}" for path in {"(all)", *tests.check(case, file)})

    torch.set_num_threads(1)
    try:
        holds()
    except Exception:
        return reached, traceback.format_exc()
    return reached, ""


def main() -> None:
    deadline = time.time() + (float(sys.argv[1]) if len(sys.argv) > 1 else 360)
    jobs = [(file, op, dtype, deadline) for file, op, dtype in tests.EVERYTHING]
    reached: collections.Counter[str] = collections.Counter()
    failures = 0
    with multiprocessing.get_context("spawn").Pool(os.cpu_count()) as pool:
        for paths, failure in pool.imap_unordered(batch, jobs * 100):
            reached += paths
            failures += bool(failure)
            if paths or failure:
                total = sum(count for path, count in reached.items() if path.endswith("(all)"))
                print(f"{failure}{total} examples passed, {failures} failed", flush=True)
    for path, count in sorted(reached.items()):
        print(f"{count:7} {path}")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
