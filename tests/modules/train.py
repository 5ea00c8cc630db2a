"""Two training steps of a small model, in one process or in several. It knows nothing of compmode."""

import contextlib
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32, bias=False)

    def forward(self, x):
        return self.down(self.act(self.up(x)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(32), MLP()

    def forward(self, x):
        return x + self.mlp(self.norm(x))


def main(layout):
    torch.manual_seed(0)
    model = nn.Sequential(*(Block() for _ in range(3)))
    batches = torch.randn(2, 8, 5, 32)
    if layout != "single":
        mesh = init_device_mesh("cpu", (int(os.environ["WORLD_SIZE"]),))
    if is_data_parallel := layout in ("data", "unsynchronized", "sharded"):
        model = (
            fully_shard(model, mesh=mesh)
            if layout == "sharded"
            else nn.parallel.DistributedDataParallel(model)
        )
        batches = batches[:, dist.get_rank() :: dist.get_world_size()]
    elif layout != "single":
        for number, block in enumerate(model):
            reduces = layout == "tensor" or number != 1
            down = RowwiseParallel() if reduces else RowwiseParallel(output_layouts=Partial())
            parallelize_module(block.mlp, mesh, {"up": ColwiseParallel(), "down": down})
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    for batch in batches:
        optimizer.zero_grad()
        parts = batch.chunk(1 + is_data_parallel)
        for part in parts:
            is_local = layout == "unsynchronized" or (layout == "data" and part is not parts[-1])
            with model.no_sync() if is_local else contextlib.nullcontext():
                (F.mse_loss(model(part), torch.ones_like(part)) / len(parts)).backward()
        optimizer.step()
    if layout != "single":
        dist.destroy_process_group()


main(sys.argv[1])
