"""Convolution in any number of dimensions, as a tiled matrix product over image patches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from compmode.sim.formats import as_operand
from compmode.sim.kernels import tiles

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    method: Callable[..., Tensor] | None = None,
    **geometry: Any,
) -> Any:
    """`method` stands in for `direct`."""
    if not tiles.covered(input, weight, bias):
        return NotImplemented
    # An empty batch makes the CPU check the arguments, and computes nothing.
    torch.convolution(input[:0], weight, bias, **geometry)
    rank = weight.dim() - 2
    stride, padding, dilation, extra = (
        list(geometry[name]) * (rank // len(geometry[name]))
        for name in ("stride", "padding", "dilation", "output_padding")
    )
    x, w, groups = as_operand(input), as_operand(weight), geometry["groups"]
    pads = [(pad, pad) for pad in padding]
    if geometry["transposed"]:
        # The same as a direct convolution of the spread-out input with the flipped kernel.
        x, stride = _spread(x, stride), [1] * rank
        w = w.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(2, 2 + rank)))
        reach = [d * (k - 1) - pad for d, k, pad in zip(dilation, w.shape[2:], padding, strict=True)]
        pads = [(r, r + e) for r, e in zip(reach, extra, strict=True)]
    x = F.pad(x, [side for pair in reversed(pads) for side in pair])
    total = (method or direct)(x, w, stride, dilation, groups)
    if bias is not None:
        total += bias.reshape(-1, *[1] * rank)
    return total.to(input.dtype).contiguous(memory_format=_layout(input, weight))


def _spread(x: Tensor, stride: list[int]) -> Tensor:
    sizes = [(size - 1) * step + 1 for size, step in zip(x.shape[2:], stride, strict=True)]
    spread = x.new_zeros((*x.shape[:2], *sizes))
    spread[tuple(slice(None, None, step) for step in (1, 1, *stride))] = x
    return spread


def direct(
    x: Tensor, w: Tensor, stride: list[int], dilation: list[int], groups: int, dot: tiles.Dot = tiles.dot
) -> Tensor:
    rank = len(stride)
    for axis, (size, step, gap) in enumerate(zip(w.shape[2:], stride, dilation, strict=True)):
        x = x.unfold(2 + axis, gap * (size - 1) + 1, step)[..., ::gap]
    batch, places = x.shape[0], x.shape[2 : 2 + rank]
    # [N, C, *places, *kernel] -> [groups, C/groups * kernel, N * places]
    patches = x.permute(1, *range(2 + rank, 2 + 2 * rank), 0, *range(2, 2 + rank))
    filters = w.reshape(groups, w.shape[0] // groups, -1)
    total = dot(filters, patches.reshape(groups, filters.shape[2], -1))
    return total.view(w.shape[0], batch, *places).transpose(0, 1)


def _layout(*operands: Tensor) -> torch.memory_format:
    last = _CHANNELS_LAST.get(operands[0].dim())
    if last and any(x.is_contiguous(memory_format=last) and not x.is_contiguous() for x in operands):
        return last
    return torch.contiguous_format


def convolution_backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    rounded: Callable[[Tensor], Tensor] = tiles.widen,
    **rest: Any,
) -> Any:
    """The CPU's gradients, accumulated in at least float32."""
    if not tiles.covered(grad_output, input, weight):
        return NotImplemented
    operands = [rounded(as_operand(x)) for x in (grad_output, input, weight)]
    grads = list(torch.ops.aten.convolution_backward.default(*operands, **rest))
    if rest["output_mask"][2]:
        # A plain sum, so the operand precision does not apply to it.
        grads[2] = tiles.row_sum(tiles.widen(grad_output).transpose(0, 1).flatten(1)).squeeze(1)
    wanted = zip(grads, rest["output_mask"], strict=True)
    return tuple(grad.to(input.dtype) if want else None for grad, want in wanted)


KERNELS: dict[str, Any] = {
    "aten.convolution.default": convolution,
    "aten.convolution_backward.default": convolution_backward,
}
