"""Remembers what each repacked weight stands for, so that the next call's golden gets the logical one."""

from __future__ import annotations

import contextlib
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from compmode import tensors
from compmode.adapters import registry
from compmode.engine.values import Value
from compmode.formats import Format

_MOST_UNWATCHED = 1024


@dataclass(frozen=True)
class _StandIn:
    logical: torch.Tensor
    format: Format
    packed: torch.Tensor | None  # its own values, if they can be read, to notice when it is overwritten
    owner: Any  # a weak reference, or else the object itself so that its id stays taken


# A weight is repacked once and used in later runs too, so this outlives them; entries go with their objects.
_stand_ins: dict[int, _StandIn] = {}


def _packed_values(packed: Any) -> torch.Tensor | None:
    adapter = registry.adapter_for(packed)
    with contextlib.suppress(Exception):  # a device's own layout need not be readable
        return None if adapter is None else registry.read(adapter, packed)
    return None


def remember(packed: Any, original: Value) -> None:
    key = id(packed)
    try:
        owner: Any = weakref.ref(packed, lambda _: _stand_ins.pop(key, None))
    except TypeError:
        owner = packed
        unwatched = [k for k, entry in _stand_ins.items() if not isinstance(entry.owner, weakref.ref)]
        if len(unwatched) >= _MOST_UNWATCHED:
            del _stand_ins[unwatched[0]]
    values = _packed_values(packed)
    _stand_ins[key] = _StandIn(
        original.host.clone(), original.format, values if values is None else values.clone(), owner
    )


def is_known(value: Any) -> bool:
    return id(value) in _stand_ins


def recall(label: str, packed: Any) -> Value | None:
    entry = _stand_ins.get(id(packed))
    if entry is None:
        return None
    now = _packed_values(packed)
    if entry.packed is not None and (now is None or not tensors.same_bits(now, entry.packed)):
        del _stand_ins[id(packed)]
        return None
    return Value(label, entry.logical, entry.format, packed)
