"""Verdicts on a model of the matrix unit: its published bit widths, and a running sum in bfloat16."""

import pytest
import torch
import torch.nn.functional as F

import compmode
from tests.ttnn.host import assert_caught, assert_passes, checked, randn, read, tiled, ttnn

PASSES = {"LoFi": 1, "HiFi2": 2, "HiFi3": 3, "HiFi4": 4}


def leading(values, bits):
    return (values.contiguous().view(torch.int32) & -(1 << 24 - bits)).view(torch.float32)


def matrix_unit(a, b, fidelity, wide_sums=False):
    (a_high, a_low), (b_high, b_low) = (
        (leading(x, high), leading(x, whole) - leading(x, high))
        for x, high, whole in ((a, 7, 11), (b, 5, 10))
    )
    passes = [(a_high, b_high), (a_high, b_low), (a_low, b_high), (a_low, b_low)][: PASSES[fidelity]]
    total = torch.zeros(len(a), b.shape[1])
    for start in range(0, len(b), 16):
        for left, right in passes:
            total += left[:, start : start + 16] @ right[start : start + 16]
            total = total if wide_sums else total.bfloat16().float()
    return total


def config(fidelity, **options):
    return ttnn.WormholeComputeKernelConfig(math_fidelity=getattr(ttnn.MathFidelity, fidelity), **options)


def multiplied(kernel, product, dtypes=(ttnn.bfloat16,) * 2, terms=256, **kwargs):
    kernel(ttnn.matmul, lambda a, b, **_: tiled(product(read(a), read(b)), dtypes[0]))
    return checked(
        ttnn.matmul,
        tiled(torch.randn(32, terms), dtypes[0]),
        tiled(torch.randn(terms, 64), dtypes[1]),
        **kwargs,
    )


@pytest.mark.parametrize("fidelity", PASSES)
@pytest.mark.parametrize(
    ("dtypes", "wide_sums"),
    [
        ((ttnn.bfloat16, ttnn.bfloat16), False),
        ((ttnn.bfloat16, ttnn.bfloat4_b), False),
        ((ttnn.bfloat8_b, ttnn.bfloat8_b), False),
        ((ttnn.float32, ttnn.float32), True),
    ],
    ids=str,
)
@pytest.mark.parametrize("terms", [32, 4096])
def test_a_healthy_product_passes_at_its_fidelity(kernel, fidelity, dtypes, wide_sums, terms):
    settings = config(fidelity, fp32_dest_acc_en=wide_sums)
    run = multiplied(
        kernel,
        lambda a, b: matrix_unit(a, b, fidelity, wide_sums),
        dtypes,
        terms,
        compute_kernel_config=settings,
    )
    assert_passes(run)


def test_less_fidelity_than_was_asked_for(kernel):
    def low(a, b):
        return matrix_unit(a, b, "LoFi")

    assert_caught(multiplied(kernel, low, compute_kernel_config=config("HiFi4")))
    assert_caught(multiplied(kernel, low, terms=32))
    assert_passes(multiplied(kernel, low, core_grid=ttnn.CoreGrid(x=2, y=2)))  # which lowers the default


def test_narrow_sums_where_wide_ones_were_asked_for(kernel):
    settings = config("HiFi4", fp32_dest_acc_en=True)
    assert_caught(multiplied(kernel, lambda a, b: matrix_unit(a, b, "HiFi4"), compute_kernel_config=settings))


def test_narrow_weights_do_not_excuse_a_wrong_product(kernel):
    assert_caught(multiplied(kernel, lambda a, b: a @ b * 1.05, (ttnn.bfloat16, ttnn.bfloat4_b)))


def test_a_dropped_tile_at_the_lowest_fidelity(kernel):
    run = multiplied(
        kernel, lambda a, b: a[:, 32:] @ b[32:], terms=4096, compute_kernel_config=config("LoFi")
    )
    assert_caught(run)


def rough_exp(x):
    """A straight line between powers of two, centred: up to 3% off."""
    whole = (x / torch.log(torch.tensor(2.0))).floor()
    return 2**whole * (1 + x / torch.log(torch.tensor(2.0)) - whole) * 0.97


