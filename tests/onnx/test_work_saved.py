"""The work that is left out for large nodes, and that no fault hides in it."""

import multiprocessing
import os
import threading

import numpy as np
import pytest

from compmode.onnx import references, torch_goldens
from compmode.workers import wire
from tests.onnx import making
from tests.onnx.making import model, normal

CONV = model(
    "g (float[3, 32, 9, 9] x) => (float[3, 8, 9, 7] y) { y = Conv<pads = [1, 0, 1, 0]>(x, w, b) }",
    w=normal(8, 32, 3, 3),
    b=normal(8),
)
GEMM = model("g (float[6, 300] x) => (float[6, 40] y) { y = Gemm<transB = 1>(x, w) }", w=normal(40, 300))
ADD = model("g (float[3, 5] x) => (float[3, 5] y) { y = Add(x, b) }", b=normal(5))
MODELS = {"Conv": CONV, "Gemm": GEMM, "Add": ADD}


def in_the_last_item(y):
    y[-1].flat[3] += 1e-3 * abs(y).mean()
    return y


@pytest.fixture
def seen_by_reference(monkeypatch):
    shapes, evaluate = [], references.References.evaluate

    def noting(self, runtime, node, given, like):
        shapes.append(given["x"].shape)
        return evaluate(self, runtime, node, given, like)

    monkeypatch.setattr(references.References, "evaluate", noting)
    return shapes


@pytest.mark.parametrize("op", ["Conv", "Gemm"])
def test_a_product_passes_by_one_run_of_its_golden(compare, monkeypatch, op):
    runs, golden = [], torch_goldens.TORCH_GOLDENS[op]
    monkeypatch.setitem(torch_goldens.TORCH_GOLDENS, op, lambda *given: runs.append(op) or golden(*given))
    assert compare(MODELS[op], exclude="WholeModel").ok
    assert runs == [op]


@pytest.mark.parametrize("op", MODELS)
def test_one_wrong_value_in_the_last_item_is_caught(compare, op):
    run = compare(MODELS[op], runtime=making.spoiling(op, in_the_last_item), diagnose=0)
    assert [(m.op, m.stats.bad_count) for m in run.culprits] == [(op, 1)]


@pytest.mark.parametrize("op", ["Conv", "Add"])
def test_onnx_s_reference_confirms_the_first_item(compare, seen_by_reference, op):
    assert compare(MODELS[op], exclude="WholeModel").ok
    assert [shape[0] for shape in seen_by_reference] == [1]


def test_it_sees_every_item_if_a_result_is_not_finite(compare, seen_by_reference):
    x = normal(3, 5)
    x[2, 1] = np.inf
    assert compare(ADD, {"x": x}, exclude="WholeModel").ok
    assert seen_by_reference == [(3, 5)]


def test_a_chosen_reference_has_its_say_on_every_item(compare):
    run = compare(
        ADD,
        reference=making.spoiling("Add", lambda y: np.where(y > 50, 50, y)),
        diagnose=0,
        inputs={"x": np.float32([[1] * 5, [1] * 5, [99] * 5])},
    )
    assert [m.op for m in run.culprits] == ["Add"]


def test_a_torch_golden_that_ignores_an_attribute_is_not_used(compare, monkeypatch):
    golden = torch_goldens.TORCH_GOLDENS["Conv"]
    monkeypatch.setitem(torch_goldens.TORCH_GOLDENS, "Conv", lambda *given: golden(*given) * 2)
    assert compare(CONV).ok
    assert not compare(CONV, runtime=making.scaling("Conv", 2), diagnose=0).ok


def test_arrays_of_every_kind_cross_the_wire():
    large = normal(700, 900)  # more than a pipe holds
    sent = [large, large.T, large[::2], normal(0, 3), np.array(2), np.array(["é"], object)]
    ours, theirs = multiprocessing.Pipe()
    with ours, theirs:
        sender = threading.Thread(target=wire.send, args=(theirs, sent))
        sender.start()
        received = wire.receive(ours)
        sender.join()
    for got, wanted in zip(received, sent, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)
        assert got.flags.writeable


def test_a_worker_that_dies_within_an_array_gives_no_result():
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        theirs.send([64])
        theirs.send_bytes(b"")
        os.write(theirs.fileno(), bytes(32))
    with ours, pytest.raises(EOFError):
        wire.receive(ours)
