import torch
from loguru import logger

import compmode
from compmode.reports import tally

wrong = compmode.operation(golden=torch.neg, name="lib.{wrong}<b>")(torch.clone)


def test_message_has_the_op_the_line_and_the_figures(logged):
    with compmode.comparison_mode():
        wrong(torch.tensor([0.0, 1.5]))
    assert logged[0].splitlines()[0] == "lib.{wrong}<b> is wrong (local, call 1, step 0)"
    assert "test_log.py:12  wrong(torch.tensor([0.0, 1.5]))" in logged[0]
    assert "float32[2]: 1 of 2 values" in logged[0]
    assert "worst at [1]: 1.5, golden -1.5" in logged[0]


def test_repeats_are_folded_and_lists_capped_with_their_totals(logged, monkeypatch):
    monkeypatch.setattr(tally, "KEPT_PER_LEVEL", 5)
    with compmode.comparison_mode() as run:
        for _ in range(30):
            wrong(torch.ones(2))
    assert (len(logged), len(run.culprits), run.culprit_count) == (2, 5, 30)
    assert "30 failed locally" in logged[1]


def test_the_hosts_handlers_are_left_alone():
    before = repr(logger)
    with compmode.comparison_mode():
        wrong(torch.ones(2))
    assert repr(logger) == before
