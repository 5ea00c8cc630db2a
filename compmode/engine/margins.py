"""Watches the storage around a view that an op writes, so that a write past its end is blamed on that op."""

from __future__ import annotations

import threading
import weakref
from dataclasses import dataclass

import torch

from compmode import tensors
from compmode.adapters import torch_tensors
from compmode.engine import corruption, values
from compmode.engine.call import Call
from compmode.engine.inputs import Inputs
from compmode.engine.shadows import Shadows
from compmode.engine.values import Region, Value
from compmode.judge.case import Finding

_WIDTH = 1024  # elements on either side: past the last vector or tile of any usual kernel


@dataclass(eq=False)
class Margin:
    value: Value  # a flat stretch of the storage, as it was before the call
    view: Value
    thread: int
    write_count: int | None  # set if the op itself will not move it
    contested: bool = False  # another thread's op was writing the same storage


_watched: weakref.WeakSet[Margin] = weakref.WeakSet()
_lock = threading.Lock()


def around_writes(call: Call, inputs: Inputs, shadows: Shadows) -> list[Margin]:
    margins = []
    for view in (operand.value for operand in inputs.operands if operand.written):
        tensor = view.device
        if view.region is None or view.adapter is None or not isinstance(tensor, torch.Tensor):
            continue
        count = view.adapter.write_count(tensor)
        # The neighbours may be written unseen, or be the op's own state.
        if count is None or shadows.is_exported(tensor) or (inputs.has_opaque and not call.dispatched):
            continue
        for stretch in _stretches(tensor, view.region):
            value = values.read(f"the storage around {view.label}", stretch, view.adapter)
            value.host = value.host.clone()
            margins.append(Margin(value, view, threading.get_ident(), count if call.dispatched else None))
    if margins:
        _note_contests(margins)
    return margins


def _stretches(tensor: torch.Tensor, region: Region) -> list[torch.Tensor]:
    whole = torch_tensors.whole_storage(tensor)
    if whole.numel() == tensor.numel():
        return []
    first, end = region.offset, region.offset + torch_tensors.span(region.shape, region.strides)
    before = max(0, first - _WIDTH)
    if end - first > tensor.numel() and torch_tensors.is_cheap_block(end - first, tensor):
        return [whole[before : end + _WIDTH]]  # with the gaps between its rows
    return [stretch for stretch in (whole[before:first], whole[end : end + _WIDTH]) if stretch.numel()]


def _note_contests(margins: list[Margin]) -> None:
    keys = {margin.view.region and margin.view.region.key for margin in margins}
    with _lock:
        for other in list(_watched):
            if other.thread != margins[0].thread and (other.view.region and other.view.region.key) in keys:
                for margin in (other, *margins):
                    margin.contested = True
        _watched.update(margins)


def overrun(inputs: Inputs) -> Finding | None:
    for margin in inputs.margins:
        value, view = margin.value, margin.view
        assert value.adapter is not None
        if view.device.shape != view.host.shape:  # it was resized, as an `out` may be
            continue
        now = value.adapter.to_host(value.device)
        if not tensors.same_bits(now, value.host):
            now = corruption.outside_writes(inputs, value, now)
            by_another = margin.contested or margin.write_count not in (
                None,
                value.adapter.write_count(view.device),
            )
            if not (by_another or tensors.same_bits(now, value.host)):
                return corruption.changed(
                    value, now, value.host, "the op wrote outside the view that it was given"
                )
    return None
