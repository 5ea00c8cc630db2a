"""Starts and ends a run."""

from __future__ import annotations

import contextlib
import difflib
from types import ModuleType

import torch

from compmode.config.sources import Settings
from compmode.engine.session import Session
from compmode.errors import ConfigError, UncheckedError, unknown
from compmode.frontends import goldens, guard, hooks, imports, nesting
from compmode.frontends.instrumenting import instrument
from compmode.reports.messages import shown_path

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
                valid = (*_DEVICE_TYPES, torch._C._get_privateuse1_backend_name())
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
            self._undo.enter_context(imports.when_imported(name, self.instrument))

    def instrument(self, module: ModuleType) -> None:
        if module.__name__ in self._awaited:
            self._awaited.remove(module.__name__)
            self._undo.enter_context(instrument(module))

    def end(self, quiet: bool = False) -> UncheckedError | None:
        """Logs the summary, and returns the error that `require` calls for."""
        session = self._session
        for name in sorted(self._awaited):
            session.tally.notes[name] = f"the instrument option names {name!r}, which was never imported"
        for name in goldens.never_dispatched():
            session.tally.notes[name] = (
                f"the golden of {name} is not used: PyTorch splits that op into others, "
                "so wrap it with compmode.operation"
            )
        self._awaited.clear()
        self._undo.close()
        unmet = session.close()
        page = session.reporting.close(session.tally, session.summary(), keep=not quiet)
        nesting.ended(session)
        if not quiet:
            report = f"\n  report: {shown_path(page)}" if page else ""
            session.log.summary(session.summary() + report, session.tally.ok)
        return unmet
