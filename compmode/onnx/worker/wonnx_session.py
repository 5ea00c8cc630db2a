"""wonnx takes and gives flat lists, needs a static shape on every value, and panics to say no."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import wonnx
from onnx import helper, parser, shape_inference

from compmode.onnx.worker.runtimes import Declined, Feeds, Runner

_PROBE = '<ir_version: 8, opset_import: ["": 13]> probe (float[4] x) => (float[4] y) { y = Relu(x) }'
_FORWARDING = ("Dropout", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_REFUSAL = "on an `Err` value: "


def require_adapter() -> None:
    try:
        wonnx.Session.from_bytes(parser.parse_model(_PROBE).SerializeToString())
    except BaseException as panic:
        raise Declined(
            f"it found no GPU ({panic}). For software Vulkan, install mesa-vulkan-drivers and libvulkan1"
        ) from None


def runner(model: onnx.ModelProto, as_it_is: bool) -> Runner:
    if not as_it_is and model.graph.node[0].op_type in _FORWARDING:
        _copy_the_input(model.graph)

    def run(feeds: Feeds) -> Sequence[Any]:
        if any(getattr(value, "dtype", None) != np.float32 for value in feeds.values()):
            raise Declined("wonnx's Python binding takes only float32 tensors")
        shaped = _with_static_shapes(model, feeds)
        try:
            session = wonnx.Session.from_bytes(shaped.SerializeToString())
            results = session.run({name: value.ravel().tolist() for name, value in feeds.items()})
        except BaseException as panic:
            if _REFUSAL in str(panic):  # an error that the binding unwrapped
                raise Declined(str(panic).partition(_REFUSAL)[2]) from None
            raise
        return [_as_declared(results[output.name], output.type.tensor_type) for output in shaped.graph.output]

    return run


def _copy_the_input(graph: onnx.GraphProto) -> None:
    """wonnx cannot hand an input's buffer straight out. Only cutting such a node out asks that of it."""
    name = graph.node[0].input[0]
    if any(value.name == name for value in graph.input):
        graph.node[0].input[0] = f"{name} copied"
        graph.node.insert(0, helper.make_node("Cast", [name], [f"{name} copied"], to=onnx.TensorProto.FLOAT))


def _with_static_shapes(model: onnx.ModelProto, feeds: Feeds) -> onnx.ModelProto:
    for value in model.graph.input:
        if value.name in feeds:
            value.type.CopyFrom(
                helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, feeds[value.name].shape)
            )
    shaped = shape_inference.infer_shapes(model, data_prop=True)
    for output in shaped.graph.output:
        tensor = output.type.tensor_type
        if not tensor.HasField("shape") or not all(dim.HasField("dim_value") for dim in tensor.shape.dim):
            raise Declined(f"wonnx needs static shapes, and that of {output.name!r} cannot be inferred")
    return shaped


def _as_declared(values: list[float], declared: onnx.TypeProto.Tensor) -> Any:
    array = np.array(values).astype(helper.tensor_dtype_to_np_dtype(declared.elem_type))
    shape = [dim.dim_value for dim in declared.shape.dim]
    count = int(np.prod(shape))
    if count < array.size <= 4:  # its smallest buffer holds four values
        array = array[:count]
    return array.reshape(shape) if array.size == count else array
