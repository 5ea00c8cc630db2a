"""The one registry of per-op rules."""

from __future__ import annotations

import functools

from compmode.compat import schemas
from compmode.compat.schemas import OpOverload
from compmode.rules import device_only, factorizations, random_draws, ties, undefined
from compmode.rules.rule import Rule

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
