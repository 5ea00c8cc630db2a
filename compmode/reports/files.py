"""Writes a view to a file."""

from __future__ import annotations

import contextlib
import uuid
from pathlib import Path

from compmode.reports.store.connection import ReportError


def write_whole(path: Path, text: str) -> None:
    """All or nothing, so that a full disk leaves no half of a page."""
    partial = path.parent / f".{uuid.uuid4().hex}.partial"
    try:
        if path.is_symlink() or (path.exists() and not path.is_file()):  # such as /dev/stdout
            path.write_text(text, encoding="utf-8")
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise ReportError(f"cannot write {path}: {error.strerror}") from None
