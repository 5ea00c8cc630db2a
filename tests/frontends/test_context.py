import threading

import pytest
import torch
from torch import nn

import compmode
from compmode import sim

wrong = compmode.operation(golden=torch.neg, name="wrong")(torch.clone)
right = compmode.operation(golden=torch.neg, name="right")(torch.neg)


def installed():
    hooks = nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks
    return torch._C._len_torch_dispatch_stack(), dict(vars(torch.Tensor)), [len(table) for table in hooks]


def test_nests_and_restores_on_error():
    x = torch.ones(2, device="sim")
    with compmode.comparison_mode():
        pass  # Dynamo's import adds to Tensor
    before = installed()
    with compmode.comparison_mode("log") as outer:
        y = x + 1
        with pytest.raises(compmode.MismatchError), compmode.comparison_mode("raise") as inner:
            y.add_(1)
            wrong(x)
        wrong(y)
    assert (outer.checked, len(outer.culprits), inner.checked, len(inner.culprits)) == (2, 1, 2, 1)
    assert installed() == before


def test_as_a_decorator():
    checked = compmode.comparison_mode(on_mismatch="raise")(lambda op: op(torch.ones(2)))
    assert checked(right).tolist() == [-1, -1]
    with pytest.raises(compmode.MismatchError):
        checked(wrong)
    with pytest.raises(compmode.ConfigError, match="would check nothing"):
        compmode.comparison_mode()(lambda: (yield))


def test_does_not_cover_a_thread_that_has_its_own_work():
    go = threading.Event()
    other = threading.Thread(target=lambda: go.wait() and wrong(torch.ones(2, device="sim")))
    other.start()
    with compmode.comparison_mode() as run:
        go.set()
        other.join()
    assert (run.checked, run.unchecked) == (0, [])


def test_raise_mode_stops_at_the_users_line():
    x, reached = torch.randn(4, 40, device="sim"), []
    with (
        pytest.raises(compmode.MismatchError) as raised,
        compmode.comparison_mode("raise"),
        sim.fault("scale"),
    ):
        x @ x.T
        reached.append(True)
    assert not reached
    assert raised.value.mismatch.stack[-1].line == "x @ x.T"
    assert "test_context.py" in str(raised.value)


def test_backward_mismatch_gives_both_lines():
    x = torch.randn(4, 40, device="sim", requires_grad=True)
    with compmode.comparison_mode("raise"), sim.fault("wrong_gradient"):
        y = x.tanh()
        loss = y.sum()
        with pytest.raises(compmode.MismatchError) as raised:
            loss.backward()
    assert raised.value.mismatch.stack[-1].line == "loss.backward()"
    assert "forward: test_context.py" in str(raised.value)
    assert "y = x.tanh()" in str(raised.value)


def test_include_and_exclude_are_a_choice_not_a_failure():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).to("sim")
    x = torch.randn(2, 4, device="sim")
    with (
        compmode.comparison_mode(include="aten.addmm", exclude=["0", "typo"]) as run,
        sim.fault("scale", calls=0),
    ):
        model(x)
    assert (run.ok, run.checked, sum(record.count for record in run.unchecked)) == (True, 1, 2)
    assert "exclude pattern 'typo' matched nothing" in run.summary()


def test_steps_by_module_call_and_by_hand():
    class Wrong(nn.Module):
        def forward(self, x):
            return wrong(x)

    model = nn.Sequential(Wrong())
    with compmode.comparison_mode(steps="2:4") as run:
        for _ in range(6):
            model(torch.ones(2))
    assert [(m.step, m.module) for m in run.culprits] == [(2, "0"), (3, "0")]
    with compmode.comparison_mode(steps=1) as run:
        run.step()
        model(torch.ones(2)), model(torch.ones(2))
        run.step()
        model(torch.ones(2))
    assert [m.step for m in run.culprits] == [1, 1]


@pytest.mark.parametrize("required", ["aten.mm", "bare"])
def test_require(required):
    with (
        pytest.raises(compmode.UncheckedError, match=required),
        compmode.comparison_mode(require=["right", required]) as run,
    ):
        compmode.operation(name="bare")(torch.neg)(right(torch.ones(2)))
    assert not run.ok


def test_checking_nothing_is_loud(logged):
    with compmode.comparison_mode() as run:
        torch.ones(2) + 1
    assert not run.ok
    assert "NOTHING WAS CHECKED" in logged[-1]
    assert 'devices="cpu"' in logged[-1]
