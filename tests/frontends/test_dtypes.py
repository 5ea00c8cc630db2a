"""The dtypes of calls that the CPU cannot repeat as they were made."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import compmode


class MixingDevice(TorchDispatchMode):
    """Takes any mix of floats, and gives `dtype`."""

    def __init__(self, dtype, scale):
        super().__init__()
        self.dtype, self.scale = dtype, scale

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        wide = tree_map_only(torch.Tensor, torch.Tensor.float, args)
        return (func(*wide, **(kwargs or {})) * self.scale).to(self.dtype)


def checked(op, args, dtype, scale=1.0):
    with pytest.raises(RuntimeError):
        op(*args)
    with MixingDevice(dtype, scale), compmode.comparison_mode(devices="cpu") as run:
        op(*args)
    return run


@pytest.mark.parametrize(
    ("dtype", "ok", "causes"),
    [(torch.float32, True, []), (torch.float16, False, []), (torch.bfloat16, False, [("dtype",)])],
)
def test_the_meta_device_speaks_where_the_cpu_refuses(dtype, ok, causes):
    run = checked(torch.mv, [torch.randn(8, 8).half(), torch.randn(8)], dtype)
    assert (run.ok, [culprit.causes for culprit in run.culprits]) == (ok, causes)


def test_a_dtype_that_nobody_can_tell_is_unchecked_but_excuses_no_value():
    args = [torch.randn(8).half(), torch.randn(8)]
    run = checked(torch.dot, args, torch.bfloat16)
    assert (run.mismatches, len(run.unchecked)) == ([], 1)
    assert "cannot say which dtype" in run.unchecked[0].reason
    assert len(checked(torch.dot, args, torch.bfloat16, scale=2.0).culprits) == 1


@pytest.mark.parametrize(
    ("golden", "ok"), [(lambda a, b: torch.lerp(a, b, 0.5), False), (torch.mm, True)], ids=["pointwise", "mm"]
)
def test_a_golden_that_refuses_mixed_dtypes(golden, ok):
    op = compmode.operation(golden=golden)(lambda a, b: golden(a.float(), b).half())
    with compmode.comparison_mode() as run:
        op(torch.randn(8, 8).half(), torch.randn(8, 8))
    assert (run.ok, run.mismatches, bool(run.unchecked)) == (ok, [], not ok)


@pytest.mark.parametrize("narrows", ["never", "on the device", "everywhere"])
def test_a_custom_op_gives_the_dtype_of_its_cpu_kernel(narrows):
    @torch.library.custom_op(f"dtypes::{narrows.replace(' ', '_')}", mutates_args=(), device_types="cpu")
    def exp(x: torch.Tensor) -> torch.Tensor:
        return x.exp().half() if narrows == "everywhere" else x.exp()

    exp.register_kernel("sim")(lambda x: x.exp() if narrows == "never" else x.exp().half())
    with compmode.comparison_mode() as run:
        exp(torch.randn(64).to("sim"))
    assert (run.ok, [m.detail for m in run.culprits]) == (
        (False, ["wrong dtype"]) if narrows == "on the device" else (True, [])
    )
