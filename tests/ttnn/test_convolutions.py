"""Convolutions and pools. The kernels here are written with torch, from the ops' docstrings."""

import inspect
import sys

import pytest
import torch
import torch.nn.functional as F

import compmode
from tests.optional import needs
from tests.ttnn.host import (
    assert_caught,
    assert_passes,
    assert_unchecked,
    checked,
    randn,
    read,
    row_major,
    tiled,
    ttnn,
)

convolutions = needs("compmode.backends.ttnn.convolutions")
overloads_of = needs("compmode.backends.ttnn.invocation").overloads_of

SIZES = {"device": None, "in_channels": 4, "out_channels": 32, "batch_size": 2}
IMAGE = {**SIZES, "input_height": 6, "input_width": 7, "kernel_size": (3, 2)}


def flat(images):
    return images.movedim(1, -1).reshape(1, 1, -1, images.shape[1])


def prepared(weight, dtype=ttnn.bfloat16):
    return tiled(weight.permute(2, 3, 1, 0).reshape(1, 1, -1, len(weight)), dtype)


@pytest.mark.parametrize("name", ["conv1d", "conv2d", "conv_transpose2d", "max_pool2d", "avg_pool2d"])
def test_our_goldens_have_the_real_ops_parameters(name):
    (real,) = overloads_of(getattr(ttnn, name).function)
    ours = inspect.signature(convolutions.GOLDENS[f"ttnn.{name}"]).parameters
    assert [n for n, p in ours.items() if p.kind is not p.KEYWORD_ONLY] == list(real.positional)
    defaults = {n: list(p.default) if isinstance(p.default, tuple) else p.default for n, p in ours.items()}
    assert defaults == {n: real.defaults.get(n, inspect.Parameter.empty) for n in real.types if n in ours}
    left_out = {n for n in real.types if n not in ours and "config" not in n}
    assert left_out <= {
        "device",
        "dtype",
        "applied_shard_scheme",
        "deallocate_input",
        "reallocate_halo_output",
        "output_layout",
    }


def cases():
    x, w, b = randn(2, 4, 6, 7), randn(32, 4, 3, 2), randn(32)
    up, line, taps = randn(4, 16, 3, 2), x[:, :, 0], w[:, :2, :, 0]
    relu = ttnn.Conv2dConfig(activation=ttnn.UnaryWithParam(ttnn.UnaryOpType.RELU))
    replicate = ttnn.Conv2dConfig(padding_mode=ttnn.PaddingMode.Replicate)
    transposed = {**IMAGE, "stride": (2, 3), "padding": (1, 0), "output_padding": (1, 2), "groups": 2}
    grown = F.conv_transpose2d(x, up, b, (2, 3), (1, 0), (1, 2), 2)
    signal = {**SIZES, "input_length": 7, "kernel_size": 3, "groups": 2}
    return {
        "conv2d": (
            ttnn.conv2d,
            x,
            w,
            b,
            {**IMAGE, "stride": (2, 1), "padding": (1, 0), "dilation": (1, 2)},
            F.conv2d(x, w, b, (2, 1), (1, 0), (1, 2)),
        ),
        "four sides": (
            ttnn.conv2d,
            x,
            w,
            b,
            {**IMAGE, "padding": (0, 1, 2, 3), "conv_config": relu},
            F.conv2d(F.pad(x, (2, 3, 0, 1)), w, b).relu(),
        ),
        "replicate": (
            ttnn.conv2d,
            x,
            w,
            b,
            {**IMAGE, "padding": (1, 2), "conv_config": replicate},
            F.conv2d(F.pad(x, (2, 2, 1, 1), "replicate"), w, b),
        ),
        "padded channels": (ttnn.conv2d, F.pad(x, (0, 0, 0, 0, 0, 12)), w, b, IMAGE, F.conv2d(x, w, b)),
        "conv1d": (
            ttnn.conv1d,
            line,
            taps,
            b,
            {**signal, "stride": 2, "padding": 1},
            F.conv1d(line, taps, b, 2, 1, 1, 2),
        ),
        "causal": (
            ttnn.conv1d,
            line,
            taps[:, :, None],
            b,
            {**signal, "padding": (2, 0)},
            F.conv1d(F.pad(line, (2, 0)), taps, b, groups=2),
        ),
        "transposed": (ttnn.conv_transpose2d, x, up, b, transposed, grown),
        "mirrored": (
            ttnn.conv_transpose2d,
            x,
            up.flip(2, 3),
            b,
            {**transposed, "mirror_kernel": False},
            grown,
        ),
    }


