"""Parallel scans, phase unwrapping and running integrals."""

import math

import jax.numpy as jnp
import torch
import torch.nn.functional as F
from jax import lax
from scipy.integrate import _quadrature as quadrature

from ....zoo.inputs import FLOAT32
from ...mutation import mutants
from ..common import audio, field, in_jax, in_numpy, uniform

kernel = field("scans", "a")


def parallel_recurrence(decay, x):
    return lax.associative_scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (decay, x))[1]


def recurrence(decay, x):
    states = [x[0]]
    for t in range(1, len(x)):
        states.append(decay[t] * states[-1] + x[t])
    return torch.stack(states)


def phases(draw):
    angle = uniform(draw, -0.5, 1.5, 6, 200).double().cumsum(-1)
    return (torch.atan2(angle.sin(), angle.cos()).to(draw.dtype),)


def unwrapped(angle):
    turns = (angle.diff() / math.tau).round().cumsum(-1)
    return angle - math.tau * F.pad(turns, (1, 0))


def simpson(y):
    """Each pair of intervals lies under one parabola."""
    left, middle, right = y[..., :-2:2], y[..., 1::2], y[..., 2::2]
    areas = torch.stack([5 * left + 8 * middle - right, 5 * right + 8 * middle - left], -1) / 12
    return areas.flatten(-2).cumsum(-1)


KERNELS = [
    kernel(
        "jax.cumlogsumexp",
        in_jax(lambda x: lax.associative_scan(jnp.logaddexp, x)),
        lambda x: x.exp().cumsum(0).log(),
        lambda draw: (draw.normal(32, 60, std=2),),
        mutants(
            lax,
            "associative_scan",
            narrow_carry=(
                "_scan(reduced_elems)",
                "_scan([lax.reduce_precision(e, 8, 7) for e in reduced_elems])",
            ),
            carry_dropped=(
                "_scan(reduced_elems)",
                "_scan(reduced_elems) if num_elems > 4 else reduced_elems",
            ),
        ),
    ),
    kernel(
        "jax.linear_recurrence",
        in_jax(parallel_recurrence),
        recurrence,
        lambda draw: (uniform(draw, 0.6, 1, 64, 40), draw.normal(64, 40)),
        mutants(
            lax,
            "associative_scan",
            operands_swapped=("c = fn(a, b)", "c = fn(b, a)"),
            carry_dropped=(
                "_scan(reduced_elems)",
                "_scan(reduced_elems) if num_elems > 4 else reduced_elems",
            ),
        ),
    ),
    kernel(
        "jax.unwrap",
        in_jax(jnp.unwrap),
        unwrapped,
        phases,
        mutants(
            jnp,
            "unwrap",
            short_constant=("dd + interval, period)", "dd + interval, period - 0.003)"),
            high_threshold=("discont = period / 2", "discont = period * 0.77"),
        ),
    ),
    kernel(
        "scipy.cumulative_simpson",
        in_numpy(quadrature.cumulative_simpson),
        simpson,
        lambda draw: (audio(draw, 4, 401),),
        mutants(
            quadrature,
            "_cumulative_simpson_equal_intervals",
            trapezoids=("d / 3 * (5 * f1 / 4 + 2 * f2 - f3 / 4)", "d * (f1 + f2) / 2"),
            short_constant=("d / 3 *", "d * 0.3333 *"),
        ),
        FLOAT32,
    ),
]
