"""The size of a rounding step at each value, and rounding to it."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from compmode.core import formats, tensors
from compmode.core.formats import Format

# Vendors' float32 functions (exp, tanh, pow) are good to about 4 steps, not to half of one. A float64
# golden is no wider than the device, so it has the same error again. In 16 bits that error vanishes.
_LIBRARY_STEPS = {formats.FLOAT32: 4.0, formats.FLOAT64: 8.0}
MASK_SIZE = 1e4  # scores this far below zero are masks, which all round alike
_EXPONENT_BITS = {torch.float32: (torch.int32, 0x7F800000), torch.float64: (torch.int64, 0x7FF << 52)}


def library_steps(format: Format) -> float:
    return _LIBRARY_STEPS.get(format, 1.0)


def leading_power(values: torch.Tensor) -> torch.Tensor:
    integer, mask = _EXPONENT_BITS[values.dtype]
    return (values.view(integer) & mask).view(values.dtype)


def step(values: torch.Tensor, format: Format) -> torch.Tensor:
    """The gap between neighbouring numbers of `format` around each float32 or float64 value."""
    limits = torch.finfo(values.dtype)
    smallest = max(format.tiny * format.eps, limits.tiny * limits.eps)
    gaps = leading_power(values).mul_(format.eps).clamp_(smallest, limits.max)
    if format.block and values.numel():
        gaps = torch.maximum(gaps, block_step(values, format, -1))
    return gaps


def block_step(values: torch.Tensor, format: Format, dim: int) -> torch.Tensor:
    """The finest gap left to each value by the largest one in its block along `dim`."""
    rows = torch.atleast_1d(values).abs().nan_to_num(0.0, 0.0).movedim(dim, -1)
    length = rows.shape[-1]
    blocks = F.pad(rows, (0, -length % format.block)).unflatten(-1, (-1, format.block))
    gaps = leading_power(blocks.amax(-1)) * 2.0 ** (1 - format.block_bits)
    return gaps.repeat_interleave(format.block, -1)[..., :length].movedim(-1, dim).reshape(values.shape)


def representable(values: torch.Tensor, format: Format) -> torch.Tensor:
    in_steps = values / step(values, format)
    return (in_steps == in_steps.round()) | values.isnan()


def fits(values: torch.Tensor, format: Format) -> bool:
    """Whether the format holds all of these values, of any dtype, exactly."""
    return bool(representable(tensors.as_real(values).double(), format).all())


def is_power_of_two(values: torch.Tensor) -> torch.Tensor:
    return leading_power(values) == values.abs()
