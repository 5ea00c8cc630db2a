"""Hypotheses that an argument was ignored, misread or narrowed: the golden is run as if it had been."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from compmode import formats
from compmode.diagnosis.evidence import Cause, Evidence
from compmode.diagnosis.places import Region

_NARROW_FLOATS = tuple(
    formats.named(name) for name in ("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
)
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
_FIT_STEPS = 8
_USUAL_CONSTANTS = (1e-2, 1e-3, 1e-5, 1e-6, 1e-8, 1e-12)
_INDEX_BITS_TRIED = 6


def layout(evidence: Evidence) -> Iterator[Cause]:
    for place, entry in enumerate(evidence.inputs):
        values = entry.values
        dense = torch.empty(values.shape, device="meta").stride()
        ways = []
        if (
            entry.strides
            and not torch.empty_strided(values.shape, entry.strides, device="meta").is_contiguous()
        ):
            ways.append(
                (
                    entry.misread(dense, entry.offset),
                    f"the strides {entry.strides} of {entry.label} are ignored",
                )
            )
        if entry.offset:
            ways.append(
                (
                    entry.misread(entry.strides, 0),
                    f"the storage offset {entry.offset} of {entry.label} is ignored",
                )
            )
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
            if misread is not None and evidence.is_explained_by(
                evidence.rerun({place: misread.to(values.dtype)})
            ):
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


def ignored(evidence: Evidence, found: Region | None) -> Iterator[Cause]:
    def holds(candidate: torch.Tensor | None) -> str | None:
        # A result of all zeros would match whichever factor were left out.
        if candidate is None or not bool(candidate.any()):
            return None
        if evidence.is_explained_by(candidate):
            return ""
        return f" in {found.text}" if found and evidence.is_explained_by(candidate, found.mask) else None

    for name, value in evidence.settings.items():
        for other in _neutral(value):
            if (where := holds(evidence.rerun(settings={name: other}))) is not None:
                yield Cause(
                    "argument",
                    f"argument {name!r} is ignored{where}: the golden with {other!r} for {value!r} matches",
                )
    largest = max(
        range(len(evidence.inputs)), key=lambda place: evidence.inputs[place].values.numel(), default=0
    )
    for place, entry in enumerate(evidence.inputs):
        if len(evidence.inputs) > 1 and (place or place != largest):
            for fill, word in ((0, "zeros"), (1, "ones")):
                if (where := holds(evidence.rerun({place: torch.full_like(entry.values, fill)}))) is not None:
                    yield Cause(
                        "argument", f"{entry.label} is ignored{where}: the golden with {word} for it matches"
                    )


def _neutral(value: Any) -> list[Any]:
    others: list[Any] = []
    if isinstance(value, bool):
        others = [not value]
    elif isinstance(value, int | float):
        others = [type(value)(0), type(value)(1), None]
    elif isinstance(value, list | tuple) and all(isinstance(item, int) for item in value):
        others = [[0] * len(value), [1] * len(value)]
    elif isinstance(value, str):
        others = [None, "none", "sum", "mean"]
    return [other for other in others if other != value]


def other_value(evidence: Evidence) -> Iterator[Cause]:
    for name, value in evidence.settings.items():
        if type(value) not in (int, float):
            continue

        def golden_with(number: float, name: str = name) -> torch.Tensor | None:
            return evidence.rerun(settings={name: number})

        guesses = (value - 1, value + 1) if isinstance(value, int) else _USUAL_CONSTANTS
        found = next((guess for guess in guesses if evidence.is_explained_by(golden_with(guess))), None)
        if found is None and isinstance(value, float):
            found = fit(evidence, golden_with, value)
        if found is not None:
            yield Cause("argument", f"argument {name!r} acts as {found:.4g}, not as {value:.4g}")


def fit(
    evidence: Evidence, golden_with: Callable[[float], torch.Tensor | None], start: float
) -> float | None:
    """The number at which the golden matches the output, by the secant method."""
    if evidence.difference.misplaced is not None or len(evidence.golden.flatten()[:4096].unique()) < 3:
        return None
    weight = 1 / (evidence.allowance + evidence.difference.grain).double()
    old, old_result, new = start, evidence.golden.double(), start * 0.5 or 1e-3
    for _ in range(_FIT_STEPS):
        result = golden_with(new)
        if result is None:
            return None
        values = evidence.difference.real(result).double()
        slope = ((values - old_result) * weight).nan_to_num(0.0, 0.0, 0.0)
        left = ((evidence.actual - values) * weight).nan_to_num(0.0, 0.0, 0.0)
        move = float((left * slope).sum() / slope.square().sum()) * (new - old)
        if evidence.is_explained_by(result):
            return new + move if abs(move) < 0.2 * abs(new) else new
        if not math.isfinite(move) or not move:
            return None
        # Such numbers, an eps or a scale, keep their sign and may be orders of magnitude away.
        old, old_result, new = new, values, new + move if (new + move) * start > 0 else new / 30
    return None


def narrowed_floats(evidence: Evidence) -> Iterator[Cause]:
    floats = [place for place, entry in enumerate(evidence.inputs) if entry.values.is_floating_point()]
    relative = evidence.finding.stats.rel_l2 or 0.0
    for format in _NARROW_FLOATS:
        wider = [place for place in floats if evidence.inputs[place].format.bits > format.bits]
        if not wider or (evidence.difference.is_float and relative > 30 * format.eps):
            continue
        # TF32 has float16's bits with float32's range.
        grid = formats.TF32 if format is formats.FLOAT16 else format
        subsets = (wider, wider[1:], wider[:-1], *([place] for place in wider))
        for places in dict.fromkeys(map(tuple, filter(None, subsets))):
            for truncate in (False, True) if format.bits > 4 else (False,):
                inputs = {
                    place: evidence.rounded(evidence.inputs[place].values, grid, truncate) for place in places
                }
                if evidence.is_explained_by(evidence.rerun(inputs)):
                    what = " and ".join(evidence.inputs[place].label for place in places)
                    what += " is" if len(places) == 1 else " are"
                    name = "tf32 or float16" if grid is formats.TF32 else format.name
                    yield Cause("precision", f"{what} {'truncated' if truncate else 'rounded'} to {name}")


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
    for place, entry in integers.items():
        top = int(entry.values.max()).bit_length() if entry.values.numel() else 0
        for bits in range(top - 1, max(top - 1 - _INDEX_BITS_TRIED, 2), -1):
            if evidence.is_explained_by(evidence.rerun({place: entry.values % 2**bits})):
                yield Cause("index limit", f"{entry.label} wraps around at {2**bits:,}")
