import contextlib
import math
import shutil
import sqlite3
import threading
import tracemalloc

import pytest

from compmode.records import CallRecord
from compmode.reports import recorder
from compmode.reports.store import reading
from tests.reports import processes
from tests.reports.making import Writer, mismatch, new_invocation, report


def load(folder, **which):
    return reading.load(reading.locate(folder), **which)


def run_script(folder, source, **variables):
    return processes.run(folder, processes.script(folder, source), **variables)


def test_a_run_is_stored_whole(tmp_path):
    writer = Writer(tmp_path).op().op("aten.add", "a.b", "culprit", math.nan).op("lib.x", "", "unchecked")
    writer.tally.left_out["aten.relu", "excluded"] = 3
    writer.tally.notes["topic"] = "a note"
    page = writer.close()
    found = load(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"report.sqlite", page.name}
    assert found.totals == {"checked": 2, "local_failures": 1, "global_failures": 0, "unchecked": 1}
    assert (found.unchecked, found.left_out) == ([("lib.x", "no golden", 1)], [("aten.relu", "excluded", 3)])
    assert (found.notes, found.runs[0].options) == (["a note"], {"devices": "sim"})
    (culprit,) = found.culprits
    assert (culprit.op, culprit.module, culprit.error) == ("aten.add", "a.b", math.inf)
    assert culprit.first["stack"][0]["source"] == "y = layer(x)"


def test_a_second_run_loses_nothing_of_the_first(tmp_path):
    first = report(tmp_path, [("aten.mm", "", "culprit")])
    before = first.read_bytes()
    assert report(tmp_path, [()]) != first
    assert first.read_bytes() == before
    assert (load(tmp_path).verdict, load(tmp_path, invocation=1).verdict) == ("ok", "mismatch")


def test_reproducers_move_with_their_folder(tmp_path):
    Writer(tmp_path / "a").op(status="culprit", reproducer=str(tmp_path / "a/repro/test_1.py")).close()
    (tmp_path / "a").rename(tmp_path / "b")
    assert load(tmp_path / "b").culprits[0].first["reproducer"] == str(tmp_path / "b/repro/test_1.py")


def test_culprits_past_the_cap_are_still_counted(tmp_path):
    writer = Writer(tmp_path).op(status="culprit")
    for call in (2, 3):
        writer.recorder.end(CallRecord(call, "aten.add", "late", 0, "culprit", 0.5))
    writer.close()
    assert [(c.op, c.calls, bool(c.first)) for c in load(tmp_path).culprits] == [
        ("aten.mm", 1, True),
        ("aten.add", 2, False),
    ]


def test_a_run_that_is_not_kept_leaves_nothing(tmp_path):
    page = report(tmp_path, [()])
    with new_invocation():
        assert Writer(tmp_path).op().close(keep=False) is None
    assert [item.id for item in reading.invocations(tmp_path / "report.sqlite")] == [1]
    assert {path.name for path in tmp_path.iterdir()} == {"report.sqlite", page.name}


@pytest.mark.parametrize(
    "ending", ["os.kill(os.getpid(), signal.SIGKILL)", "import ctypes; ctypes.string_at(0)"]
)
@pytest.mark.parametrize("before", [0, 500])
def test_a_crash_shows_the_very_op(tmp_path, ending, before):
    source = f"w = Writer('r')\nfor _ in range({before}): w.op('a.much.longer.name')\n"
    assert run_script(tmp_path, f"{source}w.recorder.begin(501, 'fatal', 'm', 7)\n{ending}").returncode < 0
    found = load(tmp_path / "r")
    assert (found.verdict, found.runs[0].last_op) == ("unfinished", (501, "fatal", "m", 7))


def test_the_file_alone_holds_the_op_as_of_the_last_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "_BATCH_SECONDS", 0)
    writer = Writer(tmp_path / "r").op().op("lib.x", status="unchecked")
    writer.recorder.begin(3, "fatal", "", 0)
    shutil.copy(tmp_path / "r/report.sqlite", tmp_path)
    writer.close()
    found = load(tmp_path)
    assert (found.runs[0].last_op.op, found.unchecked) == ("fatal", [("lib.x", "no golden", 1)])


def test_a_mismatch_is_on_disk_at_once(tmp_path):
    run_script(tmp_path, "Writer('r').recorder.mismatch(mismatch(1, 'bad'))\nos._exit(0)")
    found = load(tmp_path / "r")
    assert (found.verdict, found.culprits[0].op, len(found.unfinished)) == ("mismatch", "bad", 1)


