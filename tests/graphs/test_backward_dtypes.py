"""A compiled backward may be no narrower than eager's."""

import copy

import pytest
import torch

import compmode
from tests import models


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


def router(x, weight):
    with torch.autocast("cpu", enabled=False):
        return x @ weight.T


def under_autocast(model):
    return torch.autocast("cpu", torch.bfloat16)(lambda *args: model(*args))


def refused(*args):
    try:
        compmode.verify(*args, with_backward=True)
    except compmode.MismatchError as error:
        if not error.mismatch.stats.output.startswith("the gradient"):
            raise
        return True
    return False


@pytest.mark.parametrize(
    ("backend", "assumed"),
    [("aot_eager", "same_as_forward"), ("aot_eager", "off"), ("inductor", "same_as_forward")],
)
def test_a_backward_that_the_compiler_puts_under_autocast(backend, assumed):
    def gradient(model):
        return torch.autograd.grad(under_autocast(model)(*inputs), inputs[1], upstream)[0]

    inputs, upstream = [torch.randn(32, 64), torch.randn(64, 64, requires_grad=True)], torch.randn(32, 64)
    compiled = torch.compile(router, backend=backend)
    with torch._functorch.config.patch(backward_pass_autocast=assumed):
        is_wrong = not torch.allclose(gradient(compiled), gradient(router), rtol=1e-4, atol=1e-4)
        with compmode.comparison_mode() as run:
            gradient(torch.compile(router, backend=compmode.checked_backend(backend)))
        assert [culprit.op.endswith(".backward") for culprit in run.culprits] == [True] * is_wrong
        assert refused(inputs, under_autocast(router), under_autocast(compiled)) == is_wrong
        with torch.autocast("cpu", torch.bfloat16):
            assert refused(inputs, router, compiled) == is_wrong
            assert compmode.minimize(router, inputs, backend, with_backward=True).ok != is_wrong


def test_a_narrow_part_of_the_model_does_not_excuse_the_backward_of_a_wide_one():
    def model(x, weight, other):
        return router(x, weight) + x @ other

    def gradient(model):
        return torch.autograd.grad(model(*inputs).sum(), inputs[1])[0]

    inputs = [torch.randn(32, 64), *(torch.randn(64, 64, requires_grad=True) for _ in range(2))]
    eager, compiled = under_autocast(model), under_autocast(torch.compile(model, backend="aot_eager"))
    is_wrong = not torch.allclose(gradient(compiled), gradient(eager), rtol=1e-4, atol=1e-4)
    assert refused(inputs, eager, compiled) == is_wrong


def test_a_backward_that_is_called_under_autocast_is_narrow_in_eager_too():
    x, weight = torch.randn(32, 64), torch.randn(64, 64, requires_grad=True)
    compiled = torch.compile(router, backend=compmode.checked_backend("aot_eager"))
    with compmode.comparison_mode() as run, torch.autocast("cpu", torch.bfloat16):
        compiled(x, weight).square().sum().backward()
    assert (run.ok, run.checked) == (True, 2)


class NarrowBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return (gradient.half() * ctx.saved_tensors[0].half().cos()).float()


def test_verify_allows_a_narrow_backward_only_after_a_narrow_forward():
    inputs = [torch.randn(32, 64, requires_grad=True)]
    assert refused(inputs, torch.sin, NarrowBackward.apply)
    assert not refused(inputs, torch.sin, NarrowBackward.apply, compmode.VerifyConfig(precision="float16"))
    assert not refused(inputs, torch.sin, lambda x: x.half().sin().float())


def test_verify_follows_a_backend_that_narrows_both_directions():
    def in_half(graph, examples):
        return lambda *args: [y.float() for y in graph(*(x.half() for x in args))]

    model, x = models.transformer()
    assert not refused([x], model, torch.compile(model, backend=in_half))


@pytest.mark.parametrize("backend", ["aot_eager", models.decomposing])
def test_a_healthy_model_under_autocast(backend):
    model, x = models.transformer()
    with torch.autocast("cpu", torch.bfloat16):
        assert not refused([x], model, torch.compile(model, backend=backend))
        assert not refused([x], model, copy.deepcopy(model))
