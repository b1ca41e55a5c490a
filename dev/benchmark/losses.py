"""log_prob, forward and backward, against the roof and against other cross-entropies."""

import dataclasses
import functools
import importlib
import importlib.util
import math
import statistics
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

import gemskit
from benchmark import measure, programs
from benchmark.measure import Row

Loss = Callable[[Tensor, Tensor], Tensor]  # (logits, labels) -> a number for each row


@dataclasses.dataclass(frozen=True)
class Logits:
    name: str
    dtype: str
    shape: tuple[int, ...]  # before the cut
    cut: tuple[slice, ...] = ()
    dim: int = -1
    transposed: bool = False  # its last two dims
    ignored: float = 0.0  # the share of the rows

    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        """Logits, labels, and the gradient of each row's number."""
        x = torch.randn(self.shape, dtype=getattr(torch, self.dtype), device="cuda")[self.cut]
        x = x.mT if self.transposed else x
        rows = x.select(self.dim, 0).shape
        labels = torch.randint(x.size(self.dim), rows, device="cuda")
        labels[torch.rand(rows, device="cuda") < self.ignored] = -100
        return x, labels, torch.randn(rows, device="cuda")


_ALL = slice(None)
LOGITS = [
    Logits("Llama 2", "bfloat16", (8192, 32000)),
    Logits("Mistral, few tokens", "float16", (1024, 32768)),
    Logits("Llama 3", "float32", (1536, 128256)),
    Logits("Qwen2", "bfloat16", (2048, 151936)),
    Logits("Qwen2, half ignored", "bfloat16", (2048, 151936), ignored=0.5),
    Logits("Gemma 3", "float16", (1024, 262144)),
    Logits("StarCoder", "float32", (1024, 49152)),
    Logits("GPT-2", "bfloat16", (4096, 50257)),
    Logits("Whisper", "float32", (1792, 51865)),
    Logits("XLM-R", "float16", (1024, 250002)),
    Logits("Llama 3, [:, :-1]", "bfloat16", (4, 513, 128256), (_ALL, slice(-1))),
    Logits("GPT-2, [:, :-1]", "bfloat16", (4, 1024, 50257), (_ALL, slice(-1))),
    Logits("GPT-2, [:, :50257]", "bfloat16", (4096, 50304), (_ALL, slice(50257))),
    Logits("1,000 classes", "bfloat16", (65536, 1000)),
    Logits("96 rows", "bfloat16", (96, 262144)),
    Logits("classes second, transposed", "bfloat16", (4, 768, 32000), dim=1, transposed=True),
    Logits("classes second, dense", "bfloat16", (2, 32000, 1024), dim=1),
    Logits("150 classes of pixels", "float32", (2, 150, 384, 512), dim=1),
    Logits("21 classes of pixels", "float16", (8, 21, 513, 513), dim=1),
]


def _ours(logits: Logits) -> Loss:
    return functools.partial(gemskit.log_prob, dim=logits.dim)


def _gathered(logits: Logits) -> Loss:
    """What log_prob replaces in a program that already uses gemskit."""

    def loss(x: Tensor, labels: Tensor) -> Tensor:
        log_p = gemskit.log_softmax(x, logits.dim, torch.float32)
        return log_p.gather(logits.dim, labels.unsqueeze(logits.dim)).squeeze(logits.dim)

    return loss


