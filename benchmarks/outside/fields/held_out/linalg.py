"""Powers, inverses and distances."""

import jax.numpy as jnp
import torch
from kornia.geometry import linalg
from linear_operator.utils import pinverse
from torch.distributions import multivariate_normal
from torchmetrics.functional.pairwise import euclidean

from ....zoo.inputs import FLOAT32
from ...mutation import mutants
from ..common import field, in_jax

kernel = field("linalg", "b")


def transitions(draw):
    """A Markov chain that mixes slowly."""
    return ((draw.normal(40, 40).double() + 6 * torch.eye(40)).softmax(-1).to(draw.dtype),)


def poses(draw):
    pose = torch.eye(4, dtype=torch.float64).repeat(100, 1, 1)
    spin = draw.normal(100, 3, 3).double()
    pose[:, :3, :3] = torch.linalg.matrix_exp(spin - spin.mT)
    pose[:, :3, 3] = draw.normal(100, 3, std=5)
    return (pose.to(draw.dtype),)


def undone(pose):
    back = pose[:, :3, :3].mT
    return torch.cat([torch.cat([back, -back @ pose[:, :3, 3:]], 2), pose[:, 3:]], 1)


def factor_and_points(draw):
    samples = draw.normal(120, 32).double()
    return torch.linalg.cholesky(samples.T @ samples / 120).to(draw.dtype), draw.normal(200, 32)


KERNELS = [
    kernel(
        "jax.matrix_power",
        in_jax(lambda a: jnp.linalg.matrix_power(a, 5)),
        lambda a: a @ a @ a @ a @ a,
        transitions,
        mutants(
            jnp.linalg,
            "matrix_power",
            last_term_skipped=("(result @ z)", "(result[:, :-1] @ z[:-1])"),
            narrow_operand=("(z @ z)", "(z @ lax.reduce_precision(z, 8, 10))"),
        ),
    ),
    kernel(
        "kornia.rigid_inverse",
        linalg.inverse_transformation,
        undone,
        poses,
        mutants(
            linalg,
            "inverse_transformation",
            not_transposed=("-rmat_21, tvec_12", "-rmat_12, tvec_12"),
            narrow_operand=("-rmat_21, tvec_12", "-rmat_21.half().to(tvec_12), tvec_12"),
        ),
    ),
    kernel(
        "linear_operator.pinverse",
        pinverse.stable_pinverse,
        lambda a: torch.linalg.solve(a.T @ a, a.T),
        lambda draw: (draw.normal(80, 24),),
        mutants(
            pinverse,
            "stable_pinverse",
            jitter=("stable_qr(A)", "stable_qr(A + 1e-3 * torch.eye(*A.shape))"),
            narrow_factor=("stable_qr(A)", "(x.half().float() for x in stable_qr(A))"),
        ),
        FLOAT32,
    ),
    kernel(
        "torch.mahalanobis",
        multivariate_normal._batch_mahalanobis,
        lambda factor, x: (x @ torch.linalg.inv(factor @ factor.T) * x).sum(-1),
        factor_and_points,
        mutants(
            multivariate_normal,
            "_batch_mahalanobis",
            last_term_skipped=(".pow(2).sum(-2)", ".pow(2)[:, :-1].sum(-2)"),
            unit_diagonal=("upper=False", "upper=False, unitriangular=True"),
        ),
        FLOAT32,
    ),
    kernel(
        "torchmetrics.euclidean",
        euclidean.pairwise_euclidean_distance,
        lambda x, y: (x[:, None] - y).square().sum(-1).sqrt(),
        lambda draw: (draw.normal(340, 24, mean=4), draw.normal(300, 24, mean=4)),
        mutants(
            euclidean,
            "_pairwise_euclidean_distance_update",
            last_term_skipped=("x.mm(y.T)", "x[:, :-1].mm(y.T[:-1])"),
            narrow_product=("x.mm(y.T)", "x.mm(y.T).to(_orig_dtype)"),
            large_eps=("distance.sqrt()", "(distance + 1e-2).sqrt()"),
        ),
    ),
]
