"""What a kernel and a trial are, and how a family declares its kernels."""

import enum
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .inputs import FLOATS, RANGES, Draw


class Kind(str, enum.Enum):
    """How a kernel departs from its golden."""

    LAYOUT = "layout ignored"
    WRITE_DROPPED = "write dropped"
    UNCOMPUTED = "part never computed"
    PADDING = "padding read"
    SCALE = "wrong scale or offset"
    ARGUMENT = "argument ignored"
    CHEAPER = "cheaper function"
    NARROW = "narrow arithmetic"
    OVERFLOW = "overflow on the way"
    NAN = "NaN made or swallowed"
    NARROW_INTEGERS = "integers narrowed"
    ROUNDING_MODE = "division, rounding mode"
    MASK = "mask off by one"
    INDEX_OVERFLOW = "index overflow"
    RACE = "race"
    DAMAGE = "damage elsewhere"
    BACKWARD = "backward only"
    STRUCTURE = "wrong dtype or shape"
    ORDER_BROKEN = "promised order broken"

    # Harmless from here on.
    REARRANGED = "another order or formula"
    COMPOSITE = "composite or online"
    PRECISE = "more precise than its dtype"
    CANCELLATION = "near zero by cancellation"
    DEGENERATE = "constant, one-element or empty"
    LIMITS = "subnormals, saturation, finfo.min"
    TRUNCATED = "truncated results"
    TIES = "ties"
    BASIS = "signs and bases"
    UNINITIALISED = "uninitialised memory"
    DUPLICATES = "duplicate indices"
    UNDEFINED_CAST = "NaN or infinity cast to an integer"
    STEP = "step function"
    QUANTIZER = "fused quantizer"
    WIDENING = "widening changes the meaning"
    UNSEEN_WRITE = "written through NumPy"


# No threshold on the outputs' distance from one float64 golden can judge these, so they are scored apart.
BEYOND_VALUES = (
    # The values may be right, and the call wrong.
    Kind.DAMAGE,
    Kind.STRUCTURE,
    # There are several right answers.
    Kind.TIES,
    Kind.BASIS,
    Kind.UNINITIALISED,
    Kind.DUPLICATES,
    Kind.UNDEFINED_CAST,
    Kind.STEP,
    Kind.QUANTIZER,
    # A float64 golden computes something else.
    Kind.WIDENING,
)


@dataclass(frozen=True)
class Kernel:
    name: str
    faulty: bool
    kind: Kind
    kernel: Callable[..., Any]
    golden: Callable[..., Any]
    make_args: Callable[[Draw], tuple[Any, ...]]
    twin: Callable[..., Any] | None = None
    mutates: tuple[str, ...] = ()
    dtypes: tuple[torch.dtype, ...] = FLOATS
    ranges: tuple[str, ...] = RANGES
    exact: bool = False  # the op leaves no room for rounding


@dataclass(frozen=True, eq=False)
class Trial:
    kernel: Kernel
    dtype: torch.dtype
    range: str
    seed: int
    args: tuple[Any, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return next(tuple(arg.shape) for arg in self.args if isinstance(arg, torch.Tensor))

    def fresh_args(self) -> tuple[Any, ...]:
        """Copies that a kernel may overwrite, with the same strides and storage offsets."""
        return tuple(_copy(arg) if isinstance(arg, torch.Tensor) else arg for arg in self.args)

    def results(self, function: Callable[..., Any], args: tuple[Any, ...]) -> list[torch.Tensor]:
        """Call `function`, and list its outputs, then the arguments that the op may write."""
        outputs = [leaf for leaf in tree_leaves(function(*args)) if leaf is not None]
        names = list(inspect.signature(self.kernel.kernel).parameters)
        return outputs + [args[names.index(name)] for name in self.kernel.mutates]

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.kernel.name}, {dtype}, {list(self.shape)}, {self.range}, seed {self.seed}"


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    storage = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


declared: list[Kernel] = []


class Op:
    """A golden and its inputs. Keywords are `Kernel` fields, and each kernel may override them."""

    def __init__(self, golden, make_args, **fields):
        self._fields = {"golden": golden, "make_args": make_args, **fields}

    def healthy(self, kind, **fields):
        return self._declare(faulty=False, kind=kind, **fields)

    def faulty(self, kind, twin, **fields):
        return self._declare(faulty=True, kind=kind, twin=twin, **fields)

    def _declare(self, **fields):
        def decorate(function):
            declared.append(Kernel(name=function.__name__, kernel=function, **self._fields | fields))
            return function

        return decorate
