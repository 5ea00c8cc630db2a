"""The nodes of an autograd graph: which they are, which of them will run, and what runs inside one."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from compmode.compat import private

Node = Any
Edge = tuple[Node, int]

current_node: Callable[[], Node] = private("torch._C._current_autograd_node")
current_pass: Callable[[], int] = private("torch._C._current_graph_task_id")
_will_execute = private("torch._C._will_engine_execute_node")

_PYTHON = torch.autograd.function.BackwardCFunction
# These are Functions, but compute no gradient themselves.
_PLUMBING = ("torch.utils.checkpoint", "torch.nn.modules._functions")
_RESHAPES = frozenset(
    ("ViewBackward0", "UnsafeViewBackward0", "UnsqueezeBackward0", *(f"SqueezeBackward{n}" for n in range(3)))
)


def number(node: Node) -> int:
    """Each thread numbers the nodes that it makes, in order. A leaf's is the largest that there is."""
    return int(node._sequence_nr())


def leaf_of(node: Node) -> torch.Tensor | None:
    """The tensor whose `grad` this node accumulates."""
    return node.variable if type(node).__name__ == "AccumulateGrad" else None


def is_custom(node: Node) -> bool:
    if isinstance(node, _PYTHON):
        return node._forward_cls.__module__ not in _PLUMBING  # type: ignore[attr-defined]
    return "CppNode" in node.name()


def is_checkpoint(node: Node) -> bool:
    """A reentrant one, whose steps are in no graph until its backward runs them again."""
    return isinstance(node, _PYTHON) and node._forward_cls.__module__ == _PLUMBING[0]  # type: ignore[attr-defined]


def is_reshape(node: Node) -> bool:
    return type(node).__name__ in _RESHAPES


def is_cast(node: Node) -> bool:
    return type(node).__name__ == "ToCopyBackward0"


def is_wanted(node: Node) -> bool:
    """Whether the running backward pass needs the gradient that goes to this node."""
    try:
        return bool(_will_execute(node))
    except RuntimeError:  # it refuses just the leaves that `torch.autograd.grad` was asked for
        return True


def when_pass_ends(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def run_through(node: Node, around: Callable[[Callable[[], Any]], Any]) -> None:
    """Has `around` call this node's backward, if that is Python. A pair of hooks would miss an exception."""
    if not isinstance(node, _PYTHON):
        return
    reference = weakref.ref(node)

    def method(name: str) -> Callable[..., Any]:
        return lambda *args: around(lambda: getattr(_PYTHON, name)(reference(), *args))

    vars(node).update({name: method(name) for name in ("apply", "apply_boxed") if hasattr(_PYTHON, name)})
