# Found by compmode:
#
# aten.multinomial.default is wrong (local, call 1, step 0)
#   write.py:84  add("rule", checked(lambda: probabilities.multinomial(1)), ["impossible_class"])
#   int64[1]: it breaks a rule of this op
#   a class of probability zero was drawn

import importlib
import os
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

import compmode

DATA = Path(__file__).with_name('test_aten_multinomial_rule_call_1.safetensors')

REPEATS = 10  # a race may not show every time


def test_op():
    find('compmode.sim.device_module', '', '/tmp/release/source/compmode/sim/device_module.py')  # it provides the device
    op = torch.ops.aten.multinomial.default
    data = load_file(DATA)
    for _ in range(REPEATS):
        storage0 = data['storage0'].view(torch.float32).to('sim:0', copy=True)
        x0 = storage0.as_strided((3,), (1,), 0)
        with compmode.comparison_mode('raise', devices=['sim'], require='aten.multinomial.default'):
            op(x0, 1)
            op(x0, 1)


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
