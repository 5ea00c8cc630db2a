"""Turns a local failure into a diagnosis and a heat map. It runs only on failures."""

from __future__ import annotations

import functools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from compmode.adapters import torch_tensors
from compmode.diagnosis import hypotheses, places
from compmode.diagnosis.evidence import Cause, Evidence, Input
from compmode.engine import isolation
from compmode.engine.evaluation import Evaluation, Goldens
from compmode.engine.inputs import Operand, tensors_in
from compmode.engine.local_level import Local
from compmode.formats import Format
from compmode.judge import rounding
from compmode.judge.case import Arithmetic, Finding
from compmode.records import HeatMap

_NO_PATTERN = "no pattern was found in the error"


@dataclass(frozen=True)
class Explanation:
    text: str
    causes: tuple[str, ...] = ()
    heat_map: HeatMap | None = None


def plainly(finding: Finding, otherwise: str = _NO_PATTERN) -> Explanation:
    causes = hypotheses.of_finding(finding)
    return _worded(causes, "" if causes else otherwise, None)


def explain(
    evaluation: Evaluation, local: Local, finding: Finding, seconds: float, in_depth: bool
) -> Explanation:
    """`in_depth` allows the hypotheses that rerun the golden."""
    deadline, goldens = time.monotonic() + seconds, local.goldens
    place = evaluation.place_of(finding.stats.output)
    if (
        goldens is None
        or place not in goldens.results
        or finding.cause in ("shape", "dtype", "view", "device", "aliasing")
    ):
        return plainly(finding)
    # The judge's pair has the golden that it held the output to, where a rule allows several.
    judged = (pair for pair in local.pairs if pair.label == finding.stats.output)
    pair = next(judged, None) or evaluation.pair(place, goldens.results[place], goldens.reading.exact)
    if not goldens.reading.gives_values or not pair.actual.numel():
        return plainly(finding)
    evidence = Evidence(
        pair,
        finding,
        [
            Input(operand.value.label, given, operand.value.format, _misread(operand) if in_depth else {})
            for operand, given in zip(evaluation.inputs.operands, goldens.given, strict=True)
        ],
        _settings(evaluation, goldens),
        lambda inputs, settings: evaluation.run(goldens.reading, inputs, settings).results[place],
        functools.partial(_passes_at, local),
    )
    heat_map = places.heat_map(evidence)
    found = hypotheses.diagnose(evidence, deadline, isolation.results if in_depth else None)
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
    experiment = local.experiment
    return experiment is not None and rounding.passes_with(local.pairs, experiment, Arithmetic(format))


def _misread(operand: Operand) -> dict[str, torch.Tensor]:
    """Read here, since the process that tests the hypotheses must not touch the device."""
    value, region = operand.value, operand.value.region
    if region is None or not isinstance(value.device, torch.Tensor):
        return {}
    ways = {}
    if not value.device.is_contiguous():
        dense = torch.empty(value.host.shape, device="meta").stride()
        ways[f"the strides {region.strides} of {value.label} are ignored"] = dense, region.offset
    if region.offset:
        ways[f"the storage offset {region.offset} of {value.label} is ignored"] = region.strides, 0
    read = {text: torch_tensors.read_as(value.device, *geometry) for text, geometry in ways.items()}
    return {text: values for text, values in read.items() if values is not None}


def _settings(evaluation: Evaluation, goldens: Goldens) -> Mapping[str, Any]:
    args, kwargs = evaluation.inputs.arguments(goldens.given)
    named = {**dict(zip(evaluation.call.argument_names, args, strict=False)), **kwargs}
    return {name: value for name, value in named.items() if not tensors_in(value)}
