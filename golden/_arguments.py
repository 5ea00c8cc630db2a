"""Argument handling shared by every family."""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import ParamSpec, TypeVar

from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")

Ints = int | tuple[int, ...] | list[int]


def value_errors(function: Callable[P, R]) -> Callable[P, R]:
    """Report bad input as one error type, prefixed with the golden's name.

    torch already explains a bad shape well, but with any of several exception types.
    """
    signature = inspect.signature(function)
    tensors = [name for name, parameter in signature.parameters.items() if parameter.annotation is Tensor]

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        given = signature.bind(*args, **kwargs).arguments
        try:
            for name in tensors:
                if not isinstance(given[name], Tensor):
                    raise ValueError(f"{name} must be a torch.Tensor, got {type(given[name]).__name__}")
            return function(*args, **kwargs)
        except (AssertionError, IndexError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError(f"golden.{function.__name__}: {error}") from error

    return wrapper


def one_of(name: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def per_axis(name: str, value: Ints, axes: int, minimum: int) -> tuple[int, ...]:
    """Spread one int over the spatial axes, or take one int for each."""
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    if len(values) == 1:
        values *= axes
    if len(values) != axes or not all(isinstance(v, int) and v >= minimum for v in values):
        raise ValueError(f"{name} must be an int or {axes} of them, at least {minimum}, got {value!r}")
    return values
