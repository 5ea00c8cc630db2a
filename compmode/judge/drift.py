"""Measures how far a device tensor has drifted from its shadow."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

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
_PLAIN_DTYPES = {
    (wide, dtype)
    for wide in (torch.float32, torch.float64)
    for dtype in (torch.bfloat16, torch.float16, torch.float32, wide)
}
_norm = torch.linalg.vector_norm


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
    plain = measure_plain(pair.actual, pair.golden, pair.stored)
    if plain is not None:
        return plain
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


def measure_plain(actual: torch.Tensor, golden: torch.Tensor, stored: Format) -> float | None:
    """`measure`, piece by piece, for finite floats of ordinary size. None for any others."""
    dtype = golden.dtype
    if (dtype, actual.dtype) not in _PLAIN_DTYPES:
        return None
    error = scale = 0.0
    for wanted, found in tensors.pieces(golden, actual):
        size = _norm(wanted).item()
        if size > tensors.MASK_LEVEL and wanted.abs().max() > min(tensors.MASK_LEVEL, stored.largest):
            return None  # these may be masks, or overflow
        scale = math.hypot(scale, size)
        error = math.hypot(error, _norm(found.to(dtype=dtype, copy=True).sub_(wanted)).item())
    if not (_SMALLEST_PLAIN < scale < _LARGEST_PLAIN and error < _LARGEST_PLAIN):
        return None
    return error / max(scale, stored.tiny * math.sqrt(golden.numel()))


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
