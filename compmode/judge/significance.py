"""The one test of an error against a noise: could the device's output be one more sample of that noise?

It asks that of the worst element, of the RMS, of the tail, and of the slope of the error against the golden.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from compmode.judge import metrics
from compmode.judge.case import Finding
from compmode.judge.metrics import Difference

WORST_SIGMAS = 7.0
_MAX_RMS = 1.5
_TAIL_SHARE = 0.01  # beyond half of WORST_SIGMAS: twenty times a normal distribution's
_CHANCE_SIGMAS = 3.0
SIGNAL_SIGMAS = 2.0


class Noise(NamedTuple):
    """How far rounding can move each element of one output."""

    sigma: Tensor
    bias: Tensor | float = 0.0  # a bound on errors that need not cancel
    samples: Sequence[Tensor] = ()  # deviations at `Difference.sample`, which show what elements share
    is_settled: bool = False  # no later estimate will be many times larger
    outliers: Tensor | float = 0.0  # how much further a few elements may be, while the RMS stays within sigma

    def allowance(self, difference: Difference) -> Tensor:
        return difference.base_tolerance + self.bias + self.outliers + WORST_SIGMAS * self.sigma


class Excess(NamedTuple):
    """An error that a noise does not explain."""

    test: str  # "worst", "rms", "tail" or "slope"
    value: float  # of that statistic: in allowances, in sigmas, as a share of the elements or of the golden
    noise: Noise


def excess(difference: Difference, noise: Noise) -> Excess | None:
    """The first statistic that is beyond the noise."""
    worst = (difference.error.abs() / noise.allowance(difference)).nan_to_num_(0.0, math.inf).max()
    if not worst <= 1:
        return Excess("worst", float(worst), noise)
    parts = difference.golden, difference.error, difference.base_tolerance + noise.bias, noise.sigma
    golden, error, slack, sigma = (x.expand_as(difference.error).take(difference.sample) for x in parts)
    errors = torch.stack([error, *noise.samples])
    # Truncation errs evenly between nothing and one ULP, which has an RMS of ULP / sqrt(3).
    unit = torch.hypot(sigma, slack / math.sqrt(3))
    is_live = (unit > 0) & ((golden != 0) | (error != 0))
    live = is_live.sum().clamp(min=1)
    rms = ((errors / unit.where(is_live, math.inf)).square().sum(1) / live).sqrt()
    is_far = errors.abs() > slack + WORST_SIGMAS / 2 * sigma

    # The slope is a weighted least-squares fit. It finds a wrong scale too small to show in any one element.
    if difference.discrete:
        unit = torch.hypot(unit, difference.ulp.take(difference.sample) / math.sqrt(12))
        slack = difference.arithmetic_ulp.take(difference.sample)
    # What cancellation leaves may be the very rounding error that the device lacks, so it has no scale.
    unit = unit.where((unit > 0) & (golden.abs() > SIGNAL_SIGMAS * unit), math.inf)
    weights = golden / unit
    power = weights.square().sum().clamp(min=1)
    slopes = (errors / unit) @ weights / power
    systematic = (slack / unit) @ weights.abs() / power

    statistics = torch.stack((rms, is_far.sum(1) / live, slopes)).tolist()
    (found_rms, *usual_rms), (tail, *usual_tails), (slope, *usual_slopes) = statistics
    max_rms = _MAX_RMS * max([1.0, *usual_rms])
    max_tail = _TAIL_SHARE + _MAX_RMS * max(usual_tails, default=0.0)
    max_slope = float(systematic) + _MAX_RMS * max(map(abs, usual_slopes), default=0.0)
    if found_rms <= max_rms and tail <= max_tail and abs(slope) <= max_slope:
        return None
    # Chance allows more in a small output. Equal results have equal errors, so they count once.
    distinct = max(1, golden[is_live].unique().numel())
    if found_rms > max_rms + _CHANCE_SIGMAS / math.sqrt(distinct):
        return Excess("rms", found_rms, noise)
    if tail > max_tail and not difference.discrete and golden[is_far[0]].unique().numel() > _CHANCE_SIGMAS**2:
        return Excess("tail", tail, noise)
    if abs(slope) > max_slope + (_CHANCE_SIGMAS + 1) * math.sqrt(live / distinct / power):
        return Excess("slope", slope, noise)
    return None


def finding(difference: Difference, found: Excess) -> Finding:
    allowance = found.noise.allowance(difference)
    least = allowance if found.test == "worst" else difference.base_tolerance + found.noise.bias
    bad = difference.error.abs() > least
    stats = metrics.describe(difference, bad, allowance if found.test == "worst" else (allowance + least) / 2)
    detail = {
        "worst": f"{stats.bad_count:,} of {stats.count:,} values beyond rounding",
        "rms": f"the error as a whole is {found.value:.1f} times what rounding makes",
        "tail": f"{found.value:.1%} of the values are off by more than rounding makes in so many",
        "slope": f"the values are {1 + found.value:.7g} times the golden, a bias beyond rounding",
    }[found.test]
    return Finding("value", detail, stats, test=found.test, bad=bad, allowance=allowance)
