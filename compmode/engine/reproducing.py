"""Gathers what a reproducer needs from a failed call."""

from __future__ import annotations

import dataclasses

import torch

from compmode import tensors
from compmode.adapters.torch_tensors import span
from compmode.engine.evaluation import Evaluation
from compmode.engine.inputs import Operand
from compmode.engine.local_level import Local
from compmode.engine.mirror import assign
from compmode.judge import rounding
from compmode.judge.case import Finding
from compmode.repro import runtime
from compmode.repro.case import Argument, Case, Expectation, NoReproducer, describe_type
from compmode.tree import Slot

# Where the error as a whole failed, the test asks for clearly less of it than was seen.
_BETTER = 0.8


def case_of(evaluation: Evaluation, local: Local, finding: Finding, budget: int) -> Case:
    call = evaluation.call
    if call.target is None:
        raise NoReproducer("its op cannot be imported")
    operands = evaluation.inputs.operands
    args, kwargs = evaluation.inputs.arguments([Slot(place) for place in range(len(operands))])
    arguments = _arguments(operands, budget)
    target = dataclasses.replace(
        call.target(), precision=evaluation.declared.name if evaluation.declared else ""
    )
    return Case(
        target, arguments, args, kwargs, call.argument_names, _expectations(evaluation, local, finding)
    )


def _arguments(operands: list[Operand], budget: int) -> list[Argument]:
    """Host tensors with the device's strides and offsets, sharing storage where the device's do."""
    lengths: dict[object, int] = {}
    layouts = []
    for operand in operands:
        value, region = operand.value, operand.value.region
        if value.adapter is None:
            raise NoReproducer(f"{value.label} is in a layout of the device's own")
        strides, offset = (region.strides, region.offset) if region else (value.host.contiguous().stride(), 0)
        key = (region.key if region else id(operand), value.host.dtype)
        lengths[key] = max(lengths.get(key, 0), offset + span(value.host.shape, strides))
        layouts.append((key, strides, offset))
    if sum(lengths[key] * key[1].itemsize for key in {key for key, _, _ in layouts}) > budget:
        raise NoReproducer("its tensors would pass report_budget")
    storages = {key: torch.zeros(lengths[key], dtype=key[1]) for key, _, _ in layouts}
    arguments = []
    for operand, (key, strides, offset) in zip(operands, layouts, strict=True):
        view = storages[key].as_strided(operand.value.host.shape, strides, offset)
        assign(view, operand.value.host)
        may_change = operand.written or operand.consumed or operand.repacked
        arguments.append(
            Argument(view, *describe_type(operand.value.device, operand.value.adapter), may_change)
        )
    return arguments


def _expectations(evaluation: Evaluation, local: Local, finding: Finding) -> list[Expectation] | None:
    """None if stored values cannot stand in for compmode's own verdict."""
    goldens = local.goldens
    if (
        goldens is None
        or finding.cause == "rule"
        or local.by_chosen_checker
        or not goldens.reading.gives_values
    ):
        return None
    places = list(goldens.results)
    pairs = [evaluation.pair(place, goldens.results[place], goldens.reading.exact) for place in places]
    allowances = rounding.allowances(pairs, evaluation.experiment(goldens, {}))
    expectations = []
    for place, pair, allowance in zip(places, pairs, allowances, strict=True):
        failed = pair.label == finding.stats.output
        if place in local.followed and not failed:
            continue  # the device had a choice here
        output = evaluation.outputs[place]
        overall = None
        if failed and finding.test == "change" and finding.allowance is not None:
            allowance = finding.allowance
        elif failed and finding.test != "worst":
            overall = (
                finding.test,
                _BETTER
                * runtime.overall_error(finding.test, pair.actual, tensors.as_real(pair.golden), allowance),
            )
        argument = next((i for i, op in enumerate(evaluation.inputs.operands) if op is output.operand), None)
        dtype = finding.dtype if failed else None
        expectations.append(
            Expectation(
                output.path if argument is None else None, argument, pair.golden, allowance, dtype, overall
            )
        )
    return expectations
