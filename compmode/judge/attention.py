"""A closed form for fused attention, at the cost of about one jittered run.

It leaves out errors that many elements share, so it can pass a call but not fail one.
"""

from __future__ import annotations

import torch

from compmode.compat import schemas
from compmode.core import formats, tensors
from compmode.core.formats import Format
from compmode.judge import sums
from compmode.judge.case import AtenCall
from compmode.ops import device_only


def covers(call: AtenCall) -> bool:
    return str(call.op) in device_only.LOGSUMEXP_OUTPUTS


def sigmas(call: AtenCall, output: torch.Tensor, format: Format) -> tuple[torch.Tensor, torch.Tensor]:
    """The spread of the output and of the logsumexp, to first order."""
    attention = device_only.operands_of(str(call.op), schemas.bind(call.op, call.args, call.kwargs))
    query, key, value = attention.query, *map(attention.per_query_head, (attention.key, attention.value))
    rounding = sums.ROUNDING * format.eps * tensors.library_ulps(format)
    summing = max(format, formats.FLOAT32, key=lambda wider: wider.bits)

    scores = attention.scores()
    weights = scores.softmax(-1).nan_to_num_(0.0)
    scores.masked_fill_(scores.abs() > tensors.MASK_SIZE, 0.0)
    # The variance of each score is the relative variance of its weight.
    if format is summing:
        terms = query.abs() @ key.abs().mT * sums.worst_order(query.shape[-1], summing)
        variance = terms.mul_(attention.score_scale()).square_()
    else:
        variance = (query.square() @ key.square().mT).mul_((rounding * attention.score_scale()) ** 2)
    variance.addcmul_(scores, scores, value=2 * rounding**2)
    added = weights @ value.abs() * sums.worst_order(key.shape[-2], summing)
    squares = weights.square_()
    rounded = squares @ value.square() * (2 * rounding**2)
    moved = variance.mul_(squares)
    total = moved.sum(-1, keepdim=True)
    # A weight that grows pulls the output towards its value: the sum of moved * (value - output) ** 2.
    pulled = (moved @ value.square() - 2 * output * (moved @ value) + output.square() * total).clamp_(min=0)
    spread = torch.hypot((pulled + rounded).sqrt(), added)
    return spread.nan_to_num(0.0, 0.0), (total.squeeze(-1) + rounding**2).sqrt().nan_to_num(0.0, 0.0)
