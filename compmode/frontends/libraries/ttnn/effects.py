"""Which of its arguments a TT-NN op writes or frees. Nothing in TT-NN declares all of that."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import ttnn

from compmode.frontends.libraries.ttnn.invocation import Invocation
from compmode.frontends.libraries.ttnn.nests import (
    ttnn_tensors_in,
)

_OUTPUTS = (*ttnn.decorators.DEFAULT_OUTPUT_TENSOR_KWARG_NAMES, "preallocated_output")
# Room for further results, scratch space, and statistics that the op updates.
_BUFFER = re.compile(
    r"^(optional_)?output_(?!grad).*tensor|^persistent_|^intermediate_|(?<!output)_grad$|^running_"
)
# The places of the arguments written by in-place ops whose names do not say so.
_WRITES = {
    **dict.fromkeys(("fill_cache", "update_cache", "plus_one", "uniform", "moreh_clip_grad_norm"), (0,)),
    **dict.fromkeys(("paged_fill_cache", "paged_update_cache"), (0,)),
    **dict.fromkeys(("copy", "assign", "slice_write", "sharded_to_interleaved_partial"), (1,)),
    **dict.fromkeys(("copy_host_to_device_tensor", "copy_host_to_device_tensor_partial"), (1,)),
    "copy_device_to_host_tensor": (1,),
    **dict.fromkeys(("indexed_fused_update_cache", "paged_fused_update_cache"), (0, 2)),
}


@dataclass(frozen=True)
class Effects:
    writes: list[Any]  # the golden says what these hold afterwards
    unread: list[Any]
    consumes: list[Any]  # these may be freed or overwritten; what is returned is still checked


def effects_of(invocation: Invocation) -> Effects:
    name, given = invocation.short_name, invocation.given
    in_place = (name.endswith("_") and not name.endswith("__")) or name.endswith("_in_place")
    writes = _at(invocation, _WRITES.get(name, (0,) if in_place else ()))
    declared = getattr(invocation.op, "output_tensor_kwarg_names", ())
    # A backward op's "output" is one of its inputs: the result of the forward op.
    outputs = [] if name.endswith("_backward") else ttnn_tensors_in([given.get(key) for key in _OUTPUTS])
    buffers = [key for key in given.keys() - _OUTPUTS if key in declared or _BUFFER.search(key)]
    consumes = ttnn_tensors_in([given[key] for key in buffers])
    unread = []
    if len(outputs) == 1 and not writes:
        writes = unread = outputs
    else:
        consumes += [output for output in outputs if not any(output is other for other in writes)]
    if _gives_up_input(invocation):
        consumes += _at(invocation, (0,))
    return Effects(writes, unread, consumes + _views(invocation, writes + consumes))


def _at(invocation: Invocation, places: tuple[int, ...]) -> list[Any]:
    names = list(invocation.overload.types or invocation.overload.positional)
    by_place = {place: invocation.given.get(name) for place, name in enumerate(names)}
    by_place.update(enumerate(invocation.args))
    return ttnn_tensors_in([by_place.get(place) for place in places])


def _gives_up_input(invocation: Invocation) -> bool:
    return bool(
        invocation.short_name in ("move", "reallocate")
        or invocation.get("deallocate_input", "inplace")
        or getattr(invocation.get("conv_config"), "deallocate_activation", False)
        or getattr(invocation.get("program_config"), "inplace", False)
    )


def _views(invocation: Invocation, changing: list[Any]) -> list[Any]:
    """Other arguments in the same device memory, such as a reshape of a written tensor."""
    if not changing:
        return []
    buffers = {tensor.buffer_unique_id() for tensor in changing} - {None}
    ids = {tensor.tensor_id for tensor in changing}
    arguments = ttnn_tensors_in((invocation.args, invocation.kwargs))
    return [
        tensor for tensor in arguments if tensor.buffer_unique_id() in buffers and tensor.tensor_id not in ids
    ]
