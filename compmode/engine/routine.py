"""The short way through a small call on torch tensors that is like one that passed before.

There the bookkeeping of a full inspection costs several times the arithmetic. What depends only on the dtypes
is remembered, while every value is compared as ever. It can only pass a call: at the first doubt it gives up,
having changed nothing, and the full inspection takes over.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Parameter

from compmode import formats, tensors, tree
from compmode.adapters.torch_tensors import TorchAdapter
from compmode.engine import (
    global_level,
    history,
    placement,
    precision,
    random_state,
    second_opinion,
    stand_ins,
    state,
    values,
)
from compmode.engine.call import Call, Context
from compmode.engine.evaluation import Evaluation, Goldens
from compmode.engine.history import History
from compmode.engine.selection import Choice
from compmode.engine.values import Value
from compmode.formats import Format
from compmode.judge import drift, rounding, screen
from compmode.judge.case import AtenCall, NoVerdict, Pair

if TYPE_CHECKING:
    from compmode.engine.session import Session

_MOST_ELEMENTS = 1 << 17
_MOST_ROUTINES = 256
_NAMES = frozenset((bool, torch.dtype))  # the outputs' dtypes may depend on their values
_SETTINGS = tree.ATOMS | {torch.device, torch.layout, torch.memory_format}


@dataclass(frozen=True, slots=True)
class Routine:
    places: Sequence[int]  # of the tensors among the arguments
    dtype: torch.dtype
    golden_dtype: torch.dtype
    stored: Format
    implied: Format
    width: torch.dtype
    rounds: bool  # the output passes if it is the golden, correctly rounded


def signature(call: Call, choice: Choice) -> Hashable | None:
    """Equal for calls that have the same routine; None for one that needs the full inspection."""
    if call.writes or call.consumes or call.repacks or call.unread or call.comparable or call.restarts_drift:
        return None
    if (
        call.is_view
        or call.computed_in
        or call.checker is not None
        or choice.checker is not None
        or choice.known is not None
    ):
        return None
    parts = [call.name, call.casts, torch.get_default_dtype()]
    for argument in call.args:
        kind = type(argument)
        if kind is Tensor or kind is Parameter:
            if argument.numel() > _MOST_ELEMENTS or stand_ins.is_known(argument):
                return None
            parts += argument.dtype, not argument.dim()
        elif not _add_setting(argument, parts, call):
            return None
    for name, argument in call.kwargs.items():
        parts.append(name)
        if not _add_setting(argument, parts, call):
            return None
    return tuple(parts)


def _add_setting(argument: Any, parts: list[Any], call: Call) -> bool:
    kind = type(argument)
    parts.append((argument,) if kind in _NAMES else kind)
    if kind is tuple or (kind is list and call.dispatched):  # another op, or its golden, could change a list
        return all(type(item) is int for item in argument)
    return kind in _SETTINGS or kind in _NAMES


def learn(key: Hashable, evaluation: Evaluation, goldens: Goldens) -> None:
    """From a call that passed in full."""
    call, outputs, golden = evaluation.call, evaluation.outputs, goldens.results.get(0)
    reading, routines = goldens.reading, goldens.reading.routines
    if reading is not call.readings[0] or reading.settle or golden is None or len(routines) >= _MOST_ROUTINES:
        return
    if goldens.copied or len(outputs) > 1 or outputs[0].path != () or type(outputs[0].device) is not Tensor:
        return
    if type(evaluation.values[0].adapter) is not TorchAdapter:
        return
    value, width = evaluation.values[0], evaluation.context.width
    # Whether a wrapped op may narrow its output depends on more than the dtypes.
    if call.dispatched or all(op.value.format.bits <= value.format.bits for op in evaluation.inputs.operands):
        places = [place for place, argument in enumerate(call.args) if isinstance(argument, Tensor)]
        rounds = screen.applies(evaluation.pair(0, golden, reading.exact))
        implied = evaluation.implied[0]
        routines[key] = Routine(places, value.host.dtype, golden.dtype, value.format, implied, width, rounds)


class Shortcut:
    """One call. It is written for speed: each line here counts as much as the op itself."""

    __slots__ = ("_call", "_choice", "_held", "_routine", "_session", "actual", "golden", "history")

    def __init__(self, session: Session, call: Call, choice: Choice, routine: Routine) -> None:
        self._session, self._call, self._choice, self._routine = session, call, choice, routine

    def prepare(self) -> bool:
        """Before the op runs: whether each input is just what the shadows last saw."""
        try:
            held = self._session.shadows.hold(self._call.args, self._routine.places)
        except Exception as error:  # the full inspection meets it again, and says what it means
            state.recover(error)
            return False
        self._held = held or []
        return held is not None

    def values_before(self) -> dict[int, Value]:
        """For the full inspection, by the tensors' ids."""
        return {
            id(tensor): Value("", seen, formats.of_dtype(seen.dtype), tensor, values.TORCH, region)
            for _, tensor, _, _, region, seen in self._held
        }

    def local_pair(self) -> Pair:
        call, routine = self._call, self._routine
        arithmetic = precision.allowed(call, routine.implied, self._choice.precision or call.precision)
        return Pair("output", self.actual, self.golden, routine.stored, arithmetic, call.readings[0].exact)

    def finish(self, result: Any, name: str) -> bool:
        """After it has run: whether it passes. If so, the shadows are brought up to date."""
        if type(result) is not Tensor or result.dtype != self._routine.dtype:
            return False
        try:
            with state.on_host_lightly():
                return self._passes(result, name)
        except Exception as error:
            state.recover(error)
            return False

    def _passes(self, result: Tensor, name: str) -> bool:
        routine, shadows = self._routine, self._session.shadows
        if not shadows.are_unchanged(self._held):
            return False
        output = values.read("output", result, values.TORCH)
        if self._call.dispatched and not self._is_well_placed(result, output):
            return False
        actual = self.actual = output.host
        local, shadow, past = self._goldens()
        format, golden = routine.stored, self.golden
        if golden.dtype != routine.golden_dtype or golden.shape != actual.shape:
            return False
        if (self._call.jumps or not self._call.readings[0].exact) and not second_opinion.is_finite(golden):
            return False
        if not (routine.rounds and tensors.same_bits(golden.to(dtype=routine.dtype), actual)):
            pair, op = self.local_pair(), self._call.readings[0].op
            if not rounding.passes_quickly(
                pair, None if op is None else AtenCall(op, local, self._call.kwargs)
            ):
                return False
            format = formats.narrowest((format, pair.arithmetic.narrowest))

        if shadow is not None and self._call.casts and routine.dtype.is_floating_point:
            shadow = shadow.to(dtype=routine.dtype)
        if shadow is None or (shadow.dtype == routine.dtype and tensors.same_bits(actual, shadow)):
            shadow, past = None, past.reseeded()
        else:
            if past.format.fineness < format.fineness:
                format = past.format
            fits = shadow.shape == actual.shape and not self._call.jumps
            measured = drift.measure_plain(actual, shadow, routine.stored) if fits else None
            max_drift = self._session.options.max_drift
            if measured is None or not global_level.is_usual(past, format, measured, max_drift):
                return False
            past = global_level.drifted(past, format, measured, name)
        self.history = past
        shadows.let_go(self._held, name)
        shadows.store(output, shadow, past, name, 0)
        shadows.end_call()
        return True

    def _is_well_placed(self, result: Tensor, output: Value) -> bool:
        key = output.region and output.region.key
        return all(held[4].key != key for held in self._held) and placement.is_on_its_device(
            result, self._call.args, self._call.kwargs
        )

    def _goldens(self) -> tuple[list[Any], Tensor | None, History]:
        """Sets the local golden. Returns its arguments, the global golden, and the inputs' history."""
        call, shadows, width = self._call, self._session.shadows, self._routine.width
        reading = call.readings[0]
        local, drifted, past, has_shadow = list(call.args), list(call.args), history.CLEAN, False
        for place, _, entry, mirror, region, seen in self._held:
            shadow = mirror.golden(region)
            wide = shadows.widened(seen, entry, region, width) if reading.widen or shadow is None else seen
            local[place] = wide if reading.widen else seen
            drifted[place] = wide if shadow is None else tensors.widened(shadow, width)
            if not reading.pure:
                local[place], drifted[place] = (
                    tensors.lazy_copy(local[place]),
                    tensors.lazy_copy(drifted[place]),
                )
            has_shadow = has_shadow or shadow is not None
            past = history.joined(past, entry.history)

        is_global = "global" in self._session.options.levels
        if reading.bare is None:
            context = Context(width, (self.actual,))
            golden = reading.golden(local, call.kwargs, context)
            shadow = reading.golden(drifted, call.kwargs, context) if is_global and has_shadow else golden
        else:
            saved = random_state.save()
            try:
                golden = reading.bare(local, call.kwargs)
                shadow = reading.bare(drifted, call.kwargs) if is_global and has_shadow else golden
            finally:
                drew = random_state.restore(saved, reading.bare, local, call.kwargs)
            if drew:
                raise NoVerdict("its golden draws random numbers")
        for result in (golden, shadow):
            if type(result) is not Tensor or result.requires_grad or not result.is_cpu:
                raise NoVerdict("its golden gave no plain tensor")
        self.golden = golden
        return local, shadow if is_global else None, past
