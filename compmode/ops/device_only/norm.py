"""Batch norm from cuDNN and MIOpen, and fused RMS norm."""

from collections.abc import Sequence

import torch
from torch import Tensor


def miopen_batch_norm(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    exponential_average_factor: float,
    epsilon: float,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The output, and in training the batch's mean and inverse standard deviation."""
    if training:
        mean, variance = _batch_statistics(input)
        count = input.numel() // input.shape[1]
        # The batch is normalized by its biased variance, but the running one is unbiased.
        for running, batch in ((running_mean, mean), (running_var, variance * count / (count - 1))):
            if running is not None:
                running.copy_(running * (1 - exponential_average_factor) + batch * exponential_average_factor)
    elif running_mean is None or running_var is None:
        raise NotImplementedError("batch norm in eval mode without running statistics")
    else:
        mean, variance = running_mean, running_var
    inverse_std = (variance + epsilon).rsqrt()
    out = (input - _per_channel(mean, input)) * _per_channel(inverse_std * weight, input)
    if bias is not None:
        out = out + _per_channel(bias, input)
    return (out, mean, inverse_std) if training else (out, None, None)


def cudnn_batch_norm(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    exponential_average_factor: float,
    epsilon: float,
) -> tuple[Tensor, Tensor | None, Tensor | None, None]:
    """As MIOpen's, with a private reserve buffer."""
    outputs = miopen_batch_norm(
        input, weight, bias, running_mean, running_var, training, exponential_average_factor, epsilon
    )
    return *outputs, None


def miopen_batch_norm_backward(
    input: Tensor,
    grad_output: Tensor,
    weight: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    save_mean: Tensor | None,
    save_var: Tensor | None,
    epsilon: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients of input, weight and bias in training; autograd takes another op in eval mode.

    Despite its name, `save_var` holds the inverse standard deviation.
    """
    if save_mean is None or save_var is None or save_mean.numel() == 0:
        save_mean, variance = _batch_statistics(input)
        save_var = (variance + epsilon).rsqrt()
    axes = _batch_axes(input)
    count = input.numel() // input.shape[1]
    normalized = (input - _per_channel(save_mean, input)) * _per_channel(save_var, input)
    grad_bias = grad_output.sum(axes)
    grad_weight = (grad_output * normalized).sum(axes)
    through_statistics = _per_channel(grad_bias, input) + normalized * _per_channel(grad_weight, input)
    grad_input = (grad_output - through_statistics / count) * _per_channel(save_var * weight, input)
    return grad_input, grad_weight, grad_bias


def cudnn_batch_norm_backward(
    input: Tensor,
    grad_output: Tensor,
    weight: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    save_mean: Tensor | None,
    save_var: Tensor | None,
    epsilon: float,
    reserveSpace: object,
) -> tuple[Tensor, Tensor, Tensor]:
    return miopen_batch_norm_backward(
        input, grad_output, weight, running_mean, running_var, save_mean, save_var, epsilon
    )


def fused_rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None, eps: float | None
) -> tuple[Tensor, Tensor]:
    """The output, and the reciprocal RMS with the normalized axes kept at size 1."""
    if eps is None:
        # The kernel takes its accumulator's epsilon, which widening must not change.
        eps = torch.finfo(torch.float32).eps
    rstd = (input.square().mean(_last_axes(normalized_shape), keepdim=True) + eps).rsqrt()
    out = input * rstd
    return out if weight is None else out * weight, rstd


def fused_rms_norm_backward(
    grad_out: Tensor,
    input: Tensor,
    normalized_shape: Sequence[int],
    rstd: Tensor,
    weight: Tensor | None,
    output_mask: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None]:
    axes = _last_axes(normalized_shape)
    rstd = rstd.reshape(*input.shape[: -len(axes)], *[1] * len(axes))
    normalized = input * rstd
    grad_input = grad_weight = None
    if output_mask[0]:
        grad = grad_out if weight is None else grad_out * weight
        grad_input = (grad - normalized * (grad * normalized).mean(axes, keepdim=True)) * rstd
    if output_mask[1] and weight is not None:
        grad_weight = (grad_out * normalized).sum_to_size(weight.shape)
    return grad_input, grad_weight


def _batch_axes(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _last_axes(shape: Sequence[int]) -> list[int]:
    return list(range(-len(shape), 0))


def _per_channel(values: Tensor, input: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (input.dim() - 2))


def _batch_statistics(input: Tensor) -> tuple[Tensor, Tensor]:
    mean = input.mean(_batch_axes(input))
    return mean, (input - _per_channel(mean, input)).square().mean(_batch_axes(input))
