"""The values that a call may change: its inputs, and the buffers and other tensors of its module."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from compmode.core import tensors
from compmode.errors import ConfigError
from compmode.verification import holding, keeping, nests, storages


class Inputs:
    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any], names: Sequence[str] = ()) -> None:
        self.args, self.kwargs, self._names = tuple(args), dict(kwargs), names

    def copy(self) -> Inputs:
        args, kwargs = nests.copied((self.args, self.kwargs))
        return Inputs(args, kwargs, self._names)

    def tensors(self) -> dict[str, torch.Tensor]:
        if self._names:
            return dict(zip(self._names, self.args, strict=True))
        return nests.torch_tensors("input", {**dict(enumerate(self.args)), **self.kwargs})

    def others(self) -> dict[str, Any]:
        """Its arrays, numbers and strings."""
        given: dict[Any, Any] = dict([*enumerate(self.args), *self.kwargs.items()])
        return {
            label: leaf
            for label, leaf, _ in nests.walk("input", None if self._names else given)
            if isinstance(leaf, (*nests.NUMBERS, str))
            or (isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biufc")
        }


class State:
    def __init__(self, look: Callable[[], Mapping[str, Any]]) -> None:
        self._look = look
        self._before = {label: _copy(x) for label, x in self.now().items()}

    def now(self) -> dict[str, Any]:
        found = self._look()
        return {label: x for label, x in found.items() if not torch.is_tensor(x) or storages.has_storage(x)}

    def changed(self) -> set[str]:
        before, now = self._before, self.now()
        kept = {label for label in now if label in before and same(now[label], before[label])}
        return (before.keys() | now.keys()) - kept


def of_inputs(inputs: Inputs) -> State:
    return State(lambda: inputs.tensors() | inputs.others())


def of_module(module: torch.nn.Module) -> State:
    return State(lambda: module_tensors(module))


def module_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """All but its parameters."""
    plain = {
        f"attribute {path!r}": x
        for path, x in holding.held(module)
        if isinstance(x, torch.Tensor) and not isinstance(x, torch.nn.Parameter)
    }
    return keeping.named_tensors(module, "buffer") | plain


def modules_behind(model: Any) -> list[torch.nn.Module]:
    modules = [found for found in holding.behind(model) if isinstance(found, torch.nn.Module)]
    for module in modules:
        named = keeping.named_tensors(module, "parameter") | keeping.named_tensors(module, "buffer")
        for label in (label for label, x in named.items() if torch.nn.parameter.is_lazy(x)):
            raise ConfigError(f"{label} of a lazy module has no values yet: call the model once first")
    return modules


def same(first: Any, second: Any) -> bool:
    if not nests.is_tensor(first) or not nests.is_tensor(second):
        return type(first) is type(second) and repr(first) == repr(second)  # NaN equals itself
    return tensors.same_bits(nests.on_host("a tensor", first), nests.on_host("a tensor", second))


def _copy(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    return value.copy() if isinstance(value, np.ndarray) else value
