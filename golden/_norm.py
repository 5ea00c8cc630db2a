"""Normalization. Every variance here is the biased one."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ._arguments import Ints, value_errors


@value_errors
def layer_norm(
    input: Tensor,
    normalized_shape: Ints,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Standardize over the trailing axes that `normalized_shape` describes, then scale and shift."""
    return F.layer_norm(input, _shape(normalized_shape), weight, bias, eps)


@value_errors
def rms_norm(
    input: Tensor, normalized_shape: Ints, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """Divide by sqrt(mean square + eps) over the trailing axes, then scale.

    `eps=None` means float32's machine epsilon in every dtype, so that widening the input does not change
    the function. torch does the same for all but float64.
    """
    if eps is None:
        eps = torch.finfo(torch.float32).eps
    return F.rms_norm(input, _shape(normalized_shape), weight, eps)


@value_errors
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Standardize each sample's groups of channels in [N, C, ...], then scale and shift per channel."""
    if input.dim() < 2 or num_groups < 1 or input.shape[1] % num_groups:
        raise ValueError(f"num_groups={num_groups} must divide C of [N, C, ...] input {list(input.shape)}")
    return torch.group_norm(input, num_groups, weight, bias, eps)


@value_errors
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Standardize each channel of [N, C, ...] by the batch's statistics in training, else the running ones.

    The running statistics are never updated, so `momentum` has no effect.
    """
    if input.dim() < 2:
        raise ValueError(f"input must be [N, C, ...], got {list(input.shape)}")
    if training:
        return F.batch_norm(input, None, None, weight, bias, training=True, eps=eps)
    if running_mean is None or running_var is None:
        raise ValueError("running_mean and running_var are needed unless training=True")
    # torch refuses statistics that require a gradient, and a caller may ask for one on every float input.
    return F.batch_norm(input, running_mean.detach(), running_var.detach(), weight, bias, eps=eps)


def _shape(shape: Ints) -> list[int]:
    return [shape] if isinstance(shape, int) else list(shape)
