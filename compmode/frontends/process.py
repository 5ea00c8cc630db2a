"""The run that `COMPMODE=log|raise` spreads over a whole process."""

from __future__ import annotations

import atexit
import functools
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
from typing import Any

from compmode.config.sources import Settings
from compmode.engine import state
from compmode.frontends import lifetime
from compmode.frontends.aten_mode import AtenMode


class ProcessRun:
    def __init__(self, settings: Settings) -> None:
        self._session = session = lifetime.new_session(settings)
        lifetime.require_known_devices(session, may_come_later=True)
        self.lifetime = lifetime.Lifetime(session)
        self._ended = False
        self._mode = AtenMode(session)
        state.process_wide.append(session)
        self._mode.push()
        if threading.current_thread() is not threading.main_thread():
            session.tally.add_unchecked(
                "aten.*", "torch was first imported on another thread, so the main thread is not seen"
            )
        self._cover_later_threads()
        atexit.register(self._end)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=session.start_over)
        # A multiprocessing child skips atexit, and drops the finalizers that it was born with.
        multiprocessing.util.register_after_fork(self, ProcessRun._end_with_child)
        self._end_with_child()

    def _end_with_child(self) -> None:
        multiprocessing.util.Finalize(None, self._end, exitpriority=-1000)

    def _cover_later_threads(self) -> None:
        original, mode = threading.Thread._bootstrap_inner, self._mode  # type: ignore[attr-defined]

        @functools.wraps(original)
        def bootstrap(thread: threading.Thread) -> Any:
            mode.push()
            try:
                return original(thread)
            finally:
                mode.pop()

        threading.Thread._bootstrap_inner = bootstrap  # type: ignore[attr-defined]

    def _end(self) -> None:
        if self._ended:
            return
        self._ended = True
        tally = self._session.tally
        state.process_wide.clear()
        self._mode.pop()
        # A data loader's worker has no device ops, and that is no news.
        idle_child = multiprocessing.parent_process() is not None and not (tally.checked or tally.unchecked)
        unmet = self.lifetime.end(quiet=idle_child)
        if unmet is not None and not idle_child:
            print(f"compmode.UncheckedError: {unmet}", file=sys.stderr)
            _exit_with_failure()


def _exit_with_failure() -> None:
    """An exception cannot change the exit status this late, so the other exit handlers are run by hand."""
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)
