"""The value checkers that tests written for tt-forge use, over compmode's own."""

from __future__ import annotations

import abc
from typing import Any

import torch

from compmode.core import tensors
from compmode.errors import ConfigError
from compmode.judge.checkers import PCC, AllClose, Comparison, Result
from compmode.verification import failures, nests


class ValueChecker(abc.ABC):
    """Subclass it and write `check`. An instance also serves wherever a checker is asked for."""

    def __init__(self, rtol: float = 1e-5, atol: float = 1e-8) -> None:
        AllClose(rtol, atol)  # it refuses bad numbers
        self.rtol = rtol
        self.atol = atol

    @abc.abstractmethod
    def check(self, fw_out: Any, co_out: Any) -> None:
        """Raises `ValueError` or `AssertionError` if the compiled output does not match the framework's."""

    def __call__(self, comparison: Comparison, /) -> Result:
        try:
            answer = self.check(comparison.golden, comparison.actual)
        except (ValueError, AssertionError) as error:
            return Result(False, str(error).strip().partition("\n")[0])
        return Result(answer is None or bool(answer))  # a check that returns False must not pass


class _BuiltIn(ValueChecker):
    @abc.abstractmethod
    def _judge(self, comparison: Comparison) -> Result: ...

    def check(self, fw_out: Any, co_out: Any) -> None:
        golden, actual = (nests.on_host("an output", value) for value in (fw_out, co_out))
        if golden.shape != actual.shape:
            raise failures.wrong_shape("output", actual, golden)
        result = self._judge(Comparison(actual=actual, golden=golden))
        if not result:
            raise failures.wrong("output", actual, result.message, kind="value")

    def __call__(self, comparison: Comparison, /) -> Result:
        if type(self).check is not _BuiltIn.check:
            return super().__call__(comparison)
        return self._judge(comparison)


class AllCloseValueChecker(_BuiltIn):
    """Each error is at most `atol + rtol * |framework value|`. Integers and booleans must be equal."""

    def _judge(self, comparison: Comparison) -> Result:
        return AllClose(self.rtol, self.atol)(comparison)


class AutomaticValueChecker(_BuiltIn):
    """PCC; allclose for one element; the Rogers-Tanimoto dissimilarity for booleans."""

    def __init__(
        self, pcc: float = 0.99, rtol: float = 1e-5, atol: float = 1e-8, dissimilarity_threshold: float = 1e-3
    ) -> None:
        super().__init__(rtol, atol)
        for name, value in (("pcc", pcc), ("dissimilarity_threshold", dissimilarity_threshold)):
            if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1:
                raise ConfigError(f"{name} must be a number from 0 to 1, got {value!r}")
        self.pcc = pcc
        self.dissimilarity_threshold = dissimilarity_threshold

    def _judge(self, comparison: Comparison) -> Result:
        actual, golden = comparison.actual, comparison.golden
        if golden.dtype == torch.bool:
            differing, limit = int((actual != golden).sum()), self.dissimilarity_threshold
            found = 2 * differing / max(1, golden.numel() + differing)
            return Result(found <= limit, f"Rogers-Tanimoto dissimilarity {found:.3g}, allowed {limit:g}")
        if golden.numel() <= 1:
            return AllClose(self.rtol, self.atol)(comparison)
        if not tensors.is_inexact(actual.dtype):
            comparison = Comparison(actual=actual.double(), golden=golden.double())
        return PCC(self.pcc)(comparison)


class FullValueChecker(AutomaticValueChecker):
    """The automatic check, and for all but booleans allclose too."""

    def _judge(self, comparison: Comparison) -> Result:
        result = super()._judge(comparison)
        if not result or comparison.golden.dtype == torch.bool:
            return result
        return AllClose(self.rtol, self.atol)(comparison)
