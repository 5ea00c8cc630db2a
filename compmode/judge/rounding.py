"""The default checker: can rounding explain this error, element by element?

`passes_quickly` is the screen, which works piece by piece and never fails an output. The full tests get what
it leaves.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence

import torch

from compmode.core import formats, memory, tensors
from compmode.judge import blocks, case, grades, metrics, noise_estimate
from compmode.judge.blocks import Block
from compmode.judge.case import Arithmetic, AtenCall, Finding, GoldenRunner, NoVerdict, Pair, Right, Wrong
from compmode.judge.golden_profile import GoldenProfile, profile_golden
from compmode.judge.metrics import Difference
from compmode.ops import bounds
from compmode.ops.info import op_info
from compmode.ops.noise import accumulator_of

_ONE_SIDED_SAMPLE = 2048
_FEWEST_DROPPED = 16
_DROPPED_SHARE = 0.4
_WIDE = (torch.float32, torch.float64)
_SAMPLE = 4096
_GROSS = 10  # allowances
_SCRATCH = 16  # what the full tests take, in copies of the golden
# The statistics come from a sample here, so each must stay well inside its limit.
_RMS = 1.1
_TAIL_SHARE = noise_estimate.TAIL_SHARE / 3
_SLOPE_SHARE = 0.6
_SLOPE_SIGMAS = 2.0
_CAREFUL_ULPS = 0.8 * grades.CAREFUL_TIMES / math.sqrt(12)


def judge(pairs: Sequence[Pair], runner: GoldenRunner) -> Right | Wrong:
    verdict = _judge_as_given(pairs, runner)
    if isinstance(verdict, Right):
        return verdict
    flushed = _with_subnormals_flushed(runner)
    if flushed is not None:
        goldens = flushed.run(flushed.inputs)
        retried = [
            dataclasses.replace(pair, golden=golden) for pair, golden in zip(pairs, goldens, strict=True)
        ]
        if _changes(verdict.finding, pairs, retried) and isinstance(
            again := _judge_as_given(retried, flushed), Right
        ):
            return Right(again.imprecise)
    return verdict


def _changes(finding: Finding, pairs: Sequence[Pair], retried: Sequence[Pair]) -> bool:
    """Whether the golden of the worst element has moved by a tenth of its error."""
    at = finding.stats.worst_index
    for old, new in zip(pairs, retried, strict=True):
        if old.label == finding.stats.output and at is not None and old.golden.shape == new.golden.shape:
            actual, before, after = (x[at].item() for x in (old.actual, old.golden, new.golden))
            return not abs(after - before) < abs(actual - before) / 10
    return True


def passes_with(pairs: Sequence[Pair], runner: GoldenRunner, arithmetic: Arithmetic) -> bool:
    relaxed = [dataclasses.replace(pair, arithmetic=arithmetic, exact=False) for pair in pairs]
    return isinstance(_judge_as_given(relaxed, runner), Right)


def allowances(pairs: Sequence[Pair], runner: GoldenRunner, rough: bool = False) -> list[torch.Tensor]:
    """How far each element of a right answer can be from the golden, whatever the device gave this time."""
    differences = [
        Difference(dataclasses.replace(pair, actual=pair.golden.to(pair.actual.dtype))) for pair in pairs
    ]
    found = _profile(pairs, runner)
    allowed = [torch.zeros_like(difference.golden) for difference in differences]
    groups: dict[Arithmetic, dict[int, Difference]] = {}
    for place, difference in enumerate(differences):
        pair = difference.pair
        exact = pair.exact or (runner.aten is None and found.only_moves and _may_be_exact(pair, runner))
        if not exact and pair.arithmetic.format is not formats.EXACT and pair.golden.numel():
            groups.setdefault(pair.arithmetic, {})[place] = difference
    for arithmetic, group in groups.items():
        for place, spread in noise_estimate.spreads(group, runner, found, arithmetic, rough).items():
            allowed[place] = noise_estimate.allowance_of(group[place], spread)
    return allowed


def passes_quickly(pair: Pair, aten: AtenCall | None, place: int = 0) -> bool:
    """Whether one of the cheap tests passes an output of the right form, with nothing to remark on."""
    if not can_screen(pair):
        return tensors.same_bits(pair.actual, pair.golden)
    info = None if aten is None else op_info(aten.op)
    has_bounds = info is not None and (info.bounds is not None or (info.updates and pair.before is not None))
    if not (has_bounds and _is_plainly_beyond_one_ulp(pair)):
        if is_nearest(pair):
            return True
        if within_one_ulp(pair):
            first = Difference(_head(pair, _ONE_SIDED_SAMPLE))
            return (
                not _is_one_sided(first)
                and (aten is not None or not tensors.fits(first.golden, pair.stored))
                and (pair.arithmetic.format is pair.stored or _is_plainly_careful(pair))
            )
    if aten is None or info is None or not has_bounds:
        return False
    format, careful = pair.arithmetic.format, pair.arithmetic.careful
    is_careful = _is_plainly_careful(pair)
    if not is_careful and (careful is None or careful.format is not format):
        return False
    if info.updates and pair.before is not None:
        found = bounds.update(pair.before, pair.golden, format)
    else:
        found = info.noise_lower_bounds(aten.args, aten.kwargs, place, pair.golden, format)
    # In a careful kernel's format a bound is on its noise too, but for the terms that a long sum swamps.
    return any(
        (is_careful or shared is None) and within_noise(pair, sigma, shared) for sigma, shared in found
    )


def _is_plainly_careful(pair: Pair) -> bool:
    """From a sample, which must stay well inside the limit."""
    if pair.arithmetic.careful is None:
        return True
    golden, actual = _taken(pair, _sample(pair.golden.numel()))
    error, ulp = (actual.to(dtype=golden.dtype) - golden).abs_(), tensors.ulp(golden, pair.stored)
    if not _is_small(pair, error, ulp, golden):
        return False
    masks = metrics.masks_in(golden)
    return masks is None or _is_small(pair, *(x.masked_fill(masks, 0.0) for x in (error, ulp, golden)))


def _is_small(pair: Pair, error: torch.Tensor, ulp: torch.Tensor, golden: torch.Tensor) -> bool:
    size = tensors.norm(error)
    return size <= grades.plain_error(pair) / 2 * tensors.norm(golden) or (
        size <= _CAREFUL_ULPS * tensors.norm(ulp) and int((error > 2 * ulp).sum()) * 4 <= len(error)
    )


def _passing_as_stable(
    pairs: dict[int, Pair], runner: GoldenRunner, profile: Callable[[], GoldenProfile]
) -> list[int]:
    """The places of outputs that err no more than rounding the inputs, in float32 or wider, makes them."""
    info = runner.aten and op_info(runner.aten.op)
    if info and (info.sum or info.attention or info.is_norm):  # these have closed forms
        return []
    pairs = {
        place: pair
        for place, pair in pairs.items()
        if can_screen(pair) and pair.golden.numel() and _is_plainly_careful(pair) and not within_one_ulp(pair)
    }
    if not pairs or not profile().is_continuous or len(profile().calls) < (1 if info else 2):
        return []
    finest = max((accumulator_of(pair.arithmetic.format) for pair in pairs.values()), key=lambda f: f.bits)
    goldens = {place: pair.golden for place, pair in pairs.items()}
    sigmas = noise_estimate.from_inputs(goldens, runner, finest, profile().pointwise)
    return [place for place, pair in pairs.items() if within_noise(pair, sigmas[place])]


def _judge_as_given(pairs: Sequence[Pair], runner: GoldenRunner, is_block: bool = False) -> Right | Wrong:
    if finding := next(filter(None, map(case.check_form, pairs)), None):
        return Wrong(finding)
    rest = {place: pair for place, pair in enumerate(pairs) if not passes_quickly(pair, runner.aten, place)}
    if not rest:
        return Right()
    if finding := next(filter(None, map(metrics.check_specials, rest.values())), None):
        return Wrong(finding)
    profile = functools.cache(lambda: _profile(pairs, runner))
    cut = [] if is_block else blocks.cut(pairs, runner, profile)
    return _in_blocks(pairs, cut) or _in_full(rest, runner, profile)


def _in_blocks(pairs: Sequence[Pair], cut: Sequence[Block]) -> Right | Wrong | None:
    """None where the blocks differ in a matter of statistics, which is then for the whole to settle."""
    verdicts: list[Right] = []
    for number, block in enumerate(cut):
        verdict = _judge_as_given(block.pairs, block.runner, is_block=True)
        if isinstance(verdict, Wrong):
            finding = verdict.finding
            is_of_elements = finding.test == "worst" and not finding.cause
            return Wrong(_over_all(pairs, cut, number, finding)) if is_of_elements else None
        verdicts.append(verdict)
        if len({each.imprecise and each.imprecise.reason for each in verdicts}) > 1:
            return None
    return max(verdicts, key=lambda v: v.imprecise.error if v.imprecise else not v.one_sided, default=None)


def _over_all(pairs: Sequence[Pair], cut: Sequence[Block], first: int, finding: Finding) -> Finding:
    """The finding of the first block that fails, for the whole output."""
    worst = finding.stats
    # Beside a gross error, a rough estimate is enough to mark the rest.
    rough = abs((worst.actual or 0) - (worst.golden or 0)) > _GROSS * (worst.allowance or 0)
    place = [pair.label for pair in pairs].index(finding.stats.output)
    pair = pairs[place]
    bad = torch.zeros(tensors.as_real(pair.golden).shape, dtype=torch.bool)
    allowance = torch.empty(bad.shape, dtype=torch.promote_types(pair.actual.dtype.to_real(), torch.float32))

    def marked(number: int, block: Block) -> metrics.Marked:
        difference = Difference(block.pairs[place])
        difference.forgive_range_ends()
        allowed = (
            finding.allowance if number == first else allowances(block.pairs, block.runner, rough)[place]
        )
        assert allowed is not None
        allowance[block.at] = allowed
        if number >= first:
            bad[block.at] = difference.error.abs() > allowed
        return block.at, difference, bad[block.at], allowed

    stats = metrics.describe_slabs(pair, itertools.starmap(marked, enumerate(cut)))
    detail = f"{stats.bad_count:,} of {stats.count:,} values{finding.detail.partition(' values')[2]}"
    return dataclasses.replace(finding, detail=detail, stats=stats, bad=bad, allowance=allowance)


def _in_full(
    rest: dict[int, Pair], runner: GoldenRunner, profile: Callable[[], GoldenProfile]
) -> Right | Wrong:
    memory.require(_SCRATCH * sum(pair.golden.nbytes for pair in rest.values()))
    stable = _passing_as_stable(rest, runner, profile)
    differing = {place: Difference(pair) for place, pair in rest.items() if place not in stable}
    may_move = runner.aten is None and any(_may_only_move(d, runner) for d in differing.values())
    if may_move and profile().only_moves:
        differing = {
            place: Difference(dataclasses.replace(d.pair, exact=True)) for place, d in differing.items()
        }

    doubtful: dict[int, Difference] = {}
    for place, difference in differing.items():
        finding = _dropped_write(difference)
        if finding is None and not _within_one_ulp(difference):
            if difference.pair.exact or difference.pair.arithmetic.format is formats.EXACT:
                finding = _not_exact(difference)
            doubtful[place] = difference
        if finding is not None:
            return Wrong(finding)

    verdict = Right(one_sided=not doubtful and any(map(_is_one_sided, differing.values())))
    for arithmetic in dict.fromkeys(difference.pair.arithmetic for difference in differing.values()):
        group = {place: d for place, d in differing.items() if d.pair.arithmetic == arithmetic}
        graded = grades.grade(
            group, {p: group[p] for p in group if p in doubtful}, runner, profile, arithmetic
        )
        if isinstance(graded, Wrong):
            return graded
        verdict = graded if graded.imprecise else verdict
    return verdict


def _within_one_ulp(difference: Difference) -> bool:
    """The screen. Most healthy outputs end here."""
    if bool((difference.error.abs() <= difference.base_tolerance).all()):
        return True
    difference.forgive_range_ends()
    return bool((difference.error.abs() <= difference.base_tolerance).all())


def _not_exact(difference: Difference) -> Finding:
    bad = difference.error != 0
    stats = metrics.describe(difference, bad, difference.base_tolerance)
    detail = f"{stats.bad_count:,} of {stats.count:,} values differ, and this op is exact"
    return Finding("value", detail, stats, bad=bad, allowance=difference.base_tolerance)


def _may_be_exact(pair: Pair, runner: GoldenRunner) -> bool:
    converts = any(format.bits > pair.stored.bits for format in runner.formats)
    return not converts and not pair.stored.block and pair.arithmetic.format is pair.stored


def _may_only_move(difference: Difference, runner: GoldenRunner) -> bool:
    """A cheap sign that the golden did no arithmetic: the device's format holds its values exactly."""
    if difference.discrete or not _may_be_exact(difference.pair, runner):
        return False
    return tensors.fits(difference.golden.reshape(-1)[:_ONE_SIDED_SAMPLE], difference.pair.stored) and bool(
        difference.error.any()
    )


