"""One failed call, as data."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from compmode.capture.call import Source, Target, source_of


class NoReproducer(Exception):
    """The message says why, in words for the user."""


@dataclass(frozen=True)
class Argument:
    values: torch.Tensor  # on the host, with the device's strides and offset
    device: str  # a torch device, "numpy", or "adapter"
    source: Source | None  # of the adapter, or of the module that provides the torch device
    may_change: bool


def describe_type(tensor: Any, adapter: Any) -> tuple[str, Source | None]:
    if isinstance(tensor, np.ndarray):
        return "numpy", None
    if not isinstance(tensor, torch.Tensor):
        return "adapter", source_of(type(adapter))
    if tensor.is_meta:  # a subclass with an adapter, which `.to(device)` alone would not make again
        raise NoReproducer("its tensors work only inside their library's environment")
    provider = getattr(torch, tensor.device.type, None)
    module = getattr(provider, "__name__", None) or type(provider).__module__
    is_plugin = module in sys.modules and module.partition(".")[0] not in ("torch", "builtins")
    return str(tensor.device), Source(
        module, "", getattr(sys.modules[module], "__file__", None) or ""
    ) if is_plugin else None


@dataclass(frozen=True)
class Expectation:
    path: tuple[Any, ...] | None  # into the op's result
    argument: int | None  # or the place of the argument that it writes
    golden: torch.Tensor
    allowance: torch.Tensor
    dtype: torch.dtype | None
    overall: tuple[str, float] | None  # a statistic of the whole error, and its bound


@dataclass(frozen=True)
class Case:
    target: Target
    arguments: Sequence[Argument]
    args: Sequence[Any]  # with a Slot for each tensor
    kwargs: Mapping[str, Any]
    names: Sequence[str]  # of the positional arguments
    expectations: Sequence[Expectation] | None  # None: the test asks compmode for the verdict
