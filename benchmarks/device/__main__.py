"""Runs small models and PyTorch's `op_db` on a device, plainly and checked, with no download.

Writes every alarm, unchecked op, changed result and crash as JSON.
Exits 1 if there is any.
"""

import argparse
import json
import math
import os
import sys
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks.device import jobs
from benchmarks.device.workloads import WORKLOADS
from benchmarks.workers import Died, in_workers

PARTS = 48  # of op_db, which only the workers import


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device", description=__doc__)
    parser.add_argument("--device", default="cuda", help="sim computes and is judged as CUDA is")
    parser.add_argument("--dtype", nargs="+", default=["float32", "float16", "bfloat16"])
    parser.add_argument("--models", nargs="*", default=["*"], metavar="GLOB")
    parser.add_argument("--ops", nargs="*", default=["*"], metavar="GLOB", help="op_db's entries")
    parser.add_argument("--samples", type=int, default=12, help="the most of each entry")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--seconds", type=float, default=300, help="after this, no job is begun")
    parser.add_argument("--json", type=Path, default=Path("device-findings.json"))
    options = parser.parse_args(argv)
    names = [name for name in WORKLOADS if any(fnmatchcase(name, glob) for glob in options.models)]
    work = [("model", options.device, dtype, name) for name in reversed(names) for dtype in options.dtype]
    parts = PARTS if "*" in options.ops else min(len(options.ops), options.workers)
    work += [
        ("op_db", options.device, dtype, tuple(options.ops), part, parts, options.samples)
        for part in range(parts)
        for dtype in options.dtype
    ]
    results = in_workers(jobs.run, work, options.workers, 150, options.seconds)
    rows = []
    for job in work:
        result = results.get(job, Died("there was no time for it"))
        name = " ".join(map(str, job[3:5]))
        rows += [jobs.row(job[0], name, job[2], crashed=[result.why])] if isinstance(result, Died) else result
    options.json.write_text(json.dumps(rows, indent=1))
    return report(rows)


def report(rows):
    counts = Counter()
    for row in rows:
        counts[row["kind"], row["dtype"], "ran"] += 1
        counts[row["kind"], row["dtype"], "calls"] += row["checked"]
        for time in ("seconds", "plain seconds"):
            counts[row["kind"], row["dtype"], time] += row[time]
        for finding in jobs.FINDINGS:
            counts[row["kind"], row["dtype"], finding] += bool(row[finding])
            if row[finding]:
                print(finding, row["name"], row["dtype"], row[finding][0].partition("\n")[0][:150])
    columns = ("ran", "calls", *jobs.FINDINGS)
    print("| work | dtype |", " | ".join(columns), "| slowdown |")
    for group in dict.fromkeys(key[:2] for key in counts):
        slowdown = counts[(*group, "seconds")] / (counts[(*group, "plain seconds")] or math.nan)
        cells = *group, *(str(counts[(*group, column)]) for column in columns), f"{slowdown:.1f}x"
        print("|", " | ".join(cells), "|")
    return int(any(row[finding] for row in rows for finding in jobs.FINDINGS))


if __name__ == "__main__":
    sys.exit(main())
