"""Descriptions of the output in terms of its golden. They run nothing, and claim no cause."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from compmode.core import tensors
from compmode.diagnosis.evidence import FEWEST_BITS, Cause, Evidence, count
from compmode.diagnosis.places import Region

_FEWEST_TO_FIT = 8
_SMALLEST_FACTOR = 1e-6  # below it the output is as good as zero, which any golden fits
_MOST_SHIFT = 2
_MOST_SORTED = 65_536
_ROUGHNESS = 0.5
_SEEN = 4096  # values, to tell whether they vary


def _is_plain(evidence: Evidence) -> bool:
    return evidence.difference.misplaced is None and not evidence.pair.actual.is_complex()


def rearranged(evidence: Evidence) -> Iterator[Cause]:
    golden, rank = evidence.pair.golden, evidence.pair.golden.dim()
    if golden.numel() < 4 or not _is_plain(evidence) or len(evidence.golden.flatten()[:_SEEN].unique()) < 3:
        return
    if rank >= 2 and evidence.is_explained_by(golden.mT.reshape(golden.shape)):
        yield Cause("transposed", "the output is the golden transposed")
    if rank >= 3 and evidence.is_explained_by(golden.movedim(1, -1).reshape(golden.shape)):
        yield Cause("transposed", "the output is the golden in channels-last order")
    long_axes = [axis for axis in range(rank) if golden.shape[axis] > 1]
    for axis in long_axes:
        if evidence.is_explained_by(golden.flip(axis)):
            yield Cause("reordered", f"the output is the golden reversed along dimension {axis}")
    for axes in [*((axis,) for axis in long_axes), tuple(long_axes[-2:])]:
        for shift in (s for s in range(-_MOST_SHIFT, _MOST_SHIFT + 1) if s):
            # What moves in at the edge could be anything.
            inner = torch.zeros_like(evidence.bad)
            kept = slice(shift, None) if shift > 0 else slice(None, shift)
            inner[tuple(kept if axis in axes else slice(None) for axis in range(rank))] = True
            if count(evidence.bad & inner) >= 0.5 * evidence.bad_count > 1 and evidence.is_explained_by(
                evidence.golden.roll([shift] * len(axes), axes).where(inner, evidence.actual)
            ):
                along = " and ".join(map(str, axes))
                yield Cause("shifted", f"the output is the golden shifted by {shift} along dimension {along}")
    for axis in long_axes:
        length = golden.shape[axis]
        period = int(evidence.bad.movedim(axis, 0).reshape(length, -1).any(1).int().argmax())
        if period and evidence.is_explained_by(
            evidence.golden.index_select(axis, torch.arange(length) % period)
        ):
            yield Cause(
                "repeated", f"from index {period} of dimension {axis} on, the output repeats its start"
            )


def permuted(evidence: Evidence) -> Iterator[Cause]:
    if not _is_plain(evidence) or not _has_variety(evidence, evidence.bad):
        return
    # Sorting is slow, and only values with the golden's sum can be its own.
    if float(evidence.difference.error.sum().abs()) > float(evidence.difference.base_tolerance.sum()):
        return
    golden, order = evidence.golden.flatten().sort()
    gaps = (evidence.actual.flatten().sort().values - golden).abs()
    # Sorted samples of one distribution are close anyway, so only the last rounding is allowed for.
    if bool((gaps <= evidence.difference.base_tolerance.flatten()[order]).all()) and tensors.norm(
        gaps
    ) < 0.01 * tensors.norm(evidence.difference.error):
        yield Cause("permuted", "the output has the right values in the wrong places")


def _fit(
    evidence: Evidence, basis: torch.Tensor | None, dims: list[int], where: torch.Tensor | None = None
) -> torch.Tensor:
    """Weighted least squares of the error against one basis, or a constant, over these dimensions."""
    error, allowance, ulp = evidence.difference.error, evidence.allowance, evidence.difference.ulp
    least = min(float((allowance[at] + ulp[at]).min()) for at in evidence.slabs)
    shape = [1 if dim in dims else size for dim, size in enumerate(error.shape)]
    cross, squares = (torch.zeros(shape, dtype=torch.float64) for _ in range(2))
    for at in evidence.slabs:
        unit = (allowance[at] + ulp[at]).double()
        weight = (unit.new_tensor(least) / unit) * (1 if where is None else where[at])
        scaled, into = weight if basis is None else basis[at] * weight, () if len(at) - 1 in dims else at
        cross[into] += (error[at] * weight * scaled).sum(dims, keepdim=True)
        squares[into] += scaled.square().sum(dims, keepdim=True)
    return (cross / squares).nan_to_num(0.0)


def _has_variety(evidence: Evidence, where: torch.Tensor | None) -> bool:
    """Any one number is some multiple of any other, so a fit needs several."""
    first = evidence.golden.new_empty(0)
    for at in evidence.slabs:
        values = evidence.golden[at]
        first = torch.cat((first, values[(values != 0) & (True if where is None else where[at])]))[:_SEEN]
        if len(first) == _SEEN:
            break
    return len(first.unique()) >= 3


def scale_or_offset(evidence: Evidence, found: Region | None) -> Iterator[Cause]:
    if not _is_plain(evidence):
        return
    golden, everywhere = evidence.difference.golden, list(range(evidence.golden.dim()))
    for where in (None, *([found.mask] if found else [])):
        if not _has_variety(evidence, where):
            continue
        subject = (
            "the output is" if found is None or where is None else f"only in {found.text}, the output is"
        )
        slope = float(_fit(evidence, golden, everywhere, where))
        if abs(1 + slope) > _SMALLEST_FACTOR and evidence.is_explained_by(golden * (1 + slope), where):
            yield Cause(
                "scale" if where is None else "part scaled",
                f"{subject} the golden times {_factor(1 + slope)}",
            )
        offset = float(_fit(evidence, None, everywhere, where))
        if evidence.is_explained_by(golden + offset, where):
            yield Cause(
                "offset" if where is None else "part offset", f"{subject} the golden plus {offset:.4g}"
            )
    if not _has_variety(evidence, None):  # with so little to go on, only a telling factor counts
        for size in sorted({size for entry in evidence.inputs for size in entry.values.shape if size > 1}):
            for factor, word in ((size, "times"), (1 / size, "divided by")):
                if evidence.is_explained_by(golden * factor):
                    yield Cause("scale", f"the output is the golden {word} {size}, the size of a dimension")
    before = evidence.pair.before
    if before is not None and before.shape == golden.shape and _has_variety(evidence, None):
        change = golden - evidence.difference.real(before)
        slope = float(_fit(evidence, change, everywhere))
        if evidence.is_explained_by(golden + change * slope):
            yield Cause("scale", f"the change to the tensor is {_factor(1 + slope)} times what it should be")


def _factor(value: float) -> str:
    digits = next((n for n in range(2, 12) if float(f"{value:.{n}g}") != 1), 12) + 2
    return f"{value:.{digits}g}"


def per_line(evidence: Evidence) -> Iterator[Cause]:
    """A factor or an offset of its own for each row, column or channel."""
    golden, rank = evidence.difference.golden, evidence.golden.dim()
    if rank < 2 or not _is_plain(evidence) or not evidence.difference.is_float:
        return
    lines = {"row": [rank - 1], "column": list(range(rank - 1))}
    if rank > 2:
        lines["channel"] = [dim for dim in range(rank) if dim != 1]
    for line, dims in lines.items():
        varies = golden.amax(dims) > golden.amin(dims)
        if golden.numel() < _FEWEST_TO_FIT * varies.numel() or not bool(varies.any()):
            continue
        for name, basis in (("scale", golden), ("offset", None)):
            fitted = _fit(evidence, basis, dims)
            if name == "scale" and float((1 + fitted).abs().max()) < _SMALLEST_FACTOR:
                continue
            if evidence.is_explained_by(golden + fitted if basis is None else golden * (1 + fitted)):
                low, high = (float(bound) for bound in torch.aminmax(fitted))
                span = (
                    f"factor, from {_factor(1 + low)} to {_factor(1 + high)}"
                    if name == "scale"
                    else f"offset, from {low:.3g} to {high:.3g}"
                )
                yield Cause(f"{line} {name}", f"each {line} is the golden's with its own {span}")


def clipped(evidence: Evidence) -> Iterator[Cause]:
    if not _is_plain(evidence) or bool(evidence.bad.all()) or not _has_variety(evidence, evidence.bad):
        return
    low, high = (float(bound) for bound in torch.aminmax(evidence.actual))
    golden = evidence.difference.golden
    ends = [
        f"{end:g}" for end, cut in ((low, golden < low), (high, golden > high)) if (cut & evidence.bad).any()
    ]
    if low < high and evidence.is_explained_by(golden.clamp(low, high)):
        yield Cause("clipped", f"the output is the golden clipped at {' and '.join(ends)}")


def one_sided(evidence: Evidence) -> Iterator[Cause]:
    error, golden, bad = evidence.difference.error, evidence.difference.golden, evidence.bad
    if (
        evidence.pair.actual.dtype == torch.bool
        or evidence.bad_count < FEWEST_BITS
        or (bad & (error.abs() != 1)).any()
    ):
        return
    ways: dict[str, int | torch.Tensor] = {
        "too low": -1,
        "too high": 1,
        "nearer to zero": -golden.sign(),
        "further from zero": golden.sign(),
    }
    for way, along in ways.items():
        if not (bad & (error != along)).any():
            yield Cause("off by one", f"each wrong value is 1 {way}")


def follows_input(evidence: Evidence) -> Iterator[Cause]:
    """Rounding errors are noise, while these are alike wherever an input is."""
    difference = evidence.difference
    if not _is_plain(evidence) or difference.discrete:
        return
    every = (difference.error.numel() // _MOST_SORTED) | 1
    error, golden = (x.flatten()[::every].double() for x in (difference.error, difference.golden))
    for entry in evidence.inputs:
        if entry.values.shape != evidence.golden.shape or not entry.values.is_floating_point():
            continue
        inputs, order = entry.values.flatten()[::every].sort()
        if int((inputs.diff() != 0).sum()) < 32:
            continue
        for curve in (error[order], (error / golden).nan_to_num(0.0, 0.0, 0.0)[order]):
            if tensors.norm(curve.diff()) < _ROUGHNESS * tensors.norm(curve - curve.mean()):
                worst = entry.values.flatten()[difference.error.abs().argmax()].item()
                yield Cause(
                    "follows input",
                    f"the error follows the value of {entry.label}, "
                    f"and is largest ({float(difference.error.abs().max()):.2g}) at {worst:.3g}",
                )
