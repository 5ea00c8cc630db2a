"""Makes reports from records, with no engine and no torch, so that new processes start quickly."""

import os
import traceback
from unittest import mock

from compmode.core import ranks
from compmode.records import CallRecord, HeatMap, Imprecise, Mismatch, Stats
from compmode.reports import invocation
from compmode.reports.recorder import Recorder
from compmode.reports.summary import summarise
from compmode.reports.tally import Tally

HOSTILE = "</script><img src=x onerror=alert(1)>[/bold][red]{{7*7}}&amp;\x1b[2J\x00\udc80é"
HOSTILE_SHOWN = "</script><img src=x onerror=alert(1)>[/bold][red]{{7*7}}&amp;\\x1b[2J\\x00\\udc80é"


def mismatch(call, op, module="", level="local", source="y = layer(x)", **fields):
    stats = Stats("output", "float32", (2, 2), 2, 4, (0, 1), float("nan"), 1 + 2j, 0.01, float("inf"), 0.5)
    defaults = {
        "kind": "value",
        "step": 0,
        "rank": ranks.current(),
        "downstream": False,
        "detail": "2 of 4 values beyond rounding",
        "diagnosis": "column 1 is wrong",
        "stats": stats,
        "stack": traceback.StackSummary.from_list([("/project/model.py", 88, "forward", source)]),
        "heat_map": HeatMap(2, 2, ((0.0, 3.0), (0.0, float("inf")))),
    }
    return Mismatch(op=op, level=level, module=module, call=call, **{**defaults, **fields})


class Writer:
    """Drives a recorder as a run does."""

    def __init__(self, folder, chosen=()):
        self.errors = []
        self.recorder = Recorder(folder, {"devices": "sim"}, self.errors.append, chosen)
        self.tally = Tally()
        self.calls = 0

    def op(self, op="aten.mm", module="", status="ok", error=1e-3, reason="no golden", **fields):
        self.calls += 1
        self.recorder.begin(self.calls, op, module, 0)
        if status in ("culprit", "drifted"):
            found = mismatch(self.calls, op, module, "local" if status == "culprit" else "global", **fields)
            self.tally.add_mismatch(found)
            self.recorder.mismatch(found)
        if status == "unchecked":
            self.tally.add_unchecked(op, reason)
            self.recorder.end(CallRecord(self.calls, op, module, 0, status, reason=reason))
        else:
            self.tally.checked += 1
            why = reason if status == "imprecise" else ""
            if why:
                self.tally.add_imprecise(Imprecise(op, module, 1, why, error))
            self.recorder.end(CallRecord(self.calls, op, module, 0, status, error, error, 4e-3, why))
        return self

    def close(self, keep=True):
        return self.recorder.close(self.tally, summarise(self.tally, []), keep)


def new_invocation():
    return mock.patch.dict(os.environ, invocation.new(["python", "model.py"])[1])


def report(folder, *runs):
    """A new invocation. Each run is a list of the arguments of `Writer.op`."""
    with new_invocation():
        for ops in runs:
            writer = Writer(folder)
            for op in ops:
                writer.op(*op)
            page = writer.close()
            assert not writer.errors
    return page


def on_rank(rank, size):
    return mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE=str(size))


def job(folder, *runs, chosen=()):
    """As `report`, with each run on a rank of its own. None stands for a rank that wrote nothing."""
    with new_invocation():
        for rank, ops in enumerate(runs):
            if ops is not None:
                with on_rank(rank, len(runs)):
                    writer = Writer(folder, chosen)
                    for op in ops:
                        writer.op(*op)
                    writer.close()
                    assert not writer.errors
