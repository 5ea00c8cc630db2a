"""`comparison_mode`: a run that covers one block or one function, on its own thread."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch._compile import _disable_dynamo

from compmode.config import sources
from compmode.engine import state
from compmode.engine.run import Run
from compmode.engine.session import Session
from compmode.errors import ConfigError
from compmode.frontends import lifetime
from compmode.frontends.aten_mode import AtenMode

F = TypeVar("F", bound=Callable[..., Any])


class comparison_mode:
    """Checks every op that this thread runs, and its backward, against a golden on the CPU.

    As a context manager it gives the `Run`; as a decorator it makes a new run of each call. Options that are
    not given come from `COMPMODE_<NAME>` variables, and then from `[tool.compmode]` in `pyproject.toml`.
    Inside another run, this one takes over until it ends.
    """

    def __init__(self, on_mismatch: str | None = None, **options: Any) -> None:
        if callable(on_mismatch):
            raise ConfigError("comparison_mode needs its parentheses: write @compmode.comparison_mode()")
        self._keywords = {"on_mismatch": on_mismatch, **options}
        sources.resolve(self._keywords)  # so that a bad option is reported at its own line
        self._entered: dict[int, list[tuple[AtenMode, lifetime.Lifetime] | None]] = {}

    @_disable_dynamo
    def __enter__(self) -> Run:
        settings = sources.resolve(self._keywords)
        entered = self._entered.setdefault(threading.get_ident(), [])
        if not settings.enabled:
            entered.append(None)
            idle = Session(settings.options)
            idle.tally.notes["disabled"] = "enable_comparison_mode is false"
            return idle.run
        session = lifetime.new_session(settings)
        lifetime.require_known_devices(session, may_come_later=False)
        outer = state.current()
        if outer is not None:
            outer.shadows.clear()
            outer.tally.notes["nested"] = (
                "the ops inside a nested comparison_mode are counted in its run, not here"
            )
        life = lifetime.Lifetime(session)
        try:
            life.instrument_on_import()
        except BaseException:
            life.end(quiet=True)
            raise
        mode = AtenMode(session)
        mode.push()
        state.thread.sessions.append(session)
        entered.append((mode, life))
        return session.run

    @_disable_dynamo
    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        __tracebackhide__ = True
        entry = self._entered[threading.get_ident()].pop()
        if entry is None:
            return
        mode, life = entry
        state.thread.sessions.remove(mode.compmode_session)
        mode.pop()
        unmet = life.end()
        if unmet is not None and error_type is None:
            raise unmet

    def __call__(self, function: F) -> F:
        if (
            inspect.isgeneratorfunction(function)
            or inspect.iscoroutinefunction(function)
            or inspect.isasyncgenfunction(function)
        ):
            raise ConfigError(
                f"{function.__name__} runs after its call has returned, so a decorator would check nothing: "
                "use `with comparison_mode():` inside it"
            )

        @functools.wraps(function)
        def compared(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            with self:
                return function(*args, **kwargs)

        return cast(F, compared)
