"""Keeps a golden from moving the global random generators on."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
import torch

from compmode import tensors

_HEADER = object.__basicsize__


class _NumpyState:
    """NumPy takes longer to hand out its state than a small op takes, so that is done only when it changed.

    The state lies inside two objects, and a look at their bytes tells whether it has.
    """

    def __init__(self) -> None:
        self._objects: tuple[Any, ...] = ()
        self._windows: list[Any] = []
        self._last: tuple[bytes, Any] = (b"", None)

    def fingerprint(self) -> bytes:
        source = np.random.get_bit_generator()  # type: ignore[attr-defined, unused-ignore]
        if not self._objects or self._objects[0] is not source:
            objects = (source, np.random.get_state.__self__)  # type: ignore[attr-defined]
            self._windows, self._objects = [_window(each) for each in objects], objects
        first, second = self._windows
        found: bytes = first.raw + second.raw
        return found

    def save(self) -> tuple[bytes, Any]:
        fingerprint = self.fingerprint()
        if fingerprint != self._last[0]:
            self._last = fingerprint, np.random.get_state(legacy=False)
        return self._last


def _window(thing: object) -> Any:
    return (ctypes.c_char * (type(thing).__basicsize__ - _HEADER)).from_address(id(thing) + _HEADER)


_numpy = _NumpyState()
_torch = torch.default_generator

Saved = tuple[torch.Tensor, tuple[bytes, Any]]


def save() -> Saved:
    return _torch.get_state(), _numpy.save()


def restore(saved: Saved) -> bool:
    """Returns whether NumPy was drawn from. The judge notices draws from torch by itself."""
    torch_state, (fingerprint, numpy_state) = saved
    if not tensors.same_bytes(torch_state, _torch.get_state()):
        _torch.set_state(torch_state)
    if _numpy.fingerprint() == fingerprint:
        return False
    drew = _differs(numpy_state, np.random.get_state(legacy=False))
    np.random.set_state(numpy_state)
    return drew


def _differs(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return first.keys() != second.keys() or any(_differs(first[key], second[key]) for key in first)
    return not np.array_equal(first, second)
