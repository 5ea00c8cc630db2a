"""The comparison node by node, and the options."""

import json
import weakref

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import compmode
from compmode.cli import main
from compmode.onnx import nodewise, references
from tests.onnx import making
from tests.onnx.making import chain, model, normal

WRONG_TANH = "tests.onnx.making:WrongTanh"


def test_a_culprit_is_named_and_what_follows_fails_only_globally(compare):
    run = compare(chain(), {"x": normal(8, 16)}, WRONG_TANH)
    (culprit,) = run.culprits
    assert (culprit.op, culprit.module, culprit.kind) == ("Tanh", "squash", "value")
    assert "times 1.01" in culprit.diagnosis
    assert [(m.module, m.level, m.downstream) for m in run.mismatches[1:]] == [
        (name, "global", True) for name in ("gate", "flip", "normalize")
    ]
    assert "the whole model was not checked" in run.summary()


@pytest.mark.parametrize(("op", "factor"), [("MatMul", 1.00001), ("Softmax", 1.000003), ("Neg", 1.0000002)])
def test_a_small_wrong_scale_is_caught(compare, op, factor):
    assert [m.op for m in compare(chain(), runtime=making.scaling(op, factor)).culprits] == [op]


@pytest.mark.parametrize(
    "change", [lambda y: y[:, :-1], lambda y: y.astype(np.float16)], ids=["shape", "dtype"]
)
def test_after_a_misshapen_output_the_comparison_goes_on_from_the_golden(compare, change):
    run = compare(chain(), runtime=making.spoiling("Tanh", change))
    assert [(m.module, m.kind) for m in run.mismatches] == [("squash", "structure")]
    assert (run.checked, run.unchecked) == (6, [])


def test_raise_stops_at_the_first_culprit(compare):
    with pytest.raises(compmode.MismatchError, match=r"Tanh is wrong .* in squash"):
        compare(chain(), runtime=WRONG_TANH, on_mismatch="raise")
    with pytest.raises(compmode.MismatchError, match=r"Add crashed .* in shift"):
        compare(chain(), runtime=making.Fragile, on_mismatch="raise")


