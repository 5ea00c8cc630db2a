"""Checks kernels of your own: one against a shipped golden, and one against a golden that you write."""

import torch

import compmode
import golden


@compmode.operation(golden=golden.softmax)
def softmax(x, dim=-1):
    powers = torch.exp2((x - x.amax(dim, keepdim=True)) * 1.4426950408889634)
    return powers / powers.sum(dim, keepdim=True)


@compmode.operation(name="mylib.variance")
def variance(x):
    return (x - x.mean(-1, keepdim=True)).square().mean(-1)  # the bug: it divides by n, not n - 1


@compmode.register_golden("mylib.variance")
def unbiased_variance(x):
    return x.var(-1)


x = torch.randn(16, 40, dtype=torch.bfloat16)
try:
    with compmode.comparison_mode(on_mismatch="raise"):
        softmax(x)
        variance(x)
except compmode.MismatchError as error:
    print(error)
