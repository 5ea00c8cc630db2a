"""What `minimize` returns."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from torch import fx

from compmode import search
from compmode.capture.call import Bundle
from compmode.errors import ConfigError
from compmode.graphs import saving
from compmode.graphs.cutting import Cutter
from compmode.graphs.probing import Prober, Setup
from compmode.printing import one_line
from compmode.records import Mismatch
from compmode.repro.case import NoReproducer
from compmode.repro.writing import Reproducers
from compmode.verification import nests

_MOST_NAMES = 8
_NO_BUDGET = 1 << 62
_VERBS = {"mismatch": "wrong", "crash": "crashes", "flaky": "fails only sometimes"}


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
        return subgraph.module, nests.copied(subgraph.inputs)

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
