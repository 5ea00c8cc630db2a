"""PyTorch's own "lazy" device, whose tensors have no storage. tests/xla has torch_xla's."""

import contextlib

import pytest
import torch
import torch._lazy.ts_backend
import torch.nn.functional as F
from torch import nn

import compmode
from compmode.compat import lazy
from compmode.frontends import canaries
from tests import opaque
from tests.faults import kernel_bug

VIEWS = sorted(opaque.VIEWS.keys() - {"write chunks"})  # the device cannot, even unwatched


@pytest.fixture(scope="module", autouse=True)
def _lazy_device():
    torch._lazy.ts_backend.init()


@pytest.mark.parametrize("name", VIEWS)
def test_views_and_writes_through_them(name):
    with compmode.comparison_mode() as run:
        result = opaque.through_views(name, "lazy")
    assert torch.equal(result, opaque.through_views(name, "cpu"))
    assert run.ok, run.summary()


@pytest.mark.parametrize("options", [{"steps": 5}, {"sample": 2}, {"devices": "cpu"}, {"exclude": "*"}])
def test_calls_that_are_left_out_are_not_harmed(options):
    with compmode.comparison_mode(**options) as run:
        results = {name: opaque.through_views(name, "lazy") for name in VIEWS}
    assert all(torch.equal(result, opaque.through_views(name, "cpu")) for name, result in results.items())
    assert not run.mismatches


def train():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Tanh(), nn.Linear(16, 4)).to("lazy")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    loss = F.cross_entropy(model(torch.randn(6, 8).to("lazy")), torch.randint(4, (6,)).to("lazy"))
    loss.backward()
    optimizer.step()
    torch._lazy.mark_step()
    return [tensor.detach().cpu() for tensor in (loss, *model.parameters())]


def test_a_training_step():
    with compmode.comparison_mode() as run:
        results = train()
    assert all(map(torch.equal, results, train()))
    assert run.ok, run.summary()
    assert "none was fused" in run.summary()


def test_a_fault_is_the_only_culprit():
    with kernel_bug("Lazy", "tanh", lambda _, x: x.sigmoid()), compmode.comparison_mode() as run:
        train()
    assert [(culprit.op, culprit.module) for culprit in run.culprits] == [("aten.tanh.default", "2")]


def test_it_is_refused_if_its_tensors_lose_their_wrappers(monkeypatch):
    monkeypatch.setattr(lazy, "wrapping", lambda arguments: contextlib.nullcontext())
    monkeypatch.setattr(canaries, "trials", {"cpu": canaries.Trial()})
    x = torch.ones(3).to("lazy")
    with compmode.comparison_mode() as run, pytest.raises(compmode.CompmodeError, match="device 'lazy'"):
        x.add_(1)
    assert x.cpu().tolist() == [1, 1, 1]
    assert not run.ok


def test_as_the_first_device_of_a_process_under_the_variable(python):
    result = python(
        "import torch, torch._lazy.ts_backend\n"
        "torch._lazy.ts_backend.init()\n"
        "print(((torch.arange(12.0).view(3, 4).to('lazy') + 1)[1:, 2:] * 2).cpu().tolist())\n",
        COMPMODE="raise",
    )
    assert (result.returncode, result.stdout) == (0, "[[14.0, 16.0], [22.0, 24.0]]\n"), result.stderr
    assert "compmode: ok." in result.stderr
