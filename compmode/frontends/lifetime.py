"""Starts and ends a run."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Callable
from types import ModuleType

import torch

from compmode.compat import patching, program
from compmode.config.sources import Settings
from compmode.errors import ConfigError, UncheckedError, unknown
from compmode.frontends import goldens, guard, hooks
from compmode.frontends.instrumenting import instrument
from compmode.session import state
from compmode.session.session import Session

_DEVICE_TYPES = ("auto", "cpu", "cuda", "mps", "xpu", "xla", "hpu", "mtia", "sim")


def new_session(settings: Settings) -> Session:
    guard.refuse_fast_dispatch(settings)
    session = Session(settings.options)
    if guard.left_bare:
        ops = ", ".join(sorted(guard.left_bare)[:5])
        session.note(
            "bare", f"ops defined under COMPMODE_FAST_DISPATCH are not wrapped, so not checked: {ops}"
        )
    return session


def require_known_devices(session: Session, may_come_later: bool) -> None:
    """`may_come_later` allows for a plugin that has not been imported yet."""
    for name in set(session.options.devices) - set(_DEVICE_TYPES):
        try:
            torch.device(name)
        except RuntimeError:
            is_typo = bool(difflib.get_close_matches(name, _DEVICE_TYPES, cutoff=0.7))
            if is_typo or not may_come_later or name == "gpu":
                valid = (*_DEVICE_TYPES, program.plugin_device())
                raise ConfigError(f"devices: {unknown('device type', name, valid)}") from None


class Lifetime:
    """The hooks and the instrumented modules of one run."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._undo = contextlib.ExitStack()
        self._awaited = set(session.options.instrument)
        hooks.join(session)
        self._undo.callback(hooks.leave, session)

    def instrument_on_import(self) -> None:
        for name in self._session.options.instrument:
            self._undo.enter_context(patching.when_imported(name, self.instrument))

    def instrument(self, module: ModuleType) -> None:
        if module.__name__ in self._awaited:
            self._awaited.remove(module.__name__)
            self._undo.enter_context(instrument(module))

    def end(self, quiet: bool = False) -> UncheckedError | None:
        """Logs the summary, and returns the error that `require` calls for."""
        session = self._session
        for name in sorted(self._awaited):
            session.remark(name, f"the instrument option names {name!r}, which was never imported")
        for name in goldens.never_dispatched():
            session.remark(
                name,
                f"the golden of {name} is not used: PyTorch splits that op into others, "
                "so wrap it with compmode.operation",
            )
        self._awaited.clear()
        self._undo.close()
        unmet = session.close()
        session.publish(has_news=not quiet)
        ended(session)
        return unmet


_listeners: list[Listener] = []


class Listener:
    """Hears once of each later run, on any thread: as that ends, or as this closes.

    It is for a run that decides an exit status: a nested one takes over, and its owner may never look at it.
    """

    def __init__(self, hear: Callable[[Session], None]) -> None:
        self._hear = hear
        self._earlier = list(state.live)
        _listeners.append(self)

    def tell(self, session: Session) -> None:
        # `blame` repeats its first run with one culprit spared at a time, which is no news.
        if session not in self._earlier and session.spared is None:
            self._hear(session)

    def close(self) -> None:
        _listeners.remove(self)
        for session in list(state.live):
            self.tell(session)


def ended(session: Session) -> None:
    for listener in list(_listeners):
        listener.tell(session)
