import functools

import pytest

import compmode
from compmode.config import patterns, sources
from compmode.config.values import Known
from compmode.core import formats


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "pyproject.toml"


def options(**keywords):
    return sources.resolve(keywords).options


def test_keyword_beats_variable_beats_file(project, monkeypatch):
    project.write_text('[tool.compmode]\ninclude = "file"\nexclude = "file"\nrequire = "file"\n')
    monkeypatch.setenv("COMPMODE_INCLUDE", "variable")
    monkeypatch.setenv("COMPMODE_EXCLUDE", "variable")
    found = options(include="keyword")
    assert (found.include, found.exclude, found.require) == (("keyword",), ("variable",), ("file",))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_settings_file_as_people_save_it(project, monkeypatch, encoding, newline):
    text = '[tool.compmode]\n# café\non-mismatch = " Raise "\nsteps = "3:5"\n'
    project.write_bytes(text.replace("\n", newline).encode(encoding))
    below = project.parent / "src"
    below.mkdir()
    monkeypatch.chdir(below)
    assert (options().on_mismatch, options().steps) == ("raise", (range(3, 5),))


def test_broken_file_is_named_only_if_it_is_for_us(project):
    project.write_text("[tool.other\n")
    assert options().on_mismatch == "log"
    project.write_text("[tool.compmode\n")
    with pytest.raises(compmode.ConfigError, match=r"pyproject\.toml.*line 1"):
        options()


@pytest.mark.parametrize(
    ("text", "enabled"),
    [(t, True) for t in ("1", "true", "ON", " log ", "Raise", '"yes"')]
    + [(t, False) for t in ("0", "OFF", "", " ")],
)
def test_main_switch(monkeypatch, text, enabled):
    monkeypatch.setenv("COMPMODE", text)
    assert sources.process_enabled() is enabled


@pytest.mark.parametrize(
    ("keywords", "named"),
    [
        ({"on_mismach": "log"}, "'on_mismach': did you mean 'on_mismatch'"),
        ({"on_mismatch": "rasie"}, "'rasie': did you mean 'raise'"),
        ({"levels": "locl"}, "did you mean 'local'"),
        ({"levels": ()}, "no level"),
        ({"precision": "bfloat8b"}, "did you mean 'bfloat8_b'"),
        ({"checker": "pc"}, "did you mean 'pcc'"),
        ({"checker": "pcc:2"}, "from 0 to 1"),
        ({"checker": "no_such_module:name"}, "cannot be made"),
        ({"steps": "5-9"}, "295:305"),
        ({"steps": "9:5"}, "holds no step"),
        ({"max_drift": -1}, "positive number"),
        ({"include": 3}, r"3 \(int\)"),
        ({"devices": "cdua"}, "did you mean 'cuda'"),
        ({"known": [("aten.mm", 0.1)]}, "a pattern, a bound and a reason"),
    ],
)
def test_bad_option_is_named_with_the_nearest(keywords, named):
    with pytest.raises(compmode.ConfigError, match=named), compmode.comparison_mode(**keywords):
        pass


def test_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("COMPMODE_DEVICE", "cpu")
    with pytest.raises(ValueError, match="'COMPMODE_DEVICE': did you mean 'COMPMODE_DEVICES'"):
        options()


def test_values_typed_into_variables(monkeypatch):
    monkeypatch.setenv("COMPMODE_PRECISION", "tf32, aten.mm = BF16")
    monkeypatch.setenv("COMPMODE_STEPS", " 1, 4:6 ")
    monkeypatch.setenv("COMPMODE_DEVICES", "CPU, cuda:0")
    monkeypatch.setenv("COMPMODE_KNOWN", '[{"pattern": "aten.gelu", "bound": 0.01, "reason": "fast"}]')
    found = options()
    assert found.precision == (("aten.mm", formats.BFLOAT16), ("*", formats.TF32))
    assert found.steps == (range(1, 2), range(4, 6))
    assert found.devices == ("cpu", "cuda")
    assert found.known == (Known("aten.gelu", 0.01, "fast"),)


def test_ttnn_switches_are_aliases(monkeypatch):
    found = options(comparison_mode_should_raise_exception=True, comparison_mode_pcc=0.99)
    assert (found.on_mismatch, found.checker) == ("raise", (("*", "pcc:0.99"),))
    with compmode.comparison_mode(enable_comparison_mode=False) as run:
        pass
    assert not run.ok
    monkeypatch.setenv("TTNN_CONFIG_OVERRIDES", '{"enable_comparison_mode": true, "report_name": "x"}')
    assert sources.process_enabled()
    with pytest.raises(compmode.FastDispatchError), compmode.comparison_mode(enable_fast_runtime_mode=True):
        pass


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [("aten.mm", True), ("*mm*", True), ("layers.3", True), ("aten.m", False), ("layers.30", False)],
)
def test_patterns_cover_overloads_and_children(pattern, expected):
    assert patterns.matches(pattern, "aten.mm.default", "layers.3.mlp") is expected


@pytest.mark.parametrize("option", ["include", "steps", "known", "precision", "report_budget"])
def test_absurd_values_get_a_short_error(option):
    endless = []
    endless.append(endless)
    deep = functools.reduce(lambda inner, _: [inner], range(5000), "1")
    wide = functools.reduce(lambda inner, _: [inner] * 10, range(12), "1")
    for value in (endless, deep, wide, 10**5000, '["a", ' + "[" * 5000, "9" * 2_000_000, '["' + "a" * 50_000):
        with pytest.raises(compmode.ConfigError, match=option) as caught:
            options(**{option: value})
        assert len(str(caught.value)) < 3000


@pytest.mark.parametrize(
    "line",
    ["include = " + "[" * 5000 + "]" * 5000, "precision" + ".a" * 50_000 + " = 1", "sample = " + "9" * 5000],
    ids=["brackets", "dots", "digits"],
)
def test_an_absurd_settings_file(project, line):
    project.write_text(f"[tool.compmode]\n{line}\n")
    with pytest.raises(compmode.ConfigError, match="too large or too deeply nested"):
        options()


@pytest.mark.parametrize("variable", ["COMPMODE_KNOWN", "TTNN_CONFIG_OVERRIDES"])
def test_an_absurd_variable(monkeypatch, variable):
    monkeypatch.setenv(variable, '{"comparison_mode":' * 5000)
    with pytest.raises(compmode.ConfigError, match=variable):
        options()


@pytest.mark.parametrize(
    ("value", "seconds"), [(None, 5), (0, 0), (0.0, 0), ("off", 0), (True, 5), (1, 1), ("0.5", 0.5)]
)
def test_diagnose_is_seconds_or_off(value, seconds):
    assert options(diagnose=value).diagnose == seconds


@pytest.mark.parametrize("value", [-1, "soon", float("nan"), [5]])
def test_diagnose_refuses_what_is_no_time(value):
    with pytest.raises(compmode.ConfigError, match="number of seconds"):
        options(diagnose=value)
