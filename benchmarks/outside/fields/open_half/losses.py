"""Robust, photometric and regression losses."""

import torch
import torch.nn.functional as F
from kornia import losses, metrics
from torchmetrics.functional.regression import log_cosh

from ...mutation import mutants
from ..common import field, filtered, picture, uniform

kernel = field("losses", "a")


def edge_aware_smoothness(depth, image):
    weights = {axis: torch.exp(-image.diff(dim=axis).abs().mean(1, keepdim=True)) for axis in (2, 3)}
    return sum((depth.diff(dim=axis).abs() * weight).mean() for axis, weight in weights.items())


def similarity(x, y):
    taps = torch.exp(-(torch.arange(-5, 6, dtype=x.dtype) ** 2) / (2 * 1.5**2))

    def mean(z):
        return filtered(F.pad(z, (5, 5, 5, 5), mode="reflect"), taps)

    a, b = mean(x), mean(y)
    spread, shared = mean(x * x) - a * a + mean(y * y) - b * b, mean(x * y) - a * b
    return (2 * a * b + 1e-4) * (2 * shared + 9e-4) / ((a * a + b * b + 1e-4) * (spread + 9e-4) + 1e-12)


def picture_and_copy(draw):
    x = picture(draw, 1, 3, 40, 48) ** 2
    return x, (x + draw.normal(*x.shape, std=0.08)).clamp(0, 1)


KERNELS = [
    kernel(
        "kornia.cauchy",
        losses.cauchy_loss,
        lambda x, y: torch.log1p((x - y) ** 2 / 2),
        picture_and_copy,
        mutants(
            losses,
            "cauchy_loss",
            cancellation=(
                "torch.log1p(0.5 * torch.square(compute_diff))",
                "torch.log(1 + 0.5 * torch.square(img1 - img2))",
            ),
            short_series=(
                "torch.log1p(0.5 * torch.square(compute_diff))",
                "0.5 * torch.square(compute_diff)",
            ),
        ),
    ),
    kernel(
        "kornia.depth_smoothness",
        losses.inverse_depth_smoothness_loss,
        edge_aware_smoothness,
        lambda draw: (uniform(draw, 0.1, 2, 2, 1, 24, 32), picture(draw, 2, 3, 24, 32)),
        mutants(
            losses,
            "inverse_depth_smoothness_loss",
            sum_for_mean=("torch.mean(torch.abs(image_dy)", "torch.sum(torch.abs(image_dy)"),
            wrong_count=("torch.mean(smoothness_y)", "torch.sum(smoothness_y) / idepth.numel()"),
        ),
    ),
    kernel(
        "kornia.ssim",
        lambda x, y: metrics.ssim(x, y, 11),
        similarity,
        picture_and_copy,
        mutants(
            metrics,
            "ssim",
            wrong_width=("window_size, 1.5,", "window_size, 1.0,"),
            wrong_constant=("(0.03 * max_val)", "(0.02 * max_val)"),
            narrow_window=("get_gaussian_kernel1d(window_size,", "get_gaussian_kernel1d(window_size - 2,"),
        ),
    ),
    kernel(
        "torchmetrics.log_cosh",
        log_cosh.log_cosh_error,
        lambda x, y: torch.cosh(x - y).log().mean(0),
        lambda draw: (draw.normal(600, 16), draw.normal(600, 16)),
        mutants(
            log_cosh,
            "_log_cosh_error_update",
            narrow_accumulator=(
                "torch.log((torch.exp(diff) + torch.exp(-diff)) / 2).sum(0)",
                "sum(torch.log((torch.exp(diff) + torch.exp(-diff)) / 2))",
            ),
            one_sample_fewer=("target.shape[0]", "target.shape[0] - 1"),
        ),
    ),
]
