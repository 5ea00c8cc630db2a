"""Grades an output that is not exact: right, imprecise or wrong.

The first of an ordered list of candidates that explains the error gives the reason, and the size of the
error gives the grade. docs/verdicts.md explains the constants.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from compmode.core import formats, profiles, tensors
from compmode.judge import metrics, noise, significance
from compmode.judge.case import Arithmetic, Finding, GoldenRunner, Imprecision, Right, Wrong
from compmode.judge.golden_profile import GoldenProfile
from compmode.judge.metrics import Difference
from compmode.judge.noise import Differences, Estimates
from compmode.judge.significance import GROSS, Excess, Noise
from compmode.ops.info import op_info
from compmode.ops.noise import accumulator_of

_CAREFUL_TIMES = 3.0
_ONE_ROUNDING = 0.4  # of that limit: a kernel with float32 inside stays below it
MAX_LOSS = 0.05
_SMALL_BATCH = 16
# Below this relative error, no sum of up to 4,096 terms in float32 is remarkable.
_PLAIN_ULPS = 1024
# A float32 output beside 16-bit ones is a sum or a statistic, which has had a few roundings.
_PLAIN_WIDER_ULPS = 16
_MAX_STOCK_LOSS = 1e-3
_FAINT_ULPS = 1 / 32  # one rounding makes about a fifth
_NOISE_TRAITS = ("biased sums", "truncated sums", "split sums", "atomics", "accumulator")
_NORMWISE = "it is accurate only relative to the larger values in its row"


class Candidate(NamedTuple):
    """One way in which a right kernel may have computed the output."""

    estimates: Estimates = lambda index: iter(())
    reason: str = ""
    max_loss: float = math.inf  # the largest relative error that it may explain
    is_trait: bool = False


class Grader:
    """Grades the outputs of one call that have one arithmetic. They share the golden's runs."""

    def __init__(
        self, differences: Differences, runner: GoldenRunner, profile: Callable[[], GoldenProfile]
    ) -> None:
        self._differences, self._runner, self._profile = differences, runner, profile
        self._arithmetic = next(iter(differences.values())).pair.arithmetic
        self._of_steps = functools.cache(lambda each: noise.of_steps(differences, runner, profile(), each))
        self._of_inputs = functools.cache(lambda format: noise.of_inputs(differences, runner, format))

    def grade(self, index: int) -> Right | Wrong:
        difference, arithmetic = self._differences[index], self._arithmetic
        candidate = Candidate() if difference.is_within_one_ulp else self._explain(index)
        if isinstance(candidate, Finding):
            return Wrong(candidate)
        is_algorithm, loss = bool(candidate.reason) and not candidate.is_trait, difference.loss
        if difference.discrete or self._is_careful(index, candidate):
            return Right(Imprecision(candidate.reason, loss) if is_algorithm else None)
        reason = candidate.reason or self._narrow_reason(loss)
        if loss > MAX_LOSS and not self._has_nothing_to_lose(index):
            said = f"either it is wrong, or {reason} and that loses {loss:.0%} of the result"
            finding = _as_a_whole(difference, f"the relative error is {loss:.2g}", said, "no digits")
            return Wrong(lost_by_trait(finding, reason, loss) if candidate.is_trait else finding)
        careful = arithmetic.careful
        if arithmetic.insists and careful and not (is_algorithm and arithmetic.format is careful.format):
            required = formats.TF32.name if careful.matmul is formats.TF32 else careful.format.name
            detail = f"the relative error is {loss:.2g}, over three times a {required} kernel's"
            said = f"it is as if {reason}, but compute is {required}"
            return Wrong(_as_a_whole(difference, detail, said, "compute"))
        return Right(Imprecision(reason, loss))

    def _candidates(self, difference: Difference) -> Iterator[Candidate]:
        """From the most accurate kernel to the least."""
        arithmetic, profile = self._arithmetic, self._profile()
        wide = accumulator_of(arithmetic.format)
        # One op has no steps between which its inputs could be rounded, but it may be opened into some.
        has_steps = len(profile.ops) > 1 or any(op_info(op).has_steps for op in profile.ops)
        is_smooth = has_steps and profile.is_continuous and not difference.discrete
        # Plain runs of the golden are quicker than stochastic ones, but not than attention's closed form.
        is_attention = self._runner.aten is not None and op_info(self._runner.aten.op).attention is not None
        if is_smooth and not is_attention and is_plainly_careful(difference, _ONE_ROUNDING):
            yield Candidate(self._of_inputs(wide))
        yield Candidate(self._of_steps(arithmetic))
        if reason := self._trait_reason():
            with_traits = dataclasses.replace(arithmetic, uses_traits=True)
            yield Candidate(self._normwise(with_traits), reason, is_trait=True)
        # Where the user has allowed narrower steps, only what is wrong is of interest.
        is_graded = arithmetic.careful is not None and arithmetic.careful.format is wide
        normwise = _NORMWISE if is_graded else ""
        yield Candidate(self._normwise(arithmetic), normwise)
        if has_steps and not difference.discrete:
            of_steps = self._of_steps(arithmetic)
            yield Candidate(lambda index: noise.of_another_formula(difference, of_steps(index)), normwise)
        shortcut = next(filter(None, (op_info(op).shortcut for op in profile.ops)), None)
        if shortcut and arithmetic.format is wide:
            with_shortcuts = dataclasses.replace(arithmetic, uses_shortcuts=True)
            yield Candidate(self._normwise(with_shortcuts), shortcut.reason, _PLAIN_ULPS * wide.eps)
        if arithmetic.format is formats.FLOAT32 and not difference.discrete:
            stock = noise.of_stock_kernel(self._differences, self._runner, self._normwise(arithmetic))
            yield Candidate(stock, "it errs as its golden does in float32 on the CPU", _MAX_STOCK_LOSS)

    def _normwise(self, arithmetic: Arithmetic) -> Estimates:
        """Codes have no neighbours to err by, and a lone sum's closed form covers every way to add it."""
        info = self._runner.aten and op_info(self._runner.aten.op)

        def estimates(index: int) -> Iterator[Noise]:
            difference, componentwise = self._differences[index], self._of_steps(arithmetic)(index)
            if difference.discrete or (info and info.sum and not info.shortcut):
                return componentwise
            return (noise.normwise(difference, each) for each in componentwise)

        return estimates

    def _explain(self, index: int) -> Candidate | Finding:
        """The first candidate that explains the error, or else why the stated arithmetic does not."""
        difference = self._differences[index]
        for candidate in self._candidates(difference):
            is_small = difference.loss <= candidate.max_loss
            if is_small and not all(self._excesses(index, candidate.estimates)):
                return candidate
        *_, found = self._excesses(index, self._normwise(self._arithmetic))
        assert found is not None
        return significance.finding(difference, found)

    def _excesses(self, index: int, estimates: Estimates) -> Iterator[Excess | None]:
        """Tests the error against ever better estimates, until it is so gross that none could explain it."""
        difference = self._differences[index]
        for estimate in estimates(index):
            yield (found := significance.excess(difference, estimate))
            is_gross = found and found.test == "worst" and found.value > GROSS and not estimate.is_first_order
            is_gross = is_gross and self._profile().is_continuous
            # Few samples give a poor sigma for one element, but a good one for the whole.
            if is_gross and (
                estimate.is_settled or difference.relative_to(estimate.allowance(difference)) > GROSS
            ):
                return

    def allowance(self, index: int, is_rough: bool) -> torch.Tensor:
        """How far each element may be from the golden: by the best estimate, or by the first."""
        estimates = (x for x in self._normwise(self._arithmetic)(index) if not x.is_first_order)
        estimate = next(estimates) if is_rough and self._profile().is_continuous else [*estimates][-1]
        return estimate.allowance(self._differences[index])

    def _is_careful(self, index: int, candidate: Candidate) -> bool:
        """Whether the error is within three times that of float32 inside and one rounding of the output."""
        difference, careful = self._differences[index], self._arithmetic.careful
        if careful is None:  # narrower steps were allowed, so only a trait is left to list
            return not candidate.is_trait or _is_within(difference, None)
        if is_plainly_careful(difference) and not candidate.is_trait:
            return True
        for estimate in self._of_steps(careful)(index):
            if _is_within(difference, estimate.sigma + estimate.bias):
                return True
            is_final = estimate.is_settled or estimate.is_first_order
            if is_final or not _is_within(difference, estimate.sigma + estimate.bias, GROSS):
                break
        return False

    def _has_nothing_to_lose(self, index: int) -> bool:
        """Whether the result is no larger than its inputs' rounding noise, or a few values took a jump."""
        difference = self._differences[index]
        count = difference.golden.numel()
        # A loss is wanted however small it is. So are those of a small batch, if they are all left zero.
        if count == 1 or (count < _SMALL_BATCH and not difference.pair.actual.any()):
            return False
        if not self._profile().is_continuous:
            return bool(difference.has_lost_few(0.0))
        sigma = next(self._of_inputs(self._arithmetic.format)(index)).sigma
        return tensors.norm(difference.golden) <= significance.SIGNAL_SIGMAS * tensors.norm(sigma)

    def _trait_reason(self) -> str:
        """That of the first trait that bears on one of the golden's sub-ops."""
        arithmetic = dataclasses.replace(self._arithmetic, uses_traits=True)
        families = {op_info(op).family for op in self._profile().ops} if arithmetic.traits else ()
        is_narrow = arithmetic.format.bits < formats.FLOAT32.bits
        kinds = (kind for kind in _NOISE_TRAITS if is_narrow or kind == "truncated sums")
        found = next((kind for kind in kinds if any(arithmetic.trait(kind, each) for each in families)), "")
        return found and profiles.REASONS[found].format(format=arithmetic.format.name)

    def _narrow_reason(self, loss: float) -> str:
        """Why the stated arithmetic errs more than a careful kernel."""
        arithmetic, careful = self._arithmetic, self._arithmetic.careful
        assert careful is not None
        # Only a lone op can be held to have a trait: a kernel of several may have rounded anywhere.
        if len(set(self._profile().ops)) == 1 and (reason := self._trait_reason()):
            return reason
        if arithmetic.format.bits < careful.format.bits:
            rounds = f"rounds to {arithmetic.format.name} on the way"
            # Roundings that a sum has averaged look just like a fast exp.
            is_faint = loss < _FAINT_ULPS * arithmetic.format.eps
            return f"it approximates a function, or {rounds}" if is_faint else f"it {rounds}"
        if arithmetic.narrowest.bits < careful.narrowest.bits:
            return f"it multiplies in {arithmetic.narrowest.name}"
        return "it adds a long sum one term at a time"


