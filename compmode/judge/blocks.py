"""Cuts a large call into calls on a few rows each, if its golden gives the same values that way.

The full tests take many copies of what they judge. Those of a block stay in the processor's cache.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from compmode.compat.schemas import OpOverload
from compmode.core import formats, tensors
from compmode.judge.case import GoldenRunner, NoVerdict, Pair
from compmode.judge.golden_profile import GoldenProfile
from compmode.ops.info import op_info

_FEWEST_BLOCKS = 4
_SAME_ULPS = 16  # of the golden's own dtype: a library may add in another order for another shape


class Block(NamedTuple):
    at: tensors.Slab
    pairs: Sequence[Pair]
    runner: GoldenRunner


class _Way(NamedTuple):
    blocks: int
    axis: int  # of the outputs
    input_axes: dict[int, int]  # by the place of each input that is cut
    is_sparse: bool  # it takes single elements, which is slow


def cut(pairs: Sequence[Pair], runner: GoldenRunner, profile: Callable[[], GoldenProfile]) -> list[Block]:
    """No blocks for a call that is small, or whose rows depend on each other."""
    shape = pairs[0].golden.shape
    size = max(x.numel() for x in (*runner.inputs, pairs[0].golden))
    if size < _FEWEST_BLOCKS * tensors.PIECE_SIZE or any(
        pair.stored.block or pair.arithmetic.format.block for pair in pairs
    ):
        return []
    if runner.aten is not None and all(pair.exact and pair.golden.shape == shape for pair in pairs):
        slabs = tensors.slabs(shape)  # no golden is run again for these
        return [Block(at, [pair.part(at) for pair in pairs], runner) for at in slabs if len(slabs) > 1]
    # Some kernels take their operands' shapes on trust, and would read past the end of a block.
    if profile().escapes or not profile().calls or not all(_is_safe(call.op) for call in profile().calls):
        return []
    for way in sorted(_ways(pairs, runner.inputs, size), key=lambda way: (way.is_sparse, -way.blocks)):
        blocks = list(_blocks(pairs, runner, way))
        if all(map(_gives_the_same, blocks)):
            return blocks
    return []


def _is_safe(op: OpOverload) -> bool:
    info = op_info(op)
    return op.namespace == "aten" and (torch.Tag.pointwise in op.tags or info.by_rows)


def _ways(pairs: Sequence[Pair], inputs: Sequence[torch.Tensor], size: int) -> Iterator[_Way]:
    shape = pairs[0].golden.shape
    for axis, length in enumerate(shape):
        if any(pair.golden.shape[axis : axis + 1] != (length,) for pair in pairs):
            continue
        # An input with fewer axes is broadcast, and one with more is reduced.
        own = {place: axis - max(0, len(shape) - x.dim()) for place, x in enumerate(inputs)}
        alike = {place: at for place, at in own.items() if at >= 0 and inputs[place].shape[at] == length}
        # One factor of a square product only seems to share the axis.
        alone = [{place: at} for place, at in alike.items()] if len(alike) == 2 else []
        for axes in (alike, *alone):
            whole = sum(x.numel() for place, x in enumerate(inputs) if place not in axes)
            count = min(length, size // max(tensors.PIECE_SIZE, whole) | 1)  # odd, as few periods are
            if axes and count >= _FEWEST_BLOCKS:
                yield _Way(count, axis, axes, pairs[0].golden.stride(axis) == 1)


def _blocks(pairs: Sequence[Pair], runner: GoldenRunner, way: _Way) -> Iterator[Block]:
    """Rows are dealt out in turn, so that each block is a fair sample of sorted or padded ones."""

    def rows(axis: int, first: int) -> tensors.Slab:
        return *[slice(None)] * axis, slice(first, None, way.blocks)

    for first in range(way.blocks):
        inputs = [
            x[rows(way.input_axes[place], first)] if place in way.input_axes else x
            for place, x in enumerate(runner.inputs)
        ]
        at = rows(way.axis, first)
        yield Block(at, [pair.part(at) for pair in pairs], runner.on(inputs))


def _gives_the_same(block: Block) -> bool:
    try:
        results = block.runner.run(block.runner.inputs)
    except NoVerdict:
        return False
    return all(map(_is_same, block.pairs, results))


def _is_same(pair: Pair, result: torch.Tensor) -> bool:
    golden = pair.golden
    if tensors.same_bits(result, golden):
        return True
    # The difference would count as noise, so it must be far below the device's.
    own = formats.of_dtype(golden.dtype)
    return (
        result.shape == golden.shape
        and 0 < pair.arithmetic.format.bits <= own.bits // 2
        and tensors.norm(result - golden) <= _SAME_ULPS * own.eps * tensors.norm(golden) < math.inf
    )
