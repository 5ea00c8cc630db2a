"""Runs the goldens of one finished call."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from compmode import formats, tensors
from compmode.engine import outputs as outputs_module
from compmode.engine import precision, state
from compmode.engine.call import Call, Context, Kwargs, Reading
from compmode.engine.inputs import Inputs, Operand
from compmode.engine.outputs import Output, Repacked, WrongStructure
from compmode.engine.shadows import Shadows
from compmode.engine.values import first_line
from compmode.formats import Format
from compmode.judge.case import AtenCall, Experiment, NoVerdict, Pair

Matched = dict[int, torch.Tensor | Repacked | None]

_storage = torch._C.TensorBase.untyped_storage


class GoldenThrew(NoVerdict):
    pass


@dataclass(frozen=True)
class Goldens:
    """One run of a golden."""

    reading: Reading
    given: Sequence[torch.Tensor]  # its inputs, as they were before it ran
    results: dict[int, torch.Tensor]  # by the output's place
    repacked: dict[int, Repacked]
    copied: bool = False  # the golden keeps what it returned, so the results are copies of that


class Evaluation:
    def __init__(
        self, call: Call, inputs: Inputs, outputs: Sequence[Output], declared: Format | None, shadows: Shadows
    ) -> None:
        self.call = call
        self.inputs = inputs
        self.declared = declared
        self._shadows = shadows
        self.outputs = outputs
        self.values = {
            place: output.value for place, output in enumerate(outputs) if output.value is not None
        }
        made = [value for value in self.values.values() if value.adapter is not None]
        self.implied = implied = {
            p: precision.implied(call, inputs.operands, made, value) for p, value in self.values.items()
        }
        self.arithmetic = {
            place: precision.allowed(call, format, declared) for place, format in implied.items()
        }
        self._as_implied = {place: self.arithmetic[place].format is implied[place] for place in implied}
        width = precision.width(list(implied.values()), made + [operand.value for operand in inputs.operands])
        self.context = Context(width, [None if o.value is None else o.value.host for o in outputs])

    def local(self, reading: Reading) -> Goldens:
        operands = self.inputs.operands
        return self.run(reading, [self._widened(op) if reading.widen else op.value.host for op in operands])

    def global_(self, reading: Reading) -> Goldens:
        width = self.context.width
        given = [
            self._widened(operand) if operand.shadow is None else tensors.widened(operand.shadow, width)
            for operand in self.inputs.operands
        ]
        return self.run(reading, given)

    def _widened(self, operand: Operand) -> torch.Tensor:
        return self._shadows.widened(
            operand.value.host, operand.entry, operand.value.region, self.context.width
        )

    def place_of(self, label: str) -> int | None:
        return next((place for place, output in enumerate(self.outputs) if output.label == label), None)

    def run(self, reading: Reading, given: Sequence[torch.Tensor], settings: Kwargs | None = None) -> Goldens:
        """`settings` replace arguments that are not tensors, by name."""
        try:
            own, matched = self._run(reading, given, settings, tensors.lazy_copy)
        except GoldenThrew as error:
            if "COW.cpp" not in str(error.__cause__):
                raise
            own, matched = self._run(
                reading, given, settings, torch.clone
            )  # PyTorch cannot resize a lazy copy
        kept = [] if reading.pure else _kept_elsewhere(matched, own)
        results = {
            place: golden.clone() if place in kept else golden
            for place, golden in matched.items()
            if isinstance(golden, torch.Tensor)
        }
        repacked = {place: found for place, found in matched.items() if isinstance(found, Repacked)}
        return Goldens(reading, given, results, repacked, bool(kept))

    def _run(
        self,
        reading: Reading,
        given: Sequence[torch.Tensor],
        settings: Kwargs | None,
        copy: Callable[[torch.Tensor], torch.Tensor],
    ) -> tuple[list[torch.Tensor], Matched]:
        own = [
            tensor.clone()
            if operand.written or operand.consumed
            else tensor
            if reading.pure
            else copy(tensor)
            for operand, tensor in zip(self.inputs.operands, given, strict=True)
        ]
        args, kwargs = self.inputs.arguments(own)
        if settings:
            names = dict(enumerate(self.call.argument_names))
            args = [settings.get(names.get(place, ""), value) for place, value in enumerate(args)]
            kwargs = {name: settings.get(name, value) for name, value in kwargs.items()}
        try:
            result = reading.golden(args, kwargs, self.context)
        except NoVerdict:
            raise
        except Exception as error:
            state.recover(error)
            raise GoldenThrew(f"its golden raised {first_line(error)}") from error
        return own, dict(enumerate(outputs_module.match(self.outputs, result, self.inputs, own)))

    def pair(self, place: int, golden: torch.Tensor, exact: bool = False) -> Pair:
        value, operand = self.values[place], self.outputs[place].operand
        before = operand.value.host if operand is not None and operand.read else None
        # A Python float holds whatever the op computed, however narrow that was.
        stored = (
            value.format if value.adapter or value.format is formats.EXACT else self.arithmetic[place].format
        )
        stored = value.format if stored is formats.EXACT else stored
        exact = exact and self._as_implied[place]
        return Pair(value.label, value.host, golden, stored, self.arithmetic[place], exact, before)

    def experiment(self, goldens: Goldens, settled: dict[int, torch.Tensor]) -> Experiment:
        def rerun(given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            try:
                with no_warnings():  # the golden has given its warnings once already
                    results = {**self.run(goldens.reading, given).results, **settled}
            except WrongStructure as error:
                raise NoVerdict("its golden's structure changes with rounding") from error
            return [results[place] for place in goldens.results]

        op = goldens.reading.op
        call = None if op is None else AtenCall(op, *self.inputs.arguments(goldens.given))
        return Experiment(
            goldens.given, [operand.value.format for operand in self.inputs.operands], rerun, call
        )


def _kept_elsewhere(matched: Matched, inputs: Sequence[torch.Tensor]) -> list[int]:
    """The places of results that something else still holds, such as a buffer that the golden uses again."""
    for place in matched:
        if isinstance(golden := matched[place], torch.Tensor):
            matched[place] = golden = golden.detach()  # lets go of the tensor itself, and of its base
    storages = {place: _storage(x) for place, x in matched.items() if isinstance(x, torch.Tensor)}
    ours = [*storages.values(), *map(_storage, inputs)]
    return [
        place
        for place, storage in storages.items()
        if torch._C._storage_Use_Count(storage._cdata) > 1 + ours.count(storage)  # 1 for the Python object
    ]


class _OnThisThread:
    """Stands for the pattern of a warning filter."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def match(self, message: str) -> bool:
        return threading.get_ident() == self._thread


@contextlib.contextmanager
def no_warnings() -> Iterator[None]:
    """`catch_warnings` silences every thread, and for good if two of them overlap in it."""
    module: Any = warnings
    filters = module.filters
    ignore = ("ignore", _OnThisThread(), Warning, None, 0)
    try:
        filters.insert(0, ignore)
        yield
    finally:
        for each in (filters, module.filters):  # the golden may have put a copy in its place
            if ignore in each:
                each.remove(ignore)
