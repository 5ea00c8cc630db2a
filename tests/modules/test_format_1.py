"""Recordings of release 50445ae against new ones. `python test_format_1.py` there wrote the two files."""

import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import compmode

BUDGETS = {"values": "1MB", "sketches": 1}


def record(folder, budget, factor=1.0):
    """Two steps with accumulation and clipping, after which `.grad` is not what any backward gave."""
    model = nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 2))
    for weight in model.parameters():
        weight.data = torch.arange(weight.numel()).sin().view_as(weight)
    model[1].register_forward_hook(lambda _, __, y: y * factor)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with compmode.comparison_mode(record=True, devices=(), report=folder, report_budget=budget):
        for batch in torch.arange(96).cos().view(2, 2, 4, 6):
            for part in batch:
                model(part).square().sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    return Path(folder, "values/run-1/000000.safetensors")


def stored(kind):
    return Path(__file__).with_name(f"format_1_{kind}.safetensors")


@pytest.mark.parametrize("new", BUDGETS)
@pytest.mark.parametrize("old", BUDGETS)
def test_values_and_sketches_compare_with_either(old, new):
    from tests.modules.runs import diff

    shutil.copy(stored(old), record("a", 1))
    record("b", BUDGETS[new])
    record("c", BUDGETS[new], factor=1.01)
    status, said = diff()
    assert (status, "72 tensors compared in 16 module calls" in said) == (0, True), said
    status, said = diff("a", "c")
    assert (status, "first beyond rounding in 1 (step 0)" in said) == (1, True), said


if __name__ == "__main__":
    for kind, budget in BUDGETS.items():
        shutil.copy(record(kind, budget), stored(kind))
