"""Single float32 ops that pass, at the local level, against the same op in float64."""

import torch
import torch.nn.functional as F

import compmode
from benchmarks.speed.measures import added_row, passing, scratch_of

_LINEAR = 2.5  # for twice the length; the square would give 4


def attention():
    def of_length(tokens):
        return _in_both_widths(F.scaled_dot_product_attention, *_normal(3, 1, 8, tokens, 64))

    yield added_row("attention, 8 heads, 2,048 tokens, local", (3, 1.5), *of_length(2048), levels="local")
    short, long = (_scratch(of_length(tokens)[0]) for tokens in (2048, 4096))
    measured = f"{short:,.0f} MB at 2,048 tokens, {long:,.0f} MB at 4,096"
    yield "its peak memory", measured, "linear", long <= _LINEAR * short


def softmax():
    yield from _over_logits("softmax", lambda logits: logits.softmax(1))


def cross_entropy():
    labels = torch.randint(128_000, (160,), generator=torch.Generator().manual_seed(0))
    yield from _over_logits("cross entropy", lambda logits: F.cross_entropy(logits, labels))


def _over_logits(name, op):
    logits = 3 * _normal(160, 128_000)
    plain, wide = _in_both_widths(op, logits)
    yield added_row(f"{name} over 160 x 128,000 logits, local", (6, 3), plain, wide, levels="local")
    yield "its peak memory", f"{_scratch(plain):,.0f} MB for {logits.nbytes / 1e6:.0f} MB of logits", "", None


def python_loop():
    def scan(decays, inputs):
        state, states = torch.zeros_like(inputs[0]), []
        for decay, x in zip(decays, inputs, strict=True):
            state = decay * state + x
            states.append(state)
        return torch.stack(states)

    @compmode.operation(golden=scan)
    def kernel(decays, inputs):
        states = inputs.numpy().copy()
        for step, decay in enumerate(decays.numpy()[1:]):
            states[step + 1] += decay * states[step]
        return torch.from_numpy(states)

    gates, inputs = _normal(2, 1000, 512)
    decays = (gates + 3).sigmoid()
    plain, wide = _in_both_widths(kernel, decays, inputs)[0], _in_both_widths(scan, decays, inputs)[1]
    yield added_row("an op whose golden is a Python loop of 1,000 steps", (20, 10), plain, wide)


def _normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _in_both_widths(op, *inputs):
    narrow, wide = [x.clone() for x in inputs], [x.double() for x in inputs]
    return lambda: op(*narrow), lambda: op(*wide)


def _scratch(work):
    with passing(devices="cpu", levels="local"):
        return scratch_of(work)
