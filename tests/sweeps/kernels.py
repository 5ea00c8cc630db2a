"""Kernels that are right on an ordinary example, at the top level so that a reproducer can import them."""

import torch


def scaled(x, weight):
    return x * weight


def last_lane_dropped(x, weight):
    result = x * weight
    if x.shape[-1] % 32 == 1 and x.shape[-1] > 1:
        result[..., -1] = 0
    return result


def short_grid(x, weight):
    result = x * weight
    result[4096:] = 0
    return result


def strides_ignored(x, weight):
    return x.as_strided(x.shape, x.contiguous().stride()) * weight


def offset_ignored(x, weight):
    return x * weight.as_strided(weight.shape, weight.stride(), 0)


def half_only_bug(x, weight):
    return x * weight * (1.05 if x.dtype is torch.float16 else 1)


def nan_swallowed(x, weight):
    return torch.where(x.isnan(), 0, x * weight)


class WrongAtOddRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight, (grad.float() * x)[: len(x) // 2 * 2].sum(0).to(x.dtype)
