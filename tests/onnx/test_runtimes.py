"""The real runtimes, with their real faults."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import compmode
from compmode.onnx.runtime import Runtime
from tests.onnx import making
from tests.onnx.making import normal
from tests.optional import needs


def matmul_model(size):
    return making.model(
        f"""g (float[{size}, {size}] x) => (float[{size}, {size}] y) {{
            [rectify] a = Relu(x)
            [project] b = MatMul(a, w)
            [residual] c = Add(b, x)
            [squash] y = Sigmoid(c)
        }}""",
        opset=13,
        w=normal(size, size),
    )


def concat_model(batch):
    return making.model(
        f"""g (float[{batch}, 4] x, float[{batch}, 4] z) => (float[{batch}, 8] y) {{
            [rectify] a = Relu(x)
            [gate] b = Mul(x, z)
            [join] c = Concat<axis = 1>(a, b)
            [squash] y = Sigmoid(c)
        }}""",
        opset=13,
    )


@pytest.mark.parametrize(
    ("wrong", "right", "culprit"),
    [
        (matmul_model(6), matmul_model(8), ("MatMul", "project")),
        (concat_model(2), concat_model(1), ("Concat", "join")),
    ],
    ids=["matmul", "concat"],
)
def test_each_fault_of_wonnx_is_the_only_culprit(compare, wrong, right, culprit):
    needs("wonnx")
    shapes = {
        given.name: [d.dim_value for d in given.type.tensor_type.shape.dim] for given in wrong.graph.input
    }
    feeds, results = {name: normal(*shape) for name, shape in shapes.items()}, []
    for name in ("wonnx", "onnxruntime"):
        with Runtime(name, 60) as runtime:
            results.append(runtime.run(wrong.SerializeToString(), feeds)[0])
    has_bug = not np.allclose(*results, atol=1e-3)
    run = compare(wrong, runtime="wonnx")
    assert [(m.op, m.module, m.kind) for m in run.culprits] == [(*culprit, "value")] * has_bug
    assert run.checked == 4
    assert {m.level for m in run.mismatches if m.downstream} == ({"global"} if has_bug else set())
    assert compare(wrong, runtime="onnxruntime").ok
    assert compare(right, runtime="wonnx").ok


def test_wonnx_runs_a_node_alone_that_only_forwards_its_input(compare):
    needs("wonnx")
    text = """g (float[batch, 4, 8, 8] x) => (float[batch, 4] y) {
        a = Conv<kernel_shape = [1, 1]>(x, w)
        b = GlobalAveragePool(a)
        c = Flatten(b)
        y = Relu(c)
    }"""
    run = compare(making.model(text, 13, w=normal(4, 4, 1, 1)), runtime="wonnx", shapes={"batch": 1})
    assert run.ok, run.summary()


def test_an_op_that_wonnx_lacks_is_a_finding_and_the_rest_is_checked(compare):
    needs("wonnx")
    run = compare(
        making.model("g (float[4] x) => (float[4] y) { [e] a = Erf(x)\n y = Relu(a) }", 13), runtime="wonnx"
    )
    assert [(m.module, m.kind) for m in run.mismatches] == [("e", "unsupported")]
    assert "UnimplementedOp" in run.culprits[0].detail
    assert run.checked == 2


@pytest.mark.parametrize("name", ["tract", "openvino"])
def test_a_runtime_passes_a_healthy_model_and_can_be_the_reference(compare, name):
    needs(name)
    assert compare(making.chain(), runtime=name).ok
    run = compare(making.chain(), runtime=making.WrongTanh, reference=name)
    assert [m.module for m in run.culprits] == ["squash"]


@pytest.mark.parametrize("name", ["tract", "openvino"])
def test_arithmetic_on_shapes_runs_alone(compare, name):
    needs(name)
    text = """g (float[batch, 6] x) => (float[batch, 2, 3] y) {
        shape = Shape(x)
        size = Gather(shape, first)
        wanted = Concat<axis = 0>(size, rest)
        y = Reshape(x, wanted)
    }"""
    run = compare(making.model(text, 13, first=np.array([0]), rest=np.array([2, 3])), runtime=name)
    assert run.ok, run.summary()


def test_openvino_cannot_reach_its_telemetry(tmp_path, monkeypatch):
    needs("openvino")
    imported = tmp_path / "imported"
    (tmp_path / "openvino_telemetry.py").write_text(f"open({str(imported)!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    with Runtime("openvino", 60) as runtime:
        runtime.start()
    assert not imported.exists()


def test_a_provider_that_lacks_a_node_does_not_pass_on_the_cpu(compare):
    if "AzureExecutionProvider" not in needs("onnxruntime").get_available_providers():
        pytest.skip("this build has only the CPU provider")
    run = compare(making.chain(), runtime="onnxruntime:Azure")  # it has no kernels, and so opens nothing
    assert {m.kind for m in run.culprits} == {"unsupported"}
    assert run.culprit_count == 6


@pytest.mark.parametrize(
    ("runtime", "message"),
    [
        ("onxruntime", "did you mean 'onnxruntime'"),
        ("onnxruntime:Abacus", "no execution provider 'Abacus', only .*CPUExecutionProvider"),
        ("tract:gpu", "takes nothing after a colon"),
        ("json:loads", "has no prepare"),
        ("missing.py:Backend", "missing.py does not exist"),
        (3, "got 3"),
    ],
)
def test_a_runtime_that_cannot_be_used_is_an_error(compare, runtime, message):
    with pytest.raises(compmode.ConfigError, match=message):
        compare(making.chain(), runtime=runtime)


def test_every_way_of_failing_is_a_finding_about_its_node(compare):
    run = compare(making.chain(), runtime=making.Fragile, timeout=4)
    found = {m.module: (m.kind, m.detail) for m in run.mismatches}
    assert found == {
        "shift": ("crash", "Fragile: its process was killed by SIGABRT, after printing: heap corrupted"),
        "squash": ("crash", "Fragile: it gave no answer within 4 s"),
        "gate": ("unsupported", "Fragile: NotImplementedError: no kernel for Mul"),
        "flip": ("crash", "Fragile: RuntimeError: out of registers"),
    }
    assert (run.checked, run.unchecked) == (6, [])


def test_a_backend_from_a_module_that_only_this_process_has(compare, tmp_path, monkeypatch):
    module = type(sys)("only_here")
    monkeypatch.setitem(sys.modules, "only_here", module)
    exec("from tests.onnx import making\nclass Mine(making.WrongTanh): pass", vars(module))
    assert [m.op for m in compare(making.chain(), runtime=module.Mine).culprits] == ["Tanh"]


def test_a_worker_does_not_import_torch(compare):
    backend = making.spoiling("Tanh", lambda y: y * np.nan if "torch" in sys.modules else y)
    assert compare(making.chain(), runtime=backend).ok


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_hung_worker_ends_when_its_parent_is_killed(tmp_path):
    script = """
import os, re, sys
from compmode.onnx.runtime import Runtime
class Stuck:
    @staticmethod
    def prepare(model, device):
        with open(sys.path[0] + "/pid", "w") as file:
            file.write(str(os.getpid()))
        re.match("(a+)+b", "a" * 99)  # it never gives up the GIL
Runtime(Stuck, 600).run(b"", {})
"""
    (tmp_path / "parent.py").write_text(script)
    file, deadline = tmp_path / "pid", time.monotonic() + 120
    with subprocess.Popen([sys.executable, tmp_path / "parent.py"]) as parent:
        while (
            not (file.exists() and file.read_text()) and parent.poll() is None and time.monotonic() < deadline
        ):
            time.sleep(0.05)
        parent.kill()

    def is_running():
        try:
            return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
        except OSError:
            return False

    pid = int(file.read_text())
    while is_running() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_running()
