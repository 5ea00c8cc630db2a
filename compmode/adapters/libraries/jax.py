"""The adapter for JAX arrays."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
import torch

from compmode.adapters.base import TensorAdapter
from compmode.adapters.numpy_arrays import to_numpy, to_torch
from compmode.core import formats
from compmode.errors import FastDispatchError

WAYS_ROUND_TRACING = (
    "Check the jitted or transformed function as one op with compmode.operation, or call the plain "
    "function (jax.disable_jit() does that for every jit)"
)


class JaxAdapter(TensorAdapter):
    def to_host(self, tensor: Any) -> torch.Tensor:
        if isinstance(tensor, jax.core.Tracer):
            raise FastDispatchError(
                "an op was reached in comparison mode while JAX was tracing (jit, grad, vmap, scan), so it "
                f"has no values to check. {WAYS_ROUND_TRACING}"
            )
        if jax.dtypes.issubdtype(tensor.dtype, jax.dtypes.prng_key):
            raise TypeError("a typed random key has no values to compare")
        return to_torch(np.asarray(tensor))

    def from_host(self, values: torch.Tensor, like: Any) -> Any:
        array = to_numpy(values)
        if like is None:
            with jax.enable_x64(True):  # it had this width when it was saved
                return jax.device_put(array)
        if self.number_format(like) and values.is_floating_point():
            array = array.astype(like.dtype)
        return jax.device_put(array, like.sharding if like.committed and like.shape == array.shape else None)

    def number_format(self, tensor: Any) -> str | None:
        name: str = tensor.dtype.name
        return name if name in formats.FLOATS and not hasattr(torch, name) else None

    def is_donated(self, tensor: Any) -> bool:
        return bool(tensor.is_deleted())


ADAPTERS: dict[type, TensorAdapter] = dict.fromkeys((jax.Array, jax.core.Tracer), JaxAdapter())
