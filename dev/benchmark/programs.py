"""Whole steps of ordinary programs, with random weights, timed with the switch off and on."""

import contextlib
import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import gemskit
from benchmark import measure
from benchmark.measure import Row

Step = Callable[[], list[Tensor]]  # returns the output, then any gradients

TURNS = 5
TURN_SECONDS = 0.05  # a turn has as many steps as fit in this, and at least one


def _trained(loss: Callable[[], Tensor], *leaves: Tensor) -> Step:
    def step() -> list[Tensor]:
        value = loss()
        return [value.detach(), *torch.autograd.grad(value, leaves)]

    return step


def classes_second() -> Step:
    logits = torch.randn(4, 512, 32000, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    labels = torch.randint(32000, (4, 512), device="cuda")
    return _trained(lambda: functional.cross_entropy(logits.transpose(1, 2), labels), logits)


def distillation() -> Step:
    teacher = torch.randn(4, 512, 128256, device="cuda", dtype=torch.bfloat16)
    student = torch.randn_like(teacher, requires_grad=True)

    def loss() -> Tensor:
        guess, truth = student[:, :-1].log_softmax(-1), teacher[:, :-1].softmax(-1)
        return functional.kl_div(guess, truth, reduction="batchmean")

    return _trained(loss, student)


def dice() -> Step:
    """Cross-entropy plus Dice, which leaves out class 0, the background."""
    logits = torch.randn(2, 14, 128, 128, 128, device="cuda", requires_grad=True)
    labels = torch.randint(14, (2, 128, 128, 128), device="cuda")
    target = torch.zeros_like(logits).scatter_(1, labels[:, None], 1.0)[:, 1:]
    space = (2, 3, 4)

    def loss() -> Tensor:
        probs = logits.softmax(1)[:, 1:]
        overlap = 2 * (probs * target).sum(space) / (probs.sum(space) + target.sum(space))
        return functional.cross_entropy(logits, labels) + 1 - overlap.mean()

    return _trained(loss, logits)


def segformer() -> Step:
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    with torch.device("cuda"):
        model = SegformerForSemanticSegmentation(SegformerConfig(num_labels=150))  # B0
        images, labels = torch.randn(8, 3, 512, 512), torch.randint(150, (8, 512, 512))

    def loss() -> Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            return model(images, labels=labels).loss

    return _trained(loss, *model.parameters())


def gpt2_model() -> Any:
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device("cuda"):
        return GPT2LMHeadModel(GPT2Config(use_cache=False)).bfloat16().eval()  # without dropout


def qwen_model() -> Any:
    from transformers import Qwen2Config, Qwen2ForCausalLM

    config = Qwen2Config(  # 0.5B
        vocab_size=151936,
        hidden_size=896,
        intermediate_size=4864,
        num_hidden_layers=24,
        num_attention_heads=14,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        use_cache=False,
    )
    with torch.device("cuda"):
        return Qwen2ForCausalLM(config).bfloat16()


def qwen(own_loss: bool) -> Step:
    model = qwen_model()
    batch = torch.randint(model.config.vocab_size, (8, 1024), device="cuda")

    def loss() -> Tensor:
        if own_loss:
            return model(batch, labels=batch).loss
        log_probs = model(batch).logits[:, :-1].log_softmax(-1)
        return -log_probs.gather(-1, batch[:, 1:, None]).float().mean()

    return _trained(loss, *model.parameters())


def istft() -> Step:
    spectrum = torch.randn(64, 513, 2000, device="cuda", dtype=torch.complex64)
    window = torch.hann_window(1024, device="cuda")
    return lambda: [torch.istft(spectrum, 1024, 256, window=window)]


def llama(width: int = 1024, words: int = 32000, tokens: int = 2048) -> Step:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=width * 4,
        num_hidden_layers=4,
        num_attention_heads=width // 64,
        attn_implementation="eager",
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


PROGRAMS: dict[str, Callable[[], Step]] = {
    "classes-second": classes_second,
    "distillation": distillation,
    "dice": dice,
    "segformer": segformer,
    "qwen-logprobs": functools.partial(qwen, own_loss=False),
    "qwen-loss": functools.partial(qwen, own_loss=True),
    "istft": istft,
    "llama-eager": llama,
    "swin-t": swin,
    "llama-tiny": functools.partial(llama, width=64, words=256, tokens=16),
}


def warm_up(name: str) -> None:
    """Import, compile and load what the program needs."""
    with gemskit.use_gems():
        PROGRAMS[name]()()
    measure.switch_off()
    measure.free_cache(2**32)


def compare(names: list[str]) -> Iterator[Row]:
    """All wall times come first, because launches stay slower once the profiler has run."""
    steps: dict[str, Step] = {}
    rows: dict[str, Row] = {name: {"program": name} for name in names}
    for name, row in rows.items():
        try:
            torch.manual_seed(0)
            step = PROGRAMS[name]()
            row |= _agreement(step) | _wall_times(step)
            steps[name] = step
        except ModuleNotFoundError as missing:
            row["program"] += f" (needs {missing.name})"
        except Exception as cause:
            row["failure"] = measure.failure(cause)
    for name, row in rows.items():
        try:
            row |= _gpu_times(steps.pop(name)) if name in steps else {}
        except Exception as cause:
            row["failure"] = measure.failure(cause)
        yield row
    measure.free_cache(2**32)


def _switch(on: bool) -> contextlib.AbstractContextManager[Any]:
    measure.switch_off()
    return gemskit.use_gems() if on else contextlib.nullcontext()


def _agreement(step: Step) -> Row:
    """What the kernels serve in one step, and how far that moves its results."""
    torch.manual_seed(0)  # for the same dropout on both sides
    off = step()
    torch.manual_seed(0)
    with gemskit.use_gems() as served:
        on = step()
    output = _distance(on[:1], off[:1])
    gradients = _distance(on[1:], off[1:]) if on[1:] else 0.0
    row = {"output": f"{output:.0e}", "gradients": f"{gradients:.0e}"}
    row["served"] = ", ".join(f"{count} {op}" for op, count in sorted(served.items()))
    # A few bfloat16 roundings in each layer, and two in a loss that is itself bfloat16.
    if not (output < max(0.01, 2 * torch.finfo(off[0].dtype).eps) and gradients < 0.05):
        row["failure"] = f"the switch moves the output by {output}, gradients by {gradients}"
    return row


def _distance(first: list[Tensor], second: list[Tensor]) -> float:
    a, b = (torch.cat([x.flatten() for x in side]).float() for side in (first, second))
    return float((a - b).norm() / b.norm())


def _wall_times(step: Step) -> Row:
    """The median of steps run back to back, off and on in turns."""
    times: dict[bool, list[float]] = {False: [], True: []}
    for on in [False, True] * TURNS:
        steps = max(int(TURN_SECONDS / min(times[on], default=TURN_SECONDS)), 1)
        with _switch(on):
            times[on].append(measure.wall_seconds(step, (), steps))
    return _columns("wall", *(statistics.median(side) * 1000 for side in times.values()))


def _gpu_times(step: Step) -> Row:
    """The sum over one step's kernels, copies and fills."""
    times = []
    for on in (False, True):
        with _switch(on):
            times.append(measure.kernel_us(step) / 1000)
    return _columns("GPU", *times)


def _columns(clock: str, off: float, on: float) -> Row:
    return {f"{clock} off, ms": off, f"{clock} on, ms": on, f"{clock} speed-up": off / on}
