"""The rows that were written for the judge's rules, and the command that switches those rules off."""

import pytest

from benchmarks.corpus import findings, rules, special_cases
from benchmarks.corpus.__main__ import main
from benchmarks.corpus.row import declared_in

ROWS = [*declared_in(special_cases), *declared_in(findings)]


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_a_row_gets_its_grade(row):
    assert row.judge() in row.expected


def test_each_switch_still_matches_the_source():
    assert all(rule.patch for rule in (*rules.EXCUSES, *rules.LIMITS))


def test_the_command_says_whether_a_rule_changes_a_row(capsys, monkeypatch):
    monkeypatch.setattr("loguru.logger.disable", lambda name: None)  # later tests read the log
    assert main(["--sources", "traits", "--rules", "traits", "--most", "1"]) == 0
    assert "imprecise, but without it fails" in capsys.readouterr().out
    assert main(["--sources", "traits", "--rules", "exact_ties"]) == 1
    assert "no row changes" in capsys.readouterr().out
