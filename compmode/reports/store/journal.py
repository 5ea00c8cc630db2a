"""A file in which a worker process keeps the calls that are not in the report yet.

`Pool.terminate` ends its idle workers with a signal, and so does Python at exit. A signal handler could not
end their runs: it would keep a worker alive that hangs in native code. So a worker appends a line whenever an
op begins or ends, and its parent ends the run from those lines (see `reports.terminated`).
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from compmode.records import CallRecord
from compmode.reports.store import schema


def _name(run: object, pid: int) -> str:
    return f"run-{run}.{socket.gethostname()}-{pid}.journal"


class Journal:
    def __init__(self, folder: Path, run: int) -> None:
        self._path = folder / _name(run, os.getpid())
        self._file = self._path.open("ab", buffering=0)

    def append(self, is_idle: bool, record: CallRecord | None = None) -> None:
        line = f"{json.dumps([is_idle, record], default=float)}\n".encode()
        if self._file.write(line) < len(line):
            raise OSError("the disk is full")

    def clear(self) -> None:
        self._file.truncate(0)

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()
            self._path.unlink()


def of_process(top: Path, pid: int) -> Iterator[tuple[Path, int]]:
    """Each journal that a process of this host left in a report's folder, with the number of its run."""
    for folder in (top, *top.glob(schema.RANK_FOLDER.format("*"))):
        for path in folder.glob(_name("*", pid)):
            yield path, int(path.name.removeprefix("run-").partition(".")[0])


def read(path: Path) -> tuple[list[CallRecord], bool]:
    """The calls, and whether no op was running when the process ended."""
    *whole, torn = path.read_bytes().split(b"\n")
    lines = [json.loads(line) for line in whole]
    records = [CallRecord(*record) for _, record in lines if record is not None]
    return records, bool(lines and lines[-1][0] and not torn)
