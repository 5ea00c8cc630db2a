"""Which run, if any, the current thread belongs to."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch._C import DispatchKey, DispatchKeySet

if TYPE_CHECKING:
    from compmode.engine.session import Session


class _Thread(threading.local):
    def __init__(self) -> None:
        self.sessions: list[Session] = []
        self.inside_op = False  # only the outermost op is compared
        self.in_handler = False  # the innermost run has seen this ATen op, so outer ones pass it on
        self.inner_writes: list[torch.Tensor] | None = None  # what the ATen ops inside a wrapped op write
        self.fast_dispatch = 0


thread = _Thread()
live: list[Session] = []  # of all threads; empty when the mode is off
process_wide: list[Session] = []  # at most one


def current() -> Session | None:
    if thread.sessions:
        return thread.sessions[-1]
    # Autograd's threads inherit nothing from the caller but its dispatch modes.
    for place in reversed(range(torch._C._len_torch_dispatch_stack())):
        session: Session | None = getattr(torch._C._get_dispatch_stack_at(place), "compmode_session", None)
        if session is not None and session in live:
            return session
    return process_wide[0] if process_wide else None


def watching() -> Session | None:
    """The run that should hear of an op called here."""
    return None if not live or thread.inside_op else current()


def key_set(*keys: DispatchKey) -> DispatchKeySet:
    found = DispatchKeySet(DispatchKey.Undefined)
    for key in keys:
        found = found | DispatchKeySet(key)
    return found


AUTOCAST_KEYS = key_set(
    *(key for name, key in DispatchKey.__members__.items() if name.startswith("Autocast"))
)
_USUAL_KEYS = key_set(DispatchKey.BackendSelect, DispatchKey.ADInplaceOrView)


@contextlib.contextmanager
def on_host() -> Iterator[None]:
    """Plain eager PyTorch, whatever modes, autocast or inference state the model runs under."""
    dispatch_modes = [
        torch._C._pop_torch_dispatch_stack(None) for _ in range(torch._C._len_torch_dispatch_stack())
    ]
    function_modes = [
        torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())
    ]
    before, thread.inside_op = thread.inside_op, True
    try:
        with torch._C._InferenceMode(False), torch._C._ForceDispatchKeyGuard(_USUAL_KEYS, AUTOCAST_KEYS):
            torch._C._set_grad_enabled(False)  # the inference guard restores it
            yield
    finally:
        thread.inside_op = before
        for mode in reversed(function_modes):
            torch._C._push_on_torch_function_stack(mode)
        for mode in reversed(dispatch_modes):
            torch._C._push_on_torch_dispatch_stack(mode)
