"""A runtime as its user sees it: a worker process that runs models within a time limit."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import pickle
import sys
import time
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from compmode.config import values
from compmode.core import versions
from compmode.errors import ConfigError, unknown
from compmode.onnx.providers import provider_of
from compmode.workers.process import NoResult, Worker

NAMES = ("onnxruntime", "openvino", "tract", "wonnx", "reference")
DEFAULT_TIMEOUT = 60.0
_TAKE_DEVICE = ("onnxruntime", "openvino")


class Runtime(contextlib.AbstractContextManager["Runtime"]):
    """The worker starts on first use, and again after it has died."""

    def __init__(self, given: Any, timeout: float) -> None:
        self._given = given
        self.spec = _spec(given)  # how a command line names it; "" if it cannot
        self.name = given.strip() if isinstance(given, str) else _name(given)
        self.timeout = timeout
        self.seconds_spent = 0.0
        self._worker = Worker("compmode.onnx.worker.serving:opened")

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        """Raises `ConfigError` if the runtime cannot be opened."""
        if self._worker.is_running:
            return
        library, problem = self.spec.partition(":")[0], ""
        if library in NAMES and (line := versions.too_old(library)):
            raise ConfigError(line)
        for description in self._descriptions():
            try:
                self._worker.start(description)
                return
            except NoResult as failure:
                problem = str(failure)
        if library in NAMES and problem.startswith("ModuleNotFoundError"):
            raise ConfigError(f"{library} is not installed: pip install 'compmode[{library}]'")
        raise ConfigError(f"the runtime {self.name} cannot be used: {problem}")

    def run(
        self,
        model: bytes | str,
        feeds: Mapping[str, Any],
        optimize: bool = False,
        reuse: bool = False,
        extra_seconds: float = 0.0,
    ) -> list[Any]:
        """The outputs of a serialized model, or of a file. `reuse` keeps it loaded for the next call."""
        self.start()
        began = time.monotonic()
        try:
            return list(self._worker.ask((model, dict(feeds), optimize, reuse), self.timeout + extra_seconds))
        finally:
            self.seconds_spent += time.monotonic() - began

    def stop(self) -> None:
        self._worker.stop()

    def _descriptions(self) -> Iterator[str | bytes]:
        if isinstance(self._given, str | os.PathLike):
            yield self.spec
            return
        import cloudpickle

        try:
            yield cloudpickle.dumps(self._given)
            # Its module may be one that only this process can import, as a test file often is.
            module = _module_of(self._given)
            cloudpickle.register_pickle_by_value(module)
            try:
                by_value = cloudpickle.dumps(self._given)
            finally:
                cloudpickle.unregister_pickle_by_value(module)
            yield by_value
        except (pickle.PicklingError, TypeError, ValueError, KeyError) as error:
            raise ConfigError(
                f"the runtime {self.name} cannot be sent to a worker process ({error}): "
                "name it as 'module:Class' or 'file.py:Class'"
            ) from None


def seconds(given: Any, where: str) -> float:
    try:
        return values.positive(given)
    except (ConfigError, TypeError):
        raise ConfigError(f"{where}: expected a positive number of seconds, got {given!r}") from None


def _spec(given: Any) -> str:
    if isinstance(given, str | os.PathLike):
        return _checked(os.fspath(given).strip())
    if not callable(getattr(given, "prepare", None)):
        raise ConfigError(
            f"a runtime is one of {', '.join(NAMES)}, or an onnx.backend.base.Backend; got {given!r}"
        )
    if isinstance(given, ModuleType):
        return given.__name__
    if not isinstance(given, type) or "<" in given.__qualname__ or given.__module__ == "__main__":
        return ""
    module = sys.modules.get(given.__module__)
    file = getattr(module, "__file__", None) or ""
    is_in_package = hasattr(sys.modules.get(given.__module__.partition(".")[0]), "__path__") and getattr(
        sys.modules[given.__module__.partition(".")[0]], "__file__", None
    )
    return f"{file if file.endswith('.py') and not is_in_package else given.__module__}:{given.__qualname__}"


def _checked(text: str) -> str:
    name, colon, rest = text.partition(":")
    if name.lower() in NAMES:
        if rest and name.lower() not in _TAKE_DEVICE:
            raise ConfigError(f"the runtime {name} takes nothing after a colon, but got {text!r}")
        spec = f"{name.lower()}{colon}{rest.strip()}".removesuffix(":")
        provider_of(spec)  # it refuses options that are malformed
        return spec
    if name.endswith(".py"):
        if not os.path.isfile(name):
            raise ConfigError(f"the runtime's file {name} does not exist")
        return f"{os.path.abspath(name)}{colon}{rest}"
    top = name.partition(".")[0]
    if top.isidentifier() and (
        importlib.util.find_spec(top) or os.path.isdir(top) or os.path.isfile(f"{top}.py")
    ):
        return text
    raise ConfigError(f"{unknown('runtime', text, NAMES)}, or a Backend as module:Class or file.py:Class")


def _name(backend: Any) -> str:
    return str(getattr(backend, "__name__", None) or type(backend).__name__)


def _module_of(backend: Any) -> ModuleType:
    return backend if isinstance(backend, ModuleType) else sys.modules[backend.__module__]
