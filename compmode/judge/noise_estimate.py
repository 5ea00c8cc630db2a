"""Estimates how far rounding moves each element, and holds the error against that in four tests.

docs/verdicts.md gives the reasons for the constants.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from compmode.compat import schemas
from compmode.core import formats, memory, tensors
from compmode.core.formats import Format
from compmode.judge import closed_forms, metrics
from compmode.judge.case import Arithmetic, AtenCall, Finding, GoldenRunner
from compmode.judge.golden_profile import GoldenProfile
from compmode.judge.jitter import Dither, Jitter
from compmode.judge.metrics import Difference
from compmode.ops.ambiguity import Named
from compmode.ops.info import op_info

# A pass may come early, but a failure only from a good estimate, unless the error is gross.
_SAMPLES = (4, 8, 24)
_GROSS_AFTER = 8
_GROSS_SIGMAS = 100.0
_AMPLIFIED_SAMPLES = 24
_GAIN = 4.0
_FLOOR_MIN_LENGTH = 8
_FLOOR_SAMPLES = 33
_LONE_FLOOR_CAP = 4.0
_LOST_SHARE = 0.02
_SHARED = 8.0
WORST_SIGMAS = 7.0
TAIL_SIGMAS = 3.5
TAIL_SHARE = 0.01
RMS_LIMIT = 1.5
_SMALL_SAMPLE_SIGMAS = 3.0
_SLOPE_SIGMAS = 4.0
SIGNAL_SIGMAS = 2.0
_SLOPE_SAMPLE_MARGIN = 1.5
_KEPT_ELEMENTS = 1 << 15
_SCRATCH = 16  # what a jittered run takes, in copies of its largest tensor


def examine(
    differences: dict[int, Difference],
    runner: GoldenRunner,
    profile: GoldenProfile,
    arithmetic: Arithmetic,
    test: Callable[[Difference, Spread], Finding | None],
    settles_early: bool = False,
) -> tuple[Finding | None, dict[int, Spread]]:
    """The finding on the first output that fails the test, and the spread by which each other one passed.

    The keys are places among the runner's results. A test that `settles_early` needs sigma only overall.
    """
    pending, passed = dict(differences), dict[int, Spread]()

    def retest(spread_of: Callable[[int], Spread]) -> Finding | None:
        findings = []
        for place in list(pending):
            if finding := test(pending[place], spread := spread_of(place)):
                findings.append(finding)
            else:
                passed[place] = spread
                del pending[place]
        return findings[0] if findings else None

    if (known := _closed_form(differences, runner, arithmetic)) is not None:
        return retest(known.__getitem__), passed
    if (known := _of_attention(differences, runner, arithmetic)) and not retest(known.__getitem__):
        return None, passed
    sampler = _Sampler(pending, runner, profile, arithmetic)
    for count in _SAMPLES:
        sampler.draw_up_to(count)
        finding = retest(sampler.spread)
        if finding is None or (
            count >= _GROSS_AFTER
            and ((settles_early and profile.smooth) or (profile.is_continuous and sampler.is_gross()))
        ):
            return finding, passed
    sampler.draw_amplified()
    return retest(sampler.spread), passed


def spreads(
    differences: dict[int, Difference],
    runner: GoldenRunner,
    profile: GoldenProfile,
    arithmetic: Arithmetic,
    rough: bool = False,
) -> dict[int, Spread]:
    """The best estimate for each output, with no early stop; or a `rough` one, from the fewest samples."""
    known = _closed_form(differences, runner, arithmetic)
    if known is not None:
        return known
    sampler = _Sampler(dict(differences), runner, profile, arithmetic)
    sampler.draw_up_to(_SAMPLES[0 if rough else -1])
    if not (profile.is_continuous if rough else profile.smooth):
        sampler.draw_amplified()
    return {place: sampler.spread(place) for place in differences}


def from_inputs(
    goldens: dict[int, torch.Tensor], runner: GoldenRunner, format: Format, pointwise: bool
) -> dict[int, torch.Tensor]:
    """Lower bounds on sigma, from plain runs of a continuous golden on inputs rounded to `format`.

    Every stable algorithm errs as much as that, and it spares the watching of each sub-op.
    """
    squares = {place: torch.zeros_like(golden) for place, golden in goldens.items()}
    for dither in (Dither(seed, 1.0) for seed in range(_SAMPLES[0])):
        results = runner.run(
            [dither.rounded(x, format) if x.is_floating_point() else x for x in runner.inputs]
        )
        for place, total in squares.items():
            deviation = results[place] - goldens[place]
            total.addcmul_(deviation, deviation, value=1 / _SAMPLES[0])
    return {
        place: _floored(total.nan_to_num_(0, 0).sqrt_(), pointwise, metrics.masks_in(goldens[place]))
        for place, total in squares.items()
    }


def _closed_form(
    differences: dict[int, Difference], runner: GoldenRunner, arithmetic: Arithmetic
) -> dict[int, Spread] | None:
    call, format = runner.aten, arithmetic.format
    pure = None if call is None else schemas.functional(call.op)
    if call is None or pure is None:
        return None
    kwargs = {
        name: value for name, value in call.kwargs.items() if name not in schemas.out_arguments(call.op)
    }
    call, info = AtenCall(pure, call.args, kwargs), op_info(pure)
    if info.is_norm and not format.block:
        return _of_norms(differences, schemas.bind(pure, call.args, kwargs), arithmetic)
    converts = any(given.bits > format.bits for given in runner.formats)
    if (
        info.sum is None
        or info.is_written_out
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
    noises = closed_forms.of_sum(call, results, arithmetic, converts)

    found = {}
    for place, difference in differences.items():
        noise = noises[places[place]]
        assert noise is not None
        sigma, bias = (part.to(difference.dtype) for part in (noise.sigma, noise.bias))
        if info.product == "convolution":  # Winograd and FFT kernels mix neighbouring pixels
            sigma = _floored(sigma, False, None if difference.pair.golden.is_complex() else difference.masks)
        if difference.pair.golden.is_complex():
            sigma, bias = (part.unsqueeze(-1).expand_as(difference.golden) for part in (sigma, bias))
        # A sum may be rounded once before its bias is added, and once after.
        found[place] = Spread(torch.hypot(sigma, difference.arithmetic_ulp / math.sqrt(12)), bias)
    return found


def _of_norms(
    differences: dict[int, Difference], named: Named, arithmetic: Arithmetic
) -> dict[int, Spread] | None:
    """The root of a sum of squares has half the relative error of that sum."""
    order = named.get("ord", named.get("p", 2))
    operands = named["self"] if isinstance(named["self"], list | tuple) else [named["self"]]
    if order not in (1, 2) or arithmetic.format.tiny > formats.FLOAT32.tiny or operands[0].is_complex():
        return None
    found, width = {}, torch.float64 if arithmetic.format is formats.FLOAT64 else torch.float32
    for place, difference in differences.items():
        norm, given = difference.golden, (named.get("dim"), named.get("keepdim", False))
        call = AtenCall(
            torch.ops.aten.sum.dim_IntList, (operands[place].to(width).abs() ** order, *given), {}
        )
        (noise,) = closed_forms.of_sum(call, [norm**order], arithmetic)
        assert noise is not None
        sigma, bias = (
            (part / (order * norm ** (order - 1))).nan_to_num(0.0, 0.0) for part in (noise.sigma, noise.bias)
        )
        found[place] = Spread(torch.hypot(sigma, difference.arithmetic_ulp / math.sqrt(12)), bias)
    return found


def _of_attention(
    differences: dict[int, Difference], runner: GoldenRunner, arithmetic: Arithmetic
) -> dict[int, Spread] | None:
    """These can pass an output, but not fail one."""
    call = runner.aten
    operands = call and op_info(call.op).attention
    if call is None or not operands or arithmetic.format.block:
        return None
    output = differences[0].golden if 0 in differences else runner.run(runner.inputs)[0]
    sigmas = closed_forms.of_attention(
        operands(schemas.bind(call.op, call.args, call.kwargs)), output, arithmetic.format
    )
    return {place: Spread(sigmas[place].reshape(d.golden.shape)) for place, d in differences.items()}


def _floored(sigma: torch.Tensor, pointwise: bool, masks: torch.Tensor | None = None) -> torch.Tensor:
    """Raises each spread to what is usual for both its row and its column.

    A kernel's own algebra, such as tanh from exp, errs at the scale of the values around an element.
    """
    if sigma.dim() == 0:
        return sigma
    if masks is not None:
        return torch.where(
            masks, _floored(sigma, pointwise), _floored(sigma.masked_fill(masks, 0.0), pointwise)
        )
    floored = torch.maximum(sigma, _floor(sigma, pointwise))
    if int(sigma.count_nonzero()) < sigma.numel():
        # Padding has no noise, and says nothing of the values among it.
        among = _floor(sigma, pointwise, is_padded=True).nan_to_num(0.0) * (sigma != 0)
        floored = torch.maximum(floored, among)
    return floored


def _floor(sigma: torch.Tensor, pointwise: bool, is_padded: bool = False) -> torch.Tensor:
    def live(values: torch.Tensor) -> torch.Tensor:
        return values.masked_fill(values == 0, math.nan) if is_padded else values

    dims = [dim for dim in range(sigma.dim()) if sigma.shape[dim] >= _FLOOR_MIN_LENGTH][-2:]
    medians, of_long_lines = [], []
    for dim in dims:
        picks = min(_FLOOR_SAMPLES, sigma.shape[dim])
        sample = sigma.index_select(dim, torch.arange(picks) * (sigma.shape[dim] - 1) // (picks - 1))
        count = sigma.count_nonzero(dim) if is_padded else None
        if count is not None and bool((sample.count_nonzero(dim) < count.clamp(max=picks // 2)).any()):
            sample = sigma
        medians.append(live(sample).nanmedian(dim, keepdim=True).values)
        if count is not None and pointwise:  # a line that padding leaves short has no say, like a short axis
            of_long_lines.append(medians[-1].masked_fill(count.unsqueeze(dim) < _FLOOR_MIN_LENGTH, math.nan))
    if len(dims) < 2:
        floor = medians[0] if dims else live(sigma).nanmedian()
        # These may be the results of rows of very different scale.
        return floor if pointwise else torch.minimum(floor, sigma * _LONE_FLOOR_CAP)
    floor = torch.minimum(*medians)
    return torch.fmax(floor, torch.fmin(*of_long_lines)) if of_long_lines else floor


class _Sampler:
    """Draws jittered runs of the golden, for the outputs that have not passed yet."""

    def __init__(
        self,
        pending: dict[int, Difference],
        runner: GoldenRunner,
        profile: GoldenProfile,
        arithmetic: Arithmetic,
    ) -> None:
        memory.require(
            _SCRATCH * max(x.nbytes for x in (*runner.inputs, *(d.golden for d in pending.values())))
        )
        self._pending = pending
        self._runner = runner
        self._profile = profile
        self._arithmetic = arithmetic
        self._known_sums: dict[object, list[closed_forms.Noise | None]] = {}
        self._count = 0
        self._whole_results = profile.escapes and not any(d.golden.frac().any() for d in pending.values())
        self._root_sum_square = {place: torch.zeros_like(d.golden) for place, d in pending.items()}
        self._samples: dict[int, list[torch.Tensor]] = {place: [] for place in pending}
        self._reach: dict[int, torch.Tensor] = {}
        self._shared: dict[int, torch.Tensor] = {}

    def draw_up_to(self, count: int) -> None:
        drawn = [] if self._count else self._first_two()
        while self._count < count:
            for place, deviation in (drawn.pop(0) if drawn else self._draw(self._count, 1.0)).items():
                self._root_sum_square[place] = torch.hypot(self._root_sum_square[place], deviation)
                self._samples[place].append(thinned(deviation))
            self._count += 1

    def _first_two(self) -> list[dict[int, torch.Tensor]]:
        """What samples share may be no rounding: an op's sub-ops can disagree with its kernel, by a bug."""
        first, second = self._draw(0, 1.0), self._draw(1, 1.0)
        shared = (tensors.norm(first[p]) > _SHARED * tensors.norm(first[p] - second[p]) for p in first)
        if self._profile.smooth and self._arithmetic.format is not formats.FLOAT64 and any(shared):
            self._shared = self._draw(0, 1.0, Arithmetic(formats.FLOAT64, is_careful=True))
            return [{p: sample[p] - self._shared[p] for p in sample} for sample in (first, second)]
        return [first, second]

    def draw_amplified(self) -> None:
        """Coarser rounding reaches the discontinuities and kinks within an element's tolerance."""
        for seed in range(self._count, self._count + _AMPLIFIED_SAMPLES):
            for place, deviation in self._draw(seed, _GAIN).items():
                self._reach[place] = torch.maximum(self._reach.get(place, deviation.abs()), deviation.abs())

    def is_gross(self) -> bool:
        place, difference = next(iter(self._pending.items()))
        sigma = self.spread(place).sigma
        return bool(
            ((difference.error.abs() > difference.base_tolerance + _GROSS_SIGMAS * sigma) & (sigma > 0)).any()
        )

    def spread(self, place: int) -> Spread:
        sigma = self._root_sum_square[place] / math.sqrt(self._count)
        spread = Spread(sigma, reach=self._reach.get(place), samples=tuple(self._samples[place]))
        if self._pending[place].discrete:
            return spread
        if spread.reach is not None:  # where the golden is smooth, amplified samples only refine sigma
            jumps = spread.reach > 2 * WORST_SIGMAS * sigma
            spread = dataclasses.replace(spread, reach=spread.reach * (jumps | (not self._profile.smooth)))
        floored = _floored(sigma, self._profile.pointwise, self._pending[place].masks)
        return dataclasses.replace(spread, sigma=floored, own=None if self._profile.escapes else sigma)

    def _draw(self, seed: int, gain: float, other: Arithmetic | None = None) -> dict[int, torch.Tensor]:
        known_sums = {} if other else self._known_sums
        jitter = Jitter(other or self._arithmetic, Dither(seed, gain), self._profile, known_sums)
        results = jitter.run(self._runner, self._whole_results)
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


