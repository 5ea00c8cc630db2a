"""What compmode, through its public API, and the usual rules say of a case."""

from dataclasses import dataclass
from functools import cache

import torch

from .. import zoo
from ..zoo.rules import BASELINES, Grade, grade
from .case import Case


@dataclass(frozen=True)
class Verdict:
    grade: Grade
    details: list[str]


def verdict(case: Case, **options) -> Verdict:
    import compmode

    op = case.operation(compmode.operation(golden=case.kernel.golden, name=case.kernel.name))
    args = case.device_args()
    with compmode.comparison_mode(diagnose=0, **options) as run:
        case.evaluate(op, args)
    imprecise = getattr(run, "imprecise", [])
    details = [f"{found.op}: {found.kind}: {found.detail}" for found in run.culprits]
    details += [f"{found.op}: imprecise: {found.reason}; error {found.error}" for found in imprecise]
    details += [f"{found.op}: unchecked: {found.reason}" for found in run.unchecked]

    # An unchecked call spoils a catch, but does not excuse an alarm.
    if case.mutant and run.unchecked:
        return Verdict(Grade.UNCHECKED, details)
    return Verdict(grade(run, calls=2 if case.kernel.gradients else 1), details)


def baselines_that_flag(case: Case, twin: Case) -> list[str]:
    same_dtype = cache(lambda: twin.evaluate(twin.kernel.golden, twin.args))

    def golden(first, *_):
        return twin.exact if first.dtype == torch.float64 else same_dtype()

    # These rules read no kind.
    kernel = zoo.Kernel(str(case), bool(case.mutant), None, lambda *_: case.results, golden, None)
    trial = zoo.Trial(kernel, case.dtype, "", case.seed, case.args)
    return [name for name, rule in BASELINES.items() if rule(trial)]
