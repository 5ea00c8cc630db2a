"""Grades outputs that are not exact: right, imprecise or wrong.

An output must first be explained: by its stated arithmetic, by another stable algorithm, or by a trait of the
device. It is then right if a careful kernel would err a third as much, and otherwise imprecise.
docs/verdicts.md gives the reasons for the constants.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Callable

import torch
import torch.nn.functional as F

from compmode.core import formats, profiles, tensors
from compmode.judge import metrics, noise_estimate
from compmode.judge.case import Arithmetic, Finding, GoldenRunner, Imprecision, Pair, Right, Wrong
from compmode.judge.golden_profile import GoldenProfile
from compmode.judge.metrics import Difference
from compmode.judge.noise_estimate import Spread, four_tests
from compmode.ops.info import op_info

CAREFUL_TIMES = 3.0
_REAL_LOSS = 0.05
_NOISE_TRAITS = ("accumulator", "atomics", "split sums", "truncated sums", "biased sums")
# Below this relative error, no sum of up to 4,096 terms in float32 is remarkable.
_PLAIN_FLOAT32_ULPS = 1024
# A float32 output beside 16-bit ones is a sum or a statistic, which has had a few roundings.
_PLAIN_WIDER_ULPS = 16
_FAINT_ULPS = 1 / 32  # one rounding makes about a fifth
_SHORTEST_ROW = 16
_ALGORITHM_ULPS = 2.0
_WINOGRAD_ULPS = 24.0  # at the corner of a tile of F(4x4, 3x3), which errs most
_FEWEST_STEPS, _LONGEST_CHUNK = 8, 256
_TILE = 9

Differences = dict[int, Difference]


def grade(
    differing: Differences,
    doubtful: Differences,
    runner: GoldenRunner,
    profile: Callable[[], GoldenProfile],
    arithmetic: Arithmetic,
) -> Right | Wrong:
    """Those that are `doubtful` are more than one ULP of their arithmetic off."""
    spreads: dict[int, Spread] = {}
    reasons: dict[int, str] = {}
    if doubtful:
        finding = _explain(doubtful, runner, profile(), arithmetic, spreads, reasons)
        if finding is not None:
            return Wrong(finding)
    careful = arithmetic.careful
    coarse = {
        place: difference
        for place, difference in differing.items()
        if not (careful is None or place in reasons or difference.discrete or is_plainly_careful(difference))
    }
    if coarse and careful is not None:
        for place in _beyond(careful, coarse, runner, profile()):
            reasons[place] = _narrow_reason(arithmetic, profile(), _error(differing[place]))
            if arithmetic.insists:
                return Wrong(_not_as_required(differing[place], reasons[place], careful))
    for place, reason in reasons.items():
        if place in spreads and _error(differing[place]) > _REAL_LOSS:
            finding = _if_vacuous(differing[place], spreads[place], reason)
            if finding is not None and not _is_noise(place, differing[place], runner, profile()):
                return Wrong(finding)
    found = [Imprecision(reason, _error(differing[place])) for place, reason in reasons.items()]
    return Right(max(found, key=lambda imprecision: imprecision.error, default=None))


def _explain(
    doubtful: Differences,
    runner: GoldenRunner,
    profile: GoldenProfile,
    arithmetic: Arithmetic,
    spreads: dict[int, Spread],
    reasons: dict[int, str],
) -> Finding | None:
    """Fills in what explains each output, and the reason where the stated arithmetic does not."""
    algorithm, ulps = _other_algorithm(profile)

    def test(difference: Difference, spread: Spread) -> Finding | None:
        finding = four_tests(difference, spread)
        if finding is None or not algorithm or spread.is_rough or difference.discrete:
            return finding
        return four_tests(difference, _at_neighbours_scale(difference, spread, ulps)) and finding

    finding, found = noise_estimate.examine(doubtful, runner, profile, arithmetic, test)
    spreads |= found
    for place, spread in found.items() if algorithm else ():
        difference = doubtful[place]
        if not _is_slight(difference) and four_tests(difference, spread):
            reasons[place] = algorithm
    if finding is None:
        return None

    rest = {place: difference for place, difference in doubtful.items() if place not in found}
    if reason := _shortcut_reason(rest, arithmetic, profile):
        by_shortcuts = dataclasses.replace(arithmetic, uses_shortcuts=True)
        if noise_estimate.examine(rest, runner, profile, by_shortcuts, _at_half_the_noise)[0] is None:
            reasons |= dict.fromkeys(rest, reason)
            return None
    if not (reason := _trait_reason(arithmetic, profile)):
        return finding
    unexplained, found = noise_estimate.examine(
        rest, runner, profile, dataclasses.replace(arithmetic, uses_traits=True), test
    )
    if unexplained is not None:
        return finding
    spreads |= found
    for place, difference in rest.items():
        if _error(difference) > _REAL_LOSS:
            return real_loss(finding, reason, _error(difference))
        if not _is_slight(difference):
            if arithmetic.insists and arithmetic.careful is not None:
                return _not_as_required(difference, reason, arithmetic.careful)
            reasons[place] = reason
    return None


def real_loss(finding: Finding, reason: str, error: float) -> Finding:
    said = f"the device's stock kernel is known to do this ({reason}), and here it loses {error:.0%}"
    return dataclasses.replace(finding, diagnosis=said, cause="trait")


def is_real_loss(error: float) -> bool:
    return error > _REAL_LOSS


def _error(difference: Difference) -> float:
    """The greater of the whole output's and of that among its masks, which may be real values."""
    whole = difference.error, difference.golden
    parts = [whole] if difference.masks is None else [whole, tuple(map(difference.unmasked, whole))]
    return max(metrics.relative(tensors.norm(error), tensors.norm(golden)) for error, golden in parts)


