"""The message for a base install."""

from __future__ import annotations

import importlib.util

from compmode.errors import ConfigError


def require_onnx() -> None:
    spec = importlib.util.find_spec("onnx")
    if spec is None or spec.origin is None:  # a folder named onnx, as model repositories have, is not it
        raise ConfigError("the onnx package is not installed: pip install 'compmode[onnx]'")
