"""The middle grade, in each view of a report."""

import json
from xml.etree import ElementTree

from compmode.cli import main
from tests.reports.making import Writer, job, report

WHY = "it rounds to bfloat16 between its sub-ops"


def loose(module="a", error=0.01, op="lib.norm"):
    return op, module, "imprecise", error, WHY


def output(capsys, *arguments):
    status = main(list(map(str, arguments)))
    return status, [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def as_json(capsys, *arguments):
    return json.loads("".join(output(capsys, "show", *arguments, "--json")[1]))


def test_show_json_and_junit(tmp_path, capsys):
    report(tmp_path, [loose("b"), (), loose("a", 0.03), loose("b", 0.02)], [loose("b", 0.005)])
    status, rows = output(capsys, "show", tmp_path, "--junit", tmp_path / "junit.xml")
    assert status == 0
    assert rows[0].startswith("compmode: ok.")
    assert rows[0].endswith("0 unchecked, 4 imprecise")
    assert rows[-2:] == [f"lib.norm b 3 0.02 {WHY}", f"lib.norm a 1 0.03 {WHY}"]
    found = as_json(capsys, tmp_path)
    assert (found["format"], found["ok"], found["totals"]["checked"]) == (1, True, 5)
    assert found["imprecise"][0] == {
        "op": "lib.norm",
        "module": "b",
        "calls": 3,
        "reason": WHY,
        "error": 0.02,
    }
    assert f"imprecise: lib.norm in 2 modules (3 calls, error 0.03): {WHY}" in found["runs"][0]["summary"]
    suite = ElementTree.parse(tmp_path / "junit.xml").find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["3", "0", "0", "0"]
    assert WHY in suite.find("testcase/system-out").text


def test_junit_still_fails_an_op_that_is_also_wrong(tmp_path, capsys):
    report(tmp_path, [loose(), ("lib.norm", "a", "culprit")])
    output(capsys, "show", tmp_path, "--junit", tmp_path / "junit.xml")
    (case,) = ElementTree.parse(tmp_path / "junit.xml").iter("testcase")
    assert [child.tag for child in case] == ["failure", "system-out"]


def test_the_summary_is_capped(tmp_path, capsys):
    report(tmp_path, [loose(op=f"lib.op{n}") for n in range(13)])
    summary = as_json(capsys, tmp_path)["runs"][0]["summary"]
    assert (summary.count("imprecise: "), summary.endswith("... and 3 more")) == (10, True)


def test_ranks_are_merged(tmp_path, capsys):
    job(tmp_path, [()], [loose()], [loose(error=0.04)])
    assert f"lib.norm a ranks 1, 2 2 0.04 {WHY}" in output(capsys, "show", tmp_path)[1]
    assert [one["ranks"] for one in as_json(capsys, tmp_path, "--run", 3)["imprecise"]] == [[2]]


def test_a_run_that_did_not_end(tmp_path, capsys):
    Writer(tmp_path).op(*loose()).op(status="culprit")
    assert [(one["calls"], one["reason"]) for one in as_json(capsys, tmp_path)["imprecise"]] == [(1, WHY)]


def test_diff_lists_the_change_and_goes_by_the_error_alone(tmp_path, capsys):
    right, wrong = ("lib.norm", "a", "ok", 0.008), ("lib.norm", "a", "culprit")
    runs = {"right": [right], "loose": [loose(), right], "looser": [loose(error=0.05)], "wrong": [wrong]}
    for name, ops in runs.items():
        report(tmp_path / name, ops)

    def diff(a, b):
        status, rows = output(capsys, "diff", tmp_path / a, tmp_path / b)
        return status, rows[-1].partition("; ")[2], f"lib.norm a 0.01 {WHY}" in rows

    assert diff("right", "loose") == (0, "1 became imprecise", True)
    assert diff("loose", "right") == (0, "1 no longer imprecise", True)
    assert diff("loose", "loose") == (0, "", False)
    assert diff("loose", "looser") == (1, "", False)
    assert diff("loose", "wrong") == (1, "", False)
