"""The errors that compmode raises."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from compmode import printing

if TYPE_CHECKING:
    from compmode.records import Mismatch

_LONGEST_MESSAGE = 2000  # it may quote a value of any size


class CompmodeError(Exception):
    """Base of every error that compmode raises."""

    def __str__(self) -> str:
        return printing.message(super().__str__())


class MismatchError(CompmodeError, AssertionError):
    """A device result differs from its golden; `.mismatch` has the details."""

    def __init__(self, mismatch: Mismatch) -> None:
        super().__init__(str(mismatch))
        self.mismatch = mismatch

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.mismatch,)


class VerificationError(MismatchError, ValueError):
    """What `verify` raises. Tests written for tt-forge expect a `ValueError`."""


class NonFiniteError(CompmodeError, FloatingPointError):
    """What `on_non_finite="raise"` raises."""


class UncheckedError(CompmodeError):
    """Something that had to get a verdict got none."""


class Unverified(UncheckedError):
    """One call or value got no verdict, for this reason."""

    def __init__(self, subject: str, reason: str) -> None:
        super().__init__(f"{subject} was not checked: {reason}")
        self.subject, self.reason = subject, reason

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.subject, self.reason)


class FastDispatchError(CompmodeError, RuntimeError):
    """Comparison mode met a way of running ops that it cannot see into."""


class ConfigError(CompmodeError, ValueError):
    """An option, argument or settings file is not valid."""

    def __str__(self) -> str:
        text, kept = super().__str__(), _LONGEST_MESSAGE // 2
        return text if len(text) <= _LONGEST_MESSAGE else f"{text[:kept]} ... {text[-kept:]}"


def unknown(what: str, given: object, valid: Iterable[str]) -> ConfigError:
    """An error that names an unknown word and the nearest valid one."""
    choices = {choice.lower(): choice for choice in valid if choice}
    nearest = difflib.get_close_matches(str(given).strip().lower(), choices, n=1, cutoff=0.0)
    hint = f": did you mean {choices[nearest[0]]!r}?" if nearest else "."
    return ConfigError(f"unknown {what} {given!r}{hint} Valid: {', '.join(choices.values()) or 'none'}")
