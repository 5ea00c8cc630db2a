"""compmode: find the op that makes a model wrong on an accelerator.

PYTEST_DONT_REWRITE: the start-up hook may import this before pytest can.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from compmode import startup as _startup
from compmode.errors import CompmodeError, ConfigError, FastDispatchError, MismatchError, UncheckedError
from compmode.records import Mismatch

if TYPE_CHECKING:
    from compmode import checkers
    from compmode.adapters.registry import register_adapter, register_snapshot
    from compmode.core.backend import Backend, TensorAdapter
    from compmode.core.formats import NumberFormat
    from compmode.frontends.blaming import blame
    from compmode.frontends.context import comparison_mode
    from compmode.frontends.decorators import check, get_golden, operation, register_golden
    from compmode.frontends.guard import fast_dispatch
    from compmode.frontends.instrumenting import instrument
    from compmode.graphs.checking import checked_backend
    from compmode.graphs.minimizing import Minimized, minimize
    from compmode.modules.comparing import compare_modules
    from compmode.modules.ranking import sensitivity
    from compmode.session.run import Run
    from compmode.sweeps.kernels import sweep
    from compmode.verification.config import VerifyConfig
    from compmode.verification.verifying import verify

__all__ = [  # noqa: RUF022  (grouped by topic)
    # Runs
    "comparison_mode",
    "fast_dispatch",
    "Run",
    "Mismatch",
    "checkers",
    "blame",
    # Ops and goldens
    "operation",
    "register_golden",
    "get_golden",
    "instrument",
    "check",
    "sweep",
    # Whole models and compiled graphs
    "verify",
    "VerifyConfig",
    "compare_modules",
    "sensitivity",
    "minimize",
    "Minimized",
    "checked_backend",
    # Other tensor types, and backends
    "Backend",
    "NumberFormat",
    "TensorAdapter",
    "register_adapter",
    "register_snapshot",
    # Errors
    "CompmodeError",
    "ConfigError",
    "FastDispatchError",
    "MismatchError",
    "UncheckedError",
]

# Loaded on first use, so that the start-up hook can read the options without importing torch.
_HOMES = {
    **dict.fromkeys(("Backend", "TensorAdapter"), "core.backend"),
    "NumberFormat": "core.formats",
    "Run": "session.run",
    "VerifyConfig": "verification.config",
    "verify": "verification.verifying",
    "compare_modules": "modules.comparing",
    "sensitivity": "modules.ranking",
    "sweep": "sweeps.kernels",
    "minimize": "graphs.minimizing",
    "Minimized": "graphs.minimizing",
    "checked_backend": "graphs.checking",
    "blame": "frontends.blaming",
    "comparison_mode": "frontends.context",
    "fast_dispatch": "frontends.guard",
    "instrument": "frontends.instrumenting",
    **dict.fromkeys(("register_adapter", "register_snapshot"), "adapters.registry"),
    **dict.fromkeys(("check", "get_golden", "operation", "register_golden"), "frontends.decorators"),
}

if not TYPE_CHECKING:  # hidden from type checkers, which would otherwise accept any misspelt name

    def __getattr__(name: str) -> Any:
        if name == "checkers":
            return importlib.import_module("compmode.checkers")
        if name not in _HOMES:
            raise AttributeError(f"module 'compmode' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"compmode.{_HOMES[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)


_startup.activate()
