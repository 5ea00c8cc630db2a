"""Carried goldens whose conventions would make a healthy op look wrong, or a wrong one pass."""

import importlib
import runpy

import pytest
import torch
import torch.nn.functional as F

import compmode
from tests.ttnn.host import (
    assert_caught,
    assert_passes,
    assert_unchecked,
    checked,
    new_op,
    randn,
    read,
    row_major,
    tiled,
    ttnn,
)

# The op, its arguments, and what it means, written without TT-NN's golden.
CASES = {
    "a renamed keyword": lambda x, y: (
        ttnn.experimental.rotary_embedding,
        (tiled(x), tiled(y), tiled(y)),
        {"token_index": 3},
        (x + torch.cat((-x[..., 32:], x[..., :32]), -1)) * y[:, :, 3:4],
    ),
    "the op's own default": lambda x, y: (
        ttnn.group_norm,
        (tiled(x / 1024),),
        {"num_groups": 2},
        F.group_norm(x.movedim(3, 1) / 1024, 2, eps=1e-12).movedim(1, 3),
    ),
    "a row-major norm weight": lambda x, y: (
        ttnn.layer_norm,
        (tiled(x),),
        {"weight": row_major(y[0, 0, 0].view(1, 1, 2, 32))},
        F.layer_norm(x, (64,), y[0, 0, 0]),
    ),
    "a table of four dimensions": lambda x, y: (
        ttnn.embedding,
        (row_major(torch.tensor([[3, 1, 4]], dtype=torch.int32), ttnn.uint32), row_major(y)),
        {},
        y[0, :, [3, 1, 4]],
    ),
    "preprocessing": lambda x, y: (
        ttnn.pad,
        (tiled(x), [(0, 2), (1, 0)]),
        {"value": 7},
        F.pad(x, (1, 0, 0, 2), value=7),
    ),
    "a fused activation": lambda x, y: (
        ttnn.linear,
        (tiled(x), tiled(y.mT)),
        {"activation": "relu", "memory_config": ttnn.L1_MEMORY_CONFIG, "queue_id": 0},
        (x @ y.mT).relu(),
    ),
    "a comparison with a rounded scalar": lambda x, y: (
        ttnn.eq,
        (tiled(torch.where(x > 0, 0.1, x)), 0.1),
        {},
        (x > 0).float(),
    ),
    "a gradient": lambda x, y: (ttnn.tanh_bw, (tiled(y), tiled(x)), {}, y * (1 - x.tanh() ** 2)),
    "attention": lambda x, y: (
        ttnn.transformer.scaled_dot_product_attention,
        (tiled(x), tiled(y), tiled(y)),
        {},
        F.scaled_dot_product_attention(x, y, y, is_causal=True),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_conventions(kernel, case):
    op, args, kwargs, right = CASES[case](randn(1, 1, 32, 64), randn(1, 1, 32, 64))
    kernel(op, lambda *_, **__: tiled(right))
    assert_passes(checked(op, *args, **kwargs))
    kernel(op, lambda *_, **__: tiled(right.roll(1, -1)))
    assert_caught(checked(op, *args, **kwargs))


@pytest.mark.parametrize(
    ("op", "kwargs", "reason"),
    [
        (ttnn.eq, {"input_tensor_b": 1.0, "activations": [ttnn.UnaryOpType.NEG]}, "ignores activations"),
        (ttnn.moreh_mean, {"divisor": 3}, "ignores divisor"),
        (ttnn.gelu, {"fast_and_approximate_mode": True}, "table"),
        (ttnn.sigmoid, {"mode": ttnn.SigmoidMode.FastApproximate}, "table"),
        (
            ttnn.add,
            {"input_tensor_b": 1.0, "activations": [ttnn.UnaryWithParam(ttnn.UnaryOpType.GELU, 1)]},
            "table",
        ),
        (ttnn.bernoulli, {}, "not comparable"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_call_that_its_golden_does_not_cover_is_unchecked(kernel, op, kwargs, reason):
    kernel(op, lambda x, **_: x)
    assert_unchecked(checked(op, tiled(torch.rand(32, 32)), **kwargs), reason)


def test_a_registered_golden_covers_an_approximation(kernel):
    kernel(ttnn.gelu, lambda x, **_: tiled(read(x).relu()))
    compmode.register_golden("ttnn.gelu")(lambda x: x.relu())
    assert_passes(checked(ttnn.gelu, tiled(randn(32, 32)), fast_and_approximate_mode=True))


def test_only_the_defined_part_of_an_output_is_compared(kernel):
    x = randn(1, 1, 32, 64)
    statistics = randn(1, 1, 32, 32)
    kernel(ttnn.rms_norm_pre_all_gather, lambda _: tiled(statistics))
    assert_caught(checked(ttnn.rms_norm_pre_all_gather, tiled(x)))
    statistics[..., 0] = x.square().sum(-1)
    assert_passes(checked(ttnn.rms_norm_pre_all_gather, tiled(x)))


@pytest.mark.parametrize(
    ("indices", "is_right"), [([3, 2], True), ([0, 3], True), ([3, 1], False), ([3, 3], False)]
)
def test_tied_indices_may_be_any_of_the_right_ones(kernel, indices, is_right):
    chosen = row_major(torch.tensor([indices], dtype=torch.int16), ttnn.uint16)
    kernel(ttnn.topk, lambda *_: [row_major(torch.tensor([[5.0, 5.0]])), chosen])
    run = checked(ttnn.topk, row_major(torch.tensor([[5.0, 1.0, 5.0, 5.0]])), 2)
    (assert_passes if is_right else assert_caught)(run)


@pytest.mark.parametrize("dtype", [ttnn.uint8, ttnn.uint16, ttnn.uint32, ttnn.int32], ids=str)
def test_integers_are_exact(kernel, dtype):
    x = torch.randint(100, (32, 32), dtype=torch.int32)
    kernel(ttnn.typecast, lambda *_: tiled(x, dtype))
    assert_passes(checked(ttnn.typecast, tiled(x + 0.0), dtype))
    kernel(ttnn.add, lambda *_: tiled(2 * x + (x == 7), dtype))
    assert_caught(checked(ttnn.add, tiled(x, dtype), tiled(x, dtype)))


def test_an_ops_own_preprocessing_sees_the_tensors_and_gives_the_goldens_values():
    def preprocess(args, kwargs):
        return (ttnn.to_torch(args[0]), 2 if args[0].layout == ttnn.TILE_LAYOUT else 3), {}

    wrong = new_op(lambda x: tiled(-read(x)), torch.clone)
    double = new_op(lambda x: tiled(read(x) * 2), torch.mul, preprocess_golden_function_inputs=preprocess)
    x = tiled(randn(32, 32))
    run = checked(lambda: double(wrong(x)))
    assert [mismatch.level for mismatch in run.mismatches] == ["local", "global"]


def test_a_complex_tensor(kernel):
    real, imag = randn(32, 32), randn(32, 32)
    z = ttnn.complex_tensor(tiled(real), tiled(imag))
    kernel(ttnn.conj, lambda *_, **__: ttnn.complex_tensor(tiled(real), tiled(-imag)))
    assert_passes(checked(ttnn.conj, z))
    kernel(ttnn.conj, lambda *_, **__: z)
    assert_caught(checked(ttnn.conj, z))


def test_a_reproducer_fails_as_the_op_did(tmp_path, monkeypatch):
    (tmp_path / "my_ttnn_ops.py").write_text(
        "import torch, ttnn\n"
        "@ttnn.register_python_operation(name='ttnn.my_neg', golden_function=torch.neg)\n"
        "def my_neg(x):\n"
        "    return x\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    op = importlib.import_module("my_ttnn_ops").my_neg
    with compmode.comparison_mode(report=tmp_path / "report"):
        op(row_major(randn(8)))
    (script,) = tmp_path.glob("report/repro/*.py")
    with pytest.raises(AssertionError, match="8 of 8 values are beyond rounding"):
        runpy.run_path(str(script))["test_op"]()
