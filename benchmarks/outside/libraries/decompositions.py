"""PyTorch's decompositions and Python references, against the ATen ops that they stand for."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import _refs as refs
from torch._decomp import decompositions
from torch._refs.nn import functional

from .. import inputs
from ..case import Kernel
from ..inputs import EPS
from ..mutation import mutants

aten = torch.ops.aten


def kernel(name, *fields):
    return Kernel(f"torch.{name}", *fields)


def grad_and_probabilities(draw):
    [logits] = inputs.logits(draw)
    return draw.normal(*logits.shape), logits.softmax(-1)


def linear_args(draw):
    return draw.normal(40, std=0.1), draw.values(24, 512), draw.weights(512, 40, fan_in=512)


def image(draw):
    return (draw.normal(1, 3, 20, 24, mean=0.5, std=0.25),)


KERNELS = [
    kernel(
        "layer_norm",
        "a",
        lambda x, w, b: refs.native_layer_norm(x, w.shape, w, b, EPS)[0],
        lambda x, w, b: F.layer_norm(x, w.shape, w, b, EPS),
        inputs.features,
        mutants(
            refs,
            "_normalize",
            no_upcast=("utils.get_computation_dtype(a.dtype)", "a.dtype"),
            large_eps=("biased_var + eps", "biased_var + 1e-2"),
        ),
    ),
    kernel(
        "log_softmax",
        "a",
        lambda x: decompositions._log_softmax(x, -1, False),
        partial(torch.log_softmax, dim=-1),
        inputs.logits,
        mutants(
            decompositions,
            "_log_softmax",
            no_upcast=("x.to(computation_dtype)", "x"),
            narrow_accumulator=(
                "torch.sum(torch.exp(shifted), dim, keepdim=True)",
                "sum(torch.exp(shifted).to(result_dtype).split(1, dim))",
            ),
            tail_skipped=("torch.exp(shifted)", "torch.exp(shifted[..., :-8])"),
        ),
    ),
    kernel(
        "gelu_backward",
        "a",
        lambda x, grad: decompositions.gelu_backward(grad, x),
        lambda x, grad: aten.gelu_backward(grad, x),
        inputs.gate_and_up,
        mutants(decompositions, "gelu_backward", short_constant=("1.12837916709551257390", "1.12")),
    ),
    kernel(
        "softplus",
        "a",
        functional.softplus,
        F.softplus,
        inputs.activations,
        mutants(functional, "softplus", low_threshold=("scaled_input > threshold", "scaled_input > 4")),
    ),
    kernel(
        "huber_loss",
        "a",
        functional.huber_loss,
        F.huber_loss,
        inputs.gate_and_up,
        mutants(functional, "huber_loss", term_dropped=("(z - 0.5 * delta)", "z")),
    ),
    kernel(
        "addmm",
        "a",
        decompositions.addmm,
        torch.addmm,
        linear_args,
        mutants(
            decompositions,
            "addmm",
            last_term_skipped=("torch.mm(mat1, mat2)", "torch.mm(mat1[:, :-1], mat2[:-1])"),
            narrow_accumulator=(
                "torch.mm(mat1, mat2)",
                "sum((a @ b).half() for a, b in zip(mat1.split(2, 1), mat2.split(2))).float()",
            ),
            narrow_operand=("torch.mm(mat1, mat2)", "torch.mm(mat1.bfloat16().float(), mat2)"),
        ),
    ),
    kernel(
        "bilinear",
        "a",
        lambda x: decompositions.upsample_bilinear2d(x, [33, 50], False),
        lambda x: F.interpolate(x, (33, 50), mode="bilinear"),
        image,
    ),
    kernel("lerp", "a", lambda a, b: refs.lerp(a, b, 0.1), lambda a, b: a.lerp(b, 0.1), inputs.gate_and_up),
    kernel(
        "group_norm",
        "b",
        lambda x, w, b: refs.native_group_norm(x, w, b, *x.shape[:2], x[0, 0].numel(), 3, EPS)[0],
        lambda x, w, b: F.group_norm(x, 3, w, b, EPS),
        inputs.images,
        mutants(
            refs,
            "native_group_norm",
            no_upcast=("utils.get_computation_dtype(input.dtype)", "input.dtype"),
            unbiased=("unbiased=False", "unbiased=True"),
        ),
    ),
    kernel(
        "softmax",
        "b",
        lambda x: refs.softmax(x, -1),
        partial(torch.softmax, dim=-1),
        inputs.logits,
        mutants(
            refs,
            "softmax",
            no_upcast=("utils.get_computation_dtype(result_dtype)", "result_dtype"),
            narrow_accumulator=(
                "sum(a_exp, dim, keepdim=True)",
                "builtins.sum(a_exp.to(result_dtype).split(1, dim))",
            ),
            one_added=("sum(a_exp, dim, keepdim=True)", "sum(a_exp, dim, keepdim=True) + 0.01"),
        ),
    ),
    kernel(
        "softmax_backward",
        "b",
        lambda grad, y: decompositions._softmax_backward_data(grad, y, -1, y.dtype),
        lambda grad, y: aten._softmax_backward_data(grad, y, -1, y.dtype),
        grad_and_probabilities,
        mutants(decompositions, "_softmax_backward_data", mean_for_sum=("torch.sum(", "torch.mean(")),
    ),
    kernel(
        "silu_backward",
        "b",
        lambda x, grad: decompositions.silu_backward(grad, x),
        lambda x, grad: aten.silu_backward(grad, x),
        inputs.gate_and_up,
        mutants(decompositions, "silu_backward", narrow_step=("(1 - sigmoid)", "(1 - sigmoid.bfloat16())")),
    ),
    kernel(
        "binary_cross_entropy",
        "b",
        decompositions.binary_cross_entropy_with_logits,
        F.binary_cross_entropy_with_logits,
        lambda draw: (*inputs.activations(draw), draw.chance(0.3, 12, 344).to(draw.dtype)),
        mutants(
            decompositions,
            "binary_cross_entropy_with_logits",
            clamped=("- F.logsigmoid(self)", "- F.logsigmoid(self).clamp(min=-5)"),
        ),
    ),
    kernel(
        "addr",
        "b",
        partial(refs.addr, beta=0.9),
        partial(torch.addr, beta=0.9),
        lambda draw: (draw.normal(24, 100), draw.normal(24), draw.normal(100)),
        mutants(refs, "addr", argument_ignored=("beta * self + alpha", "self + alpha")),
    ),
    kernel(
        "bicubic",
        "b",
        lambda x: decompositions.upsample_bicubic2d_default(x, (33, 50), False),
        lambda x: F.interpolate(x, (33, 50), mode="bicubic"),
        image,
        mutants(decompositions, "_upsample_get_cubic_coefficients", other_constant=("-0.75", "-0.5")),
    ),
    kernel("logaddexp", "b", refs.logaddexp, torch.logaddexp, inputs.gate_and_up),
]
