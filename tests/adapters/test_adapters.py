import ml_dtypes
import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

import compmode
from compmode import sim
from compmode.adapters import registry
from compmode.session import state


class Buffer:
    """Takes no weak references, and can be freed."""

    __slots__ = ("format", "values")

    def __init__(self, values, format=None):
        self.values, self.format = values, format


class BufferAdapter(compmode.TensorAdapter):
    def to_host(self, tensor):
        if tensor.values is None:
            raise RuntimeError("freed")
        return tensor.values

    def number_format(self, tensor):
        return tensor.format


compmode.register_adapter(Buffer, BufferAdapter())


@pytest.mark.parametrize(
    "dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ">f4", np.uint32, bool]
)
def test_numpy_values_cross_without_loss(dtype):
    array = (np.arange(6).reshape(2, 3) * 1.5).astype(dtype)[::-1].T
    adapter = registry.adapter_for(array)
    host = adapter.to_host(array)
    assert host.double().tolist() == array.astype(np.float64).tolist()
    assert np.array_equal(adapter.from_host(host, array), array)


def test_torch_values_go_back_to_their_device():
    like = torch.zeros(2, 3, device="sim", dtype=torch.float16)
    back = registry.adapter_for(like).from_host(torch.ones(2, 3, dtype=torch.float16), like)
    assert (back.device, back.dtype, back.sum().item()) == (like.device, like.dtype, 6)


def test_numpy_shadows_follow_views():
    double = compmode.operation(golden=lambda x: x * 2)(lambda x: x * 2)
    wrong = compmode.operation(golden=lambda x: x + 1, mutates="x")(lambda x: np.add(x, 5, out=x))
    with compmode.comparison_mode() as run:
        base = double(np.ones((3, 4), np.float32))
        wrong(base[1])
        double(base.T)
    assert [(m.level, m.downstream) for m in run.mismatches] == [("local", False), ("global", True)]


@pytest.mark.parametrize(("consumes", "ok"), [("x", True), ((), False)])
def test_op_that_frees_its_input(consumes, ok):
    @compmode.operation(golden=torch.neg, consumes=consumes)
    def negate(x):
        result, x.values = Buffer(-x.values), None
        return result

    with compmode.comparison_mode() as run:
        negate(Buffer(torch.randn(4)))
    assert run.ok is ok
    assert ok or "consumes=" in run.unchecked[0].reason


def test_shadows_of_unwatchable_tensors_are_bounded():
    negate = compmode.operation(golden=torch.neg)(lambda x: Buffer(-x.values))
    with compmode.comparison_mode() as run:
        kept = [negate(Buffer(torch.randn(2))) for _ in range(400)]
        assert len(state.current().shadows) <= 256 < len(kept)
    assert run.ok


@pytest.mark.parametrize(("declared", "ok"), [("bfloat8_b", True), (None, False)])
def test_the_adapters_number_format_sets_the_precision(declared, ok):
    convert = compmode.operation(golden=torch.exp)(
        lambda x: Buffer(sim.quantize(x.exp(), "bfloat8_b"), declared)
    )
    with compmode.comparison_mode() as run:
        convert(torch.randn(8, 32))
    assert run.ok is ok


class Wrapper(torch.Tensor):
    """A device made as a wrapper subclass."""

    def __new__(cls, inner):
        wrapper = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device="sim")
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._to_copy.default:
            return args[0].inner.clone()
        result = func(*tree_map_only(cls, lambda x: x.inner, args), **(kwargs or {}))
        return cls(result * 2 if func is torch.ops.aten.sin.default else result)


def test_wrapper_subclass_is_checked_as_a_device():
    x = Wrapper(torch.randn(5))
    with compmode.comparison_mode() as run:
        x.cos().sin()
    assert (run.checked, [culprit.op for culprit in run.culprits]) == (2, ["aten.sin.default"])


def test_bad_adapter():
    with pytest.raises(compmode.ConfigError, match="must define to_host"):
        compmode.register_adapter(Buffer, compmode.TensorAdapter())
