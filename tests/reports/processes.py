"""Runs scripts that use `making`."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PRELUDE = "import os, sys, signal\nfrom tests.reports.making import *\n"


def environment(**variables):
    inherited = {name: value for name, value in os.environ.items() if "COMPMODE" not in name}
    return {**inherited, "PYTHONPATH": str(ROOT), **variables}


def script(folder, source):
    path = folder / "script.py"
    path.write_text(PRELUDE + source)
    return [sys.executable, str(path)]


def run(folder, command, **variables):
    return subprocess.run(
        command, cwd=folder, env=environment(**variables), capture_output=True, text=True, timeout=300
    )
