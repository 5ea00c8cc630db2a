import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import compmode
from compmode import sim


def conv_net(device):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(8 * 5 * 5, 10)).to(device)


def train(model, optimizer, device, autocast=False):
    for _ in range(2):
        x, y = torch.randn(4, 3, 12, 12, device=device), torch.randint(10, (4,), device=device)
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
    states = torch.get_rng_state(), torch.sim.get_rng_state()
    return [
        x.cpu() for x in (loss, *states, *model.state_dict().values(), *(p.grad for p in model.parameters()))
    ]


@pytest.mark.parametrize("device", ["sim", "cpu"])
@pytest.mark.parametrize(
    ("style", "op"),
    [
        ({"foreach": False}, "aten.addcdiv_"),
        ({"foreach": True}, "aten._foreach_addcdiv_"),
        ({"fused": True}, "aten._fused_adamw_"),
    ],
)
@pytest.mark.parametrize("autocast", [False, True])
def test_training_is_checked_throughout_and_left_bit_identical(device, style, op, autocast):
    def trained(mode):
        model = conv_net(device)
        with mode as run:
            return train(model, torch.optim.AdamW(model.parameters(), **style), device, autocast), run

    plain, _ = trained(contextlib.nullcontext())
    required = ["aten.convolution", "aten.convolution_backward", "aten.native_batch_norm_backward", op]
    compared, run = trained(compmode.comparison_mode(devices=device, require=required))
    assert run.ok, run.summary()
    assert all(map(torch.equal, plain, compared))


@pytest.mark.parametrize(
    ("fault", "op", "module"),
    [
        ("one_sided_padding", "convolution", "0"),
        ("wrong_gradient", "convolution_backward", "0"),
        ("write_dropped", "_foreach_addcdiv_", ""),
    ],
)
def test_faults_in_each_phase_of_training(fault, op, module):
    model = conv_net("sim")
    model[0].padding, model[6] = (1, 1), nn.Linear(8 * 6 * 6, 10).to("sim")
    parameters = {"always": True} if fault == "write_dropped" else {}
    with compmode.comparison_mode() as run, sim.fault(fault, op, calls=0, **parameters):
        train(model, torch.optim.Adam(model.parameters(), foreach=True), "sim")
    assert [(m.op.split(".")[1], m.module, m.step) for m in run.culprits] == [(op, module, 0)]


@pytest.mark.parametrize("device", ["sim", "cpu"])
@pytest.mark.parametrize("autocast", [False, True])
def test_same_names_and_bits_in_every_grad_mode(device, autocast):
    layer = nn.Linear(8, 8).to(device)
    x = torch.randn(1, 2, 5, 8, device=device)

    def work():
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            h = F.layer_norm(layer(x), (8,)).to(x.dtype)
            h = F.scaled_dot_product_attention(h, h, h).softmax(-1)
            return torch.einsum("abij,abkj->abik", h.float(), x).reshape(2, -1)

    names = []
    for grad_mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with grad_mode():
            plain = work()
            with compmode.comparison_mode(devices=device) as run:
                assert torch.equal(work().cpu(), plain.cpu())
            with compmode.comparison_mode(devices=device, exclude="*") as listed:
                work()
        assert run.ok
        names.append({record.op for record in listed.unchecked})
    assert names[0] == names[1] == names[2]
    assert "aten.addmm.default" in names[0]


def test_views_and_allocations_are_not_counted():
    x = torch.randn(4, 4, device="sim")
    with compmode.comparison_mode() as run:
        torch.empty_like(x), x.t()[1:].unsqueeze(0).expand(2, -1, -1), x.view(torch.int32)
    assert (run.checked, run.unchecked, run.ok) == (0, [], False)


@pytest.mark.parametrize(
    "work",
    [
        lambda x: torch.mm(x, x, out=torch.empty(0, device="sim")),
        lambda x: torch.add(x, x, out=x),
        lambda x: torch.sort(x, out=(torch.empty_like(x), torch.empty_like(x, dtype=torch.int64))),
        lambda x: x.sum(1, dtype=torch.bfloat16),
        lambda x: x.half().sum(dtype=torch.float32),
        lambda x: x.half().softmax(0, dtype=torch.float32),
        lambda x: x.t()[::2].mul_(3),
        lambda x: x.long().abs_().clamp_(max=1).add_(x.long()),
        lambda x: (x == 0.1, x.bfloat16().fill_(0.1) == 0.1, torch.nextafter(x, -x)),
        lambda x: (x / 0).half().nan_to_num(),
        lambda x: F.rms_norm(x * 1e-4, (40,)),
        lambda x: (x / 0).int(),
        lambda x: x.to(torch.float8_e4m3fn).float(),
        lambda x: torch.arange(0, 1, 0.01, device="sim"),
        lambda x: (x[x > 0].sum().item(), x[:0].sum(), x[0, 0].exp()),
        lambda x: torch.fft.rfft(x).conj().abs(),
        lambda x: x.half().masked_fill(x > 0, torch.finfo(torch.half).min).add(x.half()).softmax(-1),
        lambda x: (
            checkpoint(lambda x: F.dropout(x.sin()), x.requires_grad_(), use_reentrant=False).sum().backward()
        ),
    ],
)
def test_healthy_ops(work):
    x = torch.randn(40, 40, device="sim")
    with compmode.comparison_mode() as run:
        work(x)
    assert run.ok, [*map(str, run.mismatches), run.summary()]


