"""Cuts large tensors into pieces that fit in the processor's cache, so that several passes cost about one."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

import torch

SIZE = 1 << 18


def pieces(*tensors: torch.Tensor) -> Iterable[Sequence[torch.Tensor]]:
    """Views of the same elements of each tensor, in the first one's memory order. The rest may broadcast."""
    first = tensors[0]
    if first.numel() <= SIZE:
        return (tensors,)
    order = sorted(range(first.dim()), key=first.stride, reverse=True)
    return _split([tensor.expand(first.shape).permute(order) for tensor in tensors])


def _split(tensors: Sequence[torch.Tensor]) -> Iterator[Sequence[torch.Tensor]]:
    length, *inner = tensors[0].shape
    rows = SIZE // math.prod(inner)
    for start in range(0, length, rows or 1):
        if rows:
            yield [tensor[start : start + rows] for tensor in tensors]
        else:
            yield from _split([tensor[start] for tensor in tensors])
