"""Layer, RMS and batch norms."""

import torch
import torch.nn.functional as F

from ..inputs import FLOAT16, FLOAT32, HALVES, MODERATE, RAGGED, RANGES
from ..kernel import Kind, Op
from ._device import pad_to_tile


def layer_norm_args(draw):
    x = draw.matrix()
    n = x.shape[1]
    return x, draw.normal(n, mean=1, std=0.2), draw.normal(n, std=0.2), draw.pick(1e-5, 1e-6)


def layer_norm_golden(x, weight, bias, eps):
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


layer_norm = Op(layer_norm_golden, layer_norm_args, ranges=(*RANGES, "offset"))


def _centred(x):
    return x.float() - x.float().mean(-1, keepdim=True)


def _mean_square(x):
    return x.square().mean(-1, keepdim=True)


@layer_norm.healthy(Kind.REARRANGED)
def layer_norm_two_passes(x, weight, bias, eps):
    centred = _centred(x)
    return (centred * torch.rsqrt(_mean_square(centred) + eps) * weight + bias).to(x.dtype)


@layer_norm.healthy(Kind.COMPOSITE, dtypes=HALVES, ranges=MODERATE)
def layer_norm_stepwise(x, weight, bias, eps):
    centred = x - x.mean(-1, keepdim=True)
    return centred / torch.sqrt(_mean_square(centred) + eps) * weight + bias


@layer_norm.faulty(Kind.ARGUMENT, layer_norm_two_passes, dtypes=FLOAT32 + FLOAT16)
def layer_norm_unbiased_variance(x, weight, bias, eps):
    centred = _centred(x)
    return (centred * torch.rsqrt(centred.var(-1, keepdim=True) + eps) * weight + bias).to(x.dtype)


@layer_norm.faulty(Kind.ARGUMENT, layer_norm_two_passes, ranges=("normal", "row scales", "tiny"))
def layer_norm_fixed_eps(x, weight, bias, eps):
    return layer_norm_two_passes(x, weight, bias, 1e-3)


@layer_norm.faulty(Kind.PADDING, layer_norm_two_passes)
def layer_norm_variance_over_padding(x, weight, bias, eps):
    mean = x.float().mean(-1, keepdim=True)
    variance = (pad_to_tile(x.float()) - mean).square().sum(-1, keepdim=True) / x.shape[1]
    return ((x.float() - mean) * torch.rsqrt(variance + eps) * weight + bias).to(x.dtype)


@layer_norm.faulty(Kind.NAN, layer_norm_two_passes, ranges=("constant",))
def layer_norm_without_eps(x, weight, bias, eps):
    centred = _centred(x)
    return (centred * torch.rsqrt(_mean_square(centred)) * weight + bias).to(x.dtype)


def rms_norm_args(draw):
    x = draw.matrix()
    return x, draw.normal(x.shape[1], mean=1, std=0.2), draw.pick(1e-5, 1e-6)


def rms_norm_golden(x, weight, eps):
    return x / torch.sqrt(_mean_square(x) + eps) * weight


rms_norm = Op(rms_norm_golden, rms_norm_args)


@rms_norm.healthy(Kind.COMPOSITE)
def rms_norm_weight_after_rounding(x, weight, eps):
    return (x.float() * torch.rsqrt(_mean_square(x.float()) + eps)).to(x.dtype) * weight


@rms_norm.faulty(
    Kind.OVERFLOW, rms_norm_weight_after_rounding, dtypes=FLOAT16, ranges=("large", "row scales")
)
def rms_norm_float16_squares(x, weight, eps):
    return (x.float() * torch.rsqrt(x.square().float().mean(-1, keepdim=True) + eps)).to(x.dtype) * weight


@rms_norm.faulty(Kind.ARGUMENT, rms_norm_weight_after_rounding, ranges=("normal", "row scales", "tiny"))
def rms_norm_eps_outside_root(x, weight, eps):
    return (x.float() / (_mean_square(x.float()).sqrt() + eps)).to(x.dtype) * weight


@rms_norm.faulty(Kind.CHEAPER, rms_norm_weight_after_rounding, dtypes=FLOAT32)
def rms_norm_one_newton_step(x, weight, eps):
    square = _mean_square(x) + eps
    guess = (0x5F3759DF - (square.view(torch.int32) >> 1)).view(torch.float32)
    return x * (guess * (1.5 - 0.5 * square * guess * guess)) * weight


default_eps = Op(lambda x: F.rms_norm(x, x.shape[-1:]), lambda draw: (draw.matrix(),))


@default_eps.healthy(Kind.WIDENING, dtypes=FLOAT32, ranges=("tiny", "row scales"))
def rms_norm_default_eps(x):
    return x * torch.rsqrt(_mean_square(x) + torch.finfo(x.dtype).eps)


def batch_norm_args(draw):
    x = draw.matrix(RAGGED)
    n = x.shape[1]
    variance = draw.normal(n).square() + 0.05
    return x, draw.normal(n, std=0.5), variance, draw.normal(n, mean=1, std=0.2), draw.normal(n, std=0.2)


batch_norm = Op(F.batch_norm, batch_norm_args)


@batch_norm.healthy(Kind.REARRANGED)
def batch_norm_folded(x, mean, variance, weight, bias):
    scale = weight.float() * torch.rsqrt(variance.float() + 1e-5)
    return torch.addcmul(bias.float() - mean.float() * scale, x.float(), scale).to(x.dtype)


@batch_norm.faulty(Kind.SCALE, batch_norm_folded)
def batch_norm_shift_misses_weight(x, mean, variance, weight, bias):
    inverse = torch.rsqrt(variance.float() + 1e-5)
    return torch.addcmul(bias.float() - mean.float() * inverse, x.float(), weight * inverse).to(x.dtype)
