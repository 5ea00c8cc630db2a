"""Goldens for ops that accelerators dispatch, and that have no CPU kernel for wide dtypes.

Each takes its schema's arguments by name, with floats already widened to one dtype. It returns None in place
of an output that is private to the backend or undefined, and raises NotImplementedError, with a reason meant
for users, for a call that cannot be checked.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from compmode.ops.ambiguity import Named, Outputs

# The values of torch.nn.functional.ScalingType that are not block-wise.
_TENSOR_WISE, _ROW_WISE = 0, 1
_BLOCK_SCALING = "scaled matmul with block-wise scales"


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


def cudnn_batch_norm(**given: Any) -> tuple[Tensor | None, ...]:
    """As MIOpen's, with a private reserve buffer."""
    return *miopen_batch_norm(**given), None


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


def cudnn_batch_norm_backward(reserveSpace: object, **given: Any) -> tuple[Tensor, Tensor, Tensor]:
    return miopen_batch_norm_backward(**given)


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


def fused_rms_norm_for(named: Named, actual: Outputs) -> tuple[Tensor, Tensor]:
    """Only the device's output tells whether that accumulator is float64."""
    if named["eps"] is None and actual[0].dtype == torch.float64:
        named = {**named, "eps": torch.finfo(torch.float64).eps}
    return fused_rms_norm(**named)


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


def without_out_dtype(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For a product whose output dtype is not its inputs'. The result stays as wide as the operands."""
    return lambda self, out_dtype, **given: op(self, **given)


def scaled_mm(
    self: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    # This schema names no recipe, so the shapes of the scales have to tell.
    for scale, row_wise in ((scale_a, (self.shape[0], 1)), (scale_b, (1, mat2.shape[1]))):
        if scale.numel() != 1 and scale.shape != row_wise:
            raise NotImplementedError(_BLOCK_SCALING)
    # cuBLAS multiplies by it and the CPU divides, and both only for float8 output, which widening hides.
    if scale_result is not None and (scale_result != 1).any():
        raise NotImplementedError("scaled matmul with scale_result, whose meaning differs between backends")
    return _scaled_product(self, mat2, scale_a, scale_b, bias)


def scaled_mm_v2(
    self: Tensor,
    mat2: Tensor,
    scale_a: Sequence[Tensor],
    recipe_a: Sequence[int],
    swizzle_a: Sequence[int],
    scale_b: Sequence[Tensor],
    recipe_b: Sequence[int],
    swizzle_b: Sequence[int],
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Tensor:
    if any(list(recipe) not in ([_TENSOR_WISE], [_ROW_WISE]) for recipe in (recipe_a, recipe_b)):
        raise NotImplementedError(_BLOCK_SCALING)
    if any(swizzle_a) or any(swizzle_b):
        raise NotImplementedError("scaled matmul with swizzled scales")
    if [dim % 2 for dim in contraction_dim] not in ([], [1, 0]):
        raise NotImplementedError("scaled matmul with a transposed contraction_dim")
    return _scaled_product(self, mat2, scale_a[0], scale_b[0], bias)


def _scaled_product(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None) -> Tensor:
    out = torch.mm(a, b) * scale_a.reshape(-1, 1) * scale_b.reshape(1, -1)
    return out if bias is None else out + bias.reshape(1, -1)


def lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cx: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, None]:
    """The next hidden state and cell state, and a private workspace."""
    gates = _biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, -1)
    cy = forget.sigmoid() * cx + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cy.tanh(), cy, None


def gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hx: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, None]:
    """The next hidden state, and a private workspace."""
    input_reset, input_update, input_new = _biased(input_gates, input_bias).chunk(3, -1)
    hidden_reset, hidden_update, hidden_new = _biased(hidden_gates, hidden_bias).chunk(3, -1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return new + (input_update + hidden_update).sigmoid() * (hx - new), None


def linear_backward(
    self: Tensor, grad_output: Tensor, weight: Tensor, output_mask: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    matrix = torch.atleast_2d(weight)
    rows = math.prod(self.shape[:-1])
    grad = grad_output.reshape(rows, matrix.shape[0])
    return (
        (grad @ matrix).reshape(self.shape) if output_mask[0] else None,
        (grad.T @ self.reshape(rows, matrix.shape[1])).reshape(weight.shape) if output_mask[1] else None,
        grad.sum(0) if output_mask[2] else None,
    )


def max_pool2d_backward(
    grad_output: Tensor,
    self: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = (1, 1),
    ceil_mode: bool = False,
) -> Tensor:
    """The op is given no indices, so each window's gradient goes to its first maximum, as on the CPU."""
    _, indices = torch.ops.aten.max_pool2d_with_indices(
        self, kernel_size, stride, padding, dilation, ceil_mode
    )
    planes = self.new_zeros(self.shape).flatten(-2)
    return planes.scatter_add(-1, indices.flatten(-2), grad_output.flatten(-2)).reshape(self.shape)


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias
