"""Finds what a model holds: the modules behind a function, and the objects in a module's attributes."""

from __future__ import annotations

import collections
import contextlib
import functools
import random
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from compmode.compat import compiling, program

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
CONTAINERS = (dict, list, set, collections.deque)
# Their objects, such as loggers, locks and graphs, are no state of a model.
_MACHINERY = {*sys.stdlib_module_names, "torch", "compmode", "loguru", "numpy"}
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
_MOST_FUNCTIONS_DEEP = 4


def behind(model: Any, depth: int = _MOST_FUNCTIONS_DEEP) -> list[Any]:
    """The modules and random generators that a callable is, or refers to."""
    if isinstance(model, torch.nn.Module | types.FunctionType):
        model = compiling.original_of(model)
    if isinstance(model, (torch.nn.Module, *GENERATORS)):
        return [model]
    parts: list[Any] = []
    if isinstance(model, types.MethodType):
        parts = [model.__self__]
    elif isinstance(model, functools.partial):
        parts = [model.func, *model.args, *model.keywords.values()]
    elif isinstance(model, types.FunctionType) and not _is_machinery(model):
        parts = [*(model.__defaults__ or ()), *map(model.__globals__.get, model.__code__.co_names)]
        for cell in model.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is not assigned yet
                parts.append(cell.cell_contents)
    elif callable(model) and _is_plain_object(model):
        parts = list(attributes(model).values())
    found = (each for part in (parts if depth else ()) for each in behind(part, depth - 1))
    return list({id(each): each for each in found}.values())


def held(root: Any) -> Iterator[tuple[str, Any]]:
    """The root and all that it holds, each once, with its path."""
    pending, seen = collections.deque([("", root)]), set()
    while pending:
        path, value = pending.popleft()
        if value is None or type(value) in (bool, int, float, str) or id(value) in seen:
            continue
        seen.add(id(value))
        yield compiling.original_path(path), value
        if isinstance(value, torch.nn.Module):
            own = {name: part for name, part in vars(value).items() if name not in _OF_EVERY_MODULE}
            pending += [(f"{path}.{name}", part) for name, part in {**own, **program.children(value)}.items()]
        elif isinstance(value, dict):
            pending += [(f"{path}[{key!r}]", part) for key, part in value.items()]
        elif isinstance(value, list | tuple | collections.deque):
            pending += [(f"{path}[{place}]", part) for place, part in enumerate(value)]
        elif _is_plain_object(value):
            pending += [(f"{path}.{name}", part) for name, part in attributes(value).items()]


def containers_of(value: Any) -> list[Any]:
    """Where it keeps what it holds, slots aside."""
    if isinstance(value, torch.nn.Module):
        own = (vars(value).get(name) for name in _OF_EVERY_MODULE)
        return [vars(value), *(part for part in own if isinstance(part, CONTAINERS))]
    if isinstance(value, CONTAINERS):
        return [value]
    return [vars(value)] if _is_plain_object(value) and hasattr(value, "__dict__") else []


def slots_of(value: Any) -> list[str]:
    if not _is_plain_object(value):
        return []
    members = (member for kind in type(value).__mro__ for member in vars(kind).values())
    return [member.__name__ for member in members if isinstance(member, types.MemberDescriptorType)]


def attributes(value: Any) -> dict[str, Any]:
    in_slots = {name: getattr(value, name, None) for name in slots_of(value) if name != "__dict__"}
    return {**getattr(value, "__dict__", {}), **in_slots}


def _is_machinery(kind: Any) -> bool:
    return str(kind.__module__).partition(".")[0] in _MACHINERY


def _is_plain_object(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, (type, torch.Tensor, torch.nn.Module, np.ndarray, *GENERATORS)):
        return False
    is_written_in_python = hasattr(value, "__dict__") or hasattr(kind, "__slots__")
    return kind is types.SimpleNamespace or (not _is_machinery(kind) and is_written_in_python)
