"""Works out the arithmetic that each output of a call may have been computed in."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch

from compmode import formats
from compmode.engine.call import Call
from compmode.engine.inputs import Operand
from compmode.engine.values import Value
from compmode.formats import Format
from compmode.judge.case import Arithmetic


def _computable(values: Sequence[Value]) -> list[Format]:
    return [v.format for v in values if v.format is not formats.EXACT and not v.format.storage_only]


def implied(call: Call, operands: Sequence[Operand], outputs: Sequence[Value], output: Value) -> Format:
    """The narrowest format that the dtypes point to."""
    if call.computed_in is not None:
        return call.computed_in(output.device)
    read = [operand.value for operand in operands if operand.read]
    given = _computable([value for value in read if value.host.dim()]) or _computable(read)
    made = _computable([output] if call.elementwise_lists else outputs)
    if call.dispatched and given:  # type promotion lifts all operands to the widest
        given = [] if made and (call.casts or call.elementwise_lists) else [max(given, key=lambda f: f.bits)]
    if not given and not made and any(value.format.storage_only for value in (*read, output)):
        return formats.FLOAT32
    return formats.narrowest(given + made)


def allowed(call: Call, implied: Format, declared: Format | None) -> Arithmetic:
    """What the backend's flags and the user's word add to that. Neither can make it stricter."""
    arithmetic = call.backend(implied)
    if declared is None or implied is formats.EXACT:
        return arithmetic
    return dataclasses.replace(arithmetic, format=formats.narrowest((arithmetic.format, declared)))


def width(implied: Sequence[Format], values: Sequence[Value]) -> torch.dtype:
    """Goldens run in float32 for 16-bit and narrower ops, and otherwise in float64."""
    narrow = all(0 < format.bits < formats.FLOAT32.bits for format in implied)
    doubles = any(value.format is formats.FLOAT64 for value in values)
    return torch.float32 if narrow and not doubles else torch.float64
