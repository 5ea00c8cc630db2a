"""Reads the recordings of an invocation as module calls, with each tensor put together from its ranks."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compmode.core import formats, tensors
from compmode.modules import calls
from compmode.modules.calls import Layout, ModuleCall
from compmode.reports import recordings
from compmode.reports.findings import Findings, Origin
from compmode.reports.store import schema
from compmode.reports.store.connection import ReportError


class Piece(NamedTuple):
    """What one rank saw."""

    facts: Mapping[str, Any]
    values: Tensor | None  # None if they were past the budget


@dataclass(eq=False)
class Seen:
    tick: int
    pieces: list[Piece | None] = field(default_factory=list)  # None if it could not be read

    @property
    def format(self) -> formats.Format:
        return (
            formats.of_dtype(getattr(torch, self.pieces[0].facts["dtype"]))
            if self.pieces[0]
            else formats.EXACT
        )

    @property
    def like(self) -> Tensor:
        """The first rank's whole tensor; without its values, if they are lacking."""
        if wholes := self.wholes():
            return wholes[0]
        facts: Any = self.pieces[0].facts if self.pieces[0] else {"shape": [0], "dtype": "float64"}
        return torch.empty(
            facts.get("whole", facts["shape"]), dtype=getattr(torch, facts["dtype"]), device="meta"
        )

    def wholes(self) -> list[Tensor]:
        """One for each rank or replica, with a DTensor's shards joined and its partial sums added."""
        pieces = [piece for piece in self.pieces if piece and piece.values is not None]
        if len(pieces) < len(self.pieces):
            return []
        facts = pieces[0].facts
        if "placements" not in facts:
            return [piece.values for piece in pieces if piece.values is not None]
        grid: dict[Any, Any] = {(*x.facts["coordinate"], str(x.facts["mesh"])): x.values for x in pieces}
        for dim, placement in reversed(list(enumerate(facts["placements"]))):
            if placement == "Replicate()":
                continue
            lines = defaultdict(list)
            for key in sorted(grid):
                lines[(*key[:dim], 0, *key[dim + 1 :])].append(grid[key])
            if any(len(line) != torch.tensor(facts["mesh"]).shape[dim] for line in lines.values()):
                return []
            if shard := re.fullmatch(r"Shard\(dim=(\d+)\)", placement):
                grid = {key: torch.cat(line, int(shard[1])) for key, line in lines.items()}
            elif partial := re.fullmatch(r"Partial\((sum|avg)\)", placement):
                grid = {
                    key: sum(line) / (len(line) if partial[1] == "avg" else 1) for key, line in lines.items()
                }
            else:
                return []
        return list(grid.values())


@dataclass(eq=False)
class Recorded(ModuleCall):
    step: int = 0
    seen: dict[str, Seen] = field(default_factory=dict)  # its inputs, outputs and own weights, by label
    gradients: dict[tuple[str, int], Seen] = field(default_factory=dict)  # by label, and by backward pass

    @property
    def is_idle(self) -> bool:
        """Equal values are one tensor here, and a gate that starts at zero has a gradient all the same."""
        return super().is_idle and not (self.size and self.outputs)


class Recording(NamedTuple):
    calls: list[Recorded]
    gaps: list[str]  # why it is not all that the run did


def load(found: Findings) -> Recording:
    merged: dict[tuple[str, int], Recorded] = {}
    by_rank: defaultdict[int | None, list[Any]] = defaultdict(list)
    for run in found.runs:
        origin = found.origins.get(run.id, Origin(found.path, run.id, 0))
        if files := list(recordings.read(schema.values_folder(origin.path.parent, origin.run))):
            by_rank[run.rank].append((run, files))
    if not by_rank:
        raise ReportError(f"{found.path.parent} holds no recording in its {found.scope}: run with --record")
    gaps = [
        f"{run.name} did not finish its recording"
        for runs in by_rank.values()
        for run, files in runs
        if run.is_unfinished or not files[-1][2]
    ]
    ranks = max(run.world_size or 1 for run in found.runs)
    gaps += [f"only {len(by_rank)} of its {ranks} ranks were recorded"] * (len(by_rank) < ranks)
    try:
        for number, runs in enumerate(by_rank.values()):
            if strays := _merge(merged, [files for _, files in runs], is_first=not number):
                gaps.append(f"{strays} ran on a later rank and not on the first")
        whole = [call for call in merged.values() if call.end]
        for call in whole:
            likes = {label: seen.like for label, seen in call.seen.items()}
            call.inputs, call.outputs = (
                {k: x for k, x in likes.items() if k.partition("[")[0] == root}
                for root in ("input", "output")
            )
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        raise ReportError(f"the recording in {found.path.parent} is damaged ({error!r})") from None
    return Recording(
        whole, gaps + ["a module raised an error, and so has no output"] * (len(whole) < len(merged))
    )


