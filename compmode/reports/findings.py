"""What a report holds about some runs, as plain data. Every view is made from this."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from compmode.reports.messages import shown_path
from compmode.reports.store.last_op import LastOp
from compmode.reports.summary import count

OK, MISMATCH, INCOMPLETE, EMPTY, UNFINISHED = "ok", "mismatch", "incomplete", "nothing checked", "unfinished"
CHECKED_STATUSES = ("ok", "known", "culprit", "drifted")


def overall(verdicts: Iterable[str]) -> str:
    """A run that had nothing to check, such as a launcher's, does not spoil the others."""
    found = set(verdicts) - {EMPTY}
    if not found:
        return EMPTY
    if found == {OK}:
        return OK
    return next((verdict for verdict in (MISMATCH, UNFINISHED) if verdict in found), INCOMPLETE)


def place(op: str, module: str) -> str:
    return f"{op} in {module}" if module else op


@dataclass(frozen=True)
class StoredRun:
    id: int
    label: str
    host: str
    pid: int
    rank: int | None
    options: dict[str, str]
    versions: dict[str, str]
    started: float
    ended: float | None
    verdict: str
    calls: int
    checked: int
    unchecked: int
    local_failures: int
    global_failures: int
    last_op: LastOp | None  # of a run that did not end
    summary: str

    @property
    def name(self) -> str:
        facts = [self.label] if self.label else []
        facts += [] if self.rank is None else [f"rank {self.rank}"]
        return f"run {self.id}" + (f" ({', '.join(facts)})" if facts else "")

    @property
    def is_fine(self) -> bool:
        return self.verdict in (OK, EMPTY)

    @property
    def fate(self) -> str:
        """For a run that did not end."""
        last = self.last_op
        where = "It had begun no op"
        if last is not None:
            call = f"call {last.call}" if last.call else "left out by the options"
            where = f"Last op begun: {place(last.op, last.module)} ({call}, step {last.step})"
        return f"{self.name} did not finish: it crashed, was killed or is still going. {where}"


@dataclass(frozen=True)
class Failure:
    """The mismatches of one op in one module at one level."""

    op: str
    module: str
    level: str
    calls: int
    error: float | None  # the largest
    runs: list[int]
    first: dict[str, Any] | None  # a row of the mismatches table; None if it came past the cap

    @property
    def message(self) -> str:
        if self.first is None:
            return f"{place(self.op, self.module)} failed {self.level}ly in {count(self.calls, 'call')}"
        # The folder may have moved since the message was written.
        lines = [line for line in self.first["message"].split("\n") if not line.startswith("  reproduce: ")]
        if self.first["reproducer"]:
            lines.append(f"  reproduce: pytest {shown_path(self.first['reproducer'])}")
        return "\n".join(lines)


class Site(NamedTuple):
    id: int
    run: int
    op: str
    module: str
    status: str
    reason: str
    calls: int
    first_call: int
    local_error: float | None
    drift: float | None
    step_size: float | None


class Gap(NamedTuple):
    """Calls with no verdict."""

    op: str
    reason: str
    calls: int


@dataclass(frozen=True)
class Findings:
    path: Path
    invocation: int
    command: str
    runs: list[StoredRun]
    is_whole: bool  # all the runs of the invocation are here
    others_failed: bool  # of those that are not, one mismatched, left ops unchecked or has not ended
    sites: list[Site]
    culprits: list[Failure]
    drifted: list[Failure]
    unchecked: list[Gap]
    left_out: list[Gap]
    notes: list[str]

    @property
    def verdict(self) -> str:
        return overall(run.verdict for run in self.runs)

    @property
    def exit_status(self) -> int:
        return {OK: 0, MISMATCH: 1}.get(self.verdict, 2)

    @property
    def unfinished(self) -> list[StoredRun]:
        return [run for run in self.runs if run.ended is None]

    @property
    def totals(self) -> dict[str, int]:
        names = ("checked", "local_failures", "global_failures", "unchecked")
        return {name: sum(getattr(run, name) for run in self.runs) for name in names}

    @property
    def totals_text(self) -> str:
        checked, local, drifted, unchecked = self.totals.values()
        return (
            f"{count(checked, 'op call')} checked, {local:,} failed locally, {drifted:,} globally, "
            f"{unchecked:,} unchecked"
        )

    @property
    def left_out_by_reason(self) -> Counter[str]:
        reasons: Counter[str] = Counter()
        for gap in self.left_out:
            reasons[gap.reason] += gap.calls
        return reasons

    @property
    def scope(self) -> str:
        if self.is_whole:
            return f"invocation {self.invocation}, {count(len(self.runs), 'run')}"
        return f"{self.runs[0].name} of invocation {self.invocation}"

    @property
    def remarks(self) -> list[str]:
        """The notes, after what the reader must know to take the verdict rightly."""
        lines = []
        if self.others_failed:
            lines.append("another run of this invocation is not ok, or had not ended: see `compmode show`")
        if self.verdict == EMPTY:  # the summary's second line is the likely fix
            lines += [line.strip() for line in self.runs[-1].summary.splitlines()[1:2]]
        return lines + self.notes
