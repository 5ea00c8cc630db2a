import contextlib
import importlib.util
import os

import pytest

if not os.environ.get("CI") and not all(
    map(importlib.util.find_spec, ("onnx", "onnxruntime", "cloudpickle"))
):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session")
def _warm():
    with contextlib.ExitStack() as stack:
        yield stack, {}


@pytest.fixture
def compare(_warm, monkeypatch):
    """`compmode.onnx.compare`, with the workers of named runtimes kept: starting them is most of its time."""
    import compmode.onnx
    from compmode.onnx import comparing, references
    from compmode.onnx.runtime import Runtime

    stack, workers = _warm

    class Kept(Runtime):
        def __exit__(self, *_):
            pass

    def taking(role):
        def take(given, timeout):
            if not isinstance(given, str):
                return Runtime(given, timeout)
            if (role, given) not in workers:
                workers[role, given] = Kept(given, timeout)
                stack.callback(workers[role, given].stop)
            workers[role, given].timeout = timeout
            return workers[role, given]

        return take

    monkeypatch.setattr(comparing, "Runtime", taking("tested"))
    monkeypatch.setattr(references, "Runtime", taking("reference"))
    return compmode.onnx.compare
