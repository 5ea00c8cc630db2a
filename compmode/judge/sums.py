"""Closed forms for how far rounding moves a sum of terms: matmul, convolution, reductions, scatters."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from compmode.compat import schemas
from compmode.compat.schemas import OpOverload
from compmode.core import formats, tensors
from compmode.judge.case import Arithmetic, AtenCall
from compmode.ops import kinds

# Standard deviation of one rounding, in steps relative to the value, averaged over a binade (0.21),
# with a margin for values that sit low in theirs.
ROUNDING = 0.25
# In the worst order partial sums peak at (sum of sizes + |total|) / 2, and their RMS is 1/sqrt(3) of that.
_PER_TERM = ROUNDING / 2 / math.sqrt(3)
# Past this many terms, a kernel that adds all the positive ones first, one by one, is not plausible.
_LONGEST_WORST_ORDER = 4096
# Up to 16 partial sums added in the narrow format.
_PARTIAL_SUM_ROUNDINGS = 8.0

Named = dict[str, Any]


@dataclass(frozen=True)
class _Form:
    terms: Callable[[Named, int, torch.Tensor], float] | None  # per output element; None: count by running
    averages: bool = False  # each term is divided by their number
    in_place: bool = False  # the output tensor is the accumulator, on every backend


def _inner(operand: str) -> _Form:
    return _Form(lambda named, _, out: named[operand].shape[-1])


def _ratio(named: Named, _: int, out: torch.Tensor) -> float:
    return max(1.0, float(named["self"].numel()) / out.numel())


def _window(rank: int) -> _Form:
    return _Form(lambda named, *_: math.prod((list(named["kernel_size"]) * rank)[:rank]), averages=True)


def _convolution(named: Named, _: int, out: torch.Tensor) -> float:
    return float(named["weight"].numel() / out.shape[1])


def _convolution_backward(named: Named, output: int, out: torch.Tensor) -> float:
    if output == 0:
        return _convolution(named, output, out)
    return float(named["grad_output"].numel() / named["grad_output"].shape[1])


_FORMS = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot"), _inner("self")),
    "addmm": _inner("mat1"),
    "addmv": _inner("mat"),
    "baddbmm": _inner("batch1"),
    "addbmm": _Form(lambda named, *_: named["batch1"].shape[0] * named["batch1"].shape[2]),
    "convolution": _Form(_convolution),
    "_convolution": _Form(_convolution),
    "convolution_backward": _Form(_convolution_backward),
    **dict.fromkeys(("sum", "nansum"), _Form(_ratio)),
    **dict.fromkeys(("mean", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d"), _Form(_ratio, averages=True)),
    "avg_pool2d": _window(2),
    "avg_pool3d": _window(3),
    **dict.fromkeys(("cumsum", "trace"), _Form(None)),
    **dict.fromkeys(
        (
            "index_add",
            "scatter_add",
            "index_put",
            "_index_put_impl",
            "put",
            "embedding_dense_backward",
            "col2im",
        ),
        _Form(None, in_place=True),
    ),
}
_COEFFICIENTS = ("alpha", "beta")


@dataclass(frozen=True)
class Noise:
    sigma: torch.Tensor  # independent from element to element
    bias: torch.Tensor  # a bound on errors that need not cancel


def covers(call: AtenCall) -> bool:
    return schemas.family(call.op) in _FORMS and not schemas.written(call.op)


def multiplies(op: OpOverload) -> bool:
    return schemas.family(op) in kinds.MATMULS or "convolution" in schemas.family(op)


def worst_order(terms: Any, accumulator: formats.Format) -> Any:
    """The noise of adding that many terms one by one in the worst order, relative to their summed sizes."""
    is_tensor = isinstance(terms, torch.Tensor)
    longest = terms.clamp(max=_LONGEST_WORST_ORDER) if is_tensor else min(terms, _LONGEST_WORST_ORDER)
    return longest**0.5 * (_PER_TERM * accumulator.eps)


def noise(
    call: AtenCall, results: Sequence[torch.Tensor | None], arithmetic: Arithmetic, converts: bool = False
) -> list[Noise | None]:
    """The noise on each result. `converts` says that the operands are wider than the arithmetic."""
    name = schemas.family(call.op)
    form = _FORMS[name]
    named = schemas.bind(call.op, call.args, call.kwargs)
    operands = [value for value in named.values() if _is_float(value) and value.numel()]
    products = (
        arithmetic.matmul if name in kinds.MATMULS else arithmetic.convolution if "conv" in name else None
    )
    format = formats.narrowest((arithmetic.format, products or arithmetic.format))
    converts = converts or format is not arithmetic.format
    roundings = 3.0 if converts else 1.0  # of each term: both factors if they are converted, and the product
    narrow = form.in_place or arithmetic.narrow_accumulator or format.bits >= formats.FLOAT32.bits
    accumulator = format if narrow else formats.FLOAT32
    if arithmetic.narrow_partial_sums:
        roundings += _PARTIAL_SUM_ROUNDINGS

    moderate = all(_is_moderate(operand) for operand in operands)
    width = torch.float32 if moderate else torch.float64
    sizes = _powers(call, named, 1, width)
    # With a wide accumulator the roundings of the terms matter; otherwise those of the sums dwarf them.
    squares = _powers(call, named, 2, width) if format.bits < formats.FLOAT32.bits else None
    counts = _powers(call, named, 0, width) if form.terms is None else None
    repeats = _repeat_chance(operands, accumulator)

    found: list[Noise | None] = []
    for place, result in enumerate(results):
        if result is None or not result.numel() or not _is_float(result):
            found.append(None)
            continue
        total = result.abs().nan_to_num(0.0, 0.0)
        size = sizes[place].to(total.dtype).nan_to_num(0.0, 0.0)
        terms = torch.as_tensor(counts[place] if counts else form.terms(named, place, result))  # type: ignore[misc]
        terms = terms.to(total.dtype).clamp(min=1)
        sigma = worst_order(terms, accumulator) * size + terms.sqrt() * (_PER_TERM * accumulator.eps) * total
        sigma = sigma * (math.sqrt(2) if accumulator is formats.FLOAT64 else 1.0)  # the golden's own error
        if squares:
            spread = (squares[place] / terms if form.averages else squares[place]).sqrt().to(total.dtype)
            spread = torch.minimum(spread.nan_to_num(0.0), size)
            sigma = torch.hypot(sigma, spread * (ROUNDING * format.eps * math.sqrt(roundings)))
            if arithmetic.rounds_sums_every:
                running = torch.hypot(spread / math.sqrt(2), total / math.sqrt(3))  # its RMS along the way
                times = (terms / arithmetic.rounds_sums_every).sqrt()
                sigma = torch.hypot(sigma, running * times * (ROUNDING * arithmetic.format.eps))
            if not form.averages:  # terms that underflow are rounded on an absolute grid
                sigma = torch.hypot(sigma, terms.sqrt() * (size > 0) * (ROUNDING * format.eps * format.tiny))
        # Equal terms round the same way each time, so their errors add up instead of cancelling.
        bias = size * ((terms - 1) * (repeats * accumulator.eps / 4))
        if converts:  # tensor cores truncate their operands, which shrinks every term alike
            bias = bias + total * (format.eps / 2)
        found.append(Noise(sigma, bias + _swamped(call, named, total, accumulator)))
    return found


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and tensors.is_inexact(value.dtype)


def _is_moderate(operand: torch.Tensor) -> bool:
    """Whether products of squares stay well inside float32's range."""
    low, high = torch.aminmax(tensors.as_real(operand))
    return 1e-4 < max(-float(low), float(high)) < 1e6


