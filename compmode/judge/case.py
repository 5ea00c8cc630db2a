"""What the judge is given, what it answers, and the checks of form that need no tolerance."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from compmode.compat.pytree import tree_map
from compmode.compat.schemas import OpOverload
from compmode.core import formats, tensors
from compmode.core.formats import Format
from compmode.core.profiles import Trait
from compmode.records import Stats


class NoVerdict(Exception):
    """The call cannot be judged; the message is the reason that the user reads."""


@dataclass(frozen=True)
class Arithmetic:
    """The narrowest arithmetic that an op may have used. Sums are kept in at least float32 unless said."""

    format: Format
    narrow_accumulator: bool = False
    rounds_sums_every: int = 0  # a running sum is rounded to `format` after each so many terms
    # Narrower formats, such as TF32, that only the operands of these sub-ops are converted to.
    matmul: Format | None = None
    convolution: Format | None = None
    autocast: bool = False  # so a product is in `format` even where both factors are wider
    # What the device's stock kernels may do beyond that. A call that needs one of these is imprecise.
    traits: tuple[Trait, ...] = ()
    may_split_sums: bool = True  # false if a flag has switched that trait off
    uses_traits: bool = False  # the noise estimate includes them
    uses_shortcuts: bool = False  # and here it takes each sub-op's `shortcut`
    # A careful kernel's, by which a call is right rather than imprecise. None: it is not graded.
    careful: Arithmetic | None = None
    insists: bool = False  # on that, so that narrower sub-ops are wrong
    is_careful: bool = False

    @property
    def has_narrow_sums(self) -> bool:
        return self.narrow_accumulator or bool(self.rounds_sums_every)

    def trait(self, kind: str, family: str) -> Trait | None:
        """The one in use for a sub-op."""
        if not self.uses_traits or (kind == "split sums" and not self.may_split_sums):
            return None
        return next((trait for trait in self.traits if trait.kind == kind and trait.names(family)), None)

    @functools.cached_property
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
    is_doubtful: bool = False  # it has been through the screen, and did not pass

    def part(self, at: tensors.Slab) -> Pair:
        fits = self.before is not None and self.before.shape == self.actual.shape
        before = self.before[at] if self.before is not None and fits else None
        return dataclasses.replace(self, actual=self.actual[at], golden=self.golden[at], before=before)


@dataclass(slots=True)
class AtenCall:
    op: OpOverload
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


@dataclass(frozen=True)
class GoldenRunner:
    """Lets the judge run the golden again, on inputs of its choosing."""

    inputs: Sequence[torch.Tensor]  # as the golden got them
    formats: Sequence[Format]  # of the same inputs on the device
    run: Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]  # one tensor for each pair, in order
    aten: AtenCall | None = None  # set if the golden stands for that one call

    def on(self, inputs: Sequence[torch.Tensor]) -> GoldenRunner:
        """As if the call had been given these."""
        call, swapped = self.aten, {id(old): new for old, new in zip(self.inputs, inputs, strict=True)}
        if call is not None:
            call = AtenCall(call.op, *tree_map(lambda x: swapped.get(id(x), x), (call.args, call.kwargs)))
        return dataclasses.replace(self, inputs=inputs, aten=call)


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
class Imprecision:
    """A careful kernel would do better, but a legitimate arithmetic explains the error."""

    reason: str  # names that arithmetic, with no figure of this call's own
    error: float  # relative, in the L2 norm


@dataclass(frozen=True)
class Right:
    imprecise: Imprecision | None = None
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


@functools.cache
def _number_kind(dtype: torch.dtype) -> str:
    if dtype.is_complex:
        return "complex"
    return "float" if dtype.is_floating_point else "bool" if dtype == torch.bool else "integer"


def wrong(label: str, actual: torch.Tensor, detail: str, diagnosis: str = "", cause: str = "") -> Finding:
    stats = Stats(label, tensors.dtype_name(actual.dtype), tuple(actual.shape), count=actual.numel())
    return Finding("structure", detail, stats, diagnosis, cause)


def broken_rule(label: str, actual: torch.Tensor, how: str) -> Finding:
    return dataclasses.replace(wrong(label, actual, "it breaks a rule of this op", how, "rule"), kind="value")


def wrong_dtype(label: str, actual: torch.Tensor, why: str, dtype: torch.dtype | None) -> Finding:
    finding = wrong(
        label, actual, "wrong dtype", f"it is {tensors.dtype_name(actual.dtype)}, but {why}", "dtype"
    )
    return dataclasses.replace(finding, dtype=dtype)


def check_form(pair: Pair) -> Finding | None:
    actual, golden = pair.actual, pair.golden
    if actual.shape != golden.shape:
        detail = f"wrong shape: the golden's is {list(golden.shape)}"
        return wrong(pair.label, actual, detail, _other_shape(actual.shape, golden.shape), "shape")
    if _number_kind(actual.dtype) != _number_kind(golden.dtype):
        return wrong_dtype(pair.label, actual, f"the golden gives {_number_kind(golden.dtype)} values", None)
    return None


def _other_shape(actual: torch.Size, golden: torch.Size) -> str:
    if [size for size in actual if size != 1] == [size for size in golden if size != 1]:
        return "the shapes differ only in dimensions of size 1"
    if sorted(actual) == sorted(golden):
        return "the shape is the golden's with its dimensions transposed"
    if actual.numel() == golden.numel():
        return "the same number of elements stands in another shape"
    return f"the shape holds {actual.numel():,} elements, and the golden's {golden.numel():,}"
