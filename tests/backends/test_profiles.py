"""Each device's products, emulated on the CPU: its own arithmetic passes, and any other fails."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import compmode
from compmode.backends import profiles

aten = torch.ops.aten
# The places of each product's factors.
FACTORS = {
    aten.mm.default: (0, 1),
    aten.bmm.default: (0, 1),
    aten.addmm.default: (1, 2),
    aten.convolution.default: (0, 1),
    aten.convolution_backward.default: (0, 1, 2),
}
ROCBLAS, MIOPEN = "ROCBLAS_INTERNAL_FP16_ALT_IMPL", "MIOPEN_DEBUG_CONVOLUTION_ATTRIB_FP16_ALT_IMPL"


def truncated(bits):
    return lambda x: (x.float().contiguous().view(torch.int32) & -(1 << 24 - bits)).view(torch.float32)


def rounded(dtype):
    return lambda x: x.to(dtype).float()


class Unit(NamedTuple):
    """A matrix unit that converts the factors of each product, and adds in float32."""

    convert: Callable
    gain: float = 1.0


EXACT = Unit(torch.Tensor.float)


class Products(TorchDispatchMode):
    unit = EXACT

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op not in FACTORS:
            return op(*args, **(kwargs or {}))
        wide = tree_map_only(torch.Tensor, torch.Tensor.float, args)
        wide = [self.unit.convert(x) if place in FACTORS[op] else x for place, x in enumerate(wide)]
        return tree_map_only(torch.Tensor, lambda x: (x * self.unit.gain).to(args[0].dtype), op(*wide))


WORK = {
    "linear": (F.linear, (48, 256), (64, 256), (64,)),
    "bmm": (torch.bmm, (2, 32, 64), (2, 64, 32)),
    "convolution": (F.conv2d, (2, 8, 12, 12), (16, 8, 3, 3)),
}
each_product = pytest.mark.parametrize("name", WORK)


def culprits(name, profile, forward=None, backward=None, dtype=torch.float32, make=torch.randn, wrap=False):
    """Of a training step in which each pass may run under an emulation."""
    function, *shapes = WORK[name]
    inputs = [make(shape).to(dtype).requires_grad_() for shape in shapes]
    kernel = compmode.operation(golden=function)(lambda *args: function(*args)) if wrap else function
    with Products() as device, compmode.comparison_mode(devices="cpu", profile=profile, diagnose=0) as run:
        device.unit = forward or EXACT
        output = kernel(*inputs)
        device.unit = backward or EXACT
        output.backward(make(output.shape).to(dtype))
    assert run.culprits or run.ok, run.summary()
    return {"backward" if culprit.forward_stack else "forward" for culprit in run.culprits}


@each_product
@pytest.mark.parametrize("wrap", [False, True])
def test_a_tpu_multiplies_float32_in_bfloat16(name, wrap):
    unit = Unit(rounded(torch.bfloat16))
    assert not culprits(name, "tpu", unit, unit, wrap=wrap)
    assert "forward" in culprits(name, "xla", unit, wrap=wrap)
    assert culprits(name, "tpu", Unit(unit.convert, gain=1.03), wrap=wrap) == {"forward"}


def test_on_a_tpu_other_ops_stay_strict():
    x = torch.randn(64)
    with compmode.comparison_mode(profile="tpu"), pytest.raises(compmode.MismatchError):
        compmode.check(lambda x: x.bfloat16().float().exp(), torch.exp, x)


@pytest.mark.parametrize(("runtime", "profile"), [("TPU", "tpu"), ("CPU", "xla"), ("NEURON", "xla")])
def test_the_xla_device_has_the_profile_of_its_runtime(monkeypatch, runtime, profile):
    monkeypatch.setenv("PJRT_DEVICE", runtime)
    assert profiles.hardware_of("xla") == profile
    assert profiles.hardware_of("cpu") == "cpu"


@contextlib.contextmanager
def matmul_precision(name):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(name)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


@each_product
def test_an_xpu_reads_its_own_switch(name, monkeypatch):
    tf32, bfloat16 = Unit(truncated(11)), Unit(rounded(torch.bfloat16))
    with matmul_precision("medium"):
        assert culprits(name, "xpu", tf32) == culprits(name, "xpu", bfloat16) == {"forward"}
    # Only a build of PyTorch for XPU can store this switch.
    monkeypatch.setattr(type(torch.backends.mkldnn), "allow_tf32", True)
    assert not culprits(name, "xpu", tf32, tf32)
    assert culprits(name, "xpu", bfloat16) == {"forward"}


@each_product
@pytest.mark.parametrize("make", [torch.randn, torch.rand])
@pytest.mark.parametrize("convert", [rounded(torch.bfloat16), truncated(8)], ids=["rounded", "truncated"])
def test_an_mi200_takes_a_float16_backward_through_bfloat16(name, convert, make):
    def found(profile, forward=None, backward=None):
        return culprits(name, profile, forward, backward, torch.float16, make)

    assert not found("mi200", backward=Unit(convert))
    assert found("mi200", backward=Unit(convert, gain=1.04)) == {"backward"}
    if make is torch.randn:  # sums of positive terms average a rounding error away
        assert found("cuda", backward=Unit(convert)) == {"backward"}
        assert found("mi200", forward=Unit(convert)) == {"forward"}


@each_product
@pytest.mark.parametrize(("value", "blamed"), [("1", set()), ("0", {"forward", "backward"})])
def test_its_variables_switch_that_for_both_passes(name, value, blamed, monkeypatch):
    monkeypatch.setenv(ROCBLAS, value)
    monkeypatch.setenv(MIOPEN, value)
    unit = Unit(truncated(8))
    assert culprits(name, "mi200", unit, unit, torch.float16) == blamed


def test_its_float32_backward_stays_strict():
    assert culprits("linear", "mi200", backward=Unit(rounded(torch.bfloat16))) == {"backward"}
