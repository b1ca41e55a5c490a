"""What can be shown without the vendors' chips or compilers: the rules in each file's header hold
in the compiled IR, and the properties hold in an interpreter that misbehaves as those are said to.
"""

import contextlib
import functools
import json
import math
import re
import subprocess
import sys
from unittest import mock

import numpy
import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

import gemskit
from examples import ROOT
from test_gemskit import (
    DEVICE,
    INTERPRETED,
    OPS,
    PATHS,
    cases,
    check,
    for_all,
    served_by,
    unfold,
    written_for,
)

VENDORS = ["kunlunxin", "spacemit"]
modern = pytest.mark.skipif(triton.__version__.startswith("3.0"), reason="needs Triton 3.6")


@functools.cache
def offline(what):
    command = [sys.executable, ROOT / "dev" / "offline.py", what]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


# ---- The rules, each a predicate on one launch ---------------------------------------------------


def shapes(text):
    return [list(map(int, dims.split("x"))) for dims in re.findall(r"tensor<([\dx]+)x", text)]


def accesses(launch, kind):
    """The operands and the shape of each tt.load or tt.store of a tile."""
    found = re.findall(rf"tt\.{kind} (%[^:{{]*).*: (tensor<\S+)", launch["ttir"])
    return [(operands.strip().split(", "), shapes(tile)[0]) for operands, tile in found]


def reductions(launch):
    """The shape and the axis of each."""
    found = re.findall(r'(?s)"tt.reduce".*?axis = (\d).*?\}\) : \((tensor<\S+)', launch["ttir"])
    return [(shapes(tile)[0], int(axis)) for axis, tile in found]


def definitions(launch, before):
    return dict(re.findall(r"(%\S+) = (.*)", launch["ttir"][: before.start()]))


def only_blocks(launch, access):
    """Whether each access that matches goes through a scalar base plus a unit-stride range."""
    for found in re.finditer(access, launch["ttir"]):
        made = definitions(launch, before=found)
        parts = re.match(r"tt.addptr (%\S+), (%\S+)", made[found[1]])
        if not (parts and "tt.splat" in made[parts[1]] and "tt.make_range" in made[parts[2]]):
            return False
    return True


def dtypes(launch, kind):
    return set(re.findall(rf"tt\.{kind} .*!tt\.ptr<(\w+)", launch["ttir"]))


def widest(launch):
    return max(map(math.prod, shapes(launch["ttir"])))


def carried(launch):
    """The shape of each tile that a loop carries."""
    return shapes(" ".join(re.findall(r"scf\.for .* -> (\(.*\))", launch["ttir"])))


REGULAR = {"tt.addptr", "tt.broadcast", "tt.expand_dims", "arith.extsi", "arith.addi", "arith.muli"}


def regular(value, made):
    """Whether a tile of offsets or pointers has one stride along each dim."""
    op, _, operands = made.get(value, "").partition(" ")
    if op in REGULAR:
        return all(regular(operand, made) for operand in re.findall(r"%[\w#]+", operands))
    return op in ("tt.make_range", "tt.splat", "arith.constant")


def regular_or_hidden(launch):
    """Whether each 2-D access is regular, or is a scalar base plus offsets that end in a maximum,
    which the vendor's compiler does not look into."""
    for found in re.finditer(r"tt\.(?:load|store) (%\w+).*tensor<\d+x\d+x", launch["ttir"]):
        made = definitions(launch, before=found)
        base, offsets = re.findall(r"%\w+", made[found[1]])
        hidden = made[base].startswith("tt.splat") and made[offsets].startswith("arith.maxsi")
        if not (hidden or regular(found[1], made)):
            return False
    return True


def lacks(pattern):
    return lambda launch: not re.search(pattern, launch["ttir"])


