import copy
import inspect
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import compmode
import golden


@compmode.operation(golden=lambda x, factor=2: x * factor)
def scale(x, factor=2):
    """Multiplies."""
    return x * factor


class Layer:
    def __init__(self, error=1.0):
        self.error = error

    @compmode.operation(golden=torch.exp)
    def exp(self, x):
        return x.exp() * self.error

    @compmode.operation(golden=torch.neg)
    @staticmethod
    def negate(x):
        return -x


def checked(function, *args, **kwargs):
    with compmode.comparison_mode() as run:
        function(*args, **kwargs)
    return run


def test_wrapped_op_is_still_the_function():
    assert str(inspect.signature(scale)) == "(x, factor=2)"
    assert (scale.__name__, scale.__doc__) == ("scale", "Multiplies.")
    assert pickle.loads(pickle.dumps(scale)) is scale
    assert copy.deepcopy(scale) is scale


def test_op_wrapped_under_another_name_pickles_with_its_golden():
    again = pickle.loads(pickle.dumps(compmode.operation(golden=torch.sin)(np.cos)))
    assert len(checked(again, np.ones(3)).culprits) == 1


def test_methods():
    x = torch.randn(5)
    assert checked(Layer().exp, x).ok
    assert checked(Layer.exp, Layer(), x).ok
    assert checked(Layer().negate, x).ok
    assert checked(pickle.loads(pickle.dumps(Layer(1.1).exp)), x).culprits[0].op.endswith("Layer.exp")


@pytest.mark.parametrize(
    ("dtype", "wide"),
    [(torch.bfloat16, torch.float32), (torch.float32, torch.float64), (torch.int32, torch.int32)],
)
def test_golden_gets_widened_cpu_copies_and_the_op_runs_once(dtype, wide):
    seen, calls = [], []

    def reference(x):
        seen.append((x.dtype, x.device.type))
        return x.add_(x)  # it may write to its copy

    x = torch.ones(4, dtype=dtype, device="sim")
    run = checked(compmode.operation(golden=reference)(lambda x: calls.append(1) or x + x), x)
    assert run.ok
    assert (seen[0], calls, x.tolist()) == ((wide, "cpu"), [1], [1] * 4)


def test_registration_before_and_after_the_op_exists():
    early = compmode.register_golden("lib.early")(lambda x: x + 1)
    op = compmode.operation(name="lib.early")(lambda x: x + 1)
    assert compmode.get_golden(op) is compmode.get_golden("lib.early") is early
    late = compmode.register_golden(op)(lambda x: x + 2)
    assert compmode.get_golden(op) is late
    assert checked(op, torch.ones(3)).culprits[0].op == "lib.early"
    assert compmode.get_golden("lib.other") is None


def test_the_ops_defaults_and_parameter_names_reach_the_golden():
    @compmode.operation(golden=golden.layer_norm)
    def norm(x, shape, eps=0.1):
        return torch.nn.functional.layer_norm(x, shape, eps=eps)

    assert checked(norm, x=torch.randn(4, 8), shape=(8,)).ok


def test_nested_arguments_and_outputs():
    @dataclass
    class Result:
        total: torch.Tensor
        parts: list

    def reference(batch):
        return Result(batch["a"] + batch["b"][0], [batch["a"].numpy(), len(batch)])

    op = compmode.operation(golden=reference)(
        lambda batch: Result(batch["a"] + batch["b"][0], [batch["a"] * 2, 2])
    )
    run = checked(op, {"a": torch.randn(4), "b": (torch.randn(4),)})
    assert run.culprits[0].stats.output == "output['parts'][0]"


def test_a_missing_output_is_a_structure_mismatch():
    op = compmode.operation(golden=lambda x: (x + 1, x + 2))(lambda x: x + 1)
    assert checked(op, torch.ones(2)).culprits[0].kind == "structure"


@pytest.mark.parametrize(
    "reference", [lambda x: x * 2, lambda x, result: x * 2, lambda x, result: result.copy_(x * 2)]
)
@pytest.mark.parametrize("written", [4, 3])
def test_output_argument(reference, written):
    @compmode.operation(golden=reference, mutates="result")
    def kernel(x, result):
        result[:written] = x[:written] * 2

    run = checked(kernel, torch.randn(4), torch.zeros(4))
    assert (run.checked, run.ok) == (1, written == 4)


