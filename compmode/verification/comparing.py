"""Compares the values that a compiled model gave with its reference's."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from compmode.capture.call import Call
from compmode.checks.captured import Variant
from compmode.compat import dispatch
from compmode.config.options import Options
from compmode.core import formats, tensors
from compmode.core.formats import Format
from compmode.errors import MismatchError, UncheckedError, Unverified, VerificationError
from compmode.judge import drift
from compmode.judge.case import Arithmetic, NoVerdict, Pair
from compmode.judge.checkers import Comparison, Result
from compmode.session.session import Session
from compmode.verification import failures
from compmode.verification.describing import OTHER_DRAWS, taped_call
from compmode.verification.matching import Item as Item
from compmode.verification.matching import matched as matched
from compmode.verification.matching import pairing as pairing
from compmode.verification.matching import require_same_aliases as require_same_aliases
from compmode.verification.running import Outcome, Reference
from compmode.verification.tape import computed_format

_WORST_ELEMENT = 5.0
_FORKED_SHARE = 0.1
_FORKS = (
    "a few of its values are far off, but rounding alone changes which elements the model picks, as in a "
    "mixture of experts. Try other inputs, or choose a value_checker"
)


@dataclass(frozen=True)
class ValueCheck:
    reference: Reference
    compiled: Outcome
    options: Options
    subject: str = failures.SUBJECT
    explains: bool = True
    in_depth: bool = False
    # The format that the compiled model is known to have computed an item in.
    seen: Callable[[Item], Format] = lambda item: formats.EXACT

    def with_checker(self, items: Mapping[str, Item], checker: Any) -> None:
        """A chosen checker gets the framework's outputs as they are."""
        goldens = {label: item.expected for label, item in items.items()}
        actual = {label: item.actual for label, item in items.items()}
        call = Call(self.subject, (), {}, lambda: actual, (Variant(lambda *_: goldens),), checker=checker)
        if items:
            self._execute(dataclasses.replace(call, diagnose=lambda: ""), items)

    def by_rounding(self, items: Mapping[str, Item], coarse_will_do: bool) -> None:
        """`coarse_will_do` allows a plain bound on the error, where there is no golden to be had."""
        # The reference's own bits are right by definition, and what it only allocated is anything.
        differing = {
            label: item
            for label, item in items.items()
            if not tensors.same_bits(item.actual, item.expected)
            and (not item.window or item.window.memory.filled)
        }
        unknowable = [
            label
            for label, item in differing.items()
            if item.window and item.window.memory.random and not self.compiled.drew_alike
        ]
        differing = {label: item for label, item in differing.items() if label not in unknowable}
        taped = {label: item for label, item in differing.items() if item.window}
        try:
            if taped:
                self._against_tape(taped)
            differing = {label: item for label, item in differing.items() if label not in taped}
            for label in differing:
                raise NoVerdict(self.reference.recorder.tape.gap or f"{label} is not computed by torch alone")
        except NoVerdict as reason:
            gap = str(reason)
        if differing and not coarse_will_do:
            raise Unverified(self.subject, gap)
        if differing:
            self.with_checker(differing, lambda comparison: self._coarsely(comparison, differing, gap))
            warn(f"verify could only check that half of the significant bits are right: {gap}")
        if unknowable:
            raise Unverified(unknowable[0], OTHER_DRAWS)

    def format_of(self, item: Item) -> Format:
        own = item.window.memory.format if item.window else computed_format(item.expected.dtype)
        if item.is_number and not item.window:
            own = formats.narrowest((own, self.reference.recorder.numbers_format))
        return formats.narrowest((own, computed_format(item.actual.dtype), self.seen(item)))

    def _against_tape(self, items: Mapping[str, Item]) -> None:
        """Raises `NoVerdict` if the tape cannot settle it."""
        tape = self.reference.recorder.tape
        if tape.gap:
            raise NoVerdict(tape.gap)
        try:
            self._execute(self._call(items), items)
        except Unverified as error:
            raise NoVerdict(error.reason) from None
        except VerificationError as error:
            stats = error.mismatch.stats
            label = stats.output
            if tape.forks and 0 < stats.bad_count < _FORKED_SHARE * stats.count:
                raise Unverified(label, _FORKS) from error
            if label in items and not self._reference_passes(label, items[label]):
                raise NoVerdict(f"rounding does not explain the uncompiled model's own {label}") from None
            raise

    def _reference_passes(self, label: str, item: Item) -> bool:
        """If not, the tape misses something or the model is chaotic, and the alarm would be false."""
        own = {label: dataclasses.replace(item, actual=item.expected)}
        try:
            dataclasses.replace(self, explains=False)._execute(self._call(own), own)
        except (MismatchError, UncheckedError):
            return False
        return True

    def _call(self, items: Mapping[str, Item]) -> Call:
        actual = {label: item.actual.detach() for label, item in items.items()}
        computed = {id(actual[label]): self.format_of(item) for label, item in items.items()}
        windows = [item.window for item in items.values() if item.window]
        narrower = bool(self.options.precision) or any(
            item.window and self.format_of(item) is not item.window.memory.format for item in items.values()
        )

        def arrange(_: Any, goldens: list[torch.Tensor]) -> dict[str, torch.Tensor]:
            return {
                label: golden if tensors.is_inexact(golden.dtype) else golden.to(item.actual.dtype)
                for (label, item), golden in zip(items.items(), goldens, strict=True)
            }

        tape, names = self.reference.recorder.tape, self.reference.names
        call = taped_call(
            self.subject, tape, windows, arrange, lambda: actual, lambda x: computed[id(x)], narrower
        )
        return dataclasses.replace(
            call,
            argument_names=[names.get(source.window.memory, "a constant") for source in tape.sources],
            diagnose=None if self.in_depth else lambda: "",
        )

    def _coarsely(self, comparison: Comparison, items: Mapping[str, Item], gap: str) -> Result:
        item = items[_label(comparison.output, items)]
        format = formats.narrowest((self.format_of(item), *(named for _, named in self.options.precision)))
        pair = Pair("", comparison.actual, comparison.golden, format, Arithmetic(format))
        bound = drift.limit(format)
        text = f"relative error {drift.measure(pair):.2g}, against a plain bound of {bound:.2g}, since {gap}"
        return Result(drift.within(pair, bound, _WORST_ELEMENT), text)

    def _execute(self, call: Call, items: Mapping[str, Item]) -> None:
        __tracebackhide__ = True
        try:
            with dispatch.on_host():
                Session(self.options, quiet=True, explains=self.explains).submit(call, strict=True)
        except MismatchError as error:
            stats = dataclasses.replace(
                error.mismatch.stats, output=_label(error.mismatch.stats.output, items)
            )
            raise failures.named(dataclasses.replace(error.mismatch, stats=stats)) from None


def _label(engines: str, items: Mapping[str, Item]) -> str:
    return next((label for label in items if engines == f"output[{label!r}]"), engines)


def warn(text: str) -> None:
    """For a check that belongs to no run, and whose own sessions are quiet."""
    Session(Options()).note(text, text)


def options_for(precision: Any) -> Options:
    """A verdict depends on its own arguments alone, and on no variable or settings file."""
    declared = () if precision is None else (("*", formats.named(precision)),)
    return Options(levels=("local",), precision=declared)
