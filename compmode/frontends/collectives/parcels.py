"""One rank's inputs as bytes: the length of a JSON label, the label, and the tensors. Nothing is pickled."""

from __future__ import annotations

import json
import math
from typing import Any

import torch

from compmode.adapters import registry
from compmode.capture import values
from compmode.frontends.collectives.forms import Collective
from compmode.frontends.collectives.goldens import Share
from compmode.judge.case import NoVerdict

_LENGTH_BYTES = 8


def _meaning(collective: Collective) -> list[Any]:
    return [collective.kind, collective.reduction, collective.root]


def pack(collective: Collective) -> torch.Tensor:
    """A copy, so it must be made before the collective starts."""
    try:
        hosts = [_host(tensor) for tensor in collective.inputs]
    except NoVerdict as reason:
        return complaint(str(reason))
    label = {
        "meaning": _meaning(collective),
        "factor": collective.factor,
        "splits": collective.splits,
        "tensors": [(str(host.dtype).removeprefix("torch."), host.shape) for host in hosts],
    }
    dense = (host.contiguous().as_strided((host.numel(),), (1,)) for host in hosts if host.numel())
    return torch.cat([_labelled(label), *(tensor.view(torch.uint8) for tensor in dense)])


def complaint(text: str) -> torch.Tensor:
    """In place of the inputs."""
    return _labelled({"problem": text})


def unpack(parcel: torch.Tensor, rank: int, own: Collective) -> Share:
    start = _LENGTH_BYTES + int.from_bytes(bytes(parcel[:_LENGTH_BYTES].tolist()), "little")
    label = json.loads(bytes(parcel[_LENGTH_BYTES:start].tolist()))
    if "problem" in label:
        raise NoVerdict(f"on rank {rank} of its group, {label['problem']}")
    if label["meaning"] != _meaning(own):
        raise NoVerdict(f"rank {rank} of its group asked for another reduction or root")
    inputs = []
    for name, shape in label["tensors"]:
        dtype = getattr(torch, name)
        stop = start + math.prod(shape) * dtype.itemsize
        # The copy is for its alignment.
        data = parcel[start:stop].clone().view(dtype) if stop > start else parcel.new_empty(0, dtype=dtype)
        inputs.append(data.reshape(shape))
        start = stop
    if inputs and not {t.dtype for t in inputs} <= {t.dtype for t in (*own.inputs, *(own.outputs or ()))}:
        raise NoVerdict(f"rank {rank} of its group gave it another dtype")
    return Share(inputs, label["factor"], label["splits"])


def _host(tensor: torch.Tensor) -> torch.Tensor:
    adapter = registry.adapter_for(tensor)
    assert adapter is not None
    return values.read("an input", tensor, adapter).host


def _labelled(label: dict[str, Any]) -> torch.Tensor:
    text = json.dumps(label).encode()
    return torch.frombuffer(bytearray(len(text).to_bytes(_LENGTH_BYTES, "little") + text), dtype=torch.uint8)
