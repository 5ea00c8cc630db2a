"""Tells the user that a long search is alive."""

from __future__ import annotations

import sys
import time

_QUIET_SECONDS = 10.0


class Progress:
    """Writes a line to stderr now and then. A short search writes nothing."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._started = self._last_shown = time.monotonic()

    def __call__(self, run: int, size: int, found: int) -> None:
        """Before each run: its number, its count of nodes, and the count of failures so far."""
        now = time.monotonic()
        if now - self._last_shown >= _QUIET_SECONDS:
            self._last_shown = now
            print(
                f"compmode: {self._title}: run {run}, of {size} node{'s' * (size != 1)}; "
                f"{found} found in {now - self._started:.0f} s",
                file=sys.stderr,
                flush=True,
            )
