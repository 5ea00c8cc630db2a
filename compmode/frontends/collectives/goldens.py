"""What a collective should give one rank, from what all the ranks gave it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from compmode.core import tensors
from compmode.judge.case import NoVerdict

_BITWISE = {"band": torch.bitwise_and, "bor": torch.bitwise_or, "bxor": torch.bitwise_xor}


class Share(NamedTuple):
    """One rank's inputs, and the settings that are its own."""

    inputs: Sequence[torch.Tensor]
    factor: float | None = None
    splits: Sequence[int] = ()


def is_exact(reduction: str) -> bool:
    return reduction not in ("sum", "avg", "product", "premul_sum")


def expected(kind: str, shares: Sequence[Share], rank: int, root: int, reduction: str) -> list[torch.Tensor]:
    """The outputs of `rank`, in the order of its arguments."""
    size = len(shares)
    by_place = list(zip(*(share.inputs for share in shares), strict=False))

    def reduced(parts: Sequence[torch.Tensor]) -> torch.Tensor:
        return _reduced([part.reshape(parts[rank].shape) for part in parts], shares, reduction)

    if kind in ("all_reduce", "reduce"):
        return [reduced(parts) for parts in by_place]
    if kind == "broadcast":
        return list(shares[root].inputs)
    if kind == "scatter":
        return [shares[root].inputs[rank]]
    if kind in ("all_gather_lists", "gather"):
        return [tensor for share in shares for tensor in share.inputs]
    if kind == "all_gather":
        shapes = [torch.atleast_1d(parts[rank]).shape for parts in by_place]
        return [
            torch.cat([t.reshape(shape) for t in parts])
            for shape, parts in zip(shapes, by_place, strict=True)
        ]
    if kind == "reduce_scatter":
        return [reduced([_piece(tensor, rank, size) for tensor in parts]) for parts in by_place]
    if kind == "reduce_scatter_lists":
        return [reduced(by_place[rank])]
    if kind == "all_to_all_lists":
        return list(by_place[rank])
    assert kind == "all_to_all"
    return [torch.cat([_piece(share.inputs[0], rank, size, share.splits) for share in shares])]


def _piece(tensor: torch.Tensor, rank: int, size: int, splits: Sequence[int] = ()) -> torch.Tensor:
    if splits:
        return tensor.narrow(0, sum(splits[:rank]), splits[rank])
    whole = tensor if tensor.dim() and len(tensor) % size == 0 else tensor.reshape(-1)
    return whole.narrow(0, rank * (len(whole) // size), len(whole) // size)


def _reduced(parts: Sequence[torch.Tensor], shares: Sequence[Share], reduction: str) -> torch.Tensor:
    if reduction in _BITWISE:
        return functools.reduce(_BITWISE[reduction], parts)
    if reduction == "product":
        return functools.reduce(torch.mul, parts)
    if reduction in ("max", "min"):
        return functools.reduce(torch.maximum if reduction == "max" else torch.minimum, parts)
    if reduction == "premul_sum":
        factors = [share.factor for share in shares if share.factor is not None]
        if len(factors) < len(shares):
            raise NoVerdict("the factor of its PREMUL_SUM cannot be seen")
        parts = [part * factor for part, factor in zip(parts, factors, strict=True)]
    elif reduction not in ("sum", "avg"):
        raise NoVerdict(f"there is no golden for the reduction {reduction!r}")
    terms = torch.stack(list(parts))
    if reduction == "avg" and tensors.is_inexact(terms.dtype):
        terms = terms / len(parts)  # some backends scale first, and then small terms round far more
    # One sum, and not a chain of additions, so that the judge allows any order.
    total = terms.sum(0, dtype=terms.dtype)
    is_whole_average = reduction == "avg" and not tensors.is_inexact(total.dtype)
    return total.div(len(parts), rounding_mode="trunc") if is_whole_average else total
