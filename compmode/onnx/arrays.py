"""ONNX values in the forms that the engine compares."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from compmode.adapters.numpy_arrays import to_torch
from compmode.core import formats, tensors, tree
from compmode.core.formats import Format
from compmode.judge import drift
from compmode.judge.case import Arithmetic, Pair
from compmode.onnx import ops

# Two results agree if they are this many ULPs apart overall, and no element is far beyond that.
_AGREEING_ULPS = 4
_WORST_ELEMENT = 4.0


def is_readable(value: Any) -> bool:
    """Whether torch has the dtype, of an array or of a sequence's arrays."""
    if isinstance(value, list):
        return all(map(is_readable, value))
    return isinstance(value, np.ndarray) and (
        value.dtype.kind in "biuc" or formats.of_dtype(value.dtype) is not formats.EXACT
    )


def comparable(value: Any) -> Any:
    """The value itself if it is readable. Strings are compared by their hashes, and narrow types widened."""
    if value is None or is_readable(value):
        return value
    if isinstance(value, list | tuple):
        return type(value)(map(comparable, value))
    if isinstance(value, dict):
        return {str(key): comparable(item) for key, item in value.items()}
    if value.dtype != object:
        return value.astype(np.int8 if "int" in value.dtype.name else np.float32)
    digests = b"".join(hashlib.sha256(str(text).encode(errors="replace")).digest()[:8] for text in value.flat)
    return np.frombuffer(digests, np.int64).reshape(value.shape).copy()


def as_result(outputs: Sequence[Any]) -> Any:
    """What a call returns, so that messages say "output" or "output[1]"."""
    return comparable(outputs[0] if len(outputs) == 1 else tuple(outputs))


def to_numpy(value: Any) -> Any:
    """The judge hears of this conversion, and makes it stand for the rounding that it cannot see."""
    return tree.mapped(lambda tensor: tensor.numpy(), torch.Tensor, value)


def cast(value: Any, dtype: Any) -> Any:
    """A dtype of None leaves it as it is."""
    with np.errstate(over="ignore"):
        return value if dtype is None else value.astype(dtype, copy=False)


def cast_like(value: Any, like: Any) -> Any:
    if isinstance(value, list):
        return [cast_like(item, other) for item, other in zip(value, like, strict=True)]
    return cast(value, like.dtype) if isinstance(value, np.ndarray) else value


def form(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [form(item) for item in value]
    return tuple(value.shape) if hasattr(value, "shape") else type(value)


def format_of(values: Sequence[Any]) -> Format:
    """The narrowest format among them that arithmetic is done in."""
    found = (
        format_of(v) if isinstance(v, list) else formats.of_dtype(getattr(v, "dtype", "")) for v in values
    )
    return formats.narrowest(format for format in found if not format.storage_only)


def agree(first: Any, second: Any, format: Format) -> bool:
    """Whether two results are the same but for a few ULPs. Integers must be equal."""
    if form(first) != form(second):
        return False
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(agree(first[key], second[key], format) for key in first)
    if first is None or isinstance(first, list):
        return all(agree(one, other, format) for one, other in zip(first or (), second or (), strict=True))
    pair = _pair(first, second, format)
    if tensors.same_bits(pair.actual, pair.golden):
        return True
    if tensors.is_inexact(pair.actual.dtype) != tensors.is_inexact(pair.golden.dtype):
        return False
    bound = _AGREEING_ULPS * tensors.library_ulps(format) * format.eps
    return drift.measure(pair) <= bound and drift.within(pair, bound, _WORST_ELEMENT)


def error(actual: Any, golden: Any, format: Format) -> tuple[float, float]:
    """The relative L2 error and the largest one; infinite unless both are float tensors of one shape."""
    are_floats = all(ops.is_float(value) and is_readable(value) for value in (actual, golden))
    if not are_floats or actual.shape != golden.shape:
        return math.inf, math.inf
    pair = _pair(actual, golden, format)
    gaps = (pair.actual.double() - pair.golden.double()).abs().nan_to_num(0.0)
    return drift.measure(pair), float(gaps.max()) if gaps.numel() else 0.0


def _pair(actual: Any, golden: Any, format: Format) -> Pair:
    actual, golden = (v if isinstance(v, torch.Tensor) else to_torch(comparable(v)) for v in (actual, golden))
    return Pair("output", actual, golden, formats.of_dtype(actual.dtype), Arithmetic(format))
