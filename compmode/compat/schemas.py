"""Facts read from an op's schema and its kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef as CustomOpDef
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket

from compmode.compat import private

_has_kernel = private("torch._C._dispatch_has_kernel_for_dispatch_key")
_key_for_device = private("torch._C._dispatch_key_for_device")
_takes_numbers = private("torch._C._should_allow_numbers_as_tensors")
_CUSTOM_OPS = private("torch._library.custom_ops.OPDEFS", optional=True) or {}
_resolve_packet = private("torch._C._jit_resolve_packet", optional=True)
_METHODS = private("torch._C.TensorBase")


@functools.cache
def family(op: OpOverload) -> str:
    """The name that an ATen op shares with its overloads and in-place form: "add" for `add_.Tensor`."""
    namespace, _, name = op._schema.name.partition("::")
    if namespace != "aten":
        return f"{namespace}::{name}"
    return name if name.endswith("__") else name.removesuffix("_")


def is_view(op: OpOverload) -> bool:
    return op.is_view or family(op) == "_unsafe_view"


def _is_written(argument: Any) -> bool:
    return bool(argument.alias_info and argument.alias_info.is_write)


@functools.cache
def written(op: OpOverload) -> tuple[str, ...]:
    return tuple(argument.name for argument in op._schema.arguments if _is_written(argument))


@functools.cache
def out_arguments(op: OpOverload) -> tuple[str, ...]:
    return tuple(a.name for a in op._schema.arguments if a.kwarg_only and _is_written(a))


def bind(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument by name, with the defaults filled in."""
    return {
        name: args[place] if place < len(args) else kwargs.get(name, default)
        for place, (name, default) in enumerate(_defaults(op))
    }


@functools.cache
def _defaults(op: OpOverload) -> tuple[tuple[str, Any], ...]:
    return tuple((argument.name, argument.default_value) for argument in op._schema.arguments)


def with_tensors(op: OpOverload, args: Sequence[Any]) -> Sequence[Any]:
    """A mode is handed a number where a kernel passed it on as a tensor, and few ops take it back so."""
    places = [place for place in _strictly_tensors(op) if place < len(args) and type(args[place]) in _NUMBERS]
    return (
        [
            torch.tensor(arg, dtype=_NUMBERS[type(arg)]) if place in places else arg
            for place, arg in enumerate(args)
        ]
        if places
        else args
    )


_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


@functools.cache
def _strictly_tensors(op: OpOverload) -> tuple[int, ...]:
    if op.namespace != "aten" or _takes_numbers(op._schema.name.partition("::")[2]):
        return ()
    return tuple(
        place for place, argument in enumerate(op._schema.arguments) if str(argument.type) == "Tensor"
    )


def call(op: OpOverload, named: Mapping[str, Any], /, **changes: Any) -> Any:
    """The inverse of `bind`."""
    values = {**named, **changes}
    arguments = op._schema.arguments
    return op(
        *(values[a.name] for a in arguments if not a.kwarg_only),
        **{a.name: values[a.name] for a in arguments if a.kwarg_only},
    )


@functools.cache
def functional(op: OpOverload) -> OpOverload | None:
    """The overload that returns what an in-place or `out=` op writes, if there is one."""
    if not written(op):
        return op
    if op.namespace != "aten" or not (out_arguments(op) or written(op) == ("self",)):
        return None
    wanted = [(a.name, str(a.type)) for a in op._schema.arguments if a.name not in out_arguments(op)]
    packet = getattr(torch.ops.aten, family(op), None)
    for name in packet.overloads() if packet else ():
        candidate: OpOverload = getattr(packet, name)
        if not written(candidate) and [(a.name, str(a.type)) for a in candidate._schema.arguments] == wanted:
            return candidate
    return None


def named(name: str) -> Any:
    """The op that prints so, such as "aten.mm.default"."""
    return functools.reduce(getattr, name.split("."), torch.ops)


def overload_for(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> OpOverload | None:
    """The overload that a call of this op or packet goes to. None for other functions, or if none fits."""
    if isinstance(op, OpOverloadPacket) and _resolve_packet is not None:
        try:
            op = getattr(op, _resolve_packet(op._qualified_op_name, *args, **kwargs))
        except RuntimeError:
            return None
    return op if isinstance(op, OpOverload) else None


@functools.cache
def argument_names(op: OpOverload) -> tuple[str, ...]:
    return tuple(name for name, _ in _defaults(op))


def tensor_argument_count(op: OpOverload) -> int:
    return sum("Tensor" in str(argument.type) for argument in op._schema.arguments)


def returns_nothing(op: OpOverload) -> bool:
    return not op._schema.returns


def has_kernel(op: OpOverload | str, dispatch_key: str) -> bool:
    try:
        return bool(_has_kernel(op if isinstance(op, str) else op.name(), dispatch_key))
    except RuntimeError:  # an op or a key that the dispatcher does not know
        return False


def kernel(op: OpOverload, dispatch_key: str) -> Callable[..., Any]:
    return functools.partial(op._op_dk, getattr(torch._C.DispatchKey, dispatch_key))


@functools.cache
def is_composite(op: OpOverload, device: str) -> bool:
    own = (_key_for_device(device), "CompositeExplicitAutograd")
    return has_kernel(op, "CompositeImplicitAutograd") and not any(has_kernel(op, key) for key in own)


def decomposition(op: OpOverload) -> Callable[..., Any] | None:
    return (private("torch._decomp:decomposition_table", optional=True) or {}).get(op)


def custom_definition(op: OpOverload) -> Any:
    """The function that `torch.library.custom_op` made it from, if it did."""
    return getattr(_CUSTOM_OPS.get(op._schema.name), "_init_fn", None)


# Python's own bindings of the commonest ops take the same arguments at a third of the cost.
BINDINGS: dict[str, Callable[..., Any]] = {
    **{f"aten.{name}.default": getattr(_METHODS, name) for name in ("view", "t", "permute", "unsqueeze")},
    **{f"aten.{name}.default": getattr(torch, name) for name in ("addmm", "mm", "bmm")},
    "aten.transpose.int": _METHODS.transpose,
    "aten.add.Tensor": torch.add,
    "aten.mul.Tensor": torch.mul,
}


def quickest(op: OpOverload) -> Callable[..., Any]:
    return BINDINGS.get(str(op), op._op)


def draws_random(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Attention and RNN ops are tagged as random, yet draw nothing unless they drop out."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    named = bind(op, args, kwargs)
    if any(named.get(switch) is False for switch in ("train", "training")):
        return False
    return all(named.get(rate) != 0 for rate in ("dropout_p", "dropout"))
