"""A model's inputs, read from files and checked against what it declares."""

from __future__ import annotations

import io
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import helper, numpy_helper

from compmode.errors import ConfigError, unknown
from compmode.onnx import loading
from compmode.onnx.model import Model

File = str | os.PathLike[str]


def gather(model: Model, given: Mapping[str, Any] | File | Sequence[File]) -> dict[str, Any]:
    """The inputs by name, in the graph's order. Some may be missing."""
    if isinstance(given, Mapping):
        pairs = [(name, _from_file(model, name, v) if _is_file(v) else v) for name, v in given.items()]
    else:
        files: Any = [given] if _is_file(given) else given
        if not isinstance(files, list | tuple) or not all(map(_is_file, files)):
            raise ConfigError(
                f"inputs are a dict of arrays by name, or paths of files; got a {type(given).__name__}"
            )
        pairs = list(_from_files(model, [os.fspath(file) for file in files]))
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name not in model.inputs:
            raise unknown("input", name, required(model))
        if name in found:
            raise ConfigError(f"the input {name!r} is given twice")
        found[name] = _checked(name, value, model.inputs[name])
    return {name: found[name] for name in model.inputs if name in found}


def required(model: Model) -> list[str]:
    return [name for name in model.inputs if name not in model.constants]


def require_all(model: Model, found: Mapping[str, Any]) -> None:
    missing = [name for name in required(model) if name not in found]
    if missing:
        listed = ", ".join(f"{name!r} ({describe(model.inputs[name])})" for name in missing)
        raise ConfigError(f"the model also needs the input {listed}")


