"""Float32 ops that the simulator gets wrong, with `diagnose=0`, local and global."""

import contextlib

import torch

import compmode
from benchmarks.speed.measures import added, passing, scratch_of
from compmode import sim

_MOST_GOLDENS, _MOST_OUTPUTS = 60, 4


def wrong_ops():
    torch.manual_seed(0)
    x = torch.randn(4000, 2500)
    yield _row("exp", "exp", torch.exp, x)
    yield _row("softmax", "_softmax", lambda x: x.softmax(1), x)
    yield _row("matmul", "mm", torch.mm, torch.randn(4000, 256), torch.randn(256, 2500))
    yield _row("wrapped SiLU", "mul", compmode.operation(golden=_silu)(_silu), x)


def _silu(x):
    return x * x.sigmoid()


@contextlib.contextmanager
def _failing(**options):
    with compmode.comparison_mode(diagnose=0, **options) as run:
        yield
    if run.culprit_count != 1:
        raise RuntimeError(run.summary())


def _row(name, faulty, op, *inputs):
    """Scratch is the peak beyond that of the same call when it passes, which has the copies and goldens."""
    on_device, wide = [x.to("sim") for x in inputs], [x.double() for x in inputs]
    size = op(*on_device).nbytes / 1e6
    with sim.fault("tail_tile", faulty):
        (goldens,), unit = added(lambda: op(*on_device), lambda: op(*wide), run=_failing, devices="sim")
        with _failing():
            peak = scratch_of(lambda: op(*on_device))
    with passing():
        scratch = (peak - scratch_of(lambda: op(*on_device))) / size
    measured = (
        f"adds {goldens:.0f} goldens of {unit:.2g} s; {scratch:.1f} times its output in scratch, "
        f"of a peak of {peak / size:.1f}"
    )
    is_met = goldens <= _MOST_GOLDENS and scratch <= _MOST_OUTPUTS
    return f"a failing {name}, {size:.0f} MB", measured, f"{_MOST_GOLDENS}; {_MOST_OUTPUTS} times", is_met
