"""A call's arguments, copied to the host before it runs."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Container, Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from compmode import printing
from compmode.adapters import registry, torch_tensors
from compmode.capture import objects, values
from compmode.capture.call import Call
from compmode.capture.placement import Placement
from compmode.capture.values import Operand, Value
from compmode.checks.captured import STATEFUL, StandIn, Template
from compmode.core import tree
from compmode.judge.case import NoVerdict

_PLAIN = (float, complex, bytes, slice, enum.Enum, torch.dtype, torch.device, type(...))


_SETTINGS = tree.ATOMS | {torch.dtype, torch.device}
_TENSORS = frozenset((torch.Tensor, torch.nn.Parameter))


def _is_leaf(node: Any) -> bool:
    return isinstance(node, tree.Slot) or registry.is_registered(node) or values.is_packed(node)


class Inputs:
    """The tensors among the arguments, and a template to put others in their places."""

    def __init__(self, call: Call, placement: Placement, before: Mapping[int, Value] | None = None) -> None:
        """`before` has the values that some of its tensors had before the call, by their ids."""
        self.operands: list[Operand] = []
        self.has_opaque = False  # an object that may hold tensors of its own, such as `self`
        self.objects: dict[int, objects.Before] = {}  # those, by their ids
        self._before, self._placement = before, placement
        self._stateful: list[Any] = []
        self._call = call
        self._places: dict[int, int] = {}
        self._repeated: set[str] = set()  # an `out` that is also an input is read
        self.template = Template(
            [self._template((0, place), arg) for place, arg in enumerate(call.args)],
            {name: self._template((1, name), arg) for name, arg in call.kwargs.items()},
            call.argument_names,
            self._stateful,
        )
        for operand in self.among(call.writes) if call.writes else ():
            operand.written = True
        for operand in self.among(call.consumes) if call.consumes else ():
            operand.consumed = True
        for operand in self.among(call.repacks) if call.repacks else ():
            operand.repacked = True
        for operand in self.among(call.unread) if call.unread else ():
            operand.read = operand.value.label in self._repeated

    def rewind_objects(self, written: Container[Hashable]) -> None:
        """After the call: has goldens get a stand-in for each object that it changed."""
        slots = {}
        for key, before in self.objects.items():
            if before.has_changed(written):
                self._stateful.append(StandIn(before.stand_in))
                slots[key] = tree.Slot(-len(self._stateful))
        if slots:
            args, kwargs = tree.replace(
                self.template[:2], _is_leaf, lambda _, leaf: slots.get(id(leaf), leaf)
            )
            self.template = self.template._replace(args=args, kwargs=kwargs)

    def untouchable(self) -> list[Operand]:
        """The device tensors that the op must leave as they are."""
        return [
            op for op in self.operands if op.value.adapter and not (op.written or op.consumed or op.repacked)
        ]

    def among(self, objects: Any) -> list[Operand]:
        found = (self._places.get(id(leaf)) for _, leaf in tree.leaves(objects, _is_leaf))
        return [self.operands[place] for place in found if place is not None]

    def misread(self, place: int) -> dict[str, torch.Tensor]:
        """What a kernel that ignores that input's strides or offset would read, by the words for each."""
        value = self.operands[place].value
        if value.region is None or not isinstance(value.device, torch.Tensor):
            return {}
        ways, (_, shape, strides, offset) = {}, value.region
        if not value.device.is_contiguous():
            ways[f"the strides {strides} of {value.label} are ignored"] = (
                torch.empty(shape, device="meta").stride(),
                offset,
            )
        if offset:
            ways[f"the storage offset {offset} of {value.label} is ignored"] = strides, 0
        read = {text: torch_tensors.read_as(value.device, *geometry) for text, geometry in ways.items()}
        return {text: found for text, found in read.items() if found is not None}

    def _template(self, path: tree.Path, argument: Any) -> Any:
        kind = type(argument)
        if kind in _SETTINGS:
            return argument
        if kind is list and tree.ATOMS.issuperset(map(type, argument)):
            return list(argument)
        if registry.adapter_for(argument) is not None:
            return self._capture(path, argument)
        if kind is list and _TENSORS.issuperset(map(type, argument)):
            return [self._capture((*path, place), tensor) for place, tensor in enumerate(argument)]
        try:
            return tree.replace(argument, _is_leaf, self._capture, path)
        except tree.Bottomless as error:
            raise NoVerdict(f"{self._label(path)} cannot be copied: {error}") from None

    def _capture(self, path: tree.Path, leaf: Any) -> Any:
        key = id(leaf)
        if key in self._places:
            self._repeated |= {self.operands[self._places[key]].value.label}
            return tree.Slot(self._places[key])
        if (to_plain := registry.snapshot_for(leaf)) is not None:
            self.has_opaque = True
            return self._snapshot(path, leaf, to_plain)
        label, value = self._label(path), None
        if self._before and key in self._before:
            value = dataclasses.replace(self._before[key], label=label)
        elif not self._call.dispatched:
            value = values.recall_packed(label, leaf)
        if value is None:
            if (adapter := registry.adapter_for(leaf)) is None:
                return self._other(label, leaf)
            if isinstance(leaf, np.generic):  # a NumPy scalar is just a number
                return leaf.item()
            value = values.read(label, leaf, adapter, self._placement.of(leaf))
        self._places[key] = place = len(self.operands)
        self.operands.append(Operand(value))
        return tree.Slot(place)

    def _other(self, label: str, leaf: Any) -> Any:
        """For a leaf that is no tensor."""
        if leaf is None or isinstance(leaf, (int, str)):
            return leaf
        if isinstance(leaf, torch.Generator) and not self._call.dispatched:
            return leaf.clone_state()  # a golden that drew from the user's own would move it on
        if registry.looks_like_tensor(leaf):
            raise NoVerdict(registry.needs_adapter(registry.type_name(leaf)))
        self.has_opaque |= not isinstance(leaf, _PLAIN)
        if type(leaf) in STATEFUL:
            self._stateful.append(STATEFUL[type(leaf)](leaf))
            return tree.Slot(-len(self._stateful))
        if isinstance(leaf, Iterator) and type(leaf).__module__ in ("builtins", "itertools"):
            raise NoVerdict(f"{label} is an iterator, which only one of op and golden can use")
        if not (isinstance(leaf, _PLAIN) or self._call.dispatched):
            self.objects[id(leaf)] = objects.Before(leaf, label)
        return leaf

    def _snapshot(self, path: tree.Path, leaf: Any, to_plain: Any) -> Any:
        try:
            plain = to_plain(leaf)
        except Exception as error:
            raise NoVerdict(
                f"the snapshot of {self._label(path)} raised {printing.first_line(error)}"
            ) from error
        if type(plain) is type(leaf):
            return plain
        return tree.replace(plain, _is_leaf, self._capture, path)

    def _label(self, path: tree.Path) -> str:
        name, names = path[1], self._call.argument_names
        label = _argument_label(names[name] if isinstance(name, int) and name < len(names) else name)
        return label if len(path) == 2 else tree.show(label, path[2:])


@functools.lru_cache(maxsize=1024)
def _argument_label(name: str | int) -> str:
    return f"argument {name!r}"
