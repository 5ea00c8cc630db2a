"""`compmode onnx compare` and `compmode onnx conformance`."""

import json
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

from compmode.cli import main
from compmode.cli import onnx as commands
from tests.onnx import making


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(making.chain(), "chain.onnx")


def test_compare_from_end_to_end(capsys, tmp_path):
    np.save("x.npy", making.normal(8, 16))
    backend = f"{making.__file__}:WrongTanh"
    assert main(["onnx", "compare", "chain.onnx", "--runtime", backend, "--inputs", "x.npy"]) == 1
    printed = capsys.readouterr().out
    assert "inputs: x float32[8, 16]" in printed
    assert "Tanh is wrong (local, call 3, step 0) in squash" in printed
    assert "reproduce: pytest compmode-report/repro/test_Tanh_worst_element_call_3.py" in printed
    case = "compmode-report/repro/test_Tanh_worst_element_call_3"
    assert main(["onnx", "compare", f"{case}/model.onnx", "--runtime", "onnxruntime", "--inputs", case]) == 0
    assert "compmode: ok. 1 op call checked" in capsys.readouterr().out


@pytest.mark.parametrize(
    "text", ["a:0=2x3", "a:0:2x3", "a:0=2,3", "a:0:[2, 3]", " a:0 = (2, 3,) ", "a:0=2 X 3"]
)
def test_a_shape_as_other_tools_write_it(text):
    assert commands._shape(text) == ("a:0", [2, 3])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("compare gone.onnx", "cannot read gone.onnx"),
        ("compare chain.onnx --shape x=big", "--shape: expected"),
        ("compare chain.onnx --shape x=2x2", "has shape [2, 2]"),
        ("compare chain.onnx --range x=3", "--range: expected"),
        ("compare chain.onnx --timeout 0", "--timeout: expected"),
        ("compare chain.onnx --precision half8", "--precision"),
        ("conformance --baseline gone.json", "cannot read the baseline"),
        ("conformance --baseline chain.onnx", "not valid JSON"),
        ("conformance --json --junit", "cannot both print"),
        ("conformance --include Tanhh", "matches no op"),
    ],
)
def test_bad_use_gets_one_line(capsys, flags, message):
    assert main(["onnx", *flags.split(), "--runtime", "onnxruntime"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def conformance(runtime, cases, *flags):
    return main(["onnx", "conformance", "--runtime", runtime, "--include", cases, *flags])


def test_conformance_counts_each_status(capsys, tmp_path):
    cases = "test_abs,test_add,test_mul,test_neg"
    assert conformance("tests.onnx.making:Fragile", cases, "--json", "out.json", "--junit", "out.xml") == 1
    assert capsys.readouterr().out.splitlines()[5].split() == ["total", "1", "-", "1", "2"]
    document = json.loads((tmp_path / "out.json").read_text())
    assert [case["status"] for case in document["cases"].values()] == [
        "pass",
        "crashed",
        "unsupported",
        "crashed",
    ]
    assert document["ops"]["Mul"] == {"pass": 0, "wrong": 0, "unsupported": 1, "crashed": 0}
    suite = ElementTree.parse("out.xml").find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["4", "0", "2", "1"]


def test_a_baseline_fails_only_on_regressions(capsys, tmp_path):
    wrong, cases = "tests.onnx.making:WrongTanh", "Abs,Tanh"
    assert conformance(wrong, cases, "--json", "bad.json") == 1
    assert conformance("onnxruntime", cases, "--baseline", "bad.json", "--json", "good.json") == 0
    assert "0 regressions; 2 better" in capsys.readouterr().out
    windows = tmp_path / "bad.json"
    windows.write_text(windows.read_text(), encoding="utf-16", newline="\r\n")
    assert conformance(wrong, cases, "--baseline", "bad.json") == 0
    assert conformance(wrong, cases, "--baseline", "good.json") == 1
    assert "test_tanh: was pass, now wrong" in capsys.readouterr().out
    assert conformance(wrong, "Neg", "--baseline", "good.json") == 2


def test_another_random_stream_and_a_near_miss_pass(capsys):
    assert conformance("onnxruntime", "test_training_dropout_mask,test_stft", "--json") == 0
    details = [case["detail"] for case in json.loads(capsys.readouterr().out)["cases"].values()]
    assert details[0] == "another random stream"
    assert details[1] in ("within rounding", "")  # how near its STFT comes depends on the build
