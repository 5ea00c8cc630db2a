import pytest

from benchmarks.outside import fields
from tests.optional import needs

LIBRARIES = ("jax", "julius", "kornia", "linear_operator", "pytorch_optimizer", "scipy", "torchmetrics")


@pytest.fixture(scope="module")
def halves():
    for library in LIBRARIES:
        needs(library)
    return [fields.load(half) for half in fields.HALVES]


@pytest.mark.parametrize("field", fields.FIELDS)
def test_a_fields_kernels_go_to_the_halves_in_turn(halves, field):
    open_half, held_out = ([k.name for k in half if k.name.startswith(f"{field}.")] for half in halves[:2])
    names = sorted(open_half + held_out)
    assert held_out
    assert (open_half, held_out) == (names[::2], names[1::2])


def test_every_substitution_matches_the_pinned_release(halves):
    assert all(mutant.patch for half in halves for kernel in half for mutant in kernel.mutants)