SHARED = {
    "atomic": lacks(r"tt\.atomic"),
    "while": lacks(r"scf\.while"),
    "libdevice": lacks(r"tt\.extern_elementwise"),
}
RULES = {
    "kunlunxin": SHARED
    | {
        "exp2": lacks(r"math\.exp2"),
        "axis 0": lambda k: all(len(shape) == 1 for shape in shapes(k["ttir"])),
        "large": lambda k: widest(k) <= 1024,
        "other": lambda k: all(len(operands) < 3 for operands, _ in accesses(k, "load")),
        "masked gather": lambda k: only_blocks(k, r"tt\.load (%\S+),"),
        "scatter": lambda k: (
            only_blocks(k, r"tt\.store (%\S+),")
            and all(len(operands) == 3 for operands, _ in accesses(k, "store"))
        ),
        "carried": lambda k: reductions(k) or all(lanes <= 128 for [lanes] in carried(k)),
        "narrowing": lambda k: (
            widest(k) <= 512 or "f16" not in dtypes(k, "store") or dtypes(k, "load") == {"f16"}
        ),
        "two halves": lambda k: not {"f16", "bf16"} <= dtypes(k, "load") | dtypes(k, "store"),
        "grid": lambda k: len(k["grid"]) == 1 and k["grid"][0] <= max(192, k["elements"] / 4096),
    },
    "spacemit": SHARED
    | {
        "large": lambda k: widest(k) <= 8192,
        "narrow": lambda k: (
            all(shape[axis] >= 64 for shape, axis in reductions(k) if max(shape) > 1)
            and all(
                math.prod(shape) >= 64 for _, shape in accesses(k, "load") + accesses(k, "store")
            )
        ),
        "no other": lambda k: all(len(operands) != 2 for operands, _ in accesses(k, "load")),
        "sign test": lacks(r"arith\.cmpi s(ge|le)"),
        "half": lacks(r"(arith\.(add|sub|mul|div|max\w*)f|math\.\w+) .*xf16>"),
        "half gather": regular_or_hidden,
        "grid": lambda k: math.prod(k["grid"]) <= 8,
    },
}


def broken(vendor, launch):
    return [rule for rule, holds in RULES[vendor].items() if not holds(launch)]


@pytest.mark.parametrize("vendor", ["kunlunxin", pytest.param("spacemit", marks=modern)])
def test_every_kernel_compiles_and_keeps_its_vendors_rules(vendor):
    source = (ROOT / f"kernels_{vendor}.py").read_text()
    kernels = set(re.findall(r"@_kernel\ndef (\w+)", source))
    assert {launch["name"] for launch in offline(vendor)} == kernels
    assert all("gemskit" in name for name in kernels), "a profile would not show whose they are"
    for launch in offline(vendor):
        assert accesses(launch, "store"), "the IR is not read as it should be"
        assert (launch["name"], broken(vendor, launch)) == (launch["name"], [])
        assert not re.search(r"tt\.gather|make_tensor_ptr|f64|scf\.if", launch["ttir"])


@pytest.mark.parametrize(
    "vendor, rule", [(vendor, rule) for vendor in RULES for rule in RULES[vendor]]
)
def test_each_rule_catches_a_kernel_that_breaks_it(vendor, rule):
    launches = {launch["keywords"]["RULE"]: launch for launch in offline("faulty")}
    assert broken(vendor, launches["none"]) == []
    assert rule in broken(vendor, launches[rule])


# ---- The vendors' launchers ----------------------------------------------------------------------


def test_kunlunxin_meets_few_grids():
    """Each may be a compile there."""
    kernels, grids = gemskit._load("kunlunxin"), set()

    def subscript(kernel, grid):
        grids.add(grid)
        return lambda *args, **kwargs: None

    with mock.patch.object(type(kernels._gemskit_softmax), "__getitem__", subscript):
        for rows in range(1, 4097):
            x = torch.empty(rows, 4096, device="meta")
            kernels.softmax(x, 1, x.dtype, 1.0)(x, x)
            kernels.addmv(x[:, 0], x, x[0], 1.0, 1.0)(x[:, 0], x[:, 0], x, x[0])
    assert 0 < len(grids) <= 4


@pytest.mark.skipif(not INTERPRETED or DEVICE != "cpu", reason="needs the interpreter")
@modern
def test_spacemit_in_place_through_a_launcher_that_copies_each_argument():
    run = interpreter.GridExecutor.__call__

    def remote(executor, *tensors, **named):
        copies = [tensor.clone() for tensor in tensors]
        run(executor, *copies, **named)
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.copy_(copy)

    x = torch.randn(5, 8)
    with served_by("spacemit", "addmv"):
        with mock.patch.object(interpreter.GridExecutor, "__call__", remote):
            for mat in x, x.T.contiguous().T:
                bias = torch.ones(5)
                gemskit.addmv(bias, mat, x[0], out=bias)
                torch.testing.assert_close(bias, 1 + x @ x[0])


