# Found by compmode:
#
# aten.mm.default is wrong (local, call 1, step 0)
#   __init__.py:90  print(printable(shrink_file(arguments.reproducer, seconds)))
#   float32[2, 1]: 2 of 2 values beyond rounding; worst at [0, 0]: 0, golden 1, allowed ±1.4e-06
#   the values are all zero

import importlib
import os
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

DATA = Path(__file__).with_name('test_aten_mm_worst_element_call_5_shrunk.safetensors')

REPEATS = 10  # a race may not show every time


def test_op():
    find('compmode.sim.device_module', '', '/tmp/release/source/compmode/sim/device_module.py')  # it provides the device
    op = torch.ops.aten.mm.default
    data = load_file(DATA)
    for _ in range(REPEATS):
        storage0 = data['storage0'].view(torch.float32).to('sim:0', copy=True)
        x0 = storage0.as_strided((2, 1), (1, 1), 0)
        storage1 = data['storage1'].view(torch.float32).to('sim:0', copy=True)
        x1 = storage1.as_strided((1, 1), (1, 1), 0)
        result = op(x0, x1)
        output = on_host(result)
        assert_within(output, data['golden0'], data['allowance0'])
        assert_unchanged(on_host(x0), data['storage0'].view(torch.float32).as_strided((2, 1), (1, 1), 0))
        assert_unchanged(on_host(x1), data['storage1'].view(torch.float32).as_strided((1, 1), (1, 1), 0))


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


def assert_unchanged(now: torch.Tensor, before: torch.Tensor) -> None:
    now, before = (x.contiguous().view(-1).view(torch.uint8) for x in (now, before))
    assert torch.equal(now, before), "the op changed an input"


def on_host(value: Any, adapter: Any = None) -> torch.Tensor:
    if adapter is not None and not isinstance(value, torch.Tensor | int | float):
        value = adapter.to_host(value)
    if isinstance(value, float):
        return torch.tensor(value, dtype=torch.float64)
    return value.detach().cpu() if isinstance(value, torch.Tensor) else torch.tensor(value)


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
