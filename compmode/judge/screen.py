"""The cheap tests, which can only pass an output. They work a piece at a time, and run no golden."""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor

from compmode.core import formats, tensors
from compmode.judge import grades, metrics, significance
from compmode.judge.case import AtenCall, Pair
from compmode.judge.metrics import Difference
from compmode.judge.significance import Noise
from compmode.ops import bounds
from compmode.ops.info import op_info

_MARGIN = 0.8  # a sample stands for the whole output here, so it must stay inside the limit


def can_screen(pair: Pair) -> bool:
    """Whether the output is plain floats, beside a golden that is wide enough to measure with."""
    return (
        pair.golden.dtype in (torch.float32, torch.float64)
        and pair.actual.is_floating_point()
        and pair.actual.element_size() <= pair.golden.element_size()
        and not (pair.exact or pair.stored.block or pair.arithmetic.format.block)
        and pair.arithmetic.format.bits > 0
    )


def passes(pair: Pair, aten: AtenCall | None, index: int = 0) -> bool:
    """Whether an output of the right form is right, with nothing to remark on."""
    if not can_screen(pair):
        return tensors.same_bits(pair.actual, pair.golden)
    if all(tensors.same_bits(g.to(dtype=a.dtype), a) for g, a in tensors.pieces(pair.golden, pair.actual)):
        return True
    at = metrics.sample_of(pair.golden, pair.actual)
    actual = tensors.bits(pair.actual).take(at).view(pair.actual.dtype)
    sample = Difference(dataclasses.replace(pair, actual=actual, golden=pair.golden.take(at), before=None))
    format, careful = pair.arithmetic.format, pair.arithmetic.careful
    if (sample.error.abs() <= sample.base_tolerance).all() and _is_within(pair):
        may_only_move = aten is None and tensors.fits(sample.golden, pair.stored)
        is_careful = format is pair.stored or grades.is_plainly_careful(sample, _MARGIN)
        return is_careful and not (may_only_move or sample.is_one_sided)
    if aten is None:
        return False
    info = op_info(aten.op)
    if info.updates and pair.before is not None:
        found = bounds.update(pair.before, pair.golden, format)
    else:
        found = info.noise_lower_bounds(aten.args, aten.kwargs, index, pair.golden, format)
    is_careful = grades.is_plainly_careful(sample, _MARGIN)
    if not is_careful and (careful is None or careful.format is not format):
        return False
    for sigma, shared in found:
        # In a careful kernel's format a bound holds for its noise too, but for terms that a long sum swamps.
        if is_careful or shared is None:
            noise = Noise(sigma.expand(pair.golden.shape).take(at).to(sample.dtype))
            if shared is not None:
                lean = noise.sigma * shared.expand(pair.golden.shape).take(at) * sample.golden.sign()
                noise = noise._replace(samples=[lean])
            if significance.excess(sample, noise) is None and _is_within(pair, sigma):
                return True
    return False


def _is_within(pair: Pair, sigma: Tensor | None = None) -> bool:
    """The test of the worst element. An in-place op must also have moved each value that is a ULP off."""
    stored, format, before = pair.stored, pair.arithmetic.format, pair.before
    ulps = max(stored.eps, format.eps * tensors.library_ulps(format))
    is_in_place = before is not None and (before.shape, before.dtype) == (
        pair.actual.shape,
        pair.actual.dtype,
    )
    # An absent tensor's stand-in is never read.
    given = (pair.actual if x is None else x for x in (sigma, before if is_in_place else None))
    excesses = []
    for golden, actual, noise, old in tensors.pieces(pair.golden, pair.actual, *given):
        if is_in_place and (kept := tensors.bits(actual) == tensors.bits(old)).any():
            error = actual.to(dtype=golden.dtype, copy=True).sub_(golden).abs_()
            excesses.append(error.sub_(tensors.ulp(golden, stored)).mul_(kept).max())
        factor = ulps
        if (golden.dtype, actual.dtype) == (torch.float64, torch.float32):
            # Several times faster in float32. Rounding the golden may cross a power of 2, and costs a ULP.
            golden, factor = golden.float(), ulps - formats.FLOAT32.eps
            power = tensors.leading_power(golden * (1 - formats.FLOAT32.eps))
        else:
            power = tensors.leading_power(golden)
        excess = actual.to(dtype=golden.dtype).sub(golden).abs_()
        excess.sub_(power.clamp_(min=min(stored.tiny, format.tiny)), alpha=factor)
        excesses.append(
            (excess if sigma is None else excess.sub_(noise, alpha=significance.WORST_SIGMAS)).max()
        )
    # A NaN or an infinity, on either side, makes the maximum NaN or infinite.
    return bool(torch.stack(excesses).max() <= 0)
