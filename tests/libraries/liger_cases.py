"""Run by test_triton.py, in Triton's interpreter."""

import runpy

import pytest
import torch
import triton.language as tl
from liger_kernel.ops import geglu
from liger_kernel.ops import rms_norm as liger
from liger_kernel.transformers import functional

import compmode


@pytest.fixture(autouse=True)
def _interpretable(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(liger, "rsqrt", lambda x: tl.rsqrt(x))  # the interpreter has no libdevice
    for name in ("forward", "backward"):  # `operation` changes a Function in place
        monkeypatch.setattr(liger.LigerRMSNormFunction, name, vars(liger.LigerRMSNormFunction)[name])


def rms_norm(x, w, eps, *_):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * w


def train(op, dtype=torch.float32, **options):
    x, w = (torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((2, 6, 48), (48,)))
    with compmode.comparison_mode(**options) as run:
        op(x, w, 1e-6).backward(torch.randn(2, 6, 48, dtype=dtype))
    return run


def as_function(**options):
    return compmode.operation(liger.LigerRMSNormFunction, golden=rms_norm, **options).apply


def as_plain_function():
    return compmode.operation(functional.liger_rms_norm, golden=rms_norm)


def test_rms_norm_overwrites_dy():
    (culprit,) = train(as_function()).culprits
    assert (culprit.kind, culprit.stats.output) == ("corruption", "argument 'dY'")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("wrap", [lambda: as_function(consumes="dY"), as_plain_function])
def test_healthy(wrap, dtype):
    run = train(wrap(), dtype)
    assert (run.ok, run.checked) == (True, 2), run.summary()


@pytest.mark.parametrize("wrap", [lambda: as_function(mutates="dY"), as_plain_function])
def test_a_faulty_backward_and_its_reproducer(wrap, tmp_path):
    healthy = liger.rms_norm_backward
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            liger,
            "rms_norm_backward",
            lambda dy, x, w, rstd, *rest, **named: healthy(dy, x, w, rstd * 1.001, *rest, **named),
        )
        (culprit,) = train(wrap(), report=tmp_path).culprits
        assert culprit.op.endswith(".backward")
        test = runpy.run_path(culprit.reproducer)["test_op"]
        with pytest.raises(AssertionError, match="beyond rounding"):
            test()
    test()


def test_geglu_writes_its_gradients_over_its_saved_inputs(monkeypatch):
    monkeypatch.setattr(geglu, "tanh", lambda x: 2 * tl.sigmoid(2 * x) - 1)
    gelu = torch.nn.GELU("tanh")
    op = compmode.operation(functional.liger_geglu, golden=lambda a, b: gelu(a) * b)
    x = torch.randn(2, 6, 48, requires_grad=True)
    with compmode.comparison_mode(devices="cpu", require="*geglu.backward") as run:
        op(x * 2, x.cos()).square().sum().backward()
    assert run.ok, run.summary()
    assert "changed between" not in run.summary()
