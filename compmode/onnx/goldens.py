"""The golden of one node."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from compmode.adapters.numpy_arrays import to_torch
from compmode.checks.captured import Args, Context, Kwargs
from compmode.core import formats
from compmode.judge.case import NoVerdict
from compmode.onnx import arrays, ops
from compmode.onnx.model import Node
from compmode.onnx.references import References
from compmode.onnx.runtime import NoResult, Runtime
from compmode.onnx.twins import TWINS


class Golden:
    """Its first run settles which reference answers for the node, and whether the twin speaks for it."""

    def __init__(self, references: References, node: Node, values: Mapping[str, Any]) -> None:
        self._references = references
        self._node = node
        self._values = values
        self._settings = ops.settings(node, values)
        self._by_twin = False
        self.source: Runtime | None = None
        self.rejects_inputs = False  # a reference knows the op, and failed to run it
        self.form: Any = None  # of its first result

    def __call__(self, args: Args, kwargs: Kwargs, context: Context) -> Any:
        given = {
            name: self._values[name] if arg is None or name in self._settings else arg
            for name, arg in zip(self._node.inputs, args, strict=True)
        }
        for name in self._settings:
            if ops.is_float(given[name]):
                given[name] = given[name].astype(np.float64 if context.width == torch.float64 else np.float32)
        if self.source is None:
            outputs = self._first_run(given)
            self.form = arrays.form(outputs)
        elif self._by_twin:
            outputs = self._twin(given)
        else:
            try:
                outputs = self._on(self.source, given)
            except NoResult as failure:
                raise NoVerdict(_cannot(self.source, failure)) from None
        if not self._by_twin:
            return arrays.as_result(outputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def in_dtypes(self, dtypes: Sequence[Any]) -> list[Any]:
        """The reference's outputs as a right runtime would give them."""
        widen = all(dtype is not None for dtype in dtypes)
        given = {n: v.astype(np.float64) if widen and ops.is_float(v) else v for n, v in self._values.items()}
        reasons = []
        for runtime in [self.source] if self.source else self._references.for_node(self._node, self._values):
            try:
                outputs = self._on(runtime, given)
            except NoResult as failure:
                reasons.append(_cannot(runtime, failure))
                self.rejects_inputs |= failure.how == "error"
                continue
            with np.errstate(over="ignore"):
                return [v if d is None else v.astype(d) for v, d in zip(outputs, dtypes, strict=True)]
        raise NoVerdict("; ".join(reasons))

    def _first_run(self, given: Mapping[str, Any]) -> list[Any]:
        try:
            twinned = self._twin(given)
        except Exception:  # it has no twin, or one that lacks this form of the op
            twinned = None
        reasons: list[str] = []
        answer = None
        for runtime in self._references.for_node(self._node, self._values):
            try:
                outputs = self._on(runtime, given)
            except NoResult as failure:
                reasons.append(_cannot(runtime, failure))
                continue
            # Even where it is given doubles, a reference may compute in float32.
            format = formats.narrowest((formats.FLOAT32, arrays.format_of(outputs)))
            if twinned is not None and arrays.agree(outputs, twinned, format):
                self.source, self._by_twin = runtime, True
                return twinned
            if self._references.is_under_test(runtime) and not ops.draws(self._node, self._values):
                reasons.append("its stand-in, onnxruntime, is the runtime under test")
            elif answer is None:
                answer = runtime, outputs
            if answer is not None and twinned is None:
                break
        if answer is None:
            raise NoVerdict("; ".join(reasons))
        self.source = answer[0]
        return answer[1]

    def _on(self, runtime: Runtime, given: Mapping[str, Any]) -> list[Any]:
        arrays.to_numpy(torch.zeros(1))  # with no float input, the judge would take the op to be exact
        plain = {name: arrays.to_numpy(value) for name, value in given.items()}
        outputs = self._references.evaluate(runtime, self._node, plain, self._values)
        if len(outputs) != len(self._node.outputs):
            raise NoResult("error", f"it gave {len(outputs)} of {len(self._node.outputs)} outputs")
        return outputs

    def _twin(self, given: Mapping[str, Any]) -> list[torch.Tensor]:
        twin, proto = TWINS[self._node.standard_op], self._node.proto
        known = {name: v if isinstance(v, torch.Tensor) else to_torch(v) for name, v in given.items()}
        if not (known[proto.input[0]].is_floating_point() or proto.op_type.endswith("Window")):
            raise TypeError("integers are not rounded")
        results = twin(self._node, *(known.get(name) for name in proto.input))
        results = results if isinstance(results, tuple) else (results,)
        return [results[place] for place, name in enumerate(proto.output) if name]


def _cannot(runtime: Runtime, failure: NoResult) -> str:
    name = "ONNX's reference" if runtime.spec == "reference" else runtime.name
    text = str(failure)
    return f"{name} cannot run it ({text if len(text) <= 160 else text[:157] + '...'})"
