"""Determinants, norms, distances and changes of coordinates."""

from functools import partial

import jax.numpy as jnp
import torch
from jax._src.numpy import linalg as jax_linalg
from kornia import color
from kornia.geometry import linalg as geometry
from linear_operator.operators import RootLinearOperator
from torchmetrics.functional.pairwise import manhattan

from ...mutation import mutants
from ..common import WIDE_RANGE, field, in_jax, picture, uniform

kernel = field("linalg", "a")


def triple_product(a):
    return (a[:, 0] * torch.linalg.cross(a[:, 1], a[:, 2])).sum(-1)


def luma_and_chroma(image):
    red, green, blue = image.unbind(1)
    luma = 0.299 * red + 0.587 * green + 0.114 * blue
    return torch.stack([luma, 0.5 + 0.564 * (blue - luma), 0.5 + 0.713 * (red - luma)], 1)


def homography_and_points(draw):
    return torch.eye(4, dtype=draw.dtype) + draw.normal(4, 4, 4, std=0.05), uniform(draw, -2, 2, 4, 250, 3)


def projected(matrix, points):
    moved = points @ matrix[..., :3].mT + matrix[:, None, :, 3]
    return moved[..., :3] / moved[..., 3:]


KERNELS = [
    kernel(
        "jax.det",
        in_jax(jnp.linalg.det),
        triple_product,
        lambda draw: (torch.eye(3, dtype=draw.dtype) + draw.normal(500, 3, 3, std=0.2),),
        mutants(
            jax_linalg,
            "_det_3x3",
            wrong_index=("a[..., 1, 0] * a[..., 2, 1]", "a[..., 1, 0] * a[..., 1, 2]"),
            sign=("a[..., 2, 0] -", "a[..., 2, 0] +"),
        ),
        WIDE_RANGE,
    ),
    kernel(
        "jax.vector_norm",
        in_jax(partial(jnp.linalg.vector_norm, axis=-1)),
        lambda x: x.square().sum(-1).sqrt(),
        lambda draw: (draw.normal(400, 300, std=0.05),),
        mutants(
            jnp.linalg,
            "vector_norm",
            tail_skipped=("ufuncs.real(x * ufuncs.conj(x))", "(x * x)[:, :288]"),
            eps_per_term=("ufuncs.real(x * ufuncs.conj(x))", "x * x + 1e-5"),
        ),
    ),
    kernel(
        "kornia.rgb_to_ycbcr",
        color.rgb_to_ycbcr,
        luma_and_chroma,
        lambda draw: (picture(draw, 2, 3, 30, 44),),
        mutants(
            color,
            "rgb_to_ycbcr",
            other_standard=("_rgb_to_y(r, g, b)", "0.2126 * r + 0.7152 * g + 0.0722 * b"),
            analogue_scale=("0.564", "0.492"),
            byte_offset=("delta: float = 0.5", "delta: float = 128 / 255"),
        ),
    ),
    kernel(
        "kornia.transform_points",
        geometry.transform_points,
        projected,
        homography_and_points,
        mutants(
            geometry,
            "transform_points",
            not_transposed=(".permute(0, 2, 1)", ""),
            large_eps=("/ safe_w", "/ (safe_w + 1e-2)"),
        ),
    ),
    kernel(
        "linear_operator.root",
        lambda root, x: RootLinearOperator(root) @ x,
        lambda root, x: (root @ root.T) @ x,
        lambda draw: (draw.normal(520, 40, std=0.1), draw.normal(520, 8)),
        mutants(
            RootLinearOperator,
            "_matmul",
            last_term_skipped=("self.root._t_matmul(rhs)", "self.root.to_dense()[:-1].T @ rhs[:-1]"),
            narrow_accumulator=(
                "self.root._t_matmul(rhs)",
                "sum(map(torch.outer, self.root.to_dense(), rhs))",
            ),
            narrow_intermediate=("self.root._t_matmul(rhs)", "self.root._t_matmul(rhs).half().to(rhs)"),
        ),
    ),
    kernel(
        "torchmetrics.manhattan",
        manhattan.pairwise_manhattan_distance,
        lambda x, y: (x[:, None] - y).abs().sum(-1),
        lambda draw: (draw.normal(40, 200), draw.normal(36, 200)),
        mutants(
            manhattan,
            "_pairwise_manhattan_distance_update",
            narrow_accumulator=(
                "(x.unsqueeze(1) - y.unsqueeze(0).repeat(x.shape[0], 1, 1)).abs().sum(dim=-1)",
                "sum((x[:, None] - y).abs().unbind(-1))",
            ),
            tail_skipped=(".abs().sum(", ".abs()[..., :192].sum("),
        ),
    ),
]
