"""The shape of a per-op rule."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

Named = dict[str, Any]
Outputs = Sequence[Any]  # host tensors in the schema's order; None where there is none
Resolved = dict[int, torch.Tensor]


class Violation(Exception):
    """The device's output breaks a property that every right answer has."""

    def __init__(self, output: int, message: str) -> None:
        super().__init__(message)
        self.output = output


@dataclass(frozen=True)
class Rule:
    """What a plain comparison with the CPU kernel would get wrong about an op."""

    # For an op with several right answers. Given the arguments, the device's outputs and the golden's, it
    # returns the goldens to use instead, which follow the device wherever its choice is a right one.
    resolve: Callable[[Named, Outputs, Outputs], Resolved] | None = None
    # Replaces the CPU kernel. It is given the arguments and the device's outputs.
    golden: Callable[[Named, Outputs], Any] | None = None
    # The outputs whose content each backend defines for itself.
    private: Callable[[Named], Sequence[int]] | None = None
    # Arguments that the op writes although its schema does not say so.
    also_writes: Callable[[Named], Sequence[str]] | None = None
    scratch: Sequence[str] = ()  # arguments that it may leave in any state


def require(holds: torch.Tensor | bool, output: int, message: str) -> None:
    if not bool(torch.as_tensor(holds).all()):
        raise Violation(output, message)


def equal(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Elementwise, with NaN equal to NaN."""
    second = second.to(first.dtype)
    return (first == second) | (first.isnan() & second.isnan())
