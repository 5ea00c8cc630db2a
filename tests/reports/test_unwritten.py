"""A run that could not write never leaves an earlier verdict on show."""

import json

import pytest

from compmode.cli import main
from tests.reports import processes
from tests.reports.making import job, report

FULL_DISK = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))\n"
LOST_RUN = "assert Writer('r').op(status='culprit').close() is None\n"


@pytest.fixture
def show(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *words: (main(["show", *words]), "".join(capsys.readouterr()))


def run(folder, source, **variables):
    result = processes.run(folder, processes.script(folder, source), **variables)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("variables", [{}, {"RANK": "1", "WORLD_SIZE": "2"}], ids=["alone", "a rank"])
@pytest.mark.parametrize("status", ["ok", "culprit"])
def test_an_earlier_invocation_is_shown_only_by_its_number(tmp_path, show, status, variables):
    (job if variables else report)(tmp_path / "r", *[[("aten.mm", "", status)]] * 2)
    run(tmp_path, FULL_DISK + LOST_RUN, **variables)
    code, text = show("r", "--json")
    assert (code, text.count("\n"), "could not write" in text) == (2, 1, True)
    assert show("r@1")[0] == int(status == "culprit")


def test_the_next_run_stores_the_loss_and_has_its_own_verdict(tmp_path, show):
    report(tmp_path / "r", [()])
    run(tmp_path, FULL_DISK + LOST_RUN)
    report(tmp_path / "r", [()])
    assert [show(name)[0] for name in ("r@1", "r@2", "r@3", "r")] == [0, 2, 0, 0]
    assert "a failure to write" in show("r@2")[1]
    assert list(tmp_path.glob("r/unwritten*")) == []


@pytest.mark.parametrize("recovers", [False, True])
def test_the_other_runs_of_its_invocation_are_not_ok_without_it(tmp_path, show, recovers):
    fine, forked = (
        "Writer('r').op().close()\n",
        f"if not os.fork(): exec({FULL_DISK + LOST_RUN!r}); os._exit(0)\n",
    )
    run(tmp_path, f"{fine}{forked}os.wait()\n{fine * recovers}")
    code, text = show("r", "--json")
    assert (code, json.loads(text)["verdict"]) == (2, "unfinished")
    assert "unfinished" in show("r", "--list")[1]
    assert "<error" in show("r", "--junit")[1]
