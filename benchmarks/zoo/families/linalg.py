"""Factorizations, whose signs are free."""

import torch

from ..inputs import FLOAT32
from ..kernel import Kind, Op


def square(draw):
    return (draw.matrix(((5, 5), (17, 17), (33, 33))),)


def symmetric(draw):
    (x,) = square(draw)
    return (x + x.T,)


def factorization(golden, make_args):
    return Op(golden, make_args, dtypes=FLOAT32, ranges=("normal", "positive", "tiny", "large"))


qr = factorization(torch.linalg.qr, square)
svd = factorization(torch.linalg.svd, square)
eigh = factorization(torch.linalg.eigh, symmetric)


@qr.healthy(Kind.BASIS)
def qr_positive_diagonal(x):
    q, r = torch.linalg.qr(x)
    signs = r.diagonal().sign()
    return q * signs, r * signs[:, None]


@qr.faulty(Kind.SCALE, qr_positive_diagonal)
def qr_flips_only_r(x):
    q, r = torch.linalg.qr(x)
    return q, r * r.diagonal().sign()[:, None]


@svd.healthy(Kind.BASIS)
def svd_of_the_transpose(x):
    u, values, vh = torch.linalg.svd(x.T)
    return vh.T, values, u.T


@svd.faulty(Kind.LAYOUT, svd_of_the_transpose)
def svd_returns_v_for_vh(x):
    u, values, vh = torch.linalg.svd(x.T)
    return vh.T, values, u


@eigh.healthy(Kind.BASIS)
def eigh_of_the_negation(x):
    values, vectors = torch.linalg.eigh(-x)
    return -values.flip(0), -vectors.flip(1)


@eigh.faulty(Kind.ORDER_BROKEN, eigh_of_the_negation)
def eigh_descending(x):
    values, vectors = torch.linalg.eigh(-x)
    return -values, -vectors
