import math

import pytest

from compmode.cli import main
from tests.reports.making import Writer, new_invocation, report

STEADY = ("aten.relu", "stem")


@pytest.mark.parametrize(
    ("before", "after", "status", "words"),
    [
        (("ok", 1e-3), ("culprit", 0.2), 1, "1 worse, 0 better"),
        (("culprit", 0.2), ("ok", 1e-3), 0, "0 worse, 1 better"),
        (("culprit", 0.2), ("culprit", 0.25), 0, "2 the same"),
        (("culprit", 0.2), ("culprit", math.inf), 1, "1 worse"),
        (("culprit", math.inf), ("culprit", math.nan), 0, "2 the same"),
        (("ok", 2e-3), ("ok", 8e-3), 1, "1 worse"),
        (("ok", 0.0), ("ok", 1e-3), 0, "2 the same"),
        (("ok", 1e-3), ("unchecked",), 1, "1 worse"),
        (("culprit", 0.2), ("unchecked",), 1, "1 worse"),
        (("ok", 1e-3), ("drifted", 1e-3), 1, "through drift alone"),
        (None, ("culprit", 0.2), 1, "1 worse"),
        (None, ("ok", 1e-3), 0, "1 only in B"),
        (("culprit", 0.2), None, 0, "0 better, 1 the same, 1 only in A"),
    ],
)
def test_what_counts_as_a_change(tmp_path, capsys, before, after, status, words):
    for side in (before, after):
        report(tmp_path, [STEADY, ("aten.mm", "head", *side)] if side else [STEADY])
    assert main(["diff", f"{tmp_path}@1", str(tmp_path)]) == status
    text = capsys.readouterr().out
    assert words in text
    assert "aten.relu" not in text


def test_no_overlap_or_an_unfinished_run_is_not_good_news(tmp_path, capsys):
    report(tmp_path / "a", [STEADY])
    report(tmp_path / "b", [("aten.mm",)])
    with new_invocation():
        writer = Writer(tmp_path / "c").op(*STEADY).op(*STEADY, "drifted")
    assert main(["diff", str(tmp_path / "a"), str(tmp_path / "b")]) == 2
    assert "nothing was compared" in capsys.readouterr().out
    assert main(["diff", str(tmp_path / "c"), str(tmp_path / "a")]) == 2
    assert "A did not finish" in capsys.readouterr().out
    writer.close(keep=False)
