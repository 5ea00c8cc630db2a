"""Lines a golden's parameters and results up with a kernel's arguments."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable
from typing import Any

import torch

from compmode.adapters import registry
from compmode.adapters.numpy_arrays import to_torch
from compmode.adapters.registry import tensors_in
from compmode.checks.captured import Args, Kwargs
from compmode.core import tensors, tree
from compmode.frontends import operations
from compmode.frontends.goldens import Golden
from compmode.frontends.operations import Operation
from compmode.judge.case import NoVerdict

_POINTER = re.compile(r"_(ptr|desc)$")
_OUTPUTS = ("out", "output")


def _plain(name: str) -> str:
    return _POINTER.sub("", name.lower())


class Fit:
    def __init__(self, known: Operation, golden: Golden, named: dict[str, Any]) -> None:
        self._known, self._golden = known, golden
        self.names = list(named)
        pointers = [name for name in named if tensors_in(named[name])]
        pointers = [name for name in pointers if name not in self._among(known.consumes)]
        declared = None if known.mutates is None else [n for n in pointers if n in self._among(known.mutates)]
        outputs = [name for name in pointers if _plain(name) in _OUTPUTS] if declared is None else declared
        self._positional: list[str] = []
        self._keywords: dict[str, str] = {}
        if known.preprocess is None:
            self._match([name for name in pointers if name not in outputs], outputs)
        self.taken = {*self._positional, *self._keywords.values()} if known.preprocess is None else set(named)
        left = [name for name in pointers if name not in self.taken]
        if declared is not None:
            self.written = self._returned = declared
        elif left:
            self._returned = self.written = [name for name in pointers if name in (*left, *outputs)]
        else:  # it may write any of its copies, and one that it leaves alone must stay as it was
            self.written, self._returned = pointers, outputs or pointers
        if not self.written:
            raise NoVerdict("it has no buffer to write")

    def _among(self, arguments: Iterable[str | int]) -> list[str]:
        return [name for place, name in enumerate(self.names) if {name, place} & set(arguments)]

    def _match(self, inputs: list[str], outputs: list[str]) -> None:
        """By name; what is left of the golden's required parameters takes the input buffers in order."""
        signature = operations.signature(self._golden)
        if signature is None or _starts_variadic(signature):
            # It does not say how many it takes. Unless an output is known, that is the last buffer.
            self._positional = (inputs if outputs else inputs[:-1]) or inputs or outputs
            return
        by_name = {_plain(name): name for name in self.names} | {name: name for name in self.names}
        parameters = signature.parameters.values()
        single = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        matched = {p.name: by_name.get(p.name) or by_name.get(_plain(p.name)) for p in single}
        spare = [name for name in inputs if name not in matched.values()]
        if self._known.mutates is not None:  # a buffer that is updated in place is an input too
            spare += [name for name in outputs if name not in matched.values()]
        for parameter in single:
            name = matched[parameter.name]
            if name is None and parameter.default is parameter.empty:
                if not spare:
                    raise NoVerdict(
                        f"its golden takes {parameter.name!r}, but the kernel's arguments are "
                        + ", ".join(self.names)
                    )
                name = spare.pop(0)
            if name is not None and parameter.kind is parameter.POSITIONAL_ONLY:
                self._positional.append(name)
            elif name is not None:
                self._keywords[parameter.name] = name

    def in_order(self, args: Args) -> list[Any]:
        """The written buffers among `args`, once each, as the engine orders them."""
        written = {id(x) for x in tensors_in([args[self.names.index(name)] for name in self.written])}
        return list({id(x): x for x in tensors_in(args) if id(x) in written}.values())

    def golden_of(self, args: Args, kwargs: Kwargs) -> list[Any]:
        known, named = self._known, dict(zip(self.names, args, strict=True))
        if known.preprocess is None:
            keywords = {theirs: named[ours] for theirs, ours in self._keywords.items()}
            result = self._golden(*(named[name] for name in self._positional), **keywords)
        else:
            golden_args, golden_kwargs = known.preprocess(tuple(args), {})
            result = self._golden(*golden_args, **golden_kwargs)
        if known.postprocess is not None:
            result = known.postprocess(result, tuple(args), {})
        if result is None:
            missing = [name for name in self.written if name not in self.taken]
            if missing:
                raise NoVerdict(f"its golden neither takes nor returns {', '.join(missing)}")
            return self.in_order(args)
        values = [leaf for _, leaf in tree.leaves(result, registry.is_registered)]
        targets = [(name, x) for name in self._returned for x in tensors_in(named[name])]
        if len(values) != len(targets):
            raise NoVerdict(
                f"its golden returns {len(values)} for the buffers {', '.join(self._returned)}: "
                "name those that the kernel writes with mutates="
            )
        found = {id(x): _fitted(value, x, name) for (name, x), value in zip(targets, values, strict=True)}
        return [found.get(id(x), x) for x in self.in_order(args)]

    def every_value(self, args: Args, kwargs: Kwargs) -> list[Any]:
        """A buffer that the golden passes over keeps what it holds."""
        values = zip(self.golden_of(args, kwargs), self.in_order(args), strict=True)
        return [held if value is None else value for value, held in values]


def _starts_variadic(signature: inspect.Signature) -> bool:
    return any(p.kind is p.VAR_POSITIONAL for p in list(signature.parameters.values())[:1])


def _fitted(value: Any, buffer: torch.Tensor, name: str) -> torch.Tensor | None:
    """A kernel has no say in its buffer's shape, and a store converts to its dtype."""
    if value is None:
        return None
    result = value if isinstance(value, torch.Tensor) else to_torch(value)
    if result.numel() != buffer.numel():
        raise NoVerdict(f"its golden gives {list(result.shape)} for {name}, which is {list(buffer.shape)}")
    if not (tensors.is_inexact(result.dtype) and tensors.is_inexact(buffer.dtype)):
        result = result.to(buffer.dtype)
    return result if result.shape == buffer.shape else result.reshape(buffer.shape)
