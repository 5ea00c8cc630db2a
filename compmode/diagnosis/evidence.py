"""A failed output, and the means to test a hypothesis about it."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from compmode.core import tensors
from compmode.core.formats import Format
from compmode.core.tensors import Slab
from compmode.judge.case import Finding, Pair
from compmode.judge.metrics import Difference

# A hypothesis must be within rounding nearly everywhere, and leave no more than this share of the error.
_STRAYS = 0.01
_UNEXPLAINED = 0.2
_UNEXPLAINED_BY_A_FIT = 0.02  # a free number lets a mechanism come close to many errors that are not its own
# It must predict so many bits of the error that among a hundred false ones, none is likely to.
FEWEST_BITS = 14
_PROBED = 1024
_DEFAULT_ULPS = 8


def count(mask: torch.Tensor) -> int:
    """A sum would first widen the whole mask to int64."""
    return int(mask.count_nonzero())


class Cause(NamedTuple):
    name: str
    text: str
    subject: str = ""  # what it blames, where two causes of one name would contradict each other


@dataclass(frozen=True)
class Input:
    label: str
    values: torch.Tensor  # as the golden got them
    format: Format
    # What the device's storage gives a kernel that misreads it, by the words for that mistake.
    misread: Mapping[str, torch.Tensor] = field(default_factory=dict)


class OutOfTime(Exception):
    pass


@dataclass
class Evidence:
    pair: Pair
    finding: Finding
    inputs: Sequence[Input]
    settings: Mapping[str, Any]  # the arguments that are not tensors
    golden_of: Callable[[Sequence[torch.Tensor], Mapping[str, Any]], torch.Tensor]
    passes_at: Callable[[Format], bool]
    deadline: float = math.inf

    @functools.cached_property
    def difference(self) -> Difference:
        return Difference(self.pair)

    @functools.cached_property
    def actual(self) -> torch.Tensor:
        return self.difference.real(self.pair.actual)

    @functools.cached_property
    def golden(self) -> torch.Tensor:
        return self.difference.real(self.pair.golden)

    @functools.cached_property
    def allowance(self) -> torch.Tensor:
        difference = self.difference
        if self.finding.allowance is not None:
            return self.finding.allowance
        if not difference.is_float:
            return torch.zeros_like(difference.golden)
        typical = difference.golden.abs().median() * self.pair.arithmetic.format.eps
        return (difference.base_tolerance + typical) * _DEFAULT_ULPS

    @functools.cached_property
    def bad(self) -> torch.Tensor:
        if self.finding.bad is not None:
            return self.finding.bad
        return self.difference.error.abs() > self.allowance

    @functools.cached_property
    def bad_count(self) -> int:
        return count(self.bad)

    @functools.cached_property
    def slabs(self) -> list[Slab]:
        return tensors.slabs(self.pair.golden.shape)

    def rerun(
        self, inputs: Mapping[int, torch.Tensor] | None = None, settings: Mapping[str, Any] | None = None
    ) -> torch.Tensor | None:
        """The golden with some inputs, by place, or some settings changed. None if it refuses them."""
        given = [(inputs or {}).get(place, entry.values) for place, entry in enumerate(self.inputs)]
        try:
            result = self.golden_of(given, settings or {})
        except Exception:
            return None
        return result if result.shape == self.pair.golden.shape else None

    def _agrees(self, candidate: torch.Tensor, at: Slab) -> torch.Tensor:
        """Where a slab of the output is within rounding of the candidate's."""
        if not self._is_exact:
            return self._near(candidate, at)
        if candidate.is_floating_point():  # a fitted factor or offset, which is not quite whole
            return (self.actual[at] - candidate).abs() < 0.01
        return self.pair.actual[at].long() == candidate.long()

    @functools.cached_property
    def _is_exact(self) -> bool:
        return not (self.difference.is_float or self.allowance.any())

    def _near(self, candidate: torch.Tensor, at: Slab) -> torch.Tensor:
        actual, values, slack = self.actual[at], self.difference.real(candidate), self.allowance[at]
        if self.difference.is_float:
            stored = self.pair.stored
            values = torch.where(
                values.abs() > stored.largest * (1 + stored.eps / 2), values * math.inf, values
            )
            # The tolerance was made for the golden's size, and the candidate may be far larger.
            larger = (values.abs() - self.golden[at].abs()).clamp(min=0).nan_to_num(0.0, 0.0)
            rounding = tensors.library_ulps(self.pair.arithmetic.format) * max(
                stored.eps, self.pair.arithmetic.format.eps
            )
            slack = slack + larger * (_DEFAULT_ULPS * rounding)
        same = (actual == values) | (actual.isnan() & values.isnan())
        return same | ((actual - values).abs() <= slack)

    @functools.cached_property
    def _probe(self) -> torch.Tensor:
        """The flat indices of some wrong elements, from all over the output."""
        every, seen, found = max(1, self.bad_count // _PROBED), 0, []
        for number, piece in enumerate(self.bad.flatten().split(tensors.PIECE_SIZE)):
            wrong = piece.nonzero().flatten()
            found.append(wrong[-seen % every :: every] + number * tensors.PIECE_SIZE)
            seen += len(wrong)
        return torch.cat(found)

    def is_explained_by(
        self, candidate: torch.Tensor | None, where: torch.Tensor | None = None, fitted: bool = False
    ) -> bool:
        """Whether the candidate predicts the wrong elements, and the right ones too.

        With `where`, it speaks only for that part. `fitted` says that a number in it was chosen to match.
        """
        if time.monotonic() >= self.deadline:
            raise OutOfTime
        if candidate is None or self._predicted_bits(candidate, where is None) < FEWEST_BITS:
            return False
        strays = 0
        for at in self.slabs:
            # Any NaN equals any other, so a wrong one is never predicted.
            astray = ~self._agrees(candidate[at], at) | (self.bad[at] & self.actual[at].isnan())
            strays += count(astray if where is None else astray & where[at])
            if strays > _STRAYS * self.bad_count:
                return False
        return self._is_exact or self._leaves_little(candidate, fitted)

    def _leaves_little(self, candidate: torch.Tensor, fitted: bool) -> bool:
        """Of the error: overall, and in most of the wrong elements."""
        all_left, all_allowed, within = 0.0, 0.0, 0
        for at in self.slabs:
            whole = self.actual[at], self.golden[at], self.difference.real(candidate[at])
            actual, golden, values = (each.masked_select(self.bad[at]) for each in whole)
            left = (actual - values).nan_to_num(0.0, 0.0, 0.0).abs()
            if self.difference.is_float and not fitted:  # the output's own rounding needs no explaining
                left = (left - tensors.ulp(actual, self.pair.stored) / 2).clamp(min=0)
            # The tolerance was made for the golden's size: under it, any two far smaller outputs would match.
            size = torch.fmin((actual - golden).abs(), actual.abs()).nan_to_num(0.0, 0.0)
            limit = size * (_UNEXPLAINED_BY_A_FIT if fitted else _UNEXPLAINED)
            all_left = math.hypot(all_left, tensors.norm(left))
            all_allowed = math.hypot(all_allowed, tensors.norm(limit))
            within += count(left <= limit)
        return all_left <= all_allowed and within > self.bad_count / 2

    def _predicted_bits(self, candidate: torch.Tensor, predicts_place: bool) -> float:
        """How much closer to the wrong elements the candidate is than the golden or zero is, in bits."""
        actual, golden, values = (
            self.difference.real(_taken(x, self._probe)).double()
            for x in (self.actual, self.golden, candidate)
        )
        ulp = tensors.ulp(actual, self.pair.stored) if self.difference.is_float else torch.ones_like(actual)
        if not bool(actual.frac().any() | golden.frac().any()):  # whole numbers meet by chance
            ulp = ulp.clamp(min=1)
        size = torch.fmin((actual - golden).abs(), actual.abs())
        left = torch.where(actual == values, 0.0, actual - values).abs()
        bits = (size / torch.maximum(left, ulp / 2)).log2().nan_to_num(0.0, 0.0, 0.0)
        if float(((left <= ulp / 2) | (bits > 1)).float().mean()) <= 0.5:  # where most candidates end
            return 0.0
        # Any mistake may give a zero or an infinity, and equal elements err alike: only their places tell.
        telling = (actual != 0) & actual.isfinite()
        pairs = torch.stack([actual, golden.nan_to_num()], 1)[telling].tolist()
        distinct = dict(zip(map(tuple, pairs), bits[telling].tolist(), strict=True))
        is_constant = len(distinct) == 1 < len(actual)  # as of constant inputs, whose terms are all alike
        return max(0.0 if is_constant else sum(distinct.values()), self.bits_of_place * predicts_place)

    @functools.cached_property
    def bits_of_place(self) -> float:
        """What it takes to say which elements are wrong, of those that could have shown it."""
        total, wrong = self.bad.numel(), self.bad_count
        if not (self.bad & (self.actual != 0)).any():  # so it would not show where zero is right anyway
            total -= count(~self.bad & (self.golden.abs() <= self.allowance))
        ways = math.lgamma(total + 1) - math.lgamma(wrong + 1) - math.lgamma(total - wrong + 1)
        return ways / math.log(2)

    def may_be_rounding(self, format: Format) -> bool:
        """Rounding that leaves so little of the result would match whatever else wipes it out."""
        return not self.difference.is_float or (self.finding.stats.rel_l2 or 0.0) <= min(30 * format.eps, 0.5)

    def rounded(self, values: torch.Tensor, format: Format, truncate: bool = False) -> torch.Tensor:
        if not values.is_floating_point():
            return values
        gaps = tensors.ulp(values.double(), format).to(values.dtype)
        in_ulps = values / gaps
        return (in_ulps.trunc() if truncate else in_ulps.round()) * gaps


def _taken(values: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """By way of the bits, as some dtypes have no `take`."""
    return tensors.bits(values).take(places).view(tensors.as_real(values).dtype)