@torch.library.custom_op("tests::triple", mutates_args=(), device_types="cpu")
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3


@torch.library.custom_op("tests::device_only", mutates_args=(), device_types="sim")
def device_only(x: torch.Tensor) -> torch.Tensor:
    return x * 3


triple.register_kernel("sim")(lambda x: x * 3.01)


def test_custom_ops():
    x = torch.randn(8, device="sim")
    with compmode.comparison_mode() as run:
        triple(x), device_only(x)
        compmode.register_golden(torch.ops.tests.device_only.default)(lambda x: x + x + x)
        device_only(x)
    assert [culprit.op for culprit in run.culprits] == ["tests.triple.default"]
    assert [(record.op, record.count) for record in run.unchecked] == [("tests.device_only.default", 1)]
    assert run.checked == 2


def test_a_registered_golden_replaces_the_cpu_kernel():
    compmode.register_golden(torch.ops.aten.sin.default)(torch.cos)
    with compmode.comparison_mode() as run:
        torch.ones(3, device="sim").sin()
    assert [culprit.op for culprit in run.culprits] == ["aten.sin.default"]


def test_sparse_tensors_are_unchecked_with_the_reason():
    with compmode.comparison_mode(devices="cpu") as run:
        torch.eye(3).to_sparse() * 2
    assert all("sparse_coo" in record.reason for record in run.unchecked)
    assert not run.ok


def test_tf32_passes_only_when_enabled(request):
    a = torch.randn(64, 64, device="sim")
    kernel = compmode.operation(golden=lambda a: (a @ a).relu())(lambda a: (a @ a).relu())
    elementwise = compmode.operation(golden=torch.exp)(lambda a: sim.quantize(a.exp(), "tf32"))

    def culprits():
        with compmode.comparison_mode() as run, sim.precision("tf32"):
            a @ a, kernel(a), elementwise(a)
        return run.culprits

    assert ['precision="tf32"' in m.diagnosis for m in culprits()] == [
        True,
        True,
        False,
    ]  # float16 fits the last
    flags = torch.backends.cuda.matmul
    request.addfinalizer(functools.partial(setattr, flags, "fp32_precision", flags.fp32_precision))
    flags.fp32_precision = "tf32"
    assert len(culprits()) == 1


def test_other_modes_do_not_see_the_goldens():
    from torch.utils.flop_counter import FlopCounterMode

    a = torch.randn(8, 8)
    with (
        FlopCounterMode(display=False) as flops,
        torch.device("sim"),
        compmode.comparison_mode(devices="cpu") as run,
    ):
        a @ a
    assert (run.ok, flops.get_total_flops()) == (True, 2 * 8**3)


@pytest.mark.parametrize("device", ["cpu", "sim"])
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_recurrent_layers_raise_no_alarm(device, layer):
    model = layer(8, 6).to(device)
    with compmode.comparison_mode(devices=device) as run:
        model(torch.randn(5, 2, 8, device=device))[0].sum().backward()
    assert run.checked
    assert not run.mismatches


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.Conv1d(3, 3, 1), nn.Flatten()),
        lambda: nn.TransformerEncoderLayer(4, 2, 8),
    ],
    ids=["convolution", "transformer"],
)
def test_a_model_that_is_traced_in_a_run_is_still_that_model(make):
    model, other = make().eval(), torch.randn(5, 3, 4)
    with compmode.comparison_mode(devices="cpu") as run:
        traced = torch.jit.trace(model, torch.randn(2, 3, 4))
    torch.testing.assert_close(traced(other), model(other))
    assert [gap.op for gap in run.unchecked] == ["torch.jit.trace"]
    assert not run.ok
    assert not run.mismatches


@pytest.mark.parametrize("options", [{}, {"steps": 5}])
def test_autograd_still_notices_a_write_by_a_foreach_op(options):
    weight = torch.randn(4, requires_grad=True)
    with compmode.comparison_mode(devices="cpu", **options):
        loss = weight.square().sum()
        with torch.no_grad():
            torch._foreach_add_([weight], 1.0)
        assert weight._version == 1
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.filterwarnings("ignore")
def test_ctc_loss_takes_its_lengths_from_the_host():
    given = torch.randn(9, 2, 5).log_softmax(-1).to("sim"), torch.ones(2, 3).long().to("sim")
    lengths = torch.tensor([9, 9]), torch.tensor([3, 3])
    with compmode.comparison_mode() as run:
        loss = F.ctc_loss(*given, *lengths)
        assert "aten::ctc_loss" in str(torch.jit.script(nn.CTCLoss()).inlined_graph)
    assert torch.equal(loss, F.ctc_loss(*given, *lengths))
    assert run.ok, run.summary()


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.head = nn.Sequential(nn.Linear(8, 8)), nn.Linear(8, 8)

    def forward(self, x, reentrant):
        return self.head(checkpoint(self.block, x, use_reentrant=reentrant))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("include", "modules"), [("*", {"head", "block.0"}), ("block", {"block.0"})])
def test_the_backward_of_a_checkpoint_belongs_to_its_modules(include, modules, reentrant):
    model, x = Checkpointed().to("sim"), torch.randn(5, 8).to("sim").requires_grad_()
    with sim.fault("scale", "mm"), compmode.comparison_mode(diagnose=0, include=include) as run:
        for _ in range(2):
            model(x, reentrant).sum().backward()
    assert {culprit.module for culprit in run.culprits} == modules
