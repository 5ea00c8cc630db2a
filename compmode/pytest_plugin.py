"""The pytest plugin. Every pytest run loads it, so torch is imported only once a test is to be checked."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

import compmode
from compmode.config import values
from compmode.errors import MismatchError, UncheckedError
from compmode.records import Imprecise

if TYPE_CHECKING:
    from compmode.reports.tally import Tally
    from compmode.session.run import Run

_TALLY = "_compmode_tally"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("compmode").addoption(
        "--compmode", action="store_true", help="check every device op, and fail a test at its first bad one"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "compmode(**options): check this test's device ops, with the options of comparison_mode"
    )
    config.pluginmanager.register(_Totals(config))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes() -> None:
    from compmode.reports import invocation

    invocation.share()


def pytest_pycollect_makeitem(collector: pytest.Collector, name: str) -> None:
    """Migrates a reproducer as pytest loads it. An earlier release's may name a module that has moved."""
    if name != "find" or not isinstance(collector, pytest.Module):
        return
    if collector.path.read_bytes().startswith(b"# Found by compmode:"):
        from compmode.repro import migration

        migration.migrate_test_file(vars(collector.obj))


def _options(item: pytest.Item) -> dict[str, Any] | None:
    """None if the test is not to be checked. A test's marker wins over its class's and its module's."""
    markers = list(item.iter_markers("compmode"))
    if not markers and not item.config.getoption("compmode"):
        return None
    options = {"on_mismatch": "raise"}
    for marker in reversed(markers):
        if marker.args:
            raise compmode.ConfigError(
                "the compmode marker takes keywords only, as in compmode(devices='cpu')"
            )
        options.update(marker.kwargs)
    return options


# Wrappers in the old style: the new one would stop an old pytest from starting, even with the plugin idle.
@pytest.hookimpl(hookwrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    __tracebackhide__ = True
    outcome = run = error = None
    nested: list[Tally] = []
    try:
        options = _options(item)
        if options is not None and values.boolean(options.get("enable_comparison_mode", True)):
            from compmode.frontends.lifetime import Listener

            with (
                compmode.comparison_mode(**options) as run,
                contextlib.closing(Listener(lambda session: nested.append(session.tally))),
            ):
                outcome = yield
                run._tally.stop(outcome.excinfo and outcome.excinfo[1])  # pytest does not raise it here
    except Exception as refused:  # a bad option before the test, or an unmet `require` after it
        error = refused
    if outcome is None:
        outcome = yield
    if run is not None:
        vars(item)[_TALLY] = run._tally
        for tally in nested:  # only now, or a report would hold them twice
            run._tally.absorb(tally)
        error = _verdict(item, run, outcome.excinfo and outcome.excinfo[1], error)
    if error is not None:
        outcome.force_exception(error)


def _verdict(
    item: pytest.Item, run: Run, raised: BaseException | None, unmet: Exception | None
) -> Exception | None:
    """The error to put in place of the test's own outcome, if any."""
    if isinstance(raised, MismatchError | KeyboardInterrupt | pytest.exit.Exception):
        return None
    if run.mismatches:
        # The test swallowed it, and may have gone on to skip, or to fail for a reason that hides it.
        error = MismatchError(run.mismatches[0])
        error.__context__ = raised
        return error
    if raised is not None:
        return None
    asked_by_name = any(marker.name == "compmode" for marker in item.own_markers)
    if unmet is None and (
        run._tally.unchecked
        or run._tally.unmet_requirements
        or (asked_by_name and not run.checked and not _is_left_out(item))
    ):
        return UncheckedError(run.summary())
    return unmet


def _is_left_out(item: pytest.Item) -> bool:
    """Whether the `ranks` option gives this process nothing to check."""
    from compmode.config import sources
    from compmode.core import ranks

    return ranks.current() is not None and ranks.is_left_out(
        sources.resolve(_options(item) or {}).options.ranks
    )


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    outcome = yield
    tally = vars(item).pop(_TALLY, None)
    if tally is None:
        return
    report = outcome.get_result()
    deviated = [entry for entry, calls in tally.known_deviated.items() if calls]
    if deviated and report.passed:
        report.outcome = "skipped"
        report.wasxfail = "; ".join(f"known deviation {k.pattern!r}: {k.reason}" for k in deviated)
    # Plain data on the report, which is what reaches the main process under xdist.
    report.compmode = {
        "checked": tally.checked,
        "imprecise": [list(one) for one in tally.imprecise.values()],
        "other_rank": _is_left_out(item),
        "deviated": [entry.pattern for entry in deviated],
        "known": [entry.pattern for entry, calls in tally.known_seen.items() if calls],
    }


class _Totals:
    """Sums up the session, and fails one that checked nothing."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._counts: Counter[str] = Counter()
        self._known: set[str] = set()
        self._deviated: set[str] = set()
        self._imprecise: list[Imprecise] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        found = getattr(report, "compmode", None)
        if found is not None:
            self._counts.update(tests=1, calls=found["checked"], idle=int(not found["checked"]))
            self._counts.update(ran=int(not report.skipped or bool(found["checked"])))
            self._counts.update(other_rank=int(found["other_rank"]))
            self._known.update(found["known"])
            self._deviated.update(found["deviated"])
            self._imprecise += map(Imprecise._make, found["imprecise"])

    def _is_on(self) -> bool:
        option = self._config.option
        runs_no_test = ("collectonly", "setuponly", "setupplan", "showfixtures", "show_fixtures_per_test")
        if hasattr(self._config, "workerinput") or any(getattr(option, name, False) for name in runs_no_test):
            return False
        if self._counts["other_rank"] and self._counts["other_rank"] == self._counts["tests"]:
            return False
        return bool(option.compmode or self._counts["ran"])

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._is_on() and not self._counts["calls"] and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not self._is_on():
            return
        from compmode.printing import one_line
        from compmode.reports.summary import count, imprecise_lines

        calls, tests, idle = (self._counts[name] for name in ("calls", "tests", "idle"))
        if not calls:
            terminalreporter.write_line(
                "compmode: NOTHING WAS CHECKED, so this session fails. Run the tests on the accelerator, or "
                "set COMPMODE_DEVICES=cpu to check CPU kernels",
                red=True,
                bold=True,
            )
            return
        text = f"compmode: {count(calls, 'op call')} checked in {count(tests - idle, 'test')}"
        terminalreporter.write_line(text + (f"; {count(idle, 'test')} checked nothing" if idle else ""))
        for line in imprecise_lines(self._imprecise):
            terminalreporter.write_line(f"compmode: {one_line(line)}", yellow=True)
        for pattern in sorted(self._known - self._deviated):
            terminalreporter.write_line(f"compmode: known deviation {pattern!r} looks fixed", yellow=True)