@dataclass(frozen=True)
class Spread:
    """How far rounding can move each element of one output."""

    sigma: torch.Tensor
    bias: torch.Tensor | float = 0.0
    reach: torch.Tensor | None = None  # the furthest that amplified rounding moved it: covers jumps and kinks
    own: torch.Tensor | None = None  # sigma without its floor, if each step of the golden was seen
    samples: Sequence[torch.Tensor] = ()  # thinned; they show how errors that elements share behave

    @property
    def is_rough(self) -> bool:
        return 0 < len(self.samples) < _GROSS_AFTER


def thinned(values: torch.Tensor) -> torch.Tensor:
    """A bounded share of the elements, at an odd stride so that it does not follow one column."""
    flat = values.reshape(-1)
    return (
        flat[:: (flat.numel() // _KEPT_ELEMENTS) | 1].clone() if flat.numel() > 2 * _KEPT_ELEMENTS else flat
    )


def _sigma(spread: Spread) -> torch.Tensor:
    return spread.sigma if spread.reach is None else torch.maximum(spread.sigma, spread.reach / WORST_SIGMAS)


def allowance_of(difference: Difference, spread: Spread) -> torch.Tensor:
    allowance = difference.base_tolerance + spread.bias + WORST_SIGMAS * _sigma(spread)
    return allowance if spread.reach is None else torch.maximum(allowance, spread.reach)


def four_tests(difference: Difference, spread: Spread) -> Finding | None:
    size, slack, sigma = difference.error.abs(), difference.base_tolerance + spread.bias, _sigma(spread)
    allowance = allowance_of(difference, spread)
    bad = size > allowance
    if not bad.any() and (tighter := _if_many_are_lost(difference, spread, allowance)) is not None:
        allowance, bad = tighter, size > tighter
    if bool(bad.any()):
        stats = metrics.describe(difference, bad, allowance)
        detail = f"{stats.bad_count:,} of {stats.count:,} values beyond rounding"
        return Finding("value", detail, stats, bad=bad, allowance=allowance)

    # Truncation errs evenly between nothing and one ULP, which has this RMS.
    unit = torch.hypot(sigma, slack / math.sqrt(3))
    live = (unit > 0) & ((difference.golden != 0) | (size > 0))
    if not bool(live.any()):
        return None
    far = slack + TAIL_SIGMAS * sigma
    tests: dict[str, Callable[[], str | None]] = {
        "rms": lambda: _rms(difference, unit, live, spread),
        "tail": lambda: _tail(difference, far, live, spread),
        "slope": lambda: _slope(difference, unit, spread),
    }
    for test, problem in ((test, run()) for test, run in tests.items()):
        if problem is not None:
            bad = size > slack
            return Finding(
                "value", problem, metrics.describe(difference, bad, far), "", "", test, bad, allowance
            )
    return None


def _if_many_are_lost(difference: Difference, spread: Spread, allowance: torch.Tensor) -> torch.Tensor | None:
    """A tighter allowance. In 16 bits the floor is about 1% of the neighbours: all of a small value.

    Another algebra loses the few values near a zero that way, and a fault loses many.
    """
    format, careful = difference.pair.arithmetic.format, difference.pair.arithmetic.careful
    if spread.own is None or careful is None or format.bits >= careful.format.bits:
        return None
    size, half = difference.error.abs(), difference.golden.abs() / 2
    usual = _LOST_SHARE * int(difference.golden.count_nonzero())
    most = usual + _SMALL_SAMPLE_SIGMAS * (1 + math.sqrt(usual))
    if int((size > half).count_nonzero()) <= most:
        return None
    sigma = torch.maximum(
        spread.own, spread.sigma * (careful.format.eps * tensors.library_ulps(careful.format) / format.eps)
    )
    tighter = torch.maximum(half, allowance_of(difference, dataclasses.replace(spread, sigma=sigma)))
    return torch.minimum(tighter, allowance) if int((size > tighter).count_nonzero()) > most else None


def _distinct(difference: Difference, live: torch.Tensor) -> int:
    """Equal results have equal errors, so they count as one observation."""
    return max(1, thinned(difference.golden[live]).unique().numel())


def _rms(difference: Difference, unit: torch.Tensor, live: torch.Tensor, spread: Spread) -> str | None:
    def rms(error: torch.Tensor, unit: torch.Tensor, live: torch.Tensor) -> float:
        return math.sqrt(float(torch.where(live, error / unit, 0.0).square().sum()) / max(1, int(live.sum())))

    found = rms(difference.error, unit, live)
    if found <= RMS_LIMIT:
        return None
    usual = max([1.0, *(rms(sample, thinned(unit), thinned(live)) for sample in spread.samples)])
    if found <= RMS_LIMIT * usual + _SMALL_SAMPLE_SIGMAS / math.sqrt(_distinct(difference, live)):
        return None
    return f"the error as a whole is {found:.1f} times what rounding makes"


def _tail(difference: Difference, far: torch.Tensor, live: torch.Tensor, spread: Spread) -> str | None:
    beyond = difference.error.abs() > far
    share = float(beyond.sum()) / int(live.sum())
    if share <= TAIL_SHARE or difference.discrete or _distinct(difference, beyond) <= _SMALL_SAMPLE_SIGMAS**2:
        return None
    usual = max([0.0, *(float((sample.abs() > thinned(far)).float().mean()) for sample in spread.samples)])
    if share <= TAIL_SHARE + 2 * usual:
        return None
    return f"{share:.1%} of the values are off by more than rounding makes in so many"


def _slope(difference: Difference, unit: torch.Tensor, spread: Spread) -> str | None:
    """Weighted least squares of the error against the golden: a wrong scale too small to show by itself."""
    systematic = difference.base_tolerance + spread.bias
    if difference.discrete:
        unit = torch.hypot(unit, difference.ulp / math.sqrt(12))
        systematic = difference.arithmetic_ulp
    # What cancellation leaves may be the very rounding error that the device lacks, so it has no scale.
    unit = torch.where((unit > 0) & (difference.golden.abs() > SIGNAL_SIGMAS * unit), unit, math.inf)
    golden = difference.golden / unit

    def slope(error: torch.Tensor, golden: torch.Tensor, unit: torch.Tensor) -> float:
        return float((error / unit * golden).sum()) / (float(golden.square().sum()) or math.inf)

    found = slope(difference.error, golden, unit)
    limit = slope(systematic, golden.abs(), unit)
    if abs(found) <= limit:
        return None
    copies = (
        golden.numel() / _distinct(difference, difference.golden != 0)
        if golden.numel() < _KEPT_ELEMENTS
        else 1
    )
    limit += _SLOPE_SIGMAS * math.sqrt(copies / float(golden.square().sum()))
    shared = (abs(slope(sample, thinned(golden), thinned(unit))) for sample in spread.samples)
    if abs(found) <= limit + _SLOPE_SAMPLE_MARGIN * max(shared, default=0.0):
        return None
    return f"the values are {1 + found:.7g} times the golden, a bias beyond rounding"
