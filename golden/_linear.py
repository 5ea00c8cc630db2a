"""Matrix products and table look-up."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ._arguments import value_errors


@value_errors
def matmul(input: Tensor, other: Tensor) -> Tensor:
    """input @ other, with batch axes broadcast."""
    return torch.matmul(input, other)


@value_errors
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """input @ weight.T + bias, for [out_features, in_features] weights."""
    return F.linear(input, weight, bias)


@value_errors
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of `weight` that `input`, of any integer dtype, names.

    `max_norm` shortens the rows that are returned and leaves `weight` alone. The gradient is always dense.
    """
    if input.is_floating_point() or input.is_complex() or input.dtype == torch.bool:
        raise ValueError(f"input must hold integers, got {input.dtype}")
    if weight.dim() != 2:
        raise ValueError(f"weight must have 2 dims, got {list(weight.shape)}")
    rows = input.long()
    outside = rows[(rows < 0) | (rows >= len(weight))]
    if outside.numel():
        raise ValueError(f"index {outside[0].item()} is outside a table of {len(weight)} rows")
    # torch applies max_norm to the table itself.
    table = weight if max_norm is None else weight.clone()
    return F.embedding(rows, table, padding_idx, max_norm, norm_type, scale_grad_by_freq)
