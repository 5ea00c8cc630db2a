"""Hypotheses about one step inside the golden: it is run with that step done another way."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from compmode import formats
from compmode.diagnosis import arguments, rivals
from compmode.diagnosis.evidence import Cause, Evidence
from compmode.diagnosis.places import Region
from compmode.diagnosis.rivals import Named, Op
from compmode.formats import Format
from compmode.judge import stepwise, sums
from compmode.judge.case import Arithmetic, AtenCall
from compmode.judge.survey import role
from compmode.rules import kinds, schemas

_MOST_STEPS = 60
_SHORTEST_LONG_SUM = 64

Replace = Callable[[int, OpOverload, Op, Named], Any]  # NotImplemented leaves the step as it is


class _Steps(stepwise.StepwiseMode):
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
        in_steps = stepwise.steps_of(op)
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

    _rerun(evidence, _Steps(note))
    return found[:_MOST_STEPS]


def are_pointwise(steps: list[Step]) -> bool:
    inert = kinds.MOVES | kinds.CASTS | kinds.COMPUTES_NOTHING
    return all(torch.Tag.pointwise in step.op.tags or step.family in inert for step in steps)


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
            result = _with_step(evidence, step, rival.run)
            if evidence.is_explained_by(result):
                yield rival.cause
            elif found is not None and found.tile and evidence.is_explained_by(result, found.mask):
                yield Cause(rival.cause.name, f"in {found.text}, {rival.cause.text}")


def other_constant(evidence: Evidence, steps: list[Step]) -> Iterator[Cause]:
    for step in steps:
        value = step.named.get("other")
        if step.family in ("add", "mul", "div") and type(value) is float and value not in (0, 1):

            def golden_with(number: float, step: Step = step) -> torch.Tensor | None:
                return _with_step(evidence, step, lambda op, named: op(other=number))

            found = arguments.fit(evidence, golden_with, value)
            if found is not None:
                name = "constant" if step.family == "add" else "scale"
                yield Cause(
                    name, f"the constant {value:.4g} in the golden's {step.family} acts as {found:.4g}"
                )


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
        limited = _within(format, first * count) / count
        return (limited, result[1]) if isinstance(result, tuple) else limited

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
    for format in (formats.FLOAT32, formats.BFLOAT16, formats.FLOAT16):
        for replace, what in ways:
            mode = _Steps(replace, functools.partial(_within, format))
            if _overflows_alike(evidence, _rerun(evidence, mode)):
                yield Cause("overflow", f"{what} leaves the range of {format.name} on the way")


def _has_masked_row(named: Named) -> bool:
    """The textbook softmax gives NaN there at any range, which is no overflow."""
    return "dim" in named and bool(named["self"].isneginf().all(named["dim"]).any())


def _within(format: Format, values: torch.Tensor) -> torch.Tensor:
    if not values.is_floating_point():
        return values
    values = torch.where(values.abs() > format.largest, values * math.inf, values)
    return torch.where(values.abs() < format.tiny * format.eps / 2, 0.0, values)


def _overflows_alike(evidence: Evidence, candidate: torch.Tensor | None) -> bool:
    misplaced = evidence.difference.misplaced
    if candidate is None or misplaced is None:
        return evidence.is_explained_by(candidate)
    # Which steps a kernel keeps in the narrow format decides the elements at the very edge.
    predicted = ~evidence.difference.real(candidate).isfinite() & evidence.golden.isfinite()
    return int((predicted & misplaced).sum()) >= 0.7 * int((predicted | misplaced).sum())


def narrow_step(evidence: Evidence, steps: list[Step]) -> Iterator[Cause]:
    arithmetic, relative = evidence.pair.arithmetic.format, evidence.finding.stats.rel_l2 or 0.0
    for format in (formats.FLOAT16, formats.BFLOAT16, formats.named("float8_e5m2")):
        if format.bits >= min(arithmetic.bits, evidence.pair.stored.bits or 99) or relative > 30 * format.eps:
            continue
        if evidence.is_explained_by(evidence.rounded(evidence.golden, format)):
            yield Cause("precision", f"the result is rounded to {format.name}")
        for step in steps if len(steps) > 1 else ():

            def rounded(op: Op, named: Named, format: Format = format) -> Any:
                return evidence.rounded(op(), format)

            if evidence.is_explained_by(_with_step(evidence, step, rounded)):
                yield Cause(
                    "precision",
                    f"the result of the golden's {step.family.strip('_')} is rounded to {format.name}",
                )


def narrow_accumulator(evidence: Evidence, steps: list[Step]) -> Iterator[Cause]:
    """Its error is noise over the whole output, of the size that adding in that format gives."""
    long_sums = (
        step
        for step in steps
        if sums.covers(AtenCall(step.op, (), {}))
        and any(
            isinstance(x, torch.Tensor) and max(x.shape, default=1) >= _SHORTEST_LONG_SUM
            for x in step.named.values()
        )
    )
    moved = float((evidence.difference.error.abs() > evidence.difference.step).float().mean())
    if not any(long_sums) or moved < 0.4 or evidence.actual.numel() < 3 or evidence.difference.discrete:
        return
    own = evidence.pair.arithmetic.format
    for format in (own,) if own.bits < formats.FLOAT32.bits else (formats.FLOAT16, formats.BFLOAT16):
        # A sum kept in 16 bits ends as a 16-bit number, whatever it is then stored in.
        ends_narrow = torch.equal(evidence.rounded(evidence.actual, format), evidence.actual)
        if ends_narrow and evidence.passes_with(Arithmetic(format, narrow_accumulator=True)):
            yield Cause("precision", f"the error is what a {format.name} accumulator makes over a long sum")
