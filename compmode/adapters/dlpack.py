"""The adapter for any other tensor that speaks DLPack."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from compmode.adapters.base import TensorAdapter
from compmode.adapters.numpy_arrays import to_torch


def speaks_dlpack(kind: type) -> bool:
    return hasattr(kind, "__dlpack__") and hasattr(kind, "__dlpack_device__")


class DLPackAdapter(TensorAdapter):
    def to_host(self, tensor: Any) -> torch.Tensor:
        try:  # NumPy goes first, as torch cannot take a reversed view
            return to_torch(np.from_dlpack(tensor))
        except (BufferError, RuntimeError, TypeError):  # it is on a device, or in bfloat16 or float8
            return from_dlpack(tensor).cpu()

    def from_host(self, values: torch.Tensor, like: Any) -> Any:
        if not hasattr(like, "__array_namespace__"):
            raise NotImplementedError("DLPack gives no way to make such a tensor: it needs register_adapter")
        made = like.__array_namespace__().from_dlpack(values.detach().contiguous().clone())
        return made.to_device(like.device)
