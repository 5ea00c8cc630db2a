"""What differs between NumPy-like libraries."""

from __future__ import annotations

import abc
import inspect
from collections.abc import Sequence
from typing import Any

import torch

from compmode.checks.captured import Args, Kwargs
from compmode.core.formats import Format


class Library(abc.ABC):
    array_type: type
    saturates: bool  # a float beyond an integer type's range becomes its limit, rather than anything at all

    @abc.abstractmethod
    def dtype(self, given: Any) -> torch.dtype:
        """The dtype that a dtype argument really gives. Raises if torch has nothing like it."""

    @abc.abstractmethod
    def promoted(self, operands: Sequence[Any]) -> torch.dtype:
        """The dtype that these arrays and numbers are converted to."""

    @abc.abstractmethod
    def is_weak(self, operand: Any) -> bool:
        """Whether an array gives way in promotion, as a Python number does."""

    @abc.abstractmethod
    def golden_arguments(
        self, parameters: inspect.Signature | None, args: Args, kwargs: Kwargs
    ) -> tuple[Args, Kwargs]:
        """The arguments that bear on the values."""

    @abc.abstractmethod
    def product_format(self, args: Args, kwargs: Kwargs) -> Format | None:
        """What the device may narrow the float32 operands of matmul and convolution to."""
