"""Gives each pair of modules its verdicts: forward, against the reference's own run, and backward."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from traceback import StackSummary
from typing import Any, cast

import torch
from torch import Tensor

from compmode.capture import backend_flags
from compmode.capture.call import Call
from compmode.core import formats, tensors
from compmode.errors import MismatchError
from compmode.frontends import goldens
from compmode.judge import drift
from compmode.judge.case import Right, Verdict, Wrong
from compmode.modules import cutting, weights
from compmode.modules.calls import Link, ModuleCall, distance, folded
from compmode.modules.cutting import Goldens
from compmode.modules.pairing import Pair
from compmode.modules.tracing import Traced
from compmode.records import Mismatch, Stats, call_name
from compmode.session.selection import OpOptions
from compmode.session.session import Session

_MOST_LISTED = 24


def format_of(calls: Sequence[Traced]) -> formats.Format:
    dtypes = {x.dtype for call in calls for x in (*call.inputs.values(), *call.outputs.values())}
    found = [format for format in map(formats.of_dtype, dtypes) if not format.storage_only]
    return formats.narrowest((formats.FLOAT64, *found))


class ModuleSession(Session):
    """The global level is the reference's own run, which is known before any verdict."""

    drift: float | None = None
    last_call = 0

    def remark_on(self, title: str, rows: Iterable[str]) -> None:
        listed = folded(rows)
        more = f", and {len(listed) - _MOST_LISTED} more" if listed[_MOST_LISTED:] else ""
        if listed:
            self.remark(title, f"{title}: {', '.join(listed[:_MOST_LISTED])}{more}")

    def record(
        self,
        op: str,
        module: str,
        number: int,
        options: OpOptions,
        verdict: Verdict,
        mismatches: Sequence[Mismatch] = (),
        figures: Mapping[str, float] | None = None,
        strict: bool = False,
    ) -> None:
        self.last_call = number
        figures = {**(figures or {}), **({} if self.drift is None else {"drift": self.drift})}
        super().record(op, module, number, options, verdict, mismatches, figures, strict)


