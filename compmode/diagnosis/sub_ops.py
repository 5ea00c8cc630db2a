"""Hypotheses about one sub-op of the golden: it is run with that sub-op done another way."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from compmode.compat import schemas
from compmode.compat.pytree import tree_map_only
from compmode.compat.schemas import OpOverload
from compmode.core import formats
from compmode.core.formats import Format
from compmode.core.tensors import fits
from compmode.diagnosis import arguments, known_bugs
from compmode.diagnosis.evidence import FEWEST_BITS, Cause, Evidence
from compmode.diagnosis.known_bugs import Op
from compmode.diagnosis.places import Region
from compmode.ops.ambiguity import Named
from compmode.ops.info import OpInfo, op_info, role, sub_ops_of
from compmode.ops.sub_ops import SubOpMode

_MOST_SUB_OPS = 60
_SAME_PLACES = 0.95

Replace = Callable[[int, OpOverload, Op, Named], Any]  # NotImplemented leaves the sub-op as it is


class _Replacing(SubOpMode):
    """Numbers a golden's sub-ops, composite ones first and then their parts, and lets each be replaced."""

    def __init__(self, replace: Replace, after: Callable[[torch.Tensor], torch.Tensor] | None = None) -> None:
        super().__init__()
        self._replace = replace
        self._after = after
        self._count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (result := self._as_aten(func, args, kwargs)) is not NotImplemented:
            return result
        pure = schemas.functional(func)
        if func.is_view or func.namespace == "prims" or pure is None or schemas.out_arguments(func):
            return func(*args, **kwargs)
        named = schemas.bind(func, args, kwargs)
        self._count += 1
        result = self._replace(self._count, pure, functools.partial(schemas.call, pure, named), named)
        if result is NotImplemented:
            result = self._opened_up(pure, args, kwargs)
        if self._after is not None and role(func, args, kwargs) == "rounds":
            result = tree_map_only(torch.Tensor, self._after, result)
        return result if pure is func else args[0].copy_(result)

    def _opened_up(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        parts = sub_ops_of(op)
        if parts is None or op in self._opened:
            return op(*args, **kwargs)
        return self._open(op, parts, args, kwargs)


class SubOp(NamedTuple):
    number: int
    info: OpInfo
    named: Named


def traced(evidence: Evidence) -> list[SubOp]:
    found: list[SubOp] = []

    def note(number: int, op: OpOverload, run: Op, named: Named) -> Any:
        found.append(SubOp(number, op_info(op), named))
        return NotImplemented

    # The control: if the sub-ops give the output as they stand, any change that does nothing would match.
    unchanged = _rerun(evidence, _Replacing(note))
    return [] if unchanged is None or evidence.is_explained_by(unchanged) else found[:_MOST_SUB_OPS]


def _rerun(evidence: Evidence, mode: _Replacing) -> torch.Tensor | None:
    def golden_of(inputs: Any, settings: Any) -> torch.Tensor:
        with mode:
            return plain(inputs, settings)

    plain, evidence.golden_of = evidence.golden_of, golden_of
    try:
        return evidence.rerun()
    finally:
        evidence.golden_of = plain


def _with_sub_op(evidence: Evidence, sub_op: SubOp, run: Callable[[Op, Named], Any]) -> torch.Tensor | None:
    return _rerun(
        evidence,
        _Replacing(
            lambda number, _, op, named: run(op, named) if number == sub_op.number else NotImplemented
        ),
    )


def known_bug(
    evidence: Evidence,
    sub_ops: list[SubOp],
    found: Region | None,
    which: Callable[[OpInfo, Named], Iterator[known_bugs.Bug]],
) -> Iterator[Cause]:
    for sub_op in sub_ops:
        for bug in which(sub_op.info, sub_op.named):
            where = arguments.extent(evidence, _with_sub_op(evidence, sub_op, bug.run), found)
            if where is not None:
                text = f"{where.strip()}, {bug.cause.text}" if where else bug.cause.text
                yield Cause(bug.cause.name, text)


def other_constant(evidence: Evidence, sub_ops: list[SubOp]) -> Iterator[Cause]:
    for sub_op in sub_ops:
        value = sub_op.named.get("other")
        if sub_op.info.family in ("add", "mul", "div") and type(value) is float and value not in (0, 1):

            def golden_with(number: float, sub_op: SubOp = sub_op) -> torch.Tensor | None:
                return _with_sub_op(evidence, sub_op, lambda op, named: op(other=number))

            found = arguments.fit(evidence, golden_with, value)
            if found is not None:
                text = f"the constant {value:.4g} in the golden's {sub_op.info.family} acts as {found:.4g}"
                yield Cause("constant", text, text)


def overflow(evidence: Evidence, sub_ops: list[SubOp]) -> Iterator[Cause]:
    """The golden is run in a format's range, as it stands and in its textbook form."""

    def naive(number: int, op: OpOverload, run: Op, named: Named) -> Any:
        form = op_info(op).textbook
        if form is None or any(entered) or _has_masked_row(named):
            return NotImplemented
        entered.append(True)
        try:
            with mode:
                return form(named)
        finally:
            entered.pop()

    def summed_first(number: int, op: OpOverload, run: Op, named: Named) -> Any:
        if schemas.family(op) not in ("mean", "var", "var_mean"):
            return NotImplemented
        result = run()
        first = result[0] if isinstance(result, tuple) else result
        count = named["self"].numel() / max(1, first.numel())
        limited = limit(first * count) / count
        return (limited, result[1]) if isinstance(result, tuple) else limited

    def limit(values: torch.Tensor) -> torch.Tensor:
        if not values.is_floating_point():
            return values
        overflowed.append(bool((values > format.largest).any()))
        values = torch.where(values.abs() > format.largest, values * math.inf, values)
        return values if makes_nan else values.masked_fill(values.abs() < format.tiny * format.eps / 2, 0.0)

    # A lost eps or a full mask gives 0 / 0 just where an underflow would, so only an overflow explains a NaN.
    makes_nan = bool((evidence.bad & evidence.actual.isnan()).any())
    overflowed: list[bool] = []
    entered: list[bool] = []
    ways: list[tuple[Replace, str]] = [
        (lambda *_: NotImplemented, "an intermediate result"),
        (summed_first, "a sum, before it is divided,"),
    ]
    ways += [
        (naive, f"the textbook form of {sub_op.info.family.strip('_')}")
        for sub_op in sub_ops
        if sub_op.info.textbook
    ][:1]
    # bfloat16 has the range of float32. Nothing points to float16 unless the call holds such numbers.
    in_half = any(entry.format is formats.FLOAT16 for entry in evidence.inputs) or (
        evidence.pair.stored.bits >= formats.FLOAT16.bits
        and fits(evidence.actual.nan_to_num(0, 0, 0), formats.FLOAT16)
    )
    for format in (formats.FLOAT32, *[formats.FLOAT16] * in_half) if sub_ops else ():
        for replace, what in ways:
            mode = _Replacing(replace, limit)
            overflowed.clear()
            if _overflows_alike(evidence, _rerun(evidence, mode)) and (any(overflowed) or not makes_nan):
                yield Cause("overflow", f"{what} leaves the range of {format.name} on the way")
                return


def _has_masked_row(named: Named) -> bool:
    """The textbook softmax gives NaN there at any range, which is no overflow."""
    return "dim" in named and bool(named["self"].isneginf().all(named["dim"]).any())


def _overflows_alike(evidence: Evidence, candidate: torch.Tensor | None) -> bool:
    misplaced = evidence.difference.misplaced
    if candidate is None or misplaced is None:
        return evidence.is_explained_by(candidate)
    # A NaN says nothing of its origin, so it is their places that must be predicted, among finite values.
    # Which sub-ops a kernel keeps in the narrow format decides the few elements at the very edge.
    predicted = ~evidence.difference.real(candidate).isfinite() & evidence.golden.isfinite()
    same = int((predicted & misplaced).sum()) >= _SAME_PLACES * int((predicted | misplaced).sum())
    return same and evidence.bits_of_place >= FEWEST_BITS


def narrowed(evidence: Evidence, sub_ops: list[SubOp]) -> Iterator[Cause]:
    own = min(evidence.pair.arithmetic.format.bits, evidence.pair.stored.bits or 99)
    for format in (formats.FLOAT32, formats.FLOAT16, formats.BFLOAT16, formats.named("float8_e5m2")):
        if format.bits >= own or not evidence.may_be_rounding(format):
            continue
        for truncate, verb in ((False, "rounded"), (True, "truncated")):
            if evidence.is_explained_by(evidence.rounded(evidence.golden, format, truncate)):
                yield Cause("precision", f"the result is {verb} to {format.name}")
                return
        for sub_op in sub_ops if len(sub_ops) > 1 else ():

            def rounded(op: Op, named: Named, format: Format = format) -> Any:
                return evidence.rounded(op(), format)

            if evidence.is_explained_by(_with_sub_op(evidence, sub_op, rounded)):
                what = f"the result of the golden's {sub_op.info.family.strip('_')}"
                yield Cause("precision", f"{what} is rounded to {format.name}")
                return
