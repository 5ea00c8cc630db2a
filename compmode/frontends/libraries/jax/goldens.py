"""The goldens of jax.numpy, jax.nn and JAX's arrays."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from compmode.frontends.libraries._arrays import indexing, movement, pointwise, products, reductions
from compmode.frontends.libraries._arrays.indexing import Beyond
from compmode.frontends.libraries._arrays.pointwise import ACTIVATIONS, unary
from compmode.frontends.libraries._arrays.traits import Golden, aliased, traits

_MODES: dict[str, Beyond] = {
    "clip": "clamp",
    "fill": "skip",
    "drop": "skip",
    "promise_in_bounds": "undefined",
}


def _get(x: Tensor, index: Any, *, mode: str = "clip", fill_value: Any = None) -> Tensor:
    return indexing.read(x, index, _MODES[mode], fill_value)


def _take(
    x: Tensor, indices: Any, axis: int | None = None, mode: str = "fill", fill_value: Any = None
) -> Tensor:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis)
    if mode in ("wrap", "clip"):
        indices = torch.as_tensor(indices)
        indices, mode = indices % x.shape[axis] if mode == "wrap" else indices.clamp(min=0), "clip"
    return _get(x, indexing.on_axis(x, indices, axis), mode=mode, fill_value=fill_value)


def _take_along_axis(
    x: Tensor, indices: Tensor, axis: int | None = -1, mode: str = "fill", fill_value: Any = None
) -> Tensor:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis)
    return _get(x, indexing.along_axis(x, indices, axis), mode=mode, fill_value=fill_value)


def _update(how: str) -> Golden:
    @traits("x", "values", first_decides=True)
    def golden(x: Tensor, index: Any, values: Tensor, *, mode: str = "drop") -> Tensor:
        return indexing.updated(x, index, values, how, _MODES[mode])

    return golden


def _normalized(function: Golden, hidden: float) -> Golden:
    @traits("x", inexact=True)
    def golden(x: Tensor, axis: Any = -1, where: Any = None) -> Tensor:
        if where is None:
            return reductions.normalized(function, x, axis)
        return torch.where(
            where, reductions.normalized(function, torch.where(where, x, -math.inf), axis), hidden
        )

    return golden


@traits("x", inexact=True)
def _standardize(x: Tensor, axis: Any = -1, epsilon: Any = 1e-5, algorithm: str = "fast") -> Any:
    mean = NUMPY["mean"](x, axis, True)
    if algorithm == "fast":
        variance = (NUMPY["mean"](x.square(), axis, True) - mean.square()).clamp(min=0)
    else:
        variance = NUMPY["var"](x, axis, True)
    return (x - mean) * (variance + epsilon).rsqrt()


@traits()
def _one_hot(x: Any, num_classes: int, *, dtype: Any = None, axis: int = -1) -> Tensor:
    return (torch.as_tensor(x)[..., None] == torch.arange(num_classes)).movedim(-1, axis).double()


@traits("query", "key", "value")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Any = None,
    mask: Any = None,
    scale: float | None = None,
    is_causal: bool = False,
    local_window_size: Any = None,
) -> Tensor:
    ahead = torch.arange(key.shape[-3]) - torch.arange(query.shape[-3])[:, None]
    masks = [*([] if mask is None else [mask]), *([ahead <= 0] if is_causal else [])]
    if local_window_size is not None:
        left, right = [local_window_size] * 2 if isinstance(local_window_size, int) else local_window_size
        masks.append((ahead >= -left) & (ahead <= right))
    q, k, v = (x.reshape(-1, *x.shape[-3:]).transpose(1, 2) for x in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    return products.attend(q, k, v, scale, bias, masks).transpose(1, 2).reshape(query.shape)


NUMPY: dict[str, Golden] = {
    **pointwise.GOLDENS,
    **reductions.GOLDENS,
    **movement.GOLDENS,
    **products.GOLDENS,
    "take": _take,
    "take_along_axis": _take_along_axis,
}

METHODS = {**NUMPY, **pointwise.operators(NUMPY), "flatten": NUMPY["ravel"], "__getitem__": _get}

AT = aliased(
    {
        "get": _get,
        "set": _update("set"),
        "add": _update("sum"),
        "subtract": _update("subtract"),
        "multiply": _update("prod"),
        "divide": _update("divide"),
        "max": _update("amax"),
        "min": _update("amin"),
    },
    "mul=multiply",
)

NN = aliased(
    {
        **ACTIVATIONS,
        "tanh": NUMPY["tanh"],
        "gelu": traits("x", inexact=True)(lambda x, approximate=True: pointwise.gelu(x, approximate)),
        "elu": traits("x", "alpha", inexact=True)(
            lambda x, alpha=1.0: torch.where(x > 0, x, alpha * x.expm1())
        ),
        "hard_sigmoid": unary(lambda x: (x + 3).clamp(0, 6) / 6, inexact=True),
        "glu": lambda x, axis=-1: x.chunk(2, axis)[0] * x.chunk(2, axis)[1].sigmoid(),
        "softmax": _normalized(torch.softmax, 0.0),
        "log_softmax": _normalized(torch.log_softmax, -math.inf),
        "logsumexp": reductions.logsumexp,
        "standardize": _standardize,
        "one_hot": _one_hot,
        "dot_product_attention": _attention,
    },
    "swish=silu soft_sign=softsign hard_swish=hardswish hard_silu=hardswish",
)

SPECIAL = aliased(
    {name: NUMPY[name] for name in ("erf", "erfc", "erfinv", "logsumexp", "sigmoid")}, "expit=sigmoid"
)
