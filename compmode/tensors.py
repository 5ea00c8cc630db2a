"""Small operations on host tensors that several layers share."""

from __future__ import annotations

import ctypes

import torch

_COMPLEX = {torch.float32: torch.complex64, torch.float64: torch.complex128}
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_memcmp = (ctypes.cdll.msvcrt if hasattr(ctypes, "windll") else ctypes.CDLL(None)).memcmp
_memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def widened_dtype(dtype: torch.dtype, width: torch.dtype) -> torch.dtype:
    """`width` (float32 or float64) for floats, its complex twin for complex numbers, else `dtype`."""
    if dtype.is_complex:
        return _COMPLEX[width]
    return width if dtype.is_floating_point else dtype


def widened(tensor: torch.Tensor, width: torch.dtype, copy: bool = False) -> torch.Tensor:
    return tensor.to(widened_dtype(tensor.dtype, width), copy=copy)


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
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if first.numel() == 0:
        return True
    address = torch._C.TensorBase.data_ptr
    if first.stride() == second.stride() and is_dense(first) and address(first) and address(second):
        # This runs on every input of every op, and torch.equal is several times slower.
        return bool(_memcmp(address(first), address(second), first.numel() * first.element_size()) == 0)
    return torch.equal(bits(first), bits(second))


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
