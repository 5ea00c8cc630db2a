"""Saves and restores the global random generators: torch's, NumPy's and Python's.

NumPy and Python take longer to hand out their state than a small op takes. It lies inside their objects, so a
look at those bytes tells whether it has changed. They are only ever read.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import pickle
import random
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from compmode.compat import self_test

_HEADER = object.__basicsize__
_numpy: Any = np.random
python: Any = random.random.__self__  # type: ignore[attr-defined]
threads = getattr(threading, "_active", (None, None))  # if it cannot be told, there are several


def _bytes_of(thing: object, kind: type) -> Any:
    return (ctypes.c_char * (kind.__basicsize__ - _HEADER)).from_address(id(thing) + _HEADER)


@self_test
def _bytes_show_draws() -> bool:
    bits, own = np.random.MT19937(0), random.Random(0)
    windows = _bytes_of(bits, type(bits)), _bytes_of(own, random.Random.__mro__[1])
    for _ in range(2):  # the first draw refills the state, and the second only moves a position
        before = [window.raw for window in windows]
        bits.random_raw(), own.random()
        if any(window.raw == was for window, was in zip(windows, before, strict=True)):
            return False
    return True


class Global:
    """One generator, whose state is asked for only when its bytes have changed."""

    def __init__(
        self,
        parts: Callable[[], list[tuple[object, type]]],
        owner: Callable[[], object],
        get: Callable[[], Any],
        put: Callable[[Any], None],
    ) -> None:
        self._parts, self._owner, self.get, self.put = parts, owner, get, put
        self._watched: object = None
        self._windows: list[Any] = []
        self._last: tuple[bytes, Any] = (b"", None)

    def fingerprint(self) -> bytes:
        if (owner := self._owner()) is not self._watched:
            # Other bit generators than the tested one may keep their state elsewhere.
            is_known = _bytes_show_draws() and type(owner) in (np.random.MT19937, random.Random)
            self._windows, self._watched = [_bytes_of(*part) for part in self._parts() if is_known], owner
        found = b""
        for window in self._windows:
            found += window.raw
        return found or pickle.dumps(self.get())

    def save(self) -> tuple[bytes, Any]:
        fingerprint = self.fingerprint()
        if fingerprint != self._last[0]:
            self._last = fingerprint, self.get()
        return self._last


NUMPY = Global(
    lambda: [(each, type(each)) for each in (_numpy.get_bit_generator(), _numpy.get_state.__self__)],
    _numpy.get_bit_generator,
    lambda: _numpy.get_state(legacy=False),
    _numpy.set_state,
)
PYTHON = Global(
    lambda: [(python, random.Random.__mro__[1])],
    itertools.repeat(python).__next__,
    python.getstate,
    python.setstate,
)


class RngSnapshot(contextlib.AbstractContextManager["RngSnapshot"]):
    """The state of every generator that a model on these devices is likely to use. `with` puts it back."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._devices = {device for device in devices if device.type not in ("cpu", "meta")}
        self._python, self._numpy, self._cpu = PYTHON.get(), NUMPY.get(), torch.get_rng_state()
        self._on_device = {}
        for device in self._devices:
            with contextlib.suppress(AttributeError, RuntimeError, TypeError):  # not every backend shows it
                self._on_device[device] = torch.get_device_module(device).get_rng_state(device)

    def now(self) -> RngSnapshot:
        return RngSnapshot(self._devices)

    def restore(self, *exception: object) -> None:
        PYTHON.put(self._python)
        NUMPY.put(self._numpy)
        torch.set_rng_state(self._cpu)
        for device, state in self._on_device.items():
            torch.get_device_module(device).set_rng_state(state, device)

    __exit__ = restore

    def drew_as(self, other: RngSnapshot) -> bool:
        """From one start, the same end is the sign that both runs drew the same numbers."""
        return torch.equal(self._cpu, other._cpu) and all(
            torch.equal(state, other._on_device[device]) for device, state in self._on_device.items()
        )


def device_states() -> list[tuple[Any, int, torch.Tensor]]:
    with contextlib.suppress(AttributeError, RuntimeError, TypeError):  # a backend need not show them
        module = torch.get_device_module(torch.accelerator.current_accelerator())
        if getattr(module, "is_initialized", lambda: True)():
            return [(module, index, module.get_rng_state(index)) for index in range(module.device_count())]
    return []


@contextlib.contextmanager
def numpy_to_ourselves(earlier: Any) -> Iterator[None]:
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
