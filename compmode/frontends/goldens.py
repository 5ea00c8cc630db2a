"""The goldens that users have registered, by op name."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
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


def never_dispatched() -> list[str]:
    """Registered names of torch ops that PyTorch splits into others before any mode sees them."""
    found = []
    for name in list(_by_name):
        namespace, _, rest = name.partition(".")
        qualified = f"{namespace}::{rest.removesuffix('.default')}"
        with contextlib.suppress(RuntimeError):  # it names no torch op
            has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, qualified)
            if has("CompositeImplicitAutograd") and not has("Autograd"):
                found.append(name)
    return found
