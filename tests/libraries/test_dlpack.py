import numpy as np
import pytest
import torch

import compmode
import golden
from tests.optional import needs

xp = needs("array_api_strict")  # its arrays are no other library's, and compmode has no adapter for them


def values():
    return xp.asarray(np.random.default_rng(0).normal(size=(6, 8)), dtype=xp.float32)


def test_a_reversed_view_is_read_and_a_fault_is_caught():
    x = values()[::-1, ::2]
    compmode.check(xp.exp, torch.exp, x)
    with pytest.raises(compmode.MismatchError):
        compmode.check(lambda x: xp.exp(x[::-1, :]), torch.exp, x)


def test_repair_hands_on_the_librarys_own_type():
    x = values()
    with compmode.comparison_mode(repair=True) as run:
        result = compmode.operation(lambda x: x * 1.01, golden=golden.relu)(x)
    assert len(run.culprits) == 1
    assert type(result) is type(x)
    assert xp.all(result == xp.clip(x, min=0.0))


class Exporter:
    def __init__(self, tensor):
        self._tensor = tensor

    def __dlpack__(self, **options):
        return self._tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._tensor.__dlpack_device__()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_formats_that_numpy_lacks_set_the_precision(dtype):
    x = Exporter(torch.randn(64).to(dtype))
    compmode.check(lambda x: Exporter(x._tensor.float().sin().to(dtype)), torch.sin, x)
    with pytest.raises(compmode.MismatchError, match=str(dtype).removeprefix("torch.")):
        compmode.check(lambda x: Exporter(x._tensor.float().tanh().neg().to(dtype)), torch.sin, x)


def test_a_tensor_that_refuses_to_export_is_unchecked():
    with pytest.raises(compmode.UncheckedError, match="cannot be read"):
        compmode.check(lambda x: x, torch.clone, Exporter(torch.ones(2, requires_grad=True)))


def test_a_registered_adapter_comes_first():
    class Doubled(Exporter):
        pass

    class Adapter(compmode.TensorAdapter):
        def to_host(self, tensor):
            return tensor._tensor / 2

    compmode.register_adapter(Doubled, Adapter())
    compmode.check(lambda x: x._tensor / 2, torch.clone, Doubled(torch.ones(2)))
