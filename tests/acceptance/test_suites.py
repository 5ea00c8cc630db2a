"""A slice of the crossing is unharmed by a run, and the runner that says so does catch planted faults."""

from benchmarks.suites import scoring
from benchmarks.suites.__main__ import main

PLANTED = """
import os, sys
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode as mode

def in_a_run():
    return type(mode()).__module__.startswith("compmode")

def test_healthy():
    assert (torch.ones(2) + 1).tolist() == [2, 2]

def test_fails_plainly():
    assert False

def test_slow():
    while True:
        pass

def test_fails():
    assert not in_a_run(), "planted harm"

def test_crashes():
    if in_a_run():
        os.abort()

def test_hangs():
    while in_a_run():
        pass

def test_records_other_results(record_property):
    record_property("results", in_a_run())

def test_any_mode():
    assert mode() is None

def test_worse_than_any_mode():
    assert mode() is None, "in a run" if in_a_run() else "under any mode"

def test_unstable(record_property):
    record_property("results", os.getpid())

def test_alarm():
    if in_a_run():
        sys.modules["compmode"].operation(golden=lambda x: x + 1)(lambda x: x + 2)(torch.ones(2))

def test_unchecked():
    if in_a_run():
        sys.modules["compmode"].operation(golden=lambda x: 1 / 0)(lambda x: x + 2)(torch.ones(2))
"""


def stored(store, name):
    plain, checked = (scoring.load(store / folder / f"{name}.json") for folder in ("plain", "checked"))
    kinds = {test.split("::")[1]: list(scoring.kinds(plain[test], row)) for test, row in checked.items()}
    return plain, checked, kinds


def test_a_slice_of_the_crossing_has_no_harm_and_no_alarm(tmp_path):
    status = main(["crossing", "--every", "20", "--slow", "2", "--store", str(tmp_path)])
    assert status == 0, (tmp_path / "checked/crossing.txt").read_text()
    plain, checked, _ = stored(tmp_path, "crossing")
    counts = scoring.counts(plain, checked, slow=2)
    assert counts["tests"] > 200
    assert counts["calls"] > 2000
    assert counts["unstable"] + counts["any mode"] < counts["tests"] / 10


def test_the_runner_tells_planted_faults_apart_and_reruns_only_those(tmp_path):
    suite = tmp_path / "test_planted.py"
    suite.write_text(PLANTED)
    arguments = [str(suite), "--limit", "2", "--store", str(tmp_path)]
    assert main(arguments) == 1
    plain, checked, kinds = stored(tmp_path, "test_planted")
    assert kinds == {
        "test_healthy": [],
        "test_fails": ["harm"],
        "test_crashes": ["harm"],
        "test_hangs": ["harm"],
        "test_records_other_results": ["harm"],
        "test_any_mode": ["any mode"],
        "test_worse_than_any_mode": ["harm"],
        "test_unstable": ["unstable"],
        "test_alarm": ["alarms"],
        "test_unchecked": ["unchecked"],
    }
    details = (tmp_path / "checked/test_planted.txt").read_text()
    for text in ("planted harm", "crashed: exit status -6", "hung: out of time", "is wrong"):
        assert text in details

    # The faults are mended, and the healthy test would now fail if it were run again in any way.
    mended = PLANTED.replace('startswith("compmode")', 'startswith("nothing")').replace("[2, 2]", "[]")
    suite.write_text(mended)
    assert main([*arguments, "--again"]) == 0
    plain_again, checked_again, _ = stored(tmp_path, "test_planted")
    assert plain_again == plain
    assert checked_again["test_planted.py::test_healthy"] == checked["test_planted.py::test_healthy"]


def test_a_suite_that_cannot_be_collected_is_a_failure(tmp_path, capsys):
    (tmp_path / "test_broken.py").write_text("import no_such_module")
    assert main([str(tmp_path / "test_broken.py"), "--store", str(tmp_path)]) == 1
    assert "pytest ended with status" in capsys.readouterr().out
