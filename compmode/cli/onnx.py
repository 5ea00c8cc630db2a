"""`compmode onnx compare` and `compmode onnx conformance`."""

from __future__ import annotations

import argparse
import contextlib
import re
from typing import Any

from compmode.cli import run, suites, targets
from compmode.config import sources
from compmode.errors import ConfigError, MismatchError, UncheckedError
from compmode.onnx import require_onnx
from compmode.onnx.runtime import DEFAULT_TIMEOUT, Runtime, seconds
from compmode.printing import one_line
from compmode.records import shown_path
from compmode.reports import outcomes, terminal
from compmode.reports.summary import count

_RUNTIMES = (
    "onnxruntime[:PROVIDER[,OPTION=VALUE...]], openvino[:DEVICE], tract, wonnx, reference, "
    "or a Backend as MODULE[:CLASS]"
)
_OPTIONS = (
    "on_mismatch",
    "levels",
    "precision",
    "compute",
    "profile",
    "checker",
    "max_drift",
    "include",
    "exclude",
    "require",
    "known",
    "repair",
    "fallback",
    "report",
    "report_budget",
)
_MOST_LISTED = 20


def configure(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, purpose, configure_command in (
        ("compare", "check a model on a runtime, node by node and then whole", _configure_compare),
        ("conformance", "run ONNX's official node cases on a runtime", _configure_conformance),
    ):
        command = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        command.add_argument("--runtime", metavar="NAME", required=True, help=_RUNTIMES)
        command.add_argument(
            "--timeout",
            metavar="SECONDS",
            default=DEFAULT_TIMEOUT,
            help="for one node (default: %(default)g)",
        )
        configure_command(command)


def _configure_compare(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 ok; 1 mismatch; 2 nodes unchecked, or bad use."
    parser.add_argument("model", metavar="MODEL", help="an .onnx file")
    parser.add_argument(
        "--reference", metavar="NAME", help="any runtime (default: ONNX's ReferenceEvaluator)"
    )
    for flags, metavar, purpose in (
        (("--inputs", "--input"), "[NAME=]FILE", "a .npz, .npy or .pb file, or a test-data folder"),
        (("--shape",), "NAME=SIZES", "of a generated input, as x=2x3, or of a named dimension, as batch=4"),
        (("--range",), "NAME=LOW:HIGH", "of a generated input's values, both ends included"),
    ):
        parser.add_argument(*flags, metavar=metavar, action="append", default=[], help=purpose)
    parser.add_argument("--seed", metavar="N", type=int, help="for generated inputs (default: 0)")
    run.add_options(parser, _OPTIONS)
    parser.set_defaults(action=_compare)


def _configure_conformance(parser: argparse.ArgumentParser) -> None:
    suites.configure(parser, "ops or case names")
    parser.set_defaults(action=_conformance)


def _compare(arguments: argparse.Namespace) -> int:
    given: dict[str, Any] = run.given_options(arguments)
    given["report"] = sources.resolve(given).options.report or targets.DEFAULT_FOLDER
    options, timeout = sources.resolve(given).options, seconds(arguments.timeout, "--timeout")
    shapes = dict(map(_shape, arguments.shape))
    ranges = dict(map(_range, arguments.range))
    require_onnx()
    from compmode.onnx.inputs import completed
    from compmode.onnx.model import Model

    model = Model(arguments.model)
    feeds = completed(model, arguments.inputs or None, arguments.seed, shapes, ranges)
    # These import torch, which takes seconds, so bad input is refused first.
    from compmode.onnx import comparing
    from compmode.session.session import Session

    with comparing.started(model, arguments.runtime, arguments.reference, timeout) as (runtime, references):
        session = Session(options, quiet=True)
        listed = (
            f"{name} {v.dtype}{list(v.shape)}" if hasattr(v, "dtype") else name for name, v in feeds.items()
        )
        print(
            one_line(
                f"{count(len(model.nodes), 'node')} on {runtime.name}; inputs: {', '.join(listed) or 'none'}"
            ),
            flush=True,
        )
        with terminal.progress("nodes") as progress, contextlib.suppress(MismatchError, UncheckedError):
            comparing.run(session, model, feeds, runtime, references, progress)
    found = session.run
    for mismatch in found.culprits[:_MOST_LISTED] or found.mismatches[:1]:
        print("\n" + str(mismatch))
    print("\n" + found.summary())
    if session.reporting.is_on:
        print(f"\nto see the report: compmode show {shown_path(given['report'])}")
    return 1 if found.mismatches else 0 if found.ok else 2


def _shape(text: str) -> tuple[str, list[int]]:
    """As x=2x3, and as other tools write it: x:2x3, x=2,3 or x:[2, 3]."""
    match = re.fullmatch(
        r"\s*(.+?)\s*[=:]\s*[\[(]?\s*((?:\d+\s*[x,X\N{MULTIPLICATION SIGN}]\s*)*\d*)\s*[\])]?\s*", text
    )
    if match is None:
        raise ConfigError(f"--shape: expected a name and sizes, such as x=2x3, got {text!r}")
    return match[1], [int(size) for size in re.findall(r"\d+", match[2])]


def _range(text: str) -> tuple[str, tuple[float, ...]]:
    name, _, span = text.rpartition("=")
    with contextlib.suppress(ValueError):
        ends = [end.strip() for end in re.split(r"[:,]|\.\.", span.strip(" []"))]
        if name.strip() and len(ends) == 2:
            return name.strip(), tuple(int(end) if end.lstrip("-").isdigit() else float(end) for end in ends)
    raise ConfigError(f"--range: expected a name and two numbers, such as ids=0:99, got {text!r}")


def _conformance(arguments: argparse.Namespace) -> int:
    command = suites.Command(outcomes.CONFORMANCE, arguments)
    require_onnx()
    import onnx

    from compmode.onnx import conformance

    with Runtime(arguments.runtime, seconds(arguments.timeout, "--timeout")) as runtime:
        runtime.start()
        cases = conformance.cases(*command.patterns)
        command.require_known(case.name for _, case in cases)
        with terminal.progress("cases") as progress:
            found = conformance.run(runtime, cases, progress)
    rows = {**outcomes.by_op(command.suite, found), "total": outcomes.totals(command.suite, found)}
    table = suites.table(
        command.suite.statuses, {op: list(map(suites.number, row.values())) for op, row in rows.items()}
    )
    return command.finish(found, {"runtime": runtime.name, "onnx": onnx.__version__}, table)
