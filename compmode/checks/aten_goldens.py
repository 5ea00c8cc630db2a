"""The variants of an ATen op: its CPU kernel run wider, or whatever the rules put in its place."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from compmode.checks import guards
from compmode.checks.captured import Args, Context, Kwargs, Variant
from compmode.checks.dtypes import moved_to
from compmode.checks.guards import HostOnly
from compmode.compat import schemas
from compmode.compat.pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten
from compmode.compat.schemas import OpOverload
from compmode.core import formats, tensors
from compmode.judge.case import NoVerdict
from compmode.ops import device_only, kinds, random_draws
from compmode.ops.ambiguity import Outputs, Resolved
from compmode.ops.info import is_written_out, rule_for

# Step functions with a division or a scaling inside, which a backend may do in the op's dtype or wider.
_ROUNDS_FIRST = (
    "remainder",
    "fmod",
    "floor_divide",
    "div",
    "hist",
    "_hist",
    "fake_quantize",
    "_fake_quantize",
)
_DEFINED_BY_DTYPE = ("nan_to_num", "nextafter", "allclose")
_COMPARED = (torch.Tensor, float)  # a number is rounded to the tensor's dtype first
# With the maximum norm they look for the term that equals the saved, rounded result.
_MATCH_A_SAVED_RESULT = ("_cdist_backward", "_pdist_backward")


def discontinuous(op: OpOverload, kwargs: Kwargs) -> bool:
    return schemas.family(op) in kinds.STEPS or bool(kwargs.get("rounding_mode"))


def why_no_golden(op: OpOverload, args: Args, kwargs: Kwargs) -> str:
    if op.namespace.startswith(("c10d", "_c10d", "symm_mem", "_dtensor")):
        return "collectives are not checked"
    if str(op) in device_only.GOLDENS or schemas.family(op) in random_draws.RULES:
        return ""
    if schemas.draws_random(op, args, kwargs):
        return "it draws random numbers, and there is no rule for its distribution"
    if any(isinstance(argument, torch.ScriptObject) for argument in args):
        return (
            "it takes an opaque object that a second run could change: register_golden can give it a golden"
        )
    if not _runs_on_cpu(op):
        return "it has no CPU kernel: register_golden can give it a golden"
    return ""


@functools.cache
def _runs_on_cpu(op: OpOverload) -> bool:
    keys = (
        "CPU",
        "SparseCPU",
        "SparseCsrCPU",
        "CompositeExplicitAutograd",
        "CompositeExplicitAutogradNonFunctional",
        "CompositeImplicitAutograd",
    )
    return any(schemas.has_kernel(op, key) for key in keys)


def variants(op: OpOverload, args: Args, kwargs: Kwargs, device: str) -> tuple[Variant, ...]:
    name = schemas.family(op)
    if name in random_draws.MODELS:
        return (
            Variant(
                functools.partial(_blank_draw, op),
                widen=False,
                resolve=_resolver(op),
                pure=True,
                gives_values=False,
            ),
        )
    if name in _MATCH_A_SAVED_RESULT and schemas.bind(op, args, kwargs)["p"] == math.inf:
        return _readings(op, "native, wide")
    if discontinuous(op, kwargs) and (name.startswith(_ROUNDS_FIRST) or "decimals" in kwargs):
        return _readings(op, "confirmed, wide")
    if discontinuous(op, kwargs) or name in kinds.SELECTS:
        given = (*args, *kwargs.values())
        dtypes = {
            x.dtype if isinstance(x, torch.Tensor) else type(x) for x in given if isinstance(x, _COMPARED)
        }
        same_when_wide = len(dtypes) == 1 and name not in _DEFINED_BY_DTYPE
        return _readings(op, "confirmed" if device == "cpu" and same_when_wide else "exact")
    moves = schemas.is_view(op) or (
        name in kinds.MOVES or (name in _COPIES and not _converts(op, args, kwargs))
    )
    return _readings(op, "exact" if moves else "wide")


_COPIES = ("_to_copy", "copy", "index_put", "_index_put_impl", "scatter", "put")


def _converts(op: OpOverload, args: Args, kwargs: Kwargs) -> bool:
    named = schemas.bind(op, args, kwargs)
    if named.get("accumulate") or named.get("reduce") or "value" in named:
        return True
    source = named.get("src", named["self"])
    return bool(source.dtype != (named.get("dtype") or named["self"].dtype))


@functools.cache
def _readings(op: OpOverload, style: str) -> tuple[Variant, ...]:
    wide = Variant(
        functools.partial(_golden, op, True),
        op=op,
        resolve=_resolver(op),
        pure=op.namespace == "aten",
        decomposed=None
        if is_written_out(op) or _decomposition(op) is None
        else functools.partial(_decomposed, op),
    )
    native = Variant(
        functools.partial(_golden, op, False), widen=False, op=wide.op, resolve=wide.resolve, pure=wide.pure
    )
    if style.startswith("confirmed"):
        golden = functools.partial(confirmed, op, native.golden, style.endswith("wide"))
        native = dataclasses.replace(native, golden=golden)
    if style in ("exact", "confirmed"):
        # The CPU lacks some kernels in narrow dtypes; widening keeps a move exact.
        return dataclasses.replace(native, exact=True), dataclasses.replace(wide, last_resort=True)
    if style.endswith(", wide"):
        return native, wide
    return (wide,) if is_written_out(op) else (wide, dataclasses.replace(native, last_resort=True))


def _resolver(op: OpOverload) -> Callable[[Args, Kwargs, Outputs, Outputs], Resolved] | None:
    return functools.partial(_resolve, op) if rule_for(op).resolve else None


def _resolve(op: OpOverload, args: Args, kwargs: Kwargs, actual: Outputs, golden: Outputs) -> Resolved:
    resolve: Any = rule_for(op).resolve
    return dict(resolve(schemas.bind(op, args, kwargs), actual, golden))


def _golden(op: OpOverload, widen: bool, args: Args, kwargs: Kwargs, context: Context) -> Any:
    args, kwargs = host_arguments(op, args, kwargs, context.width if widen else None, context.actual)
    rule = rule_for(op)
    if rule.golden is not None:
        result = rule.golden(schemas.bind(op, args, kwargs), context.actual)
    elif str(op) in device_only.GOLDENS:
        result = _device_only(op, args, kwargs, context)
    elif op.namespace == "aten":
        result = op(*args, **kwargs)
    else:
        result = _guarded(op)(args, kwargs)
    return _only_defined(op, args, kwargs, result)


def _decomposition(op: OpOverload) -> Callable[..., Any] | None:
    pure = schemas.functional(op) if op.namespace == "aten" else None
    return None if pure is None else schemas.decomposition(pure)


def _decomposed(op: OpOverload, args: Args, kwargs: Kwargs, context: Context) -> Any:
    args, kwargs = host_arguments(op, args, kwargs, context.width, context.actual)
    inputs = {name: value for name, value in kwargs.items() if name not in schemas.out_arguments(op)}
    in_steps: Any = _decomposition(op)
    return _only_defined(op, args, kwargs, in_steps(*args, **inputs))


def _only_defined(op: OpOverload, args: Args, kwargs: Kwargs, result: Any) -> Any:
    """Puts None for the outputs that are the backend's own, or were not asked for."""
    if not isinstance(result, tuple):
        return result
    named, rule = schemas.bind(op, args, kwargs), rule_for(op)
    passed_over = set(rule.private(named) if rule.private else ())
    mask = named.get("output_mask") or named.get("grad_input_mask") or ()
    passed_over |= {place for place, wanted in enumerate(mask) if not wanted and len(mask) == len(result)}
    return tuple(None if place in passed_over else value for place, value in enumerate(result))


