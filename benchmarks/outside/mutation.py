"""Replaces a piece of one line in an imported library's function."""

import __future__

import contextlib
import inspect
import linecache
import textwrap
import types
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch


@dataclass(frozen=True, eq=False)
class Mutant:
    name: str
    owner: Any  # a module or a class
    attribute: str
    old: str
    new: str

    @contextlib.contextmanager
    def applied(self):
        holder, attribute, mutated = self.patch
        original = getattr(holder, attribute)
        setattr(holder, attribute, mutated)
        try:
            yield
        finally:
            setattr(holder, attribute, original)

    @cached_property
    def patch(self) -> tuple[Any, str, Any]:
        """The object, its attribute and the mutated value. Raises if the source has no single match."""
        target = getattr(self.owner, self.attribute)
        is_triton = type(target).__module__.startswith("triton.")
        function = target.fn if is_triton else innermost(target)
        source = textwrap.dedent(inspect.getsource(function))
        where = f"{self.owner.__name__}.{self.attribute}"
        if source.count(self.old) != 1:
            raise LookupError(f"{self.old!r} occurs {source.count(self.old)} times in {where}, not once")
        source = source.replace(self.old, self.new)

        # Triton compiles a kernel from its source, which it reads through linecache.
        path = f"{where}, {self.name}.py"
        linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
        flags = function.__code__.co_flags & __future__.annotations.compiler_flag
        code = compile(source, path, "exec", flags, dont_inherit=True)
        if is_triton:
            defined = {}
            exec(code, function.__globals__, defined)
            return self.owner, self.attribute, defined[function.__name__]
        # A new body reaches every alias and wrapper, and runs no decorator a second time.
        [body] = (
            c for c in code.co_consts if isinstance(c, types.CodeType) and c.co_name == function.__name__
        )
        return function, "__code__", body


def innermost(function):
    """The function as it was written. Where `kernels` is installed, transformers hides some in modules."""
    if isinstance(function, torch.nn.Module):
        function = inspect.getclosurevars(function.forward).nonlocals["func"]
    return inspect.unwrap(function)


def mutants(owner: Any, attribute: str, **substitutions: tuple[str, str]) -> tuple[Mutant, ...]:
    """Mutants of one function, each given as `name=(old, new)`."""
    return tuple(Mutant(name, owner, attribute, *pair) for name, pair in substitutions.items())
