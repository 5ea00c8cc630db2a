"""Two training steps of a small model, in one process or in several. It knows nothing of compmode."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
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
    if layout == "data":
        model = nn.parallel.DistributedDataParallel(model)
        batches = batches.chunk(dist.get_world_size(), 1)[dist.get_rank()]
    elif layout != "single":
        for number, block in enumerate(model):
            reduces = layout == "tensor" or number != 1
            down = RowwiseParallel() if reduces else RowwiseParallel(output_layouts=Partial())
            parallelize_module(block.mlp, mesh, {"up": ColwiseParallel(), "down": down})
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    for batch in batches:
        optimizer.zero_grad()
        F.mse_loss(model(batch), torch.ones_like(batch)).backward()
        optimizer.step()
    if layout != "single":
        dist.destroy_process_group()


main(sys.argv[1])
