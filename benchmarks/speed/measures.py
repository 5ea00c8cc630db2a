"""Clocks and gauges."""

import contextlib
import ctypes
import gc
import re
import time
from pathlib import Path

import torch
from loguru import logger

import compmode

_MOST_ROUNDS = 5
_ENOUGH_SECONDS = 20  # no further round starts after this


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


def scratch_of(work):
    """By how many MB the process grows at its peak."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed earlier would be used again unseen
    before = megabytes()
    reset_peak()
    work()
    return megabytes("VmHWM") - before


def added(plain, wide, steps=1, run=passing, **options):
    """For each of a run's first steps, its time less the plain step's, in runs of `wide`; and that unit."""
    plain(), wide()
    with passing(devices="cpu"):  # imports are paid for once in a process
        torch.randn(64, 64).softmax(1).sum()
    rounds, start = [], time.process_time()
    while len(rounds) < _MOST_ROUNDS and time.process_time() - start < _ENOUGH_SECONDS:
        times = [seconds(plain), seconds(wide)]
        with run(**{"devices": "cpu", **options}):
            rounds.append(times + [seconds(plain) for _ in range(steps)])
    unchecked, unit, *checked = map(min, zip(*rounds, strict=True))
    return [(each - unchecked) / unit for each in checked], unit


def added_row(case, targets, plain, wide, steps=1, **options):
    found, unit = added(plain, wide, steps, **options)
    measured = f"adds {found[-1]:.2f} goldens of {unit:.2g} s"
    measured += f"; {found[0]:.2f} in a run's first step" if steps > 1 else ""
    return case, measured, "; then ".join(map(str, targets)), max(found[0], found[-1]) <= targets[0]
