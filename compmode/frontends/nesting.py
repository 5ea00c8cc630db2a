"""Lets a run that decides an exit status, the process's or a test's, hear of the runs inside it.

A nested run takes over the ops, and its owner may never look at what it found.
"""

from __future__ import annotations

from collections.abc import Callable

from compmode.engine import state
from compmode.engine.session import Session

_listeners: list[Listener] = []


class Listener:
    """Hears once of each later run, on any thread: as that ends, or as this closes."""

    def __init__(self, hear: Callable[[Session], None]) -> None:
        self._hear = hear
        self._earlier = list(state.live)
        _listeners.append(self)

    def tell(self, session: Session) -> None:
        # `blame` repeats its first run with one culprit spared at a time, which is no news.
        if session not in self._earlier and session.spared is None:
            self._hear(session)

    def close(self) -> None:
        _listeners.remove(self)
        for session in list(state.live):
            self.tell(session)


def ended(session: Session) -> None:
    for listener in list(_listeners):
        listener.tell(session)
