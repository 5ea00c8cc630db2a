"""A call's results, and the matching of a golden's results to them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from compmode import formats, tensors, tree
from compmode.adapters import registry
from compmode.engine import values
from compmode.engine.inputs import Inputs, Operand
from compmode.engine.values import Value
from compmode.judge.case import NoVerdict

_NUMBERS = (bool, int, float, complex)


class WrongStructure(Exception):
    """The device's results and the golden's cannot be matched one to one."""


@dataclass
class Output:
    label: str
    device: Any
    path: tree.Path | None  # None for a written argument that is not also returned
    operand: Operand | None = None  # the argument that it is, if it is a written one
    value: Value | None = None  # None if it is no tensor or number, or cannot be read
    unreadable: NoVerdict | None = None


@dataclass(frozen=True)
class Repacked:
    """The output is this operand in the device's own layout."""

    operand: Operand


def collect(result: Any, inputs: Inputs) -> list[Output]:
    leaves = [] if result is None else tree.leaves(result, registry.is_registered)
    outputs = [_output(tree.show("output", path), leaf, path) for path, leaf in leaves]
    for operand in inputs.operands:
        if operand.written:
            same = [output for output in outputs if _is_same(output, operand.value)]
            if not same:
                same = [_output(operand.value.label, operand.value.device, None)]
                outputs += same
            for output in same:
                output.operand = operand
    return outputs


def _output(label: str, device: Any, path: tree.Path | None) -> Output:
    try:
        return Output(label, device, path, value=_read(label, device))
    except NoVerdict as reason:
        return Output(label, device, path, unreadable=reason)


def _is_same(output: Output, argument: Value) -> bool:
    """An in-place op may return its argument in a new wrapper."""
    region = output.value and output.value.region
    return output.device is argument.device or (region is not None and region == argument.region)


def _read(label: str, leaf: Any) -> Value | None:
    adapter = registry.adapter_for(leaf)
    if adapter is not None:
        return values.read(label, leaf, adapter)
    if isinstance(leaf, _NUMBERS):
        host = torch.tensor(leaf, dtype={float: torch.float64, complex: torch.complex128}.get(type(leaf)))
        return Value(label, host, formats.of_dtype(host.dtype))
    if registry.looks_like_tensor(leaf):
        raise values.unknown_type(leaf)
    return None


def match(
    outputs: Sequence[Output], result: Any, inputs: Inputs, given: Sequence[torch.Tensor]
) -> list[torch.Tensor | Repacked | None]:
    """The golden of each output, from the golden's result and the arguments that it was `given`.

    None means that the golden passes over that output.
    """
    returned = [output for output in outputs if output.path is not None]
    only_written = [output for output in outputs if output.path is None]
    leaves = [] if result is None else list(tree.leaves(result, registry.is_registered))
    copies = {id(operand): tensor for operand, tensor in zip(inputs.operands, given, strict=True)}
    found: dict[int, Any] = {id(output): copies[id(output.operand)] for output in outputs if output.operand}
    if not returned and len(leaves) == len(only_written):  # the golden returns what the kernel writes
        found.update({id(output): leaf for output, (_, leaf) in zip(only_written, leaves, strict=True)})
    elif leaves:
        found.update(dict.fromkeys(map(id, returned)) | _by_path(returned, leaves))
    elif any(output.operand is None and output.value is not None for output in returned):
        raise NoVerdict("its golden returned None")
    return [
        _golden_of(output, found.get(id(output)), place, inputs, given)
        for place, output in enumerate(outputs)
    ]


def _by_path(returned: Sequence[Output], leaves: Sequence[tuple[tree.Path, Any]]) -> dict[int, Any]:
    by_path = dict(leaves)
    passed_over = [path for path, leaf in leaves if leaf is None]
    wanted = {
        output.path: output
        for output in returned
        if output.path is not None and not any(output.path[: len(path)] == path for path in passed_over)
    }
    if wanted.keys() == by_path.keys() - set(passed_over):
        return {id(output): by_path[path] for path, output in wanted.items()}
    sides = ([output.path or () for output in returned], list(by_path))
    both_named = all(any(isinstance(key, str) for path in side for key in path) for side in sides)
    if len(returned) == len(leaves) and not both_named:
        return {id(output): leaf for output, (_, leaf) in zip(returned, leaves, strict=True)}
    device, golden = (
        ", ".join(tree.show("output", path) for path in side[:8]) or "nothing" for side in sides
    )
    raise WrongStructure(f"the device returns {device}; the golden returns {golden}")


def _golden_of(
    output: Output, leaf: Any, place: int, inputs: Inputs, given: Sequence[torch.Tensor]
) -> torch.Tensor | Repacked | None:
    if leaf is None:
        return None
    source = next(
        (op for op, tensor in zip(inputs.operands, given, strict=True) if _shares(tensor, leaf)), None
    )
    if source is not None and not source.written and output.device is not None:
        # An extra output that the golden hands back untouched, and the device in another layout.
        relaid = output.value is None or (
            output.value.host.shape != leaf.shape and output.value.host.numel() >= leaf.numel()
        )
        is_weight = place > 0 and any(leaf is tensor for tensor in given[1:])
        if source.repacked or (is_weight and (relaid or source.value.adapter is None)):
            return Repacked(source)
    if output.unreadable is not None:
        raise output.unreadable
    golden = _read("the golden's result", leaf)
    if golden is None and output.value is None:
        if not isinstance(leaf, str | bytes | torch.dtype):
            raise NoVerdict(f"{output.label} is a {type(output.device).__name__}, which cannot be compared")
        if leaf != output.device:
            raise WrongStructure(f"{output.label} is {output.device!r}; the golden's is {leaf!r}")
        return None
    if golden is None:
        raise NoVerdict(f"its golden returned a {type(leaf).__name__} for {output.label}")
    if output.value is None:
        if output.device is None:
            raise WrongStructure(f"{output.label} is None; the golden's is a tensor")
        raise values.unknown_type(output.device)
    if isinstance(output.device, float) and not tensors.is_inexact(golden.host.dtype):
        return golden.host.double()
    return golden.host


def _shares(tensor: torch.Tensor, leaf: Any) -> bool:
    return leaf is tensor or (
        isinstance(leaf, torch.Tensor) and (leaf._base is tensor and leaf.numel() == tensor.numel())
    )
