"""A worker's main loop."""

from __future__ import annotations

import os
import pkgutil
import threading
import time
import warnings
from multiprocessing.connection import Connection
from typing import Any

from compmode.compat import native
from compmode.workers import wire

_LONGEST_MESSAGE = 400


def main(entry: str, descriptor: int, parent: int) -> None:
    _end_with(parent)
    warnings.simplefilter("ignore")
    connection = Connection(descriptor)

    def reply(status: str, content: Any) -> None:
        wire.send(connection, (status, content))

    try:
        answer = pkgutil.resolve_name(entry)(wire.receive(connection))
    except BaseException as error:
        reply("unavailable", error_text(error))
        return
    reply("ok", None)
    while True:
        try:
            reply(*answer(*wire.receive(connection)))
        except (EOFError, OSError):
            return


def _end_with(parent: int) -> None:
    """A native call that hangs may hold the GIL, so where it can, the kernel does the killing."""
    native.die_with_parent()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def error_text(error: BaseException) -> str:
    message = " ".join(str(error).partition("Stack backtrace")[0].split())
    if len(message) > _LONGEST_MESSAGE:  # runtimes put the cause at either end
        message = f"{message[: _LONGEST_MESSAGE // 2]} ... {message[-_LONGEST_MESSAGE // 2 :]}"
    return f"{type(error).__name__}: {message}"
