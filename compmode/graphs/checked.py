"""`checked_backend`: each compiled graph is one op of the current run."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from compmode.compat import compiling
from compmode.frontends import guard
from compmode.graphs.backends import Backend
from compmode.graphs.checking import CheckedGraph


class CheckedBackend:
    compmode_checks_its_graphs = True  # the guard lets such a region run

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.__name__ = f"checked_{backend.name}"

    def __eq__(self, other: object) -> bool:
        """Dynamo compiles again for a backend that is not equal to the last."""
        return isinstance(other, CheckedBackend) and self.backend == other.backend

    def __hash__(self) -> int:
        return hash(self.__name__)

    def __call__(self, graph: fx.GraphModule, examples: Sequence[Any], **settings: Any) -> Callable[..., Any]:
        backend = Backend(self.backend.given, {**self.backend.settings, **settings})
        return CheckedGraph(graph, examples, backend).run


def checked_backend(
    backend: Any = "inductor", *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> CheckedBackend:
    """A backend for `torch.compile` that checks each graph of `backend`, forward and backward.

    In comparison mode a graph is one op of the run. Outside it, a mismatch raises `MismatchError`. Either
    way, a graph that fails is minimized. `mode` and `options` are those of `torch.compile`.
    """
    # The global hooks that it warns of are a run's own, and firing once more does them no harm.
    warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
    compiling.lift_limit_for(guard.checks_its_graphs)
    settings = {name: value for name, value in (("mode", mode), ("options", options)) if value}
    return CheckedBackend(Backend(Backend.of(backend).given, settings))
