"""The golden can be wrong too. Says when to doubt it, and gives others to ask."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

import torch

from compmode import tensors
from compmode.engine import state
from compmode.engine.call import Context, Reading
from compmode.engine.evaluation import Evaluation, Goldens
from compmode.judge.case import Finding
from compmode.judge.difference import Difference

# Judging again by a golden that is no nearer would only give a marginal fault a second draw.
_NEARER = 0.7


def is_finite(values: torch.Tensor) -> bool:
    """Quick, and false also where only the sum overflows."""
    return not (values.is_floating_point() and values.itemsize > 1) or math.isfinite(values.sum().item())


def makes_non_finite(evaluation: Evaluation, goldens: Goldens) -> bool:
    """Whether the golden gave NaN or infinity that it was not given."""
    doubtful = [result for result in goldens.results.values() if not is_finite(result)]
    if not doubtful or (goldens.reading.exact and not evaluation.call.jumps):
        return False
    call = evaluation.call
    given = [torch.tensor(x) for x in (*call.args, *call.kwargs.values()) if isinstance(x, float)]
    given += [x for x in goldens.given if not is_finite(x)]
    if sum(int(x.isnan().sum()) for x in doubtful) > sum(int(x.isnan().sum()) for x in given):
        return True
    return any(bool(x.isinf().any()) for x in doubtful) and not any(bool(x.isinf().any()) for x in given)


def non_finite_count(goldens: Goldens) -> int:
    return sum(int((~x.isfinite()).sum()) for x in goldens.results.values() if not is_finite(x))


def in_float64(evaluation: Evaluation, first: Goldens, decomposed: bool = False) -> Iterator[Goldens]:
    """The golden on contiguous inputs in float64, unless it has had just those, or refuses them."""
    reading = first.reading
    golden = reading.decomposed if decomposed else reading.golden
    given = [(tensors.widened(x, torch.float64) if reading.widen else x).contiguous() for x in first.given]
    if golden is None or not (
        decomposed or any(new is not old for new, old in zip(given, first.given, strict=True))
    ):
        return
    other: Reading = dataclasses.replace(
        reading,
        golden=lambda args, kwargs, context: golden(args, kwargs, Context(torch.float64, context.actual)),
    )
    try:
        second = evaluation.run(other, given)
    except Exception as error:  # no opinion leaves the first standing
        state.recover(error)
        return
    if {p: x.shape for p, x in second.results.items()} == {p: x.shape for p, x in first.results.items()}:
        yield second


def is_nearer(evaluation: Evaluation, second: Goldens, first: Goldens, finding: Finding) -> bool:
    """Whether the second golden is clearly nearer to the values that failed."""
    place = evaluation.place_of(finding.stats.output)
    if place is None or finding.bad is None:
        return finding.cause == "rule"
    distances = []
    for goldens in (second, first):
        difference = Difference(evaluation.pair(place, goldens.results[place]))
        distances.append(
            math.inf if difference.misplaced is not None else tensors.norm(difference.error[finding.bad])
        )
    return distances[0] < _NEARER * distances[1]