def _merge(merged: dict[tuple[str, int], Recorded], runs: Sequence[Any], is_first: bool) -> str:
    """Adds one rank. Returns the path of a module that only it called, if any."""
    turns, passes, tick, stray = Counter[str](), Counter[Any](), 0, ""
    for files in runs:
        values = {name: x for _, saved, _ in files for name, x in saved.items()}
        numbered: dict[int | None, Recorded] = {}

        def add(table: dict[Any, Seen], label: Any, facts: Any, tick: int) -> None:
            seen = table.setdefault(label, Seen(tick)) if is_first else table.get(label)
            if seen is not None:
                seen.pieces.append(facts and Piece(facts, values.get(facts["hash"])))  # noqa: B023

        for event in (event for events, _, _ in files for event in events):
            tick += 1
            if "enter" in event:
                key = event["path"], turns[event["path"]]
                turns[event["path"]] += 1
                if is_first:
                    parent = numbered.get(event["parent"])
                    merged[key] = Recorded(
                        event["path"], event["kind"], parent, tick, size=event["size"], step=event["step"]
                    )
                if key not in merged:
                    stray = stray or event["path"] or event["kind"]
                    continue
                numbered[event["enter"]] = merged[key]
            call = numbered.get(event.get("enter", event.get("leave", event.get("gradient"))))
            if call is None:
                continue
            for part in ("inputs", "weights", "outputs"):
                for label, facts in event.get(part, {}).items():
                    add(call.seen, label, facts, call.start if part == "weights" else tick)
            if "leave" in event and is_first:
                call.end = tick
            if "gradient" in event:
                add(call.gradients, (event["label"], passes[call, event["label"]]), event["tensor"], tick)
                passes[call, event["label"]] += 1
    return stray


class Gap(NamedTuple):
    """How two tensors differ."""

    distance: float  # relative L2
    norm: float  # of the second
    format: formats.Format  # the coarser
    same_bits: bool = False
    adds_up: bool = False  # one side's ranks hold parts of a sum, which is the other side
    is_split: bool = False  # one side's ranks hold slices
    unequal: tuple[int, int] | None = None  # of integers whose values are known: how many, and of how many


def gap(ours: Seen, theirs: Seen, layout: Layout | None = None, averaged: bool = False) -> Gap | None:
    """None if they cannot be compared. `averaged` is for a gradient where the ranks split the batch."""
    a, b = ours.wholes(), theirs.wholes()
    if not (a and b):
        return _by_statistics(ours, theirs) if bool(ours.format.bits) == bool(theirs.format.bits) else None
    a, b = [_as_mask(x, b[0]) for x in a], [_as_mask(x, a[0]) for x in b]
    a = a if layout is None or a[0].shape != ours.like.shape else list(map(layout, a))
    is_split = a[0].shape != b[0].shape
    if averaged and len(a) != len(b):
        a, b = ([x / len(side) for x in side] for side in (a, b))
        a, b = (a, b) if is_split else ([sum(a[1:], a[0])], [sum(b[1:], b[0])])
    if is_split:
        dims = [
            dim for dim, sizes in enumerate(zip(a[0].shape, b[0].shape, strict=False)) if len(set(sizes)) > 1
        ]
        if len(dims) != 1 or a[0].dim() != b[0].dim():
            return None
        a, b = [torch.cat(a, dims[0])], [torch.cat(b, dims[0])]
        if a[0].shape != b[0].shape:
            return None
    both = (
        list(zip(a, b, strict=True)) if len(a) == len(b) else [(x, b[0]) for x in a] + [(a[0], y) for y in b]
    )
    distance = max(calls.distance(x, y) for x, y in both)
    adds_up = len(a) != len(b) and calls.distance(sum(a[1:], a[0]), sum(b[1:], b[0])) < distance / 10
    norm = theirs.pieces[0].facts["norm"] if theirs.pieces[0] else 0.0
    return Gap(
        distance,
        norm,
        _coarser(ours, theirs),
        all(tensors.same_bits(x, y) for x, y in both) and ours.format is theirs.format,
        adds_up,
        is_split,
        None if tensors.is_inexact(b[0].dtype) else max((int((x != y).sum()), y.numel()) for x, y in both),
    )


def _as_mask(x: Tensor, other: Tensor) -> Tensor:
    """Eager attention adds a mask of floats where fused attention takes one of what may be seen."""
    is_added = other.dtype is torch.bool and x.is_floating_point() and other.any() and not (x > 0).any()
    return x > -tensors.MASK_LEVEL if is_added else x


def _coarser(*seen: Seen) -> formats.Format:
    return formats.narrowest(each.format for each in seen)


def _by_statistics(ours: Seen, theirs: Seen) -> Gap | None:
    a, b = ([piece.facts for piece in seen.pieces if piece] for seen in (ours, theirs))
    if len(a) < len(ours.pieces) or len(b) < len(theirs.pieces):
        return None
    both = (
        list(zip(a, b, strict=True)) if len(a) == len(b) else [(x, b[0]) for x in a] + [(a[0], y) for y in b]
    )
    is_partial = len(a) != len(b) and any("Partial" in str(facts.get("placements")) for facts in (*a, *b))
    if is_partial or any(x["shape"] != y["shape"] for x, y in both):
        return None

    def distance(x: Mapping[str, Any], y: Mapping[str, Any]) -> float:
        if x["not_finite"] != y["not_finite"]:
            return math.inf
        apart = math.dist(x["sketch"], y["sketch"])
        return apart and (apart / (y["norm"] or x["norm"]) if ours.format.bits else 1.0)

    return Gap(
        max(distance(x, y) for x, y in both),
        b[0]["norm"],
        _coarser(ours, theirs),
        all(x["hash"] == y["hash"] for x, y in both),
    )
