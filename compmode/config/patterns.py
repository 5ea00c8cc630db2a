"""Globs over op names and module paths."""

from __future__ import annotations

import fnmatch
import functools
import re
from collections.abc import Iterable


@functools.lru_cache(maxsize=1024)
def _compiled(pattern: str) -> re.Pattern[str]:
    # "aten.mm" covers its overloads, and "layers.3" the modules inside it.
    return re.compile(f"{fnmatch.translate(pattern)}|{fnmatch.translate(pattern + '.*')}")


def matches(pattern: str, *names: str) -> bool:
    return any(map(_compiled(pattern).match, filter(None, names)))


def matching(patterns: Iterable[str], *names: str) -> list[str]:
    return [pattern for pattern in patterns if matches(pattern, *names)]