def _is_slight(difference: Difference) -> bool:
    """Whether a narrow output's own rounding all but hides it."""
    return difference.pair.stored.bits < formats.FLOAT32.bits and _is_within_times(difference, 0.0)


def plain_error(pair: Pair) -> float:
    """The relative error that needs no noise estimate to be called careful, whatever the output's ULP."""
    arithmetic = pair.arithmetic
    if arithmetic.careful is None:
        return math.inf
    inside = arithmetic.careful.format
    narrower = arithmetic.narrowest if arithmetic.insists else arithmetic.format
    return (
        inside.eps
        * (_PLAIN_WIDER_ULPS if narrower.bits < inside.bits else _PLAIN_FLOAT32_ULPS)
        * (inside.bits >= formats.FLOAT32.bits)
    )


def is_plainly_careful(difference: Difference) -> bool:
    return _error(difference) <= plain_error(difference.pair) or _is_within_times(difference, 0.0)


def _is_within_times(difference: Difference, sigma: torch.Tensor | float) -> bool:
    """Whether it is within three times this noise and one rounding, overall and in most rows."""
    error, noise = difference.error, torch.hypot(difference.ulp / math.sqrt(12), torch.as_tensor(sigma))
    if not tensors.norm(error) <= _times(error.numel()) * tensors.norm(noise):
        return False
    if difference.masks is not None:
        error, noise = map(difference.unmasked, (error, noise))
        if not tensors.norm(error) <= _times(max(1, int(noise.count_nonzero()))) * tensors.norm(noise):
            return False
    if error.dim() < 2 or error.shape[-1] < _SHORTEST_ROW:
        return True
    scale = noise.amax(-1, keepdim=True)  # so that no square overflows
    ratios = torch.linalg.vector_norm(error / scale, dim=-1) / torch.linalg.vector_norm(noise / scale, dim=-1)
    return not float(ratios.median()) > _times(error.shape[-1])


def _times(count: int) -> float:
    return CAREFUL_TIMES * (1 + 1 / math.sqrt(max(count, 1)))


