"""The runtimes that goldens come from, and how one node is run on a runtime."""

from __future__ import annotations

import importlib.util
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from compmode.onnx import arrays, cutting, ops
from compmode.onnx.cutting import Piece
from compmode.onnx.model import Model, Node
from compmode.onnx.runtime import NoResult, Runtime

# At this many input elements, the evaluator's loops in Python take seconds.
_SLOW_ELEMENTS = 100_000
_ON_THE_CPU = ("onnxruntime", "onnxruntime:cpu", "onnxruntime:cpuexecutionprovider")


class References:
    def __init__(self, model: Model, under_test: Runtime, chosen: Any) -> None:
        self._model = model
        self._under_test = under_test
        self.first = Runtime("reference" if chosen is None else chosen, under_test.timeout)
        has_stand_in = self.first.spec == "reference" and importlib.util.find_spec("onnxruntime") is not None
        self.stand_in = Runtime("onnxruntime", under_test.timeout) if has_stand_in else None
        self._too_slow: set[str] = set()

    def __enter__(self) -> References:
        return self

    def __exit__(self, *_: object) -> None:
        for runtime in filter(None, (self.first, self.stand_in)):
            runtime.__exit__()

    def for_node(self, node: Node, values: Mapping[str, Any]) -> list[Runtime]:
        """In the order in which to try them."""
        if self.stand_in is None:
            return [self.first]
        size = sum(getattr(values[name], "size", 0) for name in node.inputs)
        if node.op in self._too_slow:
            return [self.stand_in]
        if node.standard_op in ops.SLOW and size > _SLOW_ELEMENTS:
            return [self.stand_in, self.first]
        return [self.first, self.stand_in]

    def is_under_test(self, runtime: Runtime) -> bool:
        """A stand-in cannot vouch for itself."""
        return runtime is self.stand_in and self._under_test.spec.lower() in _ON_THE_CPU

    def evaluate(
        self, runtime: Runtime, node: Node, given: Mapping[str, Any], like: Mapping[str, Any]
    ) -> list[Any]:
        """Runs the node as wide as `given` is, or as near to that as the runtime can.

        `like` has the same inputs in the model's own dtypes.
        """
        wide = ops.widenable(self._model, node, like)
        own = {
            name: given[name] if name in wide else arrays.cast_like(given[name], like[name])
            for name in node.inputs
        }
        # Floats are fed, so that the judge's many runs find the model already loaded.
        static = [name for name in node.inputs if getattr(like[name], "dtype", None) == np.int64]
        while True:
            try:
                return run_alone(runtime, self._model, node, own, static, reuse=True)
            except NoResult as failure:
                if failure.how == "hang" and runtime is self.first:
                    self._too_slow.add(node.op)
                widened = [name for name in wide if own[name].dtype != like[name].dtype]
                if failure.how == "hang" or not widened:
                    raise
            for name in widened:
                is_double = own[name].dtype == np.float64
                own[name] = arrays.cast(own[name], np.float32 if is_double else like[name].dtype)


def run_alone(
    runtime: Runtime,
    model: Model,
    node: Node,
    values: Mapping[str, Any],
    static: Collection[str],
    reuse: bool = False,
    piece: Piece | None = None,
) -> list[Any]:
    piece = piece or cutting.cut(model, [node], values, node.outputs, static)
    try:
        return runtime.run(piece.proto.SerializeToString(), piece.feeds, reuse=reuse)
    except NoResult as failure:
        is_constant = all(name in static for name in node.inputs)
        if failure.how != "declined" or reuse or not piece.feeds or not is_constant:
            raise
        # Some runtimes can do arithmetic on shapes only as they load a model.
        folded = cutting.cut(model, [node], values, node.outputs, static, may_fold=True)
        try:
            return runtime.run(folded.proto.SerializeToString(), folded.feeds)
        except NoResult:
            raise failure from None
