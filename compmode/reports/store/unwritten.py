"""Marks a folder in which a run could not be stored, so that an earlier verdict is not taken for its own.

The mark is an empty file, which still fits on a full disk. Its name holds the token of the run's invocation.
The next run that can write stores each mark as an unfinished run, and removes it.
"""

from __future__ import annotations

import contextlib
from pathlib import Path

REASON = "a failure to write this report"
_PREFIX = "unwritten-"


def mark(folder: Path, token: str) -> None:
    with contextlib.suppress(OSError):  # a read-only folder takes nothing at all
        (folder / f"{_PREFIX}{token}").touch()


def marks(folder: Path) -> dict[str, float]:
    """When each marked invocation last failed to write, by token, the earliest first."""
    found = []
    for path in folder.glob(f"{_PREFIX}*"):
        with contextlib.suppress(FileNotFoundError):  # another process has just stored it
            found.append((path.stat().st_mtime, path.name.removeprefix(_PREFIX)))
    return {token: when for when, token in sorted(found)}


def unmark(folder: Path, token: str) -> None:
    with contextlib.suppress(OSError):
        (folder / f"{_PREFIX}{token}").unlink()
