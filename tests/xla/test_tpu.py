"""A TPU's levels of precision, emulated beneath torch_xla's CPU device."""

import pytest
import torch
import torch_xla.backends

import compmode
from tests.faults import kernel_bug

pytestmark = pytest.mark.xla

LEVELS = {"default": 1, "high": 2, "highest": 3}


def in_passes(a, b, parts):
    """Splits each factor into bfloat16 parts, and leaves out the smallest products: 1, 3 or 6 remain."""

    def split(rest):
        for _ in range(parts):
            yield (part := rest.bfloat16().float())
            rest = rest - part

    left, right = list(split(a)), list(split(b))
    return sum(left[i] @ right[j] for i in range(parts) for j in range(parts - i))


@pytest.mark.parametrize("used", LEVELS)
@pytest.mark.parametrize("asked", LEVELS)
def test_a_product_needs_the_precision_that_was_asked_for(asked, used, request):
    before = torch_xla.backends.get_mat_mul_precision()
    request.addfinalizer(lambda: torch_xla.backends.set_mat_mul_precision(before))
    torch_xla.backends.set_mat_mul_precision(asked)
    a, b = torch.randn(32, 16), torch.randn(16, 32)
    product, a, b = (x.to("xla") for x in (in_passes(a, b, LEVELS[used]), a, b))
    with kernel_bug("XLA", "mm", lambda *_: product + 0), compmode.comparison_mode(profile="tpu") as run:
        a @ b
    assert [culprit.op for culprit in run.culprits] == ["aten.mm.default"] * (LEVELS[used] < LEVELS[asked])
    assert run.checked == 1
