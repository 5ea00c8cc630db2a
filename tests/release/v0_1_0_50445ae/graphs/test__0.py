# Found by compmode:
#
# wrong: _0
#   output['_0'], float32[2]: 2 of 2 values beyond rounding; worst at [1]: 1.068, golden 0.7117, allowed ±7e-07
#   no pattern was found in the error

import importlib
import operator
import os
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

import compmode

DATA = Path(__file__).with_suffix("")


def make_graph():
    graph, nodes = torch.fx.Graph(), {}
    nodes['input_1'] = graph.placeholder('input_1')
    nodes['_0'] = graph.create_node('call_module', '0', (nodes['input_1'],), {}, '_0')
    graph.output((nodes['_0'],))
    return torch.fx.GraphModule(torch.load(DATA / "modules.pt", weights_only=False), graph)


def make_inputs():
    data = load_file(DATA / "inputs.safetensors")
    return [
        data['input_1'].view(torch.float32).to('cpu', copy=True).as_strided((4,), (1,), 0),
    ]


def test_graph():
    backend = find('user_kernels', 'backend', '/tmp/release/tests/release/user/user_kernels.py')
    with torch.set_grad_enabled(True):
        found = compmode.minimize(make_graph(), make_inputs(), backend, "block")
    assert found.ok, str(found)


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


if __name__ == "__main__":
    test_graph()
