"""Log lines, with repeats folded. They go to loguru's logger as the host program has set it up."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from loguru import logger

from compmode.core import ranks
from compmode.printing import message, one_line
from compmode.records import Mismatch, NonFinite

_MOST_MESSAGES = 20


class Log:
    def __init__(self, around: Callable[[], AbstractContextManager[object]] = nullcontext) -> None:
        """Each line is written inside the context that `around` gives."""
        self._around = around
        self.silent = False
        self._said: set[object] = set()
        self._mismatches = 0
        self._warnings = 0
        self._said_downstream = False

    def mismatch(self, mismatch: Mismatch) -> None:
        if self.silent:
            return
        if mismatch.level == "global" and mismatch.downstream:
            self._downstream(mismatch)
            return
        stack = mismatch.forward_stack or mismatch.stack
        key = (
            mismatch.op,
            mismatch.kind,
            mismatch.level,
            (stack[-1].filename, stack[-1].lineno) if stack else None,
        )
        if key not in self._said and self._mismatches < _MOST_MESSAGES:
            self._said.add(key)
            self._mismatches += 1
            self._say("ERROR", str(mismatch))
            if self._mismatches == _MOST_MESSAGES:
                self._say(
                    "WARNING", "further mismatches are recorded and summed up at the end, but not logged"
                )

    def start_anew(self) -> None:
        """The next mismatch is no repeat, even at the same line."""
        self._said.clear()

    def _downstream(self, mismatch: Mismatch) -> None:
        if not self._said_downstream:
            self._said_downstream = True
            start = f"{_rank()}from {one_line(mismatch.op)} (call {mismatch.call}) on"
            self._say("WARNING", f"{start}, results downstream fail globally; they are recorded, not logged")

    def non_finite(self, found: NonFinite) -> None:
        self._warnings += 1
        if self._warnings <= _MOST_MESSAGES and not self.silent:
            self._say("WARNING", str(found))

    def warning(self, text: str) -> None:
        self._warnings += 1
        if self._warnings <= _MOST_MESSAGES and not self.silent:
            self._say("WARNING", _rank() + one_line(text))

    def summary(self, text: str, ok: bool) -> None:
        if not self.silent:
            self._say("INFO" if ok else "WARNING", message(text))

    def _say(self, level: str, text: str) -> None:
        with self._around():
            logger.opt(depth=1).log(level, "{}", text)


def _rank() -> str:
    """The ranks of a job share one terminal."""
    rank = ranks.current()
    return "" if rank is None else f"rank {rank}: "
