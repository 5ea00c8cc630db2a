"""Goldens for the fused kernels behind scaled_dot_product_attention, on the terms of `device_goldens`.

The kernels share their arithmetic and the names of their arguments. It is written in plain sub-ops, so that
each intermediate result that a kernel may round is an op of its own.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from compmode.ops.ambiguity import Named, Outputs

# A call with any other argument, which a new release may add, is not checked.
ARGUMENTS = """query key value attn_mask attn_bias dropout_p is_causal scale enable_gqa compute_log_sumexp
return_debug_mask dropout_mask grad_out grad_out_ grad_input_mask out logsumexp cum_seq_q cum_seq_k max_q
max_k philox_seed philox_offset"""
# Sequence offsets and lengths, random state and the debug mask.
_BOOKKEEPING = (None,) * 7


@dataclass(frozen=True)
class Attention:
    """One call's operands, [B, H, L, E] queries and [B, H / group, S, E] keys and values."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    dropout_p: float
    is_causal: bool
    scale: float | None
    # Whether the causal diagonal ends at the last key, rather than starting at the first.
    bottom_right: bool = False

    def __post_init__(self) -> None:
        if self.dropout_p > 0:
            raise NotImplementedError("attention with dropout: the kernel's random mask is private")
        if self.query.is_nested:
            raise NotImplementedError("attention over variable-length sequences")

    def forward(self, blind_logsumexp: float = 0.0) -> tuple[Tensor, Tensor]:
        """The output and the logsumexp. A query that sees no key gets zeros and `blind_logsumexp`."""
        scores = self.scores()
        blind = scores.isneginf().all(-1, keepdim=True)
        scores = scores.masked_fill(blind, 0.0)
        weights = scores.softmax(-1).masked_fill(blind, 0.0)
        logsumexp = scores.logsumexp(-1).masked_fill(blind.squeeze(-1), blind_logsumexp)
        return weights @ self.per_query_head(self.value), logsumexp

    def backward(
        self, grad_out: Tensor, out: Tensor, logsumexp: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Gradients of query, key, value and bias.

        Like the kernels, this trusts the saved `out` and `logsumexp`: their rounding, or a fault in the
        forward op, is not this op's error.
        """
        rows = self.query.shape[:-1]
        # Drops cuDNN's trailing axis and efficient attention's padding.
        logsumexp = logsumexp.flatten(2)[..., : rows[-1]].reshape(*rows, 1)
        scores = self.scores()
        # The fill keeps a hidden key at zero whatever a backend saves for a row that sees none.
        weights = (scores - logsumexp).exp().masked_fill(scores.isneginf(), 0.0)
        grad_weights = grad_out @ self.per_query_head(self.value).mT
        grad_scores = weights * (grad_weights - (grad_out * out).sum(-1, keepdim=True))
        return (
            grad_scores @ self.per_query_head(self.key) * self.score_scale(),
            _sum_groups(grad_scores.mT @ self.query * self.score_scale(), self.key),
            _sum_groups(weights.mT @ grad_out, self.value),
            None if self.bias is None else grad_scores.sum_to_size(self.bias.shape),
        )

    def score_scale(self) -> float:
        return 1 / math.sqrt(self.query.shape[-1]) if self.scale is None else self.scale

    def scores(self) -> Tensor:
        scores = self.query @ self.per_query_head(self.key).mT * self.score_scale()
        if self.bias is not None:
            is_mask = self.bias.dtype == torch.bool
            scores = scores.masked_fill(~self.bias, -math.inf) if is_mask else scores + self.bias
        if self.is_causal:
            queries, keys = scores.shape[-2:]
            diagonal = keys - queries if self.bottom_right else 0
            later = scores.new_ones(queries, keys, dtype=torch.bool).triu(diagonal + 1)
            scores = scores.masked_fill(later, -math.inf)
        return scores

    def per_query_head(self, shared: Tensor) -> Tensor:
        if min(self.query.dim(), shared.dim()) < 3 or self.query.shape[-3] <= shared.shape[-3]:
            return shared
        return shared.repeat_interleave(self.query.shape[-3] // shared.shape[-3], -3)


def operands(given: Named, bottom_right: bool = False) -> Attention:
    if unknown := given.keys() - ARGUMENTS.split():
        raise NotImplementedError(f"attention with {', '.join(sorted(unknown))}")
    # Real offsets have an entry per sequence and one more; a dense call leaves None or a placeholder.
    if given.get("cum_seq_q") is not None and given["cum_seq_q"].numel() > 1:
        raise NotImplementedError("attention over variable-length sequences")
    bias = given.get("attn_mask", given.get("attn_bias"))
    settings = given.get("dropout_p", 0.0), given.get("is_causal", False), given.get("scale")
    return Attention(given["query"], given["key"], given["value"], bias, *settings, bottom_right)


def flash_operands(given: Named) -> Attention:
    """Only CUDA-style flash attention aligns its causal mask to the bottom right."""
    return operands(given, bottom_right=True)


def flash(**given: Any) -> Outputs:
    return *flash_operands(given).forward(blind_logsumexp=math.inf), *_BOOKKEEPING


def flash_for_cpu(**given: Any) -> Outputs:
    return operands(given).forward()


def efficient(**given: Any) -> Outputs:
    return cudnn(**given)[:4]


def cudnn(**given: Any) -> Outputs:
    out, logsumexp = operands(given).forward()
    return out, logsumexp if given["compute_log_sumexp"] else None, *_BOOKKEEPING


def overrideable(**given: Any) -> Outputs:
    out, logsumexp = operands(given).forward()
    # The logsumexp has a batch axis even when the query has none.
    return out, logsumexp[None] if given["query"].dim() == 3 else logsumexp, *_BOOKKEEPING


def math_for_mps(**given: Any) -> Outputs:
    # Only some of the Metal kernels put the attention weights in the second output.
    return operands(given).forward()[0], None


def backward(bottom_right: bool = False, **given: Any) -> Outputs:
    call, logsumexp = operands(given, bottom_right), given["logsumexp"]
    if logsumexp is None or logsumexp.dim() < 3:
        raise NotImplementedError("this backend saves no [B, H, L] logsumexp for attention's backward")
    grads = call.backward(given["grad_out" if "grad_out" in given else "grad_out_"], given["out"], logsumexp)
    if "grad_input_mask" not in given:
        return grads[:3]
    return tuple(grad if want else None for grad, want in zip(grads, given["grad_input_mask"], strict=True))


def _sum_groups(grad: Tensor, shared: Tensor) -> Tensor:
    """Add up the gradients of the query heads that share each head of a key or value."""
    if grad.shape[-3] != shared.shape[-3]:
        grad = grad.unflatten(-3, (shared.shape[-3], -1)).sum(-3)
    return grad.sum_to_size(shared.shape)
