"""Brings the names in a stored reproducer up to date as it is loaded.

Earlier releases wrote the names of private modules into reproducers, and some of those modules have moved.
The stored files are never changed. `tests/release` fails if a module moves and gets no row here.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from compmode.capture.call import Source

_MOVED = {
    "compmode.adapters.libraries.jax": "compmode.backends.jax",
    "compmode.adapters.libraries.mlx": "compmode.backends.mlx",
    "compmode.adapters.libraries.ttnn": "compmode.backends.ttnn.adapter",
    "compmode.frontends.libraries.jax.preset": "compmode.backends.jax.preset",
    "compmode.frontends.libraries.mlx.preset": "compmode.backends.mlx.preset",
}


def migrate(module: str, name: str, file: str) -> Source:
    """Where the object that a reproducer names can be imported from today."""
    return Source(_MOVED[module], name, "") if module in _MOVED else Source(module, name, file)


def migrate_test_file(namespace: dict[str, Any]) -> None:
    """Takes the globals of a reproducer's test file, which makes all its imports through its own `find`."""
    find: Callable[..., Any] = namespace["find"]
    namespace["find"] = lambda *source: find(*migrate(*source))
