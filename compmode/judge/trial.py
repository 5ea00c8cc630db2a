"""Estimates how far rounding moves each element, and asks whether that explains the error."""

from __future__ import annotations

import dataclasses
import math

import torch

from compmode.compat import schemas
from compmode.core import formats, tensors
from compmode.judge import attention, limits, sums
from compmode.judge.case import Arithmetic, AtenCall, Finding, GoldenRunner
from compmode.judge.dither import Dither
from compmode.judge.golden_profile import GoldenProfile
from compmode.judge.jitter import Jitter
from compmode.judge.limits import Spread
from compmode.judge.metrics import Difference
from compmode.ops.info import is_written_out

# A pass may come early, but a failure only from a good estimate, unless the error is gross.
_SAMPLES = (4, 8, 24)
_GROSS_AFTER = 8
_GROSS_SIGMAS = 100.0
_AMPLIFIED_SAMPLES = 24
_GAIN = 4.0
_FLOOR_MIN_LENGTH = 8
_FLOOR_SAMPLES = 33
_LONE_FLOOR_CAP = 4.0
_SHARED = 8.0


def examine(
    differences: dict[int, Difference],
    experiment: GoldenRunner,
    survey: GoldenProfile,
    arithmetic: Arithmetic,
) -> Finding | None:
    """Tries the outputs that the screen left; the keys are their places among the experiment's results."""
    known = _closed_form(differences, experiment, arithmetic)
    if known is not None:
        return next(filter(None, (limits.examine(differences[p], known[p]) for p in differences)), None)

    if _passes_as_attention(differences, experiment, arithmetic):
        return None

    sampler = _Sampler(dict(differences), experiment, survey, arithmetic)
    for count in _SAMPLES:
        sampler.draw_up_to(count)
        finding = sampler.retest()
        if finding is None or (count >= _GROSS_AFTER and survey.smooth and sampler.is_gross()):
            return finding
    sampler.draw_amplified()
    return sampler.retest()


def spreads(
    differences: dict[int, Difference],
    experiment: GoldenRunner,
    survey: GoldenProfile,
    arithmetic: Arithmetic,
) -> dict[int, Spread]:
    """The best estimate for each output, with no early stop."""
    known = _closed_form(differences, experiment, arithmetic)
    if known is not None:
        return known
    sampler = _Sampler(dict(differences), experiment, survey, arithmetic)
    sampler.draw_up_to(_SAMPLES[-1])
    if not survey.smooth:
        sampler.draw_amplified()
    return {place: sampler.spread(place) for place in differences}


def _closed_form(
    differences: dict[int, Difference], experiment: GoldenRunner, arithmetic: Arithmetic
) -> dict[int, Spread] | None:
    call, format = experiment.aten, arithmetic.format
    pure = None if call is None else schemas.functional(call.op)
    if call is None or pure is None:
        return None
    kwargs = {
        name: value for name, value in call.kwargs.items() if name not in schemas.out_arguments(call.op)
    }
    call = AtenCall(pure, call.args, kwargs)
    converts = any(given.bits > format.bits for given in experiment.formats)
    if (
        not sums.covers(call)
        or is_written_out(pure)
        or format.block
        or format.storage_only
        or (converts and format.tiny > formats.FLOAT32.tiny)
    ):
        return None
    if not all(difference.is_float for difference in differences.values()):
        return None
    # Outputs that were not asked for have no pair, but they keep their places in the op's results.
    asked = schemas.bind(pure, call.args, kwargs).get("output_mask") or [True]
    places = [place for place, wanted in enumerate(asked) if wanted]
    results: list[torch.Tensor | None] = [None] * len(asked)
    for place, difference in differences.items():
        results[places[place]] = difference.pair.golden
    noises = sums.noise(call, results, arithmetic, converts)

    found = {}
    for place, difference in differences.items():
        noise = noises[places[place]]
        assert noise is not None
        sigma, bias = (part.to(difference.dtype) for part in (noise.sigma, noise.bias))
        if "convolution" in schemas.family(pure):  # Winograd and FFT kernels mix neighbouring pixels
            sigma = _floored(sigma, pointwise=False)
        if difference.pair.golden.is_complex():
            sigma, bias = (part.unsqueeze(-1).expand_as(difference.golden) for part in (sigma, bias))
        # A sum may be rounded once before its bias is added, and once after.
        found[place] = Spread(torch.hypot(sigma, difference.arithmetic_ulp / math.sqrt(12)), bias)
    return found


def _passes_as_attention(
    differences: dict[int, Difference], experiment: GoldenRunner, arithmetic: Arithmetic
) -> bool:
    call = experiment.aten
    if call is None or not attention.covers(call) or arithmetic.format.block:
        return False
    output = differences[0].golden if 0 in differences else experiment.run(experiment.inputs)[0]
    sigmas = attention.sigmas(call, output, arithmetic.format)
    return not any(
        limits.examine(d, Spread(sigmas[p].reshape(d.golden.shape))) for p, d in differences.items()
    )


