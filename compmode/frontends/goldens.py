"""The goldens that users have registered, by op name."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch._ops import OpOverload

Golden = Callable[..., Any]

_order = itertools.count()


class Registration(NamedTuple):
    order: int  # the later registration wins
    golden: Golden


_by_name: dict[str, Registration] = {}


def registration(golden: Golden) -> Registration:
    return Registration(next(_order), golden)


def register(name: str, golden: Golden) -> None:
    _by_name[name] = registration(golden)


def latest(name: str, own: Registration | None = None) -> Golden | None:
    found = _by_name.get(name)
    if found is None or (own is not None and own.order > found.order):
        found = own
    return None if found is None else found.golden


def for_overload(op: OpOverload) -> Golden | None:
    if not _by_name:
        return None
    name = str(op)
    return latest(name) or latest(name.rpartition(".")[0])
