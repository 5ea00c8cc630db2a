"""`minimize`: the nodes of a graph that a backend gets wrong."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import fx

from compmode import search
from compmode.compat.generators import RngSnapshot
from compmode.errors import ConfigError, unknown
from compmode.graphs import capturing
from compmode.graphs.backends import Ambient, Backend
from compmode.graphs.findings import Minimized, narrow, node_names
from compmode.graphs.probing import Setup
from compmode.verification import comparing
from compmode.verification.config import VerifyConfig, validated_checker
from compmode.verification.recording import apart_from_any_run
from compmode.verification.verifying import as_inputs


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
