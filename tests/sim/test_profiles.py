"""Each emulation shows its trait, and a plain run of the simulator does not."""

import contextlib
import itertools
import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from compmode import sim
from compmode.errors import ConfigError

aten = torch.ops.aten
BF16 = torch.bfloat16


def both(function, *args, profile="cuda"):
    """The results on a plain simulator and under the profile."""

    def run():
        return function(*tree_map_only(torch.Tensor, lambda x: x.to("sim"), args)).cpu()

    plain = run()
    with sim.profile(profile):
        return plain, run()


def error(got, want):
    return float((got.double() - want.double()).norm() / want.double().norm())


def gradient(function, x):
    """Of an output whose own gradient is positive, and the same in every dtype."""
    y = function(x.requires_grad_())
    seed = torch.rand(y.shape, generator=torch.Generator().manual_seed(1)).to(BF16)
    return torch.autograd.grad(y, x, seed.to(y))[0]


@pytest.fixture
def set_flag():
    """Torch's flags cannot be deleted, which is how monkeypatch would restore them."""
    with contextlib.ExitStack() as stack:

        def set_flag(owner, name, value):
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        yield set_flag


class Seen(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op)
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["rocm", None, ["cuda"]])
def test_an_unknown_profile_is_refused(name):
    with pytest.raises(ConfigError, match="profile"), sim.profile(name):
        pass


def test_a_profile_holds_on_every_thread_and_the_innermost_wins():
    ones, totals = torch.ones(300, 2, dtype=BF16, device="sim"), []

    def total():
        totals.append(ones.cumsum(0)[-1, 0].item())

    with sim.profile("cuda"):
        thread = threading.Thread(target=total)
        thread.start()
        thread.join()
        with sim.profile("tenstorrent"):
            total()
        total()
    total()
    assert totals == [256, 300, 256, 300]


@pytest.mark.parametrize(
    ("scan", "step", "centre"),
    [(torch.cumsum, torch.add, 0), (torch.cumprod, torch.mul, 1), (torch.logcumsumexp, torch.logaddexp, 0)],
)
def test_scans_round_every_step(scan, step, centre):
    x = (centre + torch.randn(200, 3) / 30).to(BF16)
    plain, outer = both(lambda x: scan(x, 0), x)
    assert torch.equal(outer, torch.stack(list(itertools.accumulate(x, step))))
    _, inner = both(lambda x: scan(x, 1), x.T)
    assert error(plain, scan(x.double(), 0)) < error(inner.T, scan(x.double(), 0)) < 0.05
    assert not torch.equal(inner.T, outer)


def test_the_last_dimension_is_scanned_in_blocks():
    # 512 rows make blocks of 32. In each, the carry meets 1, 1, 2, 4, 8 and 16 in turn.
    x = torch.ones(512, 64, dtype=BF16)
    x[:, :32], x[:, 0] = 0, 512
    plain, blocked = both(lambda x: x.clone().cumsum_(-1), x)
    assert (plain[0, -1], blocked[0, -1]) == (544, 540)


RESAMPLINGS = {
    "linear": (partial(F.interpolate, scale_factor=7.3, mode="linear"), (2, 3, 5)),
    "bilinear": (partial(F.interpolate, scale_factor=(8, 3.3), mode="bilinear"), (2, 3, 5, 4)),
    "bicubic": (partial(F.interpolate, size=(17, 30), mode="bicubic", align_corners=True), (2, 3, 5, 4)),
    "trilinear": (partial(F.interpolate, scale_factor=3, mode="trilinear"), (1, 2, 3, 4, 2)),
    "reflect": (partial(F.pad, pad=(3, 2, 4, 1), mode="reflect"), (2, 8, 5, 4)),
    "replicate": (partial(F.pad, pad=(9, 2, 0, 7), mode="replicate"), (2, 8, 5, 4)),
    "pool": (partial(F.adaptive_avg_pool2d, output_size=(13, 9)), (2, 3, 5, 4)),
    "index_select": (lambda x: x.index_select(1, torch.arange(90).to(x.device) % 5), (4, 5, 3)),
    "gather": (lambda x: x.gather(0, (torch.arange(90).to(x.device) % 5)[:, None].expand(90, 16)), (5, 16)),
}


@pytest.mark.parametrize("name", RESAMPLINGS)
def test_atomics_add_in_sixteen_bits(name):
    function, shape = RESAMPLINGS[name]
    x = torch.zeros(shape, dtype=BF16)
    want = gradient(function, x.double())
    _, atomic = both(partial(gradient, function), x)
    assert error(want.to(BF16), want) < error(atomic, want) < 0.03


