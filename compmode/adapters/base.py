"""The interface between the engine and a tensor type."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any


class TensorAdapter:
    """Teaches compmode a tensor type. Only `to_host` must be written; see `register_adapter`."""

    def to_host(self, tensor: Any) -> Any:
        """The tensor's logical values, without loss, as a CPU torch tensor or a NumPy array.

        The result may share memory with the tensor: compmode copies what it keeps. For a tensor that
        is being traced, and so has no values, raise `FastDispatchError`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define to_host")

    def from_host(self, values: Any, like: Any) -> Any:
        """A device tensor with the values of a CPU torch tensor, in the format and layout of `like`.

        Repair and fallback need it. A reproducer calls it with None for `like`.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define from_host")

    def write(self, tensor: Any, values: Any) -> None:
        """Overwrites the tensor with a CPU torch tensor's values. Repair needs it for in-place ops."""
        raise NotImplementedError(f"{type(self).__name__} does not define write")

    def number_format(self, tensor: Any) -> str | None:
        """A name such as "bfloat8_b" if the device keeps values more coarsely than `to_host` shows."""
        return None

    def storage_key(self, tensor: Any) -> Hashable | None:
        """Equal for tensors that share memory. None means that the tensor cannot have a shadow."""
        return id(tensor)

    def geometry(self, tensor: Any) -> tuple[Sequence[int], int] | None:
        """The strides and offset of a view in its storage, in elements. None if it is the whole of it."""
        return None

    def on_free(self, tensor: Any, callback: Callable[[Any], None]) -> object | None:
        """Has `callback` called, with one argument, once the storage is freed.

        Returns a handle that compmode keeps for as long as it wants the call, or None if the tensor
        cannot be watched; then only the most recent shadows are kept.
        """
        try:
            return weakref.ref(tensor, callback)
        except TypeError:
            return None

    def is_donated(self, tensor: Any) -> bool:
        """Whether the caller gave up the tensor's memory to the op that just ran, as `consumes` declares."""
        return False

    def write_count(self, tensor: Any) -> int | None:
        """A number that rises with each legitimate write that compmode may not have seen.

        None, the default, says that such writes cannot be ruled out, so that a change in the tensor
        between two ops is never reported as corruption.
        """
        return None
