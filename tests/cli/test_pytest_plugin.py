"""The plugin, in new processes. These need compmode installed, for its entry point."""

import re
import sys

import pytest

from compmode.reports.store import reading
from tests.reports import processes

PRELUDE = """
import contextlib, unittest
from concurrent.futures import ThreadPoolExecutor
import pytest, torch, compmode

right = compmode.operation(golden=torch.neg, name="lib.right")(lambda x: -x)
wrong = compmode.operation(golden=torch.neg, name="lib.wrong")(lambda x: x * -1.01)
unjudged = compmode.operation(golden=lambda x: 1 / 0, name="lib.unjudged")(lambda x: -x)
x = torch.ones(4)
"""
SUITE = """
def test_PASSED_healthy(): right(x)
def test_PASSED_no_op(): pass
def test_FAILED_at_once():
    wrong(x)
    open("went on", "w")
def test_FAILED_swallowed():
    with contextlib.suppress(AssertionError): wrong(x)
def test_FAILED_swallowed_then_skipped():
    with pytest.raises(AssertionError): wrong(x)
    pytest.skip()
def test_FAILED_nested():
    with compmode.comparison_mode(): wrong(x)
def test_FAILED_nested_and_expected():
    with pytest.raises(compmode.MismatchError), compmode.comparison_mode("raise"): wrong(x)
def test_FAILED_nested_on_a_thread():
    ThreadPoolExecutor().submit(compmode.comparison_mode()(wrong), x).result()
def test_FAILED_nested_unchecked():
    with compmode.comparison_mode(): unjudged(x)
@pytest.mark.compmode
def test_PASSED_only_a_nested_run_checks():
    with compmode.comparison_mode(): right(x)
@pytest.mark.compmode(enable_comparison_mode=False)
def test_PASSED_expected_and_opted_out():
    with pytest.raises(compmode.MismatchError), compmode.comparison_mode("raise"): wrong(x)
def test_PASSED_verify_answers_its_caller():
    with pytest.raises(compmode.MismatchError): compmode.verify([x], torch.sin, torch.cos)
def test_FAILED_unchecked(): right(x), unjudged(x)
def test_SKIPPED_plainly(): pytest.skip()
@pytest.mark.compmode
def test_FAILED_marked_but_no_op(): pass
@pytest.mark.compmode(on_mismatch="log")
def test_FAILED_log_mode(): wrong(x)
@pytest.mark.compmode(require="lib.other")
def test_FAILED_required(): right(x)
@pytest.mark.compmode(levles="local")
def test_FAILED_typo(): right(x)
@pytest.mark.compmode(enable_comparison_mode=False)
def test_PASSED_opted_out(): wrong(x)
@pytest.mark.compmode(known=("lib.wrong", 0.05, "scale bug"))
def test_XFAIL_known(): wrong(x)
@pytest.mark.compmode(known=("lib.wrong", 0.001, "scale bug"))
def test_FAILED_worse_than_known(): wrong(x)
@pytest.mark.compmode(known=("lib.wrong", 0.05, "scale bug"))
def test_FAILED_known_and_own_assert(): assert wrong(x) is None
@pytest.mark.compmode(known=("lib.right", 0.05, "old bug"))
def test_PASSED_fixed(): right(x)
@pytest.mark.compmode(exclude="lib.unjudged")
class TestMarked:
    def test_PASSED_excluded(self): right(x), unjudged(x)
    @pytest.mark.compmode(exclude="lib.wrong")
    def test_PASSED_own_marker_wins(self): right(x), wrong(x)
class TestUnit(unittest.TestCase):
    def test_FAILED_unittest(self): wrong(x)
"""


def run_pytest(folder, source, *arguments, **variables):
    (folder / "test_it.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-v", "--strict-markers", "-p", "no:hypothesispytest"]
    return processes.run(folder, [*command, *arguments], **variables)


def test_each_test_ends_as_its_name_says(tmp_path):
    result = run_pytest(tmp_path, PRELUDE + SUITE, "--compmode")
    outcomes = re.findall(r"^test_it\S+test_([A-Z]+)_(\w+) ([A-Z]+)", result.stdout, re.MULTILINE)
    assert len(outcomes) == SUITE.count("def test_"), result.stdout
    assert [name for wanted, name, found in outcomes if wanted != found] == []
    assert not (tmp_path / "went on").exists()
    for words in (
        "lib.wrong is wrong",
        "did you mean 'levels'",
        "'lib.right' looks fixed",
        "checked nothing",
    ):
        assert words in result.stdout


def test_the_marker_alone_switches_it_on(tmp_path):
    suite = "def test_plain(): wrong(x)\n@pytest.mark.compmode\ndef test_marked(): wrong(x)\n"
    result = run_pytest(tmp_path, PRELUDE + suite)
    assert re.findall(r"test_(\w+) (PASSED|FAILED)", result.stdout) == [
        ("plain", "PASSED"),
        ("marked", "FAILED"),
    ]


@pytest.mark.parametrize(("arguments", "status"), [([], 1), (["--collect-only"], 0)])
def test_a_session_that_checked_nothing_fails(tmp_path, arguments, status):
    result = run_pytest(tmp_path, "def test_it(): pass", "--compmode", *arguments)
    assert (result.returncode, "NOTHING WAS CHECKED" in result.stdout) == (status, bool(status))


def test_idle_it_imports_no_torch(tmp_path):
    result = run_pytest(tmp_path, "import sys\ndef test_it(): assert 'torch' not in sys.modules")
    assert (result.returncode, "compmode:" in result.stdout) == (0, False)


def test_xdist_workers_share_the_totals_and_one_invocation(tmp_path):
    suite = "def test_a(): right(x)\ndef test_b(): right(x)\n"
    result = run_pytest(tmp_path, PRELUDE + suite, "--compmode", "-n2", COMPMODE_REPORT="r")
    assert (result.returncode, "2 op calls checked in 2 tests" in result.stdout) == (0, True)
    found = reading.load(tmp_path / "r/report.sqlite")
    assert sorted(run.label for run in found.runs) == ["test_it.py::test_a", "test_it.py::test_b"]


def test_a_rank_that_is_left_out_passes(tmp_path):
    suite = "@pytest.mark.compmode(ranks=0)\ndef test_it(): wrong(x)\n"
    assert run_pytest(tmp_path, PRELUDE + suite, RANK="1", WORLD_SIZE="2").returncode == 0
