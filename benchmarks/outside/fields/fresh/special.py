"""Densities, quantiles and transfer curves."""

import math

import torch
from jax.scipy import special, stats
from kornia import color
from torch.distributions import Cauchy, Laplace, TanhTransform

from ...mutation import mutants
from ..common import WIDE_RANGE, field, in_jax, picture, uniform

kernel = field("special", "a")


def located(draw):
    """Values, locations and scales."""
    return draw.normal(30, 90, std=2), draw.normal(90, std=0.5), uniform(draw, 0.5, 2, 90)


def logistic_log_density(x, location, scale):
    tail = torch.exp(-(x - location) / scale)
    return torch.log(tail / (scale * (1 + tail) ** 2))


def laplace_quantile(p, location, scale):
    return location + scale * torch.where(p < 0.5, torch.log(2 * p), -torch.log(2 - 2 * p))


KERNELS = [
    kernel(
        "jax.logistic_logpdf",
        in_jax(stats.logistic.logpdf),
        logistic_log_density,
        located,
        mutants(
            stats.logistic,
            "logpdf",
            term_dropped=("lax.log(scale)", "jnp.zeros_like(scale)"),
            low_threshold=(
                "jnp.logaddexp(half_x, lax.neg(half_x))",
                "jnp.where(abs(x) > 3, abs(half_x), jnp.logaddexp(half_x, -half_x))",
            ),
        ),
        WIDE_RANGE,
    ),
    kernel(
        "jax.xlog1py",
        in_jax(special.xlog1py),
        lambda x, y: x * torch.log1p(y),
        lambda draw: (uniform(draw, 0, 20, 40, 70), uniform(draw, -0.05, 0.1, 40, 70)),
        mutants(
            special,
            "xlog1py",
            cancellation=("lax.log1p(y)", "lax.log(1 + y)"),
            first_order=("lax.log1p(y)", "y"),
            second_order=("lax.log1p(y)", "y - y * y / 2"),
        ),
    ),
    kernel(
        "kornia.srgb_to_linear",
        color.rgb_to_linear_rgb,
        lambda x: torch.where(x > 0.04045, ((x + 0.055) / 1.055) ** 2.4, x / 12.92),
        lambda draw: (picture(draw, 1, 3, 180, 200),),
        mutants(
            color,
            "rgb_to_linear_rgb",
            wrong_exponent=("1.055), 2.4)", "1.055), 2.2)"),
            misplaced_point=("threshold = 0.04045", "threshold = 0.4045"),
            other_threshold=("threshold = 0.04045", "threshold = 0.0031308"),
        ),
    ),
    kernel(
        "torch.cauchy_cdf",
        lambda x, location, scale: Cauchy(location, scale).cdf(x),
        lambda x, location, scale: torch.atan2(scale, location - x) / math.pi,
        located,
        mutants(
            Cauchy,
            "cdf",
            short_constant=("math.pi", "3.1415"),
            clamped=("(value - self.loc) / self.scale", "((value - self.loc) / self.scale).clamp(-4, 4)"),
            variance_for_scale=("/ self.scale", "/ self.scale**2"),
        ),
    ),
    kernel(
        "torch.laplace_icdf",
        lambda p, location, scale: Laplace(location, scale).icdf(p),
        laplace_quantile,
        lambda draw: (uniform(draw, 0.03, 0.97, 30, 90), *located(draw)[1:]),
        mutants(
            Laplace,
            "icdf",
            large_eps=("-2 * term.abs()", "1e-2 - 2 * term.abs()"),
            clamped=("value - 0.5", "value.clamp(0.05, 0.95) - 0.5"),
        ),
    ),
    kernel(
        "torch.tanh_log_jacobian",
        lambda x: TanhTransform().log_abs_det_jacobian(x, x.tanh()),
        lambda x: -2 * x.cosh().log(),
        lambda draw: (draw.normal(64, 50, std=1.5),),
        mutants(
            TanhTransform,
            "log_abs_det_jacobian",
            cancellation=("2.0 * (math.log(2.0) - x - softplus(-2.0 * x))", "torch.log(1 - y * y + 1e-6)"),
            short_constant=("math.log(2.0)", "0.69"),
            low_threshold=("softplus(-2.0 * x)", "softplus(-2.0 * x, threshold=2)"),
        ),
    ),
]
