"""The backend for MLX. Runs see its ops once it is instrumented, which `preset.py` does."""

from __future__ import annotations

import copy
import sys
from collections.abc import Hashable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import mlx.core as mx
import numpy as np
import torch

from compmode.core.backend import Backend, Goldens, TensorAdapter
from compmode.errors import FastDispatchError

WAYS_ROUND_TRACING = (
    "Check the compiled or transformed function as one op with compmode.operation, or call the plain "
    "function (mx.disable_compile() does that for every mx.compile)"
)


# Under mx.grad, the gradient of a repaired output must still reach the op that made it.
_in_place_of: Any = mx.custom_function(lambda old, new: new)
_in_place_of.vjp(lambda inputs, gradient, output: (gradient, mx.zeros_like(gradient)))


class MlxAdapter(TensorAdapter):
    def to_host(self, tensor: Any) -> torch.Tensor:
        try:
            mx.eval(tensor)
        except ValueError as error:
            if "function transformations" not in str(error):
                raise
            raise FastDispatchError(
                "an op was reached in comparison mode while MLX was tracing (compile, vmap), so it has no "
                f"values to check. {WAYS_ROUND_TRACING}"
            ) from None
        if tensor.dtype != mx.bfloat16:
            return torch.from_numpy(np.array(tensor, order="C"))
        bits = mx.view(tensor, mx.int16)  # NumPy has no bfloat16
        return torch.from_numpy(np.array(bits, order="C")).view(torch.bfloat16)

    def from_host(self, values: torch.Tensor, like: Any) -> Any:
        if values.dtype == torch.bfloat16:
            return mx.view(mx.array(values.view(torch.int16).numpy()), mx.bfloat16)
        return mx.array(values.numpy(), mx.float64 if values.dtype == torch.float64 else None)

    def write(self, tensor: Any, values: torch.Tensor) -> None:
        tensor[...] = _in_place_of(copy.copy(tensor), self.from_host(values, tensor))

    def storage_key(self, tensor: Any) -> Hashable | None:
        # No two arrays alias. An update binds the object to a new array, which may have another form.
        return id(tensor), tensor.shape, str(tensor.dtype)


def _instrument(target: ModuleType, goldens: Goldens) -> AbstractContextManager[None]:
    from compmode.backends.mlx.preset import PRESET  # most runs in a process that holds MLX do not need it

    return PRESET.instrument(target, goldens)


def _members(layer: Any) -> dict[str, Any] | None:
    """A module is a dict of its arrays and children, and has its other members as attributes."""
    nn = sys.modules.get("mlx.nn")
    return {**vars(layer), **layer} if nn and isinstance(layer, nn.Module) else None


BACKEND = Backend(adapters={mx.array: MlxAdapter()}, instrument=_instrument, members=_members)
