"""`sim.profile`, and Tenstorrent's matrix unit. CUDA's kernels are in `cuda`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from compmode.errors import unknown
from compmode.sim import cuda, kernels
from compmode.sim.formats import exponent_of
from compmode.sim.kernels import convolution, tiles

# Stands for the exponent of zero: below any other, and still a float64 after two are added.
_NO_EXPONENT = -400


def _half_away(x: Tensor, exponent: Tensor) -> Tensor:
    step = torch.exp2(exponent)
    return ((x.abs() / step + 0.5).floor() * step).copysign(x)


def _half_up(x: Tensor, exponent: Tensor) -> Tensor:
    step = torch.exp2(exponent)
    return (x / step + 0.5).floor() * step


def _exponent(x: Tensor) -> Tensor:
    return exponent_of(x).masked_fill(x == 0, _NO_EXPONENT)


def _parts(x: Tensor, bits: int) -> list[tuple[Tensor, Tensor]]:
    """The leading `bits` of each value and the rest, each with the exponent that the multiplier gives it."""
    exponent = _exponent(x)
    step = torch.exp2(exponent + 1 - bits)
    high = (x / step).trunc() * step
    return [(high, exponent), (x - high, exponent - bits)]


def _tensix_dot(a: Tensor, b: Tensor) -> Tensor:
    """bfloat16 at HiFi4 with a 16-bit destination, after `mvmul` in ttsim's `tensix.cpp`."""
    plain = tiles.dot(a, b)
    if a.dtype != torch.bfloat16:
        return plain
    total = torch.zeros_like(plain, dtype=torch.float64)
    rows, columns = (F.pad(x.double(), (0, -x.shape[-1] % 32)) for x in (a, b.mT))
    for left, right in zip(
        rows.unsqueeze(-2).split(32, -1), columns.unsqueeze(-3).split(32, -1), strict=True
    ):
        # The multiplier is 7 bits by 5, so each tile takes four passes.
        for (x, x_exponent), (y, y_exponent) in itertools.product(_parts(left, 7), _parts(right, 5)):
            tops = (x_exponent + y_exponent).unflatten(-1, (4, 8)).amax(-1, keepdim=True)
            eights = _half_away((x * y).unflatten(-1, (4, 8)), tops - 10).sum(-1)
            for pair, top in zip(eights.split(2, -1), tops.squeeze(-1).split(2, -1), strict=True):
                last = torch.maximum(top.amax(-1), _exponent(total)) - 10
                total = _half_away(total, last) + _half_up(pair, last[..., None]).sum(-1)
                # Only three bits are dropped here, so one sum in eight is a tie: this is the bias.
                total = _half_away(total, _exponent(total) - 7)
    return torch.where(plain.isfinite(), total.float(), plain)


_PROFILES: dict[str, dict[str, Callable[..., Any]]] = {
    "cuda": cuda.KERNELS,
    "tenstorrent": {
        **cuda.products(_tensix_dot),
        "aten.convolution.default": partial(
            convolution.convolution, method=partial(convolution.direct, dot=_tensix_dot)
        ),
    },
}


@contextmanager
def profile(name: str) -> Iterator[None]:
    """Make the kernels compute as the stock ones of "cuda" or "tenstorrent" do, on every thread."""
    if not isinstance(name, str) or name not in _PROFILES:
        raise unknown("profile", name, _PROFILES)
    entry = (object(), _PROFILES[name])
    kernels.profiles.append(entry)
    try:
        yield
    finally:
        kernels.profiles.remove(entry)
