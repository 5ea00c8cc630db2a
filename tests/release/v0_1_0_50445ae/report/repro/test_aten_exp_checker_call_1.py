# Found by compmode:
#
# aten.exp.default is wrong (local, call 1, step 0)
#   write.py:40  work()
#   float32[4]: 4 of 4 values are more than 4 ULP off; worst at [0]: 1.33, golden 1.449
#   the output is the golden times 0.918

import importlib
import os
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

import compmode

DATA = Path(__file__).with_name('test_aten_exp_checker_call_1.safetensors')

REPEATS = 10  # a race may not show every time


def test_op():
    find('compmode.sim.device_module', '', '/tmp/release/source/compmode/sim/device_module.py')  # it provides the device
    op = torch.ops.aten.exp.default
    data = load_file(DATA)
    for _ in range(REPEATS):
        storage0 = data['storage0'].view(torch.float32).to('sim:0', copy=True)
        x0 = storage0.as_strided((4,), (1,), 0)
        with compmode.comparison_mode('raise', devices=['sim'], require='aten.exp.default'):
            op(x0)
            op(x0)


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
