"""Keeps compmode's private names out of new reproducers, so that its modules are free to move."""

from __future__ import annotations

import re
import sys
from typing import Any

from compmode import shipped_goldens
from compmode.capture.call import Source, source_of
from compmode.core import backend

_PRESET = re.compile(r"compmode\.backends\.(\w+)\.preset")


def is_ours(source: Source) -> bool:
    """A user's own module may be called `golden` too."""
    package = source.module.partition(".")[0]
    return package == "compmode" or sys.modules.get(package) is shipped_goldens.load()


def public(source: Source | None) -> Source | None:
    """The same object under a public name, or None if it has none.

    What an array library's preset supplies is named by that library's module alone: see `is_preset`.
    """
    if source is None or not is_ours(source):
        return source
    if preset := _PRESET.fullmatch(source.module):
        return Source(preset[1], "", "")
    for package in ("compmode.sim", "golden"):
        if f"{source.module}.".startswith(f"{package}."):
            is_exported = source.name in ("", *sys.modules[package].__all__)
            return (
                source._replace(module=package, file=sys.modules[package].__file__ or "")
                if is_exported
                else None
            )
    return None


def is_preset(source: Source | None) -> bool:
    """Whether this op or golden is one that compmode supplies when it instruments `source.module`."""
    return source is not None and not source.name


def of_adapter(adapter: Any) -> Source | None:
    """The adapter's class. For a shipped backend's adapter it is the tensor type, which leads to it."""
    source = source_of(type(adapter))
    if source is None or not is_ours(source):
        return source
    for library, found in backend.loaded.items():
        for kind in (kind for kind, each in found.adapters.items() if each is adapter):
            name = kind.__name__.rpartition(".")[2]
            for module in (library, kind.__module__):
                if (
                    module.partition(".")[0] == library
                    and getattr(sys.modules.get(module), name, None) is kind
                ):
                    return Source(module, name, "")
    return None
