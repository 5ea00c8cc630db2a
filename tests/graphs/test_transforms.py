"""Graphs that hold `torch.func` transforms."""

import runpy

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.autograd import forward_ad

import compmode
from compmode import checked_backend, minimize
from tests import models

LAYER = nn.Linear(6, 6)


def total(row):
    return F.silu(row).sum()


def with_duals(x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(F.silu(forward_ad.make_dual(x, x * 2))).tangent


def per_sample_gradients(x):
    def loss(weights, row):
        return total(func.functional_call(LAYER, weights, (row,)))

    return func.vmap(func.grad(loss), in_dims=(None, 0))(dict(LAYER.named_parameters()), x)["weight"]


TRANSFORMS = {
    "vmap": func.vmap(F.silu),
    "vmap that allocates": func.vmap(lambda row: row.new_empty(6).copy_(F.silu(row))),
    "vmap of grad": func.vmap(func.grad(total)),
    "jvp": lambda x: func.jvp(F.silu, (x,), (x * 2,))[1],
    "vjp": lambda x: func.vjp(F.silu, x)[1](x.sin())[0],
    "jacrev": lambda x: func.jacrev(F.silu)(x[0]),
    "hessian": lambda x: func.hessian(total)(x[0]),
    "duals": with_duals,
    "per-sample gradients": per_sample_gradients,
}


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


def around(transform):
    return lambda x: transform(x.cos()).exp()


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_fault_is_narrowed_to_its_transform(name):
    model, x = around(TRANSFORMS[name]), torch.randn(6, 6)
    assert minimize(model, [x], "aot_eager").ok
    (group,) = minimize(model, [x], models.wrong_silu).groups
    assert not {"cos", "exp"} & set(group)
    assert minimize(model, [x], models.scaling(lambda node: node.name == "exp")).groups == [["exp"]]


@pytest.mark.parametrize("name", ["vmap of grad", "jvp"])
def test_checked_backend_and_verify(name):
    model, x = around(TRANSFORMS[name]), torch.randn(6, 6, requires_grad=True)
    wrong = torch.compile(model, backend=checked_backend(models.wrong_silu))
    with pytest.raises(compmode.MismatchError, match="1 failure in"):
        wrong(x)
    with compmode.comparison_mode() as run:
        torch.compile(model, backend=checked_backend("aot_eager"))(x).sum().backward()
    assert (run.ok, run.checked) == (True, 2)
    compmode.verify([x], model, torch.compile(model, backend="aot_eager"), with_backward=True)
    assert minimize(model, [x], "aot_eager", with_backward=True).ok


@pytest.mark.parametrize("name", ["vmap of grad", "jvp"])
def test_any_node_of_a_transform_stands_for_it(name, tmp_path):
    model, x = around(TRANSFORMS[name]), torch.randn(6, 6)
    found = minimize(model, [x], models.wrong_silu)
    inside = found.groups[0][0]
    assert minimize(model, [x], models.wrong_silu, skip=[inside]).ok
    graph, inputs = found.subgraph([inside])
    torch.testing.assert_close(graph(*inputs)[-1], TRANSFORMS[name](x.cos()))
    (path,) = found.save(tmp_path)
    with pytest.raises(AssertionError, match="wrong: "):
        runpy.run_path(str(path))["test_graph"]()


@pytest.mark.parametrize("name", ["vmap of grad", "jvp"])
def test_a_crash_inside_a_transform_leaves_no_level_open(name):
    def crashing(graph, examples):
        for node in [node for node in graph.graph.nodes if models.calls(node, "silu")]:
            node.target = torch.mm
        graph.recompile()
        return graph

    model, x = around(TRANSFORMS[name]), torch.randn(6, 6)
    expected = model(x)
    assert len(minimize(model, [x], crashing).crashes) == 1
    assert torch._C._functorch.peek_interpreter_stack() is None
    with torch.autograd.graph.save_on_cpu():
        x.clone().requires_grad_().sin()
    assert torch.equal(model(x), expected)


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_a_transform_that_dynamo_cannot_trace_runs_on():
    def model(x):
        return func.functionalize(lambda y: y.sin().mul_(2))(x)

    x = torch.randn(6, 6)
    with compmode.comparison_mode() as run:
        found = torch.compile(model, backend=checked_backend("eager"))(x)
    assert torch.equal(found, model(x))
    assert not run.mismatches
