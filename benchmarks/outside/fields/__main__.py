"""Check the second set's labels and count its rows, without asking compmode."""

import argparse
from collections import Counter
from dataclasses import replace

from .. import labels
from ..case import Case
from . import FIELDS, HALVES, accuracy, load


def count(half: str) -> tuple[Counter, Counter]:
    """The healthy rows and the faulty ones, each by field, by dtype and in all."""
    healthy, faulty = Counter(), Counter()
    for kernel in load(half):
        for dtype in kernel.dtypes:
            twin = Case(kernel, dtype, 0, "cpu")
            labels.require_same_function(twin)
            accuracy.require_accurate(twin)
            faults = sum(accuracy.counts(replace(twin, mutant=mutant), twin) for mutant in kernel.mutants)
            for key in (kernel.name.partition(".")[0], dtype, "all"):
                healthy[key] += 1
                faulty[key] += faults
    return healthy, faulty


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", choices=list(HALVES), help="check only this group")
    chosen = parser.parse_args().set
    print("| group | rows | healthy | faulty |\n|---|---|---|---|")
    for half in [chosen] if chosen else HALVES:
        healthy, faulty = count(half)
        for key in (*FIELDS, *accuracy.LIMITS, "all"):
            print(f"| {half} | {key} | {healthy[key]} | {faulty[key]} |")