@dataclasses.dataclass
class Comparison:
    session: ModuleSession
    goldens: Goldens
    ours: Sequence[Traced]
    theirs: Sequence[Traced]
    levels: Sequence[str]
    device: str
    autocast: formats.Format | None
    gradients: bool
    _backwards: int = 0
    _compared: Counter[int] = dataclasses.field(default_factory=Counter)  # elements of each weight's gradient

    def run(self) -> None:
        __tracebackhide__ = True
        session, pairs = self.session, list(self.goldens.root.innermost_first())
        self._list(pairs)
        wrong: list[Pair] = []
        numbers = {}
        for pair in pairs:
            ours, outputs = pair.ours, self.goldens.outputs[pair]
            if not outputs:
                session.unseen(
                    ours.kind, f"no output of {ours.name} has the size of one of {pair.theirs.name}"
                )
                continue
            session.drift, session.last_call = self._drift(pair) if "global" in self.levels else None, 0
            # Integers have no drift, so only their own inputs can tell a fault from a close choice.
            has_forked = any(x.distance and not tensors.is_inexact(x.ours.dtype) for x in outputs)
            if "local" not in self.levels and not has_forked:
                chosen = session.selection.choose(ours.kind, ours.path, "")
                session.record(ours.kind, ours.path, session.begin(ours.kind, ours.path), chosen, Right())
            elif self._is_wrong(self._forward(pair)):
                wrong.append(pair)
            numbers[pair] = session.last_call
        for pair in (
            pair for pair in numbers if numbers[pair] and pair not in wrong and "global" in self.levels
        ):
            self._judge_drift(pair, numbers[pair], [(each, numbers[each]) for each in wrong])
        session.drift = None
        if not wrong:
            self._judge_writes(numbers.get(self.goldens.root, 0))
        for pair in numbers if "local" in self.levels else ():
            # A backward is not cut, so it is wrong wherever something inside it is.
            if not any(each is pair or pair.ours.holds(each.ours) for each in wrong):
                call = self._backward(pair)
                wrong += [pair] if call and self._is_wrong(call) else []
                self._backwards += call is not None
        if self.gradients and not wrong:
            self._list_gradients_left()

    def _list_gradients_left(self) -> None:
        if not self._backwards:
            self.session.unseen("backward", "no gradient could be compared")
            return
        wanted = {key for call in self.ours for key in call.gradients}
        named = self.ours[0].module.named_parameters()
        left = (name for name, x in named if id(x) in wanted and self._compared[id(x)] < x.numel())
        for name in folded(left):
            self.session.unseen("backward", f"the gradient of {name} has no counterpart in the reference")

    def _judge_writes(self, number: int) -> None:
        """To the arguments, such as a cache. The cuts pass those by, so only the whole runs can tell."""
        __tracebackhide__ = True
        ours, theirs = self.ours[0], self.theirs[0]
        limit = drift.accumulated_limit(self._format(self.goldens.root))
        for link in self.goldens.inputs[self.goldens.root]:
            label = next(label for label, x in theirs.inputs.items() if x is link.theirs)
            mine, yours = ours.written[link.label], theirs.written[label]
            if yours is link.theirs or mine.shape != link.ours.shape or yours.shape != link.theirs.shape:
                continue
            if (measured := distance(link.layout(mine), yours)) > limit:
                detail = f"what it leaves in {link.label} is {measured:.3g} off the reference's, relatively"
                self._fail_globally(ours, number, detail, measured)

    def _is_wrong(self, call: Call) -> bool:
        __tracebackhide__ = True
        self.session.shadows.clear()  # no pair is downstream of another
        return isinstance(self.session.submit(call)[1], Wrong)

    def _list(self, pairs: Sequence[Pair]) -> None:
        remark = self.session.remark_on
        in_order = sorted(pairs, key=lambda pair: pair.ours.start)
        for row in folded(
            f"{p.ours.name} = {p.theirs.name}" for p in in_order if p.ours.name != p.theirs.name
        ):
            self.session.remark(row, f"paired: {row}")
        remark("paired by name", (pair.ours.name for pair in in_order if pair.ours.name == pair.theirs.name))
        dissolved = (f"{pair.ours.name} = {pair.theirs.name}" for pair in self.goldens.dissolved)
        remark("not alike, but the module around them makes up for it", dissolved)
        taken = {call for pair in pairs for call in (pair.ours, pair.theirs)}
        for side, calls in (("candidate", self.ours), ("reference", self.theirs)):
            alone = (call.name for call in calls if call not in taken and not call.is_idle)
            remark(f"no partner, so judged with the module around them, in the {side}", alone)
        untraced = (path for call in self.ours for path in call.untraced)
        remark("given sparse or nested tensors, so they have no pair", untraced)
        root = self.goldens.root
        compared = {id(link.ours) for link in self.goldens.outputs[root]}
        for label, x in root.ours.outputs.items() if compared else ():
            if id(x) not in compared:
                self.session.unseen(root.ours.kind, f"the reference gives nothing like its {label}")
        given = {id(link.theirs) for link in self.goldens.outputs[root]}
        lacking = (label for label, x in root.theirs.outputs.items() if id(x) not in given)
        remark("the candidate gives nothing like the reference's", lacking)

    def _format(self, pair: Pair) -> formats.Format:
        inside = [call for call in self.ours if call is pair.ours or pair.ours.holds(call)]
        return formats.narrowest((format_of(inside), self.autocast or formats.FLOAT64))

    def _drift(self, pair: Pair) -> float:
        floats = (link for link in self.goldens.outputs[pair] if tensors.is_inexact(link.ours.dtype))
        return max((link.distance for link in floats), default=0.0)

    def _call(
        self, pair: Pair, name: str, given: Sequence[Tensor], made: Any, golden: Callable[..., Any]
    ) -> Call:
        format = self._format(pair)

        def bare(named: Mapping[str, Tensor]) -> Any:
            return named["output"] if named.keys() == {"output"} else named

        return Call(
            name,
            given,
            {},
            lambda: bare(made),
            goldens.variants(lambda args, _: bare(golden(*args)))[:1],
            device=self.device,
            computed_in=lambda _: format,
            backend=functools.partial(backend_flags.for_kernel, None),
            diagnose=functools.partial(self._cause, pair),
            node=pair.ours.path,
        )

    def _forward(self, pair: Pair) -> Call:
        made = self.goldens.made(pair, pair.inner)
        actual = {label: cutting.comparable(link.laid_out, link) for label, link in made.items()}
        runs = itertools.count()

        def golden(*values: Tensor) -> dict[str, Tensor]:
            found = self.goldens.run(pair, pair.inner, values)
            if not next(runs):  # in a later run, rounding may route a token to another expert
                cutting.require_all(found, made)
            return {
                label: cutting.comparable(found.get(label, link.theirs), link) for label, link in made.items()
            }

        given = [link.laid_out for link in self.goldens.given(pair, pair.inner)]
        call = self._call(pair, pair.ours.kind, given, actual, golden)
        call.argument_names = [link.label for link in self.goldens.inputs[pair]] + [
            f"{link.label} of {cut.ours.path}" for cut in pair.inner for link in self.goldens.outputs[cut]
        ]
        return call

    def _backward(self, pair: Pair) -> Call | None:
        ours = cast(Traced, pair.ours)
        first = next(iter(ours.outputs.values()))
        output = next((link for link in self.goldens.outputs[pair] if link.ours is first), None)
        if ours.no_backward:
            self.session.unseen(f"{ours.kind}.backward", f"it raised {ours.no_backward}")
        if ours.seed is None or output is None or ours.no_backward:
            return None
        inputs = self.goldens.inputs[pair]
        wanted: dict[str, Link | Tensor] = {x.label: x for x in inputs if id(x.ours) in ours.gradients}
        actual = {x.label: x.layout(ours.gradients[id(x.ours)]) for x in inputs if x.label in wanted}
        mine, yours = self._own_weights(pair, False)
        mine = {name: x for name, x in mine.items() if id(x) in ours.gradients}
        for name, place in weights.matched(mine, {k: x for k, x in yours.items() if x.requires_grad}):
            label = place.name if place.dim is None else f"{place.name} from {place.offset}"
            wanted[label] = yours[name]
            actual[label] = place.part_of(ours.gradients[id(mine[place.name])], yours[name].shape)
            self._compared[id(mine[place.name])] += yours[name].numel()

        def golden(seed: Tensor, *values: Tensor) -> dict[str, Tensor]:
            leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in values]
            of_link = {id(link): leaf for link, leaf in zip(inputs, leaves, strict=True)}
            with torch.enable_grad():
                result = self.goldens.run(pair, (), leaves)[output.label]
                sources = [x if isinstance(x, Tensor) else of_link[id(x)] for x in wanted.values()]
                found: Sequence[Tensor] = list(map(torch.zeros_like, sources))
                if result.requires_grad:
                    found = torch.autograd.grad(
                        result, sources, seed.to(result.dtype), materialize_grads=True
                    )
            return {f"gradient of {label}": x.to_dense() for label, x in zip(wanted, found, strict=True)}

        given = [output.layout(ours.seed), *(link.laid_out for link in inputs)]
        made = {f"gradient of {label}": actual[label] for label in wanted}
        return self._call(pair, f"{ours.kind}.backward", given, made, golden) if wanted else None

    def _own_weights(self, pair: Pair, with_paths: bool) -> list[dict[str, Tensor]]:
        sides: Any = zip(*((each.ours, each.theirs) for each in (pair, *pair.inner)), strict=True)
        return [
            weights.own(call.module, (cut.module for cut in cuts), call.path * with_paths)
            for call, *cuts in sides
        ]

    def _cause(self, pair: Pair) -> str:
        inner = sorted(pair.inner, key=lambda cut: cut.ours.start)
        lines = [f"its partner is the reference's {pair.theirs.name}"]
        crossed = [
            cut
            for cut, then in zip(inner, sorted(inner, key=lambda cut: cut.theirs.start), strict=True)
            if cut is not then and cut.ours.size
        ]
        if crossed:
            held = " and ".join(
                f"{cut.ours.name} is the reference's {cut.theirs.name}" for cut in crossed[:2]
            )
            lines.append(f"by their weights, {held}, which it calls in the other order")
        all_theirs = dict(self.theirs[0].module.named_parameters())
        mine, yours = self._own_weights(pair, True)
        lines.append(weights.differences(mine, yours, all_theirs))
        lines.append(next(self._left_out(pair), ""))
        return "\n  ".join(filter(None, lines))

    def _left_out(self, pair: Pair) -> Iterator[str]:
        """Modules that it never calls, each as large as one of the reference's that has no partner."""
        taken, called = {cut.theirs for cut in pair.innermost_first()}, {call.module for call in self.ours}
        alone = {c.size: c.name for c in self.theirs[::-1] if pair.theirs.holds(c) and c not in taken}
        for path, child in cast(Traced, pair.ours).module.named_modules(prefix=pair.ours.path):
            size = sum(x.numel() for x in child.parameters())
            if size and size in alone and called.isdisjoint(child.modules()):
                yield f"it never calls its {path}, and the reference's {alone[size]} has no partner"

    def _judge_drift(self, pair: Pair, number: int, wrong: Sequence[tuple[Pair, int]]) -> None:
        __tracebackhide__ = True
        session, ours, measured = self.session, pair.ours, self._drift(pair)
        format = formats.narrowest((format_of(self.ours), self.autocast or formats.FLOAT64))
        cause = next(
            (call_name(p.ours.kind, p.ours.path, n) for p, n in wrong if p.ours.start < ours.end), ""
        )
        limit = drift.limit(format) if cause else drift.accumulated_limit(format)
        bound = min(limit, session.options.max_drift or math.inf)
        if measured <= bound:
            return
        detail = f"relative error {measured:.3g} against the reference's own run, past {bound:.2g}"
        if not cause and "local" in self.levels and measured <= (session.options.max_drift or math.inf):
            session.note(
                "drift", f"drift from accumulated rounding at {ours.name}, though no pair is wrong: {detail}"
            )
            return
        self._fail_globally(ours, number, detail, measured, cause)

    def _fail_globally(
        self, ours: ModuleCall, number: int, detail: str, measured: float, cause: str = ""
    ) -> None:
        __tracebackhide__ = True
        session, diagnosis = self.session, f"it follows from {cause}" if cause else ""
        facts = ours.kind, "global", "value", ours.path, 0, number, bool(cause), detail, diagnosis
        session.add_mismatch(mismatch := Mismatch(*facts, Stats(rel_l2=measured), StackSummary()))
        if session.options.on_mismatch == "raise":
            raise MismatchError(mismatch)
