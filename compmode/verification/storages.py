"""Copies that keep what `clone` loses: strides, offsets, and which tensors share memory."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from compmode.adapters.torch_tensors import is_plain
from compmode.compat import storage
from compmode.compat.compiling import is_wrapped


def has_storage(tensor: torch.Tensor) -> bool:
    unusual = tensor.is_nested or tensor.is_quantized or tensor.is_meta or tensor.is_neg()
    return is_plain(tensor) and tensor.layout == torch.strided and not (unusual or is_wrapped(tensor))


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """All of the tensor's storage, flat. Autograd does not see a write through it."""
    values = tensor.data.conj() if tensor.is_conj() else tensor.data
    return values.as_strided((storage.of(tensor).nbytes() // tensor.element_size(),), (1,), 0)


def copies(originals: Iterable[torch.Tensor]) -> dict[int, torch.Tensor]:
    """Detached copies, by the id of the original."""
    storages: dict[tuple[int, torch.dtype], torch.Tensor] = {}
    made = {}
    for tensor in originals:
        if not has_storage(tensor) or tensor.is_conj():
            made[id(tensor)] = tensor.detach().clone()
            continue
        key = (storage.identity(storage.of(tensor)), tensor.dtype)
        if key not in storages:
            storages[key] = whole(tensor).clone()
        made[id(tensor)] = (
            storages[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).data
        )
    return made


def tracked_like(copy: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    """The copy, needing a gradient if the original does. As with the original, a non-leaf can be written."""
    if not original.requires_grad:
        return copy
    with torch.enable_grad():
        return copy.requires_grad_() if original.is_leaf else copy.requires_grad_().clone()
