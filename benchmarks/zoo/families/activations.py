"""Activation functions."""

import math

import numpy as np
import torch
import torch.nn.functional as F

from ..inputs import FLOAT16, FLOAT32, HALVES, MATRICES
from ..kernel import Kind, Op
from ._device import LOG2_E, truncate


def activations(draw):
    return (draw.matrix((*MATRICES, (1, 1))),)


gelu = Op(F.gelu, activations)


@gelu.healthy(Kind.REARRANGED)
def gelu_erf(x):
    wide = x.float()
    return (0.5 * wide * (1 + torch.erf(wide * math.sqrt(0.5)))).to(x.dtype)


@gelu.faulty(Kind.CHEAPER, gelu_erf, dtypes=FLOAT32)
def gelu_tanh_for_erf(x):
    return F.gelu(x, approximate="tanh")


@gelu.faulty(Kind.CHEAPER, gelu_erf, dtypes=FLOAT32 + FLOAT16)
def gelu_sigmoid_for_erf(x):
    return (x.float() * torch.sigmoid(1.702 * x.float())).to(x.dtype)


silu = Op(F.silu, activations)


@silu.healthy(Kind.REARRANGED)
def silu_exp2(x):
    return (x.float() * (1 + torch.exp2(-LOG2_E * x.float())).reciprocal()).to(x.dtype)


@silu.healthy(Kind.COMPOSITE, dtypes=HALVES)
def silu_stepwise(x):
    return x * torch.sigmoid(x)


@silu.faulty(Kind.OVERFLOW, silu_stepwise, ranges=("outliers", "row scales", "large"))
def silu_exp_over_one_plus_exp(x):
    e = x.exp()
    return x * (e / (1 + e))


sigmoid = Op(torch.sigmoid, activations)


@sigmoid.healthy(Kind.TRUNCATED)
def sigmoid_truncated(x):
    return truncate(torch.sigmoid(x.double()), x.dtype)


@sigmoid.faulty(Kind.CHEAPER, sigmoid_truncated, dtypes=FLOAT32)
def sigmoid_interpolated_table(x):
    inside = x.double().clamp(-8, 8)
    left = (2 * inside).floor() / 2
    return truncate(torch.lerp(left.sigmoid(), (left + 0.5).sigmoid(), 2 * (inside - left)), x.dtype)


tanh = Op(lambda x: torch.from_numpy(np.tanh(x.numpy())), activations)


@tanh.healthy(Kind.REARRANGED)
def tanh_by_expm1(x):
    e = torch.expm1(-2 * x.float().abs())
    return torch.copysign(e / (e + 2), x.float()).to(x.dtype)


@tanh.faulty(Kind.CHEAPER, tanh_by_expm1, dtypes=FLOAT32 + FLOAT16)
def tanh_rational(x):
    wide = x.float().clamp(-3, 3)
    return (wide * (27 + wide * wide) / (27 + 9 * wide * wide)).to(x.dtype)


softplus = Op(F.softplus, activations)


@softplus.healthy(Kind.COMPOSITE)
def softplus_stepwise(x):
    return x.relu() + torch.log1p(torch.exp(-x.abs()))


@softplus.faulty(Kind.OVERFLOW, softplus_stepwise, ranges=("outliers", "row scales", "large"))
def softplus_without_threshold(x):
    return torch.log1p(torch.exp(x))


leaky_relu = Op(F.leaky_relu, lambda draw: (draw.matrix(), draw.pick(0.02, 0.1, 0.2)))


@leaky_relu.healthy(Kind.COMPOSITE)
def leaky_relu_slope_in_dtype(x, slope):
    return torch.maximum(x, x * torch.tensor(slope, dtype=x.dtype))


@leaky_relu.faulty(Kind.ARGUMENT, leaky_relu_slope_in_dtype)
def leaky_relu_default_slope(x, slope):
    return torch.maximum(x, x * torch.tensor(0.01, dtype=x.dtype))
