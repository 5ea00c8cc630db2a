"""Intercepts the calls of every object of an extension type, under whatever name it is held."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from compmode.checks.captured import Args, Kwargs
from compmode.errors import ConfigError
from compmode.session import state
from compmode.session.session import Session

# Given the run, the object that is called, what calls it as usual, and the arguments.
Handler = Callable[[Session, Any, Callable[[], Any], Args, Kwargs], Any]

_IMMUTABLE = 1 << 8
_VECTORCALL = 1 << 11
_FLAGS_OFFSET = object.__basicsize__ + 19 * ctypes.sizeof(ctypes.c_void_p)


def intercept(kind: type, handler: Handler) -> Callable[[], None]:
    """Returns what undoes it.

    A compiled function with a warm cache runs no Python, so its type is the only place to notice it. Python
    goes round `__call__` while the type's vectorcall flag is set, and offers no way to clear that.
    """
    flags = ctypes.c_ulong.from_address(id(kind) + _FLAGS_OFFSET)
    if flags.value != kind.__flags__:
        raise ConfigError(
            f"calls of {kind.__name__} cannot be seen on this Python, whose types are laid out anew"
        )
    original, cleared = vars(kind)["__call__"], kind.__flags__ & (_IMMUTABLE | _VECTORCALL)

    def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        session = state.watching() if state.live else None
        if session is None:
            return original(function, *args, **kwargs)
        return handler(session, function, lambda: original(function, *args, **kwargs), args, kwargs)

    def undo() -> None:
        kind.__call__ = original  # type: ignore[method-assign]
        flags.value |= cleared

    flags.value &= ~cleared
    kind.__call__ = call  # type: ignore[method-assign]
    return undo


def is_inside_an_op() -> bool:
    """Whether the caller is within a wrapped op that is not being checked, and so is listed already."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not Session.execute.__code__:
        frame = frame.f_back
    return frame is not None
