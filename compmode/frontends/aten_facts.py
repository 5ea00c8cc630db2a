"""What is worked out once about each dispatched op."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from compmode.compat import schemas
from compmode.compat.schemas import OpOverload
from compmode.ops import kinds
from compmode.ops.info import rule_for


@dataclass(frozen=True, slots=True)
class Facts:
    op: Any
    name: str = ""
    run: Callable[..., Any] = NotImplemented
    is_plain: bool = False  # an ATen op with kernels of its own, not one that is made of others
    computes_nothing: bool = False
    writes: bool = True
    writes_only_self: bool = False
    view: OpOverload | None = None  # the op itself if it is a view, or the view that it takes in place


known: dict[int, Facts] = {}  # by id, as an op's hash is slow; each entry keeps its op alive


def of(op: Any) -> Facts:
    facts = known.get(id(op))
    if facts is None:
        facts = known[id(op)] = _work_out(op) if isinstance(op, OpOverload) else Facts(op)
    return facts


def _work_out(op: OpOverload) -> Facts:
    written, undeclared = schemas.written(op), rule_for(op).also_writes is not None
    only_metadata = op.is_view or torch.Tag.inplace_view in op.tags or op.namespace == "profiler"
    return Facts(
        op,
        str(op),
        schemas.quickest(op),
        is_plain=op.namespace == "aten" and not schemas.has_kernel(op, "CompositeImplicitAutograd"),
        computes_nothing=only_metadata or schemas.family(op) in kinds.COMPUTES_NOTHING,
        writes=bool(written) or undeclared,
        writes_only_self=written == ("self",) and not undeclared,
        view=_as_view(op),
    )


def _as_view(op: OpOverload) -> OpOverload | None:
    pure = schemas.functional(op) if op.namespace == "aten" else None
    if pure is None or not schemas.is_view(pure):
        return None
    return pure if schemas.tensor_argument_count(pure) == 1 else None
