"""A runtime as its user sees it: a worker process that runs models within a time limit."""

from __future__ import annotations

import contextlib
import importlib.util
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any

from compmode.config import values
from compmode.core import versions
from compmode.errors import ConfigError, unknown
from compmode.onnx.worker import wire

NAMES = ("onnxruntime", "openvino", "tract", "wonnx", "reference")
DEFAULT_TIMEOUT = 60.0
_TAKE_DEVICE = ("onnxruntime", "openvino")
_START_SECONDS = 180.0
_LONGEST_POLL = 3600.0
_BOOT = (
    "import sys; descriptor, parent, *sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
    "from compmode.onnx.worker.serving import main; main(int(descriptor), int(parent))"
)


class NoResult(Exception):
    """`how` is "declined", "error", "panic", "abort" or "hang"."""

    def __init__(self, how: str, message: str) -> None:
        super().__init__(message)
        self.how = how

    @property
    def kind(self) -> str:
        return "unsupported" if self.how == "declined" else "crash"


class Runtime(contextlib.AbstractContextManager["Runtime"]):
    """The worker starts on first use, and again after it has died."""

    def __init__(self, given: Any, timeout: float) -> None:
        self._given = given
        self.spec = _spec(given)  # how a command line names it; "" if it cannot
        self.name = given.strip() if isinstance(given, str) else _name(given)
        self.timeout = timeout
        self.seconds_spent = 0.0
        self._process: subprocess.Popen[bytes] | None = None
        self._resources = contextlib.ExitStack()
        self._owner = os.getpid()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        """Raises `ConfigError` if the runtime cannot be opened."""
        if self._owner != os.getpid():  # a forked child must neither talk to its parent's worker nor kill it
            self._owner, self._process, self._resources = os.getpid(), None, contextlib.ExitStack()
        if self._process is not None:
            return
        library, problem = self.spec.partition(":")[0], ""
        if library in NAMES and (line := versions.too_old(library)):
            raise ConfigError(line)
        for description in self._descriptions():
            self._spawn()
            try:
                self._exchange(description, _START_SECONDS)
                return
            except NoResult as failure:
                problem = str(failure)
                self.stop()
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
            return list(self._exchange((model, dict(feeds), optimize, reuse), self.timeout + extra_seconds))
        finally:
            self.seconds_spent += time.monotonic() - began

    def stop(self) -> None:
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with whatever it started
            self._process.wait()
            self._process = None
        self._resources.close()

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

    def _spawn(self) -> None:
        # Only the worker holds the other end, so nothing that a runtime prints is ever unpickled.
        ours, theirs = multiprocessing.Pipe()
        self._connection: Connection = self._resources.enter_context(ours)
        self._output = self._resources.enter_context(tempfile.TemporaryFile("a+b"))  # noqa: SIM115
        variables = {"COMPMODE": "off", "ORT_DISABLE_TELEMETRY": "1", "RUST_BACKTRACE": "0"}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(theirs.fileno()), str(os.getpid()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **variables},
                start_new_session=True,
            )

    def _exchange(self, request: object, seconds: float) -> Any:
        self._output.truncate(0)
        deadline = time.monotonic() + seconds
        try:
            wire.send(self._connection, request)
            while not self._connection.poll(min(_LONGEST_POLL, max(0.0, deadline - time.monotonic()))):
                if time.monotonic() >= deadline:
                    self.stop()
                    raise NoResult("hang", f"it gave no answer within {seconds:.3g} s")
            status, content = wire.receive(self._connection)
        except (EOFError, OSError):
            raise NoResult("abort", self._death()) from None
        if status != "ok":
            raise NoResult(status, content)
        return content

    def _death(self) -> str:
        assert self._process is not None
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._output.seek(max(0, os.fstat(self._output.fileno()).st_size - 2000))
        lines = self._output.read().decode(errors="replace").strip().splitlines()
        process = self._process
        self.stop()
        code = process.returncode
        names = {number.value: number.name for number in signal.Signals}
        how = f"was killed by {names.get(-code, -code)}" if code < 0 else f"exited with status {code}"
        return f"its process {how}" + (f", after printing: {lines[-1].strip()[:200]}" if lines else "")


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
        return f"{name.lower()}{colon}{rest.strip()}".removesuffix(":")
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
