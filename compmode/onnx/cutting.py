"""Cuts some nodes out of a model, as a model of their own."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from compmode.onnx.model import Model, Node, boundary, nested

# Shape inference reads the values of shapes, axes and scales, and none of those is large.
_LARGEST_READ = 256
_IR_WITH_PLAIN_INITIALIZERS = 4
_MOST_EMBEDDED_BYTES = 2**30  # a protobuf holds 2 GB


@dataclass(frozen=True)
class Piece:
    proto: onnx.ModelProto
    feeds: dict[str, Any]

    def dtypes(self) -> list[Any]:
        """Of the outputs; None where it is not a tensor, or is not known."""
        kinds = (output.type.tensor_type.elem_type for output in self.proto.graph.output)
        return [helper.tensor_dtype_to_np_dtype(kind) if kind else None for kind in kinds]


def cut(
    model: Model,
    nodes: Sequence[Node],
    values: Mapping[str, Any],
    outputs: Sequence[str],
    static: Collection[str],
    may_fold: bool = False,
) -> Piece:
    """The values in `static` become initializers, since many runtimes want weights and shapes ahead.

    One input is always left, or the runtime would only fold constants, unless it `may_fold`.
    """
    taken = boundary(nodes)
    embedded = [name for name in taken if name in static and isinstance(values[name], np.ndarray)]
    if sum(values[name].nbytes for name in embedded) > _MOST_EMBEDDED_BYTES:
        embedded = [name for name in embedded if values[name].size <= _LARGEST_READ]
    if len(embedded) == len(taken) and not may_fold:
        embedded = embedded[1:]
    feeds = {name: values[name] for name in taken if name not in embedded}

    proto = onnx.ModelProto(ir_version=max(model.proto.ir_version, _IR_WITH_PLAIN_INITIALIZERS))
    graph = proto.graph
    graph.name = nodes[-1].name
    graph.node.extend(node.proto for node in nodes)
    domains = {node.domain for node in nested(graph.node)}
    if any(function.domain in domains for function in model.proto.functions):
        proto.functions.extend(model.proto.functions)
    proto.opset_import.extend(
        helper.make_opsetid(domain, version)
        for domain, version in model.opsets.items()
        if not domain or domain in domains or proto.functions
    )
    large = [name for name in embedded if values[name].size > _LARGEST_READ]
    graph.input.extend(
        helper.make_value_info(name, _type_of(model, name, values[name])) for name in (*feeds, *large)
    )
    graph.initializer.extend(numpy_helper.from_array(values[n], n) for n in embedded if n not in large)
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)

    with contextlib.suppress(shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        proto = shape_inference.infer_shapes(proto, data_prop=True)
    graph = proto.graph
    del graph.input[len(feeds) :]
    graph.initializer.extend(numpy_helper.from_array(values[name], name) for name in large)
    _complete_outputs(model, graph)
    return Piece(proto, feeds)


def _complete_outputs(model: Model, graph: onnx.GraphProto) -> None:
    inferred = {value.name: value.type for value in graph.value_info}
    for output in graph.output:
        if output.name in inferred:
            output.type.CopyFrom(inferred[output.name])
        if output.type.WhichOneof("value") is None and output.name in model.types:
            output.type.CopyFrom(model.types[output.name])
            if output.type.HasField("tensor_type"):
                output.type.tensor_type.ClearField("shape")
        if output.type.WhichOneof("value") is None:
            output.ClearField("type")
        elif not output.type.HasField("tensor_type"):  # an empty sequence or optional does not show its type
            model.types[output.name] = onnx.TypeProto.FromString(output.type.SerializeToString())
    inner = [value for value in graph.value_info if all(value.name != output.name for output in graph.output)]
    del graph.value_info[:]
    graph.value_info.extend(inner)


def _type_of(model: Model, name: str, value: Any) -> onnx.TypeProto:
    declared: onnx.TypeProto = model.types.get(name, onnx.TypeProto())
    if declared.WhichOneof("value") not in (None, "tensor_type"):
        return declared
    if isinstance(value, list) and value:
        element = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value[0].dtype), None)
        return helper.make_sequence_type_proto(element)
    if not isinstance(value, np.ndarray):
        return declared
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