def _profile(pairs: Sequence[Pair], runner: GoldenRunner) -> GoldenProfile:
    if runner.aten is not None and op_info(runner.aten.op).is_written_out:
        return GoldenProfile(["rounds"], [runner.aten, runner.aten])  # smooth, of several sub-ops
    if runner.aten is not None:
        found = GoldenProfile()
        found.add(runner.aten.op, runner.aten.args, runner.aten.kwargs)
        return found
    found, again = profile_golden(lambda: runner.run(runner.inputs))
    # The spread of a golden that varies by itself would excuse any error.
    if found.random:
        raise NoVerdict("its golden draws random numbers")
    for pair, result in zip(pairs, again, strict=True):
        if not tensors.same_bits(result, pair.golden):
            repeat = dataclasses.replace(pair, actual=result, exact=False)
            if case.check_form(repeat) or not _within_one_ulp(Difference(repeat)):
                raise NoVerdict("its golden gives another result each time")
    return found


def _dropped_write(difference: Difference) -> Finding | None:
    """An optimizer's step can be smaller than the tolerance of the weight, so the change is judged too."""
    pair = difference.pair
    if pair.before is None or pair.before.shape != pair.actual.shape or difference.discrete:
        return None
    kept = tensors.bits(pair.actual) == tensors.bits(pair.before)
    if pair.arithmetic.format is not pair.stored or not bool(
        (kept & (difference.error.abs() > difference.ulp)).any()
    ):
        return None
    difference.forgive_range_ends()
    before = difference.real(pair.before)
    moves = ((difference.golden - before).abs() > difference.ulp) & (before != 0)
    should_move = moves & kept & (difference.error != 0)
    count, whole = int(should_move.sum()), bool(kept.all())
    # Rounding between sub-ops can leave a few values where they were, but not so many.
    if not count or not (whole or count >= max(_FEWEST_DROPPED, _DROPPED_SHARE * int(moves.sum()))):
        return None
    stats = metrics.describe(difference, should_move, difference.ulp)
    detail = f"{stats.bad_count:,} of {stats.count:,} values should have changed"
    diagnosis = f"{'the tensor was' if whole else 'they were'} left exactly as before: the write was dropped"
    return Finding("value", detail, stats, diagnosis, "unwritten", "change", should_move, difference.ulp)


