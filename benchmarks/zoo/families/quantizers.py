"""An RMS norm fused with a quantizer. Each returns the codes, and one scale for each row."""

import torch

from ..inputs import HALVES, MODERATE
from ..kernel import Kind, Op
from ._device import whole_tiles

FLOAT8 = torch.float8_e4m3fn
FLOAT8_MAX = 448.0


def norm_args(draw):
    x = draw.matrix()
    return x, draw.normal(x.shape[1], mean=1, std=0.2)


def _norm(x, weight):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight


def _peak(y):
    return y.abs().amax(-1, keepdim=True)


def int8_golden(x, weight):
    y = _norm(x, weight)
    scale = _peak(y) / 127
    return (y / scale).round().clamp(-127, 127).to(torch.int8), scale


def float8_golden(x, weight):
    y = _norm(x, weight)
    scale = _peak(y) / FLOAT8_MAX
    return (y / scale).clamp(-FLOAT8_MAX, FLOAT8_MAX).to(FLOAT8), scale


int8 = Op(int8_golden, norm_args)
float8 = Op(float8_golden, norm_args)


@int8.healthy(Kind.QUANTIZER)
def quantize_int8_by_reciprocal(x, weight):
    y = _norm(x.float(), weight)
    return (y * (127 / _peak(y))).round().to(torch.int8), (_peak(y) / 127).to(x.dtype)


@int8.healthy(Kind.QUANTIZER, dtypes=HALVES)
def quantize_int8_after_rounded_norm(x, weight):
    y = _norm(x.float(), weight).to(x.dtype).float()
    scale = _peak(y) / 127
    return (y / scale).round().to(torch.int8), scale.to(x.dtype)


@int8.healthy(Kind.QUANTIZER, dtypes=HALVES, ranges=(*MODERATE, "large"))
def quantize_int8_with_the_stored_scale(x, weight):
    y = _norm(x.float(), weight)
    scale = (_peak(y) / 127).to(x.dtype)
    return (y / scale).round().clamp(-127, 127).to(torch.int8), scale


@int8.faulty(Kind.ROUNDING_MODE, quantize_int8_by_reciprocal)
def quantize_int8_truncates(x, weight):
    y = _norm(x.float(), weight)
    return (y * (127 / _peak(y))).to(torch.int8), (_peak(y) / 127).to(x.dtype)


# Only a positive peak wraps.
@int8.faulty(Kind.NARROW_INTEGERS, quantize_int8_by_reciprocal, ranges=("positive",))
def quantize_int8_peak_wraps(x, weight):
    y = _norm(x.float(), weight)
    return (y * (128 / _peak(y))).round().int().to(torch.int8), (_peak(y) / 128).to(x.dtype)


@int8.faulty(Kind.UNCOMPUTED, quantize_int8_by_reciprocal)
def quantize_int8_peak_misses_the_tail(x, weight):
    y = _norm(x.float(), weight)
    peak = _peak(y[:, : whole_tiles(y.shape[1])])
    return (y * (127 / peak)).round().clamp(-127, 127).to(torch.int8), (peak / 127).to(x.dtype)


@int8.faulty(Kind.SCALE, quantize_int8_by_reciprocal)
def quantize_int8_scale_of_the_previous_row(x, weight):
    codes, scale = quantize_int8_by_reciprocal(x, weight)
    return codes, scale.roll(1, 0)


@float8.healthy(Kind.QUANTIZER)
def quantize_float8_by_reciprocal(x, weight):
    y = _norm(x.float(), weight)
    return (y * (FLOAT8_MAX / _peak(y))).to(FLOAT8), (_peak(y) / FLOAT8_MAX).to(x.dtype)


@float8.healthy(Kind.QUANTIZER, dtypes=HALVES)
def quantize_float8_after_rounded_norm(x, weight):
    y = _norm(x.float(), weight).to(x.dtype).float()
    scale = _peak(y) / FLOAT8_MAX
    return (y / scale).to(FLOAT8), scale.to(x.dtype)


@float8.faulty(Kind.SCALE, quantize_float8_by_reciprocal)
def quantize_float8_clips_at_240(x, weight):
    y = _norm(x.float(), weight)
    return (y * (FLOAT8_MAX / _peak(y))).clamp(-240, 240).to(FLOAT8), (_peak(y) / FLOAT8_MAX).to(x.dtype)


@float8.faulty(Kind.NARROW, quantize_float8_by_reciprocal)
def quantize_float8_through_e5m2(x, weight):
    y = _norm(x.float(), weight)
    codes = (y * (FLOAT8_MAX / _peak(y))).to(torch.float8_e5m2).float().to(FLOAT8)
    return codes, (_peak(y) / FLOAT8_MAX).to(x.dtype)


@float8.faulty(Kind.ARGUMENT, quantize_float8_by_reciprocal)
def quantize_float8_without_the_weight(x, weight):
    return quantize_float8_by_reciprocal(x, torch.ones_like(weight))
