"""Checks that need no tolerance: shapes, kinds of dtype, and where NaN and infinity stand."""

from __future__ import annotations

import dataclasses

import torch

from compmode.judge import metrics
from compmode.judge.case import Finding, Pair
from compmode.judge.difference import Difference
from compmode.records import Stats


def _number_kind(dtype: torch.dtype) -> str:
    if dtype.is_complex:
        return "complex"
    return "float" if dtype.is_floating_point else "bool" if dtype == torch.bool else "integer"


def wrong(label: str, actual: torch.Tensor, detail: str, diagnosis: str = "", cause: str = "") -> Finding:
    stats = Stats(label, metrics.dtype_name(actual.dtype), tuple(actual.shape), count=actual.numel())
    return Finding("structure", detail, stats, diagnosis, cause)


def broken_rule(label: str, actual: torch.Tensor, how: str) -> Finding:
    return dataclasses.replace(wrong(label, actual, "it breaks a rule of this op", how, "rule"), kind="value")


def wrong_dtype(label: str, actual: torch.Tensor, why: str, dtype: torch.dtype | None) -> Finding:
    finding = wrong(
        label, actual, "wrong dtype", f"it is {metrics.dtype_name(actual.dtype)}, but {why}", "dtype"
    )
    return dataclasses.replace(finding, dtype=dtype)


def check_form(pair: Pair) -> Finding | None:
    actual, golden = pair.actual, pair.golden
    if actual.shape != golden.shape:
        detail = f"wrong shape: the golden's is {list(golden.shape)}"
        return wrong(pair.label, actual, detail, _other_shape(actual.shape, golden.shape), "shape")
    if _number_kind(actual.dtype) != _number_kind(golden.dtype):
        return wrong_dtype(pair.label, actual, f"the golden gives {_number_kind(golden.dtype)} values", None)
    return None


def _other_shape(actual: torch.Size, golden: torch.Size) -> str:
    if [size for size in actual if size != 1] == [size for size in golden if size != 1]:
        return "the shapes differ only in dimensions of size 1"
    if sorted(actual) == sorted(golden):
        return "the shape is the golden's with its dimensions transposed"
    if actual.numel() == golden.numel():
        return "the same number of elements stands in another shape"
    return f"the shape holds {actual.numel():,} elements, and the golden's {golden.numel():,}"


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
    return Finding("structure", detail, stats, diagnosis, "nan", bad=misplaced)
