"""Applies a checker that the user chose."""

from __future__ import annotations

import pkgutil
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from compmode.errors import ConfigError
from compmode.judge import checkers, metrics, structure
from compmode.judge.case import Finding, NoVerdict, Pair
from compmode.judge.difference import Difference

_BUILT_IN: dict[str, type] = {
    "pcc": checkers.PCC,
    "allclose": checkers.AllClose,
    "ulp": checkers.ULP,
    "exact": checkers.Exact,
}


def resolve(choice: Any) -> checkers.Checker | None:
    """The checker that a parsed option names; None is the rounding-aware one."""
    if choice == "rounding":
        return None
    try:
        found = choice
        if isinstance(choice, str):
            name, *numbers = choice.split(":")
            found = (
                _BUILT_IN[name](*map(float, numbers)) if name in _BUILT_IN else pkgutil.resolve_name(choice)
            )
        checker: checkers.Checker = found() if isinstance(found, type) else found
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise ConfigError(f"checker {choice!r} cannot be made: {error}") from None
    if not callable(checker):
        raise ConfigError(f"checker {choice!r} is not callable")
    return checker


def judge(
    pairs: Sequence[Pair], checker: checkers.Checker, op: str, module: str, level: str
) -> Finding | None:
    is_built_in = type(checker) in _BUILT_IN.values()  # another might change what it is given
    for pair in pairs:
        finding = structure.check_form(pair)
        if finding is not None:
            return finding
        comparison = checkers.Comparison(
            actual=pair.actual if is_built_in else pair.actual.clone(),
            golden=pair.golden if is_built_in else pair.golden.clone(),
            op=op,
            module=module,
            level=level,
            output=pair.label,
        )
        result = _ask(checker, comparison)
        if not result:
            difference = Difference(pair)
            stats = metrics.describe(difference, difference.error.abs() > difference.grain / 2)
            return structure.check_specials(difference) or Finding("value", result.message, stats)
    return None


def _ask(checker: checkers.Checker, comparison: checkers.Comparison) -> checkers.Result:
    name = getattr(checker, "__name__", type(checker).__name__)
    try:
        answer: object = checker(comparison)
    except AssertionError as error:
        answer = checkers.Result(False, str(error).strip().partition("\n")[0])
    except Exception as error:
        raise NoVerdict(f"its checker {name} raised {type(error).__name__}: {error}") from error
    if isinstance(answer, torch.Tensor) and answer.dtype == torch.bool and answer.numel() == 1:
        answer = bool(answer)
    if isinstance(answer, bool | np.bool_):
        answer = checkers.Result(bool(answer))
    if not isinstance(answer, checkers.Result):
        raise NoVerdict(f"its checker {name} returned {type(answer).__name__}, not a bool or a Result")
    return checkers.Result(answer.ok, answer.message or f"rejected by {name}")
