# Found by compmode:
#
# user_kernels.relu is wrong (local, call 1, step 0)
#   write.py:91  add("shipped golden", checked(lambda: user.relu(x)))
#   float32[4]: 4 of 4 values are beyond rtol=1e-05, atol=1e-08; worst at [0]: 1.5, golden 1
#   the output is the golden plus 0.5

import importlib
import os
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

import compmode

DATA = Path(__file__).with_name('test_user_kernels_relu_checker_call_1.safetensors')

REPEATS = 10  # a race may not show every time


def test_op():
    op = find('user_kernels', 'relu', '/tmp/release/tests/release/user/user_kernels.py')
    op = op.apply if isinstance(op, type) else op
    data = load_file(DATA)
    for _ in range(REPEATS):
        storage0 = data['storage0'].view(torch.float32).to('cpu', copy=True)
        x0 = storage0.as_strided((4,), (1,), 0)
        compmode.check(op, find('golden._activation', 'relu', '/tmp/release/source/golden/_activation.py'), x0)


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
