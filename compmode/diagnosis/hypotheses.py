"""Tries the hypotheses, and decides what may be said of those that hold."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from compmode.diagnosis import arguments, patterns, places, rivals, steps
from compmode.diagnosis.evidence import Cause, Evidence, OutOfTime
from compmode.diagnosis.places import Region
from compmode.judge.case import Finding

_FEWEST_IN_A_PART = 8
# These say in general words what a known mistake in a step says in particular ones.
_GENERAL = ("argument", "step missing")
# Worth a mention even beside a simple description, since they follow from what the call was given.
_HINTS = ("argument", "layout", "overflow")
_SYNONYMS = {"step missing": "argument", "index limit": "integers"}

Hypothesis = Callable[[], Iterator[Cause]]
# Runs tasks apart from the program until a deadline. It gives the results so far, with None for a crash.
Isolated = Callable[[Sequence[Callable[[], Any]], float], list[Any]]


class Diagnosis(NamedTuple):
    causes: list[Cause]  # at most one explanation, and where the error is
    precision: str = ""  # the format whose rounding the error is, if the call would pass at it
    out_of_time: bool = False


def of_finding(finding: Finding) -> list[Cause]:
    """What the judge saw by itself."""
    return [Cause(finding.cause or finding.kind, finding.diagnosis)] if finding.diagnosis else []


def diagnose(evidence: Evidence, deadline: float, isolated: Isolated | None) -> Diagnosis:
    """Without `isolated`, the golden is never run."""
    causes = of_finding(evidence.finding)
    # Where a rule is broken, the golden is only one of the right answers.
    if not bool(evidence.bad.any()) or evidence.finding.cause in ("unwritten", "rule"):
        return Diagnosis(causes)
    found = places.region(evidence)
    where = places.location(evidence, found)
    part = found if found and found.is_block and int(evidence.bad.sum()) >= _FEWEST_IN_A_PART else None

    in_a_block = found is None or found.is_block
    is_placed = where is not None and in_a_block

    # Half of the time is kept for the mechanisms.
    evidence.deadline = (time.monotonic() + deadline) / 2 if isolated else deadline
    simple = _first(
        evidence,
        lambda: places.uncomputed(evidence, found) if in_a_block else iter(()),
        lambda: patterns.rearranged(evidence),
        lambda: patterns.scale_or_offset(evidence, part),
    )
    loose = simple or _first(
        evidence,
        lambda: places.uncomputed(evidence, found),
        lambda: patterns.clipped(evidence),
        lambda: patterns.permuted(evidence),
        lambda: patterns.per_line(evidence),
        lambda: iter(()) if is_placed else places.conditions(evidence),
        lambda: patterns.one_sided(evidence),
        lambda: iter(()) if is_placed else patterns.follows_input(evidence),
    )
    evidence.deadline = deadline
    mechanism, precision = _by_reruns(evidence, part, bool(simple), isolated) if isolated else (None, "")

    explanation = mechanism or loose
    if simple:  # many mistakes give so simple an error, so none is named as its cause
        explanation = simple
        if mechanism and mechanism.name in _HINTS:
            explanation = Cause(simple.name, f"{simple.text}, which is also the result if {mechanism.text}")
    # A narrower precision would hide any other error too.
    named = {cause.name for cause in (explanation, where) if cause}
    is_rounding = "precision" in named or named <= {"follows input"}
    if explanation and found and found.text in explanation.text:
        where = None
    causes += filter(None, (explanation, where))
    return Diagnosis(causes, precision if is_rounding else "", time.monotonic() >= deadline)


def _held(hypothesis: Hypothesis) -> Iterator[Cause]:
    with contextlib.suppress(OutOfTime, RuntimeError, TypeError):  # torch lacks an op for tensors like these
        yield from hypothesis()


def _first(evidence: Evidence, *hypotheses: Hypothesis) -> Cause | None:
    in_time = (hypothesis for hypothesis in hypotheses if time.monotonic() < evidence.deadline)
    return next((cause for hypothesis in in_time for cause in _held(hypothesis)), None)


def _by_reruns(
    evidence: Evidence, part: Region | None, is_simple: bool, isolated: Isolated
) -> tuple[Cause | None, str]:
    """The one mechanism that holds, if just one does, and the precision to advise."""
    inner = functools.cache(lambda: steps.steps_of(evidence))
    partial = functools.partial
    # Each is lost as a whole if it crashes, so the settings, which are the likeliest to, stand alone.
    predicted: list[Hypothesis] = [
        lambda: steps.rival_steps(evidence, inner(), part, rivals.rivals_of),
        lambda: arguments.ignored_tensor(evidence, part),
        lambda: arguments.layout(evidence),
        lambda: arguments.narrowed_floats(evidence),
        lambda: arguments.narrowed_integers(evidence),
        lambda: arguments.wrapped_tables(evidence),
        *(partial(arguments.other_setting, evidence, part, name) for name in evidence.settings),
        lambda: steps.overflow(evidence, inner()),
        lambda: steps.rival_steps(evidence, inner(), part, rivals.left_out),
        lambda: steps.narrow_step(evidence, inner()),
    ]
    fitted: list[Hypothesis] = [
        *(partial(arguments.fitted_setting, evidence, name) for name in evidence.settings),
        lambda: steps.other_constant(evidence, inner()),
    ]
    # A number that is free to fit would only repeat a simple description, or a mechanism that needs none.
    hypotheses = predicted if is_simple else predicted + fitted
    tasks = [lambda h=hypothesis: list(_held(h)) for hypothesis in hypotheses]
    results = isolated([partial(arguments.rounding_format, evidence), *tasks], evidence.deadline)
    held = [[Cause(*cause) for cause in causes or ()] for causes in results[1:]]
    rival, others, fits = (
        [cause for causes in group for cause in causes]
        for group in (held[:1], held[1 : len(predicted)], held[len(predicted) :])
    )
    others = [cause for cause in others if not (rival and cause.name in _GENERAL)]
    # A setting is one of the constants too.
    fits = [cause for cause in fits if cause.name == "argument"] or fits
    return _only(rival + others or fits), (results[0] if results else None) or ""


def _only(causes: Sequence[Cause]) -> Cause | None:
    """The first, if all say the same. Of two explanations that fit, nothing says which is true."""
    names = {_SYNONYMS.get(cause.name, cause.name) for cause in causes}
    subjects = {cause.subject for cause in causes if cause.subject}
    return causes[0] if len(names) == 1 and len(subjects) <= 1 else None
