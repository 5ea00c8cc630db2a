"""Pooling over the last two axes of [N, C, H, W]."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._arguments import Ints, value_errors


@value_errors
def max_pool2d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window; with `return_indices`, also where it first stands in the H*W plane."""
    stride = kernel_size if stride is None else stride
    out, indices = torch.ops.aten.max_pool2d_with_indices(
        input, kernel_size, stride, padding, dilation, ceil_mode
    )
    return (out, indices) if return_indices else out


@value_errors
def avg_pool2d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window. What `ceil_mode` lets hang past the padding is never counted."""
    return F.avg_pool2d(input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)


@value_errors
def adaptive_avg_pool2d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """Means over windows sized to give `output_size`, where None keeps an axis as it is."""
    return F.adaptive_avg_pool2d(input, output_size)  # type: ignore[arg-type]  # torch's stub omits None
