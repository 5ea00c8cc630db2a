"""Goldens of reductions, scans and sorts."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from compmode.frontends.libraries._arrays.traits import Golden, aliased, traits


def _axes(x: Tensor, axis: Any) -> list[int]:
    if axis is None:
        return list(range(x.dim()))
    return sorted(int(one) % max(x.dim(), 1) for one in (axis if isinstance(axis, list | tuple) else [axis]))


def _over(reduce: Golden, x: Tensor, axis: Any, keepdims: Any) -> Tensor:
    """To torch no axes means all of them, so a new one of length 1 stands in."""
    axes = _axes(x, axis) if x.dim() else []
    result: Tensor = reduce(x, axes, bool(keepdims)) if axes else reduce(x[None], [0], False)
    return result


def _masked(x: Tensor, where: Tensor | None, neutral: Any) -> Tensor:
    return x if where is None else torch.where(where, x, neutral)


def _product(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    for axis in reversed(axes):
        x = x.prod(axis, keepdims)
    return x


def _reduction(reduce: Golden, combine: Golden, neutral: Any = None) -> Golden:
    @traits("x", "initial", first_decides=True)
    def golden(
        x: Tensor,
        axis: Any = None,
        keepdims: bool = False,
        *,
        dtype: Any = None,
        where: Any = None,
        initial: Any = None,
    ) -> Tensor:
        result = _over(reduce, _masked(x, where, initial if neutral is None else neutral), axis, keepdims)
        return result if initial is None else combine(result, initial)

    return golden


@traits("x", inexact=True)
def _mean(
    x: Tensor, axis: Any = None, keepdims: bool = False, *, dtype: Any = None, where: Any = None
) -> Tensor:
    if where is None:
        return _over(torch.mean, x, axis, keepdims)
    count = _over(torch.sum, where.expand(x.shape), axis, keepdims)
    return _over(torch.sum, _masked(x, where, 0), axis, keepdims) / count


def _spread(finish: Golden) -> Golden:
    @traits("x", inexact=True)
    def golden(
        x: Tensor,
        axis: Any = None,
        keepdims: bool = False,
        ddof: int = 0,
        *,
        dtype: Any = None,
        correction: Any = None,
    ) -> Any:
        count = math.prod(x.shape[one] for one in _axes(x, axis)) - (
            ddof if correction is None else correction
        )
        squares = (x - _mean(x, axis, True)).abs().square()
        return finish(_over(torch.sum, squares, axis, keepdims) / max(count, 0))

    return golden


def _position(find: Golden) -> Golden:
    def golden(x: Tensor, axis: int | None = None, keepdims: Any = False) -> Tensor:
        found: Tensor = find(x.long() if x.dtype == torch.bool else x, axis, bool(keepdims))
        return found

    return golden


@traits("x", inexact=True)
def logsumexp(x: Tensor, axis: Any = None, keepdims: bool = False, *, where: Any = None) -> Tensor:
    return _over(torch.logsumexp, _masked(x, where, -math.inf), axis, keepdims)


def normalized(function: Golden, x: Tensor, axis: Any) -> Tensor:
    """Softmax or its logarithm, over any axes."""
    axes = _axes(x, axis)
    if len(axes) == 1:
        return torch.as_tensor(function(x, axes[0]))
    front = list(range(len(axes)))
    moved = x.movedim(axes, front)
    return (
        torch.as_tensor(function(moved.reshape(-1, *moved.shape[len(axes) :]), 0))
        .view(moved.shape)
        .movedim(front, axes)
    )


def _scan(scan: Golden, first: float | None, inexact: bool = False) -> Golden:
    @traits("x", inexact=inexact)
    def golden(
        x: Tensor,
        axis: int | None = None,
        *,
        reverse: bool = False,
        inclusive: bool = True,
        dtype: Any = None,
    ) -> Tensor:
        x, axis = (x.reshape(-1), 0) if axis is None else (x, axis)
        result: Tensor = scan(x.flip(axis) if reverse else x, axis)
        if not inclusive:
            if first is None:
                raise NotImplementedError("it has no golden for inclusive=False")
            start = torch.full_like(result.narrow(axis, 0, 1), first)
            result = torch.cat((start, result.narrow(axis, 0, result.shape[axis] - 1)), axis)
        return result.flip(axis) if reverse else result

    return golden


def _sorted(part: int) -> Golden:
    def golden(x: Tensor, axis: int | None = -1, *, descending: bool = False) -> Tensor:
        x, axis = (x.reshape(-1), 0) if axis is None else (x, axis)
        return x.sort(dim=axis, descending=descending, stable=True)[part]

    return golden


@traits("x", inexact=True)
def _norm(x: Tensor, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    if ord is None or ord == "fro":
        return _over(torch.sum, x.abs().square(), axis, keepdims).sqrt()
    norm: Tensor = torch.linalg.norm(x, ord, axis, keepdims)
    return norm


GOLDENS = aliased(
    {
        "sum": _reduction(torch.sum, torch.add, 0),
        "prod": _reduction(_product, torch.mul, 1),
        "max": _reduction(torch.amax, torch.maximum),
        "min": _reduction(torch.amin, torch.minimum),
        "all": _reduction(torch.all, torch.logical_and, True),
        "any": _reduction(torch.any, torch.logical_or, False),
        "count_nonzero": lambda x, axis=None, keepdims=False: _over(torch.sum, x != 0, axis, keepdims),
        "mean": _mean,
        "var": _spread(lambda variance: variance),
        "std": _spread(torch.sqrt),
        "argmax": _position(torch.argmax),
        "argmin": _position(torch.argmin),
        "logsumexp": logsumexp,
        "cumsum": _scan(torch.cumsum, 0),
        "cumprod": _scan(torch.cumprod, 1),
        "cummax": _scan(lambda x, axis: x.cummax(axis).values, None),
        "cummin": _scan(lambda x, axis: x.cummin(axis).values, None),
        "sort": _sorted(0),
        "argsort": _sorted(1),
        "norm": _norm,
    },
    "amax=max amin=min",
)
