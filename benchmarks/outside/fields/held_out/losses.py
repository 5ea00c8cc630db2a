"""Robust, detection, image and audio losses."""

import torch
from kornia import losses
from torchmetrics.functional.audio import sdr

from ...mutation import mutants
from ..common import audio, field, picture

kernel = field("losses", "b")


def focal(logits, target):
    p, q = logits.sigmoid(), (-logits).sigmoid()
    return -0.25 * target * q**2 * p.log() - 0.75 * (1 - target) * p**2 * q.log()


def variation(x):
    return x.diff(dim=-1).abs().sum((-2, -1)) + x.diff(dim=-2).abs().sum((-2, -1))


def distortion_ratio(estimate, source):
    projected = source * (estimate * source).sum(-1, keepdim=True) / source.square().sum(-1, keepdim=True)
    return 10 * torch.log10(projected.square().sum(-1) / (estimate - projected).square().sum(-1))


def estimate_and_source(draw):
    source = audio(draw, 12, 2000)
    return 0.8 * source + draw.normal(12, 2000, std=0.05), source


KERNELS = [
    kernel(
        "kornia.charbonnier",
        losses.charbonnier_loss,
        lambda x, y: torch.expm1(torch.log1p((x - y) ** 2) / 2),
        lambda draw: (picture(draw, 1, 3, 32, 40), picture(draw, 1, 3, 32, 40)),
        mutants(
            losses,
            "charbonnier_loss",
            cancellation=(
                "small_squared / ((small_squared + 1.0).sqrt() + 1.0)",
                "(small_squared.to(output_dtype) + 1.0).sqrt() - 1.0",
            ),
            root_dropped=("(small_squared + 1.0).sqrt()", "(small_squared + 1.0)"),
        ),
    ),
    kernel(
        "kornia.focal",
        losses.binary_focal_loss_with_logits,
        focal,
        lambda draw: (draw.normal(1300, 80, mean=-2, std=2), draw.chance(0.05, 1300, 80).to(draw.dtype)),
        mutants(
            losses,
            "binary_focal_loss_with_logits",
            wrong_exponent=("(gamma * log_probs_pos)", "(0.9 * gamma * log_probs_pos)"),
            weight_dropped=("(1.0 - alpha) * neg_term", "neg_term"),
            large_eps=("nn.functional.logsigmoid(pred)", "(pred.sigmoid() + 1e-4).log()"),
        ),
    ),
    kernel(
        "kornia.total_variation",
        losses.total_variation,
        variation,
        lambda draw: (picture(draw, 4, 3, 28, 36),),
        mutants(
            losses,
            "total_variation",
            narrow_accumulator=("res2 = res2.sum(dim=-1)", "res2 = sum(res2.unbind(-1))"),
            wraps_around=("img[..., 1:, :] - img[..., :-1, :]", "img.roll(-1, -2) - img"),
        ),
    ),
    kernel(
        "torchmetrics.si_sdr",
        sdr.scale_invariant_signal_distortion_ratio,
        distortion_ratio,
        estimate_and_source,
        mutants(
            sdr,
            "scale_invariant_signal_distortion_ratio",
            tail_skipped=("torch.sum(noise**2, dim=-1)", "torch.sum(noise[..., :1984] ** 2, dim=-1)"),
            narrow_accumulator=("torch.sum(target_scaled**2, dim=-1)", "sum((target_scaled**2).unbind(-1))"),
        ),
    ),
]
