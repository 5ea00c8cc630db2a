"""The preset for JAX."""

from __future__ import annotations

from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from compmode.frontends.instrumenting import Instrumented


def instrument(target: ModuleType, goldens: Mapping[str, Any]) -> Instrumented:
    # Any run in a process that holds JAX imports this package, and most need none of the rest.
    from compmode.frontends.libraries.jax.preset import PRESET

    done = PRESET.instrument(target, goldens)
    if done._undoing and target.__name__ != "jax":
        PRESET.wrap_module(target)  # it may be one, such as jax.image, that is not wrapped unasked
    return done
