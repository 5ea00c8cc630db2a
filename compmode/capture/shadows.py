"""The global golden of every live storage, and the notice of changes that no op explains."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from compmode.adapters import registry
from compmode.adapters.torch_tensors import unseen_kernels_loaded
from compmode.capture import values
from compmode.capture.mirror import Mirror
from compmode.capture.values import Operand, Value
from compmode.checks import captured
from compmode.checks.captured import CLEAN, History, Region
from compmode.compat import dispatch, lazy, storage
from compmode.core import memory, tensors

_MOST_UNWATCHED = 256
_WORTH_KEEPING = 1 << 14  # elements; fewer are widened again sooner than they are looked up


class Unread(NamedTuple):
    """A weight whose mirror has stood for it since it was last read whole, and the latest such call."""

    weight: Callable[[], torch.Tensor | None]
    op: str
    module: str


@dataclass(slots=True)
class Entry:
    handle: object | None
    mirror: Mirror | None = None
    history: History = CLEAN
    exported: bool = False  # something that compmode cannot see may write it
    touched: bool = False  # an op wrote somewhere in it, and it has not been read whole since
    write_count: int | None = None
    last_call: str = ""
    last_use: int = 0  # the tick of that call
    given_up: bool = False  # its mirror went to make room
    reads: int = 0  # since an op last wrote it
    unread: Unread | None = None


# An argument's place and tensor, its storage's entry and mirror, its region, and the values last seen there
Held = tuple[int, torch.Tensor, Entry, Mirror, Region, torch.Tensor]


@dataclass(frozen=True)
class Corruption:
    value: Value
    expected: torch.Tensor
    last_call: str
    certain: bool  # false if an extension's kernel could have written it without being seen
    is_late: bool  # it is a weight, and calls have taken it with no look at what they left

    def story(self, until: str) -> str:
        said = f"it changed between {self.last_call} and {until}"
        if self.is_late:
            return f"{said}. A weight is not read for every call, so any op that took it may have written it"
        return f"{said}, and no op wrote it"


class Shadows:
    def __init__(
        self, count_reseed: Callable[[str], None], remark: Callable[[str, str], None], size: int | None
    ) -> None:
        self._entries: dict[Hashable, Entry] = {}
        self._unwatched: dict[Hashable, None] = {}  # oldest first
        self._widened_once: list[Mirror] = []
        self.count_reseed, self._remark = count_reseed, remark
        size = default_budget() if size is None else size
        self.budget = Budget(size, lambda: list(self._entries.values()), self._note_loss)
        self.tick = 0  # the number of the call in hand

    def _note_loss(self, had_shadow: bool) -> None:
        if had_shadow:
            self.count_reseed(OVER_BUDGET)
        self._remark(
            "memory",
            f"memory_budget ({self.budget.size:,} bytes) was reached: some tensors' copies were "
            "given up, and a change in those between two ops would not be seen",
        )

    def __len__(self) -> int:
        return len(self._entries)

    def find(self, key: Hashable) -> Entry | None:
        return self._entries.get(key)

    def entries(self) -> list[tuple[Hashable, Entry]]:
        return list(self._entries.items())

    def clear(self) -> None:
        """Forgets the values, but not which storages were exported."""
        for entry in list(self._entries.values()):
            entry.mirror, entry.history = None, entry.history.reseeded()

    def release(self) -> None:
        self._entries.clear()
        self._unwatched.clear()
        self._widened_once.clear()

    def attach(self, operand: Operand, call: str) -> Corruption | None:
        """Gives an operand its shadow, its history, and host values that the op cannot change."""
        value, region = operand.value, operand.value.region
        if region is None or not operand.read:
            value.host = value.host.clone()
            return None
        entry = self._entry(region.key, value.device)
        entry.last_use = self.tick
        mirror, corruption = entry.mirror, None
        if mirror is None or mirror.dtype != value.host.dtype:
            entry.unread = None
            if not entry.given_up:
                self.count_reseed("written by something unchecked" if entry.last_call else "with no shadow")
            self.budget.spend(value.host.nbytes, self.tick)
            mirror = entry.mirror = Mirror(region, value.host, None)
            self.budget.spend(mirror.nbytes - value.host.nbytes, self.tick)
            entry.history, entry.given_up, entry.reads = entry.history.reseeded(), False, 0
        elif not (value.is_recalled or mirror.holds(region, value.host)):
            corruption = self._take_in(entry, mirror, value, call)
        if not value.is_recalled:
            assert value.adapter is not None
            if mirror.is_covered_by(region) or not entry.last_call:
                entry.write_count = value.adapter.write_count(value.device)
                entry.touched, entry.unread = False, None
            entry.last_call = call
        value.host = mirror.seen(region)
        operand.shadow, operand.history = mirror.golden(region), entry.history
        entry.reads += 1
        operand.entry = entry
        return corruption

    def _take_in(self, entry: Entry, mirror: Mirror, value: Value, call: str) -> Corruption | None:
        """For a view that has parts not seen before, or that has changed."""
        region, before, corruption = value.region, mirror.nbytes, None
        assert region is not None
        changed = mirror.changes(region, value.host)
        if changed is not None:
            if not self._is_explained(entry, value):
                expected = mirror.seen(region).clone()
                certain, is_late = not unseen_kernels_loaded(), entry.unread is not None
                corruption = Corruption(value, expected, entry.last_call, certain, is_late)
            self.count_reseed("written by something unchecked")
            if bool(changed.all()) and mirror.is_covered_by(region):
                mirror.write(region, value.host, None)
                entry.history = entry.history.reseeded()
            else:
                mirror.reseed(region, value.host, changed)
            if corruption is not None and corruption.certain:
                entry.history = captured.merged((entry.history, History(culprit=call)))
            entry.touched = True  # the same write may have reached parts that are read later
        self.budget.spend(mirror.nbytes - before, self.tick)
        return corruption

    def hold(self, args: Sequence[Any], places: Sequence[int], recalled: Container[int]) -> list[Held] | None:
        """In place of `attach`, for the torch tensors at those places, if each is as it was last seen."""
        try:
            held = self._hold(args, places)
            return held if held is not None and self.are_unchanged(held, recalled) else None
        except Exception as error:  # `attach` meets it again, and says what it means
            dispatch.recover(error)
            return None

    def _hold(self, args: Sequence[Any], places: Sequence[int]) -> list[Held] | None:
        held = []
        for place in places:
            tensor = args[place]
            if not tensor.is_cpu and lazy.is_opaque(tensor):
                return None
            memory = storage.of(tensor)
            key = values.TORCH_ID, storage.identity(memory)
            entry = self._entries.get(key)
            if entry is None or (mirror := entry.mirror) is None or entry.touched or not memory.nbytes():
                return None
            form: tuple[Any, ...] = key, tensor.shape, tensor.stride(), tensor.storage_offset()
            region = mirror.layout if mirror.layout is not None and mirror.layout == form else Region(*form)
            seen = mirror.known_view(region)
            if seen is None or tensor.is_conj() or tensor.is_neg():
                return None
            held.append((place, tensor, entry, mirror, region, seen))
        return held

    def are_unchanged(self, held: Sequence[Held], recalled: Container[int]) -> bool:
        """Weights whose ids are among the `recalled` are not read."""
        for _, tensor, _, _, _, seen in held:
            same_form = tensor.is_cpu and tensor.dtype is seen.dtype and tensor.shape == seen.shape
            if (
                not (
                    same_form
                    and tensor.is_contiguous()
                    and seen.is_contiguous()
                    and tensors.same_bytes(tensor, seen)
                )
                and id(tensor) not in recalled
            ):
                with dispatch.on_host():
                    if not tensors.same_bits(values.TORCH.to_host(tensor), seen):
                        return False
        return True

    def let_go(self, held: Sequence[Held], recalled: Container[int], call: str) -> None:
        for _, tensor, entry, mirror, region, _ in held:
            entry.reads += 1
            if id(tensor) not in recalled:
                entry.last_call, entry.last_use = call, self.tick
                if region is mirror.layout or mirror.is_covered_by(region):
                    entry.write_count, entry.unread = values.TORCH.write_count(tensor), None

    def widened(
        self, seen: torch.Tensor, entry: Entry | None, region: Region | None, width: torch.dtype
    ) -> torch.Tensor:
        """A view's device values at that width. From its second reading, they are kept until it changes."""
        dtype = tensors.widened_dtype(seen.dtype, width)
        if dtype == seen.dtype:
            return seen
        mirror = (
            None if entry is None or (entry.reads < 2 and seen.numel() < _WORTH_KEEPING) else entry.mirror
        )
        if entry is None or mirror is None or region is None or not mirror.owns(seen):
            return seen.to(dtype=dtype)
        wide = mirror.widened(region, dtype)
        if wide is None and mirror.is_covered_by(region):
            self.budget.spend(seen.numel() * dtype.itemsize, self.tick)
            mirror.keep_widened(dtype)
            wide = mirror.widened(region, dtype)
            if entry.reads < 2:  # for the other level of this call only
                self._widened_once.append(mirror)
        return seen.to(dtype=dtype) if wide is None else wide

    def end_call(self) -> None:
        """The call's own tensors were let past the budget while it needed them."""
        while self._widened_once:
            self._widened_once.pop().drop_widened()
        self.budget.spend(0, self.tick + 1)

    def store(
        self, value: Value, golden: torch.Tensor | None, past: History, call: str, pending_writes: int
    ) -> None:
        """Records an output. `pending_writes` are those that its write count does not show yet."""
        region = value.region
        if region is None or value.adapter is None:
            self.forget(value.device, past)
            return
        entry = self._entry(region.key, value.device)
        mirror = entry.mirror
        if mirror is None or mirror.dtype != value.host.dtype:
            before, mirror = 0, Mirror(region, value.host, golden)
        else:
            before = mirror.nbytes
            mirror.write(region, value.host, golden)
        entry.last_use, entry.given_up = self.tick, False
        self.budget.spend(mirror.nbytes - before, self.tick)
        entry.mirror, entry.reads = mirror, 0
        if mirror.is_covered_by(region):
            entry.history, entry.touched, entry.unread = past, False, None
        else:
            entry.history = captured.merged((entry.history, past))
        count = value.adapter.write_count(value.device)
        entry.write_count = count if count is None else count + pending_writes
        entry.last_call = call

    def forget(self, tensor: Any, past: History = CLEAN) -> None:
        """For a tensor that something unchecked wrote: it is reseeded when it is next read."""
        key = values.storage_of(tensor)
        if key is not None and (past.culprit or key in self._entries):
            entry = self._entry(key, tensor)
            entry.mirror, entry.history = None, captured.merged((entry.history, past)).reseeded()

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

    def has_seen(self, tensor: Any) -> bool:
        entry = self._entries.get(values.storage_of(tensor))
        return entry is not None and bool(entry.last_call)

    def is_exported(self, tensor: Any) -> bool:
        entry = self._entries.get(values.storage_of(tensor))
        return entry is not None and entry.exported

    def history_of(self, tensor: Any) -> History:
        entry = self._entries.get(values.storage_of(tensor))
        return CLEAN if entry is None else entry.history

    def _is_explained(self, entry: Entry, value: Value) -> bool:
        if entry.exported or entry.touched or entry.write_count is None or entry.handle is None:
            return True
        assert value.adapter is not None
        return value.adapter.write_count(value.device) not in (entry.write_count, None)

    def _entry(self, key: Hashable, tensor: Any) -> Entry:
        entry = self._entries.get(key)
        if entry is None:
            adapter, entries = registry.adapter_for(tensor), self._entries
            assert adapter is not None
            drop: Any = functools.partial(entries.pop, key)  # a Python callback would swallow an interrupt
            # Another thread may export it at the same time.
            entry = entries.setdefault(key, Entry(adapter.on_free(tensor, drop)))
        if entry.handle is None:
            self._unwatched.pop(key, None)
            self._unwatched[key] = None
            if len(self._unwatched) > _MOST_UNWATCHED:
                oldest = next(iter(self._unwatched))
                del self._unwatched[oldest], self._entries[oldest]
        return entry


