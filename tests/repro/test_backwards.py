import importlib
import subprocess
import sys

import pytest
import torch

import compmode
from compmode.cli import main
from tests.repro.test_reproducers import replay

KERNELS = """
import torch

import compmode

FAULT = {fault!r}


def product(x, w):
    return x * w


@compmode.operation(golden=product)
class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x * w

    @staticmethod
    def backward(ctx, dy):
        x, w = ctx.saved_tensors
        if FAULT == "gradient's strides":
            dy = dy.as_strided(dy.shape, (dy.shape[1], 1))
        if FAULT == "input's strides":
            x = x.as_strided(x.shape, (x.shape[1], 1))
        dw = dy * x * (1.01 if FAULT == "scale" else 1)
        return dy.mul_(w) if FAULT == "overwrites" else dy * w, dw


def shifted(xs, *, w, by):
    return {{"y": xs[0] * w + by, "by": by}}


@compmode.operation(golden=shifted)
def plain(xs, *, w, by):
    return {{"y": Product.apply(xs[0], w) + by, "by": by}}


CALLS = {{"Product": Product.apply, "plain": lambda x, w: plain([x], by=0.5, w=w)["y"]}}
"""


@pytest.fixture
def found(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def find(op, fault, device="cpu", **options):
        (tmp_path / "own_kernels.py").write_text(KERNELS.format(fault=fault))
        importlib.invalidate_caches()
        kernels = importlib.import_module("own_kernels")
        x = torch.randn(9, 20).to(device)[:, :10].requires_grad_()
        w, dy = torch.randn(10).to(device).requires_grad_(), torch.randn(10, 9).to(device).t()
        with compmode.comparison_mode(report=tmp_path / "report", **options) as run:
            kernels.CALLS[op](x, w).backward(dy)
        (culprit,) = run.culprits
        assert culprit.op == f"own_kernels.{op}.backward"
        assert culprit.reproducer, run.summary()
        return kernels, culprit.reproducer

    yield find
    sys.modules.pop("own_kernels", None)


FAULTS = ("scale", "gradient's strides", "input's strides")


@pytest.mark.parametrize("device", ["cpu", "sim"])
@pytest.mark.parametrize(
    ("op", "fault"), [("Product", "overwrites"), *((op, f) for op in ("Product", "plain") for f in FAULTS)]
)
def test_fails_until_the_backward_is_fixed(found, op, fault, device):
    kernels, path = found(op, fault, device)
    with open(path) as file:
        assert f".to('{device}" in file.read()
    with pytest.raises(AssertionError):
        replay(path)
    kernels.FAULT = ""
    replay(path)


@pytest.mark.parametrize("op", ["Product", "plain"])
def test_under_a_chosen_checker_it_asks_compmode(found, op):
    kernels, path = found(op, "scale", checker=compmode.checkers.AllClose(rtol=1e-4, atol=1e-5))
    with pytest.raises(compmode.MismatchError):
        replay(path)
    kernels.FAULT = ""
    replay(path)


def test_under_pytest_and_shrink(found, tmp_path, capsys):
    _, path = found("plain", "scale", "sim")
    command = [sys.executable, "-B", "-m", "pytest", "-q", "-p", "no:cacheprovider", path]
    failed = subprocess.run(command, capture_output=True, text=True)
    assert (failed.returncode, "beyond rounding" in failed.stdout) == (1, True), failed.stdout
    (tmp_path / "own_kernels.py").write_text(KERNELS.format(fault=""))
    assert subprocess.run(command, capture_output=True).returncode == 0
    capsys.readouterr()
    assert main(["shrink", path]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "backward, which cannot be shrunk" in line
