"""Reproducers and pickles of earlier releases name some private modules, which have moved since."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVED = {
    "compmode.formats": "compmode.core.formats",
    "compmode.adapters.libraries.jax": "compmode.backends.jax",
    "compmode.adapters.libraries.mlx": "compmode.backends.mlx",
    "compmode.adapters.libraries.ttnn": "compmode.backends.ttnn.adapter",
    "compmode.frontends.libraries.jax.preset": "compmode.backends.jax.preset",
    "compmode.frontends.libraries.mlx.preset": "compmode.backends.mlx.preset",
}
# They stay empty: Python sets each module as an attribute of its parent, which would spoil a real package.
_PARENTS = (
    "compmode.adapters.libraries",
    *(f"compmode.frontends.libraries{rest}" for rest in ("", ".jax", ".mlx")),
)


class MovedModules:
    """An import finder and loader that gives the module of today under its old name."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _MOVED and name not in _PARENTS:
            return None
        return ModuleSpec(name, self, is_package=name in _PARENTS)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in _MOVED:
            sys.modules[module.__name__] = importlib.import_module(_MOVED[module.__name__])
