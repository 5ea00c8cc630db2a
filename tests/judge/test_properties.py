"""What holds of the judge for any kernel. `test_screen` has that the cheap path passes nothing more."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from benchmarks.corpus.row import wrapped
from benchmarks.zoo.rules import Grade

ORDER = [Grade.RIGHT, Grade.IMPRECISE, Grade.WRONG]
DTYPES = [torch.float32, torch.bfloat16]


def softmax_in_numpy(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


# The golden in torch, and in NumPy.
GOLDENS = {
    "sigmoid": (torch.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
    "softmax": (lambda x: x.softmax(-1), softmax_in_numpy),
    "cumsum": (lambda x: x.cumsum(-1), lambda x: x.cumsum(-1)),
}
# Each takes the exact result and an error's relative size.
ERRORS = {
    "scale": lambda exact, size: exact * (1 + size),
    "noise": lambda exact, size: exact + size * exact * noise_like(exact),
    "normwise": lambda exact, size: exact + size * exact.square().mean().sqrt() * noise_like(exact),
    "small values lost": lambda exact, size: exact * (exact.abs() > size * exact.abs().max()),
}


def noise_like(x):
    return torch.randn(x.shape, generator=torch.Generator().manual_seed(1), dtype=x.dtype)


def grade_of(result, golden, *args):
    return wrapped(lambda *_: result.clone(), golden, *args)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", GOLDENS)
def test_equivalent_goldens_give_the_same_verdict(name, dtype):
    """Just at a limit they may differ, as each has roundings of its own."""
    golden, in_numpy = GOLDENS[name]
    x = (torch.randn(8, 96) * 6).to(dtype)
    goldens = golden, lambda x: torch.stack([*map(golden, x)]), lambda x: in_numpy(x.numpy())
    exact, large = golden(x.double()), 1e-3 if dtype == torch.float32 else 0.2
    for result, grade in (
        (exact, Grade.RIGHT),
        *((error(exact, large), Grade.WRONG) for error in ERRORS.values()),
    ):
        assert [grade_of(result.to(dtype), each, x) for each in goldens] == [grade] * 3


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", [lambda x, w: x @ w, lambda x, w: (x * w.T).cumsum(-1)])
def test_scaling_a_linear_ops_inputs_by_a_power_of_two_changes_no_verdict(op, dtype):
    x, w, grades = torch.randn(16, 64).to(dtype), torch.randn(64, 16).to(dtype), set()
    for ulps in (0, 1, 3, 10, 1000):
        result = ERRORS["noise"](op(x.double(), w.double()), ulps * torch.finfo(dtype).eps).to(dtype)
        found = {grade_of(result * 2.0**power, op, x * 2.0**power, w) for power in (-60, 0, 60)}
        assert len(found) == 1, ulps
        grades |= found
    assert {Grade.RIGHT, Grade.WRONG} <= grades


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("error", ERRORS)
def test_a_larger_error_never_gets_a_better_grade(error, dtype):
    def golden(x):
        return F.gelu(x - x.mean(-1, keepdim=True))

    x, eps = (torch.randn(8, 64) + 3).to(dtype), torch.finfo(dtype).eps
    sizes = [0, *(eps * 3**power for power in range(-1, 8) if eps * 3**power < 1)]
    results = [ERRORS[error](golden(x.double()), size).to(dtype) for size in sizes]
    ranks = [ORDER.index(grade_of(result, golden, x)) for result in results]
    assert ranks == sorted(ranks)
    assert (ranks[0], ranks[-1]) == (0, 2)
