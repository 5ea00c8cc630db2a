"""Ways in, verdicts on plain ops, and the guard."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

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
    with_one,
)

FAULTS = {
    "times 2": (lambda y: y * 2, "value"),
    "plus 100": (lambda y: y + 100, "value"),
    "one NaN": (lambda y: with_one(y, torch.nan), "structure"),
    "wrong shape": (lambda y: y.reshape(len(y) // 2, -1), "structure"),
}


def adding(fault=lambda y: y, dtype=ttnn.bfloat16):
    return new_op(lambda a, b: tiled(fault(read(a) + read(b)), dtype), torch.add)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_that_ttnns_own_mode_passes_is_caught(fault):
    a, b = (tiled(randn(256, 256), ttnn.float32) for _ in range(2))
    op, garbage = (adding(change, ttnn.float32) for change in (FAULTS[fault][0], torch.randn_like))
    with (
        ttnn.manage_config("enable_comparison_mode", True),
        ttnn.manage_config("comparison_mode_should_raise_exception", True),
    ):
        op(a, b)
        with pytest.raises(RuntimeError, match="pcc"):  # so its mode was on
            garbage(a, b)
    assert_caught(checked(op, a, b), FAULTS[fault][1])


@pytest.mark.parametrize("dtype", [ttnn.bfloat16, ttnn.bfloat8_b, ttnn.bfloat4_b], ids=str)
def test_the_same_faults_in_narrow_formats(dtype):
    a, b = (tiled(randn(64, 64), dtype) for _ in range(2))
    assert_passes(checked(adding(dtype=dtype), a, b))
    for fault, _ in FAULTS.values():
        assert len(checked(adding(fault, dtype), a, b).culprits) == 1


@pytest.mark.parametrize("dtype", [ttnn.float32, ttnn.bfloat16, ttnn.bfloat8_b, ttnn.bfloat4_b], ids=str)
@pytest.mark.parametrize("shape", [(64, 64), (2, 33, 47), (5,)])
def test_a_round_trip_is_right(dtype, shape):
    x = torch.randn(shape) * torch.logspace(-3, 3, shape[-1])[torch.randperm(shape[-1])]
    with compmode.comparison_mode() as run:
        back = ttnn.to_torch(ttnn.from_torch(x, dtype=dtype, layout=ttnn.TILE_LAYOUT))
    assert_passes(run, 2)
    assert torch.equal(back.float(), x) == (dtype == ttnn.float32)


@pytest.mark.parametrize("mask", [-torch.inf, torch.finfo(torch.float32).min, -1e9])
@pytest.mark.parametrize("dtype", [ttnn.bfloat16, ttnn.bfloat8_b, ttnn.bfloat4_b], ids=str)
def test_an_attention_mask_converts(mask, dtype):
    x = torch.full((32, 32), mask).triu(1)
    assert_passes(checked(ttnn.from_torch, x, dtype, layout=ttnn.TILE_LAYOUT))


def test_every_op_that_runs_on_the_host(tmp_path):
    x = torch.randn(2, 32, 64)
    with compmode.comparison_mode() as run:
        t = ttnn.to_layout(ttnn.from_torch(tensor=x, dtype=ttnn.bfloat16), ttnn.TILE_LAYOUT)
        t = ttnn.to_dtype(ttnn.to_dtype(t, ttnn.bfloat8_b), dtype=ttnn.float32)
        t = ttnn.reshape(ttnn.to_layout(t, ttnn.ROW_MAJOR_LAYOUT), ttnn.Shape([64, 64]))
        t = ttnn.unsqueeze_to_4D(ttnn.reshape(t, (-1, 32), memory_config=None))
        ttnn.dump_tensor(tmp_path / "t.tensorbin", t)
        ttnn.to_torch(ttnn.load_tensor(tmp_path / "t.tensorbin"), torch.float16, torch_rank=2)
        ttnn.deallocate(t)
        ttnn.as_tensor(x, ttnn.bfloat8_b, layout=ttnn.TILE_LAYOUT, preprocess=lambda x: x.mT * 2)
        ttnn.from_torch(x, spec=ttnn.TensorSpec(x.shape, ttnn.bfloat4_b, ttnn.TILE_LAYOUT))
        ttnn.from_torch(x, ttnn.bfloat8_b, layout=ttnn.TILE_LAYOUT, col_tilize=True)
        ttnn.from_torch(x.double(), ttnn.bfloat8_b, layout=ttnn.TILE_LAYOUT)
        ttnn.from_torch(x.numpy())
        ttnn.from_torch(x.abs() + 1, ttnn.fp8_e4m3)
        ttnn.from_torch(x > 0)
        ttnn.to_torch(ttnn.from_torch(torch.arange(-3, 9)))
        ttnn.from_torch(torch.arange(9), ttnn.uint16)
        ttnn.zeros([2, 3], dtype=ttnn.bfloat16)
        ttnn.full(ttnn.Shape([32, 32]), 0.3, ttnn.bfloat8_b, ttnn.TILE_LAYOUT)
        ttnn.arange(0, 10, 2)
    assert_passes(run, 23)


def test_ttnn_flushes_float8_subnormals_that_its_own_golden_keeps():
    x = torch.full((2, 2), 2.0**-7)
    assert torch.equal(ttnn.get_golden_function(ttnn.from_torch)(x, ttnn.fp8_e4m3), x)
    assert not read(ttnn.to_dtype(ttnn.from_torch(x, ttnn.fp8_e4m3), ttnn.float32)).any()
    assert_caught(checked(ttnn.from_torch, x, ttnn.fp8_e4m3))


def test_a_fault_in_the_packer_is_not_mirrored_by_the_golden(kernel):
    kernel(ttnn.to_dtype, lambda x, dtype: tiled(read(tiled(read(x), ttnn.bfloat4_b)), dtype))
    assert_caught(checked(ttnn.to_dtype, tiled(randn(32, 32)), ttnn.bfloat8_b))


def test_an_output_in_a_narrower_format_than_is_due():
    a = tiled(randn(32, 32))
    run = checked(adding(dtype=ttnn.bfloat8_b), a, a)
    assert_caught(run, "structure")
    assert "bfloat8_b" in run.culprits[0].diagnosis


def test_integers_where_floats_were_asked_for(kernel):
    kernel(ttnn.clone, lambda x, **_: tiled(read(x).int(), ttnn.int32))
    assert_caught(checked(ttnn.clone, tiled(randn(32, 32) * 9), dtype=ttnn.bfloat16), "structure")


def test_a_bad_call_raises_ttnns_own_error():
    with compmode.comparison_mode():
        with pytest.raises(TypeError, match="incompatible function arguments"):
            ttnn.conv2d(weight_tensor=row_major(randn(4)), conv_config=torch.nn.Linear(1, 1).state_dict)
        with pytest.raises(TypeError, match="incompatible function arguments"):
            ttnn.add(row_major(randn(4)), 1.0, activations=[ttnn.UnaryOpType.RELU], bogus=1)


def test_indexing_is_an_op(kernel):
    x = row_major(randn(4, 8))
    kernel(ttnn.view, lambda x, shape: x)
    assert_passes(checked(lambda: x[..., 2:6]))


def test_a_culprit_is_named_with_the_users_line_and_followed(kernel):
    kernel(ttnn.add, lambda a, b: tiled(read(a) - read(b)))
    a, b = tiled(randn(32, 32)), tiled(randn(32, 32))
    with compmode.comparison_mode() as run:
        ttnn.to_torch(a + b)
    assert [(m.op, m.level) for m in run.mismatches] == [("ttnn.add", "local"), ("ttnn.to_torch", "global")]
    assert run.culprits[0].stack[-1].line == "ttnn.to_torch(a + b)"


def test_an_op_with_no_golden_is_listed_and_the_ops_inside_it_are_checked():
    run = checked(new_op(lambda x: ttnn.reshape(x, (4, 8)), None), row_major(randn(32)))
    assert_unchecked(run, "no golden")
    assert run.checked == 1


@pytest.mark.parametrize("setting", [("enable_fast_runtime_mode", False), ("enable_comparison_mode", True)])
def test_nothing_is_checked_twice(setting):
    bare = new_op(lambda x: x, None)
    with (
        ttnn.manage_config(*setting),
        compmode.instrument(ttnn),
        compmode.comparison_mode(instrument="ttnn") as run,
    ):
        bare(ttnn.reshape(ttnn.from_torch(randn(32)), (4, 8)))
    assert (run.checked, [entry.count for entry in run.unchecked]) == (2, [1])


def test_the_patches_go_with_their_last_user():
    plain = ttnn.decorators.FastOperation.__call__
    with compmode.comparison_mode():
        instrumented = compmode.instrument(ttnn)
    assert ttnn.decorators.FastOperation.__call__ is not plain
    instrumented.undo()
    assert ttnn.decorators.FastOperation.__call__ is plain


@pytest.mark.parametrize("name", ["ttnn.multiply", "ttnn.mul", ttnn.mul], ids=["name", "alias", "op"])
def test_a_registered_golden_takes_the_place_of_ttnns(kernel, name):
    kernel(ttnn.mul, lambda a, b, **_: tiled(read(a) + read(b)))
    a, b = tiled(randn(32, 32)), tiled(randn(32, 32))
    assert_caught(checked(ttnn.mul, a, b))
    compmode.register_golden(name)(lambda x, y: x + y)
    assert_passes(checked(ttnn.mul, a, b, memory_config=ttnn.L1_MEMORY_CONFIG))


def test_instrument_takes_goldens(kernel):
    kernel(ttnn.experimental.rotate_half, lambda x: tiled(-read(x)))
    x = tiled(randn(32, 64))
    with compmode.instrument(ttnn, goldens={"experimental.rotate_half": torch.neg}):
        assert_passes(checked(ttnn.experimental.rotate_half, x))
    assert_unchecked(checked(ttnn.experimental.rotate_half, x), "no golden")
    with pytest.raises(compmode.ConfigError, match="softmax"):
        compmode.instrument(ttnn, goldens={"sofmax": torch.neg})


@pytest.mark.parametrize("name", ["begin_trace_capture", "execute_trace"])
def test_traces_are_refused(name):
    with compmode.comparison_mode(), pytest.raises(compmode.FastDispatchError, match=name):
        getattr(ttnn, name)(None)
    with compmode.instrument(ttnn), pytest.raises(TypeError):  # outside a run it reaches TT-NN
        getattr(ttnn, name)(None)


@pytest.mark.parametrize("option", [{"repair": True}, {"fallback": "ttnn.made_for_tests.*"}], ids=str)
def test_repair_and_fallback_hand_on_a_ttnn_tensor(option):
    a, op = tiled(randn(32, 32), ttnn.bfloat8_b), adding(torch.zeros_like, ttnn.bfloat8_b)
    with compmode.comparison_mode(**option):
        total = op(a, a)
    assert (total.dtype, total.layout) == (a.dtype, a.layout)
    assert torch.equal(read(total), read(a) * 2)


SCRIPT = """
import {imports}
import torch
@ttnn.register_python_operation(name="ttnn.wrong", golden_function=torch.neg)
def wrong(x):
    return ttnn.reshape(x, (4,))
