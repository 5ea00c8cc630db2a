import functools
import itertools

import numpy as np
import pytest
import torch

import compmode
import golden
from compmode.adapters import registry
from compmode.core import formats
from tests.faults import assert_blamed_if_inaccurate
from tests.libraries import array_samples as samples
from tests.optional import needs

jax = needs("jax")
special = needs("jax.scipy.special")
jnp, lax = jax.numpy, jax.lax


@pytest.fixture
def instrumented():
    with compmode.instrument(jax):
        yield


def normal(*shape, dtype="float32", seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape).astype(jnp.dtype(dtype)))


def names(dtype):
    modules = {"xp": jnp, "nn": jax.nn, "lax": lax, "special": special}
    return {**samples.arguments(jnp.array, getattr(jnp, dtype)), **modules, "weak": jnp.full(8, 0.3)}


def test_every_golden_agrees_with_the_library(instrumented, monkeypatch):
    from compmode.backends.jax.preset import PRESET

    calls = samples.calls("SHARED", "JAX", "SHARED_ONCE", "JAX_ONCE")
    complaints, reached = samples.run_each(calls, names("float32"), monkeypatch)
    assert not complaints
    assert {name for name, op in PRESET._ops.items() if op.preset} <= reached


@pytest.mark.parametrize(("dtype", "first"), [("bfloat16", 0), ("float16", 6)])
def test_a_share_of_them_agrees_in_16_bits(instrumented, monkeypatch, dtype, first):
    """Each new dtype compiles every op again, which is slow."""
    calls = itertools.islice(samples.calls("SHARED", "JAX"), first, None, 12)
    weak = ["tenths > 0.3, tenths == 0.3, tenths - 0.3, a + big, a * weak, tenths > weak, square @ square32"]
    assert not samples.run_each([*calls, *weak], names(dtype), monkeypatch)[0]


def test_a_wrong_element_is_caught_in_every_op(instrumented, monkeypatch):
    def spoil(array):
        values = np.array(array)
        first = values.flat[0]
        values.flat[0] = not first if values.dtype == bool else first * 2 + 3 if np.isfinite(first) else 1
        return jax.device_put(values)

    calls = samples.calls("SHARED", "JAX", "SHARED_ONCE", "JAX_ONCE")
    assert not samples.missed_faults(calls, names("float32"), jax.Array, spoil, monkeypatch)


def transformer(weights, tokens):
    def normed(x):
        return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)

    x = weights["embedding"][tokens]
    for qkv, out, up, down in weights["layers"]:
        q, k, v = (normed(x) @ qkv).reshape(2, -1, 3, 4, 16).transpose(2, 0, 3, 1, 4)
        scores = jnp.where(np.tri(24, dtype=bool), jnp.einsum("bhqd,bhkd->bhqk", q, k) / 4, -jnp.inf)
        x += (jax.nn.softmax(scores) @ v).swapaxes(1, 2).reshape(x.shape) @ out
        x += jax.nn.gelu(normed(x) @ up) @ down
    return jax.nn.log_softmax(normed(x) @ weights["embedding"].T)


def model_inputs(dtype):
    shapes = [(64, 192), (64, 64), (64, 128), (128, 64)]
    layers = [[normal(*shape, dtype=dtype, seed=layer) / 8 for shape in shapes] for layer in range(2)]
    tokens = jnp.asarray(np.random.default_rng(0).integers(0, 100, (2, 24)))
    return {"embedding": normal(100, 64, dtype=dtype) / 8, "layers": layers}, tokens


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_healthy_transformer_passes(instrumented, dtype):
    inputs = model_inputs(dtype)
    with compmode.comparison_mode() as run:
        checked = transformer(*inputs)
    assert run.ok, run.summary()
    assert run.checked > 60
    assert np.array_equal(checked, transformer(*inputs))


def test_a_fault_in_an_operator_is_named_with_its_line(monkeypatch):
    inputs, kind = model_inputs("float32"), type(normal(1))
    matmul = kind.__matmul__
    faulty = lambda a, b: matmul(a, b.at[-1].set(0) if b.shape == (128, 64) else b)  # noqa: E731
    monkeypatch.setattr(kind, "__matmul__", faulty)
    with compmode.instrument(jnp), compmode.comparison_mode() as run:
        transformer(*inputs)
    assert [culprit.op for culprit in run.culprits] == ["jax.Array.__matmul__"] * 2
    assert "@ down" in run.culprits[0].stack[-1].line


