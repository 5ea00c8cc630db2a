"""Goldens of reading and updating by index, with NumPy's rules for all but an index that is out of bounds."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from compmode.frontends.libraries._arrays.movement import gathered, plain
from compmode.judge.case import NoVerdict

Beyond = Literal["clamp", "skip", "undefined"]


def _axes_used(item: Any) -> int:
    if item is None or item is Ellipsis:
        return 0
    return item.ndim if isinstance(item, np.ndarray) and item.dtype == bool else 1


def _places(shape: torch.Size, index: Any, beyond: Beyond) -> Any:
    """Where each indexed element lies in the flattened array; negative if it is skipped."""
    items = [
        item if item is None or item is Ellipsis or isinstance(item, slice) else np.asarray(plain(item))
        for item in (index if isinstance(index, tuple) else (index,))
    ]
    sizes, axis, spare = list(shape), 0, len(shape) - sum(map(_axes_used, items))
    for place, item in enumerate(items):
        if isinstance(item, np.ndarray) and item.dtype != bool:
            size = shape[axis]
            wrapped = np.where(item < 0, item + size, item).astype(np.int64)
            outside = (wrapped < 0) | (wrapped >= size)
            if beyond == "undefined" and outside.any():
                raise NoVerdict("an index is out of bounds, so the result is not defined")
            items[place] = (
                wrapped.clip(0, size - 1) if beyond == "clamp" else np.where(outside, size, wrapped)
            )
            sizes[axis] += 1  # a place to stand for all that are skipped
        axis += spare if item is Ellipsis else _axes_used(item)
    # Axis by axis over broadcast views, so that the cost is that of the result and not of the array.
    found = np.broadcast_to(np.int64(0), sizes)[tuple(items)]
    for axis, size in enumerate(shape):
        offsets = np.append(np.arange(size) * math.prod(shape[axis + 1 :]), -math.prod(shape) - 1)
        along = offsets[: sizes[axis]].reshape(-1, *[1] * (len(shape) - axis - 1))
        found = found + np.broadcast_to(along, sizes)[tuple(items)]
    return np.asarray(found)


def read(x: Tensor, index: Any, beyond: Beyond, fill: Any = None) -> Tensor:
    places = _places(x.shape, index, beyond)
    if not (places < 0).any():
        return gathered(x, places)
    if fill is None and not x.is_floating_point():
        raise NoVerdict("an index is out of bounds, and its golden does not know the integer fill value")
    skipped = torch.from_numpy(np.array(places < 0))
    return torch.where(skipped, math.nan if fill is None else fill, gathered(x, places.clip(0)))


def updated(x: Tensor, index: Any, values: Any, how: str, beyond: Beyond) -> Tensor:
    """`how` is "set", "subtract", "divide", or a reduction of `scatter_reduce`."""
    places = _places(x.shape, index, beyond)
    values = values if isinstance(values, Tensor) else torch.stack(list(values))
    while values.dim() > places.ndim and values.shape[0] == 1:
        values = values[0]
    kept = torch.from_numpy(np.flatnonzero(places >= 0))
    targets = torch.from_numpy(places.reshape(-1).copy())[kept]
    flat, new = x.reshape(-1), values.expand(places.shape).reshape(-1)[kept]
    if how == "set":
        result = flat.index_put((targets,), new)
        repeats = len(np.unique(targets.numpy())) < len(targets)
        if repeats and not bool(((result[targets] == new) | new.isnan()).all()):
            raise NoVerdict("it sets one element to several values, and any of them may win")
    elif how in ("sum", "subtract"):
        result = flat.index_add(0, targets, new if how == "sum" else -new)
    elif how == "divide":
        result = flat / torch.ones_like(flat).scatter_reduce(0, targets, new, "prod")
    else:
        result = flat.scatter_reduce(0, targets, new, how)
    return result.reshape(x.shape)


def along_axis(x: Tensor, indices: Tensor, axis: int) -> tuple[Any, ...]:
    """The index that `take_along_axis` means."""
    grids = np.ix_(*map(np.arange, x.shape))
    return tuple(indices if place == axis % x.dim() else grid for place, grid in enumerate(grids))


def on_axis(x: Tensor, indices: Any, axis: int) -> tuple[Any, ...]:
    """The index that `take` means."""
    return (*[slice(None)] * (axis % x.dim()), indices)
