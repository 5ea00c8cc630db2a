"""What a call can change besides tensors' values, kept so that a second model starts from the same state."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch


class Generators:
    """The state of every random generator that a model is likely to use."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._devices = {device for device in devices if device.type not in ("cpu", "meta")}
        self._python, self._numpy, self._cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self._on_device = {}
        for device in self._devices:
            with contextlib.suppress(AttributeError, RuntimeError, TypeError):  # not every backend shows it
                self._on_device[device] = torch.get_device_module(device).get_rng_state(device)

    def now(self) -> Generators:
        return Generators(self._devices)

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        for device, state in self._on_device.items():
            torch.get_device_module(device).set_rng_state(state, device)

    def drew_as(self, other: Generators) -> bool:
        """From one start, the same end is the sign that both runs drew the same numbers."""
        return torch.equal(self._cpu, other._cpu) and all(
            torch.equal(state, other._on_device[device]) for device, state in self._on_device.items()
        )


class Attributes:
    """Which objects a module and its children hold: a forward may rebind a buffer, or count its calls."""

    def __init__(self, module: torch.nn.Module | None) -> None:
        self._contents: list[tuple[Any, Any]] = []
        for child in module.modules() if module is not None else ():
            held = (value for value in vars(child).values() if isinstance(value, dict | list))
            self._contents += [(container, container.copy()) for container in (vars(child), *held)]

    def restore(self) -> None:
        for container, kept in self._contents:
            if _identities(container) != _identities(kept):
                container.clear()
                (container.update if isinstance(container, dict) else container.extend)(kept)


def _identities(container: Any) -> list[Any]:
    pairs = container.items() if isinstance(container, dict) else enumerate(container)
    return [(key, id(value)) for key, value in pairs]


def module_of(model: Any) -> torch.nn.Module | None:
    """The module that a callable is, or is a method of, under any `torch.compile`."""
    found = original_of(model)
    found = getattr(found, "__self__", found)
    return found if isinstance(found, torch.nn.Module) else None


def original_of(model: Any) -> Any:
    for _ in range(8):
        name = "_orig_mod" if isinstance(model, torch.nn.Module) else "_torchdynamo_orig_callable"
        model = getattr(model, name, model)
    return model


def named_tensors(module: torch.nn.Module | None, kind: str) -> dict[str, torch.Tensor]:
    """Its "parameter"s or "buffer"s, by labels that compiling a child does not change."""
    named = () if module is None else getattr(module, f"named_{kind}s")()
    return {f"{kind} {name.replace('_orig_mod.', '')!r}": tensor for name, tensor in named}