def is_plainly_careful(difference: Difference, margin: float = 1.0) -> tensors.Truth:
    """Whether the error is so small that it needs no estimate of a careful kernel's noise."""
    arithmetic = difference.pair.arithmetic
    if arithmetic.careful is None:
        return True
    inside = arithmetic.careful.format
    is_narrower = (arithmetic.narrowest if arithmetic.insists else arithmetic.format).bits < inside.bits
    ulps = (_PLAIN_WIDER_ULPS if is_narrower else _PLAIN_ULPS) * (inside.bits >= formats.FLOAT32.bits)
    is_tiny = tensors.some([difference.loss <= margin * ulps * inside.eps])
    return is_tiny is True or is_tiny | _is_within(difference, None, margin)


def _is_within(difference: Difference, sigma: torch.Tensor | None, margin: float = 1.0) -> bool:
    """Whether the error's norm is within three times that of this noise and of one rounding."""
    noise = difference.ulp / math.sqrt(12)
    noise = noise if sigma is None else torch.hypot(noise, sigma.to(noise))
    chance = 1 + 1 / math.sqrt(max(1, noise.numel()))
    return difference.relative_to(noise) <= margin * _CAREFUL_TIMES * chance


def lost_by_trait(finding: Finding, reason: str, loss: float) -> Finding:
    said = f"the device's stock kernel is known to do this ({reason}), and here it loses {loss:.0%}"
    return dataclasses.replace(finding, diagnosis=said, cause="trait")


def _as_a_whole(difference: Difference, detail: str, diagnosis: str, cause: str) -> Finding:
    bad = difference.error.abs() > difference.ulp / 2
    return Finding("value", detail, metrics.describe(difference, bad), diagnosis, cause, "rms", bad)
