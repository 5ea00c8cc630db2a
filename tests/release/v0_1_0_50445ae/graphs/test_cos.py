# Found by compmode:
#
# wrong: cos
#   output['cos'], float32[4]: 4 of 4 values are beyond rtol=1e-05, atol=1e-08; worst at [0]: 1.398, golden 0.932
#   the output is the golden times 1.5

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
    nodes['x'] = graph.placeholder('x')
    nodes['cos'] = graph.create_node('call_method', 'cos', (nodes['x'],), {}, 'cos')
    graph.output((nodes['cos'],))
    return torch.fx.GraphModule(torch.nn.Module(), graph)


def make_inputs():
    find('compmode.sim.device_module', '', '/tmp/release/source/compmode/sim/device_module.py')  # it provides the device
    data = load_file(DATA / "inputs.safetensors")
    return [
        data['x'].view(torch.float32).to('sim:0', copy=True).as_strided((4,), (1,), 0),
    ]


def test_graph():
    from compmode import checkers

    backend = find('user_kernels', 'backend', '/tmp/release/tests/release/user/user_kernels.py')
    with torch.set_grad_enabled(True):
        found = compmode.minimize(make_graph(), make_inputs(), backend, "block", checker=checkers.AllClose(rtol=1e-05, atol=1e-08))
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
