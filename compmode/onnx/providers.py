"""An execution provider of onnxruntime and its options, as in `onnxruntime:QNN,backend_type=htp`."""

from __future__ import annotations

import re
from typing import NamedTuple

from compmode.errors import ConfigError


class Provider(NamedTuple):
    name: str  # in lower case, without "ExecutionProvider"
    options: dict[str, str]

    @property
    def profile(self) -> str:
        """The name of the profile that describes its arithmetic with these options; "" if it needs none."""
        options = {key: value.lower() for key, value in self.options.items()}
        if self.name.startswith(("cuda", "tensorrt", "nvtensorrt")):
            return "" if options.get("use_tf32") in ("0", "false") else "onnxruntime_cuda"
        if self.name == "qnn":
            library = re.split(r"[/\\]", options.get("backend_path", options.get("backend_type", "htp")))[-1]
            return "qnn" if "htp" in library and options.get("enable_htp_fp16_precision") != "0" else ""
        return ""


def provider_of(spec: str) -> Provider:
    """Given a runtime's name. Another runtime than onnxruntime has a provider with no name."""
    runtime, _, rest = spec.partition(":")
    if runtime != "onnxruntime":
        return Provider("", {})
    # A value may hold commas of its own, as TensorRT's lists of shapes do.
    name, *settings = (part.strip() for part in re.split(r",(?=\s*\w+=)", rest))
    if not re.fullmatch(r"\w*", name):
        raise ConfigError(f"expected onnxruntime:PROVIDER,OPTION=VALUE,..., got {spec!r}")
    options = dict(setting.split("=", 1) for setting in settings)
    return Provider(name.lower().removesuffix("executionprovider") or "cpu", options)
