"""The golden can be wrong too. Says when to doubt it, and gives others to ask."""

from __future__ import annotations

import dataclasses
import math
import operator

import torch

from compmode.checks.captured import CapturedCall, Context
from compmode.checks.runner import Goldens, Runner
from compmode.compat import dispatch
from compmode.core import tensors
from compmode.judge.case import Finding
from compmode.judge.metrics import Difference

# Judging again by a golden that is no nearer would only give a marginal fault a second draw.
_NEARER = 0.7


def is_finite(values: torch.Tensor) -> bool:
    """Quick, and false also where only the sum overflows."""
    return not (values.is_floating_point() and values.itemsize > 1) or math.isfinite(values.sum().item())


def makes_non_finite(call: CapturedCall, goldens: Goldens) -> bool:
    """Whether the golden gave NaN or infinity that it was not given."""
    doubtful = [result for result in goldens.results.values() if not is_finite(result)]
    if not doubtful or (goldens.variant.exact and not call.discontinuous):
        return False
    given = [
        torch.tensor(x)
        for x in (*call.arguments.args, *call.arguments.kwargs.values())
        if isinstance(x, float)
    ]
    given += [x for x in goldens.given if not is_finite(x)]
    if sum(int(x.isnan().sum()) for x in doubtful) > sum(int(x.isnan().sum()) for x in given):
        return True
    return any(bool(x.isinf().any()) for x in doubtful) and not any(bool(x.isinf().any()) for x in given)


def non_finite(goldens: Goldens) -> int:
    return sum(int((~x.isfinite()).sum()) for x in goldens.results.values() if not is_finite(x))


def in_float64(runner: Runner, first: Goldens, decomposed: bool) -> Goldens | None:
    """The golden on contiguous inputs in float64, unless it has had just those, or refuses them."""
    variant = first.variant
    golden = variant.decomposed if decomposed else variant.golden
    given = [(tensors.widened(x, torch.float64) if variant.widen else x).contiguous() for x in first.given]
    if golden is None or not (decomposed or any(map(operator.is_not, given, first.given))):
        return None
    context = Context(torch.float64, runner.context.actual)
    try:
        second = runner.run(
            dataclasses.replace(variant, golden=lambda args, kwargs, _: golden(args, kwargs, context)), given
        )
    except Exception as error:  # no opinion leaves the first standing
        dispatch.recover(error)
        return None
    shapes = [{place: x.shape for place, x in goldens.results.items()} for goldens in (first, second)]
    return second if shapes[0] == shapes[1] else None


def is_nearer(runner: Runner, second: Goldens, first: Goldens, finding: Finding) -> bool:
    """Whether the second golden is clearly nearer to the values that failed."""
    place = runner.place_of(finding.stats.output)
    if place is None or finding.bad is None:
        return finding.cause == "rule"
    distances = []
    for goldens in (second, first):
        difference = Difference(runner.pair(place, goldens.results[place]))
        distances.append(
            math.inf if difference.misplaced is not None else tensors.norm(difference.error[finding.bad])
        )
    return distances[0] < _NEARER * distances[1]
