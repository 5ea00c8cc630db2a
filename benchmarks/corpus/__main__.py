"""Grades the corpus, and lists the rows whose grade is not a right one.

With --rules it lists instead the rows that change without each rule, and exits 1 if a rule changes none.
"""

import argparse
import itertools
import os
import sys
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path

from loguru import logger

from ..zoo.rules import Grade
from . import devices, findings, rules, sources, special_cases, traits
from .row import declared_in

SOURCES = {  # the quickest first
    "special": lambda options: declared_in(special_cases),
    "findings": lambda options: declared_in(findings),
    "traits": lambda options: declared_in(traits),
    "zoo": lambda options: sources.of_the_zoo(range(options.seeds)),
    "zoo-on-sim": lambda options: devices.of_the_zoo_on_sim(range(options.seeds)),
    "fields": lambda options: sources.of_the_fields(options.cache),
    "outside": lambda options: sources.of_the_outside_set(options.cache),
    "models": lambda options: sources.of_models(),
}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.corpus", description=__doc__)
    parser.add_argument(
        "--sources", nargs="+", choices=SOURCES, default=[x for x in SOURCES if x != "zoo-on-sim"]
    )
    parser.add_argument("--seeds", type=int, default=1, help="of the zoo (default 1)")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the libraries' results between runs")
    parser.add_argument(
        "--rules", nargs="?", const="*", metavar="GLOB", help="switch off each of these rules"
    )
    parser.add_argument("--most", type=int, help="with --rules, stop after so many changed rows of a rule")
    parser.add_argument("--golden-device", action="store_true", help="compare goldens on sim with the CPU's")
    options = parser.parse_args(argv)
    chosen = [rule for rule in (*rules.EXCUSES, *rules.LIMITS) if fnmatchcase(rule.name, options.rules or "")]
    if options.rules and not chosen:
        parser.error(f"no rule matches {options.rules!r}")
    if options.cache:
        options.cache.mkdir(parents=True, exist_ok=True)
    logger.disable("compmode")
    # This loads the libraries before any row runs, as Triton's interpreter must be chosen before its import.
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it once, and several sources import it
    rows = {name: SOURCES[name](options) for name in options.sources}
    if chosen:
        return switch_off(chosen, list(itertools.chain(*rows.values())), options.most)
    if options.golden_device:
        return int(sum(devices.compare(name, each) for name, each in rows.items()) > 0)
    for name, each in rows.items():
        report(name, each)
    return 0


def report(source, rows) -> None:
    counts = {"healthy": Counter(), "faulty": Counter()}
    for row in rows:
        grade = row.judge()
        counts["faulty" if Grade.WRONG in row.expected else "healthy"][grade.value] += 1
        if grade not in row.expected:
            print(f"- {row.name}: {grade.value}", flush=True)
    for label, count in counts.items():
        print(f"{source}, {count.total()} {label}: {dict(count)}", flush=True)


def switch_off(chosen, rows, most) -> int:
    grades, idle = {}, []

    def changes(rule):
        for index, row in enumerate(rows):
            if index not in grades:
                grades[index] = row.judge()
            if grades[index] is not (Grade.WRONG if rule in rules.EXCUSES else Grade.RIGHT):
                with rule.applied():
                    without = row.judge()
                if without is not grades[index]:
                    yield f"- {row.name}: {grades[index].value}, but without it {without.value}"

    for rule in chosen:
        changed = list(itertools.islice(changes(rule), most))
        print(f"{rule.name}:", *changed or ["- no row changes"], sep="\n", flush=True)
        idle += [rule.name] * (not changed)
    print(f"{len(chosen) - len(idle)} of {len(chosen)} rules change a row.")
    return int(bool(idle))


if __name__ == "__main__":
    sys.exit(main())
