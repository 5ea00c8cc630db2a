"""Score compmode and the usual thresholds on other people's kernels.

Exits 1 on a false alarm or an unchecked healthy case, if over 10% of the healthy cases are listed as
imprecise, or if under 97% of the mutants are caught, by default or under compute="float32". A half of
the second set is held to more: 97% of its mutants must fail by default, and 99% must be caught.
"""

import argparse
import sys
from collections import Counter
from dataclasses import replace
from fnmatch import fnmatchcase

from loguru import logger

from ..zoo.rules import BASELINES, Grade, rate
from . import fields, labels, libraries
from .case import Case
from .fields import accuracy
from .scoring import baselines_that_flag, verdict

REQUIRED_CATCH_RATE = 0.97
REQUIRED_OF_A_HALF = 0.99
MOST_LISTED = 0.1


class Score:
    counts = staticmethod(labels.counts)

    def __init__(self, verbose: bool, compute: bool):
        self.verbose, self.compute = verbose, compute
        self.healthy, self.mutants, self.strict = Counter(), Counter(), Counter()
        self.flagged, self.twin_fails = Counter(), Counter()
        self.caught = self.dropped = 0
        self.effective = set()

    def add(self, twin: Case) -> None:
        """Score a healthy case and its mutants, with a line for each that went amiss."""
        labels.require_same_function(twin)
        healthy = verdict(twin)
        self.healthy[healthy.grade] += 1
        self.flagged.update((name, False) for name in baselines_that_flag(twin, twin))
        amiss = {Grade.WRONG: "false alarm", Grade.IMPRECISE: "listed", Grade.UNCHECKED: "unchecked"}
        self._say(amiss.get(healthy.grade), twin, healthy)

        counted = []
        for mutant in twin.kernel.mutants:
            case = replace(twin, mutant=mutant)
            if labels.changes_anything(case, twin):
                self.effective.add(mutant)
            if self.counts(case, twin):
                counted.append(case)
            else:
                self.dropped += 1
                if self.verbose:
                    print(f"- dropped: {case}")
        for case in counted:
            found = verdict(case)
            listed_alone = found.grade is Grade.IMPRECISE and healthy.grade is Grade.RIGHT
            caught = found.grade is Grade.WRONG or listed_alone
            self.caught += caught
            self.mutants[found.grade] += 1
            self.twin_fails["default"] += found.grade is healthy.grade is Grade.WRONG
            self.flagged.update((name, True) for name in baselines_that_flag(case, twin))
            self._say(None if caught else f"missed ({found.grade.value})", case, found)
        if self.compute and counted:
            self._add_strict(twin, counted)

    def _add_strict(self, twin, mutants):
        healthy = verdict(twin, compute="float32")
        for case in mutants:
            found = verdict(case, compute="float32")
            self.strict[found.grade] += 1
            self.twin_fails["strict"] += found.grade is healthy.grade is Grade.WRONG
            if found.grade is not Grade.WRONG:
                self._say(f'missed under compute="float32" ({found.grade.value})', case, found)

    def _say(self, what, case, found):
        if what or (self.verbose and found.details):
            print(f"- {what or 'caught'}: {case}", flush=True)
        if self.verbose:
            for detail in found.details:
                print(f"    {detail}", flush=True)

    def report(self) -> None:
        healthy, mutants = self.healthy.total(), self.mutants.total()
        alarms = rate(self.healthy[Grade.WRONG], healthy)
        print(f"\n{healthy} healthy cases and {mutants} mutants; {self.dropped} more dropped as too small.\n")
        print(f"false alarms: {alarms}")
        print(f"healthy cases listed as imprecise: {rate(self.healthy[Grade.IMPRECISE], healthy)}")
        print(f"mutants that fail, or are listed while their twin is not: {rate(self.caught, mutants)}")
        print(f"  {self.mutants[Grade.WRONG]} fail; the twin fails too for {self.twin_fails['default']}")
        if self.compute:
            print(f'mutants that fail under compute="float32": {rate(self.strict[Grade.WRONG], mutants)}')
            print(f"  the twin fails too for {self.twin_fails['strict']}")
        print(f"unchecked: {self.healthy[Grade.UNCHECKED]} healthy, {self.mutants[Grade.UNCHECKED]} mutants")
        print("\n| rule | mutants caught | false alarms |\n|---|---|---|")
        print(f"| compmode | {rate(self.caught, mutants)} | {alarms} |")
        for name in BASELINES:
            caught, false = rate(self.flagged[name, True], mutants), rate(self.flagged[name, False], healthy)
            print(f"| {name} | {caught} | {false} |")

    @property
    def met(self) -> bool:
        required = REQUIRED_CATCH_RATE * self.mutants.total()
        return (
            self.healthy[Grade.WRONG] == self.healthy[Grade.UNCHECKED] == 0
            and self.healthy[Grade.IMPRECISE] <= MOST_LISTED * self.healthy.total()
            and self.caught >= required
            and (not self.compute or self.strict[Grade.WRONG] >= required)
        )


