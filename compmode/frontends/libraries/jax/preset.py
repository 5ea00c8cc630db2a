"""What is wrapped in JAX, and what becomes of compiled code that runs outside any op."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
from jax._src.array import ArrayImpl

from compmode.adapters.libraries.jax import WAYS_ROUND_TRACING, JaxAdapter
from compmode.capture.call import Source
from compmode.checks.captured import Args, Kwargs
from compmode.errors import FastDispatchError
from compmode.frontends.instrumenting import Instrumented
from compmode.frontends.libraries._arrays import interception
from compmode.frontends.libraries._arrays.operation import hidden
from compmode.frontends.libraries._arrays.preset import Preset
from compmode.frontends.libraries._arrays.traits import words
from compmode.frontends.libraries.jax import goldens, lax_goldens
from compmode.frontends.libraries.jax.library import Jax
from compmode.session.session import Session

_MODULES = ("numpy", "nn", "lax", "numpy.linalg", "numpy.fft", "scipy.special", "random")
# lax.reduce and reduce_window know these by identity, so they stay bare and their primitives are checked.
_BY_PRIMITIVE = {
    **{name: name for name in ("add", "mul", "max", "min")},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
}
# They answer questions, move or allocate memory, or call the user's own functions, whose ops should be seen.
_NOT_OPS = words("""
    shape ndim size dtype result_type promote_types can_cast issubdtype isdtype isscalar iscomplexobj
    isrealobj iterable broadcast_shapes einsum_path array_repr array_str save savez load from_dlpack empty
    empty_like printoptions get_printoptions set_printoptions conv_dimension_numbers padtype_to_pads
    with_sharding_constraint item tolist tobytes devices platform block_until_ready is_ready is_deleted
    clone to_device jax.Array.delete copy_to_host_async addressable_data unsafe_buffer_pointer
    on_device_size_in_bytes scan cond switch while_loop fori_loop map associative_scan custom_root
    custom_linear_solve platform_dependent composite vectorize frompyfunc fromfunction apply_along_axis
    apply_over_axes piecewise
""") | {f"jax.lax.{name}" for name in _BY_PRIMITIVE.values()}


def _wrap(patches: Instrumented) -> None:
    for name in _MODULES:
        PRESET.wrap_module(importlib.import_module(f"jax.{name}"))
    for name in _BY_PRIMITIVE.values():
        PRESET.operation(f"jax.lax.{name}", getattr(jax.lax, name), Source("jax.lax", name, ""))
    PRESET.wrap_arrays(ArrayImpl, "jax.Array")
    patches._replace(jax, "eval_shape", _unwatched(jax.eval_shape))
    # Whatever XLA runs, a lone primitive included, is called through an object of this type.
    patches._on_undo(interception.intercept(type(jax.jit(abs)), _run_jitted))


def _unwatched(function: Callable[..., Any]) -> Callable[..., Any]:
    """For tracing that leads to no computation. Flax does it for each parameter that it reads."""
    return functools.wraps(function)(lambda *args, **kwargs: hidden(lambda: function(*args, **kwargs)))


def _run_jitted(session: Session, jitted: Any, run: Callable[[], Any], args: Args, kwargs: Kwargs) -> Any:
    __tracebackhide__ = True
    name = getattr(jitted, "__name__", "a compiled function")
    is_primitive = getattr(jitted, "_apply_primitive", False)
    op = PRESET.operation_of(
        getattr(jax.lax, _BY_PRIMITIVE[name]) if is_primitive and name in _BY_PRIMITIVE else jitted
    )
    if op is not None:
        return session.execute(op.describe(run, args, kwargs))
    if jax.config.jax_disable_jit and hasattr(jitted, "__wrapped__") and not is_primitive:
        return run()
    label = f"jax.lax.{name}_p" if is_primitive else f"jax.jit({name})"
    if session.skips_step(label):
        return run()
    if not interception.is_inside_an_op():
        if not str(getattr(jitted, "__module__", "")).startswith("jax."):
            raise FastDispatchError(
                f"{label} was called in comparison mode: its fused kernels cannot be seen. "
                + WAYS_ROUND_TRACING
            )
        for traced in (x for x in args if isinstance(x, jax.core.Tracer)):
            JaxAdapter().to_host(traced)  # it raises the guard's error
    why = "it ran outside any op with a golden: wrap its caller with compmode.operation"
    return PRESET.unseen(session, label, why, run, args, kwargs)


PRESET = Preset(
    Jax(),
    __name__,
    {
        "jax.numpy": goldens.NUMPY,
        "jax.numpy.linalg": {"norm": goldens.NUMPY["norm"]},
        "jax.nn": goldens.NN,
        "jax.lax": lax_goldens.LAX,
        "jax.scipy.special": goldens.SPECIAL,
        "jax.Array": goldens.METHODS,
        "jax.Array.at": goldens.AT,
    },
    _NOT_OPS,
    _wrap,
)
