import json

import pytest

from compmode.cli import main

PLUG_IN = """
import os
from compmode import sim

held = [
    sim.fault("scale", "tanh"),
    sim.fault("strides_ignored", "erf"),
    sim.fault("wrong_gradient", "sigmoid_backward"),
    sim.fault("scale", "cos", when=lambda *_: os.abort()),
]
for fault in held:
    fault.__enter__()
"""
ENTRIES = "tanh,nn.functional.tanhshrink,erf,sigmoid,cos,topk,view,zeros,sparse.mm"
SWEEP = ["sweep", "--device", "sim", "--include", ENTRIES, "--dtype", "float32"]


def test_planted_faults_and_a_crash_are_all_that_is_beyond_the_baseline(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main([*SWEEP, "--json", "baseline.json"]) == 0
    table = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["sparse.mm.reduce", "unsupported"] in table
    assert ["total", "right", "8"] in table

    (tmp_path / "plug_in.py").write_text(PLUG_IN)
    flags = [
        "--import",
        "plug_in.py",
        "--baseline",
        "baseline.json",
        "--json",
        "now.json",
        "--junit",
        "now.xml",
    ]
    assert main([*SWEEP, *flags]) == 1
    said = capsys.readouterr().out
    assert said.endswith("ATen ops: aten.erf.default, aten.sigmoid_backward.default, aten.tanh.default\n")
    assert "aten.erf.default is wrong (non-contiguous)" in said
    assert "cos float32: was right, now crashed: its process was killed by SIGABRT" in said
    regressions = json.loads((tmp_path / "now.json").read_text())["regressions"]
    assert [case.split()[0] for case in regressions] == [
        "cos",
        "erf",
        "nn.functional.tanhshrink",
        "sigmoid",
        "tanh",
    ]
    assert 'failures="4" errors="1"' in (tmp_path / "now.xml").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--device", "npu"], "name that with --import"),
        (["--device", "cpu", "--import", "no_such_plug_in"], "No module named 'no_such_plug_in'"),
        (["--device", "cpu", "--samples", "many"], "--samples: expected a positive number"),
        (["--device", "cpu", "--include", "addmmm"], "'addmmm' matches no entry"),
    ],
)
def test_bad_use_gets_one_line(flags, message, capsys):
    assert main(["sweep", *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
