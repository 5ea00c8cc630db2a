"""Runs an op from a dispatch mode's handler as it would have run with no mode."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload

from compmode.engine import state
from compmode.engine.call import Args, Kwargs
from compmode.rules import schemas

_LAZY_VIEW_KEYS = state.key_set(DispatchKey.Conjugate, DispatchKey.Negative, DispatchKey.ZeroTensor)
# What `enable_reentrant_dispatch` wraps. Unlike that, an interrupt cannot leave it on.
as_on_entry = torch._C._RestorePythonTLSSnapshot  # type: ignore[attr-defined]


def run(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    __tracebackhide__ = True
    excluded = torch._C._dispatch_tls_local_exclude_set() - _LAZY_VIEW_KEYS
    if op.namespace != "aten":  # the ops inside it are autocast, unless it has a rule of its own
        with as_on_entry():
            autocasting = state.AUTOCAST_KEYS - torch._C._dispatch_tls_local_exclude_set()
        excluded = (excluded - autocasting) | (keys_already_applied(op) & state.AUTOCAST_KEYS)
    elif is_composite(op, "cpu"):
        return _run_composite(op, args, kwargs)
    with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded):
        return op(*args, **kwargs)


def _run_composite(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """A composite op's inner ops still need autocast and view tracking."""
    included = torch._C._dispatch_tls_local_include_set()
    with as_on_entry():
        excluded = torch._C._dispatch_tls_local_exclude_set()
    with torch._C._ForceDispatchKeyGuard(included, excluded | keys_already_applied(op)):
        return op(*args, **kwargs)


def run_hidden(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    __tracebackhide__ = True
    state.thread.inside_op = True
    try:
        return run(op, args, kwargs)
    finally:
        state.thread.inside_op = False


@functools.cache
def keys_already_applied(op: OpOverload) -> Any:
    """The keys above the mode at which this op has a kernel, which has run and switched its key off."""
    keys = [
        key
        for name, key in DispatchKey.__members__.items()
        if name.startswith("Autocast") or name == "ADInplaceOrView"
    ]
    return state.key_set(*(key for key in keys if schemas.has_kernel(op, key.name)))


@functools.cache
def is_composite(op: OpOverload, device: str) -> bool:
    if not schemas.has_kernel(op, "CompositeImplicitAutograd"):
        return False
    own = (torch._C._dispatch_key_for_device(device), "CompositeExplicitAutograd")
    return not any(schemas.has_kernel(op, key) for key in own)
