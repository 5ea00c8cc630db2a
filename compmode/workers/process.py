"""A worker as its parent sees it: it answers within a time limit, or is replaced."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from typing import Any

from compmode.workers import wire

_START_SECONDS = 180.0
_LONGEST_POLL = 3600.0
_BOOT = (
    "import sys; entry, descriptor, parent, *sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
    "from compmode.workers.serving import main; main(entry, int(descriptor), int(parent))"
)


class NoResult(Exception):
    """`how` is "declined", "error", "panic", "abort" or "hang"."""

    def __init__(self, how: str, message: str) -> None:
        super().__init__(message)
        self.how = how

    @property
    def kind(self) -> str:
        return "unsupported" if self.how == "declined" else "crash"


class Worker:
    def __init__(self, entry: str) -> None:
        """`entry` names a function that takes a description, and returns one that answers requests."""
        self._entry = entry
        self._process: subprocess.Popen[bytes] | None = None
        self._resources = contextlib.ExitStack()
        self._owner = os.getpid()

    @property
    def is_running(self) -> bool:
        if self._owner != os.getpid():  # a forked child must neither talk to its parent's worker nor kill it
            self._owner, self._process, self._resources = os.getpid(), None, contextlib.ExitStack()
        return self._process is not None

    def start(self, description: object) -> None:
        self._spawn()
        try:
            self.ask(description, _START_SECONDS)
        except NoResult:
            self.stop()
            raise

    def stop(self) -> None:
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with whatever it started
            self._process.wait()
            self._process = None
        self._resources.close()

    def _spawn(self) -> None:
        # Only the worker holds the other end, so nothing that a runtime prints is ever unpickled.
        ours, theirs = multiprocessing.Pipe()
        self._connection: Connection = self._resources.enter_context(ours)
        self._output = self._resources.enter_context(tempfile.TemporaryFile("a+b"))  # noqa: SIM115
        variables = {"COMPMODE": "off", "ORT_DISABLE_TELEMETRY": "1", "RUST_BACKTRACE": "0"}
        with theirs:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-c",
                    _BOOT,
                    self._entry,
                    str(theirs.fileno()),
                    str(os.getpid()),
                    *map(str, sys.path),
                ],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **variables},
                start_new_session=True,
            )

    def ask(self, request: object, seconds: float) -> Any:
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
