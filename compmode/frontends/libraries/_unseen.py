"""Keeps a library's inner workings out of the run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from compmode.compat import dispatch


def unseen(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls the function as if inside an op, so that no op that it calls is checked or counted."""
    __tracebackhide__ = True
    before, dispatch.thread.inside_op = dispatch.thread.inside_op, True
    try:
        return function(*args, **kwargs)
    finally:
        dispatch.thread.inside_op = before
