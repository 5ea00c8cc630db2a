"""The switches of `verify`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from compmode.config import values
from compmode.core import formats
from compmode.errors import ConfigError
from compmode.judge import checkers
from compmode.judge.checkers import Checker

_SWITCHES = ("enabled", "verify_size", "verify_dtype", "verify_shape", "verify_values")


@dataclass
class VerifyConfig:
    """What `verify` checks.

    Attributes:
        enabled: If false, both models run and nothing is checked.
        value_checker: A `ValueChecker`, or any other checker. By default the rounding-aware one.
        precision: The narrowest arithmetic that the compiled model uses, if its dtypes do not show it.
    """

    enabled: bool = True
    verify_size: bool = True
    verify_dtype: bool = True
    verify_shape: bool = True
    verify_values: bool = True
    value_checker: Any = None
    precision: Any = None

    def __post_init__(self) -> None:
        validated_checker(self)


def validated_checker(config: VerifyConfig) -> Checker | None:
    """Fields may be set after construction, so `verify` asks again."""
    for name in _SWITCHES:
        if not isinstance(getattr(config, name), bool):
            raise ConfigError(f"{name} must be True or False, got {getattr(config, name)!r}")
    if config.precision is not None:
        formats.named(config.precision)
    return None if config.value_checker is None else checkers.resolve(values.checker(config.value_checker))
