"""Reads a model's file, and says what is wrong with one that cannot be used."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import external_data_helper, numpy_helper

from compmode.errors import ConfigError
from compmode.onnx import protos

_LFS_POINTER = b"version https://git-lfs"
# A zip archive that starts with its pickle, or the magic number of the older format.
_TORCH_SAVE = re.compile(
    rb"PK\x03\x04.{26}[^/]{0,255}/data\.pkl|\x80.{1,10}\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19", re.DOTALL
)


def load(given: str | os.PathLike[str] | onnx.ModelProto) -> tuple[onnx.ModelProto, Path | None]:
    """The model without its external data, and its file if it has one."""
    if isinstance(given, onnx.ModelProto):
        model, path = given, None
    elif isinstance(given, str | os.PathLike):
        path = Path(given).expanduser()
        model = _parsed(path)
    else:
        raise ConfigError(f"a model is a path or an onnx.ModelProto, not a {type(given).__name__}")
    # A file that was cut between two fields still parses.
    if not model.graph.output or not model.opset_import:
        lacks = "opset" if model.graph.output else "graph with outputs"
        raise ConfigError(f"{path or 'the model'} is truncated or is not an ONNX model: it has no {lacks}")
    for tensor in (*model.graph.initializer, *protos.tensors_in(model.graph.node)):
        if external_data_helper.uses_external_data(tensor):
            _require_data(tensor, path)
    return model, path and path.absolute()


def read(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    if data.startswith(_LFS_POINTER):
        raise ConfigError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")
    if _TORCH_SAVE.match(data):
        raise ConfigError(
            f"{path} was written by torch.save: use numpy.savez for inputs, and torch.onnx.export for a model"
        )
    return data


def array_of(tensor: onnx.TensorProto, model: Path | None) -> Any:
    """The values of a tensor of the model in that file."""
    if model is None or not external_data_helper.uses_external_data(tensor):
        return numpy_helper.to_array(tensor)
    # ONNX refuses links, lest a model read any file. In Hugging Face's cache the model and its data are both
    # links into one folder, and that much is safe.
    data = (model.parent / external_data_helper.ExternalDataInfo(tensor).location).resolve()
    if not model.is_symlink() or data.parent != model.resolve().parent:
        return numpy_helper.to_array(tensor, str(model.parent))
    moved = onnx.TensorProto.FromString(tensor.SerializeToString())
    for entry in moved.external_data:
        entry.value = data.name if entry.key == "location" else entry.value
    return numpy_helper.to_array(moved, str(data.parent))


def embed_data(tensors: Iterable[onnx.TensorProto], model: Path | None) -> None:
    for tensor in filter(external_data_helper.uses_external_data, tensors):
        tensor.CopyFrom(numpy_helper.from_array(array_of(tensor, model), tensor.name))


def _parsed(path: Path) -> onnx.ModelProto:
    try:
        return onnx.load_model_from_string(read(path))
    except DecodeError:
        raise ConfigError(f"{path} is truncated or is not an ONNX model: it cannot be parsed") from None


def _require_data(tensor: onnx.TensorProto, model: Path | None) -> None:
    try:
        where = external_data_helper.ExternalDataInfo(tensor)
    except ValueError as error:
        raise ConfigError(f"the external data of {tensor.name!r} is not valid: {error}") from None
    if model is None:
        raise ConfigError(
            f"the weight {tensor.name!r} is in the external data file {where.location}, which was not "
            "loaded: pass the model's path"
        )
    file = model.parent / where.location
    if not file.is_file():
        raise ConfigError(f"{model} keeps its weights in the external data file {file}, which is missing")
    size, needed = file.stat().st_size, (where.offset or 0) + (where.length or 0)
    if size < needed:
        raise ConfigError(
            f"the external data file {file} is truncated: it has {size:,} bytes, and {tensor.name!r} "
            f"ends at {needed:,}"
        )
