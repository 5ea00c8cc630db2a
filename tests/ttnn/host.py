"""Helpers for kernels that run on host tensors."""

import itertools

import torch

import compmode
from tests.optional import needs

ttnn = needs("ttnn")

_numbers = itertools.count()


def tiled(values, dtype=ttnn.bfloat16):
    values = values.float() if values.is_floating_point() else values
    return ttnn.Tensor(tensor=values.contiguous(), data_type=dtype, layout=ttnn.TILE_LAYOUT)


def row_major(values, dtype=ttnn.bfloat16):
    return ttnn.Tensor(tensor=values.contiguous(), data_type=dtype)


def read(tensor):
    values = tensor.to_torch()
    return values.float() if values.is_floating_point() else values.long()


def overwrite(tensor, values):
    """Writes a row-major tensor in place, and returns it in a new wrapper as an in-place op does."""
    tensor.to_torch_with_padded_shape().copy_(values)
    return ttnn.Tensor(tensor)


def on_mesh(shards, shape=None, dtype=ttnn.bfloat16):
    return ttnn.from_host_shards(
        [tiled(x, dtype) for x in shards], ttnn.MeshShape(*shape or (1, len(shards)))
    )


def shards(tensor):
    return [read(shard) for shard in ttnn.get_device_tensors(tensor)]


def new_op(function, golden, name="op", **options):
    name = f"ttnn.made_for_tests.n{next(_numbers)}.{name}"
    return ttnn.register_python_operation(name=name, golden_function=golden, **options)(function)


def checked(function, *args, **kwargs):
    with compmode.comparison_mode() as run:
        function(*args, **kwargs)
    return run


def assert_passes(run, checked=1):
    assert run.ok, run.summary()
    assert run.checked == checked


def assert_caught(run, kind="value"):
    assert [culprit.kind for culprit in run.culprits] == [kind], run.summary()


def assert_unchecked(run, reason):
    assert not run.ok
    assert not run.mismatches
    assert reason in run.unchecked[0].reason


def with_one(values, wrong):
    values = values.clone()
    values.view(-1)[values.numel() // 3] = wrong
    return values


def randn(*shape):
    return torch.randn(*shape).bfloat16().float()
