"""The cached plan of a small call that passed, by which later calls like it are checked.

There the bookkeeping of `Check` costs several times the arithmetic. What depends only on the dtypes is kept,
while every value is compared as ever, by the same tests. A plan can only pass a call: at the first doubt it
gives up, having changed nothing, and `Check` takes over.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from compmode.checks import global_level, guards
from compmode.checks.captured import Args, Context, History, Kwargs, Variant
from compmode.checks.levels import Check
from compmode.core import formats, tensors
from compmode.core.formats import Format
from compmode.judge import drift, screen
from compmode.judge.case import Arithmetic, AtenCall, NoVerdict, Pair


@dataclass(frozen=True, slots=True)
class Plan:
    variant: Variant
    places: Sequence[int]  # of the tensors among the arguments
    dtype: torch.dtype
    golden_dtype: torch.dtype
    stored: Format
    implied: Format
    width: torch.dtype
    rounds: bool  # the output passes if it is the golden, correctly rounded
    casts: bool
    discontinuous: bool

    def goldens(
        self, local: Args, drifted: Args | None, kwargs: Kwargs, actual: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The local golden and the global one, which is the same if no input has `drifted`."""
        variant, run = self.variant, self.variant.bare
        if run is None:
            context = Context(self.width, (actual,))
            golden = variant.golden(local, kwargs, context)
            shadow = golden if drifted is None else variant.golden(drifted, kwargs, context)
        else:
            saved = guards.save_generators()
            try:
                golden = run(local, kwargs)
                shadow = golden if drifted is None else run(drifted, kwargs)
            finally:
                drew = guards.restore_generators(saved, run, local, kwargs)
            if drew:
                raise NoVerdict("its golden draws random numbers")
        for result in (golden, shadow):
            if type(result) is not Tensor or result.requires_grad or not result.is_cpu:
                raise NoVerdict("its golden gave no plain tensor")
        return golden, shadow

    def pair(self, actual: Tensor, golden: Tensor, arithmetic: Arithmetic) -> Pair:
        return Pair("output", actual, golden, self.stored, arithmetic, self.variant.exact)

    def passes_locally(
        self, actual: Tensor, golden: Tensor, args: Args, kwargs: Kwargs, arithmetic: Callable[[], Arithmetic]
    ) -> Format | None:
        """The narrowest format that it took to pass."""
        if golden.dtype != self.golden_dtype or golden.shape != actual.shape:
            return None
        if self.rounds and tensors.same_bits(golden.to(dtype=self.dtype), actual):
            return self.stored
        pair, op = self.pair(actual, golden, arithmetic()), self.variant.op
        if not screen.passes(pair, None if op is None else AtenCall(op, args, kwargs)):
            return None
        return formats.narrowest((self.stored, pair.arithmetic.narrowest))

    def passes_globally(
        self,
        actual: Tensor,
        shadow: Tensor,
        past: History,
        format: Format,
        name: str,
        max_drift: float | None,
    ) -> tuple[Tensor | None, History] | None:
        """The output's shadow and history."""
        if self.casts and self.dtype.is_floating_point:
            shadow = shadow.to(dtype=self.dtype)
        if shadow.dtype == self.dtype and tensors.same_bits(actual, shadow):
            return None, past.reseeded()
        if past.format.fineness < format.fineness:
            format = past.format
        fits = shadow.shape == actual.shape and not self.discontinuous
        measured = drift.measure_plain(actual, shadow, self.stored) if fits else None
        if measured is None or not global_level.is_usual(past, format, measured, max_drift):
            return None
        return shadow, global_level.drifted(past, format, measured, name)


def plan_of(check: Check, args: Sequence[Any], dispatched: bool) -> Plan | None:
    """From a call that has passed, and gave one torch tensor."""
    call, goldens = check.runner.call, check.local.goldens
    if (
        goldens is None
        or goldens.variant is not call.variants[0]
        or goldens.variant.resolve
        or goldens.copied
    ):
        return None
    golden, value = goldens.results.get(0), call.outputs[0].value
    if golden is None or value is None or len(call.outputs) > 1:
        return None
    # What a wrapped op may do with a mix of dtypes depends on more than those.
    if not dispatched and any(x.format.bits not in (0, value.stored.bits) for x in call.inputs):
        return None
    places = [place for place, argument in enumerate(args) if isinstance(argument, Tensor)]
    rounds = screen.can_screen(check.runner.pair(0, golden, goldens.variant.exact))
    dtypes = value.host.dtype, golden.dtype, value.stored, value.implied, call.width
    return Plan(goldens.variant, places, *dtypes, rounds, call.casts, call.discontinuous)
