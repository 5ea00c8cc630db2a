"""Promises that hold for every exported function."""

import ast
import inspect
import pickle
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import golden

# A tuple stands for a random positive tensor of that shape.
CALLS = {
    "adaptive_avg_pool2d": [(1, 3, 3), 2],
    "attention": [(2, 2), (3, 2), (3, 2), (2, 3), 0.0, True],
    "avg_pool2d": [(1, 3, 3), 2],
    "batch_norm": [(3, 2), (2,), (2,), (2,), (2,), True],
    "conv1d": [(1, 1, 3), (2, 1, 2), (2,)],
    "conv2d": [(1, 1, 3, 3), (2, 1, 2, 2), (1, 1, 1, 2), 1, "same"],
    "conv_transpose1d": [(1, 1, 3), (1, 2, 2)],
    "conv_transpose2d": [(1, 1, 2, 2), (1, 2, 2, 2)],
    "cross_entropy": [(2, 3), torch.tensor([0, 2])],
    "dequantize": [(3,), (1,), 2],
    "embedding": [torch.tensor([0, 2]), (3, 2)],
    "geglu": [(3,), (3,)],
    "gelu": [(3,)],
    "group_norm": [(1, 4, 2), 2, (4,), (4,)],
    "layer_norm": [(2, 3), 3, (3,), (3,)],
    "linear": [(2, 3), (2, 3), (2,)],
    "log_softmax": [(3,)],
    "matmul": [(2, 3), (3,)],
    "max_pool2d": [(1, 3, 3), 2],
    "reglu": [(3,), (3,)],
    "relu": [(3,)],
    "rms_norm": [(2, 3), 3, (3,)],
    "rotary_embedding": [(2, 4), (2, 2), (2, 2)],
    "silu": [(3,)],
    "softmax": [(3,)],
    "swiglu": [(3,), (3,)],
}


def arguments(name, dtype):
    generator = torch.Generator().manual_seed(0)
    return [
        (torch.rand(a, dtype=dtype, generator=generator) + 0.5).requires_grad_()
        if isinstance(a, tuple)
        else a
        for a in CALLS[name]
    ]


@pytest.mark.parametrize("name", sorted(set(golden.__all__) - {"quantize"}))
def test_keeps_its_dtype_and_is_differentiable(name):
    function = getattr(golden, name)
    for dtype in (torch.float32, torch.float64):
        assert function(*arguments(name, dtype)).dtype == dtype
    assert torch.autograd.gradcheck(function, arguments(name, torch.float64))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: golden.relu(x, inplace=True),
        lambda x: golden.silu(x, inplace=True),
        lambda x: golden.embedding(torch.tensor([0, 1]), x, max_norm=0.1),
        lambda x: golden.batch_norm(x, x[0], x[1], training=True),
    ],
)
def test_does_not_write_where_torch_would(call):
    x = torch.tensor([[-1.0, 2.0], [3.0, 4.0]])
    call(x)
    assert x.tolist() == [[-1, 2], [3, 4]]


@pytest.mark.parametrize(
    "name",
    ["batch_norm", "cross_entropy", "embedding", "group_norm", "layer_norm", "relu", "rms_norm", "silu"],
)
def test_signature_is_torchs(name):
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(getattr(module, name)).parameters.values()]
        for module in (golden, F)
    )
    assert ours == theirs


def test_functions_pickle():
    assert pickle.loads(pickle.dumps(golden.conv2d)) is golden.conv2d


def test_imports_only_torch_and_the_standard_library():
    imported = set()
    for path in Path(golden.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                imported.add(node.module)
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names == {"torch"}
