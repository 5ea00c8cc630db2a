"""One call of a TT-NN op, with its arguments named by the op's own signature."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import ttnn

_PARAMETER = re.compile(r"(\w+): (.*?)(?: = \\=?(\d+))?$")
_BRACKETS = re.compile(r"\[[^\[\]]*\]")


@dataclass(frozen=True)
class Overload:
    positional: Sequence[str] = ()
    types: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)

    def takes(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        given = dict(zip(self.positional, args, strict=False)) | dict(kwargs)
        return (
            len(args) <= len(self.positional)
            and self.types.keys() - self.defaults.keys() <= given.keys() <= self.types.keys()
            and all(_fits(value, self.types[name]) for name, value in given.items())
        )


def _fits(value: Any, annotation: str) -> bool:
    options = [option.rpartition(".")[2] for option in annotation.split(" | ")]
    return "Tensor" in options if isinstance(value, ttnn.Tensor) else options != ["Tensor"]


def _parsed(text: str, defaults: Sequence[Any]) -> Overload:
    """nanobind's signatures are not always valid Python: `from` is one's name, and defaults come anywhere."""
    text = text[text.index("(") + 1 : text.rindex(") ->")]
    while _BRACKETS.search(text):
        text = _BRACKETS.sub("", text)
    parts = text.split(", ")
    found = [match for match in map(_PARAMETER.match, parts) if match]
    before_star = parts[: parts.index("*")] if "*" in parts else parts
    return Overload(
        [match[1] for match in found if match.string in before_star],
        {match[1]: match[2] for match in found},
        {match[1]: defaults[int(match[3])] for match in found if match[3]},
    )


@functools.lru_cache(maxsize=2048)
def overloads_of(function: Any) -> Sequence[Overload]:
    function = inspect.unwrap(function)
    for bound in (function, type(function).__call__):
        if hasattr(bound, "__nb_signature__"):
            return [_parsed(text, defaults or ()) for text, _, defaults in bound.__nb_signature__]
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return [Overload()]
    positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [Overload(positional, {}, {p.name: p.default for p in parameters if p.default is not p.empty})]


class Invocation:
    def __init__(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.op = op
        self.name: str = op.python_fully_qualified_name
        self.short_name = self.name.rpartition(".")[2]
        self.args = args
        self.kwargs = {name: value for name, value in kwargs.items() if name not in ("queue_id", "cq_id")}
        overloads = overloads_of(op.function)
        taking = (overload for overload in overloads if overload.takes(args, self.kwargs))
        self.overload = overloads[0] if len(overloads) == 1 else next(taking, Overload())
        self.given = dict(zip(self.overload.positional, args, strict=False)) | self.kwargs
        self.made: list[Any] = []  # the dtypes of the tensors that it returned, once it has run

    def get(self, *names: str) -> Any:
        """The first of these arguments that is not None, as given or by default."""
        values = (self.given.get(name, self.overload.defaults.get(name)) for name in names)
        return next((value for value in values if value is not None), None)

    def is_default(self, name: str) -> bool:
        value = self.given.get(name)
        if isinstance(value, list | tuple):
            return not value
        is_plain = isinstance(value, bool | int | float | str) or hasattr(type(value), "__members__")
        return value is None or (is_plain and value == self.overload.defaults.get(name))

    def has_parameter(self, *names: str) -> bool:
        known = (self.given, self.overload.types, self.overload.defaults)
        return any(name in parameters for name in names for parameters in known)
