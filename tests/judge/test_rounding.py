import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._pytree import tree_map_only

import compmode
from benchmarks import zoo
from benchmarks.zoo.aten import graded_as_aten_op
from benchmarks.zoo.rules import Grade
from compmode import sim
from compmode.core import formats, tensors
from tests.faults import Replaced

DTYPES = st.sampled_from([torch.float64, torch.float32, torch.float16, torch.bfloat16])
SHAPES = st.tuples(st.integers(1, 40), st.integers(2, 90))
GOLDENS = st.sampled_from(
    [
        lambda x: x @ x.T,
        lambda x: x.sum(-1),
        lambda x: x.softmax(-1),
        lambda x: F.layer_norm(x, x.shape[-1:]),
        lambda x: F.gelu(x) * x.sigmoid(),
        lambda x: torch.from_numpy(x.double().numpy().cumsum(-1)).to(x.dtype),
    ]
)


def mismatch(kernel, reference, *args):
    try:
        compmode.check(kernel, reference, *args)
    except compmode.MismatchError as error:
        return error.mismatch
    return None


def sample(shape, dtype, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64).to(dtype)


@given(GOLDENS, SHAPES, DTYPES, st.integers(0, 999))
def test_pytorchs_own_and_correctly_rounded_results_pass(reference, shape, dtype, seed):
    x = sample(shape, dtype, seed)
    assert mismatch(reference, reference, x) is None
    assert mismatch(lambda x: reference(x.double()).to(dtype), reference, x) is None


@given(GOLDENS, SHAPES, DTYPES, st.integers(0, 999), st.sampled_from([torch.nan, torch.inf, 1000.0]))
def test_one_bad_element_is_found_wherever_it_is(reference, shape, dtype, seed, junk):
    x = sample(shape, dtype, seed)
    output = reference(x).contiguous()
    output.view(-1)[seed % output.numel()] = junk
    found = mismatch(lambda x: output, reference, x)
    assert found.stats.bad_count == 1
    assert found.stats.worst_index == tuple(
        map(int, torch.unravel_index(torch.tensor(seed % output.numel()), output.shape))
    )


@given(st.integers(-50, 50), st.sampled_from([torch.float32, torch.bfloat16]), st.sampled_from([1, 1.03]))
def test_verdict_does_not_depend_on_overall_scale(power, dtype, factor):
    a, b = (sample((24, 200), dtype, seed) * 2.0**power for seed in (1, 2))
    found = mismatch(lambda a, b: (a.unsqueeze(1) * b).sum(-1) * factor, lambda a, b: a @ b.T, a, b)
    assert (found is None) == (factor == 1)


@pytest.mark.parametrize("size", [16, 1_000_000])
def test_verdict_does_not_depend_on_size(size):
    x = sample((size,), torch.float16, 0)
    bump = torch.ones_like(x).index_fill(0, x.argmax(), 1.02)
    assert mismatch(lambda x: x * (1 / (1 + (-x).exp())), F.silu, x) is None
    assert mismatch(lambda x: F.silu(x) * bump, F.silu, x).stats.bad_count == 1


def test_deterministic_and_leaves_the_random_state_alone():
    x, before = sample((16, 64), torch.bfloat16, 0), torch.get_rng_state()
    first, second = (mismatch(lambda x: x.softmax(-1) * 1.1, lambda x: x.softmax(-1), x) for _ in range(2))
    assert first.stats == second.stats
    assert torch.equal(before, torch.get_rng_state())


def test_moves_must_be_exact():
    x = sample((8, 8), torch.bfloat16, 0)
    assert "exact" in mismatch(lambda x: torch.nextafter(x.T, x.T * 2), lambda x: x.T, x).detail


def test_truncation_passes_with_one_note(logged):
    @compmode.operation(golden=torch.exp)
    def truncating(x):
        return (x.float().exp().view(torch.int32) & -65536).view(torch.float32).bfloat16()

    with compmode.comparison_mode() as run:
        truncating(truncating(sample((500,), torch.bfloat16, 0) / 4))
    assert run.ok
    assert sum("one-sided" in message for message in logged[:-1]) == 1


