"""`steps="optimizer:N"` counts as training does, and plain numbers go on counting top-level calls."""

import inspect

import pytest
import torch
from torch import nn

import compmode
from compmode import sim


def train(device):
    """Three optimizer steps, each of two batches and then an evaluation: nine top-level calls."""
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    x = torch.randn(2, 4).to(device)
    for _ in range(3):
        for _ in range(2):
            model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            model(x)


def seen(op, steps, work=train):
    """The top-level calls in which that op was checked."""
    with sim.fault("offset", op), compmode.comparison_mode(steps=steps, diagnose=0, levels="local") as run:
        work("sim")
    return [culprit.step for culprit in run.culprits]


@pytest.mark.parametrize(
    ("steps", "forwards", "backwards"),
    [
        ("optimizer:0", [0, 1], [0, 1]),
        ("optimizer:1", [2, 3, 4], [3, 4]),
        ("optimizer:2:", [5, 6, 7, 8], [6, 7]),
        (["optimizer:0", "optimizer:2"], [0, 1, 5, 6, 7], [0, 1, 6, 7]),
        (2, [2], []),
        ("3:5", [3, 4], [3, 4]),
    ],
)
def test_with_accumulation_and_evaluation(steps, forwards, backwards):
    assert seen("tanh", steps) == forwards
    assert seen("tanh_backward", steps) == backwards


def test_the_update_belongs_to_its_step():
    with sim.fault("offset", "*add_"), compmode.comparison_mode(steps="optimizer:1", diagnose=0) as run:
        train("sim")
    updates = [culprit for culprit in run.culprits if "optimizer.step()" in culprit.stack[-1].line]
    assert {culprit.step for culprit in updates} == {4}


class Outer(torch.optim.SGD):
    def step(self):
        super().step()


@pytest.mark.parametrize("kinds", [[torch.optim.SGD, torch.optim.Adam], [Outer, torch.optim.SGD], [Outer]])
def test_optimizers_that_step_together_count_once(kinds):
    def work(device):
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).to(device)
        optimizers = [kind([weight], lr=0.1) for kind, weight in zip(kinds, model.parameters(), strict=False)]
        for _ in range(3):
            model(torch.randn(2, 4).to(device)).sum().backward()
            for optimizer in optimizers:
                optimizer.step()

    assert seen("tanh", "optimizer:1", work) == [1]


@pytest.mark.parametrize("count", [1, 2])
def test_training_with_no_module(count):
    weights = [torch.randn(4).to("sim").requires_grad_() for _ in range(count)]
    optimizers = [torch.optim.SGD([weight], lr=0.1) for weight in weights]
    with compmode.comparison_mode(steps="optimizer:1:3", include="aten.tanh") as run:
        for _ in range(4):
            sum(weights).tanh().sum().backward()
            for optimizer in optimizers:
                optimizer.step()
    assert run.checked == 2


def test_messages_give_both_numbers_once_an_optimizer_has_run():
    with sim.fault("scale", "tanh", calls=(1, 6)), compmode.comparison_mode(levels="local") as run:
        train("sim")
    before, after = map(str, run.culprits)
    assert ", step 1)" in before
    assert ", step 6, optimizer step 2" in after
    with sim.fault("scale", "tanh", calls=6), compmode.comparison_mode() as run:
        train("sim")
    assert "first in step 6, optimizer step 2" in run.summary()


def test_a_step_that_never_comes():
    with compmode.comparison_mode(steps="optimizer:7") as run:
        train("sim")
    assert not run.ok
    assert "steps were 0 to 8, and optimizer steps were 0 to 2" in run.summary()
    with compmode.comparison_mode(steps="optimizer:1") as run:
        nn.Tanh()(torch.ones(2).to("sim"))
    assert not run.ok
    assert "no optimizer ran" in run.summary()


@pytest.mark.parametrize(
    ("steps", "said"),
    [
        ("optimizer:1,3", "before each"),
        (["optimizer:1", 3], "before each"),
        ("optimizer:", "holds no step"),
        ("optimizer:x", "expected steps"),
        ("optimizer:5:2", "holds no step"),
        ("train:4", '"optimizer:4"'),
    ],
)
def test_bad_values(steps, said):
    with pytest.raises(compmode.ConfigError, match=said), compmode.comparison_mode(steps=steps):
        pass


@pytest.mark.parametrize(("steps", "calls"), [("optimizer:1", 3), ("1", 1)])
def test_from_the_variable_in_an_unmodified_script(python, steps, calls):
    result = python(
        f"import torch\nfrom torch import nn\n{inspect.getsource(train)}\ntrain('cpu')",
        COMPMODE="log",
        COMPMODE_DEVICES="cpu",
        COMPMODE_INCLUDE="aten.tanh",
        COMPMODE_STEPS=steps,
    )
    assert f"compmode: ok. {calls} op call" in result.stderr


@pytest.mark.parametrize("fused", [False, True])
def test_an_update_that_a_scaler_skips_is_not_counted(fused):
    model, scaler, checked = torch.nn.Linear(8, 1), torch.amp.GradScaler("cpu"), []
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    with compmode.comparison_mode(devices="cpu", steps="optimizer:0") as run:
        for scale in (torch.inf, torch.inf, 1, 1):
            optimizer.zero_grad()
            loss, before = model(torch.ones(4, 8)).sum() * scale, run.checked
            scaler.scale(loss).backward()
            checked.append(run.checked > before)
            scaler.step(optimizer)
            scaler.update()
    assert checked == [True, True, True, False]
