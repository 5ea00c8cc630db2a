"""Sweeps the zoo's kernels, which were written for another benchmark, each from one ordinary example.

A faulty kernel counts if it is right on its example. Exits 1 if under 90% of those are found, or on an alarm
for a healthy kernel that claims every dtype and range of values.
"""

import argparse
import random
import sys
from fnmatch import fnmatchcase

import torch
from loguru import logger

import compmode
from benchmarks.zoo.families import KERNELS
from benchmarks.zoo.inputs import FLOATS, RANGES, Draw
from benchmarks.zoo.kernel import BEYOND_VALUES, Trial
from benchmarks.zoo.rules import Grade, graded_as_wrapped_op, rate

REQUIRED = 0.9
DRAWS = 12


def example_of(kernel):
    """The first draw of normal values that it gets right, with contiguous tensors in its widest dtype."""
    for seed in range(DRAWS):
        dtype = kernel.dtypes[0]
        args = kernel.make_args(Draw(torch.Generator().manual_seed(seed), dtype, "normal"))
        args = tuple(
            x.clone(memory_format=torch.contiguous_format) if torch.is_tensor(x) else x for x in args
        )
        trial = Trial(kernel, dtype, "normal", seed, args)
        if graded_as_wrapped_op(trial) is Grade.RIGHT:
            return trial.fresh_args()
    return None


def failure(kernel, example, seconds):
    op = compmode.operation(mutates=kernel.mutates)(kernel.kernel)
    try:
        compmode.sweep(op, kernel.golden, *example, seconds=seconds, on_mismatch="raise")
    except compmode.MismatchError as error:
        return error.mismatch
    return None


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweeps", description=__doc__)
    parser.add_argument("--only", default="*", metavar="GLOB")
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--count", type=int, default=25, help="of each kind, chosen at random")
    parser.add_argument("--skip", type=int, default=0, help="as many of each kind first, to get new ones")
    options = parser.parse_args(argv)
    logger.disable("compmode")
    kernels = [kernel for kernel in KERNELS if fnmatchcase(kernel.name, options.only)]
    random.Random(0).shuffle(kernels)
    tried, failed, seen = {True: 0, False: 0}, {True: 0, False: 0}, {True: 0, False: 0}
    for kernel in kernels:
        is_general = (kernel.dtypes, kernel.ranges) == (FLOATS, RANGES) and kernel.kind not in BEYOND_VALUES
        if tried[kernel.faulty] == options.count or not (kernel.faulty or is_general):
            continue
        if (example := example_of(kernel)) is None:
            continue
        seen[kernel.faulty] += 1
        if seen[kernel.faulty] <= options.skip:
            continue
        found = failure(kernel, example, options.seconds)
        tried[kernel.faulty] += 1
        failed[kernel.faulty] += found is not None
        if kernel.faulty != (found is not None):
            print(f"- {'missed' if kernel.faulty else 'alarm'}: {kernel.name}\n{found or ''}", flush=True)
    print(f"faulty kernels found: {rate(failed[True], tried[True])}")
    print(f"healthy kernels with an alarm: {rate(failed[False], tried[False])}")
    return int(failed[True] < REQUIRED * tried[True] or failed[False] > 0)


if __name__ == "__main__":
    sys.exit(main())
