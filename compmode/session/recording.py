"""The `record` option: saves what enters and leaves each module, and the gradients of those and of weights.

It only reads. A DTensor is saved as this rank's shard, so that no rank waits for another.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from compmode.capture.values import TORCH, tensors_by_label
from compmode.compat import dispatch, program
from compmode.config import patterns
from compmode.printing import first_line
from compmode.reports import recordings
from compmode.reports.summary import count
from compmode.session.bookkeeping import Bookkeeper

_FLUSH_SECONDS = 5.0


class _Thread(threading.local):
    def __init__(self) -> None:
        self.running: list[
            list[Any]
        ] = []  # of each call: its arguments; if it is recorded, its number and module


class Recording:
    def __init__(self, run: Bookkeeper, skips: Callable[[], str]) -> None:
        self.calls = 0
        self._run, self._skips = run, skips
        self._writer: recordings.Writer | None = None
        self._has_ended = False
        self._thread = _Thread()
        self._numbers = itertools.count()
        # No table has a tensor for its key, since `swap_tensors` refuses one that is weakly referred to.
        self._weights = WeakIdKeyDictionary()  # described, by module, until a gradient hints at an update
        # A leaf has one as an argument, and one as a weight. Any other hook goes with its graph.
        self._leaf_hooks = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._called = WeakIdKeyDictionary()
        self._flushed = time.monotonic()

    @property
    def running(self) -> list[list[Any]]:
        """This thread's stack. Whoever calls `enter` cuts it back when that module ends."""
        return self._thread.running

    def leave(self, result: Any) -> None:
        """After a module's call that did not raise."""
        running = self._thread.running
        _, number, module = running[-1]
        if number is not None:
            with self._writing() as writer:
                outputs = self._watched(writer, number, tensors_by_label("output", result))
                held = self._of_uncalled(module, "")
                weights = {name: self._weight(writer, number, module, name, x) for name, x in held}
                writer.add({"leave": number, "outputs": outputs, "weights": weights})
                if len(running) == 1 and time.monotonic() > self._flushed + _FLUSH_SECONDS:
                    writer.flush()
                    self._flushed = time.monotonic()

    def enter(self, module: torch.nn.Module, args: Any, kwargs: Mapping[str, Any]) -> None:
        """Once the run knows the module's path and step."""
        running, where, chosen = self._thread.running, self._run.location, self._run.options.record
        running.append([dict([*enumerate(args), *kwargs.items()]), None, None])
        path, self._called[module] = where.site().module, True
        if self._has_ended or program.in_backward() or self._skips():
            return
        if "*" not in chosen and not patterns.matching(chosen, path):
            return
        if self._writer is None:
            with self._guarded():  # by now a rank has its own folder
                reporting = self._run.reporting
                self._writer = recordings.Writer(reporting.recording_folder(), reporting.recording_budget)
        if self._has_ended:
            return
        with self._writing() as writer:
            parent = next((number for _, number, _ in reversed(running) if number is not None), None)
            number, own = next(self._numbers), dict(module.named_parameters(recurse=False))
            weights = {name: self._weight(writer, number, module, name, x) for name, x in own.items()}
            inputs = self._watched(writer, number, tensors_by_label("input", running[-1][0]))
            facts = {"path": path, "kind": type(module).__name__, "step": where.step, "parent": parent}
            size = sum(x.numel() for x in module.parameters() if not torch.nn.parameter.is_lazy(x))
            writer.add({"enter": number, **facts, "size": size, "inputs": inputs, "weights": weights})
            running[-1][1:] = number, module
            self.calls += 1

    def _of_uncalled(self, module: torch.nn.Module, prefix: str) -> Iterator[tuple[str, Tensor]]:
        """A module may use a child's weights and never call it, as `MultiheadAttention` does."""
        for name, child in module.named_children():
            if child not in self._called:
                yield from child.named_parameters(prefix + name, recurse=False)
                yield from self._of_uncalled(child, f"{prefix}{name}.")

    def close(self) -> None:
        for handle in [handle for hooks in self._leaf_hooks for handle in hooks.values()]:
            handle.remove()
        if self._writer is not None and not self._has_ended:
            with self._writing() as writer:
                writer.flush(is_last=True)
                unsaved = f"; past report_budget, only statistics of {count(writer.unsaved, 'tensor')}"
                said = f"recorded {count(self.calls, 'module call')} for compmode diff --values"
                self._run.remark("record", said + unsaved * bool(writer.unsaved))
        elif self._run.options.record and not self._has_ended:
            self._run.note(
                "record", "nothing was recorded: no module that `record` names ran in a chosen step"
            )
        self._has_ended = True

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """Whatever goes wrong, the model goes on. The recording then lacks its end, and so is never whole."""
        try:
            with self._run.lock, program.untraced():
                yield
        except Exception as error:
            dispatch.recover(error)
            self._has_ended = True
            self._run.unseen("record", f"recording raised {first_line(error)}")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[recordings.Writer]:
        assert self._writer is not None
        with self._guarded():
            yield self._writer

    def _watched(self, writer: recordings.Writer, number: int, named: Mapping[str, Tensor]) -> dict[str, Any]:
        for label, x in named.items():
            self._hook(number, label, x)
        return {label: _described(writer, x) for label, x in named.items()}

    def _weight(
        self, writer: recordings.Writer, number: int, module: torch.nn.Module, name: str, weight: Tensor
    ) -> Any:
        if torch.nn.parameter.is_lazy(weight):
            return None
        self._hook(number, name, weight, is_weight=True)
        known = self._weights.setdefault(module, {})
        version = id(weight), weight.dtype, TORCH.write_count(weight), self._run.location.optimizer_step
        if known.get(name, (None,))[0] != version:
            known[name] = version, _described(writer, weight, is_weight=True)
        return known[name][1]

    def _hook(self, number: int, label: str, x: Tensor, is_weight: bool = False) -> None:
        if not x.requires_grad:
            return
        hook = unserializable_hook(functools.partial(self._gradient, number, label))  # or saving x would warn
        handle: RemovableHandle = x.register_hook(hook)
        if x.is_leaf:
            hooks = handle.hooks_dict_ref()
            if earlier := self._leaf_hooks[is_weight].get(hooks):
                earlier.remove()
            self._leaf_hooks[is_weight][hooks] = handle

    def _gradient(self, number: int, label: str, gradient: Tensor | None) -> None:
        if gradient is not None and not self._has_ended and not self._skips():
            self._weights.clear()
            with self._writing() as writer:
                writer.add({"gradient": number, "label": label, "tensor": _described(writer, gradient)})


def _described(writer: recordings.Writer, x: Tensor, is_weight: bool = False) -> dict[str, Any] | None:
    """None for what cannot be read, such as a sparse tensor."""
    distributed, spread = sys.modules.get("torch.distributed.tensor"), {}
    if distributed is not None and isinstance(x, distributed.DTensor):
        mesh = x.device_mesh
        spread = {"placements": list(map(repr, x.placements)), "mesh": mesh.mesh.tolist()}
        spread |= {"coordinate": mesh.get_coordinate(), "whole": list(x.shape)}
        x = x.to_local()
    if hasattr(x, "trigger_wait"):  # the result of a collective that has been started
        x = x.trigger_wait()
    try:
        host = TORCH.to_host(x)
    except (TypeError, ValueError):
        return None
    return writer.described(host, is_weight) | spread
