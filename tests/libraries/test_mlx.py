import operator
import subprocess
import sys

import numpy as np
import pytest
import torch

import compmode
import golden
from compmode.backends.arrays import preset
from tests.faults import assert_blamed_if_inaccurate
from tests.libraries import array_samples as samples
from tests.optional import needs

mx = needs("mlx.core")
nn = needs("mlx.nn")


@pytest.fixture
def instrumented():
    mx.random.seed(0)
    with compmode.instrument(mx):
        yield


def normal(*shape, dtype="float32"):
    values = np.random.default_rng(len(shape)).normal(size=shape)
    return mx.array(values, getattr(mx, dtype))


def exactly(array):
    return np.array(array.astype(mx.float32), np.float64)


def names(dtype):
    given = samples.arguments(mx.array, getattr(mx, dtype))
    wide = given["wide"]
    packed = {"packed": mx.quantize(wide[:, :128]), "packed3": mx.quantize(wide[:, :64], 32, 3)}
    return {**given, **packed, "xp": mx, "nn": nn, "operator": operator}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_every_golden_agrees_with_the_library(instrumented, monkeypatch, dtype):
    from compmode.backends.mlx.preset import PRESET

    once = ("SHARED_ONCE", "MLX_ONCE") if dtype == "float32" else ()
    calls = samples.calls("SHARED", "MLX", *once)
    complaints, reached = samples.run_each(calls, names(dtype), monkeypatch)
    assert not complaints
    if once:
        assert {name for name, op in PRESET._ops.items() if op.preset} <= reached


def test_a_wrong_element_is_caught_in_every_op(instrumented, monkeypatch):
    def spoil(array):
        flat = array.reshape(-1)
        first = flat[:1]
        wrong = ~first if array.dtype == mx.bool_ else mx.where(mx.isfinite(first), first * 2 + 3, 1)
        return mx.concatenate([wrong.astype(array.dtype), flat[1:]]).reshape(array.shape)

    calls = samples.calls("SHARED", "MLX", "SHARED_ONCE", "MLX_ONCE")
    assert not samples.missed_faults(calls, names("float32"), mx.array, spoil, monkeypatch)


def test_the_bfloat16_softmax_fault_is_found_and_real(instrumented):
    x = normal(4, 4096, dtype="bfloat16")
    with compmode.comparison_mode() as run:
        precise = mx.softmax(x, axis=-1, precise=True)
        assert run.ok
        rough = mx.softmax(x, axis=-1)
    exact = torch.from_numpy(exactly(x)).softmax(-1)
    assert_blamed_if_inaccurate(run, exactly(rough), exactly(precise), exact, times=10)
    assert all((m.op, m.stack[-1].filename) == ("mlx.core.softmax", __file__) for m in run.culprits)
    assert np.allclose(exactly(precise).sum(-1), 1, atol=0.01)


@pytest.mark.parametrize(
    ("name", "dtype", "times", "listed_in"),
    [("erf", "float32", 3, "imprecise"), ("cumsum", "bfloat16", 10, "culprits")],
)
def test_the_other_alarms_on_its_cpu_kernels_are_real(instrumented, name, dtype, times, listed_in):
    """Each is many times further from the exact result than torch's own kernel is, in the same dtype."""
    x, axis = normal(8, 4096, dtype=dtype), [1] if name == "cumsum" else []
    with compmode.comparison_mode() as run:
        result = getattr(mx, name)(x, *axis)
    exact = torch.from_numpy(exactly(x))
    exact, torchs = (getattr(torch, name)(t, *axis) for t in (exact, exact.to(getattr(torch, dtype))))
    assert_blamed_if_inaccurate(run, exactly(result), torchs, exact, times, listed_in)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.rope = nn.RMSNorm(64), nn.RoPE(16)
        self.qkv, self.out = nn.Linear(64, 192), nn.Linear(64, 64)
        self.encoder = nn.TransformerEncoderLayer(64, 4, 128, activation=nn.gelu)

    def __call__(self, x, mask):
        q, k, v = self.qkv(self.norm(x)).reshape(2, -1, 3, 4, 16).transpose(2, 0, 3, 1, 4)
        scores = self.rope(q) @ self.rope(k).swapaxes(-1, -2) / 4 + mask
        mixed = mx.softmax(scores, axis=-1, precise=True) @ v
        x += nn.silu(self.out(mixed.transpose(0, 2, 1, 3).flatten(2)))
        return self.encoder(x, mask)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_healthy_transformer_passes(instrumented, dtype):
    model = nn.Module()
    model.embedding, model.blocks = nn.Embedding(100, 64), [Block(), Block()]
    model.set_dtype(getattr(mx, dtype))
    tokens = mx.random.randint(0, 100, (2, 24))

    def logits():
        mask = nn.MultiHeadAttention.create_additive_causal_mask(24, getattr(mx, dtype))
        x = model.embedding(tokens)
        for block in model.blocks:
            x = block(x, mask)
        return model.embedding.as_linear(x)

    with compmode.comparison_mode() as run:
        checked = logits()
    assert run.ok, run.summary()
    assert run.checked > 100
    assert mx.array_equal(checked, logits())