@pytest.mark.parametrize(("value", "ok"), [(257.0, True), (1000.0, False)])
def test_saturation_only_where_the_golden_just_overflows(value, ok):
    x = torch.tensor([value], dtype=torch.float16)
    assert (mismatch(lambda x: (x * x).clamp(max=65504), torch.square, x) is None) is ok
    assert mismatch(torch.square, torch.square, x) is None


def test_complex_errors_are_relative_to_the_modulus():
    z = torch.randn(16, 16, dtype=torch.complex64)
    assert mismatch(lambda z: (z.unsqueeze(-1) * z).sum(1), lambda z: z @ z, z) is None
    assert mismatch(lambda z: z @ z.conj(), lambda z: z @ z, z).stats.bad_count > 200


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float32,
        torch.float16,
        torch.bfloat16,
        torch.float8_e4m3fn,
        torch.float8_e5m2,
        torch.float8_e4m3fnuz,
        torch.float8_e5m2fnuz,
    ],
)
def test_format_table_agrees_with_torch(dtype):
    format, limits = formats.of_dtype(dtype), torch.finfo(dtype)
    assert (format.tiny, format.largest) == (limits.tiny, limits.max)
    one = torch.ones(1).to(dtype)
    after = (one.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[dtype.itemsize]) + 1).view(dtype)
    assert tensors.ulp(torch.ones(1).double(), format).item() == after.double().item() - 1


@pytest.mark.parametrize("name", ["bfloat8_b", "bfloat4_b", "mxfp8", "mxfp4"])
def test_block_ulps_agree_with_the_simulator(name):
    x = torch.randn(50, 70) * torch.randn(50, 70).exp()
    in_ulps = (compmode.sim.quantize(x, name) - x).abs() / tensors.ulp(x, formats.named(name))
    assert 0.15 < in_ulps.mean() < 0.3
    assert in_ulps.max() <= 2  # the largest value of a block may saturate


def test_slice_of_the_zoo():
    trials = list(zoo.trials(seed=0, kernels=zoo.KERNELS[::2]))
    assert not [str(t) for t in trials if not t.kernel.faulty and zoo.flagged_by_compmode(t)]
    faulty = [t for t in trials if t.kernel.faulty]
    missed = [str(t) for t in faulty if not zoo.flagged_by_compmode(t)]
    assert len(missed) <= 0.01 * len(faulty), missed


def test_slice_of_the_zoo_as_aten_ops():
    kernels = [kernel for kernel in zoo.KERNELS if kernel.name.startswith(("gelu", "sgd", "topk"))]
    graded = [(t, grade) for t in zoo.trials(0, kernels) if (grade := graded_as_aten_op(t))]
    assert {t.kernel.faulty for t, _ in graded} == {True, False}
    assert not [str(t) for t, grade in graded if (grade is Grade.WRONG) != t.kernel.faulty]


def test_an_update_that_reaches_only_half_the_weights():
    def half(p, g):
        p[:2048] -= g[:2048] * 5e-7

    found = mismatch(
        compmode.operation(mutates="p")(half),
        lambda p, g: p - g * 5e-7,
        torch.rand(4096) + 1,
        torch.ones(4096),
    )
    assert "dropped" in found.diagnosis


def test_zeros_are_no_flush_beside_subnormals_that_were_kept():
    x = torch.full((64,), 1e-5, dtype=torch.float16)
    assert mismatch(torch.zeros_like, lambda x: x * 2, x) is None
    assert mismatch(lambda x: (x * 2).index_fill(0, torch.tensor(5), 0), lambda x: x * 2, x) is not None


def test_numpy_goldens_allow_long_sums_but_not_wrong_ties():
    x, halves = torch.rand(8, 2048).numpy(), torch.arange(-9, 9) + 0.5
    assert mismatch(lambda x: x.cumsum(-1), lambda x: x.numpy().cumsum(-1), x) is None
    assert mismatch(lambda x: (x + 0.5).floor(), lambda x: x.numpy().round(), halves) is not None


