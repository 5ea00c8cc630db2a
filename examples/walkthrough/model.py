"""A model that uses that kernel."""

import torch
from kernels import rms_norm


class Block(torch.nn.Linear):
    def forward(self, x):
        return super().forward(rms_norm(x)).relu()


torch.manual_seed(0)
model = torch.nn.Sequential(Block(64, 200), Block(200, 64), Block(64, 10))
print(model(torch.randn(16, 64)).argmax(-1))
