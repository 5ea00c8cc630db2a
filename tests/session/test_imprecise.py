"""The middle grade, from the judge to each place that shows it."""

import json
import subprocess
import sys

import pytest
import torch

import compmode
from compmode.cli import main

KERNEL = """
import torch

import compmode

shifted = compmode.operation(
    lambda x: (x.float() + 8).bfloat16() - 8, golden=lambda x: (x + 8) - 8, name="shifted"
)
"""
exec(KERNEL, names := {})
shifted = names["shifted"]


def randn():
    return torch.randn(64, 64, dtype=torch.bfloat16)


class Layer(torch.nn.Module):
    def forward(self, x):
        return shifted(randn())


def test_a_run_and_its_report(tmp_path, capsys):
    model = torch.nn.Sequential(Layer(), Layer())
    with compmode.comparison_mode("raise", report=tmp_path) as run:
        for _ in range(3):
            model(None)
    assert run.ok
    assert [(one.op, one.module, one.calls) for one in run.imprecise] == [
        ("shifted", "0", 3),
        ("shifted", "1", 3),
    ]
    worst = max(run.imprecise, key=lambda one: one.error)
    assert 0.005 < worst.error < 0.05
    headline, line = run.summary().splitlines()[:2]
    assert headline.endswith("0 unchecked, 6 imprecise")
    assert line == f"  imprecise: shifted in 2 modules (6 calls, error {worst.error:.2g}): {worst.reason}"
    assert main(["show", str(tmp_path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["imprecise"] == [one._asdict() for one in run.imprecise]


def test_a_precise_run_says_nothing_of_it():
    with compmode.comparison_mode() as run:
        compmode.check(torch.neg, torch.neg, randn())
    assert (run.ok, run.imprecise, "imprecise" in run.summary()) == (True, [], False)


def test_check_passes_it():
    x = randn()
    assert torch.equal(compmode.check(shifted, compmode.get_golden(shifted), x), shifted(x))


def test_blame_has_no_suspect():
    assert compmode.blame(lambda: shifted(randn())) == []


def test_the_process_takes_over_a_nested_runs(python, tmp_path, capsys):
    script = (
        f"{KERNEL}\nwith compmode.comparison_mode(report=False):\n    shifted(torch.randn(999).bfloat16())"
    )
    result = python(script, COMPMODE="raise", COMPMODE_REPORT="report")
    assert result.returncode == 0, result.stderr
    assert main(["show", str(tmp_path / "report"), "--json"]) == 0
    assert [one["calls"] for one in json.loads(capsys.readouterr().out)["imprecise"]] == [1]


@pytest.mark.parametrize("flags", [[], ["-n1"]])
def test_under_pytest(tmp_path, flags):
    tests = "".join(f"def test_{n}():\n    shifted(torch.randn(999).bfloat16())\n" for n in range(2))
    (tmp_path / "test_it.py").write_text(KERNEL + tests)
    command = [sys.executable, "-m", "pytest", "--compmode", *flags]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert "compmode: imprecise: shifted (2 calls, error 0.01" in result.stdout
