"""Robust losses, divergences and likelihoods."""

from functools import partial

import torch
from kornia import losses
from torch._refs.nn import functional
from torch.distributions import Normal, kl
from torchmetrics.functional.audio import snr
from torchmetrics.functional.regression import crps, mse

from ...mutation import mutants
from ..common import WIDE_RANGE, audio, field, uniform

kernel = field("losses", "a")


def two_normals(draw):
    return tuple(x for _ in range(2) for x in (draw.normal(32, 64, std=0.5), uniform(draw, 0.5, 1.5, 32, 64)))


def normal_divergence(a, s, b, t):
    return torch.log(t / s) + (s**2 + (a - b) ** 2) / (2 * t**2) - 0.5


def ranked_probability(ensemble, truth):
    spread = (ensemble[:, None] - ensemble[..., None]).abs().mean()
    return (ensemble - truth[:, None]).abs().mean() - spread / 2


def noisy_and_clean(draw):
    clean = audio(draw, 24, 500)
    return clean + draw.normal(24, 500, mean=0.02, std=0.1), clean


def decibels(noisy, clean):
    return 10 * torch.log10(clean.var(-1) / (noisy - clean).var(-1))


KERNELS = [
    kernel(
        "kornia.welsch",
        losses.welsch_loss,
        lambda x, y: -torch.expm1(-((x - y) ** 2) / 2),
        lambda draw: (draw.normal(2, 3, 24, 30, std=0.6), draw.normal(2, 3, 24, 30, std=0.6)),
        mutants(
            losses,
            "welsch_loss",
            short_series=("torch.tanh(0.25 * squared)", "0.25 * squared"),
            term_dropped=("2.0 * t / (1.0 + t)", "2.0 * t"),
            saturated=("squared = diff**2", "squared = (diff**2).clamp(max=5)"),
        ),
    ),
    kernel(
        "torch.normal_kl",
        lambda a, s, b, t: kl.kl_divergence(Normal(a, s), Normal(b, t)),
        normal_divergence,
        two_normals,
        mutants(
            kl,
            "_kl_normal_normal",
            wrong_scale=("(p.loc - q.loc) / q.scale", "(p.loc - q.loc) / p.scale"),
            large_eps=("var_ratio.log()", "(var_ratio + 2e-2).log()"),
        ),
        WIDE_RANGE,
    ),
    kernel(
        "torch.poisson_nll",
        partial(functional.poisson_nll_loss, log_input=False, reduction="none"),
        lambda rate, count: rate - count * torch.log(rate + 1e-8),
        lambda draw: (uniform(draw, 0.02, 6, 50, 60), draw.integers(0, 8, 50, 60).to(draw.dtype)),
        mutants(
            functional,
            "poisson_nll_loss",
            eps_ignored=("input + eps", "input + 1e-6"),
            clamped=("input + eps", "input.clamp(min=0.05)"),
            narrow_logarithm=("torch.log(input + eps)", "torch.log(input + eps).bfloat16()"),
            always_full=("if full:", "if True:"),
        ),
    ),
    kernel(
        "torchmetrics.crps",
        crps.continuous_ranked_probability_score,
        ranked_probability,
        lambda draw: (draw.normal(120, 40), draw.normal(120)),
        mutants(
            crps,
            "_crps_update",
            unbiased=("* n_ensemble_members)", "* (n_ensemble_members - 1))"),
            member_skipped=("preds - observation_inflated)", "preds - observation_inflated)[:, 1:]"),
        ),
    ),
    kernel(
        "torchmetrics.mse",
        partial(mse.mean_squared_error, num_outputs=100),
        lambda x, y: (x - y).square().mean(0),
        lambda draw: (draw.normal(1040, 100), draw.normal(1040, 100)),
        mutants(
            mse,
            "_mean_squared_error_update",
            tail_skipped=("diff * diff", "(diff * diff)[:1024]"),
            narrow_accumulator=(
                "torch.sum(diff * diff, dim=0)",
                "sum(part.sum(0) for part in (diff * diff).split(4))",
            ),
        ),
    ),
    kernel(
        "torchmetrics.snr",
        partial(snr.signal_noise_ratio, zero_mean=True),
        decibels,
        noisy_and_clean,
        mutants(
            snr,
            "signal_noise_ratio",
            mean_kept=("if zero_mean:", "if False:"),
            wrong_signal=("torch.sum(target**2,", "torch.sum(preds**2,"),
        ),
        WIDE_RANGE,
    ),
]
