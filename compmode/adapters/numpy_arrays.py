"""The adapters for NumPy's arrays and scalars, and for any other tensor that speaks DLPack."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from compmode.core import formats
from compmode.core.backend import TensorAdapter

_NARROW_FLOATS = ("bfloat", "float8_", "float6_", "float4_")
_NARROW_INTEGERS = frozenset(f"{sign}int{bits}" for sign in ("", "u") for bits in (1, 2, 4))


def to_torch(values: Any) -> torch.Tensor:
    """A copy with the same values. The types of ml_dtypes keep their bits, or widen if torch lacks them."""
    array = np.array(values, order="C")
    array = array.astype(array.dtype.newbyteorder("="), copy=False) if not array.dtype.isnative else array
    if array.dtype.isbuiltin == 1:  # NumPy's own; a dtype's name is slow to get
        return torch.from_numpy(array)
    name = array.dtype.name
    if name.startswith(_NARROW_FLOATS) and hasattr(torch, name):
        return torch.from_numpy(array.view(f"int{8 * array.itemsize}")).view(getattr(torch, name))
    if name.startswith(_NARROW_FLOATS) or name in _NARROW_INTEGERS:
        array = array.astype(np.int8 if name in _NARROW_INTEGERS else np.float32)
    return torch.from_numpy(array)


def to_numpy(values: torch.Tensor) -> Any:
    """A copy with the same bits. For bfloat16 and float8, ml_dtypes must have been imported."""
    name = str(values.dtype).removeprefix("torch.")
    if not name.startswith(_NARROW_FLOATS):
        return values.numpy(force=True).copy()
    return values.detach().view(getattr(torch, f"int{8 * values.element_size()}")).numpy().copy().view(name)


def format_name(dtype: Any) -> str | None:
    """The name of a float of ml_dtypes that torch lacks, and that `to_torch` therefore widens."""
    name: str = dtype.name
    return name if name in formats.FLOATS and not hasattr(torch, name) else None


def _owner(array: Any) -> Any:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


class NumpyAdapter(TensorAdapter):
    def to_host(self, tensor: Any) -> torch.Tensor:
        return to_torch(tensor)

    def from_host(self, values: torch.Tensor, like: Any) -> Any:
        readable = values.double() if values.is_floating_point() else values
        if (like.dtype.kind in "biu") == values.is_floating_point():  # integers beside floats keep their kind
            return values.numpy()
        return readable.numpy().astype(like.dtype)

    def write(self, tensor: Any, values: torch.Tensor) -> None:
        tensor[...] = self.from_host(values, tensor)

    def number_format(self, tensor: Any) -> str | None:
        return None if tensor.dtype.isbuiltin == 1 else format_name(tensor.dtype)

    def storage_key(self, tensor: Any) -> Hashable | None:
        return id(_owner(tensor)) if isinstance(tensor, np.ndarray) else None

    def geometry(self, tensor: Any) -> tuple[Sequence[int], int] | None:
        in_bytes = (*tensor.strides, _address(tensor) - _address(_owner(tensor)))
        if any(count < 0 or count % tensor.itemsize for count in in_bytes):
            raise LookupError("the view is reversed or not aligned to its elements")
        *strides, offset = (count // tensor.itemsize for count in in_bytes)
        return strides, offset

    def on_free(self, tensor: Any, callback: Callable[[Any], None]) -> object | None:
        return weakref.ref(_owner(tensor), callback)


class DLPackAdapter(TensorAdapter):
    def to_host(self, tensor: Any) -> torch.Tensor:
        try:  # NumPy goes first, as torch cannot take a reversed view
            return to_torch(np.from_dlpack(tensor))
        except (BufferError, RuntimeError, TypeError):  # it is on a device, or in bfloat16 or float8
            return from_dlpack(tensor).cpu()

    def from_host(self, values: torch.Tensor, like: Any) -> Any:
        if not hasattr(like, "__array_namespace__"):
            raise NotImplementedError("DLPack gives no way to make such a tensor: it needs register_adapter")
        made = like.__array_namespace__().from_dlpack(values.detach().contiguous().clone())
        return made.to_device(like.device)
