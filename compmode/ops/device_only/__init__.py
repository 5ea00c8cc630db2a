"""Goldens for ATen ops that accelerators dispatch and that have no CPU kernel for wide dtypes.

Each takes its schema's arguments, with floats already widened to one dtype. It returns None in place of an
output that is private to the backend or undefined, and raises NotImplementedError, with a reason meant for
users, for a call that cannot be checked.
"""

from collections.abc import Callable
from typing import Any

from compmode.ops.device_only import attention, layers, matmul, norm
from compmode.ops.device_only._attention_math import Attention

__all__ = ["GOLDENS", "LOGSUMEXP_OUTPUTS", "operands_of"]

_SDPA = "aten._scaled_dot_product"

GOLDENS: dict[str, Callable[..., Any]] = {
    f"{_SDPA}_flash_attention.default": attention.flash,
    f"{_SDPA}_flash_attention_backward.default": attention.flash_backward,
    f"{_SDPA}_flash_attention_for_cpu.default": attention.flash_for_cpu,
    f"{_SDPA}_flash_attention_for_cpu_backward.default": attention.flash_for_cpu_backward,
    f"{_SDPA}_efficient_attention.default": attention.efficient,
    f"{_SDPA}_efficient_attention_backward.default": attention.efficient_backward,
    f"{_SDPA}_cudnn_attention.default": attention.cudnn,
    f"{_SDPA}_cudnn_attention_backward.default": attention.cudnn_backward,
    f"{_SDPA}_fused_attention_overrideable.default": attention.overrideable,
    f"{_SDPA}_fused_attention_overrideable_backward.default": attention.overrideable_backward,
    f"{_SDPA}_attention_math_for_mps.default": attention.math_for_mps,
    "aten.cudnn_batch_norm.default": norm.cudnn_batch_norm,
    "aten.cudnn_batch_norm_backward.default": norm.cudnn_batch_norm_backward,
    "aten.miopen_batch_norm.default": norm.miopen_batch_norm,
    "aten.miopen_batch_norm_backward.default": norm.miopen_batch_norm_backward,
    "aten._fused_rms_norm.default": norm.fused_rms_norm,
    "aten._fused_rms_norm_backward.default": norm.fused_rms_norm_backward,
    "aten._scaled_mm.default": matmul.scaled_mm,
    "aten._scaled_mm_v2.default": matmul.scaled_mm_v2,
    "aten.mm.dtype": matmul.mm,
    "aten.bmm.dtype": matmul.bmm,
    "aten.addmm.dtype": matmul.addmm,
    "aten.baddbmm.dtype": matmul.baddbmm,
    "aten._thnn_fused_lstm_cell.default": layers.lstm_cell,
    "aten._thnn_fused_gru_cell.default": layers.gru_cell,
    "aten.linear_backward.default": layers.linear_backward,
    "aten.max_pool2d_backward.default": layers.max_pool2d_backward,
}

# Ops whose output 1 is a logsumexp. The golden's is [B, H, L]; a device's may be padded along L (efficient
# attention on CUDA, to a multiple of 32) or end in an axis of size 1 (cuDNN).
LOGSUMEXP_OUTPUTS: frozenset[str] = frozenset(
    {
        f"{_SDPA}_flash_attention.default",
        f"{_SDPA}_flash_attention_for_cpu.default",
        f"{_SDPA}_efficient_attention.default",
        f"{_SDPA}_cudnn_attention.default",
        f"{_SDPA}_fused_attention_overrideable.default",
    }
)


def operands_of(op: str, named: dict[str, Any]) -> Attention:
    """The operands of one of those ops, from its arguments by name."""
    return Attention(
        named["query"],
        named["key"],
        named["value"],
        named.get("attn_mask", named.get("attn_bias")),
        named["dropout_p"],
        named["is_causal"],
        named["scale"],
        bottom_right=GOLDENS[op] is attention.flash,
    )
