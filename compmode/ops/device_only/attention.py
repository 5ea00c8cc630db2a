"""The fused kernels behind scaled_dot_product_attention, each in its own schema.

Only CUDA-style flash attention aligns its causal mask to the bottom right.
"""

import math
from collections.abc import Sequence

from torch import Tensor

from compmode.ops.device_only._attention_math import Attention

Outputs = tuple[Tensor | None, ...]

# Sequence offsets and lengths, random state and the debug mask.
_BOOKKEEPING = (None,) * 7


def flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> Outputs:
    call = Attention(query, key, value, None, dropout_p, is_causal, scale, bottom_right=True)
    return *call.forward(blind_logsumexp=math.inf), *_BOOKKEEPING


def flash_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    philox_seed: object,
    philox_offset: object,
    *,
    scale: float | None = None,
) -> Outputs:
    _require_dense(cum_seq_q)
    call = Attention(query, key, value, None, dropout_p, is_causal, scale, bottom_right=True)
    return call.backward(grad_out, out, logsumexp)[:3]


def flash_for_cpu(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Outputs:
    return Attention(query, key, value, attn_mask, dropout_p, is_causal, scale).forward()


def flash_for_cpu_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Outputs:
    call = Attention(query, key, value, attn_mask, dropout_p, is_causal, scale)
    return call.backward(grad_out, out, logsumexp)[:3]


def efficient(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Outputs:
    out, logsumexp = Attention(query, key, value, attn_bias, dropout_p, is_causal, scale).forward()
    return out, logsumexp if compute_log_sumexp else None, None, None


def efficient_backward(
    grad_out_: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    out: Tensor,
    logsumexp: Tensor,
    philox_seed: object,
    philox_offset: object,
    dropout_p: float,
    grad_input_mask: Sequence[bool],
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Outputs:
    call = Attention(query, key, value, attn_bias, dropout_p, is_causal, scale)
    return _only(call.backward(grad_out_, out, logsumexp), grad_input_mask)


def cudnn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> Outputs:
    out, logsumexp = Attention(query, key, value, attn_bias, dropout_p, is_causal, scale).forward()
    return out, logsumexp if compute_log_sumexp else None, *_BOOKKEEPING


def cudnn_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    philox_seed: object,
    philox_offset: object,
    attn_bias: Tensor | None,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    *,
    scale: float | None = None,
) -> Outputs:
    _require_dense(cum_seq_q)
    call = Attention(query, key, value, attn_bias, dropout_p, is_causal, scale)
    return call.backward(grad_out, out, logsumexp)[:3]


def overrideable(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> Outputs:
    out, logsumexp = Attention(query, key, value, attn_bias, dropout_p, is_causal, scale).forward()
    # The logsumexp has a batch axis even when the query has none.
    return out, logsumexp[None] if query.dim() == 3 else logsumexp, *_BOOKKEEPING


def overrideable_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    grad_input_mask: Sequence[bool],
    out: Tensor,
    logsumexp: Tensor | None,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    philox_seed: object,
    philox_offset: object,
    *,
    scale: float | None = None,
) -> Outputs:
    _require_dense(cum_seq_q)
    call = Attention(query, key, value, attn_bias, dropout_p, is_causal, scale)
    if logsumexp is None or logsumexp.dim() < 3:
        raise NotImplementedError("this backend saves no [B, H, L] logsumexp for attention's backward")
    return _only(call.backward(grad_out, out, logsumexp), grad_input_mask)


def math_for_mps(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    dropout_mask: Tensor | None = None,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Outputs:
    out, _ = Attention(query, key, value, attn_mask, dropout_p, is_causal, scale).forward()
    # Only some of the Metal kernels put the attention weights in the second output.
    return out, None


def _require_dense(offsets: Tensor | None) -> None:
    # Real offsets have an entry per sequence and one more; a dense call leaves None or a placeholder.
    if offsets is not None and offsets.numel() > 1:
        raise NotImplementedError("attention over variable-length sequences")


def _only(grads: Outputs, wanted: Sequence[bool]) -> Outputs:
    return tuple(grad if want else None for grad, want in zip(grads, wanted, strict=True))
