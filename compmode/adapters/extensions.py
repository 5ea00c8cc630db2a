"""Whether the process holds C++ code that can take a torch tensor without going through the dispatcher."""

from __future__ import annotations

import functools
import os
import sys
from pathlib import Path

import torch

_HEADER_BYTES = 8 << 20  # a library names what it links to near its start


def unseen_kernels_loaded() -> bool:
    return any(map(_takes_tensors_from_python, _loaded_libraries()))


def _loaded_libraries() -> set[str]:
    try:
        paths = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    except OSError:
        paths = {str(vars(module).get("__file__")) for module in list(sys.modules.values()) if module}
    torch_itself = tuple(
        str(Path(torch.__file__).resolve().parents[1] / name) + os.sep for name in ("torch", "functorch")
    )
    return {path for path in paths if path.endswith((".so", ".pyd")) and not path.startswith(torch_itself)}


@functools.cache
def _takes_tensors_from_python(path: str) -> bool:
    try:
        with open(path, "rb") as library:
            header = library.read(_HEADER_BYTES)
    except OSError:
        return False
    return b"torch_python" in header and b"PyInit_" in header