def _aten_loss(x: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(x.float(), labels, reduction="none")


def _as_matrix(loss: Loss) -> Loss:
    return lambda x, labels: loss(x.flatten(0, -2), labels.flatten()).view(labels.shape)


def _compiled() -> Loss:
    torch.compiler.reset()
    return torch.compile(_as_matrix(_aten_loss), dynamic=False, fullgraph=True)


def _imported(module: str, function: str) -> Loss:
    loss = getattr(importlib.import_module(module), function)
    return _as_matrix(functools.partial(loss, reduction="none"))


PEERS: dict[str, Callable[[], Loss]] = {  # each gives a cross-entropy along the last dim
    "aten": lambda: _as_matrix(_aten_loss),
    "compile": _compiled,
}
if importlib.util.find_spec("quack"):
    PEERS["QuACK"] = lambda: _imported("quack.cross_entropy", "cross_entropy")
if importlib.util.find_spec("liger_kernel"):
    PEERS["Liger"] = lambda: _imported(
        "liger_kernel.transformers.functional", "liger_cross_entropy"
    )


def _step(loss: Loss, x: Tensor, labels: Tensor, grad: Tensor) -> Tensor:
    """Forward and backward. Returns the gradient."""
    x = x.detach().requires_grad_()
    result = loss(x, labels)
    return torch.autograd.grad(result, x, grad.to(result.dtype))[0]


def _peers(logits: Logits, names: Sequence[str]) -> list[str]:
    """QuACK takes only rows that are whole vectors, and a failure would spoil the CUDA context."""
    classes = torch.empty(logits.shape, device="meta")[logits.cut].size(-1)
    odd = classes % 8 > 0
    return [
        name
        for name in PEERS
        if name in names and logits.dim == -1 and not (odd and name == "QuACK")
    ]


def warm_up(logits: Logits, names: Sequence[str]) -> None:
    """Fill the compilers' caches, from another process."""
    inputs = logits.inputs()
    _step(_ours(logits), *inputs)
    if not logits.ignored:
        _step(_gathered(logits), *inputs)
    for name in _peers(logits, names):
        if name != "aten":
            _step(PEERS[name](), *inputs)
    measure.free_cache(0)


def _expected(logits: Logits, x: Tensor, labels: Tensor, grad: Tensor) -> Tensor:
    """The gradient, by aten in float32."""
    rows = x.movedim(logits.dim, -1).float()
    return _step(_as_matrix(_aten_loss), rows, labels, -grad).movedim(-1, logits.dim)


def gradient_error(result: Tensor, expected: Tensor, labels: Tensor, dim: int) -> float:
    """The labels' own entries dwarf the others, so those are also compared without them."""
    index = labels.clamp(min=0).unsqueeze(dim)
    others = measure.error(result.scatter(dim, index, 0), expected.scatter(dim, index, 0))
    return max(measure.error(result, expected), others)


def compare(logits: Logits, names: Sequence[str]) -> Row:
    """Microseconds for each, and the roof: three passes over the logits at a copy's speed."""
    row: Row = {"logits": logits.name, "dtype": logits.dtype}
    peers = _peers(logits, names)
    try:
        measure.free_cache(torch.cuda.get_device_properties().total_memory // 4)
        sets = [logits.inputs()]
        x, labels, _ = sets[0]
        sets += [logits.inputs() for _ in range(math.ceil(measure.ROTATION_BYTES / 3 / x.nbytes))]
        expected = _expected(logits, *sets[0])
        ours = functools.partial(_step, _ours(logits))
        error = gradient_error(ours(*sets[0]), expected, labels, logits.dim)
        if not error <= measure.BOUNDS[x.dtype]:
            return row | {"failure": "the gradient differs from aten's"}
        extra = _peak_bytes(lambda: ours(*sets[0])) - x.nbytes
        buffers = [(torch.randn(3 * x.nbytes // 8, device="cuda"),) for _ in sets]
        roof = min(measure.graph_us(torch.clone, buffers), measure.graph_us(torch.neg, buffers))
        time = measure.graph_us(ours, sets)
        row |= {"shape": tuple(x.shape), "extra memory": f"{extra / x.nbytes:.2%}"}
        row |= {"share of roof": f"{roof / time:.3f}", "roof": round(roof), "gemskit": round(time)}
        if not logits.ignored:
            gathered = functools.partial(_step, _gathered(logits))
            row["log_softmax"] = round(measure.graph_us(gathered, sets))
        if "aten" in peers:
            aten_peak = _peak_bytes(lambda: _step(PEERS["aten"](), *sets[0]))
            row["aten's memory over ours"] = aten_peak / (x.nbytes + extra)
    except Exception as cause:
        return row | {"failure": measure.failure(cause)}
    for name in peers:
        try:
            row[name] = _peer_us(name, sets, expected)
        except Exception as cause:  # the peer's failure is a result
            row[name] = f"raises {type(cause).__name__}"
    return row


def _peer_us(name: str, sets: Sequence[Sequence[Tensor]], expected: Tensor) -> int | str:
    step = functools.partial(_step, PEERS[name]())
    _, labels, _ = sets[0]
    if not gradient_error(-step(*sets[0]), expected, labels, dim=-1) <= measure.PEER_BOUND:
        return "wrong"
    if name == "Liger":  # it waits for the GPU, so no graph can hold it
        return round(measure.kernel_us(lambda: [step(*inputs) for inputs in sets]) / len(sets))
    return round(measure.graph_us(step, sets))


def _peak_bytes(function: Callable[[], object]) -> int:
    """Beyond what is allocated now."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    function()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


MODELS = {"Qwen2 0.5B step": (programs.qwen_model, 8), "GPT-2 step": (programs.gpt2_model, 16)}


def compare_step(name: str) -> Row:
    """A whole training step on batches of 1,024 tokens, with the model's own loss or log_prob."""
    build, batch_size = MODELS[name]
    row: Row = {"step": name}
    try:
        measure.free_cache(0)
        model = build()
        batch = torch.randint(model.config.vocab_size, (batch_size, 1024), device="cuda")
        labels = functional.pad(batch[:, 1:], (0, 1), value=-100)

        def step(ours: bool) -> Tensor:
            if ours:
                loss = -gemskit.log_prob(model(batch).logits, labels).sum() / (labels >= 0).sum()
            else:
                loss = model(batch, labels=batch).loss
            torch.autograd.grad(loss, list(model.parameters()))
            return loss.detach()

        if not torch.isclose(step(True), step(False), rtol=1e-4):
            return row | {"failure": "the losses differ"}
        turns = [
            [measure.wall_seconds(step, [ours], 2) for ours in (False, True)] for _ in range(5)
        ]
        aten_ms, ours_ms = (statistics.median(side) * 1000 for side in zip(*turns, strict=True))
        row |= {"aten, ms": aten_ms, "gemskit, ms": ours_ms, "speed-up": aten_ms / ours_ms}
        for side, ours in ("aten", False), ("gemskit", True):
            peak = torch.cuda.memory_allocated() + _peak_bytes(functools.partial(step, ours))
            row[f"{side}, GiB"] = peak / 2**30
    except Exception as cause:
        return row | {"failure": measure.failure(cause)}
    return row


def growth() -> Row:
    """By what factor time and memory grow at ten times the rows."""
    costs = []
    for rows in 1024, 10240:
        logits = Logits("", "bfloat16", (rows, 151936))
        inputs = logits.inputs()
        step = functools.partial(_step, _ours(logits))
        costs.append(
            (measure.graph_us(step, [inputs]), _peak_bytes(functools.partial(step, *inputs)))
        )
    (time_1, memory_1), (time_10, memory_10) = costs
    return {
        "growth": "1,024 to 10,240 rows",
        "time": time_10 / time_1,
        "memory": memory_10 / memory_1,
    }
