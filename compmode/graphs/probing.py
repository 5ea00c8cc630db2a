"""Runs one subgraph on a backend, and judges it as `verify` judges a model."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from traceback import StackSummary
from typing import Any

import torch

from compmode.compat import compiling
from compmode.config.options import Options
from compmode.errors import MismatchError, Unverified
from compmode.graphs.backends import Ambient, Backend
from compmode.graphs.cutting import Cutter, Subgraph
from compmode.printing import first_line
from compmode.search import Answer
from compmode.verification import comparing
from compmode.verification.config import VerifyConfig
from compmode.verification.running import Inputs, Reference

_MOST_NODES_TO_DIAGNOSE = 6


@dataclass(frozen=True)
class Setup:
    """All that a probe needs besides the graph."""

    backend: Backend
    ambient: Ambient
    options: Options
    with_backward: bool
    checker: Any = None


class _Named(torch.nn.Module):
    """Gives a subgraph's outputs the names of its nodes."""

    def __init__(self, subgraph: Subgraph, backend: Backend | None) -> None:
        super().__init__()
        self.graph, self._names, self._backend = subgraph.module, subgraph.output_names, backend

    def forward(self, *args: torch.Tensor) -> Mapping[str, Any]:
        run = self.graph if self._backend is None else self._backend.compile_alone(self.graph, args)
        with compiling.levels_closed_on_error():
            outputs = run(*args)
        outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs or ())
        extra = (f"extra {place}" for place in range(len(outputs)))
        return dict(zip((*self._names, *extra), outputs, strict=False))


class Prober:
    def __init__(self, cutter: Cutter, setup: Setup) -> None:
        self._cutter, self._setup = cutter, setup
        self.statuses: dict[tuple[str, ...], set[str]] = {}  # of the sets that were run
        self.diagnosed: dict[tuple[str, ...], Answer] = {}

    def __call__(self, nodes: Sequence[str]) -> Answer:
        key = tuple(nodes)
        # A set is run again only to confirm a failure, which is when its diagnosis is worth the cost.
        explains = key in self.statuses and key not in self.diagnosed and len(key) <= _MOST_NODES_TO_DIAGNOSE
        with self._setup.ambient.again():
            answer = self._answer(nodes, explains)
        self.statuses.setdefault(key, set()).add(answer.status)
        if explains and answer.status == "mismatch":
            self.diagnosed[key] = answer
        return answer

    def _answer(self, nodes: Sequence[str], explains: bool) -> Answer:
        setup, subgraph = self._setup, self._cutter.cut(nodes)
        try:
            inputs = Inputs(subgraph.inputs, {}, subgraph.input_names).copy()
            reference = Reference(_Named(subgraph, None), inputs, setup.with_backward)
        except Exception as error:
            return _no_verdict(f"it cannot run uncompiled, apart from the rest: {first_line(error)}")
        model = _Named(self._cutter.cut(nodes), setup.backend)  # a backend may change the graph that it gets
        try:
            pair = functools.partial(comparing.pairing, reference.outcome.outputs)
            compiled = reference.run_beside(model, model, pair)
        except Unverified as error:
            return _no_verdict(str(error))
        except Exception as error:
            cause = getattr(error, "inner_exception", error)
            return Answer("crash", self._signature(cause), first_line(cause), error.with_traceback(None))
        check = comparing.ValueCheck(reference, compiled, setup.options, explains=explains, in_depth=True)
        try:
            items = comparing.matched(reference, compiled, VerifyConfig())
            if setup.checker is None:
                check.by_rounding(items, coarse_will_do=False)
            else:
                check.with_checker(items, setup.checker)
            # Within the whole graph, a backend may place an intermediate where it likes.
            inner = {*subgraph.inner, *(f"output[{name!r}]" for name in subgraph.inner)}
            comparing.require_same_aliases(reference.outcome, compiled, may_copy=False, ignored=inner)
        except MismatchError as error:
            mismatch = dataclasses.replace(
                error.mismatch,
                op=setup.backend.name,
                module=", ".join(self._cutter.members(nodes)),
                stack=StackSummary(),
            )
            return Answer("mismatch", evidence=mismatch)
        except Unverified as error:
            return _no_verdict(error.reason)
        return _no_verdict(compiled.unmatched) if compiled.unmatched else Answer("pass")

    def _signature(self, error: BaseException) -> str:
        """Without the names and numbers that vary with the subgraph."""
        words = re.findall(r"\w+", first_line(error))
        return " ".join(word for word in words if word.isalpha() and word not in self._cutter.nodes)


def _no_verdict(reason: str) -> Answer:
    return Answer("no verdict", reason=reason)