def _is_one_sided(difference: Difference) -> bool:
    if (
        difference.discrete
        or difference.error.numel() < 64
        or difference.pair.arithmetic.format is not difference.pair.stored
    ):
        return False
    error, golden, ulp = (
        values.reshape(-1)[:_ONE_SIDED_SAMPLE]
        for values in (difference.error, difference.golden, difference.ulp)
    )
    outward = error * golden.sign() / ulp
    low, high = torch.aminmax(outward)
    return float(high) < 0.02 and -1 <= float(low) < -0.9 and outward.unique().numel() > 48


def _with_subnormals_flushed(runner: GoldenRunner) -> GoldenRunner | None:
    """The runner as a device that reads subnormal inputs as zero sees it; None if there are none."""
    inputs = list(runner.inputs)
    for place, (values, format) in enumerate(zip(inputs, runner.formats, strict=True)):
        if (values.is_floating_point() and not format.storage_only) and any(
            ((piece.abs() < format.tiny) & (piece != 0)).any() for (piece,) in tensors.pieces(values)
        ):
            inputs[place] = values * ~(values.abs() < format.tiny)
    return None if all(map(operator.is_, inputs, runner.inputs)) else runner.on(inputs)


def can_screen(pair: Pair) -> bool:
    """Whether the output is plain floats, beside a golden that is wide enough to measure with."""
    return (
        pair.golden.dtype in _WIDE
        and pair.actual.is_floating_point()
        and pair.actual.element_size() <= pair.golden.element_size()
        and not (pair.exact or pair.stored.block or pair.arithmetic.format.block)
        and pair.arithmetic.format.bits > 0
    )


