"""A PyTorch or Python that has changed gives a clear error or a slower way."""

import random
import threading

import numpy as np
import pytest
import torch

import compmode
from compmode.compat import generators, storage
from tests.contracts import private_names

RUN = """
import torch
{change}
import compmode
try:
    with compmode.comparison_mode(devices="cpu"):
        print("it ran")
except compmode.CompmodeError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ("del torch._C._RestorePythonTLSSnapshot", "it has no torch._C._RestorePythonTLSSnapshot"),
        (
            "torch._C._push_on_torch_dispatch_stack = id",
            "the self-test modes_see_ops_except_on_the_host fails",
        ),
    ],
)
def test_what_has_no_slower_way_is_refused_before_any_op(python, change, said):
    printed = python(RUN.format(change=f"import torch._dynamo\n{change}")).stdout
    assert printed.startswith(f"compmode does not support torch {torch.__version__}")
    assert said in printed


def test_every_self_test_passes_here():
    assert generators._bytes_show_draws()
    assert storage._lazy_clones_part_on_a_write()
    assert storage._counts_tensors()


def test_the_slower_ways_give_the_same_verdicts(monkeypatch):
    monkeypatch.setattr(generators, "_bytes_show_draws", lambda: False)
    for each in (generators.NUMPY, generators.PYTHON):
        monkeypatch.setattr(each, "_watched", None)
        monkeypatch.setattr(each, "_windows", [])
    monkeypatch.setattr(storage, "_lazy_clone", None)
    monkeypatch.setattr(storage, "_use_count", None)
    for name in ("_lazy_clones_part_on_a_write", "_counts_tensors"):
        monkeypatch.setattr(storage, name, lambda: False)
    goldens = torch.exp, torch.sin, lambda x: x.exp() + np.random.rand(), lambda x: x.exp() + random.random()
    x, before = torch.randn(64), (random.getstate(), np.random.get_state()[2])
    with compmode.comparison_mode() as run:
        for place, golden in enumerate(goldens):
            compmode.operation(golden=golden, name=f"op{place}")(torch.exp)(x)
    assert (run.checked, [m.op for m in run.culprits]) == (2, ["op1"])
    assert [u.reason for u in run.unchecked] == ["its golden draws random numbers"] * 2
    assert (random.getstate(), np.random.get_state()[2]) == before


def test_no_patch_outlives_the_runs():
    owners = torch.Tensor, torch.cuda.CUDAGraph, torch.cuda.graph, torch.utils.dlpack, threading.Thread

    def patchable():
        return [dict(vars(owner)) for owner in owners], torch._dynamo.eval_frame._callback_from_stance

    with compmode.comparison_mode():  # imports all that a run needs
        during = patchable()
    before = patchable()
    with compmode.comparison_mode():
        pass
    assert during != before == patchable()


def test_the_linter_sees_private_names():
    source = "import ctypes\nfrom torch._C import x\ntorch._C.y\nop._schema\nself._op\ntorch.ops.aten._x"
    assert {line for line, _ in private_names(source)} == {1, 2, 3, 4}
