import os
import subprocess
import sys

import pytest
import torch
from hypothesis import settings
from loguru import logger

from compmode.frontends import goldens
from tests import python_backend

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    # The simulator must be there before the first backward, but it breaks CUDA's backward and pinned memory.
    if config.option.markexpr not in ("cuda", "xla"):
        python_backend.supply()
        import compmode.sim  # noqa: F401


def pytest_collectstart():
    torch.manual_seed(0)  # for the tensors that a module makes on import


@pytest.fixture(autouse=True)
def _isolated(monkeypatch):
    torch.manual_seed(0)
    for name in [name for name in os.environ if name.lstrip("_").startswith("COMPMODE")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(goldens, "_by_name", {})


@pytest.fixture
def logged():
    messages = []
    sink = logger.add(lambda message: messages.append(message.record["message"]))
    yield messages
    logger.remove(sink)


@pytest.fixture
def python(tmp_path):
    """Runs a script in a new process, in an empty folder."""

    def run(source, **variables):
        script = tmp_path / "script.py"
        script.write_text(source)
        environment = {**os.environ, **variables}
        result = subprocess.run(
            [sys.executable, script],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
            timeout=300,
        )
        if torch.__version__ < "2.10" and "the simulator needs torch 2.10" in result.stderr:
            pytest.skip("a child process has no simulator on this torch")
        return result

    return run
