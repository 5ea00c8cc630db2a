"""A wrapped plain function with an autograd Function inside."""

import gc
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import compmode
from compmode import sim

DEVICES = pytest.mark.parametrize("device", ["cpu", "sim"])


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope):
        ctx.save_for_backward(x)
        ctx.slope = slope
        return x * x * x

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        return dy * ctx.slope * x * x, None


def cubed(x, slope):
    return x**3


def wrapped(body, slope=3.0, **options):
    """`body` takes a function that cubes, and then the op's arguments."""

    def op(*args, **kwargs):
        return body(lambda x: Cube.apply(x, slope), *args, **kwargs)

    def golden(*args, **kwargs):
        return body(lambda x: x**3, *args, **kwargs)

    return compmode.operation(op, golden=golden, name="op", **options)


def leaves(device="cpu", dtype=torch.float32):
    torch.manual_seed(1)
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in ((12, 16), (16,))]


def weighted(y):
    return (y * torch.linspace(-1, 2, y.numel()).view(y.shape).to(y.device, y.dtype)).sum()


def affine(cube, x, w):
    return cube(x * w) + x * 0.3 + x.sin()


def with_residual(cube, x, w):
    total = x + w
    return {"cube": cube(total), "total": total}


def written_later(op, x, w):
    y = op(x, w)
    y[0].mul_(2)
    weighted(y.add_(1)).backward()


def twice(op, x, w):
    loss = weighted(op(x, w))
    loss.backward(retain_graph=True)
    loss.backward()


def penalised(op, x, w):
    (dx,) = torch.autograd.grad(weighted(op(x, w)), x, create_graph=True)
    weighted(dx * dx).backward()


def only_one(op, x, w):
    (w.grad,) = torch.autograd.grad(weighted(op(x, w)), w)


def checkpointed(use_reentrant):
    return lambda op, x, w: weighted(
        checkpoint(lambda x, w: op(x.cos(), w).tanh(), x, w, use_reentrant=use_reentrant)
    ).backward()


def usual(op, x, w):
    (weighted(x.cos()) + weighted(op(x, w)) + weighted(x.exp())).backward()


def all_outputs(op, x, w):
    result = op(x, w)
    sum(map(weighted, result.values() if isinstance(result, dict) else result)).backward()


def in_place(cube, x, w):
    return x.copy_(cube(x * w))


PROGRAMS = {
    "usual": (affine, usual),
    "an output that feeds another": (with_residual, all_outputs),
    "one output of two": (with_residual, lambda op, x, w: weighted(op(x, w)["cube"]).backward()),
    "separate outputs": (lambda cube, x, w: (cube(x), cube(w), x), all_outputs),
    "one output twice": (lambda cube, x, w: (cube(x * w),) * 2, all_outputs),
    "one input twice": (affine, lambda op, x, w: usual(lambda x, _: op(x, x), x, w)),
    "an input made of another": (affine, lambda op, x, w: usual(lambda x, w: op(x, x * w), x, w)),
    "nests and keywords": (
        lambda cube, xs, *, w, k: cube(xs[0]) * w * k + xs[1],
        lambda op, x, w: usual(lambda x, w: op([x, x.detach()], k=2, w=w), x, w),
    ),
    "a list that it changes": (
        lambda cube, xs: cube(xs.pop()) * len(xs),
        lambda op, x, w: usual(lambda x, w: op([1, w, x]), x, w),
    ),
    "a broadcast gradient": (affine, lambda op, x, w: op(x, w).sum().backward()),
    "an output that is written": (affine, written_later),
    "a view that is written": (lambda cube, x, w: cube(x * w).view(16, 12), written_later),
    "an input that is written": (in_place, lambda op, x, w: usual(lambda x, w: op(x + 0, w.detach()), x, w)),
    "retain_graph": (affine, twice),
    "double backward": (affine, penalised),
    "one input of two": (affine, only_one),
    "a checkpoint": (affine, checkpointed(False)),
    "a reentrant checkpoint": (affine, checkpointed(True)),
    "a checkpoint inside": (
        lambda cube, x, w: checkpoint(cube, x * w, use_reentrant=False),
        usual,
    ),
}


