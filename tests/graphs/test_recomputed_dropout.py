"""A backward that repeats a dropout must use the mask of the forward."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx
from torch.utils.checkpoint import checkpoint

import compmode
from compmode import checked_backend


@pytest.fixture(autouse=True)
def _nothing_cached():
    """A cached backward is not compiled again."""
    torch._dynamo.reset()
    with config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def dropped(x, w):
    return F.dropout(x @ w, 0.5)


def checkpointed(x, w):
    return checkpoint(dropped, x, w, use_reentrant=False)


def reentrant(x, w):
    return checkpoint(dropped, x, w, use_reentrant=True)


def nested(x, w):
    return checkpoint(lambda x, w: checkpointed(x, dropped(x, w)), x, w, use_reentrant=False)


def has_the_forward_mask(model):
    """With these inputs the true gradient is the output."""
    w = torch.ones(16, 16, requires_grad=True)
    y = model(torch.eye(16), w)
    torch.rand(3)  # a program may draw between its forward and its backward
    y.sum().backward()
    return torch.equal(w.grad, y)


@pytest.mark.parametrize(
    ("model", "backend"),
    [
        (checkpointed, "inductor"),
        (checkpointed, "aot_eager"),
        (reentrant, "aot_eager"),
        (nested, "aot_eager"),
    ],
)
def test_a_checkpointed_region_passes(model, backend):
    with compmode.comparison_mode() as run:
        assert has_the_forward_mask(torch.compile(model, backend=checked_backend(backend)))
    assert (run.ok, run.checked) == (True, 2), run.summary()


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_a_checkpoint_around_the_compiled_code_passes(use_reentrant):
    compiled = torch.compile(dropped, backend=checked_backend("aot_eager"))
    with compmode.comparison_mode() as run:
        assert has_the_forward_mask(lambda x, w: checkpoint(compiled, x, w, use_reentrant=use_reentrant))
    assert run.ok, run.summary()


def drawing_again(graph, examples):
    """A backend that recomputes the whole graph in its backward, and forgets the generator."""
    return lambda *args: checkpoint(graph, *args, use_reentrant=False, preserve_rng_state=False)


@pytest.mark.parametrize("model", [dropped, checkpointed])
def test_a_backward_with_another_mask_is_a_culprit(model):
    with compmode.comparison_mode() as run:
        assert not has_the_forward_mask(torch.compile(model, backend=checked_backend(drawing_again)))
    (culprit,) = run.culprits
    assert culprit.op.endswith(".backward")
    assert "wrong: " in culprit.diagnosis


def test_fallback_keeps_the_mask():
    with compmode.comparison_mode(fallback="drawing_again.*"):
        assert has_the_forward_mask(torch.compile(checkpointed, backend=checked_backend(drawing_again)))


def test_minimize_passes_a_checkpointed_region():
    inputs = [torch.eye(16), torch.ones(16, 16, requires_grad=True)]
    assert compmode.minimize(checkpointed, inputs, "aot_eager", with_backward=True).ok


@pytest.mark.parametrize("backend", ["inductor", compile_fx])
def test_with_no_memory_for_activations_the_verdict_follows_the_mask(backend):
    """In torch 2.13 Inductor does draw another mask here."""
    with torch._functorch.config.patch(activation_memory_budget=0.0), compmode.comparison_mode() as run:
        is_right = has_the_forward_mask(torch.compile(dropped, backend=checked_backend(backend)))
    assert run.checked == 2
    assert [culprit.op.endswith(".backward") for culprit in run.culprits] == ([] if is_right else [True])


def test_such_a_backward_also_compiles_where_it_is_not_checked():
    compiled = torch.compile(dropped, backend=checked_backend())
    w = torch.ones(16, 16, requires_grad=True)
    no_budget = torch._functorch.config.patch(activation_memory_budget=0.0)
    with no_budget, compmode.comparison_mode(enable_comparison_mode=False):
        compiled(torch.eye(16), w).sum().backward()
    assert set(w.grad.unique().tolist()) == {0.0, 2.0}
