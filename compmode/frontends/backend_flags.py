"""The narrower arithmetic that PyTorch's own switches allow a backend."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from compmode.core import formats
from compmode.core.formats import Format
from compmode.judge.case import Arithmetic

_NAMED = {"tf32": formats.TF32, "bf16": formats.BFLOAT16}
_backends: Any = torch.backends


class _Launches(threading.local):
    in_tf32 = 0


_launches = _Launches()


def _narrowest(*settings: str) -> Format | None:
    return (
        formats.narrowest(_NAMED[name] for name in settings if name in _NAMED)
        if _NAMED.keys() & settings
        else None
    )


def _matmul(device: str) -> Format | None:
    cuda, onednn = _backends.cuda.matmul.fp32_precision, _backends.mkldnn.matmul.fp32_precision
    return _narrowest(*{"cuda": [cuda], "cpu": [onednn]}.get(device, [cuda, onednn]))


def _convolution(device: str) -> Format | None:
    if device == "cuda":  # TF32 is on by default here, and only here
        return _narrowest(_backends.cudnn.conv.fp32_precision) or _matmul(device)
    if device == "xpu" and _backends.mkldnn.allow_tf32:
        return formats.TF32
    return _narrowest(_backends.mkldnn.conv.fp32_precision)


def _sums(format: Format, device: str) -> Arithmetic:
    if device != "cuda" or format not in (formats.FLOAT16, formats.BFLOAT16):
        return Arithmetic(format)
    flags, half = _backends.cuda.matmul, format is formats.FLOAT16
    split = (
        flags.allow_fp16_reduced_precision_reduction if half else flags.allow_bf16_reduced_precision_reduction
    )
    return Arithmetic(format, bool(split), half and bool(flags.allow_fp16_accumulation))


def for_aten(product: str, device: str, format: Format) -> Arithmetic:
    """`product` is that of the op's `OpInfo`."""
    if product == "scaled matmul" and device == "cuda":
        # Float8 tensor cores keep about 14 bits of each partial sum.
        return Arithmetic(formats.narrowest((format, formats.TF32)), narrow_partial_sums=True)
    if product in ("", "scaled matmul"):
        return Arithmetic(format)
    if format is formats.FLOAT32:
        return Arithmetic((_convolution(device) if product == "convolution" else _matmul(device)) or format)
    return _sums(format, device)


def for_kernel(device: str, autocast: Format | None, format: Format) -> Arithmetic:
    """For a wrapped op, which may use any of the backend's ops inside."""
    if autocast is not None and format is not formats.FLOAT64 and format is not formats.EXACT:
        format = formats.narrowest((format, autocast))
    if format is formats.FLOAT32:
        # A kernel on CPU tensors may stand for any device's.
        return Arithmetic(
            format, matmul=_matmul("" if device == "cpu" else device), convolution=_convolution(device)
        )
    return _sums(format, device)


_has_autocast = functools.cache(torch.amp.is_autocast_available)


def autocast_format(device: str) -> Format | None:
    if _has_autocast(device) and torch.is_autocast_enabled(device):
        return formats.of_dtype(torch.get_autocast_dtype(device))
    return None


def note_tf32_launch() -> None:
    """For a kernel that multiplied in TF32 whatever PyTorch's switches say, as Triton's do by default."""
    _launches.in_tf32 += 1


def with_launches(backend: Callable[[Format], Arithmetic]) -> Callable[[Format], Arithmetic]:
    """Adds what the kernels that this thread launches from now on turn out to use."""
    before = _launches.in_tf32

    def allowed(format: Format) -> Arithmetic:
        arithmetic = backend(format)
        if _launches.in_tf32 == before or format is not formats.FLOAT32:
            return arithmetic
        products = formats.narrowest(filter(None, (formats.TF32, arithmetic.matmul, arithmetic.convolution)))
        return dataclasses.replace(arithmetic, matmul=products, convolution=products)

    return allowed
