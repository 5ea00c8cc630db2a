"""MLX's rules for dtypes, arguments and matmul precision."""

from __future__ import annotations

import inspect
import os
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np
import torch

from compmode.checks.captured import Args, Kwargs
from compmode.core import formats, tensors
from compmode.core.formats import Format
from compmode.frontends.libraries._arrays.library import Library

# They choose a placement or an algorithm, and leave the meaning alone.
_IGNORED = frozenset(("stream", "copy", "precise", "force_fused", "allow_col_major"))


class Mlx(Library):
    array_type = mx.array
    saturates = False

    def dtype(self, given: Any) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, str(given).rpartition(".")[2].rstrip("_"))
        return dtype

    def promoted(self, operands: Sequence[Any]) -> torch.dtype:
        arrays = [mx.array(x) if isinstance(x, np.ndarray) else x for x in operands]
        dtypes = [x.dtype for x in arrays if isinstance(x, mx.array)]
        dtype = self.dtype(mx.result_type(*dtypes)) if dtypes else torch.bool
        numbers = {type(x.item() if isinstance(x, np.generic) else x) for x in operands}
        if complex in numbers:
            return torch.complex64
        if float in numbers and not tensors.is_inexact(dtype):
            return torch.float32
        return torch.int32 if int in numbers and dtype == torch.bool else dtype

    def is_weak(self, operand: Any) -> bool:
        return not isinstance(operand, mx.array)

    def golden_arguments(
        self, parameters: inspect.Signature | None, args: Args, kwargs: Kwargs
    ) -> tuple[Args, Kwargs]:
        return args, {name: value for name, value in kwargs.items() if name not in _IGNORED}

    def product_format(self, args: Args, kwargs: Kwargs) -> Format | None:
        on_gpu = mx.default_device() == mx.gpu
        return formats.TF32 if on_gpu and os.environ.get("MLX_ENABLE_TF32", "1") != "0" else None
