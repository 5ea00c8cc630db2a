"""Routes `scaled_dot_product_attention` to the device's one fused op.

C++ backends choose their fused kernel through a hook that Python cannot fill, so the choice is made here.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from compmode.sim import memory

_Key = torch._C.DispatchKey
_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_FUSED = torch.ops.aten._scaled_dot_product_fused_attention_overrideable.default


def register(aten: torch.library.Library) -> None:
    aten.impl(_SDPA, _attention, "AutogradPrivateUse1")
    aten.impl(_SDPA, _attention, "PrivateUse1")
    snapshot = torch.library.get_kernel(_SDPA, "PythonTLSSnapshot")
    aten.impl(_SDPA, partial(_choose_before_modes, snapshot), "PythonTLSSnapshot", with_keyset=True)


def _choose_before_modes(snapshot: Any, keys: Any, query: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Inference mode skips the autograd keys, so a dispatch mode would meet the op before the choice.

    Decomposing it there gives the unfused form, since that is all torch's own composite knows of sim.
    """
    if keys.has(_Key.PrivateUse1):
        keys = keys.add(_Key.AutogradPrivateUse1)
    return snapshot.call_boxed(keys, query, *args, **kwargs)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    with torch._C.DisableTorchFunction():
        if dropout_p or not _fusable(query, key, value, attn_mask, is_causal, enable_gqa):
            # Torch's unfused form also words the errors for bad arguments.
            return _SDPA.decompose(
                query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
            )
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            keep, drop = (
                torch.scalar_tensor(x, dtype=query.dtype, device=query.device) for x in (0.0, -torch.inf)
            )
            attn_mask = torch.where(attn_mask, keep, drop)
        added = 4 - query.dim()
        for _ in range(added):
            query, key, value = query.unsqueeze(0), key.unsqueeze(0), value.unsqueeze(0)
        if attn_mask is not None:
            attn_mask = attn_mask.expand(*query.shape[:3], key.shape[2])
        output = _FUSED(query, key, value, attn_mask, 0.0, is_causal, scale=scale)[0]
        for _ in range(added):
            output = output.squeeze(0)
        return output


def _fusable(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, grouped: bool) -> bool:
    if not (2 <= q.dim() == k.dim() == v.dim() <= 4 and q.dtype == k.dtype == v.dtype):
        return False
    if not all(memory.on_device(x) and x.is_floating_point() and x.numel() for x in (q, k, v)):
        return False
    if mask is not None and (causal or mask.dtype not in (torch.bool, torch.float32, q.dtype)):
        return False
    if k.shape[:-1] != v.shape[:-1] or q.shape[-1] != k.shape[-1] or q.shape[:-3] != k.shape[:-3]:
        return False
    return q.dim() == 2 or q.shape[-3] == k.shape[-3] or (grouped and q.shape[-3] % k.shape[-3] == 0)
