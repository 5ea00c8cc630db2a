"""`compmode demo`: a small model on the simulator, healthy and then with one faulty kernel call."""

from __future__ import annotations

import contextlib
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import compmode
from compmode import shipped_goldens, sim
from compmode.records import shown_path

WIDTH, HIDDEN, HEADS = 64, 200, 4


@compmode.operation(golden=shipped_goldens.load().swiglu, name="demo.swiglu")
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Stands for a kernel of your own: it is checked as one op, against the golden that it names."""
    return gate * torch.sigmoid(gate) * up


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out_proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.gate_proj, self.up_proj = nn.Linear(WIDTH, HIDDEN), nn.Linear(WIDTH, HIDDEN)
        self.down_proj = nn.Linear(HIDDEN, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out_proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        h = self.mlp_norm(x)
        up = self.up_proj(h)
        output: Tensor = x + self.down_proj(swiglu(self.gate_proj(h), up))
        return output


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, 2, 1), nn.GELU(), nn.Conv2d(32, WIDTH, 3, 2, 1))
        self.layers = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, images: Tensor) -> Tensor:
        patches = self.stem(images).flatten(2).transpose(1, 2)
        logits: Tensor = self.head(self.layers(patches).mean(1))
        return logits


# The reproducer needs the faulty kernel, and pytest and `compmode shrink` both load this file.
_PLANTS_THE_FAULT = """\
\"\"\"Stands for the broken kernel. Delete this file, and the reproducer passes.\"\"\"

from compmode import sim

fault = sim.fault("tail_tile", "addmm")
fault.__enter__()
"""


def run(report: Path) -> bool:
    """Returns whether the healthy run passed and the faulty call was the only culprit."""
    torch.manual_seed(0)
    model = Model().to("sim", torch.bfloat16).requires_grad_(False)
    images = torch.randn(2, 3, 32, 32).to("sim", torch.bfloat16)

    print("1. A conv stem and two transformer blocks in bfloat16, on a simulated accelerator.\n")
    with compmode.comparison_mode("log", devices="sim", report=False) as healthy:
        model(images)

    print("\n2. Again, while one matmul call leaves its last, partial tile unwritten.\n")
    fault = sim.fault("tail_tile", "addmm", calls=7)
    with compmode.comparison_mode("log", devices="sim", report=report) as faulty, fault:
        model(images)

    for culprit in faulty.culprits:
        print(f"\nThe op that did it: {culprit.op} in {culprit.module}")
        if culprit.reproducer:
            with (
                contextlib.suppress(FileExistsError),
                open(report / "repro" / "conftest.py", "x") as conftest,
            ):
                conftest.write(_PLANTS_THE_FAULT)
            print(f"The report:      compmode show {shown_path(report)}")
            print(f"The reproducer:  pytest {shown_path(culprit.reproducer)}")
            print(f"Make it small:   compmode shrink {shown_path(culprit.reproducer)}")
    return healthy.ok and len(faulty.culprits) == 1
