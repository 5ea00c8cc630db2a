"""Every private name of PyTorch, every patch and every ctypes trick. No other package has any.

A new PyTorch or Python may drop or change any of them. That must give a clear error or a slower way, never a
wrong result or a crash. So a name is fetched with `private`, and what a trick assumes is tried once, on first
use, by a function marked `self_test`. If that fails, its caller takes a slower way, or has none and so
calls `require`. A patch goes on an `ExitStack`, and so ends with the runs that need it.

This module imports no torch, since the start-up hook and the ONNX workers use its neighbours.
"""

from __future__ import annotations

import functools
import pkgutil
import platform
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from compmode.errors import CompmodeError

_missing: list[str] = []


def private(path: str, optional: bool = False) -> Any:
    """The object of that dotted name. If there is none: None if it is `optional`, or else one that raises."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        if optional:
            return None
        _missing.append(path)
        return lambda *args, **kwargs: _refuse(f"it has no {path}")


def self_test(test: Callable[[], object]) -> Callable[[], bool]:
    """Runs it at most once. An exception is a failure."""

    @functools.cache
    @functools.wraps(test)
    def passes() -> bool:
        try:
            return bool(test())
        except Exception:
            return False

    return passes


def require(*tests: Callable[[], bool]) -> None:
    """Raises unless all the names fetched so far are there, and the tests pass."""
    if _missing:
        _refuse(f"it has no {', '.join(_missing)}")
    for test in tests:
        if not test():
            _refuse(f"the self-test {test.__name__} fails")


def default_group() -> Any:
    """None before `init_process_group`. Its module may be half imported: importing it runs ops."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    return getattr(getattr(c10d, "_world", None), "default_pg", None)


def _refuse(why: str) -> NoReturn:
    version = getattr(sys.modules.get("torch"), "__version__", "")
    raise CompmodeError(
        f"compmode does not support torch {version} on Python {platform.python_version()}: {why}"
    )
