"""Reads `[tool.compmode]` from the nearest `pyproject.toml`."""

from __future__ import annotations

import codecs
import re
import sys
from pathlib import Path
from typing import Any

from compmode.config.values import TOO_BIG
from compmode.errors import ConfigError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_MOST_CHARACTERS = 10_000_000
_ENDLESS_KEY = re.compile(r"""(?:\.[ \t]*[\w"'-]+[ \t]*){1000}""")  # its cost to parse is quadratic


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
        if len(text) > _MOST_CHARACTERS or _ENDLESS_KEY.search(text):
            raise OverflowError
        document = tomllib.loads(text)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"cannot read {path}: {error}{_quoted_line(text, str(error))}") from None
    except TOO_BIG:
        raise ConfigError(f"cannot read {path}: it is too large or too deeply nested") from None
    table = _child(_child(document, "tool"), "compmode")
    if table is None:
        if isinstance(_child(document, "compmode") or _child(_child(document, "tools"), "compmode"), dict):
            raise ConfigError(f"{path}: compmode's settings must stand under [tool.compmode]")
        return {}
    if not isinstance(table, dict):
        raise ConfigError(f"{path}: [tool.compmode] must be a table, not a {type(table).__name__}")
    return table


def _child(table: object, name: str) -> object:
    items = table.items() if isinstance(table, dict) else ()
    return next((value for key, value in items if key.lower() == name), None)


def _quoted_line(text: str, message: str) -> str:
    """With the characters spelt out that cannot be seen, such as a no-break space pasted from a page."""
    found = re.search(r"at line (\d+)", message)
    return ": " + ascii(text.split("\n")[int(found[1]) - 1][:120]) if found else ""


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16")
    elif b"\0" in data[:2]:
        text = data.decode("utf-16-le" if data[0] else "utf-16-be")
    else:
        try:
            text = data.decode("utf-8")
        except UnicodeDecodeError:
            text = data.decode("cp1252")
    # Windows PowerShell's >> appends UTF-16 to a file in any encoding, and joined files keep each one's mark.
    return text.replace("\0", "").replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
