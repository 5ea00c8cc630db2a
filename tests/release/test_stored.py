"""What a release stored opens whole. Never write a release's folder again: it is the proof."""

import contextlib
import importlib.util
import json
import pickle
import pkgutil
import runpy
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

import compmode
from compmode.repro import migration
from tests.optional import needs
from tests.release.common import CONFORMANCE, RELEASES, command, losses, planted


def read(path):
    return json.loads(Path(path).read_text())


def reproducers(only_those_that_shrink=False):
    cases = [
        pytest.param(folder, entry, id=f"{folder.name}-{name}")
        for folder in RELEASES
        for name, entry in read(folder / "reproducers.json").items()
        if entry["shrinks"] or not only_those_that_shrink
    ]
    return pytest.mark.parametrize(("release", "reproducer"), cases, indirect=["release"])


def test_show_gives_the_same_json_and_junit(release):
    status, printed = command("show", "report", "--json", "--junit", "now.xml")
    assert status == 1
    assert list(losses(read("show.json"), json.loads(printed))) == []
    before, now = (
        {(case.get("classname"), case.get("name"), *(part.tag for part in case)) for case in cases}
        for cases in (ElementTree.parse(name).iter("testcase") for name in ("show.xml", "now.xml"))
    )
    assert now == before


def test_the_table_and_the_page_name_every_culprit(release):
    status, table = command("show", "report", "--html", "page.html")
    page = Path("page.html").read_text()
    assert status == 1
    for culprit in read("show.json")["culprits"]:
        assert culprit["op"] in table
        assert culprit["op"] in page
    assert read("show.json")["culprits"][0]["first"]["diagnosis"] in page


def test_a_new_run_joins_the_report_and_is_compared_with_the_old(release):
    with compmode.comparison_mode(report="report"):
        torch.ones(4, device="sim").exp()
    assert command("show", "report")[0] == 0
    assert list(losses(read("show.json"), json.loads(command("show", "report@1", "--json")[1]))) == []
    status, printed = command("diff", "report@2", "report@1")
    assert status == 1
    assert "aten.exp" in printed


def needs_file(name):
    if not Path(name).exists():
        pytest.skip(f"this release has no {name}")


def test_the_files_of_ranks_give_the_same_json(release):
    needs_file("job.json")
    status, printed = command("show", "job", "--json")
    assert status == 0
    assert list(losses(read("job.json"), json.loads(printed))) == []


@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_recording_is_compared_with_a_new_one(release, is_faulty):
    needs_file("job.json")
    import user_kernels

    with user_kernels.fault() if is_faulty else contextlib.nullcontext():
        user_kernels.record_job("new")
    status, printed = command("diff", "--values", "job", "new")
    assert (status, "weight" in printed) == (int(is_faulty), is_faulty), printed


def replay(path):
    (test,) = (value for name, value in runpy.run_path(path).items() if name.startswith("test_"))
    if "find" in test.__globals__:  # as the pytest plugin does
        migration.migrate_test_file(test.__globals__)
    test()


def fails_until_it_is_fixed(path, reproducer):
    # Other assertions, such as that of a run that checked nothing, would be no proof.
    with pytest.raises(AssertionError, match=r"beyond|is wrong|wrong: "), planted(reproducer):
        replay(path)
    replay(path)


@reproducers()
def test_a_reproducer_fails_until_its_kernel_is_fixed(release, reproducer):
    needs(reproducer["library"] or "torch")
    fails_until_it_is_fixed(reproducer["path"], reproducer)


@reproducers(only_those_that_shrink=True)
def test_a_reproducer_shrinks(release, reproducer):
    needs(reproducer["library"] or "torch")
    with planted(reproducer):
        status, printed = command("shrink", reproducer["path"])
    assert status == 0
    assert "shrunk to:" in printed
    fails_until_it_is_fixed(printed.split()[-1], reproducer)


@pytest.mark.parametrize("name", ["aten", "jax checker", "mlx checker"])
def test_pytest_runs_a_reproducer_in_a_new_process_and_leaves_it_as_it_was(release, name):
    reproducer = read("reproducers.json")[name]
    needs(reproducer["library"] or "torch")
    path = Path(reproducer["path"])
    before = path.read_bytes()
    done = subprocess.run([sys.executable, "-m", "pytest", path], capture_output=True, text=True, timeout=300)
    assert "1 passed" in done.stdout, done.stdout + done.stderr
    assert path.read_bytes() == before


@pytest.mark.parametrize("library", ["torch", "jax", "mlx", "ttnn"])
def test_every_private_name_that_a_reproducer_can_hold_is_migrated(release, library):
    needs_file("stored_names.json")  # later releases write no private names
    for prefix, names in read("stored_names.json")[library].items():
        module, _, start = prefix.partition(":")
        sources = [migration.migrate(module, start + name, "") for name in names.split()]
        if library == "ttnn" and not importlib.util.find_spec("ttnn"):  # it has an environment of its own
            text = (
                Path(compmode.__file__).parents[1] / f"{sources[0].module.replace('.', '/')}.py"
            ).read_text()
            assert all(f"class {source.name}(" in text for source in sources)
        else:
            needs(library)
            assert all(pkgutil.resolve_name(f"{source.module}:{source.name}") for source in sources)


def test_conformance_json_is_a_baseline(release, monkeypatch):
    needs("onnx")
    status, printed = command(*CONFORMANCE, "--baseline", "conformance.json")
    assert status == 0
    assert "0 regressions; 1 better" in printed
    monkeypatch.setenv("USER_FAULT", "1")
    status, printed = command(*CONFORMANCE, "--baseline", "conformance.json", "--json")
    assert status == 0  # without the baseline, the wrong case would fail it
    before, now = read("conformance.json"), json.loads(printed)
    del before["onnx"], before["cases"]["test_tanh"]["detail"]  # they depend on the installed onnx
    assert list(losses({**before, "regressions": []}, now)) == []


def test_pickled_findings_load(release):
    if not read("show.json")["runs"][0]["versions"]["python"].startswith(f"3.{sys.version_info.minor}."):
        pytest.skip("Python's own stack summaries pickle differently in each version")
    found = pickle.loads(Path("findings.pickle").read_bytes())
    mismatch = found["mismatch"]
    assert type(mismatch) is compmode.Mismatch
    assert (mismatch.op, mismatch.stats.shape, mismatch.heat_map.columns) == ("user_kernels.double", (4,), 4)
    assert "user_kernels.double is wrong" in str(mismatch)
    assert type(found["error"]) is compmode.MismatchError
    assert found["error"].mismatch.stats == mismatch.stats
    assert isinstance(found["verify error"], compmode.MismatchError)
    assert isinstance(found["verify error"], ValueError)
