"""Parsers that turn what people type, in Python, a variable or TOML, into option values."""

from __future__ import annotations

import ast
import contextlib
import json
import math
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from compmode.errors import ConfigError, unknown

T = TypeVar("T")

TRUE_WORDS = ("1", "true", "on", "yes")
FALSE_WORDS = ("0", "false", "off", "no", "")
# A prime, so that it does not keep landing on the same one of a model's like layers.
DEFAULT_STRIDE = 101
CHECKER_NAMES = ("rounding", "pcc", "allclose", "ulp", "exact")
_MOST_CHARACTERS, _MOST_ITEMS = 1_000_000, 100_000  # in one value
# What Python's parsers, and `repr`, raise for too many brackets or digits.
TOO_BIG = (RecursionError, MemoryError, OverflowError, ValueError)

_OPTIMIZER = re.compile(r"optimi[sz]er\s*:(.*)", re.IGNORECASE)
_QUOTE = "['\"\u2018\u2019\u201c\u201d]"
_QUOTED = re.compile(f"{_QUOTE}(.*){_QUOTE}", re.DOTALL)
_QUOTED_ITEMS = re.compile(rf"{_QUOTE}\s*[,=]\s*{_QUOTE}")
# As Python prints a list, or as JSON is left by a shell that eats quotes. "[0-3]" and "[01].ml[p]" are globs.
_BRACKETED = re.compile(r"\[(\s*'.*|[^][,.]*[,.][^][]*)\]", re.DOTALL)


@dataclass(frozen=True)
class Known:
    """An accepted deviation: calls that match may be off by a relative error of `bound`."""

    pattern: str
    bound: float
    reason: str


@dataclass(frozen=True)
class OptimizerSteps:
    """Steps as the program's optimizers count them."""

    span: range

    def __str__(self) -> str:
        return f"optimizer:{self.span.start}:{self.span.stop}" + f":{self.span.step}" * (self.span.step != 1)


def parsed(parse: Callable[[Any], T], value: object) -> T:
    """However large or deep the value is, what is wrong with it is a `ConfigError`."""
    pending, characters = [value], 0
    for item in pending:  # it grows, even for ever
        if isinstance(item, list | tuple | set | frozenset | Mapping):
            pending += [*item, *item.values()] if isinstance(item, Mapping) else item
        characters += len(item) if isinstance(item, str) else 0
        if len(pending) > _MOST_ITEMS or characters > _MOST_CHARACTERS:
            raise ConfigError("the value is too large or too deeply nested")
    try:
        return parse(value)
    except ConfigError:
        raise
    except TOO_BIG:
        raise ConfigError("the value is too large or too deeply nested") from None


def bare(value: object) -> str:
    """Without the spaces and quotes that `.env` files, Windows shells and word processors leave on."""
    text = str(value).strip()
    found = _QUOTED.fullmatch(text)
    # In `"a", "b"` the first and the last quote are not a pair.
    if found is None or (_QUOTED_ITEMS.search(found[1]) and not found[1].lstrip().startswith(("[", "{"))):
        return text
    return found[1].strip()


def word(value: object, what: str, valid: Iterable[str]) -> str:
    text = unicodedata.normalize("NFKC", bare(value)).lower()
    if text not in valid:
        raise unknown(what, value, valid)
    return text


def boolean(value: object) -> bool:
    return word(value, "value", (*TRUE_WORDS, *FALSE_WORDS)) in TRUE_WORDS


def positive(value: Any) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(bare(value))
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise ConfigError(f"expected a positive number such as 0.05, got {value!r}")
    return number


def folder(value: Any) -> Path | None:
    if value is False:  # overrides a folder that is set elsewhere
        return None
    if not isinstance(value, str | os.PathLike) or not bare(os.fspath(value)):
        raise ConfigError(f"expected the path of a folder, got {value!r}")
    text = bare(os.fspath(value))
    if isinstance(value, str) and text.lower() in ("false", "off", "no", "none", "0"):
        return None
    if re.search(r"[\x00-\x1f]", text):
        raise ConfigError(f"a backslash in {text!r} was read as an escape: write the path with / instead")
    return Path(os.path.expanduser(os.path.expandvars(text))).absolute()


