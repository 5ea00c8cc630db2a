"""The `sample` option: of like calls, the 1st, 2nd, 4th, 8th and so on are checked, and then at a stride."""

from __future__ import annotations

import enum
import math
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from compmode import tree
from compmode.adapters import registry
from compmode.engine.call import Args, Kwargs

_MOST_KINDS = 50_000
_FIRST_VIEWS = 4096
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples fall in step with no model's period
_SMALL = 16
_FLAGS = frozenset((bool, str, type(None), torch.dtype, torch.memory_format, torch.device))


class Sampling:
    def __init__(self, stride: int) -> None:
        self._stride = stride
        self._counts: dict[Hashable, list[int]] = {}  # in a list, so that the key is hashed once
        self._views = 0

    def skips(self, op: str, args: Args, kwargs: Kwargs, last_word: bool) -> bool:
        """A call that is due is counted only at the `last_word`, so it may be asked about before."""
        parts: list[Any] = [op, *kwargs]
        try:
            _describe((*args, *kwargs.values()) if kwargs else args, parts)
        except Exception:  # such as a sparse tensor, which has no strides
            return False
        count = self._counts.get(kind := tuple(parts))
        if count is None:
            if len(self._counts) >= _MOST_KINDS:  # starting over errs towards checking
                self._counts.clear()
            count = self._counts[kind] = [0]
        number = count[0] + 1
        skipped = bool(number % self._stride and (number > self._stride or number & (number - 1)))
        if skipped or last_word:
            count[0] = number
        return skipped

    def skips_view(self) -> bool:
        """Telling views apart would cost as much as checking them, so all at first, and then at random."""
        self._views += 1
        return self._views > _FIRST_VIEWS and self._views * _GOLDEN_RATIO % 1 * self._stride >= 1


def _describe(arguments: Iterable[Any], parts: list[Any]) -> None:
    for argument in arguments:
        kind = type(argument)
        # Dimensions, flags and usual exponents choose a kernel. Positions and step sizes change with
        # every step, and told apart exactly they would leave no two calls alike.
        if kind is int:
            parts.append(argument if -_SMALL <= argument <= _SMALL else _SMALL + argument.bit_length())
        elif kind is float:
            parts.append(argument if abs(argument) <= _SMALL and not argument % 0.5 else _size(argument))
        elif kind in _FLAGS:
            parts.append(argument)
        elif kind is list:
            _describe(argument, parts)
        elif kind is Tensor or kind is Parameter or isinstance(argument, Tensor):
            parts += argument.shape, argument.stride(), argument.dtype
        elif registry.adapter_for(argument) is not None:
            parts += tuple(getattr(argument, "shape", ())), str(getattr(argument, "dtype", ""))
        elif (below := tree.children(argument)) is not None:
            _describe((child for _, child in below), parts)
        elif isinstance(argument, enum.Enum):
            parts.append(argument)


def _size(number: float) -> str:
    return "finite" if math.isfinite(number) else str(number)
