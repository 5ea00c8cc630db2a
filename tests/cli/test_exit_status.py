"""A mismatch reaches the exit status, wherever in the process it was found."""

import sys

import pytest

from tests.reports import processes

PRELUDE = """
import atexit, contextlib, multiprocessing, threading
import torch, compmode

right = compmode.operation(golden=torch.neg, name="lib.right")(lambda x: -x)
wrong = compmode.operation(golden=torch.neg, name="lib.wrong")(lambda x: x * -1.01)
unjudged = compmode.operation(golden=lambda x: 1 / 0, name="lib.unjudged")(lambda x: -x)
x = torch.ones(4)
right(x)

def caught():
    with contextlib.suppress(Exception): wrong(x)

def finished(worker):
    worker.start()
    worker.join()
    return worker
"""
FORKED = "finished(multiprocessing.get_context('fork').Process(target=caught))"


@pytest.mark.parametrize(
    ("source", "status", "words"),
    [
        ("with compmode.comparison_mode(report='mine'): wrong(x)", 1, "lib.wrong is wrong"),
        ("compmode.comparison_mode(report=False).__enter__(); wrong(x)", 1, "lib.wrong is wrong"),
        ("with compmode.comparison_mode(): wrong(x)", 1, "2 op calls checked, 1 failed locally"),
        (f"with compmode.comparison_mode(): right(x); {FORKED}", 1, "3 op calls checked, 1 failed locally"),
        ("with compmode.comparison_mode(report=False): unjudged(x)", 2, "lib.unjudged"),
        ("with compmode.comparison_mode(report=False): right(x)", 0, "ok. 2 op calls checked"),
        ("compmode.blame(lambda: wrong(x), report=False)", 1, "2 op calls checked, 1 failed locally"),
    ],
)
def test_a_nested_run_under_compmode_run(tmp_path, source, status, words):
    command = [sys.executable, "-m", "compmode", "run", "--", *processes.script(tmp_path, PRELUDE + source)]
    result = processes.run(tmp_path, command)
    assert (result.returncode, words in result.stdout) == (status, True), result.stdout + result.stderr


@pytest.mark.parametrize(
    ("mode", "source", "status"),
    [
        ("raise", "finished(threading.Thread(target=wrong, args=[x]))", 1),
        ("raise", "with compmode.comparison_mode('log'): wrong(x)", 1),
        ("raise", f"sys.exit(10 + {FORKED}.exitcode)", 11),
        ("raise", "with contextlib.suppress(ValueError): compmode.verify([x], torch.sin, torch.cos)", 0),
        ("log", "wrong(x); sys.exit(7)", 7),
        ("log", "with compmode.comparison_mode('raise'): caught()", 0),
    ],
)
def test_under_the_variable(tmp_path, mode, source, status):
    result = processes.run(tmp_path, processes.script(tmp_path, PRELUDE + source), COMPMODE=mode)
    assert result.returncode == status, result.stderr


def test_a_caught_error_fails_the_process_only_after_its_own_ending(python, tmp_path):
    early = "import atexit; atexit.register(print, 'handler')"
    late = "left = open('left', 'w'); left.write('open'); caught()"
    result = python(early + PRELUDE + late, COMPMODE="raise")
    assert (result.returncode, result.stdout, (tmp_path / "left").read_text()) == (1, "handler\n", "open")