def test_an_approximation_passes_only_where_it_was_asked_for(kernel):
    x = tiled(randn(32, 64))
    kernel(ttnn.exp, lambda x, **_: tiled(rough_exp(read(x))))
    assert_passes(checked(ttnn.exp, x, fast_and_approximate_mode=True))
    assert_caught(checked(ttnn.exp, x))

    kernel(ttnn.softmax, lambda x, **_: tiled((powers := rough_exp(read(x))) / powers.sum(-1, keepdim=True)))
    assert_passes(checked(ttnn.softmax, x))
    exact = config("HiFi4", math_approx_mode=False, fp32_dest_acc_en=True)
    assert_caught(checked(ttnn.softmax, x, compute_kernel_config=exact))
    kernel(ttnn.softmax, lambda x, **_: tiled(read(x).softmax(-1) * 1.2))
    assert_caught(checked(ttnn.softmax, x))


@pytest.mark.parametrize("weights", [ttnn.bfloat16, ttnn.bfloat8_b, ttnn.bfloat4_b], ids=str)
def test_a_healthy_network_does_not_drift_into_a_mismatch(kernel, weights):
    kernel(ttnn.matmul, lambda a, b: tiled(matrix_unit(read(a), read(b), "HiFi2")))
    kernel(ttnn.rms_norm, lambda x: tiled(F.rms_norm(read(x), (64,), eps=1e-12)))
    kernel(ttnn.silu, lambda x: tiled(F.silu(read(x))))
    kernel(ttnn.add, lambda a, b: tiled(read(a) + read(b)))
    with compmode.comparison_mode() as run:
        x = ttnn.from_torch(torch.randn(32, 64), ttnn.bfloat16, layout=ttnn.TILE_LAYOUT)
        for _ in range(4):
            up, down = (ttnn.from_torch(torch.randn(64, 64) / 8, weights, layout=x.layout) for _ in range(2))
            x = x + ttnn.silu(ttnn.rms_norm(x) @ up) @ down
        ttnn.to_torch(x)
    assert_passes(run, 30)


def with_narrow_sums(x, centred=False, gain=1.0):
    """A norm that adds its tiles in bfloat16, and has a reciprocal square root of 10 bits."""

    def mean(values):
        total = torch.zeros(len(values), 32)
        for tile in values.split(32, -1):
            total = (total + tile.bfloat16()).bfloat16().float()
        return (total.sum(-1, keepdim=True) / values.shape[-1]).bfloat16().float()

    x = x - mean(x) if centred else x
    return (x * leading(mean(x * x).rsqrt(), 10) * gain).bfloat16().float()


def assert_noticed(run, dtype):
    """Steps in the tensor's own format are imprecise, and narrower ones are wrong."""
    assert len(run.imprecise if dtype == ttnn.bfloat16 else run.culprits) == 1, run.summary()


@pytest.mark.parametrize("dtype", [ttnn.bfloat16, ttnn.float32], ids=str)
@pytest.mark.parametrize("width", [64, 4096])
def test_rms_norm_has_narrow_sums_by_default_whatever_its_dtype(kernel, dtype, width):
    x = tiled(torch.randn(32, width), dtype)
    kernel(ttnn.rms_norm, lambda x, **_: tiled(with_narrow_sums(read(x)), dtype))
    assert_passes(checked(ttnn.rms_norm, x))
    if width > 64:  # a sum of two tiles has little to lose
        wide = config("HiFi4", fp32_dest_acc_en=True)
        assert_noticed(checked(ttnn.rms_norm, x, compute_kernel_config=wide), dtype)
    kernel(ttnn.rms_norm, lambda x, **_: tiled(with_narrow_sums(read(x), gain=1.1), dtype))
    assert_caught(checked(ttnn.rms_norm, x))


@pytest.mark.parametrize("dtype", [ttnn.bfloat16, ttnn.float32], ids=str)
def test_layer_norm_has_wide_sums_by_default_whatever_its_dtype(kernel, dtype):
    x = tiled(torch.randn(32, 4096), dtype)
    kernel(ttnn.layer_norm, lambda x, **_: tiled(F.layer_norm(read(x), (4096,), eps=1e-12), dtype))
    assert_passes(checked(ttnn.layer_norm, x))
    kernel(ttnn.layer_norm, lambda x, **_: tiled(with_narrow_sums(read(x), centred=True), dtype))
    assert_noticed(checked(ttnn.layer_norm, x), dtype)
    assert_passes(checked(ttnn.layer_norm, x, compute_kernel_config=config("HiFi4", fp32_dest_acc_en=False)))
