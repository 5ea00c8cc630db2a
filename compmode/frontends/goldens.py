"""The goldens that users have registered, by op name."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from compmode.checks import guards, user_goldens
from compmode.checks.captured import Args, Kwargs, Variant
from compmode.compat import schemas
from compmode.compat.schemas import OpOverload
from compmode.session import state
from compmode.session.session import Session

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


def register_defaults(goldens: Mapping[str, Golden]) -> None:
    """A backend's, which give way to the user's whenever those were registered."""
    for name, golden in goldens.items():
        _by_name.setdefault(name, Registration(-1, golden))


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
        if schemas.has_kernel(qualified, "CompositeImplicitAutograd") and not schemas.has_kernel(
            qualified, "Autograd"
        ):
            found.append(name)
    return found


def variants(golden: guards.Golden) -> tuple[Variant, ...]:
    if state.process_wide:
        golden = functools.partial(_letting_threads_in, state.process_wide[0], golden)
    return user_goldens.variants(golden)


def _letting_threads_in(session: Session, golden: guards.Golden, args: Args, kwargs: Kwargs) -> Any:
    """A process-wide run also covers the threads that a golden may wait for, and those need its lock."""
    lock: Any = session.lock
    if not lock._is_owned():
        return golden(args, kwargs)
    try:
        lock.release()
        return golden(args, kwargs)
    finally:
        lock.acquire()
