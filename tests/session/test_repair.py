import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import compmode
from compmode import sim


def close(first, second):
    return torch.allclose(first.cpu(), second.cpu(), atol=1e-4)


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("fault", "op"),
    [
        ("nan", "mm"),
        ("wrong_shape", "mm"),
        ("input_overwritten", "mm"),
        ("wrong_dtype", "add"),
        ("write_dropped", "mul_"),
    ],
)
def test_repaired_run_gives_the_healthy_result(fault, op, grad_mode):
    def work(x):
        y = (x @ x.T[:, :5]) + 1
        y[:, ::2].mul_(3)
        return y.T @ x

    x = torch.randn(8, 6, device="sim")
    healthy = work(x)
    with grad_mode(), compmode.comparison_mode(repair=True) as run, sim.fault(fault, op) as planted:
        assert close(work(x), healthy)
    assert run.mismatch_count == planted.hits
    assert not any(culprit.downstream for culprit in run.culprits)
    assert not run.ok


def test_repair_keeps_autograd_and_mends_the_backward():
    wrong = compmode.operation(golden=torch.tanh)(lambda x: x.tanh() + 1)
    x = torch.randn(5, device="sim", requires_grad=True)
    with compmode.comparison_mode(repair=True), sim.fault("wrong_gradient"):
        y = wrong(x)
        y.sum().backward()
    assert close(y, x.tanh())
    assert close(x.grad, 1 - x.tanh() ** 2)


def test_an_output_that_is_its_input_is_replaced_not_overwritten():
    x = np.ones(3, np.float32)
    with compmode.comparison_mode(repair=True):
        y = compmode.operation(golden=torch.neg)(lambda x: x)(x)
    assert (x.tolist(), y.tolist(), y.dtype) == ([1] * 3, [-1] * 3, np.float32)


def test_what_cannot_be_repaired_is_said():
    with compmode.comparison_mode(repair=True) as run, sim.fault("fill_skipped"):
        torch.zeros(99, device="sim").normal_()
    assert "could not be repaired" in run.summary()


def test_fallback_never_runs_the_devices_kernel():
    @compmode.operation(golden=torch.sin, name="missing")
    def missing(x):
        raise NotImplementedError

    layer = nn.Linear(8, 8).to("sim")
    x = torch.randn(1, 2, 4, 8, device="sim", requires_grad=True)

    def work(sin):
        h = sin(layer(x)).mul_(2)
        out = F.scaled_dot_product_attention(h, h, h)
        return out, torch.autograd.grad(out.sum(), x)[0]

    healthy = work(torch.sin)
    with (
        pytest.warns(RuntimeWarning),  # the fault is never hit
        compmode.comparison_mode(fallback=["missing", "aten.addmm", "aten.mul_", "*attention*"]) as run,
        sim.fault("scale", "addmm"),
    ):
        found = work(missing)
    assert all(map(close, found, healthy))
    assert found[0].device.type == "sim"
    assert run.ok
    assert "5 calls run on the CPU by fallback" in run.summary()


def test_blame_ranks_by_effect_not_by_local_error():
    def off(name, factor):
        return compmode.operation(golden=torch.sin, name=name)(lambda x: x.sin() * factor)

    loud, quiet, unused = off("loud", 3), off("quiet", 1.1), off("unused", 9)
    before = torch.get_rng_state()

    def work():
        x = torch.randn(99)
        unused(x)
        return {"y": 0.001 * loud(x) + quiet(x)}

    ranked = compmode.blame(work)
    assert [entry.op for entry in ranked] == ["quiet", "loud", "unused"]
    assert [round(entry.error, 3) for entry in ranked] == [0.1, 0.002, 0]
    assert sum(entry.share for entry in ranked) == pytest.approx(1)
    assert torch.equal(before, torch.get_rng_state())


def test_blame_with_nothing_to_blame_or_to_measure():
    x = torch.ones(2, device="sim")
    assert compmode.blame(lambda: x + 1) == []
    with pytest.raises(compmode.UncheckedError, match="NOTHING WAS CHECKED"):
        compmode.blame(lambda: torch.ones(2))
    with pytest.raises(compmode.ConfigError, match="return its final tensors"):
        compmode.blame(lambda: None)
