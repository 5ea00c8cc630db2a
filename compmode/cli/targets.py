"""How a command line names a report: `PATH`, or `PATH@N` for its invocation N."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple

from compmode.config import sources
from compmode.reports.store import reading

DEFAULT_FOLDER = sources.DEFAULT_FOLDER
HELP = "a report's folder or file; add @N for its invocation N instead of the latest"


class Target(NamedTuple):
    file: Path
    invocation: int | None


def default_folder() -> Path:
    return sources.resolve({}).options.report or DEFAULT_FOLDER


def split(text: str) -> tuple[str, int | None]:
    numbered = re.fullmatch(r"(.*)@([0-9]{1,18})", text, re.DOTALL)
    if numbered is None or os.path.exists(text):
        return text, None
    return numbered[1], int(numbered[2])


def resolve(text: str) -> Target:
    path, invocation = split(text)
    return Target(reading.locate(Path(path).expanduser() if path else default_folder()), invocation)
