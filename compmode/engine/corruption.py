"""Finds tensors that an op changed though it may not."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from compmode import formats, tensors
from compmode.adapters import registry
from compmode.engine import mirror, values
from compmode.engine.evaluation import Evaluation
from compmode.engine.inputs import Inputs
from compmode.engine.shadows import Shadows
from compmode.engine.values import Value
from compmode.judge import metrics, structure
from compmode.judge.case import Arithmetic, Finding, NoVerdict, Pair
from compmode.judge.difference import Difference


def damaged_input(evaluation: Evaluation) -> Finding | None:
    """An argument that the op changed though it may not."""
    freed = {op.value.region.key for op in evaluation.inputs.operands if op.value.region and op.consumed}
    for operand in evaluation.inputs.untouchable():
        value = operand.value
        assert value.adapter is not None
        if (value.region is not None and value.region.key in freed) or value.adapter.is_donated(value.device):
            continue
        try:
            now = registry.read(value.adapter, value.device)
        except Exception as error:
            raise NoVerdict(
                f"{value.label} cannot be read after the call: if the op frees it, say so with consumes="
            ) from error
        if tensors.same_bits(now, value.host):
            continue
        now = outside_writes(evaluation.inputs, value, now)
        if not tensors.same_bits(now, value.host):
            advice = "" if evaluation.call.dispatched else "; if it is meant to, say so with mutates="
            return changed(value, now, value.host, f"the op wrote to an input{advice}")
    return None


def stray_write(inputs: Inputs, written: Sequence[Any], shadows: Shadows) -> Finding | None:
    """Another live tensor that the ops inside a wrapped op changed, unless it may be the op's own state."""
    if inputs.has_opaque:
        return None
    given = {
        op.value.region.key for op in inputs.operands if op.value.region and (op.consumed or op.repacked)
    }
    for tensor in written:
        adapter = registry.adapter_for(tensor)
        assert adapter is not None
        now = values.read("another tensor", tensor, adapter)
        before = None if now.region is None or now.region.key in given else shadows.last_seen(now)
        if before is not None:
            outside = outside_writes(inputs, dataclasses.replace(now, host=before), now.host)
            if not tensors.same_bits(outside, before):
                advice = "if it is meant to, pass that as an argument and name it in mutates="
                return changed(now, outside, before, f"the op wrote outside its outputs; {advice}")
    return None


def outside_writes(inputs: Inputs, value: Value, now: torch.Tensor) -> torch.Tensor:
    """The input's values now, but as they were wherever it overlaps a tensor that the op may write."""
    region = value.region
    others = [op.value for op in inputs.operands if (op.written or op.consumed) and op.value.region]
    shared = [other for other in others if region and other.region and other.region.key == region.key]
    if region is None or not shared or now.shape != value.host.shape:
        return now
    if any(other.host.dtype != now.dtype for other in shared):
        return value.host
    written = mirror.overlap(region, [other.region for other in shared if other.region])
    return torch.where(written, value.host, now)


def changed(value: Value, now: torch.Tensor, expected: torch.Tensor, diagnosis: str) -> Finding:
    """The finding on a tensor that should have kept its `expected` values."""
    if now.shape != expected.shape or now.dtype != expected.dtype:
        stats = structure.wrong(value.label, now, "").stats
        return Finding("corruption", "its shape or dtype changed", stats, diagnosis)
    pair = Pair(value.label, now, expected, formats.of_dtype(now.dtype), Arithmetic(value.format), exact=True)
    stats = metrics.describe(Difference(pair), tensors.bits(now) != tensors.bits(expected))
    return Finding("corruption", f"{stats.bad_count:,} of {stats.count:,} values changed", stats, diagnosis)
