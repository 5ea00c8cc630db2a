"""Gradient clipping, and one step of an optimizer, which returns the parameter and its state."""

import importlib
import math

import torch

from ...mutation import mutants
from ..common import WIDE_RANGE, blend, field, one_step, step_mutants, training_state

kernel = field("optimizers", "b")
clipping = importlib.import_module("pytorch_optimizer.optimizer.agc")


def clipped(p, g):
    allowed = 0.01 * p.square().sum(1, keepdim=True).sqrt()
    return g * (allowed / g.square().sum(1, keepdim=True).sqrt()).clamp(max=1)


def adadelta_state(draw):
    p, g, _, square = training_state(draw, size=0.1)
    return p, g, square, square.flip(0) / 100


def adadelta(p, g, squares, steps):
    squares = blend(squares, g * g, 0.9)
    step = g * ((steps + 1e-6) / (squares + 1e-6)).sqrt()
    return p - step, squares, blend(steps, step * step, 0.9)


def adamax_state(draw):
    p, g, m, square = training_state(draw, size=0.1)
    return p, g, m, square.sqrt()


def adamax(p, g, m, peak):
    m, peak = blend(m, g, 0.9), torch.maximum(0.999 * peak, g.abs() + 1e-8)
    return p - 1e-2 / (1 - 0.9**4) * m / peak, m, peak


def momentum_at(step):
    return 0.9 * (1 - 0.96 ** (0.004 * step) / 2)


def nadam_step(p, g, m, v):
    product = torch.tensor(math.prod(map(momentum_at, range(1, 30))))
    step = one_step(
        torch.optim.NAdam, ("exp_avg", "exp_avg_sq", "mu_product"), 30, lr=1e-2, betas=(0.9, 0.98)
    )
    return step(p, g, m, v, product)[:3]


def nadam(p, g, m, v):
    m, v = blend(m, g, 0.9), blend(v, g * g, 0.98)
    now, ahead, product = momentum_at(30), momentum_at(31), math.prod(map(momentum_at, range(1, 31)))
    direction = (1 - now) * g / (1 - product) + ahead * m / (1 - product * ahead)
    return p - 1e-2 * direction / ((v / (1 - 0.98**30)).sqrt() + 1e-8), m, v


def rmsprop(p, g, m, v):
    m, v = blend(m, g, 0.9), blend(v, g * g, 0.9)
    return p - 1e-2 * g / ((v - m * m).sqrt() + 1e-8), m, v


def centred_state(draw):
    p, g, m, square = training_state(draw, (320, 330))
    return p, g, m, square + m * m


KERNELS = [
    kernel(
        "pytorch_optimizer.agc",
        lambda p, g: clipping.agc(p, g),
        clipped,
        lambda draw: training_state(draw, size=1e-2)[:2],
        mutants(
            clipping,
            "agc",
            wrong_axis=("unit_norm(p)", "unit_norm(p.T).T"),
            eps_added=("unit_norm(grad).clamp_min_(eps)", "unit_norm(grad).add_(eps)"),
        ),
    ),
    kernel(
        "torch.adadelta",
        one_step(torch.optim.Adadelta, ("square_avg", "acc_delta"), 10),
        adadelta,
        adadelta_state,
        step_mutants(
            "adadelta",
            eps_outside=("acc_delta.add(eps).sqrt_()", "acc_delta.sqrt().add_(eps)"),
            small_eps=("square_avg.add(eps)", "square_avg.add(1e-8)"),
        ),
        WIDE_RANGE,
    ),
    kernel(
        "torch.adamax",
        one_step(torch.optim.Adamax, ("exp_avg", "exp_inf"), 4, lr=1e-2),
        adamax,
        adamax_state,
        step_mutants(
            "adamax",
            off_by_one=("beta1 ** _get_value(step_t)", "beta1 ** (_get_value(step_t) + 1)"),
            decay_dropped=("exp_inf.mul_(beta2),", "exp_inf,"),
        ),
    ),
    kernel(
        "torch.nadam",
        nadam_step,
        nadam,
        training_state,
        step_mutants(
            "nadam",
            no_bias_correction=("exp_avg_sq.div(bias_correction2)", "exp_avg_sq"),
            narrow_state=(
                "exp_avg.lerp_(grad, 1 - beta1)",
                "exp_avg.copy_(exp_avg.lerp(grad, 1 - beta1).half())",
            ),
        ),
        WIDE_RANGE,
    ),
    kernel(
        "torch.rmsprop",
        one_step(torch.optim.RMSprop, ("grad_avg", "square_avg"), 10, alpha=0.9, centered=True),
        rmsprop,
        centred_state,
        step_mutants(
            "rmsprop",
            not_centred=("grad_avg, grad_avg, value=-1", "grad_avg, grad_avg, value=0"),
            eps_inside=("avg.add_(eps)", "(avg * avg + eps).sqrt()"),
        ),
        WIDE_RANGE,
    ),
]
