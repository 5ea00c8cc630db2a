"""Hypotheses that an argument was ignored, misread or narrowed: the golden is run as if it had been."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from compmode.core import formats, tensors
from compmode.core.formats import Format
from compmode.diagnosis.evidence import Cause, Evidence
from compmode.diagnosis.places import Region

# TF32 has float16's bits with float32's range, and so stands for both.
_NARROW_FLOATS = tuple(map(formats.named, ("float32", "tf32", "bfloat16", "float8_e4m3fn", "float8_e5m2")))
_ADVISED = tuple(map(formats.named, ("float32", "tf32", "bfloat16")))
_LEAST_AGREEMENT = 0.2
_CHANCE_SIGMAS = 4.0
_MOST_SKEW = 4.0
_MOST_ROUNDINGS = 4.0  # the size of a kernel's error, in that of rounding only its inputs or its result
_SAMPLED = 512  # so few that neighbouring values round independently
_NARROW_INTEGERS = (
    torch.float64,
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.int32,
    torch.int16,
    torch.int8,
    torch.uint8,
)
_FIT_ITERATIONS = 10
_ROUND_WITHIN = 0.003
_INDEX_BITS_TRIED = 6


def layout(evidence: Evidence) -> Iterator[Cause]:
    for place, entry in enumerate(evidence.inputs):
        values = entry.values
        ways = [(read, text) for text, read in entry.misread.items()]
        if values.dim() == 4 and values.shape[1] > 1:
            n, c, h, w = values.shape
            ways.append(
                (
                    values.movedim(1, -1).reshape(values.shape),
                    f"{entry.label} is read as NCHW, but stored as NHWC",
                )
            )
            ways.append(
                (
                    values.reshape(n, h, w, c).movedim(-1, 1),
                    f"{entry.label} is read as NHWC, but stored as NCHW",
                )
            )
        for misread, text in ways:
            if evidence.is_explained_by(evidence.rerun({place: misread.to(values.dtype)})):
                yield Cause("layout", text)
    for place, entry in enumerate(evidence.inputs):
        square = entry.values.dim() >= 2 and entry.values.shape[-1] == entry.values.shape[-2] > 1
        if square and evidence.is_explained_by(evidence.rerun({place: entry.values.mT})):
            yield Cause("layout", f"{entry.label} is read transposed")
    width = evidence.pair.golden.shape[-1] if evidence.pair.golden.dim() else 0
    if width > 2 and width % 2 == 0 and evidence.inputs and evidence.inputs[0].values.shape[-1:] == (width,):
        halves = torch.arange(width).view(-1, 2).T.flatten()
        for order, text in (
            (halves, "interleaved, not as two halves"),
            (halves.argsort(), "as two halves, not interleaved"),
        ):
            result = evidence.rerun({0: evidence.inputs[0].values[..., order]})
            if result is not None and evidence.is_explained_by(result[..., order.argsort()]):
                yield Cause("layout", f"the pairs of the last dimension are taken {text}")


def wrapped_tables(evidence: Evidence) -> Iterator[Cause]:
    """Where the error starts at a power of two, a table's rows may start over there."""
    bad = evidence.bad
    for axis, length in enumerate(bad.shape):
        first = int(bad.movedim(axis, 0).reshape(length, -1).any(1).int().argmax())
        tables = {
            place: e.values
            for place, e in enumerate(evidence.inputs)
            if place and e.values.shape[:1] == (length,)
        }
        if first >= 8 and first & (first - 1) == 0 and tables:
            rows = torch.arange(length) % first
            if evidence.is_explained_by(
                evidence.rerun({place: table[rows] for place, table in tables.items()})
            ):
                names = " and ".join(evidence.inputs[place].label for place in tables)
                yield Cause("index limit", f"the rows of {names} start over at {first}")


def extent(evidence: Evidence, candidate: torch.Tensor | None, part: Region | None) -> str | None:
    """Words for where the candidate is the output: none for all of it. None if it is not."""
    if evidence.is_explained_by(candidate):
        return ""
    return f" in {part.text}" if part and evidence.is_explained_by(candidate, part.mask) else None


def ignored_tensor(evidence: Evidence, part: Region | None) -> Iterator[Cause]:
    for place, entry in enumerate(evidence.inputs if len(evidence.inputs) > 1 else ()):
        for fill, word in ((0, "zeros"), (1, "ones")):
            candidate = evidence.rerun({place: torch.full_like(entry.values, fill)})
            if (where := extent(evidence, candidate, part)) is not None:
                text = f"{entry.label} is ignored{where}: the golden with {word} for it matches"
                yield Cause("argument", text, entry.label)


