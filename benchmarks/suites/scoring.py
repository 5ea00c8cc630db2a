"""Turns the stored rows of a suite into counts, and into the details of each test that went wrong."""

import json
from collections import Counter
from pathlib import Path
from typing import NamedTuple

JOB = "SUITES_JOB"
COLUMNS = ("tests", "too slow", "harm", "any mode", "unstable", "alarms", "unchecked", "calls", "seconds")
LEGEND = """\
tests      pass plainly within {slow} s of CPU time, and were then run in a run
too slow   were left out for taking longer plainly, whatever they do in a run
harm       fail, crash, hang or record other results in a run
any mode   do so in just the same way under a dispatch mode that does nothing, and are not counted as harm
unstable   do so, but did not repeat their plain result either, and are not counted as harm
alarms     had a mismatch
unchecked  had a call with no verdict
calls      op calls that got a verdict
seconds    CPU time of the tests in a run"""


class Job(NamedTuple):
    """What the plugin is to do with one suite."""

    plain_file: str
    checked_file: str
    engine: str
    slow: float
    limit: float
    every: int
    again: bool
    plain_only: bool


def load(path):
    return json.loads(Path(path).read_text()) if Path(path).exists() else {}


def is_eligible(plain, slow):
    return plain["status"] == "passed" and plain["seconds"] <= slow


def ending(row):
    return row["status"], row.get("error"), row.get("recorded")


def went_wrong(plain, checked, alarms=True):
    return ending(checked) != ending(plain) or bool(alarms and checked.get("alarms"))


def kinds(plain, checked):
    """The columns that a test counts in."""
    if went_wrong(plain, checked, alarms=False):
        if ending(checked["plain"]) != ending(plain):
            yield "unstable"
        else:
            yield "any mode" if ending(checked["passive"]) == ending(checked) else "harm"
    yield from (kind for kind in ("alarms", "unchecked") if checked.get(kind))


def counts(plain, checked, slow):
    total = Counter(kind for name, row in checked.items() for kind in kinds(plain[name], row))
    total["tests"] = len(checked)
    total["too slow"] = sum(
        row["status"] == "hung" or (row["status"] == "passed" and row["seconds"] > slow)
        for row in plain.values()
    )
    total["calls"] = sum(row.get("checked", 0) for row in checked.values())
    total["seconds"] = round(sum(row["seconds"] for row in checked.values()))
    return total


def unchecked(checked):
    """The number of tests for each op and reason."""
    return Counter((op, reason) for row in checked.values() for op, reason, _ in row.get("unchecked", ()))


def details(plain, checked):
    for name, row in checked.items():
        if not went_wrong(plain[name], row):
            continue
        yield f"=== {name} [{', '.join(kinds(plain[name], row))}]"
        if row["status"] != "passed":
            yield f"{row['status']}: {row.get('error', '')}\n{row.get('text', '')}"
        else:
            for key, value in plain[name]["recorded"].items():
                if value != (other := row["recorded"].get(key)):
                    yield f"{key}, plainly:  {value[:600]}\n{key}, in a run: {str(other)[:600]}"
        if "passive" in row and "harm" in kinds(plain[name], row) and went_wrong(plain[name], row["passive"]):
            yield f"A passive mode changes it too, but differently: {row['passive'].get('error', 'results')}"
        yield from (text for _, text in row.get("alarms", ()))
