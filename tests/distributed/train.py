"""A DDP job that knows nothing of compmode, with faults planted as its arguments say."""

import contextlib
import datetime
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.distributed import faults


def train(rank, planted, store=None):
    place = {"init_method": f"file://{store}", "rank": rank, "world_size": 2} if store else {}
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120), **place)
    rank = dist.get_rank()
    torch.manual_seed(rank)
    layers = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 4))
    model = DistributedDataParallel(layers)
    model.register_comm_hook(None, faults.averaging_hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    summing = faults.all_reduce() if "sum" in planted else contextlib.nullcontext()
    with faults.rough_gelu("gelu" in planted and rank == 1), summing:
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.randn(8, 16)).square().mean().backward()
            optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[1] == "spawn":
        torch.multiprocessing.spawn(train, (sys.argv[3:], sys.argv[2]), nprocs=2)
    else:
        train(None, sys.argv[1:])
