"""A second set of other people's kernels, from six fields, in three groups: open, held-out and fresh.

Run `python -m benchmarks.outside --set open`, `--set held-out` or `--set fresh`.
`python -m benchmarks.outside.fields` checks the labels and counts the rows without asking compmode, so it
spends no group. With `--set`, it checks only one.

Each golden is a plain formula. The choice of kernels, inputs and mutants is model-labelled, and was made
without sight of compmode's rules or verdicts.

A healthy case's relative L2 error is at most 16 epsilons in float32, and 1 in the 16-bit types. A mutant
counts if it does by the first set's rule, and is also beyond that limit. In float16, a mutant that counts in
bfloat16 is dropped too.

The open and held-out groups are halves of one list. A field's kernels go to them in turn, in the order of
their names, and the first is open. The fresh group's kernels are in neither half, nor in the first set.
"""

import importlib
import os

from ..case import Kernel

FIELDS = ("linalg", "special", "losses", "resampling", "scans", "optimizers")
HALVES = {"open": "open_half", "held-out": "held_out", "fresh": "fresh"}


def load(half: str) -> list[Kernel]:
    # JAX reads the variable as it is imported.
    os.environ["JAX_PLATFORMS"] = "cpu"
    modules = (importlib.import_module(f"{__name__}.{HALVES[half]}.{field}") for field in FIELDS)
    return [kernel for module in modules for kernel in module.KERNELS]
