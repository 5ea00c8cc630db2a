"""Attention against a loop over queries, and rotary embedding against complex multiplication."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import special

import golden


def rand(*shape):
    return torch.from_numpy(np.random.default_rng(shape).standard_normal(shape))


def attend(q, k, v, sees=lambda i, j: True, bias=None, scale=0.5):
    q, k, v = q.numpy(), k.numpy(), v.numpy()
    out = np.zeros((*q.shape[:-1], v.shape[-1]))
    for b, h, i in np.ndindex(q.shape[:-1]):
        group = h * k.shape[1] // q.shape[1]
        keys = [j for j in range(k.shape[2]) if sees(i, j)]
        if keys:
            scores = [
                q[b, h, i] @ k[b, group, j] * scale + (0 if bias is None else bias[i, j].item()) for j in keys
            ]
            out[b, h, i] = special.softmax(scores) @ v[b, group, keys]
    return out


Q, K, V = rand(2, 4, 3, 4), rand(2, 4, 5, 4), rand(2, 4, 5, 2)
MASK = torch.tensor([[0, 1, 1, 0, 1], [0, 0, 0, 0, 0], [1, 0, 1, 1, 0]], dtype=torch.bool)


@pytest.mark.parametrize(
    ("options", "sees"),
    [
        ({}, lambda i, j: True),
        ({"is_causal": True}, lambda i, j: j <= i),
        ({"is_causal": True, "align": "bottom_right"}, lambda i, j: j <= i + 2),
        ({"sliding_window": 2}, lambda i, j: j in (i - 1, i, i + 1)),
        ({"sliding_window": 2, "is_causal": True, "align": "bottom_right"}, lambda i, j: j in (i + 1, i + 2)),
        ({"attn_mask": MASK}, lambda i, j: MASK[i, j]),
        ({"attn_mask": MASK, "is_causal": True}, lambda i, j: MASK[i, j] and j <= i),
    ],
)
def test_masks(options, sees):
    assert_allclose(golden.attention(Q, K, V, **options), attend(Q, K, V, sees))


def test_additive_mask_and_scale():
    bias = rand(3, 5).masked_fill(~MASK, -np.inf)
    assert_allclose(
        golden.attention(Q, K, V, bias, scale=1.3), attend(Q, K, V, lambda i, j: MASK[i, j], bias, 1.3)
    )


@pytest.mark.parametrize("heads", [1, 2])
def test_grouped_query(heads):
    k, v = K[:, :heads], V[:, :heads]
    assert_allclose(golden.attention(Q, k, v, enable_gqa=True), attend(Q, k, v))


def test_fully_masked_row_has_zero_gradient():
    q = Q.clone().requires_grad_()
    golden.attention(q, K, V, MASK.double().log()).sum().backward()
    assert q.grad.isfinite().all()
    assert not q.grad[:, :, 1].any()


def test_nan_is_not_swallowed():
    assert golden.attention(Q * np.nan, K, V, is_causal=True).isnan().all()


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("per_feature", [False, True])
@pytest.mark.parametrize("rotary_dim", [None, 4])
def test_rotary_embedding(interleaved, per_feature, rotary_dim):
    x, width = rand(2, 3, 8), rotary_dim or 8
    angles = rand(3, width // 2)
    table, expected = torch.empty(3, width, dtype=torch.float64), x.numpy().copy()
    for pair in range(width // 2):
        a, b = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + width // 2)
        turned = (expected[..., a] + 1j * expected[..., b]) * np.exp(1j * angles[:, pair].numpy())
        expected[..., a], expected[..., b] = turned.real, turned.imag
        table[:, a] = table[:, b] = angles[:, pair]
    given = table if per_feature else angles
    out = golden.rotary_embedding(x, given.cos(), given.sin(), interleaved=interleaved, rotary_dim=rotary_dim)
    assert_allclose(out, expected)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: golden.attention(Q, K, V, dropout_p=0.1), "dropout_p"),
        (lambda: golden.attention(Q, K, V, align="left"), "align"),
        (lambda: golden.attention(Q, K, V, sliding_window=0), "sliding_window"),
        (lambda: golden.attention(Q, K, V, MASK.int()), "bool or floating"),
        (lambda: golden.attention(Q, K, V, MASK.T), "does not broadcast"),
        (lambda: golden.attention(Q, V, V), "head size"),
        (lambda: golden.attention(Q, K, Q), "one length"),
        (lambda: golden.attention(Q, K[:, :2], V[:, :2]), "enable_gqa"),
        (lambda: golden.attention(Q, K[:, :3], V[:, :3], enable_gqa=True), "must divide"),
        (lambda: golden.rotary_embedding(Q, Q, Q, rotary_dim=3), "even"),
        (lambda: golden.rotary_embedding(Q, rand(3), rand(3)), "ends in 2 or 4"),
        (lambda: golden.rotary_embedding(Q, V, V), "does not broadcast"),
    ],
)
def test_bad_input(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
