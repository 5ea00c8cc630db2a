"""Pairs the module calls of two runs, the surest evidence first. Pairs nest alike in both runs."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from compmode.core import formats, tensors
from compmode.errors import ConfigError
from compmode.modules.calls import Layout, ModuleCall, layouts, links

Calls = Sequence[ModuleCall]  # in the order in which they began; the first holds the rest
Given = Mapping[str, tuple[str | None, Layout | None]]

_SAMPLED = 512
_CLOSE = 2.0  # times the root of a ULP


@dataclass(eq=False)
class Pair:
    ours: ModuleCall
    theirs: ModuleCall
    is_certain: bool = False  # it is the outermost, or the user gave it
    layout: Layout | None = None
    outer: Pair | None = None
    inner: list[Pair] = field(default_factory=list)  # the nearest

    def dissolve(self) -> None:
        assert self.outer is not None
        self.outer.inner.remove(self)
        self.outer.inner += self.inner
        for pair in self.inner:
            pair.outer = self.outer

    def innermost_first(self) -> Iterator[Pair]:
        for pair in sorted(self.inner, key=lambda pair: pair.ours.start):
            yield from pair.innermost_first()
        yield self


def paired(ours: Calls, theirs: Calls, given: Given | None = None) -> Pair:
    """The outermost pair."""
    pairing = _Pairing(ours, theirs)
    for pattern, (target, layout) in (given or {}).items():
        pairing.by_user(pattern, target, layout)
    pairing.alike_in(lambda call, _: call.bare_path, with_idle=True)
    pairing.alike_in(
        lambda call, _: (call.size, call.digest) if call.size and call.digest else None, once=True
    )
    pairing.by_values()
    for _ in range(2):  # what surrounds the same pairs; then what is left between them
        pairing.alike_in(lambda _, place: place if place[1] else None, needs_shapes=True)
        pairing.alike_in(
            lambda call, place: call.size and call.digest and (place, call.digest), needs_shapes=True
        )
        pairing.alike_in(lambda call, place: call.size and (place, call.size), needs_shapes=True)
    return pairing.root


Place = tuple[Pair, frozenset[Pair]]  # the pair around a call, and the nearest pairs inside it


class _Pairing:
    def __init__(self, ours: Calls, theirs: Calls) -> None:
        self.root = Pair(ours[0], theirs[0], is_certain=True)
        self._all = ours, theirs
        self._of = {ours[0]: self.root, theirs[0]: self.root}

    def _free(self, side: int, with_idle: bool = False) -> list[ModuleCall]:
        return [call for call in self._all[side] if call not in self._of and (with_idle or not call.is_idle)]

    def _place(self, call: ModuleCall, side: int) -> Place:
        above = call.parent
        while above not in self._of:
            assert above is not None
            above = above.parent
        outer = self._of[above]
        return outer, frozenset(pair for pair in outer.inner if call.holds((pair.ours, pair.theirs)[side]))

    def _add(self, ours: ModuleCall, theirs: ModuleCall) -> Pair | None:
        if ours in self._of or theirs in self._of:
            return None
        outer, inner = place = self._place(ours, 0)
        if place != self._place(theirs, 1):
            return None
        pair = self._of[ours] = self._of[theirs] = Pair(ours, theirs, outer=outer, inner=list(inner))
        outer.inner = [*(other for other in outer.inner if other not in inner), pair]
        for other in inner:
            other.outer = pair
        return pair

    def by_user(self, pattern: str, target: str | None, layout: Layout | None) -> None:
        target = pattern if target is None else target
        for one, other in ((pattern, target), (target, pattern)):  # either may be the candidate's
            ours, theirs = (
                _by_stars(glob, calls) for glob, calls in zip((one, other), self._all, strict=True)
            )
            both = [each for stars in ours for each in zip(ours[stars], theirs.get(stars, ()), strict=False)]
            for mine, yours in both:
                pair = self._add(mine, yours) or self._of.get(mine)
                if pair is None or pair.theirs is not yours:
                    raise ConfigError(f"pairs: {mine.name} = {yours.name} does not fit with the other pairs")
                pair.is_certain, pair.layout = True, layout
            if both:
                return
        raise ConfigError(f"pairs: no modules that ran match {pattern!r} and {target!r}")

    def alike_in(
        self,
        key: Callable[[ModuleCall, Place], Hashable],
        once: bool = False,
        needs_shapes: bool = False,
        with_idle: bool = False,
    ) -> None:
        """Calls with the same key, in order. With `once`, only if no other module has that key."""
        groups: defaultdict[Hashable, tuple[list[ModuleCall], list[ModuleCall]]] = defaultdict(
            lambda: ([], [])
        )
        for side in (0, 1):
            for call in self._free(side, with_idle):
                if found := key(call, self._place(call, side)):
                    groups[found][side].append(call)
        for ours, theirs in groups.values():
            if once and any(map(_are_several, (ours, theirs))):
                continue
            for mine in ours:
                for yours in theirs:
                    if mine.is_idle and yours.is_idle:
                        theirs.remove(yours)
                        break
                    if (_shapes_fit(mine, yours) or not (needs_shapes or once)) and self._add(mine, yours):
                        theirs.remove(yours)
                        break

    def by_values(self) -> None:
        """Calls that are given, and give, what rounding and a little drift could make of the other's."""
        near = []
        ours, theirs = (_by_output_shape(self._free(side)) for side in (0, 1))
        for shape, mine in ours.items():
            for other, yours in theirs.items():
                for layout in layouts(shape, other):
                    a, b = _samples(map(layout, map(_first, mine))), _samples(map(_first, yours))
                    apart = torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist") / b.norm(dim=1)
                    for row, column in (apart < _close(mine[0], yours[0])).nonzero().tolist():
                        near.append((float(apart[row, column]), mine[row], yours[column]))
        for _, one, another in sorted(near, key=lambda each: (each[0], each[1].start, each[2].start)):
            if one not in self._of and another not in self._of:
                given = links(one.inputs, another.inputs, by_label=False)
                if given and given[0].distance < _close(one, another):
                    self._add(one, another)


