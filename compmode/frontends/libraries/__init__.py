"""Front ends for other libraries. Each is named for its library, and is imported only after that is.

It may define either of:

- `watch(undo)`, which has runs see the library's ops with no registration. It puts on the `ExitStack` what
  takes its patches back, when the last run ends.
- `instrument(target, goldens)`, which stands in for the general `instrument` on the library's modules.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import pkgutil
from types import ModuleType
from typing import Any

from compmode.capture import location
from compmode.compat import patching

_LIBRARIES = tuple(found.name for found in pkgutil.iter_modules(__path__) if not found.name.startswith("_"))


def _part(library: str, name: str) -> Any:
    if library not in _LIBRARIES:
        return None
    return getattr(importlib.import_module(f"{__name__}.{library}"), name, None)


def preset_for(module: ModuleType) -> Any:
    return _part(module.__name__.partition(".")[0], "instrument")


def watch_all(undo: contextlib.ExitStack) -> None:
    for library in _LIBRARIES:
        undo.enter_context(patching.when_imported(library, functools.partial(_watch, library, undo)))


def _watch(library: str, undo: contextlib.ExitStack, module: ModuleType) -> None:
    location.skip_frames_of(module)
    watch = _part(library, "watch")
    if watch is not None:
        watch(undo)
