"""Running sums and products, and Horner's rule."""

import jax.numpy as jnp
import torch
from jax._src.numpy import reductions
from kornia import enhance
from torch.distributions import StickBreakingTransform

from ...mutation import mutants
from ..common import field, in_jax, picture, uniform

kernel = field("scans", "b")


def running_sum(x):
    return x @ x.new_ones(x.shape[-1], x.shape[-1]).triu()


def broken_stick(x):
    left, pieces = torch.ones_like(x[:, 0]), []
    for k in range(x.shape[1]):
        odds = x[:, k].exp() / (x.shape[1] - k)
        pieces.append(left * odds / (1 + odds))
        left = left / (1 + odds)
    return torch.stack([*pieces, left], 1)


KERNELS = [
    kernel(
        "jax.cumsum",
        in_jax(lambda x: jnp.cumsum(x, -1)),
        running_sum,
        lambda draw: (uniform(draw, 0, 1, 8, 500),),
        mutants(
            reductions,
            "_cumulative_reduction",
            exclusive=("result = reduction(a, axis)", "result = reduction(a, axis) - a"),
            narrow_accumulator=(
                "result = reduction(a, axis)",
                "result = control_flow.scan(lambda s, x: (s + x, s + x), 0 * a[:, 0], a.T)[1].T",
            ),
        ),
    ),
    kernel(
        "jax.polyval",
        in_jax(jnp.polyval),
        lambda p, x: sum(c * x**k for k, c in enumerate(p.flip(0))),
        lambda draw: (uniform(draw, 0.2, 1, 12) / torch.arange(12, 0, -1), uniform(draw, -1, 1, 20, 100)),
        mutants(
            jnp,
            "polyval",
            first_term_skipped=("y, p_arr, unroll", "y, p_arr[1:], unroll"),
            narrow_coefficients=("y * x_arr + p,", "y * x_arr + lax.reduce_precision(p, 5, 10),"),
        ),
    ),
    kernel(
        "kornia.integral_image",
        enhance.integral_image,
        lambda x: running_sum(running_sum(x).mT).mT,
        lambda draw: (picture(draw, 1, 2, 200, 260),),
        mutants(
            enhance,
            "integral_tensor",
            narrow_accumulator=(
                "output.cumsum(i)",
                "torch.stack([output := output + x if n else x for n, x in enumerate(output.unbind(i))], i)",
            ),
            exclusive=("output.cumsum(i)", "output.cumsum(i) - output"),
        ),
    ),
    kernel(
        "torch.stick_breaking",
        lambda x: StickBreakingTransform()(x),
        broken_stick,
        lambda draw: (draw.normal(100, 12),),
        mutants(
            StickBreakingTransform,
            "_call",
            off_by_one=("x.shape[-1] + 1 -", "x.shape[-1] + 2 -"),
            large_eps=("(1 - z)", "(1 - z + 1e-4)"),
        ),
    ),
]
