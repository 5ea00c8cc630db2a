"""The goldens of jax.lax."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from compmode.frontends.libraries._arrays import products
from compmode.frontends.libraries._arrays.pointwise import binary
from compmode.frontends.libraries._arrays.traits import Golden, traits
from compmode.frontends.libraries.jax.goldens import NUMPY

_SAME_AS_NUMPY = """
    abs add exp exp2 expm1 log log1p sqrt rsqrt sin cos tan sinh cosh tanh asin acos atan atan2 asinh acosh
    atanh erf erfc reciprocal square sign floor ceil pow real imag conj bitwise_and bitwise_or bitwise_xor
    bitwise_not stop_gradient transpose broadcast_to sub=subtract mul=multiply rem=fmod neg=negative
    max=maximum min=minimum logistic=sigmoid erf_inv=erfinv eq=equal ne=not_equal lt=less le=less_equal
    gt=greater ge=greater_equal is_finite=isfinite select=where convert_element_type=astype concatenate
    rev=flip
"""


@traits("x", "y")
def _dot_general(x: Tensor, y: Tensor, dimension_numbers: Any = None, *, dtype: Any = None) -> Tensor:
    summed, batch = dimension_numbers or (([x.dim() - 1], [0]), ([], []))
    left, right = list(range(x.dim())), list(range(x.dim(), x.dim() + y.dim()))
    for ours, theirs in zip((*summed[0], *batch[0]), (*summed[1], *batch[1]), strict=True):
        right[theirs] = ours
    free = [axis for axis in (*left, *right) if (axis in left) != (axis in right)]
    return torch.einsum(x, left, y, right, [*batch[0], *free])


def _pads(padding: Any, sizes: Sequence[int], spans: Sequence[int], strides: Sequence[int]) -> Any:
    if not isinstance(padding, str):
        return padding
    totals = [
        0 if padding.upper() == "VALID" else max((math.ceil(size / stride) - 1) * stride + span - size, 0)
        for size, span, stride in zip(sizes, spans, strides, strict=True)
    ]
    pairs = [(total // 2, total - total // 2) for total in totals]
    return [pair[::-1] for pair in pairs] if padding.upper() == "SAME_LOWER" else pairs


def _layouts(dimension_numbers: Any, rank: int) -> Any:
    """For the input, the weight and the output: where torch's axes stand in it."""
    if dimension_numbers is None:
        return [list(range(rank))] * 3
    if not isinstance(dimension_numbers[0], str):
        return dimension_numbers
    spatial = [letter for letter in dimension_numbers[1] if letter not in "OI"]
    return [
        [spec.index(letter) for letter in (*first, *spatial)]
        for spec, first in zip(dimension_numbers, ("NC", "OI", "NC"), strict=True)
    ]


@traits("x", "weight")
def _convolution(
    x: Tensor,
    weight: Tensor,
    window_strides: Sequence[int],
    padding: Any,
    lhs_dilation: Any = None,
    rhs_dilation: Any = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    dtype: Any = None,
) -> Tensor:
    of_input, of_weight, of_output = _layouts(dimension_numbers, x.dim())
    x, weight, ones = x.permute(of_input), weight.permute(of_weight), [1] * (x.dim() - 2)
    spans = [(size - 1) * gap + 1 for size, gap in zip(weight.shape[2:], rhs_dilation or ones, strict=True)]
    pads = _pads(padding, x.shape[2:], spans, window_strides)
    result = products.convolve(
        x, weight, window_strides, pads, lhs_dilation or ones, rhs_dilation or ones, feature_group_count
    )
    return result.movedim(list(range(x.dim())), list(of_output))


