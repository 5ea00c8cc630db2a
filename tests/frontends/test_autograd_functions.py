import pytest
import torch

import compmode


def cube(slope):
    @compmode.operation(golden=lambda x, k: k * x**3, name="cube")
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, k):
            ctx.square, ctx.k = x * x, k
            return k * ctx.square * x

        @staticmethod
        def backward(ctx, gradient):
            return gradient * slope * ctx.k * ctx.square, None

    return Cube


def train(function, device="cpu"):
    x = torch.randn(6, 7, device=device, requires_grad=True)
    with compmode.comparison_mode() as run:
        y = function(x)
        y.backward(torch.randn(6, 7).to(device))
    return run


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_backward_golden_comes_from_autograd(device):
    healthy = train(lambda x: cube(3).apply(x, 2.0), device)
    assert healthy.ok
    assert healthy.checked >= 2
    (culprit,) = train(lambda x: cube(2.9).apply(x, 2.0), device).culprits
    assert culprit.op == "cube.backward"
    assert ".apply(x, 2.0)" in culprit.forward_stack[-1].line


def test_setup_context_and_a_given_backward_golden():
    @compmode.operation(golden=torch.round, name="straight_through")
    class StraightThrough(torch.autograd.Function):
        @staticmethod
        def forward(x):
            return x.round()

        @staticmethod
        def setup_context(ctx, inputs, output):
            pass

        @staticmethod
        def backward(ctx, gradient):
            return gradient.clone()

    assert train(StraightThrough.apply).culprits[0].op == "straight_through.backward"
    compmode.register_golden(StraightThrough.backward)(lambda gradient, x: gradient)
    assert train(StraightThrough.apply).ok


def test_backward_of_an_unseen_forward_is_unchecked():
    y = cube(3).apply(torch.randn(3, requires_grad=True), 1.0)
    with compmode.comparison_mode() as run:
        y.sum().backward()
    assert run.unchecked == [("cube.backward", "its forward was not checked", 1)]
