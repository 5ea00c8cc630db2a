"""A small file beside the report that names the op in hand, exactly.

A transaction per op would cost more than the op, and a background writer stalls when an op hangs holding
the GIL. One plain write reaches the kernel before the op starts. The file goes when its run ends.
"""

from __future__ import annotations

import contextlib
import json
import os
from json.encoder import encode_basestring_ascii as _quoted
from pathlib import Path

from compmode.reports.findings import LastOp


def path(folder: Path, run: int) -> Path:
    return folder / f"run-{run}.last-op"


class LastOpFile:
    def __init__(self, folder: Path, run: int) -> None:
        self._path = path(folder, run)
        self._file = self._path.open("wb", buffering=0)

    def write(self, call: int, op: str, module: str, step: int) -> None:
        # Only the first line counts, so what a longer one left behind does no harm.
        line = f"[{call},{_quoted(op)},{_quoted(module)},{step}]\n".encode()
        if hasattr(os, "pwrite"):
            os.pwrite(self._file.fileno(), line, 0)
        else:
            self._file.seek(0)
            self._file.write(line)

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()
            self._path.unlink()


def read(folder: Path, run: int, stored: str | None) -> LastOp | None:
    """The file's op, or without it the one in the report, which may be half a second older."""
    try:
        return _parse(path(folder, run).read_bytes().partition(b"\n")[0])
    except (OSError, ValueError, TypeError):
        return _parse(stored) if stored else None


def _parse(text: str | bytes) -> LastOp:
    call, op, module, step = json.loads(text)
    return LastOp(int(call), str(op), str(module), int(step))
