"""Checkers to use in place of the rounding-aware default, and the protocol for your own."""

from compmode.judge.checkers import PCC, ULP, AllClose, Checker, Comparison, Exact, Result

__all__ = ["PCC", "ULP", "AllClose", "Checker", "Comparison", "Exact", "Result"]
