"""An error in any function of compmode that a training step reaches leaves the step as a plain run has it."""

import inspect
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import compmode
from compmode import sim
from compmode.capture.call import Once
from compmode.frontends import failsafe
from tests.stress.harness import frozen, process_state, reasons, seed, thread_state

PACKAGE = str(Path(compmode.__file__).parent)
DEVICE = str(Path(sim.__file__).parent)


class Injected(Exception):
    pass


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


@compmode.operation(golden=torch.square, name="square")
class CheckedSquare(Square):
    pass


@torch.library.custom_op("failsafe::count", mutates_args=("calls",))
def count(calls: torch.Tensor) -> None:
    calls.add_(1)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout, self.calls = nn.Linear(4, 4), nn.Dropout(0.5), 0

    @compmode.operation(golden=lambda self, x: x.square() + self.calls, name="shifted")
    def shifted(self, x):
        self.calls += 1
        return Square.apply(x) + (self.calls - 1)

    def forward(self, x):
        return CheckedSquare.apply(self.shifted(self.dropout(self.linear(x)).t())).mean()


def training_step(device):
    """Gives a function that takes the step. Any op that ran twice, or not at all, would change its result."""
    seed()
    model, x, calls = Model().to(device), torch.randn(3, 4).to(device), torch.zeros(1).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        count(calls)
        loss = model(torch.empty_like(x).copy_(x))
        loss.backward()
        optimizer.step()
        return loss.item(), x.data_ptr() > 0, calls, model.calls, list(model.parameters())

    return step


def is_inside_the_guard(frame):
    """An error can only be caught in a function that was called by another of ours, once the guard is on."""
    path, caller = frame.f_code.co_filename, frame.f_back
    if (
        not path.startswith(PACKAGE)
        or path.startswith(DEVICE)
        or frame.f_code.co_flags & inspect.CO_GENERATOR
    ):
        return False
    if frame.f_code is failsafe.guarded.__code__:
        return False
    while caller is not None and caller.f_code is not Once.__call__.__code__:
        if caller.f_code.co_name in ("guarded", "__torch_dispatch__"):
            return caller.f_code.co_filename.startswith(PACKAGE)
        caller = caller.f_back
    return False


def run_with(profile, device):
    step = training_step(device)
    with compmode.comparison_mode(devices=device, diagnose=0) as run:
        inside = thread_state()
        sys.setprofile(profile)
        try:
            result = step()
        finally:
            sys.setprofile(None)
        assert thread_state() == inside
    return frozen(result), run


def reached(device):
    """The functions that the step calls inside the guard, and the names of those that it calls outside."""
    inside, outside = {}, set()

    def profile(frame, event, _):
        code = frame.f_code
        if event == "call" and is_inside_the_guard(frame):
            inside[code] = None
        elif (
            event == "call"
            and code.co_filename.startswith(PACKAGE)
            and not code.co_filename.startswith(DEVICE)
        ):
            outside.update([] if code.co_flags & inspect.CO_GENERATOR else [code.co_name])

    run_with(profile, device)
    return list(inside), outside


def failing_in(code, hits):
    def profile(frame, event, _):
        if frame.f_code is code and event == "call" and is_inside_the_guard(frame):
            hits.append(code)
            raise Injected

    return profile


def test_an_error_in_each_function_in_turn():
    """On the CPU, since PyTorch aborts if a profiler is set while the simulator's backward raises."""
    device, before = "cpu", process_state()
    plain = frozen(training_step(device)())
    for _ in range(2):  # so that caches are as they will stay
        result, healthy = run_with(None, device)
    assert result == plain
    assert not healthy.mismatches
    functions, outside = reached(device)
    # What PyTorch calls itself, and which does nothing but enter the guard.
    assert outside <= {
        *("guarded", "__torch_dispatch__", "call", "hand_out", "checked_forward", "checked_backward"),
        *(
            "_before_step",
            "_after_step",
            "_is_watched",
            "_through",
            "<lambda>",
            "callback_from_stance",
            "run_kernel",
        ),
    }
    hits = []
    for code in functions:
        result, run = run_with(failing_in(code, hits), device)
        where = f"{code.co_filename}:{code.co_firstlineno} {code.co_name}"
        assert result == plain, where
        assert not run.mismatches, (where, run.summary())
        lost = sum(gap.count for gap in run.unchecked) - sum(gap.count for gap in healthy.unchecked)
        assert run.checked == healthy.checked or lost > 0, (where, run.summary())
    assert len(hits) > 0.95 * len(functions) > 200
    assert process_state() == before


@pytest.mark.parametrize("op", ["addmm", "mm", "add_"])
def test_a_wrong_call_that_lost_its_check_is_never_a_pass(op):
    """The error strikes in each function that the check of the faulty call goes through."""
    a, b = (torch.randn(4, 4).to("sim") for _ in range(2))
    work = {"addmm": lambda: a.addmm(a, b), "mm": lambda: a @ b, "add_": lambda: a.add_(b)}[op]

    def faulty_run(profile):
        with compmode.comparison_mode(diagnose=0) as run:
            b.sin()
            with sim.fault("scale", op, factor=-1):
                sys.setprofile(profile)
                try:
                    work()
                finally:
                    sys.setprofile(None)
        return run

    functions = {}
    faulty_run(None)
    faulty_run(lambda frame, event, _: is_inside_the_guard(frame) and functions.setdefault(frame.f_code))
    assert len(functions) > 100
    for code in functions:
        run = faulty_run(failing_in(code, []))
        assert run.culprits or f"aten.{op}" in reasons(run), (code, run.summary())
