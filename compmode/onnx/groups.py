"""Judges what a runtime gave for several nodes that it ran together."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from compmode.capture.call import Bundle, Call, RunFailed
from compmode.checks.captured import Args, Context, Kwargs, Variant
from compmode.core import formats
from compmode.core.formats import Format
from compmode.judge.case import NoVerdict, Right, Unchecked
from compmode.onnx import arrays, cutting, ops
from compmode.onnx.model import Node, ancestors, boundary, with_last_uses
from compmode.onnx.references import run_alone
from compmode.onnx.runtime import NoResult
from compmode.onnx.stepping import Stepper, quiet_verdict, reproducer
from compmode.search import Answer

WHOLE = "WholeModel"
_MOST_NAMED = 8
# The nodes run one by one are a sample of healthy rounding. An error about as large as theirs passes. One
# this many times larger steers the search without a trial; what the search finds is then tried in full.
_AS_GOOD = 1.5
_GROSS = 64.0
_FAIR_SAMPLE = 16


@dataclasses.dataclass(frozen=True)
class Group:
    stepper: Stepper
    nodes: Sequence[Node]
    values: Callable[[str], Any]  # of the nodes run one by one: at least the group's inputs and outputs
    outputs: Sequence[str]
    is_whole: bool = False

    @property
    def op(self) -> str:
        if self.is_whole:
            return WHOLE
        return "+".join(node.op for node in self.nodes) if len(self.nodes) <= _MOST_NAMED else "Subgraph"

    @property
    def name(self) -> str:
        names = [node.name for node in self.nodes]
        if len(names) > _MOST_NAMED:
            names = [*names[:2], f"{len(names) - 3} more", names[-1]]
        return "" if self.is_whole else ", ".join(names)

    def piece(self) -> cutting.Piece:
        given = {name: self.values(name) for name in boundary(self.nodes)}
        return cutting.cut(self.stepper.model, self.nodes, given, self.outputs, self.stepper.static)

    def crashed(self, failure: NoResult) -> Answer:
        return self._failed(
            "crash", failure.how, RunFailed(f"{self.stepper.runtime.name}: {failure}", failure.kind)
        )

    def judged(self, actual: Mapping[str, Any]) -> Answer:
        """The evidence of a failure is the call that shows it."""
        doubtful: dict[Format, list[str]] = {}
        for name in self.outputs:
            alone, format = self.values(name), self._format_of(name)
            dtypes = [getattr(value, "dtype", None) for value in (actual[name], alone)]
            if str(dtypes[0]) != str(dtypes[1]):
                detail = f"the output {name!r} is {dtypes[0]}, and should be {dtypes[1]}"
                return self._failed("mismatch", "", RunFailed(detail, "structure"))
            if not arrays.agree(actual[name], alone, format):
                doubtful.setdefault(format, []).append(name)
        answers = (self._tried(names, format, actual) for format, names in doubtful.items())
        return next((answer for answer in answers if answer.status != "pass"), Answer("pass"))

    def _failed(self, status: Any, signature: str, failure: RunFailed) -> Answer:
        def fail() -> None:
            raise failure

        call = Call(self.op, [], {}, fail, [Variant(lambda *_: None)], node=self.name, bundle=self._bundle)
        return Answer(status, signature, evidence=call)

    def _format_of(self, output: str) -> Format:
        """The narrowest in its history, so that a float32 branch beside a float16 one stays strict."""
        history = (self.stepper.steps[node].format for node in ancestors(self.nodes, [output]))
        return self.stepper.arithmetic(formats.narrowest(history)).narrowest

    def _tried(self, names: list[str], format: Format, actual: Mapping[str, Any]) -> Answer:
        try:
            goldens = dict(zip(names, self._chain(names, np.float64), strict=True))
        except NoVerdict as reason:
            return Answer("no verdict", reason=str(reason))
        ratios = {name: _ratio(actual[name], self.values(name), goldens[name], format) for name in names}
        names = [name for name in names if not ratios[name] <= _AS_GOOD]
        if not names:
            return Answer("pass")

        def golden(args: Args, kwargs: Kwargs, context: Context) -> Any:
            width = np.float64 if context.width == torch.float64 else np.float32
            return arrays.comparable(dict(zip(names, self._chain(names, width), strict=True)))

        call = Call(
            self.op,
            [],
            {},
            lambda: arrays.comparable({name: actual[name] for name in names}),
            [Variant(golden, pure=True)],
            backend=lambda implied: self.stepper.arithmetic(formats.narrowest((implied, format))),
            node=self.name,
            bundle=self._bundle,
        )
        is_smooth = not any(self.stepper.steps[node].discontinuous for node in ancestors(self.nodes, names))
        if is_smooth and any(ratios[name] > _GROSS for name in names):
            return Answer("mismatch", evidence=call)
        verdict = quiet_verdict(call, self.stepper.session.options.checker)
        if isinstance(verdict, Unchecked):
            return Answer("no verdict", reason=verdict.reason)
        return Answer("pass") if isinstance(verdict, Right) else Answer("mismatch", evidence=call)

    def _chain(self, outputs: Sequence[str], width: Any) -> list[Any]:
        """The reference's own chain. Each node's inputs go by way of torch, where the judge rounds them."""
        stepper, live = self.stepper, dict[str, Any]()
        for node, unneeded in with_last_uses(ancestors(self.nodes, outputs), outputs):
            step = stepper.steps[node]
            given = {name: live[name] if name in live else self.values(name) for name in node.inputs}
            like = {n: arrays.cast(v, stepper.dtypes.get(n)) for n, v in given.items()}
            rounds = not ops.only_moves(node) and not stepper.static.issuperset(node.outputs)
            settings = ops.settings(node, like)
            for name, value in given.items():
                if ops.is_float(value) and not stepper.static.issuperset(node.outputs):
                    given[name] = value.astype(width)
                    if rounds and name not in settings:
                        given[name] = arrays.to_numpy(torch.from_numpy(given[name]))
            try:
                if step.source is None:  # nothing vouched for it, so only the optimizer is checked here
                    own = {name: arrays.cast_like(given[name], like[name]) for name in given}
                    results = run_alone(stepper.runtime, stepper.model, node, own, stepper.static)
                else:
                    results = stepper.references.evaluate(step.source, node, given, like)
            except NoResult as failure:
                raise NoVerdict(f"the reference's chain failed at {node.name}: {failure}") from None
            live.update(zip(node.outputs, results, strict=True))
            for name in unneeded:
                live.pop(name, None)
        return [live[name] if name in live else self.values(name) for name in outputs]

    def _bundle(self) -> Bundle:
        stepper, expected = self.stepper, [self.values(name) for name in self.outputs]
        if not any(stepper.steps[node].draws for node in self.nodes):
            goldens = self._chain(self.outputs, np.float64)
            expected = [
                arrays.cast_like(golden, like) for golden, like in zip(goldens, expected, strict=True)
            ]
        return reproducer(stepper, self.piece(), expected)


def _ratio(actual: Any, alone: Any, golden: Any, format: Format) -> float:
    """The error as a multiple of that of the nodes run one by one. NaN where that is no measure."""
    (overall, worst), (usual, usual_worst) = (
        arrays.error(value, golden, format) for value in (actual, alone)
    )
    if not math.isfinite(usual + usual_worst) or not format.bits:
        return math.nan
    ratio = overall / max(usual, format.eps / 2)
    if ratio <= _AS_GOOD:
        return ratio if worst <= 2 * _AS_GOOD * usual_worst else math.nan
    return ratio if alone.size >= _FAIR_SAMPLE else math.nan