def _powers(call: AtenCall, named: Named, power: int, width: torch.dtype) -> Sequence[torch.Tensor]:
    """The op applied to the operands' magnitudes raised to `power`: a sum of |term| ** power."""

    def raised(name: str, value: Any) -> Any:
        if _is_float(value):
            size = tensors.widened(value, width).abs()
            if schemas.family(call.op) == "nansum":
                size = size.nan_to_num(0.0)
            return size if power == 1 else size.pow_(power)
        if name in _COEFFICIENTS:
            return abs(value) ** power if value else 0
        return None if name == "dtype" else value

    result = call.op(**{name: raised(name, value) for name, value in named.items()})
    return result if isinstance(result, tuple) else (result,)


def _repeat_chance(operands: Sequence[torch.Tensor], accumulator: formats.Format) -> float:
    """Roughly the chance that two terms of one sum are equal, and long enough to be rounded when added."""
    chances, short = [], True
    for operand in sorted(operands, key=torch.Tensor.numel)[-2:]:
        real = torch.atleast_1d(operand.real if operand.is_complex() else operand)
        corner = real[tuple(slice(0, 32 if size > 32 else size) for size in real.shape)]
        along = [
            (corner.narrow(dim, 1, size - 1) == corner.narrow(dim, 0, size - 1))
            & (corner.narrow(dim, 1, size - 1) != 0)
            for dim, size in enumerate(corner.shape)
            if size > 1
        ]
        chances.append(max((float(equal.float().mean()) for equal in along), default=1.0))
        short = short and bool(
            tensors.representable(tensors.widened(corner, torch.float64), formats.BFLOAT16).all()
        )
    return 0.0 if short and accumulator.bits >= formats.FLOAT32.bits else math.prod(chances)


def _swamped(
    call: AtenCall, named: Named, total: torch.Tensor, accumulator: formats.Format
) -> torch.Tensor | float:
    """The sum of terms too small to move the running total, such as the tail of a peaked softmax."""
    name = schemas.family(call.op)
    if name not in ("sum", "mean") or named["self"].is_complex() or not _is_float(named["self"]):
        return 0.0
    values, dims = named["self"], named.get("dim") or None
    threshold = values.sum(dims, keepdim=True).abs() * (accumulator.eps / 2)
    lost = call.op(**{**named, "self": values * (values.abs() < threshold)})
    return torch.as_tensor(lost).abs().nan_to_num(0.0, 0.0).to(total.dtype)
