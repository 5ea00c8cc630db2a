"""The figures that describe a difference."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from compmode.core import tensors
from compmode.judge import chunks
from compmode.judge.difference import Difference
from compmode.records import Stats


def pcc(actual: torch.Tensor, golden: torch.Tensor) -> float | None:
    """Pearson's correlation where both are finite; None where it is undefined, as for a constant."""
    extents = Extents.of(actual, golden)
    if extents.count < 2 or any(low == high for low, high in zip(extents.low, extents.high, strict=True)):
        return None
    scales = [max(-low, high) for low, high in zip(extents.low, extents.high, strict=True)]
    sums = [0.0, 0.0]
    for piece in finite_pieces(actual, golden):
        sums = [
            total + float((values / scale).sum())
            for total, values, scale in zip(sums, piece, scales, strict=True)
        ]
    cross = first = second = 0.0
    for piece in finite_pieces(actual, golden):
        a, g = (
            values / scale - total / extents.count
            for values, scale, total in zip(piece, scales, sums, strict=True)
        )
        cross, first, second = cross + float(a @ g), first + float(a @ a), second + float(g @ g)
    return max(-1.0, min(1.0, cross / math.sqrt(first * second)))


def finite_pieces(actual: torch.Tensor, golden: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The values at which both are finite, flat and in float64, a piece at a time."""
    for piece in chunks.pieces(golden, actual):
        wanted, found = (tensors.as_real(values).double().flatten() for values in piece)
        if not math.isfinite(float(wanted.sum() + found.sum())):
            finite = wanted.isfinite() & found.isfinite()
            wanted, found = wanted[finite], found[finite]
        if wanted.numel():
            yield found, wanted


class Extents(NamedTuple):
    """Of the finite values: the actual ones first, then the golden's."""

    count: int  # type: ignore[assignment]  # hides tuple.count
    low: list[float]
    high: list[float]

    @classmethod
    def of(cls, actual: torch.Tensor, golden: torch.Tensor) -> Extents:
        count, low, high = 0, [math.inf] * 2, [-math.inf] * 2
        for piece in finite_pieces(actual, golden):
            count += piece[0].numel()
            low = [min(least, float(values.min())) for least, values in zip(low, piece, strict=True)]
            high = [max(most, float(values.max())) for most, values in zip(high, piece, strict=True)]
        return cls(count, low, high)


def relative(error: float, scale: float) -> float:
    return error / scale if scale else (math.inf if error else 0.0)


def describe(difference: Difference, bad: torch.Tensor, allowance: torch.Tensor | None = None) -> Stats:
    """Statistics of one output, with the worst element taken from among the `bad` ones."""
    pair, size = difference.pair, difference.error.abs()
    blank = Stats(pair.label, pair.stored.name if difference.is_float else dtype_name(pair.actual.dtype))
    if size.numel() == 0:
        return blank
    severity = size if allowance is None else (size / allowance).nan_to_num(0.0, math.inf)
    if bool(severity.isinf().any()):  # nothing is allowed there, so the largest error is the worst
        severity = size * severity.isinf()
    place = int(torch.where(bad, severity, -1.0).argmax())
    index = tuple(int(i) for i in np.unravel_index(place, size.shape))
    element = index[: pair.actual.dim()]
    return Stats(
        output=blank.output,
        dtype=blank.dtype,
        shape=tuple(pair.actual.shape),
        bad_count=int((bad.any(-1) if pair.actual.is_complex() else bad).sum()),
        count=pair.actual.numel(),
        worst_index=element,
        actual=pair.actual[element].item(),
        golden=pair.golden[element].item(),
        allowance=None if allowance is None else float(allowance[index]),
        max_abs=float(size.max()),
        rel_l2=relative(tensors.norm(size), tensors.norm(difference.golden)),
        max_ulp=float((size / difference.grain).max()),
        pcc=None
        if difference.misplaced is not None
        else pcc(difference.golden + difference.error, difference.golden),
    )


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
