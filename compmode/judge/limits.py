"""The four tests of an error against the noise that rounding can make. docs/verdicts.md gives the reasons."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from compmode.judge import metrics
from compmode.judge.case import Finding
from compmode.judge.metrics import Difference

WORST_SIGMAS = 7.0
TAIL_SIGMAS = 3.5
TAIL_SHARE = 0.01
RMS_LIMIT = 1.5
_SMALL_SAMPLE_SIGMAS = 3.0
_SLOPE_SIGMAS = 4.0
SIGNAL_SIGMAS = 2.0
_SLOPE_SAMPLE_MARGIN = 1.5
_KEPT_ELEMENTS = 1 << 15


@dataclass(frozen=True)
class Spread:
    """How far rounding can move each element of one output."""

    sigma: torch.Tensor
    bias: torch.Tensor | float = 0.0
    reach: torch.Tensor | None = None  # the furthest that amplified rounding moved it: covers jumps and kinks
    samples: Sequence[torch.Tensor] = ()  # thinned; they show how errors that elements share behave


def thinned(values: torch.Tensor) -> torch.Tensor:
    """A bounded share of the elements, at an odd stride so that it does not follow one column."""
    flat = values.reshape(-1)
    return (
        flat[:: (flat.numel() // _KEPT_ELEMENTS) | 1].clone() if flat.numel() > 2 * _KEPT_ELEMENTS else flat
    )


def _sigma(spread: Spread) -> torch.Tensor:
    return spread.sigma if spread.reach is None else torch.maximum(spread.sigma, spread.reach / WORST_SIGMAS)


def allowance_of(difference: Difference, spread: Spread) -> torch.Tensor:
    allowance = difference.base_tolerance + spread.bias + WORST_SIGMAS * _sigma(spread)
    return allowance if spread.reach is None else torch.maximum(allowance, spread.reach)


def examine(difference: Difference, spread: Spread) -> Finding | None:
    size, slack, sigma = difference.error.abs(), difference.base_tolerance + spread.bias, _sigma(spread)
    allowance = allowance_of(difference, spread)
    bad = size > allowance
    if bool(bad.any()):
        stats = metrics.describe(difference, bad, allowance)
        detail = f"{stats.bad_count:,} of {stats.count:,} values beyond rounding"
        return Finding("value", detail, stats, bad=bad, allowance=allowance)

    # Truncation errs evenly between nothing and one step, which has this RMS.
    unit = torch.hypot(sigma, slack / math.sqrt(3))
    live = (unit > 0) & ((difference.golden != 0) | (size > 0))
    if not bool(live.any()):
        return None
    far = slack + TAIL_SIGMAS * sigma
    tests: dict[str, Callable[[], str | None]] = {
        "rms": lambda: _rms(difference, unit, live, spread),
        "tail": lambda: _tail(difference, far, live, spread),
        "slope": lambda: _slope(difference, unit, spread),
    }
    for test, problem in ((test, run()) for test, run in tests.items()):
        if problem is not None:
            bad = size > slack
            return Finding(
                "value", problem, metrics.describe(difference, bad, far), "", "", test, bad, allowance
            )
    return None


def _distinct(difference: Difference, live: torch.Tensor) -> int:
    """Equal results have equal errors, so they count as one observation."""
    return max(1, thinned(difference.golden[live]).unique().numel())


def _rms(difference: Difference, unit: torch.Tensor, live: torch.Tensor, spread: Spread) -> str | None:
    def rms(error: torch.Tensor, unit: torch.Tensor, live: torch.Tensor) -> float:
        return math.sqrt(float(torch.where(live, error / unit, 0.0).square().sum()) / max(1, int(live.sum())))

    found = rms(difference.error, unit, live)
    if found <= RMS_LIMIT:
        return None
    usual = max([1.0, *(rms(sample, thinned(unit), thinned(live)) for sample in spread.samples)])
    if found <= RMS_LIMIT * usual + _SMALL_SAMPLE_SIGMAS / math.sqrt(_distinct(difference, live)):
        return None
    return f"the error as a whole is {found:.1f} times what rounding makes"


def _tail(difference: Difference, far: torch.Tensor, live: torch.Tensor, spread: Spread) -> str | None:
    beyond = difference.error.abs() > far
    share = float(beyond.sum()) / int(live.sum())
    if share <= TAIL_SHARE or difference.discrete or _distinct(difference, beyond) <= _SMALL_SAMPLE_SIGMAS**2:
        return None
    usual = max([0.0, *(float((sample.abs() > thinned(far)).float().mean()) for sample in spread.samples)])
    if share <= TAIL_SHARE + 2 * usual:
        return None
    return f"{share:.1%} of the values are off by more than rounding makes in so many"


def _slope(difference: Difference, unit: torch.Tensor, spread: Spread) -> str | None:
    """Weighted least squares of the error against the golden: a wrong scale too small to show by itself."""
    systematic = difference.base_tolerance + spread.bias
    if difference.discrete:
        unit = torch.hypot(unit, difference.ulp / math.sqrt(12))
        systematic = difference.arithmetic_ulp
    # What cancellation leaves may be the very rounding error that the device lacks, so it has no scale.
    unit = torch.where((unit > 0) & (difference.golden.abs() > SIGNAL_SIGMAS * unit), unit, math.inf)
    golden = difference.golden / unit

    def slope(error: torch.Tensor, golden: torch.Tensor, unit: torch.Tensor) -> float:
        return float((error / unit * golden).sum()) / (float(golden.square().sum()) or math.inf)

    found = slope(difference.error, golden, unit)
    limit = slope(systematic, golden.abs(), unit)
    if abs(found) <= limit:
        return None
    copies = (
        golden.numel() / _distinct(difference, difference.golden != 0)
        if golden.numel() < _KEPT_ELEMENTS
        else 1
    )
    limit += _SLOPE_SIGMAS * math.sqrt(copies / float(golden.square().sum()))
    shared = (abs(slope(sample, thinned(golden), thinned(unit))) for sample in spread.samples)
    if abs(found) <= limit + _SLOPE_SAMPLE_MARGIN * max(shared, default=0.0):
        return None
    return f"the values are {1 + found:.7g} times the golden, a bias beyond rounding"
