"""Interpolation, pooling and image filters."""

from functools import partial

import jax.numpy as jnp
import torch
import torch.nn.functional as F
from jax._src.numpy import lax_numpy
from kornia import filters
from linear_operator.utils import interpolation
from torch._decomp import decompositions

from ...mutation import mutants
from ..common import WIDE_RANGE, audio, field, in_jax, picture, uniform

kernel = field("resampling", "a")


def table_and_queries(draw):
    knots = torch.arange(64) + uniform(draw, -0.25, 0.25, 64)
    return uniform(draw, 1, 62, 3000), knots, audio(draw, 64)


def piecewise_linear(x, knots, values):
    """Each segment adds as much of its rise as lies to the left of the query."""
    return values[0] + ((x[:, None] - knots[:-1]) / knots.diff()).clamp(0, 1) @ values.diff()


def correlated(image, taps):
    windows = F.pad(image, (3, 3, 3, 3), mode="reflect").unfold(2, 7, 1).unfold(3, 7, 1)
    return (windows * taps).sum((-2, -1)) / taps.sum()


def edge_strength(image):
    x = F.pad(image, (1, 1, 1, 1), mode="replicate")
    across, down = x[..., 2:] - x[..., :-2], x[..., 2:, :] - x[..., :-2, :]
    across = (across[..., :-2, :] + 2 * across[..., 1:-1, :] + across[..., 2:, :]) / 8
    down = (down[..., :-2] + 2 * down[..., 1:-1] + down[..., 2:]) / 8
    return (across**2 + down**2 + 1e-6).sqrt()


def cubic_stencils(draw):
    """The four neighbours of each point, their Catmull-Rom weights, and the values on the grid."""
    t = uniform(draw, 0, 1, 400, 1).double()
    weights = [-t * (1 - t) ** 2, 2 - 5 * t**2 + 3 * t**3, t + 4 * t**2 - 3 * t**3, t**3 - t**2]
    indices = draw.integers(0, 97, 400, 1) + torch.arange(4)
    return indices, (torch.cat(weights, 1) / 2).to(draw.dtype), audio(draw, 6, 100).T.contiguous()


KERNELS = [
    kernel(
        "jax.interp",
        in_jax(jnp.interp),
        piecewise_linear,
        table_and_queries,
        mutants(
            lax_numpy,
            "_interp",
            even_spacing=("dx = xp_arr[i] - xp_arr[i - 1]", "dx = xp_arr[1] - xp_arr[0]"),
            coarse_fraction=("(delta / where(dx0, 1, dx))", "(ufuncs.floor(delta / dx * 32) / 32)"),
            texture_fraction=("(delta / where(dx0, 1, dx))", "(ufuncs.floor(delta / dx * 256) / 256)"),
        ),
    ),
    kernel(
        "kornia.filter2d",
        partial(filters.filter2d, normalized=True),
        correlated,
        lambda draw: (picture(draw, 1, 2, 220, 240), uniform(draw, 0, 1, 1, 7, 7)),
        mutants(
            filters,
            "filter2d",
            flipped=('if behaviour == "conv":', "if True:"),
            wrong_border=("padding_shape, border_type)", 'padding_shape, "replicate")'),
            zero_border=("padding_shape, border_type)", 'padding_shape, "constant")'),
        ),
    ),
    kernel(
        "kornia.sobel",
        filters.sobel,
        edge_strength,
        lambda draw: (picture(draw, 1, 3, 36, 50),),
        mutants(
            filters,
            "sobel",
            large_eps=("gy * gy + eps", "gy * gy + 1e-4"),
            eps_outside=("gy * gy + eps)", "gy * gy) + eps"),
            sum_of_magnitudes=("torch.sqrt(gx * gx + gy * gy + eps)", "gx.abs() + gy.abs()"),
        ),
        WIDE_RANGE,
    ),
    kernel(
        "linear_operator.left_interp",
        interpolation.left_interp,
        lambda indices, weights, grid: (weights[..., None] * grid[indices]).sum(1),
        cubic_stencils,
        mutants(
            interpolation,
            "left_interp",
            last_tap_skipped=("res.sum(-2)", "res[..., :-1, :].sum(-2)"),
            narrow_weights=(".mul(interp_values_expanded)", ".mul(interp_values_expanded.half().to(rhs))"),
        ),
    ),
    kernel(
        "torch.adaptive_avg_pool",
        lambda x: decompositions.adaptive_avg_pool2d(x, (7, 9)),
        lambda x: F.adaptive_avg_pool2d(x, (7, 9)),
        lambda draw: (picture(draw, 2, 4, 45, 61),),
        mutants(
            decompositions,
            "adaptive_avg_pool2d",
            end_rounded_down=("(a + 1) * c + b - 1", "(a + 1) * c"),
            wrong_count=("(length_h * length_w)", "(length_h * length_w + 1)"),
            narrow_accumulator=("ret + vals[..., i, :, j]", "(ret + vals[..., i, :, j]).half().to(ret)"),
        ),
    ),
]