@pytest.mark.parametrize(("device", "dtype"), [("cpu", torch.float32), ("sim", torch.bfloat16)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_it_is_checked_and_the_gradients_keep_their_bits(name, device, dtype):
    body, program = PROGRAMS[name]
    options = {"mutates": 0} if body is in_place else {}
    alone, watched = leaves(device, dtype), leaves(device, dtype)
    program(wrapped(body, **options), *alone)
    with compmode.comparison_mode(require="op.backward") as run:
        program(wrapped(body, **options), *watched)
    assert run.ok, run.summary()
    for a, b in zip(alone, watched, strict=True):
        assert a.grad is b.grad is None or torch.equal(a.grad.cpu(), b.grad.cpu())
    with compmode.comparison_mode(diagnose=0) as run:
        program(wrapped(body, 2.7, **options), *leaves(device, dtype))
    assert {culprit.op for culprit in run.culprits} == {"op.backward"}


@DEVICES
def test_the_culprit_has_its_module_and_its_forward_line(device):
    op = wrapped(affine, 2.9)

    class Layer(torch.nn.Module):
        def forward(self, x):
            return op(x, x[0].detach())

    model = torch.nn.Sequential(torch.nn.Tanh(), Layer(), torch.nn.Tanh())
    with pytest.raises(compmode.MismatchError) as raised, compmode.comparison_mode("raise"):
        weighted(model(leaves(device)[0])).backward()
    culprit = raised.value.mismatch
    assert (culprit.op, culprit.module, culprit.stats.output) == ("op.backward", "1", "output[0]")
    assert any("x[0].detach()" in frame.line for frame in culprit.forward_stack)


def test_it_is_one_op_whatever_is_wrapped_inside():
    inner = compmode.operation(type("Inner", (Cube,), {}), golden=cubed, name="inner")
    op = compmode.operation(lambda x: inner.apply(x, 3.0), golden=lambda x: x**3, name="op")
    x, dy = leaves("sim")[0], torch.ones(12, 16, device="sim")
    with compmode.comparison_mode() as run:
        torch.autograd.grad(op(x), x, dy)
    assert (run.ok, run.checked) == (True, 2)


def test_a_gradient_that_is_dropped():
    op = compmode.operation(lambda x, w: Cube.apply(x, 3.0) * w.detach(), golden=lambda x, w: x**3 * w)
    with compmode.comparison_mode() as run:
        usual(op, *leaves())
    assert [culprit.stats.output for culprit in run.culprits] == ["output[1]"]


def test_a_snapshot_is_taken_before_the_forward():
    class Cache:
        def __init__(self):
            self.gain = torch.full((16,), 2.0)

    def op(x, cache):
        gain, cache.gain = cache.gain, cache.gain + 1
        return Cube.apply(x, 3.0) * gain

    compmode.register_snapshot(Cache, lambda cache: cache.gain)
    op = compmode.operation(op, golden=lambda x, gain: x**3 * gain, name="op")
    with compmode.comparison_mode(require="op.backward") as run:
        usual(lambda x, w: op(x, Cache()), *leaves())
    assert run.ok, run.summary()


def test_a_given_golden():
    op = wrapped(lambda cube, x, w: cube(x), 1.0)
    compmode.register_golden("op.backward")(lambda dy, x, w: (dy * x * x, torch.zeros_like(w)))
    with compmode.comparison_mode(require="op.backward") as run:
        usual(op, *leaves())
    assert run.ok


def test_without_a_custom_backward_there_is_no_such_op():
    op = compmode.operation(lambda x, w: checkpoint(torch.mul, x, w, use_reentrant=True), golden=torch.mul)
    with compmode.comparison_mode() as run:
        usual(op, *leaves())
    assert (run.ok, run.checked) == (True, 1)


def test_autocast_shares_a_weights_cast():
    op = wrapped(lambda cube, x, w: cube(torch.nn.functional.linear(x, w)))
    x, w = leaves()[0], torch.randn(5, 16, requires_grad=True)
    with compmode.comparison_mode() as run:
        with torch.autocast("cpu", torch.bfloat16):
            loss = weighted(op(x, w)) + weighted(op(x * 2, w))
        loss.backward()
    assert (run.ok, run.checked) == (True, 4), run.summary()


class Scaled(torch.nn.Module):
    def __init__(self, slope):
        super().__init__()
        self.slope, self.weight = slope, torch.nn.Parameter(torch.randn(16))

    @compmode.operation(golden=lambda self, x: x**3 * self.weight, name="scaled")
    def forward(self, x):
        self.last = Cube.apply(x, self.slope) * self.weight
        return self.last


@DEVICES
@pytest.mark.parametrize("slope", [3.0, 2.9])
def test_a_methods_parameters_are_listed_and_its_input_is_checked(device, slope):
    layer, x = Scaled(slope).to(device), leaves(device)[0]
    with compmode.comparison_mode() as run:
        weighted(layer(x)).backward()
    assert [culprit.op for culprit in run.culprits] == ["scaled.backward"] * (slope != 3.0)
    ((op, reason, _),) = run.unchecked
    assert op == "scaled.backward"
    assert "not its arguments" in reason
    layer.weight.requires_grad_(False)
    with compmode.comparison_mode(require="scaled.backward") as run:
        weighted(layer(x)).backward()
    assert (run.ok, run.unchecked) == (slope == 3.0, [])


def leaking(op, x, w):
    kept = []
    body = wrapped(lambda cube, x, w: (kept.append(h := x * w), cube(h))[1])
    (weighted(body(x, w)) + weighted(kept[0])).backward()


def stopping(op, x, w):
    result = wrapped(with_residual)(x, w)
    torch.autograd.grad(weighted(result["cube"]), result["total"])


def by_numpy(op, x, w):
    op = compmode.operation(lambda x: Cube.apply(x, 3.0), golden=lambda x: x.numpy() ** 3, name="op")
    weighted(op(x)).backward()


def retuned(op, x, w):
    class Tuned:
        @compmode.operation(golden=lambda self, x: x**3 * self.gain, name="op")
        def run(self, x):
            return Cube.apply(x, 3.0) * self.gain

    tuned = Tuned()
    tuned.gain = 2
    y = tuned.run(x)
    tuned.gain = 3
    weighted(y).backward()


def batched(op, x, w):
    torch.autograd.grad(op(x, w), x, torch.ones(2, 12, 16), is_grads_batched=True)


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (leaking, "other than through its outputs"),
        (
            lambda _, x, w: penalised(wrapped(lambda cube, x, w: cube(x).sin()), x, w),
            "other than through its outputs",
        ),
        (stopping, "ended inside it"),
        (by_numpy, "golden"),
        (retuned, "has changed since the forward"),
        (batched, "raised"),
    ],
)
def test_what_cannot_be_checked_is_listed(program, words):
    with compmode.comparison_mode() as run:
        program(wrapped(affine), *leaves())
    assert not run.mismatches
    assert [words in gap.reason for gap in run.unchecked if gap.op == "op.backward"] == [True]


