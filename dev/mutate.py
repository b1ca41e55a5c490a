"""Plant one fault at a time in a copy of the source, and check that test_gemskit.py catches it.

python dev/mutate.py [PATTERN]    only the faults whose file or name matches
"""

import concurrent.futures
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent

# For each file: the fault, the op whose tests to try first, some source, and what replaces it.
FAULTS = {
    "gemskit.py": [
        ("every call goes to aten", "addmv", "(kernels and takes and", "(False and"),
        ("dims merge across a gap", "softmax", "stride == walk[-2] * walk[-1]", "stride >= walk[-2] * walk[-1]"),
        ("32-bit offsets past 2^31", "rank_64", "stride for size, stride in dims)", "0 for size, stride in dims)"),
        ("plans ignore strides", "cached", "tensor.shape, tensor.stride(), ", "tensor.shape, "),
        ("plans ignore an option's type", "cached", ", *map(type, option)", ""),
        ("negated views are not resolved", "cached", " or tensor.is_neg()", ""),
        ("out may overlap an input", "out_is", "if -source.nbytes() <", "if False and 0 <"),
        ("a strided out is filled as dense", "out_is", "out.is_contiguous() and ", ""),
        ("no broadcast of the first input", "kunlunxin", "if self.broadcast is not None:", "if False:"),
        ("the ratio comes from the sizes alone", "known", "1 / scales if scales else ", ""),
        ("a negative step is off by one", "known", '-1 - _integer("start"', '-_integer("start"'),
        ("a bound does not wrap", "slice", "max(bound + length, 0) if", "0 if"),
        ("addmv's gradient forgets alpha", "gradients", "grad, 0, alpha)", "grad, 0, 1)"),
        ("a second derivative lacks a term", "gradients", " - grad * (up * y).sum(dim, True)", ""),
        ("a dim out of range wraps", "bad_input", "if not -rank <= dim < rank:", "if False:"),
    ],
    "kernels_nvidia.py": [
        ("dropped mask on rows", "softmax", "mask = (o < outer) & (", "mask = (o < outer + 1) & ("),
        ("a row's last chunk is dropped", "softmax", "_cdiv(length, eighth) * eighth", "length // eighth * eighth"),
        ("padding counts as 0", "softmax", 'mask, -float("inf"), SUM)', "mask, 0.0, SUM)"),
        ("lost -inf guard", "softmax", 'tl.where(top == -float("inf"), 0.0, top)', "top"),
        ("parts are not rescaled", "softmax", "totals *= _exp_below(tops, top)", "totals *= 1"),
        ("peeled edges are not written", "peel", "if mine == 0:", "if mine == -1:"),
        ("the last step of a part is skipped", "split", "in range(steps):", "in range(1, steps):"),
        ("wrong stride in a walk", "softmax", "walk[dim + 1] * walk[dim]", "walk[dim + 1]"),
        ("float64 sums in float32", "float64", "return tl.float64 if any", "return tl.float32 if any"),
        ("half-precision partial sums", "known", "parts * rows, dtype=torch.promote_types(out.dtype, torch.float32)", "parts * rows"),
        ("alpha is rounded to float32", "addmv", "tl.full((), alpha, SUM)", "tl.full((), alpha, tl.float32)"),
        ("beta 0 reads the bias", "addmv", "bias.walks if beta else None", "bias.walks"),
        ("the source is not clamped", "upsample", "tl.minimum(_source(o, ratio), inputs - 1)", "_source(o, ratio)"),
        ("the last flat tile is unmasked", "upsample", "program < elements // COLS", "program <= elements // COLS"),
        ("the first reader is off by one", "upsample", "ratio) < i, 2**bit", "ratio) <= i, 2**bit"),
        ("the last input loses the rest", "upsample", "tl.where(i + 1 < inputs,", "tl.where(i < inputs,"),
        ("exact runs despite scales", "upsample", " and ratio * run == 1", ""),
        ("a slice ignores its phase", "slice", "offset == phase", "offset == 0"),
        ("a slice fills the hops that it skips", "slice", " & (window * skip == hop - first)", ""),
        ("a tile that keeps to one row is not padded", "one_row", "hops = _cdiv(hops, tile_hops) * tile_hops", "pass"),
        ("the result is not flipped with its gradient", "slice", "_flip(out_walks)", "out_walks"),
        ("a tap too few", "unfold", "leap - 1 + _cdiv(size, step)", "leap - 2 + _cdiv(size, step)"),
        ("the last of a few windows is missed", "few", "leap + 1 - windows if FEW", "leap + 2 - windows if FEW"),
        ("a copy loses -0.0", "unfold", "if size > step else 0", "if size > 1 else 0"),
    ],
    "kernels_kunlunxin.py": [
        ("dropped store mask", "softmax", "values, lanes < count)", "values)"),
        ("lost -inf guard", "softmax", 'tl.where(peak == -float("inf"), 0.0, peak)', "peak"),
        ("wrong column stride", "addmv", "column += rows", "column += ROWS"),
        ("half-precision sum", "unfold", "(k < size), values.to(tl.float32), 0.0)", "(k < size), (result + values.to(tl.float32)).to(tl.float16) - result, 0.0)"),
        ("a gather is not clamped", "upsample", "tl.minimum(low + tap, outputs - 1)", "low + tap"),
        ("positions before a slice are filled", "slice", "(position == reached) & ", ""),
    ],
    "kernels_spacemit.py": [
        ("the last tiles are dropped", "addmv", "tl.cdiv(tiles, tl.num_programs(0))", "tiles // tl.num_programs(0)"),
        ("wrong batch stride", "softmax", "batch * rows * length", "batch * rows"),
        ("dropped column mask", "addmv", "(row[:, None] < rows) & (col < cols)", "row[:, None] < rows"),
        ("a run is one too long", "upsample", "low + tap < high", "low + tap <= high"),
        ("the earliest window is late", "unfold", "position - size + step, 0)", "position - size + step + 1, 0)"),
        ("half-precision product", "addmv", "terms.to(tl.float32) * tl.load(vec + col, col < cols, 0.0).to(tl.float32)", "terms * tl.load(vec + col, col < cols, 0.0)"),
    ],
}  # fmt: skip