def named_sizes(model: Model, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """The sizes that these inputs' shapes give to named dimensions, on which they must agree."""
    found: dict[str, tuple[int, str]] = {}
    for name, shape in shapes.items():
        for dim, size in zip(model.inputs[name].tensor_type.shape.dim, shape, strict=False):
            label = dimension_name(dim)
            first, source = found.setdefault(label, (size, name))
            if label and first != size:
                raise ConfigError(f"the dimension {label!r} is {first} in {source!r}, but {size} in {name!r}")
    return {label: size for label, (size, _) in found.items() if label}


def dimension_name(dim: onnx.TensorShapeProto.Dimension) -> str:
    """Some exporters write a placeholder for every dynamic dimension."""
    return "" if dim.dim_param in ("?", "*", "-1", "None", "unk", "dynamic") else dim.dim_param


def describe(declared: onnx.TypeProto) -> str:
    tensor = declared.tensor_type
    if not tensor.elem_type:
        return str(declared.WhichOneof("value")).removesuffix("_type")
    sizes = ", ".join(
        str(fixed_size(dim) if fixed_size(dim) is not None else dim.dim_param or "?")
        for dim in tensor.shape.dim
    )
    return f"{helper.tensor_dtype_to_np_dtype(tensor.elem_type)}" + (
        f"[{sizes}]" if tensor.HasField("shape") else ""
    )


def fixed_size(dim: onnx.TensorShapeProto.Dimension) -> int | None:
    """Some exporters write -1 for a dynamic dimension."""
    return dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None


def require_shape(name: str, shape: Sequence[int], declared: onnx.TypeProto) -> None:
    dims = declared.tensor_type.shape.dim
    if declared.tensor_type.HasField("shape") and (
        len(dims) != len(shape)
        or any(fixed_size(d) not in (None, n) for d, n in zip(dims, shape, strict=True))
    ):
        raise ConfigError(
            f"the input {name!r} has shape {list(shape)}, but the model takes {describe(declared)}"
        )


def _is_file(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _checked(name: str, value: Any, declared: onnx.TypeProto) -> Any:
    kind = declared.WhichOneof("value")
    if kind == "optional_type":
        return None if value is None else _checked(name, value, declared.optional_type.elem_type)
    if kind == "sequence_type":
        if not isinstance(value, list | tuple):
            raise ConfigError(f"the input {name!r} is a sequence: give a list of arrays")
        return [_checked(name, item, declared.sequence_type.elem_type) for item in value]
    if kind not in (None, "tensor_type"):
        return value
    array = _array(name, value)
    if declared.tensor_type.elem_type:
        wanted = helper.tensor_dtype_to_np_dtype(declared.tensor_type.elem_type)
        if (
            array.dtype.str.startswith("|V")
            and array.dtype.type is np.void
            and array.itemsize == wanted.itemsize
        ):
            array = array.view(wanted)  # as NumPy's files give back bfloat16 and float8
        if array.dtype != wanted:
            raise ConfigError(
                f"the input {name!r} has dtype {array.dtype}, but the model takes {describe(declared)}"
            )
    require_shape(name, array.shape, declared)
    return array


def _array(name: str, value: Any) -> Any:
    """A dense copy, which shares nothing with the caller's."""
    if isinstance(value, onnx.TensorProto):
        value = numpy_helper.to_array(value)
    try:
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"the input {name!r} is not an array: {error}") from None
    if array.dtype.kind in "US":
        return array.astype(str).astype(object)
    return np.array(array, array.dtype if array.dtype.isnative else array.dtype.newbyteorder("="), order="C")


def _from_files(model: Model, texts: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Each text is a file, a test-data folder, or NAME=FILE."""
    for text in texts:
        name, equals, file = text.partition("=")
        path = Path(text).expanduser()
        if equals and not path.exists():
            if name not in model.inputs:
                raise unknown("input", name, required(model))
            yield name, _from_file(model, name, file)
        elif path.is_dir():
            files = sorted(path.glob("input_*.pb")) or sorted(path.glob("test_data_set_0/input_*.pb"))
            if not files and required(model):
                raise ConfigError(f"the folder {path} holds no input_N.pb file")
            yield from _from_files(model, list(map(str, files)))
        elif isinstance(content := _content(path), dict):
            names = required(model)
            unnamed = {f"arr_{n}": name for n, name in enumerate(names) if f"arr_{n}" not in model.inputs}
            yield from ((unnamed.get(key, str(key)), value) for key, value in content.items())
        else:
            name = _input_for(model, path, content)
            yield name, _decoded(model, name, path, content)


def _input_for(model: Model, path: Path, content: Any) -> str:
    names, stored = required(model), ""
    if isinstance(content, bytes):
        try:
            stored = onnx.TensorProto.FromString(content).name
        except DecodeError:
            stored = ""
    for name in (stored, path.stem):
        if name in model.inputs:
            return name
    numbered = re.fullmatch(r"input_(\d+)", path.stem)
    if numbered and int(numbered[1]) < len(names):
        return names[int(numbered[1])]
    if len(names) == 1:
        return names[0]
    raise ConfigError(
        f"{path} does not say which input it is: write NAME={path}, with one of {', '.join(names)}"
    )


def _from_file(model: Model, name: str, file: File) -> Any:
    path = Path(file).expanduser()
    content = _content(path)
    if not isinstance(content, dict):
        return _decoded(model, name, path, content)
    if name not in content and len(content) != 1:
        raise ConfigError(f"{path} has no array named {name!r}, only {', '.join(content)}")
    return content.get(name, next(iter(content.values())))


def _content(path: Path) -> Any:
    """An array, a dict of arrays, or the bytes of a protobuf. The file's name does not decide which."""
    data = loading.read(path)
    if not data.startswith((b"\x93NUMPY", b"PK")) and path.suffix.lower() not in (".npy", ".npz"):
        return data
    try:
        loaded = np.load(io.BytesIO(data), allow_pickle=False)
        return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, OSError, zipfile.BadZipFile, zlib.error) as error:
        if "Object arrays" in str(error):
            raise ConfigError(f"{path} holds pickled objects: save plain arrays with numpy.savez") from None
        raise ConfigError(f"{path} is truncated or is not a NumPy file") from None


def _decoded(model: Model, name: str, path: Path, content: Any) -> Any:
    if not isinstance(content, bytes):
        return content
    kind = model.inputs[name].WhichOneof("value") if name in model.inputs else None
    try:
        if kind == "sequence_type":
            return numpy_helper.to_list(onnx.SequenceProto.FromString(content))
        if kind == "optional_type":
            return numpy_helper.to_optional(onnx.OptionalProto.FromString(content))
        return numpy_helper.to_array(onnx.TensorProto.FromString(content))
    except (DecodeError, TypeError, ValueError, KeyError):
        raise ConfigError(f"{path} is truncated, or is not a .npz, .npy or ONNX .pb file") from None
