import contextlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import compmode
from compmode import sim
from compmode.compat import schemas


def checked_calls(calls, **options):
    numbers = []
    with compmode.comparison_mode(**options) as run:
        for number, call in enumerate(calls, 1):
            before = run.checked
            call()
            numbers += [number] * (run.checked - before)
    return numbers, run


@pytest.mark.parametrize("options", [{}, {"include": "*sin*"}])
@pytest.mark.parametrize("wrapped", [False, True])
def test_powers_of_two_and_then_the_stride_are_checked(wrapped, options):
    x = torch.randn(4, device="sim")
    op = compmode.operation(golden=torch.sin)(torch.sin) if wrapped else torch.sin
    numbers, run = checked_calls([lambda: op(x)] * 70, sample=20, **options)
    assert numbers == [1, 2, 4, 8, 16, 20, 40, 60]
    assert run.ok
    assert [(entry.reason, entry.count) for entry in run.unchecked] == [("left out by sample", 62)]


@pytest.mark.parametrize("pattern", ["aten.sin", "*"])
def test_required_calls_are_all_checked(pattern):
    numbers, _ = checked_calls([torch.randn(4, device="sim").sin] * 7, sample=True, require=pattern)
    assert len(numbers) == 7


def test_each_shape_stride_and_dtype_is_counted_apart():
    x = torch.randn(4, 4, device="sim")
    others = [x[:2], x.t(), x.half()]
    numbers, _ = checked_calls([x.sin] * 5 + [other.sin for other in others] + [x.cos], sample=True)
    assert numbers == [1, 2, 4, 6, 7, 8, 9]


def test_calls_that_are_left_out_anyway_use_up_no_samples():
    model = torch.nn.Sequential(*(torch.nn.Tanh() for _ in range(3)))
    x = torch.randn(4, device="sim")
    with compmode.comparison_mode(sample=True, include="2") as run:
        model(x)
    assert run.checked == 1


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
def test_a_skipped_write_is_no_corruption(grad_mode):
    with grad_mode():
        x = torch.randn(4, device="sim")
        with compmode.comparison_mode(sample=True) as run:
            for size in range(1, 5):
                x.mul_(2), torch.add(x, 1, out=x), x.expand(size, 4).sin()
    assert run.ok


def test_a_fault_is_found_in_a_sampled_training_run():
    model, x = torch.nn.Linear(8, 8).to("sim"), torch.randn(4, 8, device="sim")
    with compmode.comparison_mode(sample=True) as run:
        for step in range(9):
            with sim.fault("scale", "mm", factor=2) if step >= 5 else contextlib.nullcontext():
                model(x).sum().backward()
    assert [(culprit.op, culprit.step) for culprit in run.culprits] == [("aten.mm.default", 7)]


def test_skipped_ops_give_the_plain_results():
    x = torch.randn(3, 3, dtype=torch.complex64)

    def work():
        return torch.linalg.pinv(x), torch.linalg.solve(x.mH, x.conj()), torch.vdot(x[0], x[1].conj())

    with compmode.comparison_mode(devices="cpu", steps=5):
        skipped = work()
    assert all(map(torch.equal, skipped, work()))


@pytest.mark.parametrize(
    ("given", "stride"), [("on", 101), (True, 101), ("1", 101), (1, 1), ("off", 0), (" 50 ", 50)]
)
def test_the_option_as_people_write_it(given, stride):
    assert compmode.config.sources.resolve({"sample": given}).options.sample == stride


@pytest.mark.parametrize("given", [0.1, -3, "often"])
def test_a_share_is_refused(given):
    with pytest.raises(compmode.ConfigError, match=r"sample.*whole number"):
        compmode.comparison_mode(sample=given)


def test_a_skipped_op_reaches_the_modes_beneath_as_itself():
    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **(kwargs or {}))

    def work():
        y = torch.addmm(x[0], x.t(), x.view(-1).view(3, 3), beta=2) @ x.permute(1, 0)
        y = torch.add(y * 2, y.transpose(0, 1), alpha=3).unsqueeze(0) + 1
        return (
            torch.bmm(y, y * y)[0, 0, 0].view([]),
            torch.mul(2, x),
            torch.add(2, x),
            count * 2.5,
            count + True,
        )

    x, count, seen = torch.randn(3, 3), torch.tensor(3, dtype=torch.int8), []
    with Recording():
        plain = work()
    expected, seen = seen, []
    with Recording(), compmode.comparison_mode(devices="cpu", steps=5):
        skipped = work()
    assert seen == expected
    assert set(schemas.BINDINGS) <= set(seen)
    assert all(a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(skipped, plain, strict=True))


@pytest.mark.parametrize(
    ("op", "usual", "rare"),
    [
        ("_softmax", lambda x: x.softmax(1), lambda x: x.softmax(0)),
        ("sum", lambda x: x.sum([1]), lambda x: x.sum([0])),
        ("sum", lambda x: x.sum(1), lambda x: x.sum(1, keepdim=True)),
        ("gelu", torch.nn.GELU(), torch.nn.GELU("tanh")),
        ("pow", lambda x: x**2.0, lambda x: x**3.0),
        ("_to_copy", torch.Tensor.half, torch.Tensor.bfloat16),
    ],
)
def test_calls_with_other_dimensions_or_flags_are_not_alike(op, usual, rare):
    x = torch.randn(8, 64).to("sim")
    with compmode.comparison_mode(sample=True) as run:
        for _ in range(20):
            usual(x)
        with sim.fault("scale", op):
            rare(x)
    assert run.culprit_count == 1


def test_numbers_that_change_with_each_step_leave_calls_alike():
    x = torch.randn(8, 64).to("sim")
    with compmode.comparison_mode(sample=True) as run:
        for step in range(200):
            x * 0.999**step, x + (1024 + step)
    assert run.checked < 25
