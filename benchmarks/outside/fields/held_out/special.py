"""Normal tails, gamma functions, divergences and dilogarithms."""

import math

import numpy as np
import torch
from jax._src.scipy import special
from torch.distributions import von_mises

from ....zoo.inputs import FLOAT32
from ...mutation import mutants
from ..common import bessel_i, field, in_jax, uniform

kernel = field("special", "b")


def log_normal_cdf(x):
    tail = torch.erfc(x.abs() / math.sqrt(2)) / 2
    return torch.where(x < 0, tail.log(), torch.log1p(-tail))


def log_multigamma(a):
    return 3 * math.log(math.pi) + sum(torch.lgamma(a - j / 2) for j in range(4))


def dilogarithm(x):
    """The integral of log(t) / (1 - t) from 1 to x, by Gaussian quadrature in log(t)."""
    nodes, weights = (torch.from_numpy(a).to(x.dtype) for a in np.polynomial.legendre.leggauss(24))
    u = x.log()[..., None] * (nodes + 1) / 2
    return x.log() / 2 * (weights * u / torch.expm1(-u)).sum(-1)


KERNELS = [
    kernel(
        "jax.log_ndtr",
        in_jax(special.log_ndtr),
        log_normal_cdf,
        lambda draw: (uniform(draw, -16, 2, 30, 100),),
        mutants(
            special,
            "_log_ndtr_lower",
            series_dropped=(" + lax.log(_log_ndtr_asymptotic_series(x, series_order))", ""),
        )
        + mutants(special, "_ndtr", short_constant=("np.sqrt(2., dtype=dtype)", "dtype(1.414)")),
        FLOAT32,
    ),
    kernel(
        "jax.multigammaln",
        in_jax(lambda a: special.multigammaln(a, 4)),
        log_multigamma,
        lambda draw: (uniform(draw, 2, 12, 20, 100),),
        mutants(
            special,
            "multigammaln",
            off_by_one=("jnp.arange(d,", "jnp.arange(1, d + 1,"),
            short_constant=("_lax_const(a, np.pi)", "_lax_const(a, 3.14)"),
        ),
    ),
    kernel(
        "jax.rel_entr",
        in_jax(special.rel_entr),
        lambda p, q: p * torch.log(p / q),
        lambda draw: tuple(
            draw.normal(104, 1000, std=1.5).double().softmax(-1).to(draw.dtype) for _ in range(2)
        ),
        mutants(
            special,
            "rel_entr",
            large_eps=("xlogy(safe_p, safe_q)", "xlogy(safe_p, safe_q + 1e-7)"),
            clamped=("xlogy(safe_p, safe_q)", "xlogy(safe_p, jnp.maximum(safe_q, 1e-4))"),
        ),
    ),
    kernel(
        "jax.spence",
        in_jax(special.spence),
        dilogarithm,
        lambda draw: (uniform(draw, 0.02, 6, 20, 100),),
        mutants(
            special,
            "_spence_calc",
            short_constant=("np.pi ** 2 / 6.0", "1.645"),
            wrong_boundary=("x2_bool = x2_bool | x1_5_bool", "x2_bool = x2_bool | (x > 1.55)"),
        ),
        FLOAT32,
    ),
    kernel(
        "torch.log_bessel",
        von_mises._log_modified_bessel_fn,
        lambda x: bessel_i(0, x).log(),
        lambda draw: (uniform(draw, 1, 12, 20, 100),),
        mutants(
            von_mises,
            "_log_modified_bessel_fn",
            wrong_boundary=("x < 3.75", "x < 2.0"),
            term_dropped=("x - 0.5 * x.log()", "x"),
        )
        + mutants(von_mises, "_eval_poly", last_term_skipped=("list(coef)", "list(coef)[:-1]")),
    ),
]
