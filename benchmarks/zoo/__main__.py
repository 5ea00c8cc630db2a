"""Score compmode and the usual thresholds.

Exits 1 under 99% caught as failures, or on any false alarm, as wrapped ops or as ATen ops.
"""

import argparse
import sys
from collections import Counter
from fnmatch import fnmatchcase

from loguru import logger

from .aten import graded_as_aten_op
from .families import KERNELS
from .kernel import BEYOND_VALUES
from .rules import BASELINES, Grade, graded_as_wrapped_op, rate
from .sampling import candidates

REQUIRED_CATCH_RATE = 0.99
WRAPPED, ATEN = "compmode", "compmode, as ATen ops"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.zoo", description=__doc__)
    parser.add_argument("--seeds", type=int, default=10, help="how many seeds to run, from 0 (default 10)")
    parser.add_argument("--only", default="*", metavar="GLOB", help="kernel names, such as 'softmax_*'")
    options = parser.parse_args(argv)
    kernels = [kernel for kernel in KERNELS if fnmatchcase(kernel.name, options.only)]
    if not kernels:
        parser.error(f"no kernel matches {options.only!r}")
    if options.seeds < 1:
        parser.error(f"--seeds must be at least 1, got {options.seeds}")
    logger.disable("compmode")

    scored, dropped = [], 0
    for seed in range(options.seeds):
        for trial, counts in candidates(seed, kernels):
            if counts:
                scored.append((trial.kernel, str(trial), _grades(trial)))
            else:
                dropped += 1

    faults = sum(kernel.faulty for kernel in kernels)
    faulty_draws = dropped + sum(kernel.faulty for kernel, _, _ in scored)
    print(f"{faults} faulty and {len(kernels) - faults} healthy kernels; seeds: {options.seeds}.")
    print(f"{len(scored)} trials. Faulty draws dropped as too small: {rate(dropped, faulty_draws)}.")
    _table(
        "Trials that a comparison of values can judge", [s for s in scored if s[0].kind not in BEYOND_VALUES]
    )
    kinds = "; ".join(kind.value for kind in BEYOND_VALUES)
    _table(f"Trials that it cannot ({kinds})", [s for s in scored if s[0].kind in BEYOND_VALUES])
    print(f"\n`{ATEN}` has only the trials whose golden is one ATen op.")
    met = [_totals(name, scored) for name in (WRAPPED, ATEN)]  # both are printed
    return int(not all(met))


def _grades(trial):
    try:
        grades = {WRAPPED: graded_as_wrapped_op(trial), ATEN: graded_as_aten_op(trial)}
        return grades | {
            name: Grade.WRONG if rule(trial) else Grade.RIGHT for name, rule in BASELINES.items()
        }
    except Exception as error:
        raise RuntimeError(f"a rule crashed on {trial}") from error


def _tally(name, scored):
    """The rule's grades of the faulty trials, and of the healthy ones."""
    return (
        Counter(grades[name] for kernel, _, grades in scored if kernel.faulty == faulty and grades[name])
        for faulty in (True, False)
    )


def _table(title, scored):
    print(f"\n{title}:\n\n| rule | faults caught | false alarms |\n|---|---|---|")
    for name in (WRAPPED, ATEN, *BASELINES):
        caught, false = (rate(grades[Grade.WRONG], grades.total()) for grades in _tally(name, scored))
        print(f"| {name} | {caught} | {false} |")


def _totals(name, scored):
    """Print compmode's figures on all trials, and say whether they are good enough."""
    faulty, healthy = _tally(name, scored)
    print(f"\n{name}, on all trials:")
    print(f"  faults caught as failures: {rate(faulty[Grade.WRONG], faulty.total())}")
    print(f"  false alarms: {rate(healthy[Grade.WRONG], healthy.total())}")
    print(f"  healthy trials listed as imprecise: {rate(healthy[Grade.IMPRECISE], healthy.total())}")
    print(f"  unchecked: {faulty[Grade.UNCHECKED]} faulty, {healthy[Grade.UNCHECKED]} healthy")
    for kernel, trial, grades in sorted(scored, key=lambda each: each[1]):
        if grades[name] and (grades[name] is Grade.WRONG) != kernel.faulty:
            print(f"- missed ({grades[name].value}): {trial}" if kernel.faulty else f"- false alarm: {trial}")
    return faulty[Grade.WRONG] >= REQUIRED_CATCH_RATE * faulty.total() and not healthy[Grade.WRONG]


if __name__ == "__main__":
    sys.exit(main())
