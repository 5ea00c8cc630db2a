"""Runs the goldens of a captured call, and pairs their results with its outputs."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from compmode.adapters import registry
from compmode.checks import guards
from compmode.checks.captured import CapturedCall, Context, Kwargs, Output, Variant
from compmode.compat import dispatch, storage
from compmode.core import memory, tensors, tree
from compmode.errors import FastDispatchError
from compmode.judge.case import AtenCall, GoldenRunner, NoVerdict, Pair
from compmode.printing import first_line

# For each output: its golden, or the place of the input that it is in the device's own layout, or nothing.
Matched = dict[int, torch.Tensor | int | None]
Widen = Callable[[int, torch.dtype], torch.Tensor]  # an input, by its place, at a width


class GoldenThrew(NoVerdict):
    pass


class WrongStructure(Exception):
    """The device's results and the golden's cannot be matched one to one."""


@dataclass(frozen=True)
class Goldens:
    """One run of a golden."""

    variant: Variant
    given: Sequence[torch.Tensor]  # its inputs, as they were before it ran
    results: dict[int, torch.Tensor]  # by the output's place
    repacked: dict[int, int]  # for an output that is an input in the device's own layout, that input's place
    copied: bool = False  # the golden keeps what it returned, so the results are copies of that


class Runner:
    def __init__(self, call: CapturedCall, widen: Widen | None = None) -> None:
        """`widen` may be a cache: weights are widened for every call that reads them."""
        self.call = call
        self._widen = widen or (lambda place, width: tensors.widened(call.inputs[place].host, width))
        self.values = {place: o.value for place, o in enumerate(call.outputs) if o.value is not None}
        self.context = Context(call.width, [o.value and o.value.host for o in call.outputs])

    def widened(self, place: int) -> torch.Tensor:
        memory.require(self.call.inputs[place].host.numel() * self.call.width.itemsize)
        return self._widen(place, self.call.width)

    def _require_memory(self) -> None:
        """For the widened inputs, the results, and as much again for what a golden makes on the way."""
        hosts = [*(x.host for x in self.call.inputs), *(value.host for value in self.values.values())]
        memory.require(2 * sum(host.numel() for host in hosts) * self.call.width.itemsize)

    def local(self, variant: Variant) -> Goldens:
        self._require_memory()
        inputs = enumerate(self.call.inputs)
        return self.run(variant, [self.widened(place) if variant.widen else x.host for place, x in inputs])

    def global_(self, variant: Variant) -> Goldens:
        self._require_memory()
        given = [
            self.widened(place) if x.shadow is None else tensors.widened(x.shadow, self.call.width)
            for place, x in enumerate(self.call.inputs)
        ]
        return self.run(variant, given)

    def place_of(self, label: str) -> int | None:
        return next((place for place, output in enumerate(self.call.outputs) if output.label == label), None)

    def run(self, variant: Variant, given: Sequence[torch.Tensor], settings: Kwargs | None = None) -> Goldens:
        """`settings` replace arguments that are not tensors, by name."""
        try:
            own, matched = self._run(variant, given, settings, tensors.lazy_copy)
        except GoldenThrew as error:
            if not storage.is_lazy_copy_error(error.__cause__):
                raise
            own, matched = self._run(variant, given, settings, torch.clone)
        kept = [] if variant.pure else _kept_elsewhere(matched, own)
        results = {
            place: golden.clone() if place in kept else golden
            for place, golden in matched.items()
            if isinstance(golden, torch.Tensor)
        }
        repacked = {place: found for place, found in matched.items() if isinstance(found, int)}
        return Goldens(variant, given, results, repacked, bool(kept))

    def _run(
        self,
        variant: Variant,
        given: Sequence[torch.Tensor],
        settings: Kwargs | None,
        copy: Callable[[torch.Tensor], torch.Tensor],
    ) -> tuple[list[torch.Tensor], Matched]:
        own = [
            tensor.clone() if x.written or x.consumed else tensor if variant.pure else copy(tensor)
            for x, tensor in zip(self.call.inputs, given, strict=True)
        ]
        args, kwargs = self.call.arguments.filled(own)
        if settings:
            names = dict(enumerate(self.call.arguments.names))
            args = [settings.get(names.get(place, ""), value) for place, value in enumerate(args)]
            kwargs = {name: settings.get(name, value) for name, value in kwargs.items()}
        try:
            result = variant.golden(args, kwargs, self.context)
        except NoVerdict:
            raise
        except Exception as error:
            dispatch.recover(error)
            raise GoldenThrew(f"its golden raised {first_line(error)}") from error
        leaves = _leaf_of_each(self.call.outputs, result, own)
        return own, {place: self._golden_of(place, leaf, own) for place, leaf in enumerate(leaves)}

    def _golden_of(self, place: int, leaf: Any, given: Sequence[torch.Tensor]) -> torch.Tensor | int | None:
        if leaf is None:
            return None
        output, inputs = self.call.outputs[place], self.call.inputs
        value, is_none = output.value, output.kind == "NoneType"
        source = next((source for source, tensor in enumerate(given) if _shares(tensor, leaf)), None)
        if source is not None and not inputs[source].written and not is_none:
            # An extra output that the golden hands back untouched, and the device in another layout.
            relaid = value is None or (value.host.shape != leaf.shape and value.host.numel() >= leaf.numel())
            is_weight = place > 0 and any(leaf is tensor for tensor in given[1:])
            if inputs[source].repacked or (is_weight and (relaid or inputs[source].packed)):
                return source
        if output.unreadable:
            raise NoVerdict(output.unreadable)
        golden = _on_host(leaf)
        if golden is None and value is None:
            if not isinstance(leaf, str | bytes | torch.dtype):
                raise NoVerdict(
                    f"{output.label} is a {output.kind.rpartition('.')[2]}, which cannot be compared"
                )
            if leaf != output.literal:
                raise WrongStructure(f"{output.label} is {output.literal!r}; the golden's is {leaf!r}")
            return None
        if golden is None:
            raise NoVerdict(f"its golden returned a {type(leaf).__name__} for {output.label}")
        if value is None:
            if is_none:
                raise WrongStructure(f"{output.label} is None; the golden's is a tensor")
            raise NoVerdict(registry.needs_adapter(output.kind))
        return golden.double() if output.kind == "float" and not tensors.is_inexact(golden.dtype) else golden

    def pair(self, place: int, golden: torch.Tensor, exact: bool = False) -> Pair:
        value, source = self.values[place], self.call.outputs[place].input
        before = (
            self.call.inputs[source].host if source is not None and self.call.inputs[source].read else None
        )
        exact = exact and value.arithmetic.format is value.implied
        return Pair(value.label, value.host, golden, value.stored, value.arithmetic, exact, before)

    def golden_runner(self, goldens: Goldens, resolved: dict[int, torch.Tensor]) -> GoldenRunner:
        def rerun(given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            context = contextvars.copy_context()
            context.run(guards.rerunning.set, True)
            try:
                results = {**context.run(self.run, goldens.variant, given).results, **resolved}
            except WrongStructure as error:
                raise NoVerdict("its golden's structure changes with rounding") from error
            return [results[place] for place in goldens.results]

        op, as_aten = goldens.variant.op, goldens.variant.as_aten
        call = None if op is None else AtenCall(op, *self.call.arguments.filled(goldens.given))
        if as_aten is not None:
            call = as_aten(*self.call.arguments.filled(goldens.given))
        return GoldenRunner(goldens.given, [x.format for x in self.call.inputs], rerun, call)


def _leaf_of_each(outputs: Sequence[Output], result: Any, given: Sequence[torch.Tensor]) -> list[Any]:
    """From the golden's result and the arguments that it was `given`. None passes over an output."""
    returned = {place: output.path for place, output in enumerate(outputs) if output.path is not None}
    leaves = [] if result is None else list(tree.leaves(result, registry.is_registered))
    found = {place: given[output.input] for place, output in enumerate(outputs) if output.input is not None}
    if not returned and len(leaves) == len(outputs):  # the golden returns what the kernel writes
        return [leaf for _, leaf in leaves]
    if leaves:
        found |= dict.fromkeys(returned) | _by_path(returned, leaves)  # type: ignore[arg-type]
    elif any(outputs[place].input is None and outputs[place].value is not None for place in returned):
        raise NoVerdict("its golden returned None")
    return [found.get(place) for place in range(len(outputs))]


