"""PyTorch's walker, for ATen's arguments. `core.tree` is for users' own containers.

It takes several times as long as a small op, so the usual arguments are walked here.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

__all__ = ["tree_flatten", "tree_leaves", "tree_map", "tree_map_only", "tree_unflatten"]

_LEAVES = frozenset((torch.Tensor, torch.nn.Parameter, int, float, bool, str, type(None), torch.dtype))


def tree_leaves(nested: Any) -> list[Any]:
    kind = type(nested)
    if kind is not tuple and kind is not list and kind is not dict:
        return [nested] if kind in _LEAVES else _pytree.tree_leaves(nested)
    leaves = []
    for item in nested.values() if kind is dict else nested:
        leaves += [item] if type(item) in _LEAVES else tree_leaves(item)
    return leaves


def tree_map(change: Callable[[Any], Any], nested: Any) -> Any:
    kind = type(nested)
    if kind is tuple or kind is list:
        return kind(tree_map(change, item) for item in nested)
    return change(nested) if kind in _LEAVES else _pytree.tree_map(change, nested)
