"""`minimize`: the nodes of a graph that a backend gets wrong. A subgraph is judged as `verify` would."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from traceback import StackSummary
from typing import Any

import torch
from torch import fx

from compmode import search
from compmode.capture.call import Bundle
from compmode.compat import compiling
from compmode.compat.dispatch import apart_from_any_run
from compmode.compat.generators import RngSnapshot
from compmode.errors import ConfigError, MismatchError, Unverified, unknown
from compmode.graphs import capturing, saving
from compmode.graphs.backends import Ambient, Backend, Setup
from compmode.graphs.cutting import Cutter, Subgraph
from compmode.printing import first_line, one_line
from compmode.records import Mismatch
from compmode.repro.case import NoReproducer
from compmode.repro.writing import Reproducers
from compmode.search import Answer
from compmode.verification import comparing, object_graph
from compmode.verification.config import VerifyConfig, validated_checker
from compmode.verification.running import Reference
from compmode.verification.snapshots import Inputs
from compmode.verification.verifying import as_inputs

_MOST_NAMES = 8
_NO_BUDGET = 1 << 62
_VERBS = {"mismatch": "wrong", "crash": "crashes", "flaky": "fails only sometimes"}
_MOST_NODES_TO_DIAGNOSE = 6


def minimize(
    model: Any,
    inputs: Any,
    backend: Any,
    method: str = "auto",
    *,
    start: str | fx.Node | None = None,
    end: str | fx.Node | None = None,
    skip: Iterable[str | fx.Node] | None = (),
    with_backward: bool = False,
    precision: Any = None,
    checker: Any = None,
    max_runs: int | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> Minimized:
    """Finds the smallest groups of nodes that `backend` gets wrong.

    Args:
        model: An fx graph, an exported program, or anything that `torch.compile` takes.
        inputs: As for `verify`, and so is `kwargs`.
        backend: A name or a function, as `torch.compile` takes one.
        method: "auto", "sequential", "accumulate", "binary" or "block".
        start, end, skip: Nodes or their names: the first and the last to look at, and those to leave out.
        with_backward: Also check the gradients of each subgraph.
        precision: The narrowest arithmetic that the backend may use, if the graph's dtypes do not show it.
        checker: Replaces the rounding-aware checker.
        max_runs: Stop after so many backend runs.
    """
    if not isinstance(method, str) or method not in search.METHODS:
        raise unknown("method", method, search.METHODS)
    chosen = Backend.of(backend)
    checker = validated_checker(VerifyConfig(value_checker=checker, precision=precision))
    first, last = (None if node is None else node_names([node])[0] for node in (start, end))
    skipped = node_names(skip)
    given, grad = as_inputs(inputs, kwargs), torch.is_grad_enabled() or with_backward
    with (
        RngSnapshot(x.device for x in given.tensors().values()),
        apart_from_any_run(),
        torch.inference_mode(False),
        torch.set_grad_enabled(grad),
        torch.compiler.set_stance("default"),  # under another, some code may run eagerly, and so pass
    ):
        ambient = Ambient(list(given.tensors().values()))
        with ambient.again():
            graph, values = capturing.capture(model, given)
        if with_backward and not _has_gradients(graph, values):
            raise ConfigError("with_backward needs an input or a parameter that requires a gradient")
        setup = Setup(chosen, ambient, comparing.options_for(precision), with_backward, checker)
        return narrow(graph, values, setup, method, start=first, end=last, skip=skipped, max_runs=max_runs)


def _has_gradients(graph: fx.GraphModule, values: list[Any]) -> bool:
    return any(getattr(value, "requires_grad", False) for value in (*values, *graph.parameters()))


class Minimized:
    """Each group is a list of node names, in the graph's order.

    Attributes:
        groups: Those that give wrong results together.
        mismatches: For each of them, what is wrong with its output.
        crashes: The groups on which the backend raises.
        flaky: The groups that failed, but not each time.
        unchecked: Each node that got no verdict, with the reason.
        passes_whole: Parts fail, yet a run of all the chosen nodes together passed.
        runs: How many subgraphs the backend compiled and ran.
    """

    def __init__(self, result: search.Result, cutter: Cutter, setup: Setup, prober: Prober) -> None:
        self._result, self._cutter, self._setup = result, cutter, setup
        self._answers = {f.nodes: prober.diagnosed.get(f.nodes, f.answer) for f in result.failures}
        wrong = result.nodes_of("mismatch")
        self.groups = list(map(cutter.members, wrong))
        self.mismatches: list[Mismatch] = [self._answers[tuple(group)].evidence for group in wrong]
        self.crashes = list(map(cutter.members, result.nodes_of("crash")))
        self.flaky = list(map(cutter.members, result.nodes_of("flaky")))
        self.unchecked = {
            name: result.unchecked[cutter.owner_of(name)] for name in cutter.members(result.unchecked)
        }
        self.runs = result.runs
        self.passes_whole = bool(result.failures) and prober.statuses.get(_chosen(cutter, result)) == {"pass"}

    @property
    def ok(self) -> bool:
        """Something was checked, nothing failed, and no node went without a verdict."""
        return self.runs > 0 and not self._result.failures and not self.unchecked

    def subgraph(self, nodes: Iterable[str | fx.Node]) -> tuple[fx.GraphModule, list[Any]]:
        """The graph of just these nodes, and its inputs."""
        names = list(map(self._cutter.owner_of, node_names(nodes)))
        self._cutter.graph.select(None, None, names)  # it refuses an unknown name
        subgraph = self._cutter.cut(names)
        for node in subgraph.module.graph.nodes:
            node.meta.pop("example_value", None)
        return subgraph.module, object_graph.copied(subgraph.inputs)

    def save(self, folder: str | os.PathLike[str], backend: str | None = None) -> list[Path]:
        """Writes a pytest file for each failure, and returns their paths.

        `backend` is a registered name or "package.module:name", for a backend that cannot be imported as it
        was given, such as a closure.
        """
        paths = []
        try:
            for failure in self._result.failures:
                writer = Reproducers(Path(folder), _NO_BUDGET, f"test_{failure.nodes[-1]}")
                paths.append(writer.write_bundle(self._bundle(failure, backend)))
        except NoReproducer as reason:
            raise ConfigError(f"no reproducer can be written: {reason}") from None
        return paths

    def _bundle(self, failure: search.Failure, backend: str | None) -> Bundle:
        message = "\n".join(self._described(failure))
        return saving.bundle(self._cutter.cut(failure.nodes), self._setup, message, backend)

    def _described(self, failure: search.Failure) -> list[str]:
        answer = self._answers[failure.nodes]
        unproven = "" if failure.minimal or failure.kind == "flaky" else " (fewer nodes may do)"
        nodes = [self._cutter.nodes[name] for name in self._cutter.members(failure.nodes)]
        lines = [f"{_VERBS[failure.kind]}: {_listed(list(map(_with_target, nodes)))}{unproven}"]
        places = map(_source_line, nodes[:_MOST_NAMES])
        lines += [f"  {place}" for place in dict.fromkeys(places) if place]
        return lines + (
            str(answer.evidence).split("\n")[1:] if answer.status == "mismatch" else [f"  {answer.reason}"]
        )

    def __str__(self) -> str:
        result = self._result
        skipped = len(self._cutter.members(result.left_out))
        count = len(self._cutter.nodes) - skipped
        found = {0: "no failure", 1: "1 failure"}.get(
            len(result.failures), f"{len(result.failures)} failures"
        )
        size = "1 node" if count == 1 else f"{count} nodes"
        left_out = f", {skipped} left out" if skipped else ""
        lines = [f"{self._setup.backend.name}: {found} in {size}{left_out}, after {self.runs} runs"]
        for failure in result.failures:
            lines += self._described(failure)
        if self.passes_whole:
            lines.append(
                f"all {count} nodes together pass: later nodes hide the error on these inputs, "
                "or the backend errs only on the smaller graph"
            )
        for reason in dict.fromkeys(self.unchecked.values()):
            nodes = [node for node, why in self.unchecked.items() if why == reason]
            lines.append(f"not checked: {_listed(nodes)}: {reason}")
        return "\n  ".join(map(one_line, lines))

    __repr__ = __str__


def narrow(
    graph: fx.GraphModule,
    values: Sequence[Any],
    setup: Setup,
    method: str,
    max_runs: int | None,
    start: str | None = None,
    end: str | None = None,
    skip: Sequence[str] = (),
) -> Minimized:
    with setup.ambient.again():
        cutter = Cutter(graph, values)
    prober = Prober(cutter, setup)
    progress = search.Progress(f"minimizing on {one_line(setup.backend.name)}")
    start, end = (name and cutter.owner_of(name) for name in (start, end))
    skip = list(map(cutter.owner_of, skip))
    result = search.search(
        cutter.graph, prober, method, progress=progress, start=start, end=end, skip=skip, max_runs=max_runs
    )
    whole = _chosen(cutter, result)
    if result.failures and whole not in prober.statuses and result.runs != max_runs:
        prober(whole)  # for `passes_whole`
        result = dataclasses.replace(result, runs=result.runs + 1)
    return Minimized(result, cutter, setup, prober)


def _chosen(cutter: Cutter, result: search.Result) -> tuple[str, ...]:
    return tuple(cutter.graph.select(None, None, result.left_out))


def node_names(nodes: Any) -> list[str]:
    """Of a node, a name, several of either, or None."""
    if nodes is None:
        return []
    several = list(nodes) if isinstance(nodes, Iterable) and not isinstance(nodes, str) else [nodes]
    for node in several:
        if not isinstance(node, str | fx.Node):
            raise ConfigError(f"a node is given by its name or as an fx.Node, got {node!r}")
    return [node if isinstance(node, str) else node.name for node in several]


def first_bundle(found: Minimized) -> Bundle:
    if not found._result.failures:
        raise NoReproducer("no subgraph fails by itself")
    return found._bundle(found._result.failures[0], None)


def _with_target(node: fx.Node) -> str:
    """Dynamo names a node after the variable that holds it."""
    target = getattr(node.target, "__name__", str(node.target))
    return node.name if target.partition(".")[0] in node.name else f"{node.name} ({target})"


def _listed(nodes: Sequence[str]) -> str:
    if len(nodes) <= _MOST_NAMES:
        return ", ".join(nodes)
    return f"{', '.join(nodes[:3])}, ... {nodes[-1]} ({len(nodes)} nodes)"


def _source_line(node: fx.Node) -> str:
    frames = re.findall(r'File "(.+)", line (\d+), in .*\n\s*(.*)', node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if f"{os.sep}torch{os.sep}" not in frame[0]] or frames
    return f"{os.path.basename(own[-1][0])}:{own[-1][1]}  {own[-1][2]}" if own else ""


class _Named(torch.nn.Module):
    """Gives a subgraph's outputs the names of its nodes."""

    def __init__(self, subgraph: Subgraph, backend: Backend | None) -> None:
        super().__init__()
        self.graph = subgraph.module if backend else compiling.without_checkpoints(subgraph.module)
        self._names, self._backend = subgraph.output_names, backend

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
