"""A call's arguments, copied to the host before it runs."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from compmode import tree
from compmode.adapters import registry
from compmode.engine import stand_ins, values
from compmode.engine.call import Args, Call, Kwargs
from compmode.engine.history import CLEAN, History
from compmode.engine.values import Value
from compmode.judge.case import NoVerdict


@dataclass
class Operand:
    value: Value
    written: bool = False
    read: bool = True
    consumed: bool = False
    repacked: bool = False
    shadow: torch.Tensor | None = None  # None: the device's values are their own golden
    history: History = field(default=CLEAN)


_PLAIN = (float, complex, bytes, slice, enum.Enum, torch.dtype, torch.device, type(...))


def _is_leaf(node: Any) -> bool:
    return isinstance(node, tree.Slot) or registry.is_registered(node) or stand_ins.is_known(node)


def tensors_in(nested: Any) -> list[Any]:
    return [leaf for _, leaf in tree.leaves(nested, registry.is_registered) if registry.adapter_for(leaf)]


class Inputs:
    """The tensors among the arguments, and a template to put others in their places."""

    def __init__(self, call: Call) -> None:
        self.operands: list[Operand] = []
        self.has_opaque = False  # an object that may hold tensors of its own, such as `self`
        self._call = call
        self._places: dict[int, int] = {}
        self._repeated: set[str] = set()  # an `out` that is also an input is read
        self._template = tree.replace((tuple(call.args), dict(call.kwargs)), _is_leaf, self._capture)
        for marked, flag in (
            (call.writes, "written"),
            (call.consumes, "consumed"),
            (call.repacks, "repacked"),
        ):
            for operand in self.among(marked):
                setattr(operand, flag, True)
        for operand in self.among(call.unread):
            operand.read = operand.value.label in self._repeated

    def untouchable(self) -> list[Operand]:
        """The device tensors that the op must leave as they are."""
        changing = [op for op in self.operands if op.written or op.consumed or op.repacked]
        return [op for op in self.operands if op.value.adapter and not any(op is other for other in changing)]

    def among(self, objects: Any) -> list[Operand]:
        found = (self._places.get(id(leaf)) for _, leaf in tree.leaves(objects, _is_leaf))
        return [self.operands[place] for place in found if place is not None]

    def arguments(self, tensors: Sequence[Any]) -> tuple[Args, Kwargs]:
        """The call's arguments, with these tensors in the operands' places."""
        args, kwargs = tree.filled(self._template, tensors, _is_leaf)
        return args, kwargs

    def _capture(self, path: tree.Path, leaf: Any) -> Any:
        if leaf is None or isinstance(leaf, bool | int | str):
            return leaf
        if isinstance(leaf, torch.Generator) and not self._call.dispatched:
            return leaf.clone_state()  # a golden that drew from the user's own would move it on
        if id(leaf) in self._places:
            self._repeated |= {self.operands[self._places[id(leaf)]].value.label}
            return tree.Slot(self._places[id(leaf)])
        to_plain = registry.snapshot_for(leaf)
        if to_plain is not None:
            self.has_opaque = True
            return self._snapshot(path, leaf, to_plain)
        value = None if self._call.dispatched else stand_ins.recall(self._label(path), leaf)
        adapter = registry.adapter_for(leaf)
        if value is None and adapter is not None:
            if isinstance(leaf, np.generic):  # a NumPy scalar is just a number
                return leaf.item()
            value = values.read(self._label(path), leaf, adapter)
        if value is None:
            if registry.looks_like_tensor(leaf):
                raise values.unknown_type(leaf)
            self.has_opaque |= not isinstance(leaf, _PLAIN)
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
        _, name, *inner = path
        names = self._call.argument_names
        if isinstance(name, int) and name < len(names):
            name = names[name]
        return tree.show(f"argument {name!r}", tuple(inner))
