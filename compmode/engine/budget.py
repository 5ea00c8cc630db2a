"""Keeps the host's copies of device tensors within `memory_budget`."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from compmode.engine.shadows import Entry

_SHARE_OF_HOST = 4
_UNKNOWN_HOST = 16_000_000_000
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# Room is made before the budget is quite used up, and more than is needed, so that recounts are rare.
_FULL = 15 / 16
_ROOMY = 7 / 8
_LARGEST_REUSE = 32 << 20

OVER_BUDGET = "to stay within memory_budget"


@functools.cache
def default_budget() -> int:
    """A quarter of the host's or the container's memory, shared between the ranks that run there."""
    sizes = []
    with contextlib.suppress(AttributeError, ValueError, OSError):
        sizes.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(ValueError, OSError):  # with no limit, it says "max"
            sizes.append(int(Path(path).read_text()))
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return (
        min(sizes, default=_UNKNOWN_HOST) // _SHARE_OF_HOST // max(1, int(ranks) if ranks.isdecimal() else 1)
    )


def _return_freed_memory() -> None:
    """glibc keeps freed blocks for reuse, yet takes new memory for a very large one."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


class Budget:
    def __init__(
        self, size: int, entries: Callable[[], Iterable[Entry]], on_loss: Callable[[bool], None]
    ) -> None:
        """`on_loss` hears of each mirror that is given up, and whether it held a shadow."""
        self.size = size
        self._entries = entries
        self._on_loss = on_loss
        self._at_most = 0  # what was counted last, and all that came since; what was freed is not taken off

    def used(self) -> int:
        return sum(mirror.nbytes for entry in self._entries() if (mirror := entry.mirror) is not None)

    def spend(self, nbytes: int, in_use_since: int) -> None:
        """Makes room for bytes that are about to be taken. Entries used since that tick stay."""
        self._at_most += nbytes
        if self._at_most > self.size * _FULL:
            self._at_most = self._make_room(nbytes, in_use_since) + nbytes
            if nbytes > _LARGEST_REUSE:
                _return_freed_memory()

    def _make_room(self, nbytes: int, in_use_since: int) -> int:
        used = self.used()
        if used + nbytes <= self.size * _FULL:
            return used
        wanted = self.size * _ROOMY - nbytes
        idle = sorted((e for e in self._entries() if e.last_use < in_use_since), key=lambda e: e.last_use)
        mirrors = [(entry, mirror) for entry in idle if (mirror := entry.mirror) is not None]
        # Weights are read in a cycle, so the one just used is the one that is needed last.
        for _, mirror in reversed(mirrors):
            if used > wanted:
                used -= mirror.nbytes
                mirror.drop_widened()
                used += mirror.nbytes
        for entry, mirror in reversed(mirrors):
            if used > wanted and not mirror.has_golden:
                used -= self._give_up(entry)
        # An op whose own tensors pass the budget gains nothing from the loss of every shadow.
        shadows = [entry for entry, mirror in mirrors if mirror.has_golden]
        held = sum(mirror.nbytes for _, mirror in mirrors if mirror.has_golden)
        if used - held + nbytes > self.size:
            wanted = self.size * _ROOMY + used - held
        for entry in shadows:
            if used > wanted:
                used -= self._give_up(entry)
        return used

    def _give_up(self, entry: Entry) -> int:
        mirror = entry.mirror
        if mirror is None:
            return 0
        entry.mirror, entry.history, entry.given_up = None, entry.history.reseeded(), True
        self._on_loss(mirror.has_golden)
        return mirror.nbytes
