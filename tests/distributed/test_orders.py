"""The verdict on a reduction over more ranks than a test can start. Only the exchange is left out."""

import functools
from types import SimpleNamespace

import pytest
import torch

import compmode
from compmode.frontends.collectives import calls
from compmode.frontends.collectives.semantics import Collective, Share
from compmode.session import state

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
DATA = {
    "normal": lambda size: torch.randn(size, 2000),
    "positive": lambda size: torch.rand(size, 2000) + 1,
    "the same on every rank": lambda size: torch.randn(2000).expand(size, -1),
    "one large rank": lambda size: (
        torch.randn(size, 2000) * torch.tensor([300.0] + [1.0] * (size - 1))[:, None]
    ),
    "tiny gradients": lambda size: torch.randn(size, 2000) * 1e-5,
}


def ring(parts):
    return functools.reduce(torch.add, parts)


def tree(parts):
    return parts[0] if len(parts) == 1 else tree(parts[: len(parts) // 2]) + tree(parts[len(parts) // 2 :])


HEALTHY = {
    "ring": ("sum", ring),
    "backwards": ("sum", lambda parts: ring(parts[::-1])),
    "tree": ("sum", tree),
    "divided last": ("avg", lambda parts: ring(parts) / len(parts)),
    "scaled first": ("avg", lambda parts: ring([p * p.new_tensor(1 / len(parts)) for p in parts])),
}


def judged(parts, reduction, backend):
    result, own = backend(parts), parts[0].clone()
    collective = Collective(
        "all_reduce", SimpleNamespace(rank=int), [own], [own], [], reduction, None, None, (), True
    )
    exchange = SimpleNamespace(
        run=lambda start: SimpleNamespace(result=own.copy_(result)),
        shares=lambda: {rank: Share([part]) for rank, part in enumerate(parts) if rank},
    )
    with compmode.comparison_mode() as run:
        state.current().execute(calls.describe("all_reduce", collective, exchange, None, own.device))
    assert run.checked == 1
    return run


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [2, 7, 64])
def test_any_order_of_adding_in_the_tensors_own_dtype_passes(size, dtype):
    alarms = [
        (data, order, run.mismatches[0].detail)
        for data, draw in DATA.items()
        for order, (reduction, backend) in HEALTHY.items()
        if not (run := judged(list(draw(size).to(dtype)), reduction, backend)).ok
    ]
    assert alarms == []


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [2, 7, 64])
def test_a_lost_rank_and_a_sum_for_an_average_fail(size, dtype):
    parts = list(DATA["normal"](size).to(dtype))
    assert judged(parts, "sum", lambda parts: ring(parts[:-1])).culprits
    assert judged(parts, "avg", ring).culprits
