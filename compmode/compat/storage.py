"""A tensor's memory, reached without telling a run that it was handed out."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Callable, Hashable
from typing import Any

import torch

from compmode.compat import private, self_test

# A run patches the public methods of these names.
of: Callable[[torch.Tensor], torch.UntypedStorage] = private("torch._C.TensorBase.untyped_storage")
address: Callable[[torch.Tensor], int] = private("torch._C.TensorBase.data_ptr")
# Unlike `address`, it leaves a lazy copy sharing its memory. Older releases of torch lack it.
address_to_read: Callable[[torch.Tensor], int] = (
    private("torch._C.TensorBase.const_data_ptr", optional=True) or address
)
identity: Callable[[torch.UntypedStorage], int] = operator.attrgetter("_cdata")
base_of: Callable[[torch.Tensor], torch.Tensor | None] = operator.attrgetter("_base")
version: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
is_zero_tensor: Callable[[torch.Tensor], bool] = private("torch._C.TensorBase._is_zerotensor")
set_conj, set_neg = private("torch._C._set_conj"), private("torch._C._set_neg")

_no_torch_function = private("torch._C.DisableTorchFunction")
_has_storage = private("torch._C._has_storage")
_lazy_clone = private("torch._lazy_clone", optional=True)
_use_count = private("torch._C._storage_Use_Count", optional=True)
_libc: Any = ctypes.cdll.msvcrt if hasattr(ctypes, "windll") else ctypes.CDLL(None)
memcmp = _libc.memcmp
memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


def stamp(tensor: torch.Tensor) -> Hashable:
    """It changes when PyTorch counts a write to the tensor, or gives it other memory, as `.data =` does."""
    with _no_torch_function():
        memory = identity(of(tensor)) if _has_storage(tensor) else None
        return memory, 0 if tensor.is_inference() else version(tensor)


@self_test
def _lazy_clones_part_on_a_write() -> bool:
    original = torch.zeros(2, device="cpu")
    _lazy_clone(original).add_(1)
    return not original.any()


def lazy_clone(tensor: torch.Tensor) -> torch.Tensor:
    try:
        return _lazy_clone(tensor) if _lazy_clones_part_on_a_write() else tensor.clone()
    except RuntimeError:  # its memory is not PyTorch's own
        return tensor.clone()


def is_lazy_copy_error(error: object) -> bool:
    """PyTorch cannot resize a lazy copy."""
    return "COW.cpp" in str(error)


@self_test
def _counts_tensors() -> bool:
    views = torch.zeros(2, device="cpu").detach(), torch.zeros(2, device="cpu").detach()
    memories, _another = list(map(of, views)), views[1].detach()
    return [_use_count(identity(memory)) for memory in memories] == [2, 3]


def tensors_over(memory: torch.UntypedStorage) -> float:
    """How many tensors use it; infinity if that cannot be told."""
    return _use_count(identity(memory)) - 1 if _counts_tensors() else float("inf")


def return_freed_memory() -> None:
    """glibc keeps freed blocks for reuse, yet takes new memory for a very large one."""
    getattr(_libc, "malloc_trim", int)(0)
