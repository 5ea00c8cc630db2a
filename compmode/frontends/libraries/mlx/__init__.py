"""The preset for MLX."""

from __future__ import annotations

from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from compmode.frontends.instrumenting import Instrumented


def instrument(target: ModuleType, goldens: Mapping[str, Any]) -> Instrumented:
    # Any run in a process that holds MLX imports this package, and most need none of the rest.
    from compmode.frontends.libraries.mlx.preset import PRESET

    return PRESET.instrument(target, goldens)
