"""Walks an op's arguments and results. TT-NN nests them simply, so this spares the cost of `tree`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import ttnn

from compmode.adapters.libraries.ttnn import PerDevice


def leaves_in(nested: Any) -> list[Any]:
    if isinstance(nested, dict):
        nested = list(nested.values())
    if not isinstance(nested, list | tuple):
        return [nested]
    found = []
    for item in nested:
        if isinstance(item, (list, tuple, dict)):
            found += leaves_in(item)
        else:
            found.append(item)
    return found


def mapped(change: Callable[[Any], Any], nested: Any) -> Any:
    """Changes the leaves in the order of `leaves_in`."""
    if not isinstance(nested, (list, tuple, dict)):
        return change(nested)
    if isinstance(nested, dict):
        return {key: mapped(change, item) for key, item in nested.items()}
    items = [mapped(change, item) for item in nested]
    if isinstance(nested, list):
        return items
    return type(nested)(*items) if hasattr(nested, "_make") else tuple(items)


def on_torch_tensors(change: Callable[[torch.Tensor], Any], nested: Any) -> Any:
    return mapped(lambda leaf: change(leaf) if isinstance(leaf, torch.Tensor) else leaf, nested)


def beside(change: Callable[[Any, Any], Any], nested: Any, twin: Any) -> Any:
    """Changes each leaf given the leaf in the same place of `twin`, which is nested alike."""
    others = iter(leaves_in(twin))
    return mapped(lambda leaf: change(leaf, next(others)), nested)


def unwrapped(leaf: Any) -> Any:
    return leaf.tensor if isinstance(leaf, PerDevice) else leaf


def ttnn_tensors_in(nested: Any) -> list[Any]:
    return [leaf for leaf in map(unwrapped, leaves_in(nested)) if isinstance(leaf, ttnn.Tensor)]
