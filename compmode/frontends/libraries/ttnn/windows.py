"""Goldens for TT-NN's convolutions and pools, with the ops' own parameters.

TT-NN has none for two of the convolutions, leaves conv2d's extra returns out, and its pools' goldens import
test code that is not in the wheel.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import ttnn
from torch import Tensor

from compmode import shipped_goldens
from compmode.frontends.goldens import Golden
from compmode.judge.case import NoVerdict

golden = shipped_goldens.load()

_PREPARED_UNSEEN = (
    "its {} prepared where compmode did not see it: prepare in a run, or after compmode.instrument(ttnn)"
)


def _images(flat: Tensor, batch: int, height: int, width: int, channels: int) -> Tensor:
    """NCHW, from NHWC or [1, 1, N*H*W, C] whose channels may be padded."""
    return flat.reshape(batch, height, width, -1)[..., :channels].permute(0, 3, 1, 2)


def _flat(images: Tensor) -> Tensor:
    return images.permute(0, 2, 3, 1).reshape(1, 1, -1, images.shape[1])


def _sides(padding: Sequence[int]) -> tuple[int, int, int, int]:
    """In F.pad's order, from (height, width) or (top, bottom, left, right)."""
    top, bottom, left, right = (
        padding if len(padding) == 4 else (padding[0], padding[0], padding[1], padding[1])
    )
    return left, right, top, bottom


def _require_logical(weight: Tensor, shape: Sequence[int], bias: Tensor | None, channels: int) -> None:
    if list(weight.shape) != list(shape):
        raise NoVerdict(_PREPARED_UNSEEN.format("weights were"))
    if bias is not None and bias.numel() != channels:
        raise NoVerdict(_PREPARED_UNSEEN.format("bias was"))


def _returned(images: Tensor, conv_config: Any, size: Any, with_size: bool, with_weights: bool) -> Any:
    activation = ttnn.operations.activations.get_golden_function_for_activation(
        getattr(conv_config, "activation", None)
    )
    output = _flat(images if activation is None else activation(images))
    extras = [size] * with_size + [None] * with_weights  # prepared weights are checked by their next use
    return (output, *extras) if extras else output


def conv2d(
    *,
    input_tensor: Tensor,
    weight_tensor: Tensor,
    in_channels: int,
    out_channels: int,
    batch_size: int,
    input_height: int,
    input_width: int,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
    bias_tensor: Tensor | None = None,
    conv_config: Any = None,
    return_output_dim: bool = False,
    return_weights_and_bias: bool = False,
) -> Any:
    _require_logical(
        weight_tensor, (out_channels, in_channels // groups, *kernel_size), bias_tensor, out_channels
    )
    images = _images(input_tensor, batch_size, input_height, input_width, in_channels)
    if conv_config is not None and conv_config.padding_mode == ttnn.PaddingMode.Replicate:
        images, padding = F.pad(images, _sides(padding), "replicate"), (0, 0)
    images = golden.conv2d(images, weight_tensor, bias_tensor, stride, tuple(padding), dilation, groups)
    return _returned(images, conv_config, tuple(images.shape[2:]), return_output_dim, return_weights_and_bias)


def conv1d(
    *,
    input_tensor: Tensor,
    weight_tensor: Tensor,
    in_channels: int,
    out_channels: int,
    batch_size: int,
    input_length: int,
    kernel_size: int,
    stride: int = 1,
    padding: int | Sequence[int] = 0,
    dilation: int = 1,
    groups: int = 1,
    bias_tensor: Tensor | None = None,
    conv_config: Any = None,
    return_output_dim: bool = False,
    return_weights_and_bias: bool = False,
) -> Any:
    output, (_, length) = conv2d(
        input_tensor=input_tensor,
        weight_tensor=weight_tensor.flatten(2).unsqueeze(2),
        in_channels=in_channels,
        out_channels=out_channels,
        batch_size=batch_size,
        input_height=1,
        input_width=input_length,
        kernel_size=(1, kernel_size),
        stride=(1, stride),
        padding=(0, padding) if isinstance(padding, int) else (0, 0, *padding),
        dilation=(1, dilation),
        groups=groups,
        bias_tensor=bias_tensor,
        conv_config=conv_config,
        return_output_dim=True,
    )
    extras = [length] * return_output_dim + [None] * return_weights_and_bias
    return (output, *extras) if extras else output


def conv_transpose2d(
    *,
    input_tensor: Tensor,
    weight_tensor: Tensor,
    in_channels: int,
    out_channels: int,
    batch_size: int,
    input_height: int,
    input_width: int,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
    output_padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
    bias_tensor: Tensor | None = None,
    conv_config: Any = None,
    mirror_kernel: bool = True,
    return_output_dim: bool = False,
    return_weights_and_bias: bool = False,
) -> Any:
    """Without `mirror_kernel` the caller has flipped the weights already."""
    _require_logical(
        weight_tensor, (in_channels, out_channels // groups, *kernel_size), bias_tensor, out_channels
    )
    images = _images(input_tensor, batch_size, input_height, input_width, in_channels)
    weight = weight_tensor if mirror_kernel else weight_tensor.flip(2, 3)
    left, right, top, bottom = _sides(padding)
    images = golden.conv_transpose2d(images, weight, None, stride, 0, 0, groups, dilation)
    images = F.pad(images, (-left, output_padding[1] - right, -top, output_padding[0] - bottom))
    if bias_tensor is not None:
        images = images + bias_tensor.reshape(-1, 1, 1)
    return _returned(images, conv_config, tuple(images.shape[2:]), return_output_dim, return_weights_and_bias)


def _even(padding: Sequence[int]) -> tuple[int, int]:
    left, right, top, bottom = _sides(padding)
    if (left, top) != (right, bottom):
        raise NoVerdict("there is no golden for an average over uneven padding")
    return top, left


def max_pool2d(
    input_tensor: Tensor,
    batch_size: int,
    input_h: int,
    input_w: int,
    channels: int,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool = False,
    *,
    return_indices: bool = False,
) -> Tensor:
    if return_indices:
        raise NoVerdict("there is no golden for its indices")
    images = _images(input_tensor, batch_size, input_h, input_w, channels)
    left, right, top, bottom = _sides(padding)
    across, down = min(left, right), min(top, bottom)
    images = F.pad(images, (left - across, right - across, top - down, bottom - down), value=-torch.inf)
    return _flat(
        golden.max_pool2d(images, kernel_size, stride, (down, across), dilation, ceil_mode=ceil_mode)
    )


def avg_pool2d(
    input_tensor: Tensor,
    batch_size: int,
    input_h: int,
    input_w: int,
    channels: int,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    images = _images(input_tensor, batch_size, input_h, input_w, channels)
    options = (_even(padding), ceil_mode, count_include_pad, divisor_override)
    return _flat(golden.avg_pool2d(images, kernel_size, stride, *options))


GOLDENS: dict[str, Golden] = {
    f"ttnn.{function.__name__}": function
    for function in (conv1d, conv2d, conv_transpose2d, max_pool2d, avg_pool2d)
}
