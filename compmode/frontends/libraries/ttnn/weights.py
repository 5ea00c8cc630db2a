"""Remembers the weights behind those that a convolution prepared, so that its next golden gets them.

The engine's stand-ins would hold on to the prepared tensors, and so to device memory. A `tensor_id` is never
used twice, so this needs to hold only the originals, on the host.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import ttnn

from compmode.adapters.libraries.ttnn import format_of
from compmode.checks.captured import Kwargs
from compmode.compat import dispatch
from compmode.core import tensors
from compmode.core.formats import Format

CONVOLUTIONS = ("ttnn.conv1d", "ttnn.conv2d", "ttnn.conv_transpose2d")
PREPARERS = tuple(
    f"prepare_{kind}_{what}" for kind in ("conv", "conv_transpose2d") for what in ("weights", "bias")
)
_ARGUMENTS = ("weight_tensor", "bias_tensor")
_MOST_KEPT = 4096


@dataclass(frozen=True)
class _Original:
    tensor: Any
    mirror_kernel: bool | None  # as it was when the weights were prepared; later calls cannot change it


_originals: dict[int, _Original] = {}  # by the prepared tensor's id, the least recently used first


def _remember(prepared: Any, given: Any, kwargs: Kwargs) -> None:
    if not isinstance(prepared, ttnn.Tensor) or not isinstance(given, ttnn.Tensor):
        return
    original = _originals.get(given.tensor_id)
    if original is None and given.layout == ttnn.ROW_MAJOR_LAYOUT and given.is_allocated():
        original = _Original(given.cpu(), kwargs.get("mirror_kernel"))
    if original is not None and prepared.tensor_id != given.tensor_id:
        _originals[prepared.tensor_id] = original
        if len(_originals) > _MOST_KEPT:
            del _originals[next(iter(_originals))]


def remember_returned(kwargs: Kwargs, result: Any) -> None:
    if kwargs.get("return_weights_and_bias") and isinstance(result, tuple) and isinstance(result[-1], tuple):
        for name, prepared in zip(_ARGUMENTS, result[-1], strict=False):
            _remember(prepared, kwargs.get(name), kwargs)


def remembering(prepare: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps one of the `PREPARERS`, which are not ops."""

    def remembered(*args: Any, **kwargs: Any) -> Any:
        prepared = prepare(*args, **kwargs)
        _remember(prepared, next((kwargs[name] for name in _ARGUMENTS if name in kwargs), None), kwargs)
        return prepared

    return remembered


def forget(tensor: Any) -> None:
    """For a tensor that is overwritten or freed."""
    _originals.pop(tensor.tensor_id, None)


def forget_all() -> None:
    _originals.clear()


def with_originals(kwargs: Kwargs) -> dict[str, Any]:
    kwargs = dict(kwargs)
    for name in _ARGUMENTS:
        key = getattr(kwargs.get(name), "tensor_id", -1)
        if key in _originals:
            original = _originals[key] = _originals.pop(key)
            kwargs[name] = original.tensor
            if name == "weight_tensor":
                kwargs.pop("mirror_kernel", None)
                kwargs.update(
                    {} if original.mirror_kernel is None else {"mirror_kernel": original.mirror_kernel}
                )
    return kwargs


def packed_format(kwargs: Kwargs) -> Format | None:
    """The format that the device keeps a convolution's weights in."""
    weight = kwargs.get("weight_tensor")
    if not isinstance(weight, ttnn.Tensor):
        return None
    asked = getattr(kwargs.get("conv_config"), "weights_dtype", None)
    return format_of(weight.dtype if asked is None or weight.layout == ttnn.TILE_LAYOUT else asked)


def as_packed(kwargs: Kwargs, format: Format, transposed: bool) -> dict[str, Any]:
    """The golden's weights and bias in a block format, where neighbouring output channels share a scale.

    A small channel beside a large one loses most of its bits, which no allowance could foresee.
    """
    kwargs = dict(kwargs)
    for name, channels in zip(_ARGUMENTS, (int(transposed), -1), strict=True):
        values = kwargs.get(name)
        if values is not None and values.dtype in (torch.float32, torch.float64):
            with dispatch.unwatched():  # it is data, not a step of the golden
                gaps = tensors.block_ulp(values.contiguous(), format, channels)
                most = 2**format.block_bits - 1
                kwargs[name] = ((values / gaps).round().clamp(-most, most) * gaps).where(gaps > 0, values)
    return kwargs
