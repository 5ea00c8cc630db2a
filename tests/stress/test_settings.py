"""Settings as editors, shells and `.env` files really leave them."""

import pytest

import compmode
from compmode.config import sources
from compmode.config.values import Known
from compmode.core import formats

TABLE = '[tool.compmode]\r\non_mismatch = "raise"\r\n'
TWO = ("aten.mm", "layers.3")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "pyproject.toml"


def options():
    return sources.resolve({}).options


@pytest.mark.parametrize(
    "data",
    [
        TABLE.encode("utf-16-le"),
        TABLE.encode("utf-16-be"),
        b"[project]\n" + TABLE.encode("utf-16-le"),
        b"[project]\n" + TABLE.encode("utf-8-sig"),
        TABLE.replace("raise", "\uff52aise").encode(),
        TABLE.replace("tool", "Tool").encode(),
    ],
    ids=range(6),
)
def test_files_that_read_like_clean_ones(project, data):
    project.write_bytes(data)
    assert options().on_mismatch == "raise"


@pytest.mark.parametrize(
    "line", ['precision = {aten.mm = "tf32"}', 'precision.aten.mm = "tf32"', 'precision = ["aten.mm=tf32"]']
)
def test_patterns_as_keys(project, line):
    project.write_text(TABLE + line)
    assert options().precision == (("aten.mm", formats.TF32),)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (TABLE.replace("tool", "tools"), r"under \[tool.compmode\]"),
        (TABLE.replace("tool.", ""), r"under \[tool.compmode\]"),
        (TABLE + r'report = "C:\temp\report"', "backslash"),
        (TABLE + "repair\u00a0= true", r"line 3.*repair\\xa0"),
    ],
)
def test_files_that_are_refused_by_name(project, text, named):
    project.write_bytes(text.encode())
    with pytest.raises(compmode.ConfigError, match=named):
        options()


def test_a_file_that_only_mentions_us(project):
    project.write_text('tool = "compmode"\n')
    assert options().on_mismatch == "log"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("exclude", '"aten.mm","layers.3"', TWO),
        ("exclude", "['aten.mm', 'layers.3']", TWO),
        ("exclude", "[aten.mm,layers.3]", TWO),
        ("exclude", r'"[\"aten.mm\", \"layers.3\"]"', TWO),
        ("exclude", '"["aten.mm", "layers.3"]"', TWO),
        ("exclude", "aten.mm\r\nlayers.3\r\n", TWO),
        ("exclude", "aten.mm, layers.3  # too slow", TWO),
        ("exclude", "\u201caten.mm,layers.3\u201d", TWO),
        ("exclude", "[0-3]", ("[0-3]",)),
        ("exclude", "[01].layer[23]", ("[01].layer[23]",)),
        ("exclude", "node #3", ("node #3",)),
        ("exclude", " # none yet", ()),
        ("steps", "[1, 2]", (range(1, 2), range(2, 3))),
        ("steps", '"5:7" # the spike\r', (range(5, 7),)),
        ("report", "false", None),
        ("memory_budget", "2e9", 2_000_000_000),
        ("memory_budget", "2_000 MB", 2_000_000_000),
        ("precision", "{'aten.mm': 'tf32'}", (("aten.mm", formats.TF32),)),
        ("precision", '"aten.mm"="tf32"', (("aten.mm", formats.TF32),)),
        ("known", '[{"Pattern": "a", "Bound": 1, "Reason": "bug # 7"}]', (Known("a", 1, "bug # 7"),)),
    ],
)
def test_values_of_variables(monkeypatch, name, text, expected):
    monkeypatch.setenv(f"COMPMODE_{name.upper()}", text)
    assert getattr(options(), name) == expected


@pytest.mark.parametrize(
    ("text", "folder"), [("$OUT/a", "out/a"), ('"a b" # here', "a b"), ("run # 2", "run # 2")]
)
def test_report_folders(monkeypatch, tmp_path, text, folder):
    monkeypatch.setenv("OUT", "out")
    monkeypatch.setenv("COMPMODE_REPORT", text)
    assert options().report == tmp_path / folder


@pytest.mark.parametrize("form", ["{} ", "\ufeff{}", "export {}"])
def test_names_of_variables(monkeypatch, form):
    monkeypatch.setenv(form.format("COMPMODE"), " raise # for now")
    monkeypatch.setenv(form.format("COMPMODE_REPAIR"), " on")
    assert (sources.process_enabled(), options().on_mismatch, options().repair) == (True, "raise", True)
    monkeypatch.setenv("COMPMODE", "off")
    assert not sources.process_enabled()


def test_json_that_a_shell_has_been_at(monkeypatch):
    monkeypatch.setenv("TTNN_CONFIG_OVERRIDES", r'"{\"enable_comparison_mode\": true}"')
    assert sources.process_enabled()
    monkeypatch.setenv("TTNN_CONFIG_OVERRIDES", "{enable_comparison_mode: true}")
    with pytest.raises(compmode.ConfigError, match=r"TTNN_CONFIG_OVERRIDES.*taken its quotes"):
        options()