def size(value: object) -> int:
    """A number of bytes: 5000, "200 MB" or "1.5GiB"."""
    found = re.fullmatch(
        r"(\d+\.?\d*(?:e\+?\d\d?)?)\s*(?:([kmgt])(i?))?b?", bare(value).lower().replace("_", "")
    )
    if found is None:
        raise ConfigError(f'expected a size such as "200MB" or "2GiB", got {value!r}')
    power = "kmgt".index(found[2]) + 1 if found[2] else 0
    return int(float(found[1]) * (1024 if found[3] else 1000) ** power)


def from_json(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        # With its quotes still escaped for a shell, or as Python prints it
        for read, form in ((json.loads, text.replace('\\"', '"')), (ast.literal_eval, text)):
            with contextlib.suppress(SyntaxError, TypeError, ValueError):
                return read(form)
        hint = "" if '"' in text else " (the shell may have taken its quotes)"
        raise ConfigError(f"{text!r} is not valid JSON: {error}{hint}") from None


def names(value: object) -> tuple[str, ...]:
    """A list of names, or one text of them with commas between."""
    if isinstance(value, ModuleType):
        return (value.__name__,)
    if isinstance(value, str):
        text = bare(value)
        if re.match(r'\[\s*\\?["\]]', text):
            return names(from_json(text))
        listed = found[1] if (found := _BRACKETED.fullmatch(text)) else text
        return tuple(filter(None, map(bare, re.split(r"[,\r\n]", listed))))
    if isinstance(value, list | tuple | set | frozenset):
        return tuple(name for item in value for name in names(item))
    raise ConfigError(f"expected a name or a list of names, got {value!r} ({type(value).__name__})")


def per_pattern(value: object, parse: Callable[[Any], T]) -> tuple[tuple[str, T], ...]:
    """One value for all ops, or one per pattern as a mapping or as "pattern=value,..."."""
    if isinstance(value, str) and bare(value).startswith("{"):
        value = from_json(bare(value))
    if isinstance(value, Mapping):
        pairs = list(_flattened(value))
    elif isinstance(value, str) or (isinstance(value, list | tuple) and all(type(v) is str for v in value)):
        parts = [part.rpartition("=") for part in names(value)]
        pairs = [(bare(pattern) or "*", bare(item)) for pattern, _, item in parts]
    else:
        pairs = [("*", value)]
    # The first match wins, so the catch-all must come last wherever it was written.
    pairs.sort(key=lambda pair: pair[0] == "*")
    return tuple((pattern, parse(item)) for pattern, item in pairs)


def _flattened(table: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads `aten.mm = "tf32"`, with no quotes round the pattern, as a table in a table."""
    for pattern, item in table.items():
        if isinstance(item, Mapping):
            yield from _flattened(item, f"{prefix}{bare(pattern)}.")
        else:
            yield prefix + bare(pattern), item


def steps(value: object, noun: str = "step") -> tuple[range, ...]:
    """Step numbers: 7, "295:305" (the end left out, as in a slice), "100:", a range, or several."""
    if isinstance(value, int) and not isinstance(value, bool):
        value = str(value)
    if isinstance(value, range):
        found: tuple[range, ...] = (value,)
    elif isinstance(value, str):
        found = tuple(_step_range(part, noun) for part in names(value))
    elif isinstance(value, list | tuple | set | frozenset):
        found = tuple(span for item in value for span in steps(item, noun))
    else:
        raise ConfigError(f'expected {noun}s such as "295:305", got {value!r} ({type(value).__name__})')
    if not found or not all(found):
        raise ConfigError(f'{value!r} holds no {noun}: the end is left out, so "5:6" is {noun} 5')
    return found


def steps_of_either_kind(value: object) -> tuple[range | OptimizerSteps, ...]:
    """As `steps`, or each after "optimizer:"."""
    items = value if isinstance(value, list | tuple | set | frozenset) else [value]
    parts = [part for item in items for part in (names(item) if isinstance(item, str) else [item])]
    found = [_OPTIMIZER.fullmatch(part) if isinstance(part, str) else None for part in parts]
    if not any(found):
        return steps(value)
    if not all(found):  # "optimizer:1,3" could mean either
        raise ConfigError(f'write "optimizer:" before each of the steps or before none, got {value!r}')
    return tuple(OptimizerSteps(span) for each in found if each for span in steps(each[1]))


def _step_range(text: str, noun: str) -> range:
    parts = [part.strip() for part in text.split(":")]
    if len(parts) > 3 or not all(part.isdecimal() or not part for part in parts) or parts[2:] == ["0"]:
        also = ', or those of training as "optimizer:4"' if noun == "step" else ""
        raise ConfigError(f'expected {noun}s such as "7", "295:305" or "100:"{also}, got {text!r}')
    if len(parts) == 1:
        return range(int(text), int(text) + 1)
    start, stop, stride = (*parts, "")[:3]
    return range(int(start or 0), int(stop or 2**62), int(stride or 1))


def stride(value: object) -> int:
    """Off (0), on, or a number of calls."""
    text = bare(value).lower()
    if text in (*TRUE_WORDS, *FALSE_WORDS) and type(value) is not int:
        return DEFAULT_STRIDE if text in TRUE_WORDS else 0
    if not text.isdecimal():
        raise ConfigError(f"expected on, off or a whole number of calls such as 100, got {value!r}")
    return int(text)


def checker(value: Any) -> Any:
    """A checker, or text that names one: "pcc", "pcc:0.99", "ulp:4" or "package.module:name"."""
    if not isinstance(value, str):
        if not callable(value):
            raise ConfigError(f"a checker is a name or a callable, got {value!r} ({type(value).__name__})")
        return value
    name, *arguments = (part.strip() for part in bare(value).split(":"))
    if name.lower() not in CHECKER_NAMES and len(arguments) == 1 and arguments[0].isidentifier():
        return f"{name}:{arguments[0]}"
    return ":".join([word(name, "checker", CHECKER_NAMES), *arguments])


def known(value: Any) -> tuple[Known, ...]:
    """Entries of (pattern, bound, reason), as tuples, tables or JSON."""
    if isinstance(value, str):
        value = from_json(bare(value))
    if isinstance(value, Mapping) or (
        isinstance(value, list | tuple) and value and isinstance(value[0], str)
    ):
        value = [value]
    if not isinstance(value, list | tuple):
        raise ConfigError(f"expected a list of (pattern, bound, reason), got {value!r}")
    return tuple(_known_entry(entry) for entry in value)


def _known_entry(entry: Any) -> Known:
    fields = ("pattern", "bound", "reason")
    if isinstance(entry, Mapping):
        given = {word(key, "key", fields): item for key, item in entry.items()}
        entry = [given[field] for field in fields if field in given]
    if not isinstance(entry, list | tuple) or len(entry) != len(fields):
        raise ConfigError(f"each entry needs a pattern, a bound and a reason, got {entry!r}")
    return Known(bare(entry[0]), positive(entry[1]), str(entry[2]))


# A library that is instrumented as a whole, by the module whose import completes it. `mlx` is a namespace
# package, whose import cannot be hooked, and JAX imports these parts while it is itself half imported.
_COMPLETED_BY = {"mlx": "mlx.core", "jax.numpy": "jax", "jax.nn": "jax", "jax.lax": "jax"}


def modules(value: object) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_COMPLETED_BY.get(name, name) for name in names(value)))