@traits("x", "init_value", first_decides=True)
def _reduce_window(
    x: Tensor,
    init_value: Tensor,
    computation: Any,
    window_dimensions: Sequence[int],
    window_strides: Any = None,
    padding: Any = "VALID",
) -> Tensor:
    known: dict[str, tuple[Golden, float]] = {
        "add": (torch.sum, 0),
        "max": (torch.amax, -math.inf),
        "min": (torch.amin, math.inf),
    }
    reduce, neutral = known.get(computation.__name__, (torch.sum, math.nan))
    if not computation.__module__.startswith("jax.") or float(init_value) != neutral:
        raise NotImplementedError(
            "it has a golden only for lax.add, max and min, each from its neutral value"
        )
    strides = window_strides or [1] * x.dim()
    pads = _pads(padding, x.shape, window_dimensions, strides)
    windows = F.pad(x, [side for pair in reversed(pads) for side in pair], value=neutral)
    for axis, (size, stride) in enumerate(zip(window_dimensions, strides, strict=True)):
        windows = windows.unfold(axis, size, stride)
    result: Tensor = reduce(windows, list(range(x.dim(), windows.dim())))
    return result


def _window(x: Tensor, starts: Any, sizes: Sequence[int]) -> tuple[slice, ...]:
    """A start counts from the end if it is negative, and is then moved so that the window fits."""
    firsts = [int(start) + full * (int(start) < 0) for start, full in zip(starts, x.shape, strict=True)]
    fitted = [
        max(0, min(first, full - size)) for first, full, size in zip(firsts, x.shape, sizes, strict=True)
    ]
    return tuple(slice(first, first + size) for first, size in zip(fitted, sizes, strict=True))


def _only_on(x: Tensor, axis: int, value: Any, others: Sequence[int]) -> list[Any]:
    return [value if place == axis % x.dim() else other for place, other in enumerate(others)]


def _dynamic_slice(x: Tensor, starts: Any, sizes: Sequence[int]) -> Tensor:
    return x[_window(x, starts, sizes)]


@traits("x", "update")
def _dynamic_update_slice(x: Tensor, update: Tensor, starts: Any) -> Tensor:
    result = x.clone()
    result[_window(x, starts, update.shape)] = update
    return result


def _slice_in_dim(x: Tensor, start: Any, limit: Any, stride: int = 1, axis: int = 0) -> Tensor:
    return x[(*[slice(None)] * (axis % x.dim()), slice(start, limit, stride))]


def _top_k(x: Tensor, k: int, axis: int = -1) -> list[Tensor]:
    return [part.narrow(axis, 0, k) for part in x.sort(dim=axis, descending=True, stable=True)]


def _broadcast_in_dim(x: Tensor, shape: Sequence[int], axes: Sequence[int]) -> Tensor:
    sizes = dict(zip(axes, x.shape, strict=True))
    ordered = x.permute(sorted(range(x.dim()), key=lambda axis: axes[axis]))
    return ordered.reshape([sizes.get(axis, 1) for axis in range(len(shape))]).expand(shape)


def _scan(name: str) -> Golden:
    return lambda x, axis=0, reverse=False: NUMPY[name](x, axis, reverse=reverse)


LAX: dict[str, Golden] = {
    **{entry.partition("=")[0]: NUMPY[entry.rpartition("=")[2]] for entry in _SAME_AS_NUMPY.split()},
    **{name: _scan(name) for name in ("cumsum", "cumprod", "cummax", "cummin")},
    "div": binary(lambda x, y: x / y if x.dtype != torch.int64 else torch.div(x, y, rounding_mode="trunc")),
    "integer_pow": lambda x, y: x**y,
    "clamp": traits("low", "x", "high")(lambda low, x, high: NUMPY["clip"](x, low, high)),
    "reshape": lambda x, new_sizes: x.reshape(new_sizes),
    "broadcast_in_dim": _broadcast_in_dim,
    "dot": _dot_general,
    "dot_general": _dot_general,
    "conv_general_dilated": _convolution,
    "conv": _convolution,
    "reduce_window": _reduce_window,
    "top_k": _top_k,
    "slice_in_dim": _slice_in_dim,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "dynamic_slice_in_dim": lambda x, start, size, axis=0: _dynamic_slice(
        x, _only_on(x, axis, start, [0] * x.dim()), _only_on(x, axis, size, x.shape)
    ),
    "dynamic_update_slice_in_dim": traits("x", "update")(
        lambda x, update, start, axis: _dynamic_update_slice(
            x, update, _only_on(x, axis, start, [0] * x.dim())
        )
    ),
}
