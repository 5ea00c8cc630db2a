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


def overwriting(**options):
    @compmode.operation(golden=lambda x, k: k * x, name="scale", **options)
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, k):
            ctx.k = k
            return k * x

        @staticmethod
        def backward(ctx, dY):
            return dY.mul_(ctx.k), None

    return Scale


@pytest.mark.parametrize("device", ["cpu", "sim"])
@pytest.mark.parametrize("option", ["mutates", "consumes"])
def test_a_backward_may_declare_that_it_overwrites_a_gradient(option, device):
    assert train(lambda x: overwriting(**{option: "dY"}).apply(x, 2.0), device).ok
    (culprit,) = train(lambda x: overwriting(**{option: "k"}).apply(x, 2.0), device).culprits
    assert (culprit.op, culprit.kind, culprit.stats.output) == (
        "scale.backward",
        "corruption",
        "argument 'dY'",
    )


def test_a_name_of_both_holds_for_both_and_the_gradient_is_still_judged():
    def doubling(factor):
        @compmode.operation(golden=lambda x: 2 * x, mutates="x")
        class Double(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.mark_dirty(x)
                return x.mul_(2)

            @staticmethod
            def backward(ctx, *x):
                return x[0].mul_(factor)

        return lambda x: Double.apply(x.clone())

    assert train(doubling(2)).ok
    assert [culprit.kind for culprit in train(doubling(3)).culprits] == ["value"]


def test_a_name_of_neither():
    with pytest.raises(compmode.ConfigError, match="scale or of its backward 'dy': did you mean 'dY'"):
        overwriting(consumes="dy")
    with pytest.raises(compmode.ConfigError, match="argument of scale 'dY'"):
        overwriting(repacks="dY")
