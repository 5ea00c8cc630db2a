"""Goldens of matrix products, convolution and attention."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from compmode.frontends.libraries._arrays.traits import Golden, traits


def _product(function: Golden) -> Golden:
    return traits("x", "y")(lambda x, y, *, dtype=None: function(x, y))


def _dot(x: Tensor, y: Tensor) -> Any:
    return torch.tensordot(x, y, ([-1], [max(y.dim() - 2, 0)])) if x.dim() and y.dim() else x * y


@traits("x", "y")
def _tensordot(x: Tensor, y: Tensor, axes: Any = 2, *, dtype: Any = None) -> Any:
    if not isinstance(axes, int):
        axes = [[side] if isinstance(side, int) else list(side) for side in axes]
    return torch.tensordot(x, y, axes)


@traits("operands")
def _einsum(subscripts: str, *operands: Tensor, dtype: Any = None) -> Tensor:
    return torch.einsum(subscripts, *operands)


def convolve(
    x: Tensor,
    weight: Tensor,
    strides: Sequence[int],
    padding: Sequence[Sequence[int]],
    input_dilation: Sequence[int],
    kernel_dilation: Sequence[int],
    groups: int,
) -> Tensor:
    """[N, C, ...] by [O, C / groups, ...]. Padding, which may be negative, follows the input's dilation."""
    if any(gap != 1 for gap in input_dilation):
        sizes = [(size - 1) * gap + 1 for size, gap in zip(x.shape[2:], input_dilation, strict=True)]
        spread = x.new_zeros(*x.shape[:2], *sizes)
        spread[(slice(None), slice(None), *(slice(None, None, gap) for gap in input_dilation))] = x
        x = spread
    x = F.pad(x, [int(side) for pair in reversed(padding) for side in pair])
    convolution: Golden = getattr(F, f"conv{x.dim() - 2}d")
    result: Tensor = convolution(x, weight, None, list(strides), 0, list(kernel_dilation), groups)
    return result


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: Any,
    bias: Any,
    masks: Sequence[Tensor],
    sinks: Any = None,
) -> Tensor:
    """On [B, H, T, D]. Both libraries give the mean of the values to a query that sees no key."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * scale
    scores = scores if bias is None else scores + bias
    if masks:
        visible = functools.reduce(torch.logical_and, masks).expand(scores.shape)
        scores = torch.where(visible, scores, -math.inf)
        scores = scores.masked_fill(~visible.any(-1, keepdim=True), 0.0) if sinks is None else scores
    if sinks is None:
        return torch.matmul(scores.softmax(-1), value)
    sinks = sinks.reshape(1, -1, 1, 1).expand(*scores.shape[:-1], 1)
    return torch.cat((sinks, scores), -1).softmax(-1)[..., 1:] @ value


GOLDENS: dict[str, Golden] = {
    "matmul": _product(torch.matmul),
    "dot": _product(_dot),
    "inner": _product(torch.inner),
    "outer": _product(lambda x, y: torch.outer(x.reshape(-1), y.reshape(-1))),
    "tensordot": _tensordot,
    "einsum": _einsum,
}
