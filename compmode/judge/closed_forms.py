"""Closed forms for how far rounding moves a sum of terms (matmul, convolution, reductions) and attention."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from compmode.compat import schemas
from compmode.core import formats, tensors
from compmode.core.formats import Format
from compmode.judge.case import Arithmetic, AtenCall
from compmode.ops.ambiguity import Named
from compmode.ops.attention import Attention
from compmode.ops.info import op_info
from compmode.ops.noise import LONGEST_WORST_ORDER, PER_TERM, ROUNDING, accumulator_of, worst_order

_TERMS_PER_TRUNCATION = 8
_SHORTEST_PART, _MOST_PARTS = 64, 64  # of a split sum
_FLOAT8_TERMS, _FLOAT8_SUM_EPS = 32, 2.0**-13
_TIES = 1 / 32  # in ULP, what rounding halves away from zero adds to each rounding
_PROBED = 32  # elements along each axis
_COEFFICIENTS = ("alpha", "beta")


@dataclass(frozen=True)
class Noise:
    sigma: torch.Tensor  # independent from element to element
    bias: torch.Tensor  # a bound on errors that need not cancel


def of_sum(
    call: AtenCall, results: Sequence[torch.Tensor | None], arithmetic: Arithmetic, converts: bool = False
) -> list[Noise | None]:
    """The noise on each result. `converts` says that the operands are wider than the arithmetic."""
    info = op_info(call.op)
    form = info.sum
    assert form is not None
    named = schemas.bind(call.op, call.args, call.kwargs)
    operands = [value for value in named.values() if tensors.is_float(value) and value.numel()]
    products = {"matmul": arithmetic.matmul, "convolution": arithmetic.convolution}.get(info.product)
    format = formats.narrowest((arithmetic.format, products or arithmetic.format))
    on_tensor_cores = format is not arithmetic.format
    roundings = 3 if converts else 1  # of each term: both factors if they are converted, and the product
    if on_tensor_cores and not converts:
        converted = sum(not tensors.fits(factor, format) for factor in factors(named))
        is_cast = arithmetic.is_careful or format.storage_only  # so it is rounded, and the product is exact
        roundings, converts = converted if is_cast else 3, bool(converted) and not is_cast
        format = format if converted else arithmetic.format
    by_trait = arithmetic.trait("accumulator", info.family) or arithmetic.trait("atomics", info.family)
    is_narrow = form.in_place or arithmetic.narrow_accumulator or by_trait
    accumulator = format if is_narrow else accumulator_of(format)

    moderate = all(_is_moderate(operand) for operand in operands)
    powers = functools.partial(
        _powers, call, named, form.skips_nan, torch.float32 if moderate else torch.float64
    )
    sizes = powers(1)
    # With a wide accumulator the roundings of the terms matter; otherwise those of the sums dwarf them.
    squares = powers(2) if format.bits < formats.FLOAT32.bits or on_tensor_cores else None
    counts = powers(0) if form.terms is None else None

    found: list[Noise | None] = []
    for place, result in enumerate(results):
        if result is None or not result.numel() or not tensors.is_float(result):
            found.append(None)
            continue
        total = result.abs().nan_to_num(0.0, 0.0)
        size = sizes[place].to(total.dtype).nan_to_num(0.0, 0.0)
        terms = torch.as_tensor(counts[place] if counts else form.terms(named, place, result))  # type: ignore[misc]
        terms = terms.to(total.dtype).clamp(min=1)
        # A careful kernel splits a long sum.
        in_a_row = terms.clamp(max=LONGEST_WORST_ORDER) if arithmetic.is_careful else terms
        sigma = worst_order(terms, accumulator) * size + terms.sqrt() * (PER_TERM * accumulator.eps) * total
        sigma = sigma * (math.sqrt(2) if accumulator is formats.FLOAT64 else 1.0)  # the golden's own error
        # Equal terms round the same way each time, so their errors add up instead of cancelling.
        repeats = _repeats(named, place, bool(info.product), accumulator)
        bias = size * ((in_a_row - 1) * (repeats * accumulator.eps / 4))
        if squares:
            spread = (squares[place] / terms if form.averages else squares[place]).sqrt().to(total.dtype)
            spread = torch.minimum(spread.nan_to_num(0.0), size)
            sigma = torch.hypot(sigma, spread * (ROUNDING * format.eps * math.sqrt(roundings)))
            if not form.averages:  # terms that underflow are rounded on an absolute grid
                sigma = torch.hypot(sigma, terms.sqrt() * (size > 0) * (ROUNDING * format.eps * format.tiny))
            running = torch.hypot(spread / math.sqrt(2), total / math.sqrt(3))  # its RMS along the way
            if on_tensor_cores:  # they truncate the running sum every few terms
                bias = bias + running * terms * (accumulator.eps / _TERMS_PER_TRUNCATION)
            aligned = total * (total / size).nan_to_num()
            for more in _of_running_sum(arithmetic, info.family, terms, running, total, aligned):
                sigma, bias = torch.hypot(sigma, more.sigma), bias + more.bias
        if info.product:  # bfloat16 units flush each subnormal product, as does any under flush-to-zero
            bias = bias + torch.minimum(size, terms * accumulator_of(format).tiny)
        if converts:  # tensor cores truncate their operands, which shrinks every term alike
            bias = bias + total * (format.eps / 2)
        if by_trait:
            bias = bias + swamped_share(terms, format) * size
        if form.swamps and not arithmetic.is_careful:
            bias = bias + _swamped(call, named, total, accumulator)
        found.append(Noise(sigma, bias))
    return found


def factors(named: Named) -> list[torch.Tensor]:
    """The operands of a product, less the one that is added to it."""
    added = ("bias", "self") if "beta" in named else ("bias",)
    return [value for name, value in named.items() if tensors.is_float(value) and name not in added]


def swamped_share(terms: torch.Tensor, accumulator: Format) -> torch.Tensor:
    """What a narrow running sum may lose, as its ULP grows to the size of the terms."""
    return (terms * (accumulator.eps / 4)).square().clamp(max=1)


def _of_running_sum(
    arithmetic: Arithmetic,
    family: str,
    terms: torch.Tensor,
    running: torch.Tensor,
    total: torch.Tensor,
    aligned: torch.Tensor,
) -> Iterator[Noise]:
    """Where a wide accumulator is narrowed on the way. `aligned` is the total, if its terms have one sign."""
    eps, none = arithmetic.format.eps, torch.zeros(())
    biased = arithmetic.trait("biased sums", family)
    if every := arithmetic.rounds_sums_every or (biased.terms or 1 if biased else 0):
        times = terms / every
        yield Noise(running * times.sqrt() * (ROUNDING * eps), none)
        if biased:  # in proportion to the running sum's mean: half the total, give or take its wandering
            wandering = (running.square() - total.square() / 3).clamp(min=0).sqrt() / math.sqrt(6)
            yield Noise(wandering * times * (_TIES * eps), total / 2 * times * (_TIES * eps))
    if arithmetic.trait("split sums", family):
        parts = (terms / _SHORTEST_PART).floor().clamp(max=_MOST_PARTS)
        yield Noise(running * parts.sqrt() * (ROUNDING * eps), none)
    if truncated := arithmetic.trait("truncated sums", family):
        count = terms.clamp(max=truncated.terms) if truncated.terms else terms
        lost = (aligned / 2 + running / _FLOAT8_TERMS) * count * _FLOAT8_SUM_EPS
        yield Noise(running * count.sqrt() * (_FLOAT8_SUM_EPS / 2), lost)


def _is_moderate(operand: torch.Tensor) -> bool:
    """Whether products of squares stay well inside float32's range."""
    low, high = torch.aminmax(tensors.as_real(operand))
    return 1e-4 < max(-float(low), float(high)) < 1e6


