"""Runs the golden that a TT-NN op carries, by TT-NN's conventions."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Mapping
from typing import Any

import torch
import ttnn

from compmode.adapters.libraries.ttnn import format_of
from compmode.checks.captured import Args, Kwargs
from compmode.core import tensors
from compmode.frontends.libraries.ttnn.invocation import Invocation
from compmode.frontends.libraries.ttnn.nests import (
    beside,
    on_torch_tensors,
    unwrapped,
)
from compmode.judge.case import NoVerdict

# While an op's own preprocessing runs: the golden's value for each device tensor, by its id.
_given: contextvars.ContextVar[Mapping[int, torch.Tensor]] = contextvars.ContextVar("given")


def given_for(tensor: Any) -> torch.Tensor | None:
    """What TT-NN's conversions to torch are to return just now, in place of the tensor's own values."""
    return _given.get({}).get(id(tensor))


def preprocess_of(op: Any) -> Any:
    preprocess = op.preprocess_golden_function_inputs
    return None if preprocess is ttnn.decorators.default_preprocess_golden_function_inputs else preprocess


def run(invocation: Invocation, on_device: tuple[Args, Kwargs], args: Args, kwargs: Kwargs) -> Any:
    """`on_device` has the same arguments, with TT-NN's tensors in place of the golden's."""
    op, name = invocation.op, invocation.short_name
    # These goldens mix in float32 freely, and TT-NN aborts the process if one of them packs a float64.
    args, kwargs = on_torch_tensors(_narrowed, (args, kwargs))
    if (preprocess := preprocess_of(op)) is not None:
        args, kwargs = _preprocessed(preprocess, on_device, (args, kwargs))
    if name in _MENDS:
        args, kwargs = _MENDS[name](list(args), dict(kwargs))
    kwargs = dict(kwargs)
    if name != "bitcast":
        args = [_unrounded(value) for value in args]
        kwargs = {key: value if "input" in key else _unrounded(value) for key, value in kwargs.items()}
    if getattr(op.golden_function, "_ttnn_mutates_global_inputs", False):
        kwargs["_ttnn_global_golden"] = True  # so that it writes what the op writes
    if name.endswith(("_bw", "_backward")):
        args, kwargs = on_torch_tensors(
            lambda x: x.clone().requires_grad_(tensors.is_inexact(x.dtype)), (args, kwargs)
        )
    with torch.enable_grad():
        result = op.golden_function(*args, **kwargs)
    if result is None and "_ttnn_global_golden" not in kwargs:
        raise NoVerdict("TT-NN's golden gives no result for this call")
    return on_torch_tensors(lambda x: x.detach() if x.requires_grad else x, result)


def _narrowed(tensor: torch.Tensor) -> torch.Tensor:
    return (
        tensors.widened(tensor, torch.float32)
        if tensor.dtype in (torch.float64, torch.complex128)
        else tensor
    )


def _unrounded(value: Any) -> Any:
    """A golden that rounds with TT-NN's packer would agree with any fault in that packer."""
    return ttnn.float32 if isinstance(value, ttnn.DataType) and format_of(value).bits else value


def _preprocessed(preprocess: Any, on_device: Any, for_golden: Any) -> tuple[Args, Kwargs]:
    """It sees the real tensors, with their dtypes and layouts, but they convert to the golden's values."""
    given: dict[int, torch.Tensor] = {}

    def swapped(leaf: Any, real: Any) -> Any:
        if not isinstance(real := unwrapped(real), ttnn.Tensor):
            return leaf
        given[id(real)] = leaf
        return real

    args, kwargs = beside(swapped, for_golden, on_device)
    token = _given.set(given)
    try:
        args, kwargs = preprocess(tuple(args), kwargs)
    finally:
        _given.reset(token)
    return args, kwargs


def _flat_affine(args: list[Any], kwargs: dict[str, Any]) -> tuple[Args, Kwargs]:
    """A row-major weight comes as [1, 1, width / 32, 32]."""
    flat = {name: kwargs[name].flatten() for name in ("weight", "bias") if kwargs.get(name) is not None}
    return args, kwargs | flat


def _flat_table(args: list[Any], kwargs: dict[str, Any]) -> tuple[Args, Kwargs]:
    """The op takes a table of [1, 1, words, width], and indices of [batch, 1, 1, length]."""
    indices, table, *rest = args
    return [
        indices.reshape(len(indices), -1) if indices.dim() > 2 else indices,
        table.flatten(0, -2),
        *rest,
    ], kwargs


_MENDS: dict[str, Callable[[list[Any], dict[str, Any]], tuple[Args, Kwargs]]] = {
    "layer_norm": _flat_affine,
    "embedding": _flat_table,
}
