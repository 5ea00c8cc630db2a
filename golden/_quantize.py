"""Affine quantization: value = (code - zero_point) * scale."""

import torch
from torch import Tensor

from ._arguments import one_of, value_errors

_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32)
_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)


@value_errors
def quantize(
    input: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | int = 0,
    dtype: torch.dtype = torch.int8,
    *,
    axis: int | None = None,
    quant_min: float | None = None,
    quant_max: float | None = None,
) -> Tensor:
    """The codes of input / scale + zero_point in `dtype`, an integer or float8 type.

    Halves round to even, and values saturate at the type's finite range or at `quant_min` and `quant_max`.
    NaN stays NaN in float8 and becomes the zero point in an integer type. `scale` and `zero_point` hold one
    value, or one for each index of `axis`.
    """
    one_of("dtype", dtype, _INTEGERS + _FLOAT8)
    if not input.is_floating_point():
        raise ValueError(f"input must be floating point, got {input.dtype}")
    limits = torch.finfo(dtype) if dtype in _FLOAT8 else torch.iinfo(dtype)
    low = limits.min if quant_min is None else quant_min
    high = limits.max if quant_max is None else quant_max
    if not limits.min <= low <= high <= limits.max:
        raise ValueError(f"quant_min and quant_max must be a range within {dtype}, got {low} and {high}")

    working = _working_dtype(input, scale)
    scales = _along_axis("scale", scale, input, axis, working)
    if not (scales > 0).all():
        raise ValueError(f"scale must be positive, got {scales.min().item()}")
    steps = input.to(working) / scales
    if dtype in _INTEGERS:
        steps = steps.round().nan_to_num(0.0)
    # float32 cannot hold int32's largest value, and would saturate to one past it.
    codes = steps.double() + _along_axis("zero_point", zero_point, input, axis, torch.float64)
    return codes.clamp(low, high).to(dtype)


@value_errors
def dequantize(
    input: Tensor, scale: Tensor | float, zero_point: Tensor | int = 0, *, axis: int | None = None
) -> Tensor:
    """(input - zero_point) * scale, in float64 if `input` or `scale` is, and otherwise in float32."""
    working = _working_dtype(input, scale)
    # In float64 the difference is exact for every code up to 32 bits.
    steps = input.double() - _along_axis("zero_point", zero_point, input, axis, torch.float64)
    return steps.to(working) * _along_axis("scale", scale, input, axis, working)


def _working_dtype(*values: Tensor | float) -> torch.dtype:
    wide = any(isinstance(value, Tensor) and value.dtype == torch.float64 for value in values)
    return torch.float64 if wide else torch.float32


def _along_axis(
    name: str, value: Tensor | float, input: Tensor, axis: int | None, dtype: torch.dtype
) -> Tensor:
    """Shape a scale or zero point to broadcast against the input."""
    if axis is not None and not -input.dim() <= axis < input.dim():
        raise ValueError(f"axis {axis} is outside input {list(input.shape)}")
    values = torch.as_tensor(value, dtype=dtype, device=input.device)
    if values.numel() == 1:
        return values.reshape(())
    if axis is None:
        raise ValueError(f"{name} has {values.numel()} values: pass the axis that they run along")
    if values.numel() != input.shape[axis]:
        raise ValueError(f"{name} has {values.numel()} values, but axis {axis} has size {input.shape[axis]}")
    shape = [1] * input.dim()
    shape[axis] = input.shape[axis]
    return values.reshape(shape)
