"""Ends the runs of the idle workers that this process has terminated through `multiprocessing`.

A worker that was in the middle of an op, or that died in any other way, stays unfinished.
"""

from __future__ import annotations

import contextlib
import multiprocessing.util
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import wrapt

from compmode.reports import findings, summary
from compmode.reports.store import connection, journal, last_op, reading, schema, writing
from compmode.reports.tally import Tally


def watch(folder: Path, popen_fork: ModuleType) -> None:
    """Takes the module whose `Popen.terminate` serves every start method."""
    since = time.time()

    def terminate(original: Callable[..., None], popen: Any, args: Any, kwargs: Any) -> None:
        if popen.returncode is None:
            # With a negative priority it runs as this process exits, after the workers have been joined.
            multiprocessing.util.Finalize(None, _end_runs, (folder, popen.pid, since), exitpriority=-1)
        original(*args, **kwargs)

    wrapt.wrap_function_wrapper(popen_fork.Popen, "terminate", terminate)


def _end_runs(folder: Path, pid: int, since: float) -> None:
    # If anything fails here the run stays unfinished, which is the truth about its report.
    with contextlib.suppress(connection.ReportError, OSError, ValueError):
        for path, run in journal.of_process(folder, pid):
            _end_run(path, run, since)


def _end_run(path: Path, run: int, since: float) -> None:
    file, (records, was_idle) = path.with_name(schema.FILE_NAME), journal.read(path)
    (stored,) = reading.load(file, run=run, trusted=True).runs
    if stored.started < since:  # a process of an earlier command had the same id
        return
    if stored.ended is None:  # the signal may have come just after the worker ended its own run
        with connection.writing(file) as db:
            writing.add_calls(db, run, records)
        if was_idle:
            tally = _tally_of(reading.load(file, run=run, trusted=True))
            with connection.writing(file) as db:
                writing.end_run(db, run, stored.started, tally, summary.summarise(tally, ()))
    if was_idle:
        last_op.path(path.parent, run).unlink(missing_ok=True)
    path.unlink()


def _tally_of(found: findings.Findings) -> Tally:
    failures = (Counter({one.level: one.calls}) for one in (*found.culprits, *found.drifted))
    return Tally(
        checked=sum(site.calls for site in found.sites if site.status in findings.CHECKED_STATUSES),
        totals=sum(failures, Counter()),
        culprit_groups=Counter({(culprit.op, culprit.module): culprit.calls for culprit in found.culprits}),
        imprecise={(one.op, one.module, one.reason): one for one in found.imprecise},
        unchecked=Counter({(gap.op, gap.reason): gap.calls for gap in found.unchecked}),
    )
