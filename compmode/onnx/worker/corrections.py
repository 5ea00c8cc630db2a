"""ONNX's ReferenceEvaluator, with the ops replaced in which it departs from the specification."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
import onnx
from onnx import helper, inliner
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnx.reference.ops.op_dequantize_linear import DequantizeLinear_19

from compmode.onnx.model import nested

_USUAL_ACTIVATIONS = {"GRU": [b"Sigmoid", b"Tanh"], "LSTM": [b"Sigmoid", b"Tanh", b"Tanh"]}


def evaluator(model: onnx.ModelProto) -> Any:
    if model.functions:  # it would not use the corrected ops inside them
        model = inliner.inline_local_functions(model)
    for opset in model.opset_import:
        opset.domain = "" if opset.domain == "ai.onnx" else opset.domain
    version = next((opset.version for opset in model.opset_import if not opset.domain), 0)
    corrected: list[type[OpRun]] = [Loop, Erf, Optional]
    corrected += [Softmax, LogSoftmax, Hardmax, Unsqueeze] if version < 13 else []
    corrected += [BatchNormalization] if 7 <= version < 14 else []
    corrected += [DequantizeLinear] if version < 19 else []
    for node in nested(model.graph.node):
        _refuse_what_it_ignores(node)
        _spell_out(node, version)
    return ReferenceEvaluator(model, new_ops=corrected)


def _refuse_what_it_ignores(node: onnx.NodeProto) -> None:
    if node.op_type not in ("RNN", "GRU", "LSTM"):
        return
    given = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    ignored = [name for name in ("clip", "input_forget") if given.get(name)]
    ignored += ["sequence_lens"] if any(node.input[4:5]) else []
    usual = _USUAL_ACTIVATIONS.get(node.op_type)
    ignored += ["activations"] if usual and given.get("activations", usual) not in (usual, usual * 2) else []
    if ignored:
        raise NotImplementedError(f"it ignores the {ignored[0]} of {node.op_type}")


def _spell_out(node: onnx.NodeProto, version: int) -> None:
    """The evaluator knows only the later forms of these."""
    if node.op_type == "Scatter":
        node.op_type = "ScatterElements"
    if node.op_type == "RoiAlign" and version < 16:
        node.attribute.append(helper.make_attribute("coordinate_transformation_mode", "output_half_pixel"))


class DequantizeLinear(DequantizeLinear_19):
    """The evaluator lacks the earlier versions, which only have fewer types."""

    op_schema = onnx.defs.get_schema("DequantizeLinear", 19)


class Optional(OpRun):
    """The evaluator's puts the value in a list, which its other ops do not expect."""

    def _run(self, value: Any = None, **_: Any) -> Any:
        return (value,)

    def _check_and_fix_outputs(self, res: Any) -> Any:
        return res  # None is an empty optional


class _OverRows(OpRun):
    """Before opset 13 these ops flatten their input to a matrix at `axis`, which is 1 by default."""

    def _run(self, x: Any, **_: Any) -> Any:
        axis = next((attribute.i for attribute in self.onnx_node.attribute if attribute.name == "axis"), 1)
        if not x.size:
            return (x,)
        rows = x.reshape(math.prod(x.shape[:axis]), -1).astype(np.float64)
        return (self._of_rows(rows - rows.max(1, keepdims=True)).reshape(x.shape).astype(x.dtype),)

    def _of_rows(self, shifted: Any) -> Any:
        raise NotImplementedError


class Softmax(_OverRows):
    def _of_rows(self, shifted: Any) -> Any:
        powers = np.exp(shifted)
        return powers / powers.sum(1, keepdims=True)


class LogSoftmax(_OverRows):
    def _of_rows(self, shifted: Any) -> Any:
        return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


class Hardmax(_OverRows):
    def _of_rows(self, shifted: Any) -> Any:
        return np.arange(shifted.shape[1]) == shifted.argmax(1, keepdims=True)


class Unsqueeze(OpRun):
    """Before opset 13, the evaluator's inserts one axis after another, so their order matters."""

    def _run(self, x: Any, axes: Any = (), **_: Any) -> Any:
        return (np.expand_dims(x, tuple(axes)),)


class BatchNormalization(OpRun):
    """Before opset 14, one output means inference. The evaluator mixes in the batch's statistics."""

    def _run(self, x: Any, *statistics: Any, epsilon: float = 1e-5, **_: Any) -> Any:
        if any(self.onnx_node.output[1:]):
            raise NotImplementedError("BatchNormalization in training mode before opset 14")
        scale, bias, mean, variance = (s.reshape(s.shape + (1,) * (x.ndim - 1 - s.ndim)) for s in statistics)
        return (((x - mean) / np.sqrt(variance + epsilon) * scale + bias).astype(x.dtype),)


class Erf(OpRun):
    """The evaluator's rounds to float32, whatever it is given."""

    def _run(self, x: Any) -> Any:
        values = np.fromiter(map(math.erf, x.ravel().tolist()), np.float64, x.size)
        return (values.reshape(x.shape).astype(x.dtype),)


class Loop(OpRun):
    """The evaluator's runs no iteration if the condition is left out, and stacks scan outputs as rows."""

    def need_context(self) -> bool:
        return True

    def _run(
        self,
        count: Any = None,
        condition: Any = None,
        *carried: Any,
        context: Any = None,
        body: Any,
        **_: Any,
    ) -> Any:
        going, state = np.array(True) if condition is None else condition, list(carried)
        scans: list[list[Any]] = [[] for _ in body.output_names[1 + len(state) :]]
        outer = {name: value for name, value in (context or {}).items() if name not in body.rt_inits_}
        for index in itertools.count() if count is None else range(count.item()):
            if not going:
                break
            inputs = zip(body.input_names, (np.array(index, np.int64), going, *state), strict=True)
            next_going, *results = body.run(None, {**outer, **dict(inputs)})
            if condition is None and not next_going:
                raise NotImplementedError(
                    "runtimes differ on a Loop with no condition whose body says to stop"
                )
            going, state = next_going, results[: len(state)]
            for scan, value in zip(scans, results[len(state) :], strict=True):
                scan.append(value)
        kinds = body.output_types[1 + len(state) :]
        return (*state, *(np.stack(s) if s else _empty(kind) for s, kind in zip(scans, kinds, strict=True)))


def _empty(kind: onnx.TypeProto) -> Any:
    tensor = kind.tensor_type
    shape = [0, *(dim.dim_value for dim in tensor.shape.dim)]
    return np.empty(shape, helper.tensor_dtype_to_np_dtype(tensor.elem_type))
