"""What the commands that run a suite of cases share: their flags, their table and their exit status."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from compmode.config import values
from compmode.errors import ConfigError
from compmode.printing import one_line
from compmode.reports import exports, outcomes
from compmode.reports.outcomes import Outcome, Suite
from compmode.reports.summary import count

_PRINT = "-"
_MOST_LISTED = 20


def configure(parser: argparse.ArgumentParser, patterns: str) -> None:
    parser.epilog = "Exit status: 0 ok; 1 a wrong or crashed case, or a regression; 2 no pass, or bad use."
    for name in ("include", "exclude"):
        parser.add_argument(f"--{name}", metavar="PATTERNS", action="append", default=[], help=patterns)
    parser.add_argument(
        "--baseline", metavar="FILE", type=Path, help="an earlier --json: fail only on regressions"
    )
    for name, purpose in (("json", "JSON"), ("junit", "JUnit XML")):
        parser.add_argument(
            f"--{name}",
            metavar="FILE",
            nargs="?",
            const=_PRINT,
            help=f"{purpose}, into FILE or in place of the table",
        )


def number(value: int) -> str:
    return f"{value:,}" if value else "-"


def table(heads: Sequence[str], rows: Mapping[str, Sequence[str]]) -> list[str]:
    width = max(map(len, rows))
    return [
        f"{name:{width}}" + "".join(f"{cell:>13}" for cell in cells)
        for name, cells in [("op", heads), *rows.items()]
    ]


class Command:
    """Making one refuses bad flags, before a long run."""

    def __init__(self, suite: Suite, arguments: argparse.Namespace) -> None:
        if arguments.json == arguments.junit == _PRINT:
            raise ConfigError("--json and --junit cannot both print: give one of them a file")
        for target in (arguments.json, arguments.junit):
            if target not in (None, _PRINT) and Path(target).is_dir():
                raise ConfigError(f"cannot write {target}: it is a folder")
        self.suite, self._arguments = suite, arguments
        self.patterns = [values.names(",".join(given)) for given in (arguments.include, arguments.exclude)]
        self._baseline = (
            None if arguments.baseline is None else outcomes.read_baseline(suite, arguments.baseline)
        )

    def require_known(self, cases: Iterable[str]) -> None:
        if self._baseline is not None and not any(case in self._baseline for case in cases):
            path = self._arguments.baseline
            raise ConfigError(f"the baseline {path} has none of these cases, so it would allow anything")

    def finish(
        self,
        found: Sequence[Outcome],
        about: Mapping[str, str],
        lines: Sequence[str],
        closing: Callable[[Sequence[Outcome]], str] = lambda _: "",
    ) -> int:
        """`about` starts with what was tested. `closing` gives a last line, on the cases that fail."""
        arguments, baseline = self._arguments, self._baseline
        failures = outcomes.failures(found, baseline)
        if _PRINT not in (arguments.json, arguments.junit):
            said = [*self._listed(found, failures), *filter(None, [closing(failures)])]
            print("\n".join(lines) + "\n" + "".join(f"\n{one_line(line)}" for line in said))
        for target, text in (
            (arguments.json, outcomes.as_json(self.suite, found, about, baseline)),
            (arguments.junit, outcomes.as_junit(self.suite, found, next(iter(about.values())), baseline)),
        ):
            if target == _PRINT:
                sys.stdout.write(text)
            elif target is not None:
                exports.write_whole(Path(target), text)
        return 1 if failures else 0 if baseline is not None or outcomes.passes(found) else 2

    def _listed(self, found: Sequence[Outcome], failures: Sequence[Outcome]) -> list[str]:
        baseline = self._baseline
        lines = [
            f"{o.case}: {f'was {baseline[o.case]}, now ' if baseline else ''}{o.status}: {o.detail}"
            for o in failures
        ]
        if baseline is not None:
            better, new = outcomes.improvements(found, baseline), sum(o.case not in baseline for o in found)
            lines.append(
                f"{count(len(failures), 'regression')}; {len(better):,} better than the baseline, {new:,} new"
            )
        elif len(lines) > _MOST_LISTED:
            lines[_MOST_LISTED:] = [
                f"... and {len(lines) - _MOST_LISTED:,} more: see --json, or narrow with --include"
            ]
        return lines
