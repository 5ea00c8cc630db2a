"""Patches that can be taken back."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any


def patch(undo: contextlib.ExitStack, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    """Puts `wrap(original)` in the place of a function or method until `undo` is closed."""
    original = getattr(owner, name)
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, functools.wraps(original)(wrap(original)))
