"""The options of onnxruntime's providers, and their arithmetic, which is emulated here."""

import numpy as np
import pytest
from onnx import numpy_helper

from compmode.errors import ConfigError
from compmode.onnx.providers import provider_of
from tests.onnx import making
from tests.onnx.making import normal


@pytest.mark.parametrize(
    ("spec", "profile"),
    [
        ("onnxruntime", ""),
        ("openvino:GPU", ""),
        ("onnxruntime:CUDAExecutionProvider", "onnxruntime_cuda"),
        ("onnxruntime:TensorRT", "onnxruntime_cuda"),
        ("onnxruntime:CUDA,device_id=1,use_tf32=0", ""),
        ("onnxruntime:QNN", "qnn"),
        ("onnxruntime:QNN,backend_path=C:\\qnn\\QnnHtp.dll", "qnn"),
        ("onnxruntime:QNN,backend_path=/opt/htp/libQnnCpu.so", ""),
        ("onnxruntime:QNN,backend_type=gpu", ""),
        ("onnxruntime:QNN,enable_htp_fp16_precision=0", ""),
    ],
)
def test_a_providers_options_choose_its_profile(spec, profile):
    assert provider_of(spec).profile == profile


def test_a_value_keeps_its_case_and_its_commas():
    provider = provider_of("onnxruntime:TensorRT,trt_profile_min_shapes=X:1x2,Y:3, device_id=1")
    assert provider == ("tensorrt", {"trt_profile_min_shapes": "X:1x2,Y:3", "device_id": "1"})


def test_a_run_with_options(compare):
    assert compare(making.chain(), runtime="onnxruntime:CPU,arena_extend_strategy=kSameAsRequested").ok
    with pytest.raises(ConfigError, match="OPTION=VALUE"):
        compare(making.chain(), runtime="onnxruntime:CPU,fast")
    with pytest.raises(ConfigError, match="no execution provider 'QNN'"):
        compare(making.chain(), runtime="onnxruntime:QNN,backend_type=htp")


def attending(gain=1.0, bits=11):
    """A backend that runs causal `Attention` as two products, whose factors are truncated to `bits`."""

    def product(*factors):
        a, b = (
            (np.ascontiguousarray(x).view(np.int32) & -(1 << 24 - bits)).view(np.float32) for x in factors
        )
        return a @ b

    class Attending(making.Healthy):
        @classmethod
        def prepare(cls, proto, device="CPU", **kwargs):
            return cls

        @classmethod
        def run(cls, inputs):
            q, k, v = inputs
            scores = product(q, k.swapaxes(-1, -2)) / np.float32(np.sqrt(q.shape[-1]))
            weights = np.tril(np.exp(scores - scores.max(-1, keepdims=True)))
            return [product(weights / weights.sum(-1, keepdims=True), v) * np.float32(gain)]

    return Attending


@pytest.mark.parametrize(("length", "width"), [(8, 16), (64, 64), (256, 32)])
def test_attention_on_cuda_may_use_tf32(compare, length, width):
    tensor = f"float[2, 2, {length}, {width}]"
    text = (
        f"g ({tensor} q, {tensor} k, {tensor} v) => ({tensor} y) {{ y = Attention<is_causal = 1>(q, k, v) }}"
    )
    model = making.model(text, opset=23)
    feeds = {name: normal(2, 2, length, width, seed=seed) for seed, name in enumerate("qkv")}
    healthy = compare(model, feeds, attending(), profile="onnxruntime_cuda")
    assert healthy.ok, healthy.summary()
    assert compare(model, feeds, attending()).culprits
    for wrong in (attending(gain=1.01), attending(bits=7)):
        assert compare(model, feeds, wrong, profile="onnxruntime_cuda").culprits


def test_on_cuda_an_op_with_no_product_stays_strict(compare):
    rounding = making.spoiling("Tanh", lambda y: y.astype(np.float16).astype(np.float32))
    run = compare(making.chain(), runtime=rounding, profile="onnxruntime_cuda")
    assert [culprit.op for culprit in run.culprits] == ["Tanh"]


def in_float16(base):
    def rounded(x):
        return x.astype(np.float16).astype(x.dtype)

    class InFloat16(base):
        @classmethod
        def prepare(cls, proto, device="CPU", **kwargs):
            for weight in proto.graph.initializer:
                weight.CopyFrom(numpy_helper.from_array(rounded(numpy_helper.to_array(weight)), weight.name))
            prepared = super().prepare(proto, device)
            run = prepared.run
            prepared.run = lambda inputs: list(map(rounded, run(list(map(rounded, inputs)))))
            return prepared

    return InFloat16


def test_qnn_runs_float32_as_float16(compare):
    healthy = compare(making.chain(), runtime=in_float16(making.Healthy), profile="qnn")
    assert healthy.ok, healthy.summary()
    assert compare(making.chain(), runtime=in_float16(making.Healthy)).culprits
    run = compare(making.chain(), runtime=in_float16(making.scaling("Tanh", 1.01)), profile="qnn")
    assert [culprit.op for culprit in run.culprits] == ["Tanh"]
