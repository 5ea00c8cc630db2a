"""Narrow and block number formats, simulated by rounding values that stay in their own dtype."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from compmode.errors import ConfigError, unknown

# Shared by all threads, because backward runs on its own.
_precisions: list[tuple[object, str]] = []


def exponent_of(x: Tensor) -> Tensor:
    """floor(log2(|x|)), exactly."""
    return (torch.frexp(x).exponent - 1).to(x.dtype)


def _round_float(x: Tensor, fraction_bits: int, min_exponent: int) -> Tensor:
    """Round to nearest even, with subnormals and no upper limit."""
    step = torch.exp2(exponent_of(x).clamp(min=min_exponent) - fraction_bits)
    return (x / step).round() * step


def _ieee(x: Tensor, fraction_bits: int, max_exponent: int) -> Tensor:
    rounded = _round_float(x, fraction_bits, 1 - max_exponent)
    return torch.where(rounded.abs() >= 2.0 ** (max_exponent + 1), rounded * torch.inf, rounded)


def _blocks(x: Tensor, size: int, encode: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Apply `encode(values, largest exponent)` to each block of the last dimension."""
    rows = torch.atleast_1d(x)
    length = rows.shape[-1]
    blocks = F.pad(rows.nan_to_num(0.0, 0.0, 0.0), (0, -length % size)).unflatten(-1, (-1, size))
    encoded = encode(blocks, exponent_of(blocks.abs().amax(-1, keepdim=True)))
    # NaN and infinity pass through, so that a format never hides one.
    return torch.where(x.isfinite(), encoded.flatten(-2)[..., :length].reshape(x.shape), x)


def _block_float(x: Tensor, bits: int) -> Tensor:
    def encode(values: Tensor, exponent: Tensor) -> Tensor:
        step = torch.exp2(exponent.clamp(-126, 127) - (bits - 1))
        return (values / step).round().clamp(1 - 2**bits, 2**bits - 1) * step

    return _blocks(x, 16, encode)


def _microscaled(x: Tensor, fraction_bits: int, exponents: tuple[int, int], largest: float) -> Tensor:
    def encode(values: Tensor, exponent: Tensor) -> Tensor:
        scale = torch.exp2((exponent - exponents[1]).clamp(-127, 127))
        return _round_float(values / scale, fraction_bits, exponents[0]).clamp(-largest, largest) * scale

    return _blocks(x, 32, encode)


_FORMATS: dict[str, Callable[[Tensor], Tensor]] = {
    "tf32": partial(_ieee, fraction_bits=10, max_exponent=127),
    "bfloat16": partial(_ieee, fraction_bits=7, max_exponent=127),
    "float16": partial(_ieee, fraction_bits=10, max_exponent=15),
    "bfloat8_b": partial(_block_float, bits=7),
    "bfloat4_b": partial(_block_float, bits=3),
    "mxfp8": partial(_microscaled, fraction_bits=3, exponents=(-6, 8), largest=448.0),
    "mxfp4": partial(_microscaled, fraction_bits=1, exponents=(0, 2), largest=6.0),
}


def check_format(format: object) -> None:
    if not isinstance(format, str) or format not in _FORMATS:
        raise unknown("format", format, _FORMATS)


def quantize(tensor: Tensor, format: str) -> Tensor:
    """The values of `tensor` after a round trip through `format`, in its own dtype and on its own device."""
    check_format(format)
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
        given = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise ConfigError(f"quantize needs a floating-point tensor, not {given}")
    if tensor.numel() == 0:
        return tensor.detach().clone()
    # On the host, where no fault applies, and in float64, where every scaling is exact.
    values = _FORMATS[format](tensor.detach().cpu().double())
    return values.to(tensor.dtype).to(tensor.device)


@contextmanager
def precision(format: str) -> Iterator[None]:
    """Make the matmul and convolution kernels round their operands to `format`, on every thread."""
    check_format(format)
    entry = (object(), format)
    _precisions.append(entry)
    try:
        yield
    finally:
        _precisions.remove(entry)


def as_operand(tensor: Tensor) -> Tensor:
    """A matmul or convolution operand as the current precision leaves it."""
    for _, format in _precisions[-1:]:
        return quantize(tensor, format)
    return tensor
