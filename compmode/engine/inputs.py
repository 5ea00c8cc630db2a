"""A call's arguments, copied to the host before it runs."""

from __future__ import annotations

import collections
import copy
import dataclasses
import enum
import functools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from compmode import tree
from compmode.adapters import registry
from compmode.engine import stand_ins, values
from compmode.engine.call import Args, Call, Kwargs
from compmode.engine.history import CLEAN, History
from compmode.engine.values import Value
from compmode.judge.case import NoVerdict

if TYPE_CHECKING:
    from compmode.engine.margins import Margin
    from compmode.engine.shadows import Entry


@dataclass(slots=True)
class Operand:
    value: Value
    written: bool = False
    read: bool = True
    consumed: bool = False
    repacked: bool = False
    shadow: torch.Tensor | None = None  # None: the device's values are their own golden
    history: History = CLEAN
    entry: Entry | None = None  # of its storage, among the shadows


_PLAIN = (float, complex, bytes, slice, enum.Enum, torch.dtype, torch.device, type(...))
# Each run of a golden gets its own copy of these.
_STATEFUL: dict[type, Callable[[Any], Any]] = {
    **dict.fromkeys((set, bytearray, collections.deque), copy.copy),
    **dict.fromkeys((np.random.Generator, np.random.RandomState, random.Random), copy.deepcopy),
}


def _copied(argument: Any) -> Any:
    return _STATEFUL[type(argument)](argument)


def _is_leaf(node: Any) -> bool:
    return isinstance(node, tree.Slot) or registry.is_registered(node) or stand_ins.is_known(node)


def tensors_in(nested: Any) -> list[Any]:
    """Of a container that is nested too deeply, those that were reached."""
    found = []
    try:
        for _, leaf in tree.leaves(nested, registry.is_registered):
            if registry.adapter_for(leaf):
                found.append(leaf)
    except RecursionError:
        pass
    return found


class Inputs:
    """The tensors among the arguments, and a template to put others in their places."""

    def __init__(self, call: Call, before: Mapping[int, Value] | None = None) -> None:
        """For a call that has run, `before` has the values that its tensors had, by their ids."""
        self.operands: list[Operand] = []
        self.margins: list[Margin] = []  # the storage around the views that it writes
        self.has_opaque = False  # an object that may hold tensors of its own, such as `self`
        self._before = before
        self._stateful: list[Any] = []  # as they were before the call; their slots count from the end
        self._call = call
        self._places: dict[int, int] = {}
        self._repeated: set[str] = set()  # an `out` that is also an input is read
        self._args = [self._template((0, place), arg) for place, arg in enumerate(call.args)]
        self._kwargs = {name: self._template((1, name), arg) for name, arg in call.kwargs.items()}
        for marked, flag in (
            (call.writes, "written"),
            (call.consumes, "consumed"),
            (call.repacks, "repacked"),
        ):
            for operand in self.among(marked) if marked else ():
                setattr(operand, flag, True)
        for operand in self.among(call.unread) if call.unread else ():
            operand.read = operand.value.label in self._repeated

    def untouchable(self) -> list[Operand]:
        """The device tensors that the op must leave as they are."""
        return [
            op for op in self.operands if op.value.adapter and not (op.written or op.consumed or op.repacked)
        ]

    def among(self, objects: Any) -> list[Operand]:
        found = (self._places.get(id(leaf)) for _, leaf in tree.leaves(objects, _is_leaf))
        return [self.operands[place] for place in found if place is not None]

    def arguments(self, tensors: Sequence[Any]) -> tuple[Args, Kwargs]:
        """The call's arguments, with these tensors in the operands' places."""
        if self._stateful:
            tensors = [*tensors, *map(_copied, reversed(self._stateful))]
        args = tuple([tree.filled(arg, tensors, _is_leaf) for arg in self._args])
        if not self._kwargs:
            return args, {}
        return args, {name: tree.filled(arg, tensors, _is_leaf) for name, arg in self._kwargs.items()}

    def _template(self, path: tree.Path, argument: Any) -> Any:
        kind = type(argument)
        if kind in tree.ATOMS:
            return argument
        if kind is list and tree.ATOMS.issuperset(map(type, argument)):
            return list(argument)
        if registry.adapter_for(argument) is not None:
            return self._capture(path, argument)
        try:
            return tree.replace(argument, _is_leaf, self._capture, path)
        except tree.Bottomless as error:
            raise NoVerdict(f"{self._label(path)} cannot be copied: {error}") from None

    def _capture(self, path: tree.Path, leaf: Any) -> Any:
        if leaf is None or isinstance(leaf, (int, str)):
            return leaf
        if type(leaf) is not torch.Tensor and isinstance(leaf, torch.Generator) and not self._call.dispatched:
            return leaf.clone_state()  # a golden that drew from the user's own would move it on
        if id(leaf) in self._places:
            self._repeated |= {self.operands[self._places[id(leaf)]].value.label}
            return tree.Slot(self._places[id(leaf)])
        to_plain = registry.snapshot_for(leaf)
        if to_plain is not None:
            self.has_opaque = True
            return self._snapshot(path, leaf, to_plain)
        is_repacked = stand_ins.is_known(leaf) and not self._call.dispatched
        value = stand_ins.recall(self._label(path), leaf) if is_repacked else None
        if self._before is not None and id(leaf) in self._before:
            value = dataclasses.replace(self._before[id(leaf)], label=self._label(path))
        adapter = registry.adapter_for(leaf)
        if value is None and adapter is not None:
            if isinstance(leaf, np.generic):  # a NumPy scalar is just a number
                return leaf.item()
            value = values.read(self._label(path), leaf, adapter)
        if value is None:
            if registry.looks_like_tensor(leaf):
                raise values.unknown_type(leaf)
            self.has_opaque |= not isinstance(leaf, _PLAIN)
            if type(leaf) in _STATEFUL:
                self._stateful.append(_copied(leaf))
                return tree.Slot(-len(self._stateful))
            if isinstance(leaf, Iterator) and type(leaf).__module__ in ("builtins", "itertools"):
                raise NoVerdict(
                    f"{self._label(path)} is an iterator, which only one of op and golden can use"
                )
            return leaf
        self._places[id(leaf)] = len(self.operands)
        self.operands.append(Operand(value))
        return tree.Slot(len(self.operands) - 1)

    def _snapshot(self, path: tree.Path, leaf: Any, to_plain: Any) -> Any:
        try:
            plain = to_plain(leaf)
        except Exception as error:
            raise NoVerdict(
                f"the snapshot of {self._label(path)} raised {values.first_line(error)}"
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
