"""The device's own random stream."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# Mixed into each seed, so that one seed gives other draws here than on the CPU, as on real devices.
_SALT = 0x5EED_51A1

generator = torch.Generator()
_lock = threading.RLock()


def manual_seed(seed: int) -> None:
    generator.manual_seed(int(seed) % 2**64 ^ _SALT)


def initial_seed() -> int:
    return generator.initial_seed() ^ _SALT


@contextmanager
def as_default() -> Iterator[None]:
    """Lend this stream to a CPU kernel that takes no generator argument."""
    with _lock:
        saved = torch.default_generator.get_state()
        torch.default_generator.set_state(generator.get_state())
        try:
            yield
        finally:
            generator.set_state(torch.default_generator.get_state())
            torch.default_generator.set_state(saved)


# Honour a torch.manual_seed that came before this import.
manual_seed(torch.initial_seed())
