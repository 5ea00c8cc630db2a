# Found by compmode:
#
# jax.numpy.tanh is wrong (local, call 1, step 0)
#   write.py:101  work = lambda module=module, array=array: module.tanh(array)  # noqa: E731
#   float32[4]: 4 of 4 values are beyond rtol=1e-05, atol=1e-08; worst at [3]: 2, golden 0.964
#   the values equal those of argument 'x'

import importlib
import os
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

import compmode

DATA = Path(__file__).with_name('test_jax_numpy_tanh_checker_call_1.safetensors')

REPEATS = 10  # a race may not show every time


def test_op():
    adapter = find('compmode.backends.jax', 'JaxAdapter', '/tmp/release/source/compmode/backends/jax/__init__.py')()
    op = find('jax.numpy', 'tanh', '')
    op = op.apply if isinstance(op, type) else op
    data = load_file(DATA)
    for _ in range(REPEATS):
        storage0 = data['storage0'].view(torch.float32).to('cpu', copy=True)
        x0 = adapter.from_host(storage0.as_strided((4,), (1,), 0), None)
        compmode.check(op, find('compmode.backends.jax.preset', 'PRESET.goldens.jax_numpy_tanh', ''), x0)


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
