"""Small models, and backends that are onnxruntime with a fault planted. Workers import this file."""

import os
import time

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper, parser
from onnx.backend.base import Backend, BackendRep


def model(text, opset=18, imports="", **weights):
    """From ONNX's text format. A node is named by a `[name]` before it."""
    made = parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}{imports}]> {text}')
    made.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    return made


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def chain(dtype="float"):
    wide = {"float": np.float32, "float16": np.float16}[dtype]
    return model(
        f"""chain ({dtype}[8, 16] x) => ({dtype}[8, 16] y) {{
            [project] a = MatMul(x, w)
            [shift] b = Add(a, bias)
            [squash] c = Tanh(b)
            [gate] d = Mul(c, x)
            [flip] e = Neg(d)
            [normalize] y = Softmax(e)
        }}""",
        w=normal(16, 16, dtype=wide) / 4,
        bias=normal(16, dtype=wide),
    )


class _Prepared(BackendRep):
    def __init__(self, backend, proto):
        self.backend, self.proto = backend, proto
        self.session = onnxruntime.InferenceSession(proto.SerializeToString())

    def run(self, inputs, **kwargs):
        names = [value.name for value in self.session.get_inputs()]
        outputs = self.session.run(None, dict(zip(names, inputs, strict=True)))
        return self.backend.spoil([node.op_type for node in self.proto.graph.node], outputs)


class Healthy(Backend):
    @classmethod
    def prepare(cls, proto, device="CPU", **kwargs):
        cls.rewrite(proto.graph)
        return _Prepared(cls, proto)

    @classmethod
    def rewrite(cls, graph):
        pass

    @classmethod
    def spoil(cls, ops, outputs):
        return outputs


def scale_output(graph, node, factor, cast=True):
    name = node.output[0]
    node.output[0] = f"{name} unscaled"
    graph.initializer.append(numpy_helper.from_array(np.array(factor, np.float32), f"{name} factor"))
    op, operands = (
        ("CastLike", [f"{name} factor", node.output[0]]) if cast else ("Identity", [f"{name} factor"])
    )
    graph.node.append(helper.make_node(op, operands, [f"{name} cast"]))
    graph.node.append(helper.make_node("Mul", [node.output[0], f"{name} cast"], [name]))


def scaling(op, factor):
    """A backend whose `op` is off by a factor."""

    class Scaling(Healthy):
        @classmethod
        def rewrite(cls, graph):
            for node in [node for node in graph.node if node.op_type == op]:
                scale_output(graph, node, factor)

    return Scaling


def fusing(first, second, factor):
    """A backend that is wrong only where it can fuse the two ops; with no factor, it aborts there."""

    class Fusing(Healthy):
        @classmethod
        def rewrite(cls, graph):
            hidden = {node.output[0] for node in graph.node if node.op_type == first}
            hidden -= {output.name for output in graph.output}
            for node in [n for n in graph.node if n.op_type == second and hidden.intersection(n.input)]:
                scale_output(graph, node, factor) if factor else os.abort()

    return Fusing


def spoiling(op, change):
    """A backend that changes the first output of a model that has `op`."""

    class Spoiling(Healthy):
        @classmethod
        def spoil(cls, ops, outputs):
            return [change(outputs[0]), *outputs[1:]] if op in ops else outputs

    return Spoiling


class WrongTanh(Healthy):
    @classmethod
    def rewrite(cls, graph):
        for node in [node for node in graph.node if node.op_type == "Tanh"]:
            scale_output(graph, node, 1.01, cast=False)


class Fragile(Healthy):
    """Fails in another way at each of four ops."""

    @classmethod
    def spoil(cls, ops, outputs):
        if "Add" in ops:
            print("heap corrupted", flush=True)
            os.abort()
        if "Tanh" in ops:
            time.sleep(600)
        if "Mul" in ops:
            raise NotImplementedError("no kernel for Mul")
        if "Neg" in ops:
            raise RuntimeError("out of registers")
        return outputs
