"""Patches that can be taken back."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
import sys
import threading
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import wrapt

from compmode.errors import ConfigError


def patch(undo: contextlib.ExitStack, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    """Puts `wrap(original)` in the place of a function or method until `undo` is closed."""
    original = getattr(owner, name)
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    wrapper = wrap(original)
    is_proxy = isinstance(wrapper, wrapt.FunctionWrapper)  # it has the original's name and docstring already
    setattr(owner, name, wrapper if is_proxy else functools.wraps(original)(wrapper))


_IMMUTABLE, _VECTORCALL = 1 << 8, 1 << 11
_FLAGS_OFFSET = object.__basicsize__ + 19 * ctypes.sizeof(ctypes.c_void_p)


def patch_calls(undo: contextlib.ExitStack, kind: type, wrap: Callable[[Any], Any]) -> None:
    """Patches `__call__` of an extension type, for all its objects under whatever names they are held.

    Python goes round `__call__` while the type's vectorcall flag is set, and offers no way to clear that.
    """
    flags = ctypes.c_ulong.from_address(id(kind) + _FLAGS_OFFSET)
    if flags.value != kind.__flags__:
        raise ConfigError(
            f"calls of {kind.__name__} cannot be seen on this Python, whose types are laid out anew"
        )
    cleared = flags.value & (_IMMUTABLE | _VECTORCALL)
    undo.callback(lambda: setattr(flags, "value", flags.value | cleared))
    flags.value &= ~cleared
    patch(undo, kind, "__call__", wrap)


Callback = Callable[[ModuleType], None]


@contextlib.contextmanager
def when_imported(name: str, callback: Callback) -> Iterator[None]:
    """Calls `callback` with the module: now if it is imported, or else if that happens inside this block."""
    if sys.modules.get(name) is not None:
        callback(sys.modules[name])
        yield
        return
    finder = _Finder(name, callback)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        finder.callback = None
        # A new list, since another thread's import may be going through the old one.
        sys.meta_path = [other for other in sys.meta_path if other is not finder]


class _Finder:
    def __init__(self, name: str, callback: Callback) -> None:
        self.callback: Callback | None = callback
        self._name = name
        self._asking: set[int] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or threading.get_ident() in self._asking or name in sys.modules:
            return None
        self._asking.add(threading.get_ident())
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._asking.remove(threading.get_ident())
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec


class _Loader(wrapt.ObjectProxy):  # type: ignore[type-arg]
    def __init__(self, loader: Any, finder: _Finder) -> None:
        super().__init__(loader)
        self._self_finder = finder

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.__wrapped__
        self.__wrapped__.exec_module(module)
        if self._self_finder.callback is not None:
            self._self_finder.callback(sys.modules.get(module.__name__, module))
