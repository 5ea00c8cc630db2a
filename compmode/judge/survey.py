"""Watches one plain run of a golden, to learn what kind of function it is."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from compmode.compat import schemas
from compmode.compat.dispatch import HostMode
from compmode.compat.schemas import OpOverload
from compmode.core import formats, tensors
from compmode.judge.case import AtenCall
from compmode.rules import kinds

_WAYS_OUT = frozenset(("numpy", "__array__", "tolist", "__dlpack__"))


def role(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """One of "moves", "selects", "steps", "quantizes" and "rounds"."""
    name = schemas.family(op)
    if name in ("_to_copy", "copy"):
        source = args[0] if name == "_to_copy" else args[1]
        target = (kwargs.get("dtype") or source.dtype) if name == "_to_copy" else args[0].dtype
        kept = formats.of_dtype(target).bits >= formats.FLOAT32.bits
        return "moves" if kept or not tensors.is_inexact(torch.result_type(source, 0)) else "quantizes"
    if name in kinds.QUANTIZES or kwargs.get("rounding_mode"):
        return "quantizes"
    if name in kinds.STEPS:
        return "steps"
    if (
        name in kinds.SELECTS
        or name.startswith(("clamp", "hardtanh"))
        or (name == "abs" and not args[0].is_complex())
    ):
        return "selects"
    if op.is_view or torch.Tag.inplace_view in op.tags or name in _INERT or _overwrites(op, args, kwargs):
        return "moves"
    return "rounds"


_INERT = kinds.COMPUTES_NOTHING | kinds.MOVES | kinds.CASTS


def _overwrites(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if schemas.family(op) not in ("index_put", "_index_put_impl", "put", "scatter"):
        return False
    named = schemas.bind(op, args, kwargs)
    return not (named.get("accumulate") or named.get("reduce"))


class Escapes(TorchFunctionMode):
    """Calls `on_escape` for tensors whose values leave torch, after which no op on them can be seen."""

    def __init__(self, on_escape: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self._on_escape = on_escape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _WAYS_OUT and args[0].is_floating_point():
            args = (self._on_escape(args[0]), *args[1:])
        return func(*args, **(kwargs or {}))


@dataclass
class Survey:
    roles: list[str] = field(default_factory=list)
    calls: list[AtenCall] = field(default_factory=list)  # those that round
    escapes: bool = False
    random: bool = False

    @property
    def only_moves(self) -> bool:
        return not self.escapes and not {"rounds", "quantizes"} & set(self.roles)

    @property
    def smooth(self) -> bool:
        return not self.escapes and set(self.roles) <= {"moves", "rounds"}

    @property
    def pointwise(self) -> bool:
        return all(torch.Tag.pointwise in call.op.tags for call in self.calls)

    def add(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.roles.append(role(op, args, kwargs))
        self.random = self.random or schemas.draws_random(op, args, kwargs)
        if self.roles[-1] == "rounds":
            self.calls.append(AtenCall(op, args, kwargs))
        if "grid_sampler" in schemas.family(op):  # it picks pixels by rounded positions
            self.roles.append("selects")


class _Watcher(HostMode):
    def __init__(self, found: Survey) -> None:
        super().__init__()
        self._found = found

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._found.add(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


def survey(run: Callable[[], Any]) -> tuple[Survey, Any]:
    found = Survey()

    def note_escape(tensor: torch.Tensor) -> torch.Tensor:
        found.escapes = True
        return tensor

    with Escapes(note_escape), _Watcher(found):
        return found, run()