_SHARE_OF_HOST = 4
# Room is made before the budget is quite used up, and more than is needed, so that recounts are rare.
_FULL = 15 / 16
_ROOMY = 7 / 8
_LARGEST_REUSE = 32 << 20

OVER_BUDGET = "to stay within memory_budget"


@functools.cache
def default_budget() -> int:
    """A quarter of the host's or the container's memory, shared between the ranks that run there."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return memory.total() // _SHARE_OF_HOST // max(1, int(ranks) if ranks.isdecimal() else 1)


class Budget:
    def __init__(
        self, size: int, entries: Callable[[], Iterable[Entry]], on_loss: Callable[[bool], None]
    ) -> None:
        """`on_loss` hears of each mirror that is given up, and whether it held a shadow."""
        self.size = size
        self._entries = entries
        self._on_loss = on_loss
        self._at_most = 0  # what was counted last, and all that came since; what was freed is not taken off

    def used(self) -> int:
        return sum(mirror.nbytes for entry in self._entries() if (mirror := entry.mirror) is not None)

    def spend(self, nbytes: int, in_use_since: int) -> None:
        """Makes room for bytes that are about to be taken. Entries used since that tick stay."""
        self._at_most += nbytes
        if self._at_most > self.size * _FULL:
            self._at_most = self._make_room(nbytes, in_use_since) + nbytes
            if nbytes > _LARGEST_REUSE:
                storage.return_freed_memory()

    def _make_room(self, nbytes: int, in_use_since: int) -> int:
        used = self.used()
        if used + nbytes <= self.size * _FULL:
            return used
        wanted = self.size * _ROOMY - nbytes
        idle = sorted((e for e in self._entries() if e.last_use < in_use_since), key=lambda e: e.last_use)
        mirrors = [(entry, mirror) for entry in idle if (mirror := entry.mirror) is not None]
        # Weights are read in a cycle, so the one just used is the one that is needed last.
        for _, mirror in reversed(mirrors):
            if used > wanted:
                used -= mirror.nbytes
                mirror.drop_widened()
                used += mirror.nbytes
        for entry, mirror in reversed(mirrors):
            if used > wanted and not mirror.has_golden:
                used -= self._give_up(entry)
        # An op whose own tensors pass the budget gains nothing from the loss of every shadow.
        shadows = [entry for entry, mirror in mirrors if mirror.has_golden]
        held = sum(mirror.nbytes for _, mirror in mirrors if mirror.has_golden)
        if used - held + nbytes > self.size:
            wanted = self.size * _ROOMY + used - held
        for entry in shadows:
            if used > wanted:
                used -= self._give_up(entry)
        return used

    def _give_up(self, entry: Entry) -> int:
        mirror = entry.mirror
        if mirror is None:
            return 0
        entry.mirror, entry.history, entry.given_up = None, entry.history.reseeded(), True
        self._on_loss(mirror.has_golden)
        return mirror.nbytes
