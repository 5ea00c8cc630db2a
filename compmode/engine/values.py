"""A device tensor as the engine holds it: its values on the host, and its place in storage."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from compmode import formats
from compmode.adapters import registry
from compmode.adapters.base import TensorAdapter
from compmode.adapters.torch_tensors import TorchAdapter
from compmode.errors import FastDispatchError
from compmode.formats import Format
from compmode.judge.case import NoVerdict

TORCH = TorchAdapter()
TORCH_ID = id(TorchAdapter)  # a storage's key starts with that of its adapter


class Region(NamedTuple):
    key: Hashable
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


@dataclass(slots=True)
class Value:
    label: str
    host: torch.Tensor
    format: Format
    device: Any = None
    adapter: TensorAdapter | None = None  # None for a Python number, or for what a repacked tensor stands for
    region: Region | None = None


def read(label: str, tensor: Any, adapter: TensorAdapter) -> Value:
    """The host values may share the device tensor's memory."""
    try:
        host = registry.read(adapter, tensor)
        named = adapter.number_format(tensor)
        format = formats.named(named) if named else formats.of_dtype(host.dtype)
        return Value(label, host, format, tensor, adapter, _region(tensor, adapter, host))
    except FastDispatchError:
        raise
    except Exception as error:
        raise NoVerdict(f"{label} cannot be read: {first_line(error)}") from error


def _region(tensor: Any, adapter: TensorAdapter, host: torch.Tensor) -> Region | None:
    key = adapter.storage_key(tensor)
    if key is None or host.numel() == 0:
        return None
    try:
        strides, offset = adapter.geometry(tensor) or (_dense_strides(host), 0)
    except LookupError:
        return None
    return Region((id(type(adapter)), key), host.shape, tuple(strides), offset)


def _dense_strides(host: torch.Tensor) -> tuple[int, ...]:
    return (
        host if host.is_contiguous() and 1 not in host.shape else torch.empty(host.shape, device="meta")
    ).stride()


def storage_of(tensor: Any) -> Hashable | None:
    adapter = registry.adapter_for(tensor)
    try:
        key = None if adapter is None else adapter.storage_key(tensor)
    except Exception:  # an op may have freed it, and then it has no shadow to find
        return None
    return None if key is None else (id(type(adapter)), key)


def unknown_type(value: Any) -> NoVerdict:
    kind = type(value)
    return NoVerdict(f"unknown tensor type {kind.__module__}.{kind.__qualname__}: it needs register_adapter")


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
