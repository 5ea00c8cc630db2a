"""The adapter for torch tensors on any device."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from compmode.compat import dispatch, lazy, storage
from compmode.core import tensors
from compmode.core.backend import TensorAdapter
from compmode.core.tensors import span

_Tensor, _Parameter = torch.Tensor, torch.nn.Parameter
_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__
# A view is read as one block unless that would move this many times its size, and more than so many elements.
_MAX_OVERREAD = 8
_FREE_OVERREAD = 1 << 16


def is_plain(tensor: torch.Tensor) -> bool:
    """False for a subclass that implements ops by itself."""
    return type(tensor).__torch_dispatch__ is _PLAIN_DISPATCH


def is_strided(tensor: torch.Tensor) -> bool:
    """Whether it is an ordinary strided tensor: not sparse, nested or quantized."""
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


def shows_storage(tensor: torch.Tensor) -> bool:
    """Whether its values lie in its storage, where its strides say."""
    return is_plain(tensor) and not lazy.is_opaque(tensor)


def is_ordinary(tensor: Any) -> bool:
    """Whether it is a torch tensor whose values an op can copy just as they lie in its storage."""
    return (
        (type(tensor) is _Tensor or type(tensor) is _Parameter)
        and is_strided(tensor)
        and not (tensor.is_meta or tensor.is_conj() or tensor.is_neg() or storage.is_zero_tensor(tensor))
        and not (lazy.is_opaque(tensor) or is_freed(tensor))
    )


def is_borrowed(tensor: torch.Tensor) -> bool:
    """Whether another library, such as NumPy or CuPy, has its memory too. PyTorch then pins the size."""
    return not storage.of(tensor).resizable()


def is_shared(tensor: torch.Tensor) -> bool:
    """Whether other processes have its memory too."""
    return tensor.is_cpu and storage.of(tensor).is_shared()


def is_freed(tensor: torch.Tensor) -> bool:
    """Whether its storage was shrunk from under it, as FSDP does. Reading it would bring the process down."""
    if lazy.is_opaque(tensor):
        return False
    try:
        size = storage.of(tensor).nbytes()
    except RuntimeError:
        return False
    if size >= tensor.nbytes or not is_plain(tensor) or storage.is_zero_tensor(tensor):
        return False
    is_lazy = tensor.device.type == "hpu"  # its storage only stands in for the memory
    return not is_lazy and size < span(tensor.shape, tensor.stride()) * tensor.itemsize


def as_host(tensor: Any) -> torch.Tensor | None:
    """The commonest case of `to_host`, in few steps: a dense CPU tensor that can be read as it lies."""
    kind = type(tensor)
    if (kind is not _Tensor and kind is not _Parameter) or not dispatch.is_plain_cpu(tensor):
        return None
    if tensor.dtype is torch.bool or not 0 < tensor.nbytes <= storage.of(tensor).nbytes():
        return None
    if not storage.address_to_read(tensor):
        return None
    host: torch.Tensor = tensor if kind is _Tensor and not tensor.requires_grad else tensor.detach()
    return host


class TorchAdapter(TensorAdapter):
    def to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.layout != torch.strided:
            raise TypeError(f"{_kind(tensor)} tensors are not compared")
        if is_freed(tensor):
            raise ValueError("its storage has been freed")
        if not is_plain(tensor):  # on the CPU it would stay what it is, so its methods are left alone
            host = tensor if tensor.is_cpu else tensor.detach().cpu()
        elif lazy.is_opaque(tensor):
            host = lazy.download(tensor)
        else:
            host = tensor.detach() if tensor.is_cpu else _download(tensor.detach())
        if type(host) is not torch.Tensor or not host.is_cpu:
            if not (host.is_cpu and is_plain(host)):
                raise TypeError(f"unknown tensor type {type(tensor).__name__}: it needs register_adapter")
            host = host.as_subclass(torch.Tensor)
        if storage.is_zero_tensor(host):
            return torch.zeros(host.shape, dtype=host.dtype)
        if not storage.address_to_read(host) and host.numel():  # to copy it would be a segmentation fault
            raise ValueError("its storage has no data")
        return host.resolve_conj().resolve_neg() if host.is_conj() or host.is_neg() else host

    def from_host(self, values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        if lazy.is_opaque(like):
            made = values.to(like.device)
            return made if lazy.is_wrapper(like) else lazy.value_in(made)
        if values.shape != like.shape:
            return values.to(like.device)
        return torch.empty_like(like, dtype=values.dtype).copy_(values)

    def write(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        if lazy.is_opaque(tensor):
            raise NotImplementedError("its tensors cannot be written unnoticed")
        # Through `.data`, so that autograd does not take it for a change to a tensor that it saved.
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.data.copy_(values)

    def storage_key(self, tensor: torch.Tensor) -> Hashable | None:
        if lazy.is_opaque(tensor):
            return id(lazy.value_in(tensor))
        # An adapter is not a user: go round the patched method that marks a storage as exported.
        try:
            return storage.identity(storage.of(tensor))
        except (RuntimeError, NotImplementedError):
            return None

    def geometry(self, tensor: torch.Tensor) -> tuple[Sequence[int], int] | None:
        if tensor.is_conj() or tensor.is_neg():
            raise LookupError("the values of a lazily conjugated or negated view are not those in storage")
        return None if lazy.is_opaque(tensor) else (tensor.stride(), int(tensor.storage_offset()))

    def on_free(self, tensor: torch.Tensor, callback: Callable[[Any], None]) -> object | None:
        return weakref.ref(lazy.value_in(tensor) if lazy.is_opaque(tensor) else storage.of(tensor), callback)

    def write_count(self, tensor: torch.Tensor) -> int | None:
        if not shows_storage(tensor):
            return None  # its views need not share a storage
        memory = storage.of(tensor)
        if not memory.resizable() or (tensor.is_cpu and memory.is_shared()):  # borrowed, or shared
            return None
        return 0 if tensor.is_inference() else storage.version(tensor)


def read_as(tensor: torch.Tensor, strides: Sequence[int], offset: int) -> torch.Tensor | None:
    """What the tensor's storage holds under other strides and another offset, if it reaches that far."""
    if lazy.is_opaque(tensor):
        return None
    try:
        return TorchAdapter().to_host(tensor.detach().as_strided(tensor.shape, strides, offset))
    except RuntimeError:
        return None


