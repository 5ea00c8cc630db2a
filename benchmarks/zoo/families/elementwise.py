"""Elementwise arithmetic, and the edges of the number formats."""

import numpy as np
import torch

from ..inputs import FLOAT16, FLOAT32, HALVES, RAGGED
from ..kernel import Kind, Op


def one(draw):
    return (draw.matrix(),)


def pair(draw):
    x = draw.matrix()
    return x, draw.values(*x.shape)


def degenerate_pair(draw):
    x = draw.matrix(((0, 33), (1, 1), (4, 0), (1,), (3, 5)))
    return x, draw.normal(*x.shape)


add = Op(torch.add, pair)


@add.healthy(Kind.DEGENERATE, make_args=degenerate_pair, ranges=("normal", "constant"))
def add_flat(x, y):
    return (x.flatten().float() + y.flatten().float()).to(x.dtype).view(x.shape)


@add.faulty(Kind.RACE, add_flat, make_args=lambda draw: (draw.values(300, 333), draw.values(300, 333)))
def add_one_element_of_many_stale(x, y):
    out = add_flat(x, y)
    out.view(-1)[65537] = x.view(-1)[65537]
    return out


@add.faulty(Kind.DAMAGE, add_flat)
def add_writes_past_its_output(x, y):
    out = add_flat(x, y)
    y.view(-1)[:3] = 0
    return out


def near_the_largest(draw):
    info = torch.finfo(draw.dtype)
    shape = draw.pick(*RAGGED)
    last_step = info.max * info.eps / 2
    x = info.max - last_step * draw.integers(0, 8, *shape).double()
    return x.to(draw.dtype), torch.full(shape, 0.75 * last_step, dtype=draw.dtype)


@add.healthy(Kind.LIMITS, make_args=near_the_largest, ranges=("large",))
def add_saturates(x, y):
    info = torch.finfo(x.dtype)
    return (x + y).clamp(info.min, info.max)


def mixed_pair(draw):
    x, y = pair(draw)
    return x, y.float() * 1.001


@add.faulty(Kind.STRUCTURE, lambda x, y: x.float() + y, dtypes=HALVES, make_args=mixed_pair)
def add_without_promotion(x, y):
    return (x.float() + y).to(x.dtype)


def near_the_smallest(draw):
    root = torch.finfo(draw.dtype).tiny ** 0.5
    x, y = pair(draw)
    return x * root, y * root


@Op(torch.mul, near_the_smallest).healthy(Kind.LIMITS, ranges=("normal", "outliers", "positive"))
def mul_flushes_subnormals(x, y):
    out = x * y
    return out.masked_fill(out.abs() < torch.finfo(x.dtype).tiny, 0)


def triple(draw):
    x = draw.matrix()
    y = draw.normal(*x.shape)
    return (-(x * y) if draw.range == "cancelling" else draw.values(*x.shape)), x, y


@Op(torch.addcmul, triple).healthy(Kind.CANCELLATION)
def addcmul_unfused(base, x, y):
    return base + x * y


def quotient_args(draw):
    x = draw.matrix()
    return x, draw.normal(*x.shape).abs() + 0.25


divide = Op(torch.div, quotient_args)


@divide.healthy(Kind.REARRANGED)
def div_by_reciprocal(x, y):
    return x * y.reciprocal()


@divide.faulty(Kind.CHEAPER, div_by_reciprocal, dtypes=FLOAT32)
def div_unrefined_reciprocal(x, y):
    return x * (y.reciprocal().view(torch.int32) & ~0x3FF).view(torch.float32)


clamp = Op(torch.clamp, lambda draw: (draw.matrix(), -1.0, 0.5), ranges=("non-finite",), exact=True)


@clamp.healthy(Kind.REARRANGED)
def clamp_by_selects(x, low, high):
    return torch.where(x < low, low, torch.where(x > high, high, x))


@clamp.faulty(Kind.NAN, clamp_by_selects)
def clamp_turns_nan_into_a_bound(x, low, high):
    return torch.where(x >= low, torch.where(x > high, high, x), low)


def with_tenths(draw):
    x = draw.matrix()
    return x.masked_fill(draw.chance(0.2, *x.shape), 0.1), 0.1


@Op(torch.eq, with_tenths).healthy(Kind.WIDENING)
def eq_scalar_in_dtype(x, scalar):
    return x == torch.tensor(scalar, dtype=x.dtype)


@Op(torch.nan_to_num, one).healthy(Kind.WIDENING, ranges=("non-finite",))
def nan_to_num_by_clamp(x):
    info = torch.finfo(x.dtype)
    return x.masked_fill(x.isnan(), 0).clamp(info.min, info.max)


@Op(torch.nextafter, pair).healthy(Kind.WIDENING, dtypes=FLOAT32 + FLOAT16)
def nextafter_numpy(x, toward):
    return torch.from_numpy(np.nextafter(x.numpy(), toward.numpy()))


@Op(lambda x: x.view(torch.int32), one).healthy(Kind.WIDENING, dtypes=FLOAT32)
def bits_numpy(x):
    return torch.from_numpy(x.numpy().view(np.int32).copy())


def hide_future(x):
    return x.masked_fill(torch.ones_like(x, dtype=torch.bool).triu(1), torch.finfo(x.dtype).min)


@Op(hide_future, one).healthy(Kind.LIMITS)
def mask_with_finfo_min(x):
    visible = torch.arange(x.shape[1]) <= torch.arange(x.shape[0])[:, None]
    return torch.where(visible, x, torch.finfo(x.dtype).min)


@Op(torch.empty_like, one).healthy(Kind.UNINITIALISED, ranges=("normal",))
def empty_poisoned(x):
    return torch.full_like(x, torch.nan)
