"""Which run, if any, the current thread belongs to."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

import torch
from torch import _C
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


class on_host:
    """Plain eager PyTorch, whatever modes, autocast or inference state the model runs under."""

    __slots__ = ("_dispatch_modes", "_function_modes", "_inference", "_inside_op", "_keys")

    def __enter__(self) -> None:
        self._dispatch_modes = []
        for _ in range(_C._len_torch_dispatch_stack()):
            self._dispatch_modes.append(_C._pop_torch_dispatch_stack(None))
        self._function_modes = []
        for _ in range(_C._len_torch_function_stack()):
            self._function_modes.append(_C._pop_torch_function_stack())
        self._inside_op, thread.inside_op = thread.inside_op, True
        self._inference = _C._InferenceMode(False)
        self._inference.__enter__()
        self._keys = _C._ForceDispatchKeyGuard(_USUAL_KEYS, AUTOCAST_KEYS)
        self._keys.__enter__()
        _C._set_grad_enabled(False)  # the inference guard restores it

    def __exit__(self, *exception: Any) -> None:
        self._keys.__exit__(*exception)
        self._inference.__exit__(*exception)
        thread.inside_op = self._inside_op
        for mode in reversed(self._function_modes):
            _C._push_on_torch_function_stack(mode)
        for mode in reversed(self._dispatch_modes):
            _C._push_on_torch_dispatch_stack(mode)


_MODE_KEYS = AUTOCAST_KEYS | key_set(DispatchKey.Python, DispatchKey.PythonTLSSnapshot)


class _Lightly:
    __slots__ = ("_inside_op", "_keys")

    def __enter__(self) -> None:
        self._inside_op, thread.inside_op = thread.inside_op, True
        self._keys = _C._ForceDispatchKeyGuard(_USUAL_KEYS, _MODE_KEYS)
        self._keys.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._keys.__exit__(None, None, None)
        thread.inside_op = self._inside_op


def on_host_lightly() -> on_host | _Lightly:
    """A cheaper `on_host`, for work that needs no dispatch mode of its own and no tensor subclass."""
    return on_host() if torch.is_inference_mode_enabled() or _C._len_torch_function_stack() else _Lightly()
