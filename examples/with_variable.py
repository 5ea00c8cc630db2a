"""A script that knows nothing of compmode. Run it as:

COMPMODE=log COMPMODE_DEVICES=cpu python examples/with_variable.py

On an accelerator, COMPMODE=log is enough.
"""

import torch

model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.GELU(), torch.nn.Linear(128, 10))
print(model(torch.randn(8, 64)).argmax(1))
