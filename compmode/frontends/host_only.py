"""Keeps a golden off the device: there it would run the kernels under test, and always agree with them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map_only

from compmode.engine import values
from compmode.engine.call import Args, Kwargs
from compmode.frontends import redispatch
from compmode.judge import stepwise
from compmode.judge.case import NoVerdict
from compmode.judge.survey import HostMode
from compmode.rules import schemas


def _is_on_device(value: Any) -> bool:
    device = value.device if isinstance(value, torch.Tensor) else value
    return isinstance(device, torch.device) and device.type not in ("cpu", "meta")


def _downloaded(tensor: torch.Tensor) -> torch.Tensor:
    return values.TORCH.to_host(tensor) if _is_on_device(tensor) else tensor


class _Guard(HostMode):
    """Downloads the device tensors that a golden reads, such as its `self`'s weights, and refuses more."""

    supports_higher_order_operators = True
    device = ""  # that it tried to work on
    has_read = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or a compiled golden would stay eager, also where the program calls it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # A composite such as `to` may give a view, but may as well copy.
        if not isinstance(func, OpOverload) or (func.is_view and not redispatch.is_composite(func, "cpu")):
            return func(*args, **kwargs)
        if any(map(_is_on_device, tree_leaves((args, kwargs)))):
            named = schemas.bind(func, args, kwargs)
            targets = tree_leaves([named.get("device"), *(named[name] for name in schemas.written(func))])
            for target in filter(_is_on_device, targets):
                self.device = getattr(target, "device", target).type
                raise NoVerdict(self.device)
            self.has_read = True
            args, kwargs = tree_map_only(torch.Tensor, _downloaded, (args, kwargs))
        kernel = None if func.namespace in ("aten", "prims") else stepwise.own_kernel(func)
        if kernel is None:
            return func(*args, **kwargs)
        with self:  # a custom op's CPU kernel may upload, too
            return kernel(*args, **kwargs)


class HostOnly:
    """A golden under that guard."""

    def __init__(self, golden: Callable[[Args, Kwargs], Any]) -> None:
        self._golden = golden
        self._reads_device = False

    def __call__(self, args: Args, kwargs: Kwargs) -> Any:
        above: list[TorchDispatchMode] = _get_current_dispatch_mode_stack()
        if not self._reads_device and any(isinstance(mode, stepwise.StepwiseMode) for mode in above):
            return self._golden(args, kwargs)  # a rerun of what has just kept to the host
        guard = _Guard()
        try:
            _restack([guard, *above])  # beneath the judge's modes, which must see custom ops whole
            return self._golden(args, kwargs)
        finally:
            _restack(above)
            self._reads_device |= guard.has_read
            if guard.device:  # whether or not the golden caught the refusal
                raise NoVerdict(
                    f"its golden works on the device ({guard.device}), which would be compared with itself"
                )

    def quickly(self, args: Args, kwargs: Kwargs) -> Any:
        """For a call like one that kept to the host: unguarded, where there is no accelerator to go to."""
        is_safe = not self._reads_device and _accelerator() is None
        return self._golden(args, kwargs) if is_safe else self(args, kwargs)


_accelerator = torch._C._accelerator_getAccelerator


def _restack(modes: list[TorchDispatchMode]) -> None:
    while torch._C._len_torch_dispatch_stack():
        torch._C._pop_torch_dispatch_stack(None)
    for mode in modes:
        torch._C._push_on_torch_dispatch_stack(mode)