def test_the_alarm_on_a_long_16_bit_cumsum_is_real(instrumented):
    x = normal(8, 4096, dtype="float16")
    with compmode.comparison_mode() as run:
        sums = np.float64(jnp.cumsum(x, -1))
    exact, torchs = np.float64(x).cumsum(-1), torch.from_numpy(np.array(x)).cumsum(-1).numpy()
    assert_blamed_if_inaccurate(run, sums, torchs, exact, times=2)


@pytest.mark.parametrize("warm", [False, True])
def test_a_jitted_function_meets_the_guard_unless_it_is_one_op(warm):
    jitted, x = jax.jit(lambda x: jnp.tanh(x @ x)), normal(4, 4)
    if warm:
        jitted(x)
    with compmode.instrument(jax), compmode.comparison_mode() as run:
        with pytest.raises(compmode.FastDispatchError, match="as one op"):
            jitted(x)
        compmode.operation(jitted, name="right", golden=lambda x: (x @ x).tanh())(x)
        compmode.operation(jitted, name="wrong", golden=lambda x: (x * x).tanh())(x)
    assert [culprit.op for culprit in run.culprits] == ["wrong"]
    assert run.checked == 2
    assert not run.unchecked


def test_a_jit_inside_an_op_that_is_left_out_runs(instrumented):
    x = normal(4, 4)
    op = compmode.operation(jax.jit(lambda x: jnp.tanh(x @ x)), name="block", golden=lambda x: (x @ x).tanh())
    for options in ({"include": "*.exp"}, {"exclude": "block"}, {"steps": "1:2"}):
        with compmode.comparison_mode(**options) as run:
            op(x)
            run.step()
            jnp.exp(x)
        assert run.ok
        assert run.checked == 1


def test_with_jit_disabled_the_ops_inside_are_checked(instrumented):
    x = normal(4, 4)
    with jax.disable_jit(), compmode.comparison_mode() as run:
        jax.jit(lambda x: lax.scan(lambda x, _: (jnp.tanh(x @ x), None), x, length=2)[0])(x)
    assert run.ok
    assert run.checked == 4


@pytest.mark.parametrize("transform", ["jit", "grad", "vmap"])
def test_a_wrapped_op_under_tracing_meets_the_guard(transform):
    op, x = compmode.operation(lambda x: x.sum(), golden=torch.sum), normal(4, 4)
    with compmode.comparison_mode(), pytest.raises(compmode.FastDispatchError, match="JAX was tracing"):
        getattr(jax, transform)(op)(x)
    with compmode.instrument(jax), compmode.comparison_mode(), pytest.raises(compmode.FastDispatchError):
        getattr(jax, transform)(lambda x: (x * x).sum())(x)


def test_asking_for_a_shape_is_no_op(instrumented):
    with compmode.comparison_mode() as run:
        assert jax.eval_shape(lambda: jnp.ones((2, 3)).T * 2).shape == (3, 2)
    assert (run.checked, run.unchecked) == (0, [])


def test_a_gradient_function_is_checked_as_one_op(instrumented):
    x, gradient = normal(4, 4), jax.grad(lambda x: jnp.tanh(x @ x).sum())
    compmode.check(gradient, torch.func.grad(lambda x: (x @ x).tanh().sum()), x)
    with pytest.raises(compmode.MismatchError):
        compmode.check(gradient, torch.func.grad(lambda x: (x @ x.T).tanh().sum()), x)


def test_a_donated_input_is_judged_from_its_copy():
    step = compmode.operation(jax.jit(lambda x: x * 2, donate_argnums=0), golden=lambda x: x * 2)
    first = normal(4, 4) + 0
    with compmode.comparison_mode() as run:
        step(step(first))
    assert first.is_deleted()
    assert run.ok
    assert run.checked == 2


def test_nothing_that_xla_runs_goes_unlisted():
    early, x = jnp.exp, normal(4, 4)

    def body(x, _):
        return x, x

    with compmode.instrument(jax), compmode.comparison_mode() as run:
        early(x), lax.add(x, x), repr(x), x.shape, jnp.ndim(x), x.tolist(), jax.device_put(x)
        assert run.ok
        assert run.checked == 2
        jnp.kron(x, x), jnp.add.reduce(x), jax.image.resize(x, (2, 2), "nearest"), lax.scan(body, x[0], x)
        jnp.cumsum(x, 0, jnp.int4)
    listed = [entry.op for entry in run.unchecked]
    assert listed[:4] == ["jax.numpy.kron", "jax.jit(reduce)", "jax.jit(_resize)", "jax.lax.scan_p"]
    assert listed[4:] == ["jax.numpy.cumsum"]
    assert not run.mismatches


