"""The process-wide hooks and patches that runs need. They are in place only while some run is."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from compmode import compat
from compmode.compat import dispatch, processes, program
from compmode.compat.patching import patch
from compmode.frontends import guard, libraries
from compmode.session import state
from compmode.session.session import Session

_EXPORTS = ("numpy", "data_ptr", "untyped_storage", "__dlpack__", "apply_", "map_", "map2_")

_is_compiling = torch.compiler.is_compiling
_lock = threading.Lock()
_installed = contextlib.ExitStack()


def join(session: Session) -> None:
    with _lock:
        if not state.live:
            try:
                _install()
            except BaseException:
                _installed.close()
                raise
        state.live.append(session)


def leave(session: Session) -> None:
    with _lock:
        state.live.remove(session)
        if not state.live:
            _installed.close()


def _after_fork_in_parent() -> None:
    if processes.is_forking():
        return
    for session in state.thread.sessions:
        session.remark("fork", "a child process was forked: its ops are not counted here")


def _after_fork_in_child() -> None:
    """No other thread came along, so their runs will never end and their locks will never be released."""
    global _lock
    _lock = threading.Lock()
    state.live[:] = [*state.process_wide, *state.thread.sessions]
    for session in state.thread.sessions:
        session.lock = threading.RLock()
    if not state.live:
        _installed.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)


def _install() -> None:
    program.vet_compiled_regions(_installed, guard.vet_compiled)
    compat.require(dispatch.modes_see_ops_except_on_the_host)
    program.hook(_installed, (_enter_module, _leave_module), (_enter_optimizer, _leave_optimizer))
    for name in _EXPORTS:
        patch(_installed, torch.Tensor, name, _exporting)
    patch(_installed, torch.utils.dlpack, "to_dlpack", _exporting)
    for graph in filter(None, (torch.cuda.CUDAGraph, getattr(torch.xpu, "XPUGraph", None))):
        patch(_installed, graph, "capture_begin", guard.refusing_graphs)
        patch(_installed, graph, "replay", guard.refusing_graphs)
    # It switches streams before it begins the capture, and would not switch back.
    patch(_installed, torch.cuda.graph, "__enter__", guard.refusing_graphs)
    libraries.watch_all(_installed)


def _exporting(original: Callable[..., Any]) -> Callable[..., Any]:
    """Once a tensor's memory is handed out, a change in it is no longer a sign of corruption."""

    def export(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and not dispatch.thread.inside_op:
            # With no lock: another run's golden, which holds that, may be waiting for this thread.
            for session in list(state.live):
                session.shadows.export(tensor)
        return original(tensor, *args, **kwargs)

    return export


def _watching() -> Session | None:
    return None if torch.compiler.is_compiling() else state.watching()


# These two run for every module, even in a step that is skipped, so they spell `_watching` out.
def _enter_module(module: torch.nn.Module, args: Any) -> None:
    if not (_is_compiling() or dispatch.thread.inside_op) and (session := state.current()) is not None:
        session.location.enter_module(module)


def _leave_module(module: torch.nn.Module, args: Any, output: Any) -> None:
    if not (_is_compiling() or dispatch.thread.inside_op) and (session := state.current()) is not None:
        session.location.leave_module(module)


def _enter_optimizer(*_: Any) -> None:
    if (session := _watching()) is not None:
        session.location.enter_optimizer(sys._getframe(1))


def _leave_optimizer(*_: Any) -> None:
    if (session := _watching()) is not None:
        session.location.leave_optimizer()
