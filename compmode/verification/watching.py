"""Finds out which dtypes a compiled model computes in."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch

from compmode.compat import dispatch, storage
from compmode.compat.dispatch import HostMode
from compmode.compat.schemas import OpOverload
from compmode.core import formats
from compmode.core.formats import Format
from compmode.core.tree import found_in
from compmode.frontends import aten_calls, aten_facts
from compmode.verification import storages
from compmode.verification.tape import computed_format, only_moves


class Watcher(HostMode):
    """Follows the narrowest format through the ops that it sees. In compiled code those may be few."""

    supports_higher_order_operators = is_compiled_under = True

    def __init__(self) -> None:
        super().__init__()
        self.formats: set[Format] = set()
        self._histories: weakref.WeakKeyDictionary[torch.UntypedStorage, Format] = weakref.WeakKeyDictionary()
        self._read: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._exact: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._numbers: dict[float, Format] = {}

    def given(self, tensors: Iterable[torch.Tensor]) -> None:
        """The reference has these very values, so their dtypes have rounded nothing."""
        self._exact.update(map(storage.of, filter(storages.has_storage, tensors)))

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or Dynamo would run the model uncompiled, and go on doing so

    def history_of(self, tensor: Any) -> Format:
        if isinstance(tensor, float):
            return self._numbers.get(tensor) or formats.narrowest(self._numbers.values() or self.formats)
        if not isinstance(tensor, torch.Tensor) or not storages.has_storage(tensor):
            return formats.EXACT
        return self._histories.get(storage.of(tensor), computed_format(tensor.dtype))

    def has_read(self, tensor: torch.Tensor) -> bool:
        return storages.has_storage(tensor) and storage.of(tensor) in self._read

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, OpOverload):
            return func(*args, **kwargs)
        result = dispatch.run(func, args, kwargs)
        reads = [x for x in found_in(torch.Tensor, (args, kwargs)) if storages.has_storage(x)]
        changed = found_in(torch.Tensor, (result, aten_calls.written_arguments(func, args, kwargs)))
        changed = list(filter(storages.has_storage, changed))
        inexact = [x for x in reads if storage.of(x) not in self._exact]
        computes = not aten_facts.of(func).computes_nothing
        if isinstance(result, float):
            self._numbers[result] = formats.narrowest(map(self.history_of, reads))
        if func.is_view and len(inexact) < len(reads):
            return result
        given = {x.dtype for x in reads if x.is_floating_point()}
        moves = (
            computes
            and len(given) == 1
            and all(x.dtype in given for x in changed)
            and all(self.history_of(x) is formats.EXACT for x in inexact)
            and only_moves(func, args, kwargs)
        )
        past = formats.narrowest(map(self.history_of, (*inexact, *changed)))
        for memory in map(storage.of, changed):
            self._histories[memory] = past
            (self._exact.add if moves else self._exact.discard)(memory)
        if computes:
            self.formats.update(computed_format(x.dtype) for x in (*inexact, *(() if moves else changed)))
            self._read.update(map(storage.of, reads))
        return result
