"""Activations, plain and gated, and softmax."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ._arguments import one_of, value_errors


@value_errors
def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """max(input, 0), keeping NaN. `inplace` is accepted and ignored."""
    return F.relu(input)


@value_errors
def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """input * sigmoid(input). `inplace` is accepted and ignored."""
    return F.silu(input)


@value_errors
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """input times the normal CDF of input, or with `approximate="tanh"` its tanh form."""
    return _gelu(input, approximate)


@value_errors
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up."""
    return _gated(F.silu(gate), up)


@value_errors
def geglu(gate: Tensor, up: Tensor, approximate: str = "none") -> Tensor:
    """gelu(gate) * up."""
    return _gated(_gelu(gate, approximate), up)


@value_errors
def reglu(gate: Tensor, up: Tensor) -> Tensor:
    """relu(gate) * up."""
    return _gated(F.relu(gate), up)


@value_errors
def softmax(input: Tensor, dim: int = -1, *, dtype: torch.dtype | None = None) -> Tensor:
    """Softmax along `dim`. `dtype` can widen the computation but never narrows it."""
    return torch.softmax(_at_least(input, dtype), dim)


@value_errors
def log_softmax(input: Tensor, dim: int = -1, *, dtype: torch.dtype | None = None) -> Tensor:
    """The logarithm of softmax along `dim`. `dtype` can widen the computation but never narrows it."""
    return torch.log_softmax(_at_least(input, dtype), dim)


def _gelu(input: Tensor, approximate: str) -> Tensor:
    one_of("approximate", approximate, ("none", "tanh"))
    return F.gelu(input, approximate=approximate)


def _gated(gate: Tensor, up: Tensor) -> Tensor:
    if gate.shape != up.shape:
        raise ValueError(f"gate and up must have one shape, got {list(gate.shape)} and {list(up.shape)}")
    return gate * up


def _at_least(input: Tensor, dtype: torch.dtype | None) -> Tensor:
    return input if dtype is None else input.to(torch.promote_types(input.dtype, dtype))
