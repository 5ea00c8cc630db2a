"""Log lines, with repeats folded. They go to loguru's logger as the host program has set it up."""

from __future__ import annotations

from loguru import logger

from compmode.core import ranks
from compmode.printing import message, one_line
from compmode.records import Mismatch, NonFinite

_MOST_MESSAGES = 20


class Log:
    def __init__(self) -> None:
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
            logger.error("{}", mismatch)
            if self._mismatches == _MOST_MESSAGES:
                logger.warning("further mismatches are recorded and summed up at the end, but not logged")

    def start_anew(self) -> None:
        """The next mismatch is no repeat, even at the same line."""
        self._said.clear()

    def _downstream(self, mismatch: Mismatch) -> None:
        if not self._said_downstream:
            self._said_downstream = True
            logger.warning(
                "{}from {} (call {}) on, results downstream fail globally; they are recorded, not logged",
                _rank(),
                one_line(mismatch.op),
                mismatch.call,
            )

    def non_finite(self, found: NonFinite) -> None:
        self._warnings += 1
        if self._warnings <= _MOST_MESSAGES and not self.silent:
            logger.warning("{}", found)

    def warning(self, text: str) -> None:
        self._warnings += 1
        if self._warnings <= _MOST_MESSAGES and not self.silent:
            logger.warning("{}{}", _rank(), one_line(text))

    def summary(self, text: str, ok: bool) -> None:
        if not self.silent:
            logger.log("INFO" if ok else "WARNING", "{}", message(text))


def _rank() -> str:
    """The ranks of a job share one terminal."""
    rank = ranks.current()
    return "" if rank is None else f"rank {rank}: "
