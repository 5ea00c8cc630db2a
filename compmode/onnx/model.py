"""An ONNX model as a list of named nodes. Weights are read when a node asks for them."""

from __future__ import annotations

import heapq
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from compmode.errors import ConfigError
from compmode.onnx import loading, protos

_CONSTANT_TYPES = {"float": np.float32, "int": np.int64}


@dataclass(frozen=True, eq=False)
class Node:
    proto: onnx.NodeProto
    name: str
    inputs: tuple[str, ...]  # each once, with what its subgraphs take from outside
    outputs: tuple[str, ...]

    @property
    def op(self) -> str:
        return self.proto.op_type

    @property
    def standard_op(self) -> str:
        """Its op type if ONNX's main domain defines it, or else nothing."""
        return self.proto.op_type if not self.proto.domain else ""

    def attribute(self, name: str, default: Any = None) -> Any:
        found = (helper.get_attribute_value(a) for a in self.proto.attribute if a.name == name)
        value = next(found, default)
        return value.decode() if isinstance(value, bytes) else value


class Model:
    def __init__(self, given: str | os.PathLike[str] | onnx.ModelProto) -> None:
        self.proto, self.path = loading.load(given)
        graph = self.proto.graph
        self.opsets = {
            "" if opset.domain == "ai.onnx" else opset.domain: opset.version
            for opset in self.proto.opset_import
        }
        for function in self.proto.functions:
            self.opsets = {opset.domain: opset.version for opset in function.opset_import} | self.opsets
        self.constants: dict[str, Any] = {tensor.name: tensor for tensor in graph.initializer}
        self.constants |= {sparse.values.name: sparse for sparse in graph.sparse_initializer}
        self.inputs = {value.name: value.type for value in graph.input}
        self.outputs = [value.name for value in graph.output]
        # What is declared, and later also what is inferred for sequences and optionals.
        self.types = {value.name: value.type for value in (*graph.value_info, *graph.output, *graph.input)}
        self.nodes = self._in_order(list(self._named_nodes()))

    def constant(self, name: str) -> Any:
        stored = self.constants[name]
        try:
            if isinstance(stored, onnx.SparseTensorProto):
                return self._dense(stored)
            return loading.array_of(stored, self.path)
        except (ValueError, TypeError, OSError, onnx.checker.ValidationError) as error:
            raise ConfigError(f"the weight {name!r} cannot be read: {error}") from None

    def _dense(self, sparse: onnx.SparseTensorProto) -> Any:
        values, indices = (loading.array_of(t, self.path) for t in (sparse.values, sparse.indices))
        dense = np.zeros(math.prod(sparse.dims), values.dtype)
        dense[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), sparse.dims)] = values
        return dense.reshape(tuple(sparse.dims))

    def _named_nodes(self) -> Iterator[Node]:
        taken: set[str] = set()
        for original in self.proto.graph.node:
            for proto in protos.opened(original, self.proto):
                if self._keep_as_constant(proto):
                    continue
                name = stem = protos.name_of(proto)
                while name in taken:
                    name = f"{stem}#{len(taken)}" if name == stem else f"{name}#"
                taken.add(name)
                self._require_inputs(proto, name)
                outputs = tuple(filter(None, proto.output))
                yield Node(self._standalone(proto, name), name, protos.inputs_of(proto), outputs)

    def _require_inputs(self, node: onnx.NodeProto, name: str) -> None:
        try:
            schema = onnx.defs.get_schema(node.op_type, self.opsets.get(node.domain, 1), node.domain)
        except onnx.defs.SchemaError:
            return  # a runtime may know it
        for place, formal in enumerate(schema.inputs[: schema.min_input]):
            if formal.option != formal.option.Optional and len(node.input) <= place:
                raise ConfigError(f"the model is not valid: node {name!r} lacks its input {formal.name}")

    def _keep_as_constant(self, node: onnx.NodeProto) -> bool:
        if node.op_type != "Constant" or node.domain not in ("", "ai.onnx") or len(node.attribute) != 1:
            return False
        value = helper.get_attribute_value(node.attribute[0])
        dtype = _CONSTANT_TYPES.get(node.attribute[0].name.removeprefix("value_").removesuffix("s"))
        if dtype is not None:
            value = numpy_helper.from_array(np.array(value, dtype))
        if not isinstance(value, onnx.TensorProto | onnx.SparseTensorProto) or not node.output:
            return False
        self.constants[node.output[0]] = value
        return True

    def _standalone(self, original: onnx.NodeProto, name: str) -> onnx.NodeProto:
        node = onnx.NodeProto()
        node.CopyFrom(original)
        node.name = name
        if node.domain == "ai.onnx":
            node.domain = ""
        loading.embed_data(protos.tensors_in([node]), self.path)
        return node

    def _in_order(self, nodes: list[Node]) -> list[Node]:
        """The file's order where that is a running order. Converters to float16 often leave it unsorted."""
        given = self.inputs.keys() | self.constants.keys()
        known = given | {name for node in nodes for name in node.outputs}
        for user, names in (
            *((f"node {n.name!r}", n.inputs) for n in nodes),
            ("the graph's output", self.outputs),
        ):
            for name in names:
                if name not in known:
                    raise ConfigError(f"the model is not valid: {user} uses {name!r}, which nothing produces")
        missing = [set(node.inputs) - given for node in nodes]
        readers = defaultdict(list)
        for place, awaited in enumerate(missing):
            for name in awaited:
                readers[name].append(place)
        ready, ordered = [place for place, names in enumerate(missing) if not names], []
        while ready:
            ordered.append(nodes[heapq.heappop(ready)])
            for name in ordered[-1].outputs:
                for place in readers.pop(name, ()):
                    missing[place].remove(name)
                    if not missing[place]:
                        heapq.heappush(ready, place)
        if len(ordered) < len(nodes):
            stuck = next(node for node, names in zip(nodes, missing, strict=True) if names)
            raise ConfigError(f"the model is not valid: node {stuck.name!r} is in or after a cycle")
        return ordered


def with_last_uses(nodes: Sequence[Node], kept: Iterable[str]) -> Iterator[tuple[Node, list[str]]]:
    """Each node, with the values that nothing needs once it has run."""
    last = {name: node for node in nodes for name in (*node.outputs, *node.inputs)}
    for name in kept:
        last.pop(name, None)
    for node in nodes:
        yield node, [name for name in (*node.inputs, *node.outputs) if last.get(name) is node]


def boundary(nodes: Sequence[Node]) -> list[str]:
    """What the nodes take from outside."""
    made = {name for node in nodes for name in node.outputs}
    return list(dict.fromkeys(name for node in nodes for name in node.inputs if name not in made))


def ancestors(nodes: Sequence[Node], outputs: Iterable[str]) -> list[Node]:
    needed, found = set(outputs), []
    for node in reversed(nodes):
        if needed.intersection(node.outputs):
            needed.update(node.inputs)
            found.append(node)
    return found[::-1]
