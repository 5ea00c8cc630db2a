"""Starts the real collective, and keeps the handles that tell when it is over."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from compmode.checks.captured import Args, Kwargs
from compmode.compat import dispatch, distributed
from compmode.compat.schemas import OpOverload
from compmode.frontends.collectives.forms import flat


def _works_in(result: Any) -> list[Any]:
    boxed = result[-1] if isinstance(result, tuple) else result
    # A backend may give no handle for a call that is complete in the order of its stream.
    work = dist.Work.unbox(boxed) if isinstance(boxed, torch.ScriptObject) else None
    return [] if work is None else [work]


class _KeepingWorks(dispatch.HostMode):
    """A functional collective hides the handle of the c10d op inside it."""

    def __init__(self) -> None:
        super().__init__()
        self.works: list[Any] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.namespace == "c10d":
            self.works += _works_in(result)
        return result


class Launch:
    def __init__(self, result: Any, works: Sequence[Any], buffers: Sequence[torch.Tensor]) -> None:
        self.result, self.works, self._buffers = result, works, buffers
        self._inference = torch.is_inference_mode_enabled()

    @staticmethod
    def of_c10d(run: Callable[[], Any], buffers: Sequence[torch.Tensor]) -> Launch:
        __tracebackhide__ = True
        result = run()
        return Launch(result, _works_in(result), buffers)

    @staticmethod
    def of_method(run: Callable[[], Any], buffers: Sequence[torch.Tensor]) -> Launch:
        __tracebackhide__ = True
        work = run()
        return Launch(work, [] if work is None else [work], buffers)

    @staticmethod
    def of_functional(op: OpOverload, args: Args, kwargs: Kwargs, buffers: Sequence[torch.Tensor]) -> Launch:
        __tracebackhide__ = True
        with _KeepingWorks() as keeper:
            result = op.redispatch(dispatch.keys_of_device(buffers[0].device), *args, **kwargs)
        return _Functional(result, keeper.works, buffers)

    def is_over(self) -> bool:
        return all(getattr(work, "is_completed", bool)() for work in self.works)

    def wait(self) -> None:
        """If it failed, the caller's own wait still raises."""
        with torch.inference_mode(self._inference), torch.no_grad():  # a wait may write the outputs
            self._wait()
        for tensor in self._buffers:
            if not tensor.is_cpu and tensor.numel() and tensor.layout == torch.strided:
                tensor.as_strided((1,), (1,)).cpu()  # there, a wait only orders the streams
                break

    def _wait(self) -> None:
        for work in self.works:
            work.wait()

    def finished(self, outputs: Sequence[torch.Tensor]) -> Any:
        """The result, after `wait`. A handle that does work when it is waited for must not do that twice."""
        is_python = any(type(work) is not dist.Work for work in self.works)
        if not is_python and (self.is_over() or not all(tensor.is_cpu for tensor in self._buffers)):
            return self.result
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(list(outputs))
        work = distributed.work_of_future(future)
        if isinstance(self.result, tuple):
            return (*self.result[:-1], work.boxed())
        return work.boxed() if isinstance(self.result, torch.ScriptObject) else work


class _Functional(Launch):
    def _wait(self) -> None:
        super()._wait()
        for tensor in flat(self.result):
            torch.ops._c10d_functional.wait_tensor(tensor)

    def finished(self, outputs: Sequence[torch.Tensor]) -> Any:
        return self.result
