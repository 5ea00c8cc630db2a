"""Checks an ONNX runtime against a reference, node by node."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from compmode.onnx.comparing import compare

__all__ = ["compare"]

if not TYPE_CHECKING:  # loaded on first use, because worker processes import this package and need no torch

    def __getattr__(name: str) -> Any:
        if name != "compare":
            raise AttributeError(f"module 'compmode.onnx' has no attribute {name!r}")
        from compmode.onnx.installed import require_onnx

        require_onnx()
        from compmode.onnx.comparing import compare

        return compare


def __dir__() -> list[str]:
    return __all__
