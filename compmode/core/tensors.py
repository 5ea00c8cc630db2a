"""Small operations on host tensors that several layers share."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from compmode.compat import storage
from compmode.compat.storage import address, memcmp

_COMPLEX = {torch.float32: torch.complex64, torch.float64: torch.complex128}
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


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
    memory = storage.of(tensor)
    # Whichever is written first moves, so memory that NumPy points into, which is pinned, is not shared.
    can_share = tensor.nbytes == memory.nbytes() and memory.resizable() and is_dense(tensor)
    return storage.lazy_clone(tensor) if can_share else tensor.clone()


def unshared(tensor: torch.Tensor) -> torch.Tensor:
    """Ends the sharing of a lazy copy, which is free once the original is gone."""
    address(tensor)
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
        here, there = address(first), address(second)
        if here and there:
            return bool(memcmp(here, there, first.nbytes) == 0)
    return torch.equal(bits(first), bits(second))


def same_bytes(first: torch.Tensor, second: torch.Tensor) -> bool:
    """`same_bits`, for two dense host tensors that are known to have one dtype, shape and layout."""
    here, there = address(first), address(second)
    return bool(here and there and not memcmp(here, there, first.nbytes))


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


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of storage lie between a view's first and last, both included."""
    return 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))


def assign(view: torch.Tensor, values: torch.Tensor) -> None:
    if 0 in view.stride():  # a broadcast view has one place for many values
        first = tuple(slice(None) if stride else slice(1) for stride in view.stride())
        view, values = view[first], values[first]
    view.copy_(values)


def of_number(value: object) -> torch.Tensor | None:
    if not isinstance(value, int | float | complex):
        return None
    return torch.tensor(value, dtype={float: torch.float64, complex: torch.complex128}.get(type(value)))
