"""The error of one output, once what is harmless about NaN, overflow and underflow is taken out."""

from __future__ import annotations

import functools
import math

import torch

from compmode.core import formats, tensors
from compmode.judge import steps
from compmode.judge.case import Pair

# A device may saturate where the golden "just" overflows. The sum of two finfo.min masks is the far end.
_SATURATION_REACH = 2.01


class Difference:
    """Real-valued tensors of one shape: `golden`, `error`, and `misplaced` (NaN or infinity) if any is."""

    def __init__(self, pair: Pair) -> None:
        self.pair = pair
        self.is_float = tensors.is_inexact(pair.actual.dtype)
        # A golden that casts to float8 has chosen its codes: a neighbour needs the same excuse as an integer.
        self.discrete = not self.is_float or formats.of_dtype(pair.golden.dtype).storage_only
        self.misplaced: torch.Tensor | None = None
        wide = {formats.of_dtype(pair.actual.dtype), formats.of_dtype(pair.golden.dtype)}
        self.dtype = torch.float64 if wide & {formats.FLOAT64, formats.EXACT} else torch.float32
        self.golden = self.real(pair.golden)
        self.error = self._float_error() if self.is_float else self._integer_error()

    def real(self, values: torch.Tensor) -> torch.Tensor:
        return tensors.as_real(values).to(self.dtype)

    @functools.cached_property
    def _size(self) -> torch.Tensor:
        """Both parts of a complex number are rounded at the scale of its modulus."""
        if not self.pair.golden.is_complex():
            return self.golden
        return torch.hypot(self.golden[..., :1], self.golden[..., 1:]).expand_as(self.golden)

    @functools.cached_property
    def grain(self) -> torch.Tensor:
        """One step of the format that the output is stored in."""
        return steps.step(self._size, self.pair.stored) if self.is_float else torch.ones_like(self.golden)

    @functools.cached_property
    def arithmetic_step(self) -> torch.Tensor:
        format = self.pair.arithmetic.format
        if format is formats.EXACT:
            return torch.zeros_like(self.golden)
        same = self.is_float and format is self.pair.stored
        return (self.grain if same else steps.step(self._size, format)) * steps.library_steps(format)

    @functools.cached_property
    def step(self) -> torch.Tensor:
        """The error that needs no explanation."""
        if self.discrete or self.pair.exact:
            return torch.zeros_like(self.golden)
        if self.pair.arithmetic.format is self.pair.stored:
            return self.arithmetic_step
        return torch.maximum(self.grain, self.arithmetic_step)

    def _integer_error(self) -> torch.Tensor:
        actual, golden = self.pair.actual, self.pair.golden
        differs = actual.to(torch.int64) != golden.to(torch.int64)
        # Past 2**53 floats cannot tell neighbours apart, so the comparison above decides.
        gap = self.real(actual) - self.golden
        return torch.where(differs & (gap == 0), 1.0, gap)

    def _float_error(self) -> torch.Tensor:
        actual = self.real(self.pair.actual)
        error = actual - self.golden
        if not math.isfinite(float(error.sum())):
            error = self._without_specials(actual)
        return error

    def _without_specials(self, actual: torch.Tensor) -> torch.Tensor:
        golden, stored = self.golden, self.pair.stored
        largest = min(stored.largest, torch.finfo(self.dtype).max)
        agree = (actual == golden) | (actual.isnan() & golden.isnan())
        if self.pair.golden.is_complex():  # which part of an undefined result is NaN varies by library
            agree |= (~actual.isfinite()).any(-1, True) & (~golden.isfinite()).any(-1, True)
        if stored.storage_only:  # most float8 kinds have no infinity: overflow gives NaN or saturates
            agree |= (golden.abs() > largest) & (actual.isnan() | (actual == largest * golden.sign()))
        elif self.dtype == torch.float32:  # a float32 golden of bfloat16 values overflows where they do
            agree |= golden.isinf() & (actual == largest * golden.sign()) & (largest > 1e38)
        # An infinity is right past the largest number, and as wrong as its distance short of it.
        overflowed = actual.isinf() & (golden * actual.sign() > largest / 2)
        actual = torch.where(overflowed, golden.sign() * golden.abs().clamp(min=largest), actual)
        misplaced = ~agree & ~(actual.isfinite() & golden.isfinite())
        self.misplaced = misplaced if bool(misplaced.any()) else None
        self.golden = torch.where(golden.isfinite() & ~misplaced, golden, 0.0)
        return torch.where(agree | misplaced, 0.0, actual - golden).nan_to_num()

    def forgive_range_ends(self) -> None:
        """Clears the error where a subnormal was flushed, or the largest number stands for an overflow."""
        if not self.is_float:
            return
        actual, size = self.real(self.pair.actual), self.golden.abs()
        stored, arithmetic = self.pair.stored, self.pair.arithmetic.format
        tiny = max(0.0 if stored.storage_only else stored.tiny, arithmetic.tiny)
        flushed = (actual == 0) & (size <= tiny * (1 + arithmetic.eps))
        if bool(((actual != 0) & (actual.abs() < tiny)).any()) and stored.tiny >= tiny:
            flushed = torch.zeros_like(flushed)  # a device that keeps some subnormals does not flush
        largest = min(stored.largest, torch.finfo(self.dtype).max)
        reach = math.inf if stored.storage_only else _SATURATION_REACH
        saturated = (actual == largest * self.golden.sign()) & (size > largest) & (size / reach <= largest)
        self.error = self.error.masked_fill(flushed | saturated, 0.0)
