"""A new reproducer names only public things, so it needs no migration in a later release."""

import importlib
import json
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors
import torch

import compmode
import golden
from compmode import sim
from compmode.shrink.shrinking import shrink_file
from tests.optional import needs
from tests.release.surface import MODULES
from tests.repro.test_reproducers import replay, reproducer

ENTRY_POINT_GROUP = "compmode.backends"


def private_names(path):
    with safetensors.safe_open(path.with_suffix(".safetensors"), "pt") as file:
        description = file.metadata()["compmode"]
    assert json.loads(description)["format"] == 3
    code = re.sub(r"(?m)^#.*", "", path.read_text())
    public = {*MODULES, ENTRY_POINT_GROUP, *(f"compmode.{name}" for name in compmode.__all__)}
    return set(re.findall(r"(?:\bcompmode|['\"]golden)(?:\.\w+)+", code + description)) - public


def assert_public_and_failing(path, fault):
    with fault():
        shrunk = Path(shrink_file(path, 5).split()[-1])
    for each in (path, shrunk):
        assert private_names(each) == set()
        with pytest.raises(AssertionError, match=r"beyond|is wrong"), fault():
            replay(each)
        replay(each)


def test_the_simulator(tmp_path):
    path = reproducer(tmp_path, torch.ones(4, device="sim").exp, sim.fault("scale", "exp"))
    assert "find('compmode.sim', ''" in path.read_text()
    assert_public_and_failing(path, lambda: sim.fault("scale", "exp"))


@compmode.operation(golden=golden.silu, checker="allclose")
def silu(x):
    return x * torch.sigmoid(x)


def test_a_shipped_golden(tmp_path):
    path = reproducer(tmp_path, lambda: silu(torch.ones(4, device="sim")), sim.fault("scale", "sigmoid"))
    assert "find('golden', 'silu'" in path.read_text()
    assert_public_and_failing(path, lambda: sim.fault("scale", "sigmoid"))


@compmode.operation(golden=lambda x: -x)
def never_negates(x):
    return x


def test_a_numpy_scalar(tmp_path):
    with compmode.comparison_mode(report=tmp_path) as run:
        never_negates(np.float32(2))
    path = Path(run.culprits[0].reproducer)
    assert private_names(path) == set()
    with pytest.raises(AssertionError, match="beyond rounding"):
        replay(path)


@pytest.mark.parametrize("checker", ["rounding", "allclose"])
@pytest.mark.parametrize("name", ["jax.numpy", "mlx.core"])
def test_an_array_library(tmp_path, monkeypatch, name, checker):
    module = needs(name)
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "release" / "user")
    monkeypatch.setenv("COMPMODE_CHECKER", checker)
    fault, x = importlib.import_module("user_kernels").fault, module.array([1.0, 2.0])
    with fault(name), compmode.comparison_mode(report=tmp_path, instrument=name) as run:
        module.tanh(x)
    assert_public_and_failing(Path(run.culprits[0].reproducer), lambda: fault(name))


@pytest.mark.parametrize("name", ["jax.numpy", "mlx.core"])
def test_an_indexed_update(tmp_path, monkeypatch, name):
    x = needs(name).array([1.0, 2.0, 3.0])
    monkeypatch.setenv("COMPMODE_CHECKER", "operator:not_")  # a checker that fails every call
    with compmode.comparison_mode(report=tmp_path, instrument=name) as run:
        x.at[:].add(x)
    path = Path(run.culprits[0].reproducer)
    shrunk = Path(shrink_file(path, 5).split()[-1])
    assert private_names(path) | private_names(shrunk) == set()
    with pytest.raises(compmode.MismatchError, match=r"at\.add is wrong"):
        replay(path)
    monkeypatch.delenv("COMPMODE_CHECKER")
    replay(path)
