"""What is known in closed form of an op's rounding noise: the terms of its sums, and lower bounds.

A lower bound is cheap. It keeps only a term or two of what the judge's full noise estimate finds, so an
output that passes by one would pass there.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from compmode.compat import schemas
from compmode.core import formats, tensors
from compmode.core.formats import Format
from compmode.ops.ambiguity import Named

Sigmas = Iterator[torch.Tensor]
# For the output at a place, whose golden is given: sigmas that broadcast to it, the cheapest first.
Bounds = Callable[[Named, int, torch.Tensor, Format], Sigmas]

# Standard deviation of one rounding, in ULPs relative to the value, averaged over a binade (0.21),
# with a margin for values that sit low in theirs.
ROUNDING = 0.25
# In the worst order partial sums peak at (sum of sizes + |total|) / 2, and their RMS is 1/sqrt(3) of that.
PER_TERM = ROUNDING / 2 / math.sqrt(3)
# Past this many terms, a kernel that adds all the positive ones first, one by one, is not plausible.
LONGEST_WORST_ORDER = 4096
# One rounding moves a value by at least this many ULPs, as a standard deviation, anywhere in its binade.
_LEAST_ROUNDING = 0.5 / math.sqrt(12)
# A share of a sum's terms is enough where the limit is far above what the accumulator leaves.
_SHARES = {True: (32, 4), False: (4,)}
_FEWEST_TERMS = {True: 16, False: 128}
_BLOCK = 1 << 19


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


def _rounding(format: Format) -> float:
    return _LEAST_ROUNDING * format.eps * tensors.library_ulps(format)


def _summing(terms: int, format: Format) -> float:
    return float(worst_order(terms, accumulator_of(format)))


def _sizes(values: torch.Tensor) -> torch.Tensor:
    """Magnitudes in float32. What is out of its range is lost, which only lowers the bound."""
    return values.to(dtype=torch.float32, copy=True).abs_()


def _by_shares(
    terms: int, length: int, golden: torch.Tensor, format: Format, size_of: Callable[[int], torch.Tensor]
) -> Sigmas:
    """For a sum of `terms` products along an axis of that `length`, from the sizes of its first few."""
    narrow = format.bits < formats.FLOAT32.bits
    fewest = math.ceil(_FEWEST_TERMS[narrow] * length / terms)
    counts = [count for share in _SHARES[narrow] if (count := max(length // share, fewest)) * 3 < length]
    for count in dict.fromkeys((*counts, length)):
        # Each product is rounded too, and n terms' root sum of squares is at least their sum over root n.
        products = ROUNDING * format.eps / math.sqrt(terms * count / length) if narrow else 0.0
        sigma = size_of(count).mul_(max(_summing(terms, format), products))
        if not narrow:  # the partial sums grow towards the total
            for part, total in tensors.pieces(sigma, golden):
                part.add_(_sizes(total), alpha=_summing(terms, format))
        yield sigma


def product_bounds(left: str, right: str) -> Bounds:
    def bounds(named: Named, place: int, golden: torch.Tensor, format: Format) -> Sigmas:
        a, b, scale = named[left], named[right], abs(named.get("alpha", 1))
        if a.numel() and b.numel():

            def size_of(count: int) -> torch.Tensor:
                first, second = _sizes(a[..., :count]).mul_(scale), b[..., :count, :]
                columns = max(64, _BLOCK * second.shape[-1] // second.numel())  # so no weight is copied whole
                parts = [first @ _sizes(block) for block in second.split(columns, -1)]
                return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

            yield from _by_shares(a.shape[-1], a.shape[-1], golden, format, size_of)

    return bounds


def convolution_bounds(named: Named, place: int, golden: torch.Tensor, format: Format) -> Sigmas:
    x, weight = named["input"], named["weight"]
    if named["transposed"]:
        return
    channels = weight.shape[1]

    def size_of(count: int) -> torch.Tensor:
        first = _sizes(x.unflatten(1, (-1, channels))[:, :, :count]).flatten(1, 2)
        size: torch.Tensor = schemas.call(
            named["op"], named, input=first, weight=_sizes(weight[:, :count]), bias=None
        )
        return size

    yield from _by_shares(weight[0].numel(), channels, golden, format, size_of)


def batch_norm_bounds(named: Named, place: int, golden: torch.Tensor, format: Format) -> Sigmas:
    """In inference: the mean and the bias are rounded at their own size, whatever they cancel."""
    if place or named.get("training") or named["running_mean"] is None:
        return
    size = named["running_mean"] * (named["running_var"] + named["eps"]).rsqrt()
    size = size if named["weight"] is None else size * named["weight"]
    size = size.abs() if named["bias"] is None else torch.hypot(size, named["bias"])
    yield (size * _rounding(format)).view(-1, *[1] * (golden.dim() - 2))


def layer_norm_bounds(named: Named, place: int, golden: torch.Tensor, format: Format) -> Sigmas:
    """The mean is a sum, and it and the bias are rounded at their own size."""
    x, shape = named["input"], named["normalized_shape"]
    dims = list(range(-len(shape), 0))
    mean, size = x.mean(dims, keepdim=True), x.abs().mean(dims, keepdim=True)
    of_mean = torch.hypot(size * _summing(math.prod(shape), format), mean * _rounding(format))
    if place == 1:
        yield of_mean
    elif place == 0:
        sigma = of_mean * (x.var(dims, correction=0, keepdim=True) + named["eps"]).rsqrt()
        sigma = sigma if named["weight"] is None else sigma * named["weight"].abs()
        yield (
            sigma if named["bias"] is None else torch.maximum(sigma, named["bias"].abs() * _rounding(format))
        )


def _below_the_peak(named: Named) -> torch.Tensor:
    """How far each logit is below the largest: that difference is rounded. A mask rounds to itself."""
    x = named["self"]
    below: torch.Tensor = x.amax(named["dim"], keepdim=True) - x
    return below.masked_fill_(below > tensors.MASK_SIZE, 0.0)


def softmax_bounds(named: Named, place: int, golden: torch.Tensor, format: Format) -> Sigmas:
    yield _below_the_peak(named).clamp_(min=1).mul_(golden).mul_(_rounding(format))


def log_softmax_bounds(named: Named, place: int, golden: torch.Tensor, format: Format) -> Sigmas:
    """The sum that it takes the logarithm of is at least 1, and is rounded."""
    yield torch.tensor(_rounding(format), dtype=golden.dtype)


def gelu_bounds(named: Named, place: int, golden: torch.Tensor, format: Format) -> Sigmas:
    """Half of x is multiplied by a sum with 1."""
    yield named["self"].abs().mul_(_rounding(format) / 2)
