"""Measures how far a device tensor has drifted from its shadow."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from compmode.core import formats, tensors
from compmode.core.formats import Format
from compmode.judge import metrics
from compmode.judge.case import Pair
from compmode.judge.metrics import Difference

# Past this relative error, noise rivals the value and the shadow says nothing more about the device.
RIVAL = 0.5
_ACCUMULATED_ULPS = 24
_PROBE = 2.0**-10
_CANCELLATION = 4.0
# Between these, the squares of values and of their errors stay inside float32's range.
_SMALLEST_PLAIN = 1e-6
_LARGEST_PLAIN = 1e15
_PLAIN = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


@functools.cache
def limit(format: Format) -> float:
    """The relative error at which half of the format's significant bits are lost."""
    return 0.0 if format is formats.EXACT else math.sqrt(format.eps / 2)


@functools.cache
def accumulated_limit(format: Format) -> float:
    """For drift that right ops built up. Half of bfloat16's bits are only 8 ULP, which deep models pass."""
    return max(limit(format), min(_ACCUMULATED_ULPS * format.eps, RIVAL))


def measure(pair: Pair) -> float:
    """The relative L2 error; infinite if a NaN or an infinity stands in the wrong place."""
    overall, without_large = of_norms(pair, list(map(float, norms(pair))))
    if overall == without_large:
        return overall
    difference = Difference(pair)
    if difference.misplaced is not None:
        return math.inf
    if not difference.is_float:
        return math.inf if bool(difference.error.any()) else 0.0
    if (masks := difference.masks) is not None:
        difference.forgive_range_ends()
        # Large values that have drifted are a model's outliers, and count like any others.
        if (difference.error.abs() <= difference.base_tolerance)[masks].all():
            return difference.loss
    # Values too small for the format carry no relative precision.
    scale = max(tensors.norm(difference.golden), pair.stored.tiny * math.sqrt(difference.golden.numel()))
    return metrics.relative(tensors.norm(difference.error), scale)


def norms(pair: Pair) -> Iterator[torch.Tensor | float]:
    """For each piece of plain floats: the norms of the golden and the error, with and without large values.

    Those may be masks, whose size would hide the others' error. Nothing here waits for a device.
    """
    if pair.golden.dtype not in _PLAIN or pair.actual.dtype not in _PLAIN:
        return
    dtype = torch.float64 if torch.float64 in (pair.golden.dtype, pair.actual.dtype) else torch.float32
    for piece, actual in tensors.pieces(pair.golden, pair.actual):
        golden = tensors.widened(piece, dtype)
        error = actual.to(dtype=dtype, copy=True).sub_(golden)
        yield from (overall := (_norm(golden), _norm(error)))
        if isinstance(overall[0], float) and overall[0] <= tensors.MASK_LEVEL:
            yield from overall
        else:
            is_large = golden.abs() > tensors.MASK_LEVEL
            yield from (_norm(golden.masked_fill(is_large, 0.0)), _norm(error.masked_fill_(is_large, 0.0)))


def _norm(values: torch.Tensor) -> torch.Tensor | float:
    """On the host it is a number, since scalars that outlive each piece's scratch would fragment the heap."""
    norm: torch.Tensor = torch.linalg.vector_norm(values)
    return norm.item() if norm.is_cpu else norm


def of_norms(pair: Pair, found: Sequence[float]) -> tuple[float, float]:
    """The relative error overall, and without the large values. NaN where the norms are out of range."""
    scale, error, small_scale, small_error = (math.hypot(*found[first::4]) for first in range(4))
    if not (small_scale > _SMALLEST_PLAIN and scale < _LARGEST_PLAIN and error < _LARGEST_PLAIN):
        return math.nan, math.nan
    least = pair.stored.tiny * math.sqrt(pair.golden.numel())
    return error / max(scale, least), small_error / max(small_scale, least)


def within(pair: Pair, bound: float, worst_element: float) -> bool:
    """Whether the relative error is at most `bound`, with no element more than `worst_element` bounds off."""
    difference = Difference(pair)
    if not difference.error.numel():
        return True
    worst = metrics.relative(float(difference.error.abs().max()), float(difference.golden.abs().max()))
    overall = metrics.relative(tensors.norm(difference.error), tensors.norm(difference.golden))
    return difference.misplaced is None and overall <= bound and worst <= worst_element * bound


def is_cancellation(
    run: Callable[[Sequence[torch.Tensor]], torch.Tensor],
    inputs: Sequence[torch.Tensor],
    result: torch.Tensor,
) -> bool:
    """Whether the result is what is left of much larger terms, and so is no scale for its own error.

    A difference of large terms is sensitive to independent noise on them, but not to scaling them all alike.
    An op that really amplifies, such as exp, is sensitive to both.
    """
    generator = np.random.default_rng(0)

    def noise(x: torch.Tensor) -> torch.Tensor:
        """Of unit variance. Normal draws would take longer than most goldens."""
        return torch.from_numpy(generator.integers(-127, 128, x.shape, np.int8)).mul(math.sqrt(3) / 127.5)

    def response(change: Callable[[torch.Tensor], torch.Tensor | float]) -> float:
        moved = run([x * (1 + _PROBE * change(x)) if tensors.is_inexact(x.dtype) else x for x in inputs])
        if moved.shape != result.shape:
            return 0.0
        return tensors.norm((moved.to(result.dtype) - result).nan_to_num(0.0, 0.0, 0.0)) / _PROBE

    size = tensors.norm(result.nan_to_num(0.0, 0.0, 0.0))
    terms = max(response(noise), response(noise))
    return terms > _CANCELLATION * max(size, response(lambda x: 1.0))
