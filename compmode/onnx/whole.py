"""Runs the model as it is, fully optimized, and narrows down a failure that no node shows alone."""

from __future__ import annotations

import dataclasses
import pickle
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from compmode.capture.call import Call, RunFailed
from compmode.errors import ConfigError
from compmode.judge.case import Right
from compmode.onnx.groups import WHOLE, Group
from compmode.onnx.model import Model, Node, boundary, with_last_uses
from compmode.onnx.references import run_alone
from compmode.onnx.runtime import NoResult
from compmode.onnx.stepping import Stepper, Values, leave_unchecked
from compmode.reports.summary import count
from compmode.search import Answer, Graph, Progress, search

_MOST_RUNS = 300
_SLOWER_TOGETHER = 4  # than one by one, since compiling takes time
_MOST_NODES_KEPT = 8  # the evidence of a larger set is too much to keep for each run


def check(stepper: Stepper) -> None:
    session, model = stepper.session, stepper.model
    if session.skips_step(WHOLE):
        return
    if left_out := session.selection.choose(WHOLE, "").left_out:
        session.leave_out(WHOLE, left_out)
    elif _runs_only_whole(stepper):
        text = "these nodes fail only alone: the whole model runs, but its outputs were not checked"
        session.remark("whole", text)
    elif session.run.mismatches or len(stepper.steps) < len(model.nodes):
        why = "a node fails alone" if session.run.mismatches else "not every node ran on the runtime"
        session.remark("whole", f"the whole model was not checked, since {why}")
    elif model.nodes:
        _Whole(stepper).check()


def _runs_only_whole(stepper: Stepper) -> bool:
    """An optimizer may remove or replace a node that has no kernel."""
    kinds = {mismatch.kind for mismatch in stepper.session.run.mismatches}
    if not kinds or kinds - {"crash", "unsupported"} or stepper.has_hung:
        return False
    try:
        extra = _SLOWER_TOGETHER * stepper.runtime.seconds_spent
        stepper.runtime.run(_as_given(stepper.model), stepper.feeds, optimize=True, extra_seconds=extra)
    except NoResult:
        return False
    return True


def _as_given(model: Model) -> bytes | str:
    if model.path is not None:
        return str(model.path)
    try:
        return bytes(model.proto.SerializeToString())
    except Exception as error:  # its type depends on protobuf's version
        raise ConfigError(
            "the model is too large for one protobuf: save it with external data, and pass its path"
        ) from error