@pytest.mark.parametrize("mask", [-1e9, -1e30, torch.finfo(torch.float32).min])
def test_attention_over_rows_that_are_masked_whole(mask):
    def attention(query, key, value, bias):
        return (query @ key.mT / 8 + bias).softmax(-1) @ value

    given = (*torch.randn(3, 2, 40, 64), torch.zeros(40, 40).index_fill(0, torch.arange(5), mask))
    compmode.check(attention, attention, *given)
    with pytest.raises(compmode.MismatchError):
        compmode.check(lambda *args: attention(*args) * 1.001, attention, *given)


def test_a_golden_with_a_number_for_a_tensor_gets_a_verdict():
    for golden in (lambda x: torch.xlogy(x, 0.75), lambda x: x * ((x > 0) & True)):
        with pytest.raises(compmode.MismatchError):
            compmode.check(lambda x: x + 3, golden, torch.rand(64).bfloat16())


@pytest.mark.parametrize("mask", [-torch.inf, -1e30])
def test_rows_that_the_golden_leaves_unattended_must_be_zero(mask):
    def attention(scores, values, hidden, mask=-torch.inf):
        return (scores.masked_fill(hidden, mask).softmax(-1) @ values).nan_to_num()

    scores, values = torch.randn(2, 32, 32).bfloat16()
    op = compmode.operation(golden=attention)(
        lambda s, v, h: attention(s.float(), v.float(), h, mask).bfloat16()
    )
    with compmode.comparison_mode() as run:
        op(scores, values, (torch.arange(32) < 5)[:, None])
    assert run.ok == (mask == -torch.inf)


@pytest.mark.parametrize(("shape", "dim"), [((768, 48, 16), 2), ((16, 30_000), 0)])
def test_weight_norm_sums_over_all_axes_but_one(shape, dim):
    def step(device):
        v = torch.randn(shape, device=device, requires_grad=True)
        weight = torch._weight_norm(v, torch.norm_except_dim(v.detach(), 2, dim).requires_grad_(), dim)
        weight.backward(torch.randn_like(weight))

    with compmode.comparison_mode(devices="cpu", require="aten._weight_norm_interface_backward") as run:
        step("cpu")
    assert run.ok, run.summary()
    with sim.fault("scale", "_weight_norm_interface", factor=1.001), compmode.comparison_mode() as run:
        step("sim")
    assert [culprit.op for culprit in run.culprits] == ["aten._weight_norm_interface.default"]


@pytest.mark.parametrize("op", [lambda x: torch.cdist(x.T, -x.T.flip(0), p=1), lambda x: x.renorm(2, 1, 1.0)])
def test_an_opaque_op_may_add_a_long_sum_term_by_term(op):
    with compmode.comparison_mode(devices="cpu") as run:
        op(torch.randn(40_000, 8))
    assert run.ok, run.summary()


def test_fused_attention_as_a_golden_allows_for_the_order_of_its_sums():
    """Smooth values, as under a positional encoding, make the running sum far larger than the total."""
    query, key = torch.randn(2, 1, 4, 256, 32) / 4
    value = torch.linspace(-1, 1, 256)[:, None] * torch.rand(1, 4, 1, 32)

    def one_by_one(query, key, value):
        weights = (query @ key.mT / 32**0.5).softmax(-1)
        return sum(weights[..., n, None] * value[..., n, None, :] for n in range(256))

    compmode.check(one_by_one, F.scaled_dot_product_attention, query, key, value)


def test_uninitialised_memory_that_holds_nan_by_chance_convicts_nobody():
    def golden(x):
        torch.use_deterministic_algorithms(x.dtype != torch.float64)  # which fills it with NaN
        try:
            return torch.empty_like(x)
        finally:
            torch.use_deterministic_algorithms(False)

    compmode.check(lambda x: torch.full_like(x, torch.nan), golden, torch.randn(37, 100).bfloat16())


def test_ties_may_fall_either_way_where_only_float64_gives_a_finite_golden():
    def golden(x):
        return (x * x / (1 + x * x)).topk(3)

    def kernel(x, order):
        return (1 / (1 + 1 / (x * x)))[order], torch.tensor(order)

    x = torch.tensor([2.0, 3e20, 2.0, 0.5]).bfloat16()
    for order in ([1, 0, 2], [1, 2, 0]):
        compmode.check(functools.partial(kernel, order=order), golden, x)
    assert mismatch(functools.partial(kernel, order=[1, 0, 3]), golden, x)
    assert mismatch(golden, golden, x)


