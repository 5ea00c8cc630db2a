"""Checks a Triton kernel against its golden. Without a GPU, set TRITON_INTERPRET=1."""

import torch
import triton
import triton.language as tl

import compmode


@triton.jit
def add(x_ptr, y_ptr, out_ptr, n, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = places < n
    total = tl.load(x_ptr + places, mask=inside) + tl.load(y_ptr + places, mask=inside)
    tl.store(out_ptr + places, total, mask=inside)


@compmode.register_golden(add)
def add_golden(x, y):  # the buffer that it does not take is the output
    return x + y


device = "cuda" if torch.cuda.is_available() else "cpu"
x, y = torch.randn(2, 200, device=device)
out = torch.zeros_like(x)
with compmode.comparison_mode() as run:
    add[(200 // 64,)](x, y, out, 200, BLOCK=64)  # the bug: the grid should round up

print(run.culprits[0].op, "is the culprit")
