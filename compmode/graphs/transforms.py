"""The state of `torch.func`. Dynamo inlines a transform as nodes that open a level, work, and close it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import fx
from torch._C import _autograd, _functorch
from torch._functorch import pyfunctorch
from torch.autograd import forward_ad

is_wrapped = _functorch.is_functorch_wrapped_tensor
suspended = pyfunctorch.temporarily_clear_interpreter_stack


def opens(node: fx.Node) -> int:
    """1 if the node opens a level, and -1 if it closes one."""
    name = getattr(node.target, "__name__", "")
    is_entry = name.endswith(("_increment_nesting", "enter_dual_level"))
    return is_entry - name.endswith(("_decrement_nesting", "exit_dual_level"))


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    while is_wrapped(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


@contextlib.contextmanager
def closed_on_error() -> Iterator[None]:
    """A graph that raises halfway leaves its levels open, and the caller's later ops would run in them."""
    layers = _functorch.get_dynamic_layer_stack_depth()
    had_hooks = _autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]
    try:
        yield
    except BaseException:
        if forward_ad._current_level < 0:  # a graph's level is not counted there, and levels do not nest
            with contextlib.suppress(RuntimeError):
                torch._C._exit_dual_level(0)
        _functorch.pop_dynamic_layer_stack_and_undo_to_depth(layers)
        if had_hooks:
            _autograd._saved_tensors_hooks_enable()
        raise
