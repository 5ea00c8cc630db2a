"""What is known in closed form of the sums inside an op: their terms, and the noise of adding them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from compmode.core import formats
from compmode.core.formats import Format
from compmode.ops.ambiguity import Named

# Standard deviation of one rounding, in ULPs relative to the value, averaged over a binade (0.21),
# with a margin for values that sit low in theirs.
ROUNDING = 0.25
# In the worst order partial sums peak at (sum of sizes + |total|) / 2, and their RMS is 1/sqrt(3) of that.
PER_TERM = ROUNDING / 2 / math.sqrt(3)
# Past this many terms, a kernel that adds all the positive ones first, one by one, is not plausible.
LONGEST_WORST_ORDER = 4096


@dataclass(frozen=True)
class Sum:
    """An op each of whose output elements is a sum of terms."""

    terms: Callable[[Named, int, torch.Tensor], float] | None = None  # per element; None: count by running
    averages: bool = False  # each term is divided by their number
    in_place: bool = False  # the output tensor is the accumulator, on every backend
    skips_nan: bool = False
    swamps: bool = False  # its terms are those of `self` along `dim`, and some may be too small to count


def reduced_terms(named: Named, place: int, out: torch.Tensor) -> float:
    return max(1.0, float(named["self"].numel()) / out.numel())


def window(rank: int) -> Sum:
    return Sum(lambda named, *_: math.prod((list(named["kernel_size"]) * rank)[:rank]), averages=True)


def convolution_terms(named: Named, place: int, out: torch.Tensor) -> float:
    if place:  # the gradient of the weight, or of the bias
        return float(named["grad_output"].numel() / named["grad_output"].shape[1])
    return float(named["weight"].numel() / out.shape[1])


def accumulator_of(format: Format) -> Format:
    return format if format.bits >= formats.FLOAT32.bits else formats.FLOAT32


def worst_order(terms: Any, accumulator: Format) -> Any:
    """The noise of adding that many terms one by one in the worst order, relative to their summed sizes."""
    is_tensor = isinstance(terms, torch.Tensor)
    longest = terms.clamp(max=LONGEST_WORST_ORDER) if is_tensor else min(terms, LONGEST_WORST_ORDER)
    return longest**0.5 * (PER_TERM * accumulator.eps)
