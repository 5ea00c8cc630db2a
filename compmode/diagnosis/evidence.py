"""A failed output, and the means to test a hypothesis about it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from compmode import tensors
from compmode.formats import Format
from compmode.judge import steps
from compmode.judge.case import Arithmetic, Finding, Pair
from compmode.judge.difference import Difference

# A hypothesis must leave no more than this share of the error, and be within rounding nearly everywhere.
_UNEXPLAINED = 0.35
_STRAYS = 0.01
_DEFAULT_STEPS = 8


class Cause(NamedTuple):
    name: str
    text: str


@dataclass(frozen=True)
class Input:
    label: str
    values: torch.Tensor  # as the golden got them
    format: Format
    strides: tuple[int, ...] = ()
    offset: int = 0
    # What the device's storage holds under other strides and another offset; None if that cannot be read.
    misread: Callable[[Sequence[int], int], torch.Tensor | None] = lambda strides, offset: None


class OutOfRuns(Exception):
    pass


@dataclass
class Evidence:
    pair: Pair
    finding: Finding
    inputs: Sequence[Input]
    settings: Mapping[str, Any]  # the arguments that are not tensors
    golden_of: Callable[[Sequence[torch.Tensor], Mapping[str, Any]], torch.Tensor]
    passes_with: Callable[[Arithmetic], bool]
    runs_left: int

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
        return (difference.step + typical) * _DEFAULT_STEPS

    @functools.cached_property
    def bad(self) -> torch.Tensor:
        if self.finding.bad is not None:
            return self.finding.bad
        return self.difference.error.abs() > self.allowance

    def rerun(
        self, inputs: Mapping[int, torch.Tensor] | None = None, settings: Mapping[str, Any] | None = None
    ) -> torch.Tensor | None:
        """The golden with some inputs, by place, or some settings changed. None if it refuses them."""
        if self.runs_left <= 0:
            raise OutOfRuns
        self.runs_left -= 1
        given = [(inputs or {}).get(place, entry.values) for place, entry in enumerate(self.inputs)]
        try:
            result = self.golden_of(given, settings or {})
        except Exception:
            return None
        return result if result.shape == self.pair.golden.shape else None

    def agrees(self, candidate: torch.Tensor) -> torch.Tensor:
        """Where the output is within rounding of the candidate."""
        if not self.difference.is_float:
            return self.pair.actual.long() == candidate.long() if self._is_exact else self._near(candidate)
        return self._near(candidate)

    @property
    def _is_exact(self) -> bool:
        return not bool(self.allowance.any())

    def _near(self, candidate: torch.Tensor) -> torch.Tensor:
        values = self.difference.real(candidate)
        slack = self.allowance
        if self.difference.is_float:
            stored = self.pair.stored
            values = torch.where(
                values.abs() > stored.largest * (1 + stored.eps / 2), values * math.inf, values
            )
            # The allowance was made for the golden's size, and the candidate may be far larger.
            larger = (values.abs() - self.golden.abs()).clamp(min=0).nan_to_num(0.0, 0.0)
            rounding = steps.library_steps(self.pair.arithmetic.format) * max(
                stored.eps, self.pair.arithmetic.format.eps
            )
            slack = slack + larger * (_DEFAULT_STEPS * rounding)
        same = (self.actual == values) | (self.actual.isnan() & values.isnan())
        return same | ((self.actual - values).abs() <= slack)

    def is_explained_by(self, candidate: torch.Tensor | None, where: torch.Tensor | None = None) -> bool:
        """Whether the output is the candidate: everywhere, or `where` given and right elsewhere."""
        if candidate is None:
            return False
        values = self.difference.real(candidate)
        agrees = self.agrees(candidate)
        if where is not None:
            agrees, values = agrees | ~where, torch.where(where, values, self.golden)
        if int((~agrees).sum()) > _STRAYS * int(self.bad.sum()):
            return False
        if self.difference.misplaced is not None or (not self.difference.is_float and self._is_exact):
            return True
        left = (self.actual - values).nan_to_num(0.0, 0.0, 0.0).abs()
        if not self.difference.discrete:  # the output's own rounding needs no explaining
            left = (left - self.difference.grain / 2).clamp(min=0)
        left = left[self.bad]
        return tensors.norm(left) <= _UNEXPLAINED * tensors.norm(self.difference.error[self.bad])

    def rounded(self, values: torch.Tensor, format: Format, truncate: bool = False) -> torch.Tensor:
        if not values.is_floating_point():
            return values
        gaps = steps.step(values.double(), format).to(values.dtype)
        in_steps = values / gaps
        return (in_steps.trunc() if truncate else in_steps.round()) * gaps
