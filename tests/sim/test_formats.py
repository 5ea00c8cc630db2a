"""Number formats, against values worked out from their definitions and against torch's own casts."""

import pytest
import torch
import torch.nn.functional as F

from compmode import sim
from compmode.errors import ConfigError


@pytest.mark.parametrize("name", ["bfloat16", "float16"])
def test_sixteen_bit_formats_match_a_cast(name):
    x = torch.randn(5000) * 2.0 ** torch.randint(-140, 125, (5000,))
    assert torch.equal(sim.quantize(x, name), x.to(getattr(torch, name)).float())


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("tf32", [1 + 2**-11, 1 + 3 * 2**-11, 2.0**100], [1, 1 + 2**-9, 2.0**100]),
        ("bfloat8_b", [64, 1.3, -0.4, 127.9], [64, 1, 0, 127]),
        ("bfloat4_b", [4, 1.3, -2.6, 7.9], [4, 1, -3, 7]),
        ("mxfp4", [7.9, 2.5, 0.3, -3.4, 5], [6, 2, 0.5, -3, 4]),
        ("mxfp8", [500, 17, 2**-9, 2**-11], [448, 16, 2**-9, 0]),
        ("mxfp8", [torch.inf, 1, 0], [torch.inf, 1, 0]),
    ],
)
def test_known_values(name, values, expected):
    result = sim.quantize(torch.tensor(values, device="sim"), name)
    assert (result.device.type, result.dtype, result.tolist()) == ("sim", torch.float32, expected)


@pytest.mark.parametrize(
    ("name", "block"), [("bfloat8_b", 16), ("bfloat4_b", 16), ("mxfp8", 32), ("mxfp4", 32)]
)
def test_an_outlier_flattens_only_its_own_block(name, block):
    x = torch.ones(2, 40)
    x[0, 0] = 2.0**30
    expected = x.clone()
    expected[0, 1:block] = 0
    assert torch.equal(sim.quantize(x, name), expected)


@pytest.mark.parametrize("op", [torch.matmul, F.conv2d])
def test_precision_rounds_operands(op):
    a, b = torch.randn(2, 2, 3, 20, 20, device="sim")
    exact, rounded = op(a, b), op(sim.quantize(a, "bfloat4_b"), sim.quantize(b, "bfloat4_b"))
    with sim.precision("bfloat4_b"):
        assert torch.equal(op(a, b), rounded)
    assert torch.equal(op(a, b), exact)
    assert not torch.equal(rounded, exact)


def test_bad_arguments():
    with pytest.raises(ConfigError, match="did you mean 'bfloat8_b'"), sim.precision("bfloat8b"):
        pass
    with pytest.raises(ConfigError, match="int64"):
        sim.quantize(torch.arange(3), "tf32")
