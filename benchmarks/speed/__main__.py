"""Prints the table of costs. Exits 1 if a row misses its target or cannot be measured."""

import argparse
import json
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
CASES = {
    "layer-local": "models:layer_local",
    "layer-both": "models:layer_both",
    "train-llama": "models:llama_training",
    "train-unet": "models:unet_training",
    "train-swin": "models:swin_training",
    "attention": "single_ops:attention",
    "softmax": "single_ops:softmax",
    "cross-entropy": "single_ops:cross_entropy",
    "loop": "single_ops:python_loop",
    "wrong": "failing_ops:wrong_ops",
    "add": "beside_ttnn:chained_add",
    "bus": "transfers:decode",
    "cliffs": "cliffs:cliffs",
    "off": "idle:mode_off",
    "skipped": "idle:skipped_steps",
    "scaling": "growth:scaling",
    "decode": "memory:decode",
    "healthy": "growth:long_healthy_run",
    "failing": "growth:long_failing_run",
    "scratch": "memory:scratch",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; default: all")
    parser.add_argument(
        "--ttnn-python", default=ROOT / ".venv-ttnn/bin/python", help="a Python that has ttnn, for `add`"
    )
    parser.add_argument("--here", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.here:
        for row in pkgutil.resolve_name(f"benchmarks.speed.{CASES[arguments.here]}")():
            print(f"ROW {json.dumps(row)}", flush=True)
        return 0
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"unknown case: {', '.join(unknown)}")

    print("| case | measured | target | met |\n|---|---|---|---|")
    missed = False
    for name in arguments.cases or CASES:
        for case, measured, target, met in rows(
            name, arguments.ttnn_python if name == "add" else sys.executable
        ):
            missed |= met is False
            verdict = {True: "yes", False: "**no**", None: ""}[met]
            print(f"| {case} | {measured} | {target} | {verdict} |", flush=True)
    return int(missed)


def rows(name, python):
    variables = {name: value for name, value in os.environ.items() if "COMPMODE" not in name}
    variables |= {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    try:
        command = [python, "-m", "benchmarks.speed", "--here", name]
        done = subprocess.run(command, env=variables, cwd=ROOT, capture_output=True, text=True)
    except OSError as error:
        return [(name, f"not measured: {error}", "", False)]
    found = [json.loads(line[4:]) for line in done.stdout.splitlines() if line.startswith("ROW ")]
    if done.returncode:
        print(done.stderr[-3000:], file=sys.stderr)
        found.append((name, f"not measured: exit status {done.returncode}", "", False))
    return found


if __name__ == "__main__":
    sys.exit(main())
