"""Writes one run into a report folder, as it goes."""

from __future__ import annotations

import contextlib
import os
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from compmode.core import ranks
from compmode.printing import one_line, to_json
from compmode.records import CallRecord, Mismatch, NonFinite
from compmode.reports import findings, invocation, page
from compmode.reports.store import connection, reading, schema, writing
from compmode.reports.store.last_op import LastOpFile
from compmode.reports.tally import Tally

_BATCH_SECONDS = 0.5
_BATCH_CALLS = 10_000


class Recorder:
    """Never raises: the first failure goes to `on_error`, and nothing is written after it.

    Any thread may call it. In a forked child, the parent's recorder does nothing.
    """

    def __init__(
        self,
        folder: Path,
        options: Mapping[str, str],
        on_error: Callable[[str], None],
        chosen_ranks: Sequence[range] = (),
    ) -> None:
        self.failed = False
        self._top = self.folder = Path(folder).absolute()  # a rank's is resolved when it first writes
        self._chosen_ranks = chosen_ranks
        self._job: tuple[ranks.Place, str] | None = None
        self._options = dict(options)
        self._on_error = on_error
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._busy = self._closed = False
        self._started = time.time()
        self._run = 0
        self._last_op_file: LastOpFile | None = None
        self._last_op: tuple[int, str, str, int] | None = None
        self._pending: list[CallRecord] = []
        self._due = 0.0
        self._statuses: Counter[str] = Counter()
        self._levels: Counter[str] = Counter()
        # Pools end their idle workers with a signal, which must not look like a crashed run.
        if not invocation.is_worker():
            self._guarded(self._open)

    @property
    def _path(self) -> Path:
        return self.folder / schema.FILE_NAME

    def begin(self, call: int, op: str, module: str, step: int) -> None:
        """Says which op is about to run."""
        self._guarded(self._begin, call, op, module, step)

    def end(self, record: CallRecord) -> None:
        self._guarded(self._end, record)

    def mismatch(self, m: Mismatch) -> None:
        """It is on disk when this returns."""
        self._guarded(self._write, m)

    def non_finite(self, found: NonFinite) -> None:
        self._guarded(self._write_non_finite, found)

    def values_folder(self) -> Path | None:
        return schema.values_folder(self.folder, self._run) if self._guarded(self._open) else None

    def close(self, tally: Tally, summary: str, keep: bool = True) -> Path | None:
        """Ends the run, and returns the path of its HTML page. Without `keep`, no trace of it stays."""
        path: Path | None = self._guarded(self._finish, tally, summary) if keep else self._guarded(self._drop)
        return path

    def _guarded(self, action: Callable[..., Any], *args: Any) -> Any:
        if self._pid != os.getpid():
            return None
        with self._lock:
            # Busy, with the lock in hand: a signal handler or a finalizer ran an op in mid-write.
            if self.failed or self._closed or self._busy:
                return None
            try:
                self._busy = True
                return action(*args)
            except Exception as error:
                self._fail(error)
                return None
            finally:
                self._busy = False

    def _fail(self, error: Exception) -> None:
        self.failed = True
        self._pending.clear()
        if self._last_op_file is not None:
            self._last_op_file.remove()
        why = getattr(error, "strerror", None) or str(error) or type(error).__name__
        with contextlib.suppress(Exception):
            self._on_error(one_line(f"cannot write the report in {self.folder}: {why}"))

    def _open(self) -> LastOpFile:
        if self._last_op_file is None:
            if self._top.is_file():
                raise connection.ReportError("that is a file, not a folder")
            if (rank := ranks.current()) is not None:
                self.folder = self._top / schema.RANK_FOLDER.format(rank)
            self.folder.mkdir(parents=True, exist_ok=True)
            with connection.writing(self._path, create=True) as db:
                self._run = writing.add_run(db, self._options, self._started)
                self._note_job(db)
            self._last_op_file = LastOpFile(self.folder, self._run)
        return self._last_op_file

    def _note_job(self, db: sqlite3.Connection) -> None:
        """The rank may become known only as the run goes, and so does the job's name."""
        place = ranks.place()
        if place is not None and (place, ranks.known.job) != self._job:
            self._job = (place, ranks.known.job)
            writing.set_job(db, self._run, *self._job, self._chosen_ranks)

    def _begin(self, call: int, op: str, module: str, step: int) -> None:
        self._last_op = (call, op, module, step)
        self._open().write(call, op, module, step)
        # Batches are timed from here alone, so that the stored op is never far behind the last one begun.
        if time.monotonic() >= self._due:
            self._write()
            self._due = time.monotonic() + _BATCH_SECONDS

    def _end(self, record: CallRecord) -> None:
        self._pending.append(record)
        self._statuses[record.status] += 1
        if len(self._pending) >= _BATCH_CALLS:
            self._write()

    def _write(self, mismatch: Mismatch | None = None) -> None:
        self._open()
        if mismatch is not None:
            self._levels[mismatch.level] += 1
        local = max(self._levels["local"], self._statuses["culprit"])
        drifted = max(self._levels["global"], self._statuses["drifted"])
        with connection.writing(self._path) as db:
            writing.update_run(
                db,
                self._run,
                self._started,
                verdict=findings.MISMATCH if local or drifted else findings.UNFINISHED,
                checked=sum(self._statuses[status] for status in findings.CHECKED_STATUSES),
                unchecked=self._statuses["unchecked"],
                local_failures=local,
                global_failures=drifted,
                last_op=self._last_op and to_json(self._last_op),
            )
            self._note_job(db)
            writing.add_calls(db, self._run, self._pending)
            if mismatch is not None:
                writing.add_mismatch(db, self._run, mismatch, self.folder)
        self._pending.clear()

    def _write_non_finite(self, found: NonFinite) -> None:
        self._write()
        with connection.writing(self._path) as db:
            writing.add_non_finite(db, self._run, found)

    def _finish(self, tally: Tally, summary: str) -> Path:
        self._closed = True
        last_op_file = self._open()
        with connection.writing(self._path) as db:
            writing.update_run(
                db,
                self._run,
                self._started,
                ended=time.time(),
                verdict=_verdict(tally),
                checked=tally.checked,
                unchecked=tally.unchecked.total(),
                local_failures=tally.totals["local"],
                global_failures=tally.totals["global"],
                last_op=self._last_op and to_json(self._last_op),
                summary=summary,
            )
            self._note_job(db)
            writing.add_calls(db, self._run, self._pending)
            writing.add_ending(db, self._run, tally, summary)
        self._pending.clear()
        last_op_file.remove()
        # A page per run: a later run cannot make it stale, and many runs cost no more each than one.
        return page.write(reading.load(self._path, run=self._run, trusted=True))

    def _drop(self) -> None:
        self._closed = True
        if self._last_op_file is not None:
            with connection.writing(self._path) as db:
                writing.update_run(db, self._run, self._started, ended=time.time())  # is it still ours?
                writing.remove_run(db, self._run)
            self._last_op_file.remove()


def _verdict(tally: Tally) -> str:
    if tally.totals.total():
        return findings.MISMATCH
    if tally.unchecked or tally.unmet_requirements:
        return findings.INCOMPLETE
    return findings.OK if tally.checked else findings.EMPTY
