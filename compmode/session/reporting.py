"""A run's link to its report folder. With no folder, it does nothing."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from compmode.config.options import Options
from compmode.records import CallRecord, Mismatch
from compmode.reports.tally import Tally
from compmode.repro.writing import Reproducers

if TYPE_CHECKING:
    from compmode.reports.recorder import Recorder


class Reporting:
    def __init__(self, options: Options, note: Callable[[str, str], None]) -> None:
        self._recorder: Recorder | None = None
        self._reproducers: Reproducers | None = None
        self._budget = options.report_budget
        if options.report is not None:
            from compmode.reports.recorder import Recorder  # most runs never need its libraries

            self._recorder = Recorder(
                options.report, _as_text(options), lambda text: note("report", text), options.ranks
            )

    @property
    def reproducers(self) -> Reproducers | None:
        if self._reproducers is None and self._recorder is not None:  # by now a rank has its own folder
            self._reproducers = Reproducers(self._recorder.folder / "repro", self._budget)
        return self._reproducers

    @reproducers.setter
    def reproducers(self, reproducers: Reproducers | None) -> None:
        self._reproducers = reproducers

    @property
    def is_on(self) -> bool:
        return self._recorder is not None and not self._recorder.failed

    def begin(self, call: int, op: str, module: str, step: int) -> None:
        if self._recorder is not None:
            self._recorder.begin(call, op, module, step)

    def end(self, record: CallRecord) -> None:
        if self._recorder is not None:
            self._recorder.end(record)

    def mismatch(self, mismatch: Mismatch) -> None:
        if self._recorder is not None:
            self._recorder.mismatch(mismatch)

    def close(self, tally: Tally, summary: str, keep: bool) -> Path | None:
        return None if self._recorder is None else self._recorder.close(tally, summary, keep)


def _as_text(options: Options) -> dict[str, str]:
    """The options that differ from their defaults."""
    names = (field.name for field in dataclasses.fields(options))
    return {
        name: _show(getattr(options, name))
        for name in names
        if getattr(options, name) != getattr(Options(), name)
    }


def _show(value: object) -> str:
    if isinstance(value, tuple):
        return ", ".join(
            "=".join(map(_show, item)) if isinstance(item, tuple) else _show(item) for item in value
        )
    if isinstance(value, range):
        return f"{value.start}:{value.stop}"
    return str(value if isinstance(value, Path) else getattr(value, "name", value))
