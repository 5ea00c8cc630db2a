import importlib
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import compmode
from compmode import sim
from compmode.repro import encoding
from compmode.repro.writing import file_name
from compmode.shrink.shrinking import shrink_file


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, device="sim")


def reproducer(folder, work, fault, **options):
    with compmode.comparison_mode(report=folder, **options) as run, fault:
        work()
    assert run.culprits[0].reproducer, run.summary()
    return Path(run.culprits[0].reproducer)


def replay(path):
    runpy.run_path(str(path))["test_op"]()


def matmul(dtype=torch.float32):
    return randn(40, 50, dtype=dtype) @ randn(50, 70, dtype=dtype)


@pytest.mark.parametrize(
    ("fault", "parameters", "work"),
    [
        ("tail_tile", {}, matmul),
        ("nan", {}, matmul),
        ("wrong_shape", {}, matmul),
        ("input_overwritten", {}, matmul),
        ("race", {}, matmul),
        ("scale", {"factor": 1.012}, lambda: matmul(torch.bfloat16)),
        (
            "narrow_accumulator",
            {"terms": 32},
            lambda: randn(30, 4096, dtype=torch.bfloat16) @ randn(4096, 30, dtype=torch.bfloat16),
        ),
        ("strides_ignored", {}, lambda: randn(8, 8).t() @ randn(8, 8)),
        ("offset_ignored", {"op": "exp"}, lambda: randn(9)[2:].exp()),
        ("write_dropped", {"op": "add_"}, lambda: (randn(8, 8).abs() + 1)[:, ::2].add_(5e-7)),
        ("wrong_dtype", {"op": "add"}, lambda: randn(9) + randn(9, dtype=torch.half)),
        ("int_narrowed", {}, lambda: torch.tensor([2**60], device="sim") + 1),
        (
            "mask_off_by_one",
            {},
            lambda: F.scaled_dot_product_attention(*randn(3, 1, 2, 9, 8), is_causal=True),
        ),
        ("nan_swallowed", {}, lambda: randn(9).log().clamp(0, float("inf"))),
        ("impossible_class", {}, lambda: torch.tensor([0.5, 0, 0.5], device="sim").multinomial(1)),
    ],
)
def test_fails_until_the_kernel_is_fixed(tmp_path, fault, parameters, work):
    path = reproducer(tmp_path, work, sim.fault(fault, **parameters))
    with pytest.raises(AssertionError), sim.fault(fault, **parameters):
        replay(path)
    replay(path)


def test_keeps_dtypes_strides_offsets_and_aliasing(tmp_path):
    x = randn(9, 9, dtype=torch.bfloat16)
    path = reproducer(tmp_path, lambda: x[1:, 2:5].t() @ x[:8], sim.fault("nan"))
    first, second = (
        argument.values for argument in encoding.load(path.with_suffix(".safetensors")).arguments
    )
    assert (first.dtype, first.stride(), first.storage_offset()) == (torch.bfloat16, (1, 9), 11)
    assert first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
    assert torch.equal(first, x.cpu()[1:, 2:5].t())


def test_an_aten_reproducer_needs_only_torch_and_safetensors(tmp_path, python):
    compmode.register_golden("aten.sin")(torch.cos)  # so that the CPU's own kernel is "wrong"
    with compmode.comparison_mode(devices="cpu", report=tmp_path) as run:
        torch.ones(3).sin()
    result = python(
        "import runpy, sys\nsys.modules['compmode'] = None\n"
        f"runpy.run_path({run.culprits[0].reproducer!r})['test_op']()"
    )
    assert "3 of 3 values are beyond rounding" in result.stderr


KERNELS = """
import compmode, torch

@compmode.operation(golden=lambda x, label: x * 2)
def double(x, label):
    return x * FACTOR
"""


def test_wrapped_op_and_text_that_stays_text(tmp_path, monkeypatch):
    (tmp_path / "my_kernels.py").write_text(KERNELS + "FACTOR = 3")
    monkeypatch.syspath_prepend(tmp_path)
    kernels = importlib.import_module("my_kernels")
    with compmode.comparison_mode(report=tmp_path / "report") as run:
        kernels.double(torch.ones(3).numpy(), "'''\"\"\"\r\nraise SystemExit # \\")
    with pytest.raises(AssertionError):
        replay(run.culprits[0].reproducer)
    assert "shrunk to: float32[1]" in shrink_file(Path(run.culprits[0].reproducer), 60)
    kernels.FACTOR = 2
    replay(run.culprits[0].reproducer)
    del sys.modules["my_kernels"]