def _by_stars(glob: str, calls: Calls) -> dict[tuple[str, ...], list[ModuleCall]]:
    pattern = re.compile("([^.]*)".join(map(re.escape, glob.split("*"))))
    found = defaultdict(list)
    for call in calls:
        if match := pattern.fullmatch(call.path):
            found[match.groups()].append(call)
    return found


def _are_several(calls: Calls) -> bool:
    """Modules, that is, and not counting one that only wraps another."""
    return len({call.path for call in calls if not any(other.holds(call) for other in calls)}) > 1


def _first(call: ModuleCall) -> torch.Tensor:
    return next(iter(call.outputs.values()))


def _shapes_fit(ours: ModuleCall, theirs: ModuleCall) -> bool:
    def sizes(named: Mapping[str, torch.Tensor]) -> set[int]:
        return {values.numel() for values in named.values()}

    return bool(sizes(ours.outputs) & sizes(theirs.outputs) and sizes(ours.inputs) & sizes(theirs.inputs))


def _by_output_shape(calls: Calls) -> dict[torch.Size, list[ModuleCall]]:
    found = defaultdict(list)
    for call in calls:
        if _first(call).is_floating_point() and not _first(call).is_meta:
            found[_first(call).shape].append(call)
    return found


def _samples(values: Iterable[torch.Tensor]) -> torch.Tensor:
    flat = (x.reshape(-1) for x in values)
    return torch.stack([tensors.widened(x[:: len(x) // _SAMPLED | 1], torch.float64) for x in flat])


def _close(*calls: ModuleCall) -> float:
    coarsest = max(formats.of_dtype(_first(call).dtype).eps for call in calls)
    return _CLOSE * math.sqrt(max(coarsest, formats.FLOAT32.eps))
