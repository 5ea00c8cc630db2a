"""Finds a faulty kernel of the simulated device. With real hardware, use its device and plant nothing."""

import torch

import compmode
from compmode import sim

model = torch.nn.Sequential(torch.nn.Linear(64, 200), torch.nn.GELU(), torch.nn.Linear(200, 32)).to("sim")
x = torch.randn(8, 64, device="sim")

with sim.fault("tail_tile"), compmode.comparison_mode() as run:
    model(x)

for culprit in run.culprits:
    print(f"{culprit.op} in module {culprit.module}, called at line {culprit.stack[-1].lineno}")
