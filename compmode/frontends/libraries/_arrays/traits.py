"""What a preset's golden says about its op, beside the values.

A golden takes the op's arguments. Its operands come as tensors of one kind, converted as the library promotes
them. It takes `dtype` only to show where that stands: the conversions on either side of it are done for it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

Golden = Callable[..., Any]
Table = Mapping[str, Golden]
G = TypeVar("G", bound=Golden)


@dataclass(frozen=True)
class Traits:
    operands: tuple[str, ...] | None = None  # the parameters that promote together; by default the first
    inexact: bool = False  # integers become floats
    first_decides: bool = False  # the other operands are cast to the first one's dtype
    unordered: bool = False  # several orders are right, so the golden gets the device's output as `chosen`


def traits(*operands: str, **flags: bool) -> Callable[[G], G]:
    def mark(golden: G) -> G:
        vars(golden)["traits"] = Traits(operands, **flags)
        return golden

    return mark


def traits_of(golden: Golden) -> Traits:
    return getattr(golden, "traits", None) or Traits()


def aliased(table: Table, aliases: str) -> dict[str, Golden]:
    """The table with more names, given as "new=old new=old"."""
    pairs = (pair.split("=") for pair in aliases.split())
    return {**table, **{new: table[old] for new, old in pairs}}


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())
