"""Turns the mode on for the whole process when `COMPMODE` says so, once something imports torch."""

from __future__ import annotations

import atexit
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING

from compmode.config import sources

if TYPE_CHECKING:
    from compmode.frontends.process import ProcessRun

_PARENT_VARIABLE = "_COMPMODE_PARENT"
_watched = {"ttnn", "torchax"}  # their ops are checked with no registration, though torch may come later

_run: ProcessRun | None = None


class _TorchFirst:
    """Starts the run ahead of a library that it watches, which would otherwise be half imported by then."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _watched or "torch" in sys.modules:
            return None
        __import__("torch")
        return importlib.util.find_spec(name)


def activate() -> None:
    if not sources.process_enabled():
        return
    import wrapt

    from compmode.core import backend

    settings = sources.resolve({})

    def start(torch: ModuleType) -> None:
        global _run
        from compmode.frontends.process import ProcessRun

        _run = _run or ProcessRun(settings)

    def instrument(module: ModuleType) -> None:
        __import__("torch")
        assert _run is not None
        _run.lifetime.instrument(module)

    def watch_workers(popen_fork: ModuleType) -> None:
        if settings.options.report is not None:
            from compmode.reports import terminated

            terminated.watch(settings.options.report, popen_fork)

    if _PARENT_VARIABLE not in os.environ:  # helper processes are many, and seldom meant to run ops
        os.environ[_PARENT_VARIABLE] = str(os.getpid())
        atexit.register(_say_if_never_started)
    wrapt.register_post_import_hook(start, "torch")
    # A parent need not import torch for its workers to do so.
    wrapt.register_post_import_hook(watch_workers, "multiprocessing.popen_fork")
    _watched.update(backend.plugins())
    sys.meta_path.insert(0, _TorchFirst())
    if _watched & sys.modules.keys():
        __import__("torch")
    for name in settings.options.instrument:
        wrapt.register_post_import_hook(instrument, name)


def expect_no_ops() -> None:
    """For a process, such as the `compmode` command, that is not meant to run any."""
    atexit.unregister(_say_if_never_started)


def _say_if_never_started() -> None:
    if _run is None and os.environ.get(_PARENT_VARIABLE) == str(os.getpid()):
        print(
            "compmode: NOTHING WAS CHECKED in this process, which never imported torch. To check another "
            "library's ops, name it in COMPMODE_INSTRUMENT",
            file=sys.stderr,
        )
