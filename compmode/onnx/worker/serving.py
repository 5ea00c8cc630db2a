"""A worker's main loop: it opens one runtime, and runs the models that its parent sends."""

from __future__ import annotations

import os
import re
import threading
import time
import warnings
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from compmode.compat import native
from compmode.onnx.worker import runtimes, wire
from compmode.onnx.worker.runtimes import Prepare, Runner

_DECLINES = re.compile(r"not.?implemented|unimplemented|not supported|unsupported", re.IGNORECASE)
_LONGEST_MESSAGE = 400


def main(descriptor: int, parent: int) -> None:
    _end_with(parent)
    warnings.simplefilter("ignore")
    connection = Connection(descriptor)

    def reply(status: str, content: Any) -> None:
        wire.send(connection, (status, content))

    try:
        prepare = runtimes.opened(wire.receive(connection))
    except BaseException as error:
        reply("unavailable", _text(error))
        return
    reply("ok", None)
    server = _Server(prepare)
    while True:
        try:
            reply(*server.answer(*wire.receive(connection)))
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


class _Server:
    def __init__(self, prepare: Prepare) -> None:
        self._prepare = prepare
        self._last: tuple[object, Runner] | None = None  # a reference is asked for one model many times

    def answer(
        self, model: bytes | str, feeds: dict[str, Any], optimize: bool, reuse: bool
    ) -> tuple[str, Any]:
        loaded = False
        try:
            if self._last is None or self._last[0] != model:
                self._last = None
                self._last = (model, self._prepare(model, optimize))
            loaded = True
            return "ok", [_plain(value) for value in self._last[1](feeds)]
        except Exception as error:
            text = _text(error)
            declined = not loaded or isinstance(error, NotImplementedError) or _DECLINES.search(text)
            return "panic" if "panic" in text.lower() else "declined" if declined else "error", text
        except BaseException as error:  # a Rust panic, or a call of exit()
            return "panic", _text(error)
        finally:
            if not reuse:
                self._last = None


def _plain(value: Any) -> Any:
    """Arrays that own their memory, in containers that the parent can unpickle without the runtime."""
    if value is None:
        return None
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    array = np.require(np.asarray(value), requirements=["C", "OWNDATA", "WRITEABLE"])
    if array.dtype.kind not in "OUS":
        return array
    texts = [text.decode(errors="replace") if isinstance(text, bytes) else str(text) for text in array.flat]
    return np.array(texts, dtype=object).reshape(array.shape)


def _text(error: BaseException) -> str:
    message = " ".join(str(error).partition("Stack backtrace")[0].split())
    if len(message) > _LONGEST_MESSAGE:  # runtimes put the cause at either end
        message = f"{message[: _LONGEST_MESSAGE // 2]} ... {message[-_LONGEST_MESSAGE // 2 :]}"
    return message if isinstance(error, runtimes.Declined) else f"{type(error).__name__}: {message}"
