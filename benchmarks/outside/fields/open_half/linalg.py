"""Covariances, rotations and structured products."""

import jax.numpy as jnp
import torch
from kornia.geometry import conversions
from linear_operator.operators import KroneckerProductLinearOperator
from linear_operator.operators import kronecker_product_linear_operator as kronecker
from linear_operator.utils import toeplitz
from torchmetrics.functional.pairwise import cosine

from ....zoo.inputs import FLOAT32
from ...mutation import mutants
from ..common import field, in_jax

kernel = field("linalg", "a")


def covariance(x):
    centred = x - x.mean(1, keepdim=True)
    return centred @ centred.T / (x.shape[1] - 1)


def rotation(quaternion):
    w, x, y, z = (quaternion / quaternion.norm(dim=-1, keepdim=True)).unbind(-1)
    zero = torch.zeros_like(w)
    skew = torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], -1).unflatten(-1, (3, 3))
    return torch.eye(3, dtype=w.dtype) + 2 * w[:, None, None] * skew + 2 * skew @ skew


def dense_toeplitz(column, x):
    index = torch.arange(len(column))
    return column[(index[:, None] - index).abs()] @ x


def cosines(x, y):
    return x @ y.T / torch.outer(x.square().sum(1), y.square().sum(1)).sqrt()


KERNELS = [
    kernel(
        "jax.cov",
        in_jax(jnp.cov),
        covariance,
        lambda draw: (draw.normal(24, 60, mean=1),),
        mutants(
            jnp,
            "cov",
            biased=("f = X.shape[1] - ddof", "f = X.shape[1]"),
            wrong_axis=("X - avg[:, None]", "X - X.mean(0)"),
        ),
    ),
    kernel(
        "kornia.quaternion_to_matrix",
        conversions.quaternion_to_rotation_matrix,
        rotation,
        lambda draw: (draw.normal(300, 4),),
        mutants(
            conversions,
            "quaternion_to_rotation_matrix",
            large_eps=(
                "normalize_quaternion(quaternion)",
                "quaternion / (quaternion.norm(dim=-1, keepdim=True) + 1e-3)",
            ),
            sign=("tyz - twx", "tyz + twx"),
        ),
    ),
    kernel(
        "linear_operator.kronecker",
        lambda a, b, x: KroneckerProductLinearOperator(a, b) @ x,
        lambda a, b, x: torch.kron(a, b) @ x,
        lambda draw: (draw.normal(6, 6), draw.normal(96, 96, std=0.1), draw.normal(576, 5, mean=0.5)),
        mutants(
            kronecker,
            "_matmul",
            last_term_skipped=("linear_op._matmul(res)", "linear_op.to_dense()[:, :95] @ res[:95]"),
            narrow_intermediate=("linear_op._matmul(res)", "linear_op._matmul(res).bfloat16().to(res.dtype)"),
        ),
    ),
    kernel(
        "linear_operator.toeplitz",
        toeplitz.sym_toeplitz_matmul,
        dense_toeplitz,
        lambda draw: (torch.exp(-torch.arange(200) / 25).to(draw.dtype), draw.normal(200, 6)),
        mutants(
            toeplitz,
            "toeplitz_matmul",
            corner_dropped=(
                "c_r_rev[..., orig_size:] = r_reverse",
                "c_r_rev[..., orig_size + 1:] = r_reverse[..., 1:]",
            ),
            off_by_one=("toeplitz_row[..., 1:]", "toeplitz_row[..., :-1]"),
        ),
        FLOAT32,
    ),
    kernel(
        "torchmetrics.cosine",
        cosine.pairwise_cosine_similarity,
        cosines,
        lambda draw: (draw.normal(330, 256, mean=0.05, std=0.05), draw.normal(320, 256, mean=0.05, std=0.05)),
        mutants(
            cosine,
            "_pairwise_cosine_similarity_update",
            narrow_accumulator=("_safe_matmul(x, y)", "sum(map(torch.outer, x.T, y.T))"),
            tail_skipped=("torch.norm(y, p=2, dim=1)", "torch.norm(y[:, :-8], p=2, dim=1)"),
        ),
    ),
]
