"""SciPy and NumPy, against their direct methods or torch's ops."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from scipy import fft, integrate, linalg, ndimage, signal, special, stats

from ...zoo.inputs import FLOAT16, FLOAT32
from .. import inputs
from ..case import Kernel
from ..mutation import mutants

TAPS = 65
LOW_PASS = signal.butter(2, 0.2)


def on_arrays(function):
    return lambda *args: torch.from_numpy(np.array(function(*(arg.numpy() for arg in args))))


def kernel(name, part, function, *fields, dtypes=FLOAT32):
    return Kernel(name, part, on_arrays(function), *fields, dtypes=dtypes, on_host=True)


def sound(draw):
    """A note that fades, over noise."""
    time = torch.arange(2000)
    return ((torch.sin(time * 0.1) * torch.exp(-time / 500)).to(draw.dtype) + draw.normal(2000, std=0.02),)


def sound_and_filter(draw):
    return *sound(draw), torch.from_numpy(signal.firwin(TAPS, 0.2)).to(draw.dtype)


def covariance_and_targets(draw):
    samples = draw.normal(96, 32)
    return samples.T @ samples / 96, draw.normal(32, 4)


def measurements(draw):
    return inputs.features(draw)[:1]


direct_convolution = on_arrays(partial(signal.convolve, mode="same", method="direct"))

KERNELS = [
    kernel(
        "scipy.fftconvolve",
        "a",
        partial(signal.fftconvolve, mode="same"),
        direct_convolution,
        sound_and_filter,
        mutants(
            signal._signaltools,
            "_freq_domain_conv",
            wraps_around=("next_fast_len(shape[a],", "next_fast_len(shape[a] - 16,"),
            narrow_input=("fft(in2, fshape", "fft(in2.astype(np.float16), fshape"),
        ),
    ),
    kernel(
        "scipy.softmax",
        "a",
        partial(special.softmax, axis=-1),
        partial(torch.softmax, dim=-1),
        inputs.logits,
        mutants(
            special,
            "softmax",
            narrow_accumulator=(
                "xp.sum(exp_x_shifted, axis=axis, keepdims=True)",
                "exp_x_shifted.cumsum(axis)[:, -1:]",
            ),
        ),
        dtypes=FLOAT32 + FLOAT16,
    ),
    kernel(
        "scipy.cumulative_trapezoid",
        "a",
        integrate.cumulative_trapezoid,
        torch.cumulative_trapezoid,
        sound,
        mutants(integrate, "cumulative_trapezoid", rectangles=("y[slice1] + y[slice2]", "2 * y[slice1]")),
    ),
    kernel(
        "scipy.rfft",
        "a",
        lambda x: fft.rfft(x).view(x.dtype),
        lambda x: torch.view_as_real(torch.fft.rfft(x)).flatten(),
        sound,
    ),
    kernel(
        "scipy.solve", "a", partial(linalg.solve, assume_a="pos"), torch.linalg.solve, covariance_and_targets
    ),
    kernel("scipy.erf", "a", special.erf, torch.erf, inputs.activations),
    kernel(
        "numpy.var",
        "a",
        partial(np.var, axis=-1),
        partial(torch.var, dim=-1, correction=0),
        measurements,
        mutants(np._core._methods, "_var", unbiased=("rcount - ddof", "rcount - 1")),
        dtypes=FLOAT32 + FLOAT16,
    ),
    kernel(
        "scipy.oaconvolve",
        "b",
        partial(signal.oaconvolve, mode="same"),
        direct_convolution,
        sound_and_filter,
        mutants(signal, "oaconvolve", overlap_dropped=("+= overpart", "+= 0 * overpart")),
    ),
    kernel(
        "scipy.log_softmax",
        "b",
        partial(special.log_softmax, axis=-1),
        partial(torch.log_softmax, dim=-1),
        inputs.logits,
        mutants(
            special,
            "log_softmax",
            narrow_accumulator=("xp.sum(exp_tmp, axis=axis, keepdims=True)", "exp_tmp.cumsum(axis)[:, -1:]"),
        ),
        dtypes=FLOAT32 + FLOAT16,
    ),
    kernel(
        "scipy.zscore",
        "b",
        partial(stats.zscore, axis=-1),
        lambda x: F.layer_norm(x, x.shape[-1:], eps=0.0),
        measurements,
        mutants(stats, "zmap", unbiased=("correction=ddof", "correction=1")),
    ),
    kernel(
        "scipy.sosfilt",
        "b",
        lambda x: signal.sosfilt(signal.tf2sos(*LOW_PASS).astype(x.dtype), x),
        on_arrays(partial(signal.lfilter, *LOW_PASS)),
        sound,
    ),
    kernel(
        "scipy.expm", "b", linalg.expm, torch.linalg.matrix_exp, lambda draw: (draw.normal(24, 24, std=0.3),)
    ),
    kernel(
        "scipy.uniform_filter",
        "b",
        partial(ndimage.uniform_filter1d, size=9, mode="constant"),
        lambda x: F.avg_pool1d(x[None], 9, 1, 4)[0],
        sound,
    ),
    kernel(
        "numpy.mean",
        "b",
        partial(np.mean, axis=0),
        partial(torch.mean, dim=0),
        lambda draw: (draw.normal(384, 24, mean=3),),
        mutants(np._core._methods, "_mean", no_upcast=("mu.dtype('f4')", "mu.dtype('f2')")),
        dtypes=FLOAT32 + FLOAT16,
    ),
]