def test_a_function_held_since_before_is_checked():
    pool, held = nn.MaxPool2d(2), mx.softmax
    with compmode.instrument(mx), compmode.comparison_mode(require="mlx.core.max") as run:
        pool(normal(1, 4, 4, 3))
        held(normal(2, 4096, dtype="bfloat16"), axis=-1)
    assert [culprit.op for culprit in run.culprits] == ["mlx.core.softmax"]
    assert not run.unchecked


def test_an_op_with_no_golden_is_listed_and_can_be_given_one(instrumented):
    x = normal(4, 4)
    with compmode.comparison_mode() as run:
        mx.eval(mx.kron(x, x) + 1)
        x.tolist(), repr(x), x.shape, mx.result_type(x), mx.fast.rope
    assert [entry.op for entry in run.unchecked] == ["mlx.core.kron"]
    assert not run.ok
    with compmode.instrument(mx, goldens={"kron": torch.kron}), compmode.comparison_mode() as run:
        mx.kron(x, x)
    assert run.ok
    with compmode.instrument(nn, goldens={"gelu": golden.relu}), compmode.comparison_mode() as run:
        nn.GELU()(x)
    assert [culprit.op for culprit in run.culprits] == ["mlx.nn.gelu"]
    assert compmode.get_golden(mx.kron) is None
    with pytest.raises(compmode.ConfigError, match="did you mean 'softmax'"):
        compmode.instrument(mx, goldens={"softmx": golden.softmax})


def test_what_is_not_defined_is_not_judged(instrumented):
    x = normal(4)
    with compmode.comparison_mode() as run:
        x[mx.array([0, 0])] = mx.array([1.0, 2.0])
        (x * 1e20).astype(mx.int32)
    assert not run.mismatches
    assert [entry.op for entry in run.unchecked] == ["mlx.core.array.__setitem__", "mlx.core.array.astype"]


def test_undo_restores_everything():
    kinds = (mx, mx.array, type(mx.add), type(nn.relu))
    before = [dict(vars(kind)) for kind in kinds]
    with compmode.instrument(mx):
        assert mx.add is not before[0]["add"]
    assert [dict(vars(kind)) for kind in kinds] == before
    with pytest.raises(TypeError, match="immutable"):
        type(mx.add).anything = 1


@pytest.mark.parametrize("warm", [False, True])
def test_a_compiled_function_meets_the_guard_unless_it_is_one_op(warm):
    compiled, x = mx.compile(lambda x: mx.tanh(x @ x)), normal(4, 4)
    if warm:
        mx.eval(compiled(x))
    with compmode.instrument(mx), compmode.comparison_mode() as run:
        with pytest.raises(compmode.FastDispatchError, match="as one op"):
            compiled(x)
        compmode.operation(compiled, name="right", golden=lambda x: (x @ x).tanh())(x)
        compmode.operation(compiled, name="wrong", golden=lambda x: (x * x).tanh())(x)
    assert [culprit.op for culprit in run.culprits] == ["wrong"]
    assert run.checked == 2
    assert not run.unchecked


def test_a_wrapped_op_under_tracing_meets_the_guard():
    op = compmode.operation(lambda x: -x, golden=torch.neg)
    for transform in (mx.vmap, mx.compile):
        with compmode.comparison_mode(), pytest.raises(compmode.FastDispatchError, match="MLX was tracing"):
            transform(op)(normal(2, 3))


