"""For cases that need a process of their own."""

import os
import subprocess
import sys
from pathlib import Path


def run_cases(name, **variables):
    """Runs a file beside this one under pytest, without the conftest and so without the simulator."""
    cases = Path(__file__).with_name(name)
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", cases],
        cwd=cases.parents[2],
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout
