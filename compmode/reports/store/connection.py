"""Opens the report file for one transaction at a time, and refuses what is not a sound report.

No connection outlives its transaction, and a fork waits for that to end, so a child never inherits one.
The file uses a rollback journal: unlike a write-ahead log, that works on network and read-only folders.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import sqlite3
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from compmode.errors import CompmodeError
from compmode.printing import first_line
from compmode.reports.store import schema

_PATIENCE = 60.0  # seconds to wait for another process's transaction
_MOST_BYTES_TO_VERIFY = 64_000_000  # in a larger file, damage shows only when it is read

_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire,
        after_in_parent=_lock.release,
        after_in_child=_lock._at_fork_reinit,  # type: ignore[attr-defined]
    )


class ReportError(CompmodeError):
    """A report cannot be read or written."""


@contextlib.contextmanager
def writing(path: Path, create: bool = False) -> Iterator[sqlite3.Connection]:
    """One transaction, committed if the block ends well."""
    with _lock, _explained(path), contextlib.closing(_connect(path, "rwc" if create else "rw")) as db:
        db.execute("PRAGMA synchronous = NORMAL")  # a bad driver can take the whole machine down
        db.execute("BEGIN IMMEDIATE")
        if create and not path.stat().st_size:
            db.execute(f"PRAGMA application_id = {schema.APPLICATION_ID}")
            db.execute(f"PRAGMA user_version = {schema.FORMAT}")
            for statement in schema.TABLES:
                db.execute(statement)
        else:
            _require_report(db, path, path)
        yield db
        db.execute("COMMIT")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection]:
    """A steady view of the file. Nothing in its folder is written."""
    with _lock, _explained(path), contextlib.ExitStack() as stack:
        opened, journal = path, Path(f"{path}-journal")
        db = stack.enter_context(contextlib.closing(_connect(path, "ro")))
        try:
            _begin_reading(db)
        except sqlite3.OperationalError as error:
            if "locked" in str(error) or not journal.exists():
                raise
            # The writer died in mid-transaction. Undoing that is a write, so it is done to a copy.
            opened = Path(stack.enter_context(tempfile.TemporaryDirectory()), schema.FILE_NAME)
            shutil.copyfile(journal, f"{opened}-journal")
            shutil.copyfile(path, opened)
            db = stack.enter_context(contextlib.closing(_connect(opened, "rw")))
            _begin_reading(db)
        _require_report(db, path, opened)
        yield db


@contextlib.contextmanager
def blaming(*paths: Path) -> Iterator[None]:
    """Around code that reads reports, or shows what it read.

    SQLite keeps no checksums, so damage can put any value anywhere, and show as any exception.
    """
    try:
        yield
    except (CompmodeError, OSError, MemoryError):
        raise
    except Exception as error:
        files = " or ".join(map(str, dict.fromkeys(paths)))
        raise ReportError(f"{files} is damaged: a value in it makes no sense ({first_line(error)})") from None


def verify(db: sqlite3.Connection) -> None:
    """Looks at every page, and compares each index with its table, if that is quick."""
    if _size(db) <= _MOST_BYTES_TO_VERIFY and _pragma(db, "integrity_check(1)") != "ok":
        raise sqlite3.DatabaseError("database disk image is malformed")


def has_table(db: sqlite3.Connection, name: str) -> bool:
    return db.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (name,)).fetchone() is not None


def _connect(path: Path, mode: str) -> sqlite3.Connection:
    uri = f"{path.absolute().as_uri()}?mode={mode}"
    db = sqlite3.connect(uri, uri=True, timeout=_PATIENCE, isolation_level=None)
    db.row_factory = sqlite3.Row
    return db


def _begin_reading(db: sqlite3.Connection) -> None:
    db.execute("PRAGMA trusted_schema = OFF")
    db.execute("BEGIN")
    db.execute("SELECT count(*) FROM sqlite_master").fetchone()


def _pragma(db: sqlite3.Connection, name: str) -> object:
    return db.execute(f"PRAGMA {name}").fetchone()[0]


def _size(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA page_count").fetchone()[0] * db.execute("PRAGMA page_size").fetchone()[0])


def _require_report(db: sqlite3.Connection, path: Path, opened: Path) -> None:
    size = opened.stat().st_size
    if not size:
        raise ReportError(f"{path} is empty: it was truncated, or its run died as it began")
    if _pragma(db, "application_id") != schema.APPLICATION_ID:
        raise ReportError(f"{path} is not a compmode report")
    found = _pragma(db, "user_version")
    if found != schema.FORMAT:
        raise ReportError(
            f"{path} is in format {found}, and this compmode knows only format {schema.FORMAT}: "
            "upgrade to a newer compmode"
        )
    if size < _size(db):  # SQLite takes a partial last page for a whole one
        raise ReportError(f"{path} is truncated or damaged")


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    with blaming(path):
        try:
            yield
        except sqlite3.Error as error:
            if "not a database" in str(error):
                raise ReportError(f"{path} is not a compmode report, or its start is damaged") from None
            if "malformed" in str(error) or "no such" in str(error):
                raise ReportError(f"{path} is truncated or damaged") from None
            hint = " (is the disk full?)" if "I/O" in str(error) else ""
            raise ReportError(f"{path}: {error}{hint}") from None
        except OSError as error:
            raise ReportError(f"{path}: {error.strerror or error}") from None