def test_atomics_stall_where_a_float32_sum_does_not():
    plain, atomic = both(
        lambda grad: aten.upsample_bilinear2d_backward(grad, [32, 32], [1, 1, 1, 1], True),
        torch.ones(1, 1, 32, 32, dtype=BF16),
    )
    assert (plain.item(), atomic.item()) == (1024, 256)


def test_addmm_activation_uses_the_tanh_gelu():
    x = torch.linspace(-4, 4, 64)[None]
    plain, fused = both(partial(torch._addmm_activation, use_gelu=True), torch.zeros(64), x, torch.eye(64))
    assert error(plain, F.gelu(x)) < 1e-6 < 1e-5 < error(fused, F.gelu(x))
    assert error(fused, F.gelu(x, approximate="tanh")) < 1e-6


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_encoder_takes_the_fused_op_with_the_tanh_gelu(mode):
    layer = nn.TransformerEncoderLayer(32, 2, 48, 0.0, "gelu", batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 1), torch.randn(2, 9, 32)
    exact = encoder(x).detach()
    encoder.layers[0].activation = partial(F.gelu, approximate="tanh")
    tanh = encoder(x).detach()
    encoder.to("sim").eval()
    with mode(), Seen() as seen:
        plain, fused = both(encoder, x)
    assert seen.ops.count(aten._transformer_encoder_layer_fwd.default) == 2
    assert aten.addmm.default not in seen.ops
    assert max(error(plain, exact), error(fused, tanh)) < 1e-6 < 1e-5 < error(fused, exact)


def test_a_fault_does_not_reach_the_parts_of_an_op():
    x = torch.randn(30, 8, device="sim")
    with sim.profile("cuda"), sim.fault("nan", "*mm") as planted:
        assert torch.cdist(x, x).isfinite().all()
        assert (x @ x.T).isnan().any()
    assert planted.hits == 1


def self_attention(x, w, b):
    return torch._native_multi_head_attention(x, x, x, 16, 2, w, b, w[:16], b[:16])[1]


def grouped(a, b):
    return torch._grouped_mm(a, b, torch.tensor([3, 8], dtype=torch.int32, device=a.device))


WITH_A_MATMUL = {
    "mm": (torch.mm, [(8, 16), (16, 8)]),
    "baddbmm": (torch.baddbmm, [(8,), (2, 8, 16), (2, 16, 8)]),
    "addbmm": (torch.addbmm, [(8,), (2, 8, 16), (2, 16, 8)]),
    "activation": (torch._addmm_activation, [(8,), (8, 16), (16, 8)]),
    "cdist": (torch.cdist, [(30, 8), (30, 8)]),
    "affine_grid": (partial(F.affine_grid, size=(2, 1, 7, 7), align_corners=False), [(2, 2, 3)]),
    "bilinear": (F.bilinear, [(4, 8), (4, 6), (5, 8, 6)]),
    "conv_tbc": (torch.conv_tbc, [(9, 2, 8), (3, 8, 4), (4,)]),
    "attention": (self_attention, [(2, 5, 16), (48, 16), (48,)]),
    "grouped": (grouped, [(8, 16), (2, 16, 8)]),
}


