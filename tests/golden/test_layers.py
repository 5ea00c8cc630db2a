"""Activations, norms, products, embedding and loss against NumPy and SciPy formulas."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import special

import golden


def rand(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng((seed, *shape)).standard_normal(shape))


X = rand(2, 6, 4)
A = X.numpy()


def standardize(a, axis, eps=1e-5):
    return (a - a.mean(axis, keepdims=True)) / np.sqrt(a.var(axis, keepdims=True) + eps)


@pytest.mark.parametrize(
    ("plain", "gated", "options", "expected"),
    [
        (golden.relu, golden.reglu, {}, np.maximum(A, 0)),
        (golden.silu, golden.swiglu, {}, A * special.expit(A)),
        (golden.gelu, golden.geglu, {}, A * special.ndtr(A)),
        (
            golden.gelu,
            golden.geglu,
            {"approximate": "tanh"},
            A / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (A + 0.044715 * A**3))),
        ),
    ],
)
def test_activations(plain, gated, options, expected):
    up = rand(2, 6, 4, seed=1)
    assert_allclose(plain(X, **options), expected)
    assert_allclose(gated(X, up, **options), expected * up.numpy())


def test_softmax():
    assert_allclose(golden.softmax(X + 1000), special.softmax(A, -1))
    assert_allclose(golden.softmax(X, 1), special.softmax(A, 1))
    assert_allclose(golden.log_softmax(X * 1000), special.log_softmax(A * 1000, -1), atol=1e-12)
    assert_allclose(golden.log_softmax(X, 0), special.log_softmax(A, 0))


@pytest.mark.parametrize("function", [golden.softmax, golden.log_softmax])
def test_softmax_dtype_only_widens(function):
    assert function(X, dtype=torch.bfloat16).dtype == torch.float64
    assert function(X.float(), dtype=torch.float64).dtype == torch.float64


def test_products():
    w, b = rand(3, 4), rand(3)
    expected = (A[:, :, None] * w.numpy()).sum(-1)
    assert_allclose(golden.matmul(X, w.T), expected)
    assert_allclose(golden.linear(X, w, b), expected + b.numpy())


def test_layer_norm():
    w, b = rand(6, 4), rand(6, 4, seed=1)
    assert_allclose(
        golden.layer_norm(X, (6, 4), w, b, 0.1), standardize(A, (1, 2), 0.1) * w.numpy() + b.numpy()
    )
    assert_allclose(golden.layer_norm(X, 4), standardize(A, 2))


def test_rms_norm():
    w = rand(6, 4)
    expected = A / np.sqrt((A**2).mean((1, 2), keepdims=True) + 0.1) * w.numpy()
    assert_allclose(golden.rms_norm(X, (6, 4), w, 0.1), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_rms_norm_default_eps_ignores_the_dtype(dtype):
    tiny = torch.full((4,), 1e-4, dtype=dtype)
    assert_allclose(golden.rms_norm(tiny, 4), 1e-4 / np.sqrt(1e-8 + 2**-23), rtol=1e-6)


def test_group_norm():
    w, b = rand(6), rand(6, seed=1)
    expected = standardize(A.reshape(2, 3, 8), 2).reshape(A.shape) * w.numpy()[:, None] + b.numpy()[:, None]
    assert_allclose(golden.group_norm(X, 3, w, b), expected)


@pytest.mark.parametrize("training", [False, True])
def test_batch_norm(training):
    vectors = rand(6), rand(6, seed=1).exp(), rand(6, seed=2), rand(6, seed=3)
    mean, var, w, b = (v.numpy()[:, None] for v in vectors)
    expected = standardize(A, (0, 2), 0.1) if training else (A - mean) / np.sqrt(var + 0.1)
    assert_allclose(golden.batch_norm(X, *vectors, training, eps=0.1), expected * w + b)


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint32, torch.uint8])
def test_embedding(dtype):
    table, rows = rand(5, 3), [[4, 0], [2, 4]]
    expected = table.numpy()[np.array(rows)]
    indices = torch.tensor(rows, dtype=dtype)
    assert_allclose(golden.embedding(indices, table), expected)
    shrink = np.minimum(1, 0.5 / np.linalg.norm(expected, axis=-1, keepdims=True))
    assert_allclose(golden.embedding(indices, table, max_norm=0.5), expected * shrink, rtol=1e-6)


def test_embedding_gives_padding_no_gradient():
    table = rand(3, 1).requires_grad_()
    golden.embedding(torch.tensor([0, 1, 1, 2]), table, 2, sparse=True).sum().backward()
    assert table.grad.flatten().tolist() == [1, 2, 0]


def test_cross_entropy():
    logits, weight = rand(4, 3), rand(3).exp()
    target = torch.tensor([2, -100, 0, 1], dtype=torch.int32)
    surprise, w = -special.log_softmax(logits.numpy(), 1), weight.numpy()
    each = [
        0 if t < 0 else 0.8 * w[t] * surprise[n, t] + 0.2 * (w * surprise[n]).mean()
        for n, t in enumerate(target.tolist())
    ]
    for reduction, expected in {"none": each, "sum": sum(each), "mean": sum(each) / w.sum()}.items():
        assert_allclose(
            golden.cross_entropy(logits, target, weight, reduction=reduction, label_smoothing=0.2), expected
        )
    soft = special.softmax(rand(4, 3, seed=1).numpy(), 1)
    assert_allclose(golden.cross_entropy(logits, torch.from_numpy(soft)), (soft * surprise).sum(1).mean())


@pytest.mark.parametrize(
    ("function", "args", "cause"),
    [
        (golden.gelu, (X, "fast"), "approximate"),
        (golden.relu, (A,), "input must be a torch.Tensor, got ndarray"),
        (golden.swiglu, (X, X[0]), "one shape"),
        (golden.softmax, (X, 3), "out of range"),
        (golden.matmul, (X[0], X[0]), "6x4"),
        (golden.layer_norm, (X, 5), "normalized_shape"),
        (golden.group_norm, (X, 4), "num_groups=4"),
        (golden.batch_norm, (X, None, None), "training=True"),
        (golden.embedding, (torch.tensor([6]), X[0]), "index 6"),
        (golden.embedding, (X, X[0]), "integers"),
        (golden.cross_entropy, (X[0], torch.full((6,), 9)), "9 is out of bounds"),
    ],
)
def test_bad_input(function, args, cause):
    with pytest.raises(ValueError, match=f"golden.{function.__name__}: .*{cause}"):
        function(*args)
