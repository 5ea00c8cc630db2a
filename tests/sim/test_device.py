"""The simulator behaves like a C++ backend."""

import contextlib
import copy
import io
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import compmode.sim

FUSED = "aten._scaled_dot_product_fused_attention_overrideable"


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(str(func))
        return func(*args, **(kwargs or {}))


def python(code):
    root = Path(__file__).parents[2]
    return subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True, timeout=120)


def test_exports():
    assert sorted(compmode.sim.__all__) == ["FAULTS", "fault", "precision", "profile", "quantize"]


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_views_share_storage(mode):
    with mode():
        base = torch.arange(12.0, device="sim")
        view = base.view(3, 4).t()[1:, 1]
        view.neg_()
    assert type(view) is torch.Tensor
    assert view.untyped_storage()._cdata == base.untyped_storage()._cdata
    assert (view.stride(), view.storage_offset()) == ((1,), 5)
    assert base[4:9].tolist() == [4, -5, -6, -7, 8]


def test_storage_lives_as_long_as_its_last_view():
    base = torch.ones(8, device="sim")
    view, storage = base[2:], weakref.ref(base.untyped_storage())
    del base
    assert view.sum().item() == 6
    assert storage() is not None
    del view
    assert storage() is None


def test_aliases_follow_a_resize():
    x = torch.zeros(2, device="sim")
    alias = x[:]
    assert x.resize_(10_000).fill_(3) is x
    assert alias.tolist() == [3, 3]
    assert alias.data_ptr() == x.data_ptr()
    x.untyped_storage().resize_(80_000)
    assert (alias.untyped_storage().nbytes(), alias.tolist()) == (80_000, [3, 3])


def test_out_is_resized_and_returned():
    x, out = torch.ones(2, 3, device="sim"), torch.empty(0, device="sim")
    assert torch.add(x, 1, out=out) is out
    assert out.tolist() == [[2] * 3] * 2


def test_host_tensors_mix_only_as_scalars_and_indices():
    x = torch.arange(3.0, device="sim")
    assert (x * torch.tensor(2.0))[torch.tensor([2])].tolist() == [4]
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    with pytest.raises(RuntimeError, match="same device"):
        torch.tensor(1.0).add_(x[0])
    with pytest.raises(RuntimeError, match="only sim:0"):
        x.to("sim:1")


def test_print_deepcopy_save_and_load():
    x = torch.tensor([1.0, 2.0], device="sim")
    file = io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    copies = [copy.deepcopy(x), torch.load(file), pickle.loads(pickle.dumps(x))]
    x.zero_()
    assert [repr(c) for c in copies] == ["tensor([1., 2.], device='sim:0')"] * 3


def test_host_work_is_invisible():
    class Functions(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            functions.append(func)
            return func(*args, **(kwargs or {}))

    functions, x = [], torch.randn(40, 40, device="sim")
    plain = torch.mm(x, x)
    with Ops() as ops, torch.autocast("cpu", torch.bfloat16):
        watched = torch.mm(x, x)
    with Functions():
        torch.mm(x, x)
    assert (ops.seen, functions) == (["aten.mm.default"], [torch.mm])
    assert torch.equal(watched, plain)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_training_matches_the_cpu(options):
    torch.manual_seed(0)
    host = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.GELU(), nn.Flatten(), nn.Linear(36, 3))
    device, x = copy.deepcopy(host).to("sim"), torch.randn(4, 2, 5, 5)
    for model, data in ((host, x), (device, x.to("sim"))):
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-2, **options)
        for _ in range(2):
            optimizer.zero_grad()
            model(data).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(device.state_dict(), host.state_dict(), check_device=False)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_recurrent_layers_match_the_cpu(layer):
    host, x = layer(3, 4), torch.randn(5, 2, 3)
    device = copy.deepcopy(host).to("sim")
    got = torch.autograd.grad(device(x.to("sim"))[0].square().sum(), list(device.parameters()))
    want = torch.autograd.grad(host(x)[0].square().sum(), list(host.parameters()))
    torch.testing.assert_close(got, want, check_device=False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_policy(dtype):
    x = torch.randn(1, 2, 4, 4, device="sim", requires_grad=True)
    with torch.autocast("sim", dtype):
        narrow = [x @ x, F.conv2d(x, x), F.scaled_dot_product_attention(x, x, x)]
        y = narrow[0]
        wide = [y.softmax(-1), F.layer_norm(y, [4]), F.mse_loss(y, y), y.sum()]
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32
    assert {t.dtype for t in narrow} == {dtype}
    assert {t.dtype for t in wide} == {torch.float32}
    assert torch.autograd.grad(wide[3], x)[0].dtype == torch.float32


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_attention_is_one_op_in_every_grad_mode(mode):
    with mode():
        q = torch.randn(1, 2, 5, 4, device="sim")
        with Ops() as ops:
            F.scaled_dot_product_attention(q, q, q, is_causal=True)
    assert ops.seen == [f"{FUSED}.default"]


def test_attention_backward_is_one_op():
    q = torch.randn(1, 2, 5, 4, device="sim", requires_grad=True)
    y = F.scaled_dot_product_attention(q, q, q)
    with Ops() as ops:
        y.backward(y)
    assert [op for op in ops.seen if "add" not in op and "detach" not in op] == [f"{FUSED}_backward.default"]


def test_custom_op_with_a_sim_kernel():
    @torch.library.custom_op("simtest::double", mutates_args=(), device_types="sim")
    def double(x: torch.Tensor) -> torch.Tensor:
        return x + x

    x = torch.ones(2, device="sim")
    with Ops() as ops:
        y = double(x)
    assert (ops.seen, y.tolist()) == (["simtest.double.default"], [2, 2])


def test_random_stream_is_its_own():
    def draw():
        return F.dropout(torch.rand(50, device="sim").normal_())

    torch.manual_seed(1)
    host_state, state = torch.get_rng_state(), torch.sim.get_rng_state()
    first = draw()
    assert torch.equal(torch.get_rng_state(), host_state)
    assert not torch.equal(draw(), first)
    torch.sim.set_rng_state(state)
    assert torch.equal(draw(), first)
    torch.manual_seed(1)
    assert torch.equal(draw(), first)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_replays_dropout(reentrant):
    x = torch.ones(200, device="sim", requires_grad=True)
    y = checkpoint(F.dropout, x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, y)


def test_exits_cleanly_right_after_a_backward_under_a_mode():
    done = python("""
import compmode.sim, torch
from torch.utils._python_dispatch import TorchDispatchMode
class Mode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))
x = torch.ones(4, 4, device="sim", requires_grad=True)
with Mode():
    (x @ x).sum().backward()
""")
    assert (done.returncode, done.stderr) == (0, "")


def test_refuses_a_slot_that_is_taken():
    done = python("import torch; torch.utils.rename_privateuse1_backend('npu'); import compmode.sim")
    assert "CompmodeError" in done.stderr
    assert "'npu' holds it" in done.stderr
