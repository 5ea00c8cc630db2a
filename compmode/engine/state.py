"""Which run, if any, the current thread belongs to."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Sequence
from contextvars import ContextVar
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
# The runs that this asyncio task entered, or that were open in the task that started it.
entered: ContextVar[tuple[Session, ...]] = ContextVar("compmode_runs", default=())


def current() -> Session | None:
    sessions = thread.sessions
    if sessions:
        own = entered.get()
        return own[-1] if own and own[-1] is sessions[-1] else owner_among(sessions)
    # Autograd's threads inherit nothing from the caller but its dispatch modes.
    found = []
    for place in range(_C._len_torch_dispatch_stack()):
        session = getattr(_C._get_dispatch_stack_at(place), "compmode_session", None)
        if session is not None and session in live:
            found.append(session)
    if found:
        return found[0] if len(found) == 1 else owner_among(found)
    return process_wide[0] if process_wide else None


def owner_among(sessions: Sequence[Session]) -> Session:
    """Of the runs that are open on a thread, the current task's own. For a task with none, the latest."""
    own = entered.get()
    if not thread.sessions and _C._is_key_in_tls("context"):  # autograd keeps that of the backward's caller
        own = _C._get_obj_in_tls("context").get(entered, ())
    for session in reversed(own):
        if session in sessions:
            return session
    if thread.sessions:
        sessions[-1].tally.notes["tasks"] = (
            "an asyncio task with no run of its own ran ops while this one was open; they are counted here"
        )
    return sessions[-1]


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

    __slots__ = ("_inference", "_keys", "_saved")

    def __enter__(self) -> None:
        dispatch_depth, function_depth = _C._len_torch_dispatch_stack(), _C._len_torch_function_stack()
        self._inference: Any = None
        self._keys = _C._ForceDispatchKeyGuard(_USUAL_KEYS, AUTOCAST_KEYS)
        # All is noted before anything changes, so that `__exit__` can undo an entry that is cut short.
        self._saved: tuple[bool, Sequence[Any], Sequence[Any]] | None = (
            thread.inside_op,
            list(map(_C._get_dispatch_stack_at, range(dispatch_depth))) if dispatch_depth else (),
            list(map(_C._get_function_stack_at, range(function_depth))) if function_depth else (),
        )
        try:
            if dispatch_depth or function_depth:
                _pop_all_modes()
            thread.inside_op = True
            self._inference = _C._InferenceMode(False)  # it takes effect as it is made
            self._inference.__enter__()
            self._keys.__enter__()
            _C._set_grad_enabled(False)  # the inference guard restores it
        except BaseException:
            self.__exit__(None, None, None)
            raise

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None:
            recover(error)
        if self._saved is None:
            return
        self._keys.__exit__(None, None, None)
        if self._inference is not None:
            self._inference.__exit__(None, None, None)
        thread.inside_op, dispatch_modes, function_modes = self._saved
        if _C._len_torch_dispatch_stack() or _C._len_torch_function_stack():  # left on by an error
            _pop_all_modes()
        for mode in function_modes:
            _C._push_on_torch_function_stack(mode)
        for mode in dispatch_modes:
            _C._push_on_torch_dispatch_stack(mode)
        self._saved = None


def _pop_all_modes() -> None:
    while _C._len_torch_dispatch_stack():
        _C._pop_torch_dispatch_stack(None)
    while _C._len_torch_function_stack():
        _C._pop_torch_function_stack()


_MODE_KEYS = AUTOCAST_KEYS | key_set(DispatchKey.Python, DispatchKey.PythonTLSSnapshot)


class _Lightly:
    __slots__ = ("_grad", "_inside_op", "_keys")

    def __enter__(self) -> None:
        self._keys = _C._ForceDispatchKeyGuard(_USUAL_KEYS, _MODE_KEYS)
        self._grad = _C.is_grad_enabled()
        self._inside_op: bool | None = thread.inside_op
        try:
            thread.inside_op = True
            self._keys.__enter__()
        except BaseException:
            self.__exit__(None, None, None)
            raise

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None:
            recover(error)
        if self._inside_op is not None:
            self._keys.__exit__(None, None, None)
            if _C.is_grad_enabled() is not self._grad:
                _C._set_grad_enabled(self._grad)
            thread.inside_op, self._inside_op = self._inside_op, None


_EXITS = (on_host.__exit__.__code__, _Lightly.__exit__.__code__)


def recover(error: BaseException) -> None:
    """Finishes the exits from the host that this error cut short. It is for whoever catches it first.

    An interrupt can land on the first instruction of an `__exit__`, where that cannot catch it by itself.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code in _EXITS]
    for frame in reversed(frames):
        frame.f_locals["self"].__exit__(None, None, None)


def on_host_lightly() -> on_host | _Lightly:
    """A cheaper `on_host`, for work that needs no dispatch mode of its own and no tensor subclass."""
    return on_host() if torch.is_inference_mode_enabled() or _C._len_torch_function_stack() else _Lightly()
