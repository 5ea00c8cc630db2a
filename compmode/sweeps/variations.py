"""The calls that are near a working one: other sizes, layouts, dtypes and values."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from compmode.core import tensors
from compmode.repro.case import Case
from compmode.shrink import reshaping
from compmode.shrink.reshaping import Axis, Dimension

# The likeliest to fail come first, in case time runs out.
SIZES = (
    33,
    1,
    129,
    4097,
    0,
    7,
    64,
    255,
    1025,
    2,
    3,
    17,
    31,
    65,
    127,
    256,
    513,
    15,
    48,
    257,
    1000,
    2049,
    4096,
    8193,
)
_MOST_ELEMENTS = 1 << 15
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Variation(NamedTuple):
    kind: str  # "sizes", "layouts", "dtypes" or "values"
    label: str  # the size, layout, dtype or values
    subject: str  # what it changes
    apply: Callable[[Case], Case | None]  # None if it changes nothing
    is_smooth: bool = True  # it has no ties, zeros or infinities, where gradients are a matter of convention

    @property
    def family(self) -> tuple[str, str]:
        """Two failures in one family are taken for one bug."""
        return self.kind, self.subject if self.kind in ("sizes", "layouts") else self.label

    def __str__(self) -> str:
        joint = {"sizes": " of size ", "dtypes": " in "}.get(self.kind, " ")
        return f"{self.subject}{joint}{self.label}"


def _inside(x: Tensor, shape: Sequence[int], view: Callable[[Tensor], Tensor]) -> Tensor:
    """In a larger storage, whose other elements would show in a result."""
    made = view(x.new_full(tuple(shape), 0 if not x.is_floating_point() else 3))
    return made.copy_(x)


def every_other(x: Tensor) -> Tensor:
    return _inside(x, (*x.shape[:-1], 2 * x.shape[-1]), lambda whole: whole[..., ::2]) if x.dim() else x


def offset(x: Tensor) -> Tensor:
    return _inside(x, (x.numel() + 1,), lambda whole: whole[1:].view(x.shape))


def _padded(x: Tensor) -> Tensor:
    return _inside(x, (*x.shape[:-1], x.shape[-1] + 3), lambda whole: whole[..., :-3]) if x.dim() > 1 else x


_LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "transposed": lambda x: x.mT.contiguous().mT if x.dim() > 1 else x,
    "sliced": _padded,
    "offset": offset,
    "strided": every_other,
    "broadcast": lambda x: x[:1].clone().expand(x.shape) if x.dim() else x,
    "channels last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1) if x.dim() > 2 else x,
    "transposed inside": lambda x: x.transpose(-2, -3).contiguous().transpose(-2, -3) if x.dim() > 2 else x,
}
# As autograd hands them on from a later transpose, cat and sum
GRADIENT_LAYOUTS = {label: _LAYOUTS[label] for label in ("transposed", "sliced", "broadcast")}


def _some(x: Tensor, value: Tensor | float, generator: torch.Generator) -> Tensor:
    """At least one element, and about one in fifty."""
    chosen = torch.rand(x.shape, generator=generator)
    return torch.where(chosen <= chosen.min().clamp(min=0.02), value, x)


# Each with whether it is smooth. They keep the example's signs unless that is their point.
_VALUES: dict[str, tuple[Callable[[Tensor, torch.Generator], Tensor], bool]] = {
    "redrawn": (lambda x, _: x, True),
    "large": (lambda x, _: x * 100, True),
    "all negative": (lambda x, _: -x.abs() - x.abs().mean(), True),
    "tiny": (lambda x, _: x * 1e-4, True),
    "constant": (lambda x, _: torch.full_like(x, float(x.abs().mean())), False),
    "full of outliers": (lambda x, g: _some(x, x * 50, g), True),
    "full of ties": (lambda x, _: (x / x.abs().mean()).round() * x.abs().mean(), False),
    "far above zero": (lambda x, _: x + 1000 * x.abs().mean(), False),
    "far below zero": (lambda x, _: x - 1000 * x.abs().mean(), False),
    "zero": (lambda x, _: torch.zeros_like(x), False),
    "NaN in places": (lambda x, g: _some(x, math.nan, g), False),
    "minus infinity in places": (lambda x, g: _some(x, -math.inf, g), False),
    "infinity in places": (lambda x, g: _some(x, math.inf, g), False),
}


# What a kernel may rely on and its golden does not ask, as the two equal halves of a rotary table.
_STRUCTURES: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda x: x[..., : x.shape[-1] // 2].tile(2),
    lambda x: x[..., ::2].repeat_interleave(2, -1),
    lambda x: x.tril() * torch.ones_like(x).mT,  # of a square
    lambda x: x.triu() * torch.ones_like(x).mT,
    lambda x: x.tril() + x.tril(-1).mT,
)


def _imposed(structure: Callable[[Tensor], Tensor], x: Tensor) -> Tensor | None:
    try:
        return made if (made := structure(x)).shape == x.shape else None
    except (RuntimeError, IndexError):
        return None


class Variations:
    def __init__(self, example: Case, is_valid: Callable[[Case], bool], seed: int) -> None:
        self._example, self._is_valid = example, is_valid
        self._generator = torch.Generator().manual_seed(seed)
        self._floats = [
            n
            for n, a in enumerate(example.arguments)
            if a.values.is_floating_point() and a.values.itemsize > 1
        ]
        self._axes = reshaping.axes_of(example, is_valid)
        # A batch of one could be told from a broadcast only by the kernel, so all such grow together.
        ones = tuple(
            Dimension(n, 0)
            for n, a in enumerate(example.arguments)
            if a.values.shape[:1] == (1,) and a.values.dim() > 1
        )
        self._axes += [Axis(ones)] if ones else []
        # A kernel may need those to stay equal that are so in the example, as queries and keys often are.
        equal = (list(axes) for _, axes in itertools.groupby(sorted(self._axes, key=self._size), self._size))
        self._joint = [
            Axis(sum((axis.dimensions for axis in axes), ()), sum((axis.numbers for axis in axes), ()))
            for axes in equal
            if len(axes) > 1
        ]

    def _size(self, axis: Axis) -> int:
        return axis.size(self._example)

    @functools.cached_property
    def _structures(self) -> list[tuple[int, Callable[[Tensor], Tensor]]]:
        given = ((place, self._example.arguments[place].values) for place in self._floats)
        return [
            (place, structure)
            for place, x in given
            if x.unique().numel() > 2
            for structure in _STRUCTURES
            if (made := _imposed(structure, x)) is not None and torch.equal(made, x)
        ]

    def as_structured(self, case: Case) -> Case | None:
        """As the example is. None if its shapes do not allow that."""
        for place, structure in self._structures:
            old = case.arguments[place].values
            if (made := _imposed(structure, old)) is None:
                return None
            case = reshaping.with_values(case, {place: reshaping.laid_out_like(old, made)})
        return case

    def singles(self) -> list[Variation]:
        """The kinds take turns, so that a short sweep meets them all."""
        kinds = (self._sizes(), self._layouts(), self._values(), self._dtypes())
        return [each for turn in itertools.zip_longest(*kinds) for each in turn if each is not None]

    def redrawn(self, case: Case, places: Sequence[int] | None = None) -> Case:
        """Values like the example's, which no longer repeat where an axis has grown."""
        drawn = {}
        for place in self._floats if places is None else places:
            old, pool = case.arguments[place].values, self._example.arguments[place].values.flatten().double()
            if len(pool) and pool.isfinite().all():
                values = pool[torch.randint(len(pool), old.shape, generator=self._generator)]
                if pool.frac().any():  # whole numbers may be labels, or a mask
                    values *= 1 - torch.rand(old.shape, generator=self._generator) / 16
                drawn[place] = reshaping.laid_out_like(old, values.to(old.dtype))
        return reshaping.with_values(case, drawn)

    def _sizes(self) -> Iterator[Variation]:
        for size, axis in itertools.product(SIZES, (*self._joint, *self._axes)):
            subject = " of ".join(reshaping.axis_name(self._example, axis))
            subject += " and its equals" * (axis in self._joint)
            yield Variation("sizes", str(size), subject, functools.partial(self._resized, axis, size))

    def _resized(self, axis: Axis, size: int, case: Case) -> Case | None:
        if size == axis.size(case) or not all(a.values.numel() for a in case.arguments):
            return None
        limit = max(_MOST_ELEMENTS, *(a.values.numel() for a in case.arguments))
        # The others give way, the largest first, so that the golden stays quick.
        for other in sorted(self._axes, key=lambda other: -other.size(case)):
            while (
                other.dimensions[0] not in axis.dimensions
                and other.size(case) > 8
                and _largest(case, axis, size) > limit
            ):
                if not self._is_valid(smaller := reshaping.resized(case, [other], other.size(case) // 2)):
                    break
                case = smaller
        if _largest(case, axis, size) > 64 * limit:
            return None
        has_indices = size and any(a.values.dtype in (torch.int64, torch.int32) for a in case.arguments)
        for wraps in (False, True)[: 1 + bool(has_indices)]:
            if self._is_valid(
                resized := self.redrawn(reshaping.resized(case, [axis], size, wrap_indices=wraps))
            ):
                break
        return resized

    def _layouts(self) -> Iterator[Variation]:
        for (label, layout), place in itertools.product(
            _LAYOUTS.items(), range(len(self._example.arguments))
        ):
            if not (label == "broadcast" and self._example.arguments[place].may_change):
                name = reshaping.name_of(self._example, place)
                yield Variation("layouts", label, name, functools.partial(_laid_out, place, layout))

    def _values(self) -> Iterator[Variation]:
        for (label, (change, is_smooth)), place in itertools.product(_VALUES.items(), self._floats):
            name = reshaping.name_of(self._example, place)
            yield Variation(
                "values", label, name, functools.partial(self._revalued, place, change), is_smooth
            )

    def _revalued(
        self, place: int, change: Callable[[Tensor, torch.Generator], Tensor], case: Case
    ) -> Case | None:
        old = self.redrawn(case, [place]).arguments[place].values
        if not old.numel():
            return None
        values = old.double()
        is_mask = ~values.isfinite() | (values < -tensors.MASK_LEVEL)
        values = torch.where(is_mask, values, change(values.masked_fill(is_mask, 0), self._generator)).to(
            old.dtype
        )
        return reshaping.with_values(case, {place: reshaping.laid_out_like(old, values)})

    def _dtypes(self) -> Iterator[Variation]:
        """Not float64, in which most kernels only pretend to compute."""
        given = [self._example.arguments[place] for place in self._floats]
        own = max(given, key=lambda a: a.values.numel()).values.dtype if given else None
        for dtype in _DTYPES if own is not None else ():
            if dtype is not own and not (dtype is torch.bfloat16 and any(a.device == "numpy" for a in given)):
                yield Variation(
                    "dtypes", tensors.dtype_name(dtype), "the call", functools.partial(_cast, own, dtype)
                )


def _largest(case: Case, axis: Axis, size: int) -> float:
    """The most elements that a tensor would have."""
    growth = size / axis.size(case)
    return max(
        a.values.numel() * growth ** sum(d.tensor == n for d in axis.dimensions)
        for n, a in enumerate(case.arguments)
    )


def _laid_out(place: int, layout: Callable[[Tensor], Tensor], case: Case) -> Case | None:
    old = case.arguments[place].values
    new = layout(old) if old.numel() else old
    is_same = (new.stride(), new.storage_offset()) == (old.stride(), old.storage_offset())
    return None if is_same else reshaping.with_values(case, {place: new})


def _cast(own: torch.dtype | None, dtype: torch.dtype, case: Case) -> Case:
    given = ((place, a.values) for place, a in enumerate(case.arguments) if a.values.dtype is own)
    return reshaping.with_values(case, {place: reshaping.laid_out_like(x, x.to(dtype)) for place, x in given})
