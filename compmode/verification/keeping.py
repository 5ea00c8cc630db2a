"""What a call can change besides tensors' values, kept so that a second model starts from the same state."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from compmode.compat import compiling
from compmode.verification import holding

_UNSET = object()


class Attributes:
    """What a model holds, however deep: a forward may rebind a buffer, grow a cache or count its calls."""

    def __init__(self, model: Any) -> None:
        held = [value for root in holding.behind(model) for _, value in holding.held(root)]
        self._undo = [undo for value in held for undo in _undoing(value)]

    def restore(self) -> None:
        for undo in self._undo:
            undo()


def _undoing(value: Any) -> Iterator[Callable[[], object]]:
    if isinstance(value, torch.Generator | np.random.RandomState):
        generator: Any = value
        yield partial(generator.set_state, generator.get_state())
    elif isinstance(value, np.random.Generator):
        yield partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif type(value) is random.Random:
        yield partial(value.setstate, value.getstate())
    elif isinstance(value, np.ndarray) and value.flags.writeable and not isinstance(value, np.memmap):
        yield partial(np.copyto, value, value.copy())
    for container in holding.containers_of(value):
        yield partial(_refill, container, dict(container) if isinstance(container, dict) else list(container))
    for name in holding.slots_of(value):
        yield partial(_set_slot, value, name, getattr(value, name, _UNSET))


def _refill(container: Any, kept: Any) -> None:
    if _identities(container) != _identities(kept):
        container.clear()
        if isinstance(container, dict):
            for key, value in kept.items():
                container[key] = value
        else:
            (container.update if isinstance(container, set) else container.extend)(kept)


def _set_slot(owner: Any, name: str, value: Any) -> None:
    if getattr(owner, name, _UNSET) is not value:
        object.__delattr__(owner, name) if value is _UNSET else object.__setattr__(owner, name, value)


def _identities(container: Any) -> list[Any]:
    pairs = container.items() if isinstance(container, dict) else enumerate(container)
    return [(key, id(value)) for key, value in pairs]


def module_of(model: Any) -> torch.nn.Module | None:
    """The module that a callable is, or is a method of, under any `torch.compile`."""
    found = compiling.original_of(model)
    found = getattr(found, "__self__", found)
    return found if isinstance(found, torch.nn.Module) else None


def named_tensors(module: torch.nn.Module | None, kind: str) -> dict[str, torch.Tensor]:
    """Its "parameter"s or "buffer"s, by labels that compiling a child does not change."""
    named = () if module is None else getattr(module, f"named_{kind}s")()
    return {f"{kind} {compiling.original_path(name)!r}": tensor for name, tensor in named}
