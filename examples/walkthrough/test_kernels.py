import torch
from kernels import reference, rms_norm

import compmode


def test_rms_norm():
    assert compmode.sweep(rms_norm, reference, torch.randn(8, 64), seconds=5).ok
