"""These tests use host tensors and a mock cluster: no device, no server, and no files left behind."""

import atexit
import functools
import os
import shutil
import tempfile
from pathlib import Path

import pytest

_SCRATCH = tempfile.mkdtemp(prefix="ttnn-tests-")
atexit.register(shutil.rmtree, _SCRATCH, ignore_errors=True)
os.environ.update(
    TT_METAL_MOCK_CLUSTER_DESC_PATH=str(Path(__file__).with_name("mock_cluster.yaml")),
    TT_METAL_INSPECTOR="0",
    TT_METAL_INSPECTOR_RPC="0",
    TT_METAL_LOGS_PATH=_SCRATCH,
    TT_METAL_CACHE=_SCRATCH,
    TT_LOGGER_LEVEL="error",
    OMPI_MCA_btl="self",
)


@pytest.fixture
def kernel(monkeypatch):
    """Puts a function in the place of a real op's device kernel. Its signature and golden stay."""

    def put(op, function):
        def on_host(*args, **kwargs):
            return function(*args, **kwargs)

        functools.update_wrapper(on_host, op.function, assigned=(), updated=())
        monkeypatch.setattr(op, "function", on_host)

    return put
