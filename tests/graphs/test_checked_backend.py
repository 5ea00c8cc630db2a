import copy
from pathlib import Path

import pytest
import torch
from torch import nn

import compmode
from compmode import checked_backend
from tests import models


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


def small():
    return nn.Sequential(nn.Linear(8, 16), nn.SiLU(), nn.Linear(16, 4)), torch.randn(8, 8)


def test_forward_and_backward_are_one_op_each_and_change_nothing():
    model, x = small()
    model.insert(1, nn.BatchNorm1d(16)).append(nn.Dropout())
    plain = copy.deepcopy(model)
    compiled = torch.compile(model, backend=checked_backend("aot_eager"))
    torch.manual_seed(1)
    with compmode.comparison_mode() as run:
        for _ in range(2):
            compiled(x).square().sum().backward()
    assert (run.checked, run.ok, run.unchecked) == (4, True, [])
    assert "drift" not in run.summary()
    torch.manual_seed(1)
    for _ in range(2):
        torch.compile(plain, backend="aot_eager")(x).square().sum().backward()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert torch.equal(model[0].weight.grad, plain[0].weight.grad)


def test_a_failure_is_minimized_and_saved(tmp_path):
    model, x = small()
    compiled = torch.compile(model, backend=checked_backend(models.wrong_silu))
    with compmode.comparison_mode(devices="cpu", report=tmp_path) as run, torch.no_grad():
        compiled(x).exp()
    (culprit,) = run.culprits
    assert culprit.op.startswith("wrong_silu.graph")
    assert "wrong: input_2" in culprit.diagnosis
    assert "silu" in Path(culprit.reproducer).read_text()
    assert [m.op for m in run.mismatches if m.downstream] == ["aten.exp.default"]


def test_a_wrong_backward():
    model, x = small()
    compiled = torch.compile(model, backend=checked_backend(models.wrong_silu_backward))
    with compmode.comparison_mode() as run:
        compiled(x).sum().backward()
    (culprit,) = run.culprits
    assert culprit.op.endswith(".backward")
    assert "wrong: input_2" in culprit.diagnosis


def test_outside_a_run_it_raises():
    model, x = small()
    torch.compile(model, backend=checked_backend(models.decomposing))(x).sum().backward()
    with pytest.raises(compmode.MismatchError, match="wrong: input_2"):
        torch.compile(model, backend=checked_backend(models.wrong_silu))(x)


def test_graph_breaks_writes_dynamic_shapes_and_eager_ops_between():
    def model(x, weight):
        hidden = x @ weight
        torch._dynamo.graph_break()
        hidden.relu_()
        torch._dynamo.graph_break()
        return hidden.sin(), hidden.argmax(-1), hidden.shape[0] * 2

    weight = torch.randn(8, 8, requires_grad=True)
    compiled = torch.compile(model, backend=checked_backend(models.decomposing))
    for rows in (4, 6):
        x = torch.randn(rows, 8)
        with compmode.comparison_mode(devices="cpu") as run:
            result = compiled(x, weight)
            (found,) = torch.autograd.grad(result[0].sum(), weight)
        assert run.ok
        assert result[2] == rows * 2
        torch.testing.assert_close(found, torch.autograd.grad(model(x, weight)[0].sum(), weight)[0])


def test_gradients_survive_writes_and_views_across_the_boundary():
    def inner(x, weight, cache):
        hidden = (x * 2).sin() @ weight
        cache[0] = hidden.exp()
        return hidden, hidden[1:], x.t()

    def gradient(inner):
        x, cache = start * 1, torch.zeros(2, 4, 4)
        hidden, rows, turned = inner(x, weight, cache)
        rows.mul_(3)
        turned.mul_(5)
        return torch.autograd.grad(hidden.sum() + cache.sum() + x.sum(), [start, weight])

    start, weight = torch.randn(2, 4, 4, requires_grad=True).unbind()
    with compmode.comparison_mode() as run:
        found = gradient(torch.compile(inner, backend=checked_backend("eager")))
    assert (run.checked, run.ok) == (2, True)
    torch.testing.assert_close(found, gradient(inner))


