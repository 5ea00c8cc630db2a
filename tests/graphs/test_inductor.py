"""Against Inductor itself. Each new kernel costs seconds, so the model is tiny."""

import pytest
import torch
from torch._inductor import config, lowering
from torch._inductor.virtualized import ops

import compmode
from tests import models


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


@pytest.fixture
def wrong_rsqrt(monkeypatch):
    """Graphs are cached without regard to a lowering, so that cache is off. Kernels are cached by source."""

    def rsqrt(x):
        return lowering.make_pointwise(lambda v: ops.mul(ops.rsqrt(v), ops.constant(1.1, x.get_dtype())))(x)

    monkeypatch.setitem(lowering.lowerings, torch.ops.aten.rsqrt.default, rsqrt)
    with config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        yield


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_healthy_inductor_passes(dtype):
    model, x = models.transformer(dtype=dtype)
    compiled = torch.compile(model, backend=compmode.checked_backend("inductor"))
    with torch.no_grad():
        with compmode.comparison_mode() as run:
            compiled(x)
        assert (run.ok, run.checked) == (True, 1)
        compmode.verify([x], model, compiled)


def test_a_wrong_pattern_rewrite_is_narrowed_to_its_pair():
    def fuse(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.exp.default):
            if node.args[0].target is torch.ops.aten.neg.default and len(node.args[0].users) == 1:
                node.update_arg(0, node.args[0].args[0])

    with config.patch(post_grad_custom_post_pass=fuse):
        found = compmode.minimize(lambda x: x.neg().exp().t(), [torch.randn(4, 4)], "inductor")
    assert found.groups == [["neg", "exp"]]


def test_a_wrong_lowering_is_narrowed_to_its_nodes(wrong_rsqrt):
    model, x = models.transformer()
    with torch.no_grad():
        found = compmode.minimize(model, [x], "inductor")
    assert found.groups == [["layer_norm"], ["layer_norm_1"]]
    assert not found.unchecked
