"""Device memory: storages that say "sim" and point into host memory.

Each device storage owns one CPU storage. A kernel sees a device tensor as a CPU tensor over that storage
with the same geometry, so aliasing and overlap mean the same on both sides.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage

NAME = "sim"

# An UntypedStorage with the attributes that `adopt` adds. Torch keeps the Python object, and so those
# attributes, for as long as any tensor uses the storage.
Storage = Any

_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SET = torch.ops.aten.set_.source_Storage_storage_offset
_serials = itertools.count()
_live: weakref.WeakValueDictionary[int, Storage] = weakref.WeakValueDictionary()


def _pointing_at(address: int, size: int) -> Storage:
    return torch._C._construct_storage_from_data_pointer(address, torch.device(NAME, 0), size)


def adopt(host: UntypedStorage, dtype: torch.dtype = torch.uint8) -> Storage:
    """A device storage that owns `host`."""
    storage = _pointing_at(host.data_ptr(), host.nbytes())
    storage.host, storage.first_dtype = host, dtype
    # These two would ask for a C++ allocator, which the device lacks. They are replaced on the instance
    # because torch refuses subclasses, and hold no reference to it, so that it is freed at once.
    reference = weakref.ref(storage)
    storage.clone = lambda: adopt(host.clone(), dtype)
    storage.resize_ = lambda size: _resize(reference(), size)
    # As on a GPU, only memory that another library owns cannot be resized.
    storage.resizable = functools.partial(bool, host.resizable())
    _live[next(_serials)] = storage
    return storage


def _resize(storage: Storage, size: int) -> Storage:
    storage.host.resize_(size)
    follow_host(storage)
    return storage


def follow_host(storage: Storage) -> None:
    """Point at the host memory again after it was reallocated. Every alias follows."""
    old = storage.data_ptr(), storage.nbytes()
    new = storage.host.data_ptr(), storage.host.nbytes()
    if new == old:
        return
    if hasattr(storage, "_swap_data_ptr_"):
        # A swap needs equal sizes or one empty side.
        storage._swap_data_ptr_(_pointing_at(0, 0))
        storage._swap_data_ptr_(_pointing_at(*new))
        return
    # Older torch has no way to repoint a storage, so write the two fields of its StorageImpl.
    words = (ctypes.c_size_t * 7).from_address(storage._cdata)
    if (words[2], words[6]) != old:
        raise RuntimeError(f"sim cannot grow a storage on torch {torch.__version__}")
    words[2], words[6] = new


def live_storages() -> list[Storage]:
    """Every storage on the device, newest first."""
    return [storage for ref in reversed(_live.valuerefs()) if (storage := ref()) is not None]


def on_device(value: Any) -> bool:
    return isinstance(value, Tensor) and value.device.type == NAME


def storage_of(tensor: Tensor) -> Storage:
    storage: Storage = tensor.untyped_storage()
    if not hasattr(storage, "host"):
        # Torch wraps a raw device pointer in a storage of its own when it pickles one.
        address, size = storage.data_ptr(), storage.nbytes()
        storage.host = torch._C._construct_storage_from_data_pointer(address, torch.device("cpu"), size)
    return storage


def place(tensor: Tensor, storage: UntypedStorage, like: Tensor) -> Tensor:
    """Put `tensor` over `storage` with the geometry of `like`. The CPU kernel only edits metadata."""
    _SET.redispatch(_CPU_KEYS, tensor, storage, like.storage_offset(), like.shape, like.stride())
    if like.is_conj():
        torch._C._set_conj(tensor, True)
    if like.is_neg():
        torch._C._set_neg(tensor, True)
    return tensor


def host_alias(tensor: Tensor) -> Tensor:
    """A CPU tensor over the memory of a device tensor."""
    return place(torch.empty(0, dtype=tensor.dtype), storage_of(tensor).host, tensor)


def device_alias(host: Tensor, storage: Storage) -> Tensor:
    """A device tensor with the geometry of `host`, whose memory `storage` owns."""
    blank = torch._C._acc.create_empty_tensor((0,), host.dtype)
    return place(blank, storage, host)
