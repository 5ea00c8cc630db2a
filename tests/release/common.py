"""What the tests and write.py share. Only public names are used here, as all others may move."""

import contextlib
import io
import runpy
import sys
from pathlib import Path

import pytest

from compmode import sim

HERE = Path(__file__).parent
RELEASES = sorted(HERE.glob("v[0-9]*"))
CONFORMANCE = ("onnx", "conformance", "--runtime", "user_runtime:Runtime", "--include", "test_abs,test_tanh")


def planted(reproducer):
    """Plants the fault of an entry of reproducers.json."""
    import user_kernels

    if reproducer["fault"]:
        return sim.fault(*reproducer["fault"])
    return user_kernels.fault(None if reproducer["library"] == "onnx" else reproducer["library"])


def command(*words):
    """The exit status and the output of `python -m compmode`, without the cost of a process."""
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as printed:
        patch.setattr(sys, "argv", ["compmode", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            runpy.run_module("compmode", run_name="__main__")
    return ended.value.code, printed.getvalue()


def losses(old, new, where=""):
    """What JSON data has lost or changed. A mapping may gain keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            yield from losses(value, new[key], f"{where}/{key}") if key in new else [f"{where}/{key} is gone"]
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for place, pair in enumerate(zip(old, new, strict=True)):
            yield from losses(*pair, f"{where}/{place}")
    elif old != new or type(old) is not type(new):
        yield f"{where} was {old!r}, and is {new!r}"
