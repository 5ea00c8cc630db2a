"""Checks an ONNX runtime against a reference, node by node and then whole.

`nodewise` cuts each node out as a model of its own, and submits it as one call. Its golden comes from
`references`, or from `torch_goldens`, in which the judge can see where an op rounds. If every node is right,
`whole` runs the model fully optimized, and has `search` narrow a failure that no node shows alone.
`conformance` runs ONNX's own test cases instead of a model.

Invariants:

- A runtime runs only in a `worker` process, under a time limit, so a crash or a hang is a finding.
- The workers import no torch. Nor may this module, `model`, `inputs`, `runtime` or `conformance`.
- A torch golden is used for a node only after a reference has given the same values there, or ONNX's
  own has on the first item of a batch whose items are all treated alike.
- A runtime never vouches for itself, unless the user names it as its own reference, and is then warned.
- A node that gives no well-formed output is replaced by its reference, so that the later ones are checked.

Start at `comparing.run`.
"""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING, Any

from compmode.core import versions
from compmode.errors import ConfigError

if TYPE_CHECKING:
    from compmode.onnx.comparing import compare

__all__ = ["compare"]


def require_onnx() -> None:
    spec = importlib.util.find_spec("onnx")
    if spec is None or spec.origin is None:  # a folder named onnx, as model repositories have, is not it
        raise ConfigError("the onnx package is not installed: pip install 'compmode[onnx]'")
    if line := versions.too_old("onnx"):
        raise ConfigError(line)


if not TYPE_CHECKING:  # loaded on first use, because worker processes import this package and need no torch

    def __getattr__(name: str) -> Any:
        if name != "compare":
            raise AttributeError(f"module 'compmode.onnx' has no attribute {name!r}")
        require_onnx()
        from compmode.onnx.comparing import compare

        return compare


def __dir__() -> list[str]:
    return __all__
