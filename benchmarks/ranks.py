"""What each rank of a two-rank DDP job pays for a step, in CPU time, as a multiple of a step with no mode."""

import contextlib
import os
import tempfile
import time

import torch
import torch.distributed as dist
from loguru import logger
from torch.nn.parallel import DistributedDataParallel

import compmode

WIDTH, BATCH, STEPS = 512, 64, 5
SETTINGS = {
    "no mode": None,
    "every op": {},
    "ranks=0": {"ranks": 0},
    'include="*c10d*"': {"include": "*c10d*"},
}


def seconds(model, options):
    x = torch.randn(BATCH, WIDTH)
    mode = contextlib.nullcontext() if options is None else compmode.comparison_mode(devices="cpu", **options)
    with mode as run:
        model(x).square().mean().backward()
        started = time.process_time()
        for _ in range(STEPS):
            model.zero_grad()
            model(x).square().mean().backward()
        spent = time.process_time() - started
    assert run is None or run.ok or "left out by the ranks" in run.summary(), run.summary()
    return spent / STEPS


def measure(rank, store):
    logger.remove()
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    layers = [layer for _ in range(4) for layer in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.ReLU())]
    model = DistributedDataParallel(torch.nn.Sequential(*layers))
    both = [None, None]
    dist.all_gather_object(both, {name: seconds(model, options) for name, options in SETTINGS.items()})
    if rank == 0:
        print(f"a step with no mode: {both[0]['no mode'] * 1000:.0f} ms\n")
        print("| options | rank 0 | rank 1 |\n|---|---|---|")
        for name in list(SETTINGS)[1:]:
            print(f"| {name} | " + " | ".join(f"{own[name] / own['no mode']:.1f}x" for own in both) + " |")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(measure, (f"{folder}/store",), nprocs=2)
