"""What the judge is given, and what it answers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from compmode.compat.schemas import OpOverload
from compmode.core import formats
from compmode.core.formats import Format
from compmode.records import Stats


class NoVerdict(Exception):
    """The call cannot be judged; the message is the reason that the user reads."""


@dataclass(frozen=True)
class Arithmetic:
    """The narrowest arithmetic that an op may have used. Sums are kept in at least float32 unless said."""

    format: Format
    narrow_partial_sums: bool = False  # a long sum is split, and its parts are added in `format`
    narrow_accumulator: bool = False
    rounds_sums_every: int = 0  # a running sum is rounded to `format` after each so many terms
    # Narrower formats, such as TF32, that only the operands of these steps are converted to.
    matmul: Format | None = None
    convolution: Format | None = None

    @property
    def narrowest(self) -> Format:
        if self.matmul is None and self.convolution is None:
            return self.format
        return formats.narrowest(filter(None, (self.format, self.matmul, self.convolution)))


@dataclass(slots=True)
class Pair:
    """One output of the device beside its golden."""

    label: str
    actual: torch.Tensor
    golden: torch.Tensor
    stored: Format  # the format that the device keeps this output in
    arithmetic: Arithmetic
    exact: bool = False  # the op only moves or selects data
    before: torch.Tensor | None = None  # what an in-place op found in this tensor


@dataclass(slots=True)
class AtenCall:
    op: OpOverload
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


@dataclass(frozen=True)
class Experiment:
    """Lets the judge run the golden again, on inputs of its choosing."""

    inputs: Sequence[torch.Tensor]  # as the golden got them
    formats: Sequence[Format]  # of the same inputs on the device
    run: Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]  # one tensor for each pair, in order
    aten: AtenCall | None = None  # set if the golden stands for that one call


@dataclass(frozen=True)
class Finding:
    """Why an output fails."""

    kind: str
    detail: str
    stats: Stats
    diagnosis: str = ""
    cause: str = ""  # a short name for that diagnosis
    test: str = "worst"  # or "tail", "rms", "slope" or "change"
    bad: torch.Tensor | None = None
    allowance: torch.Tensor | None = None
    dtype: torch.dtype | None = None  # the right one, if it is the dtype that is wrong


@dataclass(frozen=True)
class Right:
    one_sided: bool = False  # it was truncated rather than rounded
    overruled: str = ""  # how a second opinion was got that passed what the golden failed
    known: bool = False  # it deviates, but no more than the user accepts


@dataclass(frozen=True)
class Wrong:
    finding: Finding
    level: str = "local"


@dataclass(frozen=True)
class Unchecked:
    reason: str
    cause: BaseException | None = None


Verdict = Right | Wrong | Unchecked