def is_nearest(pair: Pair) -> bool:
    """Whether each value is the golden, correctly rounded."""
    dtype = pair.actual.dtype
    for golden, actual in tensors.pieces(pair.golden, pair.actual):
        if not tensors.same_bits(golden.to(dtype=dtype), actual):
            return False
    return True


def within_one_ulp(pair: Pair) -> bool:
    pieces = tensors.pieces(pair.golden, pair.actual)
    return all(_is_within(pair, *piece) for piece in pieces) and not _may_have_dropped(pair)


def _may_have_dropped(pair: Pair) -> bool:
    """Whether an op in place left a value as it was, over one ULP of the stored format from its golden."""
    if (
        pair.before is None
        or pair.before.shape != pair.actual.shape
        or pair.before.dtype != pair.actual.dtype
    ):
        return False
    for golden, actual, before in tensors.pieces(pair.golden, pair.actual, pair.before):
        kept = tensors.bits(actual) == tensors.bits(before)
        if int(kept.count_nonzero()):
            error = actual.to(dtype=golden.dtype, copy=True).sub_(golden).abs_()
            if float(error.sub_(tensors.ulp(golden, pair.stored)).mul_(kept).max()) > 0:
                return True
    return False


def _is_plainly_beyond_one_ulp(pair: Pair) -> bool:
    """From a sample of a large output, which spares it two passes that would fail."""
    if pair.golden.numel() <= 4 * _SAMPLE:
        return False
    return not _is_within(pair, *_taken(pair, _sample(pair.golden.numel())))


