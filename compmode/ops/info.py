"""The one registry of per-op rules."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from compmode.compat import schemas
from compmode.compat.schemas import OpOverload
from compmode.core import formats, tensors
from compmode.ops import device_only, factorizations, kinds, random_draws, ties, undefined
from compmode.ops.ambiguity import Rule

_RULES = {**ties.RULES, **factorizations.RULES, **random_draws.RULES, **undefined.RULES}
_NO_RULE = Rule()


@functools.cache
def rule_for(op: OpOverload) -> Rule:
    if str(op) in device_only.LOGSUMEXP_OUTPUTS:
        return undefined.ATTENTION
    return _RULES.get(schemas.family(op), _NO_RULE)


@functools.cache
def is_written_out(op: OpOverload) -> bool:
    """Whether the op's golden is a function of several ops, in place of its CPU kernel."""
    return str(op) in device_only.GOLDENS or rule_for(op).golden is not None


def role(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """One of "moves", "selects", "steps", "quantizes" and "rounds"."""
    name = schemas.family(op)
    if name in ("_to_copy", "copy"):
        source = args[0] if name == "_to_copy" else args[1]
        target = (kwargs.get("dtype") or source.dtype) if name == "_to_copy" else args[0].dtype
        kept = formats.of_dtype(target).bits >= formats.FLOAT32.bits
        return "moves" if kept or not tensors.is_inexact(torch.result_type(source, 0)) else "quantizes"
    if name in kinds.QUANTIZES or kwargs.get("rounding_mode"):
        return "quantizes"
    if name in kinds.STEPS:
        return "steps"
    if (
        name in kinds.SELECTS
        or name.startswith(("clamp", "hardtanh"))
        or (name == "abs" and not args[0].is_complex())
    ):
        return "selects"
    if op.is_view or torch.Tag.inplace_view in op.tags or name in _INERT or _overwrites(op, args, kwargs):
        return "moves"
    return "rounds"


_INERT = kinds.COMPUTES_NOTHING | kinds.MOVES | kinds.CASTS


def _overwrites(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if schemas.family(op) not in ("index_put", "_index_put_impl", "put", "scatter"):
        return False
    named = schemas.bind(op, args, kwargs)
    return not (named.get("accumulate") or named.get("reduce"))
