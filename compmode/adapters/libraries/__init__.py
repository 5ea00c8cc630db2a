"""Adapters for other libraries' tensors. Each module is named for its library, and has an `ADAPTERS` table.

One is imported only when a value of that library's is first met.
"""

from __future__ import annotations

import importlib
import pkgutil

from compmode.adapters.base import TensorAdapter

_LIBRARIES = frozenset(module.name for module in pkgutil.iter_modules(__path__))


def adapter_of(kind: type) -> TensorAdapter | None:
    """The adapter for exactly this class."""
    library = str(kind.__module__).partition(".")[0]
    if library not in _LIBRARIES:
        return None
    adapters: dict[type, TensorAdapter] = importlib.import_module(f"{__name__}.{library}").ADAPTERS
    return adapters.get(kind)