def _by_path(returned: dict[int, tree.Path], leaves: Sequence[tuple[tree.Path, Any]]) -> dict[int, Any]:
    by_path = dict(leaves)
    passed_over = [path for path, leaf in leaves if leaf is None]
    wanted = {
        path: place
        for place, path in returned.items()
        if not any(path[: len(over)] == over for over in passed_over)
    }
    if wanted.keys() == by_path.keys() - set(passed_over):
        return {place: by_path[path] for path, place in wanted.items()}
    sides = (list(returned.values()), list(by_path))
    both_named = all(any(isinstance(key, str) for path in side for key in path) for side in sides)
    if len(returned) == len(leaves) and not both_named:
        return {place: leaf for place, (_, leaf) in zip(returned, leaves, strict=True)}
    device, golden = (
        ", ".join(tree.show("output", path) for path in side[:8]) or "nothing" for side in sides
    )
    raise WrongStructure(f"the device returns {device}; the golden returns {golden}")


def _on_host(leaf: Any) -> torch.Tensor | None:
    adapter = registry.adapter_for(leaf)
    if adapter is None:
        if registry.looks_like_tensor(leaf):
            raise NoVerdict(registry.needs_adapter(registry.type_name(leaf)))
        return tensors.of_number(leaf)
    try:
        return registry.read(adapter, leaf)
    except FastDispatchError:
        raise
    except Exception as error:
        raise NoVerdict(f"the golden's result cannot be read: {first_line(error)}") from error


def _shares(tensor: torch.Tensor, leaf: Any) -> bool:
    return leaf is tensor or (
        isinstance(leaf, torch.Tensor) and storage.base_of(leaf) is tensor and leaf.numel() == tensor.numel()
    )


def _kept_elsewhere(matched: Matched, inputs: Sequence[torch.Tensor]) -> list[int]:
    """The places of results that something else still holds, such as a buffer that the golden uses again."""
    for place in matched:
        if isinstance(golden := matched[place], torch.Tensor):
            matched[place] = golden = golden.detach()  # lets go of the tensor itself, and of its base
    held = {place: storage.of(x) for place, x in matched.items() if isinstance(x, torch.Tensor)}
    ours = [*held.values(), *map(storage.of, inputs)]
    return [place for place, memory in held.items() if storage.tensors_over(memory) > ours.count(memory)]