def test_an_optimizer_step_whose_state_the_graph_holds():
    def two_steps(backend):
        torch._dynamo.reset()
        layer = nn.Linear(8, 8, bias=False)
        optimizer = torch.optim.Adam(layer.parameters(), lr=0.1)
        layer.weight.grad = torch.randn(8, 8)
        with compmode.comparison_mode() as run:
            for _ in range(2):
                torch.compile(optimizer.step, backend=checked_backend(backend))()
        return run

    healthy = two_steps(models.decomposing)
    assert (healthy.ok, healthy.checked) == (True, 2)
    assert (
        "wrong: " in two_steps(models.scaling(lambda node: models.calls(node, "neg"))).culprits[0].diagnosis
    )


def test_a_device():
    model, x = small()
    compiled = torch.compile(model.to("sim"), backend=checked_backend("eager"))
    with compmode.comparison_mode() as run:
        compiled(x.to("sim")).sum().backward()
    assert run.ok
    with compmode.sim.fault("tail_tile"), compmode.comparison_mode() as run, torch.no_grad():
        compiled(x.to("sim"))
    assert run.culprits[0].op.startswith("eager.graph")


def test_autocast():
    model, x = models.transformer()
    with compmode.comparison_mode() as run:
        with torch.autocast("cpu", torch.bfloat16):
            output = torch.compile(model, backend=checked_backend(models.decomposing))(x)
        output.square().sum().backward()
    assert (run.checked, run.ok) == (2, True)


def test_other_draws_are_unchecked(logged):
    def backend(graph, examples):
        return lambda *args: (torch.rand(1), graph(*args))[1]

    compiled = torch.compile(nn.Dropout(), backend=checked_backend(backend))
    compiled(torch.ones(64))
    assert "draws other ones" in logged[0]
    with compmode.comparison_mode() as run:
        compiled(torch.ones(64))
    assert (run.ok, run.mismatches, len(run.unchecked)) == (False, [], 1)


def test_a_wrong_dtype_and_a_write_to_an_input():
    def in_half(graph, examples):
        return lambda *args: [y.half() for y in graph(*args)]

    def writing(graph, examples):
        return lambda x: (graph(x), x.zero_())[0]

    with compmode.comparison_mode() as run:
        for backend in (in_half, writing):
            torch.compile(lambda x: x.sin(), backend=checked_backend(backend))(torch.randn(8))
    assert [culprit.kind for culprit in run.culprits] == ["structure", "corruption"]


def test_options_of_the_run_apply():
    model, x = small()
    compiled = torch.compile(model, backend=checked_backend(models.wrong_silu))
    with compmode.comparison_mode(checker="pcc:0.9") as run:
        compiled(x)
    assert run.ok
    with compmode.comparison_mode(exclude="wrong_silu.*") as run:
        compiled(x)
    assert (run.checked, run.mismatches) == (0, [])


def test_a_run_that_is_switched_off_checks_nothing():
    model, x = small()
    compiled = torch.compile(model, backend=checked_backend(models.wrong_silu))
    with compmode.comparison_mode(enable_comparison_mode=False):
        compiled(x).sum().backward()
        with compmode.comparison_mode() as inner:
            compiled(x)
    assert len(inner.culprits) == 1
    with pytest.raises(compmode.MismatchError):
        compiled(x)


def test_fallback_runs_the_graph_uncompiled():
    model, x = small()
    compiled = torch.compile(model, backend=checked_backend(models.wrong_silu))
    with compmode.comparison_mode(fallback="wrong_silu.*") as run:
        output = compiled(x)
        found = torch.autograd.grad(output.sum(), model[0].weight)
    assert torch.equal(output, model(x))
    torch.testing.assert_close(found, torch.autograd.grad(model(x).sum(), model[0].weight))
    assert (run.checked, run.mismatches) == (0, [])


def test_a_backward_alone_says_that_it_cannot_fall_back():
    model, x = small()
    with compmode.comparison_mode(fallback="eager.*.backward") as run:
        torch.compile(model, backend=checked_backend("eager"))(x).sum().backward()
    assert run.checked == 2
    assert "cannot fall back without its forward" in run.summary()


def test_a_plain_region_is_still_refused():
    def work(x):
        return x.sin()

    with compmode.comparison_mode():
        torch.compile(work, backend=checked_backend("eager"))(torch.ones(2))
        with pytest.raises(compmode.FastDispatchError):
            torch.compile(work, backend="eager")(torch.ones(2))