def caught(file: str, first: str, old: str, new: str) -> bool:
    source = (ROOT / file).read_text()
    with tempfile.TemporaryDirectory() as folder:
        for path in ROOT.glob("*.py"):
            if file in ("gemskit.py", path.name) or not path.name.startswith("kernels_"):
                shutil.copy(path, folder)
        Path(folder, file).write_text(source.replace(old, new, 1))
        # The default run's examples, the likeliest first, and without the time spent shrinking.
        tests = Path(folder, "test_gemskit.py")
        tests.write_text(tests.read_text().replace(", Phase.shrink", ""))
        for selection in (
            f"{first} and not matches_aten",
            f"{first} and matches_aten",
            f"not {first}",
        ):
            command = [sys.executable, "-m", "pytest", "-qx", "-k", selection]
            status = subprocess.run(command, cwd=folder, capture_output=True).returncode
            if status not in (0, 1, 5):  # 5: nothing was selected
                raise SystemExit(f"pytest broke, with status {status}, on {new!r} in {file}")
            if status == 1:
                return True
    return False


def main() -> None:
    pattern = sys.argv[1] if len(sys.argv) > 1 else ""
    faults = [(file, *fault) for file in FAULTS for fault in FAULTS[file]]
    faults = [fault for fault in faults if re.search(pattern, f"{fault[0]} {fault[1]}")]
    if stale := [name for file, name, _, old, _ in faults if old not in (ROOT / file).read_text()]:
        raise SystemExit(f"the source has changed under these faults: {stale}")
    survivors = 0
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        verdicts = pool.map(lambda fault: caught(fault[0], *fault[2:]), faults)
        for (file, name, *_), verdict in zip(faults, verdicts, strict=True):
            print(f"{'caught  ' if verdict else 'SURVIVED'} {file}: {name}", flush=True)
            survivors += not verdict
    print(f"{len(faults) - survivors} of {len(faults)} caught")
    sys.exit(survivors > 0)


if __name__ == "__main__":
    main()