KILLED_IN_MID_WRITE = """
import sqlite3
db = sqlite3.connect('report.sqlite', isolation_level=None)
db.execute('PRAGMA cache_size = 1')
db.execute('BEGIN')
db.execute('DELETE FROM runs')
db.execute("INSERT INTO notes VALUES (1, 'note', zeroblob(1000000))")
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_half_written_transaction_is_read_past_without_a_write(tmp_path):
    report(tmp_path, [()])
    run_script(tmp_path, KILLED_IN_MID_WRITE)
    before = {path: path.read_bytes() for path in tmp_path.glob("report.sqlite*")}
    assert (len(before), load(tmp_path).verdict) == (2, "ok")
    assert {path: path.read_bytes() for path in tmp_path.glob("report.sqlite*")} == before
    report(tmp_path, [()])
    assert load(tmp_path).invocation == 2


FULL_DISK = """
import resource
w = Writer('r')
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
for _ in range(30_000): w.op()
print(w.close(), w.recorder.failed, len(w.errors), w.errors[0])
"""


def test_a_full_disk_is_one_error_and_spares_earlier_runs(tmp_path):
    report(tmp_path / "r", [()])
    assert run_script(tmp_path, FULL_DISK).stdout.startswith("None True 1 cannot write the report in")
    assert [load(tmp_path / "r", invocation=n).verdict for n in (1, 2)] == ["ok", "unfinished"]


@pytest.mark.parametrize("folder", ["file", "file/below"])
def test_an_unwritable_folder_is_one_error(tmp_path, folder):
    (tmp_path / "file").touch()
    writer = Writer(tmp_path / folder).op().op(status="culprit")
    assert (writer.close(), writer.recorder.failed, len(writer.errors)) == (None, True, 1)


def test_a_run_does_not_write_into_a_report_that_replaced_its_own(tmp_path):
    writer = Writer(tmp_path / "r").op()
    shutil.rmtree(tmp_path / "r")
    report(tmp_path / "r", [()])
    writer.op(status="culprit").close()
    assert "replaced" in writer.errors[0]
    assert load(tmp_path / "r").verdict == "ok"


def test_threads_lose_no_call(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "_BATCH_CALLS", 300)
    writer = Writer(tmp_path)

    def work(name):
        for call in range(1000):
            writer.recorder.begin(call, name, "", 0)
            writer.recorder.end(CallRecord(call, name, "", 0, "ok"))
        writer.recorder.mismatch(mismatch(call, name))

    threads = [threading.Thread(target=work, args=(name,)) for name in "abcd"]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    writer.close()
    assert [site.calls for site in load(tmp_path).sites] == [1000] * 4
    with contextlib.closing(sqlite3.connect(tmp_path / "report.sqlite")) as db:
        assert db.execute("SELECT count(*) FROM calls").fetchone() == (4000,)


def test_memory_stays_flat_though_no_name_repeats(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "_BATCH_CALLS", 200)
    writer = Writer(tmp_path).op()
    tracemalloc.start()
    for call in range(4000):
        writer.op(f"{call:0200}")
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    writer.close(keep=False)
    assert held < 400_000  # the names alone take a million


FAMILY = """
import multiprocessing, subprocess

def work():
    writer = Writer('r')
    for _ in range(5): writer.op('child', status='culprit')
    writer.close()

if __name__ == '__main__':
    methods = ('fork', 'spawn', 'forkserver') * 2
    children = [multiprocessing.get_context(method).Process(target=work) for method in methods]
    [child.start() for child in children]
    [child.join() for child in children]
    parent = Writer('r').op().op()
    subprocess.run([sys.executable, '-c', 'import script; script.work()'])
    if not os.fork():
        parent.op('not mine').close()
        Writer('r')  # an idle worker that never gets to close
        sys.exit()
    os.wait()
    parent.op().close()
"""


def test_the_processes_of_one_command_are_one_invocation(tmp_path):
    report(tmp_path / "r", [()])
    assert run_script(tmp_path, FAMILY).stderr == ""
    found = load(tmp_path / "r")
    assert (found.invocation, found.verdict, found.unfinished) == (2, "mismatch", [])
    assert [run.checked for run in found.runs] == [5] * 6 + [3, 5]
    assert {site.op for site in found.sites} == {"aten.mm", "child"}
    assert "another run of this invocation is not ok" in (tmp_path / "r/run-8.html").read_text()


def test_ranks_under_one_launcher_are_one_invocation_and_other_commands_are_not(tmp_path):
    for variables in ({}, {}, {"LOCAL_RANK": "0", "RANK": "0"}, {"LOCAL_RANK": "1", "RANK": "1"}):
        run_script(tmp_path, "Writer('r').op().close()", **variables)
    listed = reading.invocations(tmp_path / "r/report.sqlite")
    assert [[run.rank for run in item.runs] for item in listed] == [[None], [None], [0, 1]]