def _as_careful(
    difference: Difference, careful: Arithmetic, actual: torch.Tensor | None = None
) -> Difference:
    pair = difference.pair
    found = Difference(
        dataclasses.replace(pair, arithmetic=careful, actual=pair.actual if actual is None else actual)
    )
    found.forgive_range_ends()
    return found


def _beyond(
    careful: Arithmetic, coarse: Differences, runner: GoldenRunner, profile: GoldenProfile
) -> list[int]:
    """The places of the outputs that a careful kernel's own noise does not account for."""
    differences = {place: _as_careful(difference, careful) for place, difference in coarse.items()}

    def test(difference: Difference, spread: Spread) -> Finding | None:
        is_within = _is_within_times(difference, spread.sigma + spread.bias)
        return None if is_within else four_tests(difference, spread)

    passed = noise_estimate.examine(differences, runner, profile, careful, test, settles_early=True)[1]
    return [place for place in coarse if place not in passed]


def _at_half_the_noise(difference: Difference, spread: Spread) -> Finding | None:
    """A shortcut loses its digits in a subtraction, which is rounded better than a library's functions."""
    halved = [sample / 2 for sample in spread.samples]
    return four_tests(difference, dataclasses.replace(spread, sigma=spread.sigma / 2, samples=halved))


def _shortcut_reason(failed: Differences, arithmetic: Arithmetic, profile: GoldenProfile) -> str:
    """A shortcut excuses only the last digits of float32 or wider."""
    found = (op_info(call.op).shortcut for call in profile.calls)
    reason = next((shortcut.reason for shortcut in found if shortcut), "")
    if not reason or arithmetic.format.bits < formats.FLOAT32.bits:
        return ""
    return reason if max(map(_error, failed.values())) <= _PLAIN_FLOAT32_ULPS * arithmetic.format.eps else ""


def _trait_reason(arithmetic: Arithmetic, profile: GoldenProfile) -> str:
    """That of the first trait that bears on one of the golden's sub-ops."""
    in_use = dataclasses.replace(arithmetic, uses_traits=True)
    families = dict.fromkeys(op_info(call.op).family for call in profile.calls) if arithmetic.traits else ()
    is_narrow = arithmetic.format.bits < formats.FLOAT32.bits
    kinds = (kind for kind in reversed(_NOISE_TRAITS) if is_narrow or kind == "truncated sums")
    found = next((kind for kind in kinds if any(in_use.trait(kind, family) for family in families)), "")
    return found and profiles.REASONS[found].format(format=arithmetic.format.name)


def _narrow_reason(arithmetic: Arithmetic, profile: GoldenProfile, error: float) -> str:
    """Only a lone op can be held to have a trait: a kernel of several may have rounded anywhere."""
    assert arithmetic.careful is not None
    is_lone = len({call.op for call in profile.calls}) == 1
    if is_lone and (reason := _trait_reason(arithmetic, profile)):
        return reason
    if arithmetic.format.bits < arithmetic.careful.format.bits:
        rounds = f"rounds to {arithmetic.format.name} on the way"
        # Roundings that a sum has averaged look just like a fast exp.
        is_faint = error < _FAINT_ULPS * arithmetic.format.eps
        return f"it approximates a function, or {rounds}" if is_faint else f"it {rounds}"
    if arithmetic.narrowest.bits < arithmetic.careful.narrowest.bits:
        return f"it multiplies in {arithmetic.narrowest.name}"
    return "it adds a long sum one term at a time"


def _as_a_whole(difference: Difference, detail: str, diagnosis: str, cause: str) -> Finding:
    bad = difference.error.abs() > difference.ulp / 2
    return Finding("value", detail, metrics.describe(difference, bad), diagnosis, cause, "rms", bad)


def _not_as_required(difference: Difference, reason: str, careful: Arithmetic) -> Finding:
    required = careful.format.name if careful.matmul is not formats.TF32 else careful.matmul.name
    detail = f"the relative error is {_error(difference):.2g}, over three times a {required} kernel's"
    return _as_a_whole(difference, detail, f"it is as if {reason}, but compute is {required}", "compute")