def other_setting(evidence: Evidence, part: Region | None, name: str) -> Iterator[Cause]:
    value = evidence.settings[name]
    if type(value) is int:  # it may itself pick the part, where any other number would then match
        part = None
    for other in _likely_instead_of(value):
        if (where := extent(evidence, evidence.rerun(settings={name: other}), part)) is not None:
            matches = f"the golden with {other!r} for {value!r} matches"
            yield Cause("argument", f"argument {name!r} acts as another value{where}: {matches}")
            return


def _likely_instead_of(value: Any) -> list[Any]:
    others: list[Any] = []
    if isinstance(value, bool):
        others = [not value]
    elif isinstance(value, int):
        others = [0, 1, None, value - 1, value + 1]
    elif isinstance(value, float):
        others = [0.0, 1.0, None]
    elif isinstance(value, list | tuple) and all(isinstance(item, int) for item in value):
        others = [type(value)([fill] * len(value)) for fill in (0, 1) if type(value) in (list, tuple)]
    elif isinstance(value, str):
        others = [None, "none", "sum", "mean"]
    return [other for other in others if other != value]


def fitted_setting(evidence: Evidence, name: str) -> Iterator[Cause]:
    value = evidence.settings[name]
    if type(value) is float:
        found = fit(evidence, lambda number: evidence.rerun(settings={name: number}), value)
        if found is not None:
            yield Cause("argument", f"argument {name!r} acts as {found:.4g}, not as {value:.4g}", name)


def fit(
    evidence: Evidence, golden_with: Callable[[float], torch.Tensor | None], start: float
) -> float | None:
    """The round number at which the golden matches the output, by the secant method."""
    if evidence.difference.misplaced is not None or len(evidence.golden.flatten()[:4096].unique()) < 3:
        return None
    weight = 1 / (evidence.allowance + evidence.difference.ulp).double()
    old, old_result, new = start, evidence.golden.double(), start * 0.5 or 1e-3
    for _ in range(_FIT_ITERATIONS):
        result = golden_with(new)
        if result is None:
            return None
        values = evidence.difference.real(result).double()
        slope = ((values - old_result) * weight).nan_to_num(0.0, 0.0, 0.0)
        left = ((evidence.actual - values) * weight).nan_to_num(0.0, 0.0, 0.0)
        move = float((left * slope).sum() / slope.square().sum()) * (new - old)
        if evidence.is_explained_by(result, fitted=True):
            return _as_round(new + move if abs(move) < 0.2 * abs(new) else new)
        if not math.isfinite(move) or abs(move) < 1e-7 * abs(new):
            return None
        # Such numbers, an eps or a scale, keep their sign and may be orders of magnitude away.
        old, old_result, new = new, values, new + move if (new + move) * start > 0 else new / 30
    return None


def _as_round(number: float) -> float | None:
    """Some value of a rate or an eps imitates many other mistakes, but seldom one that people type."""
    typed = float(f"{number:.1e}")
    is_round = f"{abs(typed):.1e}"[2] in "05" and abs(number - typed) <= _ROUND_WITHIN * abs(typed)
    return typed if is_round else None


def _rounded_inputs(evidence: Evidence, format: Format, truncate: bool) -> dict[int, torch.Tensor]:
    """Those that the format does not hold already, by place."""
    return {
        place: evidence.rounded(entry.values, format, truncate)
        for place, entry in enumerate(evidence.inputs)
        if entry.values.is_floating_point()
        and entry.format.bits > format.bits
        and not tensors.fits(entry.values, format)
    }


def narrowed_floats(evidence: Evidence) -> Iterator[Cause]:
    for format in _NARROW_FLOATS:
        for truncate in (False, True) if format.bits > 4 else (False,):
            inputs = _rounded_inputs(evidence, format, truncate) if evidence.may_be_rounding(format) else {}
            wider = list(inputs)
            subsets = (wider, wider[1:], wider[:-1], *([place] for place in wider))
            for places in dict.fromkeys(map(tuple, filter(None, subsets))):
                if evidence.is_explained_by(evidence.rerun({place: inputs[place] for place in places})):
                    what = " and ".join(evidence.inputs[place].label for place in places)
                    what += " is" if len(places) == 1 else " are"
                    name = "tf32 or float16" if format is formats.TF32 else format.name
                    yield Cause("precision", f"{what} {'truncated' if truncate else 'rounded'} to {name}")
                    return


