"""Notices a write that PyTorch would have shown through a view. torchax's views are copies, bar slices."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from compmode.adapters.libraries.torchax import source_of
from compmode.capture.call import Call
from compmode.checks.captured import Args

_VIEW_METHODS = (torch.Tensor.flatten, torch.Tensor.detach)
_STALE = "its input may be out of date: a view of it or its base was written, and torchax's views are copies"


class Aliases:
    def __init__(self) -> None:
        self._bases: Any = WeakIdKeyDictionary()  # of each view: all that it is a view of
        self._views: Any = WeakIdKeyDictionary()
        self._stale: Any = WeakIdKeyDictionary()

    def record(self, func: Any, args: Args, writes: Sequence[Any], results: Sequence[Any]) -> None:
        for tensor in map(source_of, writes):
            for others in (self._bases.get(tensor, ()), self._views.get(tensor, ())):
                self._stale.update((other, True) for other in list(others))
        if getattr(func, "is_view", False) or func in _VIEW_METHODS:
            base = source_of(args[0])
            for view in results:
                if source_of(view) is not base:
                    self._bases[view] = WeakIdKeyDictionary(dict.fromkeys([base], True))
                    self._bases[view].update(self._bases.get(base, {}))
                    for other in self._bases[view]:
                        self._views.setdefault(other, WeakIdKeyDictionary())[view] = True

    def unless_stale(self, call: Call, operands: Sequence[Any]) -> Call:
        if not [tensor for tensor in operands if self._stale.pop(source_of(tensor), False)]:
            return call
        return dataclasses.replace(call, variants=(), no_golden=_STALE)
