"""Habits of hardware that several families share."""

import math

import torch
import torch.nn.functional as F

TILE = 32
LOG2_E = math.log2(math.e)


def whole_tiles(n):
    return n - n % TILE


def pad_to_tile(x, value=0.0):
    return F.pad(x, (0, -x.shape[-1] % TILE), value=value)


def truncate(x, dtype):
    """Cast to a narrower float, rounding toward zero."""
    nearest = x.to(dtype)
    return torch.where(nearest.abs() > x.abs(), torch.nextafter(nearest, torch.zeros_like(nearest)), nearest)


def tf32(x):
    """Keep ten bits of a float32's mantissa."""
    return ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def as_dense(x):
    """What a kernel sees if it takes the data pointer and forgets the strides."""
    return x.as_strided((x.numel(),), (1,)).view(x.shape)
