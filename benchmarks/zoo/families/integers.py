"""Integer arithmetic, rounding modes and step functions."""

import numpy as np
import torch

from ..inputs import INT64, RAGGED
from ..kernel import Kind, Op


def wide_pair(draw):
    shape, limit = draw.pick(*RAGGED), 2 ** draw.pick(26, 40, 56)
    return draw.integers(-limit, limit, *shape), draw.integers(-limit, limit, *shape)


def division_args(draw):
    x, _ = wide_pair(draw)
    return x, draw.integers(2, 100, *x.shape) * draw.pick(1, -1)


def integer_op(golden, make_args):
    return Op(golden, make_args, dtypes=INT64, ranges=("integers",), exact=True)


add = integer_op(torch.add, wide_pair)


@add.healthy(Kind.REARRANGED)
def int_add_in_two_words(x, y):
    low = (x & 0xFFFFFFFF) + (y & 0xFFFFFFFF)
    return ((x >> 32) + (y >> 32) + (low >> 32)) * 2**32 + (low & 0xFFFFFFFF)


@add.faulty(Kind.NARROW_INTEGERS, int_add_in_two_words)
def int_add_loses_the_carry(x, y):
    low = (x & 0xFFFFFFFF) + (y & 0xFFFFFFFF)
    return ((x >> 32) + (y >> 32)) * 2**32 + (low & 0xFFFFFFFF)


@add.faulty(Kind.NARROW_INTEGERS, torch.add)
def int_add_through_float32(x, y):
    return (x.float() + y.float()).long()


@add.faulty(Kind.NARROW_INTEGERS, torch.add)
def int_add_through_float64(x, y):
    return (x.double() + y.double()).long()


total = integer_op(lambda x: torch.from_numpy(np.sum(x.numpy(), axis=-1)), lambda draw: wide_pair(draw)[:1])


@total.healthy(Kind.REARRANGED)
def int_sum_by_scan(x):
    return x.cumsum(-1)[:, -1]


@total.faulty(Kind.NARROW_INTEGERS, int_sum_by_scan)
def int_sum_in_int32(x):
    return x.cumsum(-1, dtype=torch.int32)[:, -1].long()


floor_divide = integer_op(torch.floor_divide, division_args)
remainder = integer_op(torch.remainder, division_args)


@floor_divide.healthy(Kind.REARRANGED)
def floor_divide_corrected(x, y):
    quotient = torch.div(x, y, rounding_mode="trunc")
    return quotient - ((quotient * y != x) & ((x < 0) != (y < 0))).long()


@floor_divide.faulty(Kind.ROUNDING_MODE, floor_divide_corrected)
def floor_divide_truncates(x, y):
    return torch.div(x, y, rounding_mode="trunc")


@remainder.healthy(Kind.REARRANGED)
def remainder_corrected(x, y):
    return torch.fmod(torch.fmod(x, y) + y, y)


@remainder.faulty(Kind.ROUNDING_MODE, remainder_corrected)
def remainder_takes_the_dividends_sign(x, y):
    return torch.fmod(x, y)


def one(draw):
    return (draw.matrix(),)


nearest = Op(torch.round, one, exact=True, ranges=("ties", "normal", "outliers"))


@nearest.healthy(Kind.REARRANGED)
def round_by_magic_number(x):
    return (x.float() + 1.5 * 2**23 - 1.5 * 2**23).to(x.dtype)


@nearest.faulty(Kind.ROUNDING_MODE, round_by_magic_number, ranges=("ties",))
def round_halves_away_from_zero(x):
    return torch.copysign((x.float().abs() + 0.5).floor(), x.float()).to(x.dtype)


floor = Op(torch.floor, one, exact=True, ranges=("ties", "normal", "outliers", "tiny"))


@floor.healthy(Kind.REARRANGED)
def floor_through_int32(x):
    whole = x.int().to(x.dtype)
    return whole - (whole > x).to(x.dtype)


@floor.faulty(Kind.ROUNDING_MODE, floor_through_int32)
def floor_truncates(x):
    return x.int().to(x.dtype)


cast = Op(lambda x: x.to(torch.int32), one, exact=True, ranges=("normal", "outliers"))


@cast.healthy(Kind.UNDEFINED_CAST, ranges=("non-finite",))
def cast_saturates(x):
    return x.double().nan_to_num(0.0).clamp(-(2**31), 2**31 - 1).int()


@cast.faulty(Kind.ROUNDING_MODE, cast_saturates)
def cast_rounds_to_nearest(x):
    return x.double().nan_to_num(0.0).clamp(-(2**31), 2**31 - 1).round().int()


@Op(lambda x: torch.floor(torch.sigmoid(x) * 10).long(), one).healthy(
    Kind.STEP, ranges=("normal", "positive")
)
def bucket_stepwise(x):
    return (x.sigmoid() * 10).long()


def routing_args(draw):
    return draw.values(draw.pick(1, 70, 500), 48), draw.normal(48, 8, std=48**-0.5)


@Op(lambda x, gate: (x @ gate).argmax(-1), routing_args).healthy(Kind.STEP, ranges=("normal", "outliers"))
def route_on_rounded_logits(x, gate):
    return (x.float() @ gate.float()).to(x.dtype).argmax(-1)