def test_with_compile_disabled_the_ops_inside_are_checked(instrumented):
    mx.disable_compile()
    try:
        with compmode.comparison_mode() as run:
            mx.compile(lambda x: mx.tanh(x @ x))(normal(4, 4))
    finally:
        mx.enable_compile()
    assert run.ok
    assert run.checked == 2


def test_under_grad_the_forward_is_checked_and_the_backward_listed(instrumented):
    def loss(x):
        return nn.relu(x @ x).sum()

    x = normal(4, 4)
    with compmode.comparison_mode() as run:
        gradient = mx.grad(loss)(x)
    assert run.checked == 3
    assert not run.mismatches
    assert not run.ok
    assert [entry.op for entry in run.unchecked] == ["mlx.transformed(loss)"]
    assert mx.array_equal(gradient, mx.grad(loss)(x))
    compmode.check(mx.grad(loss), torch.func.grad(lambda x: (x @ x).relu().sum()), x)


def test_repair_mends_the_output_and_keeps_the_gradient(instrumented):
    x = normal(4096, dtype="bfloat16")
    with compmode.comparison_mode(repair=True) as run:
        mended = mx.softmax(x)
        gradient = mx.grad(lambda x: mx.softmax(x)[0])(x)
    assert len(run.culprits) == 2
    assert abs(exactly(mended).sum() - 1) < 0.01
    assert gradient[0] > 0


def test_fallback_runs_the_golden_in_the_ops_place(instrumented):
    x = normal(4096, dtype="bfloat16")
    with compmode.comparison_mode(fallback="*.softmax,*.astype,*.__imul__"):
        result = mx.softmax(x)
        result *= 2
        wide = result.astype(mx.float32)
    assert (result.dtype, wide.dtype) == (mx.bfloat16, mx.float32)
    assert abs(exactly(wide).sum() - 2) < 0.02


def test_the_shadow_follows_updates_in_place(instrumented):
    x = normal(2, 4096, dtype="bfloat16")
    with compmode.comparison_mode() as run:
        total = mx.zeros((4096,), mx.bfloat16)
        before = +total
        total += mx.softmax(x, axis=-1)
        total[0] = 0
        total * 2, before * 2
    assert len(run.culprits) == 1
    assert [m.op.rpartition(".")[2] for m in run.mismatches[1:]] == ["__iadd__", "__setitem__", "__mul__"]


def test_an_update_that_was_not_seen_is_no_corruption():
    op, x = compmode.operation(lambda x: -x, golden=torch.neg), normal(3)
    with compmode.comparison_mode() as run:
        op(x)
        x += 1
        op(x)
        x += normal(2, 3)
        op(x)
    assert run.ok
    assert run.checked == 3


def test_a_narrowed_output_is_a_wrong_dtype(instrumented, monkeypatch):
    x, as_one_op = normal(4), preset.as_one_op
    narrowed = lambda result: result.astype(mx.bfloat16) if isinstance(result, mx.array) else result  # noqa: E731
    monkeypatch.setattr(preset, "as_one_op", lambda run, *args: as_one_op(lambda: narrowed(run(*args))))
    with compmode.comparison_mode() as run:
        mx.exp(x)
    assert "type promotion gives float32" in run.culprits[0].diagnosis


def test_every_bfloat16_crosses_without_loss():
    from compmode.adapters import registry

    bits = torch.arange(-(2**15), 2**15).short().view(256, 256)
    array = mx.array(bits.numpy()).view(mx.bfloat16).T
    adapter = registry.adapter_for(array)
    host = adapter.to_host(adapter.from_host(adapter.to_host(array), None))
    assert host.dtype == torch.bfloat16
    assert torch.equal(host.view(torch.int16), bits.T)


def test_the_variables_switch_it_on_and_the_reproducer_fails(python, tmp_path):
    script = (
        "import mlx.core as mx\n"
        "x = mx.sin(mx.arange(4096.0)).astype(mx.bfloat16)\n"
        "mx.softmax(x * 2, axis=-1)\n"
    )
    done = python(script, COMPMODE="log", COMPMODE_INSTRUMENT="mlx", COMPMODE_REPORT="report")
    assert "MISMATCH. 5 op calls checked, 1 failed locally" in done.stderr, done.stderr
    (reproducer,) = (tmp_path / "report").rglob("test_*.py")
    again = subprocess.run([sys.executable, "-m", "pytest", reproducer], capture_output=True, text=True)
    assert "values are beyond rounding" in again.stdout, again.stdout
