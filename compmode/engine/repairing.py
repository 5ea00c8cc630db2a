"""Hands on the golden in place of a culprit's output."""

from __future__ import annotations

from typing import Any

import torch

from compmode import tensors, tree
from compmode.adapters import registry
from compmode.engine import values
from compmode.engine.evaluation import Evaluation, Goldens
from compmode.engine.outputs import Output
from compmode.engine.values import Value
from compmode.judge.case import Finding


class CannotRepair(Exception):
    pass


def repair(evaluation: Evaluation, goldens: Goldens | None, finding: Finding, result: Any) -> Any:
    """Returns the result to hand on. Mending a tensor in place, where it can be, keeps autograd whole."""
    if goldens is None or not goldens.reading.gives_values or not goldens.results:
        raise CannotRepair("it has no golden values to hand on")
    try:
        _restore_inputs(evaluation)
        replaced = {}
        for place, golden in goldens.results.items():
            output = evaluation.outputs[place]
            assert output.value is not None
            wanted = finding.dtype if output.label == finding.stats.output else None
            same_kind = tensors.is_inexact(golden.dtype) == tensors.is_inexact(output.value.host.dtype)
            mended = _mend(
                evaluation,
                output,
                output.value,
                golden.to(wanted or (output.value.host if same_kind else golden).dtype),
            )
            if mended is not output.device:
                replaced[output.path] = mended
    except (NotImplementedError, RuntimeError, TypeError, ValueError) as error:
        raise CannotRepair(values.first_line(error)) from error
    if replaced and (evaluation.call.comparable or None in replaced):
        raise CannotRepair("its output cannot be written")
    if not replaced:
        return result
    return tree.replace(result, registry.is_registered, lambda path, leaf: replaced.get(path, leaf))


def _restore_inputs(evaluation: Evaluation) -> None:
    inputs = evaluation.inputs
    for value in (*(margin.value for margin in inputs.margins), *(op.value for op in inputs.untouchable())):
        assert value.adapter is not None
        if not tensors.same_bits(registry.read(value.adapter, value.device), value.host):
            value.adapter.write(value.device, value.host)


def _mend(evaluation: Evaluation, output: Output, value: Value, golden: torch.Tensor) -> Any:
    adapter = value.adapter
    if adapter is None:
        return golden.item()
    fits = golden.shape == value.host.shape and golden.dtype == value.host.dtype
    inputs = {operand.value.region.key for operand in evaluation.inputs.untouchable() if operand.value.region}
    if fits and not (value.region and value.region.key in inputs):
        try:
            adapter.write(output.device, golden)
        except NotImplementedError:
            if output.operand is not None:
                raise
        else:
            if value.format.block or tensors.same_bits(registry.read(adapter, output.device), golden):
                return output.device
            raise CannotRepair("the device does not keep what is written to it")
    if getattr(output.device, "grad_fn", None) is not None:
        raise CannotRepair("a new tensor in its place would cut the autograd graph")
    return adapter.from_host(golden, output.device)
