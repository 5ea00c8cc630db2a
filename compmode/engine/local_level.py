"""The local verdict: the device's outputs against the golden of the device's own inputs."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from compmode import tensors
from compmode.engine import placement, second_opinion, state
from compmode.engine.evaluation import Evaluation, Goldens, GoldenThrew
from compmode.engine.outputs import WrongStructure
from compmode.judge import chosen, drift, rounding, structure
from compmode.judge.case import Experiment, Finding, NoVerdict, Pair, Verdict
from compmode.judge.checkers import Checker
from compmode.records import Stats
from compmode.rules.rule import Violation

# Under a known deviation, one element may be this many bounds off, relative to the tensor's largest.
_KNOWN_WORST_ELEMENT = 5.0
_MOST_TOLD_APART = 8  # wrong outputs of one call; each takes another verdict


@dataclass(frozen=True)
class Local:
    verdict: Verdict
    goldens: Goldens | None = None
    followed: frozenset[int] = field(default_factory=frozenset)  # outputs where a rule took the device's word
    pairs: Sequence[Pair] = ()
    experiment: Experiment | None = None
    by_chosen_checker: bool = False
    overruled: str = ""  # how a second opinion was got that passed what the golden failed


def judge(evaluation: Evaluation, checker: Checker | None, module: str) -> Local:
    """The first reading by which the call is right, or else the most telling failure."""
    reasons: list[NoVerdict] = []
    try:
        local = _judge_readings(evaluation, checker, module, reasons)
    finally:
        reasons.clear()  # their tracebacks hold this frame, and so the call's tensors
    return _with_second_opinion(evaluation, local, checker, module)


def _with_second_opinion(evaluation: Evaluation, local: Local, checker: Checker | None, module: str) -> Local:
    first = local.goldens
    if first is None or not first.reading.gives_values:
        return local
    finding = local.verdict.finding
    if finding is None and not second_opinion.makes_non_finite(evaluation, first):
        return local
    if finding is not None and finding.bad is None and finding.cause != "rule":  # its form is wrong
        return local
    for how in ("in float64 on contiguous inputs", "by its decomposition"):
        decomposed = how.endswith("decomposition")
        if decomposed and local.verdict.finding is None:
            break
        for second in second_opinion.in_float64(evaluation, first, decomposed):
            finding, so_far = local.verdict.finding, local.goldens or first
            is_better = not decomposed and (
                second_opinion.non_finite_count(second) < second_opinion.non_finite_count(first)
            )
            if is_better or (finding and second_opinion.is_nearer(evaluation, second, so_far, finding)):
                with contextlib.suppress(NoVerdict):
                    again = _judge_reading(evaluation, second, checker, module)
                    if again.verdict.finding is None:
                        return dataclasses.replace(again, overruled=how if finding else "")
                    local = again if is_better else local
    return local


def wrong_outputs(evaluation: Evaluation, local: Local) -> set[int]:
    """The places of the outputs that are wrong, or cannot be shown right. A verdict names only the first."""
    unproven = set(evaluation.values)
    if local.verdict.finding is None and local.goldens is not None:
        return unproven - set(local.goldens.results)
    if local.goldens is None or local.experiment is None or len(local.pairs) < 2:
        return unproven
    pairs, wrong = dict(zip(local.goldens.results, local.pairs, strict=True)), set[int]()
    found: Finding | None = local.verdict.finding
    while found is not None:
        place = evaluation.place_of(found.stats.output)
        if place not in pairs or place in wrong or len(wrong) >= _MOST_TOLD_APART:
            return unproven
        wrong.add(place)
        pair = pairs[place]
        pairs[place] = dataclasses.replace(pair, actual=pair.golden.to(pair.actual.dtype), before=None)
        try:
            found = rounding.judge(list(pairs.values()), local.experiment).finding
        except NoVerdict:
            return unproven
    return wrong


def _judge_readings(
    evaluation: Evaluation, checker: Checker | None, module: str, reasons: list[NoVerdict]
) -> Local:
    failures: list[Local] = []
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
        except Exception as error:
            if not failures:
                raise
            state.recover(error)
            continue  # a second opinion that breaks down leaves the first standing
        if local.verdict.finding is None:
            return local
        failures.append(local)
    if not failures:
        raise reasons[0]
    return min(failures, key=lambda local: _vagueness(local.verdict.finding))


def _vagueness(finding: Finding | None) -> int:
    """A broken rule says most, since ties may differ too; then wrong values; then a wrong form."""
    return 0 if finding and finding.cause == "rule" else 1 if finding and finding.bad is not None else 2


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
    try:
        finding = check_structure(evaluation, goldens)
    except NoVerdict:  # on its dtypes, which does not excuse its values
        local = _judge_values(evaluation, goldens, checker, module)
        if local.verdict.finding is None:
            raise
        return local
    return (
        Local(Verdict(finding), goldens) if finding else _judge_values(evaluation, goldens, checker, module)
    )


def _judge_values(evaluation: Evaluation, goldens: Goldens, checker: Checker | None, module: str) -> Local:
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


def is_within(evaluation: Evaluation, local: Local, finding: Finding, bound: float) -> bool:
    """Whether a wrong value is no worse than a known deviation's relative error."""
    if finding.stats.rel_l2 is None or local.goldens is None:
        return False
    pairs = (
        evaluation.pair(p, golden) for p, golden in local.goldens.results.items() if p not in local.followed
    )
    return all(drift.within(pair, bound, _KNOWN_WORST_ELEMENT) for pair in pairs)


def check_structure(evaluation: Evaluation, goldens: Goldens) -> Finding | None:
    if evaluation.call.misplaced:
        value = evaluation.values[0]
        return structure.wrong(value.label, value.host, "wrong view", evaluation.call.misplaced, "view")
    for place, golden in goldens.results.items():
        finding = structure.check_form(evaluation.pair(place, golden))
        if finding is not None:
            return finding
    if placement.applies(evaluation.call) and (finding := placement.check(evaluation, goldens)):
        return finding
    if evaluation.call.check_aliases is not None and (finding := evaluation.call.check_aliases()):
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
