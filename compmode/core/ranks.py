"""This process's place in a distributed job. It never imports torch."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import NamedTuple

from compmode import compat

# Each launcher's variables for the rank and for the number of ranks.
_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_MOST_SPANS = 8


class Place(NamedTuple):
    rank: int
    world_size: int


class _Known:
    place: Place | None = None  # it outlives the process group, as a run may
    job = ""  # a name that the ranks agreed on, whatever their hosts


known = _Known()


def place() -> Place | None:
    """None outside a job of several ranks, and before `init_process_group` if no launcher has said."""
    if (group := compat.default_group()) is not None:
        known.place = Place(group.rank(), group.size())
    found = known.place or _from_launcher()
    return found if found and found.world_size > 1 else None


def current() -> int | None:
    found = place()
    return None if found is None else found.rank


def is_left_out(chosen: tuple[range, ...]) -> bool:
    """Whether the `ranks` option leaves this process out. One whose rank is not known is checked."""
    rank = current() if chosen else None
    return rank is not None and not any(rank in span for span in chosen)


def of_launcher() -> int | None:
    """The rank in the variables, even in a job of one."""
    return next((rank for name, _ in _VARIABLES if (rank := _number(name)) is not None), None)


def named(ranks: Iterable[int]) -> str:
    """Such as "rank 1" or "ranks 0-3, 6"; "" for none."""
    spans: list[list[int]] = []
    listed = sorted(set(ranks))
    for rank in listed:
        if spans and spans[-1][-1] == rank - 1:
            spans[-1].append(rank)
        else:
            spans.append([rank])
    texts = [f"{span[0]}-{span[-1]}" if span[2:] else ", ".join(map(str, span)) for span in spans]
    text = ", ".join(texts[:_MOST_SPANS]) + (", ..." if texts[_MOST_SPANS:] else "")
    return text and f"rank{'s' if listed[1:] else ''} {text}"


def on(rank: int | None) -> str:
    """The words to put after a verb: " on rank 1", or none."""
    return "" if rank is None else f" on rank {rank}"


def _from_launcher() -> Place | None:
    for rank_name, size_name in _VARIABLES:
        if (rank := _number(rank_name)) is not None and (size := _number(size_name)) is not None:
            return Place(rank, size)
    return None


def _number(name: str) -> int | None:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else None
