"""Keeps what is known of a kernel on the kernel itself, which stays the object that Triton made."""

from __future__ import annotations

from typing import Any

from triton.runtime.jit import KernelInterface

from compmode.frontends import operations, wrappers
from compmode.frontends.operations import Operation


def innermost(kernel: Any) -> Any:
    """The `triton.jit` function under any autotuners and heuristics."""
    while isinstance(kernel.fn, KernelInterface):
        kernel = kernel.fn
    return kernel


def attach(kernel: Any, operation: Operation) -> None:
    innermost(kernel)._compmode_operation = wrappers.by_name[operation.name] = operation


def known(kernel: Any) -> Operation:
    kernel = innermost(kernel)
    # The second is for `operation` below `triton.jit`.
    found = vars(kernel).get("_compmode_operation") or wrappers.operation_of(kernel.fn)
    if found is not None:
        return found
    name, parameters = operations.default_name(kernel.fn), operations.signature(kernel.fn)
    named = wrappers.by_name.get(name)
    if (
        named is not None
        and isinstance(named.function, KernelInterface)
        and innermost(named.function) is kernel
    ):
        named.parameters = parameters  # `instrument` saw only those of the kernel's `__call__`
        return named
    return Operation(name, parameters, function=kernel.fn)
