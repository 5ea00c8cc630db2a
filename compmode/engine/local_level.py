"""The local verdict: the device's outputs against the golden of the device's own inputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from compmode import formats, tensors
from compmode.adapters import registry
from compmode.engine import mirror
from compmode.engine.evaluation import Evaluation, Goldens, GoldenThrew
from compmode.engine.outputs import WrongStructure
from compmode.engine.values import Value
from compmode.judge import chosen, metrics, rounding, structure
from compmode.judge.case import Arithmetic, Experiment, Finding, NoVerdict, Pair, Verdict
from compmode.judge.checkers import Checker
from compmode.judge.difference import Difference
from compmode.records import Stats
from compmode.rules.rule import Violation


@dataclass(frozen=True)
class Local:
    verdict: Verdict
    goldens: Goldens | None = None
    followed: frozenset[int] = field(default_factory=frozenset)  # outputs where a rule took the device's word
    pairs: Sequence[Pair] = ()
    experiment: Experiment | None = None
    by_chosen_checker: bool = False


def judge(evaluation: Evaluation, checker: Checker | None, module: str) -> Local:
    """The first reading by which the call is right, or else the most telling failure."""
    failures: list[Local] = []
    reasons: list[NoVerdict] = []
    for reading in evaluation.call.readings:
        if reading.last_resort and (failures or not all(isinstance(r, GoldenThrew) for r in reasons)):
            continue
        try:
            goldens = evaluation.local(reading)
            if not reading.settle and any(_same(goldens, failure.goldens) for failure in failures):
                continue
            local = _judge_reading(evaluation, goldens, checker, module)
        except WrongStructure as error:
            local = Local(
                Verdict(
                    Finding("structure", "its outputs are not the golden's", Stats(), str(error), "shape")
                )
            )
        except NoVerdict as reason:
            reasons.append(reason)
            continue
        if local.verdict.finding is None:
            return local
        failures.append(local)
    if not failures:
        raise reasons[0]
    return min(failures, key=lambda local: _count_bad(local.verdict.finding))


def _count_bad(finding: Finding | None) -> float:
    return finding.stats.bad_count if finding and finding.stats.worst_index is not None else float("inf")


def _same(first: Goldens, second: Goldens | None) -> bool:
    """Whether judging `first` would only repeat the verdict on `second`."""
    if second is None or first.results.keys() != second.results.keys():
        return False
    return first.reading.exact >= second.reading.exact and all(
        result.shape == second.results[place].shape
        and tensors.same_bits(result.to(second.results[place].dtype), second.results[place])
        for place, result in first.results.items()
    )


def _judge_reading(evaluation: Evaluation, goldens: Goldens, checker: Checker | None, module: str) -> Local:
    if not goldens.results and not goldens.repacked:
        raise NoVerdict("it has no output that can be compared")
    finding = check_structure(evaluation, goldens)
    if finding is not None:
        return Local(Verdict(finding), goldens)
    try:
        settled = _settle(evaluation, goldens)
    except Violation as violation:
        value = evaluation.values[violation.output]
        broken = structure.wrong(
            value.label, value.host, "it breaks a rule of this op", str(violation), "rule"
        )
        return Local(Verdict(dataclasses.replace(broken, kind="value")), goldens)

    exact = goldens.reading.exact
    pairs = [
        evaluation.pair(place, settled.get(place, golden), exact) for place, golden in goldens.results.items()
    ]
    if checker is not None:
        finding = chosen.judge(pairs, checker, evaluation.call.name, module, "local")
        return Local(Verdict(finding), goldens, frozenset(settled), by_chosen_checker=True)
    experiment = evaluation.experiment(goldens, settled)
    return Local(rounding.judge(pairs, experiment), goldens, frozenset(settled), pairs, experiment)


def check_structure(evaluation: Evaluation, goldens: Goldens) -> Finding | None:
    for place, golden in goldens.results.items():
        finding = structure.check_form(evaluation.pair(place, golden))
        if finding is not None:
            return finding
    check_dtypes = evaluation.call.check_dtypes
    if check_dtypes is None:
        return None
    args, kwargs = evaluation.inputs.arguments([operand.value.host for operand in evaluation.inputs.operands])
    tensors_only = [o.value.host if o.value and o.value.adapter else None for o in evaluation.outputs]
    wrong = check_dtypes(args, kwargs, tensors_only, _in_order(evaluation, goldens))
    if wrong is None:
        return None
    value = evaluation.values[wrong[0]]
    return structure.wrong_dtype(value.label, value.host, *wrong[1:])


def _in_order(evaluation: Evaluation, goldens: Goldens) -> list[torch.Tensor | None]:
    return [goldens.results.get(place) for place in range(len(evaluation.outputs))]


def _settle(evaluation: Evaluation, goldens: Goldens) -> dict[int, torch.Tensor]:
    if goldens.reading.settle is None:
        return {}
    args, kwargs = evaluation.inputs.arguments(goldens.given)
    return goldens.reading.settle(args, kwargs, evaluation.context.actual, _in_order(evaluation, goldens))


def damaged_input(evaluation: Evaluation) -> Finding | None:
    """An argument that the op changed though it may not."""
    freed = {op.value.region.key for op in evaluation.inputs.operands if op.value.region and op.consumed}
    for operand in evaluation.inputs.untouchable():
        value = operand.value
        assert value.adapter is not None
        if value.region is not None and value.region.key in freed:
            continue
        try:
            now = registry.read(value.adapter, value.device)
        except Exception as error:
            raise NoVerdict(
                f"{value.label} cannot be read after the call: if the op frees it, say so with consumes="
            ) from error
        if not tensors.same_bits(now, value.host):
            now = _outside_writes(evaluation, value, now)
        if not tensors.same_bits(now, value.host):
            advice = "" if evaluation.call.dispatched else "; if it is meant to, say so with mutates="
            return changed(value, now, value.host, f"the op wrote to an input{advice}")
    return None


def _outside_writes(evaluation: Evaluation, value: Value, now: torch.Tensor) -> torch.Tensor:
    """The input's values now, but as they were wherever it overlaps a tensor that the op may write."""
    region = value.region
    others = [op.value for op in evaluation.inputs.operands if op.written and op.value.region]
    shared = [other for other in others if region and other.region and other.region.key == region.key]
    if region is None or not shared or now.shape != value.host.shape:
        return now
    if any(other.host.dtype != now.dtype for other in shared):
        return value.host
    written = mirror.overlap(region, [other.region for other in shared if other.region])
    return torch.where(written, value.host, now)


def changed(value: Value, now: torch.Tensor, expected: torch.Tensor, diagnosis: str) -> Finding:
    """The finding on a tensor that should have kept its `expected` values."""
    if now.shape != expected.shape or now.dtype != expected.dtype:
        stats = structure.wrong(value.label, now, "").stats
        return Finding("corruption", "its shape or dtype changed", stats, diagnosis)
    pair = Pair(value.label, now, expected, formats.of_dtype(now.dtype), Arithmetic(value.format), exact=True)
    stats = metrics.describe(Difference(pair), tensors.bits(now) != tensors.bits(expected))
    return Finding("corruption", f"{stats.bad_count:,} of {stats.count:,} values changed", stats, diagnosis)
