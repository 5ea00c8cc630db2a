"""`compmode show` and `compmode diff`."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from compmode.cli import targets
from compmode.errors import ConfigError
from compmode.printing import one_line
from compmode.records import shown_path
from compmode.reports import diff, exports, terminal
from compmode.reports.findings import Findings
from compmode.reports.store import merging
from compmode.reports.store.connection import ReportError, blaming

_FORMATS = ("json", "junit", "html")
_NO_FILE = "-"
_VALUES_FOLDER = Path("compmode-diff")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 ok; 1 mismatch; 2 ops unchecked, nothing checked, unfinished, or bad use."
    parser.add_argument(
        "report",
        metavar="REPORT",
        nargs="?",
        default="",
        help=f"{targets.HELP} (default: the report option, or {targets.DEFAULT_FOLDER})",
    )
    parser.add_argument("--list", action="store_true", help="list the invocations, or with @N its runs")
    parser.add_argument("--run", metavar="N", type=int, help="only this run")
    for name, purpose in (
        ("json", "JSON, into FILE or in place of the table"),
        ("junit", "JUnit XML, into FILE or in place of the table"),
        ("html", "an HTML page, into FILE or the report's folder"),
    ):
        parser.add_argument(f"--{name}", metavar="FILE", nargs="?", const=_NO_FILE, help=purpose)
    parser.set_defaults(action=_show)


def _show(arguments: argparse.Namespace) -> int:
    outputs = _outputs(arguments)
    target = targets.resolve(arguments.report)
    with blaming(target.file):
        return _show_target(arguments, target, outputs)


def _show_target(arguments: argparse.Namespace, target: targets.Target, outputs: dict[str, str]) -> int:
    if arguments.list:
        if outputs or arguments.run is not None:
            raise ConfigError("--list takes no other flag")
        listed = merging.invocations(target.file)
        listed = [item for item in listed if target.invocation in (None, item.id)]
        if not listed:
            raise ReportError(f"{target.file} holds no {'such invocation' if target.invocation else 'run'}")
        if target.invocation is None:
            terminal.list_invocations(listed)
        else:
            terminal.list_runs(listed[0])
        return 0

    found = merging.load(target.file, target.invocation, arguments.run)
    printed = False
    for name, render in (("json", exports.as_json), ("junit", exports.as_junit)):
        if outputs.get(name) == _NO_FILE:
            sys.stdout.write(render(found))
            printed = True
        elif name in outputs:
            exports.write_whole(Path(outputs[name]), render(found))
    if not printed:
        terminal.show(found)
    if "html" in outputs:
        path = write_page(found, None if outputs["html"] == _NO_FILE else Path(outputs["html"]))
        print(f"\nreport: {shown_path(path)}", file=sys.stderr if printed else sys.stdout)
    return found.exit_status


def write_page(found: Findings, path: Path | None = None) -> Path:
    from compmode.reports import page  # jinja2 is slow to import, and most calls do not need it

    if path is None and not os.access(found.path.parent, os.W_OK):
        path = Path(page.name(found))
    return page.write(found, path)


def _outputs(arguments: argparse.Namespace) -> dict[str, str]:
    outputs = {name: getattr(arguments, name) for name in _FORMATS if getattr(arguments, name) is not None}
    for name, value in outputs.items():
        if _names_a_report(value):
            if arguments.report:
                raise ConfigError(f"--{name} needs a file to write, and {value} is a folder or a report")
            arguments.report, outputs[name] = value, _NO_FILE  # `show --json REPORT`
    if outputs.get("json") == outputs.get("junit") == _NO_FILE:
        raise ConfigError("--json and --junit cannot both print: give one of them a file")
    return outputs


def _names_a_report(text: str) -> bool:
    path, _ = targets.split(text)
    if not path or os.path.isdir(path) or path.endswith(("/", ".sqlite")):
        return True
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return file.read(15) == b"SQLite format 3"


def configure_diff(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 nothing got worse; 1 something did; 2 no full comparison, or bad use."
    parser.add_argument("before", metavar="A", help=targets.HELP)
    parser.add_argument("after", metavar="B", help="the same, for the later one")
    parser.add_argument(
        "--values", action="store_true", help="compare what `--record` saved, module by module"
    )
    parser.add_argument(
        "--report", metavar="FOLDER", type=Path, help=f"for --values (default: {_VALUES_FOLDER})"
    )
    parser.set_defaults(action=_diff)


def _diff(arguments: argparse.Namespace) -> int:
    if arguments.report and not arguments.values:
        raise ConfigError("--report goes with --values")
    sides = [targets.resolve(text) for text in (arguments.before, arguments.after)]
    with blaming(*(side.file for side in sides)):
        before, after = (merging.load(*side) for side in sides)
        if arguments.values:
            return _diff_values(before, after, arguments.report or _VALUES_FOLDER)
        found = diff.compare(before, after)
        terminal.changes(found)
        return found.exit_status


def _diff_values(before: Findings, after: Findings, folder: Path) -> int:
    from compmode.modules import diffing, loading  # they need torch

    found, out = diffing.compare(loading.load(before), loading.load(after)), terminal.Terminal()
    for line in found.lines():
        out.line(one_line(line))
    if page := diffing.write_report(
        found, folder, f"A is {before.path.parent}, and B is {after.path.parent}"
    ):
        out.line(f"report: {shown_path(page)}")
    return found.exit_status
