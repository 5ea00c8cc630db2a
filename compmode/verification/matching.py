"""Pairs what a compiled model did with what its reference did, and checks count, dtype and shape."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from compmode.errors import Unverified
from compmode.verification import aliasing, failures, nests
from compmode.verification.config import VerifyConfig
from compmode.verification.running import Outcome, Reference, Taken
from compmode.verification.tape import Window

_SHOWN_PATHS = 6


@dataclass(frozen=True)
class Item:
    """One tensor of each model."""

    expected: torch.Tensor
    window: Window | None
    actual: torch.Tensor
    live: Any  # the compiled model's own object
    is_number: bool = False  # the reference gave a Python float, which is wider than what it came from


def pairing(expected: Mapping[str, Any], actual: Mapping[str, Any]) -> dict[str, str]:
    """By path where both models name their outputs, and otherwise in order."""
    if _go_by_path(expected, actual):
        return {label: label for label in expected if label in actual}
    return dict(zip(expected, actual, strict=False))


def _go_by_path(expected: Mapping[str, Any], actual: Mapping[str, Any]) -> bool:
    named = all(any("['" in label for label in side) for side in (expected, actual))
    are_attributes = all(label.startswith("output.") for label in (*expected, *actual))
    return named or are_attributes or expected.keys() == actual.keys()


def _require_same_gaps(own: Outcome, compiled: Outcome) -> None:
    """One model may leave out the Nones. If both give some, the outputs must have the same places."""
    gaps = nests.gaps(own.returned), nests.gaps(compiled.returned)
    wanted, found = ([place for place, is_none in enumerate(side) if not is_none] for side in gaps)
    if all(map(any, gaps)) and wanted != found and not _go_by_path(own.outputs, compiled.outputs):
        detail = f"places of outputs: it fills {found}, and the framework model {wanted}; the rest are None"
        raise failures.wrong("output", None, detail)


def matched(reference: Reference, compiled: Outcome, config: VerifyConfig) -> dict[str, Item]:
    """Checks all but values. Returns the tensors whose values are to be compared."""
    own = reference.outcome
    paired = pairing(own.outputs, compiled.outputs)
    if config.verify_size and not len(own.outputs) == len(compiled.outputs) == len(paired):
        raise failures.wrong("output", None, _other_outputs(own.outputs, compiled.outputs))
    if config.verify_size:
        _require_same_gaps(own, compiled)
    items: dict[str, Item] = {}
    for label, other in paired.items():
        items |= _compared(label, own.outputs[label], compiled.outputs[other], config, config.verify_dtype)
    if not config.verify_values:
        return {}
    if compiled.damaged:
        raise failures.wrong("", None, f"it wrote to {compiled.damaged}, which it may not", "corruption")
    for label, other in _paired_details(own, compiled).items():
        items |= _compared(label, own.details[label], compiled.details[other], config)
    changed = own.changed | compiled.changed
    for label in filter(changed.__contains__, own.state | compiled.state):
        if label in own.state and label in compiled.state:
            items |= _compared(f"{label} after the call", own.state[label], compiled.state[label], config)
        elif label.startswith("input["):
            which = "the framework model" if label in own.state else "the compiled model"
            raise failures.wrong(label, None, f"only {which} leaves {label} after the call")
    for name, found in compiled.gradients.items():
        label, wanted = f"the gradient of {name}", own.gradients[name]
        if wanted is not None and found is None and bool(wanted.value.any()):
            raise failures.wrong(label, None, f"it gives no gradient of {name}")
        if wanted is None and found is not None and bool(found.value.any()):
            raise failures.wrong(label, found.value, "the framework model gives none")
        if wanted is not None and found is not None:
            items[label] = _item(label, wanted, found, config)
    return items


def require_same_aliases(
    own: Outcome, compiled: Outcome, may_copy: bool, ignored: Collection[str] = ()
) -> None:
    """Of the outputs, and of the tensors that the call has left in the model or its inputs."""
    paired = pairing(own.outputs, compiled.outputs)
    actual = {label: x for label, x in compiled.footprints.items() if label not in compiled.outputs}
    actual |= {label: compiled.footprints[its] for label, its in paired.items() if its in compiled.footprints}
    expected = {label: x for label, x in own.footprints.items() if label not in ignored}
    if found := aliasing.difference(expected, actual, {*paired, *own.changed}, may_copy):
        raise failures.wrong(found[0], None, found[1])


def _paired_details(own: Outcome, compiled: Outcome) -> dict[str, str]:
    """One model may give an object's tensors alone, or the object at another path."""
    endings = [[label.partition(".")[2] for label in side.details] for side in (own, compiled)]
    if endings[0] == endings[1]:
        return dict(zip(own.details, compiled.details, strict=True))
    for one, other, which in ((own, compiled, "the framework model"), (compiled, own, "the compiled model")):
        objects = {label.partition(".")[0] for label in (*other.outputs, *other.details) if "." in label}
        for label, taken in one.details.items():
            if label not in other.details and taken.value is not None and label.partition(".")[0] in objects:
                raise failures.wrong(label, None, f"only {which} gives {label}")
    return {label: label for label in own.details if label in compiled.details}


def _compared(
    label: str, own: Taken, other: Taken, config: VerifyConfig, same_dtype: bool = False
) -> dict[str, Item]:
    expected, actual = own.value, other.value
    if isinstance(expected, torch.Tensor) and isinstance(actual, torch.Tensor):
        if same_dtype and actual.dtype != expected.dtype:
            raise failures.wrong_dtype(label, actual, expected)
        return {label: _item(label, own, other, config)}
    if torch.is_tensor(expected) or torch.is_tensor(actual) or _differs(label, expected, actual, config):
        raise failures.wrong(label, None, f"{label} is {_short(actual)}, and not {_short(expected)}")
    return {}


def _differs(label: str, expected: Any, actual: Any, config: VerifyConfig) -> bool:
    """For what is neither a tensor nor a number."""
    with contextlib.suppress(RuntimeError, ValueError):  # it compares tensors of its own
        if not config.verify_values or actual == expected:
            return False
    if type(actual) is type(expected) and not isinstance(actual, str | bytes | torch.dtype):
        raise Unverified(label, f"a {type(actual).__name__} cannot be compared")
    return True


def _item(label: str, own: Taken, other: Taken, config: VerifyConfig) -> Item:
    expected, actual = own.value, other.value
    if actual.shape != expected.shape:
        if config.verify_shape or (config.verify_values and actual.numel() != expected.numel()):
            raise failures.wrong_shape(label, actual, expected)
        actual = actual.reshape(expected.shape) if config.verify_values else actual
    if not (actual.is_floating_point() and expected.is_floating_point()) and actual.dtype != expected.dtype:
        common = torch.promote_types(actual.dtype, expected.dtype)
        return Item(expected.to(common), own.window, actual.to(common), other.live)
    return Item(expected, own.window, actual, other.live, isinstance(own.live, float))


def _other_outputs(expected: Mapping[str, Any], actual: Mapping[str, Any]) -> str:
    def listed(labels: Mapping[str, Any]) -> str:
        more = ", ..." if len(labels) > _SHOWN_PATHS else ""
        return f"{len(labels)} ({', '.join(list(labels)[:_SHOWN_PATHS])}{more})"

    what = "names" if len(expected) == len(actual) else "number"
    return f"{what} of outputs: it gives {listed(actual)}, and the framework model {listed(expected)}"


def _short(value: Any) -> str:
    return "a tensor" if isinstance(value, torch.Tensor) else repr(value)[:60]