def _if_vacuous(difference: Difference, spread: Spread, reason: str) -> Finding | None:
    """An explanation that would pass zero, or twice the value, explains nothing."""
    pair = difference.pair
    others = (
        Difference(dataclasses.replace(pair, actual=(pair.golden * factor).to(pair.actual.dtype)))
        for factor in (0, 2)
    )
    if all(four_tests(other, spread) for other in others):
        return None
    detail = f"the relative error is {_error(difference):.2g}"
    said = f"either it is wrong, or {reason} and that leaves nothing of the result"
    return _as_a_whole(difference, detail, said, "no digits")


def _is_noise(place: int, difference: Difference, runner: GoldenRunner, profile: GoldenProfile) -> bool:
    """Whether the golden is itself only what cancellation left, so that there is no result to lose."""
    careful = difference.pair.arithmetic.careful
    if careful is None:
        return True
    pair = difference.pair
    # Its inputs' own rounding may be all that it is. Not so a loss, which is wanted however small it is.
    may_be_a_loss = pair.golden.numel() == 1 or (
        pair.golden.numel() < _SHORTEST_ROW and not pair.actual.any()
    )
    if profile.is_continuous and not may_be_a_loss and not pair.golden.is_complex():
        moved = noise_estimate.from_inputs(
            {place: pair.golden}, runner, pair.arithmetic.format, profile.pointwise
        )
        if tensors.norm(pair.golden) <= noise_estimate.SIGNAL_SIGMAS * tensors.norm(moved[place]):
            return True
    zero = _as_careful(difference, careful, torch.zeros_like(pair.actual))
    return not _beyond(careful, {place: zero}, runner, profile)


def _other_algorithm(profile: GoldenProfile) -> tuple[str, float]:
    """The reason, if the golden is of a kind that has other stable algorithms, and their noise in ULP."""
    calls = Counter(
        (call.op, *(x.shape for x in call.args if isinstance(x, torch.Tensor))) for call in profile.calls
    )
    steps = max(calls.values(), default=0)
    if steps >= _FEWEST_STEPS:  # a chunk's decays are exponentials of differences of running sums
        return "it errs as a chunked scan does", _ALGORITHM_ULPS * min(steps, _LONGEST_CHUNK)
    mixing = [info for op, *_ in calls if (info := op_info(op)).mixes_neighbours]
    if profile.escapes or mixing:
        ulps = _WINOGRAD_ULPS if any(info.product for info in mixing) else _ALGORITHM_ULPS
        return "it errs at the scale of neighbouring values, as an FFT or Winograd's algorithm does", ulps
    return "", 0.0


def _at_neighbours_scale(difference: Difference, spread: Spread, ulps: float) -> Spread:
    """With noise of so many ULP, float32's or finer, at the size of an element's tile and of its plane."""
    golden = difference.pair.golden
    size = golden.abs().nan_to_num(0.0, 0.0).to(difference.dtype)
    size = torch.atleast_2d(size if golden.is_complex() else difference.unmasked(size))
    planes = size.reshape(-1, *size.shape[-2:])
    typical = torch.linalg.vector_norm(planes.double(), dim=(1, 2), keepdim=True) / math.sqrt(
        planes[0].numel()
    )
    if golden.is_complex():  # each line of a spectrum is a transform of its own, which a peak may dominate
        lines = [planes.double().square().mean(dim, keepdim=True).sqrt() for dim in (1, 2)]
        typical = torch.maximum(*lines).maximum(typical)
    near = F.max_pool2d(planes, _TILE, 1, _TILE // 2)
    scale = torch.hypot(near / 2, typical.to(near.dtype)).reshape(golden.shape)
    eps = min(difference.pair.arithmetic.format.eps, formats.FLOAT32.eps)
    scale = scale.unsqueeze(-1) if golden.is_complex() else scale
    return dataclasses.replace(spread, sigma=torch.hypot(spread.sigma, scale * (ulps * eps)), own=None)
