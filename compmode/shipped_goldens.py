"""Finds the `golden` package that ships with compmode, even if a user's own `golden.py` hides the name."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

_INIT = Path(__file__).parents[1] / "golden" / "__init__.py"


@functools.cache
def load() -> ModuleType:
    found = importlib.util.find_spec("golden")
    if found is not None and found.origin and Path(found.origin).resolve() == _INIT.resolve():
        return importlib.import_module("golden")
    spec = importlib.util.spec_from_file_location("_compmode_golden", _INIT)
    if spec is None or spec.loader is None:
        raise ImportError(f"cannot load {_INIT}")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
