"""Tries the hypotheses, the more specific first, and words the diagnosis."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

from compmode.diagnosis import arguments, patterns, places, rivals, steps
from compmode.diagnosis.evidence import Cause, Evidence, OutOfRuns
from compmode.diagnosis.places import Region
from compmode.judge.case import Finding

NO_PATTERN = "no pattern was found in the error"
_FEWEST_IN_A_PART = 8

Hypothesis = Callable[[], Iterator[Cause]]


def of_finding(finding: Finding) -> list[Cause]:
    """What the judge saw by itself."""
    return [Cause(finding.cause or finding.kind, finding.diagnosis)] if finding.diagnosis else []


def diagnose(evidence: Evidence) -> list[Cause]:
    """At most one explanation, then where the error is."""
    causes = of_finding(evidence.finding)
    if not bool(evidence.bad.any()) or evidence.finding.cause == "unwritten":
        return causes
    if evidence.finding.cause == "rule":  # the golden is only one of the right answers
        return [*causes, *filter(None, [_first(lambda: patterns.out_of_bits(evidence))])]
    found = places.region(evidence)
    explanation = next(filter(None, map(_first, _hypotheses(evidence, found))), None)
    where = places.location(evidence, found)
    if explanation is not None and found is not None and found.text in explanation.text:
        where = None
    # "There, ..." refers to the place, and so comes after it.
    ordered = (
        (where, explanation) if explanation and explanation.text.startswith("there") else (explanation, where)
    )
    return [*causes, *filter(None, ordered)]


def _first(hypothesis: Hypothesis) -> Cause | None:
    try:
        return next(hypothesis(), None)
    except (
        OutOfRuns,
        RuntimeError,
        TypeError,
    ):  # it could not be tested on tensors like these, so it is not stated
        return None


def _hypotheses(evidence: Evidence, found: Region | None) -> list[Hypothesis]:
    inner = functools.cache(lambda: steps.steps_of(evidence))

    def overflow() -> Iterator[Cause]:
        return steps.overflow(evidence, inner())

    def unwritten() -> Iterator[Cause]:
        return places.unwritten(evidence, found)

    # Zeros in whole tiles are plain to read. Elsewhere they may be what another fault leaves.
    in_tiles = found is not None and found.tile and " and " not in found.text
    part = found if found and found.is_block and int(evidence.bad.sum()) >= _FEWEST_IN_A_PART else None
    return [
        *([unwritten] if in_tiles else []),
        overflow,
        lambda: arguments.layout(evidence),
        lambda: steps.rival_steps(evidence, inner(), part, rivals.rivals_of),
        lambda: patterns.rearranged(evidence),
        unwritten,
        lambda: arguments.ignored(evidence, part),
        lambda: arguments.wrapped_tables(evidence),
        lambda: patterns.out_of_bits(evidence),
        lambda: steps.rival_steps(evidence, inner(), part, rivals.left_out),
        lambda: patterns.scale_or_offset(evidence, part),
        lambda: arguments.narrowed_integers(evidence),
        lambda: arguments.narrowed_floats(evidence),
        lambda: arguments.other_value(evidence),
        lambda: patterns.clipped(evidence),
        lambda: steps.narrow_step(evidence, inner()),
        lambda: steps.other_constant(evidence, inner()),
        lambda: patterns.permuted(evidence),
        lambda: patterns.one_sided(evidence),
        lambda: patterns.per_line(evidence),
        lambda: patterns.approximation(evidence) if steps.are_pointwise(inner()) else iter(()),
        lambda: places.conditions(evidence),
        lambda: iter(()) if found else steps.narrow_accumulator(evidence, inner()),
    ]
