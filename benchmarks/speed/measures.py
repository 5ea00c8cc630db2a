"""Clocks and gauges."""

import contextlib
import re
import time
from pathlib import Path

from loguru import logger

import compmode


def seconds(work):
    """CPU time, the kernel's share included, which other processes disturb less than the wall clock."""
    start = time.process_time()
    work()
    return time.process_time() - start


def side_by_side(rounds, **contenders):
    """Each contender's best time. They take turns, and other work on the host can only add to a time."""
    found = [{name: run() for name, run in contenders.items()} for _ in range(rounds)]
    return {name: min(each[name] for each in found) for name in contenders}


@contextlib.contextmanager
def passing(**options):
    """A quiet run that has to pass: a figure means nothing if the ops went unchecked."""
    logger.disable("compmode")
    with compmode.comparison_mode(**options) as run:
        yield run
    if not run.ok:
        raise RuntimeError(run.summary())


def megabytes(field="VmRSS"):
    """This process's resident memory, or with "VmHWM" its peak. Linux only."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def reset_peak():
    Path("/proc/self/clear_refs").write_text("5")
