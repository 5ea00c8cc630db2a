"""A culprit as a small model with its data, in the layout of ONNX's own tests."""

from __future__ import annotations

import string
from collections.abc import Sequence
from typing import Any

import onnx
from onnx import helper, numpy_helper

from compmode.capture.call import Bundle
from compmode.onnx.cutting import Piece
from compmode.onnx.references import References
from compmode.onnx.runtime import Runtime
from compmode.session.session import Session

# Only literals are filled in, so no name in a model can become code.
_TEST = string.Template('''"""Runs the model in the folder of this file's name."""

from pathlib import Path

import compmode.onnx

CASE = Path(__file__).with_suffix("")
RUNTIME = $runtime
REFERENCE = $reference


def test_model():
    assert "" not in (RUNTIME, REFERENCE), "put your backend in place of the empty name above"
    run = compmode.onnx.compare(
        CASE / "model.onnx", CASE, runtime=RUNTIME, reference=REFERENCE, on_mismatch="raise", report=False,
        timeout=$timeout, precision=$precision
    )
    assert run.ok, run.summary()
''')


def bundle(
    piece: Piece, expected: Sequence[Any] | None, runtime: Runtime, references: References, session: Session
) -> Bundle:
    """`expected` is None if no reference can run the model."""
    model = onnx.ModelProto()
    model.CopyFrom(piece.proto)
    files = {}
    for place, value in enumerate(value for value in model.graph.input if value.name in piece.feeds):
        files[f"test_data_set_0/input_{place}.pb"] = _serialized(value, piece.feeds[value.name])
    for place, (value, array) in enumerate(zip(model.graph.output, expected or (), strict=False)):
        if hasattr(array, "dtype") and not value.type.tensor_type.HasField(
            "shape"
        ):  # the checker wants a rank
            kind = helper.np_dtype_to_tensor_dtype(array.dtype)
            value.type.CopyFrom(helper.make_tensor_type_proto(kind, [None] * array.ndim))
        files[f"test_data_set_0/output_{place}.pb"] = _serialized(value, array)
    files["model.onnx"] = model.SerializeToString()
    test = _TEST.substitute(
        runtime=repr(runtime.spec),
        reference=repr(references.first.spec),
        timeout=repr(runtime.timeout),
        precision=repr({pattern: format.name for pattern, format in session.options.precision} or None),
    )
    return Bundle(test, files)


def _serialized(declared: onnx.ValueInfoProto, value: Any) -> bytes:
    if declared.type.HasField("optional_type"):
        return bytes(numpy_helper.from_optional(value, declared.name).SerializeToString())
    if isinstance(value, list):
        return bytes(numpy_helper.from_list(value, declared.name).SerializeToString())
    return bytes(numpy_helper.from_array(value, declared.name).SerializeToString())
