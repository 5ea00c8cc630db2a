"""Whether the rows get the same grades with their goldens on the simulator as on the CPU."""

import functools
import os
from collections import Counter
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

from compmode.session import golden_device
from compmode.sim import memory

from .. import zoo
from ..zoo.rules import graded_as_wrapped_op
from .row import HEALTHY, WRONG, Row


def of_the_zoo_on_sim(seeds):
    for trial in (trial for seed in seeds for trial in zoo.trials(seed)):
        expected = WRONG if trial.kernel.faulty else HEALTHY
        yield Row(f"{trial}, on sim", expected, functools.partial(graded_as_wrapped_op, trial, _on_sim))


def _on_sim(kernel, args):
    """The simulator's tensors lie in the host's memory, so the kernel meets the same strides and offsets."""
    storages = {}

    def to_device(x):
        host = x.untyped_storage()
        return memory.device_alias(x, storages.setdefault(host.data_ptr(), memory.adopt(host, x.dtype)))

    @functools.wraps(kernel)
    def run(*given):
        return tree_map_only(
            torch.Tensor, to_device, kernel(*tree_map_only(torch.Tensor, memory.host_alias, given))
        )

    return run, tree_map_only(torch.Tensor, to_device, args)


def compare(source, rows) -> int:
    """Lists the rows that differ. No call is checked again on the CPU, or each row's only call would be."""
    counts = Counter()

    def audits(number):
        counts["calls that sim passed"] += 1
        return False

    for row in rows:
        on_cpu = row.judge()
        with (
            mock.patch.dict(os.environ, COMPMODE_GOLDEN_DEVICE="sim"),
            mock.patch.object(golden_device, "is_audited", audits),
        ):
            on_sim = row.judge()
        counts["rows"] += 1
        counts["differ"] += on_sim is not on_cpu
        if on_sim is not on_cpu:
            print(f"- {row.name}: {on_cpu.value}, but with its golden on sim {on_sim.value}", flush=True)
    print(f"{source}: {dict(counts)}", flush=True)
    return counts["differ"]
