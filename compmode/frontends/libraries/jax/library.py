"""JAX's rules for dtypes, arguments and matmul precision."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from compmode.checks.captured import Args, Kwargs
from compmode.core import formats
from compmode.core.formats import Format
from compmode.frontends.libraries._arrays.library import Library
from compmode.frontends.libraries._arrays.traits import words

# They choose a placement or an algorithm, and leave the meaning alone.
_IGNORED = words("""
    device out_sharding copy precision optimize accuracy implementation unique_indices indices_are_sorted
    _dot_general
""")
_RENAMED = {"preferred_element_type": "dtype"}


class Jax(Library):
    array_type = jax.Array
    saturates = True

    def dtype(self, given: Any) -> torch.dtype:
        name = jax.dtypes.canonicalize_dtype(given).name
        if name in formats.FLOATS and not hasattr(torch, name):
            return torch.float32  # as the adapter reads it
        dtype: torch.dtype = getattr(torch, name)
        return dtype

    def promoted(self, operands: Sequence[Any]) -> torch.dtype:
        distinct = {type(x) if isinstance(x, bool | int | float) else id(x): x for x in operands}
        return self.dtype(jnp.result_type(*distinct.values()))

    def is_weak(self, operand: Any) -> bool:
        if isinstance(operand, np.ndarray | np.generic):  # without x64 it is narrowed on the way in
            return bool(operand.dtype == np.float64)
        return isinstance(operand, float | complex) or bool(getattr(operand, "weak_type", False))

    def golden_arguments(
        self, parameters: inspect.Signature | None, args: Args, kwargs: Kwargs
    ) -> tuple[Args, Kwargs]:
        """What has no default goes by place and the rest by name, since its order is JAX's own."""
        assert parameters is not None
        placed: list[Any] = []
        named: dict[str, Any] = {}
        for name, value in parameters.bind(*args, **kwargs).arguments.items():
            parameter = parameters.parameters[name]
            if parameter.kind is parameter.VAR_POSITIONAL:
                placed += value
            elif parameter.kind is parameter.VAR_KEYWORD:
                named |= value
            elif parameter.default is parameter.empty or parameter.kind is parameter.POSITIONAL_ONLY:
                placed.append(value)
            elif value is not parameter.default:
                named[name] = value
        return placed, {_RENAMED.get(name, name): v for name, v in named.items() if name not in _IGNORED}

    def product_format(self, args: Args, kwargs: Kwargs) -> Format | None:
        placed = (x for x in args if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer))
        array = next((x for x in placed if not x.is_deleted()), None)
        platform = "cpu" if array is None else next(iter(array.devices())).platform
        if platform == "cpu":
            return None
        given = next((x for x in args if isinstance(x, jax.lax.Precision)), kwargs.get("precision"))
        return product_format(platform, given or jax.config.jax_default_matmul_precision)


def product_format(platform: str, precision: Any) -> Format | None:
    """By default a GPU multiplies float32 in TF32, and a TPU in bfloat16."""
    if isinstance(precision, tuple):
        found = [product_format(platform, side) for side in precision]
        return formats.narrowest(filter(None, found)) if any(found) else None
    name = str(getattr(precision, "name", precision or "default")).lower()
    if name in ("highest", "float32") or name.startswith(("f32", "f64")) or name.endswith(("x6", "x9")):
        return None
    if name.startswith("bf16") and not name.endswith("x3"):
        return formats.BFLOAT16
    is_fastest = name in ("default", "bfloat16", "fastest")
    return formats.BFLOAT16 if is_fastest and platform == "tpu" else formats.TF32
