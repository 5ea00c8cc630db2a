"""Facts read from an op's schema and its kernels."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch._library.custom_ops import CustomOpDef as CustomOpDef
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket

from compmode.compat import private

T = TypeVar("T")

_has_kernel = private("torch._C._dispatch_has_kernel_for_dispatch_key")
_is_dispatched = private("torch._C._dispatch_has_kernel")
_key_for_device = private("torch._C._dispatch_key_for_device")
_takes_numbers = private("torch._C._should_allow_numbers_as_tensors")
_CUSTOM_OPS = private("torch._library.custom_ops.OPDEFS", optional=True) or {}
_resolve_packet = private("torch._C._jit_resolve_packet", optional=True)
_unwatched = private("torch._C._DisableTorchDispatch")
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


def is_collective(op: OpOverload) -> bool:
    return op.namespace in _COLLECTIVES


_COLLECTIVES = frozenset(("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor", "symm_mem"))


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
    for place in strictly_tensors(op):
        if place < len(args) and (dtype := NUMBERS.get(type(args[place]))):
            with _unwatched():
                args = (
                    *args[:place],
                    torch.tensor(args[place], dtype=dtype, device="cpu"),
                    *args[place + 1 :],
                )
    return args


NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


@functools.cache
def strictly_tensors(op: OpOverload) -> tuple[int, ...]:
    """The places of its tensors, unless it is arithmetic, where a number promotes as no tensor does."""
    namespace, _, name = op._schema.name.partition("::")
    only_moves = family(op) in ("to", "_to_copy", "copy", "_conj")
    if namespace == "prims" or (namespace == "aten" and _takes_numbers(name) and not only_moves):
        return ()
    kinds = argument_types(op).values()
    return tuple(place for place, kind in enumerate(kinds) if kind in ("Tensor", "Optional[Tensor]"))


def argument_types(op: OpOverload) -> dict[str, str]:
    return {argument.name: str(argument.type) for argument in op._schema.arguments}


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


def overloads(family: str) -> list[OpOverload]:
    """Those of ATen's op of that name that have kernels, unlike TorchScript's built-in functions."""
    packet = getattr(torch.ops.aten, family, None)
    found = (
        [getattr(packet, name) for name in packet.overloads()] if isinstance(packet, OpOverloadPacket) else []
    )
    return [op for op in found if _is_dispatched(op.name())]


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


def cached_for_aten(look_up: Callable[..., T]) -> Callable[..., T]:
    """For what depends on an op's kernels. A program may register those of its own ops anew at any time."""
    cached = functools.cache(look_up)
    return lambda op, *rest: (cached if op.namespace == "aten" else look_up)(op, *rest)


@cached_for_aten
def may_be_composite(op: OpOverload) -> bool:
    return has_kernel(op, "CompositeImplicitAutograd")


def has_device_kernel(op: OpOverload, device: str) -> bool:
    """Whether it has a kernel that was registered for this type of device alone."""
    return has_kernel(op, _key_for_device(device))


@cached_for_aten
def is_composite(op: OpOverload, device: str) -> bool:
    has_own = has_device_kernel(op, device) or has_kernel(op, "CompositeExplicitAutograd")
    return may_be_composite(op) and not has_own


def decomposition(op: OpOverload) -> Callable[..., Any] | None:
    return (private("torch._decomp:decomposition_table", optional=True) or {}).get(op)


def custom_definition(op: OpOverload) -> Any:
    """The function that `torch.library.custom_op` made it from, if it did."""
    return getattr(_CUSTOM_OPS.get(op._schema.name), "_init_fn", None)


def shares_cpu_kernel(op: OpOverload, device: str) -> bool:
    """Whether a custom op runs the same code on that type of device as on the CPU, as far as can be told."""
    if device == "cpu" or not (has_device_kernel(op, device) or has_device_kernel(op, "cpu")):
        return True
    kernels = getattr(_CUSTOM_OPS.get(op._schema.name), "_backend_fns", {})
    bodies = [_body(kernels.get(name) or kernels.get(None)) for name in (device, "cpu")]
    return bodies[0] is not None and bodies[0] is bodies[1]


def _body(kernel: Any) -> Any:
    """The user's function, inside the wrappers that `register_kernel` puts around it."""
    return kernel and inspect.getclosurevars(inspect.unwrap(kernel)).nonlocals.get("fn")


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
