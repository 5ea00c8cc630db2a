import importlib
import sys

import numpy as np
import pytest
import torch

import compmode
import golden

LIBRARY = """
import numpy as np
from os.path import join

class Tensor:
    def __init__(self, values): self.values = values
    def __add__(self, other): return Tensor(self.values + other.values)
    def __rmul__(self, other): return Tensor(self.values * other * 1.1)
    def __iadd__(self, other):
        self.values += other.values
        return self

def relu(x): return Tensor(np.maximum(x.values, 0))
def gelu(x): return Tensor(x.values / (1 + np.exp(-1.702 * x.values)))
def version(): return "1"
"""


class Adapter(compmode.TensorAdapter):
    def to_host(self, tensor):
        return tensor.values


@pytest.fixture
def on_path(tmp_path, monkeypatch):
    (tmp_path / "mylib.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("mylib", None)


@pytest.fixture
def mylib(on_path):
    module = importlib.import_module("mylib")
    compmode.register_adapter(module.Tensor, Adapter())
    return module


def tensor(mylib):
    return mylib.Tensor(np.linspace(-3, 3, 50, dtype=np.float32))


def test_functions_and_operators_are_wrapped_and_restored(mylib):
    before = dict(vars(mylib)), dict(vars(mylib.Tensor))
    with compmode.instrument(mylib, goldens={"gelu": golden.gelu}), compmode.comparison_mode() as run:
        x = tensor(mylib)
        x += x + x
        mylib.gelu(2 * x), mylib.relu(x), mylib.version(), mylib.join("a", "b")
    assert [culprit.op for culprit in run.culprits] == ["mylib.Tensor.__rmul__", "mylib.gelu"]
    assert run.checked == 4
    assert [record.op for record in run.unchecked] == ["mylib.relu"]
    assert (dict(vars(mylib)), dict(vars(mylib.Tensor))) == before


def test_a_class_alone(mylib):
    with compmode.instrument(mylib.Tensor), compmode.comparison_mode() as run:
        tensor(mylib) + tensor(mylib)
    assert run.ok


def test_option_wraps_a_module_as_it_is_imported(on_path):
    compmode.register_golden("mylib.relu")(torch.relu)
    with compmode.comparison_mode(instrument=["mylib", "absent"]) as run:
        from mylib import Tensor, relu

        compmode.register_adapter(Tensor, Adapter())
        relu(Tensor(np.ones(3)))
    assert run.checked == 1
    assert "'absent', which was never imported" in run.summary()
    assert sys.modules["mylib"].relu is relu.__wrapped__


def test_bad_targets(mylib):
    with pytest.raises(compmode.ConfigError, match="did you mean 'gelu'"):
        compmode.instrument(mylib, goldens={"gleu": golden.gelu})
    with pytest.raises(compmode.ConfigError, match="a module or a class"):
        compmode.instrument(mylib.gelu)
    with pytest.raises(compmode.ConfigError, match="cannot instrument ndarray"):
        compmode.instrument(np.ndarray)