def whole_storage(tensor: torch.Tensor) -> torch.Tensor:
    """A flat view of all the storage that the tensor lies in."""
    with dispatch.unwatched():
        return tensor.detach().as_strided((storage.of(tensor).nbytes() // tensor.itemsize,), (1,), 0)


def over(memory: torch.UntypedStorage, dtype: torch.dtype) -> torch.Tensor:
    """A flat tensor of all that memory. Call it on the host."""
    blank = torch.empty(0, dtype=dtype, device=memory.device)
    return blank.set_(memory, 0, (memory.nbytes() // dtype.itemsize,), (1,))


def is_cheap_block(length: int, tensor: torch.Tensor) -> bool:
    """Whether reading that many elements of storage for this view's sake is affordable."""
    return length <= max(_FREE_OVERREAD, _MAX_OVERREAD * tensor.numel())


def _download(tensor: torch.Tensor) -> torch.Tensor:
    """Applies strides and the offset on the host, so that a copy which ignores them cannot hide that."""
    shape, strides, offset = tensor.shape, tensor.stride(), int(tensor.storage_offset())
    if not tensor.numel() or (not offset and tensor.is_contiguous()):
        return tensor.cpu()
    length = span(shape, strides)
    if not is_cheap_block(offset + length, tensor):
        if is_cheap_block(length, tensor):
            host = tensor.as_strided((length,), (1,)).cpu().as_strided(shape, strides)
        else:
            host = tensor.cpu()
        if not offset or not _starts_like_the_storage(host, tensor):
            return host
    return tensor.as_strided((offset + length,), (1,), 0).cpu().as_strided(shape, strides, offset)


def _starts_like_the_storage(host: torch.Tensor, tensor: torch.Tensor) -> bool:
    """Whether a download begins as it would if the copy ignored the offset."""
    corner = [min(size, 64) if dim == tensor.dim() - 1 else 1 for dim, size in enumerate(tensor.shape)]
    start = tensor.as_strided(corner, tensor.stride(), 0).cpu()
    return tensors.same_bits(start, host.as_strided(corner, host.stride()))


def _kind(tensor: torch.Tensor) -> str:
    flags = {"meta": tensor.is_meta, "nested": tensor.is_nested, "quantized": tensor.is_quantized}
    return next((name for name, is_set in flags.items() if is_set), str(tensor.layout).removeprefix("torch."))
