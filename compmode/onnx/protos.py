"""Walks and rewrites ONNX nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import onnx
from onnx import helper, inliner


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def nested(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes, and those of their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from nested(graph.node)


def tensors_in(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    for node in nested(nodes):
        for attribute in node.attribute:
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
        for graph in subgraphs(node):
            yield from graph.initializer


def inputs_of(node: onnx.NodeProto) -> tuple[str, ...]:
    """With the values that its subgraphs take from outside."""
    names = list(node.input)
    for graph in subgraphs(node):
        own = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in inputs_of(inner)] + [v.name for v in graph.output]
        names += [name for name in used if name not in own]
    return tuple(dict.fromkeys(filter(None, names)))


def name_of(node: onnx.NodeProto) -> str:
    """An unnamed node goes by its first output, which a model viewer can search for."""
    return node.name or next(filter(None, node.output), node.op_type)


def opened(node: onnx.NodeProto, model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """The node; or for a call of one of the model's functions, the body's nodes, named `call/node`."""
    key = (node.domain, node.op_type, node.overload)
    function = next((f for f in model.functions if (f.domain, f.name, f.overload) == key), None)
    if function is None:
        return [node]
    versions = {opset.domain: opset.version for opset in model.opset_import}
    if any(versions.get(opset.domain, opset.version) != opset.version for opset in function.opset_import):
        return [node]
    # One level at a time, so that each name holds the path of calls.
    alone = onnx.ModelProto(
        ir_version=model.ir_version, opset_import=model.opset_import, functions=[function]
    )
    alone.graph.node.append(node)
    given = {attribute.name for attribute in node.attribute}
    alone.graph.node[0].attribute.extend(a for a in function.attribute_proto if a.name not in given)
    outer = {*inputs_of(node), *node.output, ""}
    alone.graph.input.extend(helper.make_empty_tensor_value_info(name) for name in inputs_of(node))
    body = list(inliner.inline_local_functions(alone).graph.node)
    scope = next(filter(None, node.output), name_of(node))
    for inner, written in zip(body, function.node, strict=True):
        inner.name = f"{name_of(node)}/{name_of(written)}"
        _rename(inner, lambda name: name if name in outer else f"{scope}/{name}")
    return [leaf for inner in body for leaf in opened(inner, model)]


def _rename(top: onnx.NodeProto, new: Callable[[str], str]) -> None:
    for node in nested([top]):
        node.input[:], node.output[:] = map(new, list(node.input)), map(new, list(node.output))
        for graph in subgraphs(node):
            for value in (*graph.input, *graph.output, *graph.value_info):
                value.name = new(value.name)
            for tensor in graph.initializer:
                tensor.name = new(tensor.name)
