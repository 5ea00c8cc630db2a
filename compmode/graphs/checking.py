"""Runs one compiled graph, and its backward, as calls of the engine."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from compmode.capture.call import Call
from compmode.compat import dispatch
from compmode.compat.generators import RngSnapshot
from compmode.config import sources
from compmode.config.options import Options
from compmode.frontends import guard
from compmode.graphs import capturing, findings, rehearsing
from compmode.graphs.backends import Ambient, Backend
from compmode.graphs.differentiating import AsOneOp, Inside, zeros_for_none
from compmode.graphs.findings import Minimized
from compmode.graphs.probing import Setup
from compmode.graphs.rehearsing import Rehearsal
from compmode.judge.case import Unchecked
from compmode.printing import first_line
from compmode.session import state
from compmode.session.session import Session
from compmode.verification import comparing, nests
from compmode.verification.recording import apart_from_any_run
from compmode.verification.running import Inputs

_MOST_RUNS = 200
_numbers = itertools.count()
_warn_once = functools.cache(comparing.warn)


@dataclasses.dataclass(frozen=True)
class _Forward:
    """What the backward needs to repeat one forward."""

    args: Sequence[Any]
    ambient: Ambient
    generators: RngSnapshot
    drew_alike: list[bool]


class CheckedGraph:
    def __init__(self, graph: fx.GraphModule, examples: Sequence[Any], backend: Backend) -> None:
        self._name = f"{backend.name}.graph{next(_numbers)}"
        self._backend = backend
        self._graph, self._held = capturing.lifted(graph)  # the backend may change the one that it gets
        self._argument_names = [node.name for node in self._graph.graph.find_nodes(op="placeholder")]
        self._holds_weights = any(True for _ in self._graph.parameters())
        self._backends_own = backend.compile(graph, examples)
        self._found: dict[bool, Minimized] = {}

    def _compiled(self, *args: Any) -> Any:
        return self._backends_own(*args[: len(args) - len(self._held)])

    def run(self, *args: Any) -> Any:
        __tracebackhide__ = True
        args, given = (*args, *self._held), len(args)
        if dispatch.thread.inside_op:  # only the outermost op is compared
            return self._compiled(*args)
        session = _session()
        if session is None or session.skips_step(self._name):
            with apart_from_any_run():
                return self._compiled(*args)
        if _falls_back(session, self._name):
            if not self._holds_weights:
                return self._uncompiled(session, args)
            session.note(self._name, f"{self._name} cannot fall back: its weights are not passed in")
        devices = (x.device for x in args if isinstance(x, torch.Tensor))
        forward = _Forward(args, Ambient(args), RngSnapshot(devices), [])
        rehearsal = rehearsing.forward(self._graph, args, forward.ambient, forward.generators)
        if self._holds_weights:
            rehearsal.tape.gap = "it calls modules, whose weights Dynamo was told not to pass in"
        tracks = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in args)
        if tracks or rehearsal.writes:
            forward = dataclasses.replace(forward, args=_as_they_are_now(args, rehearsal.writes))
        if not tracks or rehearsal.tape.gap:
            return self._checked_forward(session, rehearsal, forward, args)
        # Autograd cannot see a write inside a function, so each written tensor is one more output.
        rewritten = [
            p for p in rehearsal.writes if p < given and not (args[p].requires_grad and args[p].is_leaf)
        ]
        run = functools.partial(self._checked_forward, session, rehearsal, forward)
        check = functools.partial(self._checked_backward, forward, rewritten)
        inside = Inside(run, check, rewritten, given)
        tracked = list(AsOneOp.apply(inside, *args))  # type: ignore[no-untyped-call]
        with apart_from_any_run():
            for place in reversed(rewritten):
                if (written := tracked.pop()).requires_grad:
                    args[place].copy_(written)
            outputs = [tracked.pop(0) if isinstance(x, torch.Tensor) else x for x in inside.results]
            return rehearsal.with_aliases(args, outputs)

    def _uncompiled(self, session: Session, args: Sequence[Any]) -> Any:
        """Autograd records it op by op, so the backend's backward does not run either."""
        if any(isinstance(x, torch.Tensor) and not x.is_cpu for x in args):
            session.note(
                self._name, f"{self._name} falls back to eager PyTorch on its device, not to the CPU"
            )
        run = functools.partial(self._graph, *args)
        return session.execute(Call(self._name, args, {}, run, on_cpu=run))

    def _checked_forward(
        self, session: Session, rehearsal: Rehearsal, forward: _Forward, args: Sequence[Any]
    ) -> Any:
        __tracebackhide__ = True

        def run() -> Any:
            result = self._compiled(*args)
            forward.drew_alike.append(forward.generators.now().drew_as(rehearsal.generators))
            return result

        call = rehearsal.call(self._name, args, self._argument_names, run, forward.drew_alike)
        return self._execute(session, call, forward, with_backward=False)

    def _checked_backward(
        self,
        forward: _Forward,
        rewritten: Sequence[int],
        given: Sequence[torch.Tensor | None],
        wanted: Sequence[int],
        run: Callable[[], Any],
    ) -> Any:
        __tracebackhide__ = True
        session = None if dispatch.thread.inside_op else _session()
        if session is None:
            with apart_from_any_run():
                return run()
        if _falls_back(session, name := f"{self._name}.backward"):
            session.note(name, f"{name} cannot fall back without its forward: give fallback={self._name!r}")
        args = (*forward.args, *given)
        rehearsal = rehearsing.backward(
            self._graph, forward.args, given, rewritten, wanted, forward.ambient, forward.generators
        )
        names = [*self._argument_names, *(f"gradient of output {place}" for place in range(len(given)))]
        labels = [self._argument_names[place] for place in wanted]
        rehearsal = dataclasses.replace(rehearsal, labels=labels)
        call = rehearsal.call(
            name,
            args,
            names,
            lambda: dict(zip(labels, run(), strict=True)),
            forward.drew_alike,
        )
        inputs = [forward.args[place] for place in wanted]

        def comparable(found: dict[str, Any]) -> Any:
            return dict(zip(labels, zeros_for_none(found.values(), inputs), strict=True))

        # Some gradients, such as a bias's before a norm, are pure noise, which has no relative drift.
        call = dataclasses.replace(call, comparable=comparable, restarts_drift="after a compiled backward")
        return list(self._execute(session, call, forward, with_backward=True).values())

    def _execute(self, session: Session, call: Call, forward: _Forward, with_backward: bool) -> Any:
        __tracebackhide__ = True
        choice = session.options_here(call.name)
        options = comparing.options_for(choice.precision and choice.precision.name)
        setup = Setup(self._backend, forward.ambient, options, with_backward, choice.checker)
        call = dataclasses.replace(
            call,
            diagnose=lambda: self._narrowed(forward, setup),
            bundle=lambda: findings.first_bundle(self._minimized(forward, setup)),
        )
        result, verdict = session.submit(call)
        if isinstance(verdict, Unchecked) and session not in state.live:  # no summary will say so
            _warn_once(f"{call.name} was not checked: {verdict.reason}")
        return result

    def _minimized(self, forward: _Forward, setup: Setup) -> Minimized:
        """Once for each direction, since it takes many compiles."""
        if setup.with_backward not in self._found:
            with forward.generators.now():
                with setup.ambient.again():
                    graph, values = capturing.capture(self._graph, Inputs(forward.args, {}))
                self._found[setup.with_backward] = findings.narrow(graph, values, setup, "auto", _MOST_RUNS)
        return self._found[setup.with_backward]

    def _narrowed(self, forward: _Forward, setup: Setup) -> str:
        try:
            found = self._minimized(forward, setup)
        except Exception as error:
            return f"minimizing it raised {first_line(error)}"
        elusive = "; so it may depend on dynamic shapes, aliased inputs, earlier calls or chance"
        return f"minimized on {found}".replace("\n", "\n  ") + elusive * found.ok


def _as_they_are_now(args: Sequence[Any], writes: Sequence[int]) -> list[Any]:
    """The caller may overwrite an input before the backward, but would not do so to a weight."""
    weights = {id(x) for p, x in enumerate(args) if isinstance(x, torch.nn.Parameter) and p not in writes}
    with apart_from_any_run():
        copies = iter(nests.copied([x for x in args if id(x) not in weights]))
    return [x if id(x) in weights else next(copies) for x in args]


def _falls_back(session: Session, name: str) -> bool:
    return bool(session.options.fallback) and session.options_here(name).falls_back


def _session() -> Session | None:
    """Outside a run, each call has one of its own, which raises. A switched-off run gives None."""
    session = state.watching()
    if session is None and not guard.idle_runs.get():
        options = sources.resolve({}).options
        own = Options("raise", ("local",), precision=options.precision, checker=options.checker)
        return Session(own, quiet=True)
    return session
