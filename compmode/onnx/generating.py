"""Makes up a model's inputs from a seed."""

from __future__ import annotations

import math
import numbers
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from compmode.errors import ConfigError, unknown
from compmode.onnx import inputs
from compmode.onnx.model import Model

# A size of 1 would hide the faults of batches, and make a softmax trivial.
_FIRST_DIMENSION = 2
_OTHER_DIMENSIONS = 16
_KEEP_VALUES = (
    "Cast",
    "Identity",
    "Reshape",
    "Flatten",
    "Squeeze",
    "Unsqueeze",
    "Transpose",
    "Slice",
    "Expand",
)


def completed(
    model: Model, given: Any, seed: int | None, shapes: Mapping[str, Any], ranges: Mapping[str, Any]
) -> dict[str, Any]:
    """All the inputs. One that is left out beside others is made up only if the user asked for that."""
    found = {} if given is None else inputs.gather(model, given)
    if given is None or seed is not None or shapes or ranges:
        found |= _generated(model, found, 0 if seed is None else seed, shapes, ranges)
    inputs.require_all(model, found)
    inputs.named_sizes(model, {name: v.shape for name, v in found.items() if isinstance(v, np.ndarray)})
    return {name: found[name] for name in model.inputs if name in found}


def _generated(
    model: Model,
    given: Mapping[str, Any],
    seed: int,
    shapes: Mapping[str, Any],
    ranges: Mapping[str, Any],
) -> dict[str, Any]:
    """The inputs that were not given. `shapes` has shapes by input, and sizes by dimension's name."""
    if not isinstance(seed, numbers.Integral) or seed < 0:
        raise ConfigError(f"the seed must be a whole number, 0 or more; got {seed!r}")
    names = [name for name in inputs.required(model) if name not in given]
    for name in (*shapes, *ranges):
        if name in given:
            raise ConfigError(f"the input {name!r} has values already, so it takes no shape or range")
    for name in ranges.keys() - set(names):
        raise unknown("input", name, names)
    stated = {name: _shape(name, shape) for name, shape in shapes.items()}
    sizes = _dimensions(model, stated, {n: v.shape for n, v in given.items() if isinstance(v, np.ndarray)})
    made = {}
    for name in names:
        tensor = model.inputs[name].tensor_type
        if tensor.elem_type in (0, onnx.TensorProto.STRING):
            raise ConfigError(
                f"the input {name!r} is not a tensor of numbers, and cannot be generated: give it"
            )
        if name not in stated and not tensor.HasField("shape"):
            raise ConfigError(f"the model declares no shape for {name!r}: give one, as in --shape {name}=1x8")
        shape = (
            stated[name]
            if name in stated
            else [_size(*entry, sizes) for entry in enumerate(tensor.shape.dim)]
        )
        random = np.random.default_rng([int(seed), zlib.crc32(name.encode())])
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        try:
            made[name] = np.asarray(_values(model, name, shape, dtype, random, ranges.get(name))).astype(
                dtype
            )
        except MemoryError:
            raise ConfigError(f"the input {name!r} of shape {list(shape)} does not fit in memory") from None
    return made


def _shape(name: str, given: Any) -> list[int]:
    sizes = [given] if isinstance(given, numbers.Integral) else given
    if not isinstance(sizes, Sequence) or not all(
        isinstance(n, numbers.Integral) and int(n) >= 0 for n in sizes
    ):
        raise ConfigError(f"the shape of {name!r} must be whole numbers, 0 or more; got {given!r}")
    return [int(size) for size in sizes]


def _dimensions(model: Model, stated: Mapping[str, list[int]], given: Mapping[str, Any]) -> dict[str, int]:
    """The sizes of named dimensions. One input's shape settles them for the others."""
    named = [dim.dim_param for kind in model.inputs.values() for dim in kind.tensor_type.shape.dim]
    shapes, sizes = dict(given), {}
    for name, shape in stated.items():
        if name in model.inputs:
            inputs.require_shape(name, shape, model.inputs[name])
            shapes[name] = shape
        elif name not in named:
            raise unknown("input or dimension", name, (*inputs.required(model), *named))
        elif len(shape) != 1:
            raise ConfigError(f"{name!r} is one dimension, so it takes one size; got {shape}")
        else:
            sizes[name] = shape[0]
    implied = inputs.named_sizes(model, shapes)
    for name in sizes.keys() & implied.keys():
        if sizes[name] != implied[name]:
            raise ConfigError(
                f"the dimension {name!r} is set to {sizes[name]}, but an input has {implied[name]}"
            )
    return implied | sizes


def _size(axis: int, dim: onnx.TensorShapeProto.Dimension, sizes: dict[str, int]) -> int:
    fixed, default = inputs.fixed_size(dim), _OTHER_DIMENSIONS if axis else _FIRST_DIMENSION
    if fixed is not None:
        return fixed
    return sizes.setdefault(dim.dim_param, default) if inputs.dimension_name(dim) else default


def _values(
    model: Model, name: str, shape: list[int], dtype: Any, random: np.random.Generator, span: Any
) -> Any:
    whole = dtype.kind == "b" or "int" in dtype.name
    if span is not None:
        low, high = _span(name, span, dtype, whole)
        return random.integers(low, high, shape, endpoint=True) if whole else random.uniform(low, high, shape)
    if "mask" in name.lower() and shape and (whole or "attention" in name.lower()):
        # Right-padded, with a full first row and no empty one.
        lengths = random.integers((shape[-1] + 1) // 2, shape[-1], [*shape[:-1], 1], endpoint=True)
        lengths.flat[:1] = shape[-1]
        return np.arange(shape[-1]) < lengths
    if not whole:
        return random.standard_normal(shape)
    rows = _table_size(model, name)
    if dtype.name in ("uint8", "int8") and rows is None:  # pixels, or quantized values
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, endpoint=True)
    return random.integers(0, min(rows or 2, np.iinfo(dtype).max + 1 if dtype.kind in "iu" else 2), shape)


def _span(name: str, span: Any, dtype: Any, whole: bool) -> tuple[Any, Any]:
    is_pair = (
        isinstance(span, Sequence) and len(span) == 2 and all(isinstance(end, numbers.Real) for end in span)
    )
    if not is_pair or not all(map(math.isfinite, span)) or span[0] > span[1]:
        raise ConfigError(f"the range of {name!r} must be two numbers, the lower first; got {span!r}")
    if not whole:
        return span[0], span[1]
    least, most = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (0, 1)
    if any(end != int(end) or not least <= end <= min(most, 2**63 - 1) for end in span):
        raise ConfigError(f"the range of {name!r} must be whole numbers that {dtype} holds; got {span!r}")
    return int(span[0]), int(span[1])


def _table_size(model: Model, name: str) -> int | None:
    """The rows of the smallest table that this input indexes."""
    same, sizes = {name}, []
    shapes = {name: list(tensor.dims) for name, tensor in model.constants.items()}
    for node in model.nodes:
        first, second = (*node.proto.input, "", "")[:2]
        if node.op in _KEEP_VALUES and first in same:
            same.update(node.outputs)
        elif node.op in ("Cast", "Identity", "DequantizeLinear") and first in shapes:
            shapes[node.outputs[0]] = shapes[first]
        elif node.op in ("Gather", "GatherElements") and second in same:
            declared = model.types.get(first, onnx.TypeProto()).tensor_type.shape.dim
            shape, axis = shapes.get(first) or [dim.dim_value for dim in declared], node.attribute("axis", 0)
            sizes.append(shape[axis] if -len(shape) <= axis < len(shape) and shape[axis] > 0 else 2)
    return min(sizes, default=None)
