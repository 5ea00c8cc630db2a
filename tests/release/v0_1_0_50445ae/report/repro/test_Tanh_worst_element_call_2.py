"""Runs the model in the folder of this file's name."""

from pathlib import Path

import compmode.onnx

CASE = Path(__file__).with_suffix("")
RUNTIME = 'user_runtime:Runtime'
REFERENCE = 'reference'


def test_model():
    assert "" not in (RUNTIME, REFERENCE), "put your backend in place of the empty name above"
    run = compmode.onnx.compare(
        CASE / "model.onnx", CASE, runtime=RUNTIME, reference=REFERENCE, on_mismatch="raise", report=False,
        timeout=60.0, precision=None
    )
    assert run.ok, run.summary()
