"""What a run finds, as plain data. Reports are made from these alone."""

from __future__ import annotations

from dataclasses import dataclass, field
from traceback import StackSummary
from typing import NamedTuple


@dataclass(frozen=True)
class Stats:
    """How one output differs from its golden. Figures that do not apply are None."""

    output: str = ""  # the path to the tensor, such as "output[1]" or "argument 'out'"
    dtype: str = ""
    shape: tuple[int, ...] = ()
    bad_count: int = 0
    count: int = 0
    worst_index: tuple[int, ...] | None = None
    actual: complex | None = None
    golden: complex | None = None
    allowance: float | None = None
    max_abs: float | None = None
    rel_l2: float | None = None
    max_ulp: float | None = None
    pcc: float | None = None


@dataclass(frozen=True)
class HeatMap:
    """Where the error is: the output as rows along its last axis, pooled into at most 64 x 64 cells."""

    rows: int
    columns: int
    cells: tuple[
        tuple[float, ...], ...
    ]  # the largest error in each, over the golden's RMS; inf for a stray NaN


@dataclass(frozen=True)
class Mismatch:
    """One op call that failed at one level."""

    op: str
    level: str
    kind: str
    module: str
    step: int
    call: int  # the call's place among those that the run looked at, from 1
    downstream: bool
    detail: str  # which test failed, with its figures
    diagnosis: str
    stats: Stats
    stack: StackSummary = field(repr=False)
    forward_stack: StackSummary | None = field(default=None, repr=False)  # of a backward op

    causes: tuple[str, ...] = ()  # short names of what the diagnosis states
    reproducer: str = ""  # the path of its pytest file, if one was written
    heat_map: HeatMap | None = field(default=None, repr=False)
    rank: int | None = None  # in a distributed job

    def __str__(self) -> str:
        from compmode.reports.messages import describe  # that module needs this one

        return describe(self)


class Unchecked(NamedTuple):
    """Calls of one op that got no verdict, for one reason."""

    op: str
    reason: str
    count: int  # type: ignore[assignment]  # hides tuple.count, which nobody wants of a record


class CallRecord(NamedTuple):
    """One op call that the run looked at, as a report keeps it."""

    call: int
    op: str
    module: str
    step: int
    status: str  # "ok", "known", "culprit", "drifted" (a global failure), "unchecked" or "fallback"
    local_error: float | None = None  # the largest relative L2 error among its outputs; inf for a stray NaN
    drift: float | None = None  # the same against the shadows
    step_size: float | None = None  # one rounding step of its arithmetic, relative: the scale for both
    reason: str = ""  # why it is unchecked
