"""Checks where an ATen op put its outputs: on which device, and in whose memory."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from compmode.engine.call import Call
from compmode.engine.evaluation import Evaluation, Goldens
from compmode.judge import structure
from compmode.judge.case import Finding

_storage = torch._C.TensorBase.untyped_storage


def is_on_its_device(output: torch.Tensor, inputs: Iterable[Any], kwargs: Mapping[str, Any]) -> bool:
    device, asked = output.device, kwargs.get("device")
    if asked is not None:
        return bool(
            device.type == asked.type and (device.index == asked.index or None in (device.index, asked.index))
        )
    given = {tensor.device for tensor in inputs if isinstance(tensor, torch.Tensor) and not tensor.is_cpu}
    return device in given if given else output.is_cpu


def applies(call: Call) -> bool:
    return call.dispatched and call.name.startswith("aten.")


def check(evaluation: Evaluation, goldens: Goldens) -> Finding | None:
    """Only the outputs that have a golden: a backend may keep its own, such as a seed, where it likes."""
    call, operands = evaluation.call, evaluation.inputs.operands
    for place, golden in goldens.results.items():
        value = evaluation.values[place]
        if evaluation.outputs[place].operand is not None or not isinstance(value.device, torch.Tensor):
            continue
        # A list may span devices, and later outputs that are counts or scalars serve as well on the host.
        may_stray = call.elementwise_lists or (
            place > 0 and not (golden.is_floating_point() and golden.dim())
        )
        if not may_stray and not is_on_its_device(
            value.device, (operand.value.device for operand in operands), call.kwargs
        ):
            return structure.wrong(
                value.label, value.host, "wrong device", f"it is on {value.device.device}", "device"
            )
        for operand, given in () if call.is_view else zip(operands, goldens.given, strict=True):
            region = operand.value.region
            shares = region is not None and value.region is not None and region.key == value.region.key
            if shares and _storage(golden) is not _storage(given):
                said = f"it shares memory with {operand.value.label}, so a write to one changes the other"
                return structure.wrong(value.label, value.host, "it is not a new tensor", said, "aliasing")
    return None
