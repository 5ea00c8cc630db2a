"""What is wrapped in MLX, and what becomes of its compiled and transformed functions."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from compmode.adapters.libraries.mlx import WAYS_ROUND_TRACING
from compmode.adapters.registry import tensors_in
from compmode.capture.call import Source
from compmode.checks.captured import Args, Kwargs
from compmode.errors import FastDispatchError
from compmode.frontends.instrumenting import Instrumented
from compmode.frontends.libraries._arrays import interception
from compmode.frontends.libraries._arrays.operation import hidden, holds_array
from compmode.frontends.libraries._arrays.preset import Preset
from compmode.frontends.libraries._arrays.traits import words
from compmode.frontends.libraries.mlx import goldens, layer_goldens
from compmode.frontends.libraries.mlx.library import Mlx
from compmode.session.session import Session

# They answer questions, move or allocate memory, or make functions.
_NOT_OPS = words("""
    eval async_eval synchronize item tolist save savez savez_compressed save_safetensors save_gguf load
    from_dlpack empty empty_like depends result_type can_cast issubdtype isdtype broadcast_shapes
    einsum_path export_to_dot compile grad value_and_grad vmap checkpoint enable_compile disable_compile
    seed default_device set_default_device default_stream set_default_stream new_stream stream
""")


def _wrap(patches: Instrumented) -> None:
    function_type, transformed_type = type(mx.eval), type(mx.vmap(abs))
    for module in (mx, mx.fast, mx.linalg, mx.fft, mx.random):
        PRESET.wrap_module(module)
    PRESET.wrap_arrays(mx.array, "mlx.core.array")
    patches._on_undo(interception.intercept(function_type, _run_function))
    patches._on_undo(interception.intercept(transformed_type, _run_transformed))


def _run_function(session: Session, function: Any, run: Callable[[], Any], args: Args, kwargs: Kwargs) -> Any:
    """One held since before it was wrapped, as a pooling layer holds `mx.max`, or a custom kernel."""
    __tracebackhide__ = True
    op = PRESET.operation_of(function)
    if op is not None:
        return session.execute(op.describe(run, args, kwargs))
    result, name = run(), function.__name__
    if name in _NOT_OPS or not holds_array(PRESET.library, result):
        return result
    why = "it has no golden: wrap its caller with compmode.operation"
    return PRESET.unseen(
        session, f"{function.__module__ or 'mlx'}.{name or 'kernel'}", why, lambda: result, args, kwargs
    )


def _run_transformed(
    session: Session, function: Any, run: Callable[[], Any], args: Args, kwargs: Kwargs
) -> Any:
    """What `compile`, `grad`, `vmap` or `checkpoint` made. Nothing says which, but the way it runs does."""
    __tracebackhide__ = True
    name = getattr(function, "__name__", "a function")
    if str(getattr(function, "__module__", "")).startswith("mlx.nn.layers."):
        op = PRESET.operation(f"mlx.nn.{name}", function, Source("mlx.nn", name, ""))
        return session.execute(op.describe(run, args, kwargs))
    label = f"mlx.transformed({name})"
    if session.skips_step(label):
        return run()
    if interception.is_inside_an_op():
        return PRESET.unseen(session, label, "it is inside an op that is not checked", run, args, kwargs)
    before = _calls_seen(session)
    result = run()
    if _calls_seen(session) == before:
        raise FastDispatchError(
            f"the compiled function {name} was called in comparison mode: its fused kernels cannot be seen. "
            + WAYS_ROUND_TRACING
        )
    if not hidden(lambda: _has_work_left(result)):
        return result
    why = "only its forward ops are seen: check the gradient function as one op with compmode.operation"
    return PRESET.unseen(session, label, why, lambda: result, args, kwargs)


def _calls_seen(session: Session) -> int:
    return session.run.checked + sum(entry.count for entry in session.run.unchecked)


def _has_work_left(result: Any) -> bool:
    """A checked op's output has been evaluated, so what is still lazy was not checked."""
    graph = io.StringIO()
    mx.export_to_dot(graph, *(x for x in tensors_in(result) if isinstance(x, mx.array)))
    return "->" in graph.getvalue()


PRESET = Preset(
    Mlx(),
    __name__,
    {
        "mlx.core": {**goldens.CORE, **layer_goldens.CORE},
        "mlx.core.linalg": {"norm": goldens.CORE["norm"]},
        "mlx.core.fast": layer_goldens.FAST,
        "mlx.nn": layer_goldens.NN,
        "mlx.core.array": goldens.METHODS,
        "mlx.core.array.at": goldens.AT,
    },
    _NOT_OPS,
    _wrap,
)
