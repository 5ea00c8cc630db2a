"""Which ops got worse or better between two reports. An op is known by its name and its module."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from compmode.records import Imprecise
from compmode.reports import findings
from compmode.reports.findings import Findings, Site
from compmode.reports.tally import MISMATCH

# From best to worst. A status from a later version counts as unchecked.
_PASSES = ("ok", "imprecise")  # between them, only the size of the error decides
_SEVERITIES = {
    **dict.fromkeys(_PASSES, 0),
    "known": 1,
    "fallback": 2,
    "unchecked": 3,
    "drifted": 4,
    "culprit": 5,
}
_FACTOR = 2.0  # an error must change by this much to count
_NOISE = 0.5  # rounding steps: errors below this are all alike
_SMALLEST_STEP = 2.0**-53


class State(NamedTuple):
    """The worst of an op's calls."""

    status: str
    error: float | None
    step_size: float | None
    ranks: frozenset[int] = frozenset()  # those on which it has that status

    @property
    def severity(self) -> int:
        return _SEVERITIES.get(self.status, _SEVERITIES["unchecked"])


class Change(NamedTuple):
    op: str
    module: str
    before: State | None
    after: State | None


@dataclass
class Diff:
    before: Findings
    after: Findings
    worse: list[Change] = field(default_factory=list)
    better: list[Change] = field(default_factory=list)
    gone: list[Change] = field(default_factory=list)
    new: list[Change] = field(default_factory=list)
    became_imprecise: list[Imprecise] = field(default_factory=list)  # B's records
    no_longer_imprecise: list[Imprecise] = field(default_factory=list)  # A's
    same: int = 0
    shared: int = 0  # ops that got a verdict in both

    @property
    def newly_mismatches(self) -> bool:
        return self.after.verdict == MISMATCH != self.before.verdict

    @property
    def caveat(self) -> str:
        """Why finding no op worse would not be good news."""
        if self.newly_mismatches and not self.worse:
            return "B fails where A did not, through drift alone: see `compmode show`"
        if not self.shared:
            return "no op was checked in both, so nothing was compared"
        sides = (("A", self.before), ("B", self.after))
        cut = [letter for letter, found in sides if found.unfinished or found.lacks_a_run]
        if cut:
            return f"{' and '.join(cut)} did not finish, so the comparison is partial"
        lacks = [f"in {letter}, {missing.text}" for letter, found in sides for missing in found.missing]
        return f"the comparison is partial: {'; '.join(lacks)}" if lacks else ""

    @property
    def exit_status(self) -> int:
        return 1 if self.worse or self.newly_mismatches else 2 if self.caveat else 0


def compare(before: Findings, after: Findings) -> Diff:
    diff = Diff(before, after)
    old, new = _states(before), _states(after)
    for key in {**new, **old}:
        a, b = old.get(key), new.get(key)
        change = Change(*key, a, b)
        if b is None:
            diff.gone.append(change)
        elif a is None:
            (diff.worse if b.severity >= _SEVERITIES["unchecked"] else diff.new).append(change)
        else:
            diff.shared += {a.status, b.status} <= set(findings.CHECKED_STATUSES)
            direction = _direction(a, b)
            if direction > 0:
                diff.worse.append(change)
            elif direction < 0:
                diff.better.append(change)
            else:
                diff.same += 1
    diff.worse.sort(key=lambda change: -change.after.severity if change.after else 0)
    diff.became_imprecise = _imprecise_only_in(after, before, old)
    diff.no_longer_imprecise = _imprecise_only_in(before, after, new)
    return diff


def _imprecise_only_in(
    found: Findings, other: Findings, states: dict[tuple[str, str], State]
) -> list[Imprecise]:
    """Of the ops that were plainly right in the other report: one that failed there has not got precise."""
    right = {key for key, state in states.items() if state.status == "ok"}
    right -= {(one.op, one.module) for one in other.imprecise}
    return [one for one in found.imprecise if (one.op, one.module) in right]


def _direction(a: State, b: State) -> int:
    """Positive if it got worse."""
    if b.status == "unchecked" != a.status:
        return 1  # a culprit that is no longer checked is not mended
    if a.severity != b.severity:
        return b.severity - a.severity
    if a.status not in _PASSES and a.ranks and b.ranks - a.ranks:
        return 1  # it has reached another rank
    if a.error is None or b.error is None or a.error == b.error:
        return 0
    floor = _NOISE * min((s.step_size for s in (a, b) if s.step_size), default=_SMALLEST_STEP)
    ratio = max(b.error, floor) / max(a.error, floor)
    return (ratio >= _FACTOR) - (ratio <= 1 / _FACTOR)


def _states(found: Findings) -> dict[tuple[str, str], State]:
    on = {run.id: frozenset(() if run.rank is None else (run.rank,)) for run in found.runs}
    seen = [((site.op, site.module), _state(site)._replace(ranks=on[site.run])) for site in found.sites]
    # A run that died may hold a mismatch whose call was never written.
    seen += [
        ((failure.op, failure.module), State("culprit", failure.error, None, frozenset(failure.ranks)))
        for failure in found.culprits
    ]
    states: dict[tuple[str, str], State] = {}
    for key, state in seen:
        pair = (states.get(key, state), state)
        worst = max(pair, key=_badness)
        if worst.status == "ok" and any(one.status == "imprecise" for one in pair):
            worst = worst._replace(status="imprecise")
        alike = frozenset(rank for one in pair if one.status == worst.status for rank in one.ranks)
        states[key] = worst._replace(ranks=alike)
    return states


def _state(site: Site) -> State:
    if site.local_error is None:
        return State(site.status, site.drift, site.step_size)
    # An op that passed locally is not to blame for the drift that reached it.
    return State("ok" if site.status == "drifted" else site.status, site.local_error, site.step_size)


def _badness(state: State) -> tuple[int, float]:
    return state.severity, -math.inf if state.error is None else state.error
