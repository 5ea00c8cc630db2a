"""Decides whether an exception stopped a run before its end, and finds the one that ends a process."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Any


def is_deliberate(error: BaseException) -> bool:
    """Whether the program raised this to say that it is done, as `sys.exit(0)` and a skipped test do."""
    if isinstance(error, SystemExit):
        return error.code is None or (isinstance(error.code, int) and error.code == 0)
    skips = (
        getattr(sys.modules.get("unittest"), "SkipTest", ()),
        getattr(getattr(sys.modules.get("pytest"), "skip", None), "Exception", ()),
    )
    return isinstance(error, (GeneratorExit, *skips))


def uncaught() -> BaseException | None:
    """For an exit handler: the exception that ended the main thread, other than `SystemExit`."""
    traceback = getattr(sys, "last_traceback", None)
    # An interactive prompt and pytest also leave there the exceptions that they have caught.
    if traceback is None or traceback.tb_frame.f_back is not None or hasattr(sys, "ps1"):
        return None
    return sys.last_value


def noticing_exits(stop: Callable[[BaseException], None], original: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `sys.exit`, so that `stop` hears of the call that ends the process.

    Python does not tell exit handlers the status, and a program may catch the `SystemExit` and go on.
    """
    latest: list[object] = []  # of the exits in a chain of exceptions, Python goes by the last

    def exit(status: object = None, /) -> Any:
        if threading.current_thread() is threading.main_thread():
            latest[:] = [status]
            # The exception's traceback keeps this frame alive, and so the witness.
            witness = _Witness(lambda: stop(SystemExit(*latest)))  # noqa: F841
        return original(status)

    return exit


class _Witness:
    """It is freed with an exception. If no Python code is running by then, none caught that exception."""

    def __init__(self, on_uncaught: Callable[[], None]) -> None:
        self._on_uncaught, self._getframe = on_uncaught, sys._getframe

    def __del__(self) -> None:
        if self._getframe().f_back is None:
            self._on_uncaught()


def noticing_thread_errors(
    stop: Callable[[BaseException], None], original: Callable[..., Any]
) -> Callable[..., Any]:
    """Wraps `threading.excepthook`. A program does not wait for a daemon thread, so its work is optional."""

    def excepthook(died: threading.ExceptHookArgs, /) -> Any:
        if died.exc_value is not None and not threading.current_thread().daemon:
            stop(died.exc_value)
        return original(died)

    return excepthook