DENSE = {
    "linalg_inv_ex": lambda a: torch.linalg.inv(torch.linalg.qr(a).Q),
    "_linalg_solve_ex": lambda a: torch.linalg.solve(a + 30 * torch.eye(len(a)).roll(1, 0), a[:, :8]),
    "linalg_pinv": lambda a: torch.linalg.pinv(a[:, :8]),
    "linalg_matrix_exp": lambda a: torch.matrix_exp(a - a.T),
}


@pytest.mark.parametrize("name", DENSE)
def test_dense_linear_algebra_passes_unless_it_is_as_coarse_as_tf32(name):
    a = sample((128, 128), torch.float32, 0)
    with compmode.comparison_mode(devices="cpu") as run:
        DENSE[name](a)
    assert run.ok, run.summary()
    packet = getattr(torch.ops.aten, name)
    op = packet.atol_rtol_tensor if name == "linalg_pinv" else packet.default
    coarse = Replaced(op, lambda x, *args, **kwargs: op(x.half().float(), *args, **kwargs))
    with coarse, compmode.comparison_mode(devices="cpu", diagnose=0) as run:
        DENSE[name](a)
    assert [culprit.op for culprit in run.culprits] == [str(op)]


@pytest.mark.parametrize(
    "program",
    [
        lambda: torch.logit(torch.tensor([0.0, 0.3, 1.0]), 1e-6),
        lambda: torch.empty(200, 200, dtype=torch.float16).uniform_(-1e-5, 1e-5),
        lambda: F.binary_cross_entropy((torch.randn(64, 32) * 8).sigmoid(), torch.rand(64, 32).round()),
    ],
    ids=["a rounded bound", "a subnormal bound", "targets at their bounds"],
)
def test_values_at_the_ends_of_their_range_pass(program):
    with compmode.comparison_mode(devices="cpu") as run:
        program()
    assert run.ok, run.summary()


def gradient(loss_of, x):
    return torch.autograd.grad(loss_of(x.requires_grad_()), x)


def pixels(*shape):
    return (torch.randn(shape).cumsum(-1) * 6 + 150).clamp(0, 255).round() / 255


def bias_gradient():
    x, weight = torch.rand(8, 3, 64, 64), torch.randn(3, 3, 3, 3) / 10
    return gradient(lambda bias: F.l1_loss(F.conv2d(x, weight, bias, padding=1), x), torch.zeros(3))


AS_MODELS_HAVE_THEM = {
    "native_batch_norm": lambda: F.batch_norm(torch.randn(4096, 64).relu(), None, None, training=True),
    "convolution_backward": bias_gradient,
    "_softmax": lambda: F.pad(torch.randn(4, 10_000), (0, 22_000)).softmax(-1),
    "index_add": lambda: torch.zeros(100, 16).index_add(0, torch.randint(100, (20_000,)), pixels(20_000, 16)),
    "_fft_c2c": lambda: torch.fft.fft2(torch.rand(3, 128, 128).cfloat()),
}


@pytest.mark.parametrize("name", AS_MODELS_HAVE_THEM)
def test_equal_terms_and_peaked_spectra_pass_and_hide_no_wrong_scale(name):
    with compmode.comparison_mode(devices="cpu") as run:
        AS_MODELS_HAVE_THEM[name]()
    assert run.ok, run.summary()
    op = getattr(torch.ops.aten, name).default
    scaled = Replaced(op, lambda *args: tree_map_only(torch.Tensor, lambda x: x * 1.05, op(*args)))
    with scaled, compmode.comparison_mode(devices="cpu", diagnose=0) as run:
        AS_MODELS_HAVE_THEM[name]()
    assert [culprit.op for culprit in run.culprits] == [str(op)]


def test_a_long_scan_that_fails_makes_no_square_matrix():
    x, op = torch.rand(2, 200_000), torch.ops.aten.cumsum.default
    with Replaced(op, lambda *args: op(*args) * 1.1), compmode.comparison_mode(devices="cpu") as run:
        x.cumsum(-1)
    assert run.culprit_count == 1
