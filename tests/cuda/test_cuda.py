"""Bodies written for any device run on the CPU or the simulator, and on CUDA if there is one."""

import contextlib

import pytest
import torch
from torch import nn

import compmode
from tests.faults import Replaced

NEEDS_GPU = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU"),
    pytest.mark.skipif(hasattr(torch, "sim"), reason="the simulator breaks CUDA: use `make test-cuda`"),
]
CUDA = pytest.param("cuda", marks=NEEDS_GPU)


def transformer():
    layer = nn.TransformerEncoderLayer(64, 2, 96, dropout=0.0, batch_first=True)
    return nn.Sequential(nn.Embedding(50, 64), layer, nn.Linear(64, 50)), torch.randint(50, (2, 16))


def conv_net():
    first = nn.Conv2d(8, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(16, 16, 3, stride=2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)
    return nn.Sequential(*first, *second), torch.randn(4, 8, 12, 12)


@pytest.fixture
def tf32():
    switches = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    before = [switch.fp32_precision for switch in switches]

    def set_to(settings):
        for switch, setting in zip(switches, settings, strict=True):
            switch.fp32_precision = setting

    yield lambda on: set_to(["tf32" if on else "ieee"] * 2)
    set_to(before)


def train_step(build, device, autocast=False):
    model, inputs = (part.to(device) for part in build())
    with compmode.comparison_mode(devices=device, require="*backward*") as run:
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            logits = model(inputs)
        logits.float().log_softmax(-1)[..., 0].mean().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    return run


@pytest.mark.parametrize("device", ["sim", CUDA])
@pytest.mark.parametrize("build", [transformer, conv_net])
@pytest.mark.parametrize("on", [False, True], ids=["ieee", "tf32"])
def test_forward_and_backward(device, build, on, tf32):
    tf32(on)
    run = train_step(build, device)
    assert run.ok, run.summary()


@pytest.mark.parametrize("device", ["sim", CUDA])
@pytest.mark.parametrize("build", [transformer, conv_net])
def test_forward_and_backward_under_autocast(device, build):
    run = train_step(build, device, autocast=True)
    assert run.ok, run.summary()


@pytest.mark.parametrize("device", ["sim", CUDA])
@pytest.mark.parametrize("on", [False, True])
def test_tf32_passes_only_where_it_is_switched_on(device, on, tf32):
    @compmode.operation(golden=torch.matmul)
    def in_tf32(a, b):
        a, b = (((x.view(torch.int32) + (1 << 12)) & -(1 << 13)).view(torch.float32) for x in (a, b))
        return a @ b

    tf32(on)
    a, b = torch.randn(2, 64, 64).to(device)
    with compmode.comparison_mode() as run:
        in_tf32(a, b)
    assert (run.checked, run.ok) == (1, on)


@pytest.mark.parametrize("device", ["sim", CUDA])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_planted_fault_is_the_only_culprit_and_is_explained(device, dtype):
    """The diagnosis forks, which a process that holds a GPU must survive."""
    model, inputs = transformer()
    no_bias = Replaced(
        torch.ops.aten.addmm.default, lambda bias, a, b: a @ b if b.shape[1] == 96 else bias.addmm(a, b)
    )
    with no_bias, compmode.comparison_mode(diagnose=60) as run:
        model.to(device, dtype)(inputs.to(device)).sum().item()
    assert [culprit.module for culprit in run.culprits] == ["1.linear1"]
    assert run.culprits[0].causes[0] == "argument"


def keep_busy(device):
    """Makes the current stream lag the host, so that a read which does not wait for it comes too early."""
    if device == "cuda":
        torch.cuda._sleep(50_000_000)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("wrong", [False, True])
def test_side_streams(device, wrong):
    @compmode.operation(golden=torch.tanh, name="slow_tanh")
    def slow_tanh(x):
        keep_busy(device)
        return x.tanh() * (1.01 if wrong else 1.0)

    backend = torch.get_device_module(device)
    main, side = backend.current_stream(), backend.Stream()
    x = torch.randn(32, 32, device=device, requires_grad=True)
    with compmode.comparison_mode(devices=device) as run:
        product = x @ x
        side.wait_stream(main)
        with backend.stream(side):
            hidden = slow_tanh(product).sin()
        main.wait_stream(side)
        (hidden * product).sum().backward()
    assert [culprit.op for culprit in run.culprits] == ["slow_tanh"] * wrong
    assert run.ok != wrong, run.summary()


@pytest.mark.parametrize("device", ["sim", CUDA])
def test_non_blocking_copies(device):
    values = torch.randn(1 << 16)
    source, target = (x.pin_memory() if device == "cuda" else x for x in (values, torch.zeros_like(values)))
    with compmode.comparison_mode() as run:
        doubled = source.to(device, non_blocking=True) * 2
        keep_busy(device)
        target.copy_(doubled, non_blocking=True)
        doubled.to("cpu", non_blocking=True)
    assert run.ok, run.summary()
    assert torch.equal(target, values * 2)


def test_capture_is_refused_before_it_switches_streams():
    with pytest.raises(compmode.FastDispatchError, match=r"graph\.__enter__"), compmode.comparison_mode():
        torch.cuda.graph.__enter__(None)


@pytest.mark.parametrize("device", [CUDA])
class TestGraphs:
    @staticmethod
    def captured(x, around=contextlib.nullcontext):
        graph = torch.cuda.CUDAGraph()
        x.sin()  # loads the kernel
        with around(), torch.cuda.graph(graph):
            output = x.sin()
        return graph, output

    def test_capture_is_refused_and_leaves_the_stream_as_it_was(self, device):
        x, stream = torch.randn(64, device=device), torch.cuda.current_stream()
        with pytest.raises(compmode.FastDispatchError):
            self.captured(x, compmode.comparison_mode)
        assert torch.cuda.current_stream() == stream
        assert not torch.cuda.is_current_stream_capturing()

    def test_a_run_cannot_start_during_capture(self, device):
        x, graph = torch.randn(64, device=device), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            x.add_(1)
            with pytest.raises(compmode.FastDispatchError, match="during"), compmode.comparison_mode():
                pass

    def test_replay_is_refused_unless_it_is_an_op(self, device):
        static = torch.randn(64, device=device)
        graph, output = self.captured(static)

        @compmode.operation(golden=torch.sin)
        def replayed(x):
            static.copy_(x)
            graph.replay()
            return output.clone()

        with compmode.comparison_mode() as run:
            replayed(torch.ones_like(static))
            with pytest.raises(compmode.FastDispatchError):
                graph.replay()
        assert run.ok, run.summary()
