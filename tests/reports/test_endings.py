"""A run that an exception stopped is unfinished, wherever its verdict is shown."""

import json
import sys
import unittest

import pytest
import torch

import compmode
from compmode.cli import main
from compmode.reports.store import merging, reading
from tests.reports import processes
from tests.reports.making import new_invocation, report

right = compmode.operation(golden=torch.neg, name="right")(lambda x: -x)
wrong = compmode.operation(golden=torch.neg, name="wrong")(torch.clone)
X = torch.ones(2)


def stored(folder):
    return merging.load(reading.locate(folder))


class Unprintable(Exception):
    def __str__(self):
        raise TypeError


@pytest.mark.parametrize(
    ("error", "stopped_by"),
    [
        (RuntimeError("died\nhorribly"), "RuntimeError: died"),
        (KeyboardInterrupt(), "KeyboardInterrupt"),
        (SystemExit(3), "SystemExit: 3"),
        (SystemExit("no data"), "SystemExit: no data"),
        (Unprintable(), "Unprintable"),
        (SystemExit(0), ""),
        (SystemExit(), ""),
        (GeneratorExit(), ""),
        (unittest.SkipTest(), ""),
        (pytest.skip.Exception(), ""),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_exception_that_leaves_a_block(tmp_path, error, stopped_by):
    with pytest.raises(type(error)), compmode.comparison_mode(report=tmp_path) as run:
        right(X)
        raise error
    found = stored(tmp_path)
    assert (found.verdict, found.runs[0].stopped_by) == ("unfinished" if stopped_by else "ok", stopped_by)
    assert run.ok == (not stopped_by)
    assert run.summary().startswith("compmode: UNFINISHED" if stopped_by else "compmode: ok")
    assert stopped_by in run.summary()


def test_an_exception_that_is_caught_inside_the_block_does_not_count(tmp_path):
    with compmode.comparison_mode(report=tmp_path) as run, pytest.raises(RuntimeError):
        right(X)
        raise RuntimeError
    assert (run.ok, stored(tmp_path).verdict) == (True, "ok")


@pytest.mark.parametrize(("mode", "is_unfinished"), [("raise", False), ("log", True)])
def test_a_mismatch_stays_the_verdict(tmp_path, mode, is_unfinished):
    with (
        pytest.raises((compmode.MismatchError, RuntimeError)),
        compmode.comparison_mode(mode, report=tmp_path),
    ):
        wrong(X)
        raise RuntimeError
    assert (stored(tmp_path).verdict, bool(stored(tmp_path).unfinished)) == ("mismatch", is_unfinished)


def test_the_mismatch_of_another_run_is_an_exception_like_any_other():
    with pytest.raises(compmode.MismatchError), compmode.comparison_mode() as outer:
        right(X)
        with compmode.comparison_mode("raise"):
            wrong(X)
    assert "UNFINISHED" in outer.summary()


def test_every_view_says_what_stopped_the_run(tmp_path, capsys):
    report(tmp_path, [("right",)])
    with new_invocation(), pytest.raises(RuntimeError), compmode.comparison_mode(report=tmp_path):
        right(X)
        raise RuntimeError("died")
    for flags in ([], ["--junit"], ["--html"]):
        assert main(["show", str(tmp_path), *flags]) == 2
        assert "RuntimeError: died" in capsys.readouterr().out
    assert "RuntimeError: died. Last op begun: right" in (tmp_path / "run-2.html").read_text()
    assert main(["show", str(tmp_path), "--json"]) == 2
    assert json.loads(capsys.readouterr().out)["runs"][0]["stopped_by"] == "RuntimeError: died"
    assert main(["diff", f"{tmp_path}@1", f"{tmp_path}@2"]) == 2
    assert "B did not finish" in capsys.readouterr().out


PRELUDE = """
import multiprocessing, threading, torch
torch.ones(2).neg()

def dies(error=RuntimeError):
    torch.ones(2).neg()
    raise error

def finish(worker):
    worker.start()
    worker.join()

Process = multiprocessing.get_context("fork").Process
"""
# Each child has a run of its own, so that one slow import of torch serves them all.
CHILDREN = """
finish(Process(target=dies))
finish(Process(target=dies, args=[SystemExit(0)]))
try:
    dies()
except RuntimeError:
    finish(Process(target=torch.ones(2).neg))
for ending in ENDINGS:
    if not os.fork():
        torch.ones(2).neg()
        exec(ending)
        break
    os.wait()
"""
ENDINGS = {
    "dies()": "RuntimeError",
    "sys.excepthook = print; dies()": "RuntimeError",
    "signal.raise_signal(signal.SIGINT)": "KeyboardInterrupt",
    "sys.exit(3)": "SystemExit: 3",
    "try: dies()\nexcept RuntimeError: sys.exit('failed')": "SystemExit: failed",
    "sys.exit(0)": "",
    "try: sys.exit(3)\nexcept SystemExit as error: kept = error": "",
    "try: sys.exit(3)\nexcept SystemExit: sys.exit()": "",
    "import code; code.InteractiveInterpreter().runsource('1 / 0')": "",
    "finish(threading.Thread(target=dies))": "RuntimeError",
    "finish(threading.Thread(target=dies, daemon=True))": "",
    "finish(threading.Thread(target=sys.exit))": "",
}


def test_how_a_process_ends_under_the_variable(tmp_path):
    source = f"{PRELUDE}ENDINGS = {list(ENDINGS)!r}\nsignal.signal(2, signal.default_int_handler){CHILDREN}"
    variables = {"COMPMODE": "log", "COMPMODE_DEVICES": "cpu", "COMPMODE_REPORT": "r"}
    result = processes.run(tmp_path, processes.script(tmp_path, source), **variables)
    assert (result.returncode, "Exception ignored" in result.stderr) == (0, False), result.stderr
    expected = ["", "RuntimeError", "", "", *ENDINGS.values()]
    found = [(run.stopped_by, run.verdict) for run in stored(tmp_path / "r").runs]
    assert found == [(cause, "unfinished" if cause else "ok") for cause in expected]


TESTS = """
import pytest, torch

@pytest.fixture(autouse=True)
def x():
    return torch.ones(2)

def test_passes(x): x.neg()
def test_skips(x): x.neg(); pytest.skip()
def test_dies(x): x.neg(); raise RuntimeError
def test_expects_an_error(x):
    with pytest.raises(RuntimeError): x.neg().view(3)
"""


def test_each_test_under_the_plugin(tmp_path):
    (tmp_path / "test_it.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "--compmode"]
    result = processes.run(tmp_path, command, COMPMODE_DEVICES="cpu", COMPMODE_REPORT="r")
    assert "1 failed, 2 passed, 1 skipped" in result.stdout
    assert [run.verdict for run in stored(tmp_path / "r").runs] == ["ok", "ok", "unfinished", "ok"]
