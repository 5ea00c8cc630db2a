"""Bessel functions, quantiles and entropies."""

import math

import jax.numpy as jnp
import torch
from jax._src.scipy import special
from torch.distributions import Gamma

from ....zoo.inputs import FLOAT32
from ...mutation import mutants
from ..common import bessel_i, field, in_jax, uniform

kernel = field("special", "a")


def probabilities(draw):
    return (uniform(draw, -9, 5, 30, 100).double().sigmoid().to(draw.dtype),)


def gamma_entropy(shape, rate):
    return torch.lgamma(shape) - (shape - 1) * torch.digamma(shape) + shape - torch.log(rate)


KERNELS = [
    kernel(
        "jax.i1",
        in_jax(special.i1),
        lambda x: bessel_i(1, x),
        lambda draw: (uniform(draw, -6, 6, 20, 100),),
        mutants(
            special,
            "i1",
            wrong_order=("lax.bessel_i1e(x)", "lax.sign(x) * lax.bessel_i0e(x)"),
            short_constant=("lax.exp(lax.abs(x))", "lax.exp2(1.44 * lax.abs(x))"),
        ),
    ),
    kernel(
        "jax.logit",
        in_jax(special.logit),
        lambda p: torch.log(p) - torch.log1p(-p),
        probabilities,
        mutants(
            special,
            "logit",
            large_eps=("lax.div(x,", "lax.div(x + 1e-6,"),
            clamped=("lax.div(x,", "lax.div(jnp.maximum(x, 1e-3),"),
        ),
    ),
    kernel(
        "jax.ndtri",
        in_jax(special.ndtri),
        lambda p: math.sqrt(2) * torch.erfinv(2 * p - 1),
        probabilities,
        mutants(
            special,
            "_ndtri",
            digits_swapped=("3.15251094599893866154E1", "3.12551094599893866154E1"),
            wrong_branch=("sanitized_mcp > dtype(np.exp(-2.))", "sanitized_mcp > dtype(np.exp(-4.))"),
        ),
        FLOAT32,
    ),
    kernel(
        "jax.sinc",
        in_jax(jnp.sinc),
        lambda x: torch.where(x == 0, 1, torch.sin(math.pi * x) / (math.pi * x)),
        lambda draw: (draw.normal(320, 330),),
        mutants(
            jnp,
            "sinc",
            short_constant=("(x, np.pi)", "(x, 3.14)"),
            wide_guard=("lax.eq(x, _lax_const(x, 0))", "lax.abs(x) < 0.25"),
        ),
    ),
    kernel(
        "torch.gamma_entropy",
        lambda shape, rate: Gamma(shape, rate).entropy(),
        gamma_entropy,
        lambda draw: (uniform(draw, 0.5, 4, 20, 100), uniform(draw, 0.05, 1, 20, 100)),
        mutants(
            Gamma,
            "entropy",
            short_series=(
                "torch.digamma(self.concentration)",
                "(self.concentration.log() - 0.5 / self.concentration)",
            ),
            wrong_base=("torch.log(self.rate)", "torch.log2(self.rate)"),
        ),
    ),
]
