"""Finds the adapter or snapshot function for a value."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from compmode.adapters.numpy_arrays import DLPackAdapter, NumpyAdapter, to_torch
from compmode.adapters.torch_tensors import TorchAdapter, as_host, is_ordinary
from compmode.compat import dispatch
from compmode.core import backend, tree
from compmode.core.backend import TensorAdapter
from compmode.core.profiles import Profile
from compmode.core.tensors import CPU
from compmode.errors import ConfigError

T = TypeVar("T")

_adapters: dict[type, TensorAdapter] = {
    torch.Tensor: TorchAdapter(),
    np.ndarray: NumpyAdapter(),
    np.number: NumpyAdapter(),
    np.bool_: NumpyAdapter(),
}
_DLPACK = DLPackAdapter()
_snapshots: dict[type, Callable[[Any], Any]] = {}


def register_adapter(tensor_type: type, adapter: TensorAdapter) -> None:
    """Lets ops take and return `tensor_type` and its subclasses."""
    backend.require_adapter(tensor_type, adapter)
    _adapters[tensor_type] = adapter
    _adapter_of.cache_clear()


def register_snapshot(config_type: type[T], to_plain: Callable[[T], Any]) -> None:
    """Has goldens get `to_plain(argument)`, taken before the op runs, for arguments of this type."""
    if not isinstance(config_type, type):
        raise ConfigError(f"expected a class, got {config_type!r} ({type(config_type).__name__})")
    if not callable(to_plain):
        raise ConfigError(f"to_plain must be a function, got {to_plain!r} ({type(to_plain).__name__})")
    _snapshots[config_type] = to_plain


class _Unreadable(TensorAdapter):
    def __init__(self, reason: str) -> None:
        self._reason = reason

    def to_host(self, tensor: Any) -> Any:
        raise TypeError(self._reason)


@functools.lru_cache(maxsize=1024)
def _adapter_of(kind: type) -> TensorAdapter | None:
    for base in kind.__mro__:
        if base in _adapters:
            return _adapters[base]
        library = str(base.__module__).partition(".")[0]
        if backend.load(library) is None and library in backend.failures:
            return _Unreadable(backend.failures[library])
        for found in list(backend.loaded.values()):
            if base in found.adapters:
                return found.adapters[base]
    return _DLPACK if hasattr(kind, "__dlpack__") and hasattr(kind, "__dlpack_device__") else None


backend.listeners.append(_adapter_of.cache_clear)


def adapter_for(value: object) -> TensorAdapter | None:
    return _adapter_of(type(value))  # type: ignore[arg-type]


def snapshot_for(value: object) -> Callable[[Any], Any] | None:
    if not _snapshots:
        return None
    return next((_snapshots[base] for base in type(value).__mro__ if base in _snapshots), None)


def is_registered(value: object) -> bool:
    """Registered types are leaves, even if they are also tuples or dataclasses."""
    return adapter_for(value) is not None or snapshot_for(value) is not None


def looks_like_tensor(value: object) -> bool:
    kind = type(value)
    if isinstance(value, type):
        return False
    if hasattr(kind, "__array__") or hasattr(kind, "__dlpack__"):
        return True
    try:
        return hasattr(value, "shape") and (hasattr(value, "dtype") or "tensor" in kind.__name__.lower())
    except Exception:  # a config whose __getattr__ raises KeyError, say
        return False


def read(adapter: TensorAdapter, tensor: Any, device: torch.device = CPU) -> torch.Tensor:
    """The tensor's values on that device. They may share its memory."""
    if device is not CPU and device.type != "cpu":
        is_direct = type(adapter) is TorchAdapter and is_ordinary(tensor)
        values: torch.Tensor = (tensor.detach() if is_direct else read(adapter, tensor)).to(device)
        return values.view(torch.uint8) != 0 if values.dtype is torch.bool else values
    if type(adapter) is TorchAdapter:
        if (host := as_host(tensor)) is not None:
            return host
        host = adapter.to_host(tensor)
    else:
        with dispatch.with_torch_function():  # a subclass's adapter may count on its methods
            host = adapter.to_host(tensor)
    if isinstance(host, np.ndarray | np.generic):
        host = to_torch(host)
    if not (isinstance(host, torch.Tensor) and host.is_cpu):
        raise TypeError(f"{type(adapter).__name__}.to_host gave neither a CPU tensor nor a NumPy array")
    # Any byte but 0 is True, and Pillow's masks hold 255. A copy would turn that into 1, and so differ.
    if host.dtype is torch.bool and host.numel() and int(host.view(torch.uint8).max()) > 1:
        return host.view(torch.uint8) != 0
    return host.detach() if host.requires_grad else host


def tensors_in(nested: Any) -> list[Any]:
    """Of a container that is nested too deeply, those that were reached."""
    found = []
    try:
        for _, leaf in tree.leaves(nested, is_registered):
            if adapter_for(leaf):
                found.append(leaf)
    except RecursionError:
        pass
    return found


def profile_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Profile | None:
    """That of a plug-in whose tensors or devices are among these arguments."""
    if not backend.profiles:
        return None
    given = tensors_in((args, kwargs))
    with dispatch.no_subclass_function():
        devices = [kwargs.get("device"), *(x.device for x in given if isinstance(x, torch.Tensor))]
    types = {device.type for device in devices if isinstance(device, torch.device)}
    for found, profile in list(backend.profiles.items()):
        if types.intersection(found.devices) or any(isinstance(x, tuple(found.adapters)) for x in given):
            return profile
    return None


def type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")


def needs_adapter(kind: str) -> str:
    return f"unknown tensor type {kind}: it needs register_adapter"
