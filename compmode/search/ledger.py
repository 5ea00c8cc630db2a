"""What a probe answers, every run of one search, and the failures that they have established."""

from __future__ import annotations

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from compmode.search.graph import Graph

_RERUNS = 2
_RERUNS_IN_DOUBT = 8
_QUIET_SECONDS = 10.0


@dataclass(frozen=True)
class Answer:
    """What came of one run. Two answers are equal if they are the same failure."""

    status: Literal["pass", "mismatch", "crash", "no verdict"]
    # Tells crashes apart, so it must not hold what varies with the subgraph, such as names or addresses.
    signature: str = ""
    reason: str = field(default="", compare=False)  # for the user
    evidence: Any = field(default=None, compare=False, repr=False)  # the front end's own, such as a Mismatch


Probe = Callable[[Sequence[str]], Answer]  # given node names in the graph's order, never none


@dataclass(frozen=True)
class Failure:
    kind: Literal["mismatch", "crash", "flaky"]
    nodes: tuple[str, ...]
    answer: Answer  # of a run of just these nodes that failed
    minimal: bool


@dataclass(frozen=True)
class Result:
    failures: list[Failure]  # in the order of their last nodes
    unchecked: dict[str, str]  # node -> why it has no verdict
    left_out: list[str]  # by the caller's `start`, `end` and `skip`
    runs: int

    def nodes_of(self, kind: str) -> list[list[str]]:
        return [list(failure.nodes) for failure in self.failures if failure.kind == kind]


PASS = Answer("pass")


class OutOfRuns(Exception):
    pass


class Ledger:
    def __init__(
        self,
        graph: Graph,
        probe: Probe,
        max_runs: int | None,
        progress: Callable[[int, int, int], None] | None,
    ) -> None:
        self.graph = graph
        self._probe = probe
        self._max_runs = max_runs
        self._progress = progress
        self.runs = 0
        self.answers: dict[frozenset[str], list[Answer]] = {}
        self.groups: dict[frozenset[str], bool] = {}  # each set that was narrowed to, and if it is minimal

    def ask(self, nodes: Iterable[str]) -> Answer:
        """The set's first answer; it is run only if it has none."""
        key = frozenset(nodes)
        if key and key not in self.answers:
            self._run(key)
        return self.answers[key][0] if key else PASS

    def _run(self, key: frozenset[str]) -> None:
        if self.runs == self._max_runs:
            raise OutOfRuns
        self.runs += 1
        if self._progress is not None:
            self._progress(self.runs, len(key), len(self.groups))
        answer = self._probe(self.graph.ordered(key))
        self.answers.setdefault(key, []).append(answer)

    def is_flaky(self, key: frozenset[str]) -> bool:
        return len(set(self.answers[key])) > 1

    def flaky_nodes(self) -> set[str]:
        return {node for group in self.groups if self.is_flaky(group) for node in group}

    def spent_nodes(self) -> set[str]:
        """Nodes to look no further with. Groups that overlap freely could be exponentially many."""
        counts = Counter(node for group in self.groups for node in group)
        return self.flaky_nodes() | {node for node, count in counts.items() if count > 1}

    def repeats(self, nodes: Iterable[str], reruns: int = _RERUNS) -> bool:
        """Whether the set gives its answer again. It is asked more often if there is cause for doubt."""
        key = frozenset(nodes)
        if self.ask(key).status == "no verdict":
            return True
        if self.was_within_a_pass(key) or self.flaky_nodes():
            reruns = _RERUNS_IN_DOUBT
        while len(self.answers[key]) <= reruns and not self.is_flaky(key):
            self._run(key)
        return not self.is_flaky(key)

    def was_within_a_pass(self, nodes: Iterable[str]) -> bool:
        return any(map(frozenset(nodes).issubset, self.passed()))

    def passed(self) -> list[frozenset[str]]:
        return [key for key, answers in self.answers.items() if set(answers) == {PASS}]

    def record(self, nodes: Iterable[str], minimal: bool) -> None:
        self.groups[frozenset(nodes)] = minimal

    def unexplained(self, statuses: Sequence[str]) -> frozenset[str] | None:
        """The smallest set that failed in one of these ways, and that no recorded group accounts for."""
        flaky, spent = self.flaky_nodes(), self.spent_nodes()
        known = {group: self.ask(group) for group in self.groups}
        # Cutting alone can crash a backend in a great many sets, so one example of each crash will do.
        crashes = {answer for answer in known.values() if answer.status == "crash"}
        left = (
            key
            for key, (answer, *_) in self.answers.items()
            if answer.status in statuses
            and answer not in crashes
            and not key & (spent if answer in known.values() else flaky)
            and not any(group <= key and (its == answer or group == key) for group, its in known.items())
        )
        return min(left, key=len, default=None)

    def result(self, chosen: Sequence[str], unvisited: str) -> Result:
        """`unvisited` is the reason for the nodes that the search did not get to."""
        failures, reasons = [], {}
        for group, minimal in self.groups.items():
            nodes, answer = tuple(self.graph.ordered(group)), self.ask(group)
            if self.is_flaky(group):
                failures.append(Failure("flaky", nodes, answer, minimal=False))
            elif answer.status == "mismatch" or answer.status == "crash":
                failures.append(Failure(answer.status, nodes, answer, minimal))
            else:
                reasons.update(dict.fromkeys(nodes, answer.reason or "it got no verdict"))
        failures.sort(key=lambda failure: [self.graph.place[node] for node in reversed(failure.nodes)])
        resolved = set().union(*self.passed(), *(failure.nodes for failure in failures))
        unchecked = {
            node: reasons.get(node, unvisited) for node in chosen if node in reasons or node not in resolved
        }
        left_out = self.graph.ordered(set(self.graph.nodes) - set(chosen))
        return Result(failures, unchecked, left_out, self.runs)


class Progress:
    """Tells the user, on stderr, that a long search is alive. A short search writes nothing."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._started = self._last_shown = time.monotonic()

    def __call__(self, run: int, size: int, found: int) -> None:
        """Before each run: its number, its count of nodes, and the count of failures so far."""
        now = time.monotonic()
        if now - self._last_shown >= _QUIET_SECONDS:
            self._last_shown = now
            print(
                f"compmode: {self._title}: run {run}, of {size} node{'s' * (size != 1)}; "
                f"{found} found in {now - self._started:.0f} s",
                file=sys.stderr,
                flush=True,
            )
