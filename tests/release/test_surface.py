"""A program written against a release keeps working. The surface may only grow."""

import json
from pathlib import Path

import pytest
import torch

import compmode
from compmode import sim
from tests.optional import needs
from tests.release import surface
from tests.release.common import command

# An option -> its released default, and another value. None: the default has no spelling but None.
OPTIONS = {
    "on_mismatch": ("log", "raise"),
    "levels": (("local", "global"), "local"),
    "devices": ("auto", "sim"),
    "instrument": ((), "user_kernels"),
    "precision": ({}, "aten.mm=bfloat16"),
    "checker": ({}, "pcc:0.99"),
    "max_drift": (None, "0.1"),
    "include": ((), "aten.*"),
    "exclude": ((), "aten.mm"),
    "steps": (None, "0:5"),
    "ranks": (None, "0"),
    "collective_timeout": (60, "5"),
    "sample": (0, "7"),
    "require": ((), "aten.neg"),
    "known": ((), '[["aten.mm", 0.1, "why"]]'),
    "repair": (False, "true"),
    "fallback": ((), "aten.mm"),
    "report_budget": (256_000_000, "1MB"),
    "memory_budget": (None, "1GB"),
}


@pytest.fixture
def released(release):
    return json.loads(Path("surface.json").read_text())


@pytest.mark.parametrize("module", surface.MODULES)
def test_names_and_signatures(released, module):
    if module == "compmode.onnx":
        needs("onnx")
    assert list(surface.breaks(released["names"][module], surface.names(module))) == []


@pytest.mark.parametrize("part", ["results", "commands", "packaging"])
def test_the_rest_of_the_surface(released, part):
    assert list(surface.breaks(released[part], getattr(surface, part)())) == []


@pytest.mark.parametrize(
    ("later", "is_compatible"),
    [
        (lambda a, b=1, new=2, *, c=2, other=3, **more: 0, True),
        (lambda a=0, b=1, *, c=2: 0, True),
        (lambda a, *, c=2: 0, False),
        (lambda a, new=0, b=1, *, c=2: 0, False),
        (lambda a, b=2, *, c=2: 0, False),
        (lambda a, b, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, b=1, *, c=2, new: 0, False),
        (lambda renamed, b=1, *, c=2: 0, False),
    ],
)
def test_what_counts_as_a_break(later, is_compatible):
    old, new = ({"signature": surface.signature(f)} for f in (lambda a, b=1, *, c=2: 0, later))
    assert (not list(surface.breaks(old, new))) == is_compatible


def refused(function, names):
    """None stands for the default of any option."""
    found = []
    for name in names:
        try:
            function(**{name: None})
        except compmode.ConfigError as error:
            found += [name] if "unknown" in str(error) else []
    return found


def test_option_names(released):
    assert refused(compmode.comparison_mode, [*released["options"], "never"]) == ["never"]


def test_faults_and_their_parameters(released):
    assert set(released["faults"]) <= set(sim.FAULTS)
    for fault, names in released["faults"].items():
        assert refused(lambda fault=fault, **k: sim.fault(fault, **k), [*names, "never"]) == ["never"], fault


def changed_options(**options):
    """A report keeps the options that differ from their defaults."""
    with compmode.comparison_mode(**options):
        torch.ones(2, device="sim").neg()
    found = json.loads(command("show", "new", "--json")[1])["runs"][-1]["options"]
    return {name: value for name, value in found.items() if name != "report"}


def test_option_defaults(release):
    assert changed_options(report="new", **{name: default for name, (default, _) in OPTIONS.items()}) == {}


def test_each_option_has_its_variable(release, monkeypatch):
    given = {name: other for name, (_, other) in OPTIONS.items()}
    by_keyword = changed_options(report="new", **given)
    assert set(by_keyword) == set(OPTIONS)
    for name, text in {**given, "report": "new"}.items():
        monkeypatch.setenv(f"COMPMODE_{name.upper()}", text)
    assert changed_options() == by_keyword


@pytest.mark.parametrize(
    ("name", "text", "option"),
    [
        ("COMPMODE", "raise", "on_mismatch"),
        ("COMPMODE_COMPARISON_MODE_SHOULD_RAISE_EXCEPTION", "1", "on_mismatch"),
        ("COMPMODE_COMPARISON_MODE_PCC", "0.9", "checker"),
        ("TTNN_CONFIG_OVERRIDES", '{"comparison_mode_pcc": 0.9}', "checker"),
    ],
)
def test_other_variables(release, monkeypatch, name, text, option):
    with monkeypatch.context() as patch:
        patch.setenv(name, text)
        with compmode.comparison_mode(report="new"):
            torch.ones(2, device="sim").neg()
    assert option in json.loads(command("show", "new", "--json")[1])["runs"][-1]["options"]


@pytest.mark.parametrize("name", ["COMPMODE_FAST_DISPATCH", "COMPMODE_ENABLE_FAST_RUNTIME_MODE"])
def test_the_variables_for_fast_dispatch(monkeypatch, name):
    monkeypatch.setenv(name, "1")
    with pytest.raises(compmode.FastDispatchError), compmode.comparison_mode():
        pass


def test_the_pytest_plugin(pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("compmode")
    assert pytestconfig.getoption("--compmode") is False
    assert any(line.startswith("compmode(") for line in pytestconfig.getini("markers"))
