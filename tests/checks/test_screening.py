"""The screening stage passes most calls, and must miss nothing that the judge would see."""

import ctypes

import numpy as np
import pytest
import torch

import compmode
from compmode.checks import screening


@pytest.fixture
def shortcuts(monkeypatch):
    """Whether each call passed the screening."""
    results, passed = [], screening.passed
    monkeypatch.setattr(screening, "passed", lambda *x: results.append(bool(found := passed(*x))) or found)
    return results


def behind_its_back(tensor):
    ctypes.c_float.from_address(torch._C.TensorBase.data_ptr(tensor)).value = 7


def damaging(x, y):
    result = x + y
    behind_its_back(y)
    return result


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (lambda x, y: (x + y) * 1.0001, "value"),
        (lambda x, y: (x + y).index_fill(0, torch.tensor(3), float("nan")), "structure"),
        (lambda x, y: (x + y)[None], "structure"),
        (lambda x, y: (x + y).half(), "structure"),
        (lambda x, y: (x + y, x), "structure"),
        (lambda x, y: x.add_(y).clone(), "corruption"),
        (damaging, "corruption"),
    ],
)
def test_a_kernel_that_goes_wrong_later_is_caught(fault, kind, shortcuts):
    kernels = iter([torch.add] * 4 + [fault])
    op = compmode.operation(golden=torch.add)(lambda x, y: next(kernels)(x, y))
    x, y = torch.randn(8), torch.randn(8)
    with compmode.comparison_mode() as run:
        for _ in range(5):
            x = op(x, y)
    assert shortcuts[:4] == [True] * 4
    assert [(culprit.call, culprit.kind) for culprit in run.culprits] == [(5, kind)]


def test_a_change_between_two_calls_is_caught(shortcuts):
    op, x = compmode.operation(golden=torch.sin)(torch.sin), torch.randn(8)
    with compmode.comparison_mode() as run:
        x = op(op(op(x)))
        behind_its_back(x)
        op(x)
    assert shortcuts == [True] * 4
    assert (
        run.culprit_count == 1 or "it changed between" in run.summary()
    )  # a warning, if extensions are loaded


@pytest.mark.parametrize("device", ["cpu", "sim"])
@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
def test_both_ways_count_and_drift_alike(device, grad_mode, monkeypatch, shortcuts):
    layer = torch.nn.Linear(16, 16).to(device, torch.bfloat16)
    start = torch.randn(16, 16).to(device, torch.bfloat16)

    def chain():
        with grad_mode(), compmode.comparison_mode(devices=device, max_drift=0.004) as run:
            x = start
            for _ in range(12):
                x = layer(x.t()).tanh() * 3 + x[:, :1]
        return run.summary(), [(m.call, m.detail) for m in run.mismatches], x.cpu().tolist()

    short = chain()
    assert any(shortcuts)
    monkeypatch.setattr(screening, "passed", lambda *_: None)
    assert chain() == short
    assert short[1]


def test_a_golden_that_spoils_its_inputs_or_draws_does_no_harm(shortcuts):
    def golden(x, weight):
        torch.rand(3)
        result = x * weight
        x.zero_(), weight.numpy().fill(0)
        return result

    op, weight = compmode.operation(golden=golden)(torch.mul), torch.randn(8)
    x, state = torch.randn(8), torch.get_rng_state()
    with compmode.comparison_mode() as run:
        for _ in range(6):
            x = op(x, weight)
    assert run.ok
    assert shortcuts == [True] * 6
    assert torch.equal(torch.get_rng_state(), state)


def test_a_golden_that_later_draws_from_numpy_is_unchecked_and_its_draw_is_put_back():
    draws = iter([0] * 5 + [1] * 9)
    op = compmode.operation(golden=lambda x: -x + 0 * np.random.randn(next(draws)).sum())(torch.neg)
    np.random.seed(0), np.random.randn()  # the second of a pair of normals is now waiting
    x = torch.randn(8)
    with compmode.comparison_mode(levels="local") as run:
        for _ in range(6):
            op(x)
    assert (run.checked, [entry.reason for entry in run.unchecked]) == (
        5,
        ["its golden draws random numbers"],
    )
    assert np.random.randn() == np.random.RandomState(0).randn(2)[1]
