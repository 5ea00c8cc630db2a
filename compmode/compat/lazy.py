"""Devices whose tensors stand for values and not for memory, such as torch_xla's and PyTorch's "lazy".

The program holds wrappers, and PyTorch's functionalization turns their views and writes into pure ops on the
values inside. A dispatch mode lies beneath that, so it sees those pure ops and the bare values. To ask for
the storage or the address of such a value is a segmentation fault.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch._C import DispatchKey

from compmode.compat import dispatch, private, program

is_wrapper = private("torch._is_functional_tensor")
_unwrap = private("torch._from_functional_tensor")
_catch_up = private("torch._sync")
_has_storage = private("torch._C._has_storage")
_is_excluded = private("torch._C._dispatch_tls_is_dispatch_key_excluded")
_is_included = private("torch._C._dispatch_tls_is_dispatch_key_included")
_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__
_KEY = DispatchKey.Functionalize

# It tells the device which value takes another's place.
HANDS_OVER = private("torch.ops.aten._propagate_xla_data.default", optional=True)

_opaque: dict[torch.device, bool] = {torch.device("meta"): False}


def is_opaque_device(device: torch.device) -> bool:
    found = _opaque.get(device)
    if found is None:
        try:
            with program.untraced():
                blank = torch.empty(0, dtype=torch.float32, device=device)
        except Exception:  # its tensors are made some other way, as torchax's are
            return False
        found = _opaque[device] = bool(is_wrapper(blank) or not _has_storage(blank))
    return found


def is_opaque(tensor: torch.Tensor) -> bool:
    """Whether it has no storage that may be touched."""
    return (
        not tensor.is_cpu
        and type(tensor).__torch_dispatch__ is _PLAIN_DISPATCH
        and is_opaque_device(tensor.device)
    )


def value_in(tensor: torch.Tensor, up_to_date: bool = False) -> torch.Tensor:
    """What a wrapper holds. To bring a view `up_to_date` with the writes to its base runs ops."""
    if not is_wrapper(tensor):
        return tensor
    if up_to_date:
        _catch_up(tensor)
    value: torch.Tensor = _unwrap(tensor)
    return value


def would_be_left_bare(operands: Iterable[torch.Tensor]) -> bool:
    """From a mode's handler: whether a tensor that this op makes would reach the program with no wrapper.

    Such a device wraps its new tensors unless functionalization is switched off, which it takes for a sign
    that the op came from there. But PyTorch also switches it off for every mode's handler.
    """
    return (
        _is_excluded(_KEY)
        and not _is_included(_KEY)
        and not any(is_opaque(tensor) and not is_wrapper(tensor) for tensor in operands)
    )


@contextlib.contextmanager
def wrapping() -> Iterator[Any]:
    """For an op that `would_be_left_bare`."""
    dispatch.exclude_key(_KEY, False)
    try:
        yield
    finally:
        dispatch.exclude_key(_KEY, True)
