"""Triton kernels that are compiled for, and launched on, a GPU."""

import pytest
import torch

import compmode
from tests.optional import needs

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU"),
]
triton = needs("triton")
tl = triton.language
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def softmax(x_ptr, out_ptr, width, FILL: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    places = tl.program_id(0) * width + columns
    row = tl.load(x_ptr + places, mask=columns < width, other=FILL).to(tl.float32)
    powers = tl.exp(row - tl.max(row))
    tl.store(out_ptr + places, powers / tl.sum(powers), mask=columns < width)


def matmul(a_ptr, b_ptr, c_ptr, depth, END: tl.constexpr, PRECISION: tl.constexpr, BLOCK: tl.constexpr):
    side, along = tl.arange(0, 64), tl.arange(0, BLOCK)
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, END, BLOCK):
        a = tl.load(a_ptr + side[:, None] * depth + start + along[None, :])
        b = tl.load(b_ptr + (start + along[:, None]) * 64 + side[None, :])
        total = tl.dot(a, b, total, input_precision=PRECISION)
    tl.store(c_ptr + side[:, None] * 64 + side[None, :], total)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("fill", [-float("inf"), 0.0], ids=["right", "reads padding"])
def test_softmax(dtype, fill):
    kernel = compmode.operation(golden=lambda x: x.softmax(-1))(triton.jit(softmax))
    x = torch.randn(32, 900).to("cuda", dtype)
    with compmode.comparison_mode() as run:
        kernel[(32,)](x, torch.empty_like(x), 900, FILL=fill, BLOCK=1024)
    assert (run.checked, run.culprit_count) == (1, fill == 0), run.summary()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("precision", ["tf32", "ieee"])
@pytest.mark.parametrize("end", [512, 448], ids=["right", "drops a block"])
@pytest.mark.parametrize("draw", [torch.randn, torch.rand])
def test_autotuned_matmul(dtype, precision, end, draw):
    tuned = triton.autotune([triton.Config({"BLOCK": size}) for size in (32, 64)], key=["depth"])
    kernel = compmode.operation(golden=lambda a, b: a @ b)(tuned(triton.jit(matmul)))
    a, b, c = (draw(shape).to("cuda", dtype) for shape in ((64, 512), (512, 64), (64, 64)))
    with compmode.comparison_mode() as run:
        kernel[(1,)](a, b, c, 512, END=end, PRECISION=precision)
    assert (run.checked, run.culprit_count) == (1, end != 512), (run.summary(), *map(str, run.culprits))
