"""Steps that write their arguments."""

import torch

from ..inputs import FLOAT16, FLOAT32, RAGGED
from ..kernel import Kind, Op
from ._device import whole_tiles


def sgd_args(draw):
    param = draw.matrix(RAGGED[1:]).T
    # A 16-bit weight does not notice a small step.
    rate = draw.pick(1e-2, 1e-4) if draw.dtype == torch.float32 else 0.25
    return param, draw.values(*param.shape), rate


sgd = Op(lambda param, grad, rate: param.add_(grad, alpha=-rate), sgd_args, mutates=("param",))


@sgd.healthy(Kind.COMPOSITE)
def sgd_copies_back(param, grad, rate):
    return param.copy_(param.contiguous().sub_(rate * grad))


@sgd.healthy(Kind.UNSEEN_WRITE, dtypes=FLOAT32 + FLOAT16)
def sgd_through_numpy(param, grad, rate):
    param.numpy()[...] -= rate * grad.numpy()
    return param


@sgd.faulty(Kind.WRITE_DROPPED, sgd_copies_back)
def sgd_updates_a_contiguous_copy(param, grad, rate):
    param.contiguous().sub_(rate * grad)
    return param


@sgd.faulty(Kind.UNCOMPUTED, sgd_copies_back)
def sgd_whole_tiles_only(param, grad, rate):
    n = whole_tiles(len(param))
    sgd_copies_back(param[:n], grad[:n], rate)
    return param


@sgd.faulty(Kind.DAMAGE, sgd_copies_back)
def sgd_scales_the_gradient_in_place(param, grad, rate):
    return param.copy_(param.contiguous().sub_(grad.mul_(rate)))


BETA1, BETA2, EPS, DECAY = 0.9, 0.999, 1e-8, 0.1


def adamw_args(draw):
    grad = draw.matrix(RAGGED)
    size = grad.float().square().mean().sqrt()
    param, first = draw.normal(*grad.shape, std=0.05), draw.normal(*grad.shape, std=0.3) * size
    second = (draw.normal(*grad.shape).square() + 0.1) * size**2
    return param, grad, first, second, draw.pick(2, 10, 500), 1e-3 if draw.dtype == torch.float32 else 1e-2


def adamw_golden(param, grad, first, second, step, rate):
    first.lerp_(grad, 1 - BETA1)
    second.mul_(BETA2).addcmul_(grad, grad, value=1 - BETA2)
    denominator = (second / (1 - BETA2**step)).sqrt() + EPS
    param.mul_(1 - rate * DECAY).addcdiv_(first, denominator, value=-rate / (1 - BETA1**step))


# Nobody keeps Adam's second moment in float16: it has too little range.
adamw = Op(adamw_golden, adamw_args, mutates=("param", "first", "second"), dtypes=(*FLOAT32, torch.bfloat16))


def _adamw(param, grad, first, second, step, rate, decay=DECAY):
    grad = grad.float()
    first = BETA1 * first.float() + (1 - BETA1) * grad
    second = BETA2 * second.float() + (1 - BETA2) * grad * grad
    update = first / (1 - BETA1**step) / (second.sqrt() * (1 - BETA2**step) ** -0.5 + EPS)
    return param.float() - rate * (update + decay * param.float()), first, second


def _store(targets, values):
    for target, value in zip(targets, values, strict=True):
        target.copy_(value)


@adamw.healthy(Kind.REARRANGED)
def adamw_fused(param, grad, first, second, step, rate):
    _store((param, first, second), _adamw(param, grad, first, second, step, rate))


@adamw.healthy(Kind.COMPOSITE)
def adamw_stepwise(param, grad, first, second, step, rate):
    first.mul_(BETA1).add_(grad * (1 - BETA1))
    second.mul_(BETA2).add_(grad.square() * (1 - BETA2))
    update = first / (second.sqrt() / (1 - BETA2**step) ** 0.5 + EPS)
    param.mul_(1 - rate * DECAY).sub_(update * (rate / (1 - BETA1**step)))


@adamw.faulty(Kind.ARGUMENT, adamw_fused, dtypes=FLOAT32)
def adamw_without_decay(param, grad, first, second, step, rate):
    _store((param, first, second), _adamw(param, grad, first, second, step, rate, decay=0.0))


@adamw.faulty(Kind.SCALE, adamw_fused, dtypes=FLOAT32)
def adamw_step_count_off_by_one(param, grad, first, second, step, rate):
    _store((param, first, second), _adamw(param, grad, first, second, step + 1, rate))


@adamw.faulty(Kind.WRITE_DROPPED, adamw_fused)
def adamw_second_moment_not_stored(param, grad, first, second, step, rate):
    _store((param, first), _adamw(param, grad, first, second, step, rate)[:2])


def out_args(draw):
    x = draw.matrix(RAGGED)
    return x, draw.normal(*x.shape), draw.normal(len(x), 2 * x.shape[1])[:, ::2]


mul_out = Op(lambda x, y, out: torch.mul(x, y, out=out), out_args, mutates=("out",))


@mul_out.faulty(Kind.WRITE_DROPPED, lambda x, y, out: out.copy_(x * y))
def mul_out_returns_a_temporary(x, y, out):
    return out.contiguous().copy_(x * y)
