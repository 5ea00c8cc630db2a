"""Shadows and tensors are freed, and writes are told from corruption."""

import gc
import sys

import pytest
import torch

import compmode
from compmode.session import state
from tests.ttnn.host import (
    assert_caught,
    assert_passes,
    checked,
    new_op,
    overwrite,
    randn,
    read,
    row_major,
    ttnn,
)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def _raises(x):
    raise ValueError("no")


OPS = {
    "right": (torch.neg, torch.neg),
    "wrong": (torch.abs, torch.neg),
    "no golden": (torch.neg, None),
    "failing golden": (torch.neg, _raises),
}


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("case", OPS)
def test_a_dropped_tensor_is_gone_before_the_next_op_runs(case):
    function, golden = OPS[case]
    op = new_op(lambda x: row_major(function(read(x))), golden)
    x = row_major(randn(8))
    alone = sys.getrefcount(x)
    with compmode.comparison_mode():
        shadows = state.current().shadows
        op(x)
        assert sys.getrefcount(x) == alone + 1  # the one reference, which shows when the program drops it
        sizes = []
        for _ in range(20):
            x = op(x)
            sizes.append(len(shadows))
        assert max(sizes) <= 2
    assert sys.getrefcount(x) == alone


@pytest.mark.usefixtures("no_collector")
def test_check_keeps_no_tensor():
    x = row_major(randn(8))
    alone = sys.getrefcount(x)
    compmode.check(ttnn.reshape, torch.reshape, x, (2, 4))
    assert sys.getrefcount(x) == alone


def test_more_shadows_than_the_engine_keeps_for_unwatched_tensors():
    wrong = new_op(lambda x: x.reshape(x.shape), torch.neg)
    with compmode.comparison_mode() as run:
        first = wrong(row_major(randn(8)))
        others = [ttnn.zeros([1]) for _ in range(300)]
        ttnn.reshape(first, (2, 4))
    assert len(others) == 300
    assert [mismatch.level for mismatch in run.mismatches] == ["local", "global"]


def test_a_shadow_outlives_the_wrapper_that_an_in_place_op_replaced(kernel):
    kernel(ttnn.add_, lambda a, b: overwrite(a, read(a) - read(b)))
    a, b = row_major(randn(8, 8)), row_major(randn(8, 8))
    with compmode.comparison_mode() as run:
        a = ttnn.add_(a, b)
        ttnn.to_torch(a)
    assert [(m.op, m.level) for m in run.mismatches] == [("ttnn.add_", "local"), ("ttnn.to_torch", "global")]


WRITERS = {
    "add_": (ttnn.add_, lambda a, b: ((a, b), {}), 0, torch.add),
    "by keyword": (ttnn.add_, lambda a, b: ((), {"input_tensor_a": a, "input_tensor_b": b}), 0, torch.add),
    "output_tensor": (ttnn.neg, lambda a, b: ((a,), {"output_tensor": b}), 1, lambda a, b: -a),
    "its own output": (ttnn.add, lambda a, b: ((a, b), {"output_tensor": a}), 0, torch.add),
    "matmul": (ttnn.matmul, lambda a, b: ((a, a), {"optional_output_tensor": b}), 1, lambda a, b: a @ a),
    "copy": (ttnn.copy, lambda a, b: ((a, b), {}), 1, lambda a, b: a),
    "assign": (ttnn.assign, lambda a, b: ((a, b), {}), 1, lambda a, b: a),
    "softmax": (ttnn.softmax_in_place, lambda a, b: ((a,), {}), 0, lambda a, b: a.softmax(-1)),
    "gt_": (ttnn.gt_, lambda a, b: ((a, b), {}), 0, torch.gt),
    "upload": (ttnn.copy_host_to_device_tensor, lambda a, b: ((a, b), {}), 1, lambda a, b: a),
    "cache": (ttnn.fill_cache, lambda a, b: ((a, b, 0), {}), 0, lambda a, b: b),
}


@pytest.mark.parametrize("case", WRITERS)
@pytest.mark.parametrize("writes", [True, False])
def test_ops_that_write_an_argument(kernel, case, writes):
    op, arguments, place, function = WRITERS[case]
    pair = row_major(randn(1, 1, 8, 8)), row_major(randn(1, 1, 8, 8))

    def write(*_, **__):
        values = function(*map(read, pair)).float()
        result = overwrite(pair[place], values) if writes else row_major(values)
        return None if case == "upload" else result

    kernel(op, write)
    args, kwargs = arguments(*pair)
    (assert_passes if writes else assert_caught)(checked(op, *args, **kwargs))


def test_an_op_that_writes_an_input_unasked(kernel):
    kernel(ttnn.neg, lambda x: overwrite(x, -read(x)))
    assert_caught(checked(ttnn.neg, row_major(randn(8, 8))), "corruption")


def test_an_input_that_the_call_gives_up(kernel):
    def pool(x, *_, **__):
        pooled = row_major(read(x).amax(2, keepdim=True))
        overwrite(x, torch.zeros(1, 1, 4, 8))
        return pooled

    kernel(ttnn.max_pool2d, pool)
    window = (1, 2, 2, 8, (2, 2), (2, 2), (0, 0), (1, 1))
    assert_passes(checked(ttnn.max_pool2d, row_major(randn(1, 1, 4, 8)), *window, deallocate_input=True))
    assert_caught(checked(ttnn.max_pool2d, row_major(randn(1, 1, 4, 8)), *window), "corruption")
