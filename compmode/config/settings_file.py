"""Reads `[tool.compmode]` from the nearest `pyproject.toml`."""

from __future__ import annotations

import codecs
import sys
from pathlib import Path
from typing import Any

from compmode.errors import ConfigError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def nearest() -> Path | None:
    """The `pyproject.toml` of the working folder, or of the closest folder above it."""
    try:
        here = Path.cwd()
        candidates = (folder / "pyproject.toml" for folder in (here, *here.parents))
        return next((path for path in candidates if path.is_file()), None)
    except OSError:
        return None


def read(path: Path, if_it_mentions: str = "compmode") -> dict[str, Any]:
    """The table, or nothing. A broken file that has nothing for us is not ours to complain of."""
    try:
        text = _decode(path.read_bytes())
        if if_it_mentions not in text.lower():
            return {}
        tools = tomllib.loads(text).get("tool", {})
    except (OSError, UnicodeError, tomllib.TOMLDecodeError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    table: object = next((value for name, value in tools.items() if name.lower() == "compmode"), {})
    if not isinstance(table, dict):
        raise ConfigError(f"{path}: [tool.compmode] must be a table, not a {type(table).__name__}")
    return table


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252")
    return text.replace("\r\n", "\n").replace("\r", "\n")
