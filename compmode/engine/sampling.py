"""The `sample` option: of like calls, the 1st, 2nd, 4th, 8th and so on are checked, and then at a stride."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

from torch import Tensor

from compmode import tree
from compmode.adapters import registry
from compmode.engine.call import Args, Kwargs

_MOST_KINDS = 50_000


class Sampling:
    def __init__(self, stride: int) -> None:
        self._stride = stride
        self._counts: dict[Hashable, int] = {}

    def skips(self, op: str, args: Args, kwargs: Kwargs, last_word: bool) -> bool:
        """A call that is due is counted only at the `last_word`, so it may be asked about before."""
        parts: list[Any] = [op]
        try:
            _describe((*args, *kwargs.values()) if kwargs else args, parts)
        except Exception:  # such as a sparse tensor, which has no strides
            del parts[1:]
        kind, counts = tuple(parts), self._counts
        number = counts.get(kind, 0) + 1
        skipped = bool(number % self._stride and (number > self._stride or number & (number - 1)))
        if skipped or last_word:
            if number == 1 and len(counts) >= _MOST_KINDS:  # starting over errs towards checking
                counts.clear()
            counts[kind] = number
        return skipped


def _describe(arguments: Iterable[Any], parts: list[Any]) -> None:
    for argument in arguments:
        kind = type(argument)
        if kind in tree.ATOMS:
            continue
        if kind is Tensor or (kind is not list and isinstance(argument, Tensor)):
            parts += argument.shape, argument.stride(), argument.dtype
        elif kind is list:
            _describe(argument, parts)
        elif registry.adapter_for(argument) is not None:
            parts += tuple(getattr(argument, "shape", ())), str(getattr(argument, "dtype", ""))
        elif (below := tree.children(argument)) is not None:
            _describe((child for _, child in below), parts)
