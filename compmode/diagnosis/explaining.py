"""Tries the hypotheses on a local failure, and words what may be said of those that hold."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from compmode.adapters.registry import tensors_in
from compmode.checks.local_level import Local
from compmode.checks.results import Result
from compmode.checks.runner import Goldens, Runner
from compmode.compat import processes
from compmode.core.formats import Format
from compmode.diagnosis import arguments, known_bugs, patterns, places, sub_ops
from compmode.diagnosis.evidence import Cause, Evidence, Input, OutOfTime
from compmode.diagnosis.places import Region
from compmode.judge import rounding
from compmode.judge.case import Arithmetic, Finding
from compmode.records import HeatMap

_NO_PATTERN = "no pattern was found in the error"
_FEWEST_IN_A_PART = 8
# These say in general words what a known bug in a sub-op says in particular ones.
_GENERAL = ("argument", "step missing")
# Worth a mention even beside a simple description, since they follow from what the call was given.
_HINTS = ("argument", "layout", "overflow")
_SYNONYMS = {"step missing": "argument", "index limit": "integers"}
Hypothesis = Callable[[], Iterator[Cause]]
# Runs tasks apart from the program until a deadline. It gives the results so far, with None for a crash.
Isolated = Callable[[Sequence[Callable[[], Any]], float], list[Any]]


@dataclass(frozen=True)
class Explanation:
    text: str
    causes: tuple[str, ...] = ()
    heat_map: HeatMap | None = None


def plainly(finding: Finding, otherwise: str = _NO_PATTERN) -> Explanation:
    causes = of_finding(finding)
    return _worded(causes, "" if causes else otherwise, None)


def explain(
    result: Result, finding: Finding, seconds: float, misread: Callable[[int], dict[str, torch.Tensor]] | None
) -> Explanation:
    """Only with `misread`, which reads the device, are the hypotheses tried that rerun the golden."""
    runner, local = result.runner, result.local
    assert local is not None
    deadline, goldens = time.monotonic() + seconds, local.goldens
    place = runner.place_of(finding.stats.output)
    if (
        goldens is None
        or place not in goldens.results
        or finding.cause in ("shape", "dtype", "view", "device", "alias")
    ):
        return plainly(finding)
    # The judge's pair has the golden that it held the output to, where a rule allows several.
    judged = (pair for pair in local.pairs if pair.label == finding.stats.output)
    pair = next(judged, None) or runner.pair(place, goldens.results[place], goldens.variant.exact)
    if not goldens.variant.gives_values or not pair.actual.numel():
        return plainly(finding)
    evidence = Evidence(
        pair,
        finding,
        [
            Input(x.label, given, x.format, misread(at) if misread else {})
            for at, (x, given) in enumerate(zip(runner.call.inputs, goldens.given, strict=True))
        ],
        _settings(runner, goldens),
        lambda inputs, settings: runner.run(goldens.variant, inputs, settings).results[place],
        functools.partial(_passes_at, local),
    )
    heat_map = places.heat_map(evidence)
    found = diagnose(evidence, deadline, processes.results if misread else None)
    remark = "" if found.causes else _NO_PATTERN
    if found.precision:
        remark = f'it would pass at precision="{found.precision}", if the device may use that'
    elif found.out_of_time:
        remark = f"the diagnosis ran out of time (diagnose={seconds:g})"
    return _worded(found.causes, remark, heat_map)


def _worded(causes: Sequence[Cause], remark: str, heat_map: HeatMap | None) -> Explanation:
    text = "; ".join(filter(None, [*(cause.text for cause in causes), remark]))
    return Explanation(text, tuple(cause.name for cause in causes), heat_map)


def _passes_at(local: Local, format: Format) -> bool:
    runner = local.golden_runner
    return runner is not None and rounding.passes_with(local.pairs, runner, Arithmetic(format))


def _settings(runner: Runner, goldens: Goldens) -> Mapping[str, Any]:
    args, kwargs = runner.call.arguments.filled(goldens.given)
    named = {**dict(zip(runner.call.arguments.names, args, strict=False)), **kwargs}
    return {name: value for name, value in named.items() if not tensors_in(value)}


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
    if not bool(evidence.bad.any()) or evidence.finding.cause in ("unwritten", "rule", "trait"):
        return Diagnosis(causes)
    found = places.region(evidence)
    where = places.location(evidence, found)
    part = found if found and found.is_block and evidence.bad_count >= _FEWEST_IN_A_PART else None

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
    inner = functools.cache(lambda: sub_ops.traced(evidence))
    partial = functools.partial
    # Each is lost as a whole if it crashes, so the settings, which are the likeliest to, stand alone.
    predicted: list[Hypothesis] = [
        lambda: sub_ops.known_bug(evidence, inner(), part, known_bugs.bugs_of),
        lambda: arguments.ignored_tensor(evidence, part),
        lambda: arguments.layout(evidence),
        lambda: arguments.narrowed_floats(evidence),
        lambda: arguments.narrowed_integers(evidence),
        lambda: arguments.wrapped_tables(evidence),
        *(partial(arguments.other_setting, evidence, part, name) for name in evidence.settings),
        lambda: sub_ops.overflow(evidence, inner()),
        lambda: sub_ops.known_bug(evidence, inner(), part, known_bugs.left_out),
        lambda: sub_ops.narrowed(evidence, inner()),
    ]
    fitted: list[Hypothesis] = [
        *(partial(arguments.fitted_setting, evidence, name) for name in evidence.settings),
        lambda: sub_ops.other_constant(evidence, inner()),
    ]
    # A number that is free to fit would only repeat a simple description, or a mechanism that needs none.
    hypotheses = predicted if is_simple else predicted + fitted
    tasks = [lambda h=hypothesis: list(_held(h)) for hypothesis in hypotheses]
    results = isolated([partial(arguments.rounding_format, evidence), *tasks], evidence.deadline)
    held = [[Cause(*cause) for cause in causes or ()] for causes in results[1:]]
    known, others, fits = (
        [cause for causes in group for cause in causes]
        for group in (held[:1], held[1 : len(predicted)], held[len(predicted) :])
    )
    others = [cause for cause in others if not (known and cause.name in _GENERAL)]
    # A setting is one of the constants too.
    fits = [cause for cause in fits if cause.name == "argument"] or fits
    return _only(known + others or fits), (results[0] if results else None) or ""


def _only(causes: Sequence[Cause]) -> Cause | None:
    """The first, if all say the same. Of two explanations that fit, nothing says which is true."""
    names = {_SYNONYMS.get(cause.name, cause.name) for cause in causes}
    subjects = {cause.subject for cause in causes if cause.subject}
    return causes[0] if len(names) == 1 and len(subjects) <= 1 else None
