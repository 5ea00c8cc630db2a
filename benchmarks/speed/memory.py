"""The host's memory."""

import torch
import transformers

from benchmarks.speed.measures import megabytes, passing, reset_peak
from compmode import formats
from compmode.engine import budget, state
from compmode.judge import drift, rounding
from compmode.judge.case import Arithmetic, Experiment, Pair

_BUDGET_MB = 600
_TOKENS = 300


def decode():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    widened = sum(weight.numel() for weight in model.parameters()) * 8 / 1e6

    @torch.no_grad()
    def generate(count):
        token, cache = torch.tensor([[464]]), None
        for _ in range(count):
            output = model(token, past_key_values=cache, use_cache=True)
            token, cache = output.logits[:, -1:].argmax(-1), output.past_key_values
        return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]

    generate(2)
    held = []
    with passing(devices="cpu", memory_budget=f"{_BUDGET_MB}MB") as run:
        shadows = state.current().shadows
        for module in model.modules():
            module.register_forward_hook(lambda *_: held.append(shadows.budget.used()))
        before = megabytes()
        reset_peak()
        cache = generate(_TOKENS)
        peak = megabytes("VmHWM") - before
        kept = all(shadows.history_of(tensor).drift > 0 for tensor in cache)
        kept = kept and budget.OVER_BUDGET not in run.summary()
    measured = (
        f"holds at most {max(held) / 1e6:.0f} MB, and the process grows by {peak:.0f} MB; "
        f"the cache's shadow is {'kept' if kept else 'lost'}"
    )
    case = f"{_TOKENS}-token decode, {widened:.0f} MB of widened weights, budget {_BUDGET_MB} MB"
    yield case, measured, "within it; kept", kept and max(max(held) / 1e6, peak) <= _BUDGET_MB


def scratch():
    golden = torch.rand(250_000_000)
    actual = golden.nextafter(torch.tensor(float("inf")))  # off everywhere, so that no pass is spared
    actual[::2] = golden[::2]
    for case, size in (
        ("comparing two 1 GB tensors that agree", None),
        ("two 100 MB tensors that do not", 25),
    ):
        count = size and size * 1_000_000
        if count:
            actual[7] += 1
        used, verdict = _compare(actual[:count], golden[:count])
        if (verdict.finding is None) == bool(count):
            raise RuntimeError(f"{case}: the verdict is wrong")
        yield case, f"{used:,.0f} MB of scratch", "64 MB", used <= 64


def _compare(actual, golden):
    pair = Pair("output", actual, golden, formats.FLOAT32, Arithmetic(formats.FLOAT32))
    before = megabytes()
    reset_peak()
    verdict = rounding.judge([pair], Experiment([], [], lambda inputs: [golden.abs()]))
    drift.measure(pair)
    return megabytes("VmHWM") - before, verdict
