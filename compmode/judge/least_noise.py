"""Cheap lower bounds on how far rounding moves the outputs of the commonest ops.

Each keeps only a term or two of what the full trial finds, so an output that passes by one would pass there.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from compmode.compat import schemas
from compmode.core import formats, tensors
from compmode.core.formats import Format
from compmode.judge import sums
from compmode.judge.case import AtenCall
from compmode.ops.info import is_written_out

Named = dict[str, Any]
Bounds = Callable[[Named, int, torch.Tensor, Format], Iterator[torch.Tensor]]

# One rounding moves a value by at least this many steps, as a standard deviation, anywhere in its binade.
_ROUNDING = 0.5 / math.sqrt(12)
# A share of a sum's terms is enough where the limit is far above what the accumulator leaves.
_SHARES = {True: (32, 4), False: (4,)}
_FEWEST_TERMS = {True: 16, False: 128}
_BLOCK = 1 << 19


def covers(call: AtenCall) -> bool:
    return schemas.family(call.op) in _BOUNDS and not schemas.written(call.op) and not is_written_out(call.op)


def sigmas(call: AtenCall, place: int, golden: torch.Tensor, format: Format) -> Iterator[torch.Tensor]:
    """Bounds for one output that broadcast to its shape, the cheapest first."""
    if format.storage_only:
        return
    named = schemas.bind(call.op, call.args, call.kwargs)
    operands = [value for value in named.values() if isinstance(value, torch.Tensor)]
    if all(operand.dtype == golden.dtype for operand in operands) and operands[0].numel():
        for sigma in _BOUNDS[schemas.family(call.op)]({**named, "op": call.op}, place, golden, format):
            yield sigma.to(dtype=torch.float64 if format is formats.FLOAT64 else torch.float32).nan_to_num_(
                0, 0
            )


def _rounding(format: Format) -> float:
    return _ROUNDING * format.eps * tensors.library_ulps(format)


def _summing(terms: int, format: Format) -> float:
    return float(sums.worst_order(terms, max(format, formats.FLOAT32, key=lambda wider: wider.bits)))


def _sizes(values: torch.Tensor) -> torch.Tensor:
    """Magnitudes in float32. What is out of its range is lost, which only lowers the bound."""
    return values.to(dtype=torch.float32, copy=True).abs_()


def _by_shares(
    terms: int, length: int, golden: torch.Tensor, format: Format, size_of: Callable[[int], torch.Tensor]
) -> Iterator[torch.Tensor]:
    """For a sum of `terms` products along an axis of that `length`, from the sizes of its first few."""
    narrow = format.bits < formats.FLOAT32.bits
    fewest = math.ceil(_FEWEST_TERMS[narrow] * length / terms)
    counts = [count for share in _SHARES[narrow] if (count := max(length // share, fewest)) * 3 < length]
    for count in dict.fromkeys((*counts, length)):
        # Each product is rounded too, and n terms' root sum of squares is at least their sum over root n.
        products = sums.ROUNDING * format.eps / math.sqrt(terms * count / length) if narrow else 0.0
        sigma = size_of(count).mul_(max(_summing(terms, format), products))
        if not narrow:  # the partial sums grow towards the total
            for part, total in tensors.pieces(sigma, golden):
                part.add_(_sizes(total), alpha=_summing(terms, format))
        yield sigma


def _product(left: str, right: str) -> Bounds:
    def bounds(named: Named, place: int, golden: torch.Tensor, format: Format) -> Iterator[torch.Tensor]:
        a, b, scale = named[left], named[right], abs(named.get("alpha", 1))
        if a.numel() and b.numel():

            def size_of(count: int) -> torch.Tensor:
                first, second = _sizes(a[..., :count]).mul_(scale), b[..., :count, :]
                columns = max(64, _BLOCK * second.shape[-1] // second.numel())  # so no weight is copied whole
                parts = [first @ _sizes(block) for block in second.split(columns, -1)]
                return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

            yield from _by_shares(a.shape[-1], a.shape[-1], golden, format, size_of)

    return bounds


def _convolution(named: Named, place: int, golden: torch.Tensor, format: Format) -> Iterator[torch.Tensor]:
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


def _batch_norm(named: Named, place: int, golden: torch.Tensor, format: Format) -> Iterator[torch.Tensor]:
    """In inference: the mean and the bias are rounded at their own size, whatever they cancel."""
    if place or named.get("training") or named["running_mean"] is None:
        return
    size = named["running_mean"] * (named["running_var"] + named["eps"]).rsqrt()
    size = size if named["weight"] is None else size * named["weight"]
    size = size.abs() if named["bias"] is None else torch.hypot(size, named["bias"])
    yield (size * _rounding(format)).view(-1, *[1] * (golden.dim() - 2))


def _layer_norm(named: Named, place: int, golden: torch.Tensor, format: Format) -> Iterator[torch.Tensor]:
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


def _softmax(named: Named, place: int, golden: torch.Tensor, format: Format) -> Iterator[torch.Tensor]:
    yield _below_the_peak(named).clamp_(min=1).mul_(golden).mul_(_rounding(format))


def _log_softmax(named: Named, place: int, golden: torch.Tensor, format: Format) -> Iterator[torch.Tensor]:
    """The sum that it takes the logarithm of is at least 1, and is rounded."""
    yield torch.tensor(_rounding(format), dtype=golden.dtype)


def _gelu(named: Named, place: int, golden: torch.Tensor, format: Format) -> Iterator[torch.Tensor]:
    """Half of x is multiplied by a sum with 1."""
    yield named["self"].abs().mul_(_rounding(format) / 2)


_BOUNDS: dict[str, Bounds] = {
    **dict.fromkeys(("mm", "bmm"), _product("self", "mat2")),
    "addmm": _product("mat1", "mat2"),
    "baddbmm": _product("batch1", "batch2"),
    "convolution": _convolution,
    **dict.fromkeys(("native_batch_norm", "_native_batch_norm_legit_no_training"), _batch_norm),
    "native_layer_norm": _layer_norm,
    **dict.fromkeys(("_softmax", "_safe_softmax"), _softmax),
    "_log_softmax": _log_softmax,
    "gelu": _gelu,
}
