"""What torch.distributed keeps to itself. Some builds of torch lack it, so this is imported late."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from traceback import walk_stack
from types import FrameType
from typing import Any, cast

import torch
import torch.distributed as dist

from compmode.compat import private
from compmode.compat.patching import patch

_C10D = "torch.distributed.distributed_c10d"

PrefixStore = private("torch.distributed:PrefixStore")
default_store = private(f"{_C10D}:_get_default_store")
group_named = private("torch._C._distributed_c10d._resolve_process_group")
work_of_future = private("torch._C._distributed_c10d._create_work_from_future")


def store_of(group: Any) -> Any:
    """None for a group that torch.distributed does not know."""
    is_known = group in private(f"{_C10D}:_world").pg_map
    return private(f"{_C10D}:_get_process_group_store")(group) if is_known else None


def call_count(group: Any, device: torch.device) -> int | None:
    """Of the group's backend for that device, if it keeps one."""
    try:
        return int(group._get_backend(device)._get_sequence_number_for_group())
    except (RuntimeError, AttributeError):
        return None


def _callers() -> Iterator[FrameType]:
    """The frames of torch.distributed's own functions, innermost first."""
    return (frame for frame, _ in walk_stack(sys._getframe()) if frame.f_globals is vars(sys.modules[_C10D]))


def premul_factor() -> float | None:
    """The dispatcher's ReduceOp does not show its factor, but the one that the caller passed does."""
    op = next((frame.f_locals.get("op") for frame in _callers()), None)
    factor = cast(Any, op).__getstate__()[1] if isinstance(op, dist.ReduceOp) else None
    return None if factor is None else float(factor)


def is_coalescing(group: Any) -> bool:
    """Between a backend's start and end of coalescing, a call only joins a batch."""
    if group in private(f"{_C10D}:_world").pg_coalesce_state:
        return True
    return any(f.f_code.co_name == "_coalescing_manager" and f.f_locals.get("device") for f in _callers())


def patch_python_groups(undo: contextlib.ExitStack, methods: Iterable[str], wrap: Callable[..., Any]) -> None:
    """Puts `wrap(name, method)` in each subclass of ProcessGroup, and in those that are yet to be defined."""

    def patch_class(group_class: Any, /, **_: Any) -> None:
        for method in methods:
            if inspect.isfunction(vars(group_class).get(method)):
                patch(undo, group_class, method, functools.partial(wrap, method))
        for subclass in group_class.__subclasses__():
            patch_class(subclass)

    patch_class(dist.ProcessGroup)
    dist.ProcessGroup.__init_subclass__ = classmethod(patch_class)  # type: ignore[assignment, method-assign]
    undo.callback(delattr, dist.ProcessGroup, "__init_subclass__")
