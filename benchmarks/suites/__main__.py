"""Runs test suites plainly and with each test in a run, and counts harm, false alarms and unchecked ops.

The exit status is 1 if there was harm or an alarm, or if a suite could not be measured.
Plain results are reused, so delete the store's `plain` folder when a suite or torch changes.
"""

import argparse
import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

from benchmarks.suites import libraries, scoring

ROOT = Path(__file__).parents[2]
OWN = ("crossing", *libraries.LIBRARIES)
# `-m pytest` would put the suite's folder before ours, and opacus has a `benchmarks` package of its own.
PYTEST = "import sys; del sys.path[0]; import pytest; sys.exit(pytest.main())"


def locate(suite, store):
    """A suite's name, the folder to run it in, its arguments to pytest, and what it adds to the path."""
    if suite in libraries.LIBRARIES:
        return suite, *libraries.prepare(suite, store / "sources")
    path = (Path(__file__).with_name("crossing.py") if suite == "crossing" else Path(suite)).resolve()
    return path.stem, path if path.is_dir() else path.parent, [str(path)], []


def run_pytest(job, folder, arguments, paths, log):
    paths = [ROOT, folder, *paths, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    environment = {
        **{name: value for name, value in os.environ.items() if not name.startswith("COMPMODE")},
        scoring.JOB: json.dumps(job._asdict()),
        "PYTHONPATH": os.pathsep.join(str(Path(path).resolve()) for path in paths),
        "PYTHONHASHSEED": "0",
        "OMP_NUM_THREADS": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    # The suite's own settings are left out, since they may name plugins that are not loaded.
    command = [sys.executable, "-c", PYTEST, "-q", "-c", os.devnull, f"--rootdir={folder}"]
    command += [f"--confcutdir={folder}", "--assert=plain", "--continue-on-collection-errors"]
    command += ["-p", "benchmarks.suites.plugin", "-p", "no:cacheprovider", "-p", "no:faulthandler"]
    with log.open("w") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        return subprocess.run([*command, *arguments], cwd=folder, env=environment, **streams).returncode


def parse(arguments):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.suites", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", default=OWN, help=f"any of {', '.join(OWN)}, or paths of test files or folders")
    add("--store", type=Path, default=ROOT / ".suites", help="holds the results; plain ones are reused")
    add("--label", default="checked", help="the folder in the store for this measurement")
    add("--engine", type=Path, default=ROOT, help="the checkout whose compmode is measured")
    add("--slow", type=float, default=0.3, help="leave out tests that plainly take more CPU seconds")
    add("--limit", type=float, default=30, help="the CPU seconds after which a test in a run has hung")
    add("--every", type=int, default=1, help="take about one test in this many, by a hash of its name")
    only = parser.add_mutually_exclusive_group().add_argument
    only("--again", action="store_true", help="rerun only the tests that went wrong under this label")
    only("--plain-only", action="store_true", help="store the plain results, and stop")
    only("--show", action="store_true", help="run nothing, and count what is stored under this label")
    return parser.parse_args(arguments)


def measure(suite, options):
    """The suite's name and its plain and checked rows. There are no checked rows if pytest broke down."""
    store = options.store.resolve()
    name, *where = locate(suite, store)
    files = [store / folder / f"{name}.json" for folder in ("plain", options.label)]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
    plain, checked = map(scoring.load, files)
    is_settled = options.again and not any(scoring.went_wrong(plain[k], row) for k, row in checked.items())
    if options.show or is_settled:
        return name, plain, checked

    settings = {field: getattr(options, field) for field in scoring.Job._fields[3:]}
    job = scoring.Job(*map(str, files), str(options.engine.resolve()), **settings)
    log = files[1].with_suffix(".log")
    if not (options.again or options.plain_only):
        files[1].unlink(missing_ok=True)
    if status := run_pytest(job, *where, log):
        print(f"{name}: pytest ended with status {status}; see {log}")
    return name, scoring.load(files[0]), {} if status else scoring.load(files[1])


def line(name, values):
    return f"{name:28}" + "".join(f"{values[column]:>11}" for column in scoring.COLUMNS)


def main(arguments=None):
    options = parse(arguments)
    total, unchecked, is_whole = Counter(), Counter(), True
    if not options.plain_only:
        print(line("suite", {column: column for column in scoring.COLUMNS}))
    for suite in options.suites:
        name, plain, checked = measure(suite, options)
        if options.plain_only:
            quick = [row["seconds"] for row in plain.values() if scoring.is_eligible(row, options.slow)]
            print(
                f"{name}: {len(quick)} of {len(plain)} tests pass in time, in {sum(quick):.0f} s", flush=True
            )
            is_whole &= bool(quick)
            continue
        is_whole &= bool(checked)
        total.update(counts := scoring.counts(plain, checked, options.slow))
        unchecked.update(scoring.unchecked(checked))
        (options.store / options.label / f"{name}.txt").write_text("\n".join(scoring.details(plain, checked)))
        print(line(name, counts), flush=True)
    if not options.plain_only:
        print(line("all", total), scoring.LEGEND.format(slow=options.slow), sep="\n\n")
        print(f"\nEach suite's details are in {options.store / options.label}. Tests with unchecked calls:")
        for (op, reason), count in unchecked.most_common():
            print(f"{count:6}  {op}: {reason[:150]}")
    return int(bool(total["harm"] or total["alarms"] or not is_whole))


if __name__ == "__main__":
    sys.exit(main())
