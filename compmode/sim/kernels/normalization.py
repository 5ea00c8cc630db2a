"""Softmax and the norms: float32 inside, with one rounding at the end."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from compmode.sim.kernels import tiles


def softmax(self: Tensor, dim: int, half_to_float: bool, *, log: bool = False) -> Any:
    if not tiles.covered(self) or self.dim() == 0:
        return NotImplemented
    x = tiles.widen(self).transpose(dim, -1)
    x = x - x.amax(-1, keepdim=True)
    weights = tiles.exp(x)
    total = tiles.row_sum(weights)
    result = x - total.log() if log else weights * total.reciprocal()
    return result.transpose(dim, -1).to(torch.float32 if half_to_float else self.dtype).contiguous()


def _moments(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Mean and biased variance of each row, in two passes."""
    mean = tiles.row_sum(rows) / rows.shape[-1]
    return mean, tiles.row_sum((rows - mean).square()) / rows.shape[-1]


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: list[int]) -> Tensor:
    if weight is not None:
        x = x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


def _statistics_dtype(input: Tensor, shape: list[int], *parameters: Tensor | None) -> torch.dtype | None:
    """The dtype of the saved statistics, which the CPU's backward relies on; None if not covered."""
    given = [x for x in parameters if x is not None]
    dtype = given[0].dtype if given else input.dtype
    allowed = dtype in (input.dtype, torch.promote_types(input.dtype, torch.float32))
    fits = all(x.dtype == dtype and list(x.shape) == shape for x in given)
    return dtype if tiles.covered(input) and allowed and fits else None


def layer_norm(
    input: Tensor, normalized_shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Any:
    shape, rank = list(normalized_shape), len(normalized_shape)
    dtype = _statistics_dtype(input, shape, weight, bias)
    if dtype is None or rank == 0 or list(input.shape[-rank:]) != shape:
        return NotImplemented
    rows = tiles.widen(input).reshape(-1, math.prod(shape))
    mean, variance = _moments(rows)
    rstd = (variance + eps).rsqrt()
    result = _affine((rows - mean) * rstd, weight, bias, [-1]).to(input.dtype).contiguous()
    kept = (*input.shape[:-rank], *[1] * rank)
    return result.view(input.shape), mean.view(kept).to(dtype), rstd.view(kept).to(dtype)


def group_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    N: int,
    C: int,
    HxW: int,
    group: int,
    eps: float,
) -> Any:
    dtype = _statistics_dtype(input, [C], weight, bias)
    if dtype is None or group <= 0 or C % group or input.numel() != N * C * HxW:
        return NotImplemented
    rows = tiles.widen(input).reshape(N, group, -1)
    mean, variance = _moments(rows)
    rstd = (variance + eps).rsqrt()
    result = _affine(((rows - mean) * rstd).reshape(N, C, HxW), weight, bias, [C, 1])
    output = torch.empty_like(input).copy_(result.reshape(input.shape))
    return output, mean.squeeze(2).to(dtype), rstd.squeeze(2).to(dtype)


def batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    dtype = _statistics_dtype(input, list(input.shape[1:2]), weight, bias, running_mean, running_var)
    if dtype is None or input.dim() < 2 or (running_mean is None) != (running_var is None):
        return NotImplemented
    x = tiles.widen(input)
    if training:
        rows = x.transpose(0, 1).flatten(1)
        mean, variance = (moment.squeeze(1) for moment in _moments(rows))
        if running_mean is not None and running_var is not None:
            unbiased = variance * rows.shape[1] / (rows.shape[1] - 1)
            for running, now in ((running_mean, mean), (running_var, unbiased)):
                running.copy_(tiles.widen(running) * (1 - momentum) + now * momentum)
    elif running_mean is not None and running_var is not None:
        mean, variance = tiles.widen(running_mean), tiles.widen(running_var)
    else:
        return NotImplemented
    rstd = (variance + eps).rsqrt()
    shape = [-1, *[1] * (input.dim() - 2)]
    result = _affine((x - mean.reshape(shape)) * rstd.reshape(shape), weight, bias, shape)
    saved = (s.to(dtype) if training else s.new_empty(0, dtype=dtype) for s in (mean, rstd))
    return (torch.empty_like(input).copy_(result), *saved)


KERNELS: dict[str, Callable[..., Any]] = {
    "aten._softmax.default": softmax,
    "aten._log_softmax.default": partial(softmax, log=True),
    "aten.native_layer_norm.default": layer_norm,
    "aten.native_group_norm.default": group_norm,
    "aten.native_batch_norm.default": batch_norm,
}
