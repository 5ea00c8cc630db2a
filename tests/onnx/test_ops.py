"""The forms that real models take, and the ops that need more than a plain comparison."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import compmode
from compmode.core.formats import FLOAT32
from compmode.onnx import arrays
from compmode.onnx.model import Model
from compmode.onnx.torch_goldens import TORCH_GOLDENS
from tests.onnx import making
from tests.onnx.making import model, normal

CONTROL_FLOW = """g (float[3, 4] x, bool flag) => (float[3, 4] chosen, float[3, 4] last, float[5, 3, 4] all, float[3, 4] sums) {
    outer = Sin(x)
    [branch] chosen = If(flag) <
        then_branch = yes () => (float[3, 4] t) { t = Exp(outer) },
        else_branch = no () => (float[3, 4] e) { e = Neg(outer) }>
    five = Constant<value_int = 5>()
    [repeat] last, all = Loop(five, "", x) <body = step (int64 i, bool go, float[3, 4] s) => (bool on, float[3, 4] n, float[3, 4] o) {
        on = Identity(go)
        n = Add(s, outer)
        o = Identity(n)
    }>
    start = Constant<value_floats = [0.0, 0.0, 0.0, 0.0]>()
    [sweep] total, sums = Scan(start, x) <num_scan_inputs = 1, body = row (float[4] s, float[4] r) => (float[4] n, float[4] o) {
        n = Add(s, r)
        o = Identity(n)
    }>
}"""  # noqa: E501


def test_control_flow_ops_are_single_ops(compare):
    run = compare(model(CONTROL_FLOW))
    assert (run.ok, run.checked) == (True, 4)
    run = compare(model(CONTROL_FLOW), runtime=making.scaling("Loop", 1.001))
    assert [(m.op, m.module) for m in run.culprits] == [("Loop", "repeat")]


FUNCTIONS = """g (float[8] x) => (float[8] y) {
    [first] a = mine.Block(x)
    [second] y = mine.Block<slope = 0.5>(a)
}
<domain: "mine", opset_import: ["": 18]>
Squash (v) => (w) { [tanh] w = Tanh(v) }
<domain: "mine", opset_import: ["": 18, "mine": 1]>
Block <slope: float = 0.25> (x) => (y) {
    a = LeakyRelu<alpha: float = @slope>(x)
    [inner] y = mine.Squash(a)
}"""


def test_a_culprit_inside_a_function_is_named_by_its_path(compare):
    with_functions = model(FUNCTIONS, imports=', "mine": 1')
    assert [node.attribute("alpha") for node in Model(with_functions).nodes] == [0.25, None, 0.5, None]
    assert compare(with_functions).ok
    run = compare(with_functions, runtime="tests.onnx.making:WrongTanh")
    assert [m.module for m in run.culprits] == ["first/inner/tanh", "second/inner/tanh"]


def test_unnamed_repeated_and_unsorted_nodes():
    text = "g (float[4] x) => (float[4] y) { [n] y = Neg(b)\n [n] b = Abs(a)\n a = Sin(x) }"
    assert [node.name for node in Model(model(text)).nodes] == ["a", "n#1", "n"]


def test_external_data_and_dynamic_dimensions(compare, tmp_path):
    text = """g (float[batch, length, 32] x) => (float[batch, ?] y) {
        a = MatMul(x, w)
        size = Shape<end = 1>(a)
        shape = Concat<axis = 0>(size, rest)
        y = Reshape(a, shape)
    }"""
    dynamic = model(text, w=normal(32, 32), rest=np.array([-1]))
    onnx.save(dynamic, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    run = compare(tmp_path / "m.onnx", shapes={"length": 5})
    assert (run.ok, run.checked) == (True, 4)


def test_linked_external_data_is_read_only_from_beside_the_model(compare, tmp_path):
    onnx.save(
        making.chain(), tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0
    )
    blobs = tmp_path / "blobs"
    blobs.mkdir()
    (tmp_path / "m.data").symlink_to((tmp_path / "m.data").rename(blobs / "1"))
    with pytest.raises(compmode.ConfigError, match="symbolic link"):
        compare(tmp_path / "m.onnx")
    (tmp_path / "m.onnx").symlink_to((tmp_path / "m.onnx").rename(blobs / "2"))  # as in Hugging Face's cache
    assert compare(tmp_path / "m.onnx").ok
    assert compare(tmp_path / "m.onnx", runtime="tests.onnx.making:Healthy").ok


def one(call, opset=18, outputs="y", **inputs):
    """A model of a few nodes, with its inputs."""
    made = model(f"g () => (float y) {{ {call} }}", opset)
    kind = onnx.helper.np_dtype_to_tensor_dtype
    made.graph.input.extend(
        onnx.helper.make_tensor_value_info(n, kind(v.dtype), v.shape) for n, v in inputs.items()
    )
    del made.graph.output[:]
    made.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs.split())
    return onnx.shape_inference.infer_shapes(made), inputs


IMAGE, ROWS, FOUR = normal(2, 4, 9, 11), normal(6, 40), normal(4)
TIMES = {"x": normal(5, 2, 3) * 3, "n": np.array([5, 3], np.int32)}
WHERE_THE_REFERENCE_ERRS = {
    "old softmax": one("y = Softmax(x)", 11, x=IMAGE),
    "old log softmax": one("y = LogSoftmax<axis = 2>(x)", 11, x=IMAGE),
    "old hardmax": one("y = Hardmax(x)", 11, x=IMAGE),
    "old batch norm": one("y = BatchNormalization(x, s, s, s, v)", 11, x=IMAGE, s=FOUR, v=FOUR**2),
    "old roi align": one("y = RoiAlign(x, r, b)", 11, x=IMAGE, r=np.float32([[1, 1, 6, 7]]), b=np.array([1])),
    "old scatter": one("y = Scatter(x, i, u)", 10, x=FOUR, i=np.array([2]), u=normal(1)),
    "old dropout": one("y, m = Dropout(x)", 10, "y m", x=ROWS),
    "old unsqueeze": one("y = Unsqueeze<axes = [1, 0]>(x)", 11, x=ROWS),
    "old upsample": one('y = Upsample<mode = "linear">(x, s)', 9, x=IMAGE, s=np.float32([1, 1, 2, 3])),
    "optional": one("o = Optional(x)\n y = OptionalGetElement(o)", x=FOUR),
    "lengths": one("y = GRU<hidden_size = 4>(x, w, r, , n)", w=normal(1, 12, 3), r=normal(1, 12, 4), **TIMES),
    "clip": one(
        'y, h, c = LSTM<hidden_size = 4, clip = 0.5, direction = "bidirectional">(x, w, r, , n)',
        outputs="y h c",
        w=normal(2, 16, 3),
        r=normal(2, 16, 4),
        **TIMES,
    ),
}
ODD_VALUES = {
    "sequence": one("s = SplitToSequence(x)\n y = ConcatFromSequence<axis = 1>(s)", x=ROWS),
    "strings": one("y = StringConcat(a, a)", 20, a=np.array(["é", "b"], object)),
    "bfloat16": one("b = Transpose(x)\n y = Cast<to = 1>(b)", x=ROWS.astype(ml_dtypes.bfloat16)),
    "float8": one("q = Cast<to = 17>(x)\n y = Cast<to = 1>(q)", 21, x=ROWS),
    "int4": one("y = DequantizeLinear(q, s)", 21, q=np.arange(-3, 4).astype(ml_dtypes.int4), s=normal()),
    "old clip": one("y = Clip<min = 0.1>(x)", 10, x=ROWS.astype(np.float16)),
    "empty": one("y = Exp(x)", x=normal(0, 3)),
    "undefined cast": one("y = Cast<to = 2>(x)", x=np.float32([np.nan, 1e20, -700, 3.9])),
    "unsorted": one("y, i = TopK<sorted = 0>(x, k)", outputs="y i", x=ROWS.round(), k=np.array([9])),
    "dropout": one("y = Dropout(x, p, on)", x=ROWS, p=np.array(0.3, np.float32), on=np.array(True)),
    "uniform": one("y = RandomUniform<shape = [999], low = 2.0, high = 5.0>()"),
    "multinomial": one("y = Multinomial<sample_size = 99>(x)", x=ROWS),
}
WITH_TORCH_GOLDEN = {
    "conv": one(
        'y = Conv<group = 2, auto_pad = "SAME_LOWER", strides = [2, 1]>(x, w)', x=IMAGE, w=normal(6, 2, 4, 2)
    ),
    "deconv": one(
        "y = ConvTranspose<strides = [2, 2], pads = [1, 0, 0, 1]>(x, w)", x=IMAGE, w=normal(4, 3, 3, 3)
    ),
    "gemm": one("y = Gemm<transB = 1, alpha = 0.5>(x, x, c)", x=ROWS, c=normal(6)),
    "pool": one("y = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(x)", x=IMAGE),
    "mean": one("y = ReduceMean(x)", x=np.abs(normal(300, 300))),
    "norm": one("y = LayerNormalization(x, s)", x=ROWS + 30, s=normal(40)),
    "instance": one("y = InstanceNormalization(x, s, s)", x=IMAGE, s=FOUR),
    "resize": one(
        'y = Resize<mode = "linear">(x, , , n)', x=normal(1, 1, 7, 300), n=np.array([1, 1, 9, 701])
    ),
    "cubic": one(
        'y = Resize<mode = "cubic", coordinate_transformation_mode = "asymmetric">(x, , s)',
        x=IMAGE,
        s=np.float32([1, 1, 1.7, 6.1]),
    ),
    "range": one(
        "y = Range(a, b, c)",
        **{name: np.array(v, np.float32) for name, v in zip("abc", (1, 30.05, 0.1), strict=True)},
    ),
    "selu": one("y = Selu(x)", x=ROWS),
    "mish": one("y = Mish(x)", x=ROWS * 9),
    "power": one("y = Pow(x, p)", x=ROWS, p=np.array(3, np.float32)),
    "saturated": one(
        "y = GRU<hidden_size = 4>(x, w, r)", x=TIMES["x"] * 9, w=normal(1, 12, 3), r=normal(1, 12, 4)
    ),
    "loss": one("y = SoftmaxCrossEntropyLoss(x, t)", x=ROWS, t=np.arange(6)),
    "window": one("y = BlackmanWindow(n)", n=np.array(33)),
    "spectrum": one("y = DFT(x)", x=normal(2, 16, 1)),
}
HEALTHY = WHERE_THE_REFERENCE_ERRS | ODD_VALUES | WITH_TORCH_GOLDEN


@pytest.mark.parametrize("name", HEALTHY)
def test_onnxruntime_passes(compare, name):
    run = compare(*HEALTHY[name])
    assert run.ok, run.mismatches[0] if run.mismatches else run.summary()


@pytest.mark.parametrize("name", WITH_TORCH_GOLDEN)
def test_a_torch_golden_gives_what_onnxruntime_gives(name):
    proto, inputs = WITH_TORCH_GOLDEN[name]
    (node,) = Model(proto).nodes
    given = [torch.from_numpy(inputs[name]) if name else None for name in node.proto.input]
    in_torch = TORCH_GOLDENS[node.op](node, *given)
    (expected,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, inputs)
    np.testing.assert_allclose(in_torch[0] if isinstance(in_torch, tuple) else in_torch, expected, atol=2e-4)


@pytest.fixture(scope="module")
def spoiler(tmp_path_factory):
    file = tmp_path_factory.mktemp("backend") / "spoiler.py"
    file.write_text(
        """from tests.onnx import making
