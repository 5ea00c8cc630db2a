"""A weight is not read for every call, and damage to it is still reported, as damage."""

import contextlib
import ctypes

import pytest
import torch
import torch.nn.functional as F

import compmode
from compmode import sim
from compmode.adapters import torch_tensors
from compmode.compat import storage


@pytest.fixture
def weight():
    torch.manual_seed(0)
    return torch.nn.Parameter(torch.randn(16, 16).to("sim"))


@pytest.fixture
def reads(monkeypatch, weight):
    found, download = [], torch_tensors._download

    def counting(tensor):
        if tensor.numel() == weight.numel():
            found.append(tensor.shape)
        return download(tensor)

    monkeypatch.setattr(torch_tensors, "_download", counting)
    return found


def use(weight, times, rows=1):
    """The first input is zero, so the weight's first column changes no output."""
    x = torch.ones(rows, len(weight))
    x[:, 0] = 0
    x = x.to("sim")
    for _ in range(times):
        F.linear(x, weight)


def damage(weight, column):
    """A write that no op makes."""
    ctypes.c_float.from_address(storage.address(weight) + 4 * (3 * len(weight) + column)).value += 1


def findings(run):
    return [(m.op, m.kind) for m in run.mismatches]


CORRUPTED = [("aten.mm.default", "corruption")]


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_it_is_read_for_few_calls(weight, reads, grad_mode):
    with grad_mode(), compmode.comparison_mode() as run:
        use(weight, 100)
    assert run.ok
    assert len(reads) == 2 * 3 + 2 + 1  # around the first calls and the 64th, and at the end


def test_a_change_that_shows_in_an_output_is_corruption_at_that_call(weight):
    with compmode.comparison_mode() as run:
        use(weight, 10)
        damage(weight, 1)
        use(weight, 1)
        assert findings(run) == CORRUPTED
        use(weight, 10)
    assert findings(run) == CORRUPTED
    assert "any op that took it may have written it" in run.culprits[0].diagnosis


def test_a_change_that_shows_in_no_output_is_found_within_64_calls(weight):
    with compmode.comparison_mode() as run:
        use(weight, 65)
        damage(weight, 0)
        use(weight, 64)
        assert findings(run) == CORRUPTED


@pytest.mark.parametrize("ending", ["the run", "the steps", "a nested run", "an update"])
def test_a_change_after_the_last_call_is_found(weight, ending):
    with compmode.comparison_mode(steps="0:1") as run:
        use(weight, 10)
        damage(weight, 1)
        if ending == "the steps":
            run.step()
            use(weight, 1)
        with compmode.comparison_mode() if ending == "a nested run" else contextlib.nullcontext():
            if ending == "an update":
                weight.detach().mul_(2)
    assert [kind for _, kind in findings(run)] == ["corruption"]


def test_what_is_found_at_the_end_is_raised_and_reported(weight, tmp_path):
    def work():
        with compmode.comparison_mode("raise", report=tmp_path):
            use(weight, 10)
            damage(weight, 0)

    with pytest.raises(compmode.MismatchError, match="the end of checking"):
        work()
    assert "the end of checking" in next(tmp_path.glob("*.html")).read_text()


def test_a_kernel_for_a_new_shape_that_damages_it_is_named_at_once(weight):
    with compmode.comparison_mode() as run:
        use(weight, 10)
        with sim.fault("input_overwritten", index=1):
            use(weight, 1, rows=2)
    assert findings(run) == CORRUPTED
    assert "the op wrote to an input" in run.culprits[0].diagnosis


def test_a_kernel_that_damages_it_later_makes_no_wrong_value(weight):
    with compmode.comparison_mode() as run:
        use(weight, 10)
        with sim.fault("input_overwritten", index=1, count=len(weight)), torch.no_grad():
            torch.ones(1, len(weight), device="sim") @ weight.T
        (torch.ones(1, len(weight), device="sim") @ weight.T).tanh()
    assert findings(run) == CORRUPTED


def test_a_wrong_value_is_still_the_ops_own(weight):
    with compmode.comparison_mode() as run:
        use(weight, 10)
        with sim.fault("scale"):
            use(weight, 1)
    assert findings(run) == [("aten.mm.default", "value")]


@pytest.mark.parametrize("options", [{}, {"exclude": "aten.mul_"}])
@pytest.mark.parametrize("alias", [torch.Tensor.detach, lambda weight: weight.data])
def test_an_update_is_no_damage(weight, alias, options):
    with compmode.comparison_mode(**options) as run:
        for _ in range(3):
            use(weight, 6)
            alias(weight).mul_(2)
        use(weight, 6)
        weight.data = torch.ones(weight.shape, device="sim")
    assert run.ok, run.summary()


def test_any_other_tensor_is_always_read(weight, reads):
    with compmode.comparison_mode() as run:
        use(weight.detach(), 10)
    assert run.ok
    assert len(reads) == 20
