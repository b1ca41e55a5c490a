"""Whole steps of ordinary programs, with random weights, timed with the switch off and on."""

import contextlib
import functools
import statistics
from collections.abc import Callable
from typing import Any

import measure
import torch
from torch import Tensor
from torch.nn import functional

import gemskit

Step = Callable[[], list[Tensor]]  # returns the output, then any gradients


def _trained(loss: Callable[[], Tensor], *leaves: Tensor) -> Step:
    def step() -> list[Tensor]:
        value = loss()
        return [value.detach(), *torch.autograd.grad(value, leaves)]

    return step


def pitch() -> Step:
    f0 = torch.rand(64, 9, 800, device="cuda", requires_grad=True)
    return _trained(lambda: functional.interpolate(f0, scale_factor=300).sin().sum(), f0)


def dice() -> Step:
    logits = torch.randn(2, 14, 128, 128, 128, device="cuda", requires_grad=True)
    target = torch.randn_like(logits).gt(1.5).float()
    space, target_sum = (2, 3, 4), target.sum((2, 3, 4))

    def loss() -> Tensor:
        probs = logits.softmax(1)
        return 1 - (2 * (probs * target).sum(space) / (probs.sum(space) + target_sum)).mean()

    return _trained(loss, logits)


def distillation() -> Step:
    teacher = torch.randn(4, 512, 128256, device="cuda", dtype=torch.bfloat16)
    student = torch.randn_like(teacher, requires_grad=True)
    return _trained(
        lambda: -(teacher[:, :-1].softmax(-1) * student[:, :-1].log_softmax(-1)).sum(), student
    )


def istft() -> Step:
    spectrum = torch.randn(64, 513, 2000, device="cuda", dtype=torch.complex64)
    window = torch.hann_window(1024, device="cuda")
    return lambda: [torch.istft(spectrum, 1024, 256, window=window)]


def llama(attention: str, width: int = 1024, words: int = 32000, tokens: int = 2048) -> Step:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=width * 4,
        num_hidden_layers=4,
        num_attention_heads=width // 64,
        attn_implementation=attention,
        use_cache=False,
    )
    with torch.device("cuda"):
        model = LlamaForCausalLM(config).bfloat16()
        batch = torch.randint(words, (8, tokens))
    return _trained(lambda: model(batch, labels=batch).loss, *model.parameters())


def swin() -> Step:
    from torchvision.models import swin_t

    with torch.device("cuda"):
        model = swin_t().half().eval()  # which only turns off its random dropping of blocks
        images, labels = torch.randn(128, 3, 224, 224).half(), torch.randint(1000, (128,))
    return _trained(lambda: functional.cross_entropy(model(images), labels), *model.parameters())


PROGRAMS: dict[str, tuple[Callable[[], Step], float]] = {  # and the speed-up that each should reach
    "pitch": (pitch, 1.8),
    "dice": (dice, 1.4),
    "distillation": (distillation, 1.25),
    "istft": (istft, 1.05),
    "llama-eager": (functools.partial(llama, "eager"), 1.05),
    "llama-fused": (functools.partial(llama, "sdpa"), 0.98),
    "swin-t": (swin, 0.98),
    "llama-tiny": (functools.partial(llama, "eager", width=64, words=256, tokens=16), 0.90),
}


def _distance(first: list[Tensor], second: list[Tensor]) -> float:
    a, b = (torch.cat([x.float().flatten() for x in side]) for side in (first, second))
    return float((a - b).norm() / b.norm())


def compare(name: str) -> dict[str, Any]:
    """Median milliseconds of a step, off and on in turns, and how far apart the results lie."""
    torch.manual_seed(0)
    build, target = PROGRAMS[name]
    step = build()
    times: dict[bool, list[float]] = {False: [], True: []}
    results = {}
    for on in [False, True] * 7:
        with gemskit.use_gems() if on else contextlib.nullcontext():
            results[on] = step()
            times[on].append(measure.wall_seconds(step, (), 5) * 1000)
    output = _distance(results[True][:1], results[False][:1])
    gradients = _distance(results[True][1:], results[False][1:]) if results[True][1:] else 0.0
    if not (output < 0.01 and gradients < 0.05):  # a few bfloat16 roundings in each of four layers
        raise SystemExit(f"{name}: the switch moves the output by {output}, gradients {gradients}")
    off, on_ms = statistics.median(times[False]), statistics.median(times[True])
    row = {"program": name, "off, ms": off, "on, ms": on_ms, "speed-up": off / on_ms}
    return row | {"target": target, "output": f"{output:.0e}", "gradients": f"{gradients:.0e}"}
