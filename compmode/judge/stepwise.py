"""Composite ATen ops as the steps that a kernel may round between."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload

from compmode.rules import device_only, schemas

# Jitter on an op's inputs and outputs models a stable algorithm. These have steps whose rounding it misses:
# a mean that is subtracted, 1 + erf(x), a long sum, or a sampling position.
_DECOMPOSED = frozenset(
    """
    _softmax_backward_data _log_softmax_backward_data logsumexp native_layer_norm native_layer_norm_backward
    native_group_norm native_group_norm_backward native_batch_norm native_batch_norm_backward
    _native_batch_norm_legit _native_batch_norm_legit_no_training gelu_backward nll_loss_forward
    nll_loss2d_forward mse_loss upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
    affine_grid_generator linspace logspace
    """.split()
)


def _shifted(values: torch.Tensor, dim: int) -> torch.Tensor:
    return values - values.amax(dim, keepdim=True) if values.numel() else values


def _softmax(values: torch.Tensor, dim: int, half_to_float: bool = False) -> torch.Tensor:
    powers = _shifted(values, dim).exp()
    return powers / powers.sum(dim, keepdim=True)


def _safe_softmax(values: torch.Tensor, dim: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    return _softmax(values, dim).masked_fill(values.isneginf().all(dim, keepdim=True), 0.0)


def _log_softmax(values: torch.Tensor, dim: int, half_to_float: bool = False) -> torch.Tensor:
    shifted = _shifted(values, dim)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


def _sigmoid(values: torch.Tensor) -> torch.Tensor:
    return ((-values).exp() + 1).reciprocal()


def _gelu(values: torch.Tensor, *, approximate: str = "none") -> torch.Tensor:
    if approximate == "none":
        return values * 0.5 * ((values * math.sqrt(0.5)).erf() + 1)
    inner = (values + values.pow(3) * 0.044715) * math.sqrt(2 / math.pi)
    return values * 0.5 * (inner.tanh() + 1)


_WRITTEN_OUT: dict[str, Callable[..., Any]] = {
    "_softmax": _softmax,
    "_safe_softmax": _safe_softmax,
    "_log_softmax": _log_softmax,
    "sigmoid": _sigmoid,
    "silu": lambda values: values * _sigmoid(values),
    "gelu": _gelu,
}


def steps_of(op: OpOverload) -> Callable[..., Any] | None:
    """A function with the op's signature that calls simpler ops, or None if the op is one step."""
    name = schemas.family(op)
    if name in _DECOMPOSED:
        return decomposition_table.get(op)
    if "attention" in name:
        return device_only.GOLDENS.get(str(op))
    return _WRITTEN_OUT.get(name)
