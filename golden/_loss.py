"""Losses."""

import torch.nn.functional as F
from torch import Tensor

from ._arguments import one_of, value_errors


@value_errors
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Cross entropy of [N, C, ...] logits against class indices of any integer dtype, or probabilities.

    `size_average` and `reduce` are torch's deprecated spellings of `reduction`, kept for the argument order.
    """
    one_of("reduction", reduction, ("none", "mean", "sum"))
    if not 0.0 <= label_smoothing <= 1.0:
        raise ValueError(f"label_smoothing must lie in [0, 1], got {label_smoothing}")
    if not target.is_floating_point():
        target = target.long()
    return F.cross_entropy(
        input, target, weight, size_average, ignore_index, reduce, reduction, label_smoothing
    )
