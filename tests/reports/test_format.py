"""Never write format_1.sqlite again: it is the proof that the first release's files still open."""

import contextlib
import json
import shutil
import sqlite3
from pathlib import Path

import pytest

from compmode.cli import main
from compmode.reports.store import reading
from tests.reports.making import Writer, new_invocation, report

FORMAT_1 = Path(__file__).with_name("format_1.sqlite")


def test_format_1_is_read(capsys, tmp_path):
    assert main(["show", f"{FORMAT_1}@1", "--json", "--html", str(tmp_path / "page.html")]) == 1
    found = json.loads(capsys.readouterr().out)
    assert found["totals"] == {"checked": 3, "local_failures": 1, "global_failures": 1, "unchecked": 1}
    assert found["culprits"][0]["first"]["stack"][0]["source"] == "y = layer(x)"
    assert found["left_out"] == [{"op": "aten.relu", "reason": "excluded", "calls": 2}]
    assert "column 1 is wrong" in (tmp_path / "page.html").read_text()
    assert main(["show", str(FORMAT_1)]) == 2
    assert "Last op begun: aten.conv in stem (call 1, step 0)" in capsys.readouterr().out


def test_format_1_takes_new_runs(tmp_path):
    path = Path(shutil.copy(FORMAT_1, tmp_path / "report.sqlite"))
    report(tmp_path, [()])
    assert [reading.load(path, n).verdict for n in (1, 2, 3)] == ["mismatch", "unfinished", "ok"]


def execute(path, statement):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute(statement)


def foreign(path):
    path.unlink()
    execute(path, "CREATE TABLE runs (id)")


def scribble(path):
    path.write_bytes(path.read_bytes()[:-4096] + b"\xff" * 4096)


DAMAGE = {
    "half": (lambda path: path.write_bytes(path.read_bytes()[:20_000]), "truncated"),
    "one byte short": (lambda path: path.write_bytes(path.read_bytes()[:-1]), "truncated"),
    "scribbled": (scribble, "damaged"),
    "text": (lambda path: path.write_text("hello\n" * 50), "not a compmode report"),
    "foreign": (foreign, "not a compmode report"),
    "newer": (lambda path: execute(path, "PRAGMA user_version = 2"), "format 2"),
}


@pytest.mark.parametrize(("damage", "words"), DAMAGE.values(), ids=DAMAGE)
def test_a_bad_file_is_refused_and_left_alone(tmp_path, capsys, damage, words):
    path = Path(shutil.copy(FORMAT_1, tmp_path / "report.sqlite"))
    damage(path)
    before = path.read_bytes()
    for arguments in (["show"], ["diff", str(FORMAT_1)]):
        assert main([*arguments, str(tmp_path)]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert words in line
    with new_invocation():
        writer = Writer(tmp_path).op(status="culprit")
    assert writer.close() is None
    (error,) = writer.errors
    assert words in error
    assert path.read_bytes() == before


@pytest.mark.parametrize("content", [b"", b"S"])
def test_a_file_cut_to_nothing_is_refused(tmp_path, capsys, content):
    (tmp_path / "report.sqlite").write_bytes(content)
    assert main(["show", str(tmp_path)]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1


def flips(data):
    """One bit in every 23rd byte that is in use, which reaches the header, the schema and the rows."""
    used = [index for index, byte in enumerate(data) if byte]
    return [(index, 1 << index % 8) for index in used[::23]]


@pytest.mark.parametrize("flags", [[], ["--junit"], ["--json", "--html"], ["--list"], None], ids=str)
def test_a_flipped_bit_is_never_a_traceback_or_a_pass(tmp_path, capsys, flags):
    report(
        tmp_path, [(), ("aten.add", "a", "culprit"), ("lib.x", "", "unchecked"), ("lib.y", "", "imprecise")]
    )
    path = tmp_path / "report.sqlite"
    command = ["diff", f"{FORMAT_1}@1", str(path)] if flags is None else ["show", str(path), *flags]
    data, refused = path.read_bytes(), 0
    for index, bit in flips(data):
        path.write_bytes(data[:index] + bytes([data[index] ^ bit]) + data[index + 1 :])
        status, said = main(command), capsys.readouterr()
        if said.err.startswith("compmode: "):
            assert (status, len(said.err.splitlines())) == (2, 1)
            refused += 1
        assert status or flags == ["--list"]
    assert refused > 20


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE mismatches SET stats = '[]'",
        "UPDATE runs SET checked = 'x'",
        "UPDATE unchecked SET op = x'ff'",
    ],
)
def test_a_value_of_the_wrong_type_shows_no_verdict(tmp_path, capsys, statement):
    report(tmp_path, [("aten.add", "a", "culprit"), ("lib.x", "", "unchecked")])
    execute(tmp_path / "report.sqlite", statement)
    status, said = main(["show", str(tmp_path)]), capsys.readouterr()
    assert (status, said.out, said.err.count("\n"), "damaged" in said.err) == (2, "", 1, True)


def test_a_garbled_value_is_refused(tmp_path, capsys):
    execute(shutil.copy(FORMAT_1, tmp_path / "report.sqlite"), "UPDATE mismatches SET stats = '{'")
    assert main(["show", f"{tmp_path}@1"]) == 2
    assert "damaged" in capsys.readouterr().err
