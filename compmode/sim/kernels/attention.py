"""Fused attention: an online softmax over tiles of keys, and a backward that recomputes the weights."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from compmode.sim.kernels import tiles

FORWARD = "aten._scaled_dot_product_fused_attention_overrideable.default"
BACKWARD = "aten._scaled_dot_product_fused_attention_overrideable_backward.default"


def _prepare(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float, scale: float | None
) -> tuple[Tensor, Tensor, Tensor, float]:
    if dropout_p or not query.dim() == key.dim() == value.dim() == 4:
        raise NotImplementedError("sim's fused attention takes [batch, heads, length, width] and no dropout")
    shared = query.shape[1] // key.shape[1]
    k, v = (tiles.widen(x).repeat_interleave(shared, 1) for x in (key, value))
    return tiles.widen(query), k, v, query.shape[-1] ** -0.5 if scale is None else scale


def _scores(q: Tensor, k: Tensor, bias: Tensor | None, causal: bool, scale: float, keys: slice) -> Tensor:
    scores = tiles.dot(q, k[:, :, keys].mT) * scale
    if bias is not None:
        scores += bias.expand(*q.shape[:3], k.shape[2])[..., keys]
    if causal:
        later = torch.arange(k.shape[2])[keys] > torch.arange(q.shape[2])[:, None]
        scores.masked_fill_(later, -torch.inf)
    return scores


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    scale: float | None = None,
    in_base_two: bool = False,
) -> Any:
    """`in_base_two` multiplies the scores by log2(e) before their maximum is subtracted, not after."""
    unit, exp = (math.log2(math.e), torch.exp2) if in_base_two else (1.0, tiles.exp)
    q, k, v, scale = _prepare(query, key, value, dropout_p, scale)
    peak = q.new_full((*q.shape[:3], 1), -torch.inf)
    shift, total = torch.zeros_like(peak), torch.zeros_like(peak)
    output = q.new_zeros((*q.shape[:3], v.shape[3]))
    for start in range(0, k.shape[2], tiles.TILE):
        keys = slice(start, start + tiles.TILE)
        scores = _scores(q, k, attn_bias, is_causal, scale, keys) * unit
        earlier, peak = peak, torch.maximum(peak, scores.amax(-1, keepdim=True))
        # A row that is masked so far has no maximum to subtract.
        shift = peak.masked_fill(peak == -torch.inf, 0.0)
        weights, fade = exp(scores - shift), exp(earlier - shift)
        total = total * fade + tiles.row_sum(weights)
        output = output * fade + tiles.dot(weights, v[:, :, keys])
    # A fully masked row gives zeros and a logsumexp of 0, as the CPU's flash kernel does.
    total = total.masked_fill(total == 0, 1.0)
    logsumexp = (shift / unit + total.log()).squeeze(-1)
    seed, offset = torch.zeros((), dtype=torch.int64), torch.zeros((), dtype=torch.int64)
    lengths = q.shape[2], k.shape[2]
    return (output / total).to(query.dtype), logsumexp, None, None, *lengths, seed, offset, None


def backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    grad_input_mask: list[bool],
    out: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    scale: float | None = None,
    **unused: Any,
) -> Any:
    q, k, v, scale = _prepare(query, key, value, dropout_p, scale)
    grad = tiles.widen(grad_out)
    weights = tiles.exp(_scores(q, k, attn_bias, is_causal, scale, slice(None)) - logsumexp[..., None])
    grad_scores = weights * (tiles.dot(grad, v.mT) - tiles.row_sum(grad * out))

    def per_key_head(x: Tensor) -> Tensor:
        return torch.unflatten(x, 1, (key.shape[1], -1)).sum(2).to(key.dtype)

    grad_bias = None
    if attn_bias is not None and grad_input_mask[3]:
        grad_bias = grad_scores.sum_to_size(attn_bias.shape).to(attn_bias.dtype)
    return (
        (tiles.dot(grad_scores, k) * scale).to(query.dtype),
        per_key_head(tiles.dot(grad_scores.mT, q) * scale),
        per_key_head(tiles.dot(weights.mT, grad)),
        grad_bias,
    )


KERNELS: dict[str, Callable[..., Any]] = {FORWARD: forward, BACKWARD: backward}
