"""What the judge alone takes on a large call that passes, in runs of that call's golden."""

import functools
from unittest import mock

import torch
import torch.nn.functional as F

import compmode
from benchmarks.speed.measures import passing, seconds
from compmode.checks import screening
from compmode.judge import rounding

_ROUNDS = 3
_TARGET, _TARGET_OF_ONE_PASS = 8, 20


def _attention(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)


def _rms_norm(x, weight):
    return x * x.square().mean(-1, keepdim=True).add(1e-6).rsqrt() * weight


def _swiglu(gate, up):
    return F.silu(gate) * up


def _cross_entropy(logits):
    return F.cross_entropy(logits, torch.arange(len(logits)))


# The op, its inputs' shapes, whether it is wrapped, and whether its golden is one pass over memory.
CALLS = {
    "gelu": (F.gelu, [(4, 128, 1536)], False, True),
    "a small gelu": (F.gelu, [(72, 1536)], False, True),
    "softmax": (lambda x: x.softmax(-1), [(12, 256, 256)], False, True),
    "layer norm": (lambda x: F.layer_norm(x, (768,)), [(1024, 768)], False, True),
    "cumsum": (lambda x: x.cumsum(-1), [(512, 1024)], False, True),
    "matmul": (torch.mm, [(200, 576), (576, 1536)], False, False),
    "convolution": (F.conv2d, [(4, 32, 56, 56), (32, 32, 3, 3)], False, False),
    "attention": (_attention, [(1, 9, 512, 64), (1, 3, 512, 64), (1, 3, 512, 64)], False, False),
    "wrapped RMS norm": (_rms_norm, [(1024, 768), (768,)], True, False),
    "wrapped SwiGLU": (_swiglu, [(512, 1536)] * 2, True, False),
    "wrapped cross entropy": (_cross_entropy, [(128, 8000)], True, False),
}


def judging():
    for name, (op, shapes, is_wrapped, is_one_pass) in CALLS.items():
        for dtype in (torch.float32, torch.bfloat16):
            torch.manual_seed(0)
            inputs = [torch.randn(shape).to(dtype) for shape in shapes]
            kernel = compmode.operation(op, golden=op, name=name) if is_wrapped else op
            pairs, runner = _given_to_the_judge(functools.partial(kernel, *inputs), is_wrapped)
            judged, golden = (
                min(seconds(work) for _ in range(_ROUNDS))
                for work in (
                    functools.partial(rounding.judge, pairs, runner),
                    functools.partial(runner.run, runner.inputs),
                )
            )
            target = _TARGET_OF_ONE_PASS if is_one_pass else _TARGET
            measured = f"{judged / golden:.1f} goldens of {golden * 1000:.1f} ms"
            yield (
                f"judging {name}, {str(dtype).removeprefix('torch.')}",
                measured,
                target,
                judged <= target * golden,
            )


def _given_to_the_judge(work, is_wrapped):
    """The judge repeats the screen here, so the times include that."""
    with (
        mock.patch.object(screening, "passed", return_value=None),
        mock.patch.object(rounding, "judge", wraps=rounding.judge) as judge,
        passing(levels="local", **{} if is_wrapped else {"devices": "cpu"}),
    ):
        work()
    return judge.call_args_list[0].args
