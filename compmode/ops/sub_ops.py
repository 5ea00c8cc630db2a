"""Composite ATen ops as the steps that a kernel may round between."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import torch

from compmode.compat import schemas
from compmode.compat.dispatch import HostMode
from compmode.compat.schemas import OpOverload
from compmode.ops import device_only

# Jitter on an op's inputs and outputs models a stable algorithm. These have steps whose rounding it misses:
# a mean that is subtracted, a sum with 1, a difference of logarithms, a long sum, or a sampling position.
_DECOMPOSED = re.compile(
    r"_(log_)?softmax_backward_data|_?native_(layer|group|batch)_norm.*|gelu_backward|mish|hardswish|hardsigmoid"
    r"|(nll|mse|huber|smooth_l1)_loss(2d)?(_forward)?|binary_cross_entropy|(lin|log)space|linalg_vector_norm"
    r"|upsample_(linear1d|bilinear2d|trilinear3d|bicubic2d)"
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


@functools.cache
def steps_of(op: OpOverload) -> Callable[..., Any] | None:
    """A function with the op's signature that calls simpler ops, or None if the op is one step."""
    name = schemas.family(op)
    if _DECOMPOSED.fullmatch(name):
        return schemas.decomposition(op)
    if "attention" in name and str(op) in device_only.GOLDENS:
        return device_only.GOLDENS[str(op)]
    return _WRITTEN_OUT.get(name)


@functools.cache
def own_kernel(op: OpOverload) -> Callable[..., Any] | None:
    """The op's implementation, if that may be made of other ops, as a custom op's or a foreach op's is."""
    key = next((key for key in ("CPU", "CompositeExplicitAutograd") if schemas.has_kernel(op, key)), None)
    if key is None or (key == "CPU" and op.namespace == "aten"):
        return None
    return schemas.kernel(op, key)


class SubOpMode(HostMode):
    """A mode that can look inside an op."""

    def __init__(self) -> None:
        super().__init__()
        self._opened: set[OpOverload] = set()  # an op met again inside itself is taken as one step

    def _open(self, op: OpOverload, in_steps: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._opened.add(op)
        try:
            with self:
                return in_steps(*args, **kwargs)
        finally:
            self._opened.discard(op)

    def _as_aten(self, op: Any, args: Any, kwargs: Any) -> Any:
        """PyTorch's decompositions end in `prims` ops, each of which stands for an ATen op."""
        if op.namespace != "prims" or op.is_view or not hasattr(op, "impl_aten"):
            return NotImplemented
        with self:
            return op.impl_aten(*args, **kwargs)
