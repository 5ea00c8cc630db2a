"""Confirms a CPU kernel that serves as golden in the device's own dtype.

A discontinuous op must run so, since rounding decides on which side of a jump a value falls. But that may
be the very kernel under test, so its result stands only where float64 gives the same, or could by rounding.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from compmode import formats, tensors
from compmode.engine.call import Args, Context, Kwargs
from compmode.rules import schemas

_NUDGE_ULPS = 2
_NUDGES = 8


def confirmed(
    op: OpOverload, native: Callable[..., Any], rounds: bool, args: Args, kwargs: Kwargs, context: Context
) -> Any:
    """`rounds` says that the op rounds something, such as a quotient, before its jump."""
    pure, first = schemas.functional(op), args[0] if args else None
    narrower = (
        isinstance(first, torch.Tensor)
        and first.is_floating_point()
        and first.itemsize < context.width.itemsize
    )
    if pure is None or not narrower:
        return native(args, kwargs, context)
    inputs = args, {name: value for name, value in kwargs.items() if name not in schemas.out_arguments(op)}
    wide_args, wide_kwargs = tree_map_only(torch.Tensor, lambda x: tensors.widened(x, torch.float64), inputs)
    results, form = tree_flatten(native(args, kwargs, context))
    try:
        wides = tree_leaves(pure(*wide_args, **wide_kwargs))
    except RuntimeError:  # it has no float64 kernel, which the docs own up to
        return tree_unflatten(results, form)
    for place, (result, wide) in enumerate(zip(results, wides, strict=False)):
        if not isinstance(result, torch.Tensor) or tensors.same_bits(result, wide.to(result.dtype)):
            continue
        if rounds and result.shape == wide.shape:
            eps, has_bins = formats.of_dtype(args[0].dtype).eps, "hist" in schemas.family(op)
            reach = torch.zeros(wide.shape, dtype=torch.float64)
            for nudged in _nudged(wide_args[0], eps, has_bins):
                moved = tree_leaves(pure(nudged, *wide_args[1:], **wide_kwargs))[place]
                reach = torch.fmax(reach, (moved.double() - wide.double()).abs())
            gap = (result.double() - wide.double()).abs()
            # A density is divided by a difference of rounded edges, which may have lost half its bits.
            slack = eps**0.5 if has_bins else _NUDGE_ULPS * eps
            wide = torch.where(gap <= 2 * reach + slack * wide.double().abs(), result, wide)
        results[place] = wide.to(result.dtype)
    return tree_unflatten(results, form)


def _nudged(values: torch.Tensor, eps: float, over_range: bool) -> list[torch.Tensor]:
    """All up, all down, and at random. A histogram rounds at the scale of its whole range."""
    size = values.abs().nan_to_num(0.0, 0.0)
    step = (size.max() if over_range else size) * (_NUDGE_ULPS * eps)
    draws = torch.rand((_NUDGES, *values.shape), generator=torch.Generator().manual_seed(0)) * 2 - 1
    return [values + step * direction for direction in (1, -1, *draws)]
