"""Resizing, warping and changes of sample rate."""

import math

import jax
import torch
import torch.nn.functional as F
from jax._src.image import scale
from jax._src.scipy import ndimage
from julius import ResampleFrac
from kornia.geometry import transform

from ...mutation import mutants
from ..common import audio, field, filtered, in_jax, picture, resized, uniform

kernel = field("resampling", "a")


def catmull_rom(d):
    return torch.where(d < 1, 1.5 * d**3 - 2.5 * d**2 + 1, -0.5 * (d - 1) * (d - 2) ** 2 * (d < 2))


def tent_samples(image, points):
    rows, columns = (
        (1 - (at[:, None] - torch.arange(n)).abs()).relu() for at, n in zip(points, image.shape, strict=True)
    )
    return (rows @ image * columns).sum(1)


def three_to_two(x):
    """A windowed sinc with 24 zero crossings on each side, over a signal whose ends are held."""
    taps = torch.arange(-45, x.shape[-1] + 45)
    centres = 1.5 * torch.arange(x.shape[-1] * 2 // 3, dtype=x.dtype)
    phase = (taps[:, None] - centres) * 0.945 * 2 / 3
    weights = torch.sinc(phase) * torch.cos(math.pi * phase / 48) ** 2 * (phase.abs() < 24)
    return x[..., taps.clamp(0, x.shape[-1] - 1)] @ (weights / weights.sum(0))


def pyramid_level(x):
    blurred = filtered(F.pad(x, (2, 2, 2, 2), mode="reflect"), x.new_tensor([1, 4, 6, 4, 1]))
    return F.avg_pool2d(blurred, 2)


KERNELS = [
    kernel(
        "jax.cubic_resize",
        in_jax(lambda x: jax.image.resize(x, (3, 48, 64), "cubic")),
        lambda x: resized(x, (48, 64), catmull_rom),
        lambda draw: (picture(draw, 3, 24, 32),),
        mutants(
            scale,
            "compute_weight_mat",
            half_pixel_dropped=(
                "(jnp.arange(output_size, dtype=dtype) + 0.5)",
                "(jnp.arange(output_size, dtype=dtype) + 1.0)",
            ),
        )
        + mutants(scale, "_fill_keys_cubic_kernel", short_support=("x >= 2.", "x >= 1.5")),
    ),
    kernel(
        "jax.map_coordinates",
        in_jax(lambda image, points: ndimage.map_coordinates(image, list(points), 1)),
        tent_samples,
        lambda draw: (picture(draw, 30, 30), uniform(draw, -1, 30, 2, 1500)),
        mutants(
            ndimage,
            "_linear_indices_and_weights",
            truncated=("jnp.floor(coordinate)", "coordinate.astype(np.int32).astype(coordinate.dtype)"),
            fixed_point_weights=("coordinate - lower", "jnp.round((coordinate - lower) * 256) / 256"),
        ),
    ),
    kernel(
        "julius.resample",
        lambda x: ResampleFrac(3, 2).to(x.dtype)(x),
        three_to_two,
        lambda draw: (audio(draw, 4, 600),),
        mutants(ResampleFrac, "forward", wrong_boundary=("mode='replicate'", "mode='reflect'"))
        + mutants(
            ResampleFrac,
            "_init_kernels",
            phase_sign=("-i/self.new_sr", "i/self.new_sr"),
            other_window=("torch.cos(t/self.zeros/2)**2", "torch.cos(t/self.zeros/2)"),
        ),
    ),
    kernel(
        "kornia.pyrdown",
        transform.pyrdown,
        pyramid_level,
        lambda draw: (picture(draw, 2, 3, 256, 272),),
        mutants(
            transform,
            "pyrdown",
            wrong_boundary=("kernel, border_type)", 'kernel, "replicate")'),
            corners_aligned=("align_corners=align_corners", "align_corners=True"),
        ),
    ),
]
