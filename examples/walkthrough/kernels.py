"""A kernel with a bug, for docs/walkthrough.md."""

import torch
import torch.nn.functional as F

import compmode

TILE = 32


def reference(x):
    return F.rms_norm(x, x.shape[-1:], eps=1e-6)


@compmode.operation(golden=reference)
def rms_norm(x):
    width = x.shape[-1]
    padded = F.pad(x.float(), (0, -width % TILE))
    mean = padded.square().sum(-1, keepdim=True) / padded.shape[-1]
    return (padded * torch.rsqrt(mean + 1e-6))[..., :width].to(x.dtype)
