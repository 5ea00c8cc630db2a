"""Describes each call of a module as two events. A recording saves them, and `compare_modules` keeps them.

docs/recordings.md lists the events' keys, and `modules/trace.py` builds calls from them.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from compmode.adapters.torch_tensors import is_plain
from compmode.capture.values import TORCH, tensors_by_label
from compmode.core import tree
from compmode.reports.recordings import Event

Arguments = Mapping[Any, Any]  # by position or keyword


def plain(x: Tensor) -> Tensor:
    """The values that a tensor subclass, such as a quantized weight, stands for."""
    if is_plain(x) and not x.is_quantized:
        return x
    with contextlib.suppress(Exception):  # a subclass implements only the ops that it needs
        return x.dequantize()
    return x


@dataclass
class _Module:
    size: int
    names: list[str]  # of the positional parameters of its `forward`
    state: dict[str, tuple[object, Any]] = field(default_factory=dict)  # each with its version when kept


class Tracer:
    def __init__(self, keep: Callable[[Tensor], Any], keep_state: Callable[[Tensor], Any]) -> None:
        """The functions give what an event holds for an activation, and for a weight or a buffer."""
        self._keep, self._keep_state = keep, keep_state
        self._numbers = itertools.count()
        # No table has a tensor for its key, since `swap_tensors` refuses one that is weakly referred to.
        self._modules = WeakIdKeyDictionary()
        self._users = WeakIdKeyDictionary()  # by object, such as a cache: the modules that took or gave it
        self.epoch = 0  # raise it when state may have been written in a way that leaves no version

    def enter(self, module: nn.Module, path: str, parent: int | None, arguments: Arguments) -> Event:
        self.note_call(module)
        known = self._modules[module]
        return {
            "enter": next(self._numbers),
            "parent": parent,
            "path": path,
            "kind": type(module).__name__,
            "size": known.size,
            "names": known.names,
            "settings": _settings(module),
            "constants": _constants(arguments),
            "resumes": self._has_met(module, arguments),
            "inputs": {label: self._keep(x) for label, x in tensors_by_label("input", arguments).items()},
            "weights": self.state(module, dict(module.named_parameters(recurse=False))),
            "buffers": self.state(module, dict(module.named_buffers(recurse=False))),
        }

    def leave(self, module: nn.Module, number: int, outputs: Mapping[str, Tensor], result: Any) -> Event:
        self._has_met(module, result)
        return {
            "leave": number,
            "outputs": {label: self._keep(x) for label, x in outputs.items()},
            "weights": self.state(module, dict(self._of_uncalled(module, ""))),
        }

    def note_call(self, module: nn.Module) -> None:
        if module not in self._modules:
            size = sum(x.numel() for x in module.parameters() if not nn.parameter.is_lazy(x))
            self._modules[module] = _Module(size, _names(getattr(type(module), "forward", None)))

    def weights_of(self, module: nn.Module) -> dict[str, Tensor]:
        """Those that the events of its call hold."""
        return dict([*module.named_parameters(recurse=False), *self._of_uncalled(module, "")])

    def state(self, module: nn.Module, named: Mapping[str, Tensor]) -> dict[str, Any]:
        known, found = self._modules[module].state, {}
        for name, x in named.items():
            if not nn.parameter.is_lazy(x):
                version = id(x), x.dtype, TORCH.write_count(x), self.epoch
                if name not in known or known[name][0] != version:
                    known[name] = version, self._keep_state(x)
                found[name] = known[name][1]
        return found

    def _of_uncalled(self, module: nn.Module, prefix: str) -> Iterator[tuple[str, Tensor]]:
        """A module may use a child's weights and never call it, as `MultiheadAttention` does."""
        for name, child in module.named_children():
            if child not in self._modules:
                yield from child.named_parameters(prefix + name, recurse=False)
                yield from self._of_uncalled(child, f"{prefix}{name}.")

    def _has_met(self, module: nn.Module, nested: Any) -> bool:
        """Whether an earlier call of the module took or gave one of these objects, as it does a cache."""
        has_met = False
        for _, x in tree.children(nested) or ():
            if hasattr(type(x), "__weakref__") and not (torch.is_tensor(x) or callable(x)):
                users = self._users.setdefault(x, set())
                has_met |= id(module) in users
                users.add(id(module))
        return has_met


def _settings(module: nn.Module) -> dict[str, Any]:
    """Every module has a `training` flag, but it can explain a difference only where the code reads it."""
    settings = _constants(vars(module))
    if not reads_mode(module):
        settings.pop("training", None)
    return settings


def reads_mode(module: nn.Module) -> bool:
    kind: type = type(module)
    return _mentions_training(kind)


@functools.lru_cache(maxsize=1024)
def _mentions_training(kind: type) -> bool:
    members = (x for base in kind.__mro__ if base is not nn.Module for x in vars(base).items())
    # Methods such as `__setstate__` only copy the flag.
    methods = (inspect.unwrap(x) for name, x in members if inspect.isfunction(x) and name[:2] != "__")
    return any(inspect.isfunction(x) and "training" in x.__code__.co_names for x in methods)


def _constants(named: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(key): x for key, x in named.items() if type(x) in tree.ATOMS and str(key)[:1] != "_"}


@functools.lru_cache(maxsize=1024)
def _names(forward: Any) -> list[str]:
    try:
        parameters = list(inspect.signature(forward).parameters.values())[1:]
    except (TypeError, ValueError):
        return []
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
