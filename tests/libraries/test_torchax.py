import importlib.util
from pathlib import Path

import pytest

from tests.libraries.in_child import run_cases
from tests.optional import needs

EXAMPLE = Path(__file__).parents[2] / "examples" / "with_torchax.py"


@pytest.fixture(autouse=True)
def _installed():
    """Importing it here would take the one PrivateUse1 slot, which the simulator has."""
    if importlib.util.find_spec("torchax") is None:
        needs("torchax")


def test_cases_on_torchax():
    run_cases("torchax_cases.py")


def test_the_example_and_the_variable(python):
    """torchax is imported before torch, and so before the run starts."""
    after = "torchax.enable_globally()\ntorch.nn.functional.linear(*torch.ones(2, 3, 3).to('jax'))"
    after += "\nprint(torch.nn.functional.avg_pool2d(torch.ones(1, 1, 3, 3, device='jax'), 2, ceil_mode=True)"
    after += ".numpy().min() < 1)"
    source = f"import torchax\n{EXAMPLE.read_text().replace('mode()', 'mode(exclude=())')}\n{after}"
    result = python(source, COMPMODE="log", COMPMODE_EXCLUDE="aten.avg_pool2d")
    assert result.returncode == 0, result.stderr
    assert result.stdout in ("aten.avg_pool2d.default in module 2 is the culprit\nTrue\n", "False\n")
    assert "compmode: ok." in result.stderr
