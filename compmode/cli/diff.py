"""`compmode diff`."""

from __future__ import annotations

import argparse

from compmode.cli import targets
from compmode.reports import diff, terminal
from compmode.reports.store import merging


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 nothing got worse; 1 something did; 2 no full comparison, or bad use."
    parser.add_argument("before", metavar="A", help=targets.HELP)
    parser.add_argument("after", metavar="B", help="the same, for the later one")
    parser.set_defaults(action=_diff)


def _diff(arguments: argparse.Namespace) -> int:
    before, after = (merging.load(*targets.resolve(text)) for text in (arguments.before, arguments.after))
    found = diff.compare(before, after)
    terminal.changes(found)
    return found.exit_status