@pytest.mark.parametrize(
    "options",
    [
        {"exclude": "squash"},
        {"include": ["MatMul", "flip"], "levels": "local"},
        {"fallback": "Tanh"},
        {"known": [("Tanh", 0.02, "a table")]},
        {"precision": {"squash": "bfloat4_b"}},
        {"checker": "pcc:0.99"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_option_that_excuses_a_node_also_excuses_the_whole_model(compare, options):
    run = compare(chain(), runtime=WRONG_TANH, **options)
    assert run.ok, run.summary()


def test_repair_leaves_one_mismatch(compare):
    assert [m.module for m in compare(chain(), runtime=WRONG_TANH, repair=True).mismatches] == ["squash"]


def test_require_raises(compare):
    with pytest.raises(compmode.UncheckedError, match="Conv"):
        compare(chain(), require="Conv")


GELU = "g (float[8] x) => (float[8] y) { [fused] a = com.microsoft.QuickGelu(x)\n [last] y = Neg(a) }"


def test_the_stand_in_is_stated_and_never_vouches_for_itself(compare):
    contrib = model(GELU, imports=', "com.microsoft": 1')
    run = compare(contrib, runtime=making.spoiling("QuickGelu", lambda y: y + 1))
    assert [m.module for m in run.culprits] == ["fused"]
    assert "onnxruntime stood in for ONNX's reference in: QuickGelu" in run.summary()

    run = compare(contrib, runtime="onnxruntime")
    assert (run.ok, run.checked, run.mismatches) == (False, 1, [])
    assert "is the runtime under test" in run.unchecked[0].reason


def test_a_twin_never_overrules_the_chosen_reference(compare):
    assert compare(chain(), runtime=making.WrongTanh, reference=WRONG_TANH).ok
    assert [m.op for m in compare(chain(), runtime="onnxruntime", reference=WRONG_TANH).culprits] == ["Tanh"]


def test_a_slow_op_goes_to_the_stand_in(compare, monkeypatch):
    monkeypatch.setattr(references, "_SLOW_ELEMENTS", 10)
    run = compare(model("g (float[1,2,8,8] x) => (float[1,2,7,7] y) { y = MaxPool<kernel_shape=[2,2]>(x) }"))
    assert run.ok
    assert "stood in for ONNX's reference in: MaxPool" in run.summary()


def test_an_op_that_nothing_knows_leaves_its_readers_unchecked(compare):
    text = "g (float[8] x) => (float[8] y, float[8] z) { a = mine.Magic(x)\n y = Neg(a)\n z = Abs(x) }"
    run = compare(model(text, imports=', "mine": 1'))
    assert [(m.op, m.kind) for m in run.mismatches] == [("Magic", "unsupported")]
    assert [(u.op, u.reason) for u in run.unchecked] == [("Neg", "nothing could compute its input")]


def test_an_index_out_of_range_is_not_the_runtimes_fault(compare):
    lookup = model("g (int64[2] i) => (float[2, 4] y) { y = Gather(table, i) }", table=normal(3, 4))
    run = compare(lookup, {"i": np.array([0, 7])})
    assert (run.ok, run.mismatches) == (False, [])
    assert "its inputs may be invalid" in run.unchecked[0].reason


def test_values_are_freed_after_their_last_use(compare, monkeypatch):
    steps = "\n".join(f"v{n + 1} = Add(v{n}, w{n})" for n in range(12))
    long = model(
        f"g (float[64] v0) => (float[64] v12) {{ {steps} }}", **{f"w{n}": normal(64) for n in range(12)}
    )
    seen, live, step = [], [], nodewise.Nodewise._check_node

    def counting(self, node, given):
        seen.extend(map(weakref.ref, given.values()))
        live.append((sum(ref() is not None for ref in seen), len(self.session.shadows)))
        return step(self, node, given)

    monkeypatch.setattr(nodewise.Nodewise, "_check_node", counting)
    assert compare(long).ok
    assert len(live) == 12
    assert max(map(max, live)) <= 3


def test_a_culprit_is_saved_in_the_test_data_layout(compare, tmp_path, capsys):
    named, x = chain(), normal(8, 16)
    named.graph.node[2].name = '"""\nraise SystemExit  # $runtime'
    test = compare(named, {"x": x}, WRONG_TANH, report=tmp_path).culprits[0].reproducer
    case = tmp_path / "repro" / "test_Tanh_worst_element_call_3"
    saved = onnx.load(case / "model.onnx")
    onnx.checker.check_model(saved, full_check=True)
    assert [node.op_type for node in saved.graph.node] == ["Tanh"]
    given, expected = (
        numpy_helper.to_array(onnx.load_tensor(case / "test_data_set_0" / f"{name}_0.pb"))
        for name in ("input", "output")
    )
    np.testing.assert_array_equal(expected, np.tanh(given.astype(np.float64)).astype(np.float32))

    script = {"__file__": test}
    exec(case.with_suffix(".py").read_text(), script)
    with pytest.raises(compmode.MismatchError, match="Tanh is wrong"):
        script["test_model"]()
    script["RUNTIME"] = "onnxruntime"
    script["test_model"]()

    assert main(["show", str(tmp_path), "--json"]) == 1
    assert [culprit["op"] for culprit in json.loads(capsys.readouterr().out)["culprits"]] == ["Tanh"]


def test_a_crash_is_saved_too_within_the_budget(compare, tmp_path):
    fragile = model("g (float[4] x) => (float[4] y) { y = Neg(x) }")
    assert compare(fragile, runtime="tests.onnx.making:Fragile", report=tmp_path).culprits[0].reproducer
    assert (tmp_path / "repro/test_Neg_crash_call_1/test_data_set_0/output_0.pb").exists()
    run = compare(fragile, runtime="tests.onnx.making:Fragile", report=tmp_path, report_budget=10)
    assert "would pass report_budget" in run.summary()