def rounding_format(evidence: Evidence) -> str:
    """The widest common format that has left its mark on the error, and at which the call would pass.

    That an error is as small as a format's rounding says nothing of where it came from.
    """
    if evidence.finding.kind != "value" or evidence.difference.discrete:
        return ""
    for format in _ADVISED:
        if format.bits >= evidence.pair.arithmetic.format.bits or not evidence.may_be_rounding(format):
            continue
        if _shows_rounding_to(evidence, format) and evidence.passes_at(format):
            in_half = format is formats.TF32 and tensors.fits(evidence.pair.actual, formats.FLOAT16)
            return "float16" if in_half else format.name
    return ""


def _shows_rounding_to(evidence: Evidence, format: Format) -> bool:
    """Whether the error has in it what rounding the result, or the inputs, to the format would make."""
    for truncate in (False, True):
        inputs = _rounded_inputs(evidence, format, truncate)
        from_inputs = evidence.rerun(inputs) if inputs else None
        for candidate in (evidence.rounded(evidence.golden, format, truncate), from_inputs):
            if evidence.is_explained_by(candidate):
                return True
            # Truncation shrinks values, and so in part resembles any factor that is too small.
            if candidate is not None and not truncate and _go_together(evidence, candidate):
                return True
    return False


def _go_together(evidence: Evidence, candidate: torch.Tensor) -> bool:
    """Whether the error is of the candidate's size throughout, and follows it more closely than by chance."""
    error, golden = evidence.difference.error.double(), evidence.golden.double()
    predicted = (evidence.difference.real(candidate) - golden).nan_to_num(0.0, 0.0, 0.0)
    live = ((predicted != 0) & (golden != 0) & golden.isfinite()).flatten().nonzero().flatten()
    live = live[:: max(1, len(live) // _SAMPLED)]
    values, order = golden.take(live).sort()
    live = live[order[1:][values.diff() != 0]]  # equal results err alike, and count as one
    if len(live) < 2:
        return False
    found, wanted = (x.take(live) / golden.take(live) for x in (error, predicted))
    ratios = (found / wanted).abs()
    if float(ratios.quantile(0.25)) < 0.1 or float(ratios.median()) > _MOST_ROUNDINGS:
        return False
    # A fixed grid, as cancellation leaves, is like a format at one size only, and far coarser below it.
    by_size = ratios[golden.take(live).abs().argsort()]
    if float(by_size[: len(live) // 10 + 1].median()) > _MOST_SKEW * float(
        by_size[len(live) // 2 :].median()
    ):
        return False
    # From one value to the next, so that a trend cannot decide, and by sign, so that a few elements cannot.
    agreement = float((found.diff().sign() * wanted.diff().sign()).mean())
    return agreement >= max(_LEAST_AGREEMENT, _CHANCE_SIGMAS / math.sqrt(len(live)))


def narrowed_integers(evidence: Evidence) -> Iterator[Cause]:
    integers = {
        place: entry
        for place, entry in enumerate(evidence.inputs)
        if entry.values.dtype in (torch.int64, torch.int32)
    }
    gives_integers = not evidence.difference.is_float and evidence.pair.actual.dtype != torch.bool
    for dtype in _NARROW_INTEGERS if integers or gives_integers else ():
        name = str(dtype).removeprefix("torch.")
        inputs = {place: entry.values.to(dtype).to(entry.values.dtype) for place, entry in integers.items()}
        changed = any(not torch.equal(inputs[place], entry.values) for place, entry in integers.items())
        results = [evidence.pair.golden, *([evidence.rerun(inputs)] if changed else [])]
        for result in (result for result in results if result is not None):
            if evidence.is_explained_by(result.to(dtype).to(result.dtype) if gives_integers else result):
                yield Cause("integers", f"the integers pass through {name}")
                return
    for place, entry in integers.items():
        top = int(entry.values.max()).bit_length() if entry.values.numel() else 0
        for bits in range(top - 1, max(top - 1 - _INDEX_BITS_TRIED, 2), -1):
            if evidence.is_explained_by(evidence.rerun({place: entry.values % 2**bits})):
                yield Cause("index limit", f"{entry.label} wraps around at {2**bits:,}")
