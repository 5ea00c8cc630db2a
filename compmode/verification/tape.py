"""The ATen ops of one run. Tensors are windows onto storages, so views and aliases need no steps."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from compmode.compat.schemas import OpOverload
from compmode.core import formats, tensors
from compmode.core.formats import Format
from compmode.core.tree import found_in
from compmode.judge.survey import role


@dataclass(eq=False)
class Memory:
    """One storage."""

    dtype: torch.dtype
    nbytes: int
    format: Format  # the narrowest in the history of its values
    external: bool  # it was there before the run
    filled: bool = True  # false while it is only allocated
    written: bool = False  # in place
    random: bool = False  # a draw is in its history
    computed: bool = False  # false while it only holds values that the run was given
    through_dropout: bool = False  # one that drops nothing handed it on, where a compiler makes a copy
    exact: bool = True  # no step that rounds is in its history

    @property
    def length(self) -> int:
        return self.nbytes // self.dtype.itemsize


@dataclass(frozen=True)
class Window:
    memory: Memory
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    conjugated: bool = False

    def is_all_of(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor of this window's values can serve as the whole memory."""
        return (
            tensor.stride() == self.strides
            and tensor.numel() == self.memory.length
            and tensor.shape == self.shape
            and self.dtype == self.memory.dtype
            and not self.offset
            and not self.conjugated
            and tensors.is_dense(tensor)
        )


@dataclass(frozen=True)
class Step:
    op: OpOverload
    args: Any  # with a Window for each tensor
    kwargs: Any
    reads: list[Window]
    writes: list[Window]
    results: list[Window | None]  # None where the result is no new tensor
    recorded: list[Any]  # its results, if it draws them or their shapes depend on the values
    draws: bool
    narrows: bool  # it is where values enter a narrower format
    exact: bool  # whole numbers in and out, as in `1 - mask`: no device rounds here


@dataclass(frozen=True)
class Source:
    """Values that the run found in place: an input, a weight or a constant."""

    window: Window
    values: torch.Tensor
    is_mask: bool  # floats that are all 0 or 1


@dataclass
class Tape:
    sources: list[Source] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    gap: str = ""  # why playing it would not do what the run did
    forks: bool = False  # in some play, rounding changed which elements an op picked


def computed_format(dtype: torch.dtype) -> Format:
    """Float8 only holds values, and a cast to it is part of the model's meaning."""
    format = formats.of_dtype(dtype)
    return formats.FLOAT32 if format.storage_only else format


def only_moves(op: OpOverload, args: Any, kwargs: Any) -> bool:
    """A fill moves nothing if it brings a constant of its own, which the dtype may round."""
    constants = found_in(float, (args, kwargs))
    return role(op, args, kwargs) == "moves" and all(x in (0.0, 1.0) for x in constants)
