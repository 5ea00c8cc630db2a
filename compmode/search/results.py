"""What a probe answers, and what a search finds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal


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
