"""Hand-written attention gives eager's values under torch.compile, however it is written.

With aten's softmax, Inductor rewrites many of these forms as fused attention, and gets some wrong.
"""

import dataclasses
import functools
import math

import pytest
import torch
from functorch.compile import make_boxed_func
from hypothesis import strategies as st
from torch._inductor.compile_fx import compile_fx
from torch.testing import assert_close

import gemskit
from examples import copy_release, python
from test_gemskit import DEVICE, for_all

pytestmark = pytest.mark.filterwarnings("ignore")

DTYPE = torch.float32 if DEVICE == "cpu" else torch.float16  # a GPU fuses float32 only with TF32
TOLERANCE = 1e-4 if DEVICE == "cpu" else 3e-2

LAYOUTS = {  # of q, k and v, which arrive as 4-D tensors
    "as given": lambda x: x,
    "heads by transpose": lambda x: x.transpose(1, 2),
    "heads by permute": lambda x: x.permute(0, 2, 1, 3),
    "heads first": lambda x: x.transpose(0, 1),
    "length first": lambda x: x.permute(1, 2, 0, 3),
    "3-D": lambda x: x.flatten(0, 1),
    "3-D, length first": lambda x: x[0].transpose(0, 1),
}
SCALES = {  # (scores, q, a learned scalar, a float that changes between calls)
    "none": lambda s, q, learned, changing: s,
    "a float divisor": lambda s, q, learned, changing: s / 3.0,
    "an int divisor": lambda s, q, learned, changing: s / 3,
    "a divisor in place": lambda s, q, learned, changing: s.div_(3.0),
    "the head size": lambda s, q, learned, changing: s / math.sqrt(q.size(-1)),
    "a factor": lambda s, q, learned, changing: s * 0.3,
    "a negative factor": lambda s, q, learned, changing: s * -0.2,
    "a Parameter": lambda s, q, learned, changing: s / learned,
    "a float that changes": lambda s, q, learned, changing: s / changing,
}


def padding(scores):
    """Every third key, in a shape that broadcasts."""
    keys = torch.arange(scores.size(-1), device=scores.device) % 3
    return (keys.expand(scores.size(0), -1) == 1).view(-1, *[1] * (scores.dim() - 2), len(keys))


MASKS = {
    "none": lambda s: s,
    "added": lambda s: s + padding(s).to(s.dtype) * -5,
    "added in place": lambda s: s.add_(padding(s).to(s.dtype) * -5),
    "added with alpha": lambda s: torch.add(s, padding(s).to(s.dtype), alpha=-9.0),
    "filled": lambda s: s.masked_fill(padding(s).expand_as(s), -5.0),
    "filled with -inf": lambda s: s.masked_fill(padding(s).expand_as(s), -math.inf),
    "selected": lambda s: torch.where(padding(s), s.new_full((), -5.0), s),
}


@dataclasses.dataclass(frozen=True)
class Form:
    queries: str = "as given"
    keys: str = "as given"
    values: str = "as given"
    scale: str = "a float divisor"
    mask: str = "none"
    dim: int = -1
    widened: bool = False
    dynamic: bool = False
    training: bool = False
    exported: bool = False  # without strict, and compiled later


class Attention(torch.nn.Module):
    def __init__(self, form, softmax):
        super().__init__()
        self.form, self.softmax = form, softmax
        self.learned = torch.nn.Parameter(torch.tensor(3.0, device=DEVICE, dtype=DTYPE))

    def forward(self, q, k, v, changing):
        form = self.form
        q, k, v = LAYOUTS[form.queries](q), LAYOUTS[form.keys](k), LAYOUTS[form.values](v)
        if form.keys == "3-D, length first":
            k = k.transpose(0, 1).permute(1, 2, 0)  # k.mT, as torch's own attention layer has it
        else:
            k = k.mT
        matmul = torch.bmm if q.dim() == 3 else torch.matmul
        scores = MASKS[form.mask](SCALES[form.scale](matmul(q, k), q, self.learned, changing))
        weights = self.softmax(scores, form.dim, dtype=torch.float32 if form.widened else None)
        return matmul(weights.to(v.dtype), v)


