"""The alarms that remain on PyTorch's CPU kernels are real: each kernel is far worse than it need be."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import compmode
from tests.faults import assert_blamed_if_inaccurate

ROOT = Path(__file__).parents[2]

INACCURATE = {
    "matrix_exp": (torch.linalg.matrix_exp, [(5, 5)]),
    "conv_transpose3d": (
        lambda x, w: F.conv_transpose3d(x.abs(), w.abs()),
        [(1, 2, 9, 9, 9), (2, 2, 7, 7, 7)],
    ),
    "grid_sample": (
        lambda x, grid: F.grid_sample(x, grid.clamp(-2, 2), "bicubic", "zeros", align_corners=False),
        [(2, 3, 5, 5), (2, 30, 30, 2)],
    ),
}


@pytest.mark.parametrize("name", INACCURATE)
def test_a_bfloat16_kernel_is_blamed_if_it_is_inaccurate(name):
    function, shapes = INACCURATE[name]
    inputs = [torch.randn(shape).bfloat16() for shape in shapes]
    exact = function(*(x.double() for x in inputs))
    with compmode.comparison_mode(devices="cpu") as run:
        own = function(*inputs)
    by_way_of_float32 = function(*(x.float() for x in inputs)).bfloat16()
    assert_blamed_if_inaccurate(run, own, by_way_of_float32, exact, times=5)


def test_fused_sgd_really_drops_its_write_in_16_bits():
    weight = torch.nn.Parameter(torch.ones(64, dtype=torch.bfloat16))
    weight.grad = torch.ones_like(weight)
    with compmode.comparison_mode(devices="cpu") as run:
        torch.optim.SGD([weight], lr=0.1, fused=True).step()
    assert bool(run.culprits) == bool((weight == 1).any())


def test_the_sweep_for_a_real_device_runs_on_the_simulator(python, tmp_path):
    arguments = [
        "--device",
        "sim",
        "--dtype",
        "float32",
        "--workers",
        "1",
        "--models",
        "llama_sampling",
        "--ops",
        "addmm",
        "topk",
    ]
    source = f"from benchmarks.device.__main__ import *\nif __name__ == '__main__': exit(main({arguments}))"
    result = python(source, PYTHONPATH=str(ROOT))
    assert result.returncode == 0, result.stdout + result.stderr
    rows = json.loads((tmp_path / "device-findings.json").read_text())
    # A model runs with its goldens on the CPU, and again with them on the device.
    assert [row["name"] for row in rows if row["checked"]] == [*["llama_sampling"] * 2, "addmm", "topk"]
