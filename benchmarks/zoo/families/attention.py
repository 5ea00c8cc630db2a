"""Scaled dot-product attention."""

import torch
import torch.nn.functional as F

from ..inputs import FLOAT32, HALVES, MODERATE
from ..kernel import Kind, Op
from ._device import LOG2_E, TILE


def qkv(draw):
    heads, length, width = draw.pick((2, 33, 16), (1, 70, 64), (3, 17, 40), (1, 130, 32), (2, 64, 24))
    # Extreme scales go to the values only: in the queries they would turn attention into an argmax.
    queries = draw.values if draw.range in MODERATE else draw.normal
    return queries(heads, length, width), draw.normal(heads, length, width), draw.values(heads, length, width)


def _scores(q, k):
    return q.float() @ k.float().mT * q.shape[-1] ** -0.5


def _future(q, diagonal=1):
    return torch.ones(q.shape[1], q.shape[1], dtype=torch.bool).triu(diagonal)


def _attend(scores, v):
    return (scores.softmax(-1) @ v.float()).to(v.dtype)


causal = Op(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True), qkv)


@causal.healthy(Kind.LIMITS)
def attention_finfo_min_mask(q, k, v):
    return _attend(_scores(q, k).masked_fill(_future(q), torch.finfo(torch.float32).min), v)


@causal.healthy(Kind.COMPOSITE, dtypes=HALVES)
def attention_stepwise(q, k, v):
    scores = (q.float() @ k.float().mT).to(q.dtype) * q.shape[-1] ** -0.5
    weights = scores.masked_fill(_future(q), -torch.inf).softmax(-1)
    return (weights.float() @ v.float()).to(v.dtype)


def _flash(q, k, v, rescale_output=True):
    scores = (_scores(q, k) * LOG2_E).masked_fill(_future(q), -torch.inf)
    peak = torch.full((*q.shape[:2], 1), -torch.inf)
    total, out = torch.zeros_like(peak), torch.zeros(v.shape)
    for block, values in zip(scores.split(TILE, -1), v.float().split(TILE, 1), strict=True):
        new_peak = torch.maximum(peak, block.amax(-1, keepdim=True))
        weights, decay = torch.exp2(block - new_peak), torch.exp2(peak - new_peak)
        total = total * decay + weights.sum(-1, keepdim=True)
        # Matrix units take the weights in the input's dtype.
        out = (out * decay if rescale_output else out) + weights.to(v.dtype).float() @ values
        peak = new_peak
    return (out / total).to(v.dtype)


@causal.healthy(Kind.COMPOSITE)
def attention_flash(q, k, v):
    return _flash(q, k, v)


@causal.faulty(Kind.SCALE, attention_flash)
def attention_flash_output_not_rescaled(q, k, v):
    return _flash(q, k, v, rescale_output=False)


@causal.faulty(Kind.MASK, attention_finfo_min_mask)
def attention_sees_next_key(q, k, v):
    return _attend(_scores(q, k).masked_fill(_future(q, 2), torch.finfo(torch.float32).min), v)


@causal.faulty(Kind.MASK, attention_finfo_min_mask)
def attention_leaks_at_tile_edges(q, k, v):
    future = _future(q)
    edges = torch.arange(0, q.shape[1], TILE)[1:]
    future[edges - 1, edges] = False
    return _attend(_scores(q, k).masked_fill(future, torch.finfo(torch.float32).min), v)


@causal.faulty(Kind.SCALE, attention_finfo_min_mask)
def attention_scaled_by_padded_width(q, k, v):
    scores = q.float() @ k.float().mT * (q.shape[-1] + -q.shape[-1] % TILE) ** -0.5
    return _attend(scores.masked_fill(_future(q), torch.finfo(torch.float32).min), v)


@causal.faulty(Kind.NARROW, attention_finfo_min_mask, dtypes=FLOAT32)
def attention_float16_weights(q, k, v):
    scores = _scores(q, k).masked_fill(_future(q), torch.finfo(torch.float32).min)
    return scores.softmax(-1).half().float() @ v


def masked_args(draw):
    q, k, v = qkv(draw)
    keep = draw.chance(0.7, q.shape[1], q.shape[1])
    keep[-2] = False
    return q, k, v, keep


masked = Op(F.scaled_dot_product_attention, masked_args)


@masked.healthy(Kind.COMPOSITE)
def attention_zeroes_empty_rows(q, k, v, keep):
    out = _attend(_scores(q, k).masked_fill(~keep, -torch.inf), v)
    return out.masked_fill(~keep.any(-1, keepdim=True), 0)


@masked.faulty(Kind.NAN, attention_zeroes_empty_rows)
def attention_nan_in_empty_rows(q, k, v, keep):
    return _attend(_scores(q, k).masked_fill(~keep, -torch.inf), v)


def decode_args(draw):
    length, width = draw.pick((100, 64), (515, 32), (1030, 16))
    bias = torch.zeros(length, dtype=draw.dtype)
    bias[: draw.pick(3, 40)] = torch.finfo(draw.dtype).min
    return draw.normal(2, 1, width), draw.normal(2, length, width), draw.values(2, length, width), bias


def decode_golden(q, k, v, bias):
    return torch.softmax(q @ k.mT / q.shape[-1] ** 0.5 + bias, -1) @ v


decode = Op(decode_golden, decode_args)


def _split_keys(q, k, v, bias):
    blocks = (_scores(q, k) + bias).chunk(2, -1)
    outputs = [block.softmax(-1) @ part for block, part in zip(blocks, v.float().chunk(2, 1), strict=True)]
    return torch.stack(outputs), torch.stack([block.logsumexp(-1, keepdim=True) for block in blocks])


@decode.healthy(Kind.LIMITS)
def attention_decode_split_keys(q, k, v, bias):
    outputs, log_totals = _split_keys(q, k, v, bias)
    return (outputs * log_totals.softmax(0)).sum(0).to(v.dtype)


@decode.faulty(Kind.SCALE, attention_decode_split_keys)
def attention_decode_splits_weighed_equally(q, k, v, bias):
    outputs, _ = _split_keys(q, k, v, bias)
    return outputs.mean(0).to(v.dtype)
