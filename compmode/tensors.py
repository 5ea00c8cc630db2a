"""Small operations on host tensors that several layers share."""

from __future__ import annotations

import ctypes
import functools

import torch

_COMPLEX = {torch.float32: torch.complex64, torch.float64: torch.complex128}
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_memcmp = (ctypes.cdll.msvcrt if hasattr(ctypes, "windll") else ctypes.CDLL(None)).memcmp
_memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
# A run patches these two on Tensor, to learn that memory was handed out.
_address = torch._C.TensorBase.data_ptr
_storage = torch._C.TensorBase.untyped_storage


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


@functools.cache
def widened_dtype(dtype: torch.dtype, width: torch.dtype) -> torch.dtype:
    """`width` (float32 or float64) for floats, its complex twin for complex numbers, else `dtype`."""
    if dtype.is_complex:
        return _COMPLEX[width]
    return width if dtype.is_floating_point else dtype


@functools.cache
def shadow_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which a tensor's global golden is kept."""
    part = dtype.itemsize // 2 if dtype.is_complex else dtype.itemsize
    return widened_dtype(dtype, torch.float64 if part >= 4 else torch.float32)


def widened(tensor: torch.Tensor, width: torch.dtype) -> torch.Tensor:
    dtype = widened_dtype(tensor.dtype, width)
    return tensor if dtype == tensor.dtype else tensor.to(dtype=dtype)


def lazy_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that takes no memory until it, or the original, is written."""
    storage = _storage(tensor)
    # Whichever is written first moves, so memory that NumPy points into, which is pinned, is not shared.
    if tensor.nbytes == storage.nbytes() and storage.resizable() and is_dense(tensor):
        try:
            return torch._lazy_clone(tensor)
        except RuntimeError:  # its memory is not PyTorch's own
            pass
    return tensor.clone()


def unshared(tensor: torch.Tensor) -> torch.Tensor:
    """Ends the sharing of a lazy copy, which is free once the original is gone."""
    _address(tensor)
    return tensor


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """Complex numbers as pairs along a new last dimension."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as signed integers, which every op supports and in which NaN equals itself."""
    real = as_real(tensor)
    return real.view(_SIGNED[real.element_size()])


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill one block of memory, in any order, with no overlap."""
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.dtype != second.dtype or first.shape != second.shape:
        return False
    if (first.is_contiguous() and second.is_contiguous()) or (
        first.stride() == second.stride() and is_dense(first)
    ):
        # This runs on every input of every op, and torch.equal is several times slower.
        here, there = _address(first), _address(second)
        if here and there:
            return bool(_memcmp(here, there, first.nbytes) == 0)
    return torch.equal(bits(first), bits(second))


def same_bytes(first: torch.Tensor, second: torch.Tensor) -> bool:
    """`same_bits`, for two dense host tensors that are known to have one dtype, shape and layout."""
    here, there = _address(first), _address(second)
    return bool(here and there and not _memcmp(here, there, first.nbytes))


def norm(tensor: torch.Tensor) -> float:
    """The L2 norm, safe from overflow and underflow at any scale."""
    if tensor.numel() == 0:
        return 0.0
    plain = float(torch.linalg.vector_norm(tensor))
    if 1e-15 < plain < 1e15:
        return plain
    largest = float(tensor.abs().max())
    if not 0 < largest < float("inf"):
        return largest
    return largest * float(torch.linalg.vector_norm(widened(tensor, torch.float64) / largest))
