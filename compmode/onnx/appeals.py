"""A second look at a conformance case that missed its stored output, which is only one right answer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnx

from compmode.capture.call import Call
from compmode.checks.captured import Variant
from compmode.compat import dispatch
from compmode.config.options import Options
from compmode.core import formats
from compmode.judge import drift
from compmode.onnx import arrays, choices, ops
from compmode.onnx.goldens import Golden
from compmode.onnx.groups import quiet_session
from compmode.onnx.model import Model
from compmode.onnx.references import References
from compmode.onnx.runtime import Runtime


def appeal(
    runtime: Runtime,
    proto: onnx.ModelProto,
    feeds: Mapping[str, Any],
    actual: list[Any],
    expected: list[Any],
) -> str:
    """Why the outputs are right after all, or nothing."""
    dtypes = [getattr(value, "dtype", None) for value in expected]
    if arrays.form(actual) != arrays.form(expected) or [
        str(getattr(v, "dtype", None)) for v in actual
    ] != list(map(str, dtypes)):
        return ""
    model = Model(proto)
    if len(model.nodes) != 1 or not all(name in feeds for name in model.nodes[0].inputs):
        return ""
    node = model.nodes[0]
    given = {name: feeds[name] for name in node.inputs}
    resolve = choices.resolver_for(node, model.opsets.get("", 0), given, dtypes)
    format = arrays.format_of([*given.values(), *expected])
    # The reference is sometimes wrong itself, so it may excuse only an error of rounding's size.
    is_near = all(
        arrays.agree(one, other, formats.EXACT) or arrays.error(one, other, format)[0] <= drift.limit(format)
        for one, other in zip(actual, expected, strict=True)
    )
    draws = ops.draws(node, given)
    if not (resolve if draws else is_near):
        return ""
    session = quiet_session(Options())
    with References(model, runtime, None) as references, dispatch.on_host():
        variant = Variant(
            Golden(references, node, given),
            exact=ops.is_exact(node, given, dtypes),
            resolve=resolve,
            pure=True,
        )
        args = [value if arrays.is_readable(value) else None for value in given.values()]
        session.execute(Call(node.op, args, {}, lambda: arrays.as_result(actual), [variant], node=node.name))
    session.close()
    return "" if not session.run.ok else "another random stream" if draws else "within rounding"
