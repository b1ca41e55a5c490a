"""gemskit.py outlives torch's internals: it uses few private names, and can do without each."""

import ast
import gc
import importlib.util
import sys

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import examples
from examples import CALLS, ROOT, matrix, with_gradient

FRAMES = torch._C._dynamo.eval_frame
PRIVATE = {  # each with what holds it
    "_are_functorch_transforms_active": torch._C,
    "_len_torch_dispatch_stack": torch._C,
    "_current_level": torch.autograd.forward_ad,
    "_dynamo": torch._C,
    "_FrameExecStrategy": FRAMES,
}


def test_the_list_is_complete_and_they_stand_in_one_place():
    source = (ROOT / "gemskit.py").read_text()
    lines = {}
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(attr=name) | ast.alias(name=name):
                names = name.split(".")
            case ast.ImportFrom(module=name):
                names = name.split(".")
            case ast.Call(func=ast.Name("getattr" | "hasattr"), args=[_, ast.Constant(name), *_]):
                names = [name]
            case _:
                continue
        lines |= {name: node.lineno for name in names if name[0] == "_" and name[-2:] != "__"}
    del lines["_C"], lines["_current_frames"]  # the module that holds them, and one of Python's
    del lines["_softmax_backward_data"], lines["_log_softmax_backward_data"]  # aten's ops
    del lines["_fused_softmax"]  # and one of ours
    assert lines.keys() == PRIVATE.keys()
    assert max(lines.values()) - min(lines.values()) < 20


@pytest.fixture
def copy(request, monkeypatch, paths):
    """A second gemskit, imported while torch lacks a name, which the examples then call."""
    name = f"lacking_{request.param[1]}"  # Dynamo remembers a module by its name
    spec = importlib.util.spec_from_file_location(name, ROOT / "gemskit.py")
    monkeypatch.setitem(sys.modules, name, module := importlib.util.module_from_spec(spec))
    with monkeypatch.context() as hidden:
        hidden.delattr(*request.param, raising=False)
        spec.loader.exec_module(module)
        if request.param[1] == "_current_level":  # it is read at each call, and by torch too
            answer = module._in_forward_ad()
            module._in_forward_ad = lambda: answer
    module._choose = examples.gemskit._choose
    monkeypatch.setattr(examples, "gemskit", module)
    yield module
    module.disable()
    module._switch.overrides.clear()
    gc.collect()


HIDDEN = [(owner, name) for name, owner in PRIVATE.items()] + [(torch.jit, "is_tracing")]


@pytest.mark.parametrize("copy", HIDDEN, ids=[name for _, name in HIDDEN], indirect=True)
@pytest.mark.filterwarnings("ignore")
def test_values_are_right_without_it(copy):
    x = matrix(requires_grad=True)
    for ours, theirs in CALLS.values():
        assert_close(with_gradient(ours, x), with_gradient(theirs, x))
    for ours, theirs in CALLS["softmax"], CALLS["addmv"]:
        assert_close(torch.func.jacrev(ours)(x), torch.func.jacrev(theirs)(x))
        assert_close(make_fx(ours)(x.cos())(x), theirs(x))
        compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
        assert_close(with_gradient(compiled, x), with_gradient(theirs, x))
    expected = x.softmax(0)
    with copy.use_gems() as served:
        assert_close(x.softmax(0), expected)
    assert served == {"softmax": 1}
