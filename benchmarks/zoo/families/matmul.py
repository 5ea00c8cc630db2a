"""Matrix products."""

import torch
import torch.nn.functional as F

from ..inputs import FLOAT32, HALVES, MODERATE
from ..kernel import Kind, Op
from ._device import TILE, as_dense, tf32, truncate, whole_tiles

SHAPES = ((1, 100, 45), (37, 70, 33), (64, 64, 64), (70, 130, 50), (5, 1000, 40), (1, 2050, 9))


def operands(draw, shapes=SHAPES):
    m, k, n = draw.pick(*shapes)
    return draw.values(m, k), draw.weights(k, n, fan_in=k)


def long_operands(draw):
    return operands(draw, ((5, 1000, 40), (1, 2050, 33), (9, 1500, 17)))


def transposed_operands(draw):
    a, b = operands(draw)
    return a, b.T.contiguous().T


matmul = Op(torch.matmul, operands)


@matmul.healthy(Kind.REARRANGED, make_args=transposed_operands)
def matmul_float32(a, b):
    return (a.float() @ b.float()).to(a.dtype)


def _rank_one_updates(a, b, accumulator):
    total = torch.zeros(a.shape[0], b.shape[1], dtype=accumulator)
    for column, row in zip(a.float().T, b.float(), strict=True):
        total += torch.outer(column, row)
    return total.to(a.dtype)


@matmul.healthy(Kind.REARRANGED)
def matmul_sequential(a, b):
    return _rank_one_updates(a, b, torch.float32)


@matmul.healthy(Kind.REARRANGED)
def matmul_split_k(a, b):
    parts = zip(a.float().chunk(4, 1), b.float().chunk(4, 0), strict=True)
    return sum(left @ right for left, right in parts).to(a.dtype)


@matmul.healthy(Kind.PRECISE, dtypes=FLOAT32)
def matmul_float64(a, b):
    return (a.double() @ b.double()).to(a.dtype)


@matmul.healthy(Kind.REARRANGED, dtypes=FLOAT32)
def matmul_three_tf32_passes(a, b):
    a_high, b_high = tf32(a), tf32(b)
    return tf32(a - a_high) @ b_high + a_high @ tf32(b - b_high) + a_high @ b_high


@matmul.healthy(Kind.TRUNCATED, dtypes=HALVES)
def matmul_truncated(a, b):
    return truncate(a.float() @ b.float(), a.dtype)


@matmul.faulty(Kind.NARROW, matmul_sequential, dtypes=HALVES, make_args=long_operands)
def matmul_16_bit_accumulator(a, b):
    return _rank_one_updates(a, b, a.dtype)


@matmul.faulty(Kind.NARROW, matmul_float32, dtypes=FLOAT32)
def matmul_unrequested_tf32(a, b):
    return tf32(a) @ tf32(b)


@matmul.faulty(Kind.NARROW, matmul_float32, dtypes=(torch.float32, torch.float16))
def matmul_float8_weights(a, b):
    return (a.float() @ b.to(torch.float8_e5m2).float()).to(a.dtype)


@matmul.faulty(Kind.UNCOMPUTED, matmul_float32)
def matmul_whole_column_tiles_only(a, b):
    out = a.new_zeros(a.shape[0], b.shape[1])
    n = whole_tiles(b.shape[1])
    out[:, :n] = a.float() @ b[:, :n].float()
    return out


@matmul.faulty(Kind.PADDING, matmul_float32)
def matmul_last_term_lost(a, b):
    return (a[:, :-1].float() @ b[:-1].float()).to(a.dtype)


@matmul.faulty(Kind.LAYOUT, matmul_float32, make_args=transposed_operands)
def matmul_transposed_read_as_dense(a, b):
    return (a.float() @ as_dense(b).float()).to(a.dtype)


@matmul.faulty(Kind.RACE, matmul_split_k)
def matmul_split_k_lost_atomic_add(a, b):
    parts = zip(a.float().chunk(4, 1), b.float().chunk(4, 0), strict=True)
    partials = [left @ right for left, right in parts]
    partials[2][-1, 4:8] = 0
    return sum(partials).to(a.dtype)


@matmul.faulty(Kind.RACE, matmul_float32)
def matmul_tile_from_stale_buffer(a, b):
    out = (a.float() @ b.float()).to(a.dtype)
    out[:TILE, -4:] = out[:TILE, :4].clone()
    return out


def linear_args(draw):
    m, k, n = draw.pick(*SHAPES)
    return draw.values(m, k), draw.weights(n, k, fan_in=k), draw.normal(n, std=0.2)


linear = Op(F.linear, linear_args)


@linear.healthy(Kind.COMPOSITE)
def linear_bias_after_rounding(x, weight, bias):
    return matmul_float32(x, weight.T) + bias


@linear.faulty(Kind.ARGUMENT, linear_bias_after_rounding)
def linear_bias_on_first_row_tile_only(x, weight, bias):
    out = matmul_float32(x, weight.T)
    out[:TILE] += bias
    return out


def batched_operands(draw):
    batch, m, k, n = draw.pick((2, 1, 70, 33), (3, 17, 45, 40), (4, 33, 64, 8))
    return draw.values(batch, m, k), draw.weights(batch, k, n, fan_in=k)


bmm = Op(lambda a, b: torch.einsum("bik,bkj->bij", a, b), batched_operands)


@bmm.healthy(Kind.REARRANGED)
def bmm_products_then_sum(a, b):
    return (a.float()[..., None] * b.float()[:, None]).sum(2).to(a.dtype)


@bmm.faulty(Kind.UNCOMPUTED, matmul_float32)
def bmm_first_batch_only(a, b):
    out = a.new_zeros(*a.shape[:2], b.shape[2])
    out[0] = matmul_float32(a[0], b[0])
    return out


def mlp_args(draw):
    m, k, n = draw.pick((1, 64, 100), (9, 45, 130), (33, 70, 96))
    gate, up = draw.weights(k, n, fan_in=k), draw.weights(k, n, fan_in=k)
    return draw.values(m, k), gate, up, draw.normal(n, k, std=n**-0.5)


def gated_mlp(x, gate, up, down):
    return (F.silu(x @ gate) * (x @ up)) @ down


# The hidden product is quadratic in x, so extreme scales would leave float16.
mlp = Op(gated_mlp, mlp_args, ranges=MODERATE)


@mlp.healthy(Kind.COMPOSITE)
def mlp_stepwise(x, gate, up, down):
    return matmul_float32(F.silu(matmul_float32(x, gate)) * matmul_float32(x, up), down)


@mlp.faulty(Kind.CHEAPER, mlp_stepwise)
def mlp_hardswish_for_silu(x, gate, up, down):
    return matmul_float32(F.hardswish(matmul_float32(x, gate)) * matmul_float32(x, up), down)
