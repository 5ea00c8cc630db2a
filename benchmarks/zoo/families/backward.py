"""Gradient formulas, written as kernels of their own."""

import math

import torch

from ..inputs import FLOAT16, FLOAT32, HALVES, MODERATE
from ..kernel import Kind, Op


def grad_and_input(draw):
    grad = draw.matrix()
    return grad, draw.normal(*grad.shape, std=2.0)


def grad_and_probabilities(draw):
    grad, x = grad_and_input(draw)
    return grad, x.softmax(-1)


def softmax_backward_golden(grad, y):
    return y * (grad - (grad * y).sum(-1, keepdim=True))


softmax = Op(softmax_backward_golden, grad_and_probabilities)


@softmax.healthy(Kind.COMPOSITE, ranges=(*MODERATE, "large"))
def softmax_backward_distributed(grad, y):
    product = grad * y
    return product - y * product.sum(-1, keepdim=True)


@softmax.faulty(Kind.BACKWARD, softmax_backward_distributed, ranges=(*MODERATE, "large"))
def softmax_backward_diagonal_only(grad, y):
    product = grad * y
    return product - y * product


gelu = Op(lambda grad, x: torch.ops.aten.gelu_backward(grad, x), grad_and_input)


@gelu.healthy(Kind.REARRANGED)
def gelu_backward_erfc(grad, x):
    x = x.float()
    density = torch.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
    return (grad * (0.5 * torch.erfc(-x * math.sqrt(0.5)) + x * density)).to(grad.dtype)


@gelu.faulty(Kind.BACKWARD, gelu_backward_erfc, dtypes=FLOAT32)
def gelu_backward_of_the_tanh_form(grad, x):
    return torch.ops.aten.gelu_backward(grad, x, approximate="tanh")


def layer_norm_backward_golden(grad, x):
    variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
    deviation = torch.sqrt(variance + 1e-5)
    y = (x - mean) / deviation
    return (grad - grad.mean(-1, keepdim=True) - y * (grad * y).mean(-1, keepdim=True)) / deviation


layer_norm = Op(layer_norm_backward_golden, grad_and_input)


def _normalised(x):
    centred = x.float() - x.float().mean(-1, keepdim=True)
    inverse = torch.rsqrt(centred.square().mean(-1, keepdim=True) + 1e-5)
    return centred * inverse, inverse


@layer_norm.healthy(Kind.REARRANGED)
def layer_norm_backward_fused(grad, x):
    (y, inverse), g, n = _normalised(x), grad.float(), x.shape[1]
    return ((n * g - g.sum(-1, keepdim=True) - y * (g * y).sum(-1, keepdim=True)) * inverse / n).to(x.dtype)


@layer_norm.healthy(Kind.COMPOSITE, dtypes=HALVES, ranges=MODERATE)
def layer_norm_backward_from_saved_output(grad, x):
    y, inverse = _normalised(x)
    y, g = y.to(x.dtype).float(), grad.float()
    return ((g - g.mean(-1, keepdim=True) - y * (g * y).mean(-1, keepdim=True)) * inverse).to(x.dtype)


@layer_norm.faulty(Kind.BACKWARD, layer_norm_backward_fused)
def layer_norm_backward_constant_variance(grad, x):
    (_, inverse), g, n = _normalised(x), grad.float(), x.shape[1]
    return ((n * g - g.sum(-1, keepdim=True)) * inverse / n).to(x.dtype)


def grad_and_zeros(draw):
    grad, x = grad_and_input(draw)
    return grad, x.masked_fill(draw.chance(0.02, *x.shape), 0)


relu = Op(lambda grad, x: torch.ops.aten.threshold_backward(grad, x, 0), grad_and_zeros, exact=True)


@relu.faulty(Kind.BACKWARD, lambda grad, x: grad * (x > 0), dtypes=FLOAT32 + FLOAT16)
def relu_backward_passes_at_zero(grad, x):
    return grad * (x >= 0)


def linear_grad_args(draw):
    rows = draw.pick(33, 70, 1000)
    return draw.values(rows, 20), draw.normal(rows, 45)


linear = Op(lambda grad, x: (grad.T @ x, grad.sum(0)), linear_grad_args)


@linear.healthy(Kind.REARRANGED)
def linear_backward_bias_as_a_column(grad, x):
    both = (grad.float().T @ torch.cat([x.float(), torch.ones(len(x), 1)], 1)).to(x.dtype)
    return both[:, :-1], both[:, -1]


@linear.faulty(Kind.BACKWARD, linear_backward_bias_as_a_column)
def linear_backward_averages_the_bias(grad, x):
    both = (grad.float().T @ torch.cat([x.float(), torch.ones(len(x), 1) / len(x)], 1)).to(x.dtype)
    return both[:, :-1], both[:, -1]
