"""Finds by experiment what a failure needs. Each statement rests on a passing and a failing run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

import torch

from compmode.core import formats
from compmode.repro import encoding
from compmode.repro.case import Case
from compmode.shrink import reshaping
from compmode.shrink.reshaping import Axis

# True: the same failure. False: a pass. None: not a valid call, another failure, or out of time.
Outcome = Callable[[Case], bool | None]

_MULTIPLES = (128, 64, 32, 16, 8, 4, 2)
_MOST_PROBED_SIZE = 512


def find(case: Case, axes: Sequence[Axis], outcome: Outcome) -> list[str]:
    found = [*_layout(case, outcome), *_dtype(case, outcome)]
    return found + [text for axis in axes if (text := _size(case, axis, outcome))]


def _layout(case: Case, outcome: Outcome) -> Iterator[str]:
    names = encoding.storage_names(case.arguments)
    for place, argument in enumerate(case.arguments):
        values, name = argument.values, reshaping.name_of(case, place)
        if (
            names.count(names[place]) > 1
            and outcome(reshaping.with_values(case, {place: reshaping.laid_out_like(values, values)}))
            is False
        ):
            yield f"only when {name} shares memory with another"
        elif (
            values.storage_offset()
            and outcome(reshaping.with_values(case, {place: _at_start(values)})) is False
        ):
            yield f"only when {name} has a storage offset"
        elif (
            not values.is_contiguous()
            and outcome(reshaping.with_values(case, {place: reshaping.packed(values)})) is False
        ):
            yield f"only when non-contiguous ({name})"


def _at_start(values: torch.Tensor) -> torch.Tensor:
    storage = encoding.storage_of(values)[values.storage_offset() :].clone()
    return storage.as_strided(values.shape, values.stride(), 0)


def _dtype(case: Case, outcome: Outcome) -> Iterator[str]:
    narrow = {
        p: a.values for p, a in enumerate(case.arguments) if 0 < formats.of_dtype(a.values.dtype).bits < 24
    }
    wide = {place: reshaping.laid_out_like(values, values.float()) for place, values in narrow.items()}
    if narrow and outcome(reshaping.with_values(case, wide)) is False:
        yield f"in {formats.of_dtype(next(iter(narrow.values())).dtype).name}, but not in float32"


def _size(case: Case, axis: Axis, outcome: Outcome) -> str:
    size = axis.size(case)
    if not size:
        return ""

    @functools.cache
    def at(other: int) -> bool | None:
        return outcome(reshaping.resized(case, [axis], other))

    which, name = reshaping.axis_name(case, axis)
    if size <= _MOST_PROBED_SIZE:
        # The largest divisor is tried first; it holds if its multiples pass and the sizes between them fail.
        for multiple in (multiple for multiple in _MULTIPLES if size % multiple):
            base = (size // multiple + 1) * multiple
            between = (base + 1, base + multiple // 2, base + multiple - 1)
            if all(at(n) is False for n in (base, base + multiple)) and all(at(n) for n in between):
                return f"only when {which} is not a multiple of {multiple} ({name})"
    if size > 1 and at(size - 1) is False and at(size + 1):
        return f"only when {which} is at least {size:,} ({name})"
    if size <= _MOST_PROBED_SIZE and at(size + 1) is False:
        for modulus in reversed(_MULTIPLES):
            if at(size + modulus) and at(size + 2 * modulus):
                if not all(at(size + n) is False for n in (modulus // 2, modulus - 1)):
                    break
                residue = f"{size % modulus} mod {modulus}" if size % modulus else f"a multiple of {modulus}"
                return f"only when {which} is {residue} ({name})"
        if size == 1 and all(at(1 + multiple) is False for multiple in _MULTIPLES):
            return f"only when {which} is 1 ({name})"
    return ""
