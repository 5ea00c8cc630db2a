"""What a row is, and the two ways to put a kernel before the judge: as a wrapped op, or as an ATen op."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch

import compmode

from ..zoo.aten import Replaced
from ..zoo.rules import Grade, grade

RIGHT, IMPRECISE, WRONG = (frozenset({each}) for each in (Grade.RIGHT, Grade.IMPRECISE, Grade.WRONG))
HEALTHY = RIGHT | IMPRECISE
NOTICED = IMPRECISE | WRONG


@dataclass(frozen=True)
class Row:
    name: str
    expected: frozenset[Grade]
    judge: Callable[[], Grade]


def declared_in(module) -> Iterator[Row]:
    """The rows of a module's generators. Each yields a label, the right grades, a function and arguments."""
    for name, function in vars(module).items():
        if inspect.isgeneratorfunction(function) and function.__module__ == module.__name__:
            torch.manual_seed(0)
            for label, expected, *call in function():
                yield Row(f"{name}: {label}", expected, partial(*call))


def in_float32(kernel):
    """The kernel with float32 inside, and one rounding of its output."""
    return lambda *args: kernel(*(x.float() for x in args)).to(args[0].dtype)


def watched(work, **options) -> Grade:
    """The worst grade among the ATen calls that `work` makes on the CPU."""
    with compmode.comparison_mode(**{"devices": "cpu", "levels": "local", "diagnose": 0} | options) as run:
        work()
    return grade(run)


def wrapped(kernel, golden, *args, **options) -> Grade:
    op = compmode.operation(kernel, golden=golden, name="kernel")
    with compmode.comparison_mode(diagnose=0, **options) as run:
        op(*args)
    return grade(run)


def replaced(op, kernel, *args, **options) -> Grade:
    with Replaced(op, kernel):
        return watched(lambda: op(*args), **options)
