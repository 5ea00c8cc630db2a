"""Optimizer steps, which return the parameter and its state, and gradient clipping."""

import math

import torch
from pytorch_optimizer import LARS, AdaMod, PAdam
from torch.nn.utils import clip_grad

from ...mutation import mutants
from ..common import WIDE_RANGE, blend, field, one_step, step_mutants, training_state, uniform

kernel = field("optimizers", "a")
MOMENTS = ("exp_avg", "exp_avg_sq")


def state_with_rates(draw):
    p, g, m, v = training_state(draw)
    return p, g, m, v, 3e-3 / v.sqrt() * uniform(draw, 0.5, 1.5, *v.shape)


def adamod(p, g, m, v, mean_rate):
    m, v = blend(m, g, 0.9), blend(v, g * g, 0.99)
    rate = 1e-2 * math.sqrt(1 - 0.99**15) / (1 - 0.9**15) / (v.sqrt() + 1e-8)
    mean_rate = blend(mean_rate, rate, 0.9)
    return p - torch.minimum(rate, mean_rate) * m, m, v, mean_rate


def lars(p, g, m):
    m = 0.9 * m + 0.02 * p.norm() / (g.norm() + 0.01 * p.norm()) * (g + 0.01 * p)
    return p - 2 * m, m


def padam(p, g, m, v):
    m, v = blend(m, g, 0.9), blend(v, g * g, 0.98)
    return p - 0.5 * math.sqrt(1 - 0.98**30) / (1 - 0.9**30) * m / (v.sqrt() + 1e-8) ** 0.5, m, v


def summed_state(draw):
    p, g, _, square = training_state(draw)
    return p, g, 5 * square


def adagrad(p, g, total):
    total = total + g * g
    return p - 0.02 / (1 + 5 * 0.05) * g / (total.sqrt() + 1e-10), total


def clip(*gradients):
    parameters = [torch.zeros_like(gradient) for gradient in gradients]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    clip_grad.clip_grad_norm_(parameters, 1.0, foreach=False)
    return gradients


def clipped(*gradients):
    norm = sum(gradient.square().sum() for gradient in gradients).sqrt()
    return tuple(gradient / (norm + 1e-6).clamp(min=1) for gradient in gradients)


def nesterov(p, g, m):
    g = g + 0.05 * p
    m = 0.9 * m + g
    return p - 0.1 * (g + 0.9 * m), m


KERNELS = [
    kernel(
        "pytorch_optimizer.adamod",
        one_step(AdaMod, (*MOMENTS, "exp_avg_lr"), 15, lr=1e-2, betas=(0.9, 0.99, 0.9)),
        adamod,
        state_with_rates,
        mutants(
            AdaMod,
            "_step_per_param",
            bound_dropped=("torch.min(update, exp_avg_lr, out=update)", "pass"),
            wrong_decay=("1.0 - beta3", "1.0 - beta2"),
        ),
        WIDE_RANGE,
    ),
    kernel(
        "pytorch_optimizer.lars",
        one_step(
            LARS, ("momentum_buffer",), 5, lr=2.0, momentum=0.9, weight_decay=0.01, trust_coefficient=0.02
        ),
        lars,
        lambda draw: training_state(draw, size=3e-3)[:3],
        mutants(
            LARS,
            "_step_per_param",
            term_dropped=("update_norm + group['weight_decay'] * param_norm", "update_norm"),
            decay_dropped=("grad.add_(p, alpha=group['weight_decay'])", "pass"),
        ),
        WIDE_RANGE,
    ),
    kernel(
        "pytorch_optimizer.padam",
        one_step(PAdam, MOMENTS, 30, lr=0.5, betas=(0.9, 0.98), partial=0.25),
        padam,
        training_state,
        mutants(
            PAdam,
            "_step_per_param",
            eps_inside=("exp_avg_sq.sqrt().add_(group['eps'])", "(exp_avg_sq + group['eps']).sqrt()"),
            wrong_exponent=("group['partial'] * 2", "group['partial']"),
        ),
        WIDE_RANGE,
    ),
    kernel(
        "torch.adagrad",
        one_step(torch.optim.Adagrad, ("sum",), 6, lr=0.02, lr_decay=0.05),
        adagrad,
        summed_state,
        step_mutants(
            "adagrad",
            off_by_one=("(step - 1) * lr_decay", "step * lr_decay"),
            stale_sum=("state_sum.sqrt().add_(eps)", "(state_sum - grad * grad).sqrt().add_(eps)"),
        ),
        WIDE_RANGE,
    ),
    kernel(
        "torch.clip_grad_norm",
        clip,
        clipped,
        lambda draw: (draw.normal(64, 80, std=0.05), draw.normal(80, 20, std=0.05), draw.normal(20, std=0.2)),
        mutants(
            clip_grad,
            "_clip_grads_with_norm_",
            large_eps=("total_norm + 1e-6", "total_norm + 1e-2"),
            last_tensor_skipped=("for g in device_grads:", "for g in device_grads[:-1]:"),
        )
        + mutants(
            clip_grad,
            "clip_grad_norm_",
            last_norm_skipped=("_get_total_norm(grads,", "_get_total_norm(grads[:-1],"),
        ),
    ),
    kernel(
        "torch.nesterov",
        one_step(
            torch.optim.SGD, ("momentum_buffer",), 5, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.05
        ),
        nesterov,
        lambda draw: training_state(draw, (310, 340), size=0.1)[:3],
        step_mutants(
            "sgd",
            no_lookahead=("if nesterov:", "if False:"),
            decay_dropped=("if weight_decay != 0:", "if False:"),
            momentum_dropped=("grad.add(buf, alpha=momentum)", "grad.add(buf)"),
        ),
    ),
]
