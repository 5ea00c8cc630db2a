"""Devices whose tensors stand for values and not for memory, such as torch_xla's and PyTorch's "lazy".

The program holds wrappers, and PyTorch's functionalization turns their views and writes into pure ops on the
values inside. A dispatch mode lies beneath that, so it sees those pure ops and the bare values. To ask for
the storage or the address of such a value is a segmentation fault.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import DispatchKey

from compmode.compat import dispatch, private, program
from compmode.compat.pytree import tree_leaves
from compmode.compat.schemas import OpOverload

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

_opaque: dict[torch.device, bool] = {torch.device("cpu"): False, torch.device("meta"): False}
downloaders: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {}  # by device type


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


def download(tensor: torch.Tensor) -> torch.Tensor:
    """Of the value itself, so that the device keeps the result that was checked, and computes it once."""
    value = value_in(tensor, up_to_date=True)
    return downloaders.get(value.device.type, torch.Tensor.cpu)(value).detach()


def is_involved(arguments: Any) -> bool:
    return any(
        is_opaque(leaf)
        if torch.is_tensor(leaf)
        else isinstance(leaf, torch.device) and _is_real_and_opaque(leaf)
        for leaf in tree_leaves(arguments)
    )


def _is_real_and_opaque(device: torch.device) -> bool:
    return not dispatch.is_faking() and is_opaque_device(device)


@contextlib.contextmanager
def wrapping(arguments: Any) -> Iterator[None]:
    """From a mode's handler: lets the op give its new tensors their wrappers, unless it is given bare values.

    Such a device wraps them unless functionalization is switched off, which it takes for a sign that the op
    came from there. But PyTorch also switches it off for every handler, and bare tensors have wrong views.
    """
    operands = filter(torch.is_tensor, tree_leaves(arguments))
    if (
        not _is_excluded(_KEY)
        or _is_included(_KEY)
        or any(is_opaque(x) and not is_wrapper(x) for x in operands)
    ):
        yield
        return
    dispatch.exclude_key(_KEY, False)
    try:
        yield
    finally:
        dispatch.exclude_key(_KEY, True)


def run(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """`dispatch.run`, on any kind of device."""
    __tracebackhide__ = True
    with wrapping((args, kwargs)) if is_involved((args, kwargs)) else contextlib.nullcontext():
        return dispatch.run(op, args, kwargs)
