"""Describes a launch: which buffers it writes, and which of its arguments the golden takes."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

from triton.language import constexpr
from triton.runtime.jit import KernelInterface, TensorWrapper

from compmode.capture.call import Call, Target, source_of
from compmode.checks.captured import Args, Kwargs
from compmode.core import tree
from compmode.frontends import backend_flags, fallback, goldens
from compmode.frontends.libraries.triton.fitting import Fit
from compmode.frontends.operations import Operation
from compmode.judge.case import NoVerdict
from compmode.repro.case import NoReproducer


def _is_wrapper(value: Any) -> bool:
    # By name, since Triton's and Gluon's backends each have their own descriptor, and older versions none.
    return isinstance(value, TensorWrapper | constexpr) or type(value).__name__ == "TensorDescriptor"


def _unwrapped(value: Any) -> Any:
    while _is_wrapper(value):
        value = value.value if isinstance(value, constexpr) else value.base
    return value


def buffers(values: Iterable[Any]) -> list[Any]:
    """The arguments, with tensors and numbers in place of Triton's wrappers for them."""
    return list(tree.replace(list(values), _is_wrapper, lambda _, leaf: _unwrapped(leaf)))


def describe(
    known: Operation, kernel: Any, run: Callable[[], Any], grid: Any, args: Args, kwargs: Kwargs
) -> Call:
    named = _bound(known, args, kwargs)
    wrappers = [leaf for _, leaf in tree.leaves(list(named.values()), _is_wrapper) if _is_wrapper(leaf)]
    given = buffers(named.values())
    call = known.describe(run, given, {})
    golden = known.golden
    if golden is None or not call.variants:
        return call
    try:
        if any(
            isinstance(x, TensorWrapper) or isinstance(getattr(x, "base", 0), TensorWrapper) for x in wrappers
        ):
            raise NoVerdict("an argument is reinterpreted by Triton: pass tensor.view(dtype) instead")
        fit = Fit(known, golden, dict(zip(named, given, strict=True)))
    except NoVerdict as reason:
        return dataclasses.replace(call, variants=(), no_golden=str(reason))
    writes = [given[fit.names.index(name)] for name in fit.written]
    if any(getattr(x, "round_f32_to_tf32", False) for x in wrappers):
        backend_flags.note_tf32_launch()
    options = {name: value for name, value in kwargs.items() if name not in named}
    return dataclasses.replace(
        call,
        # With these, the call's arguments are those of `kernel.run`, which is what a reproducer calls.
        kwargs={**options, "grid": _resolved(grid, named), "warmup": False},
        variants=goldens.variants(fit.golden_of),
        writes=writes,
        unread=[given[fit.names.index(name)] for name in fit.written if name not in fit.taken],
        comparable=lambda compiled: None,
        check_dtypes=None,  # whoever made the buffers chose them
        on_cpu=functools.partial(fallback.wrapped, fit.every_value, given, {}, fit.in_order(given)),
        target=functools.partial(_target, known.name, kernel, bool(wrappers)),
    )


def _bound(known: Operation, args: Args, kwargs: Kwargs) -> dict[str, Any]:
    """The kernel's arguments in its own order, less launch options such as `num_warps`."""
    assert known.parameters is not None
    parameters = known.parameters.parameters
    try:
        bound = known.parameters.bind(*args, **{name: kwargs[name] for name in kwargs if name in parameters})
    except TypeError:  # Triton will say what is wrong
        return {}
    bound.apply_defaults()
    return dict(bound.arguments)


def _resolved(grid: Any, named: dict[str, Any]) -> Any:
    try:
        return tuple(map(int, grid(named) if callable(grid) else grid))
    except Exception:  # Triton will say what is wrong
        return None


def _target(name: str, kernel: Any, has_wrappers: bool) -> Target:
    if has_wrappers:
        raise NoReproducer("an argument is an object of Triton's own")
    source = source_of(kernel.fn)
    found = None if source is None else getattr(sys.modules[source.module], source.name, None)
    path = ""
    while isinstance(found, KernelInterface) and found is not kernel:
        found, path = found.fn, f"{path}.fn"
    if source is None or found is not kernel:
        return Target(name)
    return Target(name, source=source._replace(name=f"{source.name}{path}.run"))
