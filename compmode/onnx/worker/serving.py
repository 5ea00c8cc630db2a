"""It opens one runtime, and runs the models that its parent sends."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from compmode.onnx.worker import runtimes
from compmode.onnx.worker.runtimes import Prepare, Runner
from compmode.workers.serving import error_text

_DECLINES = re.compile(r"not.?implemented|unimplemented|not supported|unsupported", re.IGNORECASE)


def opened(description: str | bytes) -> Callable[..., tuple[str, Any]]:
    return _Server(runtimes.opened(description)).answer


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
    return error_text(error).removeprefix("Declined: ")
