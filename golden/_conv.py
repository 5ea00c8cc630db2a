"""Convolutions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._arguments import Ints, one_of, per_axis, value_errors

Activation = str | Callable[[Tensor], Tensor] | None

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "relu6": F.relu6,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


@value_errors
def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    activation: Activation = None,
) -> Tensor:
    """Cross-correlate [N, C, L] with [O, C / groups, K]. `padding` may also be (left, right)."""
    return _activate(_convolve(1, input, weight, bias, stride, padding, dilation, groups), activation)


@value_errors
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    activation: Activation = None,
    layout: str | None = None,
    batch_size: int | None = None,
    input_height: int | None = None,
    input_width: int | None = None,
    return_output_dim: bool = False,
    return_weights_and_bias: bool = False,
) -> Any:
    """Cross-correlate images with [O, C / groups, KH, KW] weights, add the bias, then activate.

    `padding` is an int, (height, width), (top, bottom, left, right), "same" or "valid".

    `layout` is "NCHW" (the default) or "NHWC", for input and output alike. Giving `batch_size`,
    `input_height` and `input_width` selects TT-NN's form: the input is [N, H, W, C] or [1, 1, N*H*W, C],
    and the output is always flattened.

    Returns the output, or with the `return_` flags `(out, (H, W))`, `(out, (weight, bias))` or
    `(out, (H, W), (weight, bias))`. The weight and bias are the objects that were passed in.
    """
    one_of("layout", layout, (None, "NCHW", "NHWC"))
    flattened = (batch_size, input_height, input_width) != (None, None, None)
    if flattened:
        if layout == "NCHW":
            raise ValueError("batch_size, input_height and input_width describe NHWC input, not NCHW")
        input = _unflatten(input, batch_size, input_height, input_width)
    channels_last = flattened or layout == "NHWC"
    _check_ranks(2, input, weight)

    images = input.movedim(-1, -3) if channels_last else input
    out = _convolve(2, images, weight, bias, stride, padding, dilation, groups)
    height, width = out.shape[-2:]
    if channels_last:
        out = out.movedim(-3, -1).contiguous()
    if flattened:
        out = out.flatten(0, 2)[None, None]
    out = _activate(out, activation)

    extras: list[object] = []
    if return_output_dim:
        extras.append((height, width))
    if return_weights_and_bias:
        extras.append((weight, bias))
    return (out, *extras) if extras else out


@value_errors
def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """The transpose of conv1d, for [N, C, L] input and [C, O / groups, K] weights."""
    return F.conv_transpose1d(input, weight, _vector(bias), stride, padding, output_padding, groups, dilation)


@value_errors
def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """The transpose of conv2d, for [N, C, H, W] input and [C, O / groups, KH, KW] weights."""
    return F.conv_transpose2d(input, weight, _vector(bias), stride, padding, output_padding, groups, dilation)


def _convolve(
    axes: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    groups: int,
) -> Tensor:
    _check_ranks(axes, input, weight)
    channels = input.shape[-axes - 1]
    if channels != weight.shape[1] * groups:
        raise ValueError(
            f"input has {channels} channels, but weight {list(weight.shape)} with groups={groups} "
            f"takes {weight.shape[1] * groups}"
        )
    strides = per_axis("stride", stride, axes, 1)
    dilations = per_axis("dilation", dilation, axes, 1)
    spans = [d * (k - 1) + 1 for d, k in zip(dilations, weight.shape[2:], strict=True)]
    sides = _padding(padding, input.shape[-axes:], spans, strides)
    # torch's convolutions pad both sides alike, so only the surplus is padded here. F.pad starts at the
    # last axis.
    common = [min(pair) for pair in sides]
    surplus = [side - min(pair) for pair in reversed(sides) for side in pair]
    if any(surplus):
        input = F.pad(input, surplus)
    convolution = F.conv1d if axes == 1 else F.conv2d
    return convolution(input, weight, _vector(bias), strides, common, dilations, groups)


def _check_ranks(axes: int, input: Tensor, weight: Tensor) -> None:
    if input.dim() not in (axes + 1, axes + 2):
        raise ValueError(f"input must have {axes + 2} dims, or {axes + 1} unbatched, got {list(input.shape)}")
    if weight.dim() != axes + 2:
        raise ValueError(f"weight must have {axes + 2} dims, got {list(weight.shape)}")


def _padding(
    padding: Ints | str, sizes: Sequence[int], spans: Sequence[int], strides: Sequence[int]
) -> list[tuple[int, int]]:
    """The (before, after) padding of each spatial axis."""
    axes = len(sizes)
    if isinstance(padding, str):
        one_of("padding", padding, ("same", "valid"))
        if padding == "valid":
            return [(0, 0)] * axes
        # Just enough for ceil(size / stride) windows; an odd element goes at the end.
        totals = [
            max((size - 1) // stride * stride + span - size, 0)
            for size, span, stride in zip(sizes, spans, strides, strict=True)
        ]
        return [(total // 2, total - total // 2) for total in totals]
    if isinstance(padding, tuple | list) and len(padding) > axes:
        sides = per_axis("padding", padding, 2 * axes, 0)
        return list(zip(sides[::2], sides[1::2], strict=True))
    return [(side, side) for side in per_axis("padding", padding, axes, 0)]


def _vector(bias: Tensor | None) -> Tensor | None:
    if bias is None:
        return None
    if not isinstance(bias, Tensor):
        raise ValueError(f"bias must be a torch.Tensor or None, got {type(bias).__name__}")
    if any(size != 1 for size in bias.shape[:-1]):
        raise ValueError(f"bias must be [C] or [1, 1, 1, C], got {list(bias.shape)}")
    return bias.reshape(-1)


def _unflatten(input: Tensor, batch: int | None, height: int | None, width: int | None) -> Tensor:
    if batch is None or height is None or width is None:
        raise ValueError(
            f"batch_size, input_height and input_width go together, got {batch}, {height} and {width}"
        )
    if input.shape[:-1] not in ((batch, height, width), (1, 1, batch * height * width)):
        raise ValueError(
            f"batch_size, input_height and input_width call for input [{batch}, {height}, {width}, C] "
            f"or [1, 1, {batch * height * width}, C], got {list(input.shape)}"
        )
    return input.reshape(batch, height, width, input.shape[-1])


def _activate(out: Tensor, activation: Activation) -> Tensor:
    if activation is None:
        return out
    if callable(activation):
        return activation(out)
    one_of("activation", activation, _ACTIVATIONS)
    return _ACTIVATIONS[activation](out)