def test_in_place_op_is_known_by_its_name():
    @compmode.operation(golden=torch.add)
    def add_(x, y):
        return x.add_(y)

    assert checked(add_, torch.randn(4), torch.randn(4)).ok


def test_undeclared_write_is_corruption():
    op = compmode.operation(golden=lambda x: x * 2)(lambda x: x.mul_(2).clone())
    culprit = checked(op, torch.randn(4)).culprits[0]
    assert culprit.kind == "corruption"
    assert "mutates=" in culprit.diagnosis


def test_preprocess_and_postprocess_bridge_a_layout():
    @compmode.operation(
        golden=golden.conv2d,
        preprocess=lambda args, kwargs: ((args[0].permute(0, 3, 1, 2), args[1]), {}),
        postprocess=lambda output, args, kwargs: output.permute(0, 2, 3, 1),
    )
    def conv_nhwc(x, weight):
        return torch.conv2d(x.permute(0, 3, 1, 2), weight).permute(0, 2, 3, 1)

    assert checked(conv_nhwc, torch.randn(1, 6, 6, 3), torch.randn(4, 3, 3, 3)).ok


def test_opaque_config_is_snapshot_before_the_call():
    class Config:
        factor = 3

    compmode.register_snapshot(Config, lambda config: {"factor": config.factor})

    @compmode.operation(golden=lambda x, config: x * config["factor"])
    def kernel(x, config):
        result, config.factor = x * config.factor, None
        return result

    assert checked(kernel, torch.randn(4), Config()).ok


@pytest.mark.parametrize("packing_is_right", [True, False])
def test_weights_that_the_first_call_repacks(packing_is_right):
    @compmode.operation(golden=lambda x, weight: (x @ weight, weight))
    def linear(x, weight):
        if weight.dim() == 1:
            return x @ weight.view(5, 3).T, weight
        return x @ weight, (weight.T if packing_is_right else weight).flatten().clone()

    with compmode.comparison_mode() as run:
        _, packed = linear(torch.randn(2, 3), torch.randn(3, 5))
        linear(torch.randn(2, 3), packed)
    assert (run.checked, run.ok) == (2, packing_is_right)


def test_weights_repacked_in_place():
    done = []

    @compmode.operation(golden=torch.matmul, repacks="weight")
    def linear(x, weight):
        if not done:
            done.append(weight.copy_(weight.T.clone()))
        return x @ weight.T

    weight = torch.randn(4, 4)
    assert checked(lambda: [linear(torch.randn(2, 4), weight) for _ in range(3)]).ok


def test_only_the_outermost_op_is_compared():
    outer = compmode.operation(golden=lambda x: x * 4)(lambda x: scale(scale(x)))
    x = torch.randn(4, device="sim")
    assert checked(outer, x).checked == 1


class Unknown:
    shape, dtype = (2,), "float32"


@pytest.mark.parametrize(
    ("reference", "argument", "reason"),
    [
        (None, torch.ones(2), "no golden"),
        (lambda x: 1 / 0, torch.ones(2), "ZeroDivisionError"),
        (lambda x: None, torch.ones(2), "returned None"),
        (lambda x: x, Unknown(), "register_adapter"),
        (lambda x: x + torch.randn(2), torch.ones(2), "random numbers"),
        (lambda x: x.numpy() + np.random.default_rng().random(2), torch.ones(2), "another result each time"),
    ],
)
def test_unchecked_call_goes_on_and_is_not_ok(reference, argument, reason):
    op = compmode.operation(golden=reference, name="lib.op")(lambda x: x)
    with compmode.comparison_mode("raise") as run:
        scale(torch.ones(2))
        assert op(argument) is argument
    assert not run.ok
    assert [(op, count) for op, _, count in run.unchecked] == [("lib.op", 1)]
    assert reason in run.unchecked[0].reason
    assert reason in run.summary()


def test_the_ops_own_exception_passes_through():
    error = KeyError("device")

    @compmode.operation(golden=torch.neg)
    def broken(x):
        raise error

    with pytest.raises(KeyError) as raised:
        checked(broken, torch.ones(2))
    assert raised.value is error


