"""The `compmode` command."""

from __future__ import annotations

import argparse
import importlib.metadata
import sys
from collections.abc import Sequence

from compmode.errors import CompmodeError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="compmode", description="Find the op that makes a model wrong.")
    parser.add_argument("--version", action="version", version=importlib.metadata.version("compmode"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("demo", help="find a fault planted in a simulated device").set_defaults(run=_demo)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except CompmodeError as error:
        print(f"compmode: {error}", file=sys.stderr)
        return 2


def _demo(arguments: argparse.Namespace) -> int:
    from loguru import logger

    from compmode import demo

    # This command is the host program, so the logger is its own to set up.
    logger.remove()
    logger.add(sys.stdout, format="<level>{message}</level>", level="INFO")
    return 0 if demo.run() else 1
