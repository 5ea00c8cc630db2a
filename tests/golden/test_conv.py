"""Convolution and pooling against loops over their definitions."""

import itertools
import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import special

import golden


def rand(*shape):
    return torch.from_numpy(np.random.default_rng(shape).standard_normal(shape))


def correlate(x, w, b=None, stride=(1, 1), pads=(0, 0, 0, 0), dilation=(1, 1), groups=1):
    x, w = np.pad(x.numpy(), ((0, 0), (0, 0), pads[:2], pads[2:])), w.numpy()
    outputs, channels, kh, kw = w.shape
    rows = range(0, x.shape[2] - dilation[0] * (kh - 1), stride[0])
    columns = range(0, x.shape[3] - dilation[1] * (kw - 1), stride[1])
    y = np.zeros((len(x), outputs, len(rows), len(columns)))
    for n, o, i, j in np.ndindex(y.shape):
        first = o // (outputs // groups) * channels
        patch = x[n, first : first + channels, rows[i] :: dilation[0], columns[j] :: dilation[1]]
        y[n, o, i, j] = (patch[:, :kh, :kw] * w[o]).sum() + (0 if b is None else b[o].item())
    return y


def scatter(x, w, b, stride, padding, extra, groups, dilation):
    x, w = x.numpy(), w.numpy()
    size = [
        (x.shape[2 + a] - 1) * stride[a] + (w.shape[2 + a] - 1) * dilation[a] + 1 + extra[a] for a in (0, 1)
    ]
    y = np.zeros((len(x), w.shape[1] * groups, *size))
    for (n, c, i, j), (o, p, q) in itertools.product(np.ndindex(x.shape), np.ndindex(w.shape[1:])):
        channel = c // (x.shape[1] // groups) * w.shape[1] + o
        row, column = i * stride[0] + p * dilation[0], j * stride[1] + q * dilation[1]
        y[n, channel, row, column] += x[n, c, i, j] * w[c, o, p, q]
    return (
        y[..., padding[0] : size[0] - padding[0], padding[1] : size[1] - padding[1]]
        + b.numpy()[:, None, None]
    )


X, W, B = rand(2, 4, 6, 7), rand(6, 4, 3, 2), rand(6)
NHWC = X.permute(0, 2, 3, 1)
SIZES = {"batch_size": 2, "input_height": 6, "input_width": 7}


