"""Turns a local failure into a diagnosis and a heat map. It runs only on failures."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from compmode.adapters import torch_tensors
from compmode.diagnosis import hypotheses, places
from compmode.diagnosis.evidence import Cause, Evidence, Input
from compmode.engine.evaluation import Evaluation, Goldens
from compmode.engine.inputs import Operand, tensors_in
from compmode.engine.local_level import Local
from compmode.judge import rounding
from compmode.judge.case import Arithmetic, Finding, NoVerdict, Pair
from compmode.records import HeatMap

# The golden is rerun once or more per hypothesis: fewer times, the more elements each run touches.
_MOST_RUNS = 300
_FEWEST_RUNS = 16
_ELEMENT_BUDGET = 200_000_000


@dataclass(frozen=True)
class Explanation:
    text: str
    causes: tuple[str, ...] = ()
    heat_map: HeatMap | None = None


def plainly(finding: Finding) -> Explanation:
    return _worded(hypotheses.of_finding(finding), [], None)


def explain(evaluation: Evaluation, local: Local, finding: Finding, in_depth: bool) -> Explanation:
    """`in_depth` allows the hypotheses that rerun the golden."""
    goldens = local.goldens
    place = evaluation.place_of(finding.stats.output)
    if (
        goldens is None
        or place not in goldens.results
        or finding.cause in ("shape", "dtype", "view", "device", "aliasing")
    ):
        return plainly(finding)
    pair = evaluation.pair(place, goldens.results[place], goldens.reading.exact)
    if not goldens.reading.gives_values or not pair.actual.numel():
        return plainly(finding)
    elements = sum(tensor.numel() for tensor in (*goldens.given, pair.golden))
    evidence = Evidence(
        pair,
        finding,
        [
            _input(operand, given)
            for operand, given in zip(evaluation.inputs.operands, goldens.given, strict=True)
        ],
        _settings(evaluation, goldens),
        lambda inputs, settings: evaluation.run(goldens.reading, inputs, settings).results[place],
        functools.partial(_passes_with, local),
        min(_MOST_RUNS, max(_FEWEST_RUNS, _ELEMENT_BUDGET // elements)) if in_depth else 0,
    )
    causes = hypotheses.diagnose(evidence)
    remarks = [] if causes else [hypotheses.NO_PATTERN]
    if in_depth and local.experiment is not None and finding.kind == "value":
        try:
            format = rounding.passes_at(local.pairs, local.experiment, finding)
        except NoVerdict:
            format = None
        # A small scale or offset passes at a narrower format too, but that would be the wrong cure.
        if format is not None and all(cause.name in _LIKE_ROUNDING for cause in causes):
            remarks = [f'it would pass at precision="{format.name}", if the device may use that']
    return _worded(causes, remarks, places.heat_map(evidence))


_LIKE_ROUNDING = ("precision", "approximation", "region", "isolated", "row scale")


def _worded(causes: Sequence[Cause], remarks: Sequence[str], heat_map: HeatMap | None) -> Explanation:
    text = "; ".join([*(cause.text for cause in causes), *remarks]) or hypotheses.NO_PATTERN
    return Explanation(text, tuple(cause.name for cause in causes), heat_map)


def _passes_with(local: Local, arithmetic: Arithmetic) -> bool:
    pairs: Sequence[Pair] = local.pairs
    return local.experiment is not None and rounding.passes_with(pairs, local.experiment, arithmetic)


def _input(operand: Operand, given: torch.Tensor) -> Input:
    value, region = operand.value, operand.value.region
    if region is None or not isinstance(value.device, torch.Tensor):
        return Input(value.label, given, value.format)
    misread = functools.partial(torch_tensors.read_as, value.device)
    return Input(value.label, given, value.format, region.strides, region.offset, misread)


def _settings(evaluation: Evaluation, goldens: Goldens) -> Mapping[str, Any]:
    args, kwargs = evaluation.inputs.arguments(goldens.given)
    named = {**dict(zip(evaluation.call.argument_names, args, strict=False)), **kwargs}
    return {name: value for name, value in named.items() if not tensors_in(value)}
