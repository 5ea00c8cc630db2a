"""The adapter for torchax's tensors, each of which wraps a JAX array or is a slice of one that does."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import torch
import torchax
from torchax.tensor import Tensor
from torchax.view import View

from compmode.adapters.numpy_arrays import to_torch
from compmode.compat import storage
from compmode.core.backend import TensorAdapter
from compmode.errors import FastDispatchError

TRACED = (
    "its ops have no values to compare. Call the model without jit or grad, or check the whole function "
    "as one op with compmode.operation"
)


def narrows_to_32_bits() -> bool:
    return not jax.config.jax_enable_x64


def source_of(tensor: Any) -> Any:
    """The tensor that holds the array."""
    while isinstance(tensor, View):
        tensor = tensor.parent
    return tensor


def refuse_traced(tensor: Any) -> None:
    if isinstance(source_of(tensor).jax(), jax.core.Tracer):
        raise FastDispatchError(f"JAX traced a torchax function in comparison mode: {TRACED}")


class TorchaxAdapter(TensorAdapter):
    def to_host(self, tensor: Any) -> torch.Tensor:
        refuse_traced(tensor)
        host = to_torch(tensor.jax())
        # The program's int64 is then held as int32, which PyTorch's own kernels refuse as an index.
        return host.long() if host.dtype == torch.int32 and narrows_to_32_bits() else host

    def from_host(self, values: torch.Tensor, like: Any) -> Any:
        env = torchax.default_env() if like is None else like._env
        return Tensor(env.t2j_copy(values.clone()), env)  # JAX may share the memory that it is given

    def write(self, tensor: Any, values: torch.Tensor) -> None:
        if isinstance(tensor, View):
            tensor.update(self.from_host(values, tensor))
        else:
            tensor.data = self.from_host(values, tensor)

    def storage_key(self, tensor: Any) -> Hashable | None:
        # Not the array, which each write replaces.
        return id(source_of(tensor))

    def geometry(self, tensor: Any) -> tuple[Sequence[int], int] | None:
        if not isinstance(tensor, View):
            return None
        try:
            view = torch.empty(source_of(tensor).shape, device="meta")
            for step in tensor.get_transformation_chain():
                view = view[step.slices]
        except (IndexError, TypeError, ValueError) as error:
            raise LookupError("PyTorch has no such view") from error
        if storage.base_of(view) is None or view.shape != tensor.jax().shape:
            raise LookupError("in PyTorch this index makes a copy")
        return view.stride(), int(view.storage_offset())

    def on_free(self, tensor: Any, callback: Callable[[Any], None]) -> object | None:
        return super().on_free(source_of(tensor), callback)


ADAPTER = TorchaxAdapter()
