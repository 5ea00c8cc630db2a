"""Hypotheses about one step inside the golden: it is run with that step done another way."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from compmode.compat import schemas
from compmode.compat.pytree import tree_map_only
from compmode.compat.schemas import OpOverload
from compmode.core import formats
from compmode.core.formats import Format
from compmode.core.tensors import fits
from compmode.diagnosis import arguments, rivals
from compmode.diagnosis.evidence import FEWEST_BITS, Cause, Evidence
from compmode.diagnosis.places import Region
from compmode.diagnosis.rivals import Named, Op
from compmode.ops import sub_ops
from compmode.ops.info import role

_MOST_STEPS = 60
_SAME_PLACES = 0.95

Replace = Callable[[int, OpOverload, Op, Named], Any]  # NotImplemented leaves the step as it is


class _Steps(sub_ops.SubOpMode):
    """Numbers a golden's steps, composite ones first and then their parts, and lets each be replaced."""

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
            result = self._in_steps(pure, args, kwargs)
        if self._after is not None and role(func, args, kwargs) == "rounds":
            result = tree_map_only(torch.Tensor, self._after, result)
        return result if pure is func else args[0].copy_(result)

    def _in_steps(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        in_steps = sub_ops.steps_of(op)
        if in_steps is None or op in self._opened:
            return op(*args, **kwargs)
        return self._open(op, in_steps, args, kwargs)


@dataclasses.dataclass(frozen=True)
class Step:
    number: int
    op: OpOverload
    named: Named

    @property
    def family(self) -> str:
        return schemas.family(self.op)


def steps_of(evidence: Evidence) -> list[Step]:
    found: list[Step] = []

    def note(number: int, op: OpOverload, run: Op, named: Named) -> Any:
        found.append(Step(number, op, named))
        return NotImplemented

    # The control: if the steps give the output as they stand, any change that does nothing would match.
    unchanged = _rerun(evidence, _Steps(note))
    return [] if unchanged is None or evidence.is_explained_by(unchanged) else found[:_MOST_STEPS]


def _rerun(evidence: Evidence, mode: _Steps) -> torch.Tensor | None:
    def golden_of(inputs: Any, settings: Any) -> torch.Tensor:
        with mode:
            return plain(inputs, settings)

    plain, evidence.golden_of = evidence.golden_of, golden_of
    try:
        return evidence.rerun()
    finally:
        evidence.golden_of = plain


def _with_step(evidence: Evidence, step: Step, run: Callable[[Op, Named], Any]) -> torch.Tensor | None:
    return _rerun(
        evidence,
        _Steps(lambda number, _, op, named: run(op, named) if number == step.number else NotImplemented),
    )


def rival_steps(
    evidence: Evidence,
    steps: list[Step],
    found: Region | None,
    which: Callable[[str, Named], Iterator[rivals.Rival]],
) -> Iterator[Cause]:
    for step in steps:
        for rival in which(step.family, step.named):
            where = arguments.extent(evidence, _with_step(evidence, step, rival.run), found)
            if where is not None:
                text = f"{where.strip()}, {rival.cause.text}" if where else rival.cause.text
                yield Cause(rival.cause.name, text)


def other_constant(evidence: Evidence, steps: list[Step]) -> Iterator[Cause]:
    for step in steps:
        value = step.named.get("other")
        if step.family in ("add", "mul", "div") and type(value) is float and value not in (0, 1):

            def golden_with(number: float, step: Step = step) -> torch.Tensor | None:
                return _with_step(evidence, step, lambda op, named: op(other=number))

            found = arguments.fit(evidence, golden_with, value)
            if found is not None:
                text = f"the constant {value:.4g} in the golden's {step.family} acts as {found:.4g}"
                yield Cause("constant", text, text)


def overflow(evidence: Evidence, steps: list[Step]) -> Iterator[Cause]:
    """The golden is run in a format's range, as it stands and in its textbook form."""

    def naive(number: int, op: OpOverload, run: Op, named: Named) -> Any:
        form = rivals.NAIVE.get(schemas.family(op))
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
    makes_nan = bool(evidence.actual[evidence.bad].isnan().any())
    overflowed: list[bool] = []
    entered: list[bool] = []
    ways: list[tuple[Replace, str]] = [
        (lambda *_: NotImplemented, "an intermediate result"),
        (summed_first, "a sum, before it is divided,"),
    ]
    ways += [
        (naive, f"the textbook form of {step.family.strip('_')}")
        for step in steps
        if step.family in rivals.NAIVE
    ][:1]
    # bfloat16 has the range of float32. Nothing points to float16 unless the call holds such numbers.
    in_half = any(entry.format is formats.FLOAT16 for entry in evidence.inputs) or (
        evidence.pair.stored.bits >= formats.FLOAT16.bits
        and fits(evidence.actual.nan_to_num(0, 0, 0), formats.FLOAT16)
    )
    for format in (formats.FLOAT32, *[formats.FLOAT16] * in_half) if steps else ():
        for replace, what in ways:
            mode = _Steps(replace, limit)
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
    # Which steps a kernel keeps in the narrow format decides the few elements at the very edge.
    predicted = ~evidence.difference.real(candidate).isfinite() & evidence.golden.isfinite()
    same = int((predicted & misplaced).sum()) >= _SAME_PLACES * int((predicted | misplaced).sum())
    return same and evidence.bits_of_place >= FEWEST_BITS


def narrow_step(evidence: Evidence, steps: list[Step]) -> Iterator[Cause]:
    own = min(evidence.pair.arithmetic.format.bits, evidence.pair.stored.bits or 99)
    for format in (formats.FLOAT32, formats.FLOAT16, formats.BFLOAT16, formats.named("float8_e5m2")):
        if format.bits >= own or not evidence.may_be_rounding(format):
            continue
        for truncate, verb in ((False, "rounded"), (True, "truncated")):
            if evidence.is_explained_by(evidence.rounded(evidence.golden, format, truncate)):
                yield Cause("precision", f"the result is {verb} to {format.name}")
                return
        for step in steps if len(steps) > 1 else ():

            def rounded(op: Op, named: Named, format: Format = format) -> Any:
                return evidence.rounded(op(), format)

            if evidence.is_explained_by(_with_step(evidence, step, rounded)):
                what = f"the result of the golden's {step.family.strip('_')}"
                yield Cause("precision", f"{what} is rounded to {format.name}")
                return
