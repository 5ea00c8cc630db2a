"""How a front end describes one op call."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._ops import OpOverload

from compmode.formats import Format
from compmode.judge.case import Arithmetic, Finding
from compmode.repro.case import Bundle, Target
from compmode.rules.rule import Outputs, Settled

Args = Sequence[Any]
Kwargs = Mapping[str, Any]

AFTER_OPTIMIZER = "after an optimizer step"


class RunFailed(Exception):
    """Raised by a call's `run` when the device gave no result. The run records it, and raises it again.

    The call is a culprit of this `kind`, unless it has an `excuse`: then it is unchecked for that reason.
    """

    def __init__(self, detail: str, kind: str = "crash", excuse: str = "") -> None:
        super().__init__(detail)
        self.kind = kind
        self.excuse = excuse


@dataclass(slots=True)
class Context:
    """What a golden may know beside its arguments."""

    width: torch.dtype  # float32 or float64
    actual: Outputs  # the device's outputs on the host


@dataclass(frozen=True, eq=False)
class Reading:
    """One way to get a call's golden."""

    golden: Callable[[Args, Kwargs, Context], Any]
    widen: bool = True
    exact: bool = False
    op: OpOverload | None = None  # set if the golden stands for this op and nothing else
    # Given the golden's arguments, the device's outputs and the golden's: see `Rule.settle`.
    settle: Callable[[Args, Kwargs, Outputs, Outputs], Settled] | None = None
    pure: bool = False  # it writes only what the call declares, so it can share its inputs
    gives_values: bool = True  # false if it gives only the form of the outputs
    last_resort: bool = False  # tried only if every earlier reading threw
    bare: Callable[[Args, Kwargs], Any] | None = None  # `golden`, for a caller that guards the random state
    # The same by PyTorch's decomposition, for a second opinion.
    decomposed: Callable[[Args, Kwargs, Context], Any] | None = None
    # The engine's memory of the calls that passed by this reading.
    routines: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)


@dataclass(slots=True)
class Call:
    name: str
    args: Args
    kwargs: Kwargs
    run: Callable[[], Any]
    # The call passes if it is right by any reading. The first is also the global golden.
    readings: Sequence[Reading] = ()
    no_golden: str = ""  # the reason, when there is no reading
    argument_names: Sequence[str] = ()
    writes: Sequence[Any] = ()  # the argument objects that it writes
    unread: Sequence[Any] = ()  # those whose values do not matter
    consumes: Sequence[Any] = ()
    repacks: Sequence[Any] = ()
    dispatched: bool = False  # it came through PyTorch's dispatcher, and follows its type promotion
    elementwise_lists: bool = False  # it treats each tensor of a list on its own, in that tensor's dtype
    casts: bool = False  # its outputs' dtypes are asked for, and their rounding is part of its meaning
    jumps: bool = False  # a step function
    restarts_drift: str = ""  # if set, why its results are judged locally and then reseeded
    precision: Format | None = None
    # For a graph, whose dtypes at the boundary say little: given an output, the format it was computed in.
    computed_in: Callable[[Any], Format] | None = None
    # For a graph: says more about a failure, in place of the hypotheses that rerun the golden.
    diagnose: Callable[[], str] | None = None
    checker: Any = None
    # What the backend's flags allow, given the format that the dtypes imply.
    backend: Callable[[Format], Arithmetic] = Arithmetic
    # Given the host inputs by way of the golden's arguments, the outputs and the goldens: what is wrong
    # with the outputs' dtypes, as (output, why, the right dtype).
    check_dtypes: Callable[[Args, Kwargs, Outputs, Outputs], tuple[int, str, torch.dtype] | None] | None = (
        None
    )
    is_view: bool = False  # its outputs may share its input's memory
    misplaced: str = ""  # what its metadata alone shows to be wrong with a view
    check_aliases: Callable[[], Finding | None] | None = None  # for a graph, once it has run
    on_cpu: Callable[[], Any] | None = None  # does what `run` does, without the device's kernel
    target: Callable[[], Target] | None = None  # for a reproducer
    # Whether a call with no golden and this result is an op at all, rather than a conversion or a query.
    counts: Callable[[Any], bool] = lambda result: True
    # Takes over a mismatch error where raising it from the op would bring the process down.
    raise_later: Callable[[Exception], None] | None = None
    # Turns the device's result into what is compared, where the two differ.
    comparable: Callable[[Any], Any] | None = None
    node: str | None = None  # its name in a graph, which stands for its module and its source line
    bundle: Callable[[], Bundle] | None = None  # a reproducer of the front end's own, in place of `target`