class HalfScore(Score):
    """The score of one half of the second set."""

    counts = staticmethod(accuracy.counts)

    def add(self, twin: Case) -> None:
        accuracy.require_accurate(twin)
        super().add(twin)

    def report(self) -> None:
        super().report()
        print(f"\nmutants that fail by default: {rate(self.mutants[Grade.WRONG], self.mutants.total())}")

    @property
    def met(self) -> bool:
        return (
            super().met
            and self.mutants[Grade.WRONG] >= REQUIRED_CATCH_RATE * self.mutants.total()
            and self.caught >= REQUIRED_OF_A_HALF * self.mutants.total()
        )


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.outside", description=__doc__)
    parser.add_argument(
        "--set", choices=["first", *fields.HALVES], default="first", help="or a group of the second set"
    )
    parser.add_argument("--part", choices=["a", "b"], help="a is for development, b held out (default both)")
    parser.add_argument("--only", action="append", metavar="GLOB", help="such as 'liger.*'; may be repeated")
    parser.add_argument("--skip", default="", metavar="GLOB", help="kernels to leave out")
    parser.add_argument("--seeds", type=int, default=1, help="how many seeds to run, from 0 (default 1)")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--no-compute", action="store_true", help='leave out compute="float32"')
    parser.add_argument("-v", "--verbose", action="store_true", help="print what compmode said of each case")
    options = parser.parse_args(argv)
    if options.seeds < 1:
        parser.error(f"--seeds must be at least 1, got {options.seeds}")
    first = options.set == "first"
    kernels = libraries.load(options.device) if first else fields.load(options.set)
    kernels = [kernel for kernel in kernels if options.part in (None, kernel.part)]
    kernels = [kernel for kernel in kernels if not fnmatchcase(kernel.name, options.skip)]
    globs = options.only or ["*"]
    for glob in globs:
        if not any(fnmatchcase(kernel.name, glob) for kernel in kernels):
            parser.error(f"no kernel matches {glob!r}")
    kernels = [kernel for kernel in kernels if any(fnmatchcase(kernel.name, glob) for glob in globs)]
    for kernel in kernels:
        for mutant in kernel.mutants:
            _ = mutant.patch  # a stale substitution should stop the run at its start

    logger.disable("compmode")
    score = (Score if first else HalfScore)(options.verbose, not options.no_compute)
    for seed in range(options.seeds):
        for kernel in kernels:
            for dtype in kernel.dtypes:
                case = Case(kernel, dtype, seed, options.device)
                try:
                    score.add(case)
                except Exception as error:
                    raise RuntimeError(f"crashed on {case}, or on a mutant of it") from error
    score.report()
    if idle := [f"{k.name} [{m.name}]" for k in kernels for m in k.mutants if m not in score.effective]:
        raise RuntimeError(f"these substitutions changed no result in any dtype: {', '.join(idle)}")
    return int(not score.met)


if __name__ == "__main__":
    sys.exit(main())
