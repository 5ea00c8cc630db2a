"""The results of a suite of cases: as JSON, as JUnit XML, and against a baseline."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from compmode.errors import ConfigError
from compmode.printing import one_line

_FORMAT = 1
# An honest refusal is better than a wrong answer or a crash.
_BADNESS = {"pass": 0, "right": 0, "imprecise": 0, "unsupported": 1, "unchecked": 1, "wrong": 2, "crashed": 2}


class Suite(NamedTuple):
    command: str
    title: str
    statuses: tuple[str, ...]


CONFORMANCE = Suite("onnx conformance", "ONNX conformance", ("pass", "wrong", "unsupported", "crashed"))
SWEEP = Suite("sweep", "Sweep", ("right", "imprecise", "wrong", "unsupported", "crashed", "unchecked"))


class Outcome(NamedTuple):
    case: str
    op: str
    status: str
    detail: str


def totals(suite: Suite, outcomes: Sequence[Outcome]) -> dict[str, int]:
    counts = Counter(outcome.status for outcome in outcomes)
    return {status: counts[status] for status in suite.statuses}


def by_op(suite: Suite, outcomes: Sequence[Outcome]) -> dict[str, dict[str, int]]:
    groups: dict[str, list[Outcome]] = {}
    for outcome in outcomes:
        groups.setdefault(outcome.op, []).append(outcome)
    return {op: totals(suite, group) for op, group in groups.items()}


def failures(outcomes: Sequence[Outcome], baseline: Mapping[str, str] | None) -> list[Outcome]:
    """The wrong and crashed cases; or with a baseline, those that are worse than it says."""
    if baseline is None:
        return [outcome for outcome in outcomes if outcome.status in ("wrong", "crashed")]
    return [o for o in outcomes if o.case in baseline and _BADNESS[o.status] > _BADNESS[baseline[o.case]]]


def passes(outcomes: Sequence[Outcome]) -> int:
    return sum(not _BADNESS[outcome.status] for outcome in outcomes)


def improvements(outcomes: Sequence[Outcome], baseline: Mapping[str, str]) -> list[Outcome]:
    return [o for o in outcomes if o.case in baseline and _BADNESS[o.status] < _BADNESS[baseline[o.case]]]


def as_json(
    suite: Suite, outcomes: Sequence[Outcome], about: Mapping[str, str], baseline: Mapping[str, str] | None
) -> str:
    document = {
        "format": _FORMAT,
        **about,
        "totals": totals(suite, outcomes),
        "regressions": None if baseline is None else [o.case for o in failures(outcomes, baseline)],
        "ops": by_op(suite, outcomes),
        "cases": {o.case: {"op": o.op, "status": o.status, "detail": o.detail} for o in outcomes},
    }
    return json.dumps(document, indent=1) + "\n"


def as_junit(
    kind: Suite, outcomes: Sequence[Outcome], subject: str, baseline: Mapping[str, str] | None
) -> str:
    """What does not pass, and yet does not fail the run, is skipped."""
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name=one_line(f"{kind.title} of {subject}"))
    failing, tags = set(failures(outcomes, baseline)), Counter[str]()
    for outcome in outcomes:
        case = ElementTree.SubElement(suite, "testcase", classname=outcome.op, name=outcome.case)
        if _BADNESS[outcome.status]:
            tag = (
                "skipped" if outcome not in failing else "error" if outcome.status == "crashed" else "failure"
            )
            ElementTree.SubElement(case, tag, message=one_line(f"{outcome.status}: {outcome.detail}"))
            tags[tag] += 1
    counts = {
        "tests": len(outcomes),
        "failures": tags["failure"],
        "errors": tags["error"],
        "skipped": tags["skipped"],
    }
    suite.attrib.update({name: str(number) for name, number in counts.items()})
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def read_baseline(suite: Suite, path: Path) -> dict[str, str]:
    """The status of each case, from the JSON of an earlier run."""
    try:
        # Given bytes, json also reads a byte order mark and UTF-16, as Windows' tools write them.
        data = path.read_bytes()
        document = json.loads(data.decode(json.detect_encoding(data), errors="replace"))
    except OSError as error:
        raise ConfigError(
            f"cannot read the baseline {path}: {error.strerror}. --json FILE writes one"
        ) from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"the baseline {path} is not valid JSON: {error}") from None
    if not isinstance(document, dict) or not isinstance(document.get("cases"), dict):
        raise ConfigError(f"the baseline {path} has no cases: it must come from `{suite.command} --json`")
    if document.get("format") not in (_FORMAT, str(_FORMAT)):
        raise ConfigError(
            f"the baseline {path} has format {document.get('format')!r}, and this version reads {_FORMAT}"
        )
    statuses = {}
    for case, entry in document["cases"].items():
        status = entry.get("status") if isinstance(entry, dict) else entry
        statuses[case.strip()] = str(status).strip().lower()
        if statuses[case.strip()] not in suite.statuses:
            valid = ", ".join(suite.statuses)
            raise ConfigError(f"in the baseline {path}, {case} has status {status!r}, not one of {valid}")
    return statuses