print(type(wrong).__name__)
wrong(ttnn.from_torch(torch.randn(4)))
"""


@pytest.mark.parametrize(
    ("imports", "fast", "flags"),
    [("ttnn", True, []), ("torch, ttnn", False, []), ("ttnn, compmode", True, ["-S"])],
    ids=["ttnn first", "torch first, slow mode", "no start-up hook"],
)
def test_the_variable(imports, fast, flags, monkeypatch, tmp_path):
    monkeypatch.setenv("COMPMODE", "log")
    monkeypatch.setenv("TTNN_CONFIG_OVERRIDES", json.dumps({"enable_fast_runtime_mode": fast}))
    monkeypatch.setenv("PYTHONPATH", f"{Path(compmode.__file__).parents[1]}:{Path(ttnn.__file__).parents[1]}")
    command = [sys.executable, *flags, "-c", SCRIPT.format(imports=imports)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.split()[-1] == ("FastOperation" if fast else "Operation")
    assert done.stderr.count("ttnn.wrong is wrong (local, call 2,") == 1
    assert "leaked" not in done.stderr


def test_the_example(python):
    done = python((Path(__file__).parents[2] / "examples" / "with_ttnn.py").read_text())
    assert done.returncode == 0, done.stderr
    assert "ttnn.demo.scaled_add is wrong" in done.stderr
