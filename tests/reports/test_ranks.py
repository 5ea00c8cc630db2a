"""A folder in which each rank wrote a file of its own."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import pytest

from compmode.cli import main
from compmode.core import ranks
from tests.reports.making import Writer, job, new_invocation, on_rank, report

OK, BAD = ("aten.add", "a"), ("aten.mm", "b", "culprit")


def show(capsys, *arguments):
    status = main(["show", *map(str, arguments)])
    return status, capsys.readouterr().out


def as_json(capsys, *arguments):
    return json.loads(show(capsys, *arguments, "--json")[1])


def test_every_view_names_the_rank(tmp_path, capsys):
    job(tmp_path, [OK, ("lib.x", "", "unchecked")], [OK, BAD], [OK, OK, BAD])
    assert {path.name for path in tmp_path.iterdir()} == {"rank-0", "rank-1", "rank-2"}
    status, text = show(capsys, tmp_path, "--html", "--junit", tmp_path / "junit.xml")
    rows = [" ".join(line.split()) for line in text.splitlines()]
    assert status == 1
    assert "aten.mm b ranks 1, 2 2 0.001 run 2, call 2, step 0" in rows
    assert "lib.x rank 0 1 no golden" in rows
    assert "aten.mm is wrong on rank 1" in text
    assert "ranks 1, 2</h3>" in (tmp_path / "invocation-1.html").read_text()
    junit = ElementTree.parse(tmp_path / "junit.xml")
    assert "it failed on ranks 1, 2" in junit.find(".//failure").text
    assert "1 call on rank 0" in junit.find(".//error").text
    found = as_json(capsys, tmp_path / "report.sqlite")
    assert found["totals"] == {"checked": 6, "local_failures": 2, "global_failures": 0, "unchecked": 1}
    assert (found["culprits"][0]["ranks"], found["unchecked"][0]["ranks"]) == ([1, 2], [0])
    assert [(run["rank"], run["world_size"]) for run in found["runs"]] == [(0, 3), (1, 3), (2, 3)]
    assert as_json(capsys, tmp_path, "--run", 3)["culprits"][0]["ranks"] == [2]


def cut_short(folder):
    path = folder / "report.sqlite"
    path.write_bytes(path.read_bytes()[:20_000])


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (shutil.rmtree, "no run was stored"),
        (cut_short, "truncated"),
        (lambda folder: (folder / "report.sqlite").unlink(), "there is no report"),
    ],
)
def test_a_rank_whose_file_is_lost_is_never_a_pass(tmp_path, capsys, harm, words):
    job(tmp_path / "whole", [OK], [OK])
    assert show(capsys, tmp_path / "whole")[0] == 0
    folder = shutil.copytree(tmp_path / "whole", tmp_path / "harmed")
    harm(folder / "rank-1")
    for flags in ([], ["--junit"], ["--json"]):
        status, text = show(capsys, folder, *flags)
        assert (status, words in text) == (2, True)
    assert as_json(capsys, folder)["missing_ranks"][0]["ranks"] == [1]
    assert "incomplete" in show(capsys, folder, "--list")[1]
    show(capsys, folder, "--html")
    assert words in (folder / "invocation-1.html").read_text()
    assert main(["diff", str(tmp_path / "whole"), str(folder)]) == 2
    assert "in B, rank 1" in capsys.readouterr().out


def test_an_older_pass_does_not_stand_in_for_a_job_whose_files_are_all_damaged(tmp_path, capsys):
    report(tmp_path, [OK])
    job(tmp_path, [BAD], [BAD])
    [cut_short(tmp_path / f"rank-{rank}") for rank in (0, 1)]
    assert show(capsys, tmp_path)[0] == 2


def test_a_rank_that_died_or_checked_nothing_is_no_pass_unless_it_was_left_out(tmp_path, capsys):
    job(tmp_path, [OK], [])
    assert as_json(capsys, tmp_path)["missing_ranks"] == [
        {"ranks": [1], "reason": "nothing was checked there"}
    ]
    job(tmp_path, [OK], [], None, chosen=(range(1),))
    assert show(capsys, tmp_path)[0] == 0
    with new_invocation():
        with on_rank(0, 2):
            Writer(tmp_path).op().close()
        with on_rank(1, 2):
            dying = Writer(tmp_path).op("aten.fatal")
    status, text = show(capsys, tmp_path)
    dying.close()
    assert status == 2
    assert "(rank 1) did not finish" in text.replace(", rank", " (rank")
    assert "aten.fatal" in text


def test_one_ranks_folder_is_not_the_job(tmp_path, capsys):
    job(tmp_path, [OK], [BAD])
    assert show(capsys, tmp_path / "rank-0")[0] == 2
    assert "this is one rank of 2" in (tmp_path / "rank-0/run-1.html").read_text()


def test_jobs_and_plain_runs_share_a_released_folder(tmp_path, capsys):
    shutil.copy(Path(__file__).with_name("format_1.sqlite"), tmp_path / "report.sqlite")
    before = as_json(capsys, f"{tmp_path}@1")
    with mock.patch("time.time", side_effect=range(4 * 10**9, 5 * 10**9)):  # later than any in that file
        job(tmp_path, [OK], [BAD])
        report(tmp_path, [OK])
        job(tmp_path, [OK], [OK], [OK])
    assert as_json(capsys, f"{tmp_path}@1") == before
    found = [as_json(capsys, f"{tmp_path}@{n}") for n in (3, 4, 5)]
    assert [(f["verdict"], len(f["runs"])) for f in found] == [("mismatch", 2), ("ok", 1), ("ok", 3)]
    assert as_json(capsys, tmp_path) == found[-1]
    assert main(["show", f"{tmp_path}@6"]) == 2


def test_ranks_from_two_hosts_join_by_the_name_of_their_job(tmp_path, capsys):
    for name, ops in (("first", BAD), ("second", OK)):
        for rank in (0, 1):
            with new_invocation(), on_rank(rank, 2), mock.patch.object(ranks.known, "job", name):
                Writer(tmp_path / f"host{rank}").op(*ops).close()
    assert show(capsys, tmp_path / "host0")[0] == 2
    shutil.copytree(tmp_path / "host1", tmp_path / "host0", dirs_exist_ok=True)
    assert [show(capsys, f"{tmp_path / 'host0'}@{n}")[0] for n in (1, 2)] == [1, 0]


def test_a_rank_that_is_known_late_is_still_named(tmp_path, capsys):
    with new_invocation():
        writer = Writer(tmp_path).op()
        with on_rank(1, 2):
            writer.op(*BAD).close()
    found = as_json(capsys, tmp_path)
    assert (found["culprits"][0]["ranks"], found["missing_ranks"][0]["ranks"]) == ([1], [0])


def test_a_job_of_one_writes_what_a_plain_run_does(tmp_path):
    with on_rank(0, 1):
        report(tmp_path, [OK])
    assert {path.name for path in tmp_path.iterdir()} == {"report.sqlite", "run-1.html"}


def test_diff_sees_a_fault_reach_another_rank(tmp_path, capsys):
    job(tmp_path, [OK, BAD], [OK, BAD[:2]])
    job(tmp_path, [OK, BAD[:2]], [OK, BAD])
    assert main(["diff", f"{tmp_path}@1", f"{tmp_path}@2"]) == 1
    assert "on rank 0 culprit 0.001 on rank 1" in " ".join(capsys.readouterr().out.split())


def test_ranks_are_named_briefly_and_read_from_any_launcher():
    assert [ranks.named(listed) for listed in ([], [3], [1, 0], [6, 0, 1, 2])] == [
        "",
        "rank 3",
        "ranks 0, 1",
        "ranks 0-2, 6",
    ]
    with mock.patch.dict(os.environ, OMPI_COMM_WORLD_RANK="2", OMPI_COMM_WORLD_SIZE="4"):
        assert ranks.place() == (2, 4)
