"""The goldens of MLX's NumPy-like functions, and of its arrays."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from compmode.frontends.libraries._arrays import indexing, movement, pointwise, products, reductions
from compmode.frontends.libraries._arrays.traits import Golden, traits


def _get(x: Tensor, index: Any) -> Tensor:
    return indexing.read(x, index, "undefined")


def _flat_if_none(x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    return (x.reshape(-1), 0) if axis is None else (x, axis)


def _take(x: Tensor, indices: Any, axis: int | None = None) -> Tensor:
    x, axis = _flat_if_none(x, axis)
    return _get(x, indexing.on_axis(x, indices, axis))


def _take_along_axis(x: Tensor, indices: Tensor, axis: int | None = -1) -> Tensor:
    x, axis = _flat_if_none(x, axis)
    return _get(x, indexing.along_axis(x, indices, axis))


@traits("x", "values", first_decides=True)
def _put_along_axis(x: Tensor, indices: Tensor, values: Tensor, axis: int | None = None) -> Tensor:
    flat, axis = _flat_if_none(x, axis)
    index = indexing.along_axis(flat, indices, axis)
    return indexing.updated(flat, index, values, "set", "undefined").reshape(x.shape)


def _update(how: str) -> Golden:
    @traits("x", "values", first_decides=True)
    def golden(x: Tensor, index: Any, values: Tensor) -> Tensor:
        return indexing.updated(x, index, values, how, "undefined")

    return golden


@traits("x", inexact=True)
def softmax(x: Tensor, axis: Any = None) -> Tensor:
    return reductions.normalized(torch.softmax, x, axis)


def _as_ordered(ascending: Tensor, chosen: Tensor | None, axis: int) -> Tensor:
    """The right values, each where the device put the value of that rank."""
    if chosen is None or chosen.shape != ascending.shape:
        return ascending
    return ascending.gather(axis, chosen.to(ascending.dtype).argsort(dim=axis).argsort(dim=axis))


def _is_partitioned(x: Tensor, kth: int, axis: int) -> bool:
    kth %= x.shape[axis]
    before, pivot, after = x.nan_to_num(float("inf")).tensor_split((kth, kth + 1), axis)
    return bool((before <= pivot).all() & (after >= pivot).all())


@traits("x", unordered=True)
def _topk(x: Tensor, k: int, axis: int | None = -1, chosen: Tensor | None = None) -> Tensor:
    x, axis = _flat_if_none(x, axis)
    return _as_ordered(x.sort(dim=axis).values.narrow(axis, x.shape[axis] - k, k), chosen, axis)


@traits("x", unordered=True)
def _partition(x: Tensor, kth: int, axis: int | None = -1, chosen: Tensor | None = None) -> Tensor:
    x, axis = _flat_if_none(x, axis)
    ascending = x.sort(dim=axis).values
    ordered = _as_ordered(ascending, chosen, axis)
    return ordered if _is_partitioned(ordered, kth, axis) else ascending


@traits("x", unordered=True)
def _argpartition(x: Tensor, kth: int, axis: int | None = -1, chosen: Tensor | None = None) -> Tensor:
    x, axis = _flat_if_none(x, axis)
    order = x.argsort(dim=axis, stable=True)
    if chosen is None or not torch.equal(chosen.long().sort(dim=axis).values, order.sort(dim=axis).values):
        return order
    return chosen.long() if _is_partitioned(x.gather(axis, chosen.long()), kth, axis) else order


def _as_strided(x: Tensor, shape: Any = None, strides: Any = None, offset: int = 0) -> Tensor:
    shape = x.shape if shape is None else shape
    strides = torch.empty(shape, device="meta").stride() if strides is None else strides
    return x.reshape(-1).clone().as_strided(shape, strides, offset)


@traits("c", "a", "b")
def _addmm(c: Tensor, a: Tensor, b: Tensor, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    return (a @ b if alpha == 1 else alpha * (a @ b)) + (c if beta == 1 else beta * c)


CORE: dict[str, Golden] = {
    **pointwise.GOLDENS,
    **reductions.GOLDENS,
    **movement.GOLDENS,
    **products.GOLDENS,
    "flatten": lambda x, start_axis=0, end_axis=-1: x.flatten(start_axis, end_axis),
    "unflatten": lambda x, axis, shape: x.unflatten(axis, shape),
    "contiguous": lambda x: x,
    "as_strided": _as_strided,
    "take": _take,
    "take_along_axis": _take_along_axis,
    "put_along_axis": _put_along_axis,
    "softmax": softmax,
    "topk": _topk,
    "partition": _partition,
    "argpartition": _argpartition,
    "addmm": _addmm,
}

METHODS = {**CORE, **pointwise.operators(CORE), "__getitem__": _get, "__setitem__": _update("set")}

AT = {
    "add": _update("sum"),
    "subtract": _update("subtract"),
    "multiply": _update("prod"),
    "divide": _update("divide"),
    "maximum": _update("amax"),
    "minimum": _update("amin"),
}
