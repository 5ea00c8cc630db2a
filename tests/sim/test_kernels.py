"""The simulator's own kernels agree with float64 on the CPU, forward and backward."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import compmode.sim  # noqa: F401

sdpa = F.scaled_dot_product_attention
QKV = [(2, 4, 37, 8), (2, 4, 70, 8), (2, 4, 70, 6)]


def padded_attention(q, k, v):
    return sdpa(q, k, v, torch.arange(70, device=q.device)[None] >= 40)


CASES = {
    "mm": (torch.mm, [(5, 70), (70, 33)]),
    "mv": (torch.mv, [(5, 70), (70,)]),
    "dot": (torch.dot, [(70,), (70,)]),
    "addmm": (partial(torch.addmm, beta=0.5, alpha=2), [(33,), (5, 70), (70, 33)]),
    "addmm_": (lambda c, a, b: c.clone().addmm_(a, b), [(5, 33), (5, 70), (70, 33)]),
    "baddbmm": (torch.baddbmm, [(2, 1, 3), (2, 5, 70), (2, 70, 3)]),
    "conv1d": (partial(F.conv1d, stride=2, dilation=2), [(2, 20, 11), (4, 20, 3), (4,)]),
    "conv2d": (
        partial(F.conv2d, stride=(2, 1), padding=(1, 2), groups=2),
        [(2, 8, 7, 6), (6, 4, 3, 2), (6,)],
    ),
    "conv3d": (partial(F.conv3d, padding=1), [(1, 2, 4, 5, 3), (3, 2, 2, 3, 1)]),
    "transposed": (
        partial(F.conv_transpose2d, stride=2, padding=(3, 1), output_padding=1, groups=2),
        [(2, 4, 5, 4), (4, 3, 3, 2), (6,)],
    ),
    "softmax": (partial(F.softmax, dim=1), [(3, 70, 2)]),
    "log_softmax": (partial(F.log_softmax, dim=-1), [(3, 70)]),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (5, 9), w, b), [(3, 5, 9), (5, 9), (5, 9)]),
    "group_norm": (lambda x, w, b: F.group_norm(x, 2, w, b), [(3, 4, 9), (4,), (4,)]),
    "batch_norm": (lambda x, w, b: F.batch_norm(x, None, None, w, b, True), [(3, 4, 19), (4,), (4,)]),
    "attention": (partial(sdpa, scale=0.2), QKV),
    "causal": (partial(sdpa, is_causal=True), QKV),
    "biased": (sdpa, [*QKV, (4, 1, 70)]),
    "padded": (padded_attention, QKV),
    "grouped": (partial(sdpa, enable_gqa=True), [(4, 5, 8), (2, 40, 8), (2, 40, 8)]),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", CASES)
def test_matches_float64(name, dtype):
    function, shapes = CASES[name]

    def run(device, compute):
        torch.manual_seed(0)
        inputs = [torch.randn(shape).to(dtype).to(device, compute).requires_grad_() for shape in shapes]
        y = function(*inputs)
        return y, *torch.autograd.grad(y, inputs, torch.randn(y.shape).to(dtype).to(y))

    for got, want in zip(run("sim", dtype), run("cpu", torch.float64), strict=True):
        assert (got.dtype, got.shape) == (dtype, want.shape)
        assert (got.cpu().double() - want).norm() <= 4 * torch.finfo(dtype).eps * want.norm()


def test_sums_in_another_order_than_the_cpu():
    a = torch.randn(40, 300)
    assert not torch.equal((a.to("sim") @ a.t().to("sim")).cpu(), a @ a.t())


def test_sixteen_bit_sums_accumulate_in_float32():
    ones = torch.ones(1, 2**14, dtype=torch.bfloat16, device="sim")
    assert (ones @ ones.t()).item() == 2**14


def test_beta_zero_ignores_nan():
    x = torch.ones(2, 2, device="sim")
    assert torch.addmm(x * torch.nan, x, x, beta=0).tolist() == [[2, 2], [2, 2]]


def test_bad_shapes_get_torchs_own_errors():
    x = torch.ones(2, 3, 3, device="sim")
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        x[:, 0] @ x[:, 0]
    with pytest.raises(RuntimeError, match="channels"):
        F.conv1d(x, x[:, :2])


def test_attention_logsumexp_and_fully_masked_rows():
    q, bias = torch.randn(1, 2, 40, 4).bfloat16(), torch.zeros(40, 40).bfloat16()
    bias[3] = -torch.inf
    fused = torch.ops.aten._scaled_dot_product_fused_attention_overrideable
    output, logsumexp, *_ = fused(*(x.to("sim") for x in (q, q, q, bias)))
    want = (q.float() @ q.float().mT / 2).logsumexp(-1)
    want[:, :, 3] = 0
    torch.testing.assert_close(logsumexp.cpu(), want)
    assert not output[:, :, 3].any()