@functools.cache
def _guarded(op: OpOverload) -> Callable[[Args, Kwargs], Any]:
    """A custom op may draw random numbers without saying so."""
    return guards.guarded(HostOnly(lambda args, kwargs: op(*args, **kwargs)), is_opaque=True)


def host_arguments(
    op: OpOverload, args: Args, kwargs: Kwargs, width: torch.dtype | None, actual: Outputs
) -> tuple[Args, Kwargs]:
    """Points `device=` at the CPU and widens `dtype=`."""
    if any(isinstance(value, torch.device | torch.Generator) for value in (*args, *kwargs.values())):
        args, kwargs = moved_to("cpu", args, kwargs)
    if width is None:
        return args, kwargs
    named = schemas.bind(op, args, kwargs)
    if "half_to_float" in named:
        args = [False if name == "half_to_float" else value for name, value in zip(named, args, strict=False)]
    is_factory = "layout" in named and not any(isinstance(value, torch.Tensor) for value in args)
    if is_factory and named.get("dtype") is None and tensors.is_inexact(actual[0].dtype):
        kwargs = {**kwargs, "dtype": actual[0].dtype}  # it would use the default dtype
    if any(isinstance(value, torch.dtype) for value in named.values()) or "dtype" in kwargs:
        args, kwargs = tree_map_only(
            torch.dtype, lambda dtype: tensors.widened_dtype(dtype, width), (args, kwargs)
        )
    return args, kwargs


