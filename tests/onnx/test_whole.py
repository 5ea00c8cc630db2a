"""The whole model, and the search for what fails only there."""

import numpy as np
import onnx
import pytest

from tests.onnx import making
from tests.onnx.making import chain, fusing, model, normal


@pytest.mark.parametrize(("dtype", "factor"), [("float", 1.01), ("float", 1.00003), ("float16", 1.05)])
def test_a_wrong_fusion_is_narrowed_to_its_nodes(compare, tmp_path, dtype, factor):
    run = compare(chain(dtype), runtime=fusing("Tanh", "Mul", factor), report=tmp_path)
    assert [(m.op, m.module, m.kind) for m in run.mismatches] == [("Tanh+Mul", "squash, gate", "value")]
    assert "each node is right alone, but the optimized model is not" in run.summary()
    (saved,) = tmp_path.glob("repro/*/model.onnx")
    graph = onnx.load(saved).graph
    assert ([node.name for node in graph.node], [value.name for value in graph.output]) == (
        ["squash", "gate"],
        ["d"],
    )


def test_an_abort_in_a_fusion_is_narrowed_too(compare):
    short = model("g (float[4] x) => (float[4] y) { a = Abs(x)\n b = Sqrt(a)\n y = Neg(b) }")
    run = compare(short, runtime=fusing("Sqrt", "Neg", None))
    assert [(m.op, m.module, m.kind) for m in run.mismatches] == [("Sqrt+Neg", "b, y", "crash")]


def test_a_failure_that_no_subgraph_shows_is_the_whole_models(compare):
    class Picky(making.Healthy):
        @classmethod
        def rewrite(cls, graph):
            if graph.name == "chain":
                making.scale_output(graph, graph.node[-1], 2.0)

    run = compare(chain(), runtime=Picky)
    assert [m.op for m in run.mismatches] == ["WholeModel"]
    assert "no subgraph shows it" in run.summary()


def test_it_is_said_when_a_node_fails_only_alone(compare):
    class NeedsCompany(making.Healthy):
        @classmethod
        def rewrite(cls, graph):
            if [node.op_type for node in graph.node] == ["Neg"]:
                raise NotImplementedError

    run = compare(chain(), runtime=NeedsCompany)
    assert [(m.module, m.kind) for m in run.mismatches] == [("flip", "unsupported")]
    assert "these nodes fail only alone" in run.summary()


MIXED = """g (float[8, 16] x) => (float[8, 16] half, float[8, 16] full) {
    a = Cast<to = 10>(x)
    b = MatMul(a, w)
    c = Tanh(b)
    d = Mul(c, a)
    half = Cast<to = 1>(d)
    e = Sin(x)
    full = Neg(e)
}"""


def test_float16_inside_passes_while_the_float32_branch_stays_strict(compare):
    mixed = model(MIXED, w=normal(16, 16, dtype=np.float16))
    assert compare(mixed).ok
    assert [m.op for m in compare(mixed, runtime=fusing("Sin", "Neg", 1.001)).mismatches] == ["Sin+Neg"]


def test_what_follows_a_random_draw_is_checked_on_one_draw(compare):
    noisy = model(
        "g (float[999] x) => (float[999] y) { r = RandomNormalLike(x)\n a = Add(x, r)\n y = Neg(a) }"
    )
    assert compare(noisy).ok
    assert [m.op for m in compare(noisy, runtime=fusing("Add", "Neg", 1.01)).mismatches] == ["Add+Neg"]


def qdq():
    rng = np.random.default_rng(0)
    layers = "\n".join(
        f"""q{n} = QuantizeLinear(v{n}, step, zero)
            d{n} = DequantizeLinear(q{n}, step, zero)
            w{n} = DequantizeLinear(codes{n}, fine, zero)
            v{n + 1} = MatMul(d{n}, w{n})"""
        for n in range(3)
    )
    return model(
        f"g (float[64, 64] v0) => (float[64, 64] v3) {{ {layers} }}",
        opset=17,
        step=np.array(0.03, np.float32),
        fine=np.array(0.0017, np.float32),
        zero=np.array(128, np.uint8),
        **{f"codes{n}": rng.integers(0, 256, (64, 64), np.uint8) for n in range(3)},
    )


def test_a_quantized_graph_passes_when_fused_and_a_fault_in_it_does_not(compare):
    run = compare(qdq())
    assert run.ok, run.summary()
    off_by_one = making.spoiling("QuantizeLinear", lambda codes: codes | 1)
    assert {m.op for m in compare(qdq(), runtime=off_by_one).culprits} == {"QuantizeLinear"}