def test_an_error_in_the_backward_leaves_later_ops_in_sight():
    x, w = leaves()
    with compmode.comparison_mode() as run:
        with pytest.raises(TypeError):
            usual(wrapped(affine, None), x, w)
        with sim.fault("scale", "exp"):
            torch.ones(4, device="sim").exp()
    assert [culprit.op for culprit in run.culprits] == ["aten.exp.default"]


def test_repair_says_that_it_cannot():
    with compmode.comparison_mode(repair=True) as run:
        usual(wrapped(affine, 2.9), *leaves())
    assert "could not be repaired" in run.summary()


@pytest.mark.parametrize("backward", [False, True])
def test_nothing_is_kept_alive(backward):
    gc.collect()
    gc.disable()
    try:
        with compmode.comparison_mode():
            layer, x = Scaled(3.0), leaves()[0] * 2
            y = layer(x)
            gone = [
                weakref.ref(thing) for thing in (layer, x.untyped_storage(), y.grad_fn.next_functions[0][0])
            ]
            if backward:
                y.sum().backward()
            del layer, x, y
        assert [reference() for reference in gone] == [None] * 3
    finally:
        gc.enable()


def test_the_host_copies_go_with_the_backward():
    def copies():
        return sum(type(x) is torch.Tensor and x.shape == (3, 97) and x.is_cpu for x in gc.get_objects())

    x = torch.randn(3, 97, device="sim", requires_grad=True)
    op = wrapped(lambda cube, x: cube(x))
    counts, losses = [], []
    for _ in range(3):
        with compmode.comparison_mode(require="op.backward"):
            losses.append(op(x).sum())
            losses[-1].backward()
        gc.collect()
        counts.append(copies())
    assert counts[0] == counts[2]


@pytest.mark.parametrize(
    ("body", "unchecked"), [(lambda x: Cube.apply(x, 2), ["op.backward"]), (lambda x: x**3, [])]
)
def test_one_inside_a_reentrant_checkpoint_is_listed(body, unchecked):
    op = compmode.operation(golden=lambda x: x**3, name="op")(
        lambda x: checkpoint(body, x, use_reentrant=True) * 1
    )
    with compmode.comparison_mode() as run:
        op(torch.randn(4, 8, requires_grad=True)).sum().backward()
    assert [each.op for each in run.unchecked] == unchecked


def test_autocast_rounds_the_factors_of_its_products():
    def gated(x, w, v):
        return torch.nn.functional.silu(x @ w) * (x @ v)

    class Same(torch.autograd.Function):
        forward = backward = staticmethod(lambda _, x: x.clone())

    op = compmode.operation(golden=gated, name="op")(lambda *inputs: Same.apply(gated(*inputs)))
    with compmode.comparison_mode(require="op.backward") as run:
        for _ in range(20):
            with torch.autocast("cpu"):
                y = op(*(torch.randn(64, 64, requires_grad=True) for _ in range(3)))
            y.backward(torch.randn_like(y))
    assert run.ok, run.summary()