class Spoiler(making.Healthy):
    @classmethod
    def spoil(cls, ops, outputs):
        first = outputs[0]
        return [first[::-1] if first.dtype == object else first * 2, *outputs[1:]]
"""
    )
    return f"{file}:Spoiler"


@pytest.mark.parametrize(
    "name", ["strings", "undefined cast", "unsorted", "dropout", "uniform", "multinomial"]
)
def test_an_op_with_several_right_answers_can_still_be_wrong(compare, spoiler, name):
    assert [m.kind for m in compare(*ODD_VALUES[name], runtime=spoiler).culprits] == ["value"]


def test_a_quantizer_may_differ_only_at_a_boundary(compare):
    scale = np.array(0.37, np.float32)
    near = ((np.arange(200) + 0.5) * scale).astype(np.float32)

    class Reciprocal(making.Healthy):
        @classmethod
        def spoil(cls, ops, outputs):
            return [np.rint(near * (1 / scale)).astype(np.uint8)]

    assert (np.rint(near * (1 / scale)) != np.rint(near / scale)).any()
    assert compare(*one("y = QuantizeLinear(x, s)", x=near, s=scale), runtime=Reciprocal).ok

    halves = np.arange(200, dtype=np.float32) + 0.5
    away = making.spoiling("QuantizeLinear", lambda _: (halves + 0.5).astype(np.uint8))
    assert compare(
        *one("y = QuantizeLinear(x, s)", x=halves, s=np.ones((), np.float32)), runtime=away
    ).culprits


@pytest.mark.parametrize(("attribute", "value"), [("nearest_mode", "round_prefer_ceil"), ("mode", "linear")])
def test_resize_by_another_rule_is_wrong(compare, attribute, value):
    class Other(making.Healthy):
        @classmethod
        def rewrite(cls, graph):
            graph.node[0].attribute.append(onnx.helper.make_attribute(attribute, value))

    halving = one("y = Resize(x, , s)", x=normal(1, 1, 8, 8), s=np.float32([1, 1, 0.5, 0.5]))
    assert compare(*halving).ok
    assert [m.op for m in compare(*halving, runtime=Other).culprits] == ["Resize"]


def test_agreement_is_not_fooled_by_one_element_or_a_mask():
    values = normal(100_000)
    assert arrays.agree(np.nextafter(values, 9), values, FLOAT32)
    assert not arrays.agree(values + np.float32(1e-4) * (np.arange(values.size) == 5), values, FLOAT32)
    masked = np.float32([-3e38, 1, 2])
    assert not arrays.agree(masked + np.float32([0, 0, 1]), masked, FLOAT32)
