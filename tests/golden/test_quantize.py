"""Quantization against Python's own rounding and a search of every float8 value."""

import math

import pytest
import torch

import golden


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32])
def test_integers_round_to_even_and_saturate(dtype):
    values = [-1e12, -1.25, -0.25, 0.25, 0.75, 1.25, 1.3, 1e12]
    limits = torch.iinfo(dtype)
    codes = golden.quantize(torch.tensor(values), 0.5, 3, dtype)
    assert codes.dtype == dtype
    assert codes.tolist() == [min(max(round(v / 0.5) + 3, limits.min), limits.max) for v in values]


def test_narrower_range_and_non_finite_values():
    x = torch.tensor([-math.inf, math.nan, 2.0, math.inf])
    assert golden.quantize(x, 1.0, 1, quant_min=-8, quant_max=7).tolist() == [-8, 1, 3, 7]
    assert golden.quantize(x, 1.0, dtype=torch.float8_e5m2).float().isnan().tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize(
    "dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz]
)
def test_float8_takes_the_nearest_finite_value(dtype):
    grid = [v for v in torch.arange(256, dtype=torch.uint8).view(dtype).tolist() if math.isfinite(v)]
    values = [-1e6, -3.3, 0.0, 0.0031, 0.7, 101.0, 1e6]
    nearest = [min(grid, key=lambda g, v=v: abs(g - v / 0.5)) for v in values]
    codes = golden.quantize(torch.tensor(values), 0.5, dtype=dtype)
    assert (codes.dtype, codes.tolist()) == (dtype, nearest)
    assert golden.dequantize(codes, 0.5).tolist() == [v * 0.5 for v in nearest]


@pytest.mark.parametrize(
    ("axis", "codes"), [(0, [[3, 5], [2, 3]]), (1, [[3, 1], [7, 3]]), (-1, [[3, 1], [7, 3]])]
)
def test_per_axis(axis, codes):
    x = torch.tensor([[2.0, 4.0], [6.0, 8.0]])
    scale, zero_point = torch.tensor([1.0, 2.0]), torch.tensor([1, -1])
    assert golden.quantize(x, scale, zero_point, axis=axis).tolist() == codes
    assert torch.equal(golden.dequantize(torch.tensor(codes), scale, zero_point, axis=axis), x)


def test_dequantize_subtracts_exactly():
    assert golden.dequantize(torch.tensor([0], dtype=torch.uint8), 2.0, 255).item() == -510
    assert golden.dequantize(torch.tensor([2**30 + 1], dtype=torch.int32), 1.0, 2**30).item() == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"scale": 0.0}, "positive"),
        ({"scale": torch.ones(3)}, "pass the axis"),
        ({"scale": torch.ones(3), "axis": 0}, "axis 0 has size 2"),
        ({"scale": 1.0, "axis": 2}, "axis 2 is outside"),
        ({"scale": 1.0, "dtype": torch.float16}, "dtype"),
        ({"scale": 1.0, "quant_max": 255}, "within torch.int8"),
    ],
)
def test_bad_input(options, cause):
    with pytest.raises(ValueError, match=cause):
        golden.quantize(torch.ones(2, 3), **options)
