"""Wraps all of a NumPy-like library: its functions, and its arrays' operators, methods and indexing."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

from compmode.capture import location
from compmode.capture.call import Call, Source, Target
from compmode.checks.captured import Args, Kwargs
from compmode.errors import unknown
from compmode.frontends import goldens as golden_registry
from compmode.frontends import guard, operations, wrappers
from compmode.frontends.decorators import require_callable
from compmode.frontends.goldens import Registration
from compmode.frontends.instrumenting import Instrumented
from compmode.frontends.libraries._arrays.library import Library
from compmode.frontends.libraries._arrays.operation import LibraryOperation, hidden, holds_array
from compmode.frontends.libraries._arrays.traits import Golden, Table
from compmode.session import state
from compmode.session.session import Session

_PROPERTIES = ("T", "mT", "real", "imag")
_OPERATORS = frozenset((*operations.OPERATOR_GOLDENS, "__divmod__", "__rdivmod__", "__round__"))


class Preset:
    """One for each library. Any of the library's modules stands for the whole of it."""

    def __init__(
        self,
        library: Library,
        home: str,
        goldens: Mapping[str, Table],
        not_ops: Collection[str],
        wrap: Callable[[Instrumented], None],
    ) -> None:
        """`goldens` are by the name of their module or class. `home` is the module that holds this preset."""
        self.library = library
        self._home = home
        self._goldens = {
            f"{o}.{name}": golden for o, table in goldens.items() for name, golden in table.items()
        }
        self._not_ops = not_ops
        self._wrap = wrap
        self._ops: dict[str, LibraryOperation] = {}
        self._by_function: dict[int, LibraryOperation] = {}
        self._users = 0
        self._patches = Instrumented()
        # For reproducers, which import what they need by name.
        self.goldens = SimpleNamespace(**{n.replace(".", "_"): golden for n, golden in self._goldens.items()})
        self.indexed = SimpleNamespace()

    def instrument(self, target: ModuleType, goldens: Mapping[str, Golden]) -> Instrumented:
        done = Instrumented()
        if guard.leaves_bare(target.__name__):
            return done
        given = {name: golden_registry.registration(require_callable(g)) for name, g in goldens.items()}
        self._users += 1
        done._on_undo(self._release)
        try:
            if self._users == 1:
                self._wrap(self._patches)
            for name, registration in given.items():
                op = self._named(target, name)
                done._on_undo(functools.partial(setattr, op, "registered", op.registered))
                op.registered = registration
        except BaseException:
            done.undo()
            raise
        return done

    def _release(self) -> None:
        self._users -= 1
        if not self._users:
            self._patches.undo()
            self._ops.clear()
            self._by_function.clear()

    def _named(self, target: ModuleType, name: str) -> LibraryOperation:
        prefix = target.__name__
        if f"{prefix}.{name}" in self._ops:
            return self._ops[f"{prefix}.{name}"]
        *path, attribute = name.split(".")
        owner: Any = target
        for part in path:
            owner = getattr(owner, part, None)
        function = getattr(owner, attribute, None)
        if not _is_function(function):
            library = prefix.partition(".")[0]
            for full in (f"{library}.{name}", f"{library}.core.{name}", name):
                if full in self._ops:
                    return self._ops[full]
            ours = (full.removeprefix(f"{prefix}.") for full in self._ops if full.startswith(f"{prefix}."))
            raise unknown(f"op of {prefix}", name, ours)
        op = self.operation(f"{prefix}.{name}", function, _source(target, name))
        self._patches._replace(owner, attribute, wrappers.WrappedOp(function, op))
        return op

    def operation(self, name: str, function: Any, source: Source | None) -> LibraryOperation:
        if name not in self._ops:
            golden = self._goldens.get(name)
            found = Source(self._home, f"PRESET.goldens.{name.replace('.', '_')}", "") if golden else None
            self._ops[name] = wrappers.by_name[name] = LibraryOperation(
                name,
                operations.signature(function),
                None if golden is None else Registration(-1, golden),
                mutates=None if name.endswith("__") else (),
                function=function,
                library=self.library,
                preset=golden,
                target=Target(name, source=source, golden=found),
            )
            self._by_function.setdefault(id(function), self._ops[name])
        return self._ops[name]

    def operation_of(self, function: Any) -> LibraryOperation | None:
        """For a function that is called by a name bound before it was wrapped."""
        return self._by_function.get(id(function))

    def _is_op(self, owner: str, name: str) -> bool:
        return not (name.startswith("_") or name in self._not_ops or f"{owner}.{name}" in self._not_ops)

    def wrap_module(self, module: ModuleType) -> None:
        location.skip_frames_of(sys.modules[module.__name__.partition(".")[0]])
        for attribute, function in list(vars(module).items()):
            is_bare = _is_function(function) and wrappers.operation_of(function) is None
            if is_bare and self._is_op(module.__name__, attribute):
                op = self.operation(f"{module.__name__}.{attribute}", function, _source(module, attribute))
                self._patches._replace(module, attribute, wrappers.WrappedOp(function, op))

    def wrap_arrays(self, cls: type, prefix: str) -> None:
        members, home = dict(vars(cls)), sys.modules[cls.__module__]

        def wrapped(attribute: str, function: Any, path: str) -> Any:
            return _as_method(self.operation(f"{prefix}.{attribute}", function, _source(home, path)))

        for attribute, member in members.items():
            path = f"{cls.__name__}.{attribute}"
            if attribute in _PROPERTIES:
                self._patches._replace(
                    cls, attribute, property(wrapped(attribute, member.fget, f"{path}.fget"))
                )
            elif callable(member) and (attribute in _OPERATORS or self._is_op(prefix, attribute)):
                self._patches._replace(cls, attribute, wrapped(attribute, member, path))
        rows = _as_method(self.operation(f"{prefix}.__iter__", lambda a: list(members["__iter__"](a)), None))

        def iterate(array: Any) -> Iterator[Any]:
            found: Iterable[Any] = rows(array) if state.watching() else members["__iter__"](array)
            return iter(found)

        def at(array: Any) -> Any:
            plain = members["at"].fget(array)
            return (
                _At(functools.partial(self._at, prefix, members["at"].fget), array, plain)
                if state.watching()
                else plain
            )

        self._patches._replace(cls, "__iter__", iterate)
        self._patches._replace(cls, "at", property(at))
        for name in self._goldens:
            if name.startswith(f"{prefix}.at."):
                self._at(prefix, members["at"].fget, name.rpartition(".")[2])

    def _at(self, prefix: str, plain_at: Callable[[Any], Any], method: str) -> Any:
        """`array.at[index].method(...)` as an op of the array, the index and the rest."""

        def function(array: Any, index: Any, /, *args: Any, **kwargs: Any) -> Any:
            return getattr(plain_at(array)[index], method)(*args, **kwargs)

        setattr(self.indexed, method, function)
        source = Source(self._home, f"PRESET.indexed.{method}", "")
        return _as_method(self.operation(f"{prefix}.at.{method}", function, source))

    def unseen(
        self, session: Session, name: str, why: str, run: Callable[[], Any], args: Args, kwargs: Kwargs
    ) -> Any:
        """Runs what cannot be checked, and lists it."""
        __tracebackhide__ = True
        counts = functools.partial(holds_array, self.library)
        return session.execute(
            Call(name, args, kwargs, functools.partial(hidden, run), no_golden=why, counts=counts)
        )


class _At:
    def __init__(self, op_named: Callable[[str], Any], array: Any, plain: Any, index: Args = ()) -> None:
        self._op_named, self._array, self._plain, self._index = op_named, array, plain, index

    def __getitem__(self, index: Any) -> _At:
        return _At(self._op_named, self._array, self._plain[index], (index,))

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._plain, name)
        if not self._index or not callable(found):
            return found
        return functools.partial(self._op_named(name), self._array, *self._index)


def _as_method(op: LibraryOperation) -> Any:
    """A plain function binds alike whether the method is Python, jitted or C++."""
    function = op.function

    @functools.wraps(function, assigned=("__name__", "__doc__"), updated=())
    def method(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        session = state.watching() if state.live else None
        if session is None:
            return function(*args, **kwargs)
        return session.execute(op.describe(lambda: function(*args, **kwargs), args, kwargs, has_self=True))

    vars(method)["_compmode_operation"] = op
    return method


def _is_function(value: Any) -> bool:
    return (
        callable(value) and not inspect.isclass(value) and type(value).__module__ not in ("typing", "types")
    )


def _source(module: ModuleType, name: str) -> Source:
    return Source(module.__name__, name, "")
