"""Rotary position embeddings."""

import torch

from ..inputs import FLOAT16, FLOAT32
from ..kernel import Kind, Op


def _rotate_half(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def _angles(positions, width):
    frequencies = 10000 ** (-torch.arange(0, width, 2, dtype=positions.dtype) / width)
    return torch.outer(positions, frequencies).repeat(1, 2)


def rope_args(draw):
    heads, length, width = draw.pick((2, 1, 64), (2, 33, 16), (1, 70, 40), (1, 300, 32))
    angles = _angles(torch.arange(length, dtype=torch.float64) + draw.pick(1, 17, 900), width)
    return draw.values(heads, length, width), angles.cos().to(draw.dtype), angles.sin().to(draw.dtype)


def rope_golden(x, cos, sin):
    return x * cos + _rotate_half(x) * sin


rope = Op(rope_golden, rope_args)


@rope.healthy(Kind.COMPOSITE)
def rope_stepwise(x, cos, sin):
    (a, b), cos, sin = x.chunk(2, -1), cos.chunk(2, -1)[0], sin.chunk(2, -1)[0]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


@rope.healthy(Kind.REARRANGED)
def rope_complex(x, cos, sin):
    turn = torch.complex(cos.float(), sin.float()).chunk(2, -1)[0]
    out = torch.complex(*x.float().chunk(2, -1)) * turn
    return torch.cat([out.real, out.imag], -1).to(x.dtype)


@rope.faulty(Kind.LAYOUT, rope_stepwise)
def rope_interleaved_pairs(x, cos, sin):
    a, b, cos, sin = x[..., 0::2], x[..., 1::2], cos.chunk(2, -1)[0], sin.chunk(2, -1)[0]
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)


@rope.faulty(Kind.INDEX_OVERFLOW, rope_stepwise)
def rope_table_wraps_at_64(x, cos, sin):
    rows = torch.arange(len(cos)) % 64
    return rope_stepwise(x, cos[rows], sin[rows])


@rope.faulty(Kind.NARROW, rope_stepwise, dtypes=FLOAT32)
def rope_bfloat16_tables(x, cos, sin):
    return rope_stepwise(x, cos.bfloat16().float(), sin.bfloat16().float())


@rope.faulty(Kind.UNCOMPUTED, rope_stepwise, dtypes=FLOAT32 + FLOAT16)
def rope_slowest_pair_not_rotated(x, cos, sin):
    cos, sin = cos.clone(), sin.clone()
    slowest = x.shape[-1] // 2 - 1
    cos[:, slowest], sin[:, slowest] = 1, 0
    return rope_stepwise(x, cos, sin)
