"""Starts the real collective, and keeps the handles that tell when it is over."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from compmode.engine import state
from compmode.engine.call import Args, Kwargs
from compmode.frontends.collectives.forms import flat


def _works_in(result: Any) -> list[Any]:
    boxed = result[-1] if isinstance(result, tuple) else result
    # A backend may give no handle for a call that is complete in the order of its stream.
    work = dist.Work.unbox(boxed) if isinstance(boxed, torch.ScriptObject) else None
    return [] if work is None else [work]


class _KeepingWorks(TorchDispatchMode):
    """A functional collective hides the handle of the c10d op inside it."""

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)
        self.works: list[Any] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.namespace == "c10d":
            self.works += _works_in(result)
        return result


class Launch:
    def __init__(
        self, op: OpOverload, args: Args, kwargs: Kwargs, run: Callable[[], Any], device: torch.device
    ) -> None:
        __tracebackhide__ = True
        self._is_functional = op.namespace != "c10d"
        self._buffers = flat(args)
        self._inference = torch.is_inference_mode_enabled()
        if self._is_functional:
            keeper = _KeepingWorks()
            key = getattr(torch._C.DispatchKey, torch._C._dispatch_key_for_device(device.type))
            torch._C._push_on_torch_dispatch_stack(keeper)
            try:
                self.result = op.redispatch(state.key_set(key), *args, **kwargs)
            finally:
                torch._C._pop_torch_dispatch_stack(None)
            self.works = keeper.works
        else:
            self.result = run()
            self.works = _works_in(self.result)

    def is_over(self) -> bool:
        return all(work.is_completed() for work in self.works)

    def wait(self) -> None:
        """If it failed, the caller's own wait still raises."""
        with torch.inference_mode(self._inference), torch.no_grad():  # a wait may write the outputs
            for work in self.works:
                work.wait()
            for tensor in flat(self.result) if self._is_functional else ():
                torch.ops._c10d_functional.wait_tensor(tensor)
        for tensor in self._buffers:
            if not tensor.is_cpu and tensor.numel() and tensor.layout == torch.strided:
                tensor.as_strided((1,), (1,)).cpu()  # there, a wait only orders the streams
                break
