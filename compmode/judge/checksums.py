"""Passes a large matrix product at a fraction of its golden's cost, or leaves it to the full judge.

A weighted sum of some rows of a product is the same sum of the left operand's rows, times the right operand.
So each 16 rows are folded into one, and one small product covers every element. The groups whose sums stand
out, and some whole columns, are then computed exactly and go through the judge's own screen.

Nothing is kept between calls: groups and weights are drawn anew, so errors that cancel in one call do not in
the next. docs/verdicts.md says what it can miss.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from compmode.core import formats, tensors
from compmode.core.formats import Format
from compmode.judge import screen
from compmode.judge.case import Arithmetic, AtenCall, Pair
from compmode.ops.noise import ROUNDING, worst_order

_GROUP = 16
_STANDS_OUT = 3.5  # standard deviations
_SAMPLED_ELEMENTS, _FEWEST_COLUMNS = 4096, 8
_WEIGHT_RANGE = 0.25  # with signs alone, two equal errors would cancel every other time
# The most noise that the sums may show: in roundings of the output, and in the least that adding makes.
_MOST_ROUNDINGS, _MOST_SUMMING = 1.5, 3.0
_TOWERS = 2.5  # times the usual size in its column: one value of such a group would hide the others' errors
# In normal data a group's least value is 1% of its norm. Far less, all down a column, means mixed sizes.
_DWARFED, _LEAST_SHARE = 0.01 / 8, 1e-4
_RECOMPUTED_SHARE, _RECOMPUTED_ANYWAY = 1 / 32, 8
_SMALLEST_SCALE = 2.0**-120


class Product(NamedTuple):
    """`alpha * left @ right + bias`, where the right operand need not be a matrix in memory."""

    actual: Tensor  # [batch, rows, columns], contiguous
    left: Tensor  # [batch, rows, terms], contiguous, in the device's dtype
    times_right: Callable[[Tensor], Tensor]  # takes any number of rows, at the golden's width
    columns: Callable[[Tensor], Tensor]  # the right operand's, from [batch, count] to [batch, count, terms]
    bias: Tensor | None  # at the golden's width; it has three dimensions, which may broadcast
    alpha: float
    stored: Format
    arithmetic: Arithmetic
    width: torch.dtype


def passing_sample(product: Product, seed: int) -> Pair | None:
    """Some whole columns beside their golden, if all of the product passes."""
    generator = torch.Generator().manual_seed(seed)
    batch, count, columns = product.actual.shape
    order = torch.randperm(count, generator=generator)
    rows = torch.cat((order, order[: -count % _GROUP])).view(-1, _GROUP)
    left = _rows_of(product.left, rows).to(dtype=product.width)

    wanted = max(_FEWEST_COLUMNS, _SAMPLED_ELEMENTS // (batch * count))
    sampled = torch.randperm(columns, generator=generator)[:wanted]
    sample = _exactly(product, left.flatten(1, 2)[:, None], rows.view(1, -1), sampled.expand(batch, 1, -1))
    if sample is None:
        return None

    draws = torch.rand((batch, *rows.shape), generator=generator, dtype=product.width) * 2 - 1
    weights = (1 + _WEIGHT_RANGE * draws.abs()).copysign(draws)
    sums, sizes, least = _fold(product, rows, weights)
    sums.sub_(product.times_right((weights[:, :, None] @ left).squeeze(2)), alpha=product.alpha)
    if (bias := product.bias) is not None:
        is_shared = bias.shape[1] == 1
        sums -= weights.sum(2, True) * bias if is_shared else (weights[:, :, None] @ bias[:, rows]).squeeze(2)

    suspects = _suspects(product, sums, sizes, least)
    if suspects is None or (suspects.numel() and _exactly(product, left, rows, suspects) is None):
        return None
    return sample


def _rows_of(matrices: Tensor, rows: Tensor) -> Tensor:
    """[batch, group, row of the group, column]"""
    return matrices.index_select(1, rows.flatten()).view(len(matrices), *rows.shape, -1)


def _fold(product: Product, rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The sum, the L2 norm and the least magnitude of each group of the weighted output.

    It divides the weights by the sizes of their rows, so that a large row does not hide a small one's errors.
    """
    batch, _, columns = product.actual.shape
    sums, sizes, least = torch.empty((3, batch, len(rows), columns), dtype=product.width)
    groups = max(1, tensors.PIECE_SIZE // (2 * _GROUP * columns))
    entries = max(1, groups // len(rows))
    for entry in range(0, batch, entries):
        for group in range(0, len(rows), groups):
            part = slice(entry, entry + entries), slice(group, group + groups)
            values = _rows_of(product.actual[part[0]], rows[part[1]]).to(dtype=product.width)
            scales = values.abs().mean(-1)
            weights[part] /= scales.clamp(min=max(product.stored.tiny, _SMALLEST_SCALE))
            sums[part] = values.mul_(weights[part][..., None]).sum(2)
            sizes[part] = values.square_().sum(2)
            if not scales.all():  # a row of zeros has so great a weight that nothing dwarfs it
                values[scales == 0] = math.inf
            least[part] = values.amin(2)
    return sums, sizes.sqrt_().add_(_SMALLEST_SCALE), least.sqrt_().add_(_SMALLEST_SCALE)


def _suspects(product: Product, errors: Tensor, sizes: Tensor, least: Tensor) -> Tensor | None:
    """For each group of rows, the columns to compute exactly. None if the sums are too noisy as a whole."""
    arithmetic = product.arithmetic
    format = arithmetic.format if arithmetic.careful is None else product.stored
    summing = worst_order(product.left.shape[-1], formats.FLOAT32)
    relative = errors.abs_().div_(sizes)
    noise = math.sqrt(float(relative.square().mean()))
    # NaN or infinity, in an operand or in the output, ends here.
    if not noise <= math.hypot(_MOST_ROUNDINGS * ROUNDING * format.eps, _MOST_SUMMING * summing):
        return None
    scores = relative.div_(_STANDS_OUT * max(noise, summing))
    scores = torch.maximum(scores, sizes / (_TOWERS * _usual(sizes)))
    scores = torch.maximum(scores, _DWARFED / _usual(least.div_(sizes).clamp_(_LEAST_SHARE, 1)))
    most = int((scores > 1).sum(-1).max())
    if (
        not math.isfinite(float(sizes.sum()))
        or most > _RECOMPUTED_ANYWAY + _RECOMPUTED_SHARE * sizes.shape[-1]
    ):
        return None
    return scores.topk(most, sorted=False).indices


def _usual(values: Tensor) -> Tensor:
    """The geometric mean of each column."""
    return values.log().mean(1, keepdim=True).exp_()


def _exactly(product: Product, left: Tensor, rows: Tensor, columns: Tensor) -> Pair | None:
    """For each group, its `rows` at its `columns`, as one batched product. None unless that passes."""
    entries = torch.arange(len(left)).view(-1, 1, 1, 1)
    places = entries, rows[..., None], columns[:, :, None]
    actual = product.actual[places].flatten(0, 1)
    right = product.columns(columns.flatten(1)).unflatten(1, columns.shape[1:])
    bias = left.new_zeros(())
    if product.bias is not None:
        bias = product.bias.expand(product.actual.shape)[places].flatten(0, 1)
    operands = bias, left.flatten(0, 1), right.flatten(0, 1).mT
    golden = torch.baddbmm(*operands, alpha=product.alpha)
    pair = Pair("output", actual, golden, product.stored, product.arithmetic)
    call = AtenCall(torch.ops.aten.baddbmm.default, operands, {"alpha": product.alpha})
    return pair if screen.passes(pair, call) else None