@pytest.mark.parametrize(
    ("padding", "stride", "dilation", "pads"),
    [
        (0, (1, 1), (1, 1), (0, 0, 0, 0)),
        (1, (2, 1), (1, 2), (1, 1, 1, 1)),
        ((2, 1), (1, 3), (2, 1), (2, 2, 1, 1)),
        ([1, 2, 3, 0], (2, 2), (1, 1), (1, 2, 3, 0)),
        ("valid", (1, 1), (1, 1), (0, 0, 0, 0)),
        ("same", (1, 1), (2, 1), (2, 2, 0, 1)),
        ("same", (2, 4), (1, 1), (0, 1, 0, 0)),
    ],
)
@pytest.mark.parametrize("groups", [1, 2])
def test_conv2d(padding, stride, dilation, pads, groups):
    w = W[:, : 4 // groups]
    expected = correlate(X, w, B, stride, pads, dilation, groups)
    assert_allclose(golden.conv2d(X, w, B, stride, padding, dilation, groups), expected)


@pytest.mark.parametrize(
    ("activation", "formula"),
    [
        ("relu", lambda y: np.maximum(y, 0)),
        ("relu6", lambda y: np.clip(y, 0, 6)),
        ("gelu", lambda y: y * special.ndtr(y)),
        ("gelu_tanh", lambda y: y * special.expit(math.sqrt(8 / math.pi) * (y + 0.044715 * y**3))),
        ("silu", lambda y: y * special.expit(y)),
        ("sigmoid", special.expit),
        ("tanh", np.tanh),
        (torch.abs, np.abs),
    ],
)
def test_activation_follows_the_bias(activation, formula):
    assert_allclose(golden.conv2d(X, W, B, activation=activation), formula(correlate(X, W, B)), atol=1e-12)


def test_nhwc_and_unbatched():
    expected = correlate(X, W, B).transpose(0, 2, 3, 1)
    assert_allclose(golden.conv2d(NHWC, W, B, layout="NHWC"), expected)
    assert_allclose(golden.conv2d(NHWC[1], W, B, layout="NHWC"), expected[1])


@pytest.mark.parametrize("x", [NHWC, NHWC.reshape(1, 1, 84, 4)])
def test_flattened_form(x):
    expected = correlate(X, W, B, (2, 2)).transpose(0, 2, 3, 1).reshape(1, 1, 12, 6)
    assert_allclose(golden.conv2d(x, W, B.view(1, 1, 1, 6), 2, **SIZES), expected)


def test_extra_returns():
    bias = B.view(1, 1, 1, 6)
    out, size, weights = golden.conv2d(
        NHWC, W, bias, return_output_dim=True, return_weights_and_bias=True, **SIZES
    )
    assert (out.shape, size) == ((1, 1, 48, 6), (4, 6))
    assert weights[0] is W
    assert weights[1] is bias
    assert golden.conv2d(X, W, return_output_dim=True)[1:] == ((4, 6),)
    _, (weight, no_bias) = golden.conv2d(X, W, return_weights_and_bias=True)
    assert weight is W
    assert no_bias is None


@pytest.mark.parametrize(("padding", "pads"), [(1, (1, 1)), ((2, 0), (2, 0)), ("same", (1, 1))])
def test_conv1d(padding, pads):
    x, w = X[:, :, :1], W[:, :2, :1]
    expected = correlate(x, w, B, (1, 2), (0, 0, *pads), (1, 2), 2)[:, :, 0]
    assert_allclose(golden.conv1d(x[:, :, 0], w[:, :, 0], B, 2, padding, 2, 2), expected)


def test_transposed():
    x, w = rand(2, 4, 3, 4), rand(4, 3, 2, 3)
    options = ((2, 3), (1, 2), (1, 0), 2, (2, 1))
    assert_allclose(golden.conv_transpose2d(x, w, B.view(1, 1, 1, 6), *options), scatter(x, w, B, *options))
    expected = scatter(x[:, :, :1], w[:, :, :1], B, (1, 3), (0, 1), (0, 2), 2, (1, 2))[:, :, 0]
    assert_allclose(golden.conv_transpose1d(x[:, :, 0], w[:, :, 0], B, 3, 1, 2, 2, 2), expected)


def over_windows(reduce, x, rows, columns):
    cells = [[reduce(x[..., r, c], axis=(-2, -1)) for c in columns] for r in rows]
    return np.array(cells).transpose(2, 3, 0, 1)


def spans(starts, size, step=1):
    return [slice(start, start + size, step) for start in starts]


def padded(fill):
    return np.pad(X.numpy(), ((0, 0), (0, 0), (1, 1), (1, 1)), constant_values=fill)


def test_max_pool():
    assert_allclose(golden.max_pool2d(X, 2), over_windows(np.max, X.numpy(), *[spans((0, 2, 4), 2)] * 2))
    out, indices = golden.max_pool2d(X, 2, 2, 1, 2, ceil_mode=True, return_indices=True)
    assert_allclose(out, over_windows(np.max, padded(-np.inf), *[spans((0, 2, 4, 6), 3, 2)] * 2))
    assert torch.equal(X.flatten(2).gather(2, indices.flatten(2)), out.flatten(2))
    assert golden.max_pool2d(torch.ones(1, 2, 2), 2, return_indices=True)[1].item() == 0


@pytest.mark.parametrize(
    ("options", "reduce", "fill"),
    [
        ({}, np.mean, 0),
        ({"count_include_pad": False}, np.nanmean, np.nan),
        ({"divisor_override": 1}, np.sum, 0),
    ],
)
def test_avg_pool(options, reduce, fill):
    expected = over_windows(reduce, padded(fill), *[spans((0, 2, 4, 6), 3)] * 2)
    assert_allclose(golden.avg_pool2d(X, 3, 2, 1, ceil_mode=True, **options), expected)


def test_avg_pool_strides_by_its_kernel():
    assert_allclose(golden.avg_pool2d(X, 3), over_windows(np.mean, X.numpy(), *[spans((0, 3), 3)] * 2))


@pytest.mark.parametrize(("output_size", "cells"), [(4, (4, 4)), ((None, 3), (6, 3))])
def test_adaptive_avg_pool(output_size, cells):
    rows, columns = (
        [slice(i * size // n, math.ceil((i + 1) * size / n)) for i in range(n)]
        for size, n in zip((6, 7), cells, strict=True)
    )
    assert_allclose(
        golden.adaptive_avg_pool2d(X, output_size), over_windows(np.mean, X.numpy(), rows, columns)
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"padding": (1, 2, 3)}, "padding"),
        ({"padding": -1}, "padding"),
        ({"padding": "full"}, "'same', 'valid'"),
        ({"stride": 0}, "stride"),
        ({"dilation": 1.5}, "dilation"),
        ({"groups": 2}, "groups=2"),
        ({"layout": "NHWC"}, "7 channels"),
        ({"layout": "CHWN"}, "layout"),
        ({"activation": "swish"}, "activation"),
        ({"bias": rand(6, 1)}, "bias"),
        ({"bias": rand(5)}, "bias"),
        ({"batch_size": 2}, "go together"),
        (SIZES, r"\[1, 1, 84, C\]"),
        ({**SIZES, "layout": "NCHW"}, "not NCHW"),
    ],
)
def test_bad_conv2d_input(options, cause):
    with pytest.raises(ValueError, match=f"golden.conv2d: .*{cause}"):
        golden.conv2d(X, W, **options)
