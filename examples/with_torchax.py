"""Finds a real fault in torchax: its average pooling counts cells that lie outside the image."""

import torch
import torchax

import compmode

model = torch.nn.Sequential(
    torch.nn.Conv2d(3, 4, 3, padding=1),
    torch.nn.ReLU(),
    torch.nn.AvgPool2d(2, ceil_mode=True),
)
with torchax.default_env(), compmode.comparison_mode() as run, torch.no_grad():
    model.to("jax")(torch.randn(1, 3, 7, 7).to("jax"))

for culprit in run.culprits:
    print(f"{culprit.op} in module {culprit.module} is the culprit")