@pytest.mark.parametrize("case", cases())
def test_a_convolution_with_its_extra_returns_and_then_its_prepared_weights(kernel, case):
    op, x, w, b, options, right = cases()[case]
    size = tuple(right.shape[2:]) if right.dim() == 4 else right.shape[2]
    packed = tiled(w.reshape(1, 1, 1, -1)), tiled(F.pad(b, (0, 32)).view(1, 1, 1, -1))
    options = {**options, "input_tensor": row_major(x.movedim(1, -1))}
    first = {"weight_tensor": row_major(w), "bias_tensor": row_major(b.view(1, 1, 1, -1))}
    first |= {"return_output_dim": True, "return_weights_and_bias": True}
    later = {"weight_tensor": packed[0], "bias_tensor": packed[1]}

    kernel(op, lambda **_: tiled(flat(right)))
    assert_unchecked(checked(op, **options, **later), "prepared where compmode did not see")
    kernel(op, lambda **_: (tiled(flat(right)), size, packed))
    assert_passes(checked(op, **options, **first))
    kernel(op, lambda **_: (tiled(flat(right)), (9, 9) if right.dim() == 4 else 9, packed))
    assert_caught(checked(op, **options, **first))
    kernel(op, lambda **_: tiled(flat(right)))
    assert_passes(checked(op, **options, **later))
    kernel(op, lambda **_: tiled(flat(right.flip(-1))))
    assert_caught(checked(op, **options, **later))


def test_weights_prepared_between_runs_are_followed_but_not_held(kernel, monkeypatch):
    x, w = randn(2, 4, 6, 7), randn(32, 4, 3, 2)
    monkeypatch.setattr(ttnn._ttnn.operations.conv, "prepare_conv_weights", lambda **_: prepared(w))
    kernel(ttnn.conv2d, lambda **_: tiled(flat(F.conv2d(x, w))))
    with compmode.instrument(ttnn):
        weight = ttnn.prepare_conv_weights(weight_tensor=row_major(w))
    assert_passes(checked(ttnn.conv2d, input_tensor=row_major(flat(x)), weight_tensor=weight, **IMAGE))
    plain = prepared(w)
    assert sys.getrefcount(weight) == sys.getrefcount(plain)


@pytest.mark.parametrize("dtype", [ttnn.bfloat8_b, ttnn.bfloat4_b], ids=str)
def test_weights_in_a_block_format_share_scales_across_channels(kernel, dtype):
    x, w = randn(2, 4, 6, 7), randn(32, 4, 3, 2) * 2.0 ** torch.randint(-6, 1, (32, 1, 1, 1))
    stored = read(prepared(w, dtype)).view(3, 2, 4, 32).permute(3, 2, 0, 1)
    call = {"input_tensor": row_major(flat(x)), "weight_tensor": row_major(w), **IMAGE}
    kernel(ttnn.conv2d, lambda **_: tiled(flat(F.conv2d(x, stored))))
    assert_passes(checked(ttnn.conv2d, **call, conv_config=ttnn.Conv2dConfig(weights_dtype=dtype)))
    assert_caught(checked(ttnn.conv2d, **call))
    kernel(ttnn.conv2d, lambda **_: tiled(flat(F.conv2d(x, stored) * 1.1)))
    assert_caught(checked(ttnn.conv2d, **call, conv_config=ttnn.Conv2dConfig(weights_dtype=dtype)))


@pytest.mark.parametrize(
    ("op", "rest", "pool"),
    [
        (
            ttnn.max_pool2d,
            ((1, 0), (1, 1), True),
            lambda x: F.max_pool2d(x, (3, 2), 2, (1, 0), ceil_mode=True),
        ),
        (
            ttnn.max_pool2d,
            ((0, 1, 1, 0), (1, 1)),
            lambda x: F.max_pool2d(F.pad(x, (1, 0, 0, 1), value=-99), (3, 2), 2),
        ),
        (
            ttnn.avg_pool2d,
            ((1, 0), False, False),
            lambda x: F.avg_pool2d(x, (3, 2), 2, (1, 0), count_include_pad=False),
        ),
    ],
    ids=["max", "uneven", "average"],
)
def test_pools(kernel, op, rest, pool):
    x = randn(2, 4, 6, 7)
    args = (row_major(flat(x)), 2, 6, 7, 4, (3, 2), (2, 2), *rest)
    kernel(op, lambda *_: row_major(flat(pool(x))))
    assert_passes(checked(op, *args))
    kernel(op, lambda *_: row_major(flat(pool(x.roll(1, 3)))))
    assert_caught(checked(op, *args))