@st.composite
def forms(draw):
    queries = draw(st.sampled_from(list(LAYOUTS)))
    layouts = [queries] * 3
    if not queries.startswith("3-D") and draw(st.booleans()):
        layouts[draw(st.integers(1, 2))] = draw(st.sampled_from(list(LAYOUTS)[:5]))
    mask = draw(st.sampled_from(list(MASKS)))
    return Form(
        *layouts,
        scale=draw(st.sampled_from(list(SCALES))),
        mask=mask,
        dim=-1 if "inf" in mask else draw(st.sampled_from([-1, -1, -2, 1])),
        widened=draw(st.sampled_from([False, False, True])),
        dynamic=draw(st.booleans()),
        training=draw(st.booleans()),
        exported=draw(st.sampled_from([False, False, True])),
    )


def outcome(function, inputs, changing):
    with torch.set_grad_enabled(inputs[0].requires_grad):
        result = function(*inputs, changing)
    if not result.requires_grad:
        return [result]
    return [result, *torch.autograd.grad(result.sin().sum(), inputs)]


@torch._inductor.config.patch(force_disable_caches=True)
def check(form):
    """Inductor's patterns rewrite the graph, which then runs as it is. Sizes are all equal, so that
    a misread layout gives wrong values and no error."""
    graphs = []

    def keep(module, *args, **kwargs):
        graphs.append(module.code)
        return make_boxed_func(module.forward)

    inputs = [
        torch.randn(8, 8, 8, 8, device=DEVICE, dtype=DTYPE, requires_grad=form.training)
        for _ in "qkv"
    ]
    ours = Attention(form, gemskit.softmax)
    if form.exported:
        ours = torch.export.export(ours, (*inputs, 3.0), strict=False).module()
    torch.compiler.reset()
    backend = functools.partial(compile_fx, inner_compile=keep)
    compiled = torch.compile(ours, fullgraph=True, dynamic=form.dynamic or None, backend=backend)
    for changing in [3.0, 2.5] if "changes" in form.scale and not form.exported else [3.0]:
        expected = outcome(Attention(form, torch.softmax), inputs, changing)
        result = outcome(compiled, inputs, changing)
        assert_close(result, expected, rtol=TOLERANCE, atol=TOLERANCE)
    assert graphs and not any("scaled_dot_product" in graph for graph in graphs)


def test_compiled_attention_matches_eager():
    for_all(forms(), check)


MISREAD = [  # with aten's softmax, by some torch from 2.10 on
    Form(*["heads by transpose"] * 3, mask="filled with -inf"),
    Form(*["3-D, length first"] * 3, scale="none"),
    Form(*["heads first"] * 3),
    Form(mask="added with alpha"),
    Form(mask="added with alpha", exported=True),
    Form(mask="added", scale="a Parameter"),
    Form(mask="added", scale="a float that changes"),
    Form(mask="added", scale="the head size", dynamic=True),
    Form(scale="a negative factor"),
    Form(scale="an int divisor", training=True),
    Form(dim=-2, training=True),
]


@pytest.mark.parametrize("form", MISREAD)
def test_a_form_that_inductor_misreads(form):
    check(form)


WITH_A_CACHE = """
import os, sys, torch, gemskit

class Attention(torch.nn.Module):
    def forward(self, q, k, v, mask):
        return gemskit.softmax(torch.add(q @ k.mT / 3.0, mask, alpha=-9.0)) @ v

torch.manual_seed(0)
device, dtype, saved = sys.argv[1], getattr(torch, sys.argv[2]), sys.argv[3]
inputs = tuple(torch.randn(8, 8, 8, 8, device=device, dtype=dtype) for _ in range(4))
if not os.path.exists(saved):
    torch.export.save(torch.export.export(Attention(), inputs, strict=True), saved)
for model in Attention(), torch.export.load(saved).module():
    print(float((torch.compile(model)(*inputs) - Attention()(*inputs)).abs().max()))
"""


def test_a_compile_cache_that_0_2_0_warmed_brings_no_wrong_result_back(tmp_path):
    """For the function, and for a program that 0.2.0 exported."""
    copy_release("e882b77", "gemskit.py", tmp_path)
    args = DEVICE, str(DTYPE).removeprefix("torch."), tmp_path / "program.pt2"
    variables = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"), "GEMSKIT_BACKEND": "aten"}
    print("0.2.0:", python(WITH_A_CACHE, *args, cwd=tmp_path, **variables))
    errors = python(WITH_A_CACHE, *args, **variables).split()
    assert [float(error) < TOLERANCE for error in errors] == [True, True], errors
