"""Whether a mutant counts. The package's docstring states the rule."""

import torch

from .case import Case

TIMES = 4
# Far beyond any rounding, so only a wrong pairing of kernel and reference gets there.
ANOTHER_FUNCTION = 0.1


def counts(mutant: Case, twin: Case) -> bool:
    return any(_differs(*each) for each in zip(mutant.results, twin.results, twin.exact, strict=True))


def require_same_function(case: Case) -> None:
    for got, exact in zip(case.results, case.exact, strict=True):
        if got.shape != exact.shape or not _error(got, exact) <= ANOTHER_FUNCTION * exact.norm():
            raise ValueError(f"{case} does not compute what its reference does")


def changes_anything(mutant: Case, twin: Case) -> bool:
    pairs = zip(mutant.results, twin.results, strict=True)
    return not all(a.dtype == b.dtype and torch.equal(a, b) for a, b in pairs)


def _differs(got, healthy, exact):
    if (got.shape, got.dtype) != (healthy.shape, healthy.dtype):
        return True
    if not torch.equal(got.isfinite(), healthy.isfinite()):
        return True
    error = _error(got, exact)
    return error > 0 and error >= TIMES * max(_error(healthy, exact), _error(exact.to(got.dtype), exact))


def _error(got, exact):
    return float((got.double() - exact).norm())
