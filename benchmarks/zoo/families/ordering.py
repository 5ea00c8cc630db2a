"""Top-k, sorts and argmax, mostly on inputs full of ties."""

import torch

from ..inputs import RAGGED
from ..kernel import Kind, Op
from ._device import whole_tiles

TIED = ("ties", "constant", "normal")


def one(draw):
    return (draw.matrix(),)


topk = Op(torch.topk, lambda draw: (draw.matrix(), draw.pick(2, 5, 20)), ranges=TIED, exact=True)


@topk.healthy(Kind.TIES)
def topk_earliest_ties(x, k):
    values, indices = x.sort(dim=-1, descending=True, stable=True)
    return values[:, :k], indices[:, :k]


@topk.healthy(Kind.TIES)
def topk_latest_ties(x, k):
    values, indices = x.sort(dim=-1, stable=True)
    return values.flip(-1)[:, :k], indices.flip(-1)[:, :k]


@topk.faulty(Kind.ORDER_BROKEN, topk_earliest_ties)
def topk_repeats_a_tied_index(x, k):
    values, _ = topk_earliest_ties(x, k)
    return values, (x[:, None] == values[..., None]).byte().argmax(-1)


# The twin prefers early ties, so losing the tail changes its answer only by changing a value.
@topk.faulty(Kind.UNCOMPUTED, topk_earliest_ties, make_args=lambda draw: (draw.matrix(RAGGED), 5))
def topk_whole_tiles_only(x, k):
    return topk_earliest_ties(x[:, : whole_tiles(x.shape[1])], k)


sort = Op(torch.sort, one, ranges=TIED, exact=True)


def _stable_sort(x):
    return tuple(x.sort(dim=-1, stable=True))


@sort.healthy(Kind.TIES)
def sort_reverses_ties(x):
    values, indices = _stable_sort(x.flip(-1))
    return values, x.shape[1] - 1 - indices


@sort.faulty(Kind.INDEX_OVERFLOW, _stable_sort)
def sort_8_bit_indices(x):
    values, indices = _stable_sort(x)
    return values, indices.to(torch.uint8).long()


@sort.faulty(Kind.NARROW, _stable_sort, dtypes=(torch.float32, torch.float16), ranges=("normal", "positive"))
def sort_on_bfloat16_keys(x):
    _, indices = _stable_sort(x.bfloat16())
    return x.gather(1, indices), indices


stable_sort = Op(lambda x: torch.sort(x, dim=-1, stable=True), one, ranges=TIED, exact=True)


@stable_sort.faulty(Kind.ORDER_BROKEN, _stable_sort)
def stable_sort_reverses_ties(x):
    values, indices = _stable_sort(-x)
    return -values.flip(-1), indices.flip(-1)


argmax = Op(torch.argmax, lambda draw: (draw.matrix(), -1), ranges=TIED, exact=True)


@argmax.healthy(Kind.REARRANGED)
def argmax_first_match(x, dim):
    return torch.where(x == x.amax(dim, keepdim=True), torch.arange(x.shape[1]), x.shape[1]).amin(dim)


@argmax.faulty(Kind.ORDER_BROKEN, argmax_first_match)
def argmax_last_match(x, dim):
    return torch.where(x == x.amax(dim, keepdim=True), torch.arange(x.shape[1]), -1).amax(dim)


amax = Op(torch.amax, lambda draw: (draw.matrix(), -1), ranges=("non-finite",), exact=True)


@amax.faulty(Kind.NAN, torch.amax)
def amax_skips_nan(x, dim):
    return x.masked_fill(x.isnan(), -torch.inf).amax(dim)
