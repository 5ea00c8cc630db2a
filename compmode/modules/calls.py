"""One call of a module, and which of its tensors stand for which of another's."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from compmode.core import tensors

Layout = Callable[[Tensor], Tensor]
NEAR = 0.25  # a relative distance; unrelated values are about 1.4 apart
_MOST_DIMS_PERMUTED = 5


@dataclass(eq=False)
class ModuleCall:
    path: str
    kind: str  # the name of its class
    parent: ModuleCall | None
    start: int  # this and `end` count the entries and exits of all calls
    end: int = 0
    inputs: dict[str, Tensor] = field(default_factory=dict)  # by label, on the host
    outputs: dict[str, Tensor] = field(default_factory=dict)
    size: int = 0  # of its weights and its children's
    digest: tuple[int, ...] = ()  # of their values, whatever their order

    def holds(self, other: ModuleCall) -> bool:
        return self.start < other.start < self.end

    @property
    def name(self) -> str:
        return self.path or self.kind

    @property
    def bare_path(self) -> str:
        """As it was before DDP, FSDP or a checkpoint wrapped anything."""
        return re.sub(r"^module\.|(?<![^.])_(fsdp|checkpoint)_wrapped_module\.", "", self.path)

    @property
    def is_idle(self) -> bool:
        """As dropout is in evaluation."""
        return {*map(id, self.outputs.values())} <= {*map(id, self.inputs.values())}


class Link(NamedTuple):
    ours: Tensor
    laid_out: Tensor  # as theirs is
    theirs: Tensor
    label: str  # of ours
    layout: Layout
    distance: float


def distance(ours: Tensor, theirs: Tensor) -> float:
    """The relative L2 error. Masks are all alike, and so are NaNs; integers are equal or unrelated."""
    if ours.is_meta or theirs.is_meta:
        return math.inf
    if not tensors.is_inexact(theirs.dtype):
        return float(not torch.equal(ours.long(), theirs.long()))
    a, b = (tensors.as_real(tensors.widened(x, torch.float64)) for x in (ours, theirs))
    if not (math.isfinite(a.sum() + b.sum()) and a.numel() and min(a.min(), b.min()) >= -tensors.MASK_LEVEL):
        same = (a == b) | (a.isnan() & b.isnan())
        if tensors.holds_masks(ours) and tensors.holds_masks(theirs):
            same |= torch.maximum(a, b) < -tensors.MASK_LEVEL
        a, b = a.masked_fill(same, 0), b.masked_fill(same, 0)
    error = tensors.norm(a - b)
    if not math.isfinite(error):
        return math.inf
    return error and error / (tensors.norm(b) or tensors.norm(a))


def layouts(ours: torch.Size, theirs: torch.Size) -> list[Layout]:
    """The ways to put one shape into another: as it lies, or with its axes in another order."""
    if ours.numel() != theirs.numel() or not ours.numel():
        return []
    have, want = ([size for size in shape if size != 1] for shape in (ours, theirs))

    def permuting(order: tuple[int, ...]) -> Layout:
        return lambda x: x.reshape(have).permute(order).reshape(theirs)

    if have == want or sorted(have) != sorted(want) or len(have) > _MOST_DIMS_PERMUTED:
        return [lambda x: x.reshape(theirs)]
    orders = itertools.permutations(range(len(have)))
    return [permuting(order) for order in orders if [have[dim] for dim in order] == want]


def links(
    ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor], by_label: bool, given: Layout | None = None
) -> list[Link]:
    """By label where that means the same to both, and else the nearest first. No tensor is in two."""
    options = []
    for (label, a), (other, b) in itertools.product(ours.items(), theirs.items()):
        if tensors.is_inexact(a.dtype) != tensors.is_inexact(b.dtype) or a.is_complex() != b.is_complex():
            continue
        ways = layouts(a.shape, b.shape)
        if given is not None and (changed := _tried(given, a)) is not None:
            ways = [_after(given, way) for way in layouts(changed.shape, b.shape)] + ways
        for way in ways:
            link = Link(a, laid_out := way(a), b, label, way, distance(laid_out, b))
            is_first = label == next(iter(ours)) and other == next(iter(theirs))
            options.append((not (by_label and label == other), min(link.distance, NEAR), not is_first, link))
    found: list[Link] = []
    for *_, link in sorted(options, key=lambda option: (*option[:3], option[3].distance)):
        if not any(link.ours is taken.ours or link.theirs is taken.theirs for taken in found):
            found.append(link)
    return found


def _after(first: Layout, second: Layout) -> Layout:
    return lambda x: second(first(x))


def _tried(layout: Layout, values: Tensor) -> Tensor | None:
    """A user's function is for some of a module's tensors, and may well refuse the others."""
    try:
        changed = layout(values)
    except (RuntimeError, IndexError, ValueError):
        return None
    return changed if isinstance(changed, Tensor) else None


def folded(rows: Iterable[str]) -> list[str]:
    """One for all that differ only in the numbers of their layers."""
    groups: dict[str, Counter[str]] = {}
    for row in rows:
        groups.setdefault(re.sub(r"(?<![^. ])\d+(?![^. ])", "*", row), Counter())[row] += 1
    return [next(iter(same)) if len(same) == 1 else f"{row} ({len(same)})" for row, same in groups.items()]
