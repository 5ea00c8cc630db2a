"""Brings a golden's results into the form in which a TT-NN op returns them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import ttnn

from compmode.checks.captured import Args, Kwargs
from compmode.core import tensors
from compmode.frontends.libraries.ttnn.invocation import Invocation
from compmode.frontends.libraries.ttnn.nests import (
    leaves_in,
    mapped,
)
from compmode.judge.case import NoVerdict
from compmode.ops.ambiguity import Outputs


def conformed(invocation: Invocation, result: Any, actual: Sequence[Any], masks_ties: bool) -> Any:
    """`actual` has the device's outputs in order. Ties are left to the op's rule unless `masks_ties`."""
    outputs = iter(actual)
    keeps_ties = invocation.short_name in ("topk", "sort") and not masks_ties

    def conform(golden: Any) -> Any:
        output = next(outputs, None)
        if not torch.is_tensor(golden):
            return golden
        config = getattr(golden, "_ttnn_comparison_config", None)
        if config is not None and config.method == "skip":
            raise NoVerdict("TT-NN marks its golden's values as not comparable")
        if output is None:
            return golden
        golden = _in_kind_of(invocation, golden, output)
        if config is None or config.mask is None or keeps_ties or golden.shape != output.shape:
            return golden
        if tensors.is_inexact(golden.dtype) != tensors.is_inexact(output.dtype):
            return golden
        defined = config.mask.reshape(*config.mask.shape, *[1] * (golden.dim() - config.mask.dim()))
        return torch.where(defined, golden, output.to(golden.dtype))

    return mapped(conform, result)


def _in_kind_of(invocation: Invocation, golden: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
    if output.is_complex() and not golden.is_complex() and golden.shape[-1:] == (2 * output.shape[-1],):
        return torch.complex(*golden.float().chunk(2, -1))  # a gradient, as its two halves
    # TT-NN has no booleans, and makes integers of torch's unsigned.
    converts = isinstance(invocation.given.get("dtype"), ttnn.DataType)
    from_integers = invocation.short_name in ("from_torch", "as_tensor") and not golden.is_floating_point()
    if output.is_floating_point():
        to_float = golden.dtype == torch.bool or (converts and not tensors.is_inexact(golden.dtype))
        return golden.float() if to_float else golden
    if golden.dtype == torch.bool or from_integers or (converts and golden.is_floating_point()):
        return golden.long().to(output.dtype)
    return golden


def with_signed_indices(
    settle: Callable[..., Any], args: Args, kwargs: Kwargs, actual: Outputs, goldens: Outputs
) -> Any:
    """For the rule of topk or sort: torch cannot index with TT-NN's unsigned indices."""
    signed = [x.long() if x is not None and x.dtype in (torch.uint16, torch.uint32) else x for x in actual]
    return settle(args, kwargs, signed, goldens)


def write_through(result: Any, targets: Sequence[torch.Tensor]) -> None:
    """Many goldens of ops that write an argument only return the values. The argument must hold them too."""
    values = [leaf for leaf in leaves_in(result) if torch.is_tensor(leaf)]
    if len(values) == len(targets):
        for target, value in zip(targets, values, strict=True):
            if value is not target and value.numel() == target.numel():
                target.copy_(value.reshape(target.shape))