def _device_only(op: OpOverload, args: Args, kwargs: Kwargs, context: Context) -> Any:
    if (
        schemas.family(op) == "_fused_rms_norm"
        and formats.of_dtype(context.actual[0].dtype) is formats.FLOAT64
    ):
        named = schemas.bind(op, args, kwargs)
        args, kwargs = (), {**named, "eps": formats.FLOAT64.eps if named["eps"] is None else named["eps"]}
    try:
        result = device_only.GOLDENS[str(op)](*args, **kwargs)
    except NotImplementedError as error:
        raise NoVerdict(str(error)) from None
    if not isinstance(result, tuple) or "backward" in str(op):
        return result
    # A forward op may leave out what it saves for a backward that will not come.
    saved = zip(result[1:], context.actual[1:], strict=False)
    return (result[0], *(None if made is None or not made.numel() else value for value, made in saved))


def _blank_draw(op: OpOverload, args: Args, kwargs: Kwargs, context: Context) -> Any:
    """Zeros of the right shape and dtype. Drawing on the CPU would move its generator on."""
    if schemas.written(op):
        return torch.zeros_like(context.actual[0])
    args, kwargs = moved_to("meta", args, kwargs)
    if "device" in schemas.bind(op, args, kwargs):
        kwargs = {**kwargs, "device": torch.device("meta")}
    return tree_map(lambda blank: torch.zeros(blank.shape, dtype=blank.dtype), op(*args, **kwargs))


def cropped_logsumexp(args: Args, result: Any) -> Any:
    """Fused attention may pad its logsumexp along the sequence, or give it a last axis of 1."""
    output, logsumexp, *rest = result
    if logsumexp is not None and logsumexp.numel() and logsumexp.dim() >= 3:
        logsumexp = logsumexp.flatten(2)[..., : args[0].shape[-2]]
    return (output, logsumexp, *rest)


_NUDGE_ULPS = 2
_NUDGES = 8


def confirmed(
    op: OpOverload, native: Callable[..., Any], rounds: bool, args: Args, kwargs: Kwargs, context: Context
) -> Any:
    """A discontinuous op's golden must run in the device's dtype, where it may be the very kernel under test.

    So its result stands only where float64 gives the same, or, if the op `rounds` something such as a
    quotient before its jump, could by rounding.
    """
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


def on_whole_storage(op: OpOverload, geometry: Any, args: Args, kwargs: Kwargs, context: Context) -> Any:
    """For an op that indexes the storage, which is given in place of the view that has that geometry."""
    return op(args[0].clone().as_strided(*geometry), *args[1:], **kwargs)
