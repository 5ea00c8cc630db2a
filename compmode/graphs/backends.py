"""Calls a `torch.compile` backend on a graph."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from compmode.compat import compiling
from compmode.compat.pytree import tree_map_only
from compmode.config.options import Options
from compmode.errors import ConfigError, unknown


@dataclass(frozen=True)
class Backend:
    given: Any  # a registered name, or a function of a graph and its example inputs
    settings: Mapping[str, Any] = field(default_factory=dict)  # torch.compile's `mode` and `options`

    def __post_init__(self) -> None:
        if isinstance(self.given, str):
            names = torch.compiler.list_backends(exclude_tags=())
            if self.given not in names:
                raise unknown("backend", self.given, names)
        elif not callable(self.given):
            raise ConfigError(f"a backend is a name or a function, got {self.given!r}")

    @staticmethod
    def of(given: Any) -> Backend:
        """A `checked_backend` stands for the one that it checks."""
        return given.backend if hasattr(given, "compmode_checks_its_graphs") else Backend(given)

    @property
    def name(self) -> str:
        given = self.given
        return given if isinstance(given, str) else getattr(given, "__name__", type(given).__name__)

    def compile(self, graph: fx.GraphModule, examples: Sequence[Any]) -> Any:
        return compiling.compile_graph(self.given, self.settings, graph, examples)

    def compile_alone(self, graph: fx.GraphModule, examples: Sequence[Any]) -> Any:
        """For a graph that did not come straight from Dynamo. Each `example_value` in it is a real tensor."""
        inputs = iter(examples)
        with compiling.as_if_tracing() as faked:
            for node in graph.graph.nodes:
                if node.op == "placeholder":
                    node.meta["example_value"] = faked(next(inputs))
                elif "example_value" in node.meta:
                    node.meta["example_value"] = tree_map_only(
                        torch.Tensor, faked, node.meta["example_value"]
                    )
            return self.compile(graph, examples)


class Ambient:
    """The grad mode and autocast that a graph runs under."""

    def __init__(self, tensors: Sequence[Any] = ()) -> None:
        self.grad = torch.is_grad_enabled()
        devices = {"cpu", *(x.device.type for x in tensors if isinstance(x, torch.Tensor))}
        self.autocast = {
            device: torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
            for device in sorted(devices)
            if torch.amp.is_autocast_available(device)
        }

    def again(self) -> contextlib.ExitStack:
        """Leaving it also undoes what a graph did to either."""
        entered = contextlib.ExitStack()
        entered.enter_context(torch.set_grad_enabled(self.grad))
        for device, dtype in self.autocast.items():
            entered.enter_context(
                torch.autocast(device, dtype, enabled=dtype is not None, cache_enabled=False)
            )
        return entered


@dataclass(frozen=True)
class Setup:
    """All that a probe needs besides the graph."""

    backend: Backend
    ambient: Ambient
    options: Options
    with_backward: bool
    checker: Any = None
