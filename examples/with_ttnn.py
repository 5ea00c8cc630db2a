"""TT-NN's ops are checked against the goldens that they carry. This runs on the host, with no device."""

import torch
import ttnn

import compmode


@ttnn.register_python_operation(name="ttnn.demo.scaled_add", golden_function=lambda a, b: (a + b) / 2)
def scaled_add(a, b):
    return ttnn.from_torch(ttnn.to_torch(a) + ttnn.to_torch(b))  # the scale is missing, yet its PCC is 1


with compmode.comparison_mode() as run:
    a, b = (ttnn.from_torch(torch.randn(32, 64), dtype=ttnn.bfloat16) for _ in range(2))
    scaled_add(ttnn.reshape(a, (64, 32)), ttnn.reshape(b, (64, 32)))

assert [culprit.op for culprit in run.culprits] == ["ttnn.demo.scaled_add"]
