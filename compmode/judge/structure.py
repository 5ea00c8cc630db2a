"""Checks that need no tolerance: shapes, kinds of dtype, and where NaN and infinity stand."""

from __future__ import annotations

import torch

from compmode.judge import metrics
from compmode.judge.case import Finding, Pair
from compmode.judge.difference import Difference
from compmode.records import Stats


def _number_kind(dtype: torch.dtype) -> str:
    if dtype.is_complex:
        return "complex"
    return "float" if dtype.is_floating_point else "bool" if dtype == torch.bool else "integer"


def wrong(label: str, actual: torch.Tensor, detail: str, diagnosis: str = "") -> Finding:
    stats = Stats(label, metrics.dtype_name(actual.dtype), tuple(actual.shape), count=actual.numel())
    return Finding("structure", detail, stats, diagnosis)


def check_form(pair: Pair) -> Finding | None:
    actual, golden = pair.actual, pair.golden
    if actual.shape != golden.shape:
        same_size = "the same number of elements in another shape" if actual.numel() == golden.numel() else ""
        return wrong(pair.label, actual, f"wrong shape: the golden's is {list(golden.shape)}", same_size)
    if _number_kind(actual.dtype) != _number_kind(golden.dtype):
        return wrong(pair.label, actual, f"wrong dtype: the golden gives {_number_kind(golden.dtype)} values")
    return None


def check_specials(difference: Difference) -> Finding | None:
    misplaced = difference.misplaced
    if misplaced is None:
        return None
    actual = difference.real(difference.pair.actual)[misplaced]
    golden = difference.real(difference.pair.golden)[misplaced]
    counts = {
        "NaN made": actual.isnan(),
        "NaN swallowed": golden.isnan(),
        "infinity made": actual.isinf() & ~golden.isnan(),
        "infinity lost": golden.isinf() & actual.isfinite(),
    }
    diagnosis = ", ".join(f"{what} in {int(at.sum()):,} places" for what, at in counts.items() if at.any())
    stats = metrics.describe(difference, misplaced)
    detail = f"{stats.bad_count:,} of {stats.count:,} values differ in being NaN or infinite"
    return Finding("structure", detail, stats, diagnosis)
