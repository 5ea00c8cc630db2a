"""Merges keywords, variables and the settings file, in that order of priority."""

from __future__ import annotations

import codecs
import dataclasses
import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compmode.config import values
from compmode.config.options import PARSERS, Options
from compmode.config.values import TOO_BIG
from compmode.errors import ConfigError, unknown

_ENABLE = "enable_comparison_mode"
_TTNN_VARIABLE = "TTNN_CONFIG_OVERRIDES"
_COMMENTED = re.compile(r"""(?:("[^"]*"|'[^']*'|(?P<plain>[^"'#]*[^"'#\s]))\s+)?#\s.*""")

# TT-NN's switch -> the setting that it stands for, and its parser.
_ALIASES: dict[str, tuple[str, Callable[[Any], Any]]] = {
    _ENABLE: ("enabled", values.boolean),
    "enable_fast_runtime_mode": ("fast_dispatch", values.boolean),
    "comparison_mode_should_raise_exception": (
        "on_mismatch",
        lambda value: "raise" if values.boolean(value) else "log",
    ),
    "comparison_mode_pcc": ("checker", lambda value: (("*", f"pcc:{values.positive(value)}"),)),
}
_SETTINGS = {**_ALIASES, **{name: (name, parse) for name, parse in PARSERS.items()}}
_VARIABLES = {
    **{f"compmode_{name}": setting for name, setting in _SETTINGS.items()},
    "compmode_fast_dispatch": _ALIASES["enable_fast_runtime_mode"],
}
DEFAULT_FOLDER = Path("compmode-report")


@dataclass(frozen=True)
class Settings:
    options: Options
    enabled: bool  # false only where a keyword switches this one run off
    fast_dispatch: bool


def resolve(keywords: Mapping[str, Any]) -> Settings:
    given = _parse(keywords, "comparison_mode({})")
    merged = {**_from_file(), **_from_environment(), **given}
    options = Options(**{name: value for name, value in merged.items() if name in PARSERS})
    if options.record and options.report is None:
        options = dataclasses.replace(options, report=DEFAULT_FOLDER.absolute())
    return Settings(options, given.get("enabled", True), merged.get("fast_dispatch", False))


def process_enabled() -> bool:
    """Whether the whole process is to be checked."""
    from_environment = _from_environment()
    if "enabled" in from_environment:
        return bool(from_environment["enabled"])
    return bool(_from_file(if_it_mentions=_ENABLE).get("enabled"))


def fast_dispatch_variable() -> bool:
    return bool(_from_environment().get("fast_dispatch"))


def _parse(
    given: Mapping[str, Any],
    where: str,
    settings: Mapping[str, tuple[str, Callable[[Any], Any]]] = _SETTINGS,
) -> dict[str, Any]:
    parsed = {}
    # An option's own name goes last, so that it beats an alias given beside it.
    for name, value in sorted(given.items(), key=lambda item: item[0].lower().endswith(tuple(PARSERS))):
        key = name.strip().lower().replace("-", "_")
        try:
            if key not in settings:
                raise unknown("option", name, settings)
            setting, parse = settings[key]
            if value is not None:
                parsed[setting] = values.parsed(parse, value)
        except ConfigError as error:
            raise ConfigError(f"{where.replace('{}', name)}: {error}") from None
    return parsed


def _from_file(if_it_mentions: str = "compmode") -> dict[str, Any]:
    path = nearest()
    if path is None:
        return {}
    return _parse(read(path, if_it_mentions), f"{{}} in [tool.compmode] of {path}")


def _variables() -> dict[str, str]:
    """Ours that are set, without what `set NAME = value` or a `.env` file taken literally adds to them."""
    found = {}
    for raw in sorted(name for name in os.environ if "COMPMODE" in name):
        name = raw.strip("\ufeff \t").removeprefix("export ")
        commented = _COMMENTED.fullmatch(os.environ[raw].strip())
        # Unless it is in quotes, a folder's name may go on after a "#".
        is_comment = commented is not None and (name != "COMPMODE_REPORT" or not commented["plain"])
        text = (commented[1] or "") if commented and is_comment else os.environ[raw]
        if name.partition("_")[0] == "COMPMODE" and values.bare(text) and (name == raw or name not in found):
            found[name] = text
    return found


def _from_environment() -> dict[str, Any]:
    variables = _variables()
    main_switch = _from_main_switch(variables.pop("COMPMODE", ""))
    for name in variables:
        if name.lower() not in _VARIABLES:
            raise unknown("variable", name, (valid.upper() for valid in _VARIABLES))
    return {**_from_ttnn(), **_parse(variables, "{}", _VARIABLES), **main_switch}


def _from_main_switch(text: str) -> dict[str, Any]:
    if not text:
        return {}
    words = ("log", "raise", *values.TRUE_WORDS, *filter(None, values.FALSE_WORDS))
    choice = values.word(values.bare(text), "COMPMODE value", words)
    if choice in ("log", "raise"):
        return {"enabled": True, "on_mismatch": choice}
    return {"enabled": choice in values.TRUE_WORDS}


def _from_ttnn() -> dict[str, Any]:
    text = os.environ.get(_TTNN_VARIABLE, "")
    if "comparison_mode" not in text:
        return {}  # the variable is there for TT-NN's other settings
    try:
        overrides = dict(values.parsed(values.from_json, values.bare(text)))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{_TTNN_VARIABLE} is not a JSON object: {error}") from None
    ours = {name: value for name, value in overrides.items() if name in _ALIASES}
    return _parse(ours, f"{{}} in {_TTNN_VARIABLE}")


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
