"""Sums, means, variances and scans along the last axis."""

import numpy as np
import torch

from ..inputs import FLOAT16, FLOAT32, HALVES, LONG, RANGES
from ..kernel import Kind, Op
from ._device import TILE, pad_to_tile, whole_tiles


def rows(draw):
    return (draw.matrix(),)


def long_rows(draw):
    return (draw.matrix(LONG),)


def _running_sum(x):
    # torch.cumsum would accumulate in a wider type.
    return torch.from_numpy(np.add.accumulate(x.float().numpy(), axis=-1))


total = Op(lambda x: x.sum(-1), rows)


@total.healthy(Kind.REARRANGED)
def sum_sequential(x):
    return _running_sum(x)[:, -1].to(x.dtype)


@total.healthy(Kind.REARRANGED)
def sum_pairwise(x):
    partial = x.float()
    while partial.shape[1] > 1:
        partial = torch.nn.functional.pad(partial, (0, partial.shape[1] % 2))
        partial = partial[:, 0::2] + partial[:, 1::2]
    return partial[:, 0].to(x.dtype)


@total.healthy(Kind.CANCELLATION, ranges=("cancelling",))
def sum_reversed_tiles(x):
    return sum(tile.sum(-1) for tile in reversed(x.float().split(TILE, -1))).to(x.dtype)


def _sum_lanes(x, accumulator, lanes=4):
    partial = torch.zeros(len(x), lanes, dtype=accumulator)
    for chunk in pad_to_tile(x).split(lanes, -1):
        partial += chunk
    return partial.float().sum(-1).to(x.dtype)


@total.healthy(Kind.REARRANGED)
def sum_lanes(x):
    return _sum_lanes(x, torch.float32)


@total.faulty(Kind.NARROW, sum_lanes, dtypes=HALVES, make_args=long_rows)
def sum_16_bit_lanes(x):
    return _sum_lanes(x, x.dtype)


@total.faulty(Kind.UNCOMPUTED, sum_pairwise)
def sum_whole_tiles_only(x):
    return sum_pairwise(x[:, : whole_tiles(x.shape[1])])


@total.faulty(Kind.PADDING, sum_pairwise)
def sum_one_term_past_the_row(x):
    return sum_pairwise(torch.cat([x, x.roll(-1, 0)[:, :1]], -1))


@total.faulty(Kind.STRUCTURE, sum_pairwise, dtypes=FLOAT32)
def sum_keeps_the_axis(x):
    return sum_pairwise(x)[:, None]


mean = Op(lambda x: torch.from_numpy(np.mean(x.numpy(), axis=-1)), rows)


@mean.healthy(Kind.REARRANGED)
def mean_by_reciprocal(x):
    return (x.float().sum(-1) * (1 / x.shape[1])).to(x.dtype)


@mean.faulty(Kind.SCALE, mean_by_reciprocal)
def mean_divides_by_padded_width(x):
    return (x.float().sum(-1) * (1 / pad_to_tile(x).shape[1])).to(x.dtype)


@mean.faulty(Kind.SCALE, mean_by_reciprocal, dtypes=FLOAT32)
def mean_reciprocal_in_bfloat16(x):
    return x.sum(-1) * torch.tensor(1 / x.shape[1], dtype=torch.bfloat16).float()


@mean.faulty(
    Kind.OVERFLOW,
    mean_by_reciprocal,
    dtypes=FLOAT16,
    ranges=("positive",),
    make_args=lambda draw: (100 * draw.matrix(LONG),),
)
def mean_sum_stored_in_float16(x):
    return x.float().sum(-1).to(x.dtype) * (1 / x.shape[1])


# A variance of large float16 values comes too near the format's limit.
variance = Op(lambda x: torch.var(x, -1), rows, ranges=(*RANGES[:-1], "offset"))


@variance.healthy(Kind.REARRANGED)
def variance_two_passes(x):
    centred = x.float() - x.float().mean(-1, keepdim=True)
    return (centred.square().sum(-1) / (x.shape[1] - 1)).to(x.dtype)


@variance.faulty(Kind.ARGUMENT, variance_two_passes, dtypes=FLOAT32 + FLOAT16)
def variance_biased(x):
    centred = x.float() - x.float().mean(-1, keepdim=True)
    return (centred.square().sum(-1) / x.shape[1]).to(x.dtype)


@variance.faulty(Kind.NARROW, variance_two_passes, dtypes=FLOAT32, ranges=("offset",))
def variance_from_raw_moments(x):
    n = x.shape[1]
    return (x.square().sum(-1) - x.sum(-1).square() / n) / (n - 1)


scan = Op(lambda x: torch.cumsum(x, -1), rows)


@scan.healthy(Kind.REARRANGED)
def cumsum_by_tiles(x):
    tiles = pad_to_tile(x.float()).unflatten(1, (-1, TILE)).cumsum(-1)
    tiles[:, 1:] += tiles[:, :-1, -1:].cumsum(1)
    return tiles.flatten(1)[:, : x.shape[1]].to(x.dtype)


@scan.faulty(Kind.RACE, cumsum_by_tiles)
def cumsum_carry_from_one_tile_only(x):
    tiles = pad_to_tile(x.float()).unflatten(1, (-1, TILE)).cumsum(-1)
    tiles[:, 1:] += tiles[:, :-1, -1:].clone()
    return tiles.flatten(1)[:, : x.shape[1]].to(x.dtype)