def _floored(sigma: torch.Tensor, pointwise: bool) -> torch.Tensor:
    """Raises each spread to what is usual for both its row and its column.

    A kernel's own algebra, such as tanh from exp, errs at the scale of the values around an element.
    """
    if sigma.dim() == 0:
        return sigma
    dims = [dim for dim in range(sigma.dim()) if sigma.shape[dim] >= _FLOOR_MIN_LENGTH][-2:]
    floor = None
    for dim in dims:
        count = min(_FLOOR_SAMPLES, sigma.shape[dim])
        picked = torch.arange(count) * (sigma.shape[dim] - 1) // (count - 1)
        median = sigma.index_select(dim, picked).median(dim, keepdim=True).values
        floor = median if floor is None else torch.minimum(floor, median)
    if floor is None:
        floor = sigma.median()
    if len(dims) < 2 and not pointwise:  # these may be the results of rows of very different scale
        floor = torch.minimum(floor, sigma * _LONE_FLOOR_CAP)
    return torch.maximum(sigma, floor)


class _Sampler:
    """Draws jittered runs of the golden, for the outputs that have not passed yet."""

    def __init__(
        self,
        pending: dict[int, Difference],
        experiment: GoldenRunner,
        survey: GoldenProfile,
        arithmetic: Arithmetic,
    ) -> None:
        self._pending = pending
        self._experiment = experiment
        self._survey = survey
        self._arithmetic = arithmetic
        self._closed_forms: dict[object, list[sums.Noise | None]] = {}
        self._count = 0
        self._whole_results = survey.escapes and not any(d.golden.frac().any() for d in pending.values())
        self._root_sum_square = {place: torch.zeros_like(d.golden) for place, d in pending.items()}
        self._samples: dict[int, list[torch.Tensor]] = {place: [] for place in pending}
        self._reach: dict[int, torch.Tensor] = {}
        self._shared: dict[int, torch.Tensor] = {}

    def draw_up_to(self, count: int) -> None:
        drawn = [] if self._count else self._first_two()
        while self._count < count:
            for place, deviation in (drawn.pop(0) if drawn else self._draw(self._count, 1.0)).items():
                self._root_sum_square[place] = torch.hypot(self._root_sum_square[place], deviation)
                self._samples[place].append(limits.thinned(deviation))
            self._count += 1

    def _first_two(self) -> list[dict[int, torch.Tensor]]:
        """What samples share may be no rounding: an op's steps can disagree with its kernel, by a bug."""
        first, second = self._draw(0, 1.0), self._draw(1, 1.0)
        shared = (tensors.norm(first[p]) > _SHARED * tensors.norm(first[p] - second[p]) for p in first)
        if self._survey.smooth and self._arithmetic.format is not formats.FLOAT64 and any(shared):
            self._shared = self._draw(0, 1.0, Arithmetic(formats.FLOAT64))
            return [{p: sample[p] - self._shared[p] for p in sample} for sample in (first, second)]
        return [first, second]

    def draw_amplified(self) -> None:
        """Coarser rounding reaches the jumps and kinks that lie within an element's allowance."""
        for seed in range(self._count, self._count + _AMPLIFIED_SAMPLES):
            for place, deviation in self._draw(seed, _GAIN).items():
                self._reach[place] = torch.maximum(self._reach.get(place, deviation.abs()), deviation.abs())

    def retest(self) -> Finding | None:
        """Drops the outputs that pass, and returns the finding on the first that does not."""
        for place, difference in list(self._pending.items()):
            finding = limits.examine(difference, self.spread(place))
            if finding is not None:
                return finding
            del self._pending[place]
        return None

    def is_gross(self) -> bool:
        place, difference = next(iter(self._pending.items()))
        sigma = self.spread(place).sigma
        return bool(
            ((difference.error.abs() > difference.base_tolerance + _GROSS_SIGMAS * sigma) & (sigma > 0)).any()
        )

    def spread(self, place: int) -> Spread:
        sigma = self._root_sum_square[place] / math.sqrt(self._count)
        spread = Spread(sigma, reach=self._reach.get(place), samples=self._samples[place])
        if self._pending[place].discrete:
            return spread
        if spread.reach is not None:  # where the golden is smooth, amplified samples only refine sigma
            jumps = spread.reach > 2 * limits.WORST_SIGMAS * sigma
            spread = dataclasses.replace(spread, reach=spread.reach * (jumps | (not self._survey.smooth)))
        return dataclasses.replace(spread, sigma=_floored(sigma, self._survey.pointwise))

    def _draw(self, seed: int, gain: float, other: Arithmetic | None = None) -> dict[int, torch.Tensor]:
        closed_forms = {} if other else self._closed_forms
        jitter = Jitter(other or self._arithmetic, Dither(seed, gain), self._survey, closed_forms)
        results = jitter.run(self._experiment, self._whole_results)
        deviations = {}
        for place, difference in self._pending.items():
            if results[place].shape != difference.pair.golden.shape:  # its shape depends on the values
                deviations[place] = torch.zeros_like(difference.golden)
                continue
            deviation = difference.real(results[place]) - difference.real(difference.pair.golden)
            deviations[place] = deviation.nan_to_num(0.0, 0.0, 0.0)
            if place in self._shared:
                deviations[place] -= self._shared[place]
        return deviations
