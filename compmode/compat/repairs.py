"""Mends what PyTorch gets wrong under any dispatch mode, for as long as some thread has a run's mode."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

import torch

from compmode.compat import dispatch, private
from compmode.compat.patching import patch

_ctc_loss = torch.ctc_loss
_new: Any = torch.Tensor.__new__
_lock = threading.Lock()
_users: list[object] = []
_patches = contextlib.ExitStack()


def _ctc_loss_on_one_device(*args: Any, **kwargs: Any) -> Any:
    """PyTorch divides the loss by the targets' lengths, which may be on the host."""
    if len(args) > 3 and torch.is_tensor(args[3]):
        args = (*args[:3], args[3].to(args[0].device), *args[4:])
    return _ctc_loss(*args, **kwargs)


def _new_without_modes(kind: type, /, *args: Any, **kwargs: Any) -> Any:
    """A subclass's constructor would get a tensor that is already a Python object of another class."""
    with contextlib.nullcontext() if kind is torch.Tensor else dispatch.without_runs():
        return _new(kind, *args, **kwargs)


@contextlib.contextmanager
def in_force() -> Iterator[None]:
    """These blocks may overlap in any order, since a thread may outlive the run that it was started in."""
    user = object()
    try:
        with _lock:
            _users.append(user)
            if len(_users) == 1:
                private("torch.jit._builtins:_register_builtin")(_ctc_loss_on_one_device, "aten::ctc_loss")
                patch(_patches, torch, "ctc_loss", lambda _: _ctc_loss_on_one_device)
                patch(_patches, torch.Tensor, "__new__", lambda _: _new_without_modes)
        yield
    finally:
        with _lock:
            _users.remove(user)
            if not _users:
                _patches.close()


def _renew_lock() -> None:
    """A forked child has none of the threads that may have held it."""
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
