"""Checkers to use in place of the rounding-aware default, and the protocol for your own."""

from compmode.judge.checkers import PCC, ULP, AllClose, Checker, Comparison, Exact, Result
from compmode.verification.config import (
    AllCloseValueChecker,
    AutomaticValueChecker,
    FullValueChecker,
    ValueChecker,
)

__all__ = [
    "PCC",
    "ULP",
    "AllClose",
    "AllCloseValueChecker",
    "AutomaticValueChecker",
    "Checker",
    "Comparison",
    "Exact",
    "FullValueChecker",
    "Result",
    "ValueChecker",
]
