"""The helpers that each reproducer carries a copy of. They may use only torch and the standard library."""

import importlib
import os
import sys
from typing import Any

import torch


def find(module: str, name: str, file: str) -> Any:
    """Imports an object, from where it was if its module is not on the path."""
    if module == "__main__":
        module = os.path.splitext(os.path.basename(file))[0]
    if module not in sys.modules and file:
        root = file
        for _ in range(module.count(".") + 1 + file.endswith("__init__.py")):
            root = os.path.dirname(root)
        sys.path.append(root)
        if name and not hasattr(importlib.import_module(module), name.partition(".")[0]):
            del sys.modules[module]  # an installed one of the same name, as "kernels" is
            sys.path.insert(0, root)
    found: Any = importlib.import_module(module)
    for part in filter(None, name.split(".")):
        found = getattr(found, part)
    return found


def adapter_of(kind: Any) -> Any:
    """Takes an adapter's class, or a tensor type for which its library's backend has an adapter."""
    if hasattr(kind, "from_host"):
        return kind()
    backends = importlib.import_module("importlib.metadata").entry_points(group="compmode.backends")
    return backends[kind.__module__.partition(".")[0]].load().adapters[kind]


def indexed_update(method: str) -> Any:
    """`array.at[index].method(...)` as a function of the array, the index and the rest."""
    return lambda array, index, /, *args, **kwargs: getattr(array.at[index], method)(*args, **kwargs)


def on_host(value: Any, adapter: Any = None) -> torch.Tensor:
    if adapter is not None and not isinstance(value, torch.Tensor | int | float):
        value = adapter.to_host(value)
    if isinstance(value, float):
        return torch.tensor(value, dtype=torch.float64)
    return value.detach().cpu() if isinstance(value, torch.Tensor) else torch.tensor(value)


def part_of(result: Any, path: tuple[Any, ...]) -> Any:
    for key in path:
        result = getattr(result, key) if hasattr(result, "__dataclass_fields__") else result[key]
    return result


def backward_of(op: Any, outputs: Any, wanted: Any) -> Any:
    """A function of `(*grad_outputs, *inputs)`, which gives the gradients of the inputs at these paths."""

    def backward(*args: Any, **kwargs: Any) -> Any:
        gradients, inputs = args[: len(outputs)], (*args[len(outputs) :], *kwargs.values())
        leaves = {id(x): x.detach().requires_grad_() for x in (part_of(inputs, path) for path in wanted)}
        given = {key: x.clone() if x.is_contiguous() else x for key, x in leaves.items()}  # it may write them

        def swapped(value: Any, by_id: Any) -> Any:
            if isinstance(value, dict):
                return {key: swapped(item, by_id) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return type(value)(swapped(item, by_id) for item in value)
            return by_id.get(id(value), value)

        result = op(*swapped(args[len(outputs) :], given), **swapped(kwargs, given))
        result = result if isinstance(result, list | tuple) else (result,)
        pairs = [
            (part_of(result, path), g) for path, g in zip(outputs, gradients, strict=True) if g is not None
        ]
        ys, gs = zip(*((y, g) for y, g in pairs if y.requires_grad), strict=True)
        found = torch.autograd.grad(ys, list(leaves.values()), gs, materialize_grads=True)
        return swapped(inputs, dict(zip(leaves, found, strict=True)))

    return backward


def assert_unchanged(now: torch.Tensor, before: torch.Tensor) -> None:
    now, before = (x.contiguous().view(-1).view(torch.uint8) for x in (now, before))
    assert torch.equal(now, before), "the op changed an input"


def assert_within(output: torch.Tensor, golden: torch.Tensor, allowance: torch.Tensor) -> None:
    """The allowance is how far rounding can move each element of the golden."""
    output = torch.view_as_real(output.resolve_conj()) if output.is_complex() else output
    assert output.shape == golden.shape, f"shape {list(output.shape)}, expected {list(golden.shape)}"
    assert output.is_floating_point() == golden.is_floating_point(), f"wrong dtype {output.dtype}"
    if golden.is_floating_point():
        same = (output.double() == golden.to(output.dtype).double()) | (
            output.double().isnan() & golden.isnan()
        )
        right = same | ((output.double() - golden.double()).abs() <= allowance)
    else:
        right = (output.long() - golden.long()).abs() <= allowance
    wrong = (~right).nonzero()
    first = tuple(wrong[0].tolist()) if len(wrong) else ()
    assert not len(wrong), (
        f"{len(wrong)} of {golden.numel()} values are beyond rounding; at {list(first)}: "
        f"{output[first].item()}, expected {golden[first].item()} +- {allowance[first].item():.2g}"
    )


def overall_error(test: str, output: torch.Tensor, golden: torch.Tensor, allowance: torch.Tensor) -> float:
    """The error's slope against the golden, or its RMS, in units of the allowance."""
    output = torch.view_as_real(output.resolve_conj()) if output.is_complex() else output
    error = ((output.double() - golden.double()) / allowance).nan_to_num(0.0, 0.0, 0.0)
    size = (golden.double() / allowance).nan_to_num(0.0, 0.0, 0.0)
    if test == "slope":
        return abs(float((error * size).sum() / size.square().sum()))
    return float(error.square().mean().sqrt())
