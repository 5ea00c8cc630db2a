"""Softmax and its relatives."""

import numpy as np
import torch

from ..inputs import FLOAT16, FLOAT32, HALVES, LONG
from ..kernel import Kind, Op
from ._device import LOG2_E, TILE, pad_to_tile


def logits(draw):
    return (draw.matrix(),)


softmax = Op(lambda x: torch.softmax(x, -1), logits)


def _shifted(x):
    return x.float() - x.float().amax(-1, keepdim=True)


@softmax.healthy(Kind.REARRANGED)
def softmax_exp2(x):
    e = torch.exp2(_shifted(x) * LOG2_E)
    return (e * e.sum(-1, keepdim=True).reciprocal()).to(x.dtype)


@softmax.healthy(Kind.COMPOSITE, dtypes=HALVES)
def softmax_stepwise(x):
    e = (x - x.amax(-1, keepdim=True)).exp()
    return e / e.sum(-1, keepdim=True)


def _online(x, rescale):
    peak, total = torch.full((len(x), 1), -torch.inf), torch.zeros(len(x), 1)
    for tile in x.float().split(TILE, -1):
        new_peak = torch.maximum(peak, tile.amax(-1, keepdim=True))
        if rescale:
            total = total * (peak - new_peak).exp()
        total = total + (tile - new_peak).exp().sum(-1, keepdim=True)
        peak = new_peak
    return ((x.float() - peak).exp() / total).to(x.dtype)


@softmax.healthy(Kind.COMPOSITE)
def softmax_online(x):
    return _online(x, rescale=True)


@softmax.faulty(Kind.SCALE, softmax_online)
def softmax_online_never_rescales(x):
    return _online(x, rescale=False)


def numpy_softmax(x):
    e = np.exp(x.numpy() - x.numpy().max(-1, keepdims=True))
    return torch.from_numpy(e / e.sum(-1, keepdims=True))


@softmax.healthy(Kind.LIMITS, golden=numpy_softmax)
def softmax_flushes_subnormals(x):
    out = torch.softmax(x.float(), -1).to(x.dtype)
    return out.masked_fill(out < torch.finfo(x.dtype).tiny, 0)


@softmax.faulty(Kind.OVERFLOW, softmax_exp2, ranges=("outliers", "row scales", "large"))
def softmax_without_maximum(x):
    e = torch.exp2(x.float() * LOG2_E)
    return (e * e.sum(-1, keepdim=True).reciprocal()).to(x.dtype)


@softmax.faulty(Kind.PADDING, softmax_exp2)
def softmax_over_zero_padding(x):
    return softmax_exp2(pad_to_tile(x))[:, : x.shape[1]]


@softmax.faulty(Kind.CHEAPER, softmax_exp2, dtypes=FLOAT32 + FLOAT16)
def softmax_piecewise_linear_exp(x):
    power = (_shifted(x) * LOG2_E).clamp(min=-126)
    e = torch.exp2(power.floor()) * (1 + power - power.floor())
    return (e * e.sum(-1, keepdim=True).reciprocal()).to(x.dtype)


@softmax.faulty(Kind.SCALE, softmax_exp2, dtypes=FLOAT32 + FLOAT16)
def softmax_epsilon_in_denominator(x):
    e = torch.exp2(_shifted(x) * LOG2_E)
    return (e * (e.sum(-1, keepdim=True) + 1e-2).reciprocal()).to(x.dtype)


@softmax.faulty(Kind.DAMAGE, softmax_stepwise)
def softmax_shifts_its_input(x):
    e = x.sub_(x.amax(-1, keepdim=True)).exp()
    return e / e.sum(-1, keepdim=True)


log_softmax = Op(lambda x: torch.log_softmax(x, -1), logits)


@log_softmax.healthy(Kind.COMPOSITE)
def log_softmax_stepwise(x):
    shifted = x - x.amax(-1, keepdim=True)
    return shifted - shifted.exp().sum(-1, keepdim=True).log()


@log_softmax.faulty(Kind.OVERFLOW, log_softmax_stepwise, ranges=("outliers", "row scales", "large"))
def log_softmax_as_log_of_softmax(x):
    e = (x - x.amax(-1, keepdim=True)).exp()
    return (e / e.sum(-1, keepdim=True)).log()


logsumexp = Op(lambda x: torch.logsumexp(x, -1), lambda draw: (draw.matrix(LONG),))


@logsumexp.healthy(Kind.COMPOSITE)
def logsumexp_of_blocks(x):
    blocks = [block.logsumexp(-1) for block in x.float().split(256, -1)]
    return torch.stack(blocks).logsumexp(0).to(x.dtype)
