"""Cheap ways to pass an output, piece by piece. They never fail one: the full tests get what they leave."""

from __future__ import annotations

import dataclasses
import functools
import math

import torch

from compmode.core import formats, tensors
from compmode.judge import chunks, limits, steps
from compmode.judge.case import Pair

_WIDE = (torch.float32, torch.float64)
_SAMPLE = 4096
# The statistics come from a sample here, so each must stay well inside its limit.
_RMS = 1.1
_TAIL_SHARE = limits.TAIL_SHARE / 3
_SLOPE_SHARE = 0.6


def applies(pair: Pair) -> bool:
    """Whether the output is plain floats, beside a golden that is wide enough to measure with."""
    return (
        pair.golden.dtype in _WIDE
        and pair.actual.is_floating_point()
        and pair.actual.element_size() <= pair.golden.element_size()
        and not (pair.exact or pair.stored.block or pair.arithmetic.format.block)
        and pair.arithmetic.format.bits > 0
    )


def is_nearest(pair: Pair) -> bool:
    """Whether each value is the golden, correctly rounded."""
    dtype = pair.actual.dtype
    for golden, actual in chunks.pieces(pair.golden, pair.actual):
        if not tensors.same_bits(golden.to(dtype=dtype), actual):
            return False
    return True


def within_one_step(pair: Pair) -> bool:
    return all(_is_within(pair, *piece) for piece in chunks.pieces(pair.golden, pair.actual))


def is_plainly_beyond_one_step(pair: Pair) -> bool:
    """From a sample of a large output, which spares it two passes that would fail."""
    if pair.golden.numel() <= 4 * _SAMPLE:
        return False
    return not _is_within(pair, *_taken(pair, _sample(pair.golden.numel())))


def within_noise(pair: Pair, sigma: torch.Tensor) -> bool:
    """The four tests of `limits`, given a `sigma` that is no larger than the true one. It may broadcast."""
    pieces = chunks.pieces(pair.golden, pair.actual, sigma)
    return all(_is_within(pair, *piece) for piece in pieces) and _is_usual(pair, sigma)


def head(pair: Pair, count: int) -> Pair:
    """The first elements alone."""
    golden, actual = _taken(pair, torch.arange(min(count, pair.golden.numel())))
    return dataclasses.replace(pair, actual=actual, golden=golden, before=None)


def _taken(pair: Pair, places: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return pair.golden.take(places), tensors.bits(pair.actual).take(places).view(pair.actual.dtype)


def _step(pair: Pair, golden: torch.Tensor) -> tuple[torch.Tensor, float]:
    """A tensor and a factor whose product is at most `Difference.step`."""
    stored, format = pair.stored, pair.arithmetic.format
    # A write that was dropped shows as more than one step of the stored format.
    may_drop = pair.before is not None and format is stored
    factor = stored.eps if may_drop else max(stored.eps, format.eps * steps.library_steps(format))
    return steps.leading_power(golden).clamp_(min=min(stored.tiny, format.tiny)), factor


def _is_within(
    pair: Pair, golden: torch.Tensor, actual: torch.Tensor, sigma: torch.Tensor | None = None
) -> bool:
    if golden.dtype == torch.float64 and actual.dtype == torch.float32:
        # Several times faster in float32. Rounding the golden may cross a power of 2, and costs up to a step.
        golden = golden.to(dtype=torch.float32)
        power, factor = _step(pair, golden * (1 - formats.FLOAT32.eps))
        excess = golden.sub_(actual).abs_().sub_(power, alpha=factor - formats.FLOAT32.eps)
    else:
        power, factor = _step(pair, golden)
        excess = actual.to(dtype=golden.dtype, copy=True).sub_(golden).abs_().sub_(power, alpha=factor)
    if sigma is not None:
        excess.sub_(sigma, alpha=limits.WORST_SIGMAS)
    # A NaN or an infinity, on either side, makes this NaN or infinite.
    return float(excess.max()) <= 0


@functools.lru_cache(maxsize=64)
def _sample(count: int) -> torch.Tensor:
    if count <= _SAMPLE:
        return torch.arange(count)
    return torch.randint(count, (_SAMPLE,), generator=torch.Generator().manual_seed(0)).sort().values


def _is_usual(pair: Pair, sigma: torch.Tensor) -> bool:
    places = _sample(pair.golden.numel())
    golden, actual = _taken(pair, places)
    error = actual.to(dtype=golden.dtype) - golden
    sigma = sigma.expand(pair.golden.shape).take(places).to(dtype=golden.dtype)
    power, factor = _step(pair, golden)
    step = power.mul_(factor)
    live = int(((golden != 0) | (error != 0)).sum())
    if live * 4 < len(places) < pair.golden.numel():  # mostly zeros, of which the sample says nothing
        return False
    if int((error.abs() > step.add(sigma, alpha=limits.TAIL_SIGMAS)).sum()) > _TAIL_SHARE * live:
        return False
    unit = torch.hypot(sigma, step / math.sqrt(3))
    error, golden, step = error / unit, golden / unit, step / unit
    if not float(error.dot(error)) <= _RMS**2 * live:
        return False
    golden *= golden.abs() > limits.SIGNAL_SIGMAS
    return abs(float(error.dot(golden))) <= _SLOPE_SHARE * float(step.dot(golden.abs()))
