"""What a reproducer holds of one failed call, and how that is gathered."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from compmode.capture.arithmetic import Declared
from compmode.capture.call import Source, Target
from compmode.capture.capturing import Capture
from compmode.capture.values import Operand
from compmode.checks.local_level import Local
from compmode.checks.results import Result
from compmode.checks.runner import Runner
from compmode.core import tensors
from compmode.core.tensors import assign, span
from compmode.core.tree import Slot
from compmode.judge import rounding
from compmode.judge.case import Finding, Right
from compmode.repro import names, runtime


class NoReproducer(Exception):
    """The message says why, in words for the user."""


@dataclass(frozen=True)
class Argument:
    values: torch.Tensor  # on the host, with the device's strides and offset
    device: str  # a torch device, "numpy", or "adapter"
    source: (
        Source | None
    )  # of the adapter or the tensor type, or of the module that provides the torch device
    may_change: bool


def describe_type(tensor: Any, adapter: Any) -> tuple[str, Source | None]:
    if isinstance(tensor, np.ndarray | np.generic):
        return "numpy", None
    if not isinstance(tensor, torch.Tensor):
        return "adapter", names.of_adapter(adapter)
    if tensor.is_meta:  # a subclass with an adapter, which `.to(device)` alone would not make again
        raise NoReproducer("its tensors work only inside their library's environment")
    return _on_device(str(tensor.device))


def origin_of(tensor: Any) -> str:
    """For a tensor of which only a host copy is kept: how to make it again; "" if that cannot be done."""
    if isinstance(tensor, np.ndarray):
        return "numpy"
    return str(tensor.device) if isinstance(tensor, torch.Tensor) and not tensor.is_meta else ""


def _on_device(device: str) -> tuple[str, Source | None]:
    kind = device.partition(":")[0]
    provider = sys.modules.get(f"torch_{kind}") or getattr(torch, kind, None)  # as torch_xla is named
    module = getattr(provider, "__name__", None) or type(provider).__module__
    is_plugin = module in sys.modules and module.partition(".")[0] not in ("torch", "builtins")
    if not is_plugin:
        return device, None
    return device, names.public(Source(module, "", getattr(sys.modules[module], "__file__", None) or ""))


@dataclass(frozen=True)
class Expectation:
    path: tuple[Any, ...] | None  # into the op's result
    argument: int | None  # or the place of the argument that it writes
    golden: torch.Tensor
    allowance: torch.Tensor
    dtype: torch.dtype | None
    overall: tuple[str, float] | None  # a statistic of the whole error, and its bound


@dataclass(frozen=True)
class Case:
    target: Target
    arguments: Sequence[Argument]
    args: Sequence[Any]  # with a Slot for each tensor
    kwargs: Mapping[str, Any]
    names: Sequence[str]  # of the positional arguments
    expectations: Sequence[Expectation] | None  # None: the test asks compmode for the verdict


# Where the error as a whole failed, the test asks for clearly less of it than was seen.
_BETTER = 0.8


def case_of(capture: Capture, result: Result, finding: Finding, declared: Declared, budget: int) -> Case:
    call, operands = capture.call, capture.inputs.operands
    if call.target is None:
        raise NoReproducer("its op cannot be imported")
    if any(margin.value.label == finding.stats.output for margin in capture.margins):
        raise NoReproducer("the fault lies outside its arguments")
    args, kwargs = capture.inputs.template.filled([Slot(place) for place in range(len(operands))])
    arguments = arguments_of(operands, budget)
    precision, compute, profile = (given.name if given else "" for given in declared)
    target = dataclasses.replace(call.target(), precision=precision, compute=compute, profile=profile)
    target = dataclasses.replace(
        target, source=names.public(target.source), golden=names.public(target.golden)
    )
    for place, origin in enumerate(target.backward.origins if target.backward else ()):
        if origin == "":
            raise NoReproducer("its forward took a tensor that is not torch's")
        if origin is not None:  # the run did not see whether the op changed it
            arguments[place] = Argument(arguments[place].values, *_on_device(origin), may_change=True)
    return Case(
        target,
        arguments,
        args,
        kwargs,
        call.argument_names,
        _expectations(result.runner, result.local or Local(Right()), finding, budget),
    )


def arguments_of(operands: list[Operand], budget: int) -> list[Argument]:
    """Host tensors with the device's strides and offsets, sharing storage where the device's do."""
    lengths: dict[object, int] = {}
    layouts = []
    for operand in operands:
        value, region = operand.value, operand.value.region
        if value.adapter is None:
            raise NoReproducer(f"{value.label} is in a layout of the device's own")
        strides, offset = (region.strides, region.offset) if region else (value.host.contiguous().stride(), 0)
        key = (region.key if region else id(operand), value.host.dtype)
        lengths[key] = max(lengths.get(key, 0), offset + span(value.host.shape, strides))
        layouts.append((key, strides, offset))
    if sum(lengths[key] * key[1].itemsize for key in {key for key, _, _ in layouts}) > budget:
        raise NoReproducer("its tensors would pass report_budget")
    storages = {key: torch.zeros(lengths[key], dtype=key[1]) for key, _, _ in layouts}
    arguments = []
    for operand, (key, strides, offset) in zip(operands, layouts, strict=True):
        view = storages[key].as_strided(operand.value.host.shape, strides, offset)
        assign(view, operand.value.host)
        may_change = operand.written or operand.consumed or operand.repacked
        arguments.append(
            Argument(view, *describe_type(operand.value.device, operand.value.adapter), may_change)
        )
    return arguments


def _expectations(runner: Runner, local: Local, finding: Finding, budget: int) -> list[Expectation] | None:
    """None if stored values cannot stand in for compmode's own verdict."""
    goldens = local.goldens
    if (
        goldens is None
        or finding.cause in ("rule", "view", "alias", "device")
        or local.by_user_checker
        or not goldens.variant.gives_values
    ):
        return None
    places = list(goldens.results)
    pairs = [runner.pair(place, goldens.results[place], goldens.variant.exact) for place in places]
    # The allowances take dozens of runs of the golden. Each has at least 4 bytes.
    saved = (pair.golden for place, pair in zip(places, pairs, strict=True) if place not in local.followed)
    if sum(golden.nbytes + 4 * golden.numel() for golden in saved) > budget:
        raise NoReproducer("its tensors would pass report_budget")
    allowances = rounding.allowances(pairs, runner.golden_runner(goldens, {}))
    expectations = []
    for place, pair, allowance in zip(places, pairs, allowances, strict=True):
        failed = pair.label == finding.stats.output
        if place in local.followed and not failed:
            continue  # the device had a choice here
        output = runner.call.outputs[place]
        overall = None
        if failed and finding.test == "change" and finding.allowance is not None:
            allowance = finding.allowance
        elif failed and finding.test != "worst":
            overall = (
                finding.test,
                _BETTER
                * runtime.overall_error(finding.test, pair.actual, tensors.as_real(pair.golden), allowance),
            )
        argument = output.input
        dtype = finding.dtype if failed else None
        expectations.append(
            Expectation(
                output.path if argument is None else None, argument, pair.golden, allowance, dtype, overall
            )
        )
    return expectations
