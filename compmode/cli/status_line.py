"""A line at the foot of the terminal, which another program's output scrolls above."""

from __future__ import annotations

import contextlib
import os
import sys

_SAVE, _RESTORE, _UP, _ERASE = "\x1b7", "\x1b8", "\x1b[A", "\x1b[2K"
_INDEX = "\x1bD"  # down a line, scrolling if need be, in the same column


class StatusLine:
    def __init__(self) -> None:
        self.is_live = sys.stderr.isatty() and os.environ.get("TERM", "dumb") != "dumb"
        self._rows = 0

    def show(self, text: str) -> None:
        with contextlib.suppress(OSError):  # the terminal may have gone away
            columns, rows = os.get_terminal_size(sys.stderr.fileno())
            if rows < 3:  # a terminal that does not know its size
                self._write(f"{_ERASE}{text}\r")
                self._rows = -1
                return
            if rows != self._rows:
                self._rows = rows
                self._write(f"{_INDEX}{_SAVE}\x1b[1;{rows - 1}r{_RESTORE}{_UP}")
            self._write(f"{_SAVE}\x1b[{rows};1H{_ERASE}{text[: columns - 1]}{_RESTORE}")

    def clear(self) -> None:
        with contextlib.suppress(OSError):
            if self._rows > 0:
                self._write(f"{_SAVE}\x1b[r\x1b[{self._rows};1H{_ERASE}{_RESTORE}")
            elif self._rows:
                self._write(_ERASE)
        self._rows = 0

    @staticmethod
    def _write(text: str) -> None:
        sys.stderr.write(text)
        sys.stderr.flush()
