"""Fused recurrent cells, and the backward ops that MPS has for layers that other devices decompose."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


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
