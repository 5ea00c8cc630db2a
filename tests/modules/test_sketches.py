import math

import pytest
import torch

from compmode import sim
from compmode.reports import sketches
from compmode.reports.sketches import Sketcher


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.bool, torch.complex64]
)
def test_the_checksum_sees_one_bit_and_not_the_layout_or_the_size_of_a_piece(dtype, monkeypatch):
    x = (torch.randn(301, 1001) * 9).to(dtype)
    facts = Sketcher().facts_of(x)
    assert Sketcher().facts_of(x.T.contiguous().T) == facts
    assert Sketcher().facts_of(torch.cat((x[:1, 0], x.flatten()))[1:]) == facts
    monkeypatch.setattr(sketches, "_CPU_PIECE", 1 << 13)
    assert Sketcher().facts_of(x)["checksum"] == facts["checksum"]
    x.view(torch.uint8)[200, 0] ^= 1
    assert Sketcher().facts_of(x)["checksum"] != facts["checksum"]


def test_two_roundings_that_cancel_in_a_sum_change_the_checksum():
    x = torch.randn(4096)
    y = x.clone()
    y.view(torch.int32)[[0, 1024]] += torch.tensor([1, -1], dtype=torch.int32)
    assert Sketcher().facts_of(x)["checksum"] != Sketcher().facts_of(y)["checksum"]


def test_sketches_are_about_as_far_apart_as_their_tensors_and_ignore_masks():
    x, noise = torch.randn(2, 300_000)
    x[:100] = torch.finfo(x.dtype).min
    a, b = (Sketcher().facts_of(each) for each in (x, x + noise * 1e-3))
    assert a["norm"] == pytest.approx(float(x[100:].norm()), rel=1e-4)
    assert math.dist(a["sketch"], b["sketch"]) / a["norm"] == pytest.approx(1e-3, rel=0.5)


def test_a_device_sketches_its_own_tensors_only_if_it_gets_a_known_one_right():
    x = torch.randn(5000)
    assert Sketcher().trusts(torch.device("sim", 0))
    assert Sketcher().facts_of(x.to("sim"))["checksum"] == Sketcher().facts_of(x)["checksum"]
    with sim.fault("scale", "sum"):
        assert not Sketcher().trusts(torch.device("sim", 0))
