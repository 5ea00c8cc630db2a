"""One step of an optimizer, some way into training. Each returns the parameter and its state."""

import math

import torch
from pytorch_optimizer import QHM, AdaBelief

from ...mutation import mutants
from ..common import WIDE_RANGE, blend, field, one_step, step_mutants, training_state

kernel = field("optimizers", "a")
MOMENTS = ("exp_avg", "exp_avg_sq")


def adabelief(p, g, m, s):
    m = blend(m, g, 0.9)
    s = blend(s, (g - m) ** 2, 0.999) + 1e-16
    return p - 1e-2 * m / (1 - 0.9**20) / ((s / (1 - 0.999**20)).sqrt() + 1e-16), m, s


def qhm(p, g, m):
    m = blend(m, g, 0.9)
    return p - 0.1 * blend(m, g, 0.7), m


def factored_state(draw):
    p, g, _, square = training_state(draw)
    return p, g, square.mean(1, keepdim=True), square.mean(0, keepdim=True)


def adafactor(p, g, rows, columns):
    rows = blend(rows, g.square().mean(1, keepdim=True), 1 - 10**-0.8)
    columns = blend(columns, g.square().mean(0, keepdim=True), 1 - 10**-0.8)
    update = g / (rows * columns / rows.mean()).sqrt()
    update = update / update.square().mean().sqrt().clamp(min=1)
    return p - 0.1 * p.square().mean().sqrt() * update, rows, columns


def adamw(p, g, m, v):
    m, v = blend(m, g, 0.9), blend(v, g * g, 0.95)
    return p * (1 - 3e-3 * 0.1) - 3e-3 * m / (1 - 0.9**8) / ((v / (1 - 0.95**8)).sqrt() + 1e-8), m, v


def radam(p, g, m, v):
    m, v = blend(m, g, 0.9), blend(v, g * g, 0.99)
    longest = 2 / 0.01 - 1
    length = longest - 2 * 12 * 0.99**12 / (1 - 0.99**12)
    rectifier = math.sqrt((length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length))
    return p - 0.1 * rectifier * m / (1 - 0.9**12) * math.sqrt(1 - 0.99**12) / (v.sqrt() + 1e-8), m, v


KERNELS = [
    kernel(
        "pytorch_optimizer.adabelief",
        one_step(AdaBelief, ("exp_avg", "exp_avg_var"), 20, lr=1e-2, eps=1e-16),
        adabelief,
        training_state,
        mutants(
            AdaBelief,
            "_step_per_param",
            mean_not_subtracted=("grad - exp_avg", "grad"),
            no_bias_correction=("de_nom.div_(bias_correction2_sq)", "de_nom"),
        ),
        WIDE_RANGE,
    ),
    kernel(
        "pytorch_optimizer.qhm",
        one_step(QHM, ("momentum_buffer",), 5, lr=0.1, momentum=0.9, nu=0.7),
        qhm,
        lambda draw: training_state(draw, size=0.1)[:3],
        mutants(
            QHM,
            "step",
            weight_dropped=("alpha=-group['lr'] * group['nu']", "alpha=-group['lr']"),
            narrow_gradient=("buf.lerp_(grad,", "buf.lerp_(grad.bfloat16().to(buf),"),
        ),
    ),
    kernel(
        "torch.adafactor",
        one_step(torch.optim.Adafactor, ("row_var", "col_var"), 10, lr=0.1, eps=(1e-15, 1e-3)),
        adafactor,
        factored_state,
        step_mutants(
            "_adafactor",
            wrong_axis=(".div_(grad.size(-2))", ".div_(grad.size(-1))"),
            off_by_one=("step_float**beta2_decay", "(step_float + 1)**beta2_decay"),
        ),
        WIDE_RANGE,
    ),
    kernel(
        "torch.adamw",
        one_step(torch.optim.AdamW, MOMENTS, 8, lr=3e-3, betas=(0.9, 0.95), weight_decay=0.1),
        adamw,
        lambda draw: training_state(draw, (320, 330)),
        step_mutants(
            "adam",
            decay_dropped=("param.mul_(1 - lr * weight_decay)", "pass"),
            eps_inside=(
                "(exp_avg_sq.sqrt() / bias_correction2_sqrt).add_(eps)",
                "(exp_avg_sq / bias_correction2 + eps).sqrt()",
            ),
        ),
        WIDE_RANGE,
    ),
    kernel(
        "torch.radam",
        one_step(torch.optim.RAdam, MOMENTS, 12, lr=0.1, betas=(0.9, 0.99)),
        radam,
        training_state,
        step_mutants(
            "radam",
            wrong_constant=("(rho_t - 4)", "(rho_t - 2)"),
            large_eps=("exp_avg_sq_sqrt.add_(eps)", "exp_avg_sq_sqrt.add_(1e-6)"),
        ),
        WIDE_RANGE,
    ),
]