def test_one_per_distinct_culprit_and_none_overwritten(tmp_path):
    for _ in range(2):
        reproducer(tmp_path, lambda: [matmul() for _ in range(3)], sim.fault("nan"))
    names = sorted(path.name for path in tmp_path.glob("repro/*.py"))
    assert names == ["test_aten_mm_nan_call_3.py", "test_aten_mm_nan_call_3_2.py"]


@pytest.mark.parametrize(
    ("fault", "options", "test"),
    [
        ("tail_tile", {}, "worst_element"),
        ("tail_tile", {"checker": "pcc"}, "checker"),
        ("wrong_shape", {}, "shape"),
        ("input_overwritten", {}, "corruption"),
    ],
)
def test_its_name_says_the_op_and_the_failed_test(tmp_path, fault, options, test):
    assert reproducer(tmp_path, matmul, sim.fault(fault), **options).name == f"test_aten_mm_{test}_call_3.py"


def test_any_op_gives_a_name_that_pytest_can_import():
    name = file_name("../é\n" * 200 + "<lambda>.x", "rms", 7)
    assert name == "test_lambda_x_rms_call_7"


def test_one_with_another_name_still_runs_and_shrinks(tmp_path):
    path = reproducer(tmp_path, matmul, sim.fault("nan"))
    old = path.with_name("test_call_3.py")
    old.write_text(path.read_text().replace(path.stem, old.stem))
    path.with_suffix(".safetensors").rename(old.with_suffix(".safetensors"))
    replay(old)
    with sim.fault("nan"):
        assert "test_call_3_shrunk.py" in shrink_file(old, 60)


def test_budget_and_ops_that_cannot_be_imported_are_said(tmp_path):
    with compmode.comparison_mode(report=tmp_path, report_budget="1 kB") as run, sim.fault("nan"):
        matmul()
        compmode.operation(golden=torch.neg)(lambda x: x + 0)(torch.ones(2))
    assert "would pass report_budget" in run.summary()
    assert "define it at the top level" in run.summary()
    assert (len(run.culprits), list(tmp_path.glob("repro/*"))) == (2, [])


def test_no_allowance_is_worked_out_for_a_reproducer_that_cannot_fit(tmp_path, monkeypatch):
    monkeypatch.delattr("compmode.judge.rounding.allowances")
    column, row = torch.randn(200, 1).to("sim"), torch.randn(1, 200).to("sim")
    with compmode.comparison_mode(report=tmp_path, report_budget="100 kB") as run, sim.fault("nan"):
        column @ row
    assert "would pass report_budget" in run.summary()


def shrunk(folder, work, fault):
    path = reproducer(folder, work, fault())
    with fault():
        text = shrink_file(path, 60)
    smaller = path.with_name(f"{path.stem}_shrunk.py")
    with pytest.raises(AssertionError), fault():
        replay(smaller)
    replay(smaller)
    return text, max(map(int, re.findall(r"\b\d+\b", text.splitlines()[1])))


def test_tail_tile_in_a_large_matmul_shrinks(tmp_path):
    text, largest = shrunk(
        tmp_path, lambda: randn(1000, 1000) @ randn(1000, 1000), lambda: sim.fault("tail_tile")
    )
    assert largest <= 64
    assert "only when the last dimension is not a multiple of 32 (argument 'mat2')" in text


@pytest.mark.parametrize(
    ("fault", "work", "said"),
    [
        (
            lambda: sim.fault("strides_ignored"),
            lambda: randn(50, 40).t() @ randn(50, 30),
            "only when non-contiguous (argument 'self')",
        ),
        (lambda: sim.fault("race", probability=0.5), matmul, "of 10 reruns: not deterministic"),
        (
            lambda: sim.fault("first_batch_only"),
            lambda: randn(9, 5, 6) @ randn(9, 6, 7),
            "dimension 0 is at least 2",
        ),
        (
            lambda: sim.fault("one_sided_padding"),
            lambda: F.conv2d(randn(2, 6, 20, 20), randn(8, 6, 3, 3), padding=1),
            "padding goes",
        ),
    ],
)
def test_triggers(tmp_path, fault, work, said):
    text, largest = shrunk(tmp_path, work, fault)
    assert said in text
    assert largest <= 32


def test_shrink_refuses_clearly(tmp_path):
    path = reproducer(tmp_path, matmul, sim.fault("nan"))
    with pytest.raises(compmode.CompmodeError, match="it is fixed"):
        shrink_file(path, 60)
    data = path.with_suffix(".safetensors")
    data.write_bytes(data.read_bytes()[:200])
    with pytest.raises(compmode.ConfigError, match="damaged"):
        shrink_file(path, 60)
