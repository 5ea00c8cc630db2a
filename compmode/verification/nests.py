"""Finds the tensors in a model's inputs and outputs, such as those in a Hugging Face cache."""

from __future__ import annotations

import copy
import enum
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from compmode.adapters import registry
from compmode.capture import values
from compmode.core import tensors, tree
from compmode.errors import Unverified
from compmode.judge.case import NoVerdict
from compmode.verification import storages

NUMBERS = (bool, int, float, complex)
_NOT_DATA = (type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum, torch.nn.Module)


def is_tensor(value: Any) -> bool:
    return registry.adapter_for(value) is not None or registry.looks_like_tensor(value)


def walk(label: str, nest: Any, _around: tuple[int, ...] = ()) -> Iterator[tuple[str, Any, bool]]:
    """Each leaf with its path, and whether it is inside an object that is no container."""
    if id(nest) in _around:
        return
    around = (*_around, id(nest))
    below = None if is_tensor(nest) else enumerate(nest) if isinstance(nest, deque) else tree.children(nest)
    if below is not None:
        for key, child in below:
            yield from walk(f"{label}[{key!r}]", child, around)
    elif is_tensor(nest) or isinstance(nest, _NOT_DATA) or not hasattr(nest, "__dict__"):
        yield label, nest, False
    else:
        for name, child in vars(nest).items():
            yield from ((path, leaf, True) for path, leaf, _ in walk(f"{label}.{name}", child, around))


def leaves(label: str, nest: Any) -> Iterator[tuple[str, Any]]:
    """Each leaf with its path, but no None. Of an object that is no container, only its tensors count."""
    for path, leaf, in_object in walk(label, nest):
        if leaf is not None and (not in_object or is_tensor(leaf)):
            yield path, leaf


def details(label: str, nest: Any) -> dict[str, Any]:
    """The numbers, strings and Nones inside the objects that are no containers."""
    kinds = (*NUMBERS, str, type(None))
    found = ((path, leaf) for path, leaf, in_object in walk(label, nest) if in_object)
    return {path: leaf for path, leaf in found if isinstance(leaf, kinds) and not is_tensor(leaf)}


def gaps(nest: Any) -> list[bool]:
    """For each leaf outside such objects, whether it is None."""
    return [leaf is None for _, leaf, in_object in walk("", nest) if not in_object]


def torch_tensors(label: str, nest: Any) -> dict[str, torch.Tensor]:
    return {path: leaf for path, leaf in leaves(label, nest) if isinstance(leaf, torch.Tensor)}


def copied(nest: Any) -> Any:
    """A deep copy in which tensors keep their strides and aliases. What holds no tensor is shared."""
    originals = torch_tensors("", nest).values()
    made = storages.copies(originals)
    memo: dict[int, Any] = {id(x): storages.tracked_like(made[id(x)], x) for x in originals}

    def copy_of(_: tree.Path, leaf: Any) -> Any:
        if isinstance(leaf, torch.Generator):
            return leaf.clone_state()
        if isinstance(leaf, (*_NOT_DATA, *NUMBERS, str)):
            return leaf
        try:
            return copy.deepcopy(leaf, memo)
        except TypeError:  # it holds a lock, a file or the like
            return leaf

    return tree.replace(nest, is_tensor, copy_of)


def on_host(label: str, value: Any) -> torch.Tensor:
    """It may share the value's memory."""
    if (number := tensors.of_number(value)) is not None:
        return number
    adapter = registry.adapter_for(value)
    try:
        if adapter is None:
            raise NoVerdict(registry.needs_adapter(registry.type_name(value)))
        return values.read(label, value, adapter).host
    except NoVerdict as reason:
        raise Unverified(label, str(reason)) from None
