"""The global golden of every live storage, and the notice of changes that no op explains."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch

from compmode.adapters import registry
from compmode.adapters.extensions import unseen_kernels_loaded
from compmode.engine import history, values
from compmode.engine.history import CLEAN, History
from compmode.engine.inputs import Operand
from compmode.engine.mirror import Mirror
from compmode.engine.values import Value

_MOST_UNWATCHED = 256


@dataclass
class _Entry:
    handle: object | None
    mirror: Mirror | None = None
    history: History = CLEAN
    exported: bool = False  # something that compmode cannot see may write it
    touched: bool = False  # an op wrote somewhere in it, and it has not been read whole since
    write_count: int | None = None
    last_call: str = ""


@dataclass(frozen=True)
class Corruption:
    value: Value
    expected: torch.Tensor
    last_call: str
    certain: bool  # false if an extension's kernel could have written it without being seen


class Shadows:
    def __init__(self, reseeds: Counter[str]) -> None:
        self._entries: dict[Hashable, _Entry] = {}
        self._unwatched: dict[Hashable, None] = {}  # oldest first
        self.reseeds = reseeds

    def __len__(self) -> int:
        return len(self._entries)

    def clear(self) -> None:
        """Forgets the values, but not which storages were exported."""
        for entry in list(self._entries.values()):
            entry.mirror, entry.history = None, entry.history.reseeded()

    def release(self) -> None:
        self._entries.clear()
        self._unwatched.clear()

    def attach(self, operand: Operand, call: str) -> Corruption | None:
        """Gives an operand its shadow, its history, and host values that the op cannot change."""
        value, region = operand.value, operand.value.region
        if region is None or not operand.read:
            value.host = value.host.clone()
            return None
        entry = self._entry(region.key, value.device)
        corruption = None
        if entry.mirror is None or entry.mirror.dtype != value.host.dtype:
            self.reseeds["written by something unchecked" if entry.last_call else "with no shadow"] += 1
            entry.mirror, entry.history = Mirror(value.host.dtype, region), entry.history.reseeded()
            entry.mirror.write(region, value.host, None)
        elif (changed := entry.mirror.changes(region, value.host)) is not None:
            if not self._is_explained(entry, value):
                expected = entry.mirror.seen(region).clone()
                corruption = Corruption(value, expected, entry.last_call, not unseen_kernels_loaded())
            self.reseeds["written by something unchecked"] += 1
            if bool(changed.all()) and entry.mirror.is_covered_by(region):
                entry.mirror.write(region, value.host, None)
                entry.history = entry.history.reseeded()
            else:
                entry.mirror.reseed(region, value.host, changed)
            if corruption is not None and corruption.certain:
                entry.history = history.merge((entry.history, History(culprit=call)))
            entry.touched = True  # the same write may have reached parts that are read later
        assert value.adapter is not None
        if entry.mirror.is_covered_by(region) or not entry.last_call:
            entry.write_count, entry.touched = value.adapter.write_count(value.device), False
        entry.last_call = call
        value.host = entry.mirror.seen(region)
        operand.shadow, operand.history = entry.mirror.golden(region), entry.history
        return corruption

    def store(
        self, value: Value, golden: torch.Tensor | None, past: History, call: str, pending_writes: int
    ) -> None:
        """Records an output. `pending_writes` are those that its write count does not show yet."""
        region = value.region
        if region is None or value.adapter is None:
            self.forget(value.device, past)
            return
        entry = self._entry(region.key, value.device)
        if entry.mirror is None or entry.mirror.dtype != value.host.dtype:
            entry.mirror = Mirror(value.host.dtype, region)
        entry.mirror.write(region, value.host, golden)
        if entry.mirror.is_covered_by(region):
            entry.history, entry.touched = past, False
        else:
            entry.history = history.merge((entry.history, past))
        count = value.adapter.write_count(value.device)
        entry.write_count = count if count is None else count + pending_writes
        entry.last_call = call

    def forget(self, tensor: Any, past: History = CLEAN) -> None:
        """For a tensor that something unchecked wrote: it is reseeded when it is next read."""
        key = values.storage_of(tensor)
        if key is not None and (past.culprit or key in self._entries):
            entry = self._entry(key, tensor)
            entry.mirror, entry.history = None, history.merge((entry.history, past)).reseeded()

    def touch(self, tensor: Any) -> bool:
        """For a write inside another op: what is found changed is reseeded. False if it has no shadow."""
        entry = self._entries.get(values.storage_of(tensor))
        if entry is not None:
            entry.touched = True
        return entry is not None and entry.mirror is not None

    def last_seen(self, value: Value) -> torch.Tensor | None:
        """A copy of what the tensor held when an op last saw it; parts that none saw are as they are now."""
        entry = self._entries.get(value.region.key) if value.region else None
        if (
            entry is None
            or entry.mirror is None
            or value.region is None
            or entry.mirror.dtype != value.host.dtype
        ):
            return None
        entry.mirror.changes(value.region, value.host)
        return entry.mirror.seen(value.region).clone()

    def export(self, tensor: Any) -> None:
        key = values.storage_of(tensor)
        if key is not None:
            self._entry(key, tensor).exported = True

    def history_of(self, tensor: Any) -> History:
        entry = self._entries.get(values.storage_of(tensor))
        return CLEAN if entry is None else entry.history

    def _is_explained(self, entry: _Entry, value: Value) -> bool:
        if entry.exported or entry.touched or entry.write_count is None or entry.handle is None:
            return True
        assert value.adapter is not None
        return value.adapter.write_count(value.device) not in (entry.write_count, None)

    def _entry(self, key: Hashable, tensor: Any) -> _Entry:
        entry = self._entries.get(key)
        if entry is None:
            adapter, entries = registry.adapter_for(tensor), self._entries
            assert adapter is not None
            entry = entries[key] = _Entry(adapter.on_free(tensor, lambda _: _drop(entries, key)))
        if entry.handle is None:
            self._unwatched.pop(key, None)
            self._unwatched[key] = None
            if len(self._unwatched) > _MOST_UNWATCHED:
                oldest = next(iter(self._unwatched))
                del self._unwatched[oldest], self._entries[oldest]
        return entry


def _drop(entries: dict[Hashable, _Entry], key: Hashable) -> None:
    entries.pop(key, None)
