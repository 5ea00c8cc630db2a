"""ONNX's node cases on each installed runtime: `python -m benchmarks.onnx_conformance [RUNTIME ...]`."""

import importlib.metadata
import importlib.util
import sys

from compmode.onnx import conformance
from compmode.onnx.runtime import DEFAULT_TIMEOUT, Runtime
from compmode.reports import outcomes

RUNTIMES = ("onnxruntime", "openvino", "tract", "wonnx")


def main(names):
    cases = conformance.cases()
    print(f"{len(cases):,} cases of onnx {importlib.metadata.version('onnx')}\n")
    print(
        "| runtime | pass | of them by the judge | wrong | unsupported | crashed |\n|---|---|---|---|---|---|"
    )
    for name in names:
        if importlib.util.find_spec(name) is None:
            print(f"| {name} | not installed |")
            continue
        with Runtime(name, DEFAULT_TIMEOUT) as runtime:
            found = conformance.run(runtime, cases, lambda done, total: None)
        passed, *others = outcomes.totals(outcomes.CONFORMANCE, found).values()
        judged = sum(outcome.status == "pass" and bool(outcome.detail) for outcome in found)
        counts = " | ".join(f"{number:,}" for number in (passed, judged, *others))
        print(f"| {name} {importlib.metadata.version(name)} | {counts} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or RUNTIMES)
