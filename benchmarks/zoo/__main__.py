"""Score compmode and the usual thresholds. Exits 1 under 99% caught, or on any false alarm."""

import argparse
import sys
from collections import Counter
from fnmatch import fnmatchcase

from .families import KERNELS
from .rules import RULES
from .sampling import candidates

REQUIRED_CATCH_RATE = 0.99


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

    totals, alarms, wrong, dropped = Counter(), Counter(), [], 0
    for seed in range(options.seeds):
        for trial, counts in candidates(seed, kernels):
            if not counts:
                dropped += 1
                continue
            faulty = trial.kernel.faulty
            totals[faulty] += 1
            for name, rule in RULES.items():
                try:
                    flagged = rule(trial)
                except Exception as error:
                    raise RuntimeError(f"{name} crashed on {trial}") from error
                alarms[name, faulty] += flagged
                if name == "compmode" and flagged != faulty:
                    wrong.append(f"- {'missed' if faulty else 'false alarm'}: {trial}")

    faults = sum(kernel.faulty for kernel in kernels)
    print(f"{faults} faulty and {len(kernels) - faults} healthy kernels; seeds: {options.seeds}.")
    print(f"{totals.total()} trials, after dropping {dropped} in which the fault did not show.\n")
    print("| rule | faults caught | false alarms |\n|---|---|---|")
    for name in RULES:
        caught, false = (_rate(alarms[name, faulty], totals[faulty]) for faulty in (True, False))
        print(f"| {name} | {caught} | {false} |")
    if wrong:
        print("\ncompmode got these wrong (kernel, dtype, shape, range, seed):\n", *sorted(wrong), sep="\n")
    return int(alarms["compmode", True] < REQUIRED_CATCH_RATE * totals[True] or alarms["compmode", False] > 0)


def _rate(count: int, total: int) -> str:
    return f"{count / total:.1%} ({count}/{total})" if total else "no trials"


if __name__ == "__main__":
    sys.exit(main())
