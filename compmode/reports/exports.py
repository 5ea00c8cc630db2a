"""A report for other programs: JSON and JUnit XML."""

from __future__ import annotations

import contextlib
import uuid
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from compmode import printing
from compmode.core import ranks
from compmode.records import Imprecise
from compmode.reports import findings
from compmode.reports.findings import Failure, Findings, Gap, StoredRun
from compmode.reports.store.connection import ReportError
from compmode.reports.summary import count, imprecise_lines
from compmode.reports.tally import INCOMPLETE, MISMATCH, OK

_JSON_FORMAT = 1
_OUTPUT = "system-out"  # of a JUnit case, which it leaves a pass


def as_json(found: Findings) -> str:
    document = {
        "format": _JSON_FORMAT,
        "verdict": found.verdict,
        "ok": found.verdict == OK,
        "invocation": found.invocation,
        "command": found.command,
        "totals": found.totals,
        "culprits": [_failure(failure) for failure in found.culprits],
        "global_failures": [_failure(failure) for failure in found.drifted],
        "imprecise": [_with_ranks(one, found.ranks_of(one)) for one in found.imprecise],
        "non_finite": found.non_finite,
        "unchecked": [_with_ranks(gap, found.ranks_of(gap)) for gap in found.unchecked],
        "left_out": [gap._asdict() for gap in found.left_out],
        "missing_ranks": [missing._asdict() for missing in found.missing],
        "notes": found.remarks,
        "runs": [_run(run) for run in found.runs],
    }
    return printing.to_json(document, indent=2) + "\n"


def _failure(failure: Failure) -> dict[str, Any]:
    first = failure.first and {name: value for name, value in failure.first.items() if name != "heat_map"}
    return {**vars(failure), "first": first}


def _run(run: StoredRun) -> dict[str, Any]:
    shown = {name: value for name, value in vars(run).items() if name not in ("job", "chosen_ranks")}
    return {**shown, "last_op": run.last_op and run.last_op._asdict()}


def _with_ranks(calls: Gap | Imprecise, where: list[int]) -> dict[str, Any]:
    return {**calls._asdict(), "ranks": where} if where else calls._asdict()


def as_junit(found: Findings) -> str:
    """A test case for each op and module. Whatever keeps the verdict from ok is a failure or an error."""
    cases = _Cases()
    for site in found.sites:
        if site.status in findings.CHECKED_STATUSES:
            cases.add(site.op, site.module)
    for failure in found.culprits:
        cases.add(failure.op, failure.module, "failure", _everywhere(failure))
    for failure in found.drifted:
        if not found.culprits or (failure.first and not failure.first["downstream"]):
            cases.add(failure.op, failure.module, "failure", _everywhere(failure))
    for one in found.imprecise:
        cases.add(one.op, one.module, _OUTPUT, *imprecise_lines([one]))
    for gap in found.unchecked:
        calls = count(gap.calls, "call") + (found.where(gap) and f" on {found.where(gap)}")
        text = f"{gap.op} was not checked in {calls}: {gap.reason}"
        cases.add(gap.op, "(unchecked)", "error", text)
    for gap in found.left_out:
        cases.add(gap.op, "(left out)", "skipped", f"{count(gap.calls, 'call')} {gap.reason}")
    for run in found.runs:
        if run.is_unfinished or run.verdict == INCOMPLETE:
            cases.add(run.name, "(runs)", "error", run.summary or run.fate)
    for missing in found.missing:
        cases.add(ranks.named(missing.ranks), "(runs)", "error", missing.text)
    if found.exit_status and not cases.number("failure") + cases.number("error"):
        outcome = "failure" if found.verdict == MISMATCH else "error"
        cases.add("verdict", "(runs)", outcome, "\n".join([found.verdict, *found.remarks]))
    return cases.text()


def _everywhere(failure: Failure) -> str:
    return failure.message + (f"\n  it failed on {failure.where}" if failure.ranks[1:] else "")


class _Cases:
    def __init__(self) -> None:
        self._suite = ElementTree.Element("testsuite", name="compmode")
        self._by_name: dict[tuple[str, str], ElementTree.Element] = {}

    def add(self, op: str, module: str, outcome: str = "", text: str = "") -> None:
        if (op, module) not in self._by_name:
            names = {"classname": printing.one_line(module or "compmode"), "name": printing.one_line(op)}
            self._by_name[op, module] = ElementTree.SubElement(self._suite, "testcase", names)
        if outcome:
            case, text = self._by_name[op, module], printing.printable(text)
            # Readers take one outcome for each case.
            if (
                said := next((e for e in case if (e.tag == _OUTPUT) == (outcome == _OUTPUT)), None)
            ) is not None:
                said.text = f"{said.text}\n{text}"
            elif outcome == _OUTPUT:
                ElementTree.SubElement(case, outcome).text = text
            else:
                ElementTree.SubElement(case, outcome, message=text.partition("\n")[0]).text = text

    def number(self, outcome: str) -> int:
        return len(self._suite.findall(f"testcase/{outcome}"))

    def text(self) -> str:
        self._suite.set("tests", str(len(self._by_name)))
        for attribute, outcome in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
            self._suite.set(attribute, str(self.number(outcome)))
        root = ElementTree.Element("testsuites")
        root.append(self._suite)
        ElementTree.indent(root)
        # ASCII, with character references, is right whatever encoding the output has.
        return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root).decode()}\n'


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
