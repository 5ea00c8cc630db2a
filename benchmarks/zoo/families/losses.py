"""Loss functions."""

import torch
import torch.nn.functional as F

from ..inputs import FLOAT16, FLOAT32, MODERATE
from ..kernel import Kind, Op

IGNORED = -100


def classified(draw):
    logits = draw.matrix(((4, 10), (37, 100), (70, 33), (6, 2051)))
    target = draw.integers(0, logits.shape[1], len(logits))
    target[1::7] = IGNORED
    return logits, target


def _token_losses(logits, target):
    shifted = logits.float() - logits.float().amax(-1, keepdim=True)
    losses = shifted.exp().sum(-1).log() - shifted.gather(1, target.clamp(min=0)[:, None])[:, 0]
    return losses * (target != IGNORED)


cross_entropy = Op(F.cross_entropy, classified)


@cross_entropy.healthy(Kind.REARRANGED)
def cross_entropy_fused(logits, target):
    return (_token_losses(logits, target).sum() / (target != IGNORED).sum()).to(logits.dtype)


@cross_entropy.faulty(Kind.SCALE, cross_entropy_fused)
def cross_entropy_counts_ignored_tokens(logits, target):
    return (_token_losses(logits, target).sum() / len(target)).to(logits.dtype)


@cross_entropy.faulty(Kind.ARGUMENT, cross_entropy_fused, dtypes=FLOAT32 + FLOAT16)
def cross_entropy_ignored_tokens_as_class_zero(logits, target):
    return cross_entropy_fused(logits, target.clamp(min=0))


def regression(draw):
    x = draw.matrix()
    return x, x + draw.normal(*x.shape, std=draw.pick(0.1, 1.0))


mse = Op(F.mse_loss, regression, ranges=MODERATE)


@mse.healthy(Kind.COMPOSITE)
def mse_stepwise(x, target):
    return (x - target).square().mean(-1).mean()


@mse.faulty(Kind.SCALE, mse_stepwise)
def mse_sums_the_rows(x, target):
    return (x - target).square().mean(-1).sum()


def binary(draw):
    logits = draw.matrix()
    return logits, draw.chance(0.5, *logits.shape).to(draw.dtype)


bce = Op(lambda x, target: F.binary_cross_entropy_with_logits(x, target, reduction="none"), binary)


@bce.healthy(Kind.REARRANGED)
def bce_stable(logits, target):
    x = logits.float()
    return (x.relu() - x * target + torch.log1p(torch.exp(-x.abs()))).to(logits.dtype)


@bce.faulty(Kind.CHEAPER, bce_stable, ranges=("outliers", "row scales", "large"))
def bce_clips_probabilities(logits, target):
    p = torch.sigmoid(logits.float()).clamp(1e-7, 1 - 1e-7)
    return -(target * p.log() + (1 - target) * (1 - p).log()).to(logits.dtype)
