"""Where the wrong values are."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from compmode.diagnosis.evidence import Cause, Evidence
from compmode.records import HeatMap

_TILES = (32, 128, 64, 16, 8)
_MOSTLY = 0.5
_MOST_SPANS = 4
_MOST_ISOLATED = 3
_SMALL_BLOCK = 0.05
_HEAT_CELLS = 64


@dataclass(frozen=True)
class Region:
    mask: torch.Tensor
    text: str
    tile: str  # how it lines up with tiles, if it does
    is_block: bool  # one run along each axis


def _axis_name(axis: int, rank: int) -> str:
    if rank == 1:
        return "elements"
    if axis >= rank - 2:
        return ("rows", "columns")[axis - rank + 2]
    return "batch entries" if axis == 0 else "channels" if axis == 1 else f"indices of dimension {axis}"


def _spans(wrong: torch.Tensor) -> list[tuple[int, int]]:
    edges = (
        torch.diff(wrong.int(), prepend=torch.zeros(1), append=torch.zeros(1)).nonzero().flatten().tolist()
    )
    return list(zip(edges[::2], edges[1::2], strict=True))


def _tile_note(spans: list[tuple[int, int]], length: int) -> str:
    if len(spans) != 1 or spans[0][1] - spans[0][0] == length:
        return ""
    start, stop = spans[0]
    for tile in _TILES:
        if start and start % tile == 0 and stop == length and stop - start < tile:
            return f"the last, partial {tile}-wide tile"
    tile = next((tile for tile in _TILES if start % tile == 0 and (stop % tile == 0 or stop == length)), 0)
    return f"whole {tile}-wide tiles" if tile and stop - start >= tile else ""


def region(evidence: Evidence) -> Region | None:
    """The rows, columns, channels or batch entries that hold every wrong value, if most of theirs are."""
    bad = evidence.bad
    if evidence.finding.test != "worst" or bad.dim() == 0 or evidence.pair.actual.is_complex():
        return None
    # An element that should be about zero looks right when it is unwritten, and says nothing either way.
    telling = bad | (evidence.difference.golden.abs() > evidence.allowance)
    found = _product(bad, telling)
    if found is None or not found.is_block:
        flat = _product(bad.flatten(), telling.flatten())
        if flat is not None and flat.is_block and flat.tile:
            return Region(flat.mask.reshape(bad.shape), f"in memory order, {flat.text}", flat.tile, True)
    return found


def _product(bad: torch.Tensor, telling: torch.Tensor) -> Region | None:
    mask, parts, tile, is_block = torch.ones_like(bad), [], "", True
    for axis, length in enumerate(bad.shape):
        wrong = bad.movedim(axis, 0).reshape(length, -1).any(1)
        spans = _spans(wrong)
        if not spans:
            return None
        hull = (spans[0][0], spans[-1][1])
        if int(wrong.sum()) >= 0.8 * (
            hull[1] - hull[0]
        ):  # gaps that small are values which happen to be right
            spans, wrong = [hull], (torch.arange(length) >= hull[0]) & (torch.arange(length) < hull[1])
        right = (telling & mask).movedim(axis, 0)[~wrong]
        # A few right values at the edge of a mostly wrong tensor may be chance.
        if int(right.sum()) < (1 if bool(bad[telling].float().mean() < _MOSTLY) else 8):
            continue
        shown = ", ".join(str(a) if b == a + 1 else f"{a}-{b - 1}" for a, b in spans[:_MOST_SPANS])
        more = f", ... ({int(wrong.sum()):,} of {length:,})" if len(spans) > _MOST_SPANS else ""
        parts.append(f"{_axis_name(axis, bad.dim())} {shown}{more}")
        tile, is_block = _tile_note(spans, length) or tile, is_block and len(spans) == 1
        mask = mask & wrong.reshape([-1 if dim == axis else 1 for dim in range(bad.dim())])
    if not parts or float(bad[mask & telling].float().mean()) < _MOSTLY:
        return None
    return Region(mask, " and ".join(parts), tile, is_block)


def location(evidence: Evidence, found: Region | None) -> Cause | None:
    count, total = int(evidence.bad.sum()), evidence.bad.numel()
    if evidence.finding.test == "worst" and 0 < count <= _MOST_ISOLATED and total >= 100 * count:
        where = ", ".join(str(index) for index in evidence.bad.nonzero().tolist())
        return Cause("isolated", f"the only wrong {'value is' if count == 1 else 'values are'} at {where}")
    if found is None:
        return None
    small = found.is_block and int(found.mask.sum()) <= _SMALL_BLOCK * total
    name = "tile" if found.tile else "isolated" if small else "region"
    return Cause(name, f"only {found.text} are wrong" + (f": {found.tile}" if found.tile else ""))


def unwritten(evidence: Evidence, found: Region | None) -> Iterator[Cause]:
    actual, before = evidence.actual, evidence.pair.before
    whole = (
        evidence.finding.test == "worst"
        and actual.numel() >= 4
        and float(evidence.bad.float().mean()) > _MOSTLY
    )
    if found is None and not whole:
        return
    inside = torch.ones_like(evidence.bad) if found is None else found.mask
    subject = "the values" if found is None else found.text
    what = (found.tile if found else "") or ("that part" if found else "the output")
    verb = "were" if what.endswith("tiles") else "was"
    if before is not None and before.shape == actual.shape and bool((before == actual)[inside].all()):
        yield Cause("unwritten", f"{subject} are as they were before the call: {what} {verb} not written")
    for entry in evidence.inputs if found and int(inside.sum()) > 1 else ():
        if (
            entry.values.shape == actual.shape
            and bool((entry.values == actual)[inside].all())
            and actual[inside].any()
        ):
            yield Cause("unwritten", f"{subject} are those of {entry.label}: they were copied, not computed")
    if not bool(actual[inside].any()) and (found is None or found.is_block) and int(inside.sum()) > 1:
        yield Cause("unwritten", f"{subject} are all zero: {what} {verb} not written")


def conditions(evidence: Evidence) -> Iterator[Cause]:
    """Values of an input that set the wrong elements apart from the right ones."""
    for entry in evidence.inputs:
        values, bad = entry.values, evidence.bad
        if values.shape == bad.shape[:-1] and values.dim():
            bad = bad.any(-1)
        if values.shape != bad.shape or values.is_complex() or values.dtype == torch.bool:
            continue
        wrong, right = values[bad], values[~bad]
        if min(len(wrong), len(right)) < 3 or len(values.flatten()) < 16:
            continue
        if bool((wrong == wrong[0]).all()):
            yield Cause("edge value", f"it is wrong only where {entry.label} is exactly {wrong[0].item():g}")
        elif wrong.min() > right.max():
            kind = "large values" if values.is_floating_point() else "index limit"
            yield Cause(kind, f"it is wrong exactly where {entry.label} is above {right.max().item():g}")
        elif wrong.max() < right.min():
            yield Cause(
                "large values", f"it is wrong exactly where {entry.label} is below {right.min().item():g}"
            )


def heat_map(evidence: Evidence) -> HeatMap | None:
    difference = evidence.difference
    if not difference.error.numel():
        return None
    size = difference.error.abs().double() / (float(difference.golden.double().square().mean().sqrt()) or 1.0)
    if difference.misplaced is not None:
        size = size.masked_fill(difference.misplaced, math.inf)
    size = torch.atleast_1d(size.amax(-1) if evidence.pair.actual.is_complex() else size)
    grid = size.reshape(1, -1, size.shape[-1])
    rows, columns = grid.shape[1:]
    cells = torch.nn.functional.adaptive_max_pool2d(grid, (min(rows, _HEAT_CELLS), min(columns, _HEAT_CELLS)))
    return HeatMap(rows, columns, tuple(map(tuple, cells[0].tolist())))
