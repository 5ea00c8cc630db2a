"""An interrupt at each place where Python can deliver one: as a function starts, and as a C call returns."""

import contextlib
import gc
import inspect
import itertools
import signal
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import compmode
from compmode.frontends import lifetime
from tests.stress.harness import REPEATS, process_state, reasons, thread_state

PACKAGE = str(Path(compmode.__file__).parent)

wrong = compmode.operation(golden=torch.neg, name="wrong")(torch.clone)
scaled = compmode.operation(golden=lambda x: x * 3, name="scaled")(lambda x: x * 3)
summed = compmode.operation(golden=lambda x: x.cumsum(0), name="summed")(lambda x: x.cumsum(0) * (1 + 2e-7))


@compmode.operation(golden=lambda x: x.mul_(-1.001), name="turn_")
def turn_(x):
    x.mul_(-1.001)


class Watching(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def interrupted(action, error, place, files):
    """Raises at that place among those in these files. Returns whether there was one, and what came out."""
    places, reached = itertools.count(), []

    def profile(frame, event, _):
        path = frame.f_code.co_filename
        if event in ("call", "c_return") and path.startswith(PACKAGE) and path.endswith(files):
            is_dropped = frame.f_code.co_flags & inspect.CO_GENERATOR  # by Python, as it closes one
            if not is_dropped and next(places) == place:
                reached.append(True)
                raise error

    sys.setprofile(profile)
    try:
        action()
    except error as raised:
        return True, raised
    finally:
        sys.setprofile(None)
    return bool(reached), None


STATE = ("state.py", "aten_mode.py", "dispatch.py", "wrappers.py")
SHADOWS = (
    "session.py",
    "bookkeeping.py",
    "checking.py",
    "capturing.py",
    "shadows.py",
    "mirror.py",
    "screening.py",
)
CASES = {
    "short way": ("cpu", scaled),
    "short way on a device": ("sim", lambda x: x * 3),
    "composite": ("sim", torch.inference_mode()(lambda x: x.square())),
    "in place": ("cpu", turn_),
    "in place on a device": ("sim", lambda x: x[1:].mul_(-1.001)),
}


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize("case", CASES)
def test_the_run_goes_on_truthfully(case, error):
    device, op = CASES[case]
    before = process_state()
    with torch.autocast("cpu"), compmode.comparison_mode() as run:
        x = torch.randn(6, device=device) * 3
        for _ in range(REPEATS):
            op(x)
        inside = thread_state()
        for place in itertools.count():
            was_reached, raised = interrupted(lambda: op(x), error, place, STATE + SHADOWS)
            if not was_reached:
                break
            assert raised is not None or error is MemoryError, place
            assert thread_state() == inside, place
            del raised  # a guard that its traceback kept would act now
            assert thread_state() == inside, place
            checked = run.checked
            op(x)
            assert (run.checked, run.mismatches) == (checked + 1, []), (place, reasons(run))
        wrong(x)
    assert place > 30
    assert [m.op for m in run.mismatches] == ["wrong"]
    assert error.__name__ in reasons(run)
    gc.collect(0)
    assert process_state() == before


def test_other_modes_survive_an_interrupt_in_the_trial():
    x = torch.randn(6)
    with Watching(), torch.inference_mode(), compmode.comparison_mode() as run:
        summed(x)
        inside = thread_state()
        for place in itertools.count():
            was_reached, raised = interrupted(lambda: summed(x), KeyboardInterrupt, place, ("dispatch.py",))
            if not was_reached:
                break
            assert thread_state() == inside, place
            del raised
            assert thread_state() == inside, place
    assert place > 10
    assert not run.mismatches


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="it needs a timer")
@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_real_signals(device):
    """They also land where a profiler cannot: after a C++ guard is made, for one."""
    layer, cache = nn.Linear(8, 8).to(device), torch.zeros(4, 8, device=device)

    def work():
        cache[1:3] = scaled(layer(cache).softmax(-1))[:2]

    handler, before = signal.signal(signal.SIGALRM, signal.default_int_handler), process_state()
    try:
        with torch.no_grad(), compmode.comparison_mode(devices=device) as run:
            work(), work()
            inside = thread_state()
            for delay in range(1, 6000, 20):
                with contextlib.suppress(KeyboardInterrupt):
                    signal.setitimer(signal.ITIMER_REAL, delay * 1e-6)
                    for _ in range(200):
                        work()
                assert thread_state() == inside
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
    assert (run.mismatches, process_state()) == ([], before)
    assert "KeyboardInterrupt" in reasons(run)


def test_a_mode_that_a_golden_leaves_on_is_taken_off():
    def golden(x):
        Watching().__enter__()
        raise KeyboardInterrupt

    before = process_state()
    with pytest.raises(KeyboardInterrupt), compmode.comparison_mode() as run:
        scaled(torch.ones(2))
        compmode.operation(golden=golden)(torch.neg)(torch.ones(2))
    assert process_state() == before
    assert not run.ok


@pytest.mark.parametrize("where", ["op", "forward"])
def test_modules_and_steps_are_right_after_an_interrupt(where):
    def stop(x):
        raise KeyboardInterrupt

    class Layer(nn.Module):
        def forward(self, x, op):
            return op(x)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = Layer()

        def forward(self, x, op):
            return self.layer(x, op)

    model, x = Model(), torch.ones(2)
    with compmode.comparison_mode() as run:
        with pytest.raises(KeyboardInterrupt):
            model(x, compmode.operation(golden=stop)(torch.neg) if where == "op" else stop)
        model(x, wrong)
        wrong(x)
    assert [(m.step, m.module) for m in run.culprits] == [(1, "layer"), (1, "")]


def test_an_interrupt_as_the_run_starts_leaves_nothing(monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    before = process_state()
    monkeypatch.setattr(lifetime, "install_backends", stop)  # it may import a large library's backend
    with pytest.raises(KeyboardInterrupt), compmode.comparison_mode():
        pass
    assert process_state() == before
