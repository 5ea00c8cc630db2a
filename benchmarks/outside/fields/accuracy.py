"""The second set's labels, from the error against a float64 run of the golden."""

from dataclasses import replace

import torch

from .. import labels
from ..case import Case

# In epsilons of the dtype. A float32 kernel has no wider type to work in, so its roundings add up.
LIMITS = {torch.float32: 16, torch.float16: 1, torch.bfloat16: 1}


def epsilons(case: Case, twin: Case) -> float:
    """The largest relative L2 error of the case's outputs, in epsilons of its dtype."""
    pairs = zip(case.results, twin.exact, strict=True)
    errors = torch.stack([(got.double() - exact).norm() / exact.norm() for got, exact in pairs])
    return float(errors.max()) / torch.finfo(case.dtype).eps


def counts(mutant: Case, twin: Case) -> bool:
    if twin.dtype == torch.float16:
        # A fault that shows even in bfloat16 would only be repeated here.
        coarser = (replace(case, dtype=torch.bfloat16) for case in (mutant, twin))
        if counts(*coarser):
            return False
    # A float32 sum in another order can have 4 times its twin's error, and still be healthy.
    return labels.counts(mutant, twin) and not epsilons(mutant, twin) <= LIMITS[twin.dtype]


def require_accurate(case: Case) -> None:
    if not (error := epsilons(case, case)) <= LIMITS[case.dtype]:
        raise ValueError(f"{case} is off by {error:.3g} epsilons, too much to be called healthy")
