"""The figures that describe a difference."""

from __future__ import annotations

import math

import numpy as np
import torch

from compmode import tensors
from compmode.judge.difference import Difference
from compmode.records import Stats


def pcc(actual: torch.Tensor, golden: torch.Tensor) -> float | None:
    """Pearson's correlation of finite values; None where it is undefined, as for a constant."""
    centred = []
    for values in (actual, golden):
        flat = tensors.as_real(values).double().flatten()
        if flat.numel() < 2 or bool((flat == flat[0]).all()):
            return None
        flat = flat / flat.abs().max()
        flat = flat - flat.mean()
        centred.append(flat / tensors.norm(flat))
    return max(-1.0, min(1.0, float(centred[0] @ centred[1])))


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