def test_check_returns_the_output_or_raises():
    x = torch.randn(3, 9)
    assert torch.equal(compmode.check(torch.softmax, golden.softmax, x, dim=-1), x.softmax(-1))
    with pytest.raises(AssertionError) as raised:
        compmode.check(lambda x: x.softmax(0), golden.softmax, x)
    assert pickle.loads(pickle.dumps(raised.value)).mismatch.stats == raised.value.mismatch.stats
    with pytest.raises(compmode.UncheckedError, match="golden raised"):
        compmode.check(torch.neg, lambda x: x.no_such_method(), x)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"mutates": "oot"}, "did you mean 'out'"),
        ({"goldn": torch.neg}, "did you mean 'golden'"),
        ({"golden": 3}, "must be a function"),
        ({"precision": "fp17"}, "unknown precision"),
    ],
)
def test_bad_decorator_options(options, named):
    with pytest.raises(compmode.ConfigError, match=named):
        compmode.operation(**options)(lambda x, out: None)


@pytest.mark.parametrize(
    ("kernel", "second", "ok"),
    [
        (lambda a, b: (a + b).half(), torch.float32, False),
        (lambda a, b: (a + b).half(), torch.float16, False),
        (lambda a, b: a + b, torch.float16, True),
    ],
)
def test_an_output_narrower_than_promotion_gives(kernel, second, ok):
    run = checked(compmode.operation(golden=torch.add)(kernel), torch.randn(8), torch.randn(8).to(second))
    assert run.ok is ok
    assert ok or "wrong dtype" in run.culprits[0].detail


def test_precision_as_a_function_of_the_call():
    @compmode.operation(
        golden=lambda a, b, fast: a @ b, precision=lambda a, b, fast: "bfloat16" if fast else None
    )
    def matmul(a, b, fast):
        return a.bfloat16().float() @ b.bfloat16().float()

    a, b = torch.randn(2, 32, 32)
    assert checked(matmul, a, b, True).ok
    assert not checked(matmul, a, b, False).ok


def test_a_golden_cannot_change_the_users_containers_or_generator():
    def step(x, cache, generator):
        cache.append(x)
        return x + torch.randn(2, generator=generator)

    cache, generator, plain = [], torch.Generator().manual_seed(0), torch.Generator().manual_seed(0)
    checked(compmode.operation(golden=step)(step), torch.ones(2), cache, generator)
    torch.randn(2, generator=plain)
    assert len(cache) == 1
    assert torch.equal(generator.get_state(), plain.get_state())


def test_an_extra_output_that_is_no_weight_is_not_taken_for_a_repacked_one():
    op = compmode.operation(golden=lambda x: (x * 2, x))(lambda x: (x * 2, torch.zeros(9)))
    assert checked(op, torch.ones(2)).culprits[0].kind == "structure"


def test_a_methods_golden_may_use_weights_on_the_device():
    class Linear(torch.nn.Linear):
        @compmode.operation(golden=lambda self, x: x @ self.weight.T + self.bias)
        def forward(self, x):
            return super().forward(x) * self.error

    layer, x = Linear(64, 8).to("sim"), torch.randn(4, 64, device="sim")
    for layer.error in (1, 1.01):
        run = checked(layer, x)
        assert (run.checked, run.ok) == (1, layer.error == 1)


@pytest.mark.parametrize(
    ("golden", "reason"),
    [
        (lambda self, x: self.norm(x), "would write the program's norm.num_batches_tracked"),
        (
            lambda self, x: F.batch_norm(x.float(), *list(self.buffers())[:2], training=True),
            "uses the program's norm.running_mean, which the op may have changed",
        ),
        (lambda self, x: self.cache.data[:2].copy_(x[0, :2]), "would write the program's cache"),
    ],
)
def test_a_golden_cannot_write_the_module_that_it_is_given(golden, reason):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.cache = torch.nn.BatchNorm1d(4), torch.zeros(4)

        @compmode.operation(golden=golden)
        def forward(self, x):
            return self.norm(x)

    plain, watched, x = Block(), Block(), torch.randn(8, 4)
    plain(x)
    with compmode.comparison_mode() as run:
        watched(x)
    assert all(map(torch.equal, plain.buffers(), watched.buffers()))
    assert not watched.cache.any()
    assert [reason in call.reason for call in run.unchecked] == [True]


def test_a_golden_may_write_what_it_makes_from_a_module():
    class Block(torch.nn.Linear):
        @compmode.operation(golden=lambda self, x: (x @ self.weight.T.to(x.dtype)).add_(self.bias))
        def forward(self, x):
            return super().forward(x)

    with compmode.comparison_mode() as run:
        Block(4, 4)(torch.randn(8, 4))
    assert run.ok
    assert run.checked == 1