def within_noise(pair: Pair, sigma: torch.Tensor, shared: torch.Tensor | None = None) -> bool:
    """The four tests of `noise_estimate`, given a lower bound on sigma."""
    pieces = tensors.pieces(pair.golden, pair.actual, sigma)
    return (
        _is_usual(pair, sigma, shared)
        and all(_is_within(pair, *piece) for piece in pieces)
        and not _may_have_dropped(pair)
    )


def _head(pair: Pair, count: int) -> Pair:
    """The first elements alone."""
    golden, actual = _taken(pair, torch.arange(min(count, pair.golden.numel())))
    return dataclasses.replace(pair, actual=actual, golden=golden, before=None)


def _taken(pair: Pair, places: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return pair.golden.take(places), tensors.bits(pair.actual).take(places).view(pair.actual.dtype)


def _base_tolerance(pair: Pair, golden: torch.Tensor) -> tuple[torch.Tensor, float]:
    """A tensor and a factor whose product is at most `Difference.base_tolerance`."""
    stored, format = pair.stored, pair.arithmetic.format
    factor = max(stored.eps, format.eps * tensors.library_ulps(format))
    return tensors.leading_power(golden).clamp_(min=min(stored.tiny, format.tiny)), factor


def _is_within(
    pair: Pair, golden: torch.Tensor, actual: torch.Tensor, sigma: torch.Tensor | None = None
) -> bool:
    if golden.dtype == torch.float64 and actual.dtype == torch.float32:
        # Several times faster in float32. Rounding the golden may cross a power of 2, and costs up to a ULP.
        golden = golden.to(dtype=torch.float32)
        power, factor = _base_tolerance(pair, golden * (1 - formats.FLOAT32.eps))
        excess = golden.sub_(actual).abs_().sub_(power, alpha=factor - formats.FLOAT32.eps)
    else:
        power, factor = _base_tolerance(pair, golden)
        excess = actual.to(dtype=golden.dtype, copy=True).sub_(golden).abs_().sub_(power, alpha=factor)
    if sigma is not None:
        excess.sub_(sigma, alpha=noise_estimate.WORST_SIGMAS)
    # A NaN or an infinity, on either side, makes this NaN or infinite.
    return float(excess.max()) <= 0


@functools.lru_cache(maxsize=64)
def _sample(count: int) -> torch.Tensor:
    if count <= _SAMPLE:
        return torch.arange(count)
    return torch.randint(count, (_SAMPLE,), generator=torch.Generator().manual_seed(0)).sort().values


def _is_usual(pair: Pair, sigma: torch.Tensor, shared: torch.Tensor | None) -> bool:
    places = _sample(pair.golden.numel())
    golden, actual = _taken(pair, places)
    if int(golden.count_nonzero()) * 4 < len(places) < pair.golden.numel():  # zeros say nothing
        places = pair.actual.flatten().logical_or(pair.golden.flatten()).nonzero().squeeze(1)
        places = places[_sample(len(places))]
        golden, actual = _taken(pair, places)
    error = actual.to(dtype=golden.dtype) - golden
    sigma = sigma.expand(pair.golden.shape).take(places).to(dtype=golden.dtype)
    power, factor = _base_tolerance(pair, golden)
    slack = power.mul_(factor)
    live = int(((golden != 0) | (error != 0)).sum())
    if int((error.abs() > slack.add(sigma, alpha=noise_estimate.TAIL_SIGMAS)).sum()) > _TAIL_SHARE * live:
        return False
    unit = torch.hypot(sigma, slack / math.sqrt(3))
    if shared is not None:
        slack = slack + sigma * shared.expand(pair.golden.shape).take(places) / _SLOPE_SHARE
    error, golden, slack = error / unit, golden / unit, slack / unit
    if not float(error.dot(error)) <= _RMS**2 * live:
        return False
    golden *= golden.abs() > noise_estimate.SIGNAL_SIGMAS
    by_chance = _SLOPE_SIGMAS * math.sqrt(float(golden.dot(golden)) * len(places) / pair.golden.numel())
    return abs(float(error.dot(golden))) <= _SLOPE_SHARE * float(slack.dot(golden.abs())) + by_chance