# ---- An interpreter that misbehaves --------------------------------------------------------------

Builder = interpreter.InterpreterBuilder


def garbage_in_masked_lanes():
    load, store = Builder.create_masked_load, Builder.create_masked_store
    skipping = []  # the program that has met a load whose first lane is off

    def faulty_store(builder, pointers, values, mask, *args, **kwargs):
        assert not (builder.grid_idx in skipping and mask.data.any()), "this would be skipped"
        skipping.clear()
        return store(builder, pointers, values, mask, *args, **kwargs)

    def faulty(builder, pointers, mask, *args, **kwargs):
        if not mask.data.flat[0]:
            skipping.append(builder.grid_idx)
        values = load(builder, pointers, mask, *args, **kwargs)
        values.data[~mask.data.astype(bool)] = numpy.nan if values.data.dtype.kind == "f" else 32704
        return values

    return mock.patch.multiple(Builder, create_masked_load=faulty, create_masked_store=faulty_store)


def sums_stop_at_8192_lanes():
    total = interpreter.ReduceOps.sum

    def faulty(reduction, values):
        if reduction.axis is not None:
            numpy.moveaxis(values.handle.data, reduction.axis, 0)[8192:] = 0
        return total(reduction, values)

    return mock.patch.object(interpreter.ReduceOps, "sum", faulty)


def no_index_is_negative():
    compare = Builder.create_icmpSGE

    def faulty(builder, left, right):
        result = compare(builder, left, right)
        return result if right.data.any() else compare(builder, right, right)

    return mock.patch.object(Builder, "create_icmpSGE", faulty)


def large_grids_are_dropped():
    run = interpreter.GridExecutor.__call__

    def faulty(executor, *args, **kwargs):
        return run(executor, *args, **kwargs) if math.prod(executor.grid) <= 512 else None

    return mock.patch.object(interpreter.GridExecutor, "__call__", faulty)


TRAPS = [garbage_in_masked_lanes, sums_stop_at_8192_lanes, no_index_is_negative]
TRAPS += [large_grids_are_dropped]
interpreted = pytest.mark.skipif(not INTERPRETED or DEVICE != "cpu", reason="needs the interpreter")


@triton.jit
def careless(out, x):
    """Breaks the rule behind each trap."""
    if tl.program_id(0) == 0:
        lanes = tl.arange(0, 16384)
        values = tl.load(x + lanes, lanes < 10000, 0.0)
        tl.store(out, tl.sum(tl.where(lanes - 5 >= 0, values, 0.0), 0))


@interpreted
@modern
@pytest.mark.parametrize("trap", [contextlib.nullcontext, *TRAPS])
def test_each_trap_bites(trap):
    out = torch.zeros(1)
    with trap():
        careless[(513,)](out, torch.ones(10000))
    assert (out.item() == 9995) == (trap is contextlib.nullcontext)


@interpreted
@modern
@pytest.mark.parametrize("op", [op for op in OPS if written_for("spacemit", op)])
@pytest.mark.parametrize("vendor", VENDORS)
def test_properties_hold_in_a_misbehaving_interpreter(vendor, op):
    with contextlib.ExitStack() as stack:
        for trap in TRAPS:
            if vendor == "kunlunxin" or trap is not garbage_in_masked_lanes:  # SpacemiT fills them
                stack.enter_context(trap())
        for_all(cases(op, torch.float32, vendor), lambda case: check(case, vendor))
        for _, case in PATHS:
            if case.op == op and case.dtype == torch.float32 and "scale" not in case.options:
                check(case, vendor)


@interpreted
@modern
@pytest.mark.parametrize("file", ["nvidia", *VENDORS])
def test_one_long_window_is_not_searched_tap_by_tap(file):
    load = Builder.create_masked_load
    with mock.patch.object(Builder, "create_masked_load", autospec=True, side_effect=load) as loads:
        check(unfold([1024], 0, 1024, 1), file)
    assert 0 < loads.call_count <= 32  # each loads a tile of at least 32 results