def _powers(
    call: AtenCall, named: Named, skips_nan: bool, width: torch.dtype, power: int
) -> Sequence[torch.Tensor]:
    """The op applied to the operands' magnitudes raised to `power`: a sum of |term| ** power."""

    def raised(name: str, value: Any) -> Any:
        if tensors.is_float(value):
            size = tensors.widened(value, width).abs()
            if skips_nan:
                size = size.nan_to_num(0.0)
            return size if power == 1 else size.pow_(power)
        if name in _COEFFICIENTS:
            return abs(value) ** power if value else 0
        return None if name == "dtype" else value

    result = call.op(**{name: raised(name, value) for name, value in named.items()})
    return result if isinstance(result, tuple) else (result,)


def repeated_share(operand: torch.Tensor, with_zeros: bool = False) -> float:
    """The share of terms whose roundings add up.

    Each value errs its own way, so it is the root of the chance that two are equal, near or far apart.
    """
    real = torch.atleast_1d(operand.real if operand.is_complex() else operand)
    chance = 1.0 if real.numel() == 1 else 0.0
    for strides in ([1] * real.dim(), [max(1, size // _PROBED) | 1 for size in real.shape]):
        some = real[tuple(slice(0, _PROBED * stride, stride) for stride in strides)]
        for line in (some.movedim(dim, 0) for dim, size in enumerate(some.shape) if size > 1):
            is_equal = (line[1:] == line[:-1]) & ((line[1:] != 0) | with_zeros)
            chance = max(chance, float(is_equal.float().mean()))
    return math.sqrt(chance)


def _is_short(operand: torch.Tensor) -> bool:
    """Such terms are added exactly in float32."""
    return tensors.fits(operand[(slice(_PROBED),) * operand.dim()], formats.BFLOAT16)


def _repeats(named: Named, place: int, is_product: bool, accumulator: Format) -> float:
    """`repeated_share` of the terms of one output."""
    operands = [x for x in factors(named) if x.numel()]
    if "output_mask" in named:  # a convolution's gradients
        operands = [named[name] for name in ("grad_output", *("weight", "input")[place : place + 1])]
    if accumulator.bits >= formats.FLOAT32.bits and all(map(_is_short, operands)):
        return 0.0
    shares = [repeated_share(x) for x in operands]
    return math.prod(shares) if is_product else max(shares, default=0.0)


def _swamped(
    call: AtenCall, named: Named, total: torch.Tensor, accumulator: formats.Format
) -> torch.Tensor | float:
    """The sum of terms too small to move the running total, such as the tail of a peaked softmax."""
    if not named["self"].is_floating_point():
        return 0.0
    values, dims = named["self"], named.get("dim") or None
    threshold = values.sum(dims, keepdim=True).abs() * (accumulator.eps / 2)
    lost = call.op(**{**named, "self": values * (values.abs() < threshold)})
    return torch.as_tensor(lost).abs().nan_to_num(0.0, 0.0).to(total.dtype)


def of_attention(
    attention: Attention, output: torch.Tensor, format: Format
) -> tuple[torch.Tensor, torch.Tensor]:
    """The sigmas of the output and of the logsumexp, to first order, at the cost of about one jittered run.

    They leave out errors that many elements share, so they can pass a call but not fail one.
    """
    sigmas = torch.empty_like(output), output.new_empty(output.shape[:-1])
    for index, block in attention.blocks():
        sigmas[0][index], sigmas[1][index] = _of_block(block, output[index], format)
    return sigmas


def _of_block(
    attention: Attention, output: torch.Tensor, format: Format
) -> tuple[torch.Tensor, torch.Tensor]:
    query, key, value = attention.query, attention.key, attention.value
    rounding = ROUNDING * format.eps * tensors.library_ulps(format)
    summing = accumulator_of(format)

    scores = attention.scores()
    weights = scores.softmax(-1).nan_to_num_(0.0)
    scores.masked_fill_(scores.abs() > tensors.MASK_SIZE, 0.0)
    # The variance of each score is the relative variance of its weight.
    if format is summing:
        terms = query.abs() @ key.abs().mT * worst_order(query.shape[-1], summing)
        variance = terms.mul_(attention.score_scale()).square_()
    else:
        variance = (query.square() @ key.square().mT).mul_((rounding * attention.score_scale()) ** 2)
    variance.addcmul_(scores, scores, value=2 * rounding**2)
    added = weights @ value.abs() * worst_order(key.shape[-2], summing)
    squares = weights.square_()
    rounded = squares @ value.square() * (2 * rounding**2)
    moved = variance.mul_(squares)
    total = moved.sum(-1, keepdim=True)
    # A weight that grows pulls the output towards its value: the sum of moved * (value - output) ** 2.
    pulled = (moved @ value.square() - 2 * output * (moved @ value) + output.square() * total).clamp_(min=0)
    spread = torch.hypot((pulled + rounded).sqrt(), added)
    return spread.nan_to_num(0.0, 0.0), (total.squeeze(-1) + rounding**2).sqrt().nan_to_num(0.0, 0.0)
