"""Turns a local failure into a diagnosis and a heat map. It runs only on failures."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from compmode.adapters.registry import tensors_in
from compmode.checks.levels import Check
from compmode.checks.local_level import Local
from compmode.checks.runner import Goldens, Runner
from compmode.compat import processes
from compmode.core.formats import Format
from compmode.diagnosis import hypotheses, places
from compmode.diagnosis.evidence import Cause, Evidence, Input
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
    check: Check, finding: Finding, seconds: float, misread: Callable[[int], dict[str, torch.Tensor]] | None
) -> Explanation:
    """Only with `misread`, which reads the device, are the hypotheses tried that rerun the golden."""
    runner, local = check.runner, check.local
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
    found = hypotheses.diagnose(evidence, deadline, processes.results if misread else None)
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
    experiment = local.golden_runner
    return experiment is not None and rounding.passes_with(local.pairs, experiment, Arithmetic(format))


def _settings(runner: Runner, goldens: Goldens) -> Mapping[str, Any]:
    args, kwargs = runner.call.arguments.filled(goldens.given)
    named = {**dict(zip(runner.call.arguments.names, args, strict=False)), **kwargs}
    return {name: value for name, value in named.items() if not tensors_in(value)}
