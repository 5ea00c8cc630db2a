"""Shrinking, decimation and polyphase filters."""

import jax
import torch
import torch.nn.functional as F
from jax._src.image import scale
from julius import LowPassFilters
from kornia.filters import blur_pool
from scipy import signal

from ....zoo.inputs import FLOAT32
from ...mutation import mutants
from ..common import audio, field, filtered, in_jax, in_numpy, picture, resized

kernel = field("resampling", "b")


def lanczos(d):
    return torch.sinc(d) * torch.sinc(d / 3) * (d < 3)


def decimated(x):
    time = torch.arange(-32, 33, dtype=x.dtype)
    taps = torch.sinc(time / 4) * (1 + torch.cos(torch.pi * time / 32))
    held = x[..., torch.arange(-32, x.shape[-1] + 32).clamp(0, x.shape[-1] - 1)]
    return held.unfold(-1, 65, 4) @ (taps / taps.sum())


def two_to_three(x):
    """Zeros between the samples, a Kaiser-windowed sinc, and every second value of the result."""
    time = torch.arange(-30, 31, dtype=x.dtype)
    taps = torch.sinc(time / 3) * torch.i0(5 * (1 - (time / 30) ** 2).sqrt())
    stuffed = F.pad(x[..., None], (0, 2)).flatten(-2)
    return F.pad(stuffed, (30, 30)).unfold(-1, 61, 2) @ (3 * taps / taps.sum())


KERNELS = [
    kernel(
        "jax.lanczos_resize",
        in_jax(lambda x: jax.image.resize(x, (3, 20, 24), "lanczos3")),
        lambda x: resized(x, (20, 24), lanczos),
        lambda draw: (picture(draw, 3, 40, 48),),
        mutants(scale, "compute_weight_mat", no_antialiasing=("x = x / kernel_scale", "x = x / 1.0"))
        + mutants(scale, "_fill_lanczos_kernel", short_support=("x > radius", "x > radius - 0.5")),
    ),
    kernel(
        "julius.lowpass",
        lambda x: LowPassFilters([0.125], stride=4).to(x.dtype)(x)[0],
        decimated,
        lambda draw: (audio(draw, 4, 1600),),
        mutants(
            LowPassFilters,
            "forward",
            wrong_boundary=("mode='replicate'", "mode='constant'"),
            last_taps_skipped=(
                "F.conv1d(input, self.filters,",
                "F.conv1d(input[..., :-3], self.filters[..., :-3],",
            ),
        ),
    ),
    kernel(
        "kornia.blur_pool",
        lambda x: blur_pool.blur_pool2d(x, 3),
        lambda x: filtered(F.pad(x, (1, 1, 1, 1)), x.new_tensor([1, 2, 1]))[..., ::2, ::2],
        lambda draw: (draw.normal(2, 16, 112, 116).relu(),),
        mutants(
            blur_pool,
            "_blur_pool_conv2d",
            wrong_boundary=(
                "input, kernel, padding=((ky - 1) // 2, (kx - 1) // 2),",
                'F.pad(input, (1, 1, 1, 1), "replicate"), kernel,',
            ),
            narrow_input=("input, kernel, padding=", "input.bfloat16().to(input), kernel, padding="),
        ),
    ),
    kernel(
        "scipy.resample_poly",
        in_numpy(lambda x: signal.resample_poly(x, 3, 2, axis=-1)),
        two_to_three,
        lambda draw: (audio(draw, 4, 600),),
        mutants(
            signal,
            "resample_poly",
            short_filter=("10 * max_rate", "9 * max_rate"),
            off_by_one=("(half_len + n_pre_pad) // down", "half_len // down"),
        ),
        FLOAT32,
    ),
]
