"""One real model. The others, which take minutes in all, are in benchmarks/onnx_models.py."""

from tests.optional import needs


def test_minilm_in_float16_with_float32_outputs_is_healthy(compare, tmp_path):
    needs("huggingface_hub")
    from benchmarks.onnx_models import MODELS

    run = compare(MODELS["minilm-float16"](tmp_path))
    assert run.ok, run.summary()
    assert run.checked > 490