@pytest.mark.parametrize("name", WITH_A_MATMUL)
def test_tf32_follows_the_matmul_flag(name, set_flag):
    function, shapes = WITH_A_MATMUL[name]
    args = [torch.randn(shape) for shape in shapes]
    assert error(*both(function, *args)) < 1e-5
    set_flag(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    assert 2e-5 < error(*both(function, *args)) < 1e-2


def test_convolutions_are_tf32_unless_depthwise():
    x, w = torch.randn(2, 8, 9, 9), torch.randn(8, 8, 3, 3)
    assert 1e-4 < error(*both(F.conv2d, x, w)) < 1e-3
    assert 1e-4 < error(*both(lambda x, w: gradient(lambda x: F.conv2d(x, w), x), x, w)) < 1e-3
    assert torch.equal(*both(partial(F.conv2d, groups=8), x, w[:, :1]))


def test_winograd_errs_at_the_scale_of_its_tile(set_flag):
    set_flag(torch.backends.cudnn.conv, "fp32_precision", "ieee")
    x, w = torch.randn(2, 16, 9, 14), torch.randn(8, 16, 3, 3)
    want = F.conv2d(x.double(), w.double(), padding=1)
    plain, winograd = both(partial(F.conv2d, padding=1), x, w)
    assert 3 * error(plain, want) < error(winograd, want) < 1e-5
    assert torch.equal(*both(partial(F.conv2d, stride=2), x, w))


@pytest.mark.parametrize("dtype", [torch.float32, BF16, torch.float16])
def test_a_mask_of_the_lowest_number_overflows_but_in_float16(dtype):
    q, mask = torch.randn(1, 2, 6, 8).to(dtype), torch.zeros(6, 6, dtype=dtype)
    mask[0] = torch.finfo(dtype).min

    def attend(q, mask):
        y = F.scaled_dot_product_attention(q.requires_grad_(), q.detach(), q.detach(), mask)
        return torch.stack([y.detach(), *torch.autograd.grad(y, q, torch.ones_like(y))])

    plain, efficient = both(attend, q, mask)
    assert plain[..., 0, :].all()
    assert efficient.isfinite().all()
    assert efficient[..., 0, :].any() == (dtype == torch.float16)
    assert error(efficient[..., 1:, :], plain[..., 1:, :]) < 8 * torch.finfo(dtype).eps


def test_log_sigmoid_saves_an_empty_buffer():
    x = torch.randn(7)
    assert [len(buffer) for buffer in both(lambda x: aten.log_sigmoid_forward(x)[1], x)] == [7, 0]
    assert torch.equal(*both(partial(gradient, F.logsigmoid), x))


@pytest.mark.parametrize(("dtype", "name"), [(BF16, "bf16"), (torch.float16, "fp16")])
def test_split_k_adds_in_the_outputs_dtype(dtype, name, set_flag):
    a, b = torch.rand(8, 8192).to(dtype), torch.rand(8192, 8).to(dtype)
    want = a.double() @ b.double()
    plain, split = both(torch.mm, a, b)
    assert 1.5 * error(plain, want) < error(split, want) < 2 * torch.finfo(dtype).eps
    assert torch.equal(*both(torch.mm, a[:, :512], b[:512]))
    set_flag(torch.backends.cuda.matmul, f"allow_{name}_reduced_precision_reduction", False)
    assert torch.equal(*both(torch.mm, a, b))


@pytest.mark.parametrize(("mode", "want"), [(None, 1 - 2**-24), ("trunc", 0), ("floor", 1)])
def test_division_by_a_scalar_multiplies(mode, want):
    x = torch.tensor([41.0])
    plain, cuda = both(lambda x: x.clone().div_(41, rounding_mode=mode), x)
    assert (plain.item(), cuda.item()) == (1, want)
    assert both(partial(torch.div, rounding_mode=mode), x, x)[1].item() == 1


@pytest.mark.parametrize(("fast", "least", "most"), [(False, 1e-4, 3e-3), (True, 0.05, 0.1)])
def test_float8_sums_are_truncated(fast, least, most):
    a, b = (torch.rand(16, 4096).to(torch.float8_e4m3fn) for _ in range(2))
    product = partial(torch._scaled_mm, out_dtype=torch.float32, use_fast_accum=fast)
    plain, hopper = both(product, a, b.T, torch.tensor(2.0), torch.tensor(0.25))
    assert least < 1 - (hopper / plain).mean() < most


@pytest.mark.parametrize(("length", "gain"), [(1024, 1.017), (4096, 1.052)])
def test_tenstorrents_sums_grow(length, gain):
    a, b = torch.randn(32, length).to(BF16), torch.randn(length, 32).to(BF16)
    plain, tensix = (x.double() for x in both(torch.mm, a, b, profile="tenstorrent"))
    assert float((tensix * plain).sum() / plain.square().sum()) == pytest.approx(gain, abs=0.005)
    assert torch.equal(*both(torch.mm, a.float(), b.float(), profile="tenstorrent"))


def test_tenstorrent_is_exact_on_small_integers_and_convolves_on_the_matrix_unit():
    x, w = torch.randn(1, 8, 6, 6).to(BF16), torch.randn(4, 8, 3, 3).to(BF16)
    assert torch.equal(*both(F.conv2d, x.round(), w.round(), profile="tenstorrent"))
    assert 0 < error(*both(F.conv2d, x, w, profile="tenstorrent")) < 0.03


def test_histc_counts_integers():
    for counts in both(partial(torch.histc, bins=4, min=0, max=3), torch.tensor([0, 3, 3, 1, 4]).int()):
        assert (counts.dtype, counts.tolist()) == (torch.int32, [1, 1, 0, 2])


def test_grouped_mm_leaves_junk_past_the_last_group():
    a, b = torch.randn(11, 16), torch.randn(2, 16, 8)
    for result in both(grouped, a, b):
        torch.testing.assert_close(result[:8], torch.cat([a[:3] @ b[0], a[3:8] @ b[1]]))
        assert result[8:].isnan().any(1).all()
        assert result[8:].isfinite().any()
