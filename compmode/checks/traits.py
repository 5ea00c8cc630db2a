"""The traits by which a device's stock kernel computes another function than its golden."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from compmode.checks.captured import Args, Context, Kwargs, Variant
from compmode.compat import schemas
from compmode.compat.schemas import OpOverload
from compmode.core.profiles import Trait
from compmode.ops.ambiguity import Named
from compmode.ops.sub_ops import SubOpMode

Golden = Callable[[Args, Kwargs, Context], Any]
_aten = torch.ops.aten
_OVERFLOWS = -torch.finfo(torch.float32).max / math.log2(math.e)


def variants(
    first: Variant, traits: Sequence[Trait], args: Args, kwargs: Kwargs
) -> Iterator[tuple[str, Variant]]:
    """Each kind of trait that changes this call's result, with the golden that has it."""
    op = first.op
    if op is None or op.namespace != "aten":
        return
    named = schemas.bind(op, args, kwargs)
    for trait in traits:
        if trait.kind == "tanh gelu" and named.get("use_gelu"):
            golden = functools.partial(_with_tanh_gelu, op)
            yield trait.kind, dataclasses.replace(first, golden=golden, op=None, decomposed=None)
        elif trait.kind == "mask overflow" and any(_is_mask(name, x) for name, x in named.items()):
            golden = functools.partial(_with_overflow, op, first.golden)
            yield trait.kind, dataclasses.replace(first, golden=golden, op=None, decomposed=None)
        elif trait.kind == "reciprocal" and _truncates_by_a_number(named):
            yield trait.kind, Variant(functools.partial(_by_reciprocal, op), widen=False, exact=True)


def own_outputs(first: Variant, traits: Sequence[Trait]) -> Variant:
    """The variant, less the outputs that the backend defines for itself."""
    places = {place for trait in traits if trait.kind == "own outputs" for place in trait.outputs}
    if not places or first.op is None:
        return first
    return dataclasses.replace(
        first, golden=functools.partial(_without, places, first.golden), decomposed=None
    )


def _without(places: set[int], golden: Golden, args: Args, kwargs: Kwargs, context: Context) -> Any:
    result = golden(args, kwargs, context)
    is_tuple = isinstance(result, tuple)
    return tuple(None if at in places else x for at, x in enumerate(result)) if is_tuple else result


def _is_fused_addmm(op: OpOverload) -> bool:
    return str(op) == "aten._addmm_activation.default"


class _TanhGelu(SubOpMode):
    def run(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        if _is_fused_addmm(op):
            return self.__torch_dispatch__(op, (), args, kwargs)
        return self._open(op, schemas.kernel(op, "CPU"), args, kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if _is_fused_addmm(func) and kwargs.pop("use_gelu", False):
            return _aten.gelu(_aten.addmm(*args, **kwargs), approximate="tanh")
        return func(*args, **kwargs)


def _with_tanh_gelu(op: OpOverload, args: Args, kwargs: Kwargs, context: Context) -> Any:
    return _TanhGelu().run(op, args, kwargs)


def _is_mask(name: str, value: Any) -> bool:
    is_bias = name in ("attn_bias", "attn_mask", "bias") and isinstance(value, torch.Tensor)
    return is_bias and value.is_floating_point() and bool((value.float() < _OVERFLOWS).any())


def _with_overflow(op: OpOverload, golden: Golden, args: Args, kwargs: Kwargs, context: Context) -> Any:
    def overflowed(name: str, value: Any) -> Any:
        return value.masked_fill(value < _OVERFLOWS, -math.inf) if _is_mask(name, value) else value

    positional = list(map(overflowed, schemas.argument_names(op), args))
    return golden(positional, {name: overflowed(name, value) for name, value in kwargs.items()}, context)


def _truncates_by_a_number(named: Named) -> bool:
    is_number = isinstance(named["other"], int | float) or not named["other"].dim()
    is_float = isinstance(named["self"], torch.Tensor) and named["self"].is_floating_point()
    return named.get("rounding_mode") == "trunc" and is_number and is_float


def _by_reciprocal(op: OpOverload, args: Args, kwargs: Kwargs, context: Context) -> Any:
    values = args[0].to(torch.promote_types(args[0].dtype, torch.float32))
    return (values * torch.as_tensor(args[1], dtype=values.dtype).reciprocal()).trunc().to(args[0].dtype)
