"""A second look at a conformance case that missed its stored output, which is only one right answer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnx

from compmode.capture.call import Call
from compmode.checks.captured import Variant
from compmode.compat import dispatch
from compmode.core import formats
from compmode.judge import drift
from compmode.judge.case import Right, Unchecked, Verdict
from compmode.onnx import arrays, choices, ops
from compmode.onnx.goldens import Golden
from compmode.onnx.model import Model
from compmode.onnx.references import References
from compmode.onnx.runtime import Runtime
from compmode.onnx.stepping import quiet_verdict


def recheck(
    runtime: Runtime, proto: onnx.ModelProto, feeds: Mapping[str, Any], actual: list[Any], expected: list[Any]
) -> Verdict:
    """For a conformance case that missed its stored output, which is only one right answer."""
    given_dtypes, dtypes = ([getattr(value, "dtype", None) for value in side] for side in (actual, expected))
    if arrays.form(actual) != arrays.form(expected) or list(map(str, given_dtypes)) != list(map(str, dtypes)):
        return Unchecked("its outputs have other shapes or dtypes")
    model = Model(proto)
    if len(model.nodes) != 1 or not all(name in feeds for name in model.nodes[0].inputs):
        return Unchecked("it is not a single node")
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
        return Unchecked("neither rounding nor chance could explain it")
    with References(model, runtime, None) as references, dispatch.on_host():
        exact = ops.is_exact(node, given, dtypes)
        variant = Variant(Golden(references, node, given), exact=exact, resolve=resolve, pure=True)
        args = [value if arrays.is_readable(value) else None for value in given.values()]
        call = Call(node.op, args, {}, lambda: arrays.as_result(actual), [variant], node=node.name)
        verdict = quiet_verdict(call)
    how = "another random stream" if draws else "within rounding"
    return Right(overruled=how) if isinstance(verdict, Right) else verdict