class _Whole:
    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self._session = stepper.session
        self._model = stepper.model
        self._extra_seconds = _SLOWER_TOGETHER * stepper.runtime.seconds_spent
        self._folder = Path()
        self._files: dict[str, Path] = {}
        self._steady = [node for node in self._model.nodes if not stepper.steps[node].draws]

    def check(self) -> None:
        answer = self._unmodified()
        with tempfile.TemporaryDirectory(prefix="compmode-") as folder:
            self._folder = Path(folder)
            try:
                if answer.status == "pass" and 0 < len(self._steady) < len(self._model.nodes):
                    self._save_values()  # what follows a random draw is checked on one given draw
                    answer = self._probe(self._steady)
                if answer.status in ("mismatch", "crash"):
                    self._narrow(answer)
            except (NoResult, OSError) as failure:
                self._session.note("search", f"the search could not go on: {failure}")
                answer = answer if answer.evidence else Answer("no verdict", reason=str(failure))
                if answer.evidence:
                    self._record(answer.evidence)
        if answer.status == "no verdict":
            leave_unchecked(self._session, WHOLE, "", answer.reason)
        elif not self._session.run.culprit_count:
            self._session.remark("whole", "the whole model, unmodified and optimized, agrees with its nodes")

    def _unmodified(self) -> Answer:
        stepper, model = self._stepper, self._model
        drawn: set[str] = set()
        for node in model.nodes:
            if stepper.steps[node].draws or drawn.intersection(node.inputs):
                drawn.update(node.outputs)
        resolved = [name for name in dict.fromkeys(model.outputs) if name not in drawn]
        group = Group(stepper, model.nodes, self._value, resolved, is_whole=True)
        return self._run(group, _as_given(model), stepper.feeds, model.outputs)

    def _probe(self, nodes: Sequence[Node]) -> Answer:
        inside = set(nodes)
        wanted = {*self._model.outputs, *boundary([node for node in self._model.nodes if node not in inside])}
        used = {name for node in nodes for name in node.inputs}
        outputs = [name for node in nodes for name in node.outputs if name in wanted or name not in used]
        group = Group(self._stepper, nodes, self._value, outputs)
        piece = group.piece()
        return self._run(group, piece.proto.SerializeToString(), piece.feeds, outputs)

    def _run(self, group: Group, model: bytes | str, feeds: Any, outputs: Sequence[str]) -> Answer:
        try:
            results = self._stepper.runtime.run(
                model, feeds, optimize=True, extra_seconds=self._extra_seconds
            )
            if len(results) != len(outputs):
                raise NoResult("error", f"it gave {count(len(results), 'output')} of {len(outputs)}")
        except NoResult as failure:
            return group.crashed(failure)
        return group.judged(dict(zip(outputs, results, strict=True)))

    def _narrow(self, whole: Answer) -> None:
        self._save_values()
        nodes = {node.name: node for node in self._steady}
        makers = {name: node.name for node in self._steady for name in node.outputs}
        graph = Graph({node.name: [makers.get(name, "") for name in node.inputs] for node in self._steady})

        def probe(names: Sequence[str]) -> Answer:
            answer = self._probe([nodes[name] for name in names])
            if answer.status == "crash" and answer != whole:  # the cut caused it, and not the user's model
                return Answer("no verdict", reason="the runtime cannot run this cut")
            return answer if len(names) <= _MOST_NODES_KEPT else dataclasses.replace(answer, evidence=None)

        found = search(
            graph, probe, max_runs=_MOST_RUNS, progress=Progress("narrowing the whole model's failure")
        )
        shown = []
        for failure in found.failures:
            call = failure.answer.evidence or self._probe([nodes[name] for name in failure.nodes]).evidence
            if call is not None and self._record(call):
                shown.append(failure)
        if shown:
            doubts = "; it fails only now and then" * any(failure.kind == "flaky" for failure in shown)
            doubts += "; a smaller set may fail too" * any(not failure.minimal for failure in shown)
            outcome = f"{count(found.runs, 'run')} narrowed it to {count(len(shown), 'subgraph')}{doubts}"
        elif self._record(whole.evidence):
            outcome = "no subgraph shows it"
        else:
            return
        self._session.remark("whole", f"each node is right alone, but the optimized model is not: {outcome}")

    def _record(self, call: Call) -> bool:
        """Gives the run its say. False if it finds nothing wrong, with no option to thank for that."""
        try:
            _, verdict = self._session.submit(call)
        except RunFailed:
            return True
        return not isinstance(verdict, Right) or verdict.known

    def _value(self, name: str) -> Any:
        if name in self._files:
            return pickle.loads(self._files[name].read_bytes())
        if name in self._stepper.feeds:
            return self._stepper.feeds[name]
        return self._model.constant(name) if name in self._model.constants else self._stepper.values[name]

    def _save_values(self) -> None:
        """Any value may be at the edge of a cut. They go to disk, so that memory follows the live ones."""
        if self._files:
            return
        stepper, live = self._stepper, Values(self._model, self._stepper.feeds)
        for node, unneeded in with_last_uses(self._model.nodes, ()):
            results = run_alone(stepper.runtime, self._model, node, live, stepper.static)
            for name, value in zip(node.outputs, results, strict=True):
                live[name], self._files[name] = value, self._folder / str(len(self._files))
                self._files[name].write_bytes(pickle.dumps(value, protocol=5))
            for name in unneeded:
                live.pop(name, None)
