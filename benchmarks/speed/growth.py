"""How time and memory grow with the work."""

import tempfile

import torch
from loguru import logger

import compmode
from benchmarks.speed.measures import megabytes, passing, seconds, side_by_side
from compmode import sim

_OPS = 100_000
_WARM_UP = 20_000
_FLAT_MB = 5
_BYTES_PER_ELEMENT = 64  # the most that the chain holds at once


def scaling():
    def chain(ops, size):
        torch.manual_seed(0)  # an op's cost depends on whether its values happen to be correctly rounded
        x, y = torch.randn(size), torch.randn(size)

        def work():
            total = x
            for _ in range(ops // 2):
                total = (total + y).tanh()

        # A virtual machine pays twice for a page's first use, which only the larger case would meet.
        torch.ones(size * _BYTES_PER_ELEMENT, dtype=torch.uint8)
        with passing(devices="cpu"):
            return seconds(work)

    chain(2, 8)
    for case, small, large in (
        ("ten times the ops (1,000 to 10,000)", (1000, 1024), (10_000, 1024)),
        ("ten times the tensor (40 to 400 MB)", (2, 10**7), (2, 10**8)),
    ):
        # The small case is run ten times, so that both are exposed to the host's noise for as long.
        found = side_by_side(
            3,
            small=lambda given=small: sum(chain(*given) for _ in range(10)) / 10,
            large=lambda given=large: chain(*given),
        )
        ratio = found["large"] / found["small"]
        yield case, f"{ratio:.1f}x the time", "11x", ratio <= 11


def long_healthy_run():
    yield _long_run("healthy", culprits=0)


def long_failing_run():
    with sim.fault("offset", "neg"):
        yield _long_run("all failing", culprits=_OPS)


def _long_run(name, culprits):
    x = torch.randn(256, device="sim")
    lines = []
    logger.remove()
    logger.add(lambda message: lines.extend(message.splitlines()))
    with tempfile.TemporaryDirectory() as folder, compmode.comparison_mode(report=folder) as run:
        for number in range(_OPS):
            if number == _WARM_UP:
                warm = megabytes()
            x = -x
        grown = megabytes() - warm
    if (run.checked, run.culprit_count) != (_OPS, culprits):
        raise RuntimeError(run.summary())
    measured = f"{grown:+.1f} MB after the first {_WARM_UP:,}; {len(lines)} lines of log"
    return (
        f"{_OPS:,} ops, {name}, with a report",
        measured,
        "flat; bounded",
        grown <= _FLAT_MB and len(lines) < 100,
    )
