"""A device type is tried on first meeting. test_lazy_device.py has one that a bare dispatch mode breaks."""

import random

import numpy as np
import pytest
import torch

import compmode
from compmode import sim
from compmode.frontends import canaries


@pytest.fixture(autouse=True)
def _untried(monkeypatch):
    monkeypatch.setattr(canaries, "trials", {"cpu": canaries.Trial()})


@pytest.fixture
def _faults_are_its_own(monkeypatch):
    monkeypatch.delattr(torch.sim, "compmode_without_faults")


def seeded_run():
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    with compmode.comparison_mode() as run:
        drawn = torch.randn(4, device="sim").exp().cpu()
    states = torch.get_rng_state(), torch.sim.get_rng_state()
    return (
        run.summary(),
        drawn.tolist(),
        [state.tolist() for state in states],
        random.random(),
        np.random.rand(),
    )


def test_they_leave_the_counts_and_the_random_state_alone():
    first = seeded_run()
    assert canaries.trials["sim"] == canaries.Trial()
    assert first == seeded_run()
    assert "ok. 3 op calls checked" in first[0]


def test_they_run_once_and_take_no_planted_fault(monkeypatch):
    tried, original = [], canaries._try
    monkeypatch.setattr(canaries, "_try", lambda device: tried.append(device.type) or original(device))
    x = torch.ones(3).to("sim")
    for _ in range(2):
        with sim.fault("scale", "mul", calls=0), compmode.comparison_mode() as run:
            x * 2
        assert [culprit.call for culprit in run.culprits] == [1]
    assert tried == ["sim"]


@pytest.mark.usefixtures("_faults_are_its_own")
def test_a_faulty_device_is_a_finding(logged):
    x = torch.zeros(3, 4).to("sim")
    with sim.fault("write_dropped"), compmode.comparison_mode() as run:
        x[:, 1].add_(1)
    assert [culprit.op for culprit in run.culprits] == ["aten.add_.Tensor"]
    assert "even unwatched, sim is wrong for a copy with an offset" in logged
    assert "even unwatched" in run.summary()


@pytest.mark.usefixtures("_faults_are_its_own")
def test_a_device_that_watching_harms_is_refused_before_its_first_op(monkeypatch):
    watched, original = [], canaries._Passing.__torch_dispatch__

    def passing(*args, **kwargs):
        watched.append(True)
        try:
            return original(*args, **kwargs)
        finally:
            watched.pop()

    monkeypatch.setattr(canaries._Passing, "__torch_dispatch__", passing)
    x = torch.zeros(3).to("sim")
    with sim.fault("write_dropped", "fill_", always=True, when=lambda *_: watched):
        for _ in range(2):
            refused = pytest.raises(compmode.CompmodeError, match=r"device 'sim'.* a write through a view\.")
            with compmode.comparison_mode(devices=("sim", "cpu")) as run, refused:
                torch.ones(3).exp()
                x.add_(1)
            assert run.checked
            assert not run.ok, "though the program caught the error"
    assert x.tolist() == [0, 0, 0]


@pytest.mark.usefixtures("_faults_are_its_own")
@pytest.mark.parametrize("call", [0, 1])
def test_a_device_that_fails_once_is_not_refused(call):
    x = torch.zeros(3).to("sim")
    with sim.fault("scale", "mul", calls=call), compmode.comparison_mode() as run:
        x.exp()
    assert run.checked == 1
    assert not canaries.trials["sim"].harmed


@pytest.mark.usefixtures("_faults_are_its_own")
def test_a_device_that_lacks_their_ops_is_checked():
    asked = []

    def lacking(*args):
        asked.append(args)
        raise NotImplementedError

    x = torch.zeros(3).to("sim")
    with (
        pytest.warns(RuntimeWarning),
        sim.fault("scale", "add", when=lacking),
        compmode.comparison_mode() as run,
    ):
        x.exp()
    assert asked
    assert run.ok
    assert "unwatched" not in run.summary()
