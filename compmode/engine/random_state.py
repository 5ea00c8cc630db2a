"""Keeps a golden from moving the global random generators on: torch's, NumPy's and Python's."""

from __future__ import annotations

import contextlib
import ctypes
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from compmode import tensors, tree
from compmode.engine import state
from compmode.engine.call import Args, Kwargs
from compmode.judge.survey import HostMode
from compmode.rules import schemas

Golden = Callable[[Args, Kwargs], Any]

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
            self._windows, self._objects = [_window(each, type(each)) for each in objects], objects
        first, second = self._windows
        found: bytes = first.raw + second.raw
        return found

    def save(self) -> tuple[bytes, Any]:
        fingerprint = self.fingerprint()
        if fingerprint != self._last[0]:
            self._last = fingerprint, np.random.get_state(legacy=False)
        return self._last


def _window(thing: object, kind: type) -> Any:
    return (ctypes.c_char * (kind.__basicsize__ - _HEADER)).from_address(id(thing) + _HEADER)


_numpy = _NumpyState()
_torch = torch.default_generator
_python = random.random.__self__  # type: ignore[attr-defined]
_python_state = _window(_python, random.Random.__mro__[1])
_threads = threading._active  # type: ignore[attr-defined]
_goldens_draw = False  # from torch: then they may seed it too, and `torch.manual_seed` seeds every device

Saved = tuple[torch.Tensor, tuple[bytes, Any], bytes, Any, int]


def save(with_devices: bool = False) -> Saved:
    devices = _device_states() if with_devices or _goldens_draw else ()
    return _torch.get_state(), _numpy.save(), _python_state.raw, devices, len(_threads)


def restore(saved: Saved, golden: Golden, args: Args, kwargs: Kwargs, is_opaque: bool = False) -> bool:
    """Undoes the draws that the golden has just made, but not those that other threads made meanwhile.

    Returns whether it made any that the judge cannot notice. That sees torch's, unless the golden is opaque.
    """
    global _goldens_draw
    torch_state, (fingerprint, numpy_state), python_state, devices, threads = saved
    torch_moved = not tensors.same_bytes(torch_state, _torch.get_state())
    numpy_moved, python_moved = _numpy.fingerprint() != fingerprint, _python_state.raw != python_state
    if not (torch_moved or numpy_moved or python_moved):
        return False
    if max(threads, len(_threads)) > 1:
        with _numpy_to_ourselves(numpy_state) if numpy_moved else contextlib.nullcontext():
            if (own := _draws_again(golden, args, kwargs)) is not None:
                torch_moved, python_moved = own
                numpy_moved = numpy_moved and _numpy.fingerprint() != fingerprint
    if torch_moved:
        _goldens_draw = True
        _torch.set_state(torch_state)
        for module, index, device_state in devices:
            module.set_rng_state(device_state, index)
    if python_moved:
        _python_state.raw, _python.gauss_next = python_state, None
    drew = numpy_moved and _differs(numpy_state, np.random.get_state(legacy=False))
    if numpy_moved:
        np.random.set_state(numpy_state)
    return bool(drew or python_moved or (torch_moved and is_opaque))


def _device_states() -> list[tuple[Any, int, torch.Tensor]]:
    with contextlib.suppress(AttributeError, RuntimeError, TypeError):  # a backend need not show them
        module = torch.get_device_module(torch.accelerator.current_accelerator())
        if getattr(module, "is_initialized", lambda: True)():
            return [(module, index, module.get_rng_state(index)) for index in range(module.device_count())]
    return []


@contextlib.contextmanager
def _numpy_to_ourselves(earlier: Any) -> Iterator[None]:
    """Winds NumPy back for a while, in which other threads wait for their draws."""
    lock = np.random.get_bit_generator().lock  # type: ignore[attr-defined, unused-ignore]
    if not isinstance(lock, type(threading.RLock())):  # in older versions the golden would wait too
        yield
        return
    with lock:
        now = np.random.get_state(legacy=False)
        try:
            np.random.set_state(earlier)
            yield
        finally:
            np.random.set_state(now)


class _Watch(HostMode):
    """Sees the draws of its own thread only."""

    torch_drew = python_drew = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace != "aten" or schemas.draws_random(func, args, kwargs):  # a custom op may hide it
            before = _torch.get_state()
            result = func(*args, **kwargs)
            self.torch_drew |= not tensors.same_bytes(before, _torch.get_state())
            return result
        return func(*args, **kwargs)

    def profile(self, frame: object, event: str, function: Any) -> None:
        if event == "c_call":
            owner = getattr(function, "__self__", None)
            self.python_drew |= owner is _python
            self.torch_drew |= owner is _torch and function.__name__ in ("manual_seed", "seed")


def _draws_again(golden: Golden, args: Args, kwargs: Kwargs) -> tuple[bool, bool] | None:
    """Runs the golden once more: whether it draws from torch, and from Python. None if that cannot tell."""
    watch, can_profile, before = _Watch(), sys.getprofile() is None, _python_state.raw
    threw_before = sys.exc_info()[1] is not None
    with state.on_host():
        try:
            args, kwargs = tree.replace((args, kwargs), torch.is_tensor, _cloned)
            if can_profile:
                sys.setprofile(watch.profile)
            with watch:
                golden(args, kwargs)
        except Exception:
            if not threw_before:
                return None
        finally:
            if can_profile:
                sys.setprofile(None)
    return watch.torch_drew, watch.python_drew if can_profile else _python_state.raw != before


def _cloned(_: object, leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, torch.Tensor) else leaf


def _differs(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return first.keys() != second.keys() or any(_differs(first[key], second[key]) for key in first)
    return not np.array_equal(first, second)