def test_jax_works_as_before_while_it_is_instrumented():
    def pooled(x):
        return lax.reduce_window(jnp.tanh(x.at[0].add(1)), -np.inf, lax.max, (2, 2)).sum()

    x, kinds = normal(4, 4), (jnp, lax, jax.nn, type(normal(1)), type(jax.jit(abs)))
    before = [{name: id(value) for name, value in vars(kind).items()} for kind in kinds]
    with compmode.instrument(jax):
        gradient = jax.jit(jax.grad(pooled))(x)
        assert np.array_equal(jax.vmap(jnp.sin)(x), jnp.sin(x))
        assert isinstance(jnp.add, jnp.ufunc)
    assert [{name: id(value) for name, value in vars(kind).items()} for kind in kinds] == before
    assert np.allclose(gradient, jax.grad(pooled)(x))


def test_64_bit_mode_is_judged_in_64_bits(instrumented):
    with jax.enable_x64(True), compmode.comparison_mode() as run:
        x = normal(4, 4, dtype="float64")
        jnp.exp(x @ x), jnp.exp(jnp.arange(3)), jnp.arange(3) * 2**40 / 3
        assert run.ok, run.summary()
        compmode.operation(lambda x: x.astype("float32").astype(float), golden=torch.clone)(x)
    assert len(run.culprits) == 1


SMALL_FLOATS = "bfloat16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e3m4 float8_e4m3b11fnuz"


@pytest.mark.parametrize("name", SMALL_FLOATS.split())
def test_every_code_crosses_without_loss(name):
    dtype = jnp.dtype(name)
    values = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    array = jax.device_put(values)
    adapter = registry.adapter_for(array)
    host = adapter.to_host(array)
    back = adapter.from_host(host, array)
    assert np.array_equal(host.float().numpy(), values.astype(np.float32), equal_nan=True)
    assert back.dtype == dtype
    assert np.array_equal(np.float32(back), np.float32(values), equal_nan=True)
    assert (adapter.number_format(array) or str(host.dtype)).endswith(name)


def test_repair_and_fallback_hand_on_jax_arrays():
    x = normal(4, 4, dtype="bfloat16")
    op = compmode.operation(functools.partial(jax.nn.softmax, axis=0), name="op", golden=golden.softmax)
    for options in ({"repair": True}, {"fallback": "op"}):
        with compmode.comparison_mode(**options):
            result = op(x)
        assert isinstance(result, jax.Array)
        assert result.dtype == x.dtype
        assert np.allclose(np.float32(result).sum(-1), 1, atol=0.01)


@pytest.mark.parametrize(
    ("platform", "precision", "expected"),
    [
        ("gpu", None, formats.TF32),
        ("tpu", None, formats.BFLOAT16),
        ("tpu", lax.Precision.HIGH, formats.TF32),
        ("gpu", "highest", None),
        ("tpu", (lax.Precision.HIGHEST, lax.Precision.DEFAULT), formats.BFLOAT16),
        ("gpu", lax.DotAlgorithmPreset.BF16_BF16_F32, formats.BFLOAT16),
    ],
)
def test_an_accelerators_matmul_precision(platform, precision, expected):
    from compmode.backends.jax import product_format

    assert product_format(platform, precision) is expected


def test_the_variables_switch_it_on(python):
    script = "from jax.numpy import arange, exp\nx = exp(arange(4.0))\nx @ x\n"
    done = python(script, COMPMODE="raise", COMPMODE_INSTRUMENT="jax.numpy")
    assert "compmode: ok. 3 op calls checked" in done.stderr, done.stderr


def test_instrumenting_lasts_though_its_result_is_dropped(python):
    done = python(
        "import gc, jax, compmode\n"
        "compmode.instrument(jax)\n"
        "gc.collect()\n"
        "with compmode.comparison_mode() as run:\n"
        "    jax.numpy.ones(3).at[1].add(2.0)\n"
        "print(run.ok, run.checked)\n"
    )
    assert done.stdout.strip() == "True 2", done.stderr
    assert "Exception" not in done.stderr
